"""A script's output files: the check before any work, and the one function that writes them."""

import os
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, BinaryIO

from data import Images
from data.formats.file_names import is_a_run, look_into
from data.images import is_image_name
from utils.checkpoint.trained import exported_facts
from utils.errors import UserError
from utils.files import replacing
from utils.outputs import Inputs, is_one_of, is_same, require_harmless, require_output_folder, sources_of

Content = bytes | Callable[[BinaryIO], object]  # or a function that writes it
Versions = Mapping[Path, list[int] | None]  # the galleries that may be replaced, with `version_of` once they are read

_SET_FILES = ("*.rec", "*.idx", "*.bin", "*.csv", "*.tsv", "*.txt", "*.lst", "*.toml", "*.shardhead.json", "*.jsonl",
              "*.int32", "*.int64", "property")  # fmt: skip
_WEIGHTS = ("*.pt", "*.pth", "*.onnx", "*.safetensors", "*.ckpt", "*.pth.tar")
_NEVER_RESULTS = ("*.rec", "*.idx", "*.bin", "*.csv", "*.toml", "*.py", *_WEIGHTS)


def write_outputs(contents: Mapping[Path, Content], inputs: Inputs = (), galleries: Versions | None = None) -> None:
    """Writes all the files, or leaves them all as they were. It checks again, since others may have been at work."""
    files, sources = [path for path in contents if not _is_a_stream(path)], sources_of(inputs)
    try:
        with replacing(*files) as opened:
            for path in files:
                _require_replaceable(str(path), path, sources, galleries or {})
            for path, content in contents.items():
                with nullcontext(opened[files.index(path)]) if path in files else open(path, "ab") as file:
                    file.write(content) if isinstance(content, bytes) else content(file)
    except OSError as error:
        cause = f"{' and '.join(map(str, contents))} can't be written ({error.strerror})"
        raise UserError(f"{cause}: make room, or name another place") from None


def claim_folder(out: Path, inputs: Inputs, results: Sequence[str], is_ours: bool) -> None:
    """Makes the folder of --out. Only one that `is_ours` may hold any of the `results` already."""
    require_output_folder("--out", out, inputs, results, is_ours)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--out {out} can't be made ({error.strerror}): name another folder") from None


def require_output_file(
    flag: str, path: Path, inputs: Inputs, images: Iterable[Images] = (), galleries: Versions | None = None
) -> None:
    """Refuses what `write_outputs` would, a file that can't be written, and one that belongs to a set."""
    folder, sources = path.resolve().parent, sources_of(inputs)
    if path.is_dir() or not (_is_a_stream(path) or (folder.is_dir() and os.access(folder, os.W_OK))):
        raise UserError(f"{flag} {path} can't be written: name a file in a folder that exists and is writable")
    _require_replaceable(f"{flag} {path}", path, sources, galleries or {})
    for source in sources:
        if source in path.resolve().parents and not is_a_run(look_into(source, most=1000)[1]):
            joins_a_class = is_image_name(path.name) and folder != source
            if joins_a_class or (path.exists() and is_one_of(path.name.lower(), _SET_FILES)):
                raise UserError(f"{flag} {path} would change the set {source}: name a file outside it")
    if path.exists() and is_image_name(path.name):
        for name in (each.name(index) for each in images for index in range(len(each))):
            if os.path.basename(name) in (path.name, path.resolve().name) and is_same(Path(name), path):
                raise UserError(f"{flag} {path} is one of the images that are being read: name another file")


def require_no_other_kind(flag: str, path: Path, suffix: str) -> None:
    """For a flag that takes any name, where a slip could replace an image, a set or a model."""
    name = path.resolve().name
    if path.exists() and (is_image_name(name) or is_one_of(name.lower(), _NEVER_RESULTS)):
        raise UserError(f"{flag} {path} would replace a file of another kind: end the name in {suffix}")


def is_a_gallery(path: Path) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return b"gallery.npy" in file.read(64)  # a zip starts with the name of its first member
    return False


def version_of(gallery: Path | IO[bytes]) -> list[int]:
    """The checksums of its arrays."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(gallery) as archive:
        return [member.CRC for member in archive.infolist()]
    return []


def _require_replaceable(what: str, path: Path, sources: list[Path], galleries: Versions) -> None:
    require_harmless(what, path, sources, "file")
    target = path.resolve()
    if _is_a_stream(path) or not target.is_file() or not target.stat().st_size:
        return
    if is_a_gallery(target) and target not in galleries:
        way_out = f"name another file, or delete it first; to add to it, load it, as by --gallery {path} --add SET"
        raise UserError(f"{what} would replace a saved gallery: {way_out}")
    if is_a_gallery(target) and galleries[target] not in (None, version_of(target)):
        raise UserError(f"{what} has been changed by another program since it was loaded: load it again, and repeat")
    if is_one_of(target.name.lower(), _WEIGHTS) and not _is_our_export(target):
        raise UserError(f"{what} would replace weights that export.py did not write: name another file")


def _is_our_export(path: Path) -> bool:
    if path.suffix.lower() == ".onnx":
        return b"\n\nadd_mirror\x12" in path.read_bytes()  # that key of its metadata
    with suppress(UserError):
        return bool(exported_facts(path))
    return False


def _is_a_stream(path: Path) -> bool:
    """Such as /dev/stdout or a pipe, which must be written and not replaced."""
    return str(path).startswith(("/dev/std", "/dev/fd/", "/proc/")) or (path.exists() and not path.is_file())
