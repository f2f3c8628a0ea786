"""No held-out identity is one that the weights have seen, whatever became of the data. Pixels say who is who."""

import random
import shutil
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pytest
from helpers import assert_identical, call, refused, run_train, saved, scores_of, small_run
from PIL import Image
from trainer_helpers import Untrained

import export
from data import open_training_set
from data.builtin import DrawnImages
from tools import audit, prepare
from train import Trainer
from utils.errors import UserError
from utils.training import logger

VIEWS = 4
_DRAWN = DrawnImages(range(90), VIEWS)
WHO = {_DRAWN.load(index).tobytes(): index // VIEWS for index in range(len(_DRAWN))}


def people_in(data):
    return {WHO[data.images.load(index).tobytes()] for index in range(len(data.images))}


def split_of(*flags):
    """Who would be trained on, and who held out."""
    datasets = run_train(*flags, trainer=Untrained).datasets
    return people_in(datasets.train), people_in(datasets.validation["hold_out"])


def write_people(root, numbers, name="person{:02}", views=range(VIEWS)):
    for number in numbers:
        folder = Path(root, name.format(number, place=numbers.index(number)))
        folder.mkdir(parents=True, exist_ok=True)
        for view in views:
            _DRAWN.load(number * VIEWS + view).save(folder / f"{view}.png")
    return Path(root)


def run_audit(run, out, *flags):
    call(audit, "--checkpoint", run, "--out", out, "--threshold", -1, "--gpus", "cpu", "--num_workers", 0, *flags)
    return next(Path(out).glob("passed*"))


def pack(out, *sets, flags=()):
    call(prepare, "--data_path", *sets, "--out", out, "--num_workers", 0, *flags)
    return Path(out)


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logger.Logger, "validation", lambda *_: {})  # its pictures take most of the time


@pytest.fixture
def new(flags):
    return [*flags, "--out_dir", "new", "--max_steps", 1, "--gpus", "cpu"]


@pytest.fixture
def first(new):
    """A run on data/, with 16 identities. It gives those that it trained on, and the four that it held out."""
    write_people("data", range(16))
    flags = [*new, "--data_path", "data", "--hold_out", 4, "--out_dir", "run"]
    split = split_of(*flags)
    run_train(*flags)
    return split


def test_an_audit_s_list_of_trained_identities_has_none_to_hold_out(first, new):
    with refused("have seen 12 of these identities.* leaves 0 .*--keep_unknown"):
        run_train(*new, "--data_path", run_audit("run", "audit"), "--pretrained", "run", "--hold_out", 4)
    whole = run_audit("run", "whole", "--keep_unknown")
    assert split_of(*new, "--data_path", whole, "--pretrained", "run", "--hold_out", 4) == first


@pytest.mark.parametrize("weights", ["run", "run/checkpoints/best", "run/checkpoints/best/backbone.pt", "model.pt"])
def test_a_larger_hold_out_takes_only_unseen_identities(first, new, weights, capsys):
    call(export, "--checkpoint", "run", "--out", "model.pt")
    new += ["--data_path", "data", "--pretrained", weights, "--hold_out", 8]
    with refused("--hold_out 8: .* leaves 4 to validate on; lower it to 4"):
        run_train(*new)
    write_people("data", range(16, 20))
    assert split_of(*new) == (first[0], {*first[1], 16, 17, 18, 19})
    assert ("is an export, which names nobody" in capsys.readouterr().err) == (weights == "model.pt")


@pytest.mark.parametrize("how", [[], ["--landmarks", "points.txt"]], ids=["as they are", "aligned"])
def test_a_packed_set_keeps_its_identities(first, new, how):
    write_people("other", range(30, 34), "x{}")
    Path("points.txt").write_text(
        "".join(f"{path} 10 14 21 14 16 20 11 26 20 26\n" for path in Path().glob("*/*/?.png"))
    )
    pack("once", "data", "other", flags=how)
    for name in ("once", pack("twice", "once")):
        more = ["--data_path", name, "--pretrained", "run", "--hold_out", 8]
        found = run_train(*new, *more, trainer=Untrained).datasets.validation["hold_out"].class_names
        assert {int(name[-2:]) for name in found} == {*first[1], 30, 31, 32, 33}


@pytest.mark.parametrize("kind", ["renamed", "new photos", "resized and numbered"])
def test_an_identity_is_known_by_its_images_or_its_name(new, kind):
    name = "{}" if "numbered" in kind else "person{:02}"
    write_people("old", range(8), name, views=[0, 1])
    run_train(*new, "--data_path", "old", "--out_dir", "run")
    views, name = ([2, 3], name) if kind == "new photos" else ([0, 1], "n{}" if kind == "renamed" else name)
    name = {"person{:02}": "PERSON{}", "{}": "{:04}"}.get(name, name)
    write_people("data", range(12), name, views)
    if "resized" in kind:
        for path in Path("data").glob("*/*"):
            Image.open(path).resize((40, 40)).save(path)
    new += ["--data_path", "data", "--pretrained", "run"]
    held_out = run_train(*new, "--hold_out", 4, trainer=Untrained).datasets.validation["hold_out"]
    assert set(held_out.class_names) == set(map(name.format, range(8, 12)))
    with refused("leaves 4 to validate on"):
        run_train(*new, "--hold_out", 5)
    apart = [*new, "--hold_out", 5, "--shared_names", "apart"]
    with refused("leaves 4 to validate on") if kind == "renamed" else nullcontext():  # an image is never overruled
        run_train(*apart, trainer=Untrained)


def test_nodes_agree_on_who_is_held_out(first, new, nodes, tmp_path):
    flags = [*new, "--data_path", tmp_path / "data", "--pretrained", tmp_path / "run", "--out_dir", tmp_path / "new"]
    nodes(*[[*flags, "--hold_out", 4, "--keep_centers", "--ema", 0.9]] * 2)
    assert split_of("--resume", "new") == first


def test_what_a_grandparent_saw_is_remembered_without_it(first, new):
    write_people("other", range(20, 26))
    run_train(*new, "--data_path", "other", "--pretrained", "run", "--out_dir", "second")
    shutil.rmtree("run")
    assert split_of(*new, "--data_path", "data", "--pretrained", "second", "--hold_out", 4) == first
    with refused("leaves 4 to validate on"):
        run_train(*new, "--data_path", "data", "--pretrained", "second", "--hold_out", 5)


def test_evaluating_and_resuming_use_the_run_s_own_identities(first, capsys):
    expected, (gone, *others) = scores_of("run"), sorted(first[1])
    assert Path("run/held_out.jsonl").read_text().split() == [f'"person{each:02}"' for each in sorted(first[1])]
    write_people("data", range(16, 56))
    assert scores_of("run") == expected
    for number in (*range(16, 56), gone):
        shutil.rmtree(f"data/person{number:02}")
    assert scores_of("run") == scores_of("run", "--val_path", write_people("others", others))
    assert f"1 of the 4 identities that run holds out, such as 'person{gone:02}', are gone" in capsys.readouterr().err
    assert split_of("--resume", "run") == (first[0], set(others))
    for number in others[1:]:
        shutil.rmtree(f"data/person{number:02}")
    with refused("fewer than two of the identities that run holds out are in"):
        scores_of("run")


def test_a_resume_never_trains_on_a_held_out_identity(first):
    with refused("a resumed run keeps the 4 identities that it holds out"):
        run_train("--resume", "run", "--hold_out", 3)
    assert people_in(run_train("--resume", "run", "--hold_out", 0, trainer=Untrained).datasets.train) == first[0]
    trained, held = (f"data/person{min(each):02}" for each in first)
    shutil.copy(f"{held}/1.png", f"{trained}/stray.png")
    with refused(f"the class '{Path(trained).name}' now shares images with an identity that run holds out"):
        run_train("--resume", "run")


@pytest.mark.parametrize("name", ["person{:02}", "other{}"])
def test_two_sets_with_the_same_files(new, name):
    write_people("a", range(12))
    write_people("b", range(12), name)
    trained, held = split_of(*new, "--data_path", "a", "b", "--hold_out", 4, "--shared_names", "apart")
    assert len(held) == 4
    assert trained == set(range(12)) - held


@pytest.mark.parametrize("form", ["joined", "packed", "packed twice", "audited", "packed and joined"])
def test_two_sets_with_other_photos_under_the_same_names(new, form):
    sets = [write_people("a", range(12), "é{}", [0, 1]), write_people("b", range(12), "E\u0301{:02}", [2, 3])]
    with refused(r"a and .*b both have the name .*\(shared names: 12\).* --shared_names same .* --shared_names apart"):
        pack("once", *sets) if "packed" in form else run_train(*new, "--data_path", *sets)
    new += ["--shared_names", "same"]
    if "packed" in form:
        sets = [pack("once", *sets, flags=new[-2:])]
    if form == "packed twice":
        sets = [pack("twice", "once")]
    if form == "packed and joined":
        sets.append(write_people("c", range(12), "é{}", [3]))
    if form == "audited":
        run_train(*new, "--data_path", *sets, "--out_dir", "run")
        sets = [run_audit("run", "audit")]
    trained, held = split_of(*new, "--data_path", *sets, "--hold_out", 5)
    assert len(run_train(*new, "--data_path", *sets, trainer=Untrained).datasets.train.class_names) == 12
    assert len(held) == 5
    assert trained == set(range(12)) - held


def test_data_that_has_moved(first):
    expected = scores_of("run")
    Path("data").rename("elsewhere")
    with refused("data, which run validates on, is not there: name its place with --data_path"):
        scores_of("run")
    assert scores_of("run", "--data_path", "elsewhere") == expected
    assert scores_of("run", "--data_path", pack("packed", "elsewhere")) == expected
    assert split_of("--resume", "run", "--data_path", "elsewhere") == first


def test_a_validation_set_that_the_weights_have_seen_is_refused(first, new, capsys):
    renamed, other = write_people("renamed", range(16), "n{}"), write_people("other", range(20, 26))
    call(export, "--checkpoint", "run", "--out", "model.pt")
    for attempt in (
        lambda *more: scores_of("run", "--val_path", renamed, *more),
        lambda *more: scores_of("model.pt", "--val_path", renamed, *more),
        lambda *more: run_train(*new, "--data_path", other, "--val_path", renamed, "--pretrained", "run", *more),
    ):
        with refused("48 of the 64 queries of the validation set renamed are training images.* --allow_overlap"):
            attempt()
        attempt("--allow_overlap")
        assert "warning: 48 of the 64 queries" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["same folder name", "audited", "packed", "renumbered", "strangers"])
def test_centres_follow_their_identities(new, kind, capsys):
    write_people("old/train", range(8), "{}")
    run_train(*new, "--data_path", "old/train", "--out_dir", "run")
    extra = write_people("more/train", range(20, 24), "{place}")  # its classes are called 0 to 3 as well
    sets = {
        "same folder name": lambda: ["old/train", extra],
        "audited": lambda: [run_audit("run", "audit"), extra],
        "packed": lambda: [pack("packed", extra, "old/train", flags=["--shared_names", "apart"])],
        "renumbered": lambda: [write_people("data", [20, 7, 6, 5, 4, 3, 2, 1, 0], "{place}")],
        "strangers": lambda: [extra],
    }[kind]()
    new += ["--data_path", *sets, "--pretrained", "run", "--keep_centers", "--max_steps", 0, "--shared_names", "apart"]
    data = run_train(*new, trainer=Untrained).datasets.train
    assert f"centres:    {0 if kind == 'strangers' else 8} kept" in capsys.readouterr().out
    run_train(*new)
    before, after = (saved(Path(name))["head/weight"] for name in ("run", "new"))
    for index, label in enumerate(data.labels):
        if (person := WHO[data.images.load(index).tobytes()]) < 8:
            assert_identical(after[label], before[person])
        else:
            assert not (after[label] == before).all(1).any()


def test_a_centre_goes_to_the_class_with_most_of_its_images(new):
    write_people("data", range(6), "{}")
    run_train(*new, "--data_path", "data", "--out_dir", "run")
    for view in range(VIEWS):  # class 1 begins and ends with images of class 0, which keeps the others
        Path(f"data/1/{view}.png").rename(f"data/1/5{view}.png")
    Path("data/0/1.png").rename("data/1/0.png")
    Path("data/0/2.png").rename("data/1/9.png")
    run_train(*new, "--data_path", "data", "--pretrained", "run", "--keep_centers", "--max_steps", 0)
    assert_identical(saved(Path("new"))["head/weight"], saved(Path("run"))["head/weight"])


class Walk:
    """A user who trains, audits, packs, joins, grows and moves sets at random, and notes whom each run has seen."""

    def __init__(self, seed, faces):
        self.draw, self.count, self.people = random.Random(seed), 0, 0
        self.flags = [*small_run(faces, "unused"), "--max_steps", 1, "--gpus", "cpu", "--batch_size", 4]
        self.flags += ["--shared_names", "apart"]  # its sets number their people anew, so only the images tell
        self.scored = Counter()
        self.sets, self.seen, self.data_of, self.checked = [], {}, {}, 0
        self.collect()

    def name(self):
        self.count += 1
        return Path(f"{self.count}", self.draw.choice(["train", "data"]))

    def some_sets(self):
        return self.draw.sample(self.sets, min(len(self.sets), self.draw.randint(1, 2)))

    def collect(self):
        """Partly of people that other sets have."""
        numbers = [*range(max(0, self.people - self.draw.randint(0, 4)), min(90, self.people + 8))]
        self.people = numbers[-1] + 1
        self.sets.append(write_people(self.name(), numbers, self.draw.choice(["person{}", "{place}", "n{place}x"])))

    def grow(self):
        folder = self.draw.choice([each for each in self.sets if any(each.glob("*/*.png"))])
        write_people(folder, range(self.people, min(90, self.people + 3)), "late{}")
        self.people += 3

    def pack(self):
        self.sets.append(pack(self.name(), *self.some_sets(), flags=["--shared_names", "apart"]))

    def audit(self):
        run = self.draw.choice(list(self.seen))
        more = self.draw.choice([[], ["--keep_unknown"]])
        self.sets.append(run_audit(run, self.name(), "--data_path", *self.data_of[run], *more))

    def move(self):
        """By a copy, because an audit's list names the old place."""
        old = self.draw.choice([each for each in self.sets if each.is_dir()])
        self.sets[self.sets.index(old)] = moved = shutil.copytree(old, self.name().with_name(old.name))
        for run, sets in self.data_of.items():
            self.data_of[run] = [moved if sets == [old] else each for each in sets]

    def train(self):
        run, parent, sets = self.name(), self.draw.choice([None, *self.seen][-2:]), self.some_sets()
        flags = [*self.flags, "--data_path", *sets, "--out_dir", run, "--hold_out", self.draw.randint(2, 4)]
        if parent:
            flags += ["--pretrained", parent, *self.draw.choice([[], ["--keep_centers"]])]
        seen = self.seen.get(parent, set())
        unseen = set().union(*(people_in(open_training_set(each)) for each in sets)) - seen
        try:
            self.check(run, seen, flags)
            self.data_of[run] = sets
        except UserError as error:
            assert "--hold_out" in str(error)
            assert len(unseen) < 6

    def score(self):
        """With a run or its export, on any set and on the newest. All of a person's images go together here."""
        run = self.draw.choice(list(self.seen))
        model = self.draw.choice([run, run / "model.pt"])
        if model != run:
            call(export, "--checkpoint", run, "--out", model)
        for data in (self.draw.choice(self.sets), self.sets[-1]):
            is_seen = bool(people_in(open_training_set(data)) & self.seen[run])
            with refused("are training images") if is_seen else nullcontext():
                assert scores_of(model, "--val_path", data)["queries"]
            self.scored[is_seen] += 1

    def resume(self):
        run = self.draw.choice(list(self.seen))
        try:
            self.check(run, self.seen[run], ["--resume", run, "--max_steps", 9, "--data_path", *self.data_of[run]])
        except UserError as error:
            assert "late" in str(error)  # the set has grown since

    def check(self, run, seen, flags):
        class Watched(Trainer):
            def train(self):
                splits.append((people_in(self.datasets.train), people_in(self.datasets.validation["hold_out"])))
                return super().train()

        splits = []
        run_train(*flags, trainer=Watched)
        self.seen[run] = seen | splits[0][0]
        assert not self.seen[run] & splits[0][1]
        self.checked += 1


@pytest.mark.parametrize("seed", range(4))
def test_a_random_walk_never_holds_out_or_scores_an_identity_that_was_seen(seed, faces):
    walk = Walk(seed, faces)
    walk.train()
    moves = [walk.collect, walk.grow, walk.pack, walk.audit, walk.move, walk.resume] * 2
    for move in walk.draw.sample(moves, len(moves)):
        move()
        walk.train()
        walk.score()
    assert walk.checked >= 5
    assert walk.scored[True]
    assert walk.scored[False]
