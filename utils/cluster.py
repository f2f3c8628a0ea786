"""Under torchrun: joining the other processes, and agreeing with them. Alone, each call is a no-op."""

import os
import random
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from data import Batch, Columns
from heads import Nodes, ShardedHead
from heads.links import move
from utils.errors import UserError
from utils.options import Options

_Value = TypeVar("_Value")
_MAY_DIFFER = (
    "data_path", "val_path", "pretrained", "recipe", "recipe_values", "gpus", "num_workers", "worker_start", "flags",
)  # fmt: skip
_PATIENCE = timedelta(minutes=30)  # for a node that is still scanning its data or writing a checkpoint


class Cluster:
    """`nodes` carries tensors between GPUs. `hosts` carries decisions, over gloo, so that no GPU is waited for."""

    def __init__(self, nodes: Nodes | None = None, hosts: Nodes | None = None) -> None:
        self.nodes, self.hosts = nodes or Nodes(), hosts or Nodes()
        self.rank, self.count = self.nodes.rank, self.nodes.count
        self.is_main = self.rank == 0  # it logs, and writes what all have in common
        self._shared_failure: BaseException | None = None

    def anyone(self, flag: bool) -> bool:
        return bool(self.hosts.sum(torch.tensor([int(flag)]))) if self.count > 1 else flag

    def exchange(self, value: _Value) -> list[_Value]:
        """Every process's value."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.hosts.group)
        return values

    def in_unison(self, work: Callable[..., _Value], *arguments: object) -> _Value:
        """This process's result. If one process raises, all do, so that none waits for the others in vain."""
        failure: Exception | None = None
        try:
            result = work(*arguments)
        except Exception as error:
            failure = error
        if not self.anyone(failure is not None):
            return result
        is_a_bug = failure is not None and not isinstance(failure, UserError)  # which keeps its traceback here
        failures = self.exchange(UserError(f"another node failed: {failure}") if is_a_bug else failure)
        self._shared_failure = failure if failure and is_a_bug else next(each for each in failures if each)
        raise self._shared_failure

    def on_main(self, work: Callable[[], _Value]) -> _Value:
        """Only the main process works. All get its result, or its error."""
        return cast(_Value, self.exchange(self.in_unison(lambda: work() if self.is_main else None))[0])

    def all_failed_with(self, error: Exception) -> bool:
        """Only then can they still save together."""
        return self.count == 1 or error is self._shared_failure

    def whole_batch(self, batch: Batch, device: torch.device, batch_size: int) -> Batch:
        """With the labels, indices and columns [B] of all nodes, on that GPU. The images stay this node's."""

        def whole(rows: torch.Tensor) -> torch.Tensor:
            return self.nodes.gather(move(rows, device), batch_size)

        columns = Columns() | batch.columns  # an override of train_step may have put a plain dict there
        return batch._replace(labels=whole(batch.labels), indices=whole(batch.indices), columns=columns.map(whole))

    @contextmanager
    def shared_randomness(self, device: torch.device, heads: Sequence[ShardedHead]) -> Iterator[None]:
        """Every node computes the whole loss, so dropout inside it must be the same on all. Shards sample apart."""
        if self.count == 1:
            yield
            return
        seed = random.getrandbits(63)  # the trainer seeds Python's generator alike on all nodes
        generators = {torch.device("cpu"): torch.default_generator}
        if device.type == "cuda":
            generators[device] = torch.cuda.default_generators[device.index]
        private = {where: generator.clone_state() for where, generator in generators.items()}
        branches = [branch for head in heads for branch in head.am_branches]
        for branch in branches:
            branch.engine.generator = private.get(branch.device)
        for generator in generators.values():
            generator.manual_seed(seed)
        try:
            yield
        finally:
            for where, generator in generators.items():
                generator.set_state(private[where].get_state())
            for branch in branches:
                branch.engine.generator = None

    def require_agreement(self, options: Options, data: Callable[[], dict[str, object]], num_devices: int) -> None:
        if self.count == 1:
            return
        flags = {f"--{name}": value for name, value in asdict(options).items() if name not in _MAY_DIFFER}
        first, *others = self.exchange(data() | flags | {"the number of --gpus": num_devices})
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    difference = f"{name} is {value} on node 0, but {theirs.get(name)} on node {rank}"
                    raise UserError(f"the nodes disagree: {difference}; give all the same flags and the same data")


@contextmanager
def join_cluster(devices: list[torch.device]) -> Iterator[Cluster]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Cluster()
        return
    try:
        store, rank, count = next(dist.rendezvous("env://", timeout=_PATIENCE))
        store = dist.PrefixStore(_name_of_this_attempt(store, rank, count), store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=_PATIENCE)
    except RuntimeError as error:
        raise UserError(f"the nodes can't meet ({error}): see that all run, and try GLOO_SOCKET_IFNAME") from None
    hosts = Nodes(dist.group.WORLD)
    gpu = str(torch.cuda.get_device_properties(devices[0]).uuid) if devices[0].type == "cuda" else None
    gpus = Cluster(hosts, hosts).exchange(gpu)
    use_nccl = None not in gpus and len(set(gpus)) == len(gpus) and dist.is_nccl_available()  # NCCL can't share one
    nodes = Nodes(cast(dist.ProcessGroup, dist.new_group(backend="nccl" if use_nccl else "gloo", timeout=_PATIENCE)))
    if nodes.sum(torch.ones(1, device=devices[0])) != count:  # also makes NCCL allocate now, while there is room
        raise UserError("a sum over the nodes comes out wrong: check their network, with NCCL_DEBUG=INFO")

    with open(os.devnull, "w") as nowhere, redirect_stdout(sys.stdout if rank == 0 else nowhere):
        print(f"cluster:    {count} processes, joined by {'NCCL' if use_nccl else 'gloo'}")
        try:
            yield Cluster(nodes, hosts)
        except RuntimeError as error:
            if "gloo/transport" not in str(error):
                raise
            raise UserError("another node has stopped: its output has the cause; continue with --resume auto") from None
        finally:
            if not (use_nccl and isinstance(sys.exception(), Exception)):  # NCCL could wait for a dead node
                dist.destroy_process_group()
                nodes.group = hosts.group = None  # ends gloo's threads now; at Python's exit, they can abort it


def _name_of_this_attempt(store: dist.Store, rank: int, count: int) -> str:
    """torchrun's store outlives a restart, with the dead processes' addresses in it. So each attempt needs new keys.

    The restart count can't name them, because each node counts its own. Process 0 draws a name, and
    gives it to each other process under a key that that process has just drawn.
    """
    drawn, deadline = uuid.uuid4().hex, time.monotonic() + _PATIENCE.total_seconds()
    if rank > 0:
        store.set(f"key/{rank}", drawn)
        name = store.get(drawn).decode()  # waits for it
        store.add(f"{name}/arrived", 1)
        return name
    while store.add(f"{drawn}/arrived", 0) < count - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("not every process arrived")
        for other in range(1, count):
            store.set(store.get(f"key/{other}").decode(), drawn)
        time.sleep(0.05)
    return drawn
