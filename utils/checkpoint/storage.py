"""A checkpoint on the disk: a folder of tensor files and a manifest, which appears whole or not at all."""

import io
import json
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from utils.distributed.cluster import Cluster
from utils.errors import UserError
from utils.files import sync_folder, write_durably

from .run_folder import FORMAT_VERSION, checkpoint_path, checkpoint_steps, require_known_version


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
    """Each process writes its own `files`, one at a time. `facts` go into the manifest."""
    folder = checkpoint_path(run, facts["step"])
    partial = folder.with_name("partial")

    @contextmanager
    def writing() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            intact = "".join(f"{checkpoint_path(run, step)} is intact; " for step in checkpoint_steps(run)[-1:])
            raise UserError(f"{folder} can't be saved ({error.strerror}): {intact}make room, and resume") from None

    @writing()
    def start() -> None:
        if cluster.is_main:
            shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed
            partial.mkdir(parents=True)

    @writing()
    def write_mine() -> dict[str, int]:
        checksums = {}
        for name, content in files:
            torch.save(content, buffer := io.BytesIO())
            write_durably(partial / name, [buffer.getbuffer()])
            checksums[name] = zlib.crc32(buffer.getbuffer())
        return checksums

    @writing()
    def finish() -> None:
        if cluster.is_main:
            manifest = {"format_version": FORMAT_VERSION, **facts, "files": checksums}
            text = json.dumps(manifest | {"checksum": _checksum_of(manifest)}, indent=1)
            write_durably(partial / "manifest.json", [text.encode()])
            sync_folder(partial)
            partial.rename(folder)
            sync_folder(folder.parent)

    cluster.together(start)
    checksums = {name: checksum for part in cluster.together(write_mine) for name, checksum in part.items()}
    cluster.together(finish)


def scores_by_step(run: Path, scored_on: object) -> dict[int, float]:
    """Of the checkpoints that were validated on that set."""
    scores = {}
    for step in checkpoint_steps(run):
        with suppress(DamagedCheckpoint):  # named if it is ever needed
            manifest = Checkpoint(checkpoint_path(run, step)).manifest
            if manifest["score"] is not None and manifest["scored_on"] == scored_on:
                scores[step] = manifest["score"]
    return scores


def prune_checkpoints(run: Path, keep: int, scored_on: object) -> None:
    """Keep the last `keep` and the best, and point the link `best` at that one."""
    scores = scores_by_step(run, scored_on)
    best = max(scores, key=scores.__getitem__, default=None)
    link, new_link, spare = (run / "checkpoints" / name for name in ("best", ".best", "partial"))
    if best is not None:
        try:
            new_link.unlink(missing_ok=True)
            new_link.symlink_to(checkpoint_path(run, best).name)
            new_link.replace(link)
        except OSError as error:
            print(f"note: {link} can't be made ({error.strerror}); the best is {checkpoint_path(run, best).name}")
    for step in checkpoint_steps(run)[:-keep]:
        if step != best:
            shutil.rmtree(checkpoint_path(run, step).rename(spare))  # renamed first, so never seen half deleted


def set_aside(folder: Path) -> None:
    """Out of the way of the checkpoint that will take its step, but not lost."""
    earlier = len(list(folder.parent.glob(f"{folder.name}.damaged*")))
    folder.rename(folder.with_name(f"{folder.name}.damaged{earlier or ''}"))


def _checksum_of(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
