"""The scans and models that benchmarks run on."""

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from monai.transforms import Compose, EnsureChannelFirstd, LoadImaged, Resized

from monai_geoaug import GeodesicSubspace
from monai_geoaug.io.phantoms import write_phantoms
from monai_geoaug.registration.label_loss import dice

KEYS = ["image", "label"]
RUNS = Path("runs")
VENTRICLES = 49, 50, 51, 52  # The lateral ventricles, in ixi-head's labels.csv.
SETS = "hippocampus", "ixi-deep-brain", "ixi-head"

load = Compose([LoadImaged(KEYS, allow_missing_keys=True), EnsureChannelFirstd(KEYS, allow_missing_keys=True)])


def files(name: str, split: str = "train") -> list[dict[str, str]]:
    if "GEOAUG_DATA" not in os.environ:
        raise SystemExit("This benchmark needs real scans: set GEOAUG_DATA to the folder of data sets.")
    folder = Path(os.environ["GEOAUG_DATA"], name)
    names = json.loads((folder / "split.json").read_text())[split]
    return [{key: str(folder / f"{key}s" / file) for key in KEYS} for file in names]


def mean_dice(found: Any, truth: Any) -> float:
    """Dice, averaged over the classes of ``truth``."""
    found, truth = (torch.from_numpy(np.asarray(labels).astype(np.int64)).flatten() for labels in (found, truth))
    classes = truth.unique()
    return float(dice(found, truth, classes[classes > 0]).mean())


def _as_picture(item: dict[str, Any], path: Path) -> dict[str, str]:
    """One slice through the ventricles, as a pair of 2D files."""
    path.mkdir(parents=True, exist_ok=True)
    for key in KEYS:
        picture = item[key][0, :, item[key].shape[2] * 3 // 5].numpy()
        nibabel.save(nibabel.Nifti1Image(picture, np.eye(4)), path / f"{key}.nii")
    return {key: str(path / f"{key}.nii") for key in KEYS}


@functools.cache
def case(shape: Sequence[int], fitted_at: Sequence[int] | None = None) -> tuple[GeodesicSubspace, list[dict[str, Any]]]:
    """A model fitted on eight scans resized to ``fitted_at`` or ``shape``, and three of them at ``shape``.

    With real data, small volumes are hippocampi, and the others heads with 148 classes. Without, all are phantoms.
    """
    if "GEOAUG_DATA" in os.environ:
        cohort = files("hippocampus" if len(shape) == 3 and max(shape) < 64 else "ixi-head")[:8]
    else:
        cohort = write_phantoms(RUNS / "phantoms", 8, (96, 96, 96))

    def sized(size: Sequence[int]) -> Compose:
        solid = size if len(size) == 3 else (size[0], -1, size[1])
        return Compose([load, Resized(KEYS, solid, mode=["trilinear", "nearest"])])

    transform = sized(fitted_at or shape)
    if len(shape) == 2:
        cohort = [_as_picture(transform(item), RUNS / f"slices-{shape[0]}" / str(n)) for n, item in enumerate(cohort)]
        transform = load
    model = GeodesicSubspace.fit(cohort, transform=transform, cache_dir=RUNS / "cache", progress=False)
    samples = map(sized(shape) if len(shape) == 3 else load, cohort[:3])
    return model, [{key: sample[key].contiguous() for key in KEYS} for sample in samples]
