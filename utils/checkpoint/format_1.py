"""Reads what release 0.1 stored. Only training.pt differs from format 2."""

from collections import defaultdict
from typing import Any

from heads import MARGINS


def training_state_of_format_1(saved: dict[str, Any], loss: str) -> dict[str, Any]:
    """Format 1 has four flat dicts of tensors, where a key of an optimiser's state is "parameter/state"."""
    by_parameter: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, tensor in saved["backbone optimiser"].items():
        parameter, name = key.rsplit("/", 1)
        by_parameter[parameter][name] = tensor
    optimizer = "AdamW" if "step" in saved["head optimiser"] else "SGD"
    margin = saved[f"loss {loss}"]
    return {
        "backbone": {
            "kind": f"the optimiser {optimizer}",
            "optimizer": {"state": dict(by_parameter), "param_groups": []},
        },
        "head": {
            "kind": f"the loss {MARGINS[loss].__name__ if loss in MARGINS else loss}",
            "module": {key: tensor for key, tensor in margin.items() if "/" not in key},
            "optimizer": {key: tensor for key, tensor in margin.items() if "/" in key} | saved["head optimiser"],
        },
        "loss_scale": {"kind": "fp16" if saved["loss scale"] else "no loss scaling", "module": saved["loss scale"]},
    }
