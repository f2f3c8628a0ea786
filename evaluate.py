"""Score a trained run, an ONNX file or a file of weights on validation sets."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import data
from utils.checkpoint.run_folder import read_class_names, read_options
from utils.checkpoint.trained import RunOptions
from utils.datasets import HELD_OUT, open_training_sets, open_validation_sets, shape_training_set
from utils.errors import UserError, run_script
from utils.evaluation.loading import model_from_flags, model_parser
from utils.evaluation.pictures import draw_curves
from utils.evaluation.validation import validate
from utils.files import output_file, require_writable, write_output
from utils.messages import warn

PICTURES = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".pdf": "PDF"}


def open_sets(args: argparse.Namespace, run: RunOptions | None) -> dict[str, data.ValidationSet]:
    """Those of --val_path, or else the run's own. A run as --val_path stands for its sets too."""
    paths = args.val_path
    if paths and len(paths) == 1 and Path(paths[0], "run.json").exists():
        run, paths = RunOptions.of(read_options(Path(paths[0]))), None
    class_depth = max(1, args.class_depth or (run.class_depth if run else 1))
    if paths:
        return open_validation_sets(paths, class_depth)
    if run is None or (run.data_path and not (run.val_path or run.hold_out)):
        raise UserError(f"{(args.val_path or [args.checkpoint])[0]} brings no validation set: name one with --val_path")
    sets: dict[str, data.ValidationSet] = {}
    if run.hold_out:
        training_sets = open_training_sets(run.data_paths, run.class_depth)
        _, held_out = shape_training_set(training_sets, run.data_paths, run.min_images, run.hold_out)
        assert held_out is not None
        sets[HELD_OUT] = held_out
    sets |= open_validation_sets(run.val_path, class_depth)
    return sets or {"builtin": data.builtin_validation_set()}


def warn_of_trained_identities(checkpoint: Path, sets: dict[str, data.ValidationSet]) -> None:
    for run in (checkpoint, checkpoint.resolve().parent.parent):
        if (run / "classes.jsonl").exists():
            names = read_class_names(run)
            for name, validation in sets.items():
                for warning in data.identity_warnings(names, name, validation):
                    warn(warning)


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--val_path", nargs="+", action="extend", metavar="SET", help="or a run, for its own sets")
    parser.add_argument(
        "--class_depth", type=int, metavar="N", help="levels of folders to a class (default: the run's)"
    )
    parser.add_argument("--rerank", action="store_true", help="k-reciprocal re-ranking, for map and the ranks")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the scores here; several sets go by name")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the ROC and CMC curves: .png, .jpg or .pdf")
    parser.add_argument("--rebuild_index", action="store_true", help="scan the sets anew, and not from the cache")
    args = parser.parse(argv)
    for path in filter(None, (args.json, args.plot)):
        require_writable(path)
    if args.plot and args.plot.suffix.lower() not in PICTURES:
        raise UserError(f"--plot {args.plot}: end the name in .png, .jpg or .pdf")

    model = model_from_flags(args)
    with data.rebuilding_indices(args.rebuild_index):
        sets = open_sets(args, model.run)
    if model.run and args.val_path:
        warn_of_trained_identities(Path(args.checkpoint), sets)
    if args.rerank and not any(isinstance(each, data.Labelled | data.QueryGallery) for each in sets.values()):
        raise UserError("--rerank reorders a gallery, and lists of pairs have none: drop it")
    results = validate(model.embedder, sets, args.rerank)
    for result in results:
        print(result, *result.thresholds(), sep="\n    ")

    if args.json:
        by_name = {result.name: {"protocol": result.protocol, **result.scores} for result in results}
        scores = by_name if len(results) > 1 else by_name[results[0].name]
        write_output(args.json, json.dumps(scores, indent=2).encode() + b"\n")
    if args.plot:
        with output_file(args.plot) as file:
            draw_curves(results).save(file, PICTURES[args.plot.suffix.lower()])


if __name__ == "__main__":
    run_script(main)
