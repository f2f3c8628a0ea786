"""People in folders, and identification computed literally from the definitions, with all cosines at once."""

import csv
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scoring_helpers import left_out

from data.builtin import DrawnImages


def write_people(root, numbers, views, name="guest{}".format):
    """Those views of identities that `faces` does not have. Gives the paths, in sorted order."""
    for number in numbers:
        (root / name(number)).mkdir(parents=True, exist_ok=True)
        for view in views:
            DrawnImages(range(100 + number, 101 + number), 20).load(view).save(root / name(number) / f"{view}.png")
    return images_in(root)


def images_in(root):
    return sorted(root.glob("*/*.png"))


def names_of(paths):
    return [path.parent.name for path in paths]


def cosines(model, queries, gallery):
    return model.embed(queries).astype(float) @ model.embed(gallery).astype(float).T


def dense_candidates(row, names, k):
    best = {name: max(cosine for cosine, other in zip(row, names, strict=True) if other == name) for name in set(names)}
    return sorted(best.items(), key=lambda item: -item[1])[:k]


def dense_threshold(best, fpir):
    """The lowest of the strangers' best cosines that at most that share of them are above."""
    return min(x for x in best if sum(other > x for other in best) <= Fraction(str(fpir)) * len(best))


def threshold_of(model, strangers, gallery, fpir):
    """A stranger who is in the gallery is compared with the others."""
    products = cosines(model, strangers, gallery)
    products[np.equal.outer(np.array(names_of(strangers), object), np.array(names_of(gallery), object))] = -np.inf
    return pytest.approx(dense_threshold(products.max(1).tolist(), fpir) + 1e-6, abs=2e-6)


def assert_dense_matches(matches, products, names, k, threshold):
    for (name, cosine, candidates), row in zip(matches, products, strict=True):
        expected = dense_candidates(row, names, k)
        assert [each for each, _ in candidates] == [each for each, _ in expected]
        assert [each for _, each in candidates] == pytest.approx([each for _, each in expected], abs=2e-6)
        assert cosine == candidates[0][1]
        assert name == (expected[0][0] if expected[0][1] > threshold else None)


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def matches_in(folder, k):
    """As `Gallery.identify` gives them."""
    return [
        (
            row["name"] or None,
            float(row["cosine"]),
            [(row[f"candidate_{rank}"], float(row[f"cosine_{rank}"])) for rank in range(1, k + 1)],
        )
        for row in table(folder / "matches.csv")
    ]


def random_classes(sizes, queries, seed=0):
    """Vectors, the classes' starts, queries, and each query's largest product with each class."""
    draw = torch.Generator().manual_seed(seed)
    vectors, queries = (F.normalize(torch.randn(count, 8, generator=draw)) for count in (sum(sizes), queries))
    by_class = torch.stack([(queries.double() @ rows.double().T).amax(1) for rows in vectors.split(sizes)], 1)
    return vectors, np.cumsum([0, *sizes]), queries, by_class


def dense_open_set(queries, gallery):
    """Of two `Embedded`."""
    strangers, enrolled = [], []
    for query, (feature, identity) in enumerate(zip(queries.features, queries.identities, strict=True)):
        ignored = left_out(queries, query, gallery)
        products = zip((gallery.features @ feature).tolist(), gallery.identities.tolist(), ignored, strict=True)
        counted = [(x, other) for x, other, is_ignored in products if other >= 0 and not is_ignored]
        if identity >= 0:
            strangers.append(max(x for x, other in counted if other != identity))
        if any(other == identity for _, other in counted):
            enrolled.append(max(counted)[0] if max(counted)[1] == identity else -2)
    scores = {}
    for power in (1, 2):
        threshold = dense_threshold(strangers, 10**-power) if len(strangers) >= 10**power else None
        scores[f"threshold_at_fpir_1e-{power}"] = threshold and threshold + 1e-6
        scores[f"tpir_at_fpir_1e-{power}"] = threshold and np.mean([x > threshold + 1e-6 for x in enrolled])
    return scores
