import gc
import importlib
import os
import shutil

import pytest

# Before torch loads, and for every process that a test starts: the tests' tensors are too small for threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool takes longer to start than our kernels to compile
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # huge pages are quicker to fill
pytest_plugins = ["on_virtual_gpus"]
pytest.register_assert_rewrite(
    "helpers", "data_helpers", "head_helpers", "gallery_helpers", "scoring_helpers", "trainer_helpers"
)


def pytest_collection_modifyitems(items):
    """The GPU tests take longest, so they start first, and the other tests fill the time beside them."""
    items.sort(key=lambda item: (item.path.name != "test_on_gpus.py", item.path.parent.name != "gpu"))


@pytest.fixture(autouse=True, scope="session")
def quick_collections():
    """Collecting the garbage would take much of a small run's time if it went through all modules."""
    for name in ("torch._dynamo", "torch.utils.tensorboard"):
        importlib.import_module(name)
    gc.freeze()


@pytest.fixture(scope="session")
def faces(tmp_path_factory):
    """Folders train/ (12 identities of 8 images) and val/ (5 of 4)."""
    from helpers import write_identities

    root = tmp_path_factory.mktemp("faces")
    write_identities(root / "train", range(12), 8)
    write_identities(root / "val", range(-5, 0), 4)
    return root


@pytest.fixture
def flags(faces, tmp_path):
    """A small run of 8 steps an epoch on two shards, into tmp_path/run. Later flags override these."""
    from helpers import small_run

    return small_run(faces, tmp_path / "run")


@pytest.fixture(scope="session")
def frozen(faces, tmp_path_factory):
    """Flags for frozen BatchNorm with trained statistics. Untrained ones give all images nearly the same features."""
    from helpers import run_train, small_run

    run = tmp_path_factory.mktemp("trained")
    run_train(*small_run(faces, run), "--num_epochs", 6, "--log_every", 99)
    return ["--freeze_bn", "--pretrained", run, "--lr", 1e-4]


@pytest.fixture
def smooth(monkeypatch):
    """Flags for a backbone in which rounding stays small, so that a comparison holds on every processor.

    In `tiny`, the last bit can switch a ReLU or turn Adam's step for one of its many weights around. After a few steps
    it also gives all images so nearly the same features that rounding decides their ranks.
    """
    from torch import nn

    from models import BACKBONES, Backbone

    def factory(feature_dim, image_size):
        first = [nn.Conv2d(3, 8, 3, 2, bias=False), nn.BatchNorm2d(8), nn.Tanh()]
        second = [nn.Conv2d(8, 8, 3, 2, bias=False), nn.BatchNorm2d(8), nn.Tanh()]
        height, width = ((side - 3) // 4 for side in image_size)
        body = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(8 * height * width, feature_dim, bias=False))
        return Backbone(body, neck=nn.BatchNorm1d(feature_dim))

    monkeypatch.setitem(BACKBONES, "smooth", factory)
    return ["--backbone", "smooth", "--image_size", 16]


@pytest.fixture
def start(tmp_path):
    """Starts train.py quickly, in a process group of its own. Its errors go to tmp_path/log."""
    from helpers import PROCESSES, as_a_job

    jobs = []

    def start(*flags, **environment):
        jobs.append(PROCESSES.Process(target=as_a_job, args=(flags, environment, tmp_path / "log")))
        jobs[-1].start()
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def in_full():
    """Ask for it to get TensorBoard's pictures, and git's record of the code."""


@pytest.fixture(autouse=True)
def quick_runs(request, monkeypatch):
    from helpers import skip_pictures_and_git

    if "in_full" not in request.fixturenames:
        skip_pictures_and_git(monkeypatch)


@pytest.fixture
def nodes(start, tmp_path):
    """Runs a process for each list of flags, in the environment that torchrun gives, without its slow start."""
    from helpers import free_port

    def nodes(*flags_of_each, status=0, meanwhile=lambda jobs: None):
        world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
        jobs = [
            start(*flags, RANK=rank, WORLD_SIZE=len(flags_of_each), **world) for rank, flags in enumerate(flags_of_each)
        ]
        meanwhile(jobs)
        for job in jobs:
            job.join(100)
        assert [job.exitcode for job in jobs] == [status] * len(jobs), (tmp_path / "log").read_text()

    return nodes


@pytest.fixture(scope="session")
def market(faces, tmp_path_factory):
    """The same images as a Market-1501 root. An image's number among its identity's, modulo 3, gives its camera."""
    root = tmp_path_factory.mktemp("market")
    for path in faces.glob("*/*/*"):
        part = (
            "bounding_box_train" if path.parts[-3] == "train" else "query" if path.stem == "0" else "bounding_box_test"
        )
        (root / part).mkdir(exist_ok=True)
        shutil.copy(
            path, root / part / f"{int(path.parent.name[-2:]) + 1:04}_c{int(path.stem) % 3 + 1}s{path.stem}.png"
        )
    return root


@pytest.fixture(scope="session")
def animals(faces, tmp_path_factory):
    """The same images in train.csv and val.csv, which train.toml and val.toml describe, with more columns.

    Validation lacks the first camera and the first species, and has one of each that training lacks. So the indices
    that it would give its names by itself are not those of training.
    """
    root = tmp_path_factory.mktemp("animals")
    for part, cameras, species in [("train", "123", ["ape", "cat", "dog"]), ("val", "239", ["cat", "dog", "eel"])]:
        rows = ["path,label,camera,age,species"]
        for path in sorted(faces.glob(f"{part}/*/*")):
            identity, view = int(path.parent.name[-2:]), int(path.stem)
            rows.append(f"{path},{part}{identity},c{cameras[view % 3]},{identity + view / 8},{species[identity % 3]}")
        (root / f"{part}.csv").write_text("\n".join(rows))
        (root / f"{part}.toml").write_text(f'path = "{part}.csv"\ncolumns = ["age", "species"]')
    return root
