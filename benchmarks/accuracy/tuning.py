"""The search from which the arms' settings and the library's defaults were chosen. It never scores a test scan."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from benchmarks.accuracy.cohorts import Cohort
from benchmarks.accuracy.runs import Arm, Run
from benchmarks.accuracy.study import BRAIN, HIPPOCAMPUS

AffineRanges = tuple[float, float, float]
"""An arm's ``affine``, ``shift`` and ``prob``."""
Pair = tuple[float, float]

_SEEDS = {HIPPOCAMPUS: 4, BRAIN: 3}


def _arm(
    kind: str, motion: AffineRanges, model: dict[str, Any] | None = None, sharpen: bool = False, **options: Any
) -> Arm:
    return Arm(kind, options, model or {}, *motion, sharpen)


def _affine(*motions: AffineRanges) -> list[Arm]:
    return [_arm("affine", motion) for motion in motions]


def _elastic(*trials: tuple[AffineRanges, Pair, Pair]) -> list[Arm]:
    return [_arm("elastic", motion, sigma=sigma, magnitude=magnitude) for motion, sigma, magnitude in trials]


def _learned(motion: AffineRanges, kind: str = "atlas", regularity: float = 50.0, **options: Any) -> Arm:
    """Labels guide no registration, so that all seeds have the same momenta."""
    return _arm(kind, motion, {"label_weight": 0.0, "regularity": regularity}, **options)


def _propagated(share: float, *arms: Arm) -> list[Arm]:
    return [replace(arm, propagated=share) for arm in arms]


_STRONG, _MILD, _PLAIN = (1.7, 0.7, 0.85), (0.7, 0.2, 0.7), (0, 0, 0.8)
_PAPER: dict[str, Any] = {"t_range": (-1, 2), "num_targets": 2}
_TRIALS: dict[tuple[str, int], list[Arm]] = {
    (HIPPOCAMPUS, 5): [
        *_affine((1.7, 1.7, 0.8), _STRONG),
        *_elastic(
            ((1.7, 1.7, 0.8), (4, 6), (100, 300)),
            ((1, 1.7, 0.8), (4, 6), (100, 300)),
            ((1.7, 1.7, 0.8), (3, 4), (60, 140)),
            (_STRONG, (3, 4), (50, 130)),
            ((1.05, 1.2, 0.8), (3, 4), (45, 130)),
            ((1.2, 0.7, 0.85), (2.5, 3.5), (32, 96)),
            ((1.2, 0.7, 0.65), (2.5, 3.5), (32, 96)),
            ((1.2, 0.7, 0.85), (1.7, 2.3), (10, 30)),
        ),
        *(_arm("bspline", (1.2, 0.7, 0.85), strength=strength) for strength in (1.5, 2.5)),
        *map(_learned, (_STRONG, (1.7, 0.7, 0.65), (2.3, 0.7, 0.85))),
        *(_learned((affine, 1.7, 0.8), **_PAPER) for affine in (0.7, 1.7)),
        *(_learned(_STRONG, t_range=(0, most), num_targets=2) for most in (1.5, 2)),
        _learned((1.7, 0.7, 0.9), sharpen=True),
        *(_learned((1.2, 0.7, 0.85), sharpen=True, detail=detail) for detail in (0, 1)),
        _learned(_STRONG, "appearance", appearance_prob=0.25),
        _arm("atlas", _STRONG),
        *(arm for share in (0.35, 0.67, 0.95) for arm in _propagated(share, _learned((1, 0.5, 0.7)))),
        *_propagated(
            0.67,
            _learned((0.6, 0.5, 0.5)),
            _learned((1, 0.5, 0.7), t_range=(0, 0.8)),
            _learned((1, 0.5, 0.7), sharpen=True),
            _learned((1, 0.5, 0.7), detail=0.8),
            *_affine((1, 0.5, 0.7)),
            *_elastic(((0.8, 0.5, 0.7), (2.5, 3.5), (32, 96))),
        ),
    ],
    (HIPPOCAMPUS, 20): [
        *_affine((0.8, 0.5, 0.5), (1.4, 0.7, 0.7)),
        *_elastic(((0.8, 0.5, 0.6), (3, 4), (30, 90))),
        *map(_learned, ((0.8, 0.5, 0.6), (0, 0.5, 0.7))),
    ],
    (HIPPOCAMPUS, 100): _affine((1, 1, 1), (0.8, 0.5, 0.5)),
    (BRAIN, 1): [
        *_elastic(
            *((motion, (5, 7), (100, 300)) for motion in ((1, 1, 1), (1, 0, 0.9), (1.4, 0.3, 0.7), (1.8, 0.3, 0.55))),
            ((0.5, 0, 0.9), (4, 6), (100, 300)),
            *((motion, (2.5, 3.5), (30, 90)) for motion in ((0.6, 0, 0.9), (1.2, 0.3, 0.7))),
        ),
        *(_arm("bspline", (1.4, 0.3, 0.7), strength=strength) for strength in (1.3, 2.5)),
        *map(_learned, (_PLAIN, _MILD, (1.4, 0.3, 0.7))),
        *(_learned(_MILD, sharpen=True, detail=detail) for detail in (0, 1)),
        _learned(_PLAIN, t_range=(0, 2), num_targets=2),
        _learned(_PLAIN, "appearance", appearance_prob=0.25),
        *(_learned(_PLAIN, "appearance", t_range=(0, 2), num_targets=2, appearance_prob=p) for p in (0.3, 0.5)),
        *(_learned((0, 0, 0.9), regularity=regularity) for regularity in (15.0, 50.0)),
        *(_learned((0, 0, 0.9), "appearance", regularity, appearance_prob=0.5) for regularity in (15.0, 50.0)),
    ],
    (BRAIN, 5): [
        *_affine((1, 1, 1), (0.5, 0.5, 1), (1, 1, 0.7), (1, 0, 0.8), (0.6, 0, 0.8)),
        *_affine((1.4, 0.3, 0.6), (1.4, 0, 0.45), (2, 0.3, 0.6)),
        *_elastic(
            *((motion, (5, 7), (60, 180)) for motion in ((0.6, 0, 0.8), (1.4, 0.3, 0.6))),
            ((0.6, 0, 0.8), (2.5, 3.5), (20, 60)),
            ((0.3, 0, 0.8), (4, 6), (60, 180)),
            ((1, 0, 0.6), (7, 9), (150, 450)),
        ),
        *map(_learned, (_PLAIN, _MILD, (1.4, 0.3, 0.6), (0, 0, 0.6), (0, 0, 1), (0, 0.3, 0.8), (0, 1, 1))),
        *(_learned(motion, **_PAPER) for motion in (_PLAIN, _MILD, (1, 1, 1))),
        *(_learned(_PLAIN, t_range=(least, 1.5)) for least in (-0.5, 0.5)),
        _learned(_PLAIN, t_range=(0, 2), num_targets=2),
        _learned((0, 0, 0.7), num_targets=2),
        _learned((0, 0, 0.9), sharpen=True),
        _arm("atlas", _PLAIN),
        *_propagated(
            0.6,
            *map(_learned, ((0.5, 0, 0.5), (0, 0, 0.4))),
            *_affine((0.8, 0, 0.5)),
            *_elastic(*((motion, (5, 7), (60, 180)) for motion in ((0, 0, 0.4), (0.6, 0, 0.5)))),
        ),
    ],
    (BRAIN, 12): _affine((1.4, 0.3, 0.6), (0.8, 0, 0.5)),
}
_VIEWED = {HIPPOCAMPUS: _learned(_STRONG), BRAIN: _learned(_MILD)}
_VIEWS: list[dict[str, Any]] = [
    {},
    *({"t_range": (0, 0), "affine": strength} for strength in (0.25, 0.5, 1)),
    {"t_range": (-1, 2)},
    {"num_targets": 1},
    {"include_original": False},
    {"fusion": "vote"},
    {"num_samples": 8},
]


def _show(data: str, labels: int, arm: Arm, views: dict[str, Any] | None = None) -> None:
    found = (Run(Cohort(data, labels, seed, tuning=True), arm).dice(views) for seed in range(_SEEDS[data]))
    print(data, labels, arm, "" if views is None else f"views {views}", *(f"{dice:.2f}" for dice in found), flush=True)


def search(sets: Collection[str]) -> None:
    """Print each trial's Dice, seed by seed."""
    for (data, labels), arms in _TRIALS.items():
        for arm in arms if data in sets else ():
            _show(data, labels, arm)
    for data in sets:
        for views in _VIEWS:
            _show(data, 5, _VIEWED[data], views)
