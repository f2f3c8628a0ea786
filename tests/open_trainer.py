"""A backbone with inputs and several outputs, and a trainer whose loss uses them."""

from unittest.mock import patch

import torch
from helpers import run_train
from torch import nn

from models import BACKBONES, Backbone
from train import Trainer


class Conditioned(Backbone):
    """Its embedding is wider than its features in training. Nothing in it turns rounding into a large change."""

    inputs = ("cameras", "age", "species")

    def __init__(self, feature_dim, image_size):
        body = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(64, feature_dim))
        super().__init__(body, nn.BatchNorm1d(feature_dim))
        self.cameras, self.species = nn.Embedding(6, feature_dim), nn.Embedding(6, feature_dim)
        self.parts, self.quality = nn.Linear(feature_dim, 6), nn.Linear(feature_dim, 1)

    def forward(self, images, cameras, age, species):
        cameras += 1  # in place, which must reach neither a second call nor the loss
        hidden = self.body(images) * (1 + age[:, None] / 9) + 0.1 * (self.cameras(cameras) + self.species(species + 1))
        features, parts = self.neck(hidden), self.parts(hidden)
        if not self.training:
            return {"features": torch.cat([features, parts], 1), "parts": parts}
        others = {"parts": parts.unflatten(1, (2, 3)), "quality": self.quality(hidden)[:, 0], "unused": hidden.exp()}
        return {"features": features, **others, "is_old": age > 5}


def further_terms(outputs, columns):
    quality = (outputs["quality"] - columns["age"] / 9).square().mean()
    return quality + (outputs["parts"].square().mean((1, 2)) * outputs["is_old"]).mean()


class WithTerms(Trainer):
    def compute_loss(self, features, batch):
        self.scalars["train/further"] = terms = further_terms(self.replicas.outputs, batch.columns)
        return super().compute_loss(features, batch) + terms


def conditioned_flags(animals):
    data = ["--data_path", animals / "train.toml", "--val_path", animals / "val.toml"]
    return [*data, "--backbone", "conditioned", "--triplet", 0.5, "--lr", 0.002]


def run_conditioned(*flags):
    with patch.dict(BACKBONES, conditioned=Conditioned):
        return run_train(*flags, trainer=WithTerms)
