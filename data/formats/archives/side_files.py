"""The class names and cameras that tools/prepare.py keeps beside a .rec. docs/prepare.md has the format."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...messages import DataError
from ...sets import Labelled, Names

FORMAT = 1


def side_files(rec: Path) -> list[Path]:
    """The manifest, the class names and the cameras."""
    return [rec.with_suffix(suffix) for suffix in (".shardhead.json", ".classes.jsonl", ".cameras.int32")]


def side_file_contents(rec: Path, data: Labelled, rec_bytes: int) -> Iterator[tuple[Path, Iterator[bytes]]]:
    manifest, classes, cameras = side_files(rec)
    facts = {"format": FORMAT, "bytes": rec_bytes, "classes": len(data.class_names), "cameras": data.num_cameras}
    yield manifest, iter([json.dumps(facts).encode() + b"\n"])
    yield classes, (json.dumps(name).encode() + b"\n" for name in data.class_names)
    if data.cameras is not None:
        yield cameras, iter([data.cameras.astype("<i4").tobytes()])


def read_side_files(rec: Path, labels: np.ndarray) -> tuple[Names, np.ndarray | None] | None:
    """Each label's name, and each image's camera. `labels` are those of all the images in `rec`."""
    manifest, classes, cameras = side_files(rec)
    if not manifest.exists() and not classes.exists():
        return None
    try:
        facts = json.loads(manifest.read_bytes())
        if facts["format"] != FORMAT:
            cause = f"has format {facts['format']}, and this release reads {FORMAT}"
            raise DataError(f"{manifest} {cause}: update shardhead, or pack the set again")
        if facts["bytes"] != rec.stat().st_size:
            raise ValueError(f"they describe a file of {facts['bytes']:,} bytes")
        with open(classes, "rb") as lines:
            names = Names.pack(map(json.loads, lines))
        numbers = np.frombuffer(cameras.read_bytes(), "<i4") if facts["cameras"] else None
        if not labels.max() < len(names) == facts["classes"] or (numbers is not None and len(numbers) != len(labels)):
            raise ValueError("they have too few or too many entries")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"{manifest} and {classes.name} don't fit {rec.name} ({error}): copy the whole folder again, "
            "or delete those two to train without the class names"
        ) from None
    return names, numbers
