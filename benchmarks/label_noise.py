"""Spoil the labels of a clean set, train on them, and count what tools.audit finds. Other flags go to train.py."""

import argparse
import csv
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import data
import train
from tools import audit
from utils.checkpoint.run_folder import checkpoint_steps
from utils.errors import run_script

RELABELLED_SHARE, SPLITS, FIRST_PAIRS = 0.05, 10, 50


@dataclass
class Noise:
    relabelled: set[str]  # paths
    splits: set[frozenset[str]]  # the two names of one identity


def write_noisy_table(clean: data.Labelled, table: Path, seed: int) -> Noise:
    random = np.random.default_rng(seed)
    labels, names = clean.labels.copy(), [str(name) for name in clean.class_names]
    splits = set()
    for label in random.choice(len(names), SPLITS, replace=False):
        members = random.permutation(np.flatnonzero(labels == label))
        labels[members[: len(members) // 2]] = len(names)
        names.append(f"{names[label]}_split")
        splits.add(frozenset([names[label], names[-1]]))
    wrong = random.choice(len(labels), round(RELABELLED_SHARE * len(labels)), replace=False)
    labels[wrong] = (labels[wrong] + random.integers(1, len(names), len(wrong))) % len(names)
    paths = [os.path.abspath(clean.images.name(index)) for index in range(len(labels))]
    with open(table, "w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *zip(paths, (names[label] for label in labels), strict=True)])
    return Noise({paths[index] for index in wrong}, splits)


def read_table(path: Path) -> list[dict[str, str]]:
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data_path", type=Path, required=True, help="a set of image files with clean labels")
    parser.add_argument("--out", type=Path, required=True, help="a new folder; if it holds a run, that is audited")
    parser.add_argument("--noise_seed", type=int, default=0)
    parser.add_argument("--gpus")
    args, training_flags = parser.parse_known_args(argv)
    table, run = args.out / "noisy.csv", args.out / "run"
    gpus = ["--gpus", args.gpus] if args.gpus else []
    args.out.mkdir(parents=True, exist_ok=True)

    noise = write_noisy_table(data.open_training_set(args.data_path), table, args.noise_seed)
    if not checkpoint_steps(run):
        train.main([*training_flags, "--data_path", str(table), "--out_dir", str(run), *gpus])
    audit.main(["--checkpoint", str(run), "--out", str(args.out / "audit"), *gpus])

    images, classes = (read_table(args.out / "audit" / name) for name in ("images.csv", "classes.csv"))
    first_images = {row["path"] for row in images[: round(RELABELLED_SHARE * len(images))]}
    pairs = [frozenset([row["class"], row["other_class"]]) for row in classes if row["finding"] == "one identity"]
    ranks = [rank for rank, pair in enumerate(pairs, 1) if pair in noise.splits]
    found, total = len(first_images & noise.relabelled), len(noise.relabelled)
    print(f"\nrelabelled images in the first {RELABELLED_SHARE:.0%}: {found:,} of {total:,} ({found / total:.1%})")
    print(f"splits among the first {FIRST_PAIRS} pairs: {sum(r <= FIRST_PAIRS for r in ranks)} of {SPLITS}, at {ranks}")


if __name__ == "__main__":
    run_script(main)
