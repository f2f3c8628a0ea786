"""Group unlabelled images by identity, count the individuals, and write a page on which to review the groups."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from data import DamagedImages, open_images, reading
from tools.clustering.catalogue import Catalogue
from tools.clustering.doubts import Doubts
from tools.clustering.labelled import embed_labelled, open_labelled
from tools.clustering.thresholds import Choice, choose_thresholds
from tools.identifying.gallery import Gallery
from tools.identifying.gallery_file import is_saved_gallery
from tools.identifying.script import enrol
from tools.identifying.sets import open_gallery, without_distractors
from tools.loading.flags import model_from_flags, model_parser
from tools.outputs import claim_folder
from tools.reviewing.page import PAGE
from tools.reviewing.tables import DAMAGED, PASSED_OVER, LeftOut
from tools.spreadsheet import write_results
from utils.errors import UserError, if_out_of_memory, run_script
from utils.messages import recorded_warnings, warn
from utils.options import COSINE, POSITIVE

LABELS, RECORD = "labels.csv", "cluster.json"
WEAK_BELOW, FEW = 0.5, 20  # pairwise F; labelled identities


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = model_parser(__doc__)
    add = parser.add_argument
    add("--data_path", type=Path, required=True, metavar="PILE", help="a folder, arranged in any way, or a table")
    add("--out", type=Path, required=True, metavar="FOLDER", help=f"a new one, for {LABELS} and the page")
    add("--val_path", type=Path, metavar="SET", help="identities that the model has not seen (default: the held-out)")
    add("--gallery", type=Path, metavar="SET", help="known identities, whose names the groups take; or a saved gallery")
    add("--link_threshold", type=float, metavar="COSINE", help="by hand: the least for a link between two images")
    add("--merge_threshold", type=float, metavar="COSINE", help="by hand: the least mean for merging two groups")
    add("--page_rows", type=int, default=500, metavar="N", help="the most cases of each kind (default: 500)")
    add("--class_depth", type=int, default=1, metavar="N", help="levels of folders to a name (default: 1)")
    parser.add_shared_names()
    args = parser.parse(argv)
    COSINE.require("link_threshold", args.link_threshold)
    COSINE.require("merge_threshold", args.merge_threshold)
    POSITIVE.require("page_rows", args.page_rows)
    POSITIVE.require("class_depth", args.class_depth)
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    fitting = if_out_of_memory("the pile doesn't fit into the GPUs' free memory")
    with fitting, reading(shared_names=args.shared_names), recorded_warnings() as warnings:
        cluster(args, warnings)


def cluster(args: argparse.Namespace, warnings: list[str]) -> None:
    inputs = [args.checkpoint, args.detector, *(args.code or []), args.data_path, args.val_path, args.gallery]
    claim_folder(args.out, inputs, (RECORD, LABELS, DAMAGED, PASSED_OVER, PAGE), is_ours=False)  # a review may be there
    images, columns = open_images(args.data_path)
    model, left_out, link, merge = model_from_flags(args), LeftOut(), args.link_threshold, args.merge_threshold
    model.require_suitable(images, columns, args.data_path)
    labelled = open_labelled(args.val_path, model, args.class_depth) if args.val_path or None in (link, merge) else None
    gallery = Gallery(model)
    if args.gallery and is_saved_gallery(args.gallery):
        gallery = Gallery.load(args.gallery, model)
    elif args.gallery:
        known = without_distractors(open_gallery(args.gallery, args.class_depth))
        model.require_suitable(known.images, known.columns, args.gallery)
        enrol(gallery, known, left_out)

    damaged = DamagedImages("grouped")
    found = model.embed_set(images, columns, damaged)
    left_out.add("pile", images, damaged, found.passed_over)
    if not (count := len(found.indices)):
        cause = "no image that can be read" + " and shows a face" * bool(found.passed_over)
        raise UserError(f"--data_path {args.data_path} has {cause}, so there is nothing to group: name another pile")

    choice = None
    if labelled:
        vectors, trial = embed_labelled(labelled, model, count, left_out)
        choice = choose_thresholds(torch.from_numpy(found.embeddings), vectors, trial, model.devices, link, merge)
        link, merge = choice.link, choice.merge
    catalogue = Catalogue(images, columns, found, gallery.rows, model.devices)
    catalogue.label(link, merge, named_above=merge if gallery.threshold is None else gallery.threshold)

    labels, sizes = np.unique(catalogue.labels[:count], return_counts=True)
    summary = [
        f"{'faces' if model.detector else 'images'}: {count:,}; groups: {len(sizes):,}; "
        f"groups of one image: {np.count_nonzero(sizes == 1):,}; images in the largest: {sizes.max():,}"
    ]
    if args.gallery:
        summary.append(f"groups that take a name from the gallery: {np.count_nonzero(labels < catalogue.num_known):,}")
    figures, lines = judged(choice, sizes) if choice else ({}, ["without --val_path, nothing checks them"])
    summary += [*lines, f"thresholds: --link_threshold {link} --merge_threshold {merge}", *left_out.summary()]
    record = {"checkpoint": model.checkpoint, "data_path": os.path.abspath(args.data_path), "groups": len(sizes)}
    record |= {"link_threshold": link, "merge_threshold": merge, **figures}
    review = Doubts(catalogue).review(args.page_rows)
    page = review.page(warnings, summary + left_out.details())
    files = {RECORD: json.dumps(record, indent=2).encode() + b"\n", PAGE: page}
    write_results(args.out, files, {LABELS: review.table, **left_out.tables()}, inputs)
    print(*summary, f"open {args.out / PAGE} to review the groups; {LABELS} is beside it", sep="\n")


def judged(choice: Choice, sizes: np.ndarray) -> tuple[dict[str, object], list[str]]:
    """What the labelled identities say about groups of those `sizes`, as figures and in words."""
    (trial, groups), expected, (low, high) = choice.whole, choice.f_of_the_pile(), choice.individuals(sizes)
    pairwise, bcubed = trial.f_among_labelled(groups), trial.bcubed_f(groups)
    if expected < WEAK_BELOW:
        cause = "most pairs are wrongly together or wrongly apart; train it on more identities of this kind"
        warn(f"the model is too weak on these images for the groups or their number to mean much: {cause}", first=True)
    if (count := np.count_nonzero(np.bincount(trial.labels) > 1)) < FEW:
        warn(f"the thresholds and the range rest on only {count} identities; give {FEW} or more as --val_path")
    return {"individuals": [low, high], "pairwise_f": pairwise, "bcubed_f": bcubed, "pairwise_f_of_pile": expected}, [
        f"individuals: likely from {low:,} to {high:,}",
        f"{trial.labels.max() + 1:,} labelled identities in {len(trial.labels):,} images were grouped amid the pile, "
        f"with a pairwise F of {pairwise:.3f} and a BCubed F of {bcubed:.3f}; the pile's own pairwise F is about "
        f"{expected:.2f}",
    ]


if __name__ == "__main__":
    run_script(main)
