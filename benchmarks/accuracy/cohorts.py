"""The study's scans: which are labelled, and how they are shown to a network."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from monai.transforms import Compose, NormalizeIntensityd

from benchmarks.data import files, load


class DataSet(NamedTuple):
    classes: int
    spacing: float
    window: tuple[int, int, int]
    """What a training step sees of a scan."""
    patches: bool
    """Whether that window lies anywhere in the scan, or at its centre."""
    steps: int


DATA = {
    "hippocampus": DataSet(3, 1.0, (36, 52, 36), patches=False, steps=600),
    "ixi-deep-brain": DataSet(16, 2.0, (32, 32, 32), patches=True, steps=800),
}

_TUNING_SCANS = {"hippocampus": 100, "ixi-deep-brain": 12}
_TUNING_SEED = 100

prepare = Compose([load, NormalizeIntensityd("image")])


@functools.cache
def _read(image: str, label: str) -> dict[str, Any]:
    return {key: value.contiguous() for key, value in prepare({"image": image, "label": label}).items()}


def read(items: list[dict[str, str]]) -> list[dict[str, Any]]:
    return [_read(item["image"], item["label"]) for item in items]


@dataclass(frozen=True)
class Cohort:
    """A training split, of which the seed picks some scans to keep their labels.

    For ``tuning`` the seed picks others, and some scans are held out of the fit to be scored. Scoring a scan whose
    shape a model has learned would flatter it.
    """

    data: str
    labels: int
    seed: int
    tuning: bool = False

    def _scans(self) -> list[dict[str, str]]:
        return files(self.data)[: _TUNING_SCANS[self.data] if self.tuning else None]

    def _shuffled(self) -> list[dict[str, str]]:
        items = self._scans()
        return [items[n] for n in np.random.default_rng(self.seed + _TUNING_SEED * self.tuning).permutation(len(items))]

    def labelled(self) -> list[dict[str, str]]:
        return self._shuffled()[: self.labels]

    def unlabelled(self) -> list[dict[str, str]]:
        return [{"image": item["image"]} for item in self._shuffled()[self.labels :]]

    def mixed(self, unlabelled: int | None = None) -> list[dict[str, str]]:
        """The labelled scans and this many others. In the split's order, so that all seeds share registrations."""
        chosen = {item["image"]: item for item in self.labelled() + self.unlabelled()[:unlabelled]}
        return [chosen[item["image"]] for item in files(self.data) if item["image"] in chosen]

    def unseeded(self) -> Cohort:
        """The same scans with no labels."""
        return replace(self, labels=0, seed=0)

    def scored(self) -> list[dict[str, str]]:
        """The test split. For tuning, the validation split and the training scans that no fit then sees."""
        if not self.tuning:
            return files(self.data, "test")
        return files(self.data, "validation") + files(self.data)[_TUNING_SCANS[self.data] :]
