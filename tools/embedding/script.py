"""Embed every image of a folder or a table, or every face in them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data import open_images
from data.boxes import CroppedImages
from tools.loading.flags import model_from_flags, model_parser
from tools.outputs import require_no_other_kind, require_output_file, write_outputs
from utils.messages import listed, note


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser(__doc__)
    sources = "a folder, arranged in any way; a table; or a .toml"
    parser.add_argument("--data_path", type=Path, required=True, metavar="DATA", help=sources)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz", help="arrays: paths, embeddings, boxes")
    args = parser.parse(argv)
    require_output_file("--out", args.out, [args.checkpoint, args.detector, *(args.code or []), args.data_path])
    require_no_other_kind("--out", args.out, ".npz")

    images, columns = open_images(args.data_path)
    model = model_from_flags(args)
    model.require_suitable(images, columns, args.data_path)
    found = model.embed_set(images, columns)
    files = images.photos if isinstance(images, CroppedImages) else images
    paths = np.fromiter(files.paths, f"U{max(map(len, files.paths))}", len(files))
    arrays: dict[str, Any] = {"paths": paths, "embeddings": found.embeddings}
    if model.detector or isinstance(images, CroppedImages):
        arrays["boxes"] = found.boxes
    if model.detector:
        arrays["paths"], arrays["without_face"] = paths[found.indices], paths[list(found.passed_over)]
        arrays["landmarks"] = found.landmarks
    write_outputs({args.out: partial(np.savez, **arrays)})
    print(f"wrote {len(found.indices):,} embeddings of {model.feature_dim} features to {args.out}")
    if found.passed_over:
        some = listed(arrays["without_face"].tolist(), 3)
        note(f"{len(found.passed_over):,} of {len(images):,} photos show no face; without_face lists them: {some}")
