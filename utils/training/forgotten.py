"""A parameter that the loss reaches but `Trainer.add` never got would stay untrained and unsaved. It is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from models import Replicas
from utils.errors import UserError

from .components import Components, ReplicasComponent


def require_added(loss: Tensor, trainer: Any) -> None:
    """Walks the loss's autograd graph on every step, since a term may be switched on late. No GPU is involved."""
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        raise UserError("compute_loss must return one number, as a tensor that has a gradient: take the mean of it")
    components = trainer.components
    for leaf in _leaves(loss):
        # The features are a leaf that stands for the replicas' parameters, and a head has such leaves too.
        for tensor in getattr(leaf, "stands_for", [leaf]):
            if tensor not in components.owners and (isinstance(tensor, nn.Parameter) or _holder(tensor, trainer)):
                raise _forgotten("the loss reaches a parameter", tensor, trainer)


def reaches_into_replicas(loss: Tensor, components: Components) -> bool:
    """Whether the loss depends on a replica's parameters by another way than through the features."""
    owners = {components.owners[leaf] for leaf in _leaves(loss) if leaf in components.owners}
    return any(isinstance(components.by_name[owner], ReplicasComponent) for owner in owners)


@contextmanager
def naming_forgotten_modules(trainer: Any) -> Iterator[None]:
    """On GPUs, a module that was never added is still on the host, and fails before any loss exists."""
    try:
        yield
    except RuntimeError as error:
        if "device" in str(error) or "should be the same" in str(error):
            for tensor in (tensor for _, value in _attributes(trainer) for tensor in _parameters(value)):
                if tensor not in trainer.components.owners and tensor.device.type != trainer.devices[0].type:
                    cause = f"compute_loss failed ({str(error).splitlines()[0]}), and the host holds a parameter"
                    raise _forgotten(cause, tensor, trainer) from None
        raise


def note_unsaved_modules(trainer: Any) -> None:
    """State that gets no gradient would never reveal that it is not saved."""
    saved: dict[nn.Module, str] = {}
    for component in trainer.components:
        saved |= {layer: component.name for copy in component.copies() for layer in copy.modules()}
    lost = []
    for name, value in _attributes(trainer):
        if isinstance(value, nn.Module) and value not in saved and list(value.buffers()):
            lost.append(f"the buffers of self.{name}")
        elif isinstance(value, Tensor) and not value.requires_grad:
            lost.append(f"self.{name}")
    for layer, owner in saved.items():
        lost += [
            f'{name} of "{owner}"'
            for name, value in vars(layer).items()
            if isinstance(value, Tensor) and name[0] != "_"
        ]
    if lost:
        way_out = "whatever changes during the run must be a buffer of an added module"
        print(f"note: no checkpoint will hold {', '.join(dict.fromkeys(lost))}; {way_out}")


def _leaves(loss: Tensor) -> Iterator[Any]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _attributes(trainer: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(trainer).items():
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}[{key!r}]", item) for key, item in items if name not in ("scalars", "histograms"))
        else:
            yield name, value


def _parameters(value: Any) -> list[Any]:
    if isinstance(value, nn.Module | Replicas):
        return list(value.parameters())
    return [value] if isinstance(value, Tensor) and value.requires_grad and value.is_leaf else []


def _holder(tensor: Tensor, trainer: Any) -> tuple[str, Any] | None:
    return next((each for each in _attributes(trainer) if any(p is tensor for p in _parameters(each[1]))), None)


def _forgotten(cause: str, tensor: Tensor, trainer: Any) -> UserError:
    attribute, value = _holder(tensor, trainer) or ("", None)
    name = "".join(letter for letter in attribute.replace("[", "_") if letter not in "]'")
    if isinstance(value, Tensor):
        line = f'self.{attribute} = self.add("{name}", nn.ParameterList([self.{attribute}]))[0]'
    else:
        line = f'self.add("{name}", self.{attribute})' if attribute else 'self.add("NAME", MODULE)'
    return UserError(
        f"{cause} of shape {list(tensor.shape)} that was never added, so nothing would train or save it: "
        f"in build(), write {line}; or freeze it with requires_grad_(False)"
    )
