"""A run's folder: who may write to it, and the files beside its checkpoints. docs/runs.md has the formats."""

import errno
import fcntl
import io
import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from data import Labelled, image_keys
from utils.errors import UserError
from utils.files import write_durably
from utils.messages import note
from utils.nodes import Nodes
from utils.options import Options
from utils.outputs import record_in

from . import upgrade

FORMAT_VERSION = 3

_LONGEST_LINE = 2**16


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:09}"


def checkpoint_steps(run: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in (run / "checkpoints").glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def require_nothing_to_lose(run: Path, may_restart: bool) -> None:
    """Before a new run starts there. With --resume auto, one that ended before its first checkpoint starts again."""
    record = upgrade.run_record(record_in(run / "run.json"))
    has_logged = "format_version" in record and any(line["step"] > 0 for line in read_metrics(run))
    has_saved = has_logged if record["has_saved"] is None else record["has_saved"]
    if checkpoint_steps(run) or (has_logged and not has_saved and not may_restart):
        raise UserError(f"--out_dir {run} holds a run: choose another, or continue with --resume auto")
    if has_saved:
        cause = "holds a run whose checkpoints are not there, and a new start would wipe its logs"
        raise UserError(f"--out_dir {run} {cause}: put checkpoints/ back, or choose another")


def new_run_folder() -> Path:
    name = time.strftime("%Y%m%d-%H%M%S")
    run, attempt = Path("runs", name), 1
    while True:
        try:
            run.mkdir(parents=True)
            return run
        except FileExistsError:
            attempt += 1
            run = Path("runs", f"{name}-{attempt}")
        except OSError as error:
            raise UserError(f"{run} can't be made ({error.strerror}): name another folder by --out_dir") from None


@contextmanager
def claim_folder(options: Options, nodes: Nodes) -> Iterator[Path]:
    """The run's folder, which the main process holds locked."""

    def claim() -> Path:
        run = Path(options.out_dir) if options.out_dir else new_run_folder()
        if re.search("[\ud800-\udfff]", str(run)):
            raise UserError(f"the run's folder {run} has a name that is not UTF-8, which TensorBoard needs: rename it")
        stack.enter_context(locked(run))
        if not options.resume:  # another run may have come and gone since the flags were read
            require_nothing_to_lose(run, may_restart=True)
        return run

    with ExitStack() as stack:
        yield nodes.on_main(claim)


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """The lock ends with this process however it dies, and forked loader workers don't inherit it."""
    try:
        run.mkdir(parents=True, exist_ok=True)
        lock = open(run / ".lock", "a")  # noqa: SIM115
    except OSError as error:
        raise UserError(f"--out_dir {run} can't be written ({error.strerror}): choose another") from None
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"{run} is in use by a run that is still going: stop it, or choose another") from None
            note(f"the file system of {run} has no locks, so see to it that no other run writes there")
        yield


def require_known_version(record: dict[str, Any], path: Path) -> None:
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {record['format_version']}, newer than {FORMAT_VERSION}: update shardhead")


def read_options(run: Path) -> dict[str, Any]:
    """All that run.json holds. Options that came after it was written are absent."""
    path = run / "run.json"
    try:
        record = json.loads(path.read_text())
        require_known_version(record, path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f'{path} can\'t be read ({error}): restore it from "options" in a manifest.json') from None
    return upgrade.run_record(record)


def write_options(run: Path, record: dict[str, Any]) -> None:
    write_durably(run / "run.json", [json.dumps(record, indent=2).encode(), b"\n"])


def write_names(path: Path, names: Iterable[object]) -> None:
    """Line i is the name of class i, as a JSON string."""
    write_durably(path, (json.dumps(str(name)).encode() + b"\n" for name in names))


def read_class_names(run: Path) -> list[str]:
    return list(class_names(run))


def class_names(run: Path) -> Iterator[str]:
    """One at a time, since there may be a hundred million."""
    path = run / "classes.jsonl"
    try:
        with open(path) as lines:
            yield from map(json.loads, lines)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} can't be read ({error}): restore it, and keep checkpoints in their run") from None


def write_column_names(run: Path, names: Mapping[str, list[str]]) -> None:
    """For each column of text, what its indices stand for."""
    if names:
        write_durably(run / "columns.json", [json.dumps(names, indent=1).encode(), b"\n"])
    else:
        (run / "columns.json").unlink(missing_ok=True)  # of a start that saved nothing


def read_column_names(run: Path) -> dict[str, list[str]]:
    path = run / "columns.json"
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} can't be read ({error}): restore it, or start anew with --pretrained {run}") from None


def require_same_classes(run: Path, names: Iterable[object]) -> None:
    for index, (saved, present) in enumerate(zip_longest(class_names(run), map(str, names))):
        if saved != present:
            was, now = ("absent" if name is None else repr(name) for name in (saved, present))
            raise UserError(
                f"class {index} is {was} in {run / 'classes.jsonl'}, but {now} in the data: resume on the same "
                f"classes, or start a new run with --pretrained {run}"
            )


def write_image_index(run: Path, data: Labelled) -> None:
    """images.npy: a run remembers its training images, so that a resume can say what has changed."""
    file = io.BytesIO()
    np.save(file, _index(data))
    write_durably(run / "images.npy", [file.getbuffer()])


def describe_changes(run: Path, data: Labelled, saved_count: int) -> str:
    """How the images differ from the run's, or "". A file that moves to another class counts as relabelled."""
    now = _index(data)
    totals = f"it had {saved_count:,} images, and has {len(now):,}"
    try:
        then = np.load(run / "images.npy")
    except (OSError, ValueError, EOFError):
        return totals if len(now) != saved_count else ""
    if np.array_equal(then, now):
        return ""
    gone, new = _surplus(then, now), _surplus(now, then)
    removed, added = len(_surplus(gone[:, 1:2], new[:, 1:2])), len(_surplus(new[:, 1:2], gone[:, 1:2]))
    if not len(gone) + len(new):
        return "it has the same images in another order"
    return f"{added:,} added, {removed:,} removed and {len(gone) - removed:,} relabelled or moved; {totals}"


def _index(data: Labelled) -> np.ndarray:
    """uint32 [N, 3]: checksums of each image's folder and name, and its class."""
    return np.column_stack([image_keys(data.images), data.labels.astype(np.uint32)])


def _surplus(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The rows that remain when each of `others` cancels one equal row."""
    both = np.ascontiguousarray(np.concatenate([rows, others]))
    _, first, kinds = np.unique(both.view(f"V{4 * both.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    counts = np.bincount(kinds, np.repeat([1, -1], [len(rows), len(others)])).astype(np.int64)
    return both[first].repeat(counts.clip(min=0), axis=0)


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """The lines of metrics.jsonl, without one that a crash cut short."""
    path = run / "metrics.jsonl"
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValueError):
            yield json.loads(line)


def drop_steps_after(run: Path, step: int) -> None:
    """A resumed run takes those steps again."""
    kept = [json.dumps(line).encode() + b"\n" for line in read_metrics(run) if line["step"] <= step]
    write_durably(run / "metrics.jsonl", kept)


def without_nan(scalars: Mapping[str, float | None]) -> dict[str, float | None]:
    """JSON has no NaN, so that becomes null."""
    return {tag: value if value is not None and math.isfinite(value) else None for tag, value in scalars.items()}


def append_metrics(run: Path, step: int, scalars: Mapping[str, float | None]) -> None:
    """metrics.jsonl has one line for each step that logged or validated."""
    record = without_nan(scalars)
    with open(run / "metrics.jsonl", "r+b") as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(max(0, end - _LONGEST_LINE))
        last = b"".join(file.read().splitlines(keepends=True)[-1:])
        if last.startswith(b'{"step": %d,' % step):
            line = json.dumps(json.loads(last) | record).encode().ljust(len(last) - 1) + b"\n"
            file.write(b" " * (len(line) - len(last)))  # a full disk must fail here, before the old line is touched
            file.flush()
            file.seek(end - len(last))
            file.write(line)
        else:
            file.write(json.dumps({"step": step, **record}).encode() + b"\n")
