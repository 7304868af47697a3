"""Gaussian mixtures of the registered shapes: how many modes there are, and where training starts them."""

from typing import NamedTuple

import numpy as np

_FOLDS = 5
_RESTARTS = 5
_ROUNDS = 15
_SCANS_A_MODE = 5
_PATIENCE = 3  # Counts tried beyond the best so far.
_LEAST_VARIANCE = 1e-3  # As a share of the cohort's along the same axis.


class Mixture(NamedTuple):
    shares: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray, membership: np.ndarray) -> Mixture:
        """The mixture with these (points, modes) memberships. A small mode borrows its covariance from all."""
        counts = membership.sum(0) + 1e-9
        means = membership.T @ points / counts[:, None]
        centred = points - means[:, None]
        scatter = (centred * membership.T[..., None]).transpose(0, 2, 1) @ centred
        pooled = scatter.sum(0) / len(points) + np.diag(_LEAST_VARIANCE * points.var(0) + 1e-12)
        borrowed = 4 * points.shape[1]
        return cls(counts / counts.sum(), means, (scatter + borrowed * pooled) / (counts + borrowed)[:, None, None])

    def log_joint(self, points: np.ndarray) -> np.ndarray:
        """log p(point, mode), up to a constant: (points, modes)."""
        centred = points - self.means[:, None]
        distance = (centred @ np.linalg.inv(self.covariances) * centred).sum(2).T
        return np.log(self.shares) - (distance + np.linalg.slogdet(self.covariances)[1]) / 2

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(self.log_joint(points), 1)


def _k_means(points: np.ndarray, count: int, rng: np.random.Generator) -> tuple[float, np.ndarray]:
    """The scatter and the (points, modes) memberships of one run from a k-means++ start."""
    centres = points[[rng.integers(len(points))]]
    while len(centres) < count:
        far = np.square(points[:, None] - centres).sum(2).min(1) + 1e-30
        centres = np.vstack([centres, points[rng.choice(len(points), p=far / far.sum())]])
    for _ in range(_ROUNDS):
        distance = np.square(points[:, None] - centres).sum(2)
        membership, before = np.eye(count)[distance.argmin(1)], centres
        centres = membership.T @ points / membership.sum(0).clip(1)[:, None]
        if np.array_equal(centres, before):
            break
    return float(distance.min(1).sum()), membership


def memberships(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """(points, modes), by expectation-maximisation from the best of a few k-means. The largest mode is first."""
    membership = min((_k_means(points, count, rng) for _ in range(_RESTARTS)), key=lambda run: run[0])[1]
    for _ in range(_ROUNDS):
        joint = Mixture.of(points, membership).log_joint(points)
        membership = np.exp(joint - np.logaddexp.reduce(joint, 1, keepdims=True))
    return membership[:, np.argsort(-membership.sum(0), kind="stable")]


def leading(points: np.ndarray) -> np.ndarray:
    """As many of the principal coordinates as this many scans can be clustered in."""
    return points[:, : np.clip(len(points) // _SCANS_A_MODE, 2, 8)]


def choose_count(points: np.ndarray, most: int, rng: np.random.Generator) -> int:
    """The fewest modes whose likelihood of held-out scans is within two standard errors of the best count's."""
    most = min(most, len(points) // _SCANS_A_MODE)
    if most < 2:
        return 1
    folds, best = rng.permutation(len(points)) % _FOLDS, 0
    scores: list[np.ndarray] = []
    while len(scores) < min(most, best + 1 + _PATIENCE):
        score = np.empty(len(points))
        for fold in range(_FOLDS):
            seen = points[folds != fold]
            mixture = Mixture.of(seen, memberships(seen, len(scores) + 1, rng))
            score[folds == fold] = mixture.log_density(points[folds == fold])
        scores.append(score)
        best = int(np.mean(scores, 1).argmax())
    behind = scores[best] - np.array(scores)
    return 1 + int(np.argmax(behind.mean(1) <= 2 * behind.std(1) / np.sqrt(len(points))))
