"""Checkpoints on the disk: each is a folder of tensor files and a manifest, which appears whole or not at all.

The latest few stay, and so does the best on each validation set that the run has had.
"""

import io
import json
import os
import shutil
import sys
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from heads import MARGINS
from models import Probe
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


def all_damaged(run: Path) -> UserError:
    return UserError(f"every checkpoint of {run} is damaged: restore one, or start anew in another --out_dir")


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
        """training.pt in today's format: what each component saved, by its name."""
        saved = self.read("training.pt")
        if self.manifest["format_version"] == 1:
            return _training_state_of_format_1(saved, self.manifest["options"]["loss"])
        if self.manifest["format_version"] == 2 and "ema" in saved:  # it had the full decay from the start
            saved["ema"]["steps"] = sys.maxsize if self.has_useful_average() else 0
        return saved

    def initial_share(self) -> float:
        """Of the weights from before the first step, in the moving average. Format 2 did not correct it for them."""
        facts = self.manifest
        is_uncorrected = facts["format_version"] == 2 and "ema.pt" in facts["files"]
        return facts["options"]["ema"] ** (facts["step"] - facts["skipped"][0]) if is_uncorrected else 0.0

    def has_useful_average(self) -> bool:
        return "ema.pt" in self.manifest["files"] and self.initial_share() <= 0.5

    def probe(self, weights: str) -> Probe | None:
        """What the network computed with the weights of that file. Formats 1 and 2 don't say."""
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


def rivalry(val_path: list[str], best_by: str | None) -> tuple[str, ...]:
    """Format 1 has no checksum of its validation set, so its scores compare with those for which this is the same."""
    return (*val_path[:1], best_by) if best_by else tuple(val_path[:1])


def is_best(run: Path, score: float, scored_on: str, val_path: tuple[str, ...]) -> bool:
    scored = _scored(_folders(run))
    return all(score > rival.score for rival in scored if rival.set in (scored_on, val_path))


def note_a_new_set(run: Path, scored_on: str, val_path: tuple[str, ...]) -> None:
    """Before the first score on it is stored, since `best` will then point at that checkpoint, however it scores."""
    scored = _scored(_folders(run))
    if scored and not any(each.set in (scored_on, val_path) for each in scored):
        note(
            "the validation set's pixels or labels are not those that the run was scored on, or --best_by differs, so "
            f"checkpoints/best starts afresh; the earlier best is kept as {_winners(_folders(run))[-1]}"
        )


def best_checkpoint(run: Path) -> Path:
    """By the scores, because `scp -r` and `zip -r` turn the link `best` into a folder, which then goes stale."""
    copy = run / "checkpoints" / "best"
    winners = _winners([*_folders(run), copy])
    return winners[-1] if winners else copy


def best_scores(run: Path) -> dict[str, float | None]:
    """Of the best checkpoint, by tag. Format 1 has none."""
    winners = _winners(_folders(run))
    return Checkpoint(winners[-1]).manifest.get("scores", {}) if winners else {}


def prune_checkpoints(run: Path, keep: int) -> None:
    """The link `best` points at the best on the set that was used last. What can't be deleted is only a warning."""
    folder, link = run / "checkpoints", run / "checkpoints" / "best"
    try:
        if link.is_dir() and not link.is_symlink():
            _dissolve(link)
    except (OSError, DamagedCheckpoint) as error:
        warn(f"{link} is a folder, and can't be turned into a link ({error.args[-1]}): move it away")
    best = _winners(_folders(run))
    if best:
        try:
            (folder / ".best").unlink(missing_ok=True)
            (folder / ".best").symlink_to(best[-1].name)
            (folder / ".best").replace(link)
        except OSError as error:
            note(f"{link} can't be made ({error.strerror}); the best is {best[-1].name}")
    for leftover in folder.glob(".deleting-*"):
        shutil.rmtree(leftover, ignore_errors=True)  # it has had its warning
    for path in _folders(run)[:-keep]:
        if path not in best:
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


def _dissolve(copy: Path) -> None:
    """A copy of a checkpoint goes, unless it is the only one of its step."""
    original = checkpoint_path(copy.parent.parent, Checkpoint(copy).manifest["step"])
    copy.rename(copy.with_name(f".deleting-{uuid.uuid4().hex}") if original.exists() else original)


def _folders(run: Path) -> list[Path]:
    return [checkpoint_path(run, step) for step in checkpoint_steps(run)]


class _Scored(NamedTuple):
    step: int
    folder: Path
    score: float
    set: str | tuple[str, ...]  # a checksum of the validation set; format 1 has none, and gives its path
    path: tuple[str, ...]


def _scored(folders: list[Path]) -> list[_Scored]:
    found = []
    for folder in folders:
        with suppress(DamagedCheckpoint):  # it is named if it is ever needed
            facts = Checkpoint(folder).manifest
            if facts["score"] is not None:
                path = rivalry(facts["options"]["val_path"], facts["options"].get("best_by"))
                scored_on = path if facts["format_version"] == 1 else facts["scored_on"]
                found.append(_Scored(facts["step"], folder, facts["score"], scored_on, path))
    return sorted(found, key=lambda each: each.step)


def _winners(folders: list[Path]) -> list[Path]:
    """The best on each validation set, with that of the set which was used last at the end. The earlier wins a tie.

    A newer checkpoint is no rival to one of format 1, whose best therefore always stays.
    """
    leaders: dict[object, _Scored] = {}
    for each in _scored(folders):
        rivals = [leaders.get(each.path), leaders.pop(each.set, None), each]
        leaders[each.set] = max(filter(None, rivals), key=lambda rival: rival.score)
    return [leader.folder for leader in leaders.values()]


def _training_state_of_format_1(saved: dict[str, Any], loss: str) -> dict[str, Any]:
    """It has four flat dicts, with optimiser state under "parameter/state"."""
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
