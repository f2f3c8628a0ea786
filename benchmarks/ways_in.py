"""Each command and main function on a CPU, at a usual size and at ten times that, beside its floor or its best peer.

A job takes its size, prepares its inputs, and returns our way and the other one. It needs timm, ONNX Runtime and faiss.
"""

import argparse
import io
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import data
import embed
import evaluate
import export
import identify
import train
from data.images import ImageFiles
from data.sets import Names
from models.on_cpu import matrix_product
from tools import audit, cluster, compare, prepare
from tools.clustering.catalogue import Catalogue
from tools.clustering.grouping import NEIGHBOURS
from tools.clustering.labelled import MOST_IMAGES
from tools.clustering.scores import Trial
from tools.clustering.thresholds import choose_thresholds
from tools.evaluating.reranking import Reranking
from tools.identifying.rows import Rows
from tools.loading.model import Embeddings, Model
from tools.reviewing.pictures import Picture, draw
from tools.search import ClassSearch
from utils.checkpoint.state import TrainingState
from utils.checkpoint.storage import write_checkpoint
from utils.evaluation.retrieval import Embedded, retrieve
from utils.evaluation.verification import template_scores
from utils.nodes import Nodes
from utils.training.flags import parse_options

from . import inputs
from .inputs import crops, files_in, vectors
from .measure import PATIENCE_SECONDS, Step, forget_peak, hardware, markdown, peak_mib, seconds

CPU, ROOT = [torch.device("cpu")], Path(__file__).resolve().parents[1]
Ways = tuple[Step, Step]
JOBS: dict[str, tuple[Callable[[int], Ways], int, str]] = {}  # by title: the job, its usual size, and the other way
UNSEEN = 5000  # no run knows the identities from this one on


def job(title: str, size: int, beside: str, *arguments: object) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        JOBS[title] = partial(function, *arguments), size, beside
        return function

    return register


def command(script: Any, *flags: object) -> Step:
    """Its `main`, without Python's start. OUT stands for a new path."""
    return lambda: script.main([str(flag).replace("OUT", f"{tempfile.mkdtemp()}/out") for flag in flags])


def python(*arguments: object) -> Step:
    def start() -> None:
        given = [str(each).replace("OUT", f"{tempfile.mkdtemp()}/out") for each in arguments]
        subprocess.run(
            [sys.executable, *given], cwd=ROOT, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    return start


def tiny() -> Path:
    return inputs.run("tiny", 2000)


def embedding_alone(*folders: Path) -> Step:
    return partial(embed.load_model(tiny(), gpus="cpu").embed, [file for each in folders for file in files_in(each)])


def product(queries: Tensor, gallery: Tensor) -> Step:
    """In the quickest kernel and tiles that we know, with nothing kept."""

    def multiply() -> None:
        for block in queries.split(1024):
            for tile in gallery.split(4096):
                matrix_product(tile, block)

    return multiply


# ---- Training


@job("`train.py` to its first step, with `--hold_out 50`: cached images", 500_000, "importing what it needs of PyTorch")
def starting(size: int) -> Ways:
    script = "import os, train; train.Trainer.train_step = lambda *_: os._exit(0); train.main()"
    flags = ["--gpus", "cpu", "--backbone", *inputs.NETWORKS["tiny"].split(), "--hold_out", 50, "--out_dir", "OUT"]
    floor = "import torch._dynamo, torch.utils.tensorboard, torchvision"  # any optimiser imports the first
    return python("-c", script, *flags, "--data_path", inputs.records(size)), python("-c", floor)


@job("opening a list for the first time: lines", 200_000, "splitting them")
def opening(size: int) -> Ways:
    path = inputs.listing(size)

    def ours() -> None:
        os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp()
        data.open_training_set(path)

    return ours, lambda: [line.split() for line in path.read_text().splitlines()]


@job("an epoch's loading with two workers: JPEGs", 2000, "torchvision's `ImageFolder`")
def loading(size: int) -> Ways:
    images, workers = data.open_training_set(root := crops(size, 0)), data.Workers(2)
    order = data.Order(data.BatchSampler(images.labels, 100, 0), size, 100, 0)
    augmentation = data.Augmentation((112, 112), flip=0.5)
    usual = [transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
    theirs = DataLoader(datasets.ImageFolder(root, transforms.Compose(usual)), 100, shuffle=True, num_workers=2)

    def ours() -> int:
        with data.training_batches(images, order, augmentation, range(1, 1 + size // 100), workers) as batches:
            return sum(1 for _ in batches)

    return ours, lambda: sum(1 for _ in theirs)


@job("an epoch's P x K order: images", 2_000_000, "one random permutation")
def ordering(size: int) -> Ways:
    labels = np.random.default_rng(0).integers(size // 50, size=size, dtype=np.int32)
    order = data.Order(data.BatchSampler(labels, 512, 0, 4), size, 512, 0)
    epochs = order.batches(range(1, 99 * order.steps_per_epoch, order.steps_per_epoch))
    return partial(next, epochs), partial(np.random.default_rng(0).permutation, size)


@job("saving a head: classes", 50_000, "writing and syncing its bytes")
def saving(size: int) -> Ways:
    trainer = train.Trainer(
        parse_options(f"--num_classes {size} --feature_dim 512 --optimizer sgd".split()), CPU, Nodes()
    )
    state = TrainingState(trainer.modules, trainer.optimizers, trainer.options)

    def ours() -> None:
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), {"step": 1}, state.own_files(), Nodes())

    def plain() -> None:
        with tempfile.TemporaryFile() as file:
            file.writelines([trainer.head.am_branches[0].weight.detach().numpy().data] * 2)  # and the momentum
            file.flush()
            os.fsync(file.fileno())

    return ours, plain


# ---- Embedding


def embedding(network: str, is_onnx: bool, at_once: int, size: int) -> Ways:
    """Ours also reads and resizes the files. The session gets ready arrays, 16 at a time, which suits it best."""
    import onnxruntime

    path = inputs.exported(network)
    model = embed.load_model(path if is_onnx else inputs.run(network, 2000), gpus="cpu", mirror=False)
    session, files = onnxruntime.InferenceSession(path), files_in(crops(2000, 0))[:size]
    calls = [files[start : start + at_once] for start in range(0, size, at_once)]
    arrays = [each.numpy() for each in torch.randn(size, 3, *model.size).split(min(at_once, 16))]
    return lambda: list(map(model.embed, calls)), lambda: [session.run(None, {"images": each}) for each in arrays]


for name in list(inputs.NETWORKS)[1:]:
    job(f"`embed` with a run of {name}: images", 25, "ONNX Runtime", name, False, 1000)(embedding)
    job(f"`embed` with its export of {name}: images", 25, "ONNX Runtime", name, True, 1000)(embedding)
    job(f"`embed` with a run of {name}: calls with one image", 5, "ONNX Runtime", name, False, 1)(embedding)


@job("`embed.py`, with Python's start: images", 10, "importing PyTorch")
def embedding_from_a_shell(size: int) -> Ways:
    flags = "--gpus", "cpu", "--checkpoint", tiny(), "--data_path", crops(size, 0), "--out", "OUT.npz"
    return python("embed.py", *flags), python("-c", "import torch")


@job("`embed.py`: images", 2000, "`ImageFolder` and the network")
def embedding_a_folder(size: int) -> Ways:
    network, usual = embed.load_model(tiny()).backbone(), [transforms.Resize(32), transforms.ToTensor()]
    loader = DataLoader(datasets.ImageFolder(crops(size, 0), transforms.Compose(usual)), 256, num_workers=2)
    ours = command(embed, "--gpus", "cpu", "--checkpoint", tiny(), "--data_path", crops(size, 0), "--out", "OUT.npz")
    return ours, torch.no_grad()(lambda: [network(images) + network(images.flip(3)) for images, _ in loader])


@job("`embed.py`: boxes, 60 in each large photo", 60, "Pillow's decoding and cropping")
def boxes(size: int) -> Ways:
    files = files_in(inputs.photos(size // 60))
    corners = [(x, y) for x in range(0, 3600, 360) for y in range(0, 2400, 400)]
    rows = [f'{file},"{[x, y, x + 300, y + 400]}"\n' for file in files for x, y in corners]
    (table := Path(tempfile.mkdtemp(), "boxes.csv")).write_text("".join(["path,box_xyxy\n", *rows]))

    def pillow() -> None:
        for photo in map(Image.open, files):
            for x, y in corners:
                photo.crop((x, y, x + 300, y + 400)).resize((32, 32))

    return command(embed, "--gpus", "cpu", "--checkpoint", tiny(), "--data_path", table, "--out", "OUT.npz"), pillow


def detecting(detector: Path, portraits: Path, size: int) -> Ways:
    import cv2

    from .photos import opencv, photos_of

    jpegs = [each.jpeg for each in photos_of(sorted(portraits.glob("*/*"))[: 6 * size], files_in(inputs.photos(1)))]
    files = [Path(tempfile.mkdtemp(), "photo.jpg") for _ in jpegs]
    for file, jpeg in zip(files, jpegs, strict=True):
        file.write_bytes(jpeg)
    model = embed.load_model(tiny(), gpus="cpu", detector=detector)
    theirs = cv2.FaceDetectorYN.create(detector, "", (32, 32))
    return partial(model.embed_faces, files), lambda: [opencv(theirs, 1, jpeg) for jpeg in jpegs]


# ---- Scoring


@job("validation, as `evaluate.py`: images", 1000, "embedding them")
def validating(size: int) -> Ways:
    folder = crops(size, UNSEEN)
    return command(evaluate, "--gpus", "cpu", "--checkpoint", tiny(), "--val_path", folder), embedding_alone(folder)


@job("ranking: queries, with five times as many in the gallery", 1000, "the matrix product", False)
@job("re-ranking: queries, with five times as many in the gallery", 500, "the product of all with all", True)
def ranking(reranks: bool, size: int) -> Ways:
    features, labels = vectors(6 * size, 0)
    everyone = Embedded(features, torch.from_numpy(labels), torch.randint(6, (6 * size,)))
    queries, gallery = (everyone.rows(part, CPU[0]) for part in (slice(size), slice(size, None)))
    if reranks:
        return lambda: retrieve(queries, gallery, CPU, Reranking()(queries, gallery, CPU)), product(features, features)
    return partial(retrieve, queries, gallery, CPU), product(queries.features, gallery.features)


@job("scoring templates, as in IJB-C: pairs", 1_500_000, "sorting as many numbers")
def templates(size: int) -> Ways:
    rng, count = np.random.default_rng(0), round(6 * size**0.5)  # IJB-C has 23,000 templates and 15 million pairs
    images = 20 * count
    pairs = np.column_stack([rng.integers(count // 7, size=size), rng.integers(count // 7, count, size=size)])
    same, media = np.equal(*(pairs % (count // 7)).T), rng.integers(5, size=images)
    names, of_image = ImageFiles("", Names.of(range(images))), np.arange(images) % count
    ijb = data.Templates(names, rng.random(images), of_image, media, pairs.astype(np.int32), same)
    return partial(template_scores, ijb, vectors(images, 0)[0]), partial(np.argsort, rng.random(size, np.float32))


# ---- Galleries


def made_up_set(size: int) -> tuple[data.Labelled, Embeddings]:
    features, labels = vectors(size, 0)
    images = ImageFiles("", Names.of(range(size)), None, np.random.default_rng(0).integers(-(2**63), 2**63, size))
    found = Embeddings(features.numpy(), np.arange(size), np.zeros((size, 4), np.int32), None, {})
    return data.Labelled(images, labels, [f"guest {label:05}" for label in range(labels.max() + 1)]), found


def gallery_of(model: Model, dataset: data.Labelled, found: Embeddings) -> identify.Gallery:
    """Calibrated on its own identities."""
    gallery = identify.Gallery(model)
    gallery.add_rows(Rows.of(found, dataset))
    gallery.calibrate(0.01, unseen=True)
    return gallery


@job("`identify.py --save`: enrolled images", 2000, "embedding them")
def enrolling(size: int) -> Ways:
    flags = "--gpus", "cpu", "--checkpoint", tiny(), "--gallery", crops(size, 0), "--save", "OUT.npz"
    return command(identify, *flags), embedding_alone(crops(size, 0))


@job("`identify.py`, with its page: queries, and as many enrolled", 1000, "embedding them")
def identifying(size: int) -> Ways:
    flags = "--gallery", crops(size, UNSEEN), "--query", crops(size, 0), "--out", "OUT"
    floor = embedding_alone(crops(size, UNSEEN), crops(size, 0))
    return command(identify, "--gpus", "cpu", "--checkpoint", tiny(), *flags), floor


@job("the same `match`: enrolled images", 100_000, "faiss's `IndexFlatIP`", True)
@job("`match` of 1,000 queries: enrolled images", 100_000, "the matrix product", False)
def matching(with_faiss: bool, size: int) -> Ways:
    (dataset, found), queries = made_up_set(size), vectors(1000, 1)[0]
    gallery = identify.Gallery(embed.load_model(inputs.run("MobileFaceNet", 2000), gpus="cpu"))
    gallery.add_rows(Rows.of(found, dataset))
    gallery.threshold, ours = 0.5, partial(gallery.match, queries.numpy())
    if not with_faiss:
        return ours, product(queries, torch.from_numpy(found.embeddings))
    import faiss

    (index := faiss.IndexFlatIP(512)).add(found.embeddings)
    return ours, partial(index.search, queries.numpy(), 5)


@job("`calibrate` on a gallery's own identities: images", 10_000, "the matrix product")
def calibrating(size: int) -> Ways:
    model, (dataset, found) = embed.load_model(inputs.run("MobileFaceNet", 2000), gpus="cpu"), made_up_set(size)
    features = torch.from_numpy(found.embeddings)
    return partial(gallery_of, model, dataset, found), product(features[:50_000], features)


@job("`add` and `identify` of one image, in such a gallery once loaded: images", 10_000, "embedding, and one copy")
def adding(size: int) -> Ways:
    model, path = embed.load_model(inputs.run("MobileFaceNet", 2000), gpus="cpu"), Path(tempfile.mkdtemp(), "g.npz")
    gallery_of(model, *made_up_set(size)).save(path)
    gallery, files, turns = identify.Gallery.load(path, model), files_in(crops(1000, UNSEEN)), count(1)

    def ours() -> None:
        gallery.add([files[turn := next(turns)]], f"newcomer {turn}")
        gallery.identify(files[:1])

    return ours, lambda: (model.embed(files[:1]), model.embed(files[:1]), gallery.rows.vectors.copy())


@job("a page's pictures: large photos", 6, "Pillow's `thumbnail`")
def page(size: int) -> Ways:
    files = files_in(inputs.photos(size))
    images = ImageFiles("", Names.of(files))

    def pillow() -> None:
        for photo in map(Image.open, files):
            photo.thumbnail((1000, 1000), reducing_gap=1)
            photo.save(io.BytesIO(), "JPEG", quality=85)

    return partial(draw, [Picture(images, index) for index in range(size)]), pillow


# ---- The other tools


@job("`tools.cluster`, with its page: images", 1000, "embedding them, and 1,000 labelled")
def clustering(size: int) -> Ways:
    flags = "--data_path", crops(size, 0), "--val_path", crops(1000, UNSEEN), "--out", "OUT"
    floor = embedding_alone(crops(size, 0), crops(1000, UNSEEN))
    return command(cluster, "--gpus", "cpu", "--checkpoint", tiny(), *flags), floor


@job("grouping, with its choice of thresholds: vectors", 8000, "one search for their neighbours")
def grouping(size: int) -> Ways:
    (dataset, found), (labelled, labels) = made_up_set(size), vectors(MOST_IMAGES, 1)
    pile, trial = torch.from_numpy(found.embeddings), Trial(labels, np.arange(len(labels)), size)

    def ours() -> None:
        link, merge, *_ = choose_thresholds(pile, labelled, trial, CPU)
        Catalogue(dataset.images, dataset.columns, found, Rows.none(512), CPU).label(link, merge, merge)

    return ours, lambda: [ClassSearch(pile, CPU).nearest(block, NEIGHBOURS + 1) for block in pile.split(16384)]


@job("`tools.audit`, with its page: images", 2000, "embedding them")
def auditing(size: int) -> Ways:
    ours = command(audit, "--gpus", "cpu", "--checkpoint", inputs.run("tiny", size), "--out", "OUT")
    return ours, embedding_alone(crops(size, 0))


@job("`tools.prepare` of folders: images", 2000, "decoding them in one process", False)
@job("`tools.prepare` of a zip: images", 2000, "decoding them in one process", True)
def packing(is_a_zip: bool, size: int) -> Ways:
    source, files = inputs.zipped(size) if is_a_zip else crops(size, 0), files_in(crops(size, 0))
    return command(prepare, "--data_path", source, "--out", "OUT"), lambda: [bool(Image.open(f).load()) for f in files]


@job("`export.py`, with its check: about as many weights", 2_000_000, "`torch.onnx.export`")
def exporting(size: int) -> Ways:
    run = inputs.run("MobileFaceNet" if size < 10**7 else "IResNet-18", 2000)
    network, file = embed.load_model(run).backbone(), Path(tempfile.mkdtemp(), "theirs.onnx")
    theirs = partial(torch.onnx.export, network, (torch.zeros(2, 3, 112, 112),), file, dynamic_shapes=({0: "batch"},))
    return command(export, "--checkpoint", run, "--out", "OUT.onnx"), theirs


@job("`tools.compare`: runs", 10, "reading their JSON files")
def comparing(size: int) -> Ways:
    train.main(["--gpus", "cpu", "--max_steps", "2", "--out_dir", first := tempfile.mkdtemp()])
    runs = [shutil.copytree(first, Path(tempfile.mkdtemp(), f"run{number}")) for number in range(size)]
    return command(compare, *runs), lambda: [file.read_text() for run in runs for file in run.rglob("*.json*")]


def race(prepared: Callable[[int], Ways], size: int, folder: Path, rounds: int) -> tuple[float, ...]:
    """The seconds of our way and of the other, and the MiB by which ours raises this process's peak."""
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # loader workers would start as this process did
    with (
        tempfile.TemporaryDirectory(dir=folder) as tempfile.tempdir,
        redirect_stdout(None),
        redirect_stderr(io.StringIO()),
    ):
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        ours, theirs = prepared(size)
        before, first = forget_peak(), seconds(ours, CPU)
        memory, times = peak_mib(CPU) - before, [(first, seconds(theirs, CPU))]
        while len(times) < 2 or (len(times) < rounds and np.sum(times) < PATIENCE_SECONDS):
            times.append((seconds(ours, CPU), seconds(theirs, CPU)))  # in turn, so that a slow spell meets both
    return *np.min(times, axis=0).tolist(), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=[""], help="only those with one of these texts in their title")
    parser.add_argument("--folder", type=Path, default=Path("runs/ways_in"), help="keeps the inputs, of about 2 GB")
    parser.add_argument("--rounds", type=int, default=5, help="the fastest counts; a slow job gets only two")
    parser.add_argument("--detector", type=Path, help="YuNet's file; with OpenCV, it adds a job")
    parser.add_argument("--portraits", type=Path, help="for that job: a folder for each person, such as ORL's")
    args, rows = parser.parse_args(), []
    if args.detector:
        files = args.detector.absolute(), args.portraits.absolute()
        job("`embed_faces`: large photos of six faces", 3, "OpenCV's `FaceDetectorYN`", *files)(detecting)
    args.folder.mkdir(parents=True, exist_ok=True)
    for title, (prepared, usual, beside) in JOBS.items():
        if not any(text in title for text in args.jobs):
            continue
        row: dict[str, object] = {"Job: what its size counts": title, "Usual size": usual, "Beside": beside}
        for size, suffix in ((usual, ""), (10 * usual, " at 10x")):
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:  # a fresh heap for each
                ours, theirs, memory = pool.submit(race, prepared, size, args.folder.absolute(), args.rounds).result()
            row |= {f"s{suffix}": ours, f"Ratio{suffix}": ours / theirs}
        rows.append(row | {"MiB at 10x": round(memory)})
        print(markdown(rows[-1:]).splitlines()[-1], file=sys.stderr)
    print(hardware(CPU), markdown(rows), sep="\n\n")


if __name__ == "__main__":
    main()
