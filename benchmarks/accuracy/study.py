"""The arms of the study, as the validation search left them, and the cells in which each is run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.accuracy.cohorts import DATA, Cohort
from benchmarks.accuracy.runs import Arm, Run

HIPPOCAMPUS, BRAIN = DATA
LABELS = 1, 5, 20
BASELINES = "affine", "elastic", "bspline"
PLOTTED = ("atlas", None), ("atlas", "geodesic"), ("appearance", None), ("appearance", "geodesic")

ARMS: dict[str, tuple[str, Arm]] = {
    "none": ("None", Arm("affine", prob=0.0)),
    "affine": ("Affine", Arm("affine")),
    "elastic": ("Affine and elastic", Arm("elastic")),
    "bspline": ("Affine and B-splines", Arm("bspline")),
    "random": ("Random geodesics", Arm("random")),
    "atlas": ("Atlas subspace", Arm("atlas")),
    "atlas-labelled": ("Atlas subspace, no unlabelled scans", Arm("atlas", model={"unlabelled": 0})),
    # The pairwise fit makes ten registrations a scan.
    "pairwise": ("Pairwise subspace, 10 unlabelled scans", Arm("pairwise", model={"unlabelled": 10})),
    "pairwise-labelled": ("Pairwise subspace, no unlabelled scans", Arm("pairwise", model={"unlabelled": 0})),
    "mgaug": ("MGAug", Arm("mgaug")),
    "mgaug-labelled": ("MGAug, no unlabelled scans", Arm("mgaug", model={"unlabelled": 0})),
    "appearance": ("Real appearance", Arm("appearance")),
    "appearance-t1": ("Real appearance at t = 1", Arm("appearance", {"t_range": (1, 1)})),
    "residual": ("Learned appearance", Arm("residual")),
    "feedback": ("Real appearance, second fit guided by predictions", Arm("appearance")),
}
VIEWS: dict[str, dict[str, Any]] = {"affine": {"t_range": (0, 0), "affine": 0.5}, "geodesic": {}}

# Every arm gets the affine that was best for the baselines, whose fields are tuned for each data set too.
_AFFINE: dict[str, dict[str, Any]] = {HIPPOCAMPUS: {"affine": 1.7, "prob": 0.8}, BRAIN: {"affine": 1.0, "prob": 1.0}}
_FIELDS: dict[tuple[str, str], dict[str, Any]] = {
    (HIPPOCAMPUS, "elastic"): {"sigma": (4, 6), "magnitude": (100, 300)},
    (HIPPOCAMPUS, "bspline"): {"strength": 1.5},
    (BRAIN, "elastic"): {"sigma": (5, 7), "magnitude": (100, 300)},
    (BRAIN, "bspline"): {"strength": 2.5},
}
_ALL_SCANS = {HIPPOCAMPUS: 140, BRAIN: 20}
_ONE_LABEL_ONLY = "appearance-t1", "residual", "feedback"


class Cell(NamedTuple):
    data: str
    labels: int
    arm: str
    views: str | None = None

    @property
    def title(self) -> str:
        return ARMS[self.arm][0] + (f", {self.views} views" if self.views else "")

    def run(self, seed: int) -> Run:
        arm = ARMS[self.arm][1]
        # The upper bound keeps the mild affine: with every scan labelled, there is less variety to make up.
        if self.arm != "none" and self != upper_bound(self.data):
            arm = replace(arm, options=_FIELDS.get((self.data, self.arm), arm.options), **_AFFINE[self.data])
        if self.arm == "feedback":
            arm = replace(arm, model={"teacher": arm})
        return Run(Cohort(self.data, self.labels, seed), arm)

    def dice(self, seed: int) -> float:
        return self.run(seed).dice("test", VIEWS.get(self.views or ""))

    def is_done(self, seed: int) -> bool:
        return self.run(seed).is_done("test", VIEWS.get(self.views or ""))


def upper_bound(data: str) -> Cell:
    return Cell(data, _ALL_SCANS[data], "affine")


def _cells(data: str, labels: int, arms: list[str]) -> Iterator[Cell]:
    for arm in arms:
        views = {"atlas": VIEWS, "elastic": VIEWS, "appearance": ["geodesic"]}.get(arm, ())
        yield from (Cell(data, labels, arm, name) for name in (None, *views))


def cells() -> list[Cell]:
    """Every arm at 5 labels on the hippocampus and 1 on the brain, and elsewhere only the main ones."""
    found = [
        *_cells(HIPPOCAMPUS, 5, [arm for arm in ARMS if arm not in _ONE_LABEL_ONLY]),
        *_cells(BRAIN, 1, [arm for arm in ARMS if not arm.endswith("-labelled")]),
        *map(upper_bound, DATA),
    ]
    for data in DATA:
        for labels in LABELS:
            found += _cells(data, labels, ["affine", "elastic", "atlas", *["appearance"] * (labels == 1)])
    return list(dict.fromkeys(found))
