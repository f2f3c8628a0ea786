"""Recognises a published model by its keys, so that a refusal can name the right one."""

import re
from collections.abc import Mapping

from torch import Tensor

from .backbones import face_vit, ir

# AdaFace's and CVLface's IR networks differ only in the order of the colours, so a file's prefix tells them apart.
_PROJECTS = {"state_dict.model.": "adaface", "net.": "cvlface", "model.net.": "cvlface"}
TRANSFORMERS = (
    "it is in the format of the library transformers; use timm's copy of the model, as timm:NAME, or for scoring "
    "export it as ONNX"
)


def is_from_transformers(weights: Mapping[str, Tensor]) -> bool:
    """By the names of the first layer in that library's ViTs, Swin, ConvNeXt, CLIP and ResNets."""
    return any("embeddings.patch_embedding" in key or "embedder.embedder." in key for key in weights)


def backbones_for(weights: Mapping[str, Tensor]) -> list[str]:
    """The backbones that these weights may be for."""
    for key, tensor in weights.items():
        if key.endswith("input_layer.0.weight"):
            prefix = key.removesuffix("input_layer.0.weight")
            blocks = _count(weights, prefix, r"body\.\d+\.res_layer\.5\.running_var")
            projects = [_PROJECTS[prefix]] if prefix in _PROJECTS else ["adaface", "cvlface"]
            depths = [depth for depth, stages in ir.STAGE_DEPTHS.items() if sum(stages) == blocks]
            return [f"{project}_ir{depth}" for depth in depths for project in projects]
        prefix = key.removesuffix("patch_embed.proj.weight")
        if prefix != key and f"{prefix}feature.1.running_var" in weights:
            found = len(tensor), tensor.shape[-1], _count(weights, prefix, r"blocks\.\d+\.attn\.qkv\.weight")
            sizes = face_vit.SIZES.items()
            return [name for name, it in sizes if (it["width"], it.get("patch_size", 9), it["depth"]) == found]
    return []


def differ_in_colours(first: str, second: str) -> bool:
    """Whether the weights of one backbone fit the other, which takes its channels in the other order."""
    return first != second and first.replace("adaface_ir", "cvlface_ir") == second.replace("adaface_ir", "cvlface_ir")


def _count(weights: Mapping[str, Tensor], prefix: str, pattern: str) -> int:
    return sum(bool(re.fullmatch(re.escape(prefix) + pattern, key)) for key in weights)
