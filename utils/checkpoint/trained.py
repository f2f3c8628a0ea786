"""A trained backbone out of a run, for evaluate.py, embed.py, export.py and `--pretrained RUN`. It loads no head."""

import sys
from pathlib import Path

from torch import Tensor

from models import Backbone, build_backbone, load_weights
from utils.config.flags import Parser
from utils.config.options import Options
from utils.errors import UserError

from .run_folder import checkpoint_path, checkpoint_steps, known_options
from .storage import Checkpoint, DamagedCheckpoint


def latest_checkpoint(path: Path) -> Checkpoint:
    """`path` is one checkpoint, or a run, which stands for its latest one whose backbone is sound."""
    return _read_latest(path)[0]


def read_trained(path: str | Path, averaged: bool = True) -> tuple[Options, dict[str, Tensor]]:
    """Of that checkpoint. If the run had --ema, it gives the average, unless `averaged` is False."""
    checkpoint, weights = _read_latest(Path(path), averaged)
    return Options(**known_options(checkpoint.manifest["options"])), weights


def _read_latest(path: Path, averaged: bool = False) -> tuple[Checkpoint, dict[str, Tensor]]:
    folders = (
        [path] if (path / "manifest.json").exists() else [checkpoint_path(path, s) for s in checkpoint_steps(path)]
    )
    for folder in reversed(folders):
        try:
            checkpoint = Checkpoint(folder)
            has_average = averaged and "ema.pt" in checkpoint.manifest["files"]
            return checkpoint, checkpoint.read("ema.pt" if has_average else "backbone.pt")
        except DamagedCheckpoint as error:
            if folder == folders[0]:
                raise UserError(f"{error}: restore it, or name another checkpoint") from None
            print(f"warning: {error}; using the checkpoint before it", file=sys.stderr)
    raise UserError(f"{path} holds no checkpoint: name a run's folder, or one of the folders in its checkpoints/")


def load_backbone(path: str | Path) -> tuple[Backbone, Options]:
    """On the CPU, in evaluation mode."""
    options, weights = read_trained(path)
    backbone = build_backbone(options.backbone, options.feature_dim, options.size)
    load_weights(backbone, weights, str(path))
    return backbone.eval(), options


def embedding_parser(description: str | None, checkpoint: str = "a run's folder, or one checkpoint in it") -> Parser:
    """With the flags of every script that embeds images."""

    def positive(text: str) -> int:
        return int(text) if int(text) > 0 else parser.error(f"--batch_size {text}: it must be above 0")

    parser = Parser(description)
    parser.add_argument("--checkpoint", required=True, metavar="RUN", help=checkpoint)
    parser.add_argument("--gpus", help="such as 0,1,2,3 or cpu (default: all GPUs, else the CPU)")
    parser.add_argument("--batch_size", type=positive, default=256, metavar="N", help="over all GPUs (default: 256)")
    parser.add_argument("--num_workers", type=int, default=8, metavar="N", help="at most one a core (default: 8)")
    return parser
