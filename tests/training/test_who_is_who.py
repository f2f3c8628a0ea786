"""One rule says which classes are one identity, and no score on training images is reported."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
from gallery_helpers import images_in, write_people
from helpers import call, refused, run_train, saved, scores_of, series
from trainer_helpers import Untrained

import export
from data import open_training_set, reading
from tools import compare, prepare
from tools.exporting import script


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def flags(flags):
    return [*flags, "--out_dir", "run", "--max_steps", 1, "--gpus", "cpu", "--batch_size", 4]


def people(folder, numbers, views=range(3), name="N{}".format):
    write_people(Path(folder), numbers, views, name)
    return Path(folder)


def datasets(*flags):
    return run_train(*flags, trainer=Untrained).datasets


def sizes(data):
    return {name: int((data.labels == label).sum()) for label, name in enumerate(data.class_names)}


def pack(out, *flags):
    call(prepare, "--out", out, "--num_workers", 0, "--data_path", *flags)
    return open_training_set(Path(out))


def test_a_packed_root_leaves_its_validation_behind(flags, market):
    shutil.copytree(market, "root")
    run_train(*flags, "--data_path", "root")
    pack("packed", "root")
    assert scores_of("run", "--data_path", "packed")["map"] == pytest.approx(series(Path("run"), "val/map")[-1])
    with refused("96 of the 96 queries of the validation set packed are training images"):
        scores_of("run", "--val_path", "packed")
    Path("root").rename("moved")
    with refused("root, which run validates on, is not there: name its place with --val_path"):
        scores_of("run", "--data_path", "packed")
    assert scores_of("run", "--data_path", "moved")["queries"] == 5


@pytest.mark.parametrize("kind", ["folder", "pairs.txt", "pairs.bin", "root"])
def test_renamed_copies_of_training_images_are_refused(flags, faces, kind):
    copies = []
    for number, path in enumerate(images_in(faces / "train")[:40]):
        part = f"root/{'query' if number % 8 == 0 else 'gallery'}" if kind == "root" else "folder"
        Path(f"{part}/x{number // 8}").mkdir(parents=True, exist_ok=True)
        copies.append(shutil.copy(path, f"{part}/x{number // 8}/copy{number}.png"))
    pairs = [(copies[i], copies[i + (1 if i % 2 else 8)], i % 2) for i in range(20)]
    Path("pairs.txt").write_text("".join(f"{one} {other} {same}\n" for one, other, same in pairs))
    encoded = [Path(path).read_bytes() for pair in pairs for path in pair[:2]]
    Path("pairs.bin").write_bytes(pickle.dumps((encoded, [bool(pair[2]) for pair in pairs])))
    with refused(r"(\d+) of the \1 queries .* are training images.*--allow_overlap"):
        run_train(*flags, "--val_path", kind)
    assert not Path("run").exists()
    run_train(*flags)
    with refused("are training images"):
        scores_of("run", "--val_path", kind)


def test_one_copy_in_a_hundred_is_noted_and_two_are_refused(flags, faces, capsys):
    val = people("val", range(10), range(10))
    shutil.copy(faces / "train/person00/0.png", val / "N0/0.png")
    (val / "N1").rename(val / "PERSON5")
    datasets(*flags, "--val_path", val)
    said = capsys.readouterr().err
    assert "note: 1 of the 100 queries of the validation set val are training images" in said
    assert "note: 2 identities of the validation set val share a name or an image with training" in said
    shutil.copy(faces / "train/person00/1.png", val / "N0/1.png")
    with refused("2 of the 100 queries"):
        datasets(*flags, "--val_path", val)


def test_a_closed_set_searches_its_training_images(flags, faces, capsys):
    rows = [f"{path},{path.parent.name},{'train' if int(path.stem) else 'test'}" for path in images_in(faces / "train")]
    Path("all.csv").write_text("\n".join(["path,label,split", *rows]))
    Path("all.toml").write_text('path = "all.csv"\nquery = { split = "test" }\ngallery = { split = "train" }')
    run_train(*flags, "--data_path", "all.toml")
    assert scores_of("run")["queries"] == 12
    assert "training images" not in capsys.readouterr().err


@pytest.mark.parametrize("model", ["model.pt", "model.onnx"])
def test_an_export_knows_its_training_images(flags, faces, model, monkeypatch):
    monkeypatch.setattr(script, "MOST_IN_ONNX", 24)  # of 96
    run_train(*flags)
    call(export, "--checkpoint", "run", "--out", model, *["--opset", 13] * (model == "model.onnx"))
    with refused("96 of the 96 queries"):
        scores_of(model, "--val_path", faces / "train")
    assert scores_of(model, "--val_path", faces / "val")["queries"] == 20


@pytest.mark.parametrize("names", [("Ada", "ada"), ("Jos\u00e9", "Jose\u0301"), ("007", "7")], ids=ascii)
def test_two_spellings_are_one_identity(flags, names):
    for number in range(8):
        people("data", [number], [0, 1], lambda n: f"{'abcdefgh'[n]}_{names[0]}")
        people("data", [number], [2, 3], lambda n: f"{'abcdefgh'[n]}_{names[1]}")
    for more, each in (([], 4), (["--shared_names", "apart"], 2)):
        found = datasets(*flags, "--data_path", "data", "--hold_out", 4, *more)
        trained, held = sizes(found.train), sizes(found.validation["hold_out"])
        assert {name[0] for name in trained} == set("abcdefgh") - {name[0] for name in held}
        assert {*trained.values(), *held.values()} == {each}
    assert set(sizes(datasets(*flags, "--val_path", "data").validation["data"]).values()) == {4}
    assert set(sizes(pack("packed", "data")).values()) == {4}


@pytest.mark.parametrize("name", ["N{}", "{}"])
def test_joined_sets_that_share_a_name_need_a_word_on_it(flags, name):
    people("photos", [0, 1, 2], name=name.format)
    people("newcomers", [2, 3], [3, 4], name.format)
    pack("packed", "photos")
    for first in ("photos", "packed"):
        sets, shared = [*flags, "--data_path", first, "newcomers"], name.format(2)
        with refused(f"newcomers both have the name '{shared}'.* --shared_names same"):
            datasets(*sets)
        same, apart = (sizes(datasets(*sets, "--shared_names", word).train) for word in ("same", "apart"))
        assert (list(same.values()), list(apart.values())) == ([3, 3, 5, 2], [3, 3, 3, 2, 2])
        assert same[f"{first}/{shared}"] == 5
    run_train(*sets, "--shared_names", "same")
    run_train("--resume", "run", "--max_steps", 2)
    assert len(saved(Path("run"))["head/weight"]) == 4


def test_only_leading_zeros_make_no_difference():
    names = ["1.05", "1.5", "00a1", "0a01", "m.01b05", "m.01b5"]
    assert len(open_training_set(people("data", range(6), name=names.__getitem__)).class_names) == 6


def test_a_shared_image_joins_two_classes_and_a_placeholder_joins_none(flags):
    people("a", range(4))
    people("b", range(4, 8))
    shutil.copy("a/N0/0.png", "b/N4/copy.png")
    for folder in ("a/N1", "a/N2", "b/N5", "b/N6"):
        Path(folder, "nophoto.png").write_bytes(b"a placeholder")
    found = sizes(datasets(*flags, "--data_path", "a", "b").train)
    assert found == {"a/N0": 7, "a/N1": 4, "a/N2": 4, "a/N3": 3, "b/N5": 4, "b/N6": 4, "b/N7": 3}


def test_sets_that_number_their_identities_themselves_stay_apart(flags, market):
    shutil.copytree(market, "other")
    pack("packed", market)
    people("numbered", range(1, 5), name=str)
    for more in ([], ["--shared_names", "same"]):
        assert (
            len(datasets(*flags, "--data_path", market, "other", "packed", "numbered", *more).train.class_names) == 40
        )


def test_a_number_alone_keeps_no_centre_and_is_not_held_out(flags, capsys):
    run_train(*flags, "--data_path", people("old", range(6), name=str))
    flags += ["--data_path", people("new", range(6), [5, 6], str), "--pretrained", "run", "--out_dir", "grown"]
    for more, kept in (([], 0), (["--shared_names", "same"], 6), (["--shared_names", "apart"], 0)):
        datasets(*flags, "--keep_centers", *more)
        assert f"centres:    {kept} kept" in capsys.readouterr().out
    with refused("leaves 0 .* --shared_names apart if equal names or numbers are different"):
        datasets(*flags, "--hold_out", 2)
    assert len(datasets(*flags, "--hold_out", 2, "--shared_names", "apart").train.class_names) == 4


def test_two_zips_that_count_from_0():
    for number, name in enumerate("ab"):
        folder = people(name, range(4 * number, 4 * number + 4), name=lambda n: str(n % 4))
        with zipfile.ZipFile(f"{name}.zip", "w") as archive:
            archive.writestr("0/0.dng", "the original of 0.png")
            archive.writestr("0/1.dng", "and of 1.png")
            for path in images_in(folder):
                archive.write(path, path.relative_to(folder))
    with refused("a.zip and b.zip both have the folder '0': pass --shared_names"):
        pack("packed", "a.zip", "b.zip")
    assert sizes(pack("apart", "a.zip", "b.zip", "--shared_names", "apart")) == {
        f"{name}.zip/{number}": 3 for name in "ab" for number in range(4)
    }
    assert sizes(pack("same", "a.zip", "b.zip", "--shared_names", "same")) == dict.fromkeys("0123", 6)


@pytest.mark.parametrize("title", ["species", "Dataset"])
def test_labels_that_recur_under_two_species(title):
    def table(label, kind):
        rows = [(path, int(path.parent.name[1:])) for path in images_in(people("photos", range(10)))]
        lines = [f"{path},{label(number)},{kind(number, int(path.stem))}" for path, number in rows]
        Path("t.csv").write_text("\n".join([f"path,identity,{title}", *lines]))
        return open_training_set(Path("t.csv"))

    def of_two_kinds():
        return table(lambda number: number % 5, lambda number, _: ["cat", "dog"][number // 5])

    with refused(f"5 labels recur in column '{title}', such as '0' under 'cat' and 'dog': pass --shared_names"):
        of_two_kinds()
    with reading(shared_names="apart"):
        assert sizes(of_two_kinds()) == {f"{kind}/{number}": 3 for kind in ("cat", "dog") for number in range(5)}
    with reading(shared_names="same"):
        assert sizes(of_two_kinds()) == dict.fromkeys("01234", 6)
    Path("t.toml").write_text('path = "t.csv"\nskip_labels = ["new"]')
    with reading(shared_names="apart"):
        table(lambda number: min(number, 5) % 5 or "new", lambda n, view: ["cat", "Cat"][view % 2] if n < 7 else "dog")
    assert sizes(open_training_set(Path("t.toml"))) == dict.fromkeys("1234", 3)
    assert len(table(str, lambda _, view: ["cat", "Cat", ""][view]).class_names) == 10
    assert len(table("cadddb1636b{}".format, lambda _, view: ["killer", "kiler"][view % 2]).class_names) == 10


def test_a_hold_out_leaves_identities_with_two_images(flags):
    people("data", range(5))
    people("data", range(5, 30), [0])
    with refused("--hold_out 5: 5 of the 30 identities have two images or more.* choose from 2 to 3"):
        datasets(*flags, "--data_path", "data", "--hold_out", 5)
    assert sorted(sizes(datasets(*flags, "--data_path", "data", "--hold_out", 3).train).values())[-3:] == [1, 3, 3]


@pytest.mark.parametrize("what", ["data", "weights"])
def test_runs_whose_inputs_changed_under_one_path_are_not_seeds(flags, faces, what):
    def change(number):
        if what == "data":
            Path("set.toml").write_text(f'path = "{faces}/train"\nskip_labels = ["person0{number}"]')
            return ["--data_path", "set.toml"]
        run_train(*flags, "--seed", number, "--out_dir", f"parent{number}")
        call(export, "--checkpoint", f"parent{number}", "--out", "first.pt")
        return ["--pretrained", "first.pt"]

    for number, seeds in enumerate([(0, 1), (2,)]):
        more = change(number)
        for seed in seeds:
            run_train(*flags, *more, "--val_path", faces / "val", "--seed", seed, "--out_dir", f"runs/{seed}")
    for more, counts in (([], ["2", "1"]), (["--ignore", what], ["3"])):
        call(compare, *sorted(Path("runs").iterdir()), "--out", "table.csv", *more)
        titles, *rows = (line.split(",") for line in Path("table.csv").read_text().splitlines())
        assert [row[titles.index("runs")] for row in rows] == counts
        assert (what in titles) == (not more)
    assert json.loads(Path("runs/0/run.json").read_text())["starts"][0][what]
