"""A step in the way of InsightFace's arcface_torch: eager, channels first, and with dense logits.

Each device has a process, with DistributedDataParallel for the backbone and a shard of the head. The settings are those
of recipes/face.toml.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from models import Backbone

from .contenders import DECAY, LR, MOMENTUM, SCALE
from .measure import Step

MARGIN, CLIP = 0.5, 5.0


class GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        dist.all_reduce(total := gradients[0].clone())
        return total.chunk(dist.get_world_size())[dist.get_rank()] * dist.get_world_size()  # DDP takes the mean


class ShardedCrossEntropy(torch.autograd.Function):
    """Of this process's logits [B, classes], where `column` [B, 1] is the target's if `is_here`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, column: Tensor, is_here: Tensor) -> Tensor:
        dist.all_reduce(maximum := logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
        probabilities = (logits - maximum).exp_()
        dist.all_reduce(total := probabilities.sum(1, keepdim=True))
        probabilities /= total
        dist.all_reduce(of_target := probabilities.gather(1, column) * is_here)
        ctx.save_for_backward(probabilities, column, is_here)
        return -of_target.clamp(min=1e-30).log().mean()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        probabilities, column, is_here = ctx.saved_tensors
        return probabilities.scatter_add_(1, column, -is_here).mul_(gradients[0] / len(column)), None, None


def one_process(
    body: Backbone, images: Tensor, labels: Tensor, classes: int, gpus: int, device: torch.device, dtype: torch.dtype
) -> Step:
    """`images` and `labels` are the whole batch. A process that stands alone for several repeats its own rows."""
    rank, copies, shard = dist.get_rank(), gpus // dist.get_world_size(), classes // gpus
    model = nn.parallel.DistributedDataParallel(body.to(device), broadcast_buffers=False, gradient_as_bucket_view=True)
    # Alone, it would be charged for gloo's copies through the host, which NCCL does not make.
    model.register_comm_hook(None, fp16_compress_hook if dist.get_world_size() > 1 else noop_hook)
    weight = torch.empty(shard, 512, device=device).normal_(0, 0.01).requires_grad_()
    optimizer = torch.optim.SGD([*body.parameters(), weight], LR, MOMENTUM, weight_decay=DECAY)
    scaler = torch.amp.GradScaler(device.type, growth_interval=100, enabled=dtype == torch.float16)
    pixels, mine = (each.chunk(gpus)[rank].to(device) for each in (images, labels))
    pixels = body.normalize(pixels).contiguous()  # its loader does this, and the upload, beside the step

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            features, column = GatherRows.apply(model(pixels).float()), GatherRows.apply(mine)
            if copies > 1:
                features, column = features.repeat(copies, 1), column.repeat(copies)
            cos = F.linear(F.normalize(features), F.normalize(weight)).float().clamp(-1, 1)  # [B, shard]
        column = column[:, None] - rank * shard
        is_here, column = (column % shard == column).float(), column % shard
        with torch.no_grad():  # as there, autograd does not see the margin
            target = cos.gather(1, column)
            cos.scatter_(1, column, (target.acos() + MARGIN * is_here).cos())
        scaler.scale(ShardedCrossEntropy.apply(SCALE * cos, column, is_here)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(body.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()

    return step
