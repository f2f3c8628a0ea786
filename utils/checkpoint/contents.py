"""What a checkpoint holds. The head goes in pieces named by their rows, so any devices can load it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from models.replay import random_states, set_random_states
from utils.config.options import Options
from utils.distributed.cluster import Cluster
from utils.distributed.devices import seed_devices
from utils.errors import UserError
from utils.training.learner import Learner

from .storage import Checkpoint

PIECE_BYTES = 32 * 2**20  # of the weights in one file


def checkpoint_contents(
    learner: Learner, backbone: dict[str, Tensor], options: Options, cluster: Cluster
) -> Iterator[tuple[str, object]]:
    """This process's files, each made only when it is asked for. `backbone` has the averaged statistics."""
    replicas = learner.replicas
    if cluster.is_main:
        yield "backbone.pt", backbone
        yield "training.pt", {part: _on_host(tensors) for part, tensors in _small_state(learner, options, 0).items()}
    statistics = [[flat.to("cpu", copy=True) for flat in flats] for flats in replicas.statistics]
    yield f"process-{cluster.rank}.pt", {"statistics": statistics, "random": random_states(replicas.devices)}
    for first_row, matrices in _head_matrices(learner):
        weight = matrices["weight"]
        step = max(1, PIECE_BYTES // weight[0].nbytes)
        for start in range(0, len(weight), step):
            stop = min(start + step, len(weight))
            piece = _on_host({name: matrix[start:stop] for name, matrix in matrices.items()})
            yield f"head-{first_row + start}-{first_row + stop}.pt", piece


def layout(learner: Learner, cluster: Cluster) -> list[object]:
    """Where this is the same, each replica gets back its own statistics and random state."""
    devices = learner.replicas.devices
    return [cluster.count, len(devices), devices[0].type]


@torch.no_grad()
def load_checkpoint(checkpoint: Checkpoint, learner: Learner, options: Options, cluster: Cluster) -> None:
    """Copies into the tensors that exist, so that no GPU ever holds a second copy."""
    replicas, step = learner.replicas, checkpoint.manifest["step"]
    require_same_model(checkpoint, options)
    backbone = checkpoint.read("backbone.pt")
    try:
        replicas.load_state_dict(backbone)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise UserError(
            f"{checkpoint.folder} doesn't fit the backbone: {cause} Restore --image_size or the code"
        ) from None

    saved = checkpoint.read("training.pt")
    for replica in range(len(replicas.devices)):
        for part, tensors in _small_state(learner, options, replica).items():
            _copy_into(tensors, saved.get(part, {}), part if replica == 0 else None)

    if checkpoint.manifest["layout"] == layout(learner, cluster):
        process = checkpoint.read(f"process-{cluster.rank}.pt")
        for flats, saved_flats in zip(replicas.statistics, process["statistics"], strict=True):
            _copy_into(dict(enumerate(flats)), dict(enumerate(saved_flats)), None)
        set_random_states(replicas.devices, process["random"])
    else:
        seed_devices(replicas.devices, options.seed + step, cluster.nodes)

    pieces = [name for name in checkpoint.manifest["files"] if name.startswith("head-")]
    for first_row, matrices in _head_matrices(learner):
        for name in pieces:
            start, stop = (int(row) - first_row for row in name.removesuffix(".pt").split("-")[1:])
            rows = slice(max(start, 0), min(stop, len(matrices["weight"])))
            if rows.start < rows.stop:
                piece = {
                    key: matrix[rows.start - start : rows.stop - start] for key, matrix in checkpoint.read(name).items()
                }
                _copy_into({key: matrix[rows] for key, matrix in matrices.items()}, piece, None)


def require_same_model(checkpoint: Checkpoint, options: Options) -> None:
    saved = checkpoint.manifest["options"]
    for name in ("backbone", "feature_dim", "num_classes", "sub_centers", "optimizer"):
        if saved[name] != getattr(options, name):
            raise UserError(
                f"{checkpoint.folder} has --{name} {saved[name]}, but this run has {getattr(options, name)}: "
                f"resume with the same, or start a new run from its backbone with --pretrained {checkpoint.folder}"
            )


def _head_matrices(learner: Learner) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """Each branch's first row in the whole head, and its weights and optimiser state [rows, D]."""
    for branch in learner.head.am_branches:
        state = {name: tensor for name, tensor in learner.head_optimizer.state[branch.weight].items() if name != "step"}
        yield branch.classes.start * branch.sub_centers, {"weight": branch.weight.detach(), **state}


def _small_state(learner: Learner, options: Options, replica: int) -> dict[str, dict[str, Tensor]]:
    """The live tensors that are the same for every replica and shard. A part is loaded only under the same name."""
    head, head_state = learner.head, learner.head_optimizer.state

    def optimizer_state(module: torch.nn.Module, state: Mapping[Any, dict[str, Tensor]]) -> dict[str, Tensor]:
        named = module.named_parameters()
        return {
            f"{name}/{key}": tensor for name, parameter in named for key, tensor in state.get(parameter, {}).items()
        }

    branch_state = head_state[head.am_branches[min(replica, len(head.am_branches) - 1)].weight]
    return {
        "backbone optimiser": optimizer_state(
            learner.replicas.backbones[replica], learner.backbone_optimizer.optimizers[replica].state
        ),
        "head optimiser": {key: tensor for key, tensor in branch_state.items() if key == "step"},
        f"loss {options.loss}": head.margin.state_dict() | optimizer_state(head.margin, head_state),
        "loss scale": learner.loss_scale.state_dict() if learner.loss_scale.enabled else {},
    }


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Always a copy: torch.save would write all of the storage behind a view."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _copy_into(live: Mapping[Any, Tensor], saved: Mapping[Any, Tensor], part: str | None) -> None:
    for name in live.keys() & saved.keys():
        live[name].copy_(saved[name])
    if part and live.keys() - saved.keys():
        print(f"note: the checkpoint has no state for the {part} as it is now, so that starts afresh")
