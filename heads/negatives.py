"""Runs a loss's `negatives` on each branch's tiles, with gradients for all the tensors that it reads."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .links import move
from .losses import Margin, Targets

# The operators that keep the samples and the classes apart. Add any other that does.
ELEMENTWISE = """
    add sub rsub mul div neg reciprocal addcmul addcdiv lerp remainder fmod pow sqrt rsqrt hypot exp exp2 expm1 log log2
    log10 log1p logaddexp logit xlogy erf erfc erfinv lgamma digamma sin cos tan asin acos atan atan2 sinh cosh tanh
    asinh acosh atanh sinc deg2rad rad2deg abs sign sgn copysign floor ceil round trunc frac clamp clamp_min clamp_max
    minimum maximum fmin fmax where masked_fill nan_to_num threshold relu leaky_relu elu celu gelu silu mish hardtanh
    hardsigmoid hardswish hardshrink softshrink sigmoid log_sigmoid softplus clone to_copy alias view expand squeeze
    unsqueeze permute transpose t
""".replace("_", "").split()


class NeedsPlainHead(RuntimeError):
    """The tiled head can't compute this gradient, and --plain_head can."""


class NegativeLogits(nn.Module):
    """From the products of centres and scaled features [classes, B] to the logits."""

    def __init__(self, margin: Margin, batch: Targets, scale: Tensor | float, negative_filter: float | None) -> None:
        super().__init__()
        self.margin, self.scale, self.negative_filter = None, scale, negative_filter
        self.inputs: dict[str, Tensor] = {}  # see `for_tiles`
        if margin.changes_negatives:
            self.margin, (self.cos, self.norm, self.labels) = margin, batch
        elif isinstance(scale, Tensor):  # under the filter alone it cancels
            self.scale = scale.detach()

    def forward(self, products: Tensor) -> Tensor:
        cos = products / self.scale
        if self.negative_filter is not None:
            cos = cos.masked_fill(cos > self.negative_filter, 0)
        if self.margin is not None:
            cos = self.margin.negatives(cos, Targets(self.cos, self.norm, self.labels))
        return self.scale * cos

    def with_inputs(self, products: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        """The logits, computed with `inputs` in place of the attributes of the same names."""
        return torch.func.functional_call(self, inputs, products, tie_weights=False)

    def for_tiles(self) -> "NegativeLogits":
        """A copy whose `inputs` give each sample its own copy [B] of every tensor that gets a gradient from it.

        A sweep sums each sample's derivative by the inputs before it knows that sample's weight in the loss. That is
        right only if the logits depend on the inputs elementwise, which is checked here on one row.
        """
        if self.margin is None or not torch.is_grad_enabled():
            return self
        tiled, size = self.copy(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad)), len(self.cos)
        tensors = {}
        for (prefix, module), copied in zip(self.named_modules(), tiled.modules(), strict=True):
            for name, tensor in (module._parameters | module._buffers | vars(module)).items():
                if isinstance(tensor, Tensor) and tensor.requires_grad and tensor.shape in [(), (1,), (size,)]:
                    tensors[f"{prefix}.{name}".lstrip(".")] = tensor
                    if name in vars(module):  # it may hide a parameter, as each sample's margin does each class's
                        copied._parameters.pop(name, None)
        row = self.cos.new_zeros(1, size)
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
        with _OnlyElementwise([row]):
            reached = _reached(tiled.with_inputs(row, leaves), leaves)
        tiled.inputs = {name: tensors[name].to(row.dtype).expand(size) for name in tensors if name in reached}
        numbers = [copies for name, copies in tiled.inputs.items() if tensors[name].shape != copies.shape]
        with suppress(RuntimeError), torch.no_grad(), _OnlyElementwise(numbers):  # their copies must give the same row
            if not numbers or tiled.with_inputs(row, tiled.inputs).shape == row.shape:
                return tiled
        raise _refusal("uses a learnt number where a vector [B] can't stand in for it")

    def copy(self, of: Callable[[Tensor], Tensor]) -> "NegativeLogits":
        """A deep copy, with `of(tensor)` in place of each tensor."""
        tensors = _tensors_in([vars(module) for module in self.modules()])
        return copy.deepcopy(self, {id(tensor): of(tensor) for tensor in tensors})

    def copy_on(self, device: torch.device) -> "NegativeLogits":
        """A differentiable copy that shares no memory, since the margin's state may change before the update."""
        return self.copy(lambda tensor: tensor.clone() if tensor.device == device else move(tensor, device))


class _OnlyElementwise(TorchDispatchMode):
    """Refuses random draws, and all but elementwise operators on `tensors` and their results, detached or not.

    A top-k, a dropout or an `if` on the cosines would make a logit depend on its tile.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.watched = {tensor.untyped_storage() for tensor in tensors}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise _refusal("draws at random")
        if self.watched.isdisjoint(tensor.untyped_storage() for tensor in _tensors_in([args, kwargs])):
            return operator(*args, **kwargs)
        is_harmless = re.fullmatch("detach|copy_|fill_|new_.*|.*_like|log_sigmoid_forward", name)
        if not (torch.Tag.pointwise in operator.tags or is_harmless or name.replace("_", "") in ELEMENTWISE):
            raise _refusal(f"applies {name} to `cos`, which is not known to be elementwise")
        result = operator(*args, **kwargs)
        self.watched.update(tensor.untyped_storage() for tensor in _tensors_in(result))
        return result


def _tensors_in(tree: Any) -> list[Tensor]:
    return [value for value in tree_leaves(tree) if isinstance(value, Tensor)]


def graph_nodes(tensor: Tensor) -> Iterator[Any]:
    """Each node of the tensor's autograd graph, once. A leaf's node holds the leaf as `variable`."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node


def _reached(logits: Tensor, leaves: dict[str, Tensor]) -> set[str]:
    """The names of the `leaves` that the logits depend on. Refuses other leaves, and operators that mix samples."""
    names, reached = {leaf: name for name, leaf in leaves.items()}, set()
    for node in graph_nodes(logits):
        operator, leaf = node.name().split("Backward")[0], getattr(node, "variable", None)
        if leaf in names:
            reached.add(names[leaf])
        elif leaf is not None:
            raise _refusal(f"sends a gradient to a tensor {list(leaf.shape)} that is no attribute of shape [] or [B]")
        elif operator.lower() not in ELEMENTWISE:
            raise _refusal(f"sends a gradient through {operator}, which is not known to be elementwise")
    return reached


def _refusal(cause: str) -> NeedsPlainHead:
    way_out = "compute that term in `target`, or pass --plain_head, where `cos` has all the classes of one shard"
    return NeedsPlainHead(f"the loss's `negatives` {cause}, so it can't run in tiles: {way_out}")
