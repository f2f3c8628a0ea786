"""No script's output destroys an input, a run's file, or a file of the user's."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import call, metrics, refused, run_train, scores_of, small_run

import embed
import evaluate
import export
from tools import audit, prepare


@pytest.fixture(scope="module")
def original(faces, tmp_path_factory):
    folder = shutil.copytree(faces, tmp_path_factory.mktemp("outputs") / "original")
    run_train(*small_run(faces, folder / "run"), "--val_path", faces / "val", "--max_steps", 2)
    call(export, "--checkpoint", folder / "run", "--out", folder / "m.pt")
    call(prepare, "--data_path", folder / "val", "--out", folder / "packed", "--num_workers", 0)
    (folder / "list.txt").write_text("".join(f"val/person0{i // 4}/{i % 4}.png {i // 4}\n" for i in range(20)))
    (folder / "link.json").symlink_to("run/run.json")
    (folder / "mine.py").touch()
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy", symlinks=True))


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run_audit(*flags):
    call(audit, "--checkpoint", "run", "--out", "audit", "--gpus", "cpu", "--num_workers", 0, *flags)


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (embed, "--checkpoint m.pt --data_path val --out m.pt", "--out m.pt is also an input"),
        (embed, "--checkpoint m.pt --data_path val --out val/../m.pt", "is also an input"),
        (embed, "--checkpoint run --data_path val --out val/person00/0.png", "would change the set"),
        (embed, "--checkpoint m.pt --data_path val --out run/images.npy", "belongs to the run"),
        (embed, "--checkpoint m.pt --data_path val --code mine.py --out mine.py", "is also an input"),
        (evaluate, "--checkpoint run --json run/run.json", "--json run/run.json belongs to the run"),
        (embed, "--checkpoint run --data_path val --out packed/train.rec", "a file of another kind: end .* in .npz"),
        (evaluate, "--checkpoint run --json train/person00/0.png", "a file of another kind"),
        (evaluate, "--checkpoint run --json link.json", "belongs to the run"),
        (evaluate, "--checkpoint run --val_path list.txt --json list.txt", "is also an input"),
        (evaluate, "--checkpoint run --val_path list.txt --plot val/person01/1.png", "one of the images"),
        (evaluate, "--checkpoint run --val_path packed --json packed/train.shardhead.json", "would change the set"),
        (evaluate, "--checkpoint run --json a.png --plot a.png", "give each a file of its own"),
        (export, "--checkpoint run --out run/checkpoints/best/backbone.pt", "lies inside the checkpoint"),
        (audit, "--checkpoint run --out run/checkpoints/audit", "belongs to the run"),
        (prepare, "--data_path val --out run/checkpoints/packed", "belongs to the run"),
    ],
)
def test_an_output_is_never_an_input_or_a_run_s_file(script, flags, message):
    before = everything()
    with refused(message):
        call(script, *flags.split())
    assert everything() == before


def test_results_may_lie_in_a_run_and_replace_earlier_ones():
    for _ in range(2):
        call(evaluate, "--checkpoint", "run", "--json", "run/scores.json", "--plot", "run/a.png", "--num_workers", 0)
        call(export, "--checkpoint", "run", "--out", "run/model.pt")
        run_audit("--out", "run/audit")
    assert json.loads(Path("run/scores.json").read_text()) == scores_of("run")


def test_an_audit_json_of_the_user_s_marks_no_audit():
    Path("audit/passed").mkdir(parents=True)
    for name, text in {"audit.json": '{"due": "May"}', "index.html": "mine", "passed/a.txt": "mine"}.items():
        Path("audit", name).write_text(text)
    before = everything()
    with refused("--out audit already holds audit.json"):
        run_audit("--threshold", -1)
    assert everything() == before


def test_a_second_threshold_leaves_the_first_list():
    run_audit("--threshold", -1)
    before = Path("audit/passed.csv").read_bytes()
    with refused("passed.csv is from an earlier audit, and a run may be training on it"):
        run_audit("--threshold", -0.01)
    run_audit()
    assert Path("audit/passed.csv").read_bytes() == before


@pytest.mark.parametrize("version", [2, 3])
def test_a_run_without_its_checkpoints_is_not_started_anew(flags, version):
    if version == 2:
        record = json.loads(Path("run/run.json").read_text())
        Path("run/run.json").write_text(json.dumps({"format_version": 2, "num_images": record["num_images"]}))
    Path("run/checkpoints").rename("moved")
    before = everything()
    for more in ([], ["--resume", "auto"]):
        with refused("holds a run whose checkpoints are not there.*put checkpoints/ back"):
            run_train(*flags, "--out_dir", "run", *more)
    assert everything() == before


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "classes.jsonl", "images.npy", "checkpoints/best"])
def test_a_run_replaces_no_file_in_a_folder_that_is_no_run(flags, name):
    Path("mine", name).parent.mkdir(parents=True)
    Path("mine", name).write_text('{"mine": 1}')
    before = everything()
    with refused(f"--out_dir mine already holds {Path(name).parts[0]}"):
        run_train(*flags, "--out_dir", "mine", "--resume", "auto")
    assert everything() == before


def test_a_run_takes_no_class_s_folder(flags):
    with refused("--out_dir train/person03 holds images of the set"):
        run_train(*flags, "--data_path", "train", "--out_dir", "train/person03")


def test_a_run_may_start_beside_a_job_s_log(flags):
    Path("mine").mkdir()
    Path("mine/job.log").write_text("mine")
    run_train(*flags, "--out_dir", "mine", "--max_steps", 1)
    assert len(metrics(Path("mine"))) == 1
    assert Path("mine/job.log").read_text() == "mine"


def test_runs_inside_the_data_are_no_class(flags, faces, monkeypatch, in_full):
    monkeypatch.chdir("train")
    for _ in range(2):
        run_train(*flags[4:], "--data_path", ".", "--val_path", faces / "val", "--max_steps", 1)
    assert list(Path("runs").rglob("*.png"))
    for run in Path("runs").iterdir():
        assert len((run / "classes.jsonl").read_text().splitlines()) == 12
        run_train("--resume", run, "--max_steps", 2)
