"""What a run records of the program that started it, so that its results can be explained and repeated."""

import os
import platform
import subprocess
import sys
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import partial, reduce
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from data import Labelled, image_checksums
from heads import MARGINS
from models import BACKBONES
from models.pretrained import file_of
from utils.checkpoint.trained import insightface_backbone, latest_checkpoint
from utils.options import Options
from utils.user_code import imported_files

_ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = ("shardhead", "torch", "torchvision", "numpy", "pillow", "timm")


def class_name(trainer: type) -> str:
    """FILE.CLASS, whether the file runs as a script or is imported, and wherever it lies."""
    file = _file_of(trainer)
    return f"{file.stem if file else trainer.__module__}.{trainer.__qualname__}"


def describe_start(trainer: type, options: Options, step: int) -> tuple[dict[str, Any], dict[str, bytes]]:
    """An entry for run.json's `starts`, and the files of uncommitted code that it names."""
    start = {
        "after_step": step,
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": sys.orig_argv,
        "flags": options.flags,  # which differ from the command's where a program calls `main`
        "working_folder": os.getcwd(),
        "versions": _versions(),
    }
    checkouts, copies, files, tops = [], {}, {}, [_checkout_of(_ROOT)]
    for file in filter(None, map(_file_of, (trainer, BACKBONES.get(options.backbone), MARGINS.get(options.loss)))):
        if not file.is_relative_to(_ROOT):
            tops.append(_checkout_of(file.parent))
            if not tops[-1] and file.is_file():
                content = file.read_bytes()
                name = f"code-{zlib.crc32(content):08x}-{file.name}"
                copies[str(file)], files[name] = name, content
    for top in map(Path, dict.fromkeys(filter(None, tops))):
        commit = _git(top, "rev-parse", "--verify", "--quiet", "HEAD").decode().strip()
        changes = _uncommitted(top)
        name = f"changes-{zlib.crc32(changes):08x}.diff"
        checkouts.append({"folder": str(top), "commit": commit or None, "changes": name if changes else None})
        if changes:
            files[name] = changes
    return start | {"checkouts": checkouts, "copies": copies}, files


def checksums_of_inputs(train: Labelled, options: Options) -> dict[str, str | None]:
    """More of that entry, since a set or a file of weights may change under the same path."""
    arrays = [image_checksums(train.images), train.labels, *train.columns.values()]
    source, weights = options.pretrained or "none", None
    if not options.resume and source not in ("none", "imagenet") and (path := file_of(source)).exists():
        if path.is_dir():
            path = insightface_backbone(path) or latest_checkpoint(path).folder / "backbone.pt"
        with open(path, "rb") as file:
            weights = _checksum(iter(partial(file.read, 2**24), b""))
    return {"data": _checksum(array.tobytes() for array in arrays), "weights": weights}


def _checksum(chunks: Iterable[bytes]) -> str:
    return f"{reduce(lambda crc, chunk: zlib.crc32(chunk, crc), chunks, 0):08x}"


def _checkout_of(folder: Path) -> str:
    return os.fsdecode(_git(folder, "rev-parse", "--show-toplevel")).rstrip("\n")


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _uncommitted(top: Path) -> bytes:
    """A patch for `git apply`. Of the files that git does not know, it has those that this program has imported."""
    as_a_patch = "diff", "--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/"
    own = (os.path.realpath(file) for file in imported_files() if "-packages/" not in file)
    imported = sorted(file for file in own if file.startswith(f"{top}/"))
    new = _git(top, "ls-files", "-z", "--others", "--exclude-standard", "--", *imported) if imported else b""
    added = (_git(top, *as_a_patch, "--no-index", os.devnull, os.fsdecode(file)) for file in new.split(b"\0")[:-1])
    return _git(top, *as_a_patch, "HEAD") + b"".join(added)


def _git(folder: Path, *arguments: str) -> bytes:
    """Empty where there is no git, or no checkout."""
    try:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return b""


def _file_of(code: object) -> Path | None:
    """That defines a class or a function."""
    while isinstance(code, partial):
        code = code.func
    file = getattr(sys.modules.get(getattr(code, "__module__", "")), "__file__", None)
    return Path(file).resolve() if file else None
