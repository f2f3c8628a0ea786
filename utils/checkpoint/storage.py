"""A checkpoint on the disk: a folder of tensor files and a manifest, which appears whole or not at all."""

import io
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from utils.distributed.cluster import Cluster
from utils.errors import UserError
from utils.files import sync_folder, write_durably

from .run_folder import FORMAT_VERSION, checkpoint_path, checkpoint_steps, require_known_version

WRITERS = 4  # threads


class DamagedCheckpoint(UserError):
    pass


class Checkpoint:
    """Reads one. Every file is held against the manifest's checksum before it is opened."""

    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / "manifest.json"
        try:
            self.manifest: dict[str, Any] = json.loads(path.read_text())
            require_known_version(self.manifest, path)
            if self.manifest.pop("checksum") != _checksum_of(self.manifest):
                raise ValueError("its checksum is wrong")
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{path} is damaged ({error})") from None
        except OSError as error:
            raise UserError(f"{path} can't be read ({error.strerror}): check its permissions and its disk") from None

    def pieces(self, head: str) -> dict[str, range]:
        """The files of that head, with the rows that each holds."""
        parts = {name: name.removesuffix(".pt").rsplit("-", 2) for name in self.manifest["files"]}
        return {name: range(int(p[1]), int(p[2])) for name, p in parts.items() if len(p) == 3 and p[0] == head}

    def read(self, name: str) -> Any:
        """On the host, whichever device it was saved from."""
        path = self.folder / name
        try:
            raw = path.read_bytes()
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{path} is missing") from None
        except OSError as error:
            raise UserError(f"{path} can't be read ({error.strerror}): check its permissions and its disk") from None
        if zlib.crc32(raw) != self.manifest["files"][name]:
            raise DamagedCheckpoint(f"{path} is damaged (its checksum is wrong)")
        return torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)


def write_checkpoint(run: Path, facts: dict[str, Any], files: Iterable[tuple[str, object]], cluster: Cluster) -> None:
    """Each process writes its own `files`. `facts` go into the manifest."""
    folder = checkpoint_path(run, facts["step"])
    partial = folder.with_name("partial")

    @contextmanager
    def writing() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _discard(partial)
            intact = "".join(f"{checkpoint_path(run, step)} is intact; " for step in checkpoint_steps(run)[-1:])
            raise UserError(f"{folder} can't be saved ({error.strerror}): {intact}make room, and resume") from None

    @writing()
    def start() -> None:
        _discard(partial)  # left by a run that was killed
        partial.mkdir(parents=True)

    @writing()
    def write_mine() -> dict[str, int]:
        """Threads checksum, write and sync some files while the next one is copied from its GPU."""
        checksums: dict[str, Future[int]] = {}
        with ThreadPoolExecutor(WRITERS) as pool:
            for name, content in files:
                checksums[name] = pool.submit(_write_tensors, partial / name, content)
                for earlier in list(checksums.values())[-WRITERS - 1 : -WRITERS]:
                    earlier.result()  # which bounds the memory
        return {name: checksum.result() for name, checksum in checksums.items()}

    @writing()
    def finish() -> None:
        _write_manifest(partial, {"format_version": FORMAT_VERSION, **facts, "files": checksums})
        sync_folder(partial)
        partial.rename(folder)
        sync_folder(folder.parent)

    cluster.on_main(start)
    checksums = {name: crc for part in cluster.exchange(cluster.in_unison(write_mine)) for name, crc in part.items()}
    cluster.on_main(finish)


def amend_manifest(folder: Path, facts: dict[str, Any]) -> None:
    """For scores, which are known only after the save."""
    try:
        _write_manifest(folder, Checkpoint(folder).manifest | facts)
    except OSError as error:
        raise UserError(f"the scores of {folder} can't be saved ({error.strerror}): make room, and resume") from None


class _ChecksummedFile:
    """What torch.save writes to. It keeps an error of the disk, which torch.save would report as another."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.checksum = file, 0
        self.error: OSError | None = None

    def write(self, chunk: memoryview) -> None:
        self.checksum = zlib.crc32(chunk, self.checksum)
        try:
            self.file.write(chunk)
        except OSError as error:
            self.error = error

    def flush(self) -> None:
        pass


def _write_tensors(path: Path, content: object) -> int:
    with open(path, "wb") as file:
        torch.save(content, checksummed := _ChecksummedFile(file))  # type: ignore[arg-type]
        if checksummed.error:
            raise checksummed.error
        file.flush()
        os.fsync(file.fileno())
    return checksummed.checksum


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    text = json.dumps(manifest | {"checksum": _checksum_of(manifest)}, indent=1)
    write_durably(folder / "manifest.json", [text.encode()])


def _discard(partial: Path) -> None:
    """On NFS a file that is open can't be deleted, so what remains of the folder gets another name."""
    shutil.rmtree(partial, ignore_errors=True)
    with suppress(OSError):
        partial.rename(partial.with_name(f".deleting-{uuid.uuid4().hex}"))


def set_aside(folder: Path) -> None:
    """Out of the way of the checkpoint that will take its step, but not lost."""
    earlier = len(list(folder.parent.glob(f"{folder.name}.damaged*")))
    folder.rename(folder.with_name(f"{folder.name}.damaged{earlier or ''}"))


def _checksum_of(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
