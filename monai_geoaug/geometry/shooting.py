"""Geodesic shooting: from an initial momentum to a diffeomorphism."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry.grid import Grid
from monai_geoaug.geometry.metric import Metric
from monai_geoaug.kernels import LatticeMap, Operators

STEP_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_CELLS_PER_STEP = 2.0
_BAND = 0.6  # Central differences misjudge the shorter waves that a lattice could hold.
_LEAST_GAIN = 1e-6  # Waves that the kernel damps further would need momenta beyond float32.


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _operators(
    shape: tuple[int, ...], sides: tuple[float, ...], metric: Metric, device: torch.device, dtype: torch.dtype
) -> Operators:
    like = torch.empty(0, device=device, dtype=dtype)
    orders = [np.arange(_band(n)) for n in shape]
    waves = [np.cos(np.pi / n * np.outer(np.arange(n) + 0.5, k)) for n, k in zip(shape, orders, strict=True)]
    for wave in waves:
        wave[:, 1:] *= math.sqrt(2)
    frequencies = np.meshgrid(*(np.pi * k / side for k, side in zip(orders, sides, strict=True)), indexing="ij")
    gain = np.maximum(metric.spectrum(np.square(frequencies).sum(0)), _LEAST_GAIN)
    to_cells = (np.array(shape) / sides).reshape(-1, *(1,) * len(shape))
    stencil = np.broadcast_to(to_cells / 2, (len(shape), *shape)).copy()
    for axis, weights in enumerate(stencil):
        np.moveaxis(weights, axis, 0)[[0, -1]] = 0
    return Operators(
        [kernels.upload(wave.T.copy() / len(wave), like) for wave in waves],
        [kernels.upload(wave, like) for wave in waves],
        *(kernels.upload(array, like) for array in (gain, np.sqrt(gain), stencil, to_cells)),
    )


def _band(points: int) -> int:
    return math.ceil(_BAND * points)


def _step_count(needed: float) -> int:
    return next((count for count in STEP_COUNTS if count >= needed), STEP_COUNTS[-1])


class Geodesic(NamedTuple):
    """The end of a batch of geodesics. Both fields are (batch, dims, *lattice)."""

    momentum: Tensor
    inverse: Tensor
    """The displacement of the inverse map, in cells: where each lattice point came from."""


@dataclass(frozen=True, eq=False)
class ShapeSpace:
    """The diffeomorphisms of a box under a metric, computed on ``lattice``, whose axes must be at right angles.

    A momentum is held as (batch, dims, *band) coefficients of cosine waves along the lattice's axes, which do not
    couple opposite faces as a Fourier basis would. They are scaled so that the geodesic's energy is their sum of
    squares, and mean the same on any lattice over the same box. ``size`` is the anatomy's size in mm.
    """

    lattice: Grid
    metric: Metric
    size: float

    @property
    def momentum_shape(self) -> tuple[int, ...]:
        return self.lattice.dims, *map(_band, self.lattice.shape)

    @functools.cached_property
    def _sides(self) -> tuple[float, ...]:
        return tuple((self.lattice.extent / self.size).tolist())

    def _on(self, like: Tensor) -> Operators:
        if like.is_cpu and like.dtype == torch.float32:
            return self._on_host
        return _operators(self.lattice.shape, self._sides, self.metric, like.device, like.dtype)

    @functools.cached_property
    def _on_host(self) -> Operators:
        return _operators(self.lattice.shape, self._sides, self.metric, torch.device("cpu"), torch.float32)

    def with_cell(self, cell: float) -> ShapeSpace:
        """The same space on a lattice with cells of about ``cell`` mm."""
        return ShapeSpace(self.lattice.respaced(cell, least=4), self.metric, self.size)

    def adopt(self, momentum: Tensor) -> Tensor:
        """Coefficients from another lattice over this box, cut or padded to this one's band."""
        growth = zip(self.momentum_shape[:0:-1], momentum.shape[::-1], strict=False)
        return torch.nn.functional.pad(momentum, [pad for new, old in growth for pad in (0, new - old)])

    def root_gain(self, like: Tensor) -> Tensor:
        """What turns a momentum's coefficients into those of its velocity, in units of ``size``: (*band)."""
        return self._on(like).root_gain

    def velocity(self, momentum: Tensor) -> Tensor:
        """The initial velocity at the lattice's points, along its axes, in units of ``size``."""
        return kernels.velocity(momentum, self._on(momentum))

    def energy(self, field: Tensor) -> Tensor:
        """``<m, K m>`` for each of a batch of momenta given at the lattice's points, as ``shoot`` returns them."""
        return (field * kernels.smooth(field, self._on(field))).flatten(2).mean(2).sum(1)

    def steps(self, momentum: Tensor, *, cells_per_step: float = _CELLS_PER_STEP) -> int:
        """How many steps the fastest point needs, from a few fixed counts. Give it a momentum on the host."""
        return _step_count(kernels.peak_speed(momentum, self._on(momentum)) / cells_per_step)

    def shoot(self, momentum: Tensor, steps: int | None = None) -> Geodesic:
        """Integrate EPDiff and the inverse map (Shen et al., equations 4 and 3) over unit time, by Runge-Kutta 4."""
        return Geodesic(*kernels.shoot(momentum, self._on(momentum), steps or self.steps(momentum)))

    def shoot_onto(
        self, momentum: Tensor, maps: Tensor | None, to_lattice: np.ndarray, shape: tuple[int, ...], finer: int = 1
    ) -> Tensor | None:
        """As ``kernels.shoot_onto``, in ``finer`` times the usual steps. No batch axis."""

        def steps(speed: float) -> int:
            return _step_count(speed / _CELLS_PER_STEP) * finer

        return kernels.shoot_onto(momentum, self._on(momentum), steps, maps, to_lattice, shape)

    def as_map(self, displacement: Tensor) -> LatticeMap:
        """A (dims, *lattice) displacement in cells, as a map from world to world."""
        return LatticeMap(self.lattice.world_to_voxel, displacement, self.lattice.voxel_to_world)

    def forward(self, inverse: Tensor) -> Tensor:
        """The forward map's displacement, from the inverse map's: where each lattice point goes. No batch axis."""
        cells, shape = np.eye(self.lattice.dims + 1), self.lattice.shape
        return kernels.map_grid(LatticeMap(cells, inverse, cells, inverted=True), shape) - kernels.indices(
            shape, inverse
        )
