"""What the plain and the tuned kernels are both given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

Mode = Literal["bilinear", "nearest", "label"]
type Padding = Literal["border", "reflection"] | float
type Accumulate = Callable[[Tensor, Tensor, Tensor | None], None]
"""Takes the ``values``, ``total`` and ``weight`` of ``plain.accumulate``."""

MIN_JACOBIAN = 0.02
"""A cell that may shrink below this share of its volume counts as folded."""


class Source(NamedTuple):
    """A (channels, *spatial) tensor and how to read it between and beyond its voxels.

    A number as ``padding`` fills whatever lies more than half a voxel beyond the outermost voxel centres.
    ``sharpen`` is the amount by which a warp sharpens its result, as ``kernels.sharpened`` would.
    """

    values: Tensor
    mode: Mode = "bilinear"
    padding: Padding = "border"
    sharpen: float = 0.0


class LatticeMap(NamedTuple):
    """The map ``after(f(before(x)))``, where ``f(p) = p + displacement(p)``, or the inverse of that ``f``.

    ``before`` and ``after`` are homogeneous matrices, to and from lattice indices. ``displacement`` is
    (dims, *lattice), in cells: multilinear between lattice points, and constant along any axis beyond them.
    """

    before: np.ndarray
    displacement: Tensor
    after: np.ndarray
    inverted: bool = False

    def inverse(self) -> LatticeMap:
        return LatticeMap(np.linalg.inv(self.after), self.displacement, np.linalg.inv(self.before), not self.inverted)

    def between(self, first: np.ndarray, last: np.ndarray) -> LatticeMap:
        """This map, with the affine ``first`` applied ahead of it and ``last`` behind it."""
        return LatticeMap(self.before @ first, self.displacement, last @ self.after, self.inverted)


@dataclass(frozen=True, eq=False)
class Operators:
    """What shooting needs of a lattice and its metric, on one device.

    Attributes:
        analysis: for each axis, the (band, lattice) matrix from a field to its waves.
        synthesis: the (lattice, band) matrices back.
        gain: (*band): what the metric's kernel multiplies each wave by.
        root_gain: its square root.
        stencil: (dims, *lattice): the weight of the central difference along each axis, zero on its two faces.
        to_cells: (dims, 1, ...): cells per unit of length.
    """

    analysis: list[Tensor]
    synthesis: list[Tensor]
    gain: Tensor
    root_gain: Tensor
    stencil: Tensor
    to_cells: Tensor
