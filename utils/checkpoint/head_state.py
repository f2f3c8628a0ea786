"""A head in a checkpoint. What has a row for each class goes into pieces, and the rest into training.pt."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from torch import Tensor

from utils.errors import UserError, explained
from utils.training.components import HeadComponent

from .storage import Checkpoint


def stem(component: HeadComponent) -> str:
    """Of its pieces' file names."""
    return quote(component.name, safe="")


def head_matrices(component: HeadComponent) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """Each branch's first row in the whole head, and its tensors by class with their optimiser state."""
    optimizer_state = component.optimizers[0].optimizer.state
    for branch in component.module.am_branches:
        matrices = {}
        for name, tensor in branch.state_by_class().items():
            key, prefix = ("weight", "") if name == "weight" else (f"added/{name}", f"added/{name}/")
            matrices[key] = tensor.detach()
            matrices |= {prefix + k: v for k, v in optimizer_state.get(tensor, {}).items() if k != "step"}
        yield branch.classes.start * branch.sub_centers, matrices


def rows_of(matrices: dict[str, Tensor], key: str, start: int, stop: int) -> Tensor:
    """What belongs to those rows of the centres. With sub-centres, an added tensor may have fewer rows than they."""
    rows, centers = len(matrices[key]), len(matrices["weight"])
    return matrices[key][start * rows // centers : stop * rows // centers]


def small_state(component: HeadComponent) -> dict[str, Any]:
    """For training.pt, beside the margin's state."""
    state: dict[str, Any] = {"optimizer": {key: tensors[0] for key, tensors in _optimizer_state(component).items()}}
    added, by_class = _added_to_head(component), _added_to_branches(component)
    return state | ({"added": added, "added_by_class": by_class} if added or by_class else {})


def load_head(checkpoint: Checkpoint, component: HeadComponent, saved: dict[str, Any], same_loss: bool) -> None:
    """All but the margin's own state."""
    added, saved_added = _added_to_head(component), saved.get("added", {})
    names, saved_names = {*added, *_added_to_branches(component)}, {*saved_added, *saved.get("added_by_class", [])}
    if lost := saved_names - names:
        cause = f"it holds {', '.join(sorted(lost))}, which would be lost; restore the code"
        raise UserError(f"{checkpoint.folder} doesn't fit the {component.name}: {cause}")
    if new := names - saved_names:
        print(f'note: the checkpoint\'s "{component.name}" lacks {", ".join(sorted(new))}, so that starts afresh')

    def load(name: str, tensor: Tensor, values: Tensor) -> None:
        if tensor.shape != values.shape:
            cause = f"{name} has another shape now; restore the code"
            raise UserError(f"{checkpoint.folder} doesn't fit the {component.name}: {cause}")
        tensor.copy_(values)

    for name in added.keys() & saved_added.keys():
        load(name, added[name], saved_added[name])
    for key, tensor, values in _saved_rows(checkpoint, component):
        load(key.removeprefix("added/"), tensor, values)
    for key, tensors in _optimizer_state(component).items():
        is_margin_s = key != "step" and not key.startswith("added/")
        if key in saved["optimizer"] and (same_loss or not is_margin_s):
            for tensor in tensors:
                load(key, tensor, saved["optimizer"][key])


def _saved_rows(checkpoint: Checkpoint, component: HeadComponent) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A piece at a time: a key, some live rows, and the values saved for them."""
    pieces, head = checkpoint.pieces(stem(component)), component.module
    rows = max((piece.stop for piece in pieces.values()), default=0)
    for first_row, matrices in head_matrices(component):
        for name, piece in pieces.items():
            offset = piece.start - first_row
            start, stop = max(offset, 0), min(piece.stop - first_row, len(matrices["weight"]))
            if start >= stop:
                continue
            saved = checkpoint.read(name)
            shapes = [rows, saved["weight"].shape[1]], [head.num_classes * head.sub_centers, head.feature_dim]
            if shapes[0] != shapes[1]:
                cause = f"its centres are {shapes[0]}, and now {shapes[1]}; restore the code"
                raise UserError(f"{checkpoint.folder} doesn't fit the {component.name}: {cause}")
            for key in [key for key in matrices if key in saved]:
                yield key, rows_of(matrices, key, start, stop), rows_of(saved, key, start - offset, stop - offset)


def _added_to_head(component: HeadComponent) -> dict[str, Tensor]:
    state = component.module.state_dict()
    return {name: tensor for name, tensor in state.items() if not name.startswith(("margin.", "am_branches."))}


def _added_to_branches(component: HeadComponent) -> list[str]:
    with explained(f'"{component.name}"'):
        return [name for name in component.module.am_branches[0].state_by_class() if name != "weight"]


def _optimizer_state(component: HeadComponent) -> dict[str, list[Tensor]]:
    """The live tensors that are not cut into rows. Each branch has its own copy of a step count."""
    state, tensors = component.optimizers[0].optimizer.state, dict[str, list[Tensor]]()
    for name, parameter in component.module.named_parameters():
        for key, tensor in state.get(parameter, {}).items():
            if name.startswith("margin."):
                tensors[f"{name.removeprefix('margin.')}/{key}"] = [tensor]
            elif not name.startswith("am_branches."):
                tensors[f"added/{name}/{key}"] = [tensor]
            elif key == "step":
                in_branch = name.split(".", 2)[2]
                tensors.setdefault("step" if in_branch == "weight" else f"added/{in_branch}/step", []).append(tensor)
    return tensors
