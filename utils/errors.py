"""An error that the user can mend ends the program with one line, and no traceback."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType

import torch


class UserError(Exception):
    """Its message names the file or flag, the cause and the way out."""


# Only PyTorch's allocator has an exception for it. These are the words of the libraries that allocate for themselves.
_OUT_OF_MEMORY = (
    "CUDA out of memory",  # PyTorch's own, when the compiler wraps it in another error
    "OutOfMemoryError",  # as another node reports that
    "CUDA error: out of memory",  # the runtime, for example when it loads a kernel
    "CUDA driver error: out of memory",
    "[CUDA]: out of memory",  # Triton
    "ran out of memory outside PyTorch's allocator",
    "_ALLOC_FAILED",  # cuBLAS, cuSOLVER, cuSPARSE, cuFFT and cuDNN 8
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",  # cuDNN 9
    "Failed to CUDA calloc",  # NCCL
    "Failed to CUDA malloc",
    "Cuda failure 2 'out of memory'",
    "Cuda failure 'out of memory'",
)
# PyTorch says these when no cuDNN plan could run. A workspace may not have fitted, or the layer may be unsupported.
_MAYBE_OUT_OF_MEMORY = ("unable to find an engine", "Unable to find a valid cuDNN algorithm")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)


def may_be_out_of_memory(error: Exception) -> bool:
    """Such an error is worth a try with less memory, but a message must not blame memory alone."""
    return is_out_of_memory(error) or any(words in str(error) for words in _MAYBE_OUT_OF_MEMORY)


@contextmanager
def if_out_of_memory(cause: str, way_out: str = "free the GPUs, or name more --gpus") -> Iterator[None]:
    """Turns a lack of memory into one line."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"{cause}: {way_out}") from None


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns a refused argument, or a lack of memory while building, into one line."""
    way_out = "free the GPUs, name more --gpus, or lower --workspace_mib or --feature_dim"
    try:
        with if_out_of_memory(f"{what} doesn't fit into a GPU's free memory", way_out):
            yield
    except ValueError as error:
        raise UserError(f"{what}: {error}") from None


def report_errors_in_one_line() -> None:
    """For errors that nothing catches. A program that calls a script's `main` can still catch them."""
    sys.excepthook = _report
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")


def run_script(main: Callable[[], object]) -> None:
    report_errors_in_one_line()
    try:
        main()
    except UserError as error:
        sys.exit(_one_line(error))
    except KeyboardInterrupt:
        sys.exit(130)


def print_error(error: UserError) -> None:
    print(_one_line(error), file=sys.stderr, flush=True)


def first_sentence(error: BaseException) -> str:
    """To quote a library's error, which may run to paragraphs, inside one line."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line.split(". ")[0] or type(error).__name__


def _one_line(error: BaseException) -> str:
    """Notes that were added to the error follow on lines of their own, such as text that is ready to paste."""
    return "\n".join([f"error: {' '.join(str(error).splitlines())}", *getattr(error, "__notes__", [])])


def _report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if isinstance(error, UserError):
        print_error(error)
    elif isinstance(error, UnicodeEncodeError) and (encoding := sys.getfilesystemencoding()) != "utf-8":
        text = error.object[max(error.start - 20, 0) : error.start + 20]
        print_error(UserError(f"the locale's encoding, {encoding}, can't hold the text {text!r}: set PYTHONUTF8=1"))
    elif not isinstance(error, KeyboardInterrupt):
        sys.__excepthook__(kind, error, traceback)
