"""The host's time to look at all that a replica's graph reads, which it does before every replay."""

import argparse
import timeit

import torch

from models import build_backbone
from utils.graphs.graph import Work
from utils.graphs.trace import Trace

from .measure import markdown


def watching(name: str) -> dict[str, object]:
    device = torch.device("cuda")
    backbone = build_backbone(name, 512, (32, 32)).to(device)
    pixels = torch.zeros(2, 32, 32, 3, dtype=torch.uint8, device=device)
    work = Work(lambda x: (backbone.forward_pixels(x), None), [pixels], [backbone], trains=list(backbone.parameters()))
    trace = Trace(work)
    trace.run(work.forward, pixels)
    seconds = min(timeit.repeat(trace.reach.state.change, number=100, repeat=10)) / 100
    return {"backbone": name, "values": len(trace.reach.state), "ms for each replica": 1e3 * seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbones", nargs="+", default=["resnet34", "iresnet100"])
    print(markdown(list(map(watching, parser.parse_args().backbones))))
