"""Checkpoints on the disk: each is a folder of tensor files and a manifest, which appears whole or not at all."""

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

from models import Probe
from utils.errors import UserError
from utils.files import sync_folder, write_durably
from utils.nodes import Nodes

from . import upgrade
from .run_folder import FORMAT_VERSION, checkpoint_path, checkpoint_steps, require_known_version

WRITERS = 4  # threads


class DamagedCheckpoint(UserError):
    """It is caught wherever an earlier checkpoint can serve in its place."""

    @property
    def cause(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return f"{self.cause}: restore it, or name another checkpoint"


def all_damaged(run: Path) -> UserError:
    return UserError(f"every checkpoint of {run} is damaged: restore one, or start anew in another --out_dir")


class Checkpoint:
    """A checkpoint to read from. Every file is held against the manifest's checksum before it is opened."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, upgrade.manifest(_read_manifest(folder))

    @property
    def run(self) -> Path:
        """Its run's folder, unless it has been taken out of that."""
        return self.folder.resolve().parent.parent

    def pieces(self, head: str) -> dict[str, range]:
        """The files of that head, with the rows that each holds."""
        found = {}
        for name in self.manifest["files"]:
            stem, *rows = name.removesuffix(".pt").rsplit("-", 2)
            if stem == head and len(rows) == 2:
                found[name] = range(int(rows[0]), int(rows[1]))
        return found

    def training_state(self) -> dict[str, Any]:
        """The state of each module and of its optimiser, by the name that `Trainer.add` was given."""
        return upgrade.training_state(self.read("training.pt"), self.manifest)

    def weights_file(self, averaged: bool) -> str:
        return "ema.pt" if averaged and "ema.pt" in self.manifest["files"] else "backbone.pt"

    def probe(self, weights: str) -> Probe | None:
        """What the network computed with the weights of that file."""
        return Probe(**self.read("probe.pt")[weights]) if "probe.pt" in self.manifest["files"] else None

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


def write_checkpoint(run: Path, facts: dict[str, Any], files: Iterable[tuple[str, object]], nodes: Nodes) -> None:
    """Each process writes its own `files`. `facts` go into the manifest."""
    folder = checkpoint_path(run, facts["step"])
    partial = folder.with_name("partial")

    @contextmanager
    def writing() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            _discard(partial)
            steps = checkpoint_steps(run)
            intact = f"{checkpoint_path(run, steps[-1])} is intact; " if steps else ""
            raise UserError(f"{folder} can't be saved ({error.strerror}): {intact}make room, and resume") from None

    @writing()
    def start() -> None:
        _discard(partial)  # left by a run that was killed
        partial.mkdir(parents=True)

    @writing()
    def write_mine() -> dict[str, int]:
        """Threads checksum, write and sync some files while the next one is copied from its GPU."""
        writes: list[tuple[str, Future[int]]] = []
        with ThreadPoolExecutor(WRITERS) as pool:
            for name, content in files:
                writes.append((name, pool.submit(_write_tensors, partial / name, content)))
                if len(writes) > WRITERS:
                    writes[-WRITERS - 1][1].result()  # which bounds the memory
        return {name: checksum.result() for name, checksum in writes}

    @writing()
    def finish() -> None:
        _write_manifest(partial, {"format_version": FORMAT_VERSION, **facts, "files": checksums})
        sync_folder(partial)
        partial.rename(folder)
        sync_folder(folder.parent)

    nodes.on_main(start)
    with nodes.together():
        mine = write_mine()
    checksums = {name: checksum for of_node in nodes.all_gather(mine) for name, checksum in of_node.items()}
    nodes.on_main(finish)


def add_to_manifest(folder: Path, facts: dict[str, Any]) -> None:
    try:
        _write_manifest(folder, _read_manifest(folder) | facts)
    except OSError as error:
        raise UserError(f"the scores of {folder} can't be saved ({error.strerror}): make room, and resume") from None


def out_of_sight(folder: Path) -> Path:
    """A name for a folder that is about to be deleted."""
    return folder.with_name(f".deleting-{uuid.uuid4().hex}")


class _ChecksummedFile:
    """A file that computes its CRC-32 as it is written, and keeps any OSError, which torch.save would disguise."""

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
        checksummed = _ChecksummedFile(file)
        torch.save(content, checksummed)  # type: ignore[arg-type]
        if checksummed.error:
            raise checksummed.error
        file.flush()
        os.fsync(file.fileno())
    return checksummed.checksum


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / "manifest.json"
    try:
        manifest = json.loads(path.read_text())
        require_known_version(manifest, path)
        if manifest.pop("checksum") != _checksum_of(manifest):
            raise ValueError("its checksum is wrong")
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{path} is damaged ({error})") from None
    except OSError as error:
        raise UserError(f"{path} can't be read ({error.strerror}): check its permissions and its disk") from None
    return manifest


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    text = json.dumps(manifest | {"checksum": _checksum_of(manifest)}, indent=1)
    write_durably(folder / "manifest.json", [text.encode()])


def _discard(partial: Path) -> None:
    """On NFS a file that is open can't be deleted, so what remains of the folder gets another name."""
    shutil.rmtree(partial, ignore_errors=True)
    with suppress(OSError):
        partial.rename(out_of_sight(partial))


def _checksum_of(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
