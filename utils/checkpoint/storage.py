"""Checkpoints on the disk: each is a folder of tensor files and a manifest, which appears whole or not at all.

The latest few stay, and so does the best on each validation set that the run has had.
"""

import io
import json
import os
import shutil
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from heads import MARGINS
from utils.cluster import Cluster
from utils.errors import UserError
from utils.files import sync_folder, write_durably
from utils.messages import note, warn

from .run_folder import FORMAT_VERSION, checkpoint_path, checkpoint_steps, require_known_version

WRITERS = 4  # threads


class DamagedCheckpoint(UserError):
    """Whoever has an earlier checkpoint to turn to catches it."""

    @property
    def cause(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return f"{self.cause}: restore it, or name another checkpoint"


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
        found = {}
        for name in self.manifest["files"]:
            stem, *rows = name.removesuffix(".pt").rsplit("-", 2)
            if stem == head and len(rows) == 2:
                found[name] = range(int(rows[0]), int(rows[1]))
        return found

    def training_state(self) -> dict[str, Any]:
        """training.pt in today's format: what each component saved, by its name."""
        saved = self.read("training.pt")
        if self.manifest["format_version"] == 1:
            return _training_state_of_format_1(saved, self.manifest["options"]["loss"])
        return saved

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
        checksummed = _ChecksummedFile(file)
        torch.save(content, checksummed)  # type: ignore[arg-type]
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


def is_best(run: Path, score: float, scored_on: str, val_path: list[str]) -> bool:
    rivals = [m for m in _scored(run).values() if _same_set(m, {"scored_on": scored_on, "val_path": val_path})]
    return all(score > rival["score"] for rival in rivals)


def prune_checkpoints(run: Path, keep: int) -> None:
    """The link `best` points at the best on the set that was used last. What can't be deleted is only a warning."""
    scored = _scored(run)
    best = {}  # for each step, the best step on the same set
    for step, facts in scored.items():
        rivals = [other for other in scored if _same_set(scored[other], facts)]
        best[step] = max(rivals, key=lambda rival: scored[rival]["score"])
    folder = run / "checkpoints"
    if best:
        name = checkpoint_path(run, best[max(best)]).name
        try:
            (folder / ".best").unlink(missing_ok=True)
            (folder / ".best").symlink_to(name)
            (folder / ".best").replace(folder / "best")
        except OSError as error:
            note(f"{folder / 'best'} can't be made ({error.strerror}); the best is {name}")
    for leftover in folder.glob(".deleting-*"):
        shutil.rmtree(leftover, ignore_errors=True)  # it has had its warning
    for step in checkpoint_steps(run)[:-keep]:
        if step not in best.values():
            path = checkpoint_path(run, step)
            try:  # renamed first, so that it is never seen half deleted
                shutil.rmtree(path.rename(folder / f".deleting-{uuid.uuid4().hex}"))
            except OSError as error:
                warn(f"{path} can't be deleted ({error.strerror}); later saves try again")


def last_sound_checkpoint(run: Path, last_good_step: int) -> str:
    """For a message. That step's own update led to the weights that fail, so a sound checkpoint is from before it."""
    steps = checkpoint_steps(run)
    sound = [step for step in steps if step < last_good_step]
    if not sound:
        return "no checkpoint is from before the update that led there, so start anew"
    first = "move the later ones out of checkpoints/, and " if sound[-1] < steps[-1] else ""
    return f"the last sound checkpoint is {checkpoint_path(run, sound[-1])}: {first}resume"


def _scored(run: Path) -> dict[int, dict[str, Any]]:
    found = {}
    for step in checkpoint_steps(run):
        with suppress(DamagedCheckpoint):  # it is named if it is ever needed
            manifest = Checkpoint(checkpoint_path(run, step)).manifest
            if manifest["score"] is not None:
                found[step] = manifest | {"val_path": manifest["options"]["val_path"][:1]}
    return found


def _same_set(rival: dict[str, Any], facts: dict[str, Any]) -> bool:
    """`scored_on` is a checksum of the set. Format 1 has a list of names there, so its sets go by their paths.

    A newer checkpoint is no rival to one of format 1, whose best therefore always stays.
    """
    if isinstance(rival["scored_on"], list):
        return rival["val_path"] == facts["val_path"]
    return rival["scored_on"] == facts["scored_on"]


def _training_state_of_format_1(saved: dict[str, Any], loss: str) -> dict[str, Any]:
    """Only training.pt differs from format 2. It has four flat dicts, with optimiser state under "parameter/state"."""
    by_parameter: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, tensor in saved["backbone optimiser"].items():
        parameter, name = key.rsplit("/", 1)
        by_parameter[parameter][name] = tensor
    optimizer = "AdamW" if "step" in saved["head optimiser"] else "SGD"
    margin = saved[f"loss {loss}"]
    return {
        "backbone": {
            "kind": f"the optimiser {optimizer}",
            "optimizer": {"state": dict(by_parameter), "param_groups": []},
        },
        "head": {
            "kind": f"the loss {MARGINS[loss].__name__ if loss in MARGINS else loss}",
            "module": {key: tensor for key, tensor in margin.items() if "/" not in key},
            "optimizer": {key: tensor for key, tensor in margin.items() if "/" in key} | saved["head optimiser"],
        },
        "loss_scale": {"kind": "fp16" if saved["loss scale"] else "no loss scaling", "module": saved["loss scale"]},
    }
