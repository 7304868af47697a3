"""Where voxels lie in the world."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.data import MetaTensor
from nibabel.orientations import inv_ornt_aff, io_orientation
from torch import Tensor

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def homogeneous(linear: np.ndarray, shift: np.ndarray | float = 0.0) -> np.ndarray:
    """The matrix of ``x -> linear @ x + shift``."""
    matrix = np.zeros((len(linear) + 1,) * 2)
    matrix[:-1, :-1], matrix[:-1, -1], matrix[-1, -1] = linear, shift, 1
    return matrix


def about(linear: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """The matrix that applies ``linear`` and leaves ``centre`` where it is."""
    return homogeneous(linear, centre - linear @ centre)


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply a homogeneous matrix to (..., dims) points."""
    return points @ matrix[:-1, :-1].T + matrix[:-1, -1]


def nearest_orthogonal(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return left @ right


def flat_axis(shape: Sequence[int]) -> int:
    """The axis that a volume of one slice loses to become 2D: the last of length one."""
    return len(shape) - 1 - tuple(shape)[::-1].index(1)


def backward_axes(space: str) -> int:
    """How many of the first world axes run against RAS in a space of MONAI's or NRRD's. As in ITK, most are LPS."""
    name = "".join(filter(str.isalpha, space.lower()))
    return 0 if name.startswith(("ras", "rightanterior")) else 1 if name.startswith(("las", "leftanterior")) else 2


def _in_plane(columns: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """The 2D affine of a plane in space, along the two world axes that are closest to it."""
    if not columns[2].any():
        return homogeneous(columns[:2], origin[:2])
    normal = np.cross(*columns.T)
    normal /= np.linalg.norm(normal) or 1.0
    axes = nearest_orthogonal(np.delete(np.eye(3) - np.outer(normal, normal), np.abs(normal).argmax(), 0))
    return homogeneous(axes @ columns, axes @ origin)


@dataclass(frozen=True, eq=False)
class Grid:
    """The voxels of a 2D or 3D image. ``voxel_to_world`` is (dims + 1, dims + 1), from array indices to RAS mm."""

    shape: tuple[int, ...]
    voxel_to_world: np.ndarray

    @classmethod
    def from_affine(cls, shape: Sequence[int], affine: Any, space: str = "RAS") -> Grid:
        """The grid of an image with this spatial shape and MONAI affine, which may be 4x4 for a 2D image too."""
        matrix = np.asarray(_on_host(affine), dtype=np.float64)
        return cls._parsed(tuple(map(int, shape)), matrix.tobytes(), matrix.shape, str(space))

    @classmethod
    @functools.lru_cache(maxsize=4096)
    def _parsed(cls, shape: tuple[int, ...], affine: bytes, sides: tuple[int, ...], space: str) -> Grid:
        """Remembered, since checking and inverting an affine takes as long as warping a small image."""
        matrix = np.frombuffer(affine).reshape(sides).copy()
        if len(shape) not in (2, 3) or min(shape) < 1:
            raise ValueError(
                f"Expected a 2D or 3D image with its channels first, but its spatial shape would be {shape}. "
                "Add EnsureChannelFirstd, and pass one scan rather than a batch."
            )
        if matrix.ndim != 2 or len(matrix) <= len(shape):
            raise ValueError(f"An affine of shape {matrix.shape} does not describe one image of shape {shape}.")
        matrix[: backward_axes(space)] *= -1  # MONAI's NRRD reader converts only one spelling of LPS.
        if len(shape) == 2 and len(matrix) > 3:
            matrix = _in_plane(matrix[:3, :2], matrix[:3, -1])
        elif len(matrix) > 4:
            matrix = homogeneous(matrix[:3, :3], matrix[:3, -1])
        if not (np.isfinite(matrix).all() and np.linalg.det(matrix) != 0):
            raise ValueError(f"The image's affine is singular or not finite: {matrix.tolist()}. Repair its header.")
        return cls(shape, matrix)

    @classmethod
    def of(cls, image: Tensor | np.ndarray) -> Grid:
        """The grid of a (channels, *spatial) image. Without metadata, world coordinates are voxel indices."""
        if not isinstance(image, MetaTensor):
            return cls.from_affine(image.shape[1:], np.eye(4))
        affine = image.meta["affine"] if "affine" in image.meta else image.affine  # noqa: SIM401 (the default is slow)
        return cls.from_affine(image.as_tensor().shape[1:], affine, image.meta.get("space", "RAS"))

    @classmethod
    def box(cls, centre: np.ndarray, edges: np.ndarray, shape: Sequence[int]) -> Grid:
        """The grid that divides a box into ``shape`` cells. The columns of ``edges`` are the box's sides."""
        linear = edges / np.asarray(shape)
        return cls(tuple(map(int, shape)), homogeneous(linear, centre - linear @ (np.asarray(shape) - 1) / 2))

    @property
    def dims(self) -> int:
        return len(self.shape)

    @functools.cached_property
    def world_to_voxel(self) -> np.ndarray:
        return np.linalg.inv(self.voxel_to_world)

    @functools.cached_property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.voxel_to_world[:-1, :-1], axis=0)

    @property
    def edges(self) -> np.ndarray:
        """The sides of the field of view, as columns, in mm."""
        return self.voxel_to_world[:-1, :-1] * self.shape

    @property
    def extent(self) -> np.ndarray:
        """The length of the field of view along each axis, in mm."""
        return self.spacing * self.shape

    @property
    def size(self) -> float:
        """The side of a cube as large as the field of view, in mm."""
        return float(np.prod(self.extent) ** (1 / self.dims))

    @functools.cached_property
    def centre(self) -> np.ndarray:
        return transform_points(self.voxel_to_world, (np.array(self.shape) - 1) / 2)

    @functools.cached_property
    def corners(self) -> np.ndarray:
        """The (2^dims, dims) world positions of the outermost voxel centres."""
        return transform_points(
            self.voxel_to_world, np.array(list(itertools.product(*((0, n - 1) for n in self.shape))))
        )

    @property
    def is_in_pixels(self) -> bool:
        """Whether its world is its own voxel indices, as a picture's is."""
        return np.array_equal(self.voxel_to_world, np.eye(self.dims + 1))

    @functools.cached_property
    def canonical(self) -> Grid:
        """The same voxels, with their axes in the order and the sense of the world's."""
        turns = io_orientation(self.voxel_to_world)
        shape = tuple(self.shape[axis] for axis in turns[:, 0].argsort())
        return Grid(shape, self.voxel_to_world @ inv_ornt_aff(turns, self.shape))

    def resized(self, shape: Sequence[int]) -> Grid:
        """The same field of view, divided into ``shape`` voxels."""
        return Grid.box(self.centre, self.edges, shape)

    def respaced(self, spacing: float | np.ndarray, least: int = 1) -> Grid:
        """The same field of view with voxels of about ``spacing`` mm, and at least ``least`` along each axis."""
        return self.resized(np.maximum(np.rint(self.extent / spacing), least).astype(int))

    def spanned(self, spacing: float) -> Grid:
        """A grid with voxels of about ``spacing`` mm whose outermost centres lie on the faces of this one."""
        cells = np.maximum(np.rint(self.extent / spacing), 1)
        return Grid.box(self.centre, self.edges * (cells + 1) / cells, (cells + 1).astype(int).tolist())

    def squared(self) -> Grid:
        """This grid with its axes at right angles, as a lattice needs them; a tilted gantry shears a scan's."""
        return Grid.box(self.centre, nearest_orthogonal(self.edges / self.extent) * self.extent, self.shape)

    def window(self, start: Sequence[float] | np.ndarray, shape: Sequence[int] | np.ndarray) -> Grid:
        """The grid of a crop or pad whose first voxel is this grid's voxel ``start``."""
        return Grid(tuple(map(int, shape)), self.voxel_to_world @ homogeneous(np.eye(self.dims), np.asarray(start)))

    def covering(self, points: np.ndarray) -> Grid:
        """This grid, grown by whole voxels until its voxel centres enclose the (n, dims) world points."""
        inside = transform_points(self.world_to_voxel, points)
        low = np.minimum(np.floor(inside.min(0) + 1e-3), 0)
        high = np.maximum(np.ceil(inside.max(0) - 1e-3), np.array(self.shape) - 1)
        return self.window(low, high - low + 1)

    def transformed(self, matrix: np.ndarray) -> Grid:
        """This grid, carried through a world-to-world affine."""
        return Grid(self.shape, matrix @ self.voxel_to_world)

    def flattened(self) -> Grid:
        """A volume of one slice as a 2D grid; any other grid as it is."""
        if self.dims == 2 or 1 not in self.shape:
            return self
        axes = [axis for axis in range(3) if axis != flat_axis(self.shape)]
        matrix = _in_plane(self.voxel_to_world[:3, axes], self.voxel_to_world[:3, 3])
        return Grid(tuple(self.shape[axis] for axis in axes), matrix)

    def indices_of(self, other: Grid) -> np.ndarray | None:
        """The affine from the other grid's voxel indices to this one's; None if it is this very grid."""
        return None if other is self else self.world_to_voxel @ other.voxel_to_world

    def aligns_with(self, other: Grid) -> bool:
        """Whether every voxel centre of the other grid is one of this grid's, continued beyond its faces."""
        indices = self.world_to_voxel @ other.voxel_to_world
        return bool(np.abs(indices - indices.round()).max() < 1e-6)

    def overlaps(self, other: Grid) -> bool:
        """Whether the two fields of view meet, judged along the axes of ``other``."""
        if self.shape == other.shape and self.matches(other):
            return True
        inside = transform_points(other.world_to_voxel, self.corners)
        return bool((inside.max(0) >= -1).all() and (inside.min(0) <= other.shape).all())

    def matches(self, other: Grid) -> bool:
        """Whether the two grids' voxels coincide, but for the rounding in a file's header."""
        if self.shape != other.shape:
            return False
        if self is other or self.voxel_to_world.tobytes() == other.voxel_to_world.tobytes():
            return True
        return bool(np.abs(self.corners - other.corners).max() < 2e-3 * self.spacing.min())


def _on_host(affine: Any) -> Any:
    return affine.numpy(force=True) if isinstance(affine, Tensor) else affine
