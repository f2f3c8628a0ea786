"""WebDataset: tar files in which KEY.jpg is an image, and KEY.cls holds its class."""

import gzip
import os
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from ...images import MAX_BYTES, is_image_name
from ...messages import DataError
from .entries import Entry, LeftOut, Sample, Stray, is_hidden, unreadable

_MOST_WAITING = 2**28  # bytes of images whose class has not come yet
_MOST_PADDING = 2**20  # more zeros than this are room that a download reserved, and never filled


def read_shard(path: Path) -> Iterator[Entry]:
    images: dict[str, tuple[str, bytes]] = {}  # by key, until the other half comes
    classes: dict[str, bytes] = {}
    waiting, has_samples = 0, False
    for member, content in _members(path):
        key, extension = os.path.splitext(member)
        if is_hidden(member) or not (is_image_name(member) or extension.lower() == ".cls"):
            yield Stray(f"{member} in {path}")
        elif content is None:
            yield LeftOut(f"{member} in {path} is a link, or larger than {MAX_BYTES >> 20} MiB")
        elif key in (images if is_image_name(member) else classes):
            yield LeftOut(f"{member} in {path} is the second of its kind with that key")
        elif is_image_name(member):
            images[key] = member, content
            waiting += len(content)
        else:
            classes[key] = content
        if key in images and key in classes:
            member, encoded = images.pop(key)
            waiting, has_samples = waiting - len(encoded), True
            yield _sample(path, member, encoded, classes.pop(key))
        if waiting > _MOST_WAITING:
            break
    if waiting > _MOST_WAITING or (images and not has_samples):
        raise DataError(
            f"{path} has no KEY.cls next to images such as {next(iter(images.values()))[0]}, as a WebDataset shard "
            "has: unpack it, and name its folder of identities or its table of labels"
        )
    yield from (LeftOut(f"{member} in {path} has no .cls") for member, _ in images.values())
    yield from (LeftOut(f"{key}.cls in {path} has no image") for key in classes)


def _sample(path: Path, member: str, encoded: bytes, label: bytes) -> Entry:
    name, label = f"{member} in {path}", label.strip()
    if not label.isdigit() or len(label) > 40:
        return LeftOut(f"{name} has the .cls {label[:40].decode(errors='replace')!r}, which is not a class number")
    return Sample(name, f"{path}/{member}", encoded, str(int(label)))


def _members(path: Path) -> Iterator[tuple[str, bytes | None]]:
    try:
        with open(path, "rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            with tarfile.open(fileobj=file, mode="r:") as tar:
                while member := tar.next():
                    tar.members.clear()  # type: ignore[attr-defined]  # it keeps every header
                    if not member.isdir():
                        content = tar.extractfile(member) if member.isfile() and member.size <= MAX_BYTES else None
                        yield member.name, content.read() if content else None
            # tarfile takes a missing or damaged header for the end. A true end is followed by a block of zeros.
            rest = file.read(_MOST_PADDING)
            if not tarfile.BLOCKSIZE <= len(rest) < _MOST_PADDING or rest.strip(b"\0"):
                raise tarfile.ReadError("it does not end as a tar file does")
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise unreadable(path, error) from None
