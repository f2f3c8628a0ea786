"""What a loss is, and the registry that `--loss` chooses from. The losses are in losses.py."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn


class Targets(NamedTuple):
    """What a loss knows of the whole batch."""

    cos: Tensor  # [B] cosine to the centre of the sample's target class
    norm: Tensor  # [B] length of its feature
    labels: Tensor  # [B]


class Margin(nn.Module):
    """A softmax loss whose target logit is `scale * target(batch)`.

    Override `target`, and where needed `update`, `negatives` and `penalty`. A public class
    attribute of a subclass is a setting, which `--loss_args name=value` overrides.
    """

    default_margin: float | None = None  # None: this loss has no --margin
    default_scale: float | None = 64.0  # None: each feature's own norm
    normalize = True  # False: "cosines" are raw products of feature and centre

    def __init__(self, margin: float | None = None, scale: float | None = None, **settings: Any):
        super().__init__()
        name = type(self).__name__
        if margin is not None and self.default_margin is None:
            raise ValueError(f"{name} has no margin: leave it out")
        if scale is not None and not scale > 0:
            raise ValueError(f"the scale must be positive, not {scale}")
        self.margin: Any = self.default_margin if margin is None else margin
        self.scale: Any = self.default_scale if scale is None else scale
        if self.scale is None and self.changes_negatives:
            raise ValueError(f"{name} changes negatives, so it needs a fixed scale")
        known = [key for key in dir(type(self)) if key[0] != "_" and not hasattr(Margin, key)]
        for key, value in settings.items():
            if key not in known:
                raise ValueError(f"{name} has no setting {key!r}; it has: {', '.join(known) or 'none'}")
            if isinstance(value, str) and isinstance(getattr(self, key), int | float):
                raise ValueError(f"{name}'s setting {key!r} must be a number, not {value!r}")
            setattr(self, key, value)

    def target(self, batch: Targets) -> Tensor:
        """The target cosine after the margin [B]."""
        return batch.cos

    def update(self, batch: Targets) -> None:
        """Move running state, kept in buffers. Called without gradient, before `target`."""

    def negatives(self, cos: Tensor, batch: Targets) -> Tensor:
        """Change other classes' cosines [classes, B], elementwise and not in place.

        This runs on each shard, where `batch` and the margin's own tensors are constants.
        """
        return cos

    def penalty(self, batch: Targets) -> Tensor | None:
        """A term added to each sample's loss, [B] or a scalar."""
        return None

    @property
    def changes_negatives(self) -> bool:
        return type(self).negatives is not Margin.negatives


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


def make_margin(name: str, /, margin: float | None = None, scale: float | None = None, **settings: Any) -> Margin:
    if name not in MARGINS:
        raise ValueError(f"there is no loss {name!r}; choose from: {', '.join(MARGINS)}")
    return MARGINS[name](margin=margin, scale=scale, **settings)
