"""`--compile`: a replica's forward and backward pass, fused by torch.compile and replayed as PyTorch's CUDA graphs."""

import time
from uuid import uuid4

import torch
from torch import Tensor, nn

from heads.links import wait_for_gpus
from utils.messages import say

from .backbone import Backbone
from .outputs import Inputs, Outputs, Recorder, ReplicaForward, run_backbone


class CompiledForward(ReplicaForward):
    """PyTorch compiles it in its first call, and again whenever a value that it read has changed."""

    def __init__(self, backbone: Backbone, cuda_graphs: bool, position: int, replicas: int) -> None:
        super().__init__(backbone, _CompiledRecorder())
        self._name = f"replica {position + 1} of {replicas}"
        self._compiled = torch.compile(run_backbone, dynamic=False, mode="reduce-overhead" if cuda_graphs else None)
        self._dynamo_settings = torch._dynamo.config.patch(
            skip_nnmodule_hook_guards=False,  # or a hook that is added later would be ignored
            use_recursive_dict_tags_for_guards=False,  # it can crash, and is on before torch 2.12
            recompile_limit=8 * replicas,  # all replicas share the limit
        )
        autograd = torch._functorch.config
        autograd.backward_pass_autocast = "off"  # as in an eager step, so that a float32 layer gets a float32 gradient
        autograd.donated_buffer = False  # a side loss goes backward a second time
        if hasattr(autograd, "force_non_lazy_backward_lowering"):  # not in torch 2.9
            autograd.force_non_lazy_backward_lowering = True  # compile both passes at once, for one line of progress
        self._buffer_tables = [layer._buffers for layer in backbone.modules() if layer._buffers]

    def _run(self, pixels: Tensor, inputs: Inputs) -> Outputs:
        start, compilations = time.perf_counter(), _compilations()
        buffers = [table.copy() for table in self._buffer_tables]
        if _before_recording not in torch._dynamo.callback_handler.start_callbacks:  # a reset removes it
            torch._dynamo.on_compile_start(_before_recording)
        with self._dynamo_settings:
            outputs = self._compiled(self.backbone, pixels, inputs)
        if _compilations() > compilations:
            say(f"compiled:   {self._name}, on {pixels.device}, in {time.perf_counter() - start:.0f} s")
        for table, before in zip(self._buffer_tables, buffers, strict=True):
            for name, buffer in table.items():
                if buffer is not None and buffer is not before.get(name):
                    table[name] = buffer.clone()  # a buffer that the pass has replaced would lie in the graph's memory
        return outputs


class _CompiledRecorder(Recorder):
    """Compiled code does not count changes in place. So this compares values, and waits once in each compilation."""

    def __init__(self) -> None:
        super().__init__()
        self._name_of_compilation = torch.compiler.assume_constant_result(lambda: uuid4().hex)
        self._copies: dict[str, Tensor] = {}  # of the last output, under that name
        self._was_unchanged: dict[str, bool] = {}

    def __call__(self, layer: nn.Module, arguments: tuple[Tensor, ...], result: Tensor) -> None:
        super().__call__(layer, arguments, result)
        self._copies = {self._name_of_compilation(): result.detach().clone()} if torch.compiler.is_compiling() else {}

    def is_unchanged(self, result: Tensor) -> bool:
        if not self._copies:
            return super().is_unchanged(result)
        name, copy = self._copies.popitem()
        if name not in self._was_unchanged:
            self._was_unchanged[name] = torch.allclose(result.detach(), copy, rtol=0, atol=0, equal_nan=True)
        return self._was_unchanged[name] and super().is_unchanged(result)


def _compilations() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _before_recording(_: object) -> None:
    """PyTorch empties its cache before it records a graph, and waits only for that graph's GPU."""
    wait_for_gpus()
