"""The folder of --out. train.rec appears in it last, so a folder with that file holds a whole set."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from data import Labelled
from data.formats.archives import UNFINISHED
from data.formats.recordio import MOST_CLASSES, image_record, write_side_files
from utils.errors import UserError
from utils.files import sync_folder, write_durably
from utils.messages import progress
from utils.outputs import Inputs, require_output_folder

_RECORDS = "records.partial"


def require_empty(out: Path, inputs: Inputs = ()) -> None:
    require_output_folder("--out", out, inputs, writes=["*"], is_ours=False, spares=[UNFINISHED, "lost+found"])


@contextmanager
def unfinished(out: Path) -> Iterator[Path]:
    """A folder to work in. Its files move into `out` if the block ends well, and are deleted otherwise."""
    work, is_new = out / UNFINISHED, not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    with _locked(out):
        require_empty(out)
        shutil.rmtree(work, ignore_errors=True)  # what a killed run left
        work.mkdir()
        try:
            yield work
            for file in set(work.iterdir()) - {work / _RECORDS}:
                file.rename(out / file.name)
            sync_folder(out)
            (work / _RECORDS).rename(out / "train.rec")
            sync_folder(out)
        finally:
            shutil.rmtree(work, ignore_errors=True)
            if is_new:
                with suppress(OSError):  # it is not empty if the packing succeeded
                    out.rmdir()


def write_set(work: Path, data: Labelled, images: Iterable[bytes], size: tuple[int, int]) -> None:
    """Writes `images` with the labels of `data`. There is no header record, so InsightFace reads every key."""
    if len(data.class_names) > MOST_CLASSES:
        cause = f"RecordIO's float32 labels can tell only {MOST_CLASSES:,} classes apart"
        raise UserError(f"--data_path has {len(data.class_names):,} classes, and {cause}: pack it in several parts")
    with open(work / _RECORDS, "wb", buffering=2**20) as records, open(work / "train.idx", "wb") as idx:
        written = 0
        counted = progress(images, desc="writing train.rec", total=len(data.labels), unit=" images")
        for key, (encoded, label) in enumerate(zip(counted, data.labels, strict=True)):
            idx.write(b"%d\t%d\n" % (key, written))
            written += records.write(image_record(key, label, encoded))
        for file in (records, idx):
            file.flush()
            os.fsync(file.fileno())
    write_durably(work / "property", [b"%d,%d,%d\n" % (len(data.class_names), *size)])
    write_side_files(work / "train.rec", data, written)


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    descriptor = os.open(out, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EWOULDBLOCK:  # any other error is a file system without locks
                raise UserError(f"another process is packing into --out {out}: wait, or name another folder") from None
        yield
    finally:
        os.close(descriptor)
