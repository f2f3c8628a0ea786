"""Put a name from a gallery to each new image, or find that it shows a stranger."""

import argparse
import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from data import Columns, DamagedImages, Images, Labelled, reading
from data.reading import READING
from tools.identifying.gallery import RATE, Gallery
from tools.identifying.gallery_file import is_saved_gallery, require_gallery_file
from tools.identifying.report import MATCHES, Answers
from tools.identifying.sets import open_gallery, open_queries, open_strangers, without_distractors
from tools.loading.flags import model_from_flags, model_parser
from tools.outputs import claim_folder
from tools.reviewing.page import PAGE
from tools.reviewing.tables import DAMAGED, PASSED_OVER, LeftOut, are_files
from tools.spreadsheet import write_results
from utils.errors import UserError
from utils.messages import listed, note, recorded_warnings, warn
from utils.options import COSINE, POSITIVE, Limit
from utils.outputs import record_in

DEFAULT_FPIR = 0.01
RECORD = "identify.json"  # it marks a folder whose results may be replaced


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = model_parser(__doc__)
    add = parser.add_argument
    add_several = partial(add, nargs="+", action="extend", default=[])
    add("--gallery", type=Path, required=True, metavar="SET", help="the known identities: any set, or a saved gallery")
    add_several("--query", type=Path, metavar="DATA", help="image files, or one folder, table or other set")
    add("--out", type=Path, metavar="FOLDER", help=f"for {MATCHES} and the page")
    add("--fpir", type=float, metavar="RATE", help="the share of strangers who may get a name (default: 0.01)")
    add("--strangers", type=Path, metavar="DATA", help="images of others, to set the threshold by")
    add(
        "--unseen", action="store_true", help="the model was never trained on the gallery's identities or the strangers"
    )
    add("--threshold", type=float, metavar="COSINE", help="set it by hand, in place of --fpir")
    add("--k", type=int, default=5, metavar="N", help="candidates for each query (default: 5)")
    add("--page_rows", type=int, default=2000, metavar="N", help="the most queries on the page (default: 2000)")
    add_several("--add", type=Path, metavar="SET", help="enrol these sets too")
    add_several("--remove", metavar="NAME", help="take these identities out, before --add")
    add("--save", type=Path, metavar="FILE.npz", help="save the gallery, with its threshold and its strangers")
    add("--class_depth", type=int, default=1, metavar="N", help="levels of folders to a name (default: 1)")
    parser.add_shared_names()
    args = parser.parse(argv)
    RATE.require("fpir", args.fpir)
    COSINE.require("threshold", args.threshold)
    Limit("from 1 to 100", lambda k: 1 <= k <= 100).require("k", args.k)
    POSITIVE.require("page_rows", args.page_rows)
    POSITIVE.require("class_depth", args.class_depth)
    if not (args.query or args.save):
        parser.error("name the new images with --query, or a file for the gallery with --save")
    if bool(args.query) != bool(args.out):
        parser.error("--query and --out go together: the second is the folder for the results")
    if args.threshold is not None and (args.fpir or args.strangers or args.unseen):
        parser.error("--threshold sets by hand what --fpir, --strangers and --unseen would work out: drop one side")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    with reading(shared_names=args.shared_names), recorded_warnings() as warnings:
        identify(args, warnings)


def identify(args: argparse.Namespace, warnings: list[str]) -> None:
    is_saved = is_saved_gallery(args.gallery)
    require_outputs(args, is_saved)
    sets = [open_gallery(path, args.class_depth) for path in (args.add if is_saved else [args.gallery, *args.add])]
    sets = sets if "0" in args.remove and not is_saved else list(map(without_distractors, sets))
    strangers = open_strangers(args.strangers, args.class_depth) if args.strangers else None
    queries = open_queries(args.query) if args.query else None
    model = model_from_flags(args)
    for each in filter(None, (*sets, strangers)):
        model.require_suitable(each.images, each.columns, each.columns.source)
    if queries:
        model.require_suitable(*queries, "--query")

    gallery = Gallery.load(args.gallery, model) if is_saved else Gallery(model)
    if args.threshold is not None:
        gallery.threshold = args.threshold
    calibration = None
    has_none = gallery.calibration.fpir is None and gallery.threshold is None
    if args.fpir or strangers or args.unseen or (queries and has_none):
        fpir = args.fpir or gallery.calibration.fpir or DEFAULT_FPIR
        gallery.calibration = calibration = gallery.recalibrated(fpir, strangers, args.unseen)
        if not (is_saved or args.add):
            calibration.choose(sets[0])  # too few strangers are refused before the gallery is embedded

    left_out = LeftOut()
    if not is_saved:
        enrol(gallery, sets.pop(0), left_out)
    if args.remove:
        gallery.remove(*args.remove)
    for each in sets:
        enrol(gallery, each, left_out)
    if not gallery.rows and (queries or calibration or not is_saved):
        cause = "is empty, or none of its images can be used"
        raise UserError(f"--gallery {args.gallery} {cause}, so nobody can be named: enrol identities with --add")
    if calibration:
        gallery.calibrate_with(calibration)
    summary = [f"gallery: {len(gallery.names):,} identities in {len(gallery.rows):,} images"]
    if gallery.rows and gallery.threshold is not None:
        summary.append(f"threshold: a cosine above {gallery.threshold:.6f} gets a name; {gallery.basis}")
    print(*summary, sep="\n")

    if args.save:
        gallery.save(args.save)
        print(f"saved the gallery as {args.save}")
    elif is_saved and (args.add or args.remove):
        note(f"{args.gallery} is as it was; to keep these changes, add --save {args.gallery}")
    if queries:
        answer(gallery, *queries, left_out, summary, warnings, args)


def inputs_of(args: argparse.Namespace) -> list[str | Path | None]:
    """All but the gallery, which --save may replace."""
    return [args.checkpoint, args.detector, *(args.code or []), *args.query, *args.add, args.strangers]


def require_outputs(args: argparse.Namespace, is_saved: bool) -> None:
    if args.out:
        is_ours = "threshold" in record_in(args.out / RECORD)
        claim_folder(args.out, [args.gallery, *inputs_of(args)], (RECORD, MATCHES, DAMAGED, PASSED_OVER, PAGE), is_ours)
    if args.save:
        loaded = {args.gallery.resolve(): None} if is_saved else {}
        require_gallery_file(args.save, inputs_of(args), loaded)


def enrol(gallery: Gallery, data: Labelled, left_out: LeftOut) -> None:
    """It lists the damaged images and the photos that have no clear subject, and names whoever has no other."""
    if READING.get().shared_names == "apart" and (taken := set(gallery.names) & set(map(str, data.class_names))):
        raise UserError(f"--shared_names apart: {min(taken)!r} is enrolled, so give the newcomer another name")
    damaged = DamagedImages("enrolled")
    doubts = gallery.add_set(data, damaged)
    for index, doubt in doubts.items():
        note(f"not enrolled: {data.images.name(index)} {doubt}")
    names = {str(data.class_names[data.labels[index]]) for index in damaged.complaints | doubts}
    if lost := sorted(set(gallery.as_enrolled(list(names))).difference(gallery.names)):
        warn(f"no image of {listed(list(map(repr, lost)), 5)} can be used, so they will be taken for strangers")
    left_out.add("gallery", data.images, damaged, doubts)


def answer(
    gallery: Gallery,
    images: Images,
    columns: Columns,
    left_out: LeftOut,
    summary: list[str],
    warnings: list[str],
    args: argparse.Namespace,
) -> None:
    unread, threshold = DamagedImages("identified"), gallery.current_threshold()
    assert threshold is not None
    found = gallery.model.embed_set(images, columns, unread)
    if len(unread) == len(images):
        raise UserError(f"{unread.complaints[0]}, and --query has no image that can be read: mend or replace it")
    matches = gallery.match(found.embeddings, args.k)
    left_out.add("query", images, unread, found.passed_over)  # in matches.csv, they would look like strangers
    answers = Answers(gallery, threshold.cosine, images, columns, found, matches, min(args.k, len(gallery.names)))

    named = sum(match.name is not None for match in matches)
    what = f"faces in {len(images):,} photos" if gallery.model.detector else "queries"
    outcome = [
        f"{what}: {named:,} of {len(matches):,} get a name, and {len(matches) - named:,} are taken for strangers"
    ]
    outcome += left_out.summary()
    about = []
    if len(matches) > args.page_rows:
        about.append(f"the page has the {args.page_rows:,} closest calls, and --page_rows shows more")
    if not are_files(images):
        about.append("the page can't save a table, because the queries are not files")
    record = {"checkpoint": gallery.model.checkpoint, "gallery": os.path.abspath(args.gallery)}
    rate = {"threshold": threshold.cosine, "fpir": gallery.calibration.fpir, "fpir_range": threshold.fpir_range}
    files = {RECORD: json.dumps(record | rate, indent=2).encode() + b"\n"}
    files[PAGE] = answers.review(args.page_rows).page(warnings, summary + outcome + about + left_out.details())
    write_results(args.out, files, {MATCHES: answers.rows(), **left_out.tables()}, [args.gallery, *inputs_of(args)])
    print(*outcome, f"open {args.out / PAGE}; {MATCHES} is beside it", sep="\n")
    if unread.complaints:
        cause = f"{len(unread):,} of the {len(images):,} queries can't be read, and have no answer"
        raise UserError(f"{cause}: mend or remove those that {args.out / DAMAGED} lists")
