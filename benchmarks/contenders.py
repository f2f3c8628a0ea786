"""One training step of a head (forward, backward, SGD with momentum), done in several ways."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from heads import HeadSGD, ShardedHead
from heads.tiled.tiles import WORKSPACE_MIB

from .measure import Step

SCALE, MARGIN, LR, MOMENTUM, DECAY = 64.0, 0.4, 0.1, 0.9, 5e-4


@dataclass
class Problem:
    classes: int
    batch_size: int
    feature_dim: int
    devices: list[torch.device]  # only our head uses more than the first
    dtype: torch.dtype
    loss: str  # ours; the others compute CosFace, except that `plain` also knows UniFace
    sample_rate: float
    workspace_mib: float | None  # None is train.py's default

    def weights(self) -> Tensor:
        return torch.empty(self.classes, self.feature_dim, device=self.devices[0]).normal_(0, 0.01)

    def step(self, loss_of: Callable[[Tensor, Tensor], Tensor], optimizer: torch.optim.Optimizer) -> Step:
        features = torch.randn(self.batch_size, self.feature_dim, device=self.devices[0], requires_grad=True)
        labels = torch.empty(self.batch_size, dtype=torch.long, device=features.device)

        def step() -> None:
            with torch.autocast(features.device.type, self.dtype, enabled=self.dtype != torch.float32):
                loss = loss_of(features, labels.random_(self.classes))  # new labels: nothing is ever learnt
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            features.grad = None

        return step


def sgd(*parameters: Tensor) -> torch.optim.SGD:
    return torch.optim.SGD(parameters, LR, MOMENTUM, weight_decay=DECAY)


def margin_cross_entropy(cos: Tensor, labels: Tensor) -> Tensor:
    margins = torch.full((len(labels), 1), -MARGIN, dtype=cos.dtype, device=cos.device)
    return F.cross_entropy(SCALE * cos.scatter_add(1, labels[:, None], margins), labels)


def cosface(features: Tensor, weights: Tensor, labels: Tensor) -> Tensor:
    return margin_cross_entropy(F.linear(F.normalize(features), F.normalize(weights)), labels)


def uniface(features: Tensor, weights: Tensor, labels: Tensor, bias: Tensor) -> Tensor:
    logits = SCALE * F.linear(F.normalize(features), F.normalize(weights)) - bias
    own = logits.gather(1, labels[:, None])[:, 0]
    return (F.softplus(SCALE * MARGIN - own) + F.softplus(logits).sum(1) - F.softplus(own)).mean()


def ours(problem: Problem, compiled: bool = False, stored: torch.dtype = torch.float32) -> Step:
    """`stored` is the type of the centres and their momentum."""
    head = ShardedHead(
        problem.feature_dim, problem.classes, problem.devices, loss=problem.loss, sample_rate=problem.sample_rate,
        workspace_mib=problem.workspace_mib or WORKSPACE_MIB, center_dtype=stored,
    )  # fmt: skip
    if compiled:
        head.compile()
    if problem.workspace_mib is None:  # as train.py does
        head.use_spare_memory()
    optimizer = HeadSGD(head, LR, MOMENTUM, DECAY, momentum_dtype=stored)
    return problem.step(lambda features, labels: head(features, labels).loss, optimizer)


def sampled_rows(problem: Problem, labels: Tensor) -> Tensor:
    scores = torch.rand(problem.classes, device=labels.device).index_fill_(0, labels, 2.0)
    return scores.topk(round(problem.sample_rate * problem.classes)).indices.sort().values


def plain(problem: Problem, compiled: bool = False) -> Step:
    """Sampling indexes the weights, so the gradient and the update still cover every row."""
    weights = problem.weights().requires_grad_()
    bias = weights.new_tensor(math.log(10 * problem.sample_rate * problem.classes), requires_grad=True)
    loss = partial(uniface, bias=bias) if problem.loss == "uniface" else cosface
    loss = torch.compile(loss) if compiled else loss

    def loss_of(features: Tensor, labels: Tensor) -> Tensor:
        if problem.sample_rate == 1:
            return loss(features, weights, labels)
        rows = sampled_rows(problem, labels)
        return loss(features, weights[rows], torch.searchsorted(rows, labels))

    return problem.step(loss_of, sgd(weights, bias))


def swapped_rows(problem: Problem) -> Step:
    """The best that plain operators can sample: the rows and their momentum are swapped into SGD by hand."""
    weights, size = problem.weights(), round(problem.sample_rate * problem.classes)
    momentum, sample = torch.zeros_like(weights), weights[:size].clone().requires_grad_()
    optimizer, rows = sgd(sample), torch.empty(size, dtype=torch.long, device=weights.device)

    def loss_of(features: Tensor, labels: Tensor) -> Tensor:
        rows.copy_(sampled_rows(problem, labels))
        sample.data, optimizer.state[sample]["momentum_buffer"] = weights[rows], momentum[rows]
        return cosface(features, sample, torch.searchsorted(rows, labels))

    sampled_step = problem.step(loss_of, optimizer)

    def step() -> None:
        sampled_step()
        weights[rows], momentum[rows] = sample.detach(), optimizer.state[sample]["momentum_buffer"]

    return step


def metric_learning(problem: Problem) -> Step:
    from pytorch_metric_learning.losses import CosFaceLoss

    loss = CosFaceLoss(problem.classes, problem.feature_dim, margin=MARGIN, scale=SCALE).to(problem.devices[0])
    return problem.step(loss, sgd(*loss.parameters()))


def linear_cross_entropy(problem: Problem, chunk: int) -> Step:
    """It has no place for a margin, so it is timed without one."""
    weights = problem.weights().requires_grad_()
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk, chunking_method=None)

    def loss_of(features: Tensor, labels: Tensor) -> Tensor:
        return F.linear_cross_entropy(SCALE * F.normalize(features), F.normalize(weights), labels, options=options)

    return problem.step(loss_of, sgd(weights))


def bare_products(problem: Problem) -> Step:
    """The three matrix products alone, in tiles and into buffers that exist already: the floor."""
    device, dtype = problem.devices[0], problem.dtype
    weights = problem.weights()[: round(problem.sample_rate * problem.classes)].to(dtype)
    tiles = weights.split(65536 if device.type == "cuda" else 2048)
    features = torch.randn(problem.batch_size, problem.feature_dim, device=device, dtype=dtype)
    logits = features.new_empty(len(tiles[0]), len(features))
    feature_gradient, weight_gradient = torch.empty_like(features), torch.empty_like(tiles[0])

    def step() -> None:
        for tile in tiles:
            tile_logits = torch.mm(tile, features.T, out=logits[: len(tile)])
            torch.mm(tile_logits.T, tile, out=feature_gradient)
            torch.mm(tile_logits, features, out=weight_gradient[: len(tile)])

    return step


# Each name has its variants, of which the fastest counts, and the peak to expect in copies of the weights.
CONTENDERS: dict[str, tuple[list[Callable[[Problem], Step]], float]] = {
    "shardhead": ([ours], 2.2),
    "shardhead-compiled": ([partial(ours, compiled=True)], 2.2),
    "shardhead-compiled-bf16": ([partial(ours, compiled=True, stored=torch.bfloat16)], 1.2),
    "bare-products": ([bare_products], 1),
    "plain": ([plain], 8),
    "plain-compiled": ([partial(plain, compiled=True)], 7),
    "swapped-rows": ([swapped_rows], 8),
    "CosFaceLoss": ([metric_learning], 10),
    "linear_cross_entropy": ([partial(linear_cross_entropy, chunk=chunk) for chunk in (128, 256, 512)], 8),
}
