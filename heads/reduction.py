"""The hand-written reduction: from a few [B] vectors a shard to the loss. See docs/derivation.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from .links import Nodes, move


def sum_shards(parts: Sequence[Tensor], device: torch.device, nodes: Nodes) -> Tensor:
    """Add up one [B] vector a shard."""
    return nodes.sum(torch.stack([move(part, device) for part in parts]).sum(0))


def summarize(logits: Tensor, is_target: Tensor, hardest: Tensor) -> Tensor:
    """A shard's [3, B] for `merge_shards`, from all its logits [classes, B] at once."""
    negatives = logits.masked_fill(is_target, torch.finfo(logits.dtype).min)
    return torch.stack([negatives.logsumexp(0), logits.masked_fill(is_target, 0).sum(0), hardest])


def merge_shards(summaries: Sequence[Tensor], device: torch.device, nodes: Nodes) -> tuple[Tensor, ...]:
    """From each shard's [3, B] to the same three [B] vectors over all classes.

    They are the log-sum-exp of the negatives, the sum of their logits, and the largest negative.
    """

    def merge(stacked: Tensor) -> tuple[Tensor, ...]:  # [shards, 3, B]
        log_sum_exp, total, hardest = stacked.unbind(1)
        return log_sum_exp.logsumexp(0), total.sum(0), hardest.detach().amax(0)

    merged = merge(torch.stack([move(summary, device) for summary in summaries]))
    if nodes.count > 1:
        merged = merge(nodes.gather(torch.stack(merged)[None], nodes.count))
    return merged


def cross_entropy(target_logit: Tensor, negatives: Tensor) -> Tensor:
    """logaddexp(target_logit, negatives) - target_logit, in a form that keeps its digits when the loss is tiny."""
    return -F.logsigmoid(target_logit - negatives)


def flag_unknown_labels(losses: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Raises for a label that is no class. On a GPU that would make the host wait, so the loss turns NaN instead."""
    unknown = labels.clamp(0, num_classes - 1) != labels
    if labels.is_cuda:
        return losses.masked_fill(move(unknown, losses.device), torch.nan)
    if unknown.any():
        raise ValueError(f"label {int(labels[unknown][0])} is outside the classes, 0 to {num_classes - 1}")
    return losses


@dataclass
class LossTerms:
    """What the loss needs beside the logits."""

    num_classes: int
    first_class: int = 0  # of this process
    label_smoothing: float = 0.0
    penalty: Tensor | None = None
    nodes: Nodes = field(default_factory=Nodes)
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy


class ShardLogits(list[Tensor]):
    """One [B, classes of the shard] tensor a shard. Edit the entries in place to keep `terms`."""

    terms: LossTerms


def parallel_cross_entropy(logits: Sequence[Tensor], labels: Tensor) -> Tensor:
    """The mean cross-entropy of logits that stay on their GPUs, side by side in class order.

    The list from `head.logits` brings the head's label smoothing with it, and the margin's `loss` and `penalty`.
    The result is on the first shard's device.
    """
    terms = logits.terms if isinstance(logits, ShardLogits) else LossTerms(sum(s.shape[1] for s in logits))
    first, device = terms.first_class, logits[0].device
    target_logits, summaries = [], []
    for shard, shard_labels in zip(logits, [move(labels, s.device) for s in logits], strict=True):
        shard = shard.to(torch.promote_types(shard.dtype, torch.float32))  # [B, classes]
        is_target = shard_labels[:, None] == torch.arange(first, first + shard.shape[1], device=shard.device)
        summaries.append(summarize(shard.T, is_target.T, hardest=shard.new_zeros(len(shard))))
        target_logits.append(torch.where(is_target, shard, 0).sum(1))
        first += shard.shape[1]

    target_logit = sum_shards(target_logits, device, terms.nodes)
    log_sum_exp, total, _ = merge_shards(summaries, device, terms.nodes)
    losses = terms.loss(target_logit, log_sum_exp)
    if terms.label_smoothing:
        losses = losses + terms.label_smoothing * (target_logit - (total + target_logit) / terms.num_classes)
    if terms.penalty is not None:
        losses = losses + terms.penalty
    return flag_unknown_labels(losses, labels, terms.num_classes).mean()
