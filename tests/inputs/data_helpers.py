"""Writing small sets in each format, and reading their contents back."""

import io
import itertools
import struct

import numpy as np
import pytest
from PIL import Image

from data import open_training_set
from utils.errors import UserError

MAGIC = struct.pack("<I", 0xCED7230A)


def encoded(shade=0, format="PNG", image=None, **options):
    (image or Image.new("RGB", (8, 6), (shade, 0, 0))).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def write(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded() if content is None else content)
    return path


def contents(labelled):
    """Each image's class and shade."""
    names, images = labelled.class_names, labelled.images
    return [(names[label], images.load(i).getpixel((0, 0))[0]) for i, label in enumerate(labelled.labels)]


def record(labels, image=b"", record_id=0):
    """As MXNet writes it."""
    array = np.array(labels, "<f4").tobytes() if isinstance(labels, list) else b""
    payload = struct.pack("<IfQQ", len(array) // 4, 0 if array else labels, record_id, 0) + array + image
    cuts = [i for i in range(0, len(payload), 4) if payload[i : i + 4] == MAGIC]
    parts = [payload[start + 4 : stop] for start, stop in zip([-4, *cuts], [*cuts, len(payload)], strict=True)]
    kinds = [1, *[2] * (len(parts) - 2), 3] if cuts else [0]
    framed = zip(kinds, parts, strict=True)
    return b"".join(
        MAGIC + struct.pack("<I", kind << 29 | len(part)) + part + bytes(-len(part) % 4) for kind, part in framed
    )


def write_records(folder, records, first_key=0):
    offsets = np.cumsum([0, *map(len, records)])[:-1]
    lines = [f"{key}\t{offset}\n" for key, offset in enumerate(offsets, first_key)]
    write(folder / "train.idx", "".join(reversed(lines)).encode())
    return write(folder / "train.rec", b"".join(records))


def shades(pairs):
    return [[pairs.images.load(i).getpixel((0, 0))[0] for i in pair] for pair in pairs.pairs]


GRID = list(itertools.product(range(4), range(3)))  # person, shot
RIGHT = [(str(p), 10 * p + s) for p, s in GRID]


def make(root, lines, image="{p}_{s}.png", name="train.txt", above=()):
    """`lines` is the template of a row. Each image's shade tells its person and shot."""
    for p, s in GRID:
        write(root / image.format(p=p, s=s), encoded(10 * p + s))
    rows = (
        [lines.format(p=p, s=s, row=row, half=p // 2) for row, (p, s) in enumerate(GRID)]
        if isinstance(lines, str)
        else lines
    )
    return write(root / name, "\n".join([*above, *rows]).encode())


def offered(path, cause, open_set=open_training_set, fill=("", "")):
    """The description that the refusal prints, with `fill` as a replacement, saved in a folder of its own."""
    with pytest.raises(UserError, match=cause) as caught:
        open_set(path)
    text = "\n".join(caught.value.__notes__)
    assert fill[0] in text
    return write(path.parent / ".far/away.toml", text.replace(*fill, 1).encode())


def described(path, *lines):
    return write(path.with_suffix(".toml"), "\n".join([f'path = "{path.name}"', *lines]).encode())
