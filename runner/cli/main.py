"""Runs the chosen command, and turns its errors into a message and an exit status."""

import importlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from runner.common.locks import is_held
from runner.common.redaction import hide_secrets
from runner.common.text import as_started, did_you_mean
from runner.errors import JobError, RequestError, StorageError

# Each command is a module in this package with a `main(arguments)`, and is imported only when it runs.
COMMANDS = {name: name for name in ("compare", "doctor", "export", "resume", "sync", "tune", "ui")}
COMMANDS |= {"best": "best", "clean": "clean", "delete": "delete", "list": "listing"}
COMMANDS |= {name: name for name in ("evaluate", "extend", "predict", "rerun")} | {"continue": "continuing"}

STARTED = time.monotonic()


def main(arguments: Sequence[str]) -> int:
    for stop_signal in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop_signal) is not signal.SIG_IGN:  # nohup ignores SIGHUP on purpose.
            signal.signal(stop_signal, signal.default_int_handler)
    try:
        status = _dispatch(list(arguments))
        sys.stdout.flush()
        return status
    except RequestError as error:
        print(as_started(hide_secrets(f"Error: {error}")), file=sys.stderr)
        return 2
    except (JobError, StorageError) as error:
        print(f"Error: {error}", *getattr(error, "__notes__", []), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirect stdout, or Python fails again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def will_train(arguments: Sequence[str]) -> bool:
    """A quick guess, made before anything slow is imported."""
    has_flag = any(word.startswith("-") and word not in ("-m", "--multirun") for word in arguments)
    is_follower = os.environ.get("RANK", "0") != "0"  # Under torchrun, only the first rank has children.
    return not (_names_command(arguments) or has_flag or is_follower)


def _names_command(arguments: Sequence[str]) -> bool:
    return bool(arguments) and arguments[0].isalpha() and list(arguments[1:2]) != ["="]


def close_abandoned_sweeps(quiet: bool) -> None:
    if any(not is_held(marker) for marker in Path().glob("outputs/*/.running")):
        # Imported here because it is rarely needed, and `list` must start quickly.
        from runner.sweep.recovery import close_abandoned

        for sentence in close_abandoned():
            if not quiet:
                print(sentence, file=sys.stderr)


def _dispatch(arguments: list[str]) -> int:
    module = "train"
    if _names_command(arguments):
        word = arguments.pop(0)
        if word not in COMMANDS:
            raise RequestError(
                f"There is no command '{word}'.{did_you_mean(word, COMMANDS)} The commands are "
                f"{', '.join(COMMANDS)}; to train, give key=value settings."
            )
        module = COMMANDS[word]
    close_abandoned_sweeps(quiet=module == "resume")
    return int(importlib.import_module(f"runner.cli.{module}").main(arguments))
