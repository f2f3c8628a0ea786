"""From --data_path to sets, each cut into jobs for the workers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from data import Labelled, has_query_and_gallery, open_training_set
from data.columns import VIEWS
from data.formats.archives import PARQUET, ZIP, ending_of, find_archives, kind_of
from data.formats.file_names import QUERY, TEST, VALIDATION
from data.joining import namesakes_in
from data.reading import READING, are_the_same
from data.sets import Names
from utils.errors import UserError
from utils.messages import note

from .archives import Entry, ParquetSet, Sample, read_shard, read_zips

Job = range | Path | list[Entry]  # images of a set that can be trained on; a shard; or what this process has read
JOB_IMAGES, JOB_BYTES = 256, 2**22
_SPLITS = {"train", "training", "gallery", *VALIDATION, *TEST, *QUERY}


@dataclass
class Source:
    path: Path
    jobs: Iterable[Job]
    total: int | None = None  # images, where that is known beforehand
    class_names: Sequence[str] | Sequence[int] | Names | None = None  # if the labels are indices into these
    data: Labelled | None = None
    numbers_itself: bool = False  # as in Labelled


@dataclass
class Settings:
    class_depth: int
    image_column: str
    label_column: str
    workers: int


def open_sources(paths: Sequence[Path], settings: Settings) -> list[Source]:
    """A source for each path. Archives of one kind from one folder, as in shards/*.tar, are one source."""
    groups: dict[object, list[Path]] = {}
    seen: set[Path] = set()
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist: check --data_path")
        if path.resolve() in seen:
            raise UserError(f"--data_path names {path} twice: name it once")
        seen.add(path.resolve())
        is_archive = path.is_file() and kind_of(path)
        groups.setdefault((path.parent.resolve(), kind_of(path)) if is_archive else path, []).append(path)
    sources = [source for group in groups.values() for source in _open(group, settings)]
    known = {source.path: source.data for source in sources if source.data}
    if len(known) > 1 and not READING.get().shared_names:
        namesakes_in(list(known.values()), list(known))  # it refuses now what joining would refuse after all the work
    return sources


def _open(paths: list[Path], settings: Settings) -> list[Source]:
    path = paths[0] if len(paths) == 1 else paths[0].parent
    archives, others = find_archives(path) if len(paths) == 1 else (paths, [])
    if not archives:
        return [_open_trainable(path, settings.class_depth)]
    if others:
        note(f"{path}: passed over {len(others):,} files that are not archives, such as {others[0]}")
    _require_one_set(path, archives, were_named=archives == paths)

    if kind_of(archives[0]) == ZIP:
        sets = {each: [each] for each in archives} if READING.get().shared_names == "apart" else {path: archives}
        return [Source(name, _in_jobs(read_zips(zips, settings.class_depth))) for name, zips in sets.items()]
    folders = sorted({file.parent for file in archives})
    if len(folders) > 1 and not are_the_same(f"{folders[0]} and {folders[1]} may be sets with the same labels"):
        return [_in_order(each, [file for file in archives if file.parent == each], settings) for each in folders]
    return [_in_order(path, archives, settings)]


def _in_order(path: Path, archives: list[Path], settings: Settings) -> Source:
    """Parquet files or WebDataset shards."""
    if kind_of(archives[0]) == PARQUET:
        table = ParquetSet(archives, settings.image_column, settings.label_column)
        return Source(path, _in_jobs(table), table.rows, table.class_names)
    if len(archives) >= settings.workers:  # unpacking a shard costs as much as checking its images
        return Source(path, archives, numbers_itself=True)
    return Source(path, _in_jobs(chain.from_iterable(map(read_shard, archives))), numbers_itself=True)


def _open_trainable(path: Path, class_depth: int) -> Source:
    data = open_training_set(path, class_depth)
    if has_query_and_gallery(path):
        note(f"{path}: only the training part is packed; to validate as before, train with --val_path {path}")
    if others := [title for title in data.columns if title not in VIEWS]:
        note(f"{path}: a packed set has no place for the columns {', '.join(others)}, which are left out")
    indices = range(len(data.images))
    jobs = (indices[start : start + JOB_IMAGES] for start in indices[::JOB_IMAGES])
    return Source(path, jobs, len(indices), data.class_names, data, data.numbers_itself)


def _require_one_set(path: Path, archives: list[Path], were_named: bool) -> None:
    def pattern(file: Path, word: str = "") -> str:
        return str(file.parent / f"{f'*{word}' if word and word in file.name else ''}*{ending_of(file.name)}")

    kinds = {kind_of(file): file for file in archives}
    if len(kinds) > 1:
        example = pattern(archives[0])
        raise UserError(f"{path} mixes {' and '.join(kinds)} files: name one kind, such as --data_path {example}")
    splits = {_split_of(file.relative_to(path)): file for file in archives}
    if len(splits) > 1:
        found = f"{path} mixes the splits {', '.join(sorted(split or '(unnamed)' for split in splits))}"
        if not were_named:
            split = max(splits, key=lambda split: ("train" in split.lower(), split))
            raise UserError(f"{found}: name the files of one, such as --data_path {pattern(splits[split], split)}")
        note(f"{found}, and all the files that you named are packed")
    counts = {int(count) for file in archives for count in re.findall(r"\d-of-(\d+)", file.name)[:1]}
    if len(counts) == 1 and len(archives) < max(counts):
        note(f"{path}: by their names there are {max(counts):,} shards, and only {len(archives):,} are packed")


def _split_of(file: Path) -> str:
    return next((word for word in re.findall("[A-Za-z]+", str(file)) if word.lower() in _SPLITS), "")


def _in_jobs(entries: Iterable[Entry]) -> Iterator[Job]:
    job, size = list[Entry](), 0
    for entry in entries:
        job.append(entry)
        size += len(entry.encoded) if isinstance(entry, Sample) else 0
        if len(job) == JOB_IMAGES or size >= JOB_BYTES:
            yield job
            job, size = [], 0
    yield job
