"""The tests that need virtual GPUs of their own kind, and the ways in which GPU tests are run."""

import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from helpers import ROOT, fork, python, run_train, series, vgpu

PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:logging")  # the compiler logs much


def assert_all_pass(path, prefix, report):
    """A test that was skipped has checked nothing."""
    output = python(*PYTEST, path, "--junit-xml", report, prefix=prefix, status=None)
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [case.get("name") for case in cases if {"failure", "error", "skipped"} & {part.tag for part in case}]
    assert cases, output
    assert not failed, f"{', '.join(failed)} did not pass\n{output[-6000:]}"


def test_the_virtual_gpus_themselves(tmp_path):
    assert_all_pass("tests/vgpu/selftest.py", vgpu("--mib", 1024), tmp_path / "report.xml")


def test_dry_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    assert_all_pass("tests/dry_run", vgpu("--dry-run", "--count", 2, "--mib", 38_000), tmp_path / "report.xml")


def test_a_gpu_test_that_fails_skips_or_crashes_is_named_by_itself(tmp_path):
    vgpu()
    root = fork(tmp_path / "fork")
    for path in root.glob("tests/gpu/test_*.py"):
        path.unlink()
    (root / "tests/gpu/test_one.py").write_text("import torch\ndef test_passes(): assert torch.cuda.is_available()")
    (root / "tests/gpu/test_three.py").write_text(
        "import os, pytest\ndef test_fails(): assert 0\ndef test_skips(): pytest.skip()\n"
        "def test_crashes(): os._exit(1)"
    )
    output = python(*PYTEST, "tests/gpu", cwd=root, status=1)
    assert re.findall(r"^FAILED \S+::(\w+)", output, re.MULTILINE) == ["test_fails", "test_skips", "test_crashes"]
    assert "1 passed" in output


FAKE_PYTHON = """#!/bin/sh
case "$*" in
    *device_count*) echo 1 ;;
    -c*) echo 1 x Card ;;
    *"--gpus 0,0"*) echo "done at step 3" ;;
    *"--recipe face"*) echo "error: no room"; exit 1 ;;
    *pytest*) exec {python} -m pytest -p no:cacheprovider --rootdir {tests.parent} {tests} ;;
esac
"""


def test_the_script_for_real_gpus_shows_failures_and_time_outs(tmp_path):
    (tests := tmp_path / "test_two.py").write_text(
        "import time\ndef test_wrong(): assert 1 + 1 == 3\ndef test_hangs(): time.sleep(600)\n"
    )
    hook = re.search(r"def pytest_runtest_logreport.*?\n\n", (ROOT / "tests/gpu/conftest.py").read_text(), re.DOTALL)
    (tmp_path / "conftest.py").write_text(f"import os\n{hook[0]}")  # without that file's slow imports
    (fake := tmp_path / "python").write_text(FAKE_PYTHON.format(python=sys.executable, tests=tests))
    fake.chmod(0o755)
    settings = {"PYTHON": str(fake), "PARTS": "readme face tests", "LIMIT_SECONDS": "8"}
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
