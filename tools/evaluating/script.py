"""Score a model on validation sets."""

import argparse
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import data
from data.formats.ijb import AlignedFaces
from data.formats.recognize import is_recordio
from tools.detecting.faces import DOUBTFUL, NO_FACE
from tools.detecting.reading import FaceReader
from tools.evaluating.reranking import MOST_NEIGHBOURS, Reranking
from tools.loading.flags import model_from_flags, model_parser
from tools.loading.model import Model
from tools.loading.run import held_out_set
from tools.outputs import Content, require_no_other_kind, require_output_file, write_outputs
from utils.checkpoint.run_folder import read_options
from utils.checkpoint.trained import RunOptions
from utils.datasets import HELD_OUT, open_validation_sets
from utils.errors import UserError
from utils.evaluation.pictures import draw_curves
from utils.evaluation.validation import Result, validate
from utils.messages import listed, note
from utils.options import OVERLAP_HELP, SHARE, Limit

PICTURES = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".pdf": "PDF"}


def open_sets(args: argparse.Namespace, run: RunOptions | None) -> tuple[dict[str, data.ValidationSet], list[str]]:
    """Those of --val_path, or else the run's own; and their paths. A run as --val_path stands for its sets too."""
    source, paths = args.checkpoint, args.val_path
    if paths and len(paths) == 1 and Path(paths[0], "run.json").exists():
        source, run, paths = paths[0], RunOptions.of(read_options(Path(paths[0]))), None
    class_depth = max(1, args.class_depth or (run.class_depth if run else 1))
    if args.data_path and not (run and run.data_path and (run.hold_out or not paths)):
        raise UserError(f"--data_path says where a run's data is now, and nothing of {source} needs that: drop it")
    if paths and not args.data_path:
        return open_validation_sets(paths, class_depth), paths
    if run is None or (run.data_path and not (run.val_path or run.hold_out)):
        raise UserError(f"{source} brings no validation set: name one with --val_path")

    data_paths = (args.data_path or run.data_paths) if run.hold_out else []
    val_paths = paths or [moved(path, run.data_paths, args.data_path or []) for path in run.val_path]
    for flag, lost in (("--data_path", data_paths), ("--val_path", val_paths)):
        for path in lost:
            if not os.path.exists(path):
                raise UserError(f"{path}, which {source} validates on, is not there: name its place with {flag}")
    sets: dict[str, data.ValidationSet] = {HELD_OUT: held_out_set(Path(source), run, data_paths)} if data_paths else {}
    with nullcontext() if paths else run.reading("val_path"):
        sets |= open_validation_sets(val_paths, class_depth)
    return sets or {"builtin": data.builtin_validation_set()}, [*data_paths, *val_paths]


def moved(path: str, then: list[str], now: list[str]) -> str:
    """A validation set that lay inside the data has moved with it, but packing leaves it behind."""
    for old, new in zip(then, now, strict=False):
        if Path(path).is_relative_to(old):
            place = new / Path(path).relative_to(old)
            is_left_behind = is_recordio(Path(new)) and (is_recordio(place) or not place.exists())
            return path if is_left_behind else str(place)
    return path


def require_outputs(args: argparse.Namespace, paths: list[str], sets: Iterable[data.ValidationSet] = ()) -> None:
    inputs, images = [args.checkpoint, args.detector, *(args.code or []), *paths], [each.images for each in sets]
    if args.json:
        require_output_file("--json", args.json, inputs)
        require_no_other_kind("--json", args.json, ".json")
    if args.plot:
        require_output_file("--plot", args.plot, inputs, images)
    if args.json and args.plot and args.json.resolve() == args.plot.resolve():
        raise UserError(f"--json and --plot both name {args.json}: give each a file of its own")


def reranking_of(args: argparse.Namespace) -> Reranking | None:
    neighbours = Limit(f"from 1 to {MOST_NEIGHBOURS}", lambda count: 1 <= count <= MOST_NEIGHBOURS)
    neighbours.require("rerank_k1", args.rerank_k1)
    neighbours.require("rerank_k2", args.rerank_k2)
    SHARE.require("rerank_lambda", args.rerank_lambda)
    flags = {"k1": args.rerank_k1, "k2": args.rerank_k2, "weight": args.rerank_lambda}
    given = {name: value for name, value in flags.items() if value is not None}
    if given and not args.rerank:
        raise UserError("--rerank_k1, --rerank_k2 and --rerank_lambda are settings of --rerank: add that flag")
    return Reranking(**given) if args.rerank else None


def scored(model: Model, name: str, images: data.ValidationSet, rerank: Reranking | None) -> Result:
    if not model.detector or isinstance(images.images, AlignedFaces):
        return validate(model.embedder, {name: images}, rerank)[0]
    reader = FaceReader(model.detector, "any")
    (result,) = validate(replace(model.embedder, read=reader), {name: images}, rerank)
    for key, doubt, used in (
        ("doubtful", DOUBTFUL, "the most prominent"),
        ("without_face", NO_FACE, "the image as it is"),
    ):
        photos = [images.images.name(index) for index, why in reader.doubts.items() if why == doubt]
        result.scores[key] = len(photos)
        if photos:
            note(f"each of these {doubt}, so {used} is scored: {listed(photos, 5)}")
    return result


def thresholds(result: Result) -> Iterator[str]:
    """Lines that give the thresholds for one pair of images, and then those for a search, which are higher."""
    yield "to judge one pair of images, and not to search a gallery:"
    for rate, threshold, accepted in operating_points(result, "far", "tar"):
        yield f"  a cosine above {threshold:.6f} accepts {rate:g}% of impostors, and {accepted:.2%} of matches"
    threshold, accuracy = result.scores["threshold_at_best_accuracy"], result.scores["best_accuracy"]
    yield f"  a cosine above {threshold:.6f} judges the most pairs rightly, {accuracy:.2%} of them"
    searches = list(operating_points(result, "fpir", "tpir"))
    if searches:
        yield "to search this very gallery (identify.py sets a threshold for another):"
    for rate, threshold, named in searches:
        outcome = f"names {rate:g}% of strangers, and {named:.2%} of enrolled queries rightly"
        yield f"  a best cosine above {threshold:.6f} {outcome}"


def operating_points(result: Result, false: str, true: str) -> Iterator[tuple[float, float, float]]:
    """The false rate in percent, its threshold, and the true rate."""
    for key, threshold in result.scores.items():
        if key.startswith(f"threshold_at_{false}_") and threshold is not None:
            yield 100 * float(key.rpartition("_")[2]), threshold, result.scores[key.replace("threshold", true)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--val_path", nargs="+", action="extend", metavar="SET", help="or a run, for its own sets")
    parser.add_argument("--data_path", nargs="+", metavar="DATA", help="where the run's data is now, if it has moved")
    parser.add_argument(
        "--class_depth", type=int, metavar="N", help="levels of folders to a class (default: the run's)"
    )
    parser.add_argument("--rerank", action="store_true", help="k-reciprocal re-ranking, for map and the ranks")
    parser.add_argument("--rerank_k1", type=int, metavar="N", help="its k1, the neighbours compared (default: 20)")
    parser.add_argument("--rerank_k2", type=int, metavar="N", help="its k2, the neighbours averaged (default: 6)")
    parser.add_argument("--rerank_lambda", type=float, metavar="X", help="the plain distance's share (default: 0.3)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the scores here; several sets go by name")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the ROC and CMC curves: .png, .jpg or .pdf")
    parser.add_argument("--rebuild_index", action="store_true", help="scan the sets anew, and not from the cache")
    parser.add_argument("--allow_overlap", action="store_true", help=OVERLAP_HELP)
    parser.add_shared_names()
    args = parser.parse(argv)
    rerank = reranking_of(args)
    require_outputs(args, args.val_path or [])
    if args.plot and args.plot.suffix.lower() not in PICTURES:
        raise UserError(f"--plot {args.plot}: end the name in .png, .jpg or .pdf")

    model = model_from_flags(args)
    with data.reading(rebuild_index=args.rebuild_index, shared_names=args.shared_names):
        sets, paths = open_sets(args, model.run)
    inputs = paths + (model.run.data_paths if model.run else [])
    require_outputs(args, inputs, sets.values())  # again, now that the run's own sets are known
    if paths:
        data.require_unseen(sets, model.trained, args.allow_overlap, args.shared_names)
    if rerank and not any(isinstance(each, data.Labelled | data.QueryGallery) for each in sets.values()):
        raise UserError("--rerank reorders a gallery, and lists of pairs have none: drop it")
    for name, each in sets.items():
        model.require_suitable(each.images, each.columns, f"validation set {name}")
    results = [scored(model, name, each, rerank) for name, each in sets.items()]
    for result in results:
        print(result, *thresholds(result), sep="\n    ")

    files: dict[Path, Content] = {}
    if args.json:
        by_name = {result.name: {"protocol": result.protocol, **result.scores} for result in results}
        scores = by_name if len(results) > 1 else by_name[results[0].name]
        files[args.json] = json.dumps(scores, indent=2).encode() + b"\n"
    if args.plot:
        files[args.plot] = partial(draw_curves(results).save, format=PICTURES[args.plot.suffix.lower()])
    write_outputs(files)
