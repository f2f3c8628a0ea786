"""The sampler, augmentation and workers."""

import gc
import multiprocessing
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import default_order, refused
from PIL import Image

from data import (
    Augmentation,
    BatchSampler,
    Labelled,
    Workers,
    builtin_training_set,
    builtin_validation_set,
    sampler,
    training_batches,
    with_flipped_classes,
)
from data.images import ImageFiles
from data.sets import Names

EVERYTHING = Augmentation((24, 16), flip=0.5, pad=2, color_jitter=0.3, erase=0.5, affine=1.0)


def read(steps, workers=0, seed=0, rows=None):
    data = builtin_training_set(50)
    with training_batches(
        data, default_order(data.labels, 6, seed), EVERYTHING, steps, Workers(workers), rows=rows
    ) as batches:
        return torch.stack([batch.images for batch in batches])


def test_a_batch_depends_only_on_the_seed_and_the_step():
    whole = read(range(1, 5))
    assert whole.shape == (4, 6, 24, 16, 3)
    assert torch.equal(read(range(3, 5), workers=2), whole[2:])
    assert torch.equal(read(range(1, 5), rows=range(2, 5)), whole[:, 2:5])
    assert not torch.equal(read(range(1, 5), seed=1), whole)
    assert not multiprocessing.active_children()


def test_each_epoch_is_another_permutation():
    epochs = np.array([indices for _, _, indices in default_order(np.zeros(23), 5, 0).batches(range(1, 9))]).reshape(
        2, 20
    )
    assert len(set(epochs[0])) == len(set(epochs[1])) == 20
    assert set(epochs[0]) != set(epochs[1])


def test_p_identities_by_k_images():
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(11), [1, 2, 30, 4, 5, 6, 7, 8, 9, 10, 14]))
    batches = [indices.reshape(4, 3).T for _, _, indices in default_order(labels, 12, 0, 4).batches(range(1, 41))]
    for batch in batches:
        assert len(set(labels[batch[:, 0]])) == 3
        assert (labels[batch] == labels[batch[:, :1]]).all()
        assert all(len(set(group)) == min(4, (labels == labels[group[0]]).sum()) for group in batch)
    assert set(labels[np.ravel(batches)]) == set(range(11))
    with refused("needs 12 identities, of only 11"):
        BatchSampler(labels, 24, 0, 2)


def test_images_are_grouped_in_chunks_as_by_one_stable_sort(monkeypatch):
    monkeypatch.setattr(sampler, "_CHUNK", 37)
    labels = np.random.default_rng(0).integers(30, size=500, dtype=np.int32)
    draw = np.random.default_rng([7, 0])
    shuffled = draw.permutation(500)
    expected = [shuffled[labels[shuffled] == identity][:4] for identity in draw.permutation(30)[:5]]
    assert next(iter(BatchSampler(labels, 20, 7, 4))) == np.transpose(expected).ravel().tolist()


@pytest.mark.parametrize("setting", [{"flip": 1}, {"pad": 3}, {"color_jitter": 0.5}, {"erase": 1}, {"affine": 1}])
def test_each_augmentation(setting):
    image = builtin_validation_set().images.load(0)
    plain, changed = (Augmentation((48, 48), **options)(image, random.Random(0)) for options in ({}, setting))
    assert np.array_equal(plain, image)
    assert changed.shape == plain.shape
    assert (changed != plain).any()
    if "flip" in setting:
        assert np.array_equal(changed, plain[:, ::-1])
    if "erase" in setting:
        assert 0.01 < (changed != plain).any(2).mean() < 0.42


def test_flipped_classes():
    data = builtin_validation_set()
    flipped, original = with_flipped_classes(data), np.asarray(data.images.load(5))
    assert len(flipped.images) == 1600
    assert flipped.labels[5::400].tolist() == [1, 101, 201, 301]
    expected = [original, original[:, ::-1], original[::-1], original[::-1, ::-1]]
    assert np.array_equal([flipped.images.load(i) for i in range(5, 1600, 400)], expected)
    assert flipped.class_names[101] == "-99 (mirrored)"


def test_any_number_of_built_in_identities():
    data = builtin_training_set(3_000_000)
    assert data.labels[-1] == 2_999_999
    assert data.images.load(len(data.images) - 1).size == (48, 48)
    assert not set(builtin_validation_set().class_names) & set(range(1000))


class UnreadFiles(ImageFiles):
    """Touches the index as the real thing does, and skips the decoding."""

    def load(self, index):
        return Image.new("L", (1, 1), len(self.name(index)))


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs Linux's memory statistics")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_the_index_is_small_and_a_worker_s_memory_stays_flat(start_method):
    count = 1_000_000
    data = Labelled(UnreadFiles("", Names.pack(f"{i:020}" for i in range(count))), np.zeros(count, np.int32), ["a"])
    assert len(pickle.dumps(data)) < count * (20 + 40)
    gc.freeze()  # a collection would write to the pages of pytest's own objects
    faults = []  # each is a page that the worker has copied or added
    order, workers = default_order(data.labels, 1000, 0), Workers(1, start_method)
    with training_batches(data, order, Augmentation((1, 1)), range(1, 51), workers) as batches:
        (worker,) = multiprocessing.active_children()
        for _ in batches:  # a list of strings would have had nearly every page copied by the end
            faults.append(int(Path(f"/proc/{worker.pid}/stat").read_text().rpartition(")")[2].split()[7]))
    assert (faults[45] - faults[5]) * 4096 < 8 * 2**20
