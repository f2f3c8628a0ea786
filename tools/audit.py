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
from tools.auditing.decisions import Decisions, read_decisions
from tools.auditing.features import TrainedRun, compute_features, read_run
from tools.auditing.report import Findings
from tools.auditing.scores import find_mixed, find_pairs, score_all
from tools.loading.flags import checkpoint_parser
from tools.loading.model import load_model
from tools.outputs import claim_folder
from tools.reviewing.page import PAGE
from tools.spreadsheet import write_results
from utils.devices import parse_devices, prepare_devices
from utils.errors import UserError, if_out_of_memory, run_script
from utils.messages import note, recorded_warnings, warn
from utils.options import COSINE, POSITIVE
from utils.outputs import record_in

RECORD = "audit.json"  # it marks a folder whose results may be replaced
PASS_LISTS = (pass_list.TABLE, pass_list.FOLDER)
WEAK_ABOVE = 1 / 3  # the share of images that are nearer to another class than to their own


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = checkpoint_parser(__doc__, "a run's folder, or one checkpoint in it")
    add = parser.add_argument
    add("--data_path", nargs="+", metavar="DATA", help="any sets that train.py reads (default: the run's own)")
    add("--out", type=Path, required=True, metavar="FOLDER", help="for the tables and the page")
    add("--threshold", type=float, metavar="COSINE", help="also list the images with this cosine or more, to train on")
    add("--apply", type=Path, metavar="FILE", help="write the set as the page's saved decisions correct it")
    add("--page_rows", type=int, default=500, metavar="N", help="the most cases of each kind (default: 500)")
    add("--keep_unknown", action="store_true", help="let the images of classes that the run does not know pass")
    add("--class_depth", type=int, metavar="N", help="how many levels of folders name a class (default: the run's)")
    parser.add_shared_names()
    args = parser.parse(argv)
    POSITIVE.require("batch_size", args.batch_size)
    POSITIVE.require("class_depth", args.class_depth)
    POSITIVE.require("page_rows", args.page_rows)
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
        decisions = read_decisions(args.apply, data) if args.apply else Decisions(data)
    (labels, names), sources = run.labels_of(data), list(map(os.path.abspath, args.data_path or run.options.data_paths))
    record = {RECORD: json.dumps({"checkpoint": os.path.abspath(run.folder), "data_path": sources}).encode()}
    inputs, found = [run.folder, *sources, args.apply], None
    try:
        claim_out(args, inputs)
        if args.apply and args.threshold is None:  # then nothing needs embedding
            write_results(args.out, record, {}, inputs)
        else:
            cause = f"the {len(run.names):,} classes don't fit into the GPUs' free memory"
            with if_out_of_memory(cause), recorded_warnings() as warnings:
                found = audit(run, data, labels, names, devices, args)
                summary = summarize(found, run)
            page = report.review(found, args.page_rows).page(warnings, summary)
            write_results(args.out, record | {PAGE: page}, report.tables(found), inputs)
            print(*summary, f"open {args.out / PAGE}; the tables are beside it", sep="\n")
        print(write_passed(found, decisions, run, args))
    except OSError as error:
        cause = f"{error.filename or args.out} can't be written ({error.strerror})"
        raise UserError(f"{cause}: make room, or name another folder by --out") from None


def claim_out(args: argparse.Namespace, inputs: list[str | Path | None]) -> None:
    """Earlier results may be replaced, but not a list of images, which a run may be training on."""
    out, tables = args.out, (report.IMAGES, report.HELD_OUT, report.CLASSES, report.NOT_AUDITED)
    is_an_audit = record_in(out / RECORD).keys() == {"checkpoint", "data_path"}
    claim_folder(out, inputs, (RECORD, *tables, PAGE, *PASS_LISTS, pass_list.SETS), is_an_audit)
    for name in PASS_LISTS:
        if (args.apply or args.threshold is not None) and os.path.lexists(out / name):
            cause = f"{out / name} is from an earlier audit, and a run may be training on it"
            raise UserError(f"{cause}: name another folder by --out, or delete that list")


def audit(
    run: TrainedRun,
    data: Labelled,
    labels: np.ndarray,
    names: list[str],
    devices: list[torch.device],
    args: argparse.Namespace,
) -> Findings:
    model = load_model(
        run.folder,
        code=args.code,
        backbone=args.backbone,
        gpus=args.gpus,
        batch_size=args.batch_size,
        num_workers=args.num_workers,
        precision=args.precision,
        averaged=False,  # the centres were trained with these weights, and not with --ema's
    )
    if model.feature_dim != run.centers.shape[2]:
        cause = f"its embeddings have {model.feature_dim} features, and its centres {run.centers.shape[2]}"
        raise UserError(f"{run.folder} can't audit, because {cause}: use a run whose backbone keeps one width")
    data.columns.check_inputs(model.inputs)
    assert isinstance(model.embedder.network, Replicas)  # as a run's is
    with after_the_neck(model.embedder.network.backbones):
        features = compute_features(data, labels, model.embedder, args.out)
    if features.labels[0] >= len(run.names):
        raise UserError("no image of the run's classes can be read: check --data_path and its disk")
    scores = score_all(features, run.centers, devices)
    return Findings(data, names, len(run.names), features, scores, find_pairs(features, devices), find_mixed(features))


def summarize(found: Findings, run: TrainedRun) -> list[str]:
    scores, labels, trained, held_out = found.scores, found.features.labels, found.trained, found.held_out
    is_misplaced, shares = scores.nearest_cosine > scores.cosine, (0.01, 0.05, 0.1, 0.5)
    quantiles = zip(shares, np.quantile(scores.cosine[trained], shares), strict=True)

    def misplaced(rows: np.ndarray) -> str:
        count = np.count_nonzero(is_misplaced[rows])
        return f"{count:,} images ({count / len(rows):.1%}) are nearer to another class than to their own"

    lines = [
        f"audited {len(trained):,} images of {len(np.unique(labels[trained])):,} classes with {run.folder}",
        misplaced(trained),
        f"cosines to the own class: {', '.join(f'{share:.0%} are below {x:.3f}' for share, x in quantiles)}",
        f"{len(found.pairs):,} pairs of classes may be one identity, and {len(found.mixed):,} classes may hold several",
    ]
    if len(held_out):
        lines.append(
            f"held out, or unknown to the run: {len(held_out):,} images of {len(np.unique(labels[held_out])):,} "
            f"classes, of which {misplaced(held_out)}; {report.HELD_OUT} has them"
        )
    if count := int(np.isnan(scores.cosine).sum()):
        lines.append(f"not audited: {count:,} images that are alone in an unknown class; see {report.NOT_AUDITED}")
    if count := len(found.features.damaged):
        lines.append(f"not audited: {count:,} damaged images; {report.NOT_AUDITED} names them")

    share, whose = max(
        (is_misplaced[rows].mean(), name) for rows, name in ((trained, "training"), (held_out, "held-out")) if len(rows)
    )
    if found.pairs and share > WEAK_ABOVE:
        cause = f"{share:.0%} of the {whose} images are nearer to another class than to their own"
        warn(f"the model is too weak for its pairs of classes to mean much: {cause}; merge none unseen", first=True)
    if is_misplaced[trained].mean() > 0.5:
        warn("most images look wrong, so the run is undertrained, or these names mean other classes")
    if found.pairs and not len(held_out):
        lines.append("no identity is held out, so nothing shows whether the model is strong enough for those pairs")
    return lines


def write_passed(found: Findings | None, decisions: Decisions, run: TrainedRun, args: argparse.Namespace) -> str:
    if args.threshold is None and not args.apply:
        for name in PASS_LISTS:
            if (args.out / name).exists():
                note(f"{args.out / name} is from an earlier audit")
        return "add --apply FILE with the page's saved decisions, or --threshold COSINE, for a set to train on"
    passes, lines = np.full(len(decisions.data.labels), found is None), [decisions.summary] if args.apply else []
    if found:
        indices, labels, trained = found.features.indices, found.features.labels, np.sort(found.trained)
        is_high = found.scores.cosine[trained].astype(float).round(4) >= args.threshold  # as images.csv shows it
        passes[indices[trained]] = is_kept = is_high | np.isin(indices[trained], decisions.confirmed)
        classes, left = len(np.unique(labels[trained])), len(np.unique(labels[trained][is_kept]))
        if left < min(2, classes):
            cause = f"--threshold {args.threshold:g} leaves fewer than two classes, so no list is written"
            raise UserError(f"{cause}: choose a lower one from {args.out / report.IMAGES}")
        lines.append(
            f"--threshold {args.threshold:g} drops {(~is_kept).sum():,} images, and {classes - left:,} whole classes"
        )
        passes[unknown := indices[len(trained) :]] = args.keep_unknown
        if len(unknown) and not args.keep_unknown:
            lines.append(f"the {len(unknown):,} images of unknown classes are dropped too; --keep_unknown keeps them")
    passes[decisions.rejected] = False
    if not passes.any():
        raise UserError(f"--apply {args.apply} leaves no image: accept some on the page, and save again")
    path = pass_list.write_pass_list(decisions, np.flatnonzero(passes), run.options.size, args.out)
    return "\n".join([*lines, f"train on the {passes.sum():,} images that pass with --data_path {path}"])


if __name__ == "__main__":
    run_script(main)
