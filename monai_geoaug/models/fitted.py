"""What the models that are learned from a cohort share: their templates, and how scans are tied to them."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_geoaug.atlas.atlas import Atlas
from monai_geoaug.atlas.cohort import FittedCohort
from monai_geoaug.atlas.fitting import cohort_of, with_maps
from monai_geoaug.augment.path import GeodesicPath
from monai_geoaug.execution.executor import Tensors, concatenate
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import transform_points
from monai_geoaug.geometry.images import Image, file_name, voxels
from monai_geoaug.geometry.probes import Probes, nearest_voxels, read_voxels
from monai_geoaug.geometry.provenance import PlacementError, believed_grid, grid_in
from monai_geoaug.io import Cohort, Scan, as_scan, group_name
from monai_geoaug.io.fingerprints import of_id, of_path
from monai_geoaug.io.identity import contents, fingerprints_of
from monai_geoaug.io.listing.splits import Fold
from monai_geoaug.models.base import Location, Model, UnknownScanError, loaded
from monai_geoaug.placement import readers, signature
from monai_geoaug.placement.tie import Tie, pose_log
from monai_geoaug.registration.pair import registering
from monai_geoaug.registration.preparation import registration_image
from monai_geoaug.registration.volume import RegistrationImage

_SHORTLIST = 3
_RIVALS, _TEMPLATE_PROBES = 16, 600
# The share of a signature's lead that an image with its id must keep, and the share that spares it a registration.
_LEAST_LEAD, _SURE_LEAD = 0.2, 0.85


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
        self.dims = fitted.atlases[0].space.lattice.dims

    @abstractmethod
    def _target(self, tie: Tie, rng: np.random.RandomState, num_targets: int, blind: bool) -> tuple[Tensor, np.ndarray]:
        """A target's momentum from the tie's template, and the logarithm of its pose's linear part."""

    @abstractmethod
    def _refit(self, data: Any, **arguments: Any) -> Self:
        """A model like this one, fitted on other data with these shared arguments."""

    def _first_guess(self, group: int, subjects: Sequence[RegistrationImage], poses: Tensor) -> Tensor | None:
        """Momenta from which to start registering aligned scans, for a model that can predict them."""
        return None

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
        """For each scan of ``data``, given as to ``fit`` or on its own, whether this model was fitted on it.

        Its voxels count, whatever the file's name, format, header and order of axes.
        """
        if isinstance(data, list | tuple) and not data:
            return Membership()
        cohort = self.images_of([data] if isinstance(data, Mapping | Image) else data)
        return Membership(self._contains(cohort, n) for n in range(len(cohort)))

    def _contains(self, cohort: Cohort, index: int) -> bool:
        known = self.fitted.fingerprints
        if cohort.file_fingerprint(index) in known:
            return True
        image = cohort.image(index)
        return self.row_of(image, cohort.scan_id(index)) is not None or not known.isdisjoint(contents(image))

    def images_of(
        self, data: Any, transform: Any = None, image_key: str | None = None, *, fold: Fold = "all"
    ) -> Cohort:
        """The scans of ``data`` without their labels or classes, under the ids that this model knows them by."""
        options = replace(self.fitted.options, class_key=None, id_key=self._id_key_in(data))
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
        """
        cohort = cohort_of(data, self.fitted.options, transform or self._transform, fold=fold, labels=False)
        for n in range(len(cohort)):
            if self.row_in(cohort, n) is None:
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
        row = {name: rows[index] for name, rows in self.fitted.scans.items()}
        if fault := self.fitted.fault(int(row["groups"]), row["poses"].numpy(), float(row["scores"])):
            raise UnknownScanError(
                f"Scan {index} of the fit could not be registered: {fault}. Check its anatomy and its affine, or "
                "leave it out of training."
            )
        return Tie(
            model=self.fingerprint,
            view=Grid(tuple(row["view_shapes"].tolist()), row["view_affines"].numpy()),
            pose=row["poses"].numpy(),
            signature=row["signatures"].float() if "signatures" in row else signature.blank(self.dims),
            group=int(row["groups"]),
            index=index,
            score=float(row["scores"]),
            labelled=bool(row["has_labels"]) or len(self.fitted.groups) > 1,
            **self._member_fields(row),
        )

    def _member_fields(self, row: Tensors) -> dict[str, Any]:
        return {"momenta": row["momenta"][None], "maps": row["maps"]}

    def _member(self, index: int) -> Tie:
        if index not in self._ties:
            self._ties[index] = self.member(index)
        return self._ties[index]

    def look_up(self, image: Image, scan_id: Any = None) -> Tie | None:
        row = self.row_of(image, scan_id)
        return None if row is None else self._member(row)

    def row_in(self, cohort: Cohort, index: int) -> int | None:
        """``row_of`` for a scan of a cohort, which is read only if its file does not tell."""
        row, given = self.fitted.find([cohort.file_fingerprint(index)]), cohort.given(index)
        row = self.row_of(given) if row is None and given is not None else row
        return self.row_of(cohort.image(index), cohort.scan_id(index)) if row is None else row

    def row_of(self, image: Image, scan_id: Any = None, least_lead: float = _LEAST_LEAD) -> int | None:
        """The place in the fitted cohort of the scan that an image shows.

        Its file or its voxels tell. An id may have been used twice, so it counts only if nothing speaks against it.
        """
        fit = self.fitted
        row = fit.find(fingerprints_of(image)) if len(self) else None
        if row is not None or scan_id is None or (row := fit.find([of_id(scan_id)])) is None:
            return row
        file = of_path(file_name(image))
        if file and not fit.scans["in_memory"][row] and file not in fit.identities[row] and not fit.preprocessed:
            return None
        view = self._member(row).view
        grid = believed_grid(image, view.dims, expected=view) or view
        if grid.shape != grid_in(image, view.dims).shape:
            return row  # It cannot be placed, and ``place`` says why.
        if not (fit.preprocessed or getattr(image, "applied_operations", None) or grid.matches(view)):
            return None
        seen, indices = nearest_voxels(transform_points(view.voxel_to_world, signature.indices(view.shape).T), grid)
        others = [n for n in range(min(len(self), _RIVALS)) if n != row]
        own, *rivals = fit.scans["signatures"][[row, *others]].numpy()[:, seen]

        def is_own(values: Tensor) -> bool:
            return signature.lead(values, own, np.array(rivals)) >= least_lead

        def check(values: Tensor) -> None:
            if not is_own(values):
                raise UnknownScanError(f"A sample has the id {scan_id!r} of another scan in the fit. Make ids unique.")

        device, read = voxels(image).device, functools.partial(read_voxels, image, grid, indices)
        if device.type == "cpu" or least_lead == _SURE_LEAD:
            return row if is_own(read()) else None
        self.checks.submit(device, read, check)
        return row

    def reader_frame(self, image: Image, tie: Tie, grid: Grid) -> np.ndarray | None:
        if tie.index < 0 or not readers.may_differ(image):
            return None
        member = self._member(tie.index)
        if "template" not in member.derived:
            template = self.fitted.atlases[tie.group].template.image.transformed(member.pose)
            member.derived["template"] = Probes.of(template.values, template.grid, _TEMPLATE_PROBES)
        # Looking at an image on a GPU waits for it, so that is done once for each scan.
        if voxels(image).is_cpu or "frame" not in member.derived:
            fitted = None if self.fitted.preprocessed else member.view
            member.derived["frame"] = frame = readers.reader_frame(image, grid, fitted, member.derived["template"])
            return frame
        return member.derived["frame"]

    def trusts_affine(self, tie: Tie) -> bool:
        return tie.index >= 0 and bool(self.fitted.scans["in_memory"][tie.index])

    def _recognised(self, image: Image, scan_id: Any, blind: bool) -> Location | None:
        row = self.row_of(image, scan_id, _SURE_LEAD)
        if row is None or (blind and self._member(row).labelled):
            return None
        location = self._place_own(image, self._member(row))
        return location._replace(tie=location.tie.seen_as(image, location.grid))

    def tie(
        self, image: Any, *, scan_id: Any = None, group: Any = None, device: Any = None, blind: bool = False
    ) -> Tie:
        image = loaded(image)
        if location := self._recognised(image, scan_id, blind):
            return location.tie
        (tie,) = self.tie_all([image], groups=None if blind or group is None else [group], device=device)
        row = self.row_of(image, scan_id, _SURE_LEAD)
        return tie if row is None else replace(tie, index=row)

    def tie_all(self, images: Sequence[Any], *, groups: Sequence[Any] | None = None, device: Any = None) -> list[Tie]:
        """Register many scans, in batches. For small images that is much faster than ``tie`` on each.

        Args:
            images: paths or channel-first MetaTensors.
            groups: their classes, for a model fitted with ``class_key``.
            device: where to register.
        """
        if groups is not None and len(groups) != len(images):
            raise ValueError(f"groups holds {len(groups)} class(es) for {len(images)} image(s). Give one for each.")
        choices = (
            [[self._group(name)] for name in groups]
            if groups is not None
            else [range(len(self.fitted.groups))] * len(images)
        )
        order = sorted(range(len(images)), key=lambda n: choices[n][0])
        ties: dict[int, Tie] = {}
        batch = self.fitted.atlases[0].batch
        with registering():
            atlases = [atlas.to(device or "cpu") for atlas in self.fitted.atlases]
            for members in itertools.batched(order, batch, strict=False):
                scans = [self._scan(images[n]) for n in members]
                labelled = groups is not None and len(atlases) > 1
                ties.update(
                    zip(members, self._register(atlases, scans, [choices[n] for n in members], labelled), strict=True)
                )
        return [ties[n] for n in range(len(images))]

    def _group(self, name: Any) -> int:
        if self.fitted.groups == [None]:
            return 0
        if group_name(name) not in self.fitted.groups:
            raise PlacementError(f"The model has no class {group_name(name)!r}, only {self.fitted.groups}.")
        return self.fitted.groups.index(group_name(name))

    def _scan(self, image: Any) -> Scan:
        image = loaded(image)
        scan = as_scan(image, file_name(image, "the image"))
        if scan.grid.dims != self.dims:
            raise PlacementError(
                f"The model is {self.dims}D, but {scan.name}, of shape {tuple(image.shape)}, is "
                f"{scan.grid.dims}D. Fit a model on {scan.grid.dims}D images."
            )
        if believed_grid(image, self.dims, expected=self.fitted.atlases[0].template.grid) is None and self.fitted.in_mm:
            raise PlacementError(
                f"The model was fitted in millimetres, but {scan.name} has lost its affine: ToNumpyd, "
                "PersistentDataset and set_track_meta(False) drop it. Put GeodesicAlignd ahead of that step, and "
                "give an inferer its result as tie=."
            )
        channel, fitted = self.fitted.options.channel, self.fitted.channels
        if fitted not in (None, len(scan.image)) and (channel or (channel is None and len(scan.image) > 1)):
            raise PlacementError(
                f"The model was fitted on scans of {fitted} channel(s), but {scan.name} has {len(scan.image)}, so it "
                "is unclear which to register. Fit with channel=, on scans with the same channels as this one."
            )
        return scan

    def _register(
        self, atlases: Sequence[Atlas], scans: Sequence[Scan], choices: Sequence[Sequence[int]], labelled: bool
    ) -> list[Tie]:
        """Align each scan to the templates it may belong to, register it to the best few, and keep the best."""
        device = atlases[0].template.image.values.device
        subjects = [registration_image(scan, self.fitted.options.channel, device) for scan in scans]

        def each_template(stage: Any, pairs: list[tuple[int, int]]) -> dict[tuple[int, int], Tensors]:
            found = {}
            for group in sorted({group for _, group in pairs}):
                members = [n for n, own in pairs if own == group]
                rows = stage(group, members)
                found.update({(n, group): {k: v[at : at + 1] for k, v in rows.items()} for at, n in enumerate(members)})
            return found

        def best(found: dict[tuple[int, int], Tensors], n: int, count: int) -> list[tuple[int, int]]:
            own = [(n, group) for group in choices[n] if (n, group) in found]
            if len(own) > count:
                own.sort(key=lambda pair: -atlases[pair[1]].likeness(subjects[n], found[pair]))
            return own[:count]

        def match(group: int, members: list[int]) -> Tensors:
            batch, poses = [subjects[n] for n in members], concatenate([aligned[n, group] for n in members])["poses"]
            return atlases[group].match(batch, poses, self._first_guess(group, batch, poses))

        pairs = [(n, group) for n, groups in enumerate(choices) for group in groups]
        aligned = each_template(lambda group, members: atlases[group].align([subjects[n] for n in members]), pairs)
        matched = each_template(match, [pair for n in range(len(scans)) for pair in best(aligned, n, _SHORTLIST)])
        winners = [best(matched, n, 1)[0] for n in range(len(scans))]
        return [self._tied(scans[n], subjects[n], group, matched[n, group], labelled) for n, group in winners]

    def _tied(self, scan: Scan, subject: RegistrationImage, group: int, found: Tensors, labelled: bool) -> Tie:
        pose, score = found["poses"][0].numpy(), float(found["scores"])
        if fault := self.fitted.fault(group, pose, score):
            raise UnknownScanError(
                f"{scan.name} cannot be placed in this model: {fault}. It may show other anatomy or another "
                "modality, or have a wrong affine. Fit a model on scans like it, or use RandomGeodesics."
            )
        return Tie(
            model=self.fingerprint,
            view=scan.grid,
            pose=pose,
            signature=signature.signature_of(scan.image, scan.grid),
            group=group,
            score=score,
            labelled=labelled,
            **self._new_fields(scan, subject, group, found),
        )

    def _new_fields(self, scan: Scan, subject: RegistrationImage, group: int, found: Tensors) -> dict[str, Any]:
        return {"momenta": found["momenta"], "maps": with_maps(self.fitted.atlases[group], found)["maps"][0]}
