"""A head in a checkpoint. What has a row for each class goes into pieces, and the rest into training.pt.

Each piece is named by its rows, so that any devices can load it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import torch
from torch import Tensor

from heads import ShardedHead
from utils.errors import UserError
from utils.messages import note

from .storage import Checkpoint

PIECE_BYTES = 32 * 2**20  # of the weights in one file


@dataclass
class HeadState:
    """A head's centres, what has been added to it, and its optimiser's state; but not its margin's own."""

    name: str
    head: ShardedHead
    optimizer: torch.optim.Optimizer

    def small_state(self) -> dict[str, Any]:
        """What has no row for each class, for training.pt."""
        state: dict[str, Any] = {"optimizer": {key: tensors[0] for key, tensors in self._optimizer_state().items()}}
        added, by_class = self._added_to_head(), self._added_to_branches()
        if added or by_class:
            state |= {"added": added, "added_by_class": by_class}
        return state

    def pieces(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """The names and contents of this process's files. Each is copied to the host only when it is asked for."""
        k = self.head.sub_centers
        for first_row, matrices in self._matrices():
            weight = matrices["weight"]
            step = k * max(1, PIECE_BYTES // weight[:k].nbytes)  # whole classes
            for start in range(0, len(weight), step):
                stop = min(start + step, len(weight))
                piece = {key: _on_host(_rows_of(matrices, key, start, stop)) for key in matrices}
                yield f"{self._stem}-{first_row + start}-{first_row + stop}.pt", piece

    def load(self, checkpoint: Checkpoint, saved: dict[str, Any], same_loss: bool) -> None:
        """The rows are copied into the tensors that exist, so that no GPU ever holds a second copy."""
        added, saved_added = self._added_to_head(), saved.get("added", {})
        names, saved_names = {*added, *self._added_to_branches()}, {*saved_added, *saved.get("added_by_class", [])}
        if lost := saved_names - names:
            raise self._misfit(checkpoint, f"it holds {', '.join(sorted(lost))}, which would be lost")
        if new := names - saved_names:
            note(f'the checkpoint\'s "{self.name}" lacks {", ".join(sorted(new))}, so that starts afresh')

        def load(name: str, tensor: Tensor, values: Tensor) -> None:
            if tensor.shape != values.shape:
                raise self._misfit(checkpoint, f"{name} has another shape now")
            tensor.copy_(values)

        for name in added.keys() & saved_added.keys():
            load(name, added[name], saved_added[name])
        for key, tensor, values in self._saved_rows(checkpoint):
            load(key.removeprefix("added/"), tensor, values)
        for key, tensors in self._optimizer_state().items():
            is_of_margin = key != "step" and not key.startswith("added/")
            if key in saved["optimizer"] and (same_loss or not is_of_margin):
                for tensor in tensors:
                    load(key, tensor, saved["optimizer"][key])

    @property
    def _stem(self) -> str:
        """The start of its pieces' file names."""
        return quote(self.name, safe="")

    def _misfit(self, checkpoint: Checkpoint, cause: str) -> UserError:
        return UserError(f"{checkpoint.folder} doesn't fit the {self.name}: {cause}; restore the code")

    def _matrices(self) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Each branch's first row in the whole head, and its tensors by class with their optimiser state."""
        for branch in self.head.am_branches:
            matrices = {}
            for name, tensor in branch.state_by_class().items():
                key, prefix = ("weight", "") if name == "weight" else (f"added/{name}", f"added/{name}/")
                matrices[key] = tensor.detach()
                matrices |= {prefix + k: v for k, v in self.optimizer.state.get(tensor, {}).items() if k != "step"}
            yield branch.classes.start * branch.sub_centers, matrices

    def _saved_rows(self, checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor, Tensor]]:
        """A piece at a time: a key, some live rows, and the values saved for them."""
        pieces = checkpoint.pieces(self._stem)
        saved_rows = max((piece.stop for piece in pieces.values()), default=0)
        shape = [self.head.num_classes * self.head.sub_centers, self.head.feature_dim]
        for first_row, matrices in self._matrices():
            for name, piece in pieces.items():
                offset = piece.start - first_row
                start, stop = max(offset, 0), min(piece.stop - first_row, len(matrices["weight"]))
                if start >= stop:
                    continue
                saved = checkpoint.read(name)
                saved_shape = [saved_rows, saved["weight"].shape[1]]
                if saved_shape != shape:
                    raise self._misfit(checkpoint, f"its centres are {saved_shape}, and now {shape}")
                for key in matrices:
                    if key in saved:
                        values = _rows_of(saved, key, start - offset, stop - offset)
                        yield key, _rows_of(matrices, key, start, stop), values

    def _added_to_head(self) -> dict[str, Tensor]:
        state = self.head.state_dict()
        return {name: tensor for name, tensor in state.items() if not name.startswith(("margin.", "am_branches."))}

    def _added_to_branches(self) -> list[str]:
        return [name for name in self.head.am_branches[0].state_by_class() if name != "weight"]

    def _optimizer_state(self) -> dict[str, list[Tensor]]:
        """The live tensors that are not cut into rows. Each branch has its own copy of a step count."""
        tensors: dict[str, list[Tensor]] = {}
        for name, parameter in self.head.named_parameters():
            for key, tensor in self.optimizer.state.get(parameter, {}).items():
                if name.startswith("margin."):
                    tensors[f"{name.removeprefix('margin.')}/{key}"] = [tensor]
                elif not name.startswith("am_branches."):
                    tensors[f"added/{name}/{key}"] = [tensor]
                elif key == "step":
                    in_branch = name.split(".", 2)[2]
                    saved_as = "step" if in_branch == "weight" else f"added/{in_branch}/step"
                    tensors.setdefault(saved_as, []).append(tensor)
        return tensors


def _rows_of(matrices: dict[str, Tensor], key: str, start: int, stop: int) -> Tensor:
    """What belongs to those rows of the centres. With sub-centres, an added tensor may have fewer rows than they."""
    rows, centers = len(matrices[key]), len(matrices["weight"])
    return matrices[key][start * rows // centers : stop * rows // centers]


def _on_host(rows: Tensor) -> Tensor:
    """With a storage that holds only these rows. Rows that are on the host already are not copied."""
    if rows.is_cuda:
        return torch.empty(rows.shape, dtype=rows.dtype, pin_memory=True).copy_(rows)
    return torch.frombuffer(rows.contiguous().view(torch.uint8).numpy(), dtype=rows.dtype).view(rows.shape)
