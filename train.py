"""Train an embedding with the last layer sharded over GPUs: python train.py --gpus 0,1,2,3

One process drives every GPU. Each GPU holds a replica of the backbone and one shard of the classes:

    models/replicas.py    the pinned replicas, and the sum of their gradients
    heads/head.py         the loop over `am_branches`, which are the shards of the classes' centres
    heads/reduction.py    the hand-written reduction, from the shards' vectors to the loss
    heads/optimizers.py   the centres' update, which forms their gradient a tile of classes at a time

To change what is trained, edit the methods under "What is trained", or override them as examples/ does.
A step never reads a value from a GPU, because one wait would stall them all. Keep `.item()` and
`if tensor:` out of it, and put what you want to see into `self.scalars`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from data import Batch, BatchSampler, Order, Sampler
from heads import Branch, LossScale, ShardedHead, batch_hard_triplet, move
from heads.negatives import NeedsPlainHead
from heads.snapshot import Snapshot
from models import Backbone, MovingAverage, Replicas, build_backbone
from models.replay import evaluating
from utils.checkpoint.run_folder import claim_folder
from utils.checkpoint.state import TrainingState
from utils.datasets import open_datasets
from utils.devices import autocast, check_links, loader_workers, parse_devices, prepare_devices
from utils.errors import UserError, report_errors_in_one_line
from utils.evaluation.validation import validate_during_training
from utils.nodes import Nodes, join_nodes
from utils.options import DTYPES
from utils.options import Options as BaseOptions
from utils.randomness import keeping_generators, seed_all, seed_devices, seed_python
from utils.training import added, make
from utils.training.flags import parse_options
from utils.training.groups import parameter_groups
from utils.training.growing import keep_centers
from utils.training.logger import Logger
from utils.training.network import check_network, load_pretrained
from utils.training.plan import print_plan
from utils.training.record import RunRecord
from utils.training.retry import retry_if_out_of_memory
from utils.training.saving import Checkpoints
from utils.training.schedule import Schedule
from utils.training.scores import add_metrics
from utils.training.skipping import SkipCounter, not_finite
from utils.training.stop_signals import StopSignals

Module = TypeVar("Module", bound=nn.Module | Replicas)


class Trainer:
    Options: TypeAlias = BaseOptions  # every flag; a subclass of it adds your own
    branch_type = Branch  # one shard of the head; a subclass may compute its centres from its weights

    def __init__(self, options: Options, devices: list[torch.device], nodes: Nodes) -> None:
        self.options = options
        self.devices = devices  # this process's GPUs, of which the first computes the loss
        self.nodes = nodes  # all processes, under torchrun; otherwise just this one
        self.step = 0  # the step that is being taken, counted from 1
        self.scalars: dict[str, Tensor | float] = {}  # this step's, by TensorBoard's tag
        self.histograms: dict[str, Tensor] = {}
        self.scores: dict[str, float | None] = {}  # of the last validation
        self.autocast = autocast(devices, options.precision)

        # The data, and which images each step gets.
        self.datasets = open_datasets(options)
        self.datasets.require_same_on_all(nodes, options, len(devices))
        self.augmentation = self.datasets.augmentation
        self.workers = loader_workers(options.num_workers, devices, options.worker_start, options.batch_bytes)
        seed_all(f"sampler of seed {options.seed}")
        self._order = Order(self.build_sampler(), len(self.datasets.train.labels), options.batch_size, options.seed)
        self.schedule = Schedule(options, self._order.steps_per_epoch)
        print_plan(options, self.datasets, self._order, devices, nodes.count)
        check_links(devices)

        # All that is trained and saved. self.build() sets self.replicas, self.head and self.loss_scale.
        self.modules: dict[str, nn.Module | Replicas] = {}  # what `add` was given, by name
        self._make_optimizer: dict[str, make.MakeOptimizer] = {}  # likewise
        self._replicated: list[Replicas] = []  # what `replicate` has made
        torch.manual_seed(options.seed)
        seed_python(options.seed, self.step)
        self._is_built = False
        self.build()
        self._is_built = True
        make.apply_backbone_flags(self.replicas, options)
        added.shard_and_sync(self.modules, nodes)
        self.optimizers = make.optimizers(self.modules, self._make_optimizer)  # one for each replica or module
        make.check_data(self.datasets, self.replicas, options)
        check_network(self.replicas, options)
        self.ema = MovingAverage(self.replicas, options.ema) if options.ema else None
        self._buffers = Snapshot(partial(added.buffers_of, self.modules))  # such as BatchNorm's statistics
        self._added_weights = {p for module in self.modules.values() for p in module.parameters()}
        self._replica_weights = {p for network in added.networks_in(self.modules) for p in network.parameters()}
        self._skips = SkipCounter(self.loss_scale)
        with self.autocast:
            make.compile_and_reserve(self.modules, options)
        seed_devices(devices, options.seed, nodes.rank, nodes.count)

    @property
    def sampler(self) -> Sampler:
        """What `build_sampler` returned. It can't be replaced, because the schedule has its length."""
        return self._order.sampler

    # What is trained

    def build(self) -> None:
        """Runs once, before any checkpoint is loaded. Give everything that learns or has state to `add`."""
        options = self.options
        network = options.backbone, options.feature_dim, options.size, options.backbone_settings
        self.replicas = self.add("backbone", self.replicate(lambda: build_backbone(*network)))
        load_pretrained(self.replicas, options)
        head = make.head(options, self.datasets, self.devices, self.nodes, self.branch_type)
        self.head = self.add("head", head)
        if options.keep_centers and not options.resume:  # those of --pretrained
            keep_centers(self.head, self.replicas, self.datasets, options, self.workers)
        self.loss_scale = LossScale(enabled=options.precision == "fp16").to(self.devices[0])

    def build_sampler(self) -> Sampler:
        """Runs before `build`. Any batch sampler like torch's works: it has a length, and yields lists of indices."""
        options = self.options
        return BatchSampler(self.datasets.train.labels, options.batch_size, options.seed, options.images_per_identity)

    def build_optimizer(self, module: nn.Module, lr: float) -> torch.optim.Optimizer:
        """The run's optimiser, for each replica of the backbone and each added module. Any torch optimiser works."""
        return make.optimizer(parameter_groups(module, lr, self.options), self.options)

    def compute_loss(self, features: Tensor, batch: Batch) -> Tensor:
        """features [B, D], batch.labels [B], batch.columns and self.replicas.outputs are all on the first GPU."""
        options = self.options
        out = self.head(features, batch.labels)
        self.scalars["train/accuracy"] = out.accuracy
        self.histograms |= {"train/target_cos": out.target_cos, "train/hardest_negative": out.hardest_negative}
        loss = out.loss
        if options.triplet:
            triplet = batch_hard_triplet(self.replicas.outputs["before_neck"], batch.labels, options.triplet_margin)
            self.scalars["train/triplet"] = triplet
            loss = loss + options.triplet * triplet
        return loss

    def compute_metrics(self, features: Tensor, data: Any) -> Mapping[str, Any]:
        """More scores of a validation set, from its embeddings [N, D] on the host. Each is logged as val/NAME."""
        return {}

    def add(
        self,
        name: str,
        module: Module,
        *,
        lr: float | None = None,
        optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None,
    ) -> Module:
        """From now on the module is trained, scheduled, rolled back on a skipped step, saved and restored.

        It moves to the first GPU, unless it is a ShardedHead or Replicas. `optimizer` maps its
        parameters to any torch optimiser. Adding "backbone" again replaces its rate or optimiser.
        """
        if self._is_built:
            raise UserError(f'self.add("{name}", ...) comes too late for the optimisers: call it in build()')
        is_taken = name not in ("backbone", "head") and self.modules.get(name, module) is not module
        if is_taken or name in ("ema", "loss_scale"):
            raise UserError(f'self.add("{name}", ...): that name is taken, so choose another')
        if isinstance(module, nn.Module) and not isinstance(module, ShardedHead):
            module.to(self.devices[0])
        self.modules[name] = module
        self._make_optimizer[name] = make.optimizer_for(module, lr, optimizer, self.build_optimizer, self.options)
        return module

    def replicate(self, factory: Callable[[], Backbone]) -> Replicas:
        """A network on every GPU, such as a teacher. Called on `batch.images`, it gives the whole batch's features."""
        network = make.replicas(factory, self.datasets.train.columns, self.options, self.devices, self.nodes)
        self._replicated.append(network)
        return network

    # One step

    def train_step(self, batch: Batch) -> None:
        options = self.options
        seed_python(options.seed, self.step)  # so that a resumed run draws the same numbers
        if options.freeze_body_steps:
            self.replicas.freeze_body(self.step <= options.freeze_body_steps)
        self._buffers.save()  # so that the step can be undone

        # If memory runs out, the passes are repeated in twice as many micro-batches, which later steps keep.
        passes = partial(self.forward_and_backward, batch)
        loss = retry_if_out_of_memory(passes, self.modules, self._buffers, self.nodes, options)

        with record_function("sum gradients"):  # over the replicas, so that all take the same update
            grad_scale, dtype = self.loss_scale.scale, DTYPES[options.gradient_dtype]  # the scale is 1 unless in fp16
            grad_norm = self.replicas.sum_gradients(dtype) / grad_scale
            other_norms = added.sum_other_gradients(self.modules, self.nodes, dtype)  # of added modules, usually none

        # Whether to skip the step, and how far to clip, stay tensors, so that the host does not wait.
        found_inf = not_finite(loss, grad_norm, *other_norms)
        self._buffers.restore_if(found_inf.bool())
        clipping_scale = grad_scale  # the backbone's gradient is divided by it, which unscales and clips at once
        if options.clip_grad_norm:
            clipping_scale = grad_scale * (grad_norm / options.clip_grad_norm).clamp(min=1)
        numbers = torch.stack([found_inf, grad_scale, clipping_scale])
        by_device = {device: move(numbers, device) for device in {optimizer.device for optimizer in self.optimizers}}

        # Each replica has an optimiser, and the head has one for all shards, which forms the centres' gradient here.
        with record_function("update"):
            for optimizer in self.optimizers:
                skip, grad_scale, clipping_scale = by_device[optimizer.device]
                optimizer.step(skip, clipping_scale if optimizer.name == "backbone" else grad_scale)
        self.loss_scale.update(found_inf)
        if self.ema:
            self.ema.update(found_inf)
        self._skips.count(found_inf, loss)

        self.scalars |= {"train/loss": loss, "train/grad_norm": grad_norm}
        for optimizer in self.optimizers:
            self.scalars["train/lr" if optimizer.name == "backbone" else f"train/{optimizer.name}_lr"] = optimizer.lr
        self.set_next_lr()

    def forward_and_backward(self, batch: Batch) -> Tensor:
        """Computes the loss and the gradients. It changes no weight, so it can run again if memory runs out."""
        first_gpu = self.devices[0]
        self.scalars, self.histograms = {}, {}
        for module in {*self.modules.values(), *self._replicated}:
            module.zero_grad()

        with self.autocast, record_function("backbone forward"):
            self.replicas.forward(batch.images, batch.columns)  # each GPU gets its slice from the host, and embeds it

        # Under torchrun, the nodes exchange tensors in this block, and each computes the loss of the whole batch.
        with self.nodes.exchanging(first_gpu, added.heads_in(self.modules)):
            # The slices are joined on the first GPU, where a final BatchNorm runs again on all of them.
            features = self.replicas.outputs["features"]  # [B, D], a leaf for autograd
            batch = batch.map_labels(lambda rows: self.nodes.gather(move(rows, first_gpu), self.options.batch_size))
            with self.autocast, record_function("head forward"):
                loss = self.compute_loss(features, batch)
            leaves = added.leaves_of(loss)  # all that will get a gradient
            added.require_added(leaves, self._added_weights, self._replicated, vars(self))
            # A term that goes around the features, such as one on the weights, shares a graph with the second pass.
            retain_graph = not self._replica_weights.isdisjoint(leaves)

            # On one thread, so that the GPUs' gradients add up, and the nodes exchange theirs, in a fixed order.
            with torch.autograd.set_multithreading_enabled(False), record_function("head backward"):
                self.loss_scale(loss).backward(retain_graph=retain_graph)  # to the features; the centres get no .grad

        with record_function("backbone backward"):
            for network in added.networks_in(self.modules):  # the backbone, and any other that was replicated
                network.backward()  # the second pass: from the features through each replica
        for optimizer in self.optimizers:
            optimizer.allocate_state()  # momentum for weights that were just unfrozen; here, that can still be retried
        self._features = features.detach()  # for the logs
        return loss.detach()

    def set_next_lr(self) -> None:
        factor = self.schedule.lr_factor(self.step + 1)
        for optimizer in self.optimizers:
            optimizer.set_lr_factor(factor)

    # The run

    def train(self) -> dict[str, float | None]:
        """Returns the last validation's scores."""
        options, nodes, schedule = self.options, self.nodes, self.schedule
        with claim_folder(options, nodes) as folder:
            record = RunRecord(folder, options, self.datasets, schedule, self.replicas, self.head.margin, type(self))
            saved = self.modules | {"loss_scale": self.loss_scale} | ({"ema": self.ema} if self.ema else {})
            self.checkpoints = Checkpoints(record, TrainingState(saved, self.optimizers, options), self._skips)
            if options.resume:
                self.step, self.scores = self.checkpoints.resume()
            self.set_next_lr()
            steps = range(self.step + 1, schedule.last_step + 1)
            nodes.on_main(lambda: record.begin(steps))

            with StopSignals(nodes) as stop:
                with Logger(folder, options, record.options(), steps, self.devices, nodes) as self.logger:
                    # A new run's baseline also finds a damaged validation set now, and not hours from now.
                    if not options.resume or (schedule.is_due(self.step, options.eval_every) and not self.scores):
                        self.validate()
                    with self.datasets.batches(self._order, self.augmentation, steps, self.workers, nodes) as batches:
                        self.loop(self.logger.timed(batches), stop)
                if self.step < schedule.last_step:
                    stop.exit(self.step, folder)
                self.checkpoints.warn_if_worse_than_the_start()
                print(f"done at step {self.step}: the checkpoints are in {folder / 'checkpoints'}", flush=True)
        return self.scores

    def loop(self, batches: Iterator[Batch], stop: StopSignals) -> None:
        options, is_due = self.options, self.schedule.is_due
        try:
            while self.step < self.schedule.last_step and not stop.received():
                with self.checkpoints.saving_on_error(self.step), self.nodes.together():  # an error reaches all nodes
                    batch = next(batches)  # from data/loader.py, on the host
                self.step += 1
                seed_python(options.seed, self.step, before_step=True)  # for draws in an override of train_step
                self.train_step(batch)

                with self.checkpoints.saving_on_error(self.step):
                    if is_due(self.step, options.log_every):
                        self.log(batch)
                    if is_due(self.step, options.eval_every):
                        self.validate()
                    if is_due(self.step, options.save_every) or self.checkpoints.wants_save:
                        self.save()
        except NeedsPlainHead as error:  # heads/ can't import UserError
            raise UserError(str(error)) from None
        finally:
            added.free_memory(self.modules)  # for saving, and for this process's next run
        self.save(at_the_end=True)

    def log(self, batch: Batch) -> None:
        """This waits for the GPUs."""
        self.checkpoints.require_no_divergence(self.step)
        scalars: dict[str, Any] = self.scalars | {"train/loss_scale": self.loss_scale.scale}
        scalars |= {"train/skipped_steps": self._skips.read().in_all, "data/damaged_images": batch.damaged}
        histograms = self.histograms | {"train/feature_norm": self._features.norm(dim=1)}
        self.logger.training(self.step, scalars, histograms, batch.images)

    def validate(self) -> None:
        self.scores = {}
        for module in self.modules.values():
            module.zero_grad()  # validation needs the last step's memory
        sets = self.datasets.validation
        if results := validate_during_training(self.replicas, self.ema, sets, self.options, self.workers, self.step):
            seed_python(self.options.seed, self.step)
            copies = [copy for module in self.modules.values() for copy in added.copies_of(module)]
            with torch.no_grad(), evaluating(copies), keeping_generators(self.devices), self.nodes.together():
                add_metrics(results, self.compute_metrics, self.datasets.train)
            self.scores = self.logger.validation(self.step, results)
            self.checkpoints.note_scores(self.step, results)

    def save(self, at_the_end: bool = False) -> None:
        self.checkpoints.require_no_divergence(self.step, at_the_end)
        self.logger.flush()  # first: a resume can drop extra lines of the logs, but can't restore missing ones
        self.checkpoints.save(self.step, now=at_the_end)
        self.logger.restart_clock()


def main(argv: Sequence[str] | None = None, trainer: type[Trainer] = Trainer) -> dict[str, float | None]:
    """Trains with those flags, and returns the last validation's scores by tag, such as "val/map"."""
    report_errors_in_one_line()
    options = parse_options(argv, trainer.Options)
    devices = parse_devices(options.gpus, cpu_stands_in=not options.data_path)
    prepare_devices(devices, options.precision)
    with join_nodes(devices) as nodes:
        return trainer(options, devices, nodes).train()


if __name__ == "__main__":
    main()
