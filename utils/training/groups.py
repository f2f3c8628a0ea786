"""A module's parameters in the groups of its optimiser, as the flags for rates and weight decay ask."""

from fnmatch import fnmatch
from typing import Any

from torch import nn

from models import Backbone
from utils.errors import UserError
from utils.options import Options


def parameter_groups(module: nn.Module, lr: float, options: Options) -> list[dict[str, Any]]:
    """A group's rate is its "lr" times its "lr_scale". One with just the rate `lr` comes first, for the logs."""
    body: set[nn.Parameter] = set()
    if options.body_lr is not None and isinstance(module, Backbone):
        body = set(module.pretrained_body().parameters())
    scales: dict[nn.Parameter, float] = {}
    if options.layer_decay != 1 and isinstance(module, Backbone):
        scales = _layer_scales(module.pretrained_body(), options)
    spared = set() if options.decay_norm_bias else _spared_from_decay(module)

    groups: dict[tuple[bool, bool, float, bool], list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        scale = scales.get(parameter, 1.0) * (options.bias_lr_scale if name.endswith("bias") else 1.0)
        groups.setdefault((parameter in body, scale != 1, scale, parameter not in spared), []).append(parameter)
    return [
        {
            "params": parameters,
            "lr": options.body_lr if in_body else lr,
            "lr_scale": scale,
            "weight_decay": options.weight_decay if decays else 0.0,
        }
        for (in_body, _, scale, decays), parameters in sorted(groups.items())
    ]


def _layer_scales(body: Any, options: Options) -> dict[nn.Parameter, float]:
    if not (hasattr(body, "pretrained_cfg") or hasattr(body, "group_matcher")):
        cause = f"--backbone {options.backbone} doesn't name its layers, as timm's models and the face ViTs do"
        raise UserError(f"--layer_decay {options.layer_decay}: {cause}; pass --layer_decay 1, and use --body_lr")
    try:
        from timm.optim import param_groups_layer_decay
    except ImportError:
        raise UserError("--layer_decay needs an optional package: pip install timm") from None
    frozen = [parameter for parameter in body.parameters() if not parameter.requires_grad]
    body.requires_grad_(True)  # timm would leave the frozen ones out, and a trainer may thaw them later
    groups = param_groups_layer_decay(body, layer_decay=options.layer_decay)
    for parameter in frozen:
        parameter.requires_grad_(False)
    return {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}


def _spared_from_decay(module: nn.Module) -> set[nn.Parameter]:
    """Norms and biases, and what any layer names in `no_weight_decay()`, such as a ViT's positions."""
    spared = {parameter for parameter in module.parameters() if parameter.dim() <= 1}
    layer: Any
    for layer in module.modules():
        if hasattr(layer, "no_weight_decay"):
            for pattern in layer.no_weight_decay():
                spared |= {parameter for name, parameter in layer.named_parameters() if fnmatch(name, pattern)}
    return spared
