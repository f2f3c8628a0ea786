"""What each part of the reid_small recipe is worth: short runs, each without one. Other flags go to train.py."""

import argparse
import json
from pathlib import Path

import train

from .measure import markdown

BUDGET = "--recipe reid_small --image_size 64x32 --pad 2 --num_epochs 2"
RUNS = {
    "the full recipe": "",
    "no triplet term": "--triplet 0",
    "no margin": "--margin 0",
    "no moving average": "--ema 0",
    "average pooling in place of GeM": "--backbone resnet14_bnneck",
    "the body at the others' rate": "--body_lr 2e-3",
    "the full recipe, seed 1": "--seed 1",
    "the full recipe, seed 2": "--seed 2",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"), help="a finished run in it is not repeated")
    args, flags = parser.parse_known_args()
    rows = []
    for number, (name, change) in enumerate(RUNS.items()):
        run = args.out / str(number)
        scores = train.main([*BUDGET.split(), *flags, *change.split(), "--out_dir", str(run), "--resume", "auto"])
        rows.append({"run": name, "rank-1": scores["val/rank1"], "mAP": scores["val/map"]})
        print(json.dumps(rows[-1]), flush=True)
    print(markdown(rows))


if __name__ == "__main__":
    main()
