"""A pytest plugin. Without four real GPUs, it hands each test in tests/gpu to a pytest that runs under vgpu.

That process stays for the next test, and sends back its reports. So each test passes or fails under its own name.
"""

import os
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "gpu"
CHANNEL = "SHARDHEAD_TEST_CHANNEL"
child = None  # the process, and the connection to it


def needs_virtual_gpus(item):
    import torch

    if FOLDER not in item.path.parents or "VGPU_COUNT" in os.environ or os.environ.get("SHARDHEAD_REAL_GPUS"):
        return False
    return torch.cuda.device_count() < 4 or "counters" in item.path.name


def start_child(prefix):
    ours, theirs = Pipe()
    command = [*prefix, sys.executable, "-m", "pytest", FOLDER, "-p", "no:cacheprovider", "-p", "no:logging"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment[CHANNEL] = str(theirs.fileno())
    process = subprocess.Popen(
        list(map(str, command)), env=environment, pass_fds=[theirs.fileno()], stdout=subprocess.DEVNULL
    )
    theirs.close()
    return process, ours


def reports_of(item):
    global child
    from helpers import vgpu

    def only(outcome, text):
        return [pytest.TestReport(item.nodeid, item.location, {}, outcome, text, "call")]

    try:
        child = child or start_child(vgpu("--mib", 1024))
        child[1].send(item.nodeid)
        if not child[1].poll(300):
            raise TimeoutError
        reports = [item.ihook.pytest_report_from_serializable(config=item.config, data=x) for x in child[1].recv()]
    except pytest.skip.Exception as skip:
        return only("skipped", (str(item.path), 0, skip.msg))
    except (EOFError, OSError) as error:
        pytest_unconfigure()
        return only("failed", f"the process on virtual GPUs crashed or hung ({error!r})")
    if any(report.skipped for report in reports):
        return only("failed", "it was skipped on virtual GPUs, and so has checked nothing")
    return reports


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if not needs_virtual_gpus(item):
        return None
    item.session._setupstate.teardown_exact(nextitem)  # the fixtures of the test before, as this test would have
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in reports_of(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_unconfigure():
    global child
    if child:
        child[0].kill()
        child[0].wait()
    child = None


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """In the process under vgpu, this runs each test that it is sent."""
    if CHANNEL not in os.environ:
        return
    from _pytest.runner import runtestprotocol

    parent, items = Connection(int(os.environ.pop(CHANNEL))), {item.nodeid: item for item in session.items}
    while True:
        item = items[parent.recv()]
        elsewhere = next(other for other in items.values() if other.path != item.path)  # keeps the session's fixtures
        reports = runtestprotocol(item, log=False, nextitem=elsewhere)
        parent.send([item.ihook.pytest_report_to_serializable(config=item.config, report=each) for each in reports])
