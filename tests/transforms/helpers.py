"""Images whose content says where it came from, by which any warp can be read off its result."""

import numpy as np
import torch
from monai.data import MetaTensor

from monai_geoaug import RandGeodesicDeformd

KEYS = ["image", "label"]


def values(image):
    return image.as_tensor() if isinstance(image, MetaTensor) else torch.as_tensor(image)


def same(first, second):
    return torch.equal(values(first), values(second))


def world(image):
    """The (dims, *shape) world position of each voxel, from the affine alone."""
    dims, affine = image.ndim - 1, image.affine.numpy()
    positions = np.tensordot(affine[:dims, :dims], np.indices(image.shape[1:]), 1)
    return torch.from_numpy(positions + affine[:dims, -1].reshape(-1, *(1,) * dims)).float()


def like(image, content):
    return MetaTensor(content).copy_meta_from(image)


def ruler(image):
    """``image`` with its voxels' world positions as channels. Warped, it shows where each voxel was read."""
    return like(image, world(image))


def deform(keys=KEYS, model=None, seed=0, kind=RandGeodesicDeformd, **options):
    return kind(keys, model, **{"prob": 1.0, **options}).set_random_state(seed)


def with_ruler(model=None, seed=0, **options):
    """A transform of the image, the label and a ruler, which is NaN wherever it was read outside its scan."""
    options = {"mode": {"ruler": "bilinear"}, "padding_mode": {"ruler": np.nan}, **options}
    return deform([*KEYS, "ruler"], model, seed, **options)


def ruled(sample):
    return {**sample, "ruler": ruler(sample["image"])}


def indices_read(shown, original):
    """The voxel indices of ``original`` at the world positions that a warped ruler shows."""
    dims, to_voxels = len(shown), np.linalg.inv(original.affine.numpy())
    indices = np.tensordot(to_voxels[:dims, :dims], values(shown).double().numpy(), 1)
    return indices + to_voxels[:dims, -1].reshape(-1, *(1,) * (shown.ndim - 1))


def interior(shown, original, margin=0.01):
    """Where a warped ruler was read between the outermost voxel centres of ``original``, and so is exact."""
    indices = np.moveaxis(indices_read(shown, original), 0, -1)
    return torch.from_numpy(((indices > margin) & (indices < np.array(original.shape[1:]) - 1 - margin)).all(-1))


def least_jacobian(shown, original):
    """The least determinant among the cells of a warped ruler, by differences, where it was read inside its scan."""
    read = np.where(interior(shown, original), indices_read(shown, original), np.nan)
    corner, axes = (slice(None), *[slice(-1)] * len(read)), range(1, len(read) + 1)
    a, b, c = (np.diff(read, axis=axis, append=np.nan)[corner] for axis in axes)
    return np.nanmin((a * np.cross(b, c, axis=0)).sum(0))


def check_inverse(deformation, scan):
    """The deformation is one to one, and is undone to within the promised share of a voxel."""
    assert deformation.jacobian_determinant().min() > 0
    # Each voxel goes where the inverse resamples it from, and comes back by the map that was applied.
    there = deformation.inverse()(ruler(scan))
    kept = interior(there, scan)
    back = deformation.inverse().map_points(values(there)[:, kept].T).T
    errors = np.linalg.norm(indices_read(back, scan) - kept.nonzero().T.numpy(), axis=0)
    assert kept.float().mean() > 0.3
    assert errors.mean() < 0.02
    assert np.quantile(errors, 0.999) < 0.1


def dice(first, second):
    first, second = values(first), values(second)
    return float(2 * ((first == second) & (first > 0)).sum() / ((first > 0).sum() + (second > 0).sum()))


def distinct(images):
    return len({values(image).numpy().tobytes() for image in images})


def oblique(spacing=(1.0, 1.5, 3.0), angle=0.4, origin=(-20.0, 35.0, 10.0)):
    affine, c, s = np.eye(4), np.cos(angle), np.sin(angle)
    affine[:3, :3], affine[:3, 3] = np.array([[c, -s, 0], [s, c, 0], [0, 0, 1]]) * spacing, origin
    return torch.from_numpy(affine)


def noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))
