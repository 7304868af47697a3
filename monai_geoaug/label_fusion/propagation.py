"""Carry a few scans' labels over to the unlabelled scans of their cohort, so that a network can train on all."""

import functools
import itertools
import numbers
import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import ensure_tuple
from torch import Tensor
from tqdm.auto import tqdm

from monai_geoaug.execution.executor import cache_key
from monai_geoaug.geometry.images import Image
from monai_geoaug.geometry.provenance import LabelAffine
from monai_geoaug.io import Cohort, Scan, list_items
from monai_geoaug.io.files import paths_in
from monai_geoaug.io.listing import discovery
from monai_geoaug.io.listing.splits import Fold
from monai_geoaug.label_fusion.label_folder import LabelFolder
from monai_geoaug.label_fusion.multi_atlas import MultiAtlas
from monai_geoaug.registration.lddmm import RegistrationSettings
from monai_geoaug.registration.pair import check_same_dims, registering
from monai_geoaug.registration.preparation import registration_image
from monai_geoaug.registration.volume import RegistrationImage
from monai_geoaug.version import VERSION

SETTINGS = RegistrationSettings(regularity=10.0, window=1.2)
"""Looser than a fit's: these maps carry labels, and no shape is drawn from them."""


def _beside(values: np.ndarray, image: Image) -> Any:
    """A label with the spatial shape of ``image``, and of its type, on the host."""
    values = np.ascontiguousarray(values).reshape(-1, *image.shape[1:])
    if not isinstance(image, MetaTensor):
        return torch.from_numpy(values) if isinstance(image, Tensor) else values
    return MetaTensor(torch.from_numpy(values), image.affine.clone(), {"space": image.meta.get("space", "RAS")})


def _distinct(cohort: Cohort, rows: Iterable[int]) -> Iterator[Scan]:
    """These scans without repeats: a list is often repeated to weigh it in training."""
    seen = set()
    for scan in (cohort[row] for row in rows):
        if (key := cache_key(scan.image, scan.grid, scan.label, scan.label_grid)) not in seen:
            seen.add(key)
            yield scan


def _lesions(lesion_labels: Collection[int] | int | None, ignore_label: int | None) -> list[int]:
    given = lesion_labels if isinstance(lesion_labels, Collection) else ensure_tuple(lesion_labels or ())
    if not all(isinstance(value, numbers.Integral) and value != 0 for value in given):
        raise ValueError(f"lesion_labels must be whole label values other than 0, not {lesion_labels!r}.")
    if not isinstance(ignore_label, numbers.Integral | None) or ignore_label in (0, *given):
        raise ValueError(f"ignore_label must be one whole label value, neither 0 nor a lesion's, not {ignore_label!r}.")
    return sorted(map(int, given))


def propagate_labels(
    data: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    fold: Fold = None,
    image_key: str = "image",
    label_key: str = "label",
    label_affine: LabelAffine = None,
    channel: int | None = None,
    lesion_labels: Collection[int] | int | None = None,
    ignore_label: int | None = None,
    max_sources: int = 8,
    min_dice: float = 0.3,
    settings: RegistrationSettings | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Label a cohort's unlabelled scans by registering its labelled ones to each, and letting those vote.

    Args:
        data: labelled and unlabelled scans, given as to ``fit``. A dataset's transform is not applied.
        output: the folder for the labels of scans that are files. Each is named after its scan and a hash of all that
            made it. A second call resumes, and returns a label that was corrected by hand whatever else has changed.
            A scan in memory needs no folder.
        fold: the fold of ``data`` to hold out, as for ``fit``. Its scans neither give labels nor get any.
        image_key: where a dictionary has its image.
        label_key: where it has its segmentation, if it has one.
        label_affine: as for ``fit``.
        channel: which channel to compare; by default the first, or a colour picture's brightness.
        lesion_labels: label values that are not carried to other patients. Their voxels are not compared and do not
            vote. Where no other labelled scan shows what lies there, the class around the lesion fills in.
        ignore_label: the value of voxels that nobody annotated; by default the one in nnU-Net's ``dataset.json``. They
            do not vote, and a result has this value only where every labelled scan has.
        max_sources: how many different labelled scans, from the first on, are registered to each of the others.
        min_dice: raise if a class carries over between the labelled scans with less overlap than this, as lesions do.
            With one labelled scan, raise if a class stands out there and not in the others. Zero checks nothing.
        settings: the similarity, the metric and the effort of registration.
        device: where to compute.
        progress: show a progress bar.

    Returns:
        The unlabelled scans' dictionaries, each with a label on its image's grid, stored as the true labels are.
        Scans that cannot be registered are left out, with a warning.

    Raises:
        ValueError: no scan has a label, a class does not carry over between the labelled scans, or none of the others
            registers.

    Example::

        train_files = labelled + propagate_labels(labelled + unlabelled, "propagated")
    """
    if max_sources < 1 or not 0 <= min_dice <= 1:
        raise ValueError(f"max_sources must be at least 1 and min_dice from 0 to 1, not {max_sources} and {min_dice}.")
    ignore_label = discovery.ignore_label(data) if ignore_label is None else ignore_label
    lesions = _lesions(lesion_labels, ignore_label)
    items = list_items(data, image_key, label_key, fold=fold)
    cohort = Cohort(items, image_key=image_key, label_key=label_key, fold="all", label_affine=label_affine)
    known = [n for n, item in enumerate(items) if label_key in item]
    wanted = [n for n, item in enumerate(items) if label_key not in item]
    if not known:
        raise ValueError(f"No scan has a {label_key!r}. Pass the labelled and the unlabelled scans together.")
    if not wanted:
        warnings.warn("Every scan has a label already, so there is nothing to propagate to.", stacklevel=2)
        return []
    if output is None and any(paths_in(items[n][image_key]) for n in wanted):
        raise ValueError("The scans are files, so their labels will be too. Pass output=, a folder to write them to.")
    if (folder := Path(output or "").expanduser()).is_file():
        raise NotADirectoryError(f"{output} is a file. Pass a folder as output.")
    with registering():
        atlases = list(itertools.islice(_distinct(cohort, known), max_sources))

        def prepared(scan: Scan, lesion_labels: Collection[int] = ()) -> RegistrationImage:
            check_same_dims(atlases[0], scan)
            return registration_image(scan, channel, device, lesion_labels)

        multi_atlas = MultiAtlas.of(atlases, prepared, settings or SETTINGS, lesions, ignore_label)
        unlabelled = (prepared(cohort[n]) for n in wanted)
        calibration = functools.cache(lambda: multi_atlas.leave_one_out(unlabelled, min_dice))
        inputs = [path for item in items for key in (image_key, label_key) for path in paths_in(item.get(key))]
        outputs = functools.cache(lambda: LabelFolder(folder, inputs, paths_in(items[known[0]][label_key])))
        recipe = cache_key(VERSION, multi_atlas, float(min_dice))

        def label_of(index: int) -> Any:
            target, image = prepared(scan := cohort[index]), scan.source

            def voted() -> Any:
                classes = multi_atlas.label(target, calibration())
                return None if classes is None else _beside(multi_atlas.palette[:, classes.cpu().numpy()], image)

            if cohort.in_memory(index) or not isinstance(image, MetaTensor):
                return voted()
            return outputs().label(scan.name, image, cache_key(recipe, target, tuple(image.shape), image.affine), voted)

        found = {n: label_of(n) for n in tqdm(wanted, "Propagating labels", unit="scan", disable=not progress)}
    if failed := [cohort.name(n) for n, label in found.items() if label is None]:
        message = f"{len(failed)} of {len(wanted)} unlabelled scans, such as {failed[0]}, match no labelled scan."
        if len(failed) == len(wanted):
            raise ValueError(f"{message} Do all show the same anatomy, in the same modality?")
        warnings.warn(f"{message} They are left out.", stacklevel=2)
    return [{**items[n], label_key: label} for n, label in found.items() if label is not None]
