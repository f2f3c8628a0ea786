"""Runs tests/gpu: on real GPUs where there are four, and on virtual ones otherwise."""

import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from helpers import ROOT, python, run_train, series, vgpu

PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:logging")  # the compiler logs much


def assert_all_pass(path, prefix, report):
    """A test that was skipped has checked nothing."""
    python(*PYTEST, path, "--junit-xml", report, prefix=prefix)
    cases = list(ElementTree.parse(report).iter("testcase"))
    assert cases
    assert [case.get("name") for case in cases if case.find("skipped") is not None] == []


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "tests/gpu").glob("test_*.py")))
def test_gpu_file(name, tmp_path):
    prefix = () if torch.cuda.device_count() >= 4 and "counters" not in name else vgpu("--mib", 1024)
    assert_all_pass(f"tests/gpu/{name}", prefix, tmp_path / "report.xml")


def test_the_virtual_gpus_themselves(tmp_path):
    assert_all_pass("tests/vgpu/selftest.py", vgpu("--mib", 1024), tmp_path / "report.xml")


@pytest.mark.parametrize("name", ["test_compiled.py", "test_memory.py"])
def test_dry_run(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    assert_all_pass(f"tests/dry_run/{name}", vgpu("--dry-run", "--count", 2, "--mib", 38_000), tmp_path / "report.xml")


def test_a_skipped_test_does_not_count_as_passed(tmp_path):
    (tmp_path / "test_half.py").write_text("import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip()\n")
    with pytest.raises(AssertionError, match="test_b"):
        assert_all_pass(tmp_path / "test_half.py", (), tmp_path / "report.xml")


FAKE_PYTHON = """#!/bin/sh
case "$*" in
    *device_count*) echo 1 ;;
    -c*) echo 1 x Card ;;
    *"--gpus 0,0"*) echo "done at step 3" ;;
    *"--recipe face"*) echo "error: no room"; exit 1 ;;
    *pytest*) exec {python} -m pytest -p no:cacheprovider -p gpu.conftest {tests} ;;
esac
"""


def test_the_script_for_real_gpus_shows_failures_and_time_outs(tmp_path):
    (tests := tmp_path / "test_two.py").write_text(
        "import time, pytest\n@pytest.fixture\ndef clean_gpus(): pass\n"
        "def test_wrong(): assert 1 + 1 == 3\ndef test_hangs(): time.sleep(600)\n"
    )
    (fake := tmp_path / "python").write_text(FAKE_PYTHON.format(python=sys.executable, tests=tests))
    fake.chmod(0o755)
    settings = {"PYTHON": str(fake), "PARTS": "readme face tests", "LIMIT_SECONDS": "40"}
    settings["PYTHONPATH"] = f"{ROOT}:{ROOT}/tests:{ROOT}/tests/gpu"
    command = ["bash", ROOT / "benchmarks/on_gpus.sh", tmp_path / "results"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 1
    assert "assert (1 + 1) == 3" in done.stdout
    assert "in test_hangs" in done.stdout
    table = (tmp_path / "results/summary.md").read_text()
    assert done.stdout.endswith(table)
    for row in ["readme . passed", "face . FAILED .*no room", "tests . TIMED OUT", "FAILED .*test_wrong"]:
        assert re.search(row, table)


def test_a_broken_link_is_named_and_routed_around(flags, frozen, tmp_path):
    flags += ["--max_steps", 4, "--loss", "curricularface", *frozen]
    output = python("train.py", *flags, "--gpus", "1,2,0,3", prefix=vgpu("--bad-link", "1,2"))
    assert output.index("checking copies") < output.index("the copy from GPU 1 to GPU 2 is broken")
    run_train(*flags, "--gpus", "cpu,cpu,cpu,cpu", "--out_dir", tmp_path / "sound")
    assert series(tmp_path / "run") == pytest.approx(series(tmp_path / "sound"), rel=1e-4)


def test_visible_devices_are_respected_and_a_v100_refuses_bf16(flags, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert "choose from 0 to 1" in python("train.py", *flags, "--gpus", "2,3", prefix=vgpu(), status=1)
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::UserWarning")  # torch's own, that it was not built for a V100
    output = python("train.py", *flags, "--gpus", "0,1", "--precision", "bf16", prefix=vgpu("--major", 7), status=1)
    assert output == "error: --precision bf16: Virtual GPU has no bf16; use --precision fp16\n"
    output = python("train.py", *flags, "--gpus", "0,1", prefix=vgpu("--major", 7), status=1)
    assert "has no kernels for the Virtual GPU, of compute capability 7.0" in output
    assert "cu126" in output
