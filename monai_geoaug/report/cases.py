"""The scans that a person points at, each with its label and its place in a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_geoaug.geometry.images import Image, file_name
from monai_geoaug.geometry.provenance import LabelAffine
from monai_geoaug.io import Scan, list_items
from monai_geoaug.io.files import names_file, paths_in
from monai_geoaug.io.listing.splits import Fold
from monai_geoaug.io.scan import labelled, load_image, scan_of
from monai_geoaug.models import Model
from monai_geoaug.models.fitted import FittedModel
from monai_geoaug.placement.tie import Tie
from monai_geoaug.report.planes import Layout, layout_of


@dataclass(frozen=True, eq=False)
class Case:
    """A scan and its label as they were read, in their own dtypes, and as one checked ``Scan``."""

    image: Image
    label: Image | None
    scan: Scan
    tie: Tie
    layout: Layout


def listed(data: Any, model: Model | None = None, fold: Fold = "all") -> list[dict[str, Any]]:
    """One scan, or any data that ``fit`` takes, with the keys that the model was fitted with renamed to the usual.

    Each entry has an ``image``, a ``label`` if that is a segmentation, and an ``id`` and ``group``, which may be None.
    """
    options = model.fitted.options if isinstance(model, FittedModel) else None
    image_key, label_key = (options.image_key, options.label_key) if options else ("image", "label")
    entries = []
    for item in list_items([data] if isinstance(data, Mapping | Image) else data, image_key, label_key, fold=fold):
        scan_id, group = (item.get(options.id_key), item.get(options.class_key)) if options else (None, None)
        label = {"label": item[label_key]} if _is_segmentation(item.get(label_key)) else {}
        entries.append({"image": item[image_key], **label, "id": scan_id, "group": group})
    return entries


def _is_segmentation(label: Any) -> bool:
    return label.ndim > 1 if isinstance(label, Image) else any(map(names_file, paths_in(label)))


def name_of(source: Any, otherwise: str) -> str:
    """The path of an image or of its first channel, or else what to call one that is in memory."""
    return next(iter(paths_in(source)), None) or file_name(source, otherwise)


def read_case(
    entry: Mapping[str, Any],
    model: Model,
    name: str = "the image",
    device: Any = None,
    label_affine: LabelAffine = None,
) -> Case:
    """Read an entry of ``listed``, and register it if the model does not know it."""
    name = name_of(entry["image"], name)
    image, label = load_image(entry["image"], name), None
    scan = scan_of(image, name)
    if "label" in entry:
        label_name = name_of(entry["label"], f"the label of {name}")
        label = load_image(entry["label"], label_name, "label")
        scan = labelled(scan, label, label_name, label_affine)
    tie = model.tie(image, scan_id=entry["id"], group=entry["group"], device=device)
    return Case(image, label, scan, tie, layout_of(scan))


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
        cases.append(Case(image, None, scan, tie, layout))
    return cases
