"""Pictures for TensorBoard, of a fixed size however many classes there are."""

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor

from data import Images, Pairs, Templates
from utils.evaluation.validation import Result, queries_and_gallery

QUERY, RIGHT, WRONG = (40, 90, 220), (30, 170, 60), (220, 40, 40)  # frames


def thumbnail(images: Images, index: int, size: tuple[int, int], frame: tuple[int, int, int] | None = None) -> Tensor:
    """uint8 [H, W, 3]."""
    image = images.load(index).convert("RGB").resize(size[::-1])
    return torch.from_numpy(np.array(ImageOps.expand(image, 3, frame) if frame else image))


def grid(pictures: Tensor, columns: int) -> Tensor:
    """[N, H, W, 3] -> one picture [H', W', 3], without a last row that would be incomplete."""
    columns = min(columns, len(pictures))
    rows = pictures[: len(pictures) // columns * columns].unflatten(0, (-1, columns))
    return rows.transpose(1, 2).flatten(2, 3).flatten(0, 1)


def evenly_spaced(total: int, most: int) -> list[int]:
    return np.linspace(0, total - 1, min(total, most)).astype(int).tolist()


def nearest_matches(result: Result, image_size: tuple[int, int]) -> Tensor:
    """A query in blue on each row, then its nearest images: green where right, red where wrong."""
    size, images = (64, max(1, 64 * image_size[1] // image_size[0])), result.data.images
    data = _as_pairs(result.data) if isinstance(result.data, Templates) else result.data
    rows = _pair_rows(result, data) if isinstance(data, Pairs) else _gallery_rows(result)
    width = min(map(len, rows))
    return grid(torch.stack([thumbnail(images, i, size, frame) for row in rows for i, frame in row[:width]]), width)


def _as_pairs(data: Templates) -> Pairs:
    """Some of its pairs, with each template's first image standing for it."""
    kinds = (np.flatnonzero(data.same == kind) for kind in (True, False))
    chosen = np.concatenate([each[evenly_spaced(len(each), 1000)] for each in kinds])
    return Pairs(data.images, np.unique(data.templates, return_index=True)[1][data.pairs[chosen]], data.same[chosen])


def _gallery_rows(result: Result) -> list[list[tuple[int, tuple[int, int, int]]]]:
    queries, gallery = queries_and_gallery(result.data, result.features)
    first_in_gallery, rows = len(result.features) - len(gallery.features), []
    for query in evenly_spaced(len(queries.features), 8):
        right = gallery.identities == queries.identities[query]
        counts = (gallery.identities >= 0) & ~(right & (gallery.cameras == queries.cameras[query]))
        similarity = (gallery.features @ queries.features[query]).masked_fill(~counts, -torch.inf)
        nearest = similarity.topk(min(8, int(counts.sum()))).indices.tolist()
        rows.append([(query, QUERY), *((first_in_gallery + i, RIGHT if right[i] else WRONG) for i in nearest)])
    return rows


def _pair_rows(result: Result, data: Pairs) -> list[list[tuple[int, tuple[int, int, int]]]]:
    """Pairs have no gallery, so these are the hardest: the nearest different pairs, and the farthest same ones."""
    first, second = result.features[torch.from_numpy(data.pairs)].unbind(1)
    nearest_first = torch.cosine_similarity(first, second).argsort(descending=True).numpy()
    same = data.same[nearest_first]
    hardest = [*nearest_first[~same][:4], *nearest_first[same][-4:]]
    return [[(data.pairs[p, 0], QUERY), (data.pairs[p, 1], RIGHT if data.same[p] else WRONG)] for p in hardest]
