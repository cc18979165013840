"""Tests run side by side and take each other's cores, so their trials would be marked as busy at random."""

from runner.trial import contention

# Tests of that mark put these back.
BUSY_SHARES = contention._BUSY_SHARES


def never_busy(assign=setattr):
    assign(contention, "_BUSY_SHARES", dict.fromkeys(BUSY_SHARES, 2))
