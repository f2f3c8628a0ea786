"""Score a trained run on validation sets."""

import json
from collections.abc import Sequence
from pathlib import Path

from data import builtin_validation_set, rebuilding_indices
from utils.checkpoint.trained import embedding_parser, load_embedder
from utils.errors import UserError, run_script
from utils.evaluation.validation import validate
from utils.files import require_writable, write_output
from utils.training.datasets import HELD_OUT, open_held_out, open_validation_sets


def main(argv: Sequence[str] | None = None) -> None:
    parser = embedding_parser(__doc__)
    parser.add_argument("--val_path", nargs="+", action="extend", metavar="SET", help="(default: the run's own)")
    parser.add_argument(
        "--class_depth", type=int, metavar="N", help="levels of folders to a class (default: the run's)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the scores here; several sets go by name")
    parser.add_argument("--rebuild_index", action="store_true", help="scan the sets anew, and not from the cache")
    args = parser.parse_args(argv)
    if args.json:
        require_writable(args.json)

    embedder = load_embedder(args.checkpoint, args.gpus, args.num_workers)
    options = embedder.options
    with rebuilding_indices(args.rebuild_index):
        sets = open_validation_sets(args.val_path or options.val_path, max(1, args.class_depth or options.class_depth))
        if options.hold_out and not args.val_path:
            sets = {HELD_OUT: open_held_out(options)} | sets
    if not sets and options.data_path:
        raise UserError(f"{args.checkpoint} was trained without a validation set: name one with --val_path")
    results = validate(embedder, sets or {"builtin": builtin_validation_set()}, args.batch_size)
    print(*results, sep="\n")

    if args.json:
        by_name = {result.name: {"protocol": result.protocol, **result.scores} for result in results}
        scores = by_name if len(results) > 1 else by_name[results[0].name]
        write_output(args.json, json.dumps(scores, indent=2).encode() + b"\n")


if __name__ == "__main__":
    run_script(main)
