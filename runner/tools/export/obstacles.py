"""Turns a failed export into a message that names the operator in the way."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from runner.common.text import first_line, some_of
from runner.common.tracebacks import own_traceback
from runner.errors import RequestError, UnsupportedError


def no_kernel(operators: list[str]) -> UnsupportedError:
    names = sorted({name.partition(".")[0] for name in operators})
    return UnsupportedError(
        f"ExecuTorch has no kernel for {some_of(names)}. Replace the layer that uses it. "
        "For a backward operator, it is enough to freeze all layers up to that one (model.freeze)."
    )


@contextmanager
def naming_the_obstacle() -> Iterator[None]:
    """The model has run in PyTorch, so whatever fails now is a limit of tracing or of ExecuTorch."""
    try:
        yield
    except (UnsupportedError, RequestError, MemoryError):
        raise
    except Exception as error:
        if "Missing out variants" in str(error):
            raise no_kernel(re.findall(r"\w+::\w+", str(error))) from error
        own = re.search(r"\(([^()]+, line \d+)\)\.$", own_traceback(error) or "", re.MULTILINE)
        raise UnsupportedError(_explain(error, f" ({own[1]})" if own else "")) from error


def _explain(error: BaseException, place: str) -> str:
    if isinstance(error, GuardOnDataDependentSymNode):
        return (
            f"aten::item is in the way{place}: Python decides by a tensor's value, and a program is one "
            "fixed graph. Use torch.where."
        )
    while error.__cause__ and not re.search(r"aten[.:]", str(error)):
        error = error.__cause__
    operator = re.search(r"aten[.:]+(\w+)", str(error))
    subject = f"aten::{operator[1]} is in the way" if operator else "The model cannot be traced"
    cause = first_line(error)[:200].rstrip(".")
    return f"{subject}{place}: {cause}. Use other torch operators there."


@contextmanager
def explaining_kernels() -> Iterator[None]:
    """The runtime raises a bare error code, and names the operator only on standard error."""
    with tempfile.TemporaryFile("w+", errors="replace") as log, redirect_stderr(log):
        before = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        except RuntimeError as error:
            log.seek(0)
            text = log.read()
            operator = re.search(r"in operator (\w+::\w+)", text)
            cause = re.search(r"Check failed.*", text)
            raise UnsupportedError(
                f"ExecuTorch cannot run {operator[1] if operator else 'the program'} as this model uses it: "
                f"{cause[0].strip(' .') if cause else error}. Change that layer."
            ) from error
        finally:
            os.dup2(before, 2)
            os.close(before)
