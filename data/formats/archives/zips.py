"""Zips of identity folders. They give the classes and the order that the unpacked folders would."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...images import MAX_BYTES, is_image_name
from ...messages import DataError, note
from ..file_names import names_a_part, parse_name
from .entries import Entry, LeftOut, Sample, Stray, is_hidden, unreadable

_IS_UTF_8 = 0x800


def read_zips(paths: Sequence[Path], class_depth: int) -> Iterator[Entry]:
    first_in: dict[str, Path] = {}
    shared: dict[str, Path] = {}
    for path in paths:
        for entry in _read_zip(path, class_depth):
            if isinstance(entry, Sample) and first_in.setdefault(entry.label, path) != path:
                shared[entry.label] = path
            yield entry
    if shared:
        label, path = next(iter(shared.items()))
        note(
            f"{len(shared):,} folders are in several zips, such as {label} in {first_in[label]} and {path}, and each "
            "is one class; if the zips are different sets, put each in a folder of its own, and name those folders"
        )


def _read_zip(path: Path, class_depth: int) -> Iterator[Entry]:
    try:
        archive = zipfile.ZipFile(path)
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        raise unreadable(path, error) from None
    with archive:
        members = [(_name(member), member) for member in archive.infolist()]
        members.sort(key=lambda pair: pair[0].replace("/", "\0"))  # folder by folder
        folders = {os.path.dirname(name) for name, _ in members if is_image_name(name) and not is_hidden(name)}
        wrapper = _wrapper(path, folders, class_depth)
        for name, member in members:
            if name.endswith("/"):
                continue
            inner = name.removeprefix(wrapper).split("/")[:-1]
            if is_hidden(name) or not is_image_name(name) or not inner:
                yield Stray(f"{name} in {path}")
            elif member.file_size > MAX_BYTES:
                yield LeftOut(f"{name} in {path} is larger than {MAX_BYTES >> 20} MiB")
            else:
                try:
                    encoded = archive.read(member)
                except Exception as error:  # each method of compression has its own kinds
                    yield LeftOut(f"{name} in {path} can't be unpacked ({error})")
                else:
                    label, camera = "/".join(inner[:class_depth]), parse_name(name)[1]
                    yield Sample(f"{name} in {path}", f"{path}/{name}", encoded, label, camera)


def _name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, and some programs on Windows write backslashes."""
    name = member.filename if member.flag_bits & _IS_UTF_8 else os.fsdecode(member.orig_filename.encode("cp437"))
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


def _wrapper(path: Path, folders: set[str], class_depth: int) -> str:
    """The top folders that hold all the identities, with a final slash."""
    wrapper, inner = "", [folder.split("/") for folder in folders if folder]
    while len(tops := {parts[0] for parts in inner}) == 1 and any(len(parts) > class_depth for parts in inner):
        wrapper, inner = f"{wrapper}{inner[0][0]}/", [parts[1:] for parts in inner if parts[1:]]
    if not inner:
        raise DataError(f"{path} holds no folders of images: unpack it, and name its table of labels or a .toml")
    if 2 * sum(map(names_a_part, tops)) >= len(tops):
        found = ", ".join(f"{wrapper}{top}/" for top in sorted(tops)[:8])
        if class_depth == 1:
            raise DataError(f"{path} holds the parts of a set, not identities: {found}; unpack it, and name one part")
        note(f"{path}: the classes of all its parts are used, {found}; to keep them apart, unpack it and name one")
    if all(len(parts) > class_depth for parts in inner):
        note(
            f"{path}: all images lie deeper than its class folders; "
            f"if the inner folders are the classes, pass --class_depth {class_depth + 1}"
        )
    return wrapper
