"""What a checkpoint holds. A head goes in pieces named by their rows, so any devices can load it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heads import LossScale, ShardedHead
from models import MovingAverage
from models.replay import random_states, set_random_states
from utils.distributed.cluster import Cluster
from utils.distributed.devices import seed_devices
from utils.errors import UserError
from utils.training.components import Component, Components, HeadComponent

from .format_1 import training_state_of_format_1
from .head_state import head_matrices, load_head, rows_of, small_state, stem
from .storage import Checkpoint

PIECE_BYTES = 32 * 2**20  # of the weights in one file
OWN_FILES = {"backbone": "backbone.pt", "ema": "ema.pt"}  # so that evaluating and exporting read nothing else


def shared_files(components: Components, cluster: Cluster) -> dict[str, object]:
    """What all processes have in common. All must call this, and only the main one gets the files."""
    files: dict[str, object] = {}
    training: dict[str, Any] = {}
    for component in components:
        state = {"module": component.state_dict(), "kind": _kind(component)}
        if isinstance(component, HeadComponent):
            state |= small_state(component)
        elif component.optimizers:
            state["optimizer"] = component.optimizers[0].state_dict()
        if cluster.is_main:
            training[component.name] = on_host(state, component.name)
            if component.name in OWN_FILES:
                files[OWN_FILES[component.name]] = training[component.name].pop("module")
    return files | {"training.pt": training} if cluster.is_main else {}


def own_files(components: Components, cluster: Cluster) -> Iterator[tuple[str, object]]:
    """This process's files, each made only when it is asked for."""
    statistics = [flats for replicas in components.replicas() for flats in replicas.statistics]
    process = {"statistics": on_host(statistics, "backbone"), "random": random_states(components.devices)}
    yield f"process-{cluster.rank}.pt", process
    for component in (each for each in components if isinstance(each, HeadComponent)):
        k = component.module.sub_centers
        for first_row, matrices in head_matrices(component):
            weight = matrices["weight"]
            step = k * max(1, PIECE_BYTES // weight[:k].nbytes)  # whole classes
            for start in range(0, len(weight), step):
                stop = min(start + step, len(weight))
                piece = {key: _rows_on_host(rows_of(matrices, key, start, stop)) for key in matrices}
                yield f"{stem(component)}-{first_row + start}-{first_row + stop}.pt", piece


def layout(components: Components, cluster: Cluster) -> list[object]:
    """Where this is the same, each replica gets back its own statistics and random state."""
    return [cluster.count, len(components.devices), components.devices[0].type]


@torch.no_grad()
def load_checkpoint(checkpoint: Checkpoint, components: Components, seed: int, cluster: Cluster) -> None:
    """A head's rows are copied into the tensors that exist, so that no GPU ever holds a second copy."""
    saved = checkpoint.read("training.pt")
    if checkpoint.manifest["format_version"] == 1:
        saved = training_state_of_format_1(saved, checkpoint.manifest["options"]["loss"])
    for name in sorted(saved.keys() - components.by_name.keys()):
        if name != "ema":
            raise UserError(
                f'{checkpoint.folder} holds "{name}", which this trainer never adds, so it would be lost: resume with '
                f"the script that made the run, or start a new run with --pretrained {checkpoint.folder}"
            )
        print("note: without --ema, the checkpoint's moving average is not carried on")
    for component in components:
        if component.name not in saved:
            print(f'note: the checkpoint has no "{component.name}", so that starts afresh')
            if isinstance(component.module, MovingAverage):
                component.module.restart()
            continue
        _load_component(checkpoint, component, saved[component.name])

    if checkpoint.manifest["layout"] == layout(components, cluster):
        process = checkpoint.read(f"process-{cluster.rank}.pt")
        restored = [each.module for each in components if each.name in saved and each.module in components.replicas()]
        statistics = [flat for replicas in restored for flats in replicas.statistics for flat in flats]
        for flat, values in zip(statistics, (flat for flats in process["statistics"] for flat in flats), strict=True):
            flat.copy_(values)
        set_random_states(components.devices, process["random"])
    else:
        seed_devices(components.devices, seed + checkpoint.manifest["step"], cluster.nodes)


def on_host(state: Any, name: str) -> Any:
    """A copy that `torch.load(weights_only=True)` will accept. Of a view, torch.save would write all the storage."""
    if isinstance(state, Tensor):
        return state.detach().to("cpu", copy=True)
    if isinstance(state, Mapping):
        return {key: on_host(value, name) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return (list if isinstance(state, list) else tuple)(on_host(value, name) for value in state)
    if isinstance(state, np.generic):
        return state.item()
    if state is None or isinstance(state, int | float | str | bytes | torch.dtype):
        return state
    raise UserError(f'"{name}" has state of type {type(state).__name__}, which a checkpoint can\'t hold: use a tensor')


def _load_component(checkpoint: Checkpoint, component: Component, saved: dict[str, Any]) -> None:
    name = component.name
    same_kind = saved["kind"] == _kind(component)
    has_weights = same_kind or not isinstance(component.module, LossScale | ShardedHead)
    if isinstance(component.module, LossScale):
        has_weights &= component.module.enabled
    if not same_kind and (component.state_dict() or not isinstance(component, HeadComponent)):
        print(f'note: "{name}" was saved with {saved["kind"]}, and now has {_kind(component)}, which starts afresh')
    try:
        if has_weights:
            component.load_state_dict(checkpoint.read(OWN_FILES[name]) if name in OWN_FILES else saved["module"])
    except RuntimeError as error:
        cause = str(error).splitlines()[:2][-1].strip()
        way_out = "Restore --image_size or the code" if name == "backbone" else "Restore the code"
        raise UserError(f"{checkpoint.folder} doesn't fit the {name}: {cause} {way_out}") from None
    if isinstance(component, HeadComponent):
        load_head(checkpoint, component, saved, same_kind)
    elif same_kind:
        for optimizer in component.optimizers:
            optimizer.load_state_dict(saved["optimizer"])


def _kind(component: Component) -> str:
    """State carries over only to a margin, an optimiser or a loss scale of the same kind."""
    if isinstance(component, HeadComponent):
        return f"the loss {type(component.module.margin).__name__}"
    if isinstance(component.module, LossScale):
        return "fp16" if component.module.enabled else "no loss scaling"
    return f"the optimiser {type(component.optimizers[0].optimizer).__name__}" if component.optimizers else "none"


def _rows_on_host(rows: Tensor) -> Tensor:
    """With a storage that holds only these rows. Rows that are on the host already are not copied."""
    if rows.is_cuda:
        return torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True).copy_(rows)
    return torch.frombuffer(rows.contiguous().view(torch.uint8).numpy(), dtype=rows.dtype).view(rows.shape)
