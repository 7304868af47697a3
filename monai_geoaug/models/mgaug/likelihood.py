"""How well a shape explains a scan's image (Hossain and Zhang, equations 9 to 11)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.atlas.atlas import Atlas, in_frame
from monai_geoaug.geometry import affine
from monai_geoaug.geometry.grid import homogeneous
from monai_geoaug.kernels import Source
from monai_geoaug.models.mgaug.shapes import cells_of, packed, read, transformed, unpacked
from monai_geoaug.registration.lddmm import CELLS_PER_STEP
from monai_geoaug.registration.similarity import MEASURES, squared_difference
from monai_geoaug.registration.volume import RegistrationImage

_MOST_VOXELS = 40_000  # Every scan is kept in memory at this size, and is compared thousands of times.


class Observations(NamedTuple):
    """What training keeps of some scans: their images in the template's frame, and the weight of each voxel."""

    images: Tensor
    weights: Tensor
    shapes: Tensor
    forces: Tensor | None = None


class Likelihood:
    """Compares scans with a warped template as its registrations did, so that both prefer the same momenta.

    Scans are given as ``observe`` returns them, on the template's device.
    """

    def __init__(self, atlas: Atlas) -> None:
        levels = atlas.levels
        level = next((one for one in levels[::-1] if math.prod(one.grid.shape) <= _MOST_VOXELS), levels[0])
        self.atlas, self.grid, self.space = atlas, level.grid, level.space

    def observe(self, scans: Sequence[RegistrationImage], poses: Tensor, momenta: Tensor) -> Observations:
        fixed_batch = in_frame(self.atlas.as_seen(scans, poses), poses)
        images, weights = map(torch.stack, zip(*(fixed.resample(self.grid) for fixed in fixed_batch), strict=True))
        logs = np.array([affine.shape_log(pose) for pose in poses.numpy()])
        weights = weights * self.atlas.template.resample(self.grid)[1]
        return Observations(images, weights, packed(momenta.to(images), logs))

    def steps(self, scans: Observations) -> int:
        """Enough time steps for all of these scans' shapes. A fixed count keeps a scan's loss free of its batch."""
        momenta = self.space.adopt(unpacked(self.atlas.space, scans.shapes.cpu())[0])
        return max(self.space.steps(part, cells_per_step=CELLS_PER_STEP) for part in momenta.split(64))

    def _dissimilarity(self, scans: Observations, momenta: Tensor, logs: Tensor, steps: int) -> Tensor:
        grid, space, settings = self.grid, self.space, self.atlas.settings
        from_centre = homogeneous(np.eye(grid.dims), -space.lattice.centre) @ grid.voxel_to_world
        offsets = kernels.transform(from_centre, kernels.indices(grid.shape, momenta))[None]
        # The images have their own poses undone, so put those back before the generated ones are undone.
        offsets = transformed(torch.linalg.matrix_exp(unpacked(self.atlas.space, scans.shapes)[1]), offsets)
        cells = cells_of(space, logs, offsets)
        cells = cells + read(space.shoot(momenta, steps).inverse, cells)
        template = self.atlas.template.image.downsample(float(grid.spacing.min()))
        voxels = kernels.transform(template.grid.world_to_voxel @ space.lattice.voxel_to_world, cells.transpose(0, 1))
        warped = kernels.sample(Source(template.values), voxels)[0]
        return MEASURES[settings.similarity](scans.images, scans.weights, settings.window)(warped)

    def terms(self, scans: Observations, shapes: Tensor, noise: float, steps: int) -> tuple[Tensor, Tensor]:
        """-log p(J | v) of equation 11 and -log p(v | x) of equation 10, each (batch,) and up to a constant.

        A similarity is a mean over voxels, relative to the image's variance. With that undone, ``"ssd"`` gives
        ``|I o phi - J|^2 / (2 lambda^2)``.
        """
        momenta, logs = unpacked(self.atlas.space, shapes)
        momenta, images, weights = self.space.adopt(momenta), scans.images, scans.weights
        unit_error = squared_difference(images, weights, self.atlas.settings.window)(images + 1)
        nats = weights.flatten(1).sum(1) / (2 * noise**2 * unit_error.clamp(min=1e-6))
        energy = momenta.square().flatten(1).sum(1)
        return nats * self._dissimilarity(scans, momenta, logs, steps), nats * self.atlas.settings.regularity * energy

    def forces(self, scans: Observations) -> Tensor:
        """The pull of each image on the undeformed template, as a flat momentum: all that the encoder sees of it."""
        momenta, logs = unpacked(self.atlas.space, scans.shapes)
        with torch.enable_grad():
            rest = torch.zeros_like(momenta, requires_grad=True)
            loss = self._dissimilarity(scans, self.space.adopt(rest), logs, 1).sum()
            return -torch.autograd.grad(loss, rest)[0].flatten(1)
