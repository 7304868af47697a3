"""From a draw to a deformation that does not fold."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from monai_geoaug.augment.in_plane import kept_in_plane
from monai_geoaug.augment.path import GeodesicPath
from monai_geoaug.augment.sample import Sample
from monai_geoaug.geometry import Deformation, Grid
from monai_geoaug.kernels import LatticeMap
from monai_geoaug.kernels.cpu import threads

_SHORTER = 0.8
_TRIES = 80
_COUNT_LOCK = threading.Lock()


class Draw(NamedTuple):
    """A sample's random choices: a path, then the world affine ``motion`` if there is one, for a result on ``grid``.

    Nothing moves along ``slice_axis``, if that is one of the grid's.
    """

    sample: Sample
    path: GeodesicPath
    grid: Grid
    motion: np.ndarray | None = None
    slice_axis: int | None = None

    def restricted(self, pull: LatticeMap | None) -> LatticeMap | None:
        """A map without what would take the slices out of their planes; None if it folds."""
        return pull if pull is None or self.slice_axis is None else kept_in_plane(pull, self.grid, self.slice_axis)


class Outcome(NamedTuple):
    """A draw's deformation and the ``t`` that it reached, with what it took not to fold."""

    deformation: Deformation
    t: float
    refined: bool = False
    shortened: bool = False
    weakened: bool = False


@dataclass
class FoldCount:
    """How many of a model's draws, in this process, were refined, shortened or had their detail weakened."""

    draws: int = 0
    refined: int = 0
    shortened: int = 0
    weakened: int = 0
    warned: set[str] = field(default_factory=set)

    def add(self, outcomes: Sequence[Outcome]) -> None:
        with _COUNT_LOCK:
            for outcome in outcomes:
                self.draws, self.refined = self.draws + 1, self.refined + outcome.refined
                self.shortened, self.weakened = self.shortened + outcome.shortened, self.weakened + outcome.weakened
            warn = "shortened" not in self.warned and self.shortened >= 10 and self.shortened > 0.2 * self.draws
            weak = "weakened" not in self.warned and self.weakened >= 20 and self.weakened > 0.5 * self.draws
            self.warned.update(["shortened"] * warn + ["weakened"] * weak)
        if weak:
            warnings.warn("The detail of most deformations was weakened so as not to fold. Lower detail.", stacklevel=2)
        if warn:
            warnings.warn(
                f"{self.shortened} of {self.draws} deformations were shortened so as not to fold. Narrow t_range, "
                "or weaken the model.",
                stacklevel=2,
            )


def _fold_free(draw: Draw) -> Outcome:
    _, path, grid, motion, _ = draw
    if path.t == 0:
        return Outcome(Deformation.affine(grid, motion), 0.0)
    for attempt in range(_TRIES):
        if pull := draw.restricted(path.pull(grid, motion, finer=2 if attempt == 1 else 1)):
            return Outcome(Deformation(pull, grid, grid), path.t, refined=attempt > 0, shortened=attempt > 1)
        if attempt:
            path = path._replace(t=path.t * _SHORTER)
    raise RuntimeError("The deformation folds however short it is made: the scan's tie is damaged. Tie the scan again.")


def integrate(draws: Sequence[Draw]) -> list[Outcome]:
    """Shoot draws on the host, in threads. One that would fold is integrated more finely, and then shortened."""
    results: dict[int, Outcome] = {}

    def work(numbers: Iterator[int]) -> None:
        results.update((n, _fold_free(draws[n])) for n in numbers)

    threads.share(work, range(len(draws)))
    return [results[n] for n in range(len(draws))]
