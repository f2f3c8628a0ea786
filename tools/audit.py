"""Find wrong labels, identities that have two classes, and classes that hold several, with a trained run."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from data import Labelled, reading
from models import Replicas
from models.outputs import after_the_neck
from tools.auditing import pass_list, report
from tools.auditing.features import TrainedRun, compute_features, read_run
from tools.auditing.report import Findings
from tools.auditing.scores import dominant_centers, find_mixed, find_pairs, score_images
from tools.loading.flags import checkpoint_parser
from tools.loading.model import load_model
from tools.page import PAGE
from tools.spreadsheet import write_results
from utils.devices import parse_devices, prepare_devices
from utils.errors import UserError, is_out_of_memory, run_script
from utils.messages import note, recorded_warnings
from utils.options import COSINE, POSITIVE
from utils.outputs import record_in, require_output_folder

RECORD = "audit.json"  # it marks a folder whose results may be replaced
PASS_LISTS = (pass_list.TABLE, pass_list.FOLDER)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = checkpoint_parser(__doc__, "a run's folder, or one checkpoint in it")
    add = parser.add_argument
    add("--data_path", nargs="+", metavar="DATA", help="any sets that train.py reads (default: the run's own)")
    add("--out", type=Path, required=True, metavar="FOLDER", help="for the tables and the page")
    add("--threshold", type=float, metavar="COSINE", help="also list the images with this cosine or more, to train on")
    add("--keep_unknown", action="store_true", help="let the images of classes that the run does not know pass")
    add("--class_depth", type=int, metavar="N", help="how many levels of folders name a class (default: the run's)")
    parser.add_shared_names()
    args = parser.parse(argv)
    POSITIVE.require("batch_size", args.batch_size)
    POSITIVE.require("class_depth", args.class_depth)
    COSINE.require("threshold", args.threshold)
    if args.keep_unknown and args.threshold is None:
        parser.error("--keep_unknown adds to the images that pass, so it needs --threshold")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    devices = parse_devices(args.gpus)
    prepare_devices(devices, "fp32")
    run = read_run(Path(args.checkpoint))
    with run.options.reading(), reading(shared_names=args.shared_names or run.options.shared_names):
        data = run.open_data(args.data_path, args.class_depth)
    labels, sources = run.labels_of(data), list(map(os.path.abspath, args.data_path or run.options.data_paths))
    try:
        claim_folder(args, run, sources)
        with recorded_warnings() as warnings:
            found = audit(run, data, labels, devices, args)
        summary = summarize(found, run)
        record = json.dumps({"checkpoint": os.path.abspath(run.folder), "data_path": sources}).encode()
        files = {RECORD: record, PAGE: report.page_for(found, summary + warnings)}
        write_results(args.out, files, report.tables(found), [run.folder, *sources])
        print(*summary, f"open {args.out / PAGE}; the tables are beside it", sep="\n")
        print(write_passed(found, run, args))
    except OSError as error:
        cause = f"{error.filename or args.out} can't be written ({error.strerror})"
        raise UserError(f"{cause}: make room, or name another folder by --out") from None
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        cause = f"the {len(run.names):,} classes don't fit into the GPUs' free memory"
        raise UserError(f"{cause}: free the GPUs, or name more --gpus") from None


def claim_folder(args: argparse.Namespace, run: TrainedRun, sources: list[str]) -> None:
    """Prepares --out. Earlier results may be replaced, but not a list of images, which a run may be training on."""
    out = args.out
    results = RECORD, report.IMAGES, report.CLASSES, report.NOT_AUDITED, PAGE, *PASS_LISTS, pass_list.SETS
    is_an_audit = record_in(out / RECORD).keys() == {"checkpoint", "data_path"}
    require_output_folder("--out", out, [run.folder, *sources], results, is_ours=is_an_audit)
    for name in PASS_LISTS:
        if args.threshold is not None and os.path.lexists(out / name):
            cause = f"{out / name} is from an earlier audit, and a run may be training on it"
            raise UserError(f"{cause}: name another folder by --out, or delete that list")
    out.mkdir(parents=True, exist_ok=True)


def audit(
    run: TrainedRun, data: Labelled, labels: np.ndarray, devices: list[torch.device], args: argparse.Namespace
) -> Findings:
    model = load_model(
        run.folder,
        code=args.code,
        backbone=args.backbone,
        gpus=args.gpus,
        batch_size=args.batch_size,
        num_workers=args.num_workers,
        averaged=False,  # the centres were trained with these weights, and not with --ema's
    )
    if model.feature_dim != run.centers.shape[2]:
        cause = f"its embeddings have {model.feature_dim} features, and its centres {run.centers.shape[2]}"
        raise UserError(f"{run.folder} can't audit, because {cause}: use a run whose backbone keeps one width")
    data.columns.check_inputs(model.inputs)
    assert isinstance(model.embedder.network, Replicas)  # as a run's is
    with after_the_neck(model.embedder.network.backbones):
        features = compute_features(data, labels, model.embedder, args.out)
    scores = score_images(features, dominant_centers(features, run.centers), devices)
    pairs, mixed = find_pairs(features, devices), find_mixed(features)
    return Findings(data, run.names, features, scores, pairs, mixed, unknown=np.flatnonzero(labels < 0))


def summarize(found: Findings, run: TrainedRun) -> list[str]:
    scores, count = found.scores, len(found.features.labels)
    misplaced = np.count_nonzero(scores.nearest_cosine > scores.cosine)
    shares = (0.01, 0.05, 0.1, 0.5)
    quantiles = zip(shares, np.quantile(scores.cosine, shares), strict=True)
    lines = [
        f"audited {count:,} images of {len(np.unique(found.features.labels)):,} classes with {run.folder}",
        f"{misplaced:,} images ({misplaced / count:.1%}) are nearer to another class than to their own",
        f"cosines to the own class: {', '.join(f'{share:.0%} are below {x:.3f}' for share, x in quantiles)}",
        f"{len(found.pairs):,} pairs of classes may be one identity, and {len(found.mixed):,} classes may hold several",
    ]
    if len(found.unknown):
        classes = np.unique(found.data.labels[found.unknown])
        lines.append(
            f"not audited: {len(found.unknown):,} images of {len(classes):,} classes that the run does not know, "
            f"such as {str(found.data.class_names[classes[0]])!r}; {report.NOT_AUDITED} names them"
        )
    if found.features.damaged:
        lines.append(f"not audited: {len(found.features.damaged):,} damaged images; {report.NOT_AUDITED} names them")
    if misplaced > count / 2:
        lines.append("warning: most images look wrong, so the run is undertrained, or these names mean other classes")
    return lines


def write_passed(found: Findings, run: TrainedRun, args: argparse.Namespace) -> str:
    if args.threshold is None:
        for name in PASS_LISTS:
            if (args.out / name).exists():
                note(f"{args.out / name} is from an earlier audit")
        return "add --threshold COSINE for a list of the images that pass, which train.py takes as --data_path"
    passes = found.scores.cosine.astype(float).round(4) >= args.threshold  # as images.csv shows it
    labels = found.features.labels
    classes, left = len(np.unique(labels)), len(np.unique(labels[passes]))
    if left < min(2, classes):
        cause = f"--threshold {args.threshold:g} leaves fewer than two classes, so no list is written"
        raise UserError(f"{cause}: choose a lower one from {args.out / report.IMAGES}")
    unknown = found.unknown if args.keep_unknown else found.unknown[:0]
    indices = np.sort(np.concatenate([found.features.indices[passes], unknown]))
    path = pass_list.write_pass_list(found.data, indices, run.options.size, args.out)
    lines = [f"--threshold {args.threshold:g} drops {(~passes).sum():,} images, and {classes - left:,} whole classes"]
    if len(found.unknown) and not args.keep_unknown:
        lines.append(f"the {len(found.unknown):,} images of unknown classes are dropped too; --keep_unknown keeps them")
    return "\n".join([*lines, f"train on the {len(indices):,} images that pass with --data_path {path}"])


if __name__ == "__main__":
    run_script(main)
