"""What the models that are learned from a cohort share: their templates, and how scans are tied to them."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast, override

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_geoaug.atlas.atlas import Registration, return_maps
from monai_geoaug.atlas.cohort import FittedCohort
from monai_geoaug.atlas.fitting import cohort_of
from monai_geoaug.atlas.recognition import row_in, row_of, was_fitted
from monai_geoaug.atlas.unseen import checked_scan, register_to_best
from monai_geoaug.augment.path import GeodesicPath
from monai_geoaug.augment.reach import within
from monai_geoaug.execution.tables import rows_of
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.images import Image, voxels
from monai_geoaug.geometry.probes import Probes
from monai_geoaug.geometry.provenance import PlacementError, grid_in
from monai_geoaug.io import Cohort, Scan, group_name
from monai_geoaug.io.listing.splits import Fold
from monai_geoaug.models.base import Model
from monai_geoaug.models.random import RandomGeodesics
from monai_geoaug.placement import readers, signature
from monai_geoaug.placement.locate import reported
from monai_geoaug.placement.tie import NOTHING, Tie, pose_log
from monai_geoaug.registration.pair import registering
from monai_geoaug.registration.preparation import registration_image
from monai_geoaug.registration.volume import RegistrationImage

_TEMPLATE_PROBES = 600
_FALLBACK = RandomGeodesics()


class Membership(list[bool]):
    """One answer a scan. As a whole it is true if any is, so that ``assert not model.contains(held_out)`` works."""

    def __bool__(self) -> bool:
        return any(self)


class FittedModel(Model):
    """A model in which a scan is deformed from its own shape towards a target's, through the template."""

    dims: int

    def __init__(self, fitted: FittedCohort, transform: Any = None) -> None:
        self.fitted, self._transform = fitted, transform
        self.id_key, self.class_key = fitted.options.id_key, fitted.options.class_key
        self.template_grid = fitted.atlases[0].template.grid
        self.dims, self.preprocessed = fitted.atlases[0].space.lattice.dims, fitted.preprocessed

    @abstractmethod
    def _target(self, tie: Tie, rng: np.random.RandomState, num_targets: int, blind: bool) -> tuple[Tensor, np.ndarray]:
        """A target's momentum from the tie's template, and the logarithm of its pose's linear part."""

    @abstractmethod
    def _refit(self, data: Any, **arguments: Any) -> Self:
        """A model like this one, fitted on other data with these shared arguments."""

    def _first_guess(self, group: int, subjects: Sequence[RegistrationImage], poses: Tensor) -> Tensor | None:
        """Momenta from which to start registering aligned scans, for a model that can predict them."""
        return None

    @override
    def draw(
        self,
        tie: Tie,
        rng: np.random.RandomState,
        t_range: Sequence[float] | None = None,
        num_targets: int | None = None,
        *,
        blind: bool = False,
    ) -> GeodesicPath:
        if tie.failed:
            return _FALLBACK.draw(_FALLBACK.tie_of(tie.view), rng, t_range)
        return super().draw(tie, rng, t_range, num_targets, blind=blind)

    @override
    def bounded(self, path: GeodesicPath, most_t: float, blind: bool) -> GeodesicPath:
        if not self.fitted.reaches or path.tie.model != self.fingerprint:
            return path
        return within(path, self.fitted.reaches[path.tie.group][blind], most_t)

    @override
    def fault(self, tie: Tie) -> str:
        if not tie.score:
            return super().fault(tie)
        return self.fitted.fault(tie.group, tie.pose, tie.score) or "its edges do not agree with the template's"

    def _path(self, tie: Tie, rng: np.random.RandomState, t: float, num_targets: int, blind: bool) -> GeodesicPath:
        return self._path_to(tie, *self._target(tie, rng, num_targets, blind), t)

    def _path_to(self, tie: Tie, momentum: Tensor, log: np.ndarray, t: float) -> GeodesicPath:
        space, own = self.fitted.atlases[tie.group].space, tie.momenta[0]
        return GeodesicPath(tie, space, own, momentum - own, log - pose_log(tie), t)

    def __len__(self) -> int:
        return len(self.fitted.identities)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} scans, {self.dims}D, fingerprint={self.fingerprint})"

    @property
    def through_template(self) -> bool:
        """Whether its ties hold maps from the template, rather than momenta to other scans."""
        return True

    @property
    def template(self) -> MetaTensor:
        """The cohort's mean image, with one channel for each class's template, on the first one's grid."""
        grid = self.fitted.atlases[0].template.grid
        return MetaTensor(
            torch.cat([a.template.image.resample(grid)[0] for a in self.fitted.atlases]),
            torch.tensor(grid.voxel_to_world),
        )

    def contains(self, data: Any) -> Membership:
        """Whether this model was fitted on each of some scans, whatever their files' names, formats and headers.

        Args:
            data: as for ``fit``, or one scan.

        Returns:
            One answer for each scan. As a whole the list is true if any of them is.

        Raises:
            ValueError: a scan cannot be read.

        Example::

            assert not model.contains(val_files)
        """
        if isinstance(data, list | tuple) and not data:
            return Membership()
        cohort = self.images_of([data] if isinstance(data, Mapping | Image) else data)
        return Membership(was_fitted(self.fitted, cohort, n) for n in range(len(cohort)))

    def images_of(
        self, data: Any, transform: Any = None, image_key: str | None = None, *, fold: Fold = "all"
    ) -> Cohort:
        """The scans of ``data`` without their labels or classes, under the ids that this model knows them by."""
        options = replace(self.fitted.options, class_key=None, mask_key=None, id_key=self._id_key_in(data))
        return cohort_of(
            data, replace(options, image_key=image_key or options.image_key), transform, fold=fold, labels=False
        )

    def _id_key_in(self, data: Any) -> str | None:
        key = self.fitted.options.id_key
        return (
            key if isinstance(data, Sequence) and all(isinstance(item, dict) and key in item for item in data) else None
        )

    def subset(self, data: Any, *, fold: Fold = None, transform: Any = None, **arguments: Any) -> Self:
        """The model of some of this one's scans, as for one fold of a cross-validation.

        A template holds something of every scan, so the subset is fitted afresh, with this model's settings.

        Args:
            data: the scans to keep, given as to ``fit``.
            fold: the fold of ``data`` to hold out, as for ``fit``.
            transform: the preprocessing of the first fit. A model that was loaded from a file needs it again.
            arguments: ``device``, ``cache_dir``, ``progress`` or ``distributed``, as for ``fit``. A ``template`` or
                ``label_affine`` that the first fit was given must be given again.

        Returns:
            A new model of the same kind.

        Raises:
            ValueError: a scan is not among this model's, or the preprocessing is missing.

        Example::

            fold_model = model.subset(train_files[10:])
        """
        cohort = cohort_of(data, self.fitted.options, transform or self._transform, fold=fold, labels=False)
        for n in range(len(cohort)):
            if row_in(self.fitted, cohort, n) is None:
                raise ValueError(f"{cohort.name(n)} is not among this model's scans, so it cannot be in a subset.")
        if self.fitted.preprocessed and not cohort.preprocessed:
            raise ValueError("This model was fitted on preprocessed scans. Pass the same transform= to subset().")
        return self._refit(
            data, fold=fold, transform=transform or self._transform, **{**vars(self.fitted.options), **arguments}
        )

    @functools.cached_property
    def _ties(self) -> dict[int, Tie]:
        """The ties of fitted scans that have been asked for: views of this model's own tensors."""
        return {}

    def member(self, index: int) -> Tie:
        """The tie of the scan at this place in the fitted cohort."""
        if index in self._ties:
            return self._ties[index]
        row = rows_of(self.fitted.scans, index)
        self._ties[index] = Tie(
            model=self.fingerprint,
            view=self.fitted.view(index),
            pose=row.poses.numpy(),
            signature=signature.blank(self.dims) if row.signatures is None else row.signatures.float(),
            group=int(row.groups),
            index=index,
            score=float(row.scores),
            labelled=bool(row.has_labels) or len(self.fitted.groups) > 1,
            failed=self.fitted.has_failed(index),
            momenta=row.momenta[None] if row.pair_momenta is None else row.pair_momenta,
            partners=NOTHING if row.pair_partners is None else row.pair_partners,
            maps=NOTHING if row.maps is None else row.maps,
        )
        return self._ties[index]

    def look_up(self, image: Image, scan_id: Any = None, *, sure: bool = False) -> Tie | None:
        row = row_of(self.fitted, image, scan_id, sure=sure)
        return None if row is None else self.member(row)

    def reader_frame(self, image: Image, tie: Tie, grid: Grid) -> np.ndarray | None:
        if tie.index < 0 or not readers.may_differ(image):
            return None
        member = self.member(tie.index)
        if "template" not in member.derived:
            template = self.fitted.atlases[tie.group].template.image.transformed(member.pose)
            member.derived["template"] = Probes.of(template.values, template.grid, _TEMPLATE_PROBES)
        # Looking at an image on a GPU waits for it, so that is done once for each scan.
        if voxels(image).is_cpu or "frame" not in member.derived:
            fitted = None if self.fitted.preprocessed else member.view
            member.derived["frame"] = frame = readers.reader_frame(image, grid, fitted, member.derived["template"])
            return frame
        return member.derived["frame"]

    def was_in_memory(self, tie: Tie) -> bool:
        return tie.index >= 0 and bool(self.fitted.scans.in_memory[tie.index])

    def register(self, image: Image, *, group: Any = None, device: Any = None) -> Tie:
        grid, values = grid_in(image, self.dims), voxels(image)
        if (values == values.flatten()[0]).all():  # As a patch of the background is.
            blank = Tie(model=self.fingerprint, view=grid, pose=np.eye(self.dims + 1), score=0.0, failed=True)
            return self._padded(replace(blank, signature=signature.signature_of(image, grid)))
        return self._registered([image], None if group is None else [group], device)[0]

    def tie_all(self, images: Sequence[Any], *, groups: Sequence[Any] | None = None, device: Any = None) -> list[Tie]:
        """Register many scans, in batches. For small images that is much faster than ``tie`` on each.

        Args:
            images: paths or channel-first MetaTensors.
            groups: their classes, for a model fitted with ``class_key``.
            device: where to register.

        Returns:
            One ``Tie`` for each scan.

        Raises:
            PlacementError: one of them does not register, or has lost its affine.

        Example::

            ties = model.tie_all([item["image"] for item in val_files])
        """
        ties = self._registered(images, groups, device)
        return [reported(self, image, tie, "raise") for image, tie in zip(images, ties, strict=True)]

    def _registered(self, images: Sequence[Any], groups: Sequence[Any] | None, device: Any) -> list[Tie]:
        if groups is not None and len(groups) != len(images):
            raise ValueError(f"groups holds {len(groups)} class(es) for {len(images)} image(s). Give one for each.")
        every = range(len(self.fitted.groups))
        choices = [every] * len(images) if groups is None else [[self._group(name)] for name in groups]
        order, ties = sorted(range(len(images)), key=lambda n: choices[n][0]), {}
        with registering():
            atlases = [atlas.to(device or "cpu") for atlas in self.fitted.atlases]
            for members in itertools.batched(order, atlases[0].batch, strict=False):
                scans = [checked_scan(self.fitted, images[n]) for n in members]
                prepared = [registration_image(scan, self.fitted.options.channel, device) for scan in scans]
                found = register_to_best(atlases, prepared, [choices[n] for n in members], self._first_guess)
                for n, scan, image, best in zip(members, scans, prepared, found, strict=True):
                    tie = self._tied(scan, *best, groups is not None and len(every) > 1)
                    ties[n] = self._padded(tie) if tie.failed else self._completed(tie, scan, image)
        return [ties[n] for n in range(len(images))]

    def _group(self, name: Any) -> int:
        if self.fitted.groups == [None]:
            return 0
        if group_name(name) not in self.fitted.groups:
            raise PlacementError(f"The model has no class {group_name(name)!r}, only {self.fitted.groups}.")
        return self.fitted.groups.index(group_name(name))

    def _tied(self, scan: Scan, group: int, found: Registration, labelled: bool) -> Tie:
        pose, score = found.poses[0].numpy(), float(found.scores)
        return Tie(
            model=self.fingerprint,
            view=scan.grid,
            pose=pose,
            signature=signature.signature_of(scan.image, scan.grid),
            group=group,
            score=score,
            labelled=labelled,
            failed=bool(self.fitted.fault(group, pose, score, float(cast(Tensor, found.confidences)))),
            momenta=found.momenta,
        )

    def _completed(self, tie: Tie, scan: Scan, image: RegistrationImage) -> Tie:
        """The tie of a scan that has just been registered to its template, with what draws need beyond that."""
        return replace(tie, maps=return_maps(self.fitted.atlases[tie.group].space, tie.momenta[0]))

    def _padded(self, tie: Tie) -> Tie:
        """A failed tie, with zeros in the shapes that any other has, so that they can be collated."""
        space, scans = self.fitted.atlases[tie.group].space, self.fitted.scans
        if self.through_template or scans.pair_momenta is None or scans.pair_partners is None:
            maps = torch.zeros(2, self.dims, *space.lattice.shape, dtype=torch.float32)
            return replace(tie, momenta=maps.new_zeros(1, *space.momentum_shape), maps=maps)
        return replace(tie, momenta=scans.pair_momenta[0] * 0, partners=scans.pair_partners[0] * 0)
