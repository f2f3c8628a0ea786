"""Whatever a loss or a branch computes, its gradients are those of dense float64 code, or it is refused."""

import math
import random
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from dense import DenseHead, error, whole
from head_helpers import SGD, check_contract, make_batch, make_head, run, run_dense
from torch import nn

from heads import MARGINS, Branch, HeadAdamW, HeadSGD, LossScale, Margin, ShardedHead, Targets, make_margin
from heads.negatives import ELEMENTWISE

PATHS = ["tiled", "plain", "logits"]
READS = ["self.a", "self.b", "self.parts[0]", "batch.cos", "batch.norm / 20", "scale / 16", "margin"]
READS += [
    "self._mean",
    "self._each",
    "batch.cos[None, :]",
    "batch.norm.log().view(1, -1)",
    "(cos.T - batch.cos[:, None]).T",
]
UNARY = ["({}).tanh()", "F.softplus({})", "({}).clamp(min=0.1)", "({}).detach()", "({}).square()", "(1 - {})"]
BINARY = ["({} + {})", "({} * {})", "torch.maximum({}, 0.9 * {})", "torch.where(cos > 0, {}, {})"]
# What the tiled path may refuse: tensors of other shapes or in other places, and operators that mix the samples.
FAR = ["self.vector[1]", "self.vector[batch.labels % 3]", "self.layer(batch.cos[:, None])[:, 0]", "self.listed[0]"]
FAR += [f"(batch.cos * self.a).{mix}" for mix in ("mean()", "flip(0)", "softmax(0)", "max()", "cumsum(0)", "roll(1)")]
FAR += [
    "cos.mean(1, keepdim=True)",
    "cos.softmax(0)",
    "(self.a * cos).flip(1)",
    "self.b[0]",
    "self.b[:, None]",
    "self.a.view(1, 1)",
    "(cos.T - self.a).T",
]


HOMELY = "torch.where((cos > 0) & ~(cos > 0.5), F.logsigmoid(cos.clone().add_(1)), torch.ones_like(cos).double()) ** 2"


def expression(draw, reads, depth):
    if not depth:
        return f"({draw.choice(reads)})"
    form = draw.choice(UNARY + BINARY * 2)
    return form.format(*(expression(draw, reads, depth - 1) for _ in range(form.count("{}"))))


class Written(Margin):
    """Its `negatives` adds a term that is given as text."""

    default_margin = 0.3

    def __init__(self, term, scale=16.0):
        super().__init__()
        self.term, self.scale = compile(term, term, "eval"), scale
        self.a, self.b, self.vector = (nn.Parameter(0.2 + torch.rand(shape)) for shape in [(), (1,), (3,)])
        self.parts, self.layer = nn.ParameterList([torch.tensor(0.4)]), nn.Linear(1, 1)
        self.listed = [torch.tensor(0.3, dtype=torch.float64, requires_grad=True)]

    def target(self, batch):
        self._mean, self._each = batch.cos.mean(), self.layer(batch.cos.flip(0)[:, None])[:, 0]
        return batch.cos - self.margin * self.a

    def negatives(self, cos, batch):
        numbers = {"scale": batch.norm if self.scale is None else self.scale, "margin": self.margin}
        numbers = {name: torch.as_tensor(value, dtype=cos.dtype) for name, value in numbers.items()}
        return cos + 0.3 * eval(self.term, globals(), {"self": self, "cos": cos, "batch": batch} | numbers).tanh()


class WrittenWithLoss(Written):
    def loss(self, target_logit, negatives):
        return F.softplus(self.b - target_logit) + (self.a * negatives).square()


def gradients(margin):
    return [torch.zeros_like(p) if p.grad is None else p.grad for p in [*margin.parameters(), *margin.listed]]


@pytest.mark.parametrize("seed", range(120))
def test_a_random_loss_is_right_or_refused(seed, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    draw = random.Random(seed)
    reads = READS + ["cos"] * 3
    term, far = expression(draw, reads, 3), FAR[seed // 3 % len(FAR)] if seed % 3 == 0 else None
    term = f"{term} + cos * {far}" if far else term
    kind, scale = draw.choice([Written, WrittenWithLoss]), draw.choice([16.0, None, "learnt"])
    options = {
        "shards": 1 if far == "cos.softmax(0)" else draw.choice([1, 3]),  # `cos` has one shard's classes
        "sub_centers": draw.choice([1, 2]),
        "label_smoothing": draw.choice([0, 0.1]) if kind is Written else 0,
        "negative_filter": draw.choice([None, 0.3]),
        "workspace_mib": draw.choice([0.01, 512]),
    }
    learns_margin, is_fused = draw.random() < 0.5, draw.random() < 0.5
    for path in PATHS:
        margin = kind(term, nn.Parameter(torch.tensor(12.0)) if scale == "learnt" else scale)
        margin.margin = nn.Parameter(torch.tensor(0.3)) if learns_margin else 0.3
        head = make_head(loss=margin, seed=seed, **options)
        if is_fused:
            head.compile()
        dense, batch = DenseHead(head), make_batch(head)
        if far and path == "tiled":
            with pytest.raises(RuntimeError, match=r"^the loss's `negatives` .* --plain_head.*$"):
                run(head, path, *batch)
            continue
        ours = [*run(head, path, *batch), whole(head, lambda weight: weight.grad), *gradients(margin)]
        theirs = [*run_dense(dense, *batch), dense.weight.grad, *gradients(dense.margin)]
        for actual, expected in zip(ours, theirs, strict=True):
            torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-10, msg=f"{path}: {term}")


def test_every_operator_that_counts_as_elementwise_exists():
    assert set(ELEMENTWISE) <= {name.split("Backward")[0].lower() for name in dir(torch._C._functions)}


@pytest.mark.parametrize(
    "term",
    [
        "cos * batch.cos if (cos > 0.3).any() else cos",
        "cos * (cos >= cos.detach().topk(3, 0).values[-1])",
        "cos * cos.detach().T.softmax(1).T",
        "F.dropout(cos, 0.3)",
        "cos * self.a / self.a.detach().norm()",
    ],
)
def test_what_would_depend_on_the_tiles_is_refused(term):
    head = make_head(loss=Written(term))
    with pytest.raises(RuntimeError, match=r"can't run in tiles.*--plain_head"):
        run(head, "tiled", *make_batch(head))


@pytest.mark.parametrize("term", ["cos * (cos > batch.cos.mean())", "cos * self.layer(self.b).detach()", HOMELY])
def test_constants_may_be_anything_and_masks_are_elementwise(term):
    head = make_head(loss=Written(term))
    dense, batch = DenseHead(head), make_batch(head)
    assert error(run(head, "tiled", *batch)[1], run_dense(dense, *batch)[1]) < 1e-9


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("loss", ["curricularface", "circle", "uniface", "sphereface2"])
def test_a_learnt_scale(loss, path):
    margin = make_margin(loss)
    margin.scale = nn.Parameter(torch.tensor(20.0))
    check_contract(make_head(loss=margin, workspace_mib=0.01), None, path)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("classes", [12, 53])
def test_learnt_margins_of_each_class_in_the_negatives(classes, path):
    margins = nn.Parameter(torch.linspace(0.1, 0.5, classes))
    head = make_head(classes, loss=make_margin("sphereface2", margins))
    (features, labels), dense = make_batch(head), DenseHead(head)
    vars(dense.margin)["margin"] = (expected := dense.margin.margin)[labels]
    run(head, path, features, labels)
    run_dense(dense, features, labels)
    assert error(margins.grad, expected.grad) < 1e-9


def test_a_learnt_scale_with_the_real_compiler():
    margin = make_margin("uniface")
    margin.scale = nn.Parameter(torch.tensor(20.0))
    head = make_head(loss=margin, sub_centers=2)
    head.compile(fullgraph=True)
    check_contract(head, None, "tiled")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("loss", ["uniface", "sphereface2", "elastic_arcface", "elastic_cosface"])
def test_half_precision_at_a_high_loss_scale(loss, dtype):
    head = make_head(500, dtype=torch.float32, dim=128, loss=loss, workspace_mib=0.2)
    dense, (features, labels) = DenseHead(head, loss), make_batch(head)
    with torch.autocast("cpu", dtype), patch("torch.Tensor.backward", lambda x: torch.autograd.backward(2**16 * x)):
        ours = [run(head, "tiled", features, labels)[1], whole(head, lambda weight: weight.grad)]
    theirs = [run_dense(dense, features, labels)[1], *(each.grad for each in dense.parameters())]
    for actual, expected in zip(ours + [each.grad for each in head.margin.parameters()], theirs, strict=True):
        assert error(actual / 2**16, expected) < (0.05 if dtype == torch.bfloat16 else 0.005)


@pytest.mark.parametrize("classes", [2, 10, 85_742])
def test_where_the_biases_start(classes):
    uniface = ShardedHead(1, classes, ["cpu"], loss="uniface", sample_rate=0.5)
    assert uniface.margin.bias.item() == pytest.approx(math.log(5 * classes))
    z, high, low = 0.7 / (0.3 * (classes - 1)), 10 * (-0.75 + 0.4), 10 * (-0.75 - 0.4)
    expected = math.log(2 * z) - high - math.log(1 - z + math.sqrt((1 - z) ** 2 + 4 * z * math.exp(low - high)))
    assert ShardedHead(1, classes, ["cpu"], loss="sphereface2", scale=10).margin.bias.item() == pytest.approx(expected)


@pytest.mark.parametrize(("loss", "mean"), [("elastic_cosface", 0.35), ("elastic_arcface", 0.5)])
def test_elastic_margins_are_normal_in_training_and_fixed_in_evaluation(loss, mean):
    torch.manual_seed(0)
    margin, batch = MARGINS[loss](), Targets(*torch.zeros(3, 20_000))
    drawn, fixed = (-x.asin() if "arc" in loss else -x for x in (margin.target(batch), margin.eval().target(batch)))
    assert [drawn.mean(), drawn.std()] == pytest.approx([mean, 0.05], abs=1e-3)
    assert (fixed - mean).abs().max() < 1e-6


class Mixed(Branch):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.shift = nn.Parameter(0.01 * torch.randn_like(self.weight))

    def centers(self):
        return (self.weight + self.shift.sin()).T.contiguous().T


@pytest.mark.parametrize("path", [*PATHS, "compiled"])
@pytest.mark.parametrize("options", [{"loss": "uniface", "sub_centers": 2}, {"label_smoothing": 0.1}], ids=str)
def test_derived_centres_are_trained_as_by_autograd(options, path):
    head = make_head(branch_type=Mixed, workspace_mib=0.01, **options)
    if path == "compiled":
        head.compile(backend="eager")

    def shifts():
        return torch.cat([branch.shift.detach() for branch in head.am_branches])

    dense, shift = DenseHead(head, options.get("loss", "am")), shifts().requires_grad_()
    weight, optimizers = dense.weight, [HeadSGD(head, **SGD), torch.optim.SGD([shift, *dense.parameters()], **SGD)]
    for _ in range(3):
        batch, dense.weight = make_batch(head), weight + shift.sin()
        assert error(head.topk(batch[0], 3)[0], dense.cosines(batch[0]).topk(3).values) < 1e-9
        assert error(run(head, path.replace("compiled", "tiled"), *batch)[1], run_dense(dense, *batch)[1]) < 1e-9
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert error(whole(head), weight) < 1e-9
    assert error(shifts(), shift) < 1e-9


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [HeadSGD, HeadAdamW])
def test_after_update_changes_the_centres_alone_and_not_in_a_skipped_step(kind, fused):
    class Unit(kind):
        def after_update(self, centers):
            return F.normalize(centers)

    head = make_head(loss="uniface", workspace_mib=0.01)
    if fused:
        head.compile(backend="eager", fullgraph=True)
    optimizer, start = Unit(head, 0.1), whole(head)
    for skip in (True, False):
        run(head, "tiled", *make_batch(head))
        optimizer.step(found_inf=torch.tensor(skip))
        assert torch.equal(whole(head), start) if skip else error(whole(head).norm(dim=1), torch.ones(53)) < 1e-9


@pytest.mark.parametrize(("ours", "theirs"), [(HeadSGD, torch.optim.SGD), (HeadAdamW, torch.optim.AdamW)])
def test_float64_as_the_default_dtype(ours, theirs):
    torch.set_default_dtype(torch.float64)
    try:
        head, scale = ShardedHead(16, 53, ["cpu"] * 2, loss="uniface"), LossScale()
        dense, batch = DenseHead(head, "uniface"), make_batch(head)
        if ours is HeadSGD:  # it is slow, and involves no optimiser
            assert torch.autograd.gradcheck(lambda x: head(x, batch[1]).loss, batch[0].clone().requires_grad_())
        optimizer, reference = ours(head, 1e-3), theirs(dense.parameters(), 1e-3)
        run(head, "tiled", *batch)
        run_dense(dense, *batch)
        optimizer.step()
        reference.step()
        scale.update(torch.tensor(1.0))
    finally:
        torch.set_default_dtype(torch.float32)
    assert error(whole(head), dense.weight) < 1e-9
    assert error(head.margin.bias, dense.margin.bias) < 1e-9
    assert scale.scale == 2**15
