"""A step that runs out of GPU memory is undone, and tried again in more micro-batches."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from heads.snapshot import Snapshot
from utils.devices import empty_cache
from utils.errors import UserError, first_sentence, is_out_of_memory, may_be_out_of_memory
from utils.messages import warn
from utils.nodes import Nodes
from utils.options import Options
from utils.randomness import Rewind

from .added import Modules, free_memory, heads_in, networks_in
from .plan import warn_of_few_images


def retry_if_out_of_memory(
    passes: Callable[[], Tensor], modules: Modules, buffers: Snapshot, nodes: Nodes, options: Options
) -> Tensor:
    """Returns `passes()`, which must change no weight. If one node runs out of memory, all try again."""
    networks, cause = networks_in(modules), ""
    rewind = Rewind(networks[0].devices)
    while True:
        try:
            with nodes.together():
                loss = passes()
                for head in heads_in(modules):
                    head.check_room()  # for the update, which can't be undone
            break
        except Exception as error:
            if not may_be_out_of_memory(error):
                raise
            if not nodes.failed_together(error):
                raise UserError("the loss ran out of GPU memory: resume with more --micro_batches") from None
            complaint, is_certain = first_sentence(error), is_out_of_memory(error)

        # Only out here, after the `except` block, are the failed try's tensors free.
        gc.collect()  # an error that crossed threads holds its frames in a cycle
        for device in set(networks[0].devices):  # other GPUs' autograd threads may still be writing gradients
            (torch.zeros((), device=device, requires_grad=True) * 1).backward()
        free_memory(modules)
        empty_cache()  # blocks cut for the large pieces would fragment the small ones
        buffers.restore()
        rewind()

        most = min(network.most_micro_batches(options.batch_size // nodes.count) for network in networks)
        if networks[0].micro_batches >= most:
            raise _hopeless(most, complaint, is_certain)
        for network in networks:
            network.micro_batches = min(2 * network.micro_batches, most)
        cause = "a GPU ran out of memory" if is_certain else f"cuDNN failed ({complaint})"

    if cause and nodes.is_main:
        warn(f"{cause}; going on with --micro_batches {networks[0].micro_batches}, and the same global batch")
        warn_of_few_images(networks[0], options)
    return loss


def _hopeless(pieces: int, complaint: str, is_out_of_memory: bool) -> UserError:
    if is_out_of_memory:
        return UserError(
            f"a step runs out of GPU memory even in {pieces} micro-batches ({complaint}): "
            "lower --workspace_mib, --image_size or --batch_size, drop --plain_head, or name more --gpus"
        )
    return UserError(
        f"cuDNN fails even in {pieces} micro-batches ({complaint}): it may not support a layer in "
        "this --precision, its installation may be broken, or other programs may fill the GPU"
    )
