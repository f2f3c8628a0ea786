"""Pack a data set into RecordIO, which --data_path then trains on. It can align faces on the way."""

import argparse
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from data import Workers, describe_labels, join_sets, label_warnings, reading
from tools.detecting.detector import DETECTOR_HELP, open_detector
from tools.packing.landmarks import Landmarks
from tools.packing.output import require_empty, unfinished, write_set
from tools.packing.pieces import PieceMaker, Tally, images_in
from tools.packing.sources import Settings, Source, open_sources
from utils.devices import loader_workers
from utils.errors import UserError, run_script
from utils.messages import note, progress
from utils.options import NOT_NEGATIVE, POSITIVE, SHARE, LastOneWins, Parser

LEFT_OUT = "left_out.txt"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    sources = "any set that train.py reads; or WebDataset shards, zips or Parquet files, or a folder of them"
    add("--data_path", type=Path, nargs="+", action=LastOneWins, required=True, metavar="SOURCE", help=sources)
    add("--out", type=Path, required=True, metavar="FOLDER", help="a new or an empty folder")
    add("--landmarks", type=Path, metavar="FILE", help="align to 112x112, by lines of a name and x1 y1 ... x5 y5")
    add("--detector", metavar="FILE", help=DETECTOR_HELP)
    add("--class_depth", type=int, default=1, metavar="N", help="how many levels of folders name a class (1)")
    add("--max_damaged", type=float, default=0.05, metavar="SHARE", help="of the images that may be left out (0.05)")
    add("--num_workers", type=int, default=sys.maxsize, metavar="N", help="processes (one a core)")
    add("--image_column", default="image", metavar="NAME", help="of Parquet files (image)")
    add("--label_column", default="label", metavar="NAME", help="of Parquet files (label)")
    parser.add_shared_names()
    args = parser.parse(argv)
    if args.landmarks and args.detector:
        parser.error("--landmarks and --detector both say where the face is: drop one")
    POSITIVE.require("class_depth", args.class_depth)
    NOT_NEGATIVE.require("num_workers", args.num_workers)
    SHARE.require("max_damaged", args.max_damaged)
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    workers = loader_workers(args.num_workers, [torch.device("cpu")])
    try:
        require_empty(args.out, [*args.data_path, args.landmarks, args.detector])
        with reading(shared_names=args.shared_names):
            settings = Settings(args.class_depth, args.image_column, args.label_column, workers.count)
            sources = open_sources(args.data_path, settings)
            landmarks = Landmarks(args.landmarks) if args.landmarks else None
            maker = PieceMaker(landmarks, open_detector(args.detector))
            with unfinished(args.out) as work:
                summary = pack(sources, maker, workers, args.max_damaged, work)
    except OSError as error:
        cause = f"{error.filename or args.out} can't be used ({error.strerror})"
        raise UserError(f"{cause}, and nothing is packed: make room, or check --data_path and --out") from None
    print(f"{summary}\ntrain on it with --data_path {args.out}")


def pack(sources: list[Source], maker: PieceMaker, workers: Workers, max_damaged: float, work: Path) -> str:
    """Packs the sources, and gives a summary. Images wait in pieces until all labels are known and numbered."""
    pieces: list[Path] = []
    sets, sizes, left_out, encoded_anew = [], Counter[tuple[int, int]](), 0, 0
    with open(work / LEFT_OUT, "w", encoding="utf-8", errors="backslashreplace") as log:
        for source in sources:
            tally = Tally(source, max_damaged, log)
            make_pieces(source, maker, workers, tally, work, pieces)
            sets.append(tally.finish())
            sizes.update(tally.sizes)
            left_out, encoded_anew = left_out + len(tally.left_out) + tally.unclear, encoded_anew + tally.encoded_anew
    if maker.landmarks:
        maker.landmarks.note_unused_rows()
    if not left_out:
        (work / LEFT_OUT).unlink()

    data = join_sets(sets, [source.path for source in sources])
    if len(data.class_names) < 2:
        cause = f"all its images are of one class, {data.class_names[0]!r}"
        raise UserError(f"{sources[0].path}: {cause}; check the labels, or --class_depth")
    for warning in label_warnings(data):
        note(warning)
    (size, count), total = sizes.most_common(1)[0], len(data.labels)
    if count < total:
        note("the images differ in size, which train.py accepts and InsightFace does not; `property` has the commonest")
    write_set(work, data, drain(pieces), size)
    where = f" and named in {LEFT_OUT}" if left_out else ""
    return (
        f"packed {total:,} images of {len(data.class_names):,} classes: {total - encoded_anew:,} copied, "
        f"{encoded_anew:,} saved as PNG, {left_out:,} left out{where}\n"
        f"labels from {describe_labels(data)}"
    )


def make_pieces(
    source: Source, maker: PieceMaker, workers: Workers, tally: Tally, work: Path, pieces: list[Path]
) -> None:
    def requests() -> Iterator[object]:
        for job in source.jobs:
            pieces.append(work / f"{len(pieces)}.piece")
            yield pieces[-1], job

    shards = f" of {len(source.jobs):,} shards" if isinstance(source.jobs, list) else ""
    with (
        workers.map(replace(maker, data=source.data), requests()) as results,
        progress(desc=f"reading {source.path}", total=source.total, unit=" images") as bar,
    ):
        for done, piece in enumerate(results, 1):
            if isinstance(piece, Exception):
                raise piece
            if landmarks := maker.landmarks:
                landmarks.require_one_image_a_row(np.asarray(piece.landmark_rows), np.asarray(piece.name_checksums))
            tally.add(piece)
            bar.set_postfix_str(f"{done:,}{shards}" if shards else "", refresh=False)
            bar.update(tally.seen - bar.n)


def drain(pieces: list[Path]) -> Iterator[bytes]:
    """The pieces' images. Each piece is deleted once it is read, so the disk needs room for the set only once."""
    for piece in pieces:
        yield from images_in(piece)
        piece.unlink()


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the unfinished files are deleted
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    run_script(main)
