"""Random smooth geodesics, for when there is no cohort to learn from."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch

from monai_geoaug.augment.path import GeodesicPath
from monai_geoaug.geometry import GaussianMetric, Grid, Metric, ShapeSpace
from monai_geoaug.geometry.images import Image
from monai_geoaug.geometry.metric import metric_config, metric_from
from monai_geoaug.geometry.provenance import grid_in, loaded_grid, went_through
from monai_geoaug.io.storage import State
from monai_geoaug.models.base import Model
from monai_geoaug.placement.tie import Tie

_CELLS = 16  # Along the side of a cube as large as the scan.


def _field_of_view(image: Image, grid: Grid) -> Grid:
    """The grid that the image had in its file, so that a crop of it gets a crop of the same deformation.

    After ``Orientationd`` it follows the world's axes, as it does for the plain tensor that a disk cache hands out.
    """
    view = None if went_through(image, "Transpose") else loaded_grid(image)
    if view is None or not (view is grid or (view.dims == grid.dims and view.overlaps(grid))):
        return grid
    return view.canonical if went_through(image, "Orientation") else view


@functools.lru_cache(maxsize=1024)
def _tie(model: str, shape: tuple[int, ...], voxel_to_world: bytes) -> Tie:
    """Scans on one grid share one tie, and with it all that draws derive from it."""
    view = Grid(shape, np.frombuffer(voxel_to_world).reshape(len(shape) + 1, -1))
    return Tie(model=model, view=view, pose=np.eye(view.dims + 1))


@functools.lru_cache(maxsize=256)
def _spectrum(shape: tuple[int, ...], voxel_to_world: bytes, metric: Metric) -> tuple[ShapeSpace, np.ndarray]:
    """A grid's space, in which its scans are shot together, and the spread of a momentum of magnitude one."""
    view = Grid(shape, np.frombuffer(voxel_to_world).reshape(len(shape) + 1, -1)).squared()
    # A thin slab is as large as its two long sides make it.
    size = float(np.prod(np.maximum(view.extent, np.median(view.extent) / 2)) ** (1 / view.dims))
    space = ShapeSpace(view, metric, size).with_cell(size / _CELLS)
    root_gain = space.root_gain(torch.empty(0, dtype=torch.float32, device="cpu")).numpy().copy()
    root_gain.flat[0] = 0  # The constant wave is a plain shift.
    # Across a thin slab, anatomy would mostly be carried out of view.
    reach = np.minimum(space.lattice.extent / size, 1).reshape(-1, *(1,) * view.dims)
    return space, root_gain * reach / np.sqrt(view.dims * (root_gain**4).sum())


@dataclass(frozen=True, eq=False, kw_only=True)
class RandomGeodesics(Model):
    """Geodesics from random smooth momenta. It needs no fit, and is what ``model=None`` means.

    Args:
        magnitude: the root-mean-square displacement at t = 1, as a share of the scan's size.
        metric: how smooth the deformations are.

    Raises:
        ValueError: ``magnitude`` is negative or not finite.

    Example::

        RandGeodesicDeformd(["image", "label"], model=RandomGeodesics(magnitude=0.04))
    """

    magnitude: float = 0.03
    metric: Metric = field(default_factory=lambda: GaussianMetric(sigmas=(0.06, 0.12), weights=(0.7, 0.3)))

    kind: ClassVar[str] = "random"
    t_range: ClassVar[tuple[float, float]] = (0.3, 1.0)
    view_t_range: ClassVar[tuple[float, float]] = t_range

    def __post_init__(self) -> None:
        if not (math.isfinite(self.magnitude) and self.magnitude >= 0):
            raise ValueError(f"magnitude is a share of the scan's size, such as 0.03, not {self.magnitude}.")

    def state(self) -> State:
        return State({"magnitude": float(self.magnitude), "metric": metric_config(self.metric)}, {})

    @classmethod
    def from_state(cls, state: State) -> RandomGeodesics:
        return cls(magnitude=state.config["magnitude"], metric=metric_from(state.config["metric"]))

    def look_up(self, image: Image, scan_id: Any = None, *, sure: bool = False) -> Tie:
        return self.tie_of(_field_of_view(image, grid_in(image, None)))

    def tie_of(self, view: Grid) -> Tie:
        """The tie of any scan with this field of view."""
        return _tie(self.fingerprint, view.shape, view.voxel_to_world.tobytes())

    def register(self, image: Image, *, group: Any = None, device: Any = None) -> Tie:
        return self.look_up(image)

    def _path(self, tie: Tie, rng: np.random.RandomState, t: float, num_targets: int, blind: bool) -> GeodesicPath:
        space, spread = _spectrum(tie.view.shape, tie.view.voxel_to_world.tobytes(), self.metric)
        noise = (rng.standard_normal(spread.shape) * spread * self.magnitude).astype(np.float32)
        return GeodesicPath(tie, space, None, torch.from_numpy(noise), None, t if self.magnitude else 0.0)
