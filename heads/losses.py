"""The losses. Add yours here: it is sharded, tiled, checkpointed and tested with no other edit."""

import math
from typing import Any

import torch
from torch import Tensor

from .margin import Margin, Targets, register


def angle(cos: Tensor) -> Tensor:
    """Arccos, kept off its poles, where the slope is infinite."""
    limit = 1 - torch.finfo(cos.dtype).eps
    return cos.clamp(-limit, limit).acos()


def falling_cos(theta: Tensor) -> Tensor:
    """The cosine up to pi, and beyond it a smooth continuation that keeps falling."""
    half_turns = (theta.detach() / math.pi).floor()
    return (theta - half_turns * math.pi).cos() - 2 * half_turns


@register("softmax")
class Softmax(Margin):
    """A linear layer without bias, and cross-entropy."""

    default_scale, normalize = 1.0, False


@register("am")
class AMSoftmax(Margin):
    """Additive cosine margin (Wang et al., 2018)."""

    default_margin, default_scale = 0.35, 30.0

    def target(self, batch: Targets) -> Tensor:  # batch.cos, batch.norm, batch.labels: [B]
        return batch.cos - self.margin


@register("cosface")
class CosFace(AMSoftmax):
    """The same margin with the defaults of face recognition (Wang et al., 2018)."""

    default_margin, default_scale = 0.4, 64.0


@register("arcface")
class ArcFace(Margin):
    """Additive angular margin (Deng et al., 2019)."""

    default_margin = 0.5

    def target(self, batch: Targets) -> Tensor:
        past_pi = batch.cos <= math.cos(math.pi - self.margin)
        with_margin = (angle(batch.cos) + self.margin).cos()
        return torch.where(past_pi, batch.cos - self.margin * math.sin(self.margin), with_margin)


@register("combined")
class Combined(Margin):
    """cos(m1 * theta + m2) - m3 (Deng et al., 2019). The margin stands for m2, unless that is set."""

    default_margin = 0.3
    m1, m3 = 1.0, 0.2
    m2: float | None = None

    def target(self, batch: Targets) -> Tensor:
        m2 = self.margin if self.m2 is None else self.m2
        return falling_cos(self.m1 * angle(batch.cos) + m2) - self.m3


@register("sphereface")
class SphereFace(Margin):
    """Multiplicative angular margin, blended in as training goes on (Liu et al., 2017)."""

    default_margin, default_scale = 4.0, None
    lambda_start, lambda_min, lambda_decay = 1000.0, 5.0, 0.12
    step: Tensor

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.register_buffer("step", torch.tensor(0))

    def update(self, batch: Targets) -> None:
        self.step += 1

    def target(self, batch: Targets) -> Tensor:
        annealed = self.lambda_start / (1 + self.lambda_decay * self.step.to(batch.cos.dtype))
        blend = annealed.clamp(min=self.lambda_min)
        return (blend * batch.cos + falling_cos(self.margin * angle(batch.cos))) / (1 + blend)


@register("adaface")
class AdaFace(Margin):
    """A margin that follows image quality, read off the feature's norm (Kim et al., 2022)."""

    default_margin = 0.4
    h, rate = 0.333, 0.01
    norm_mean: Tensor
    norm_std: Tensor

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.register_buffer("norm_mean", torch.tensor(20.0))
        self.register_buffer("norm_std", torch.tensor(100.0))

    def update(self, batch: Targets) -> None:
        norm = batch.norm.clamp(0.001, 100)
        self.norm_mean.lerp_(norm.mean(), self.rate)
        if len(norm) > 1:  # one sample has no deviation
            self.norm_std.lerp_(norm.std(), self.rate)

    def target(self, batch: Targets) -> Tensor:
        norm = batch.norm.detach().clamp(0.001, 100)
        quality = (self.h * (norm - self.norm_mean) / (self.norm_std + 0.001)).clamp(-1, 1)
        theta = (angle(batch.cos) - self.margin * quality).clamp(0, math.pi)
        return theta.cos() - self.margin * (1 + quality)


@register("magface")
class MagFace(Margin):
    """An angular margin that grows with the feature's norm (Meng et al., 2021)."""

    low_norm, high_norm, low_margin, high_margin, penalty_weight = 10.0, 110.0, 0.45, 0.8, 35.0

    def target(self, batch: Targets) -> Tensor:
        norm = batch.norm.clamp(self.low_norm, self.high_norm)
        slope = (self.high_margin - self.low_margin) / (self.high_norm - self.low_norm)
        return falling_cos(angle(batch.cos) + self.low_margin + slope * (norm - self.low_norm))

    def penalty(self, batch: Targets) -> Tensor:
        norm = batch.norm.clamp(self.low_norm, self.high_norm)
        return self.penalty_weight * (1 / norm + norm / self.high_norm**2)


@register("curricularface")
class CurricularFace(ArcFace):
    """ArcFace that stresses hard negatives more as training goes on (Huang et al., 2020)."""

    rate = 0.01
    t: Tensor

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.register_buffer("t", torch.tensor(0.0))

    def update(self, batch: Targets) -> None:
        self.t.lerp_(batch.cos.mean(), self.rate)

    def negatives(self, cos: Tensor, batch: Targets) -> Tensor:  # cos: [classes, B]
        hard = cos > (angle(batch.cos) + self.margin).cos()
        return torch.where(hard, cos * (self.t + cos), cos)


@register("circle")
class Circle(Margin):
    """Each cosine is weighted by its distance from its optimum (Sun et al., 2020)."""

    default_margin, default_scale = 0.25, 256.0

    def target(self, batch: Targets) -> Tensor:
        return (1 + self.margin - batch.cos.detach()).relu() * (batch.cos - 1 + self.margin)

    def negatives(self, cos: Tensor, batch: Targets) -> Tensor:
        return (cos.detach() + self.margin).relu() * (cos - self.margin)
