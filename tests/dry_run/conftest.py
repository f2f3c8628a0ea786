"""These run under `vgpu --dry-run --count 2 --mib 38000`, with PYTORCH_ALLOC_CONF=expandable_segments:True."""

import pytest
import torch

import train
from utils.devices import empty_cache


@pytest.fixture(autouse=True)
def no_values(monkeypatch):
    monkeypatch.setattr(train, "check_links", lambda devices: None)
    yield
    empty_cache()
    for index in range(2):
        torch.cuda.set_per_process_memory_fraction(1.0, index)
