"""What a loss is, and the losses. Add yours at the end: it is sharded, tiled, saved and tested with no other edit."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .reduction import cross_entropy


class Targets(NamedTuple):
    """What a loss knows of the whole batch."""

    cos: Tensor  # [B] cosine to the centre of the sample's target class
    norm: Tensor  # [B] length of its feature
    labels: Tensor  # [B]


class Margin(nn.Module):
    """A loss whose target logit is `scale * target(batch)`.

    Override `target`, and where needed `update`, `negatives`, `loss` and `penalty`. Autograd differentiates all that
    they read. A public class attribute of a subclass is a setting, which `--loss_args name=value` overrides.

    `margin` is a number, or a tensor [C] with one for each class. Inside those methods, it is then the batch's [B].
    """

    default_margin: float | None = None  # None: this loss has no --margin
    default_scale: float | None = 64.0  # None: each feature's own norm
    normalize = True  # False: "cosines" are raw products of feature and centre

    def __init__(self, margin: float | Tensor | None = None, scale: float | None = None, **settings: Any) -> None:
        super().__init__()
        name = type(self).__name__
        if margin is not None and self.default_margin is None:
            raise ValueError(f"{name} has no margin: leave it out")
        if scale is not None and not scale > 0:
            raise ValueError(f"the scale must be positive, not {scale}")
        self.margin: Any = self.default_margin if margin is None else margin
        self.scale: Any = self.default_scale if scale is None else scale
        known = [key for key in dir(type(self)) if key[0] != "_" and not hasattr(Margin, key)]
        for key, value in settings.items():
            if key not in known:
                raise ValueError(f"{name} has no setting {key!r}; it has: {', '.join(known) or 'none'}")
            if isinstance(value, str) and isinstance(getattr(self, key), int | float):
                raise ValueError(f"{name}'s setting {key!r} must be a number, not {value!r}")
            setattr(self, key, value)

    def set_class_sizes(self, sizes: Tensor) -> None:
        """Called once with each class's number of images, as floats [C] on the host."""

    def set_num_classes(self, num_classes: int, sample_rate: float) -> None:
        """Called once when the head is built, to make parameters whose start depends on the number of classes."""

    def target(self, batch: Targets) -> Tensor:
        """The target cosine after the margin [B]."""
        return batch.cos

    def update(self, batch: Targets) -> None:
        """Move running state, kept in buffers. Called without gradient, before `target`."""

    def negatives(self, cos: Tensor, batch: Targets) -> Tensor:
        """Change other classes' cosines [classes, B], elementwise and not in place. It runs on each shard."""
        return cos

    def loss(self, target_logit: Tensor, negatives: Tensor) -> Tensor:
        """Each sample's loss [B], from its target logit [B] and the log-sum-exp of the other classes' logits [B]."""
        return cross_entropy(target_logit, negatives)

    def penalty(self, batch: Targets) -> Tensor | None:
        """A term added to each sample's loss, [B] or a scalar."""
        return None

    @property
    def changes_negatives(self) -> bool:
        return type(self).negatives is not Margin.negatives

    @property
    def uses_class_sizes(self) -> bool:
        return type(self).set_class_sizes is not Margin.set_class_sizes


MARGINS: dict[str, type[Margin]] = {}
_MarginType = TypeVar("_MarginType", bound=type[Margin])


def register(name: str) -> Callable[[_MarginType], _MarginType]:
    """Make a Margin subclass available as `--loss NAME`."""

    def add(margin_type: _MarginType) -> _MarginType:
        if name in MARGINS:
            raise ValueError(f"a loss named {name!r} exists already: choose another name")
        MARGINS[name] = margin_type
        return margin_type

    return add


def make_margin(
    name: str, /, margin: float | Tensor | None = None, scale: float | None = None, **settings: Any
) -> Margin:
    if name not in MARGINS:
        raise ValueError(f"there is no loss {name!r}; choose from: {', '.join(MARGINS)}")
    return MARGINS[name](margin=margin, scale=scale, **settings)


def margins_by_size(sizes: Tensor | Sequence[int], low: float, high: float) -> Tensor:  # [C] -> [C]
    """A margin for each class, linear in size ** -0.25 (Ha et al., 2020, https://arxiv.org/abs/2010.05350).

    The largest class gets `low` and the smallest `high`, not counting empty ones. Equal sizes all get the middle.
    """
    sizes = torch.as_tensor(sizes, dtype=torch.get_default_dtype())
    rarity = sizes.clamp(min=sizes[sizes > 0].min()) ** -0.25
    least, most = rarity.aminmax()
    share = (rarity - least) / (most - least) if most > least else torch.full_like(rarity, 0.5)
    return low + (high - low) * share


def batch_hard_triplet(features: Tensor, labels: Tensor, margin: float) -> Tensor:  # [B, D], [B]
    """The batch-hard triplet loss (Hermans et al., 2017, arxiv.org/abs/1703.07737). Margin 0 is the soft margin."""
    with torch.autocast(features.device.type, enabled=False):
        features = features - features.detach().mean(0)  # no distance changes, and the product loses fewer digits
        squares = features.square().sum(1)
        squared_distances = torch.addmm(squares[:, None] + squares, features, features.T, alpha=-2)  # [B, B]
        distances = squared_distances.clamp(min=1e-12).sqrt()
        same = labels[:, None] == labels
        hardest_positive = (distances * same).amax(1)
        hardest_negative = distances.masked_fill(same, torch.inf).amin(1)
        excess = hardest_positive - hardest_negative
        return ((excess + margin).relu() if margin else F.softplus(excess)).mean()


def angle(cos: Tensor) -> Tensor:
    """Arccos, kept off its poles, where the slope is infinite."""
    limit = 1 - torch.finfo(cos.dtype).eps
    return cos.clamp(-limit, limit).acos()


def falling_cos(theta: Tensor) -> Tensor:
    """The cosine up to pi, and beyond it a smooth continuation that keeps falling."""
    half_turns = (theta.detach() / math.pi).floor()
    return (theta - half_turns * math.pi).cos() - 2 * half_turns


def add_angle(cos: Tensor, margin: Any) -> Tensor:
    """cos(theta + margin), and past pi a line that keeps falling. The margin is a number or a tensor."""
    trigonometry: Any = torch if isinstance(margin, Tensor) else math
    past_pi = cos <= trigonometry.cos(math.pi - margin)
    return torch.where(past_pi, cos - margin * trigonometry.sin(margin), (angle(cos) + margin).cos())


def softplus(x: Tensor) -> Tensor:
    """ln(1 + e^x), kept above e^-60 so that its logarithm is finite."""
    return F.softplus(x.clamp(min=-60), threshold=40)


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
    """AM-Softmax with the defaults of face recognition (Wang et al., 2018)."""

    default_margin, default_scale = 0.4, 64.0


@register("arcface")
class ArcFace(Margin):
    """Additive angular margin (Deng et al., 2019)."""

    default_margin = 0.5

    def target(self, batch: Targets) -> Tensor:
        return add_angle(batch.cos, self.margin)


@register("combined")
class Combined(Margin):
    """cos(m1 * theta + m2) - m3 (Deng et al., 2019). The margin stands for m2, unless that is set."""

    default_margin = 0.3
    m1, m3 = 1.0, 0.2
    m2: float | None = None

    def target(self, batch: Targets) -> Tensor:
        if self.m2 is not None and isinstance(self.margin, Tensor):
            raise ValueError("the setting m2 would replace each class's margin: leave it out")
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


@register("elastic_cosface")
class ElasticCosFace(Margin):
    """CosFace, with each sample's margin drawn from a normal distribution (Boutros et al., 2022)."""

    default_margin = 0.35
    std = 0.05

    def _draw(self, batch: Targets) -> Tensor:
        return self.margin + self.std * torch.randn_like(batch.cos) if self.training else self.margin

    def target(self, batch: Targets) -> Tensor:
        return batch.cos - self._draw(batch)


@register("elastic_arcface")
class ElasticArcFace(ElasticCosFace):
    """ArcFace, with each sample's margin drawn from a normal distribution (Boutros et al., 2022)."""

    default_margin = 0.5

    def target(self, batch: Targets) -> Tensor:
        return add_angle(batch.cos, self._draw(batch))


@register("uniface")
class UniFace(CosFace):
    """A binary loss for each class, all with one learnt threshold (Zhou et al., 2023).

    A negative's logit is the logarithm of its own loss, so the exponential of their log-sum-exp is the sum of those.
    """

    negative_weight = 1.0

    def set_num_classes(self, num_classes: int, sample_rate: float) -> None:
        self.bias = nn.Parameter(torch.tensor(math.log(10 * sample_rate * num_classes)))

    def negatives(self, cos: Tensor, batch: Targets) -> Tensor:
        return softplus(self.scale * cos - self.bias).log() / self.scale

    def loss(self, target_logit: Tensor, negatives: Tensor) -> Tensor:
        return softplus(self.bias - target_logit) + self.negative_weight * negatives.exp()


@register("sphereface2")
class SphereFace2(Margin):
    """Binary losses as in UniFace, on stretched cosines and with a margin on both sides (Wen et al., 2022)."""

    default_margin, default_scale = 0.4, 40.0
    t, alpha, weight = 3.0, 0.7, 50.0

    def set_num_classes(self, num_classes: int, sample_rate: float) -> None:
        """The bias starts where its gradient is 0 if all cosines are 0."""
        root = math.sqrt(self.alpha / ((1 - self.alpha) * max(num_classes - 1, 1)))
        scale, margin = (torch.as_tensor(x, dtype=torch.float64).mean().item() for x in (self.scale, self.margin))
        shift = math.asinh(math.exp(scale * margin) * (1 / root - root) / 2)
        self.bias = nn.Parameter(torch.tensor(math.log(root) - scale * (2 * 0.5**self.t - 1) - shift))

    def _stretch(self, cos: Tensor) -> Tensor:
        """2((cos + 1) / 2)^t - 1, with a slope of 1 in the backward pass, as in the authors' code."""
        fixed = cos.detach()
        return cos + (2 * ((fixed + 1) / 2).relu() ** self.t - 1 - fixed)

    def target(self, batch: Targets) -> Tensor:
        return self._stretch(batch.cos) - self.margin

    def negatives(self, cos: Tensor, batch: Targets) -> Tensor:
        return softplus(self.scale * (self._stretch(cos) + self.margin) + self.bias).log() / self.scale

    def loss(self, target_logit: Tensor, negatives: Tensor) -> Tensor:
        losses = self.alpha * softplus(-target_logit - self.bias) + (1 - self.alpha) * negatives.exp()
        return self.weight / self.scale * losses
