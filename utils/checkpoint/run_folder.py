"""A run's folder: who may write to it, and its run.json and classes.jsonl. docs/runs.md has the format."""

import errno
import fcntl
import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields
from itertools import count, zip_longest
from pathlib import Path
from typing import Any

from utils.config.options import Options
from utils.distributed.cluster import Cluster
from utils.errors import UserError
from utils.files import write_durably

FORMAT_VERSION = 2


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:09}"


def checkpoint_steps(run: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in (run / "checkpoints").glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def has_results(run: Path) -> bool:
    metrics = run / "metrics.jsonl"
    return bool(checkpoint_steps(run)) or (metrics.is_file() and metrics.stat().st_size > 0)


def new_run_folder() -> Path:
    for attempt in count(1):
        run = Path("runs", time.strftime("%Y%m%d-%H%M%S") + (f"-{attempt}" if attempt > 1 else ""))
        try:
            run.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"{run} can't be made ({error.strerror}): name another folder by --out_dir") from None
        break
    return run


@contextmanager
def claim_folder(options: Options, cluster: Cluster) -> Iterator[Path]:
    """The run's folder, which the main process holds locked."""

    def claim() -> Path:
        run = Path(options.out_dir) if options.out_dir else new_run_folder()
        if re.search("[\ud800-\udfff]", str(run)):
            raise UserError(f"the run's folder {run} has a name that is not UTF-8, which TensorBoard needs: rename it")
        stack.enter_context(locked(run))
        if not options.resume and checkpoint_steps(run):  # another run came and went since the flags were read
            raise UserError(f"--out_dir {run} holds a run: choose another, or continue with --resume auto")
        return run

    with ExitStack() as stack:
        yield cluster.on_main(claim)


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """The lock ends with this process however it dies, and forked loader workers don't inherit it."""
    try:
        run.mkdir(parents=True, exist_ok=True)
        lock = open(run / ".lock", "w")  # noqa: SIM115
    except OSError as error:
        raise UserError(f"--out_dir {run} can't be written ({error.strerror}): choose another") from None
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"{run} is in use by a run that is still going: stop it, or choose another") from None
            print(f"note: the file system of {run} has no locks, so see to it that no other run writes there")
        yield


def require_known_version(record: dict[str, Any], path: Path) -> None:
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format {record['format_version']}, newer than {FORMAT_VERSION}: update shardhead")


def known_options(record: dict[str, Any]) -> dict[str, Any]:
    """Options that came after the record was written keep their defaults."""
    return {option.name: record[option.name] for option in fields(Options) if option.name in record}


def read_options(run: Path) -> dict[str, Any]:
    path = run / "run.json"
    try:
        record = json.loads(path.read_text())
        require_known_version(record, path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f'{path} can\'t be read ({error}): restore it from "options" in a manifest.json') from None
    return known_options(record)


def options_record(options: Options) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **asdict(options)}


def write_options(run: Path, record: dict[str, Any]) -> None:
    write_durably(run / "run.json", [json.dumps(record, indent=2).encode(), b"\n"])


def write_class_names(run: Path, names: Iterable[object]) -> None:
    """Line i is the name of class i, as a JSON string."""
    write_durably(run / "classes.jsonl", (json.dumps(str(name)).encode() + b"\n" for name in names))


def read_class_names(run: Path) -> list[str]:
    path = run / "classes.jsonl"
    try:
        with open(path) as lines:
            return list(map(json.loads, lines))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} can't be read ({error}): restore it, and keep checkpoints in their run") from None


def require_same_classes(run: Path, names: Iterable[object]) -> None:
    path = run / "classes.jsonl"
    try:
        with open(path) as lines:
            for index, (saved, present) in enumerate(zip_longest(map(json.loads, lines), map(str, names))):
                if saved != present:
                    was, now = ("absent" if name is None else repr(name) for name in (saved, present))
                    raise UserError(
                        f"class {index} is {was} in {path}, but {now} in the data: resume on the same classes, "
                        f"or start a new run with --pretrained {run}"
                    )
    except (OSError, ValueError) as error:
        raise UserError(f"{path} can't be read ({error}): restore it, or start anew with --pretrained {run}") from None
