"""The whole idea in plain PyTorch: one process, with a backbone replica and a shard of the last layer on each GPU.

    python -m examples.in_one_file  # on all GPUs, or else on the CPU
    tensorboard --logdir runs

This computes the losses of train.py. What that adds is speed, above all a head that never builds the logits, and
what a long run needs: your own data, half precision, checkpoints and validation.
"""

import argparse
import time
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from data import builtin_training_set
from models import build_backbone

SIZE, FEATURE_DIM, SCALE, MARGIN = 32, 128, 30.0, 0.35


def to_gpu(x: Tensor, i: int | None) -> Tensor:
    """Autograd carries the gradient back along every such copy. None stands for the CPU."""
    return x if i is None else x.cuda(i, non_blocking=True)


class Model(nn.Module):
    def __init__(self, num_classes: int, gpus: list[int | None]) -> None:
        super().__init__()
        self.gpus = gpus
        self.replicas: Any = nn.ModuleList(build_backbone("tiny", FEATURE_DIM, (SIZE, SIZE)) for _ in gpus)
        for replica, i in zip(self.replicas, gpus, strict=True):
            replica.load_state_dict(self.replicas[0].state_dict())
            replica.to("cpu" if i is None else f"cuda:{i}")

        # The last layer has a centre for each class. No GPU ever holds all of it.
        shards = torch.arange(num_classes).tensor_split(len(gpus))
        self.classes = [to_gpu(classes, i) for classes, i in zip(shards, gpus, strict=True)]
        self.am_branches = nn.ParameterList()
        for classes in self.classes:
            self.am_branches.append(0.01 * torch.randn(len(classes), FEATURE_DIM, device=classes.device))

    def embed(self, images: Tensor) -> Tensor:  # uint8 [B, H, W, 3] -> [B, D] on the first GPU
        """Data parallel: each replica takes a slice of the batch."""
        slices = [to_gpu(x, i) for x, i in zip(images.tensor_split(len(self.gpus)), self.gpus, strict=True)]
        parts = [replica.body(replica.normalize(x)) for replica, x in zip(self.replicas, slices, strict=True)]
        return self.replicas[0].neck(torch.cat([to_gpu(part, self.gpus[0]) for part in parts]))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        """Model parallel: each branch takes the whole batch, and gives the logits of its own classes."""
        features = F.normalize(self.embed(images))
        copies = [(to_gpu(features, i), to_gpu(labels, i)) for i in self.gpus]  # all copies first, or GPUs take turns
        logits, target_logits = [], []
        for centers, classes, (x, y) in zip(self.am_branches, self.classes, copies, strict=True):
            cos = x @ F.normalize(centers).T  # [B, classes of this shard]
            is_target = y[:, None] == classes
            logits.append(SCALE * (cos - MARGIN * is_target))  # AM-softmax
            target_logits.append((logits[-1] * is_target).sum(1))  # [B], 0 where another shard has the class
        return self.cross_entropy(logits, target_logits)

    def cross_entropy(self, logits: list[Tensor], target_logits: list[Tensor]) -> Tensor:
        """The hand-written reduction. The logits stay where they are, and only vectors [B] cross between GPUs."""

        def gather(vectors: list[Tensor]) -> Tensor:  # [shards, B] on the first GPU
            return torch.stack([to_gpu(vector, self.gpus[0]) for vector in vectors])

        maximum = gather([z.detach().amax(1) for z in logits]).amax(0)  # subtracted, so that exp can't overflow
        maxima = [to_gpu(maximum, i) for i in self.gpus]
        sum_of_exps = gather([(z - m[:, None]).exp().sum(1) for z, m in zip(logits, maxima, strict=True)]).sum(0)
        return (maximum + sum_of_exps.log() - gather(target_logits).sum(0)).mean()

    def sum_gradients(self) -> None:
        """Every replica gets the sum, so they stay equal. A branch's gradient is complete already."""
        for copies in zip(*(replica.parameters() for replica in self.replicas), strict=True):
            total = torch.stack([to_gpu(copy.grad, self.gpus[0]) for copy in copies if copy.grad is not None]).sum(0)
            for copy, i in zip(copies, self.gpus, strict=True):
                copy.grad = to_gpu(total, i).clone()


def train_step(model: Model, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = model(images, labels)
    loss.backward()
    model.sum_gradients()
    optimizer.step()
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    all_gpus = ",".join(map(str, range(torch.cuda.device_count())))
    parser.add_argument("--gpus", default=all_gpus or "cpu,cpu", help="such as 0,1,2,3, or cpu,cpu")
    parser.add_argument("--num_classes", type=int, default=500)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--max_steps", type=int, default=300)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--out_dir", default=time.strftime("runs/%Y%m%d-%H%M%S"))
    args = parser.parse_args()

    torch.manual_seed(0)
    data = builtin_training_set(args.num_classes)  # made-up identities, which need no download
    model = Model(args.num_classes, [None if name == "cpu" else int(name) for name in args.gpus.split(",")])
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=0.05)

    with SummaryWriter(args.out_dir) as writer:
        for step in range(1, args.max_steps + 1):
            indices = torch.randint(len(data.labels), (args.batch_size,)).tolist()
            images = np.stack([np.asarray(data.images.load(index).resize((SIZE, SIZE))) for index in indices])
            loss = train_step(model, optimizer, torch.from_numpy(images), torch.from_numpy(data.labels[indices]))
            if step % 20 == 0 or step == args.max_steps:  # reading a value waits for the GPUs
                writer.add_scalar("train/loss", loss.item(), step)
                print(f"step {step}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
