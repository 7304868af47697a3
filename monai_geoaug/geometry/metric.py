"""LDDMM metrics, given by the spectrum of their smoothing kernel. Lengths are shares of the anatomy's size.

What ANTs calls a metric, the similarity of two images, is in ``registration/similarity.py``.
"""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class GaussianMetric:
    """The kernel is a weighted sum of Gaussians (Shen et al., section 4.1).

    Args:
        sigmas: the Gaussians' widths, as shares of the anatomy's size.
        weights: one for each. Only their ratios count.

    Raises:
        ValueError: they are not positive, or differ in number.

    Example::

        RegistrationSettings(metric=GaussianMetric(sigmas=(0.05, 0.15), weights=(0.5, 0.5)))
    """

    sigmas: tuple[float, ...] = (0.025, 0.05, 0.1, 0.2)
    weights: tuple[float, ...] = (0.04, 0.26, 0.4, 0.3)

    def __post_init__(self) -> None:
        object.__setattr__(self, "sigmas", tuple(self.sigmas))
        object.__setattr__(self, "weights", tuple(self.weights))
        if not (len(self.sigmas) == len(self.weights) > 0 and min(self.sigmas + self.weights) > 0):
            raise ValueError(f"Give one positive weight for each positive sigma, not {self.weights} and {self.sigmas}.")

    def spectrum(self, squared_frequency: np.ndarray) -> np.ndarray:
        return np.average([np.exp(-0.5 * s * s * squared_frequency) for s in self.sigmas], 0, self.weights)


@dataclass(frozen=True, kw_only=True)
class SobolevMetric:
    """The kernel inverts ``(I - alpha * Laplacian) ** power`` (Hossain and Zhang, section II).

    Args:
        alpha: the square of the kernel's width, as a share of the anatomy's size.
        power: from 1 up. A higher one is smoother.

    Raises:
        ValueError: either is out of range.

    Example::

        RegistrationSettings(metric=SobolevMetric(alpha=0.003))
    """

    alpha: float = 0.0015
    power: float = 3.0

    def __post_init__(self) -> None:
        if not (self.alpha > 0 and self.power >= 1):
            raise ValueError(f"alpha must be positive and power at least 1, not {self.alpha} and {self.power}.")

    def spectrum(self, squared_frequency: np.ndarray) -> np.ndarray:
        return (1 + self.alpha * squared_frequency) ** -self.power


Metric = GaussianMetric | SobolevMetric
_KINDS: frozendict[str, type[Metric]] = frozendict(gaussian=GaussianMetric, sobolev=SobolevMetric)


def metric_config(metric: Metric) -> dict[str, Any]:
    """The metric as JSON holds it."""
    return {"kind": next(name for name, kind in _KINDS.items() if isinstance(metric, kind)), **asdict(metric)}


def metric_from(config: dict[str, Any]) -> Metric:
    return _KINDS[config["kind"]](**{name: value for name, value in config.items() if name != "kind"})
