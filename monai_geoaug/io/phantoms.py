"""A generated cohort, for the demo, the benchmarks and anyone without scans to hand."""

import os
from collections.abc import Sequence
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai.data import MetaTensor

from monai_geoaug import kernels
from monai_geoaug.geometry import affine
from monai_geoaug.geometry.grid import homogeneous

# Ellipsoids, each painted over the last: centre, radii, intensity, class. The field of view runs from -1 to 1.
_ORGANS = (
    ((0.0, 0.0, 0.0), (0.76, 0.8, 0.74), 0.75, 0),
    ((0.0, 0.0, 0.0), (0.66, 0.71, 0.65), 0.35, 0),
    ((-0.25, 0.16, 0.04), (0.27, 0.38, 0.4), 0.62, 1),
    ((0.32, 0.2, -0.05), (0.17, 0.27, 0.3), 1.0, 2),
    ((0.12, -0.4, 0.08), (0.32, 0.15, 0.28), 0.1, 3),
)
_WAVES = 6


def phantom(seed: int, shape: Sequence[int] = (48, 56, 44), spacing: float = 2.0) -> dict[str, MetaTensor]:
    """The ``image`` and ``label`` of one made-up patient, 2D or 3D. A seed gives the same anatomy at any shape."""
    rng, dims = np.random.default_rng(seed), len(shape)
    pose = affine.rotation(rng.normal(0, 0.07, 3), dims) * rng.normal(1, 0.04, dims)
    to_unit = homogeneous(np.diag(2 / np.array(shape)), 1 / np.array(shape) - 1)
    points = kernels.indices(shape, torch.empty(0, dtype=torch.float32))
    points = kernels.transform(homogeneous(pose, rng.normal(0, 0.03, dims)) @ to_unit, points)
    for _ in range(_WAVES):
        phase = kernels.transform(homogeneous(np.tile(rng.normal(0, 2.2, dims), (dims, 1)), rng.uniform(0, 7)), points)
        points = points + kernels.transform(homogeneous(np.diag(rng.normal(0, 0.022, dims))), phase.sin_())
    image, label = torch.zeros_like(points[0]), torch.zeros_like(points[0], dtype=torch.uint8)
    for centre, radii, intensity, value in _ORGANS:
        scale = 1 / (np.array(radii[:dims]) * rng.normal(1, 0.07 if value else 0, dims))
        depth = (
            1 - kernels.transform(homogeneous(np.diag(scale), -scale * centre[:dims]), points).square().sum(0).sqrt()
        )
        image.lerp_(image.new_tensor(intensity), torch.sigmoid(depth * (2 * min(shape) / scale.mean())))
        label[depth > 0] = value
    image *= 1 + torch.from_numpy(rng.standard_normal(shape, dtype=np.float32)) * 0.03
    to_world = np.diag([spacing] * 3 + [1.0])
    to_world[:dims, 3] = rng.normal(0, 20, dims) - spacing * np.array(shape) / 2
    volumes = {"image": (image * rng.uniform(300, 1500)).round(), "label": label}
    return {key: MetaTensor(values[None], torch.tensor(to_world)) for key, values in volumes.items()}


def write_phantoms(
    folder: str | os.PathLike[str],
    count: int,
    shape: Sequence[int] = (48, 56, 44),
    spacing: float = 2.0,
    *,
    first_seed: int = 0,
) -> list[dict[str, str]]:
    """Write a cohort as NIfTI files under ``images`` and ``labels``, and return its data list."""
    files = []
    for seed in range(first_seed, first_seed + count):
        item = {}
        for key, volume in phantom(seed, shape, spacing).items():
            path = Path(folder, f"{key}s", f"phantom_{seed:03d}.nii.gz")
            path.parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(volume[0].numpy(), volume.affine.numpy()), path)
            item[key] = str(path)
        files.append(item)
    return files
