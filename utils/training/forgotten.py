"""A parameter that the loss reaches but `Trainer.add` never got would stay untrained and unsaved. It is refused.

`attributes` are always the trainer's, by name.
"""

from collections.abc import Iterator, Mapping, Set

from torch import Tensor, nn

from heads import Margin
from heads.negatives import graph_nodes
from models import Replicas
from utils.errors import UserError, first_sentence
from utils.messages import note

from .components import Components


def require_added(loss: Tensor, components: Components, attributes: Mapping[str, object]) -> None:
    """Walks the loss's autograd graph on every step, since a term may be switched on late. No GPU is involved."""
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise UserError("compute_loss must return one number, as a tensor that has a gradient: take the mean of it")
    for leaf in _leaves(loss):
        # The features are a leaf that stands for the replicas' parameters, and a head has such leaves too.
        for tensor in getattr(leaf, "stands_for", [leaf]):
            if tensor in components.owners:
                continue
            holder = _holders(attributes).get(tensor)
            if holder or isinstance(tensor, nn.Parameter):
                raise _forgotten("the loss reaches a parameter", tensor, holder)


def reaches_into_replicas(loss: Tensor, components: Components) -> bool:
    """Whether the loss depends on a replica's parameters by another way than through the features."""
    return any(leaf in components.owners and components.owners[leaf].is_replicated for leaf in _leaves(loss))


def require_none_on_the_host(error: RuntimeError, components: Components, attributes: Mapping[str, object]) -> None:
    """After a failed step. A module that was never added is still on the host, so it fails before any loss exists."""
    for tensor, holder in _holders(attributes).items():
        if tensor not in components.owners and tensor.device.type != components.devices[0].type:
            cause = f"the step failed ({first_sentence(error)}), and the host holds a parameter"
            raise _forgotten(cause, tensor, holder) from None


def require_free_names(taken: Set[str], attributes: Mapping[str, object]) -> None:
    """A module under one of the trainer's own names would replace a part of it, or be replaced."""
    for name in sorted(taken):
        if isinstance(attributes.get(name), nn.Module | Replicas | Tensor):
            raise UserError(f"build() sets self.{name}, a name that the trainer needs for itself: choose another")


def note_unsaved_modules(components: Components, attributes: Mapping[str, object]) -> None:
    """State that gets no gradient would never reveal that it is not saved."""
    saved: dict[nn.Module, str] = {}
    for component in components:
        saved |= {layer: component.name for copy in component.copies() for layer in copy.modules()}
    lost = []
    for name, value in _with_items(attributes):
        if isinstance(value, nn.Module) and value not in saved and list(value.buffers()):
            lost.append(f"the buffers of self.{name}")
        elif isinstance(value, Tensor) and not value.requires_grad:
            lost.append(f"self.{name}")
    for layer, owner in saved.items():
        for name, value in vars(layer).items():
            is_a_setting = isinstance(layer, Margin) and name == "margin"
            if isinstance(value, Tensor) and not name.startswith("_") and not is_a_setting:
                lost.append(f'{name} of "{owner}"')
    if lost:
        way_out = "whatever changes during the run must be a buffer of an added module"
        note(f"no checkpoint will hold {', '.join(dict.fromkeys(lost))}; {way_out}")


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    return (node.variable for node in graph_nodes(loss) if hasattr(node, "variable"))


def _with_items(attributes: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """A list or a dict gives its items, under names such as parts[0]."""
    for name, value in attributes.items():
        if name in ("scalars", "histograms"):
            continue
        if isinstance(value, dict):
            yield from ((f"{name}[{key!r}]", item) for key, item in value.items())
        elif isinstance(value, list | tuple):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
        else:
            yield name, value


def _holders(attributes: Mapping[str, object]) -> dict[Tensor, str]:
    """Each parameter, or tensor that is used as one, with the first attribute that holds it."""
    holders: dict[Tensor, str] = {}
    for name, value in _with_items(attributes):
        if isinstance(value, nn.Module | Replicas):
            for parameter in value.parameters():
                holders.setdefault(parameter, name)
        elif isinstance(value, Tensor) and value.requires_grad and value.is_leaf:
            holders.setdefault(value, name)
    return holders


def _forgotten(cause: str, tensor: Tensor, holder: str | None) -> UserError:
    place = f" in self.{holder}" if holder else ""
    return UserError(
        f"{cause} of shape {list(tensor.shape)}{place} that was never added, so nothing would train or save it: "
        "in build(), give self.add its module, or an nn.ParameterList of it; or freeze it with requires_grad_(False)"
    )
