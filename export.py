"""Write a trained run's backbone as ONNX (FILE.onnx) or as a plain state dict (FILE.pt or FILE.pth)."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from models import Backbone, build_backbone
from utils.checkpoint.trained import load_backbone
from utils.config.flags import Parser
from utils.config.options import Options
from utils.errors import UserError, run_script
from utils.files import require_writable, write_output

TOLERANCE = 1e-4  # of each feature vector's difference, relative to its length
Exported = tuple[bytes, Callable[[Tensor], Tensor]]  # the file, and the model that those bytes load as


def preprocessing(backbone: Backbone, options: Options) -> dict[str, object]:
    """All that a user of the ONNX file must know. docs/export.md turns it into code."""
    return {
        "format_version": 1,
        "height": options.size[0],
        "width": options.size[1],
        "channels": "RGB",
        "resize": "bicubic",
        "layout": "NCHW",
        "divide_by": 255,
        "mean": backbone.mean,
        "std": backbone.std,
        "add_mirror": options.flip > 0,
        "steps": "resize the whole image as Pillow does; input = (pixels / divide_by - mean) / std, in float32; "
        "if add_mirror, add the features of the image mirrored left to right; scale the features to unit length",
    }


def as_onnx(backbone: Backbone, options: Options) -> Exported:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  (torch.onnx needs it)
    except ImportError:
        raise UserError("ONNX needs optional packages: pip install onnx onnxscript onnxruntime") from None
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            backbone,
            (torch.zeros(2, 3, *options.size),),
            input_names=["images"],
            output_names=["features"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for key, value in preprocessing(backbone, options).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0])


def as_state_dict(backbone: Backbone, options: Options) -> Exported:
    torch.save(dict(backbone.state_dict()), file := io.BytesIO())
    loaded = build_backbone(options.backbone, options.feature_dim, options.size).eval()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return file.getvalue(), loaded


@torch.no_grad()
def largest_difference(backbone: Backbone, exported: Callable[[Tensor], Tensor], size: tuple[int, int]) -> float:
    differences = []
    for batch_size in (1, 3):
        images = backbone.normalize(torch.randint(256, (batch_size, *size, 3), dtype=torch.uint8))
        expected = backbone(images)
        differences.append((exported(images) - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12))
    return float(torch.cat(differences).max())


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("--checkpoint", required=True, metavar="RUN", help="a run's folder, or one checkpoint in it")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="its suffix chooses the format")
    args = parser.parse_args(argv)
    formats = {".onnx": as_onnx, ".pt": as_state_dict, ".pth": as_state_dict}
    if args.out.suffix not in formats:
        raise UserError(f"--out {args.out}: end the name in .onnx, or in .pt or .pth for a state dict")
    require_writable(args.out)

    backbone, options = load_backbone(args.checkpoint)
    content, exported = formats[args.out.suffix](backbone, options)
    difference = largest_difference(backbone, exported, options.size)
    if not difference <= TOLERANCE:
        raise UserError(
            f"{args.out} was not written: it differs from PyTorch by {difference:.1e}; export a .pt instead"
        )
    write_output(args.out, content)
    print(f"wrote {args.out}; it matches PyTorch to {difference:.1e}")


if __name__ == "__main__":
    run_script(main)
