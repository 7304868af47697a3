"""A template with its space of deformations, and where scans lie in it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from monai_geoaug import kernels
from monai_geoaug.execution.tables import concatenate, rows_of
from monai_geoaug.geometry import ShapeSpace
from monai_geoaug.kernels import LatticeMap
from monai_geoaug.registration.affine import align, rivals
from monai_geoaug.registration.confidence import LAG_COST, confidence, is_sure
from monai_geoaug.registration.landmarks import labels_agree, led_by_labels
from monai_geoaug.registration.lddmm import Level, RegistrationSettings, levels, match
from monai_geoaug.registration.similarity import correlation, local_correlation, missing_structure
from monai_geoaug.registration.turns import is_planar
from monai_geoaug.registration.volume import RegistrationImage

_BATCH_VOXELS = 100_000
_SCORE_WINDOW = 1.5
_LEAST_KEPT = 0.8  # A brain against a whole head keeps about 0.7, and like against like about 1.


class Registration(NamedTuple):
    """Some scans' places in an atlas, on the host. After an affine alone the momenta are empty.

    Attributes:
        poses: (scans, dims + 1, dims + 1), from the template's world to each scan's.
        scores: (scans,): how well the template fits each, at most one.
        momenta: (scans, dims, *band).
        maps: (scans, 2, dims, *lattice), as ``return_maps`` gives them, once they are asked for.
        confidences: (scans,): how far each can be believed, on one scale for all cohorts, once it is judged.
        confirmed: (scans,): whether its labels lie on the template's, once they have guided it.
    """

    poses: Tensor
    scores: Tensor
    momenta: Tensor
    maps: Tensor | None = None
    confidences: Tensor | None = None
    confirmed: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Atlas:
    """A scan is described by a ``pose``, the affine from the template's world to its own, and by the ``momentum``
    whose geodesic carries the template onto the scan once that pose is undone.
    """

    template: RegistrationImage
    space: ShapeSpace
    settings: RegistrationSettings

    @property
    def batch(self) -> int:
        """How many scans are worth registering together."""
        return max(_BATCH_VOXELS // math.prod(self.template.grid.shape), 1)

    @functools.cached_property
    def levels(self) -> list[Level]:
        return levels(self.space, self.template.grid.spacing, self.settings.evaluations)

    def to(self, device: Any) -> Atlas:
        image, mask, label = self.template.image, self.template.mask, self.template.label
        return replace(
            self, template=RegistrationImage(image.to(device), mask and mask.to(device), label and label.to(device))
        )

    def _align(self, scans: Sequence[RegistrationImage], poses: Tensor | None = None) -> Tensor:
        found = align(self.template, scans, self.settings.similarity, None if poses is None else list(poses.numpy()))
        return torch.from_numpy(np.stack(found))

    def align(self, scans: Sequence[RegistrationImage], poses: Tensor | None = None) -> Registration:
        """Each scan's ``poses``, found afresh or refined, with the ``scores`` that an affine alone reaches."""
        scans = [scan.trimmed() for scan in scans]
        found = self._align(scans, poses) if poses is None else self._align(self.as_seen(scans, poses), poses)
        for n, scan in enumerate(scans):
            # A brain without its skull would be stretched to the template's scalp.
            if (
                poses is None
                and scan.foreground_mask
                and self._is_stripped(scan, (pose := self._align([scan.stripped()]))[0])
            ):
                both = torch.cat([found[n : n + 1], pose])
                found[n] = both[self.scores(in_frame(self.as_seen([scan] * 2, both), both), [None] * 2).argmax()]
        scores = self.scores(in_frame(self.as_seen(scans, found), found), [None] * len(scans))
        return Registration(found, scores, scores.new_empty(len(scans), 0))

    def _is_stripped(self, scan: RegistrationImage, pose: Tensor) -> bool:
        """Whether much more of the template's tissue than of the scan's own falls on its constant background.

        Some of the scan's does because the comparison is coarse: most, if the anatomy is a few voxels wide.
        """
        if scan.foreground_mask is None:
            return False
        grid = self.levels[0].grid
        tissue, posed = self.template.resample(grid)[0], grid.transformed(pose.numpy())
        (own, seen), (_, kept) = scan.resample(posed), scan.stripped().resample(posed)
        share, own_share = ((part * kept).sum() / (part * seen).sum() for part in (tissue, own))
        return bool(share < _LEAST_KEPT * own_share)

    def as_seen(self, scans: Sequence[RegistrationImage], poses: Tensor) -> list[RegistrationImage]:
        """The scans as they are compared with the template: without their background, if they were stripped."""
        scans = [scan.trimmed() for scan in scans]
        return [
            scan.stripped() if self._is_stripped(scan, pose) else scan for scan, pose in zip(scans, poses, strict=True)
        ]

    def match(
        self, scans: Sequence[RegistrationImage], poses: Tensor, start: Tensor | None = None, part: slice = slice(None)
    ) -> Registration:
        """Each scan's ``momenta`` and ``scores``, over a part of the levels. The results are on the host."""
        fixed_batch, like = in_frame(self.as_seen(scans, poses), poses), self.template.image.values
        momenta = match(
            self.template, fixed_batch, self.levels[part], self.settings, None if start is None else start.to(like)
        )
        momenta = self.space.adopt(momenta)
        pulls = [self.space.as_map(inverse) for inverse in self.space.shoot(momenta).inverse]
        return Registration(poses, self.scores(fixed_batch, pulls), momenta.cpu())

    def register(self, scans: Sequence[RegistrationImage]) -> Registration:
        found = self.match(scans, self.align(scans).poses)
        return concatenate([self.retried(scan, rows_of(found, [n])) for n, scan in enumerate(scans)])

    def retried(self, scan: RegistrationImage, found: Registration) -> Registration:
        """What ``match`` found for one scan, with its confidence. If that is doubtful, other starts are tried."""
        found = self._judged(scan, found)
        best = float(cast(Tensor, found.confidences))
        if is_sure(best, scan.grid.dims):
            return found
        for lag, start in rivals(self.template, self.as_seen([scan], found.poses)[0], self.settings.similarity)[1:]:
            other = self._judged(scan, self.match([scan], self.align([scan], torch.from_numpy(start[None])).poses))
            if (own := float(cast(Tensor, other.confidences)) - LAG_COST * lag) > best:
                best, found = own, other
        return found

    def guided(self, scans: Sequence[RegistrationImage], poses: Tensor, momenta: Tensor) -> Registration:
        """Registrations by intensity, refined by the labels. One whose pose these correct begins again."""
        poses, momenta = poses.clone(), momenta.clone()
        for n, scan in enumerate(scans):
            pose = led_by_labels(self.template, scan.trimmed(), poses[n].numpy(), self.settings.similarity)
            if not np.array_equal(pose, poses[n]):
                poses[n] = torch.from_numpy(pose)
                momenta[n] = self.match([scan], poses[n : n + 1], part=slice(1)).momenta[0]
        found = self.match(scans, poses, momenta, part=slice(-2, None))
        pulls = map(self.space.as_map, self.space.shoot(found.momenta.to(self.template.image.values)).inverse)
        agreed = [labels_agree(self.template, *row) for row in zip(in_frame(scans, poses), pulls, strict=True)]
        return found._replace(confirmed=torch.tensor(agreed))

    def _judged(self, scan: RegistrationImage, found: Registration) -> Registration:
        """With its confidence. That says nothing about a digit or across modalities, so there it is one."""
        if self.settings.similarity == "mi" or (scan.grid.dims == 2 and not is_planar(scan)):
            return found._replace(confidences=torch.ones(1, dtype=torch.float32))
        pull = self.space.as_map(self.space.shoot(found.momenta.to(self.template.image.values)).inverse[0])
        (fixed,) = in_frame(self.as_seen([scan], found.poses), found.poses)
        value = confidence(self.template, fixed, pull, found.poses[0].numpy())
        return found._replace(confidences=torch.tensor([value], dtype=torch.float32).nan_to_num())

    def scores(self, fixed_batch: Sequence[RegistrationImage], pulls: Sequence[LatticeMap | None]) -> Tensor:
        """How well the warped template fits each scan: their mean local correlation, at most one."""
        grid = self.template.grid
        pairs = [
            (*fixed.resample(grid), *self.template.resample(grid, pull))
            for fixed, pull in zip(fixed_batch, pulls, strict=True)
        ]
        images, weights, warped, in_view = map(torch.stack, zip(*pairs, strict=True))
        weights *= in_view
        # Correlation passes over what is flat in the scan, so a bare outline would do for a whole head.
        shown = 1 - missing_structure(images, warped, weights, _SCORE_WINDOW)
        return -(local_correlation(images, weights, _SCORE_WINDOW)(warped) * shown**2).cpu()

    def likeness(self, scan: RegistrationImage, found: Registration) -> float:
        """How much of a whole scan the template explains once aligned or matched, to compare it with another.

        A score sees only the template's own box, inside which a narrow one fits almost anything.
        """
        grid = scan.grid.respaced(np.maximum(scan.grid.spacing, self.template.grid.spacing.min()))
        image, weight = scan.resample(grid)
        momenta = found.momenta.to(image)
        pull = self.space.as_map(self.space.shoot(momenta).inverse[0]) if momenta.numel() else None
        warped, _ = self.template.resample(grid.transformed(np.linalg.inv(found.poses[0].numpy())), pull)
        return float(correlation(image[None], warped[None], weight[None]))

    def onto_template(self, pose: Tensor, momentum: Tensor) -> LatticeMap:
        """From the template's world to the same anatomy in a scan's world."""
        inverse = self.space.shoot(momentum[None].to(self.template.image.values)).inverse[0]
        return self.space.as_map(self.space.forward(inverse)).between(np.eye(len(pose)), pose.numpy())


def in_frame(scans: Sequence[RegistrationImage], poses: Tensor) -> list[RegistrationImage]:
    """The scans with their poses undone."""
    return [scan.transformed(np.linalg.inv(pose)) for scan, pose in zip(scans, poses.numpy(), strict=True)]


def return_maps(space: ShapeSpace, momentum: Tensor) -> Tensor:
    """A tie's ``maps``. Taking off what the round trip misses by makes a path the identity at t = 0."""
    inverse = space.shoot(momentum[None]).inverse[0]
    forward = space.forward(inverse)
    return torch.stack([forward, kernels.compose(forward, inverse)])
