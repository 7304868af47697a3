"""The search on the validation splits from which the arms' settings and the library's defaults were chosen."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from benchmarks.accuracy.cohorts import Cohort
from benchmarks.accuracy.runs import Arm, Run
from benchmarks.accuracy.study import BRAIN, HIPPOCAMPUS

_STRONG: dict[str, Any] = {"affine": 1.7, "prob": 0.8}
_CLOSER = {"regularity": 15.0}
_ALWAYS = {"appearance_prob": 1, "t_range": (0, 1)}

# Each arm, with the number of seeds that it is tried on.
_HIPPOCAMPUS = [
    (Arm("affine"), 1),
    (Arm("affine", affine=1.7), 1),
    (Arm("affine", **_STRONG), 3),
    (Arm("elastic", {"sigma": (4, 6), "magnitude": (50, 150)}), 1),
    (Arm("elastic", {"sigma": (4, 6), "magnitude": (100, 300)}, **_STRONG), 3),
    (Arm("bspline", {"strength": 1.5}, **_STRONG), 1),
    (Arm("atlas"), 3),
    (Arm("atlas", {"t_range": (0, 1)}), 1),
    (Arm("atlas", **_STRONG), 2),
    (Arm("atlas", {"t_range": (0, 1.5)}, **_STRONG), 2),
    (Arm("appearance"), 1),
    (Arm("appearance", _ALWAYS), 1),
    (Arm("appearance", _ALWAYS, {"teacher": Arm("atlas")}), 1),
    (Arm("appearance", {"t_range": (0, 1.5)}, affine=0.5, prob=0.8), 1),
    (Arm("appearance", {"t_range": (0, 1.5)}, _CLOSER, **_STRONG), 1),
]
_BRAIN = [
    (Arm("affine"), 2),
    (Arm("affine", affine=1.7), 2),
    (Arm("elastic", {"sigma": (4, 6), "magnitude": (50, 150)}), 2),
    (Arm("elastic", {"sigma": (5, 7), "magnitude": (100, 300)}), 2),
    (Arm("elastic", {"sigma": (4, 6), "magnitude": (200, 400)}), 1),
    (Arm("bspline", {"strength": 2.5}), 1),
    (Arm("atlas"), 2),
    (Arm("atlas", {"t_range": (0, 1.5)}), 2),
    (Arm("atlas", {}, _CLOSER), 1),
    (Arm("appearance"), 1),
    (Arm("appearance", {}, _CLOSER), 1),
    (Arm("appearance", _ALWAYS, affine=0.5), 1),
    (Arm("appearance", _ALWAYS, _CLOSER, affine=0.5), 1),
    (Arm("appearance", _ALWAYS, {**_CLOSER, "teacher": Arm("appearance")}, affine=0.5), 1),
]
_VIEWS: list[dict[str, Any]] = [
    {},
    *({"t_range": (0, 0), "affine": strength} for strength in (0.25, 0.5, 1)),
    *({"t_range": t_range} for t_range in ((-1, 2), (0.3, 1), (0.5, 1))),
    *({"t_range": t_range, "num_targets": 8, "affine": 0.4} for t_range in ((0.2, 0.8), (1, 1.5))),
    {"affine": 0.3},
    {"num_targets": 1},
    {"num_targets": 8, "affine": 0},
    {"include_original": False},
    {"fusion": "vote"},
    {"num_samples": 10},
    {"padding_mode": "reflection"},
]


def _show(data: str, labels: int, arm: Arm, seeds: int, views: dict[str, Any] | None = None) -> None:
    found = (Run(Cohort(data, labels, seed), arm).dice("validation", views) for seed in range(seeds))
    print(data, arm, "" if views is None else f"views {views}", *(f"{dice:.2f}" for dice in found), flush=True)


def search(sets: Collection[str]) -> None:
    """Print each trial's Dice, seed by seed."""
    if HIPPOCAMPUS in sets:
        for arm, seeds in _HIPPOCAMPUS:
            _show(HIPPOCAMPUS, 5, arm, seeds)
        for views in _VIEWS:
            _show(HIPPOCAMPUS, 5, Arm("atlas"), 3, views)
    if BRAIN in sets:
        for arm, seeds in _BRAIN:
            _show(BRAIN, 1, arm, seeds)
