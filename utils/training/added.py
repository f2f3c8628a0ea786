"""What a step does with all the modules that `Trainer.add` was given, and its checks of them."""

from collections import Counter
from collections.abc import Mapping, Set

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from heads import ShardedHead, move
from heads.negatives import graph_nodes
from models import Replicas
from models.replicas import BATCH_NORMS
from utils.errors import UserError, explained
from utils.nodes import Nodes

Modules = Mapping[str, nn.Module | Replicas]  # by the name that `add` was given


def networks_in(modules: Modules) -> list[Replicas]:
    return [module for module in modules.values() if isinstance(module, Replicas)]


def heads_in(modules: Modules) -> list[ShardedHead]:
    return [module for module in modules.values() if isinstance(module, ShardedHead)]


def copies_of(module: nn.Module | Replicas) -> list[nn.Module]:
    """A replicated network has a copy on each GPU, and any other module is its own only copy."""
    return list(module.backbones) if isinstance(module, Replicas) else [module]


def shard_and_sync(modules: Modules, nodes: Nodes) -> None:
    """When `build` is over: shards each head over the nodes, and gives all copies of other modules the same weights."""
    for name, module in modules.items():
        first = copies_of(module)[0]
        if any(isinstance(layer, nn.SyncBatchNorm) for layer in first.modules()):
            raise UserError(
                f'"{name}" has SyncBatchNorm, which needs a process for each GPU and would not synchronise '
                "here: use BatchNorm, with --freeze_bn if each GPU's share of the batch is small"
            )
        if any(isinstance(layer, ShardedHead) and layer is not first for layer in first.modules()):
            raise UserError(f'"{name}" holds a ShardedHead, which has moved to one GPU: add each head by itself')
        with explained(f'"{name}"'):
            if isinstance(module, ShardedHead):
                module.take_class_margins()
                module.am_branches[0].state_by_class()  # refuses now what no checkpoint could hold
                if module.nodes.count != nodes.count:
                    module.shard_over(nodes)
            elif isinstance(module, Replicas):
                module.prepare()
            else:
                nodes.broadcast([*module.parameters(), *module.buffers()])
    counts = Counter(parameter for module in modules.values() for parameter in module.parameters())
    if sharing := [name for name, module in modules.items() if any(counts[p] > 1 for p in module.parameters())]:
        raise UserError(f'"{sharing[0]}" and "{sharing[-1]}" share a parameter: add it only once')


def buffers_of(modules: Modules) -> list[Tensor]:
    """All that a forward pass may change, such as BatchNorm's statistics."""
    buffers = []
    for module in modules.values():
        if isinstance(module, Replicas):
            buffers += module.flat_buffers()
        else:
            moving = (layer for layer in module.modules() if layer.training or not isinstance(layer, BATCH_NORMS))
            buffers += [buffer for layer in moving for buffer in layer.buffers(recurse=False)]
    return buffers


def sum_other_gradients(modules: Modules, nodes: Nodes, dtype: torch.dtype) -> list[Tensor]:
    """Sums the gradients of other replicated networks. Returns a norm for each module but the backbone that has any."""
    norms = []
    for name, module in modules.items():
        if isinstance(module, Replicas):
            if name != "backbone":
                norms.append(module.sum_gradients(dtype))
        elif isinstance(module, ShardedHead):
            # The centres usually have no `.grad`. A NaN in theirs also reaches the loss or the features' gradient.
            first = module.am_branches[0].device
            by_parameter = [move(p.grad.norm(), first) for p in module.parameters() if p.grad is not None]
            if by_parameter or nodes.count > 1:  # another node may have one, and all must skip together
                norms.append(nodes.sum(sum(by_parameter, torch.zeros((), device=first))))
        else:
            gradients = []
            for parameter in module.parameters():
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.coalesce()
                    gradients.append(parameter.grad.values())
                elif parameter.grad is not None:
                    gradients.append(parameter.grad)
            if nodes.count > 1:  # all have computed the same, but GPUs differ in rounding
                nodes.broadcast([*gradients, *buffers_of({name: module})])
            if gradients:
                norms.append(nn.utils.get_total_norm(gradients))
    return norms


def free_memory(modules: Modules) -> None:
    """Frees the last step's tensors, and the compiler's CUDA graphs, which a later step would record anew."""
    for module in modules.values():
        module.zero_grad()
    if any(network.compiled for network in networks_in(modules)):
        torch.compiler.reset()


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors that `loss.backward()` would give a gradient. It walks the graph on the host, and does not wait."""
    return [node.variable for node in graph_nodes(loss) if hasattr(node, "variable")]


def require_added(
    leaves: list[Tensor], added: Set[Tensor], replicated: list[Replicas], attributes: Mapping[str, object]
) -> None:
    """Refuses a loss whose `leaves` have a weight that is not among the `added`. `attributes` are the trainer's."""
    behind = {leaf: network.parameters() for network in replicated for leaf in network.leaves()}
    held = {value for value in attributes.values() if isinstance(value, Tensor)}
    for weight in (behind[leaf][0] if leaf in behind else leaf for leaf in leaves):
        if weight not in added and (isinstance(weight, nn.Parameter) or weight in held):
            raise UserError(
                f"the loss reaches a parameter of shape {list(weight.shape)}{_place_of(weight, attributes)} that was "
                "never added, so nothing would train or save it: in build(), give self.add its module, or an "
                "nn.ParameterList of it; or freeze it with requires_grad_(False)"
            )


def _place_of(weight: Tensor, attributes: Mapping[str, object]) -> str:
    for name in reversed(list(attributes)):  # the user's come last
        for item in tree_leaves(attributes[name]):
            weights = item.parameters() if isinstance(item, nn.Module | Replicas) else [item]
            if any(each is weight for each in weights):
                return f" in self.{name}"
    return ""
