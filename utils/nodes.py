"""Under torchrun: joining the other processes, and agreeing with them. With one process, nothing here does anything."""

import os
import random
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from heads import ShardedHead, links
from utils.errors import UserError

_Value = TypeVar("_Value")
_PATIENCE = timedelta(minutes=30)  # for a node that is still scanning its data or writing a checkpoint


class Nodes(links.Nodes):
    """torchrun's processes. `group` carries GPU tensors. `hosts` carries flags and errors, and waits for no GPU."""

    def __init__(self, group: "dist.ProcessGroup | None" = None, host_group: "dist.ProcessGroup | None" = None) -> None:
        super().__init__(group)
        self.hosts = links.Nodes(host_group)
        self.is_main = self.rank == 0  # it logs, and writes what all have in common
        self._is_exchanging = False
        self._shared_error: Exception | None = None

    def any(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether it is set on any node."""
        if self.count == 1 or not flags:
            return flags
        return self.hosts.sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def all_gather(self, value: _Value) -> list[_Value]:
        """Every node's value."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.hosts.group)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one node, it raises on all, so that none waits for the others in vain."""
        try:
            yield
        except Exception as error:
            if self.count == 1 or self._is_exchanging or error is self._shared_error:
                raise
            self._raise_on_all(error)
        else:
            self._raise_on_all(None)

    def failed_together(self, error: BaseException) -> bool:
        """Whether all nodes have that error, so that they can still retry or save together. It forgets the error."""
        shared, self._shared_error = self._shared_error, None  # its traceback keeps a failed step's tensors alive
        return self.count == 1 or error is shared

    def on_main(self, work: Callable[[], _Value]) -> _Value:
        """Only the main node works. All get its result, or its error."""
        with self.together():
            result = work() if self.is_main else None
        return cast(_Value, self.all_gather(result)[0])

    @contextmanager
    def exchanging(self, device: torch.device, heads: Sequence[ShardedHead]) -> Iterator[None]:
        """The part of a step in which the nodes exchange tensors, and all compute the same loss on `device`.

        An error in here can't be retried, because the other nodes wait for a tensor. So they first agree that there is
        room for it. They also get one seed, for any dropout in the loss. The shards still sample apart.
        """
        if self.count == 1:
            yield
            return
        with self.together():
            for head in heads:
                head.check_room()
        seed = random.getrandbits(63)  # the trainer seeds Python's generator alike on all nodes
        generators = {torch.device("cpu"): torch.default_generator}
        if device.type == "cuda":
            generators[device] = torch.cuda.default_generators[device.index]
        private = {where: generator.clone_state() for where, generator in generators.items()}
        for branch in (branch for head in heads for branch in head.am_branches):
            branch.engine.generator = private.get(branch.device)
        for generator in generators.values():
            generator.manual_seed(seed)
        self._is_exchanging = True
        yield
        self._is_exchanging = False
        for where, generator in generators.items():
            generator.set_state(private[where].get_state())
        for branch in (branch for head in heads for branch in head.am_branches):
            branch.engine.generator = None

    def require_same(self, facts: Mapping[str, object]) -> None:
        first, *others = self.all_gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    difference = f"{name} is {value} on node 0, but {theirs.get(name)} on node {rank}"
                    raise UserError(f"the nodes disagree: {difference}; give all the same flags and the same data")

    def _raise_on_all(self, error: Exception | None) -> None:
        if self.any([error is not None])[0]:
            is_a_bug = error is not None and not isinstance(error, UserError)  # which keeps its traceback here
            errors = self.all_gather(UserError(f"another node failed: {error!r}") if is_a_bug else error)
            self._shared_error = error if error and is_a_bug else next(filter(None, errors))
            raise self._shared_error


@contextmanager
def join_nodes(devices: list[torch.device]) -> Iterator[Nodes]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Nodes()
        return
    try:
        store, rank, count = next(dist.rendezvous("env://", timeout=_PATIENCE))
        store = dist.PrefixStore(_name_of_this_attempt(store, rank, count), store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=_PATIENCE)
    except RuntimeError as error:
        raise UserError(f"the nodes can't meet ({error}): see that all run, and try GLOO_SOCKET_IFNAME") from None
    nodes = Nodes(dist.group.WORLD, dist.group.WORLD)
    gpu = str(torch.cuda.get_device_properties(devices[0]).uuid) if devices[0].type == "cuda" else None
    gpus = nodes.all_gather(gpu)
    use_nccl = None not in gpus and len(set(gpus)) == len(gpus) and dist.is_nccl_available()  # NCCL can't share one
    nodes.group = cast(dist.ProcessGroup, dist.new_group(backend="nccl" if use_nccl else "gloo", timeout=_PATIENCE))
    if nodes.sum(torch.ones(1, device=devices[0])) != count:  # also makes NCCL allocate now, while there is room
        raise UserError("a sum over the nodes comes out wrong: check their network, with NCCL_DEBUG=INFO")

    with open(os.devnull, "w") as nowhere, redirect_stdout(sys.stdout if rank == 0 else nowhere):
        print(f"nodes:      {count} processes, joined by {'NCCL' if use_nccl else 'gloo'}")
        try:
            yield nodes
        except RuntimeError as error:
            if "gloo/transport" not in str(error):
                raise
            raise UserError("another node has stopped: its output has the cause; continue with --resume auto") from None
        finally:
            if not (use_nccl and isinstance(sys.exception(), Exception)):  # NCCL could wait for a dead node
                dist.destroy_process_group()
                nodes.group = nodes.hosts.group = None  # ends gloo's threads now; at Python's exit, they can abort it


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
