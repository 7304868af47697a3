"""The arms of the study, as the search left them, and the cells in which each is run."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.accuracy.cohorts import DATA, Cohort
from benchmarks.accuracy.runs import Arm, Run

HIPPOCAMPUS, BRAIN = DATA
LABELS = 1, 5, 20
BASELINES = "affine", "elastic", "bspline"
PLOTTED = ("atlas", None), ("atlas", "geodesic"), ("propagated", None), ("propagated", "geodesic")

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
    "affine-sharp": ("Affine, sharpened", Arm("affine", sharpen=True)),
    "elastic-sharp": ("Affine and elastic, sharpened", Arm("elastic", sharpen=True)),
    "atlas-sharp": ("Atlas subspace, sharpened", Arm("atlas", sharpen=True)),
    "atlas-detail": ("Atlas subspace, sharpened, with detail", Arm("atlas", {"detail": 1.0}, sharpen=True)),
    "propagated": ("Propagated labels and the atlas subspace", Arm("atlas", propagated=2 / 3)),
    "elastic-propagated": ("Propagated labels and elastic", Arm("elastic", propagated=2 / 3)),
}
VIEWS: dict[str, dict[str, Any]] = {"affine": {"t_range": (0, 0), "affine": 0.5}, "geodesic": {}}

# The best trial of each kind in the search. The other learned arms take the atlas's affine and share of samples.
_TUNED: dict[tuple[str, int], list[Arm]] = {
    (HIPPOCAMPUS, 5): [
        Arm("affine", affine=1.7, shift=0.7, prob=0.85),
        Arm("elastic", {"sigma": (2.5, 3.5), "magnitude": (32, 96)}, affine=1.2, shift=0.7, prob=0.85),
        Arm("bspline", {"strength": 2.5}, affine=1.2, shift=0.7, prob=0.85),
        Arm("atlas", affine=1.7, shift=0.7, prob=0.85),
    ],
    (HIPPOCAMPUS, 20): [
        Arm("affine", affine=1.4, shift=0.7, prob=0.7),
        Arm("elastic", {"sigma": (3, 4), "magnitude": (30, 90)}, affine=0.8, shift=0.5, prob=0.6),
        Arm("atlas", shift=0.5, prob=0.7),
    ],
    (HIPPOCAMPUS, 140): [Arm("affine", affine=0.8, shift=0.5, prob=0.5)],
    (BRAIN, 1): [
        Arm("affine", affine=1.4, shift=0.3, prob=0.7),
        Arm("elastic", {"sigma": (5, 7), "magnitude": (100, 300)}, affine=1.4, shift=0.3, prob=0.7),
        Arm("bspline", {"strength": 2.5}, affine=1.4, shift=0.3, prob=0.7),
        Arm("atlas", affine=0.7, shift=0.2, prob=0.7),
    ],
    (BRAIN, 5): [
        Arm("affine", affine=1.4, shift=0.3, prob=0.6),
        Arm("elastic", {"sigma": (5, 7), "magnitude": (60, 180)}, affine=1.4, shift=0.3, prob=0.6),
        Arm("atlas", affine=0.7, shift=0.2, prob=0.7),
    ],
    (BRAIN, 20): [
        Arm("affine", affine=0.8, prob=0.5),
        Arm("elastic", {"sigma": (5, 7), "magnitude": (60, 180)}, affine=0.8, prob=0.5),
        Arm("atlas", affine=0.7, shift=0.2, prob=0.7),
    ],
}
_TUNED[HIPPOCAMPUS, 1] = _TUNED[HIPPOCAMPUS, 5]
# With propagated labels there are more scans, which need less augmentation, however many were labelled.
_TUNED_PROPAGATED = {
    HIPPOCAMPUS: [
        Arm("atlas", affine=1.0, shift=0.5, prob=0.7),
        Arm("elastic", {"sigma": (2.5, 3.5), "magnitude": (32, 96)}, affine=0.8, shift=0.5, prob=0.7),
    ],
    BRAIN: [Arm("atlas", prob=0.4), Arm("elastic", {"sigma": (5, 7), "magnitude": (60, 180)}, prob=0.4)],
}
_DETAILED_AFFINE = {HIPPOCAMPUS: 1.2, BRAIN: 0.7}
_ALL_SCANS = {HIPPOCAMPUS: 140, BRAIN: 20}
_ALSO_VIEWED = "appearance", "atlas-sharp", "atlas-detail", "propagated"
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
        if self.arm != "none":
            trials = _TUNED_PROPAGATED[self.data] if arm.propagated else _TUNED[self.data, self.labels]
            tuned = {trial.kind: trial for trial in trials}
            like = tuned.get("affine" if arm.kind == "random" else arm.kind) or tuned["atlas"]
            arm = replace(
                arm, options=like.options or arm.options, affine=like.affine, shift=like.shift, prob=like.prob
            )
        if self.arm == "atlas-detail":
            arm = replace(arm, affine=_DETAILED_AFFINE[self.data])
        if self.arm == "feedback":
            arm = replace(arm, model={"teacher": arm})
        return Run(Cohort(self.data, self.labels, seed), arm)

    def dice(self, seed: int) -> float:
        return self.run(seed).dice(VIEWS.get(self.views or ""))

    def is_done(self, seed: int) -> bool:
        return self.run(seed).is_done(VIEWS.get(self.views or ""))


def upper_bound(data: str) -> Cell:
    return Cell(data, _ALL_SCANS[data], "affine")


def _cells(data: str, labels: int, arms: list[str]) -> Iterator[Cell]:
    for arm in arms:
        views = VIEWS if arm in ("atlas", "elastic") else ["geodesic"] * (arm in _ALSO_VIEWED)
        yield from (Cell(data, labels, arm, name) for name in (None, *views))


def cells() -> list[Cell]:
    """Every arm at 5 labels on the hippocampus and 1 on the brain, and elsewhere only the main ones."""
    found = [
        *_cells(HIPPOCAMPUS, 5, [arm for arm in ARMS if arm not in _ONE_LABEL_ONLY]),
        *_cells(BRAIN, 1, [arm for arm in ARMS if not arm.endswith("-labelled")]),
        *_cells(BRAIN, 5, [arm for arm in ARMS if arm.endswith(("-sharp", "atlas-detail", "propagated"))]),
        *(Cell(HIPPOCAMPUS, 1, arm) for arm in ("elastic-sharp", "atlas-sharp", "atlas-detail")),
        *map(upper_bound, DATA),
    ]
    for data in DATA:
        for labels in LABELS:
            others = ["appearance"] * (labels == 1) + ["propagated"] * (labels < _ALL_SCANS[data])
            found += _cells(data, labels, ["affine", "elastic", "atlas", *others])
    return list(dict.fromkeys(found))
