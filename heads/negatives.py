"""A margin's `negatives` as each branch gets it, and the way back for the gradient of all that it reads."""

import copy
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .links import move
from .losses import Margin, Targets

# Autograd's names of the operators that keep the samples and the classes apart. Add any other that does.
ELEMENTWISE = """
    Add Sub Rsub Mul Div Neg Reciprocal Addcmul Addcdiv Lerp Remainder Fmod Pow Sqrt Rsqrt Hypot Exp Exp2 Expm1 Log Log2
    Log10 Log1P Logaddexp Logit Xlogy Erf Erfc Erfinv Lgamma Digamma Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Tanh
    Asinh Acosh Atanh Sinc Deg2Rad Rad2Deg Abs Sign Sgn Copysign Floor Ceil Round Trunc Frac Clamp ClampMin ClampMax
    Minimum Maximum Fmin Fmax Where MaskedFill NanToNum Threshold Relu LeakyRelu Elu Celu Gelu Silu Mish Hardtanh
    Hardsigmoid Hardswish Hardshrink Softshrink Sigmoid LogSigmoid Softplus Clone ToCopy Alias View Expand Squeeze
    Unsqueeze Permute Transpose T
"""


class NeedsPlainHead(RuntimeError):
    """A gradient can't be had in tiles. The message names the cause and the way out."""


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
        """The logits, with those tensors in place of its own of the same names."""
        return torch.func.functional_call(self, inputs, products, tie_weights=False) if inputs else self(products)

    def for_tiles(self) -> "NegativeLogits":
        """A copy whose `inputs` give each sample its own copy [B] of every tensor that gets a gradient from it.

        A sweep adds up each sample's slope by those, before it knows that sample's weight in the loss. This is right
        only if the logits depend elementwise on those and on the products, so one row is computed to see that they do.
        """
        if self.margin is None:
            return self
        tiled, size = self.copy(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad)), len(self.cos)
        tensors = {}
        for (prefix, module), copied in zip(self.named_modules(), tiled.modules(), strict=True):
            for name, tensor in (module._parameters | module._buffers | vars(module)).items():
                if isinstance(tensor, Tensor) and tensor.requires_grad and tensor.shape in [(), (1,), (size,)]:
                    tensors[f"{prefix}.{name}".lstrip(".")] = tensor
                    if name in vars(module):  # it may hide a parameter, as each sample's margin does each class's
                        copied._parameters.pop(name, None)
        row = self.cos.new_zeros(1, size, requires_grad=True)
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
        reached = _reached(tiled.with_inputs(row, leaves), leaves | {"": row})
        tiled.inputs = {name: tensors[name].to(row.dtype).expand(size) for name in tensors if name in reached}
        with suppress(RuntimeError), torch.no_grad():  # a number that has become [B] must still broadcast to a row
            if not tiled.inputs or tiled.with_inputs(row, tiled.inputs).shape == row.shape:
                return tiled
        raise _refusal("uses a learnt number where a vector [B] can't stand in for it")

    def copy(self, of: Callable[[Tensor], Tensor]) -> "NegativeLogits":
        """A deep copy, with `of(tensor)` in place of each tensor."""
        values = tree_leaves([vars(module) for module in self.modules()])
        return copy.deepcopy(self, {id(value): of(value) for value in values if isinstance(value, Tensor)})

    def copy_on(self, device: torch.device) -> "NegativeLogits":
        """Differentiable. It shares no memory, since the margin's state may move before the optimiser runs it again."""
        return self.copy(lambda tensor: tensor.clone() if tensor.device == device else move(tensor, device))


def _reached(logits: Tensor, leaves: dict[str, Tensor]) -> set[str]:
    """The names of the leaves that the logits depend on. Any other way for a gradient is refused."""
    names, elementwise = {leaf: name for name, leaf in leaves.items()}, ELEMENTWISE.split()
    reached, waiting, seen = set(), [logits.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
        operator, leaf = node.name().split("Backward")[0], getattr(node, "variable", None)
        if leaf in names:
            reached.add(names[leaf])
        elif leaf is not None:
            raise _refusal(f"reads a learnt tensor {list(leaf.shape)} that is no attribute with one number or B")
        elif operator not in elementwise:
            raise _refusal(f"sends a gradient through {operator}, which is not known to be elementwise")
    return reached


def _refusal(cause: str) -> NeedsPlainHead:
    way_out = "compute that term in `target`, or pass --plain_head, where `cos` has all the classes of one shard"
    return NeedsPlainHead(f"the loss's `negatives` {cause}, so tiles can't give its gradient: {way_out}")
