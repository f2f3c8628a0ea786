"""An error that the user can mend ends the program with one line, and no traceback."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType

import torch

from data import DataError
from models import BackboneError


class UserError(Exception):
    """Its message names the file or flag, the cause and the way out."""


USER_ERRORS = (UserError, DataError, BackboneError)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only PyTorch's allocator has an exception for it. cuDNN says that it finds no engine, for one."""
    in_other_words = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED", "unable to find an engine")
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in in_other_words)


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns a refused argument, or a lack of memory while building, into one line."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{what}: {error}") from None
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        way_out = "free the GPUs, name more --gpus, or lower --workspace_mib or --feature_dim"
        raise UserError(f"{what} doesn't fit into a GPU's free memory: {way_out}") from None


def report_errors_in_one_line() -> None:
    """For errors that nothing catches. A program that calls a script's `main` can still catch them."""
    sys.excepthook = _report
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")


def run_script(main: Callable[[], object]) -> None:
    report_errors_in_one_line()
    try:
        main()
    except USER_ERRORS as error:
        sys.exit(_one_line(error))
    except KeyboardInterrupt:
        sys.exit(130)


def _one_line(error: BaseException) -> str:
    """Notes that were added to the error follow on lines of their own, such as text that is ready to paste."""
    return "\n".join([f"error: {' '.join(str(error).splitlines())}", *getattr(error, "__notes__", [])])


def _report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if isinstance(error, USER_ERRORS):
        print(_one_line(error), file=sys.stderr)
    elif not isinstance(error, KeyboardInterrupt):
        sys.__excepthook__(kind, error, traceback)
