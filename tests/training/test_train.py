"""train.py from the command line to the run's folder."""

import json
import math
import shutil

import pytest
import torch
from helpers import after_each_step, assert_identical, metrics, python, refused, run_train, saved, series

from heads.links import all_reduce
from models import BACKBONES
from models.flat import all_reduce_in_16_bits
from utils.devices import parse_devices
from utils.errors import is_out_of_memory, may_be_out_of_memory
from utils.training.flags import parse_options
from utils.training.schedule import Schedule


def test_without_gpus_or_data_four_shards_run_on_the_cpu_and_learn(tmp_path, capsys):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    run_train("--gpus", "0,1,2,3", "--out_dir", tmp_path, "--max_steps", 100, "--num_workers", 0)
    output = capsys.readouterr().out
    assert "NO GPU FOUND" in output
    assert "classes per shard: 125 + 125 + 125 + 125" in output
    untrained = float(output.split("rank1 ")[1].split(",")[0])
    assert untrained < 0.5
    assert series(tmp_path, "val/rank1")[-1] > untrained + 0.15


def test_the_run_folder(flags, faces, tmp_path):
    run_train(*flags, "--val_path", faces / "val", "--num_classes", 21, "--schedule", "cosine", "--warmup_steps", 4)
    run = tmp_path / "run"
    record = json.loads((run / "run.json").read_text())
    assert [record[key] for key in ("num_classes", "num_images", "margin", "pretrained")] == [21, 96, 0.35, "none"]
    assert series(run, "step") == list(range(17))
    assert [line["step"] for line in metrics(run) if "val/rank1" in line and "val/map" in line] == [0, 8, 16]
    assert series(run, "train/lr")[:5] == pytest.approx([0.0025, 0.005, 0.0075, 0.01, 0.01])
    assert series(run)[-1] < series(run)[0]
    assert saved(run)["head/weight"].shape == (21, 16)
    assert (run / "classes.jsonl").read_text().splitlines()[3] == '"person03"'


@pytest.mark.parametrize(
    "other",
    [
        ["--gpus", "cpu,cpu,cpu"],
        ["--gpus", "cpu,cpu,cpu", "--plain_head"],
        ["--gpus", "cpu,cpu,cpu", "--no_model_parallel", "--num_workers", 2],
        ["--gpus", "cpu,cpu", "--micro_batches", 2],
    ],
    ids=["three", "plain", "whole-head-and-workers", "micro-batches"],
)
@pytest.mark.parametrize("loss", ["am", "adaface"])
def test_the_losses_do_not_depend_on_how_the_work_is_divided(flags, frozen, tmp_path, other, loss):
    flags += [*frozen, "--batch_size", 14, "--max_steps", 5, "--loss", loss, "--affine", 1]
    run_train(*flags, "--gpus", "cpu")
    run_train(*flags, *other, "--out_dir", tmp_path / "other")
    assert series(tmp_path / "other") == pytest.approx(series(tmp_path / "run"), rel=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_replicas_stay_bit_identical(flags, monkeypatch, optimizer):
    seen = []
    after_each_step(monkeypatch, lambda _, trainer: seen.append(trainer.replicas.backbones))
    run_train(*flags, "--gpus", "cpu,cpu,cpu", "--max_steps", 4, "--optimizer", optimizer, "--clip_grad_norm", 1)
    first, *others = seen[-1]
    for other in others:
        assert_identical(list(other.parameters()), list(first.parameters()))
        assert not torch.equal(other.neck.running_mean, first.neck.running_mean)


def test_clipping_limits_the_backbone_s_step_and_the_head_has_its_own_rate(flags, tmp_path):
    flags += ["--freeze_bn", "--momentum", 0, "--weight_decay", 0, "--lr", 0.5, "--head_lr", 0, "--clip_grad_norm", 0.1]
    run_train(*flags, "--max_steps", 0)
    run_train("--resume", tmp_path / "run", "--max_steps", 1)
    before, after = saved(tmp_path / "run", 0), saved(tmp_path / "run", 1)
    step = torch.cat([(after[key] - before[key]).flatten() for key in before if key.startswith("backbone/")])
    assert series(tmp_path / "run", "train/grad_norm")[0] > 1
    assert step.norm() == pytest.approx(0.05, rel=1e-3)
    assert torch.equal(before["head/weight"], after["head/weight"])


def test_pretrained_from_a_run_takes_only_the_backbone(flags, faces, tmp_path):
    run_train(*flags, "--max_steps", 2)
    more = ["--data_path", faces / "val", "--out_dir", tmp_path / "tuned", "--max_steps", 0]
    run_train(*flags, *more, "--pretrained", tmp_path / "run")
    source, tuned = saved(tmp_path / "run"), saved(tmp_path / "tuned")
    assert_identical(*({k: v for k, v in each.items() if k.startswith("backbone/")} for each in (source, tuned)))
    assert len(tuned["head/weight"]) == 5
    assert not tuned["head/momentum_buffer"].any()


def test_features_that_overflow_cost_a_validation_and_not_the_run(flags, faces, tmp_path, monkeypatch, capsys):
    def explosive(*size, tiny=BACKBONES["tiny"]):  # as an untrained iresnet100 is
        backbone = tiny(*size)
        backbone.register_forward_hook(lambda module, inputs, features: features * (1 if module.training else 1e30))
        return backbone

    monkeypatch.setitem(BACKBONES, "tiny", explosive)
    run_train(*flags, "--val_path", faces / "val", "--max_steps", 2)
    assert capsys.readouterr().out.count("no scores, because the features") == 2
    assert saved(tmp_path / "run", 2)

    (shutil.copytree(faces / "val", tmp_path / "damaged") / "person00/0.png").write_bytes(b"")
    with refused("0.png is empty"):  # before step 1, although the set before it overflows
        run_train(*flags, "--val_path", faces / "val", tmp_path / "damaged", "--out_dir", tmp_path / "next")
    assert not metrics(tmp_path / "next")


def test_a_resume_with_no_step_left_changes_no_option(flags, tmp_path):
    run_train(*flags, "--max_steps", 9)
    run_train("--resume", tmp_path / "run", "--num_epochs", 1)
    run_train("--resume", tmp_path / "run")
    assert len(series(tmp_path / "run")) == 16
    with refused("is a single checkpoint"):
        run_train("--resume", tmp_path / "run/checkpoints/step-000000016")


def test_a_last_batch_of_one_image(flags, faces, tmp_path):
    run_train(*flags, "--batch_size", 19, "--num_epochs", 1, "--val_path", faces / "val")  # 96 and 20 leave 1
    assert series(tmp_path / "run", "step") == [0, 1, 2, 3, 4, 5]
    assert series(tmp_path / "run", "val/map")


def test_damaged_images_are_named_counted_and_limited(flags, faces, tmp_path, capsys):
    root = shutil.copytree(faces / "train", tmp_path / "train")
    (root / "person01/0.png").write_bytes(b"")
    (root / "person02/0.png").write_bytes((root / "person02/0.png").read_bytes()[:100])
    run_train(*flags, "--data_path", root)
    notes = capsys.readouterr().err
    assert notes.count("person01/0.png is empty") == notes.count("person02/0.png is damaged") == 1
    assert series(tmp_path / "run", "data/damaged_images")[-1] == 2
    with refused("over --max_damaged 0.01"):
        run_train(*flags, "--data_path", root, "--max_damaged", 0.01, "--out_dir", tmp_path / "strict")
    with refused("person01/0.png is empty"):
        run_train(*flags, "--val_path", root, "--allow_overlap", "--num_workers", 1, "--out_dir", tmp_path / "val")
    assert not metrics(tmp_path / "val")


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (["--nonsense"], "unrecognized arguments: --nonsense"),
        (["--lr", "fast"], "--lr: invalid float"),
        (["--lr", "nan"], "--lr nan: it must be 0 or more"),
        (["--image_size", "3x"], "--image_size 3x"),
        (["--loss", "nope"], "--loss nope: choose from softmax"),
        (["--loss_args", "gamma=2"], "no setting 'gamma'"),
        (["--backbone", "nope"], "--backbone nope is unknown"),
        (["--recipe", "nope"], "one of: adaface, builtin, face, face_vit, finetune, glint360k, omniglot, reid"),
        (["--gpus", "0,cpu"], "give GPU indices"),
        (["--data_path", "missing"], "missing can't be opened"),
        (["--data_path", "."], "holds no folders of images"),
        (["--val_path", "missing.bin"], "missing.bin can't be opened"),
        (["--batch_size", 97], "more than the 96 images"),
        (["--batch_size", 3], "too small for 2 replicas"),
        (["--gpus", ",".join(["cpu"] * 13), "--batch_size", 26], "12 classes can't fill 13 shards"),
        (["--num_classes", 10**13], "would fit with"),
        (["--pretrained", "imagenet"], "no such weights"),
        (["--pretrained", "missing.pt"], "--pretrained missing.pt: No such file"),
        (["--plain_head", "--sample_rate", 0.5], "drop one of them"),
        (["--resume", "missing"], "no checkpoint is there"),
    ],
)
def test_bad_input_is_refused_before_a_folder_is_made(flags, tmp_path, monkeypatch, bad, message):
    monkeypatch.chdir(tmp_path)
    with refused(message):
        run_train(*flags, *bad)
    assert not (tmp_path / "run").exists()


def test_weights_that_cannot_be_downloaded(flags, monkeypatch):
    def offline():
        raise OSError("no route")

    def factory(*size, tiny=BACKBONES["tiny"]):
        backbone = tiny(*size)
        backbone.imagenet = offline
        return backbone

    monkeypatch.setitem(BACKBONES, "tiny", factory)
    with refused(r"can't be downloaded \(no route\).*--pretrained none"):
        run_train(*flags)


def test_own_data_without_a_gpu_is_one_line_that_offers_the_cpu(flags, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = python("train.py", *flags, "--gpus", "0,1,2,3", status=1)
    assert output.count("\n") == 1
    assert output.endswith("--gpus cpu,cpu,cpu,cpu\n")


def test_the_defaults_are_bindog_s_and_the_last_flag_wins():
    o = parse_options(["--data_path", "x"])
    assert (o.backbone, o.size, o.feature_dim, o.loss, o.batch_size) == ("resnet50", (384, 192), 256, "softmax", 32)
    assert (o.num_epochs, o.lr, o.schedule, o.momentum, o.nesterov, o.weight_decay) == (
        15,
        0.05,
        "constant",
        0.9,
        True,
        5e-4,
    )
    assert parse_options(["--loss", "arcface", "--am"]).loss == "am" != parse_options(["--am", "--loss", "circle"]).loss
    assert len(parse_options(["--val_path", "a", "b", "--val_path", "c"]).val_path) == 3


def test_recipes(tmp_path):
    for name in ("face", "reid", "omniglot"):
        assert parse_options(["--data_path", "x", "--recipe", name, "--lr", "7"]).lr == 7
    assert parse_options(["--data_path", "x", "--recipe", "omniglot"]).margin == 0.2
    assert parse_options(["--data_path", "x", "--recipe", "omniglot", "--loss", "arcface"]).margin is None
    recipe = tmp_path / "mine.toml"
    recipe.write_text('\ufefflr = 1\r\nimage_size = 64\r\nval_path = "v"\r\n', encoding="utf-8")
    options = parse_options(["--recipe", str(recipe)])
    assert (options.lr, options.size, len(options.val_path)) == (1.0, (64, 64), 1)
    for text, message in [("num_epoch = 1", "is num_epochs meant"), ('lr = "x"', "type float"), ("lr", "not TOML")]:
        recipe.write_text(text)
        with refused(message):
            parse_options(["--recipe", str(recipe)])


def test_schedules_equal_pytorch_s():
    schedulers = torch.optim.lr_scheduler
    for name, make in {
        "cosine": lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 120),
        "linear": lambda optimizer: schedulers.LinearLR(optimizer, 1.0, 0.0, 120),
        "poly": lambda optimizer: schedulers.PolynomialLR(optimizer, 120, 2),
        "step": lambda optimizer: schedulers.MultiStepLR(optimizer, [40, 70]),
    }.items():
        optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
        scheduler = make(optimizer)
        schedule = Schedule(parse_options(["--schedule", name, "--num_epochs", "26", "--warmup_epochs", "2"]), 5)
        for step in range(11, 131):
            assert math.isclose(schedule.lr_factor(step), scheduler.get_last_lr()[0], abs_tol=1e-9)
            optimizer.step()
            scheduler.step()


def test_compile_reaches_the_backbone_and_the_tiles_but_not_validation(flags, faces, tmp_path, monkeypatch):
    """With a backend that only counts: test_fused.py runs the real compiler."""
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, backend=backend, dynamic=False))
    flags += ["--gpus", "cpu"]  # torch 2.9 compiles each replica apart, even on one device
    run_train(*flags, "--max_steps", 3)
    torch._dynamo.reset()
    run_train(*flags, "--max_steps", 3, "--compile", "--val_path", faces / "val", "--out_dir", tmp_path / "compiled")
    assert sum("conv2d" in code for code in graphs) == 1
    assert any(".exp()" in code for code in graphs)
    assert series(tmp_path / "compiled") == pytest.approx(series(tmp_path / "run"), rel=1e-4)


def test_bf16_centres_resume_exactly_and_in_the_other_type(flags, tmp_path):
    flags += ["--center_dtype", "bf16", "--momentum_dtype", "bf16", "--max_steps", 4]
    run, resume = tmp_path / "run", ["--resume", tmp_path / "run", "--max_steps"]
    run_train(*flags, "--out_dir", tmp_path / "whole")
    run_train(*flags, "--max_steps", 2)
    run_train(*resume, 4)
    assert_identical(saved(run), saved(tmp_path / "whole"))
    run_train(*resume, 5, "--center_dtype", "fp32", "--head_lr", 0)
    run_train(*resume, 6, "--center_dtype", "bf16")
    centers = [saved(run, step)["head/weight"] for step in (4, 5, 6)]
    assert_identical(centers[1:], [centers[0].float(), centers[0]])


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_in_16_bits_neither_overflow_nor_vanish(dtype, size):
    flats = [size * (1 + torch.rand(1000)) for _ in range(8)]
    expected = torch.stack(flats).double().sum(0)
    all_reduce_in_16_bits(flats, dtype, all_reduce)
    assert all(torch.equal(flat, flats[0]) for flat in flats)
    torch.testing.assert_close(flats[0].double(), expected, rtol=4 * torch.finfo(dtype).eps, atol=0)
    flats[3][7] = torch.inf
    all_reduce_in_16_bits(flats, dtype, all_reduce)
    assert not flats[0].isfinite().all()


@pytest.mark.parametrize(
    ("complaint", "message"),
    [
        ("The NVIDIA driver on your system is too old (found version 12020). Please", "too old .*12020.*whl/cu126"),
        ("Unexpected error from cudaGetDeviceCount(). Error 804: forward compatibility", "can't start .*Error 804"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_not_replaced_by_the_cpu(monkeypatch, complaint, message):
    def init():
        raise RuntimeError(complaint)

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    for gpus in ("0,1", None):
        with refused(message):
            parse_devices(gpus, cpu_stands_in=True)
    assert parse_devices("cpu") == [torch.device("cpu")]


def test_the_words_for_a_lack_of_memory():
    for words in [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA driver error: out of memory",
        "NCCL Error 1: unhandled cuda error. Last error: Cuda failure 2 'out of memory'",
    ]:
        assert is_out_of_memory(RuntimeError(words))
    for words in ["NCCL Error 1: unhandled cuda error", "CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"]:
        assert not may_be_out_of_memory(RuntimeError(words))
