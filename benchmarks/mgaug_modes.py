"""Does MGAug find three planted modes of deformation? ``python -m benchmarks.mgaug_modes``"""

import argparse
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import MGAug

# The field of view runs from -1 to 1.
_ANGLES = np.array([0, 2, 4]) * np.pi / 3
_OUTWARDS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1)
_DISCS, _BRIGHTNESS, _OVAL = 0.38 * _OUTWARDS, (1.0, 0.8, 0.1), (0.85, 0.78)
_SHIFT, _REACH, _JITTER = 0.17, 0.25, 0.012
_SIZE = 40


class Cohort(NamedTuple):
    """(1, 40, 40) images, and each one's true mode."""

    images: list[Tensor]
    modes: np.ndarray


def _planted(mode: int, rng: np.random.Generator) -> Tensor:
    """An oval with three discs, deformed a little at random, and so that disc ``mode`` is pushed outwards."""
    shifts = rng.normal(0, _JITTER, _DISCS.shape)
    shifts[mode] += _SHIFT * _OUTWARDS[mode]

    def inside(centre: np.ndarray, radii: Sequence[float]) -> np.ndarray:
        return (1 + np.tanh((1 - np.linalg.norm((points - centre) / radii, axis=-1)) * radii[0] * _SIZE / 2)) / 2

    points = np.stack(np.meshgrid(*[(np.arange(_SIZE) + 0.5) * 2 / _SIZE - 1] * 2, indexing="ij"), -1)
    points -= np.exp(-np.square(points[..., None, :] - _DISCS - shifts).sum(-1) / (2 * _REACH**2)) @ shifts
    image = 0.45 * inside(np.zeros(2), _OVAL)
    for centre, brightness in zip(_DISCS, _BRIGHTNESS, strict=True):
        image += (brightness - image) * inside(centre, (0.17, 0.17))
    return torch.from_numpy(image + rng.normal(0, 0.01, image.shape)).float()[None]


def cohort(seed: int, counts: Sequence[int] = (20, 20, 20)) -> Cohort:
    rng = np.random.default_rng(seed)
    modes = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    return Cohort([_planted(mode, rng) for mode in modes], modes)


def adjusted_rand_index(left: np.ndarray, right: np.ndarray) -> float:
    table = np.histogram2d(left, right, [np.arange(labels.max() + 2) for labels in (left, right)])[0]
    both, rows, columns, total = ((n * (n - 1) / 2).sum() for n in (table, table.sum(1), table.sum(0), table.sum()))
    chance = rows * columns / total
    return float((both - chance) / ((rows + columns) / 2 - chance))


class Coverage(NamedTuple):
    """Where augmented images lie, judged on their pixels and not by the model.

    Attributes:
        shares: of the draws, those nearest to each true mode.
        between: those more than half as far from the nearest mode as from the second nearest: the middle third of
            the way from one mode to another, and the empty space amid all three.
        spread: their root mean square distance from the cohort's mean, over the cohort's own.
        spread_within: the same, from the nearest mode.
    """

    shares: np.ndarray
    between: float
    spread: float
    spread_within: float


def _centred(images: Sequence[Tensor]) -> np.ndarray:
    """Flat images, a little blurred, with their centres of mass at one place: a draw changes shape, not position."""
    values, frequencies = torch.cat(list(images)).numpy(), np.fft.fftfreq(_SIZE)
    rows, columns = (values.sum(axis) @ np.arange(_SIZE) / values.sum((1, 2)) for axis in (2, 1))
    ramps = [np.exp(2j * np.pi * np.outer(at, frequencies) - 20 * frequencies**2) for at in (rows, columns)]
    return np.fft.ifft2(np.fft.fft2(values) * ramps[0][:, :, None] * ramps[1][:, None]).real.reshape(len(values), -1)


def coverage(model: MGAug, truth: Cohort, draws: int = 600, sources: Sequence[Tensor] = ()) -> Coverage:
    """Of draws for each of ``sources`` in turn, by default the whole cohort."""
    rng, real = np.random.RandomState(0), _centred(truth.images)
    images = itertools.islice(itertools.cycle(sources or truth.images), draws)
    drawn = _centred([model.sample(image, rng)(image) for image in images])
    means = np.stack([real[truth.modes == mode].mean(0) for mode in range(truth.modes.max() + 1)])
    distance = np.linalg.norm(drawn[:, None] - means, axis=2)
    nearest, second = np.sort(distance, 1).T[:2]
    return Coverage(
        np.bincount(distance.argmin(1), minlength=len(means)) / draws,
        float(np.mean(nearest > second / 2)),
        float(np.sqrt(np.square(drawn - real.mean(0)).mean() / real.var(0).mean())),
        float(np.sqrt(np.square(nearest).mean() / np.square(real - means[truth.modes]).sum(1).mean())),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=5)
    print("| Cohort | Modes | Adjusted Rand index | Shares | Between | Spread | Within a mode | Between, one mode |")
    for seed in range(parser.parse_args().cohorts):
        truth = cohort(seed)
        model, single = MGAug.fit(truth.images, progress=False), MGAug.fit(truth.images, num_modes=1, progress=False)
        found = coverage(model, truth)
        print(
            f"| {seed} | {model.num_modes} | {adjusted_rand_index(model.modes, truth.modes):.2f} "
            f"| {found.shares.round(2)} | {found.between:.1%} | {found.spread:.2f} | {found.spread_within:.2f} "
            f"| {coverage(single, truth).between:.1%} |"
        )


if __name__ == "__main__":
    main()
