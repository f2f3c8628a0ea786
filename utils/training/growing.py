"""--keep_centers: a new run starts from the centres of an earlier one, for the identities that it knows."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import data
from data.identities import match
from heads import ShardedHead
from heads.links import move
from models import Replicas
from models.outputs import after_the_neck
from utils.checkpoint.trained import SavedCenters, read_centers
from utils.datasets import Datasets
from utils.errors import UserError
from utils.evaluation.embedding import Embedder, to_unit_length
from utils.messages import warn
from utils.options import Options


@torch.no_grad()
def keep_centers(
    head: ShardedHead, replicas: Replicas, datasets: Datasets, options: Options, workers: data.Workers
) -> None:
    source, train = Path(options.pretrained or ""), datasets.train
    saved = read_centers(source)
    for name in ("feature_dim", "sub_centers"):
        if getattr(saved, name) != getattr(options, name):
            raise UserError(f"--keep_centers: {source} has --{name} {getattr(saved, name)}: pass that too")
    old_class = _match(saved, datasets, options)  # [C], and -1 for a new class
    kept, is_new = np.flatnonzero(old_class >= 0), old_class < 0
    dropped = len(saved.names) - len(np.unique(old_class[kept]))
    print(f"centres:    {len(kept):,} kept from {source}, {is_new.sum():,} new and {dropped:,} dropped", flush=True)

    if not len(kept):
        sides = f"its first class is {saved.names[0]!r}, and the data's {str(train.class_names[0])!r}"
        cause = "none shares an image with it, or a name that is more than a number"
        way_out = "keep some of its images in the data, or pass --shared_names same"
        warn(f"--keep_centers knows no class of {source} ({sides}): {cause}; {way_out}")

    k, kept = head.sub_centers, kept[np.argsort(old_class[kept])]
    new_rows, old_rows = ((classes[:, None] * k + np.arange(k)).ravel() for classes in (kept, old_class[kept]))
    total_norm, count = 0.0, 0
    for first, rows in saved.pieces():
        if not rows.isfinite().all():
            raise UserError(f"--keep_centers: some centres of {source} are NaN or inf: name an earlier checkpoint")
        total_norm, count = total_norm + float(rows.float().norm(dim=1).sum()), count + len(rows)
        here = slice(*np.searchsorted(old_rows, [first, first + len(rows)]))
        _set_rows(head, new_rows[here], rows[old_rows[here] - first])
    if saved.margin_state and saved.margin_state["loss"] == options.loss and not head.margin.uses_class_sizes:
        head.margin.load_state_dict(saved.margin_state["state"], strict=False)

    is_new[: head.am_branches[0].classes.start] = is_new[head.am_branches[-1].classes.stop :] = False  # other nodes'
    with replicas.averaged(), after_the_neck(replicas.backbones):
        means = _mean_features(replicas, train, is_new, options, workers)
    has_images = means.any(1).numpy()
    classes, means = np.flatnonzero(is_new)[has_images], F.normalize(means[has_images]).repeat_interleave(k, 0)
    if k > 1:  # equal sub-centres would never part
        means = F.normalize(means + 0.1 * F.normalize(torch.randn(means.shape, generator=torch.Generator())))
    # As long as the others, because a centre's length sets how fast it turns.
    _set_rows(head, (classes[:, None] * k + np.arange(k)).ravel(), means * (total_norm / count))


def _match(saved: SavedCenters, datasets: Datasets, options: Options) -> np.ndarray:
    """[C] each class's number in the earlier run, or -1."""
    if saved.is_insightface:
        return _match_numbers(saved, list(map(str, datasets.train.class_names)), options)
    known = datasets.earlier.trained[-1]
    same = match(datasets.unflipped, known, options.shared_names)
    copies = np.arange(len(datasets.train.class_names) // len(same))[:, None]  # four with --flipped_classes
    old_class = same + copies * len(known.names)
    return np.where((same >= 0) & (old_class < len(saved.names)), old_class, -1).ravel()


def _match_numbers(saved: SavedCenters, names: list[str], options: Options) -> np.ndarray:
    """InsightFace's classes are the numbers of the first set."""
    prefix = names[0].rpartition("/")[0] + "/" if len(options.data_paths) > 1 else ""
    labels = (name.removeprefix(prefix) if name.startswith(prefix) else "" for name in names)
    old_class = np.array([int(label) if label.isdecimal() and len(label) < 12 else -1 for label in labels])
    if not 0 <= old_class.max() < len(saved.names):
        found = f"labels up to {old_class.max():,}" if old_class.max() >= 0 else "no numbers as labels"
        raise UserError(
            f"--keep_centers: {options.pretrained} has {len(saved.names):,} centres, "
            f"but {options.data_paths[0]} has {found}, so the head is short of rows or of another set: "
            "name the set that it was trained on first, and new identities as a second set"
        )
    return old_class


def _set_rows(head: ShardedHead, indices: np.ndarray, rows: Tensor) -> None:
    """`indices` count the whole head's rows. Those of other nodes are left out."""
    for branch in head.am_branches:
        local = indices - branch.classes.start * head.sub_centers
        here = np.flatnonzero((local >= 0) & (local < len(branch.weight)))
        for part in np.array_split(here, len(here) // 16384 + 1):  # the GPU has little room beside its shard
            values = move(rows[part].to(branch.weight.dtype), branch.device)
            branch.weight.index_copy_(0, move(torch.from_numpy(local[part]), branch.device), values)


def _mean_features(
    replicas: Replicas, train: data.Labelled, is_new: np.ndarray, options: Options, workers: data.Workers
) -> Tensor:
    """[new classes, D] the sum of each one's unit features, which points where their mean does."""
    batch_size = max(1, options.batch_size // options.micro_batches)
    embedder = Embedder(replicas, options.size, options.mirror, batch_size, workers)
    if is_new.any() and embedder.feature_dim != options.feature_dim:
        cause = f"these have {embedder.feature_dim} features, and a centre {options.feature_dim}"
        raise UserError(f"--keep_centers starts a new class from its embeddings, but {cause}: drop the flag")
    row_of_class = torch.from_numpy(np.cumsum(is_new) - 1)
    sums = torch.zeros(int(is_new.sum()), options.feature_dim)
    damaged = data.DamagedImages("trained on", options.max_damaged)
    with embedder.batches(train.images, train.columns, np.flatnonzero(is_new[train.labels]), damaged) as batches:
        for batch in batches:
            sums.index_add_(0, row_of_class[train.labels[batch.indices]], to_unit_length(batch.features))
    return sums
