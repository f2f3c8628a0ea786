"""Train an embedding with the last layer sharded over GPUs: python train.py --gpus 0,1,2,3

One process drives every GPU. Each GPU holds a replica of the backbone and one shard of the classes:

    models/replicas.py    the pinned replicas, and the sum of their gradients
    heads/head.py         the loop over `am_branches`, one shard on each GPU
    heads/reduction.py    the hand-written reduction, from the shards' vectors to the loss

To change what is trained, edit the methods under "What is trained", or override them as examples/ does.
A step never reads a value from a GPU, because one wait would stall them all. Keep `.item()` and
`if tensor:` out of it, and put what you want to see into `self.scalars`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from data import Batch, BatchSampler, Order, Sampler
from data.seeding import seed_global_generators
from heads import Branch, LossScale, batch_hard_triplet
from heads.negatives import NeedsPlainHead
from models import Backbone, MovingAverage, Replicas, build_backbone
from utils.checkpoint.run_folder import claim_folder
from utils.cluster import Cluster, join_cluster
from utils.datasets import open_datasets
from utils.devices import (
    autocast,
    check_links,
    loader_workers,
    parse_devices,
    prepare_devices,
    seed_devices,
    seed_python,
)
from utils.errors import UserError, report_errors_in_one_line
from utils.evaluation.validation import validate_during_training
from utils.options import DTYPES
from utils.options import Options as BaseOptions
from utils.training import build
from utils.training.components import Components
from utils.training.flags import parse_options
from utils.training.forgotten import (
    note_unsaved_modules,
    reaches_into_replicas,
    require_added,
    require_free_names,
    require_none_on_the_host,
)
from utils.training.groups import parameter_groups
from utils.training.growing import keep_centers
from utils.training.guards import MemoryGuard, SkipGuard
from utils.training.logger import Logger
from utils.training.network import check_network
from utils.training.plan import print_plan
from utils.training.saving import Checkpoints
from utils.training.schedule import Schedule
from utils.training.scores import add_metrics
from utils.training.stop_signals import StopSignals

Module = TypeVar("Module", bound=nn.Module | Replicas)


class Trainer:
    Options: TypeAlias = BaseOptions  # every flag; a subclass of it adds your own
    branch_type = Branch  # one shard of the head; a subclass of it may derive its `centers`

    def __init__(self, options: Options, devices: list[torch.device], cluster: Cluster) -> None:
        self.options = options
        self.devices = devices  # this process's GPUs
        self.cluster = cluster  # the other processes, under torchrun
        self.datasets = open_datasets(options)
        self.augmentation = self.datasets.augmentation
        self.workers = loader_workers(options.num_workers, devices, options.worker_start, options.batch_bytes)
        self.autocast = autocast(devices, options.precision)
        self.components = Components(devices, cluster.nodes)  # all that is trained and saved
        self.memory_guard = MemoryGuard(self.components, cluster, options)  # retries what does not fit
        self.skips = SkipGuard(devices[0], options.clip_grad_norm)  # skips a step that is not finite

        self.step = 0  # the step that is being taken, counted from 1
        self.scalars: dict[str, Tensor | float] = {}  # this step's, by TensorBoard's tag
        self.histograms: dict[str, Tensor] = {}
        self.features: Tensor  # the last step's [B, D], for the logs
        self.scores: dict[str, float | None] = {}  # of the last validation
        self._start()  # adds self.sampler and self.schedule, and by `build` self.replicas, .head and .loss_scale

    def _start(self) -> None:
        """Checks the machine, and runs `build` with all that must come before and after it."""
        options, devices, cluster = self.options, self.devices, self.cluster
        cluster.require_agreement(options, self.datasets.fingerprint, len(devices))
        seed_global_generators(f"sampler of seed {options.seed}")
        self.sampler = self.build_sampler()
        self._order = Order(self.sampler, len(self.datasets.train.labels), options.batch_size, options.seed)
        self.schedule = Schedule(options, self._order.steps_per_epoch)
        print_plan(options, self.datasets, self._order, devices, cluster.count)
        check_links(devices)

        torch.manual_seed(options.seed)
        seed_python(options.seed, self.step)
        taken = {*vars(self), "ema", "checkpoints", "logger", "features"} - {"sampler"}
        self.build()
        require_free_names(taken, vars(self))
        self._order.require_no_other(self.sampler, getattr(self.datasets, "sampler", None))
        build.apply_flags(self.replicas, options)
        self.components.prepare()
        build.check_data(self.datasets, self.replicas, options)
        check_network(self.replicas, options)
        self.ema = self.add("ema", MovingAverage(self.replicas, options.ema)) if options.ema else None
        with self.autocast:
            build.finish(self.components, options, cluster.count)
        note_unsaved_modules(self.components, vars(self))
        seed_devices(devices, options.seed, cluster.nodes)

    # What is trained

    def build(self) -> None:
        """Runs once, before any checkpoint is loaded. Give everything that learns or has state to `add`."""
        options = self.options
        network = options.backbone, options.feature_dim, options.size, options.backbone_settings
        self.replicas = self.add("backbone", self.replicate(lambda: build_backbone(*network)))
        build.load_pretrained(self.replicas, options)
        head = build.head(options, self.datasets, self.devices, self.cluster.nodes, self.branch_type)
        self.head = self.add("head", head)
        if options.keep_centers and not options.resume:
            keep_centers(self.head, self.replicas, self.datasets, options, self.workers)
        self.loss_scale = self.add("loss_scale", LossScale(enabled=options.precision == "fp16"))

    def build_sampler(self) -> Sampler:
        """Runs before `build`. Any batch sampler like torch's works: it has a length, and yields lists of indices."""
        options = self.options
        return BatchSampler(self.datasets.train.labels, options.batch_size, options.seed, options.images_per_identity)

    def build_optimizer(self, module: nn.Module, lr: float) -> torch.optim.Optimizer:
        """The run's optimiser, for each replica of the backbone and each added module. Any torch optimiser works."""
        return build.optimizer(parameter_groups(module, lr, self.options), self.options)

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
        make_optimizer = build.optimizer_for(module, lr, optimizer, self.build_optimizer, self.options)
        self.components.add(name, module, make_optimizer)
        return module

    def replicate(self, factory: Callable[[], Backbone]) -> Replicas:
        """A network on every GPU, such as a teacher. Called on `batch.images`, it gives the whole batch's features."""
        return build.replicas(factory, self.datasets.train.columns, self.options, self.devices, self.cluster.nodes)

    # One step

    def train_step(self, batch: Batch) -> None:
        seed_python(self.options.seed, self.step)  # so that a resumed run draws the same numbers
        if self.options.freeze_body_steps:
            self.replicas.freeze_body(self.step <= self.options.freeze_body_steps)
        self.components.save_buffers()  # BatchNorm's statistics and the like, so that the step can be undone

        self.memory_guard.begin_step()
        while True:  # once, unless memory runs out
            try:
                loss = self.forward_and_backward(batch)
                self.memory_guard.confirm_fit()
                break
            except RuntimeError as error:
                if not self.memory_guard.can_retry(error):
                    raise
            self.memory_guard.undo_and_make_room()  # out here, the failed try's tensors are free

        with record_function("sum gradients"):
            dtype = DTYPES[self.options.gradient_dtype]
            norms = {component.name: component.sum_gradients(dtype) for component in self.components}  # of the sums

        # The GPU decides whether anything was NaN or inf, and how far to clip, so the host does not wait.
        verdict = self.skips.judge(loss, norms, self.loss_scale)
        with record_function("update"):
            for component in self.components:
                component.step(verdict)  # unscales the gradient, and changes nothing if the step is skipped
        self.components.restore_buffers_if_skipped(verdict)
        for component in self.components:
            component.after_step(verdict)  # the loss scale and the moving average follow

        self.scalars |= {"train/loss": loss, "train/grad_norm": verdict.grad_norm, **self.components.rates()}
        self.components.set_lr_factor(self.schedule.lr_factor(self.step + 1))

    def forward_and_backward(self, batch: Batch) -> Tensor:
        """It changes no weight, so it can run again if memory runs out."""
        self.scalars, self.histograms = {}, {}
        self.components.zero_grad()

        with self.autocast, record_function("backbone forward"):
            self.replicas.forward(batch.images, batch.columns)  # each GPU embeds its slice, and keeps the result

        self.memory_guard.begin_exchanges()  # from here until they end, torchrun's nodes can't try again
        features = self.replicas.outputs["features"]  # the slices' results [B, D], joined on the first GPU
        batch = self.cluster.whole_batch(batch, self.devices[0], self.options.batch_size)  # labels [B], likewise

        same_on_all_nodes = self.cluster.shared_randomness(self.devices[0], self.components.heads())
        with self.autocast, same_on_all_nodes, record_function("head forward"):
            loss = self.compute_loss(features, batch)
        require_added(loss, self.components, vars(self))
        # A term that the backbone computed itself goes back through the replicas now, and the features again below.
        has_side_loss = reaches_into_replicas(loss, self.components)

        # On one thread, so that the GPUs' gradients add up, and the nodes exchange theirs, in a fixed order.
        with torch.autograd.set_multithreading_enabled(False), record_function("head backward"):
            self.loss_scale(loss).backward(retain_graph=has_side_loss)  # as far as the features
        self.memory_guard.end_exchanges()

        with record_function("backbone backward"):
            for component in self.components:
                component.backward()  # from the features through the replicas
        self.features = features.detach()
        return loss.detach()

    # The run

    def train(self) -> dict[str, float | None]:
        """Returns the last validation's scores."""
        options = self.options
        with claim_folder(options, self.cluster) as folder:
            self.checkpoints = Checkpoints(
                folder, self.components, options, self.datasets, self.schedule, self.cluster, type(self)
            )
            self.step, self.scores = self.checkpoints.resume(self.skips) if options.resume else (0, {})
            self.components.set_lr_factor(self.schedule.lr_factor(self.step + 1))
            steps = range(self.step + 1, self.schedule.last_step + 1)
            record = self.checkpoints.describe_run(steps)
            with StopSignals(self.cluster) as stop:
                with Logger(folder, options, record, steps, self.devices, self.cluster) as self.logger:
                    # A new run's baseline also finds a damaged validation set now, and not hours from now.
                    if not options.resume or (self.schedule.is_due(self.step, options.eval_every) and not self.scores):
                        self._validate_and_log()
                    with self.datasets.batches(
                        self._order, self.augmentation, steps, self.workers, self.cluster
                    ) as batches:
                        self.loop(self.logger.timed(batches), stop)
                if self.step < self.schedule.last_step:
                    stop.exit(self.step, folder)
                print(f"done at step {self.step}: the checkpoints are in {folder / 'checkpoints'}", flush=True)
        return self.scores

    def loop(self, batches: Iterator[Batch], stop: StopSignals) -> None:
        options, is_due = self.options, self.schedule.is_due
        between_steps = False  # a step that failed halfway must not be saved
        try:
            while self.step < self.schedule.last_step and not stop.received():
                batch = self.cluster.in_unison(next, batches)
                self.step, between_steps = self.step + 1, False
                seed_python(options.seed, self.step, before_it=True)  # for an override of train_step
                self.train_step(batch)
                between_steps = True

                if is_due(self.step, options.log_every):
                    self.log(batch)
                if is_due(self.step, options.save_every) or self.checkpoints.save_is_overdue:
                    self.save()
                if is_due(self.step, options.eval_every):
                    self._validate_and_log()
        except NeedsPlainHead as error:
            raise UserError(str(error)) from None
        except Exception as error:
            if between_steps:
                self.checkpoints.save_after(error, self.step, self.skips)
            elif isinstance(error, RuntimeError):
                require_none_on_the_host(error, self.components, vars(self))
            raise
        finally:
            self.components.free_memory()  # for saving, and for this process's next run
        self.save(at_the_end=True)

    def log(self, batch: Batch) -> None:
        """This waits for the GPUs."""
        self.checkpoints.require_no_divergence(self.step, self.skips)
        scalars: dict[str, Any] = self.scalars | {"train/loss_scale": self.loss_scale.scale}
        scalars |= {"train/skipped_steps": self.skips.counts().in_all, "data/damaged_images": batch.damaged}
        histograms = self.histograms | {"train/feature_norm": self.features.norm(dim=1)}
        self.logger.training(self.step, scalars, histograms, batch.images)

    def save(self, at_the_end: bool = False) -> None:
        self.checkpoints.require_no_divergence(self.step, self.skips, at_the_end)
        self.logger.flush()  # first, because a resumed run can drop a surplus of the logs but not fill a gap
        self.checkpoints.save(self.step, self.skips, now=at_the_end)
        self.logger.restart_clock()

    def validate(self) -> None:
        self.components.zero_grad()  # validation needs the last step's memory
        results = validate_during_training(
            self.replicas, self.ema, self.datasets.validation, self.options, self.workers, self.cluster, self.step
        )
        if results:
            seed_python(self.options.seed, self.step)
            with self.components.evaluating():
                self.cluster.in_unison(add_metrics, results, self.compute_metrics, self.datasets.train)
            self.scores = self.logger.validation(self.step, results)
            if self.checkpoints.note_scores(self.step, results):
                self.save()  # the best so far

    def _validate_and_log(self) -> None:
        """With whatever an override of `validate` adds to the scores or the scalars."""
        self.scalars, self.scores = {}, {}
        self.validate()
        self.logger.more(self.step, self.scores, self.scalars)


def main(argv: Sequence[str] | None = None, trainer: type[Trainer] = Trainer) -> dict[str, float | None]:
    """Trains with those flags, and returns the last validation's scores by tag, such as "val/map"."""
    report_errors_in_one_line()
    options = parse_options(argv, trainer.Options)
    devices = parse_devices(options.gpus, cpu_stands_in=not options.data_path)
    prepare_devices(devices, options.precision)
    with join_cluster(devices) as cluster:  # under torchrun; otherwise this process is all there is
        return trainer(options, devices, cluster).train()


if __name__ == "__main__":
    main()
