"""Whatever the user's Python reads, and whenever that changes, a run with graphs equals the eager one."""

import argparse
import array
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import importlib
import itertools
import os
import random
import sys
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from graph_helpers import ALL, BUT_THE_BACKBONE, Applies, small
from helpers import refused, run_train, series
from torch import nn
from torch.utils.checkpoint import checkpoint

from heads import MARGINS, HeadSGD, Margin
from heads.branch import Branch
from heads.tiled.engine import Engine
from heads.tiled.sweep import Sweep
from models import BACKBONES, Replicas
from train import Trainer
from utils.graphs import cache

NUMBER = 1.0
Place = collections.namedtuple("Place", "holder read write")  # read(holder), write(holder, number)


class Plain:
    pass


def attribute(holder, name="p"):
    return Place(holder, lambda it: it.p, lambda it, x: object.__setattr__(it, name, x))


def item(holder, key):
    return Place(holder, lambda it: float(it[key]), lambda it, x: it.__setitem__(key, x))


def outside(place):
    """The same place, known only to closures."""
    return Place(None, lambda _: place.read(place.holder), lambda _, x: place.write(place.holder, x))


def closure():
    number = 1.0

    def write(_, x):
        nonlocal number
        number = x

    return Place(None, lambda _: number, write)


def class_attribute(write=lambda it, x: setattr(type(it).__base__, "p", x)):
    return Place(type("Child", (type("Parent", (), {"p": 1.0}),), {})(), lambda it: it.p, write)


def computed(name, wrap, read):
    kind = type("Computed", (), {name: wrap(lambda self, *_: self._hidden), "_hidden": 1.0})
    return Place(kind(), read, lambda it, x: setattr(it, "_hidden", x))


def deep():
    holder = types.SimpleNamespace(a=[{"b": (Plain(),)}])
    return Place(holder, lambda it: it.a[0]["b"][0].p, lambda it, x: setattr(it.a[0]["b"][0], "p", x))


def give_another_class(holder, number):
    holder.__class__ = type("Another", (type(holder),), {"p": number})


def in_a_context_variable():
    context, variable = contextvars.Context(), contextvars.ContextVar("p")
    return Place(None, lambda _: context[variable], lambda _, x: context.run(variable.set, x))


def default_argument():
    def read(_, number=1.0):
        return number

    return Place(None, read, lambda _, x: setattr(read, "__defaults__", (x,)))


def decorated(decorator):
    place = closure()
    return place._replace(read=decorator(place.read))


def in_a_context_manager():
    place = closure()
    given = contextlib.contextmanager(lambda: (yield place.read(None)))

    def read(_):
        with given() as number:
            return number

    return place._replace(read=read)


def imported_inside():
    def read(_):
        from hiding_place import p

        return p

    return Place(None, read, lambda _, x: setattr(sys.modules["hiding_place"], "p", x))


def weakly_held():
    strong = Plain()
    reference = weakref.ref(strong)
    return Place(None, lambda _: reference().p, lambda _, x: setattr(strong, "p", x))


def in_a_file(tmp_path):
    path = tmp_path / "number"
    return Place(None, lambda _: float(path.read_text()), lambda _, x: path.write_text(str(x)))


def cached_singleton():
    settings = functools.cache(lambda: Plain())
    return Place(None, lambda _: settings().p, lambda _, x: setattr(settings(), "p", x))


Level = enum.Enum("Level", {f"at{n}": n / 4 for n in range(1, 9)})

WATCHED = {
    "config": lambda: attribute(argparse.Namespace()),
    "underscore": lambda: Place(Plain(), lambda it: it._p, lambda it, x: setattr(it, "_p", x)),
    "deep": deep,
    "frozen dataclass": lambda: attribute(dataclasses.make_dataclass("Frozen", ["p"], frozen=True)(1.0)),
    "slot": lambda: outside(attribute(type("Slotted", (), {"__slots__": ("p",)})())),
    "list": lambda: item([0.0, 1.0], 1),
    "dict": lambda: item({}, "p"),
    "dict's key": lambda: Place({}, lambda it: float(*it), lambda it, x: it.clear() or it.update({str(x): 0})),
    "reordered dict": lambda: Place(
        collections.OrderedDict.fromkeys([0.25, 0.5, 1.5, 1.0]), lambda it: [*it][-1], lambda it, x: it.move_to_end(x)
    ),
    "empty dict": lambda: Place({}, lambda it: it.get("p", 1.0), lambda it, x: x == 1 or it.update({"p": x})),
    "growing list": lambda: Place([], lambda it: it[-1], lambda it, x: it.append(x)),
    "deque": lambda: Place(collections.deque(maxlen=1), lambda it: it[0], lambda it, x: it.append(x)),
    "set": lambda: Place(set(), max, lambda it, x: it.clear() or it.add(x)),
    "enum": lambda: Place(Plain(), lambda it: it.p.value, lambda it, x: setattr(it, "p", Level(x))),
    "NumPy array": lambda: item(np.ones(3), 1),
    "host tensor": lambda: Place(torch.ones(()), lambda it: it * 1, lambda it, x: it.data.fill_(x)),
    "global": lambda: Place(None, lambda _: NUMBER, lambda _, x: globals().update(NUMBER=x)),
    "closure": closure,
    "class attribute": class_attribute,
    "shadowing a class attribute": lambda: class_attribute(lambda it, x: x == 1 or setattr(it, "p", x)),
    "the class itself": lambda: class_attribute(give_another_class),
    "replaced method": lambda: class_attribute(lambda it, x: setattr(type(it), "p", property(lambda _: x))),
    "property": lambda: computed("p", property, lambda it: it.p),
    "__float__": lambda: computed("__float__", lambda f: f, float),
    "computed name": lambda: Place(Plain(), lambda it: getattr(it, "".join("qz")), lambda it, x: setattr(it, "qz", x)),
    "default argument": default_argument,
    "function's attribute": lambda: attribute(lambda: None),
    "partial": lambda: Place(functools.partial(lambda p: p), lambda it: it(), lambda it, x: it.keywords.update(p=x)),
    "torch's decorator": lambda: decorated(torch.no_grad()),
    "context manager": in_a_context_manager,
    "module": lambda: outside(attribute(types.ModuleType("config"))),
    "import inside": imported_inside,
    "environment": lambda: Place(None, lambda _: float(os.environ["P"]), lambda _, x: os.environ.update(P=str(x))),
    "module by its name": lambda: imported_inside()._replace(read=lambda _: importlib.import_module("hiding_place").p),
    "inside torch": lambda: Place(None, lambda _: nn.Module.hidden, lambda _, x: setattr(nn.Module, "hidden", x)),
    "swapped __dict__": lambda: Place(Plain(), lambda it: it.p, lambda it, x: setattr(it, "__dict__", {"p": x})),
    "weak reference": weakly_held,
}  # fmt: skip
UNWATCHED = {
    "file": in_a_file,
    "array.array": lambda _: outside(item(array.array("d", [1]), 0)),
    "context variable": lambda _: in_a_context_variable(),
    "cached singleton": lambda _: cached_singleton(),
    "globals()": lambda _: WATCHED["global"]()._replace(read=lambda _: globals()["number".upper()]),
    "large array": lambda _: outside(item(np.ones(2**18), 1)),
}  # fmt: skip
# Where the number is read, and how many of the 7 graphs of a GPU are lost if that code runs eagerly.
SITES = {"forward": 2, "backward": 2, "target logits": 2, "negatives": 2, "optimiser": 1}
MOMENTS = ("before the step", "before the head", "after the head")


@pytest.fixture
def hide(compare, gpus, monkeypatch):
    """Trains on one GPU, with a number in that place which is read at that site, and changes at those steps."""
    monkeypatch.setitem(sys.modules, "hiding_place", types.ModuleType("hiding_place"))
    monkeypatch.setenv("P", "1")
    monkeypatch.setattr(nn.Module, "hidden", 1.0, raising=False)

    def hide(make_place, site, moment, numbers):
        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, layer):
                ctx.layer = layer
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                return gradient * type(ctx.layer).read(ctx.layer._holder), None

        class Layer(nn.Module):
            def forward(self, x):
                if site == "forward":
                    return (x * Layer.read(self._holder)).tanh()
                return Scaled.apply(x, self) if site == "backward" else x

        class Hiding(Margin):
            def negatives(self, cos, batch):
                return cos * Hiding.read(self._holder)

        def scaled_logits(branch, *arguments):
            return LOGITS_OF_TARGETS(branch, *arguments) * Layer.read(branch._holder)

        def scale_the_bias(optimizer, *_):
            optimizer.param_groups[0]["params"][-1].grad.mul_(Layer.read(optimizer._holder))

        class Changing(Trainer):
            def build(self):
                super().build()
                self.place = make_place()
                self.place.write(self.place.holder, 1.0)
                Layer.read = Hiding.read = staticmethod(self.place.read)

            def change(self, now):
                if now == moment and self.step in numbers:
                    self.place.write(self.place.holder, numbers[self.step])
                    assert self.place.read(self.place.holder) == numbers[self.step]

            def train_step(self, batch):
                optimizer = self.components.by_name["backbone"].optimizers[0].optimizer
                owners = {
                    "target logits": self.head.am_branches[0],
                    "negatives": self.head.margin,
                    "optimiser": optimizer,
                }
                owners.get(site, self.replicas.backbones[0].body[2])._holder = self.place.holder
                if self.step == 1 and site == "optimiser":
                    optimizer.register_step_pre_hook(scale_the_bias)
                self.change("before the step")
                super().train_step(batch)

            def compute_loss(self, features, batch):
                self.change("before the head")
                loss = super().compute_loss(features, batch)
                self.change("after the head")
                return loss

        monkeypatch.setitem(MARGINS, "hiding", Hiding)
        if site == "target logits":
            monkeypatch.setattr(Branch, "logits_of_targets", scaled_logits)
        more = ["--gpus", gpus[1].index, "--batch_size", 4, "--loss", "hiding" if site == "negatives" else "am"]
        return compare(*more, trainer=Changing, layer=Layer, stops=(max(numbers) + 1,))

    return hide


LOGITS_OF_TARGETS = Branch.logits_of_targets


@pytest.mark.parametrize("name", [*WATCHED, *UNWATCHED])
def test_a_number_hidden_anywhere(hide, name, tmp_path):
    draw = random.Random(name)
    site, moment = draw.choice(list(SITES)), draw.choice(MOMENTS)
    numbers = {2: draw.choice([0.25, 0.5, 1.5])}
    replays, notes = hide(WATCHED.get(name) or functools.partial(UNWATCHED[name], tmp_path), site, moment, numbers)
    assert (replays[-1], len(notes)) == ((7, 0) if name in WATCHED else (7 - SITES[site], 1))


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("site", SITES)
def test_a_closure_that_changes_at_any_moment_of_a_step(hide, site, moment):
    replays, notes = hide(closure, site, moment, {2: 0.5})
    assert (replays[-1], notes) == (7, [])


def annealing(change):
    class Annealing(Trainer):
        def train_step(self, batch):
            change(self)
            super().train_step(batch)

    return Annealing


def test_a_dropout_rate_that_is_annealed_in_a_config_object(compare):
    def layer():
        made = Applies(lambda self, x: F.dropout(x, self.cfg.p))
        made.cfg = types.SimpleNamespace()
        return made

    def anneal(trainer):
        for backbone in trainer.replicas.backbones:
            backbone.body[2].cfg.p = 0.5 / trainer.step

    replays, (note,) = compare(trainer=annealing(anneal), layer=layer, stops=(6,))
    assert replays == [ALL] * 4 + [BUT_THE_BACKBONE] * 2
    assert "the backbone reads SimpleNamespace.p, which changes every few steps" in note


def test_a_private_number_of_a_margin_that_is_annealed(compare, monkeypatch):
    class Annealed(Margin):
        def negatives(self, cos, batch):
            return cos * self._t

    monkeypatch.setitem(MARGINS, "annealed", Annealed)
    trainer = annealing(lambda self: setattr(self.head.margin, "_t", 1 / self.step))
    replays, (note,) = compare("--loss", "annealed", "--workspace_mib", 0.002, trainer=trainer, stops=(6,))
    assert replays[-1] == ALL - 2 * 2
    assert "the head's sweep" in note


def test_values_that_the_code_never_reads_and_values_on_the_gpu_cost_no_capture(compare, monkeypatch):
    class Running(Margin):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.register_buffer("mean", torch.zeros(()))

        def update(self, batch):
            self.mean = batch.cos.mean()  # a new tensor in each step

        def negatives(self, cos, batch):
            return cos + self.mean

    def change(trainer):
        for backbone, device in zip(trainer.replicas.backbones, trainer.devices, strict=True):
            if trainer.step == 1:
                backbone.body[2].trainer, backbone.body[2].gain = trainer, torch.ones((), device=device)
            backbone.body[2].gain.mul_(0.9)

    monkeypatch.setitem(MARGINS, "running", Running)
    monkeypatch.setattr(cache, "MOST_CHECKS_IN_A_ROW", 1)
    layer = functools.partial(Applies, lambda self, x: (x * self.gain * self.trainer.options.lr).tanh())
    assert compare("--loss", "running", trainer=annealing(change), layer=layer) == ([ALL] * 4, [])


def counting(layer, x):
    global NUMBER
    NUMBER += 1
    return x * (NUMBER % 5)


def with_own(**values):
    def make(function):
        layer = Applies(function)
        vars(layer).update({name: value() for name, value in values.items()})
        return layer

    return make


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: Applies(counting), "changes test_watching.NUMBER each time"),
        (lambda: with_own(seen=list)(lambda s, x: s.seen.append(1) or x * len(s.seen)), "changes Applies.seen"),
        (lambda: with_own(n=lambda: np.zeros(1))(lambda s, x: x * float(s.n.__iadd__(1)[0])), "changes Applies.n"),
        (lambda: with_own(n=itertools.count)(lambda s, x: x.roll(next(s.n), 1)), "Applies.n, a count"),
        (lambda: with_own(n=lambda: np.random.default_rng(0))(lambda s, x: x * s.n.random()), "a Generator"),
        (lambda: with_own(n=lambda: random.Random(0))(lambda s, x: x * s.n.random()), "a Random"),
        (lambda: Applies(lambda _, x: x * np.random.rand()), "draws random numbers"),
        (lambda: Applies(lambda _, x: print(end="") or x), "calls print()"),
    ],
    ids=["global", "list", "array", "iterator", "NumPy's generator", "Python's generator", "np.random", "print"],
)
def test_code_with_side_effects_runs_eagerly_and_not_once_too_often(compare, layer, reason):
    replays, (note,) = compare(layer=lambda: globals().update(NUMBER=0) or layer(), stops=(2,))
    assert replays == [BUT_THE_BACKBONE] * 2
    assert reason in note


def test_tensors_that_forward_changes_in_place_change_once_a_step(compare, faces):
    class Drifting(nn.Conv2d):
        def __init__(self):
            super().__init__(4, 4, 1)

        def forward(self, x):
            if not hasattr(self, "count"):
                self.count = torch.zeros((), device=x.device)  # no buffer
            self.weight.data.mul_(0.9)
            return (super().forward(x) + self.count.add_(0.1)).tanh()

    replays, notes = compare("--val_path", faces / "val", "--eval_every", 2, layer=Drifting)
    assert (replays, notes) == ([ALL] * 4, [])


def test_checkpointing_and_hooks_keep_their_graphs_and_new_hooks_are_called(compare):
    handles = []

    class Hooking(Trainer):
        def compute_loss(self, features, batch):
            necks = [backbone.neck for backbone in self.replicas.backbones]
            for backbone in self.replicas.backbones:
                if self.step == 1:
                    backbone.body[1].register_forward_hook(lambda _, __, maps: maps.tanh())
                if self.step == 3:
                    backbone.body[0].weight.register_hook(lambda gradient: 2 * gradient)
            if self.step == 4:
                handles.append(
                    nn.modules.module.register_module_forward_pre_hook(
                        lambda it, x: 0.9 * x[0] if it in necks else None
                    )
                )
            if self.step == 5:
                handles.pop().remove()
            return super().compute_loss(features, batch)

    layer = functools.partial(Applies, lambda _, x: checkpoint(torch.sin, x, use_reentrant=False))
    replays, notes = compare(trainer=Hooking, layer=layer, stops=(5,))
    changed_meanwhile = ALL - 2 * 2  # the backward pass and the head's update run eagerly in such a step
    assert (replays, notes) == ([changed_meanwhile, ALL, *[changed_meanwhile] * 3], [])


def test_a_parameter_that_a_graph_would_not_train_makes_that_part_eager(compare, monkeypatch):
    class WithGains(Trainer):
        def build(self):
            super().build()
            for branch in self.head.am_branches:
                branch.gains = nn.Parameter(torch.ones(len(branch.classes), device=branch.device))

    monkeypatch.setattr(Branch, "logits_of_targets", lambda it, *rest: LOGITS_OF_TARGETS(it, *rest) * it.gains.mean())
    replays, (note,) = compare(trainer=WithGains, stops=(3,))
    assert replays == [ALL - 2 * 2] * 3
    assert "whose gradient a replay would not deliver" in note


@pytest.mark.parametrize("replace", [lambda gradient: None, lambda gradient: gradient.sign()], ids=["None", "new"])
def test_the_optimiser_uses_a_gradient_that_was_replaced(compare, monkeypatch, replace):
    class Replacing(Trainer):
        def build(self):
            super().build()
            sum_gradients = self.replicas.sum_gradients

            def and_replace(dtype):
                total = sum_gradients(dtype)
                for backbone in self.replicas.backbones if self.step == 2 else ():
                    backbone.body[0].weight.grad = replace(backbone.body[0].weight.grad)
                return total

            self.replicas.sum_gradients = and_replace

    replays, notes = compare(trainer=Replacing, stops=(3,))
    assert (replays[-1], notes) == (ALL, [])


def test_what_the_loop_keeps_of_one_step_is_not_overwritten_in_the_next(compare, monkeypatch):
    def remembering(method):
        def remember(branch, *arguments):
            result = method(branch, *arguments)
            earlier = vars(branch).get(method.__name__ + "_before", 0)
            vars(branch)[method.__name__ + "_before"] = result.detach()
            return result + 0.1 * earlier

        return remember

    monkeypatch.setattr(Branch, "forward", remembering(Branch.forward))
    monkeypatch.setattr(Branch, "target_logits", remembering(Branch.target_logits))
    assert compare(stops=(3,)) == ([ALL] * 3, [])


def test_edits_to_the_engine_s_methods_take_effect(compare, monkeypatch):
    target_logits, update = Engine.target_logits, Engine.update
    monkeypatch.setattr(Engine, "target_logits", lambda *arguments: 0.5 * target_logits(*arguments))
    monkeypatch.setattr(Engine, "update", lambda *arguments: update(*arguments[:-1], 4 * arguments[-1]))
    assert compare() == ([ALL] * 4, [])


def test_an_edit_there_that_trains_the_centres_by_another_way_runs_eagerly(compare, monkeypatch):
    def edited(engine, logits_of, weight, *rest):
        return target_logits(engine, logits_of, weight, *rest) + weight.mean()

    target_logits = Engine.target_logits
    monkeypatch.setattr(Engine, "target_logits", edited)
    _, (note,) = compare()
    assert "uses the centres" in note


WRITES = {
    "shrunk centres": lambda weights, gradient, states: weights.mul_(0.99),
    "unit centres": lambda weights, gradient, states: F.normalize(weights, out=weights),
    "momentum": lambda weights, gradient, states: states[0].lerp_(gradient, 0.1),
}


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")  # users would see a traceback
@pytest.mark.parametrize(("write", "sample_rate"), [("shrunk centres", 0.5), ("unit centres", 1), ("momentum", 1)])
def test_an_update_that_writes_in_a_skipped_step_too_is_applied_once_a_step(compare, monkeypatch, write, sample_rate):
    def edited(optimizer, weights, gradient, states, *rest):
        update(optimizer, weights, gradient, states, *rest)
        WRITES[write](weights, gradient, states)

    update = HeadSGD._update
    monkeypatch.setattr(HeadSGD, "_update", edited)
    replays, notes = compare("--num_classes", 400, "--sample_rate", sample_rate, stops=(2, 3))
    assert replays == [ALL - 2] * 3
    assert "the head's update changes the centres" in notes[0]


def test_an_update_that_replaces_the_centres_is_applied_once_a_step(compare, monkeypatch):
    def edited(engine, weight, *rest):
        yield from update(engine, weight, *rest)
        weight.data = 0.9 * weight.data

    update = Engine.update
    monkeypatch.setattr(Engine, "update", edited)
    assert "the head's update changes" in compare(stops=(2,))[1][0]


def test_an_update_that_obeys_found_inf_keeps_its_graph(compare, monkeypatch):
    def edited(optimizer, weights, gradient, states, count, flags, *rest):
        update(optimizer, weights, gradient, states, count, flags, *rest)
        weights.copy_(torch.where(flags[0] == 0, F.normalize(weights), weights))

    update = HeadSGD._update
    monkeypatch.setattr(HeadSGD, "_update", edited)
    assert compare() == ([ALL] * 4, [])


def test_a_write_that_changes_nothing_at_first_is_not_repeated_after_a_validation(compare, monkeypatch, faces):
    class Shrinking(Trainer):
        def train_step(self, batch):
            factors.update({device: torch.ones((), device=device) for device in self.devices if self.step == 1})
            for factor in factors.values():
                factor.fill_(1 - (self.step - 1) / 16)
            super().train_step(batch)

    def edited(optimizer, weights, *rest):
        update(optimizer, weights, *rest)
        weights.mul_(factors[weights.device])

    update, factors = HeadSGD._update, {}
    monkeypatch.setattr(HeadSGD, "_update", edited)
    assert compare("--val_path", faces / "val", "--eval_every", 2, trainer=Shrinking) == ([ALL] * 4, [])


@pytest.mark.parametrize(
    ("owner", "name", "write"),
    [
        (Sweep, "forward", lambda sweep: sweep.weight.mul_(0.9)),
        (Engine, "target_logits", lambda engine, logits_of, weight, *_: weight.detach().mul_(0.9)),
        (Engine, "target_logits", lambda *arguments: arguments[-1].clamp_(0, 5)),
    ],
)
def test_a_forward_pass_that_changes_the_centres_or_its_inputs_does_so_once(compare, monkeypatch, owner, name, write):
    def edited(*arguments):
        write(*arguments)
        return original(*arguments)

    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, edited)
    assert "changes the centres" in compare(stops=(2,))[1][0]


def test_an_edit_around_the_replicas_forward_pass_takes_effect(compare, monkeypatch):
    def edited(replicas, piece, *rest):
        outputs = forward(replicas, [each._replace(pixels=each.pixels.flip(2)) for each in piece], *rest)
        return [each | {"features": each["features"].tanh()} for each in outputs]

    forward = Replicas._forward
    monkeypatch.setattr(Replicas, "_forward", edited)
    assert compare(stops=(2,)) == ([ALL] * 2, [])


@pytest.mark.parametrize(
    "edit",
    [lambda run, x: run(x) and run(x), lambda run, x: run([each._replace(pixels=each.pixels / 2) for each in x])],
)
def test_an_edit_there_that_a_graph_cannot_serve_is_refused(flags, monkeypatch, edit):
    forward = Replicas._forward
    monkeypatch.setattr(Replicas, "_forward", lambda it, piece, graphs: edit(lambda x: forward(it, x, graphs), piece))
    with refused("--no_cuda_graphs"):
        run_train(*flags, "--gpus", 0)


def test_a_side_loss_in_an_attribute_gets_its_gradient(compare):
    def keep(layer, x):
        layer.side_loss = x.square().mean()
        return x

    class WithSideLoss(Trainer):
        def compute_loss(self, features, batch):
            terms = [backbone.body[2].side_loss.to(features.device) for backbone in self.replicas.backbones]
            return super().compute_loss(features, batch) + sum(terms)

    replays, (note,) = compare(trainer=WithSideLoss, layer=lambda: Applies(keep), stops=(2,))
    assert replays == [BUT_THE_BACKBONE] * 2
    assert "changes Applies.side_loss each time" in note


def test_a_change_that_nothing_shows_is_found_by_a_later_comparison(flags, monkeypatch, capsys, tmp_path):
    """PyTorch's own functions are trusted to depend on their arguments alone."""
    monkeypatch.setattr(cache, "FIRST_COMPARISON", 2)
    monkeypatch.setitem(
        BACKBONES, "x", lambda dim, _: small(dim, Applies(lambda _, x: (x * torch.initial_seed()).tanh()))
    )
    trainer = annealing(lambda self: torch.default_generator.manual_seed(1 if self.step < 5 else 2))
    run_train(*flags, "--gpus", 0, "--backbone", "x", "--max_steps", 10, trainer=trainer)
    assert "the backbone now gives another result as a graph" in capsys.readouterr().err
    assert len(series(tmp_path / "run")) == 10


def test_the_later_comparisons_leave_no_trace(compare, monkeypatch):
    monkeypatch.setattr(cache, "FIRST_COMPARISON", 1)
    assert compare("--loss", "curricularface", "--precision", "bf16", stops=(6,)) == ([ALL] * 6, [])
