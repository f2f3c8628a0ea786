"""A loss on an attribute, such as the species, with flags and a metric of its own. The .toml lists that column.

python -m examples.attribute_loss --gpus 0,1,2,3 --data_path animals.toml --hold_out 50 --best_by attribute_accuracy
"""

import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from data import Batch
from train import Trainer, main


class WithAttribute(Trainer):
    @dataclass(frozen=True)
    class Options(Trainer.Options):
        attribute: str = "species"  # a column of text
        attribute_weight: float = 1.0

    options: Options

    def build(self) -> None:
        super().build()
        names = self.datasets.train.columns.names[self.options.attribute]
        self.classifier = self.add("classifier", nn.Linear(self.options.feature_dim, len(names), bias=False))

    def compute_loss(self, features: Tensor, batch: Batch) -> Tensor:
        logits, targets = self.classifier(features), batch.columns[self.options.attribute]  # -1 where it is missing
        term = nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="sum") / len(targets)
        self.scalars["train/attribute"] = term
        return super().compute_loss(features, batch) + self.options.attribute_weight * term

    def compute_metrics(self, features: Tensor, data: Any) -> dict[str, float]:  # features [N, D] of unit length
        targets = data.columns[self.options.attribute]  # [N], with the indices of training
        predicted = self.classifier(features.to(self.devices[0])).argmax(1).cpu().numpy()
        return {"attribute_accuracy": (predicted == targets)[targets >= 0].mean()}


if __name__ == "__main__":
    main(sys.argv[1:], trainer=WithAttribute)
