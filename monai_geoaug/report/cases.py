"""The scans that a person points at, each with its label and its place in a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor

from monai_geoaug.atlas.cohort import FitOptions
from monai_geoaug.geometry.images import Image, file_name
from monai_geoaug.geometry.provenance import LabelAffine
from monai_geoaug.io import Scan, as_scan, list_items
from monai_geoaug.io.cohort import is_class
from monai_geoaug.io.files import paths_in
from monai_geoaug.io.listing.splits import Fold
from monai_geoaug.models import Model
from monai_geoaug.models.fitted import FittedModel
from monai_geoaug.placement.tie import Tie
from monai_geoaug.report.planes import Layout, layout_of


class Entry(NamedTuple):
    """One scan of some data, not yet read. Its label is a segmentation or None."""

    image: Any
    label: Any = None
    scan_id: Any = None
    group: Any = None

    @property
    def paths(self) -> list[str]:
        return paths_in(self.image) + paths_in(self.label)


class Case(NamedTuple):
    scan: Scan
    tie: Tie
    layout: Layout


def listed(data: Any, model: Model | None = None, fold: Fold = "all") -> list[Entry]:
    """One scan, or any data that ``fit`` takes, under the keys that the model was fitted with."""
    keys, entries = model.fitted.options if isinstance(model, FittedModel) else FitOptions(), []
    data = [data] if isinstance(data, Mapping | Image) else data
    for item in list_items(data, keys.image_key, keys.label_key, fold=fold):
        label = None if is_class(item.get(keys.label_key)) else item.get(keys.label_key)
        entries.append(Entry(item[keys.image_key], label, item.get(keys.id_key), item.get(keys.class_key)))
    return entries


def read_case(
    entry: Entry, model: Model, name: str = "the image", device: Any = None, label_affine: LabelAffine = None
) -> Case:
    """Read a scan, and register it if the model does not know it."""
    scan = as_scan(entry.image, file_name(entry.image, name), entry.label, label_affine)
    return Case(scan, model.tie(scan.source, scan_id=entry.scan_id, group=entry.group, device=device), layout_of(scan))


def template_cases(model: Model) -> list[Case]:
    """Each template as a scan. It lies at the origin of its own shape space, so it needs no registration."""
    if not (isinstance(model, FittedModel) and model.through_template):
        raise ValueError("This model deforms no template of its own. Name the scans to show it on.")
    cases, in_memory = [], model.fitted.scans.in_memory.any()
    # Files without an affine are nearly always pictures.
    layout: Layout = "world" if model.fitted.in_mm else "array" if in_memory else "picture"
    for group, (name, atlas) in enumerate(zip(model.fitted.groups, model.fitted.atlases, strict=True)):
        values, grid, lattice = atlas.template.image.values, atlas.template.grid, atlas.space.lattice
        tie = Tie(
            model=model.fingerprint,
            view=grid,
            pose=np.eye(grid.dims + 1),
            group=group,
            momenta=torch.zeros(1, *atlas.space.momentum_shape),
            maps=torch.zeros(2, grid.dims, *lattice.shape),
        )
        image = MetaTensor(values, torch.tensor(grid.voxel_to_world))
        scan = Scan("Template" if name is None else f"Template of class {name}", values, grid, image)
        cases.append(Case(scan, tie, layout))
    return cases
