"""Embed every image of a folder or a table with a trained run, an ONNX file or a file of weights."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data import open_images
from data.boxes import CroppedImages
from tools.loading.flags import model_from_flags, model_parser
from tools.outputs import require_no_other_kind, require_output_file, write_outputs


def main(argv: Sequence[str] | None = None) -> None:
    parser = model_parser(__doc__)
    sources = "a folder, arranged in any way; a table; or a .toml"
    parser.add_argument("--data_path", type=Path, required=True, metavar="DATA", help=sources)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz", help="arrays: paths, embeddings, boxes")
    args = parser.parse(argv)
    require_output_file("--out", args.out, [args.checkpoint, *(args.code or []), args.data_path])
    require_no_other_kind("--out", args.out, ".npz")

    images, columns = open_images(args.data_path)
    model = model_from_flags(args)
    columns.check_inputs(model.inputs)
    embeddings, _ = model.embedder.whole_set(images, columns)  # [N, D]
    files = images.photos if isinstance(images, CroppedImages) else images
    paths = np.fromiter(files.paths, f"U{max(map(len, files.paths))}", len(files))
    arrays: dict[str, Any] = {"paths": paths, "embeddings": embeddings.numpy()}
    if isinstance(images, CroppedImages):
        arrays["boxes"] = images.boxes
    write_outputs({args.out: partial(np.savez, **arrays)})
    print(f"wrote {len(images):,} embeddings of {embeddings.shape[1]} features to {args.out}")
