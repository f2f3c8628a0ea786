"""The head against the dense float64 reference. The contract test covers every registered loss."""

import copy
import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from dense import DenseHead, error, whole
from head_helpers import (
    SGD,
    TOLERANCE,
    Learned,
    check_contract,
    make_batch,
    make_head,
    run,
    run_dense,
    sampled_classes,
    smoothing_for,
)

from heads import (
    MARGINS,
    Branch,
    HeadSGD,
    LossScale,
    Targets,
    make_margin,
    parallel_cross_entropy,
)
from heads.tiled.tiles import Tile


@pytest.mark.parametrize("near", [False, True], ids=["random", "near"])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("path", ["tiled", "plain", "logits"])
@pytest.mark.parametrize("loss", MARGINS)
def test_contract(loss, path, dtype, near):
    # Several tiles, mostly recomputed; and one, kept. The other paths compute no loss in tiles.
    for workspace_mib in (0.004, 512) if path == "tiled" else (512,):
        check_contract(make_head(loss=loss, dtype=dtype, workspace_mib=workspace_mib), loss, path, near=near)


@pytest.mark.parametrize("loss", MARGINS)
def test_contract_with_random_shards_tiles_and_options(loss):
    draw = random.Random(loss)
    for shards in sorted(draw.sample(range(1, 9), 8 if make_margin(loss).changes_negatives else 3)):
        head = make_head(
            classes=draw.choice([shards + 1, 29, 53]),
            shards=shards,
            loss=loss,
            sub_centers=draw.choice([1, 1, 3]),
            label_smoothing=smoothing_for(loss, draw.choice([0, 0.1])),
            negative_filter=draw.choice([None, 0.3]) if MARGINS[loss].normalize else None,
            workspace_mib=draw.choice([0.002, 0.01, 0.05]),
            seed=shards,
        )
        # Labels 0 and 1 alone leave most shards with no target.
        check_contract(
            head, loss, draw.choice(["tiled", "tiled", "plain", "logits"]), label_range=draw.choice([2, None])
        )


@pytest.mark.parametrize("loss", MARGINS)
def test_contract_that_a_loss_never_waits_and_hides_no_state(loss):
    head = make_head(loss=loss)

    def attributes():
        return {name: repr(value) for name, value in vars(head.margin).items() if not name.startswith("_")}

    before = attributes()
    run(head, "tiled", *make_batch(head))
    assert attributes() == before, "keep state in buffers, or it is neither saved nor rolled back"
    assert all(p.grad is not None for p in head.margin.parameters()), "a parameter gets no gradient"

    # Meta tensors have no values, so whatever would make the host wait for a GPU raises here.
    margin, vector = head.margin.to("meta"), torch.empty(12, dtype=torch.float64, device="meta")
    batch = Targets(vector, vector, vector.long())
    with torch.no_grad():
        margin.update(batch)
    margin.penalty(batch)
    assert margin.target(batch).shape == (12,)
    assert margin.negatives(vector.expand(5, 12), batch).shape == (5, 12)
    assert margin.loss(vector, vector).shape == (12,)


def test_branches_take_turns_tile_by_tile(monkeypatch):
    """Or the host would block on one GPU's full queue while the others had no work."""
    head, order, read = make_head(classes=90, workspace_mib=0.004), [], Tile.read

    def noted(tile, matrix, buffer, **settings):
        order.append([branch.engine.workspace for branch in head.am_branches].index(tile.workspace))
        return read(tile, matrix, buffer, **settings)

    monkeypatch.setattr(Tile, "read", noted)
    optimizer = HeadSGD(head, 0.1)
    run(head, "tiled", *make_batch(head))
    optimizer.step()
    assert len(order) > 12
    assert order == [0, 1, 2] * (len(order) // 3)


class Doubled(Branch):
    def centers(self):
        return 2 * self.weight


@pytest.mark.parametrize(
    ("path", "branch_type"), [("tiled", Branch), ("plain", Branch), ("logits", Branch), ("tiled", Doubled)]
)
def test_a_step_keeps_the_reserved_workspace(path, branch_type):
    head = make_head(branch_type=branch_type)
    optimizer = HeadSGD(head, **SGD)
    head.reserve(12, plain=path != "tiled")
    reserved = head.am_branches[0].engine.workspace
    run(head, path, *make_batch(head))
    optimizer.step()
    assert head.am_branches[0].engine.workspace is reserved


def test_kept_and_recomputed_tiles_in_one_step():
    head = make_head(classes=200, shards=1, workspace_mib=0.02)
    check_contract(head, "am", "tiled")
    workspace = head.am_branches[0].engine.workspace
    assert workspace.tile_classes < sum(map(len, workspace.kept)) < 200


@pytest.mark.parametrize("path", ["tiled", "plain", "logits"])
def test_a_margin_with_parameters_and_state(path):
    head = make_head(loss=Learned(), workspace_mib=0.01, label_smoothing=0.1)
    check_contract(head, None, path)
    assert head.margin.shift.item() != pytest.approx(0.2)


@pytest.mark.parametrize(
    ("loss", "settings", "norm", "expected"),
    [
        ("am", {}, 1, 13.5),
        ("cosface", {}, 1, 32.0),
        ("arcface", {}, 1, 36.88982),
        ("combined", {}, 1, 37.00862),
        ("combined", {"m1": 1.35, "m2": 0, "m3": 0}, 1, 28.38819),
        ("sphereface", {"lambda_start": 5}, 10, 4.34670),
        ("adaface", {}, 30, 33.44720),
        ("magface", {}, 60, 45.63545),
        ("curricularface", {}, 1, 21.72182),
        ("circle", {}, 1, 124.16),
    ],
)
def test_published_values(loss, settings, norm, expected):
    head = make_head(3, 1, dim=2, loss=make_margin(loss, **settings))
    head.am_branches[0].weight.data = torch.tensor([[c, math.sqrt(1 - c * c)] for c in (0.5, 0.6, -0.2)]).double()
    if loss == "adaface":
        head.eval().margin.norm_std.fill_(10)
    assert head(torch.tensor([[norm, 0.0]]), torch.tensor([0])).loss.item() == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("path", ["tiled", "plain", "logits"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("loss", MARGINS)
def test_poles_and_zero_features_give_finite_gradients(loss, dtype, path):
    head = make_head(loss=loss, dtype=torch.float32)
    centers = F.normalize(whole(head)).to(dtype)
    head.am_branches[0].weight.data[:3] = centers[:3]
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        results = run(head, path, torch.stack([centers[0], -centers[1], 0 * centers[2]]), torch.arange(3))
    assert all(tensor.isfinite().all() for tensor in (*results, whole(head, lambda weight: weight.grad)))


@pytest.mark.parametrize("method", ["forward", "plain"])
@pytest.mark.parametrize("loss", ["am", "softmax", "circle", "sphereface"])
def test_statistics_and_topk(loss, method):
    head = make_head(loss=loss, sub_centers=2, workspace_mib=0.01)
    features, labels = make_batch(head, near=True)
    labels[:4] = (labels[:4] + 1) % 53
    cos = DenseHead(head).cosines(features)
    out = getattr(head, method)(features, labels)
    assert error(out.target_cos, cos[range(12), labels]) < 1e-9
    assert error(out.hardest_negative, cos.scatter(1, labels[:, None], -math.inf).amax(1)) < 1e-9
    assert out.accuracy == (cos.argmax(1) == labels).double().mean()
    assert 0 < out.accuracy < 1
    scores, classes = head.topk(features, 20)  # more than a shard holds
    assert error(scores, cos.topk(20).values) < 1e-9
    assert torch.equal(classes, cos.topk(20).indices)


def test_logits_without_labels_have_no_margin_and_any_list_can_be_scored():
    head = make_head()
    features, labels = make_batch(head)
    logits = head.logits(features)
    assert [shard.shape for shard in logits] == [(12, 18), (12, 18), (12, 17)]
    assert error(torch.cat(logits, 1), 30 * DenseHead(head).cosines(features)) < 1e-9
    assert error(parallel_cross_entropy(logits, labels), F.cross_entropy(torch.cat(logits, 1), labels)) < 1e-9


def test_initial_centers_depend_on_the_seed_alone():
    one, seven = (whole(make_head(10_000, shards, sub_centers=2)) for shards in (1, 7))
    assert torch.equal(one, seven)
    assert not torch.equal(one, whole(make_head(10_000, 1, sub_centers=2, seed=1)))
    assert one.std() == pytest.approx(0.01, rel=0.02)
    assert len(one.unique(dim=0)) == 20_000


@pytest.mark.parametrize("loss", ["am", "curricularface"])
def test_weighted_losses_of_several_batches_and_a_regulariser_accumulate(loss):
    head = make_head(loss=loss, workspace_mib=0.02)
    dense = DenseHead(head, loss)
    optimizer, reference = HeadSGD(head, **SGD), torch.optim.SGD(dense.parameters(), **SGD)
    for sizes in [(12, 12), (12, 5, 20)]:
        for size in sizes:
            (features, labels), weights = make_batch(head, size), torch.randn(size).double()
            (head(features, labels).losses @ weights).backward()
            (dense.losses(features, labels) @ weights).backward()
        sum(branch.weight.abs().sum() for branch in head.am_branches).backward()
        dense.weight.abs().sum().backward()
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
        assert error(whole(head), dense.weight) < 1e-9


def test_zero_grad_discards_and_a_feature_gradient_alone_leaves_nothing():
    head = make_head()
    optimizer, start = HeadSGD(head, **SGD), whole(head)
    features, labels = make_batch(head)
    run(head, "tiled", features, labels)
    optimizer.zero_grad()
    torch.autograd.grad(head(features.requires_grad_(), labels).loss, features)
    optimizer.step()
    assert torch.equal(whole(head), start)


def test_a_copy_or_a_dropped_optimizer_fills_grad_again():
    head = make_head()
    optimizer = HeadSGD(head, 0.1)
    copies = [copy.deepcopy(head), pickle.loads(pickle.dumps(head))]
    del optimizer
    for each in (head, *copies):
        run(each, "tiled", *make_batch(each))
        assert each.am_branches[0].weight.grad.any()


def test_evaluation_between_backward_and_step_changes_nothing():
    results = []
    for evaluate in (False, True):
        head = make_head(loss="curricularface")
        optimizer, batch, other = HeadSGD(head, **SGD), make_batch(head), make_batch(head, 7)
        for _ in range(2):
            run(head.train(), "tiled", *batch)
            if evaluate:
                with torch.inference_mode():
                    head.eval()(*other)
            optimizer.step()
        results.append(whole(head))
    assert torch.equal(*results)


@pytest.mark.parametrize("rate", [1.0, 0.5])
def test_bf16_momentum_follows_float32_and_survives_a_state_dict(rate):
    moves = []
    for dtype in (torch.float32, torch.bfloat16):
        head = make_head(200, dtype=torch.float32, workspace_mib=0.02, sample_rate=rate)
        optimizer, start = HeadSGD(head, **SGD | {"lr": 1e-5}, momentum_dtype=dtype), whole(head)
        for _ in range(4):
            run(head, "tiled", *make_batch(head))
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        assert optimizer.state[head.am_branches[0].weight]["momentum_buffer"].dtype == dtype
        moves.append(whole(head) - start)
    assert 0 < error(*moves) < 0.01


@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {"loss": "circle", "sub_centers": 2, "label_smoothing": 0.1},
        {"loss": "sphereface2", "sub_centers": 2},
        *({"loss": loss} for loss in ("arcface", "elastic_arcface", "elastic_cosface", "uniface")),
    ],
)
def test_sampling_is_exact_on_its_classes_and_leaves_the_rest_alone(options, batches):
    head = make_head(300, sample_rate=0.2, workspace_mib=0.02, **options)
    optimizer, seen = HeadSGD(head, 1e-3, 0.9, 0.05), []
    for _ in range(3):
        dense, touched = DenseHead(head, options["loss"]), torch.zeros(300, dtype=torch.bool)
        weights, momentum = whole(head), whole(head, lambda weight: optimizer.state[weight]["momentum_buffer"])
        for _ in range(batches):
            features, labels = make_batch(head)
            results, classes = run(head, "tiled", features, labels), sampled_classes(head)
            assert len(classes.unique()) == 60
            assert torch.isin(labels, classes).all()
            for actual, expected in zip(results, run_dense(dense, features, labels, classes), strict=True):
                assert error(actual, expected) < 1e-9
            touched[classes] = True
        for ours, theirs in zip(head.margin.parameters(), dense.margin.parameters(), strict=True):
            assert error(ours.grad, theirs.grad) < 1e-9
        optimizer.step()
        head.margin.zero_grad()
        rows = touched.repeat_interleave(head.sub_centers)
        new_momentum = whole(head, lambda weight: optimizer.state[weight]["momentum_buffer"])
        assert torch.equal(whole(head)[~rows], weights[~rows])
        assert torch.equal(new_momentum[~rows], momentum[~rows])
        expected = 0.9 * momentum + dense.weight.grad + 0.05 * weights
        assert error(new_momentum[rows], expected[rows]) < 1e-9
        assert error(whole(head)[rows], (weights - 1e-3 * expected)[rows]) < 1e-9
        seen.append(touched)
    assert not torch.equal(seen[0], seen[1])


def test_too_low_a_rate_keeps_the_batch_s_classes_and_warns():
    head = make_head(300, sample_rate=0.01)
    optimizer, labels = HeadSGD(head, 0.1), torch.arange(12)
    with pytest.warns(UserWarning, match="too few for a batch of 12"):
        run(head, "tiled", torch.randn(12, 16), labels)
    classes, start = sampled_classes(head), whole(head)
    optimizer.step()
    assert torch.isin(labels, classes).all()
    assert len(classes) == 3 * 12
    assert torch.equal((whole(head) != start).any(1).nonzero()[:, 0], classes)


@pytest.mark.parametrize("power", [0, 8, 14, 16, 24, 60])
def test_fp16_centers_take_the_same_step_at_every_loss_scale(power):
    head = make_head(dtype=torch.float32)
    dense, optimizer, start = DenseHead(head, "am"), HeadSGD(head, 1e-3), whole(head)
    features, labels = make_batch(head)
    with torch.autocast("cpu", torch.float16):
        (head(features, labels).loss * 2.0**power).backward()
    optimizer.step(grad_scale=torch.tensor(2.0**power))
    run_dense(dense, features, labels)
    assert error(start - whole(head), 1e-3 * dense.weight.grad) < 0.01


def test_fp16_keeps_the_pull_of_many_unlikely_classes():
    head = make_head(20_000, 1, torch.float32, dim=2, loss="cosface")
    cos = torch.tensor([0.9, 0.9, *[0.9 - 18 / 64] * 19_998])  # each of the tail has e^-18 of the top's weight
    head.am_branches[0].weight.data = torch.stack([cos, (1 - cos**2).sqrt()], 1)
    dense, batch = DenseHead(head, "cosface"), (torch.tensor([[1.0, 0.0]]), torch.tensor([0]))
    with torch.autocast("cpu", torch.float16):
        run(head, "tiled", *batch)
    run_dense(dense, *batch)
    assert error(head.am_branches[0].weight.grad[2:], dense.weight.grad[2:]) < 0.1


def test_loss_scale_halves_and_doubles():
    scale, history = LossScale(initial=8.0, growth_interval=2), []
    for found_inf in (1, 0, 1, 0, 0, 0, 0):
        scale.update(torch.tensor(float(found_inf)))
        history.append(scale(torch.tensor(1.0)).item())
    assert history == [4, 4, 2, 2, 4, 4, 8]


@pytest.mark.parametrize("near", [False, True], ids=["random", "near"])
def test_half_precision_error_is_no_worse_than_plain_autocast_s(near):
    head = make_head(200_000, 2, torch.float32, dim=64, loss="cosface")
    features, labels = make_batch(head, 32, near)
    dense = DenseHead(head, "cosface")
    _, feature_gradient = run_dense(dense, features, labels)
    for dtype in (torch.bfloat16, torch.float16):
        head.zero_grad()
        weight, plain_features = whole(head).requires_grad_(), features.clone().requires_grad_()
        with torch.autocast("cpu", dtype):
            cos = (F.normalize(plain_features) @ F.normalize(weight).T).float()
            (1024 * F.cross_entropy(64 * (cos - 0.4 * F.one_hot(labels, 200_000)), labels)).backward()
            _, ours = run(head, "tiled", features, labels)
        assert error(ours, feature_gradient) <= 1.5 * error(plain_features.grad / 1024, feature_gradient), dtype
        ours = whole(head, lambda weight: weight.grad)
        assert error(ours, dense.weight.grad) <= 1.5 * error(weight.grad / 1024, dense.weight.grad), dtype


@pytest.mark.parametrize("path", ["tiled", "plain", "logits"])
@pytest.mark.parametrize("label", [-1, 53])
def test_a_label_outside_the_classes_raises(label, path):
    with pytest.raises(ValueError, match=f"label {label} is outside"):
        run(make_head(), path, torch.randn(2, 16), torch.tensor([0, label]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": 2}, "2 classes can't fill 3 shards"),
        ({"loss": "nope"}, "choose from: softmax, am"),
        ({"loss": "softmax", "margin": 0.3}, "has no margin"),
        ({"loss": "softmax", "negative_filter": 0.3}, "needs a loss on cosines"),
        ({"loss": "uniface", "label_smoothing": 0.1}, "UniFace replaces the cross-entropy.*--label_smoothing 0"),
        ({"sample_rate": 0}, "sample_rate must be"),
        ({"loss": Learned(), "scale": 3}, "to the Margin itself"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        make_head(**options)
