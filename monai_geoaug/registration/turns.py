"""Find a scan that lies at any angle, or was framed at another size, by trying them all."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.affine import rotation
from monai_geoaug.geometry.filters import gaussian_windows
from monai_geoaug.geometry.grid import homogeneous, nearest_orthogonal
from monai_geoaug.kernels import Source
from monai_geoaug.registration.volume import RegistrationImage, Volume

_ANGLES = np.radians(np.arange(0, 360, 15))
_ZOOMS = 2 ** (np.arange(-5, 6) / 4)  # A picture has no unit of length to go by.
_STACK_ZOOMS = 0.82, 1.0, 1.22
_VOXELS = {2: 28, 3: 22.4}
_LEAST_PICTURE = 32  # Pixels across. A smaller picture is an icon or a digit, whose way up is part of its meaning.
_THICK, _SLAB = 1.8, 0.55
_FOCUS = 0.27  # A sigma, as a share of the field of view.
_WINDOW = 2.0
_STARTS = 4
_UPRIGHT = np.radians(40)
_RIVAL = 0.65  # Of the best score.
_DISTINCT = 0.45  # Starts whose linear parts differ by less end in the same place.


def is_planar(scan: RegistrationImage) -> bool:
    """Whether this is a picture or a stack of slices. An operator aims those at the anatomy, and at any angle."""
    box = scan.anatomy
    if box.dims == 2:
        return max(box.shape) > _LEAST_PICTURE
    return bool(box.spacing.max() > _THICK * np.median(box.spacing) or box.extent.min() < _SLAB * np.median(box.extent))


def normal_of(grid: Grid) -> np.ndarray:
    """The direction across the slices of a stack."""
    axis = grid.spacing.argmax() if grid.spacing.max() > _THICK * np.median(grid.spacing) else grid.extent.argmin()
    return nearest_orthogonal(grid.edges / grid.extent)[:, axis]


def turns_of(scan: RegistrationImage) -> list[np.ndarray]:
    """The rotations by which this scan may differ from another: in its plane, from either side, or by right angles."""
    if scan.grid.dims == 2:
        return [rotation(np.array([angle]), 2) for angle in (_ANGLES if is_planar(scan) else [0.0])]
    if not is_planar(scan):
        return list(Rotation.create_group("O").as_matrix())
    normal = normal_of(scan.anatomy)
    over = Rotation.from_rotvec(np.pi * np.linalg.svd(normal[None])[2][1]).as_matrix()
    turns = Rotation.from_rotvec(np.outer(_ANGLES, normal)).as_matrix()
    return [*turns, *(turns @ over)]


def focus(box: Grid, grid: Grid, like: Tensor) -> Tensor:
    """For each voxel of ``grid``, a weight that falls from one at the centre of ``box`` towards its sides."""
    sigmas = _FOCUS * np.maximum(box.extent, np.median(box.extent)) / box.spacing
    to_sigmas = homogeneous(np.diag(1 / sigmas), (1 - np.array(box.shape)) / 2 / sigmas)
    places = kernels.transform(to_sigmas @ box.world_to_voxel @ grid.voxel_to_world, kernels.indices(grid.shape, like))
    return places.square().sum(0).mul_(-0.5).exp_()


def structure(scan: RegistrationImage, spacing: float) -> Volume:
    """A scan's edges and ridges at this coarseness, at about one contrast, and fading towards its sides."""
    box = scan.anatomy
    grid = box.respaced(np.maximum(spacing, box.spacing), least=4)
    image, weight = scan.resample(grid)
    blur = [
        gaussian_windows(n, n, _WINDOW * spacing / side, image)
        for n, side in zip(grid.shape, grid.spacing, strict=True)
    ]
    mass = kernels.along_axes(weight, blur) + 1e-3
    detail = (image - kernels.along_axes(image * weight, blur) / mass) * weight
    power = kernels.along_axes(detail.square(), blur)
    return Volume((detail * (power + power.mean() + 1e-8).rsqrt() * focus(box, grid, image))[None], grid)


def _unit(values: Tensor) -> Tensor:
    return values / values.flatten(1).norm(dim=1).clamp(min=1e-6).view(-1, *[1] * (values.ndim - 1))


def _posed(volume: Volume, poses: list[np.ndarray], grid: Grid) -> Tensor:
    points = torch.stack([volume.map_grid(grid.transformed(pose)) for pose in poses], 1)
    return _unit(kernels.sample(Source(volume.values, padding=0.0), points)[0])


def turned_starts(reference: RegistrationImage, scan: RegistrationImage) -> list[np.ndarray]:
    """The most promising maps from the reference's world to the scan's, over all turns, shifts and zooms."""
    box, dims = reference.anatomy, scan.grid.dims
    # A volume's header is believed: a mirrored one would pass for a turn, with left and right exchanged.
    if not is_planar(scan):
        return []
    spacing = np.median(box.extent) / _VOXELS[dims]
    fixed = structure(reference, spacing)
    shape = [-(-n // 3) * 4 for n in fixed.grid.shape]
    field = fixed.grid.window((np.array(fixed.grid.shape) - shape) // 2, shape)
    axes, turns = tuple(range(-dims, 0)), turns_of(scan)
    spectrum = torch.fft.rfftn(_posed(fixed, [np.eye(dims + 1)], field), dim=axes).conj()
    found: list[tuple[float, np.ndarray]] = []
    zooms = _ZOOMS * scan.anatomy.size / box.size if dims == 2 else _STACK_ZOOMS
    for zoom in zooms:
        poses = [homogeneous(zoom * turn, scan.anatomy.centre - zoom * turn @ box.centre) for turn in turns]
        images = _posed(structure(scan, zoom * spacing), poses, field)
        best = torch.fft.irfftn(spectrum * torch.fft.rfftn(images, dim=axes), shape, axes).flatten(1).max(1)
        shifts = np.array(np.unravel_index(best.indices.cpu().numpy(), shape)).T
        shifts = ((shifts + np.array(shape) // 2) % shape - np.array(shape) // 2) @ field.voxel_to_world[:-1, :-1].T
        found += zip(
            best.values.tolist(),
            (pose @ homogeneous(np.eye(dims), shift) for pose, shift in zip(poses, shifts, strict=True)),
            strict=True,
        )
    found.sort(key=lambda start: -start[0])
    chosen, least = [next(pose for _, pose in found if angle_of(pose) < _UPRIGHT)], _RIVAL * found[0][0]
    for score, pose in found:
        changes = (np.linalg.solve(other, pose)[:-1, :-1] - np.eye(dims) for other in chosen)
        if len(chosen) < _STARTS and score > least and all(np.linalg.norm(change) > _DISTINCT for change in changes):
            chosen.append(pose)
    return chosen


def angle_of(pose: np.ndarray) -> float:
    """By how many radians a pose turns."""
    turn = nearest_orthogonal(pose[:-1, :-1])
    return float(np.arccos(np.clip((np.trace(turn) - len(turn)) / 2 + 1, -1, 1)))


def resemblance(
    reference: RegistrationImage, scan: RegistrationImage, poses: Sequence[np.ndarray], voxels: float
) -> np.ndarray:
    """For each pose, the cosine between the two scans' ``structure``. What only one shows counts against it."""
    spacing = np.median(reference.anatomy.extent) / voxels
    fixed, result = structure(reference, spacing), []
    field = fixed.grid.window(
        -(np.array(fixed.grid.shape) // 4), np.array(fixed.grid.shape) // 4 * 2 + fixed.grid.shape
    )
    for pose in poses:
        zoom = np.linalg.det(pose) ** (1 / field.dims)
        result.append(
            float(
                (
                    _posed(fixed, [np.eye(len(pose))], field) * _posed(structure(scan, zoom * spacing), [pose], field)
                ).sum()
            )
        )
    return np.array(result)
