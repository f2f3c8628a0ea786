"""One copy of the backbone pinned to each GPU, all fed by this one process."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heads.links import move, upload
from heads.snapshot import Snapshot
from utils.errors import UserError
from utils.nodes import Nodes

from .backbone import Backbone
from .compiled import CompiledForward
from .flat import FlatBuffers, FlatGradient, all_reduce_in_16_bits
from .on_cpu import OneDnn, images_at_once
from .outputs import (
    BEFORE_BATCH_NORM,
    BEFORE_NECK,
    FEATURES,
    Inputs,
    JoinedOutputs,
    Outputs,
    ReplicaForward,
    Slice,
    features_of,
)
from .replay import Replay, evaluating, keeping_no_activations

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass
class _Pass:
    """A batch that has gone forward, and waits for its gradient."""

    pieces: list[list[Slice]]  # [replica][micro-batch]
    outputs: list[list[Outputs]]  # [replica][micro-batch]
    replay: Replay | None  # with micro-batches
    trains: bool
    leaves: Outputs = field(default_factory=dict)  # the whole batch's, as the loss gets them
    after_batch_norm: Tensor | None = None  # the features with their graph, if that ran on the whole batch


class Replicas:
    """A step is `zero_grad()`, `features = replicas(images)`, `loss.backward()`, `backward()`, `sum_gradients()`.

    The features are a leaf, so `loss.backward()` stops at them. That lets `backward` issue every copy
    before any compute, and lets a batch run in `micro_batches` pieces while the loss sees it whole.
    The neck's last BatchNorm is computed again on the whole batch. Any other sees one micro-batch of one replica.

    Under torchrun each of the `nodes` embeds its share of a batch of `batch_size`, and all get the whole features.
    """

    def __init__(
        self,
        factory: Callable[[], Backbone],
        devices: Sequence[torch.device],
        *,
        nodes: Nodes | None = None,
        batch_size: int = 0,
        freeze_bn: bool = False,
        micro_batches: int = 1,
    ) -> None:
        self.devices, self.nodes, self.batch_size = list(devices), nodes or Nodes(), batch_size
        self.freeze_bn, self.micro_batches = freeze_bn, micro_batches
        # Each comes from the factory: a deepcopy would leave a lambda or a closure pointing at the original.
        self.backbones: list[Backbone] = []
        seed = int(torch.randint(2**31, ()))
        for _ in devices:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                self.backbones.append(factory())
        self.forwards: list[ReplicaForward] = []
        self.compiled = self.cuda_graphs = False
        self.gradients: list[FlatGradient] = []
        self._passes: list[_Pass] = []
        self._before_freezing: list[tuple[object, str, bool]] | None = None
        self.prepare()
        self.train()

    def prepare(self) -> None:
        """Puts each replica on its GPU with the first one's weights. Call it again after changing their layers."""
        for backbone, device in zip(self.backbones, self.devices, strict=True):
            backbone.to(device)
            for tensor in (*backbone.parameters(), *backbone.buffers()):
                if tensor.dim() == 4:
                    tensor.data = tensor.data.to(memory_format=torch.channels_last)
        self._make_forwards()
        self.buffers = [FlatBuffers(backbone) for backbone in self.backbones]
        self._parameters = [list(backbone.parameters()) for backbone in self.backbones]
        self._requires_grad: list[list[bool]] = []  # of those, when the flat gradients were laid out
        self.nodes.broadcast([*self._parameters[0], *self.backbones[0].buffers()])
        self.load_state_dict(self.state_dict())
        self._follow_requires_grad()

    def flat_buffers(self) -> list[Tensor]:
        """All buffers of all replicas, in a few tensors."""
        return [flat for buffers in self.buffers for flat in buffers.flats()]

    def leaves(self) -> list[Tensor]:
        """The outputs that have been joined in this step, at which the loss's backward pass stops."""
        return [leaf for each in self._passes for leaf in each.leaves.values()]

    @property
    def input_names(self) -> dict[str, list[str] | None]:
        return self.backbones[0].input_names

    def __call__(self, images: Tensor, columns: Inputs | None = None) -> Tensor:
        """Pinned uint8 [B, H, W, 3] on the host -> features [B, D] on the first device."""
        return self._join(self.forward(images, columns), FEATURES)

    def forward(self, images: Tensor, columns: Inputs | None = None) -> _Pass:
        """Runs each replica on its slice of the batch. No features leave their GPU yet."""
        self._passes = [earlier for earlier in self._passes if earlier.trains]
        if not self._passes:
            self._follow_requires_grad()
        trains = torch.is_grad_enabled() and bool(self.gradients[0].parameters)
        slices = self._scatter(images, columns or {})
        if self.cuda_graphs and self.micro_batches > 1:  # graphs would keep every piece's activations
            self.compile(cuda_graphs=False)
        replay = None
        if trains and self.micro_batches > 1:  # keep no activations now, and compute each piece again in backward
            replay = Replay(self.devices, self.flat_buffers)
        pieces = [each.split(self.micro_batches) for each in slices]
        with torch.set_grad_enabled(trains), keeping_no_activations() if replay else nullcontext():
            by_piece = [self._forward(piece) for piece in zip(*pieces, strict=True)]
        outputs = [list(by_replica) for by_replica in zip(*by_piece, strict=True)]
        this_pass = _Pass(pieces, outputs, replay, trains)
        if trains or not self._passes:
            self._passes.append(this_pass)
        return this_pass

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        """The outputs of the step's forward pass by name, each joined on the first device."""
        this_pass = self._passes[0]
        names = [name for name in this_pass.outputs[0][0] if name != BEFORE_BATCH_NORM]
        return JoinedOutputs(names, lambda name: self._join(this_pass, name))

    def before_neck(self) -> Tensor:
        """The step's features [B, D] before the neck, where a triplet term takes them."""
        return self.outputs[BEFORE_NECK]

    def backward(self) -> None:
        """Carries the features' gradient on through every replica."""
        for each in self._passes:
            if each.after_batch_norm is not None and each.leaves[FEATURES].grad is not None:
                with torch.autograd.set_multithreading_enabled(False):  # waking a GPU's thread would take longer
                    each.after_batch_norm.backward(each.leaves[FEATURES].grad)
        if self.nodes.count > 1:  # every node has computed the same for the neck, and for any term on the weights
            for parameter in self.parameters():
                if parameter.grad is not None:
                    parameter.grad /= self.nodes.count
        # Each GPU's autograd thread runs its replica. But PyTorch can't compile or record graphs on several at once.
        with torch.autograd.set_multithreading_enabled(not self.compiled):
            for each in self._passes:
                self._backward(each)
        for parameter in self._frozen:
            parameter.grad = None  # one that was unfrozen during this step waits for the next

    def sum_gradients(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Gives every replica the sum of all gradients, which travel as `dtype`. Returns the norm of that sum."""
        if not self.gradients[0].parameters:
            return torch.zeros((), device=self.devices[0])
        has_grad = ([p.grad is not None for p in gradient.parameters] for gradient in self.gradients)
        is_used = self.nodes.any([any(by_replica) for by_replica in zip(*has_grad, strict=True)])
        for gradient in self.gradients:
            gradient.collect(is_used)
        norms = []
        for flats in zip(*(gradient.flats for gradient in self.gradients), strict=True):  # of one dtype
            if dtype.itemsize == 2 < flats[0].itemsize and len(flats) * self.nodes.count > 1:
                all_reduce_in_16_bits(flats, dtype, self.nodes.all_reduce)
            else:
                self.nodes.all_reduce(flats)
            norms.append(torch.linalg.vector_norm(flats[0].float()))
        return reduce(torch.hypot, norms)

    def zero_grad(self) -> None:
        """Drop the last batch, its autograd graph and its gradients."""
        self._passes = []
        for parameter in self.parameters():
            parameter.grad = None  # autograd then hands over new tensors; adding into old ones is slower
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()  # the next replays may overwrite that batch's outputs

    def parameters(self) -> list[nn.Parameter]:
        """Of all replicas."""
        return [parameter for parameters in self._parameters for parameter in parameters]

    def requires_grad_(self, requires_grad: bool = True) -> "Replicas":
        for backbone in self.backbones:
            backbone.requires_grad_(requires_grad)
        return self

    def compile(self, cuda_graphs: bool = True) -> None:
        """Compiles the step's passes. `embed` stays eager, or each batch size of validation would be compiled."""
        self.compiled, self.cuda_graphs = True, cuda_graphs and self.devices[0].type == "cuda"
        self._make_forwards()

    def freeze_body(self, frozen: bool) -> None:
        """A frozen pretrained body gets no gradient, and runs in evaluation mode. Thawed, it is as it was before."""
        if frozen and self._before_freezing is None:
            bodies = [backbone.pretrained_body() for backbone in self.backbones]
            modes = [(layer, "training", layer.training) for body in bodies for layer in body.modules()]
            self._before_freezing = [
                *modes,
                *((p, "requires_grad", p.requires_grad) for b in bodies for p in b.parameters()),
            ]
            for body in bodies:
                body.requires_grad_(False).eval()
        elif not frozen and self._before_freezing is not None:
            for owner, name, value in self._before_freezing:
                setattr(owner, name, value)
            self._before_freezing = None

    def train(self, mode: bool = True) -> "Replicas":
        for backbone in self.backbones:
            backbone.train(mode)
            for layer in backbone.modules():
                if self.freeze_bn and isinstance(layer, BATCH_NORMS):
                    layer.eval()
        return self

    def eval(self) -> "Replicas":
        return self.train(False)

    @torch.no_grad()
    def embed(self, images: Tensor, mirror: bool, columns: Inputs | None = None) -> list[Tensor]:
        """Each replica's features on its device, with those of the mirror images added if `mirror`."""
        features, views, slices = [], 2 if mirror else 1, self._scatter(images, columns or {}, upload)
        for backbone, (pixels, inputs) in zip(self.backbones, slices, strict=True):
            if not len(pixels):
                continue
            if mirror:
                pixels, inputs = torch.cat([pixels, pixels.flip(2)]), {t: c.repeat(2) for t, c in inputs.items()}
            count = views if pixels.is_cuda else math.ceil(len(pixels) / images_at_once(*pixels.shape[1:3]))
            with nullcontext() if pixels.is_cuda else OneDnn():
                pieces = Slice(pixels, inputs).split(count)
                rows = [features_of(backbone, backbone.normalize(each.pixels), each.inputs) for each in pieces]
            features.append(torch.cat(rows).float().unflatten(0, (views, -1)).sum(0))
        return features

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Evaluation mode with the mean of all replicas' statistics. Afterwards each is as it was."""
        before = Snapshot(self.flat_buffers)
        try:
            if self.backbones[0].training and not self.freeze_bn:  # a mean would round frozen ones
                statistics = [buffers.statistics() for buffers in self.buffers]  # [replica][dtype]
                for group in zip(*statistics, strict=True):
                    if group[0].is_floating_point():
                        self.nodes.all_reduce(group)
                        for total in group:
                            total /= len(self.devices) * self.nodes.count
                for buffers, means in zip(self.buffers, statistics, strict=True):
                    buffers.load_statistics(means)
            with evaluating(self.backbones):
                yield
        finally:
            before.restore()

    def most_micro_batches(self, batch_size: int) -> int:
        """The most pieces that a replica's slice can be cut into. BatchNorm needs two images in each."""
        trains_batch_norm = any(isinstance(m, BATCH_NORMS) and m.training for m in self.backbones[0].modules())
        return batch_size // len(self.devices) // (2 if trains_batch_norm else 1)

    def state_dict(self) -> dict[str, Tensor]:
        """The first replica's, copied to the host."""
        state = self.backbones[0].state_dict()
        return {key: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, value in state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for backbone in self.backbones:
            backbone.load_state_dict(state)

    def set_pixel_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        for backbone in self.backbones:
            backbone.set_pixel_statistics(mean, std)

    def _make_forwards(self) -> None:
        for forward in self.forwards:
            forward.remove_hooks()
        self.forwards = [
            CompiledForward(each, self.cuda_graphs, i, len(self.devices)) if self.compiled else ReplicaForward(each)
            for i, each in enumerate(self.backbones)
        ]

    def _follow_requires_grad(self) -> None:
        """Lays out the flat gradients anew when parameters have been frozen or unfrozen."""
        flags = [[p.requires_grad for p in parameters] for parameters in self._parameters]
        if flags == self._requires_grad:
            return
        if any(each != flags[0] for each in flags):
            raise UserError("the replicas differ in requires_grad: set it on all of replicas.backbones")
        self.gradients = [FlatGradient(list(compress(parameters, flags[0]))) for parameters in self._parameters]
        self._frozen = [p for p in self.parameters() if not p.requires_grad]
        self._requires_grad = flags

    def _scatter(self, images: Tensor, columns: Inputs, copy: Callable[..., Tensor] = move) -> list[Slice]:
        inputs = {}
        for title in self.backbones[0].inputs:
            inputs[title] = columns[title]
            if len(inputs[title]) > len(images):  # in compute_loss they are all nodes', and the images this node's
                mine = self.nodes.mine(self.batch_size)
                inputs[title] = inputs[title][mine.start : mine.stop]
        return [
            Slice(copy(each.pixels, device), {title: copy(column, device) for title, column in each.inputs.items()})
            for each, device in zip(Slice(images, inputs).split(len(self.devices)), self.devices, strict=True)
        ]

    def _forward(self, slices: Sequence[Slice]) -> list[Outputs]:
        return [forward(*each) for forward, each in zip(self.forwards, slices, strict=True)]

    def _join(self, of: _Pass, name: str) -> Tensor:
        """That output for the whole batch, on the first GPU, and detached from the replicas."""
        if name not in of.leaves:
            pieces = [output for by_piece in of.outputs for output in by_piece]
            is_cut = len(pieces) * self.nodes.count > 1
            if name == FEATURES and is_cut and all(BEFORE_BATCH_NORM in output for output in pieces):
                of.after_batch_norm = self._batch_norm_on_the_whole_batch(of)
                rows = of.after_batch_norm.detach()
            else:
                rows = torch.cat([move(output[name].detach(), self.devices[0]) for output in pieces])
                rows = self.nodes.gather(rows, self.batch_size)
            of.leaves[name] = rows.requires_grad_(of.trains and rows.is_floating_point())
        return of.leaves[name]

    def _batch_norm_on_the_whole_batch(self, of: _Pass) -> Tensor:
        """Applies the neck's BatchNorm again, because a slice's statistics cost accuracy. Its buffers stay."""
        layer, rows = self.forwards[0].batch_norm, self._join(of, BEFORE_BATCH_NORM)
        assert layer is not None
        with torch.set_grad_enabled(of.trains):
            weight, bias = (None if each is None else each.to(rows.dtype) for each in (layer.weight, layer.bias))
            return F.batch_norm(rows, None, None, weight, bias, training=True, eps=layer.eps)

    def _backward(self, of: _Pass) -> None:
        """Sends each replica its rows of the leaves' gradients, and runs its backward pass from those."""
        sizes = [sum(len(piece.pixels) for piece in pieces) for pieces in of.pieces]
        first_row = self.nodes.mine(self.batch_size).start
        my_rows = slice(first_row, first_row + sum(sizes))
        gradients = {
            name: [
                move(rows, device).tensor_split(len(of.pieces[0]))
                for rows, device in zip(leaf.grad[my_rows].split(sizes), self.devices, strict=True)
            ]
            for name, leaf in of.leaves.items()
            if leaf.grad is not None and (name != FEATURES or of.after_batch_norm is None)
        }  # [output][replica][micro-batch]

        def through(outputs: Sequence[Outputs], piece: int) -> None:
            roots = [
                (output[name], gradients[name][replica][piece])
                for replica, output in enumerate(outputs)
                for name in output
                if name in gradients and output[name].requires_grad  # before the neck of a frozen body, it doesn't
            ]
            if roots:
                # A CUDA graph that was recorded without `retain_graph` could not serve a side loss that starts later.
                tensors, their_gradients = zip(*roots, strict=True)
                torch.autograd.backward(tensors, their_gradients, retain_graph=self.cuda_graphs)

        if not gradients:
            return
        if of.replay is None:
            through([by_piece[0] for by_piece in of.outputs], 0)
        else:
            with of.replay.rewound():
                for piece, slices in enumerate(zip(*of.pieces, strict=True)):
                    with of.replay.autocast:
                        outputs = self._forward(slices)
                    through(outputs, piece)
