"""A signal to stop only sets a flag, so that the run stops between two steps, saved."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from data import STOP_SIGNALS
from utils.nodes import Nodes


class StopSignals(ExitStack):
    """A context manager. Inside it, output that can't be written is dropped, so that it can't prevent a save."""

    def __init__(self, nodes: Nodes) -> None:
        super().__init__()
        self._nodes, self._numbers = nodes, list[int]()

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means to go on
                    self.callback(signal.signal, number, signal.signal(number, self._remember))
        if sys.stdout is not None:
            self.enter_context(redirect_stdout(_Unbreakable(sys.stdout)))  # type: ignore[type-var]
        if sys.stderr is not None:
            self.enter_context(redirect_stderr(_Unbreakable(sys.stderr)))  # type: ignore[type-var]
        return self

    def received(self) -> bool:
        """Whether any node has got a signal."""
        return self._nodes.any([bool(self._numbers)])[0]

    def exit(self, step: int, run: Path) -> None:
        """Exits with the status that a shell gives for the signal."""
        print(f"\nstopped and saved at step {step}; continue with --resume {run}", file=sys.stderr)
        print(end="", flush=True)
        sys.exit(128 + next(iter(self._numbers), signal.SIGTERM))

    def _remember(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self._numbers:  # a second Ctrl-C stops at once
            raise KeyboardInterrupt
        self._numbers.append(number)


class _Unbreakable:
    """A stream whose pipe or terminal may close, or whose disk may fill."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, output: Callable[[], object]) -> None:
        try:
            output()
        except OSError:
            with suppress(OSError), open(os.devnull, "w") as nowhere:  # or Python's last flush changes the exit status
                os.dup2(nowhere.fileno(), self._stream.fileno())
