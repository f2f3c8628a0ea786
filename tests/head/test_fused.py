"""The compiled head, and centres in bf16, against the dense reference."""

import random

import pytest
import torch
from dense import DenseHead, error, whole
from head_helpers import (
    SGD,
    Learned,
    check_contract,
    make_batch,
    make_head,
    run,
    run_dense,
    sampled_classes,
    smoothing_for,
    take_scaled_and_skipped_steps,
)

from heads import MARGINS, HeadAdam, HeadAdamW, HeadSGD, Margin
from heads.tiled.tile_math import round_stochastically, rounding_noise

# The fused functions see only a loss's `negatives`. These three stand for all the losses that leave it alone.
PLAIN = ["am", "softmax", "sphereface"]
LOSSES = PLAIN + [name for name, kind in MARGINS.items() if kind.negatives is not Margin.negatives]


def compiled(head, **options):
    head.compile(fullgraph=True, **options)
    return head


@pytest.mark.parametrize("loss", LOSSES)
def test_contract_with_the_real_compiler(loss):
    check_contract(
        compiled(make_head(loss=loss, dtype=torch.float32, dim=128, workspace_mib=0.03)), loss, "tiled", near=True
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_contract_with_random_shards_tiles_and_options(loss, monkeypatch):
    """Of the plain functions, since each combination would be compiled anew."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    draw = random.Random(loss)
    for shards in (1, 2, 3, 5, 8):
        options = {"sub_centers": draw.choice([1, 3]), "label_smoothing": smoothing_for(loss, draw.choice([0, 0.1]))}
        options["negative_filter"] = draw.choice([None, 0.3]) if MARGINS[loss].normalize else None
        head = make_head(
            draw.choice([shards + 1, 41]), shards, loss=loss, workspace_mib=draw.choice([0.002, 512]), **options
        )
        check_contract(compiled(head), loss, "tiled", label_range=draw.choice([2, None]), near=draw.random() < 0.5)


def test_a_researcher_s_margin_is_fused_with_sub_centres_and_smoothing():
    check_contract(compiled(make_head(loss=Learned(), sub_centers=2, label_smoothing=0.1)), None, "tiled")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs"), [(HeadSGD, torch.optim.SGD), (HeadAdam, torch.optim.Adam), (HeadAdamW, torch.optim.AdamW)]
)
def test_optimisers_with_a_loss_scale_and_skipped_steps(ours, theirs, fused):
    head = make_head(workspace_mib=0.01)
    dense, optimizer = (
        DenseHead(head, "am"),
        ours(compiled(head, backend="eager") if fused else head, 1e-3, weight_decay=9),
    )
    reference = theirs(dense.parameters(), 1e-3, weight_decay=9)
    take_scaled_and_skipped_steps(head, optimizer, dense, reference)
    assert error(whole(head), dense.weight) < 1e-9


def test_sampling_in_fp16_at_a_high_loss_scale():
    head = compiled(make_head(300, dtype=torch.float32, sample_rate=0.3, workspace_mib=0.02), backend="eager")
    dense, optimizer, start, batch = DenseHead(head, "am"), HeadSGD(head, 1e-3), whole(head), make_batch(head)
    with torch.autocast("cpu", torch.float16):
        (head(*batch).loss * 2.0**24).backward()
    run_dense(dense, *batch, sampled_classes(head))
    optimizer.step(grad_scale=torch.tensor(2.0**24))
    assert error(start - whole(head), 1e-3 * dense.weight.grad) < 0.01


def test_three_compilations_serve_any_number_of_classes():
    torch._dynamo.reset()
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for classes in (203, 1001, 4000):
        head = compiled(make_head(classes, workspace_mib=0.02), backend=backend)
        optimizer = HeadSGD(head, **SGD)
        for optimizer.param_groups[0]["lr"] in (0.1, 0.2):
            run(head, "tiled", *make_batch(head))
            optimizer.step()
    assert len(graphs) == 3


def test_stochastic_rounding_is_unbiased_and_leaves_exact_values_alone():
    torch.manual_seed(0)
    values = torch.tensor([1 + 2.0**-12, -3 - 2.0**-8, 0.5, 0.0])  # bf16's spacing is 2^-7 at 1
    rounded = round_stochastically(values.repeat(20_000, 1), rounding_noise(20_000, 4, values.device))
    assert torch.equal(rounded, rounded.bfloat16().float())
    assert (rounded[:, 2:] == values[2:]).all()
    assert (rounded.double().mean(0) - values).abs().max() < 2.0**-13


@pytest.mark.parametrize("rate", [1.0, 0.9])
@pytest.mark.parametrize("fused", [False, True])
def test_steps_far_below_bf16_s_spacing_add_up(fused, rate):
    head = make_head(200, dtype=torch.bfloat16, center_dtype=torch.bfloat16, sample_rate=rate, workspace_mib=0.05)
    optimizer = HeadSGD(compiled(head) if fused else head, 1e-4, weight_decay=1, momentum_dtype=torch.bfloat16)
    start, batch = whole(head).double(), make_batch(head)
    for _ in range(200):  # only the decay acts, by a 40th of the spacing
        (0 * head(*batch).loss).backward()
        optimizer.step()
    shrunk = 1 - (whole(head).double() * start).sum() / start.square().sum()
    assert shrunk.item() == pytest.approx(200 * 1e-4 * rate, rel=0.1)
    assert whole(head).dtype == torch.bfloat16


@pytest.mark.parametrize("path", ["tiled", "plain", "logits"])
def test_bf16_centres_are_computed_with_in_float32(path):
    head = make_head(dtype=torch.bfloat16, loss="arcface")
    dense, optimizer, (features, labels) = DenseHead(head, "arcface"), HeadSGD(head, 0.1, 0.9), make_batch(head)
    for actual, expected in zip(
        run(head, path, features.float(), labels), run_dense(dense, features, labels), strict=True
    ):
        assert error(actual, expected) < 1e-5
    optimizer.step()
    momentum = whole(head, lambda weight: optimizer.state[weight]["momentum_buffer"])
    assert momentum.dtype == torch.float32
    assert error(momentum, dense.weight.grad) < (1e-5 if path == "tiled" else 1e-2)
