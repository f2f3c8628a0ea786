"""A script's output files: the check before any work, and a write that leaves the file whole or as it was."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from data import Images
from data.formats.file_names import is_a_run, look_into
from data.images import is_image_name
from utils.errors import UserError
from utils.files import replacing
from utils.outputs import Inputs, is_one_of, is_same, require_harmless, sources_of

_SET_FILES = ("*.rec", "*.idx", "*.bin", "*.csv", "*.tsv", "*.txt", "*.lst", "*.toml", "*.shardhead.json", "*.jsonl",
              "*.int32", "*.int64", "property")  # fmt: skip
_NEVER_RESULTS = ("*.rec", "*.idx", "*.bin", "*.csv", "*.toml", "*.py", "*.pt", "*.pth", "*.safetensors", "*.onnx")


def require_output_file(flag: str, path: Path, inputs: Inputs, images: Iterable[Images] = ()) -> None:
    """Refuses a file that can't be written, that the script reads, or that belongs to a run or a set."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UserError(f"{flag} {path} can't be written: name a file in a folder that exists and is writable")
    sources = sources_of(inputs)
    require_harmless(flag, path, sources, "file")
    for folder in sources:
        if folder in path.resolve().parents and not is_a_run(look_into(folder, most=1000)[1]):
            joins_a_class = is_image_name(path.name) and path.resolve().parent != folder
            if joins_a_class or (path.exists() and is_one_of(path.name.lower(), _SET_FILES)):
                raise UserError(f"{flag} {path} would change the set {folder}: name a file outside it")
    if path.exists() and is_image_name(path.name):
        for name in (each.name(index) for each in images for index in range(len(each))):
            if os.path.basename(name) in (path.name, path.resolve().name) and is_same(Path(name), path):
                raise UserError(f"{flag} {path} is one of the images that are being read: name another file")


def require_no_other_kind(flag: str, path: Path, suffix: str) -> None:
    """For a flag that takes any name, where a slip could replace an image, a set or a model."""
    if path.exists() and (is_image_name(path.name) or is_one_of(path.name.lower(), _NEVER_RESULTS)):
        raise UserError(f"{flag} {path} would replace a file of another kind: end the name in {suffix}")


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write a result to, which appears under its name when the block ends."""
    is_special = path.is_symlink() or (path.exists() and not path.is_file())  # such as /dev/stdout: don't replace it
    try:
        with open(path, "wb") if is_special else replacing(path) as file:
            yield file
    except OSError as error:
        raise UserError(f"{path} can't be written ({error.strerror}): make room, or name another file") from None


def write_output(path: Path, content: bytes | memoryview) -> None:
    with output_file(path) as file:
        file.write(content)
