"""What fitting a cohort finds out, whichever model is then built on it."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.utils import ensure_tuple
from torch import Tensor

from monai_geoaug.atlas.atlas import Atlas
from monai_geoaug.execution.tables import columns, rows_of
from monai_geoaug.geometry import Grid, ShapeSpace, affine
from monai_geoaug.io.storage import State
from monai_geoaug.registration.affine import MOST_STRETCH
from monai_geoaug.registration.confidence import LEAST_CONFIDENCE
from monai_geoaug.registration.lddmm import RegistrationSettings
from monai_geoaug.registration.volume import RegistrationImage, Volume

# Up to each stretch of the pose along any axis, the least share of the typical score that is believed. In 3D a failed
# registration mostly ends far from the template's size; a picture may be framed or written at any.
_LEAST_SHARES = {2: ((MOST_STRETCH[2], 0.3),), 3: ((1.4, 0.5), (MOST_STRETCH[3], 0.72))}
# A cohort that is hard throughout lowers the confidence that is asked for, but not to what unrelated images reach.
_CONFIDENT_SHARE, _HOPELESS = 0.8, 0.2
_OF_VERSION_2 = "given_template", "typical_confidences", "reaches"
_LEAST_SCORE = 0.03  # Low, because a small structure amid noise scores little however well it is registered.


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The arguments of a fit that decide its result, apart from its data. ``GeodesicSubspace.fit`` explains them."""

    image_key: str = "image"
    label_key: str = "label"
    mask_key: str | None = None
    id_key: str | None = None
    class_key: str | None = None
    channel: int | None = None
    lesion_labels: tuple[int, ...] = ()
    max_scans: int | None = None
    seed: int = 0
    settings: RegistrationSettings = field(default_factory=RegistrationSettings)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> FitOptions:
        """The options among a ``fit``'s arguments, which must name every one."""
        return cls(**{option.name: arguments[option.name] for option in fields(cls)})

    def __post_init__(self) -> None:
        lesions = () if self.lesion_labels is None else ensure_tuple(self.lesion_labels)
        object.__setattr__(self, "lesion_labels", tuple(sorted(map(int, lesions))))
        for name in ("channel", "max_scans", "seed"):
            if isinstance(getattr(self, name), np.integer):
                object.__setattr__(self, name, int(getattr(self, name)))
        if not (isinstance(self.seed, int) and self.seed >= 0):
            raise ValueError(f"seed must be a whole number from 0 up, not {self.seed!r}.")
        if not isinstance(self.settings, RegistrationSettings):
            raise TypeError(f"settings must be a RegistrationSettings, not {type(self.settings).__name__}.")
        if self.max_scans is not None and self.max_scans < 2:
            raise ValueError(f"max_scans must be at least 2, not {self.max_scans}.")


class ScanTable(NamedTuple):
    """One row for each fitted scan. The fields are names in a model file, which ``docs/model-format.md`` explains."""

    groups: Tensor
    scores: Tensor
    targets: Tensor
    has_labels: Tensor
    in_memory: Tensor
    view_shapes: Tensor
    view_affines: Tensor
    poses: Tensor
    momenta: Tensor
    blind_momenta: Tensor
    maps: Tensor | None = None
    blind_poses: Tensor | None = None
    confidences: Tensor | None = None
    confirmed: Tensor | None = None
    signatures: Tensor | None = None
    pair_momenta: Tensor | None = None
    pair_partners: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedCohort:
    """The templates of a cohort, and where each of its scans lies. ``docs/model-format.md`` lists the tensors.

    Attributes:
        options: how it was fitted.
        groups: the name of each template's class; one None without ``class_key``.
        atlases: one for each of those, all on lattices of one shape and without labels.
        scans: one row a scan.
        identities: each scan's fingerprints.
        label_identities: the fingerprint of each scan's label file.
        typical_scores: for each template, the median score of its scans.
        typical_confidences: likewise their confidence. A file of format version 1 has none, and goes by scores alone.
        reaches: for each template, the length of the longest default draw, and of a blind one. Version 1 has none.
        channels: how many channels the scans had, or None if that varied.
        in_mm: whether any scan had an affine of its own.
        preprocessed: whether the scans went through a transform.
        given_template: whether the template is the caller's own image, and no mean of the scans. A file of format
            version 1 does not say.
    """

    options: FitOptions
    groups: list[str | None]
    atlases: list[Atlas]
    scans: ScanTable
    identities: list[list[str]]
    label_identities: list[str | None]
    typical_scores: list[float]
    channels: int | None
    in_mm: bool
    preprocessed: bool
    given_template: bool | None = None
    typical_confidences: list[float] | None = None
    reaches: list[list[float]] | None = None

    @functools.cached_property
    def _index(self) -> dict[str, int]:
        """A fingerprint that different scans share, such as an empty label file's, stands for none of them."""
        owners = defaultdict(list)
        for index, (names, label) in enumerate(zip(self.identities, self.label_identities, strict=True)):
            for name in [*names, label] if label else names:
                owners[name].append(index)
        return {
            name: rows[0]
            for name, rows in owners.items()
            if all(self.identities[row] == self.identities[rows[0]] for row in rows)
        }

    @functools.cached_property
    def fingerprints(self) -> frozenset[str]:
        """Those of all scans, shared or not."""
        return frozenset(name for names in self.identities for name in names)

    def find(self, identities: Iterable[str | None]) -> int | None:
        """The row of the scan with any of these fingerprints."""
        return next((self._index[name] for name in identities if name and name in self._index), None)

    def poses(self, blind: bool) -> Tensor:
        """Each scan's affine from its template; if ``blind``, as found before any label corrected it."""
        return self.scans.blind_poses if blind and self.scans.blind_poses is not None else self.scans.poses

    @functools.cached_property
    def _pose_logs(self) -> list[np.ndarray]:
        return [np.array([affine.shape_log(pose) for pose in self.poses(blind).numpy()]) for blind in (False, True)]

    def pose_logs(self, blind: bool) -> np.ndarray:
        return self._pose_logs[blind]

    @functools.cached_property
    def targets(self) -> list[np.ndarray]:
        """For each template, the rows whose shapes may be drawn."""
        chosen, groups = self.scans.targets.numpy(), self.scans.groups.numpy()
        return [np.flatnonzero(chosen & (groups == group)) for group in range(len(self.groups))]

    def view(self, row: int) -> Grid:
        """The grid that a scan had in the fit."""
        return Grid(tuple(self.scans.view_shapes[row].tolist()), self.scans.view_affines[row].numpy())

    def momenta(self, blind: bool) -> Tensor:
        """Each scan's momentum from its template; if ``blind``, as found before any label guided it."""
        return self.scans.blind_momenta if blind else self.scans.momenta

    def fault(self, group: int, pose: np.ndarray, score: float, confidence: float = 1.0) -> str | None:
        """Why a registration to this template cannot be believed, if it cannot."""
        typical, stretch = self.typical_scores[group], affine.stretch(pose[:-1, :-1])
        share = next((share for most, share in _LEAST_SHARES[len(pose) - 1] if stretch < most), None)
        if share is None:
            return f"it would have to be stretched {stretch:.1f} times to fit the template"
        if not score >= max(share * typical, _LEAST_SCORE):
            return f"it matches the template with a score of {score:.2f}, where the fitted scans reach {typical:.2f}"
        if self.typical_confidences:
            most = LEAST_CONFIDENCE[len(pose) - 1]
            least = float(np.clip(_CONFIDENT_SHARE * self.typical_confidences[group], _HOPELESS, most))
            if confidence < least:
                return f"its edges agree with the template's by {confidence:.2f}, and {least:.2f} is the least believed"
        return None

    def fault_of(self, row: int) -> str | None:
        """That of a fitted scan's registration by its intensities."""
        own = rows_of(self.scans, row)
        confidence = 1.0 if own.confidences is None else float(own.confidences)
        return self.fault(int(own.groups), self.poses(blind=True)[row].numpy(), float(own.scores), confidence)

    def has_failed(self, row: int) -> bool:
        """Whether neither its intensities nor its labels placed a fitted scan."""
        return bool(self.fault_of(row)) and not (self.scans.confirmed is not None and self.scans.confirmed[row])

    def outliers(self, group: int) -> list[int]:
        """The rows of this template's scans that registered far worse than the rest, or not at all."""
        own = np.flatnonzero(self.scans.groups.numpy() == group)
        scores, typical = self.scans.scores.numpy()[own], self.typical_scores[group]
        least = typical - max(6 * np.median(np.abs(scores - typical)), 0.2)
        return [n for n, score in zip(own.tolist(), scores, strict=True) if score < least or self.fault_of(n)]

    def may_show_one_image(self) -> bool:
        """Whether a template may be the caller's own image. A mean's mask has shades where some scans had ended."""
        masks = (atlas.template.mask.values for atlas in self.atlases if atlas.template.mask)
        return (
            not all(((mask > 0.01) & (mask < 0.99)).any() for mask in masks)
            if self.given_template is None
            else self.given_template
        )

    def without_scans(self) -> FittedCohort:
        """The templates alone."""
        return replace(
            self,
            scans=rows_of(self.scans, []),
            identities=[],
            label_identities=[],
        )

    def state(self) -> State:
        tensors = {f"scans.{name}": rows for name, rows in columns(self.scans).items()}
        templates = []
        for n, atlas in enumerate(self.atlases):
            image, mask = atlas.template.image, atlas.template.mask or atlas.template.image
            tensors[f"template.{n}"] = torch.cat([image.values, mask.values])
            tensors[f"template.{n}.voxel_to_world"] = torch.from_numpy(image.grid.voxel_to_world)
            templates.append({"lattice": list(atlas.space.lattice.shape), "size": atlas.space.size})
        names: tuple[str, ...]
        names = "groups", "identities", "label_identities", "typical_scores", "channels", "in_mm", "preprocessed"
        names += tuple(name for name in _OF_VERSION_2 if getattr(self, name) is not None)
        options = {**asdict(self.options), "settings": self.options.settings.config()}
        if options["mask_key"] is None:  # What a file of version 1 lacks must not change its fingerprint.
            del options["mask_key"]
        return State(
            {"options": options, "templates": templates, **{name: getattr(self, name) for name in names}}, tensors
        )

    @classmethod
    def from_state(cls, config: dict[str, Any], tensors: dict[str, Tensor]) -> FittedCohort:
        plain = {name: value for name, value in config.items() if name not in ("options", "templates")}
        settings = RegistrationSettings.from_config(config["options"]["settings"])
        atlases = []
        for n, template in enumerate(config["templates"]):
            image, mask = tensors[f"template.{n}"].split(1)
            grid = Grid(tuple(image.shape[1:]), tensors[f"template.{n}.voxel_to_world"].numpy())
            if not all(
                1 < cells <= max(4 * voxels, 64) for cells, voxels in zip(template["lattice"], grid.shape, strict=True)
            ):
                raise ValueError(f"it claims a lattice of {template['lattice']} for a template of {grid.shape}")
            space = ShapeSpace(grid.resized(template["lattice"]), settings.metric, template["size"])
            atlases.append(Atlas(RegistrationImage(Volume(image, grid), Volume(mask, grid)), space, settings))
        scans = {name.removeprefix("scans."): rows for name, rows in tensors.items() if name.startswith("scans.")}
        return cls(
            options=FitOptions(**{**config["options"], "settings": settings}),
            atlases=atlases,
            scans=ScanTable(**scans),
            **plain,
        )
