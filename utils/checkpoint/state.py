"""From a trainer's modules and optimisers to the files of a checkpoint, and back. docs/runs.md has the format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heads import LossScale, ShardedHead
from models import MovingAverage, Probe, Replicas
from utils.errors import UserError, may_be_out_of_memory
from utils.messages import note
from utils.options import Options
from utils.randomness import random_states, seed_devices, set_random_states
from utils.training.added import free_memory

from .head_state import HeadState
from .storage import Checkpoint
from .trained import another_network

OWN_FILES = {"backbone": "backbone.pt", "ema": "ema.pt"}  # so that evaluating and exporting read nothing else


class TrainingState:
    """`modules` are objects with a `state_dict()`, by name. Each of the `optimizers` has the `name` of its module."""

    def __init__(self, modules: Mapping[str, Any], optimizers: Sequence[Any], options: Options) -> None:
        self.modules, self.options = modules, options
        self.optimizers = {name: [each for each in optimizers if each.name == name] for name in modules}
        self.replicas: Replicas = modules["backbone"]
        self.nodes, self.devices = self.replicas.nodes, self.replicas.devices
        self.layout = [self.nodes.count, len(self.devices), self.devices[0].type]

    def shared_files(self) -> dict[str, object]:
        """The files that hold what all nodes have in common. All must call this."""
        training = {name: _on_host(self._state_of(name), name) for name in self.modules}
        files = {file: training[name].pop("module") for name, file in OWN_FILES.items() if name in training}
        with self.replicas.averaged():
            probes = {"backbone.pt": self._probe()}
            if ema := self.modules.get("ema"):
                with ema.applied():
                    probes["ema.pt"] = self._probe()
        return files | {"training.pt": training, "probe.pt": probes}

    def own_files(self) -> Iterator[tuple[str, object]]:
        """This node's files, each made only when it is asked for."""
        networks = [module for module in self.modules.values() if isinstance(module, Replicas)]
        statistics = [_on_host(buffers.statistics(), "") for network in networks for buffers in network.buffers]
        yield f"process-{self.nodes.rank}.pt", {"statistics": statistics, "random": random_states(self.devices)}
        for name, module in self.modules.items():
            if isinstance(module, ShardedHead):
                yield from self._head_state(name).pieces()

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.training_state()
        for name in sorted(saved.keys() - self.modules.keys()):
            if name != "ema":
                raise UserError(
                    f'{checkpoint.folder} holds "{name}", which this trainer never adds, so it would be lost: resume '
                    f"with the script that made the run, or start a new run with --pretrained {checkpoint.folder}"
                )
            note("without --ema, the checkpoint's moving average is not carried on")
        for name, module in self.modules.items():
            if name in saved:
                self._load(name, saved[name], checkpoint)
                continue
            note(f'the checkpoint has no "{name}", so that starts afresh')
            if isinstance(module, MovingAverage):
                module.restart()
        if probe := checkpoint.probe("backbone.pt"):  # now, while every replica has the statistics of that file
            self._require_same_network(checkpoint, probe)

        if checkpoint.manifest["layout"] == self.layout:  # each replica gets its own statistics and generator back
            process = checkpoint.read(f"process-{self.nodes.rank}.pt")
            networks = [each for name, each in self.modules.items() if name in saved and isinstance(each, Replicas)]
            replicas = [buffers for network in networks for buffers in network.buffers]
            for buffers, statistics in zip(replicas, process["statistics"], strict=True):
                buffers.load_statistics(statistics)
            set_random_states(self.devices, process["random"])
        else:
            seed = self.options.seed + checkpoint.manifest["step"]
            seed_devices(self.devices, seed, self.nodes.rank, self.nodes.count)

    def _kind(self, name: str) -> str:
        """Saved state carries over only to the same kind of loss, loss scale or optimiser."""
        module, optimizers = self.modules[name], self.optimizers[name]
        if isinstance(module, ShardedHead):
            return f"the loss {type(module.margin).__name__}"
        if isinstance(module, LossScale):
            return "fp16" if module.enabled else "no loss scaling"
        return f"the optimiser {type(optimizers[0].optimizer).__name__}" if optimizers else "none"

    def _state_of(self, name: str) -> dict[str, Any]:
        module = self.modules[name]
        state: dict[str, Any] = {"kind": self._kind(name)}
        if isinstance(module, ShardedHead):
            return state | {"module": module.margin.state_dict(), **self._head_state(name).small_state()}
        if isinstance(module, MovingAverage):
            state["steps"] = module.steps
        if optimizers := self.optimizers[name]:
            state["optimizer"] = optimizers[0].state_dict()
        if isinstance(module, Replicas):
            with module.averaged():
                return state | {"module": module.state_dict()}
        return state | {"module": module.state_dict()}

    def _load(self, name: str, saved: dict[str, Any], checkpoint: Checkpoint) -> None:
        module, is_same_kind = self.modules[name], saved["kind"] == self._kind(name)
        if not is_same_kind:
            note(f'"{name}" was saved with {saved["kind"]}, and now has {self._kind(name)}, which starts afresh')
        try:
            if isinstance(module, ShardedHead):
                if is_same_kind:
                    module.margin.load_state_dict(saved["module"])
            elif not isinstance(module, LossScale) or (is_same_kind and module.enabled):
                module.load_state_dict(checkpoint.read(OWN_FILES[name]) if name in OWN_FILES else saved["module"])
        except RuntimeError as error:
            cause = str(error).splitlines()[:2][-1].strip()
            way_out = "Restore --image_size or the code" if name == "backbone" else "Restore the code"
            raise UserError(f"{checkpoint.folder} doesn't fit the {name}: {cause} {way_out}") from None
        if isinstance(module, MovingAverage):
            module.steps = saved["steps"]
        elif isinstance(module, ShardedHead):
            self._head_state(name).load(checkpoint, saved, is_same_kind)
        elif is_same_kind:
            for optimizer in self.optimizers[name]:
                optimizer.load_state_dict(saved["optimizer"])

    def _head_state(self, name: str) -> HeadState:
        return HeadState(name, self.modules[name], self.optimizers[name][0].optimizer)

    def _probe(self) -> dict[str, Any]:
        backbone, size = self.replicas.backbones[0], self.options.size
        for _ in range(2):
            try:
                return asdict(Probe.of(backbone, size))
            except Exception as error:  # a backbone may need its trainer, and that must not cost the checkpoint
                if not may_be_out_of_memory(error):
                    break
            free_memory(self.modules)
        return asdict(Probe.without_features(backbone, size))

    def _require_same_network(self, checkpoint: Checkpoint, probe: Probe) -> None:
        first = self.replicas.backbones[0]
        if (first.mean, first.std) != (probe.mean, probe.std):
            note(f"the pixels keep the run's mean {probe.mean} and deviation {probe.std}")
            self.replicas.set_pixel_statistics(probe.mean, probe.std)
        try:
            if probe.size == self.options.size and not probe.fits(first):
                raise another_network(checkpoint.folder, self.options.backbone)
        except RuntimeError as error:
            if not may_be_out_of_memory(error):  # no step fits where two images don't, and the first will say so
                raise


def _on_host(state: Any, name: str) -> Any:
    """A copy that `torch.load(weights_only=True)` will accept. Of a view, torch.save would write all the storage."""
    if isinstance(state, Tensor):
        return state.detach().to("cpu", copy=True)
    if isinstance(state, Mapping):
        return {key: _on_host(value, name) for key, value in state.items()}
    if isinstance(state, list | tuple):
        values = [_on_host(value, name) for value in state]
        return values if isinstance(state, list) else tuple(values)
    if isinstance(state, np.generic):
        return state.item()
    if state is None or isinstance(state, int | float | str | bytes | torch.dtype):
        return state
    raise UserError(f'"{name}" has state of type {type(state).__name__}, which a checkpoint can\'t hold: use a tensor')
