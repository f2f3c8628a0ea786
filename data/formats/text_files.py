"""Text as editors, shells and spreadsheets save it."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from ..messages import DataError, note


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, with any kind of line end."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise DataError(f"{path} can't be read ({error.strerror}): check the path") from None
    except UnicodeDecodeError:
        if b"\0" not in raw:
            note(f"{path} is not UTF-8, so it is read as Windows-1252, which Excel writes")
        text = raw.decode("cp1252", "surrogateescape")
    if "\0" in text:
        raise DataError(f"{path} is not a text file: if it should be, save it as UTF-8")
    lines = enumerate((line.strip() for line in io.StringIO(text, newline=None)), 1)
    return ((number, line) for number, line in lines if line.strip(",;"))  # a spreadsheet's blank row is its separators
