"""A margin for each class, against a dense computation that takes one sample at a time with its own number."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from dense import DenseHead, error, whole
from head_helpers import make_batch, make_head, run, smoothing_for
from torch import nn

from heads import MARGINS, ShardedHead, make_margin, margins_by_size
from heads.losses import ArcFace

WITH_A_MARGIN = [name for name, loss in MARGINS.items() if loss.default_margin is not None]


def assert_equals_dense(head, path, margin_of_sample):
    """Running values belong to the whole batch, so each number meets the whole batch, and one sample's loss counts."""
    features, labels = make_batch(head)
    features[2] = -whole(head)[labels[2]] + 1e-3 * features[2] / features[2].norm()  # past pi with any margin
    leaf, references = features.clone().requires_grad_(), [DenseHead(head) for _ in labels]
    for dense, margin in zip(references, margin_of_sample(labels), strict=True):
        vars(dense.margin)["margin"] = float(margin)
    expected = torch.stack([dense.losses(leaf, labels)[row] for row, dense in enumerate(references)]).mean()
    expected.backward()
    loss, gradient = run(head, path, features, labels)
    assert error(loss, expected) < 1e-9
    assert error(gradient, leaf.grad) < 1e-9
    assert error(whole(head, lambda weight: weight.grad), sum(dense.weight.grad for dense in references)) < 1e-9


def margins_for(loss, count):
    return MARGINS[loss].default_margin * torch.linspace(0.4, 1.2, count, dtype=torch.float64)


@pytest.mark.parametrize(("path", "classes"), [("tiled", 12), ("tiled", 53), ("plain", 53), ("logits", 53)])
@pytest.mark.parametrize("loss", WITH_A_MARGIN)
def test_every_loss_with_a_margin_takes_one_for_each_class(loss, path, classes):
    margins = margins_for(loss, classes)
    head = make_head(classes, loss=loss, margin=margins, workspace_mib=0.004, label_smoothing=smoothing_for(loss))
    assert_equals_dense(head, path, lambda labels: margins[labels])
    assert torch.equal(head.margin.margin, margins)


@pytest.mark.parametrize(("classes", "count"), [(53, 53), (53, 12), (12, 12)])
@pytest.mark.parametrize("loss", ["arcface", "circle"])
def test_margins_that_are_set_later_are_the_classes_or_the_samples(loss, classes, count):
    head, margins = make_head(classes, loss=loss), margins_for(loss, count)
    head.margin.margin = margins
    with pytest.warns(match="as many samples as classes") if classes == 12 else nullcontext():
        assert_equals_dense(head, "tiled", lambda labels: margins if count == 12 else margins[labels])


def test_margins_can_be_learnt():
    head = make_head(loss=make_margin("am", nn.Parameter(torch.full([53], 0.3))))
    features, labels = make_batch(head)
    run(head, "tiled", features, labels)
    assert head.margin.margin.grad.nonzero().flatten().tolist() == labels.unique().tolist()


def test_one_number_in_a_vector_is_every_class_s():
    head = make_head(loss=make_margin("arcface", nn.Parameter(torch.tensor([0.25]))))
    assert_equals_dense(head, "tiled", lambda labels: [0.25] * 12)


def test_a_margin_for_each_sample_has_a_gradient():
    head, quality = make_head(loss="curricularface"), torch.rand(12, requires_grad=True)
    head.margin.margin = 0.5 * quality
    run(head, "tiled", *make_batch(head))
    assert (quality.grad > 0).all()


def test_a_loss_can_ask_for_the_sizes():
    class Whale(ArcFace):
        def set_class_sizes(self, sizes):
            self.margin = 0.271 * sizes**-0.364 + 0.05

    head = make_head(loss=Whale(), class_sizes=torch.arange(1, 54))
    assert head.margin.margin[[0, 9]].tolist() == pytest.approx([0.321, 0.167211], abs=1e-5)
    assert_equals_dense(head, "tiled", lambda labels: head.margin.margin[labels])
    with pytest.raises(ValueError, match="needs class_sizes"):
        make_head(loss=Whale(), class_sizes=None)


def test_the_margins_by_size():
    margins = margins_by_size(np.array([1, 16, 81, 256, 0]), 0.05, 0.5)  # t is 1, 1/2, 1/3 and 1/4
    assert margins.tolist() == pytest.approx([0.5, 0.2, 0.1, 0.05, 0.5])
    assert margins_by_size(torch.tensor([7.0, 7, 0]), 0.2, 0.4).tolist() == pytest.approx([0.3] * 3)


def test_margins_that_fit_nothing_are_refused():
    with pytest.raises(ValueError, match="give one for each of 9 classes"):
        ShardedHead(4, 9, ["cpu"], margin=torch.ones(8))
    head = make_head()
    head.margin.margin = torch.ones(5)
    with pytest.raises(ValueError, match="each of the 53 classes, or of the 12 samples"):
        head(*make_batch(head))
