"""DataLoader workers whose failure is reported between two steps, with its cause."""

import math
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, default_convert, get_worker_info

from utils.errors import UserError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_LONGEST_TMPDIR = 75  # bytes; a worker makes a socket in it, whose whole path may have only 107


@dataclass(frozen=True)
class Workers:
    count: int = 0
    start_method: str | None = None
    pin_memory: bool = False

    @contextmanager
    def map(self, dataset: Dataset, requests: Iterable[Any]) -> Iterator[Iterator[Any]]:
        """`dataset[request]` for each request, in order. No worker outlives the block."""
        count = 0 if multiprocessing.current_process().daemon else self.count  # as a pool's worker, it may start none
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=requests,
            num_workers=count,
            collate_fn=_in_shared_memory if count else None,
            pin_memory=self.pin_memory,
            multiprocessing_context=self.start_method if count else None,
            worker_init_fn=_prepare_worker,
            generator=torch.Generator(),  # or starting a loader would move the global random state
        )
        handler = signal.getsignal(signal.SIGCHLD)
        started = iter(loader)
        if signal.getsignal(signal.SIGCHLD) is not handler:  # PyTorch's raises anywhere, mid-update too
            signal.signal(signal.SIGCHLD, handler or signal.SIG_DFL)
        processes = list(getattr(started, "_workers", []))
        results = _explaining_failures(started, processes)
        del started  # PyTorch stops the workers when the last reference goes
        try:
            yield results
        except BaseException:
            for process in processes:  # or the loader would wait for each to finish its work
                process.kill()
            raise
        finally:
            results.close()
            for process in processes:
                process.kill()
                process.join()


def empty_pixels(*shape: int) -> torch.Tensor:
    """An empty uint8 tensor. A worker allocates it in shared memory, which saves a copy."""
    if get_worker_info() is not None:
        with suppress(RuntimeError):  # `_in_shared_memory` tries again, and says why it fails
            storage = torch.UntypedStorage._new_shared(math.prod(shape))
            return torch.empty(0, dtype=torch.uint8).set_(storage).view(shape)
    return torch.from_numpy(np.empty(shape, np.uint8))  # NumPy asks for huge pages, which are quicker to fill


def _prepare_worker(_: int) -> None:
    for number in STOP_SIGNALS:  # the parent needs its workers until it has saved
        signal.signal(number, signal.SIG_IGN)
    if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TMPDIR:
        tempfile.tempdir = "/tmp"
    # Two threads hand the results over. They would only print an error, and the parent would wait forever.
    Queue._on_queue_feeder_error = staticmethod(lambda error, _: _exit_with(error))  # type: ignore[attr-defined]
    sys.excepthook = lambda _, error, __: _exit_with(error)


def _exit_with(error: BaseException) -> None:
    traceback.print_exception(error)
    os._exit(1)


def _in_shared_memory(result: Any) -> Any:
    """Moves a result into shared memory. The queue's thread would do so too, but could not say why it fails."""
    converted = default_convert(result)
    try:
        return tree_map_only(torch.Tensor, torch.Tensor.share_memory_, converted)
    except RuntimeError as error:  # returned, because raised it would arrive wrapped in a traceback
        return UserError(
            f"a loader worker can't put its batch into /dev/shm ({str(error).splitlines()[0]}): give that more "
            "room, as with docker run --shm-size 8g, or use fewer --num_workers"
        )


def _explaining_failures(results: Iterator[Any], processes: list[BaseProcess]) -> Generator[Any, None, None]:
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    except (RuntimeError, OSError, EOFError) as error:
        for process in processes:
            process.join(0.1)
            code = process.exitcode or 0  # a living worker has none
            if code > 0:
                raise UserError(
                    f"a loader worker exited with status {code}, and its error is above: if your program ran again "
                    'in it, put its work under `if __name__ == "__main__":`'
                ) from error
            if code < 0:
                name = signal.Signals(-code).name
                raise UserError(
                    f"a loader worker was killed by {name} (SIGKILL usually means that memory ran out, and SIGBUS that "
                    "/dev/shm did, which Docker's --shm-size sets): try fewer --num_workers"
                ) from error
        raise
