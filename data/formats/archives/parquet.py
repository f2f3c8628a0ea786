"""Parquet files with a column of encoded images and one of labels, as Hugging Face's `datasets` writes them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...messages import DataError, note
from ..tables.labels import JUNK
from .entries import Entry, LeftOut, Sample, unreadable


class ParquetSet:
    """Every file's columns are checked before the first image is read."""

    def __init__(self, paths: Sequence[Path], image_column: str, label_column: str) -> None:
        self._paths, self._image, self._label = paths, image_column, label_column
        self.rows = 0
        self.class_names: list[str] | None = None  # by label, from Hugging Face's metadata
        for path in paths:
            with _opened(path) as file:
                schema, self.rows = file.schema_arrow, self.rows + file.metadata.num_rows
                self._require_columns(path, schema)
                names = _class_names(schema, label_column)
            if path == paths[0]:
                self.class_names = names
                if unused := [name for name in schema.names if name not in (image_column, label_column)]:
                    note(f"{path}: the classes are in its column {label_column!r}; passed over {', '.join(unused)}")
            elif names != self.class_names:
                raise DataError(f"{paths[0]} and {path} name their classes differently: put each set in its own folder")

    def __iter__(self) -> Iterator[Entry]:
        splits = set()
        for path in self._paths:
            with _opened(path) as file:
                columns = [name for name in file.schema_arrow.names if name in (self._image, self._label, "split")]
                batches = file.iter_batches(64, columns=columns, use_threads=False)
                for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
                    splits.add(str(row.get("split")))
                    if len(splits) > 1:
                        found = " and ".join(sorted(splits))
                        raise DataError(f"{path}: the column 'split' mixes {found}: save the rows of one by themselves")
                    yield self._sample(f"row {number} of {path}", row[self._image], row[self._label])

    def _sample(self, name: str, image: Any, label: object) -> Entry:
        encoded, path = (image.get("bytes"), image.get("path") or "") if isinstance(image, dict) else (image, "")
        name += f" ({path})" if path else ""
        text = str(int(label) if isinstance(label, float) and label.is_integer() else label)
        if not isinstance(encoded, bytes):
            return LeftOut(f"{name} holds no image's bytes")
        if text in JUNK or (self.class_names and not (text.isdecimal() and int(text) < len(self.class_names))):
            return LeftOut(f"{name} has the label {text!r}, which names no class")
        return Sample(name, path, encoded, text)

    def _require_columns(self, path: Path, schema: Any) -> None:
        for flag, column in (("--image_column", self._image), ("--label_column", self._label)):
            if column not in schema.names:
                raise DataError(f"{path} has no column {column!r}: pass {flag} with one of {', '.join(schema.names)}")
        if schema.field(self._label).type.num_fields:
            raise DataError(f"{path}: its column {self._label!r} holds several values a row: pass --label_column")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"{path} is Parquet, which needs the extra `parquet`: pip install pyarrow") from None
    try:
        # Without a buffer's size, a whole group of rows is read at once.
        with open(path, "rb") as raw:
            yield pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise unreadable(path, error) from None


def _class_names(schema: Any, column: str) -> list[str] | None:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(column, {})
    names = [str(name) for name in feature.get("names") or ()]
    counts = Counter(names)  # two people may have one name
    return [name if counts[name] == 1 else f"{name} ({label})" for label, name in enumerate(names)] or None
