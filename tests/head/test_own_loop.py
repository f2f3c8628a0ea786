"""What a user's own loop does to the head gives the right result, or an error that says what to do."""

import copy
import math

import pytest
import torch
from dense import DenseHead, error, fixed_noise, whole
from head_helpers import SGD, make_batch, make_head, run, run_dense
from torch import nn

from heads import MARGINS, HeadAdamW, HeadSGD, ShardedHead


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("path", ["tiled", "plain"])
def test_grad_scaler_is_right_or_refused(path, unscale_first):
    head = make_head(dtype=torch.float32)
    dense, optimizer, scaler = DenseHead(head, "am"), HeadSGD(head, **SGD), torch.amp.GradScaler("cpu", 1024.0)
    (features, labels), start = make_batch(head), whole(head)
    out = head(features, labels) if path == "tiled" else head.plain(features, labels)
    scaler.scale(out.loss + head.am_branches[0].weight.sum() * 0).backward()  # so that there is a .grad
    if unscale_first:
        scaler.unscale_(optimizer)
    if path == "tiled":
        with pytest.raises(RuntimeError, match=r"use heads\.LossScale"):
            scaler.step(optimizer)
        assert torch.equal(whole(head), start)
    else:
        scaler.step(optimizer)
        run_dense(dense, features, labels)
        torch.optim.SGD(dense.parameters(), **SGD).step()
        assert error(whole(head) - start, dense.weight - start) < 1e-3


def test_a_second_optimiser_is_refused_until_the_first_is_detached():
    head = make_head()
    first, second, start = HeadSGD(head, 0.1), torch.optim.SGD(head.parameters(), 0.1), whole(head)
    run(head, "tiled", *make_batch(head))
    with pytest.raises(RuntimeError, match=r"call its detach\(\)"):
        second.step()
    first.detach()
    run(head, "tiled", *make_batch(head))
    second.step()
    assert error(start - whole(head), 0.1 * whole(head, lambda weight: weight.grad)) < 1e-9


def test_an_optimiser_of_the_whole_model_is_refused_only_if_the_head_s_own_takes_no_step():
    head = make_head()
    own, other = HeadSGD(head, 0.1), torch.optim.SGD(nn.ModuleList([nn.Linear(1, 1), head]).parameters(), 0.1)
    for optimizers in ([other, own], [own, other], [other]):
        run(head, "tiled", *make_batch(head))
        for optimizer in optimizers:
            optimizer.step()
    with pytest.raises(RuntimeError, match="step that one"):
        run(head, "tiled", *make_batch(head))


@pytest.mark.parametrize("max_norm", [0.5, 1e9])
@pytest.mark.parametrize("options", [{}, {"workspace_mib": 0.004, "label_smoothing": 0.1}, {"sub_centers": 2}], ids=str)
def test_clipping_equals_pytorch_s(options, max_norm):
    head = make_head(**options)
    dense, start, layer = DenseHead(head, "am"), whole(head), nn.Linear(16, 16).double()
    reference = copy.deepcopy(layer)
    optimizer, (features, labels) = HeadSGD(head, **SGD), make_batch(head)
    (head(layer(features), labels).loss + head.am_branches[0].weight.sum()).backward()
    rows = len(head.am_branches[0].weight)
    (dense.losses(reference(features), labels).mean() + dense.weight[:rows].sum()).backward()
    norm = head.clip_grad_norm_(max_norm, nn.ModuleList([layer, head]).parameters())
    assert error(norm, nn.utils.clip_grad_norm_([dense.weight, *reference.parameters()], max_norm)) < 1e-9
    optimizer.step()
    torch.optim.SGD(dense.parameters(), **SGD).step()
    assert error(whole(head) - start, dense.weight - start) < 1e-9
    assert error(layer.weight.grad, reference.weight.grad) < 1e-9


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("loss", MARGINS)
def test_a_batch_that_is_not_finite_leaves_the_loss_s_state_alone(loss, bad):
    head = make_head(loss=loss)
    features, labels = make_batch(head)
    head(features, labels)
    untouched, spoilt = copy.deepcopy(head), features.clone()
    spoilt[3, 2] = bad
    head(spoilt, labels)
    with fixed_noise():
        assert torch.equal(head(features, labels).loss, untouched(features, labels).loss)


@pytest.mark.parametrize("kind", [HeadSGD, HeadAdamW])
@pytest.mark.parametrize("shards", [1, 3, 5])
def test_state_loads_into_any_number_of_shards(kind, shards):
    heads = [make_head(shards=n, seed=seed, loss="curricularface", sub_centers=2) for seed, n in enumerate((3, shards))]
    source, target = (nn.ModuleDict({"head": head}) for head in heads)
    optimizers = [kind(head, **(SGD if kind is HeadSGD else {"lr": 1e-3})) for head in heads]
    for _ in range(2):
        run(heads[0], "tiled", *make_batch(heads[0]))
        optimizers[0].step()
    target.load_state_dict(source.state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    batch = make_batch(heads[0])
    for head, optimizer in zip(heads, optimizers, strict=True):
        run(head, "tiled", *batch)
        optimizer.step()
    assert error(whole(heads[1]), whole(heads[0])) < 1e-12
    with pytest.raises(ValueError, match="has 106 centres, and this head 50"):
        make_head(50, shards=2, loss="curricularface").load_state_dict(heads[0].state_dict())


def test_float32_momentum_of_bf16_centres_is_loaded_unrounded():
    head = ShardedHead(16, 20, ["cpu"], center_dtype=torch.bfloat16)
    optimizer = HeadSGD(head, **SGD)
    momentum = optimizer.state[head.am_branches[0].weight]["momentum_buffer"].normal_().clone()
    optimizer.load_state_dict(optimizer.state_dict())
    assert torch.equal(optimizer.state[head.am_branches[0].weight]["momentum_buffer"], momentum)


@pytest.mark.parametrize("norm", [5, 30, 100])
@pytest.mark.parametrize("loss", MARGINS)
def test_the_loss_never_falls_as_the_angle_grows(loss, norm):
    head, angles = make_head(2, 1, dim=3, loss=loss).eval(), torch.linspace(0, math.pi, 721, dtype=torch.float64)
    head.am_branches[0].weight.data = torch.tensor([[1.0, 0, 0], [0, 0, 1]], dtype=torch.float64)
    features = norm * torch.stack([angles.cos(), angles.sin(), 0 * angles], 1)
    losses = head(features, torch.zeros(721, dtype=torch.long)).losses
    assert losses.diff().min() > -1e-9
    assert losses[-1] > losses[0]
