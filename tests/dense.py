"""The reference: a dense float64 head, written from the papers' formulas with ordinary autograd."""

import copy
import math
from unittest.mock import patch

import torch
import torch.nn.functional as F

from heads import Margin, Targets


def noise(like):
    return (2.5 * torch.arange(like.numel(), dtype=like.dtype, device=like.device)).sin().view_as(like)


def fixed_noise():
    """For a loss that draws at random: then all runs draw the same, in any dtype and on any device."""
    return patch("torch.randn_like", noise)


def sp(x):
    return torch.logaddexp(x, torch.zeros_like(x))


def psi(theta):
    k = torch.floor(theta.detach() / math.pi)
    return (-1) ** k * theta.cos() - 2 * k


def arc(c, m=0.5):
    m = m + torch.zeros_like(c)
    return torch.where(c > torch.cos(math.pi - m), torch.cos(c.acos() + m), c - m * m.sin())


# Each takes the own cosines c [B], all cosines [B, C], the norms a [B] and its running state, and
# gives the own logits, the others' logits and a penalty.
def sphereface(c, cos, a, state):
    state["step"] = state.get("step", 0) + 1
    blend = max(5, 1000 / (1 + 0.12 * state["step"]))
    return a * (blend * c + psi(4 * c.acos())) / (1 + blend), a[:, None] * cos, 0


def adaface(c, cos, a, state):
    a = a.detach().clip(0.001, 100)
    state["norm_mean"] = 0.99 * state.get("norm_mean", 20) + 0.01 * a.mean()
    state["norm_std"] = 0.99 * state.get("norm_std", 100) + 0.01 * a.std()
    q = (0.333 * (a - state["norm_mean"]) / (state["norm_std"] + 0.001)).clip(-1, 1)
    return 64 * ((c.acos() - 0.4 * q).clip(0, math.pi).cos() - 0.4 * (1 + q)), 64 * cos, 0


def magface(c, cos, a, state):
    a = a.clip(10, 110)
    return 64 * psi(c.acos() + 0.45 + 0.35 * (a - 10) / 100), 64 * cos, 35 * (1 / a + a / 110**2)


def curricularface(c, cos, a, state):
    state["t"] = 0.99 * state.get("t", 0) + 0.01 * c.detach().mean()
    hard = cos > torch.cos(c.acos() + 0.5)[:, None]
    return 64 * arc(c), 64 * torch.where(hard, cos * (state["t"] + cos), cos), 0


def circle(c, cos, a, state):
    return 256 * (1.25 - c).detach().clip(0) * (c - 0.75), 256 * (cos + 0.25).detach().clip(0) * (cos - 0.25), 0


FORMULAS = {
    "softmax": lambda c, cos, a, state: (c, cos, 0),
    "am": lambda c, cos, a, state: (30 * (c - 0.35), 30 * cos, 0),
    "cosface": lambda c, cos, a, state: (64 * (c - 0.4), 64 * cos, 0),
    "arcface": lambda c, cos, a, state: (64 * arc(c), 64 * cos, 0),
    "combined": lambda c, cos, a, state: (64 * (psi(c.acos() + 0.3) - 0.2), 64 * cos, 0),
    "sphereface": sphereface,
    "adaface": adaface,
    "magface": magface,
    "curricularface": curricularface,
    "circle": circle,
    "elastic_cosface": lambda c, cos, a, state: (64 * (c - 0.35 - 0.05 * noise(c)), 64 * cos, 0),
    "elastic_arcface": lambda c, cos, a, state: (64 * arc(c, 0.5 + 0.05 * noise(c)), 64 * cos, 0),
}


def stretched(c):
    return (2 * ((c + 1) / 2) ** 3 - 1).detach() + (c - c.detach())


# From c, all cosines and the learnt bias, each gives the own class's loss [B] and every other class's [B, C].
BINARY = {
    "uniface": lambda c, cos, b: (sp(b - 64 * (c - 0.4)), sp(64 * cos - b)),
    "sphereface2": lambda c, cos, b: (
        50 / 40 * 0.7 * sp(-40 * (stretched(c) - 0.4) - b),
        50 / 40 * 0.3 * sp(40 * (stretched(cos) + 0.4) + b),
    ),
}


class DenseHead:
    """Copies a head's weights. A loss with no formula above is evaluated densely from its own methods."""

    def __init__(self, head, loss=None):
        self.head, self.formula, self.binary, self.state = head, FORMULAS.get(loss), BINARY.get(loss), {}
        self.weight = whole(head).double().requires_grad_()
        self.margin = copy.deepcopy(head.margin).to("cpu", torch.float64)

    def parameters(self):
        return [self.weight, *self.margin.parameters()]

    def cosines(self, features):
        weight = self.weight
        if self.margin.normalize:
            features, weight = F.normalize(features), F.normalize(weight)
        return (features @ weight.T).unflatten(1, (-1, self.head.sub_centers)).amax(2)

    @fixed_noise()
    def losses(self, features, labels, classes=None):
        """`classes`: the sampled ones."""
        cos, a = self.cosines(features), features.norm(dim=1)
        is_own = F.one_hot(labels, cos.shape[1]).bool()
        c = cos[is_own]
        if self.head.negative_filter is not None:
            cos = cos * (cos <= self.head.negative_filter)
        if self.binary:
            own, others = self.binary(c, cos, self.margin.bias)
            return own + (others * ~is_own)[:, slice(None) if classes is None else classes].sum(1)
        if self.formula:
            own, others, penalty = self.formula(c, cos, a, self.state)
        else:
            own, others, penalty = self.from_methods(Targets(c, a, labels), cos)
        logits = torch.where(is_own, own[:, None], others)
        if classes is not None:
            logits, is_own = logits[:, classes], is_own[:, classes]
        if self.head.label_smoothing:
            columns = is_own.long().argmax(1)
            return (
                F.cross_entropy(logits, columns, reduction="none", label_smoothing=self.head.label_smoothing) + penalty
            )
        if type(self.margin).loss is not Margin.loss:
            return self.margin.loss(own, logits.masked_fill(is_own, -1e300).logsumexp(1)) + penalty
        # F.cross_entropy rounds a loss below 1e-16 to zero, and features near their centres get there.
        excess = (logits - own[:, None]).masked_fill(is_own, -1e300).logsumexp(1)
        return torch.logaddexp(torch.zeros_like(excess), excess) + penalty

    def from_methods(self, batch, cos):
        margin = self.margin
        scale = batch.norm if margin.scale is None else margin.scale * 1
        with torch.no_grad():
            margin.update(Targets(*(vector.detach() for vector in batch)))
        self.state = dict(margin.named_buffers())
        own, penalty = scale * margin.target(batch), margin.penalty(batch)
        return own, (scale * margin.negatives(cos.T, batch)).T, 0 if penalty is None else penalty


def whole(head, of=lambda weight: weight):
    return torch.cat([of(branch.weight).detach().cpu() for branch in head.am_branches])


def error(actual, expected):
    """Relative, in the norm."""
    actual, expected = actual.detach().cpu().double(), torch.as_tensor(expected).detach().cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))
