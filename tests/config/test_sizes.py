"""Sizes such as `8GB`. tests/sweep/test_memory_limit.py has the spellings of the setting itself."""

import pytest
from pydantic import ByteSize, TypeAdapter

from runner.spec.memory import parse_size

BYTE_SIZE = TypeAdapter(ByteSize)


@pytest.mark.parametrize(("text", "size"), [("7b", 7), ("3k", 3000), ("2Gi", 2**31), ("1 TiB", 2**40)])
def test_units(text, size):
    assert parse_size(text) == size


def test_a_fraction_is_exact_where_bytesize_alone_is_a_byte_short():
    assert parse_size("4.1GB") == 4_100_000_000 == BYTE_SIZE.validate_python("4.1GB") + 1


@pytest.mark.parametrize("text", ["1,5GB", "8GB or so", "8"])
def test_what_bytesize_alone_would_guess_at_is_refused(text):
    assert BYTE_SIZE.validate_python(text) > 0
    with pytest.raises(ValueError, match="such as 8GB"):
        parse_size(text)
