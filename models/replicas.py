"""One copy of the backbone pinned to each GPU, all fed by this one process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heads.links import Nodes, move
from heads.snapshot import Snapshot
from utils.errors import UserError

from .backbone import Backbone
from .compiled import CompiledReplica
from .flat import FlatBuffers, FlatGradient, all_reduce_in_16_bits
from .outputs import BEFORE_NECK, FEATURES, Inputs, JoinedOutputs, Outputs, PixelsToOutputs, Slice, features_of
from .replay import Replay, keeping_modes, keeping_no_activations

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass
class _Pass:
    """A batch that has gone forward, and waits for its gradient."""

    pieces: list[list[Slice]]  # [replica][micro-batch]
    outputs: list[list[Outputs]]  # [replica][micro-batch]
    replay: Replay | None  # with micro-batches
    trains: bool
    leaves: Outputs = field(default_factory=dict)  # the whole batch's, as the loss gets them
    after_neck: Tensor | None = None  # the features with their way back to `leaves`, if the neck ran on the whole batch


class Replicas:
    """A step is `zero_grad()`, `features = replicas(images)`, `loss.backward()`, `backward()`, `sum_gradients()`.

    The features are a leaf, so `loss.backward()` stops at them. That lets `backward` issue every copy
    before any compute, and lets a batch run in `micro_batches` pieces while the loss sees it whole.
    A BatchNorm neck sees it whole too. The body's BatchNorm sees one piece of one replica's slice at a time.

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
        self.forwards: list[PixelsToOutputs] = []
        self.compiled = self.cuda_graphs = False
        self.gradients: list[FlatGradient] = []
        self._passes: list[_Pass] = []
        self._thawed: list[tuple[object, str, bool]] | None = None
        self.prepare()
        self.train()

    def prepare(self) -> None:
        """Put each replica on its GPU with the first one's weights. Call it again after changing their layers."""
        if len({tuple(backbone.state_dict()) for backbone in self.backbones}) > 1:
            raise UserError("the replicas have different layers: make each change to all of replicas.backbones")
        for backbone, device in zip(self.backbones, self.devices, strict=True):
            backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._make_forwards()
        self.buffers = [FlatBuffers(backbone) for backbone in self.backbones]
        self._parameters = [list(backbone.parameters()) for backbone in self.backbones]
        self._requires_grad: list[list[bool]] = []  # of those, as the flat gradients have it
        self.load_state_dict(self.state_dict())
        self._follow_requires_grad()

    @property
    def statistics(self) -> list[list[Tensor]]:
        """Each replica's buffers that a checkpoint holds, as one tensor for each dtype."""
        return [buffers.statistics() for buffers in self.buffers]

    @property
    def input_names(self) -> dict[str, list[str] | None]:
        return self.backbones[0].input_names

    def __call__(self, images: Tensor, columns: Inputs | None = None) -> Tensor:
        """Pinned uint8 [B, H, W, 3] on the host -> features [B, D] on the first device."""
        return self._leaf(self.forward(images, columns), FEATURES)

    def forward(self, images: Tensor, columns: Inputs | None = None) -> _Pass:
        """The first half of a call: each replica embeds its slice, and no features leave their GPU."""
        self._passes = [earlier for earlier in self._passes if earlier.trains]
        if not self._passes:
            self._follow_requires_grad()
        trains = torch.is_grad_enabled() and bool(self.gradients[0].parameters)
        slices = self._scatter(images, columns or {})
        if self.cuda_graphs and self.micro_batches > 1:  # graphs would keep every piece's activations
            self.compile(cuda_graphs=False)
        replay = None
        if trains and self.micro_batches > 1:  # keep no activations now, and compute each piece again in backward
            replay = Replay(self.devices, self.buffers)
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
        """The second half: the step's outputs by name, each joined on the first device."""
        this_pass = self._passes[0]
        return JoinedOutputs(list(this_pass.outputs[0][0]), lambda name: self._leaf(this_pass, name))

    def before_neck(self) -> Tensor:
        """The step's features [B, D] before the neck, where a triplet term takes them."""
        return self.outputs[BEFORE_NECK]

    def backward(self) -> None:
        """Carry the features' gradient on through every replica, and into its flat gradient."""
        for each in self._passes:
            if each.after_neck is not None and each.leaves[FEATURES].grad is not None:
                with torch.autograd.set_multithreading_enabled(False):  # waking a GPU's thread would take longer
                    each.after_neck.backward(each.leaves[FEATURES].grad)
        if self.nodes.count > 1:  # every node has computed the same for the neck, and for any term on the weights
            for parameter in self.parameters():
                if parameter.grad is not None:
                    parameter.grad /= self.nodes.count
        # Each GPU's autograd thread runs its replica. But PyTorch can't compile or record graphs on several at once.
        with torch.autograd.set_multithreading_enabled(not self.compiled):
            for each in self._passes:
                self._backward(each)
        for gradient in self.gradients:
            gradient.collect()
        for parameter in self._frozen:
            parameter.grad = None  # one that was unfrozen during this step waits for the next

    def sum_gradients(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Give every replica the sum of all gradients, and return it, flat, on the first device."""
        flats = [gradient.flat for gradient in self.gradients]
        if len(flats[0]) and dtype.itemsize == 2 and len(flats) * self.nodes.count > 1:
            all_reduce_in_16_bits(flats, dtype, self.nodes.all_reduce)
        elif len(flats[0]):
            self.nodes.all_reduce(flats)
        return flats[0]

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
        """`embed` stays eager, because validation's other batch sizes would each be compiled too."""
        self.compiled, self.cuda_graphs = True, cuda_graphs and self.devices[0].type == "cuda"
        self._make_forwards()

    def freeze_body(self, frozen: bool) -> None:
        """A frozen pretrained body gets no gradient, and runs in evaluation mode. Thawed, it is as it was before."""
        if frozen and self._thawed is None:
            bodies = [backbone.pretrained_body() for backbone in self.backbones]
            modes = [(layer, "training", layer.training) for body in bodies for layer in body.modules()]
            self._thawed = [*modes, *((p, "requires_grad", p.requires_grad) for b in bodies for p in b.parameters())]
            for body in bodies:
                body.requires_grad_(False).eval()
        elif not frozen and self._thawed is not None:
            for owner, name, value in self._thawed:
                setattr(owner, name, value)
            self._thawed = None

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
    def embed(self, images: Tensor, mirror: bool, columns: Inputs | None = None) -> Tensor:
        """Features [B, D] on the host, with those of the mirror images added if `mirror`."""
        features = []
        for backbone, (pixels, inputs) in zip(self.backbones, self._scatter(images, columns or {}), strict=True):
            if len(pixels):
                views = [pixels, pixels.flip(2)] if mirror else [pixels]
                by_view = [features_of(backbone, backbone.normalize(view), inputs) for view in views]
                features.append(torch.stack(by_view).sum(0))
        return torch.cat([move(rows, torch.device("cpu")) for rows in features])

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Evaluation mode with the mean of all replicas' statistics. Afterwards each is as it was."""
        groups = [group for group in zip(*self.statistics, strict=True) if group[0].is_floating_point()]
        before = Snapshot([flat for group in groups for flat in group])
        try:
            if groups and self.backbones[0].training and not self.freeze_bn:  # a mean would round frozen ones
                counts = [torch.ones(1, device=device) for device in self.devices]  # other nodes' count too
                for group in [counts, *groups]:
                    self.nodes.all_reduce(group)
                for group in groups:
                    for flat, count in zip(group, counts, strict=True):
                        flat /= count
            with keeping_modes(self.backbones):
                self.eval()
                yield
        finally:
            before.restore()

    def most_micro_batches(self, batch_size: int) -> int:
        """BatchNorm needs two images to train on."""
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
            forward.close()
        self.forwards = [
            CompiledReplica(each, self.cuda_graphs, i, len(self.devices)) if self.compiled else PixelsToOutputs(each)
            for i, each in enumerate(self.backbones)
        ]

    def _follow_requires_grad(self) -> None:
        """Lay out the flat gradients anew when parameters have been frozen or unfrozen."""
        flags = [[p.requires_grad for p in parameters] for parameters in self._parameters]
        if flags == self._requires_grad:
            return
        if any(each != flags[0] for each in flags):
            raise UserError("the replicas differ in requires_grad: set it on all of replicas.backbones")
        trainable = [list(compress(parameters, flags[0])) for parameters in self._parameters]
        if [list(map(id, each)) for each in trainable] != [list(map(id, g.parameters)) for g in self.gradients]:
            self.gradients = [FlatGradient(*each) for each in zip(trainable, self.devices, strict=True)]
        self._frozen = [p for p in self.parameters() if not p.requires_grad]
        self._requires_grad = flags

    def _scatter(self, images: Tensor, columns: Inputs) -> list[Slice]:
        inputs = {}
        for title in self.backbones[0].inputs:
            if title not in columns:
                raise UserError(f"a network takes the input {title!r}: call it on batch.images and batch.columns")
            inputs[title] = columns[title]
            if len(inputs[title]) > len(images):  # in compute_loss they are all nodes', and the images this node's
                mine = self.nodes.mine(self.batch_size)
                inputs[title] = inputs[title][mine.start : mine.stop]
        return [
            Slice(move(each.pixels, device), {title: move(column, device) for title, column in each.inputs.items()})
            for each, device in zip(Slice(images, inputs).split(len(self.devices)), self.devices, strict=True)
        ]

    def _forward(self, slices: Sequence[Slice]) -> list[Outputs]:
        return [forward(*each) for forward, each in zip(self.forwards, slices, strict=True)]

    def _leaf(self, of: _Pass, name: str) -> Tensor:
        if name not in of.leaves:
            parts = [output[name] for by_piece in of.outputs for output in by_piece]
            is_cut = len(self.devices) * self.micro_batches * self.nodes.count > 1
            if name == FEATURES and is_cut and all(getattr(part, "from_batch_norm", False) for part in parts):
                of.after_neck = self._neck_on_the_whole_batch(of)
                rows = of.after_neck.detach()
            else:
                rows = torch.cat([move(part.detach(), self.devices[0]) for part in parts])
                rows = self.nodes.gather(rows, self.batch_size)
            of.leaves[name] = rows.requires_grad_(of.trains and rows.is_floating_point())
            rows.stands_for = self.gradients[0].parameters[:1]  # type: ignore[attr-defined]  # see require_added
        return of.leaves[name]

    def _neck_on_the_whole_batch(self, of: _Pass) -> Tensor:
        """The statistics of a few images cost much accuracy here. Each replica has updated its running ones itself."""
        neck: Any = self.backbones[0].neck
        with torch.set_grad_enabled(of.trains):
            return F.batch_norm(self._leaf(of, BEFORE_NECK), None, None, neck.weight, neck.bias, True, eps=neck.eps)

    def _backward(self, of: _Pass) -> None:
        sizes = [sum(len(piece.pixels) for piece in pieces) for pieces in of.pieces]
        first_row = self.nodes.mine(self.batch_size).start
        my_rows = slice(first_row, first_row + sum(sizes))
        gradients = {
            name: [
                move(rows, device).tensor_split(len(of.pieces[0]))
                for rows, device in zip(leaf.grad[my_rows].split(sizes), self.devices, strict=True)
            ]
            for name, leaf in of.leaves.items()
            if leaf.grad is not None and (name != FEATURES or of.after_neck is None)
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
