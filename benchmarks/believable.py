"""Whether default draws keep the anatomy believable, on every cohort: python -m benchmarks.believable --help."""

import argparse
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from benchmarks.data import KEYS, RUNS, files, load, mean_dice
from benchmarks.measure import one_thread, table
from monai_geoaug import GeodesicAlignd, GeodesicSubspace, RandGeodesicDeformd, Tie
from monai_geoaug.models.fitted import FittedModel

FITTED = {"acdc": 48, "hc18": 80, "chaos": 16, "hippocampus": 40, "ixi-deep-brain": 16, "ixi-head": 8}
_MYOCARDIUM, _CAVITY = 2, 3
_TILE = 200


def is_open(label: np.ndarray) -> bool:
    """Whether over two pixels of a slice's cavity touch anything but myocardium."""
    return (ndimage.binary_dilation(~np.isin(label, [_MYOCARDIUM, _CAVITY])) & (label == _CAVITY)).sum() > 2


def ellipse_dice(head: np.ndarray) -> float:
    """The overlap of a mask with the ellipse of its own moments."""
    points, every = np.argwhere(head), np.argwhere(np.ones_like(head))
    offsets = every - points.mean(0)
    ellipse = ((offsets @ np.linalg.inv(np.cov(points.T)) * offsets).sum(1) <= 4).reshape(head.shape)
    return 2 * (ellipse & head).sum() / (ellipse.sum() + head.sum())


def faults(name: str, before: np.ndarray, after: np.ndarray) -> list[bool]:
    """For each slice whose myocardium was closed, whether it is now open; for a fetal head, whether it is bent."""
    if name == "acdc":
        slices = zip(np.moveaxis(before, -1, 0), np.moveaxis(after, -1, 0), strict=True)
        return [is_open(new) for old, new in slices if (old == _CAVITY).any() and not is_open(old)]
    return [ellipse_dice(after.squeeze() > 0) < 0.95] if name == "hc18" else []


def _tile(sample: dict[str, Any]) -> np.ndarray:
    """The slice with most label, outlined in red."""
    image, label = (np.atleast_3d(sample[key][0].numpy()) for key in KEYS)
    at = (label > 0).sum((0, 1)).argmax()
    grey = np.interp(image[..., at], np.quantile(image[..., at], [0, 0.995]), [0, 255]).astype("u1")
    grey, label = (
        np.asarray(Image.fromarray(each.T).resize((_TILE, _TILE), how))
        for each, how in ((grey, Image.Resampling.BILINEAR), (label[..., at].astype("u1"), Image.Resampling.NEAREST))
    )
    return np.where((label != ndimage.grey_erosion(label, 3))[..., None], np.uint8([255, 60, 60]), grey[..., None])


def measured(name: str, model: FittedModel, scans: Sequence[dict[str, str]], draws: int, sheet: Path) -> list[Any]:
    align = GeodesicAlignd(KEYS, model)
    transform = RandGeodesicDeformd(KEYS, model, prob=1).set_random_state(0)
    samples, shortened = [align(load(item)) for item in scans], model.folds.shortened
    moved, bad, tiles = [], [], []
    for n in range(draws):
        after = transform(before := samples[n % len(samples)])
        moved.append(1 - mean_dice(after["label"], before["label"]))
        bad += faults(name, before["label"][0].numpy(), after["label"][0].numpy())
        tiles += [_tile(after)] * (n < 24)
    sheet.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.vstack([np.hstack(tiles[n : n + 6]) for n in range(0, 24, 6)])).save(sheet)
    failed = sum(Tie.from_tensor(sample["geodesic_tie"]).failed for sample in samples)
    shares = f"{np.mean(bad):.1%}" if bad else "", f"{(model.folds.shortened - shortened) / draws:.1%}"
    return [f"{failed} of {len(samples)}", float(np.mean(moved)), *shares]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", default="validation", choices=["validation", "test"], help="of the unseen scans")
    parser.add_argument("--cohorts", nargs="+", default=list(FITTED), choices=list(FITTED))
    parser.add_argument("--scans", type=int, default=24, help="the most unseen scans of each cohort")
    given = parser.parse_args()
    one_thread()
    warnings.simplefilter("ignore")  # The table counts what they say.

    def rows() -> Iterator[list[Any]]:
        for name in given.cohorts:
            fitted = files(name)[: FITTED[name]]
            model = GeodesicSubspace.fit(fitted, cache_dir=RUNS / "cache", progress=False)
            for kind, scans in (("fitted", fitted), ("unseen", files(name, given.split)[: given.scans])):
                yield [name, kind, *measured(name, model, scans, 240, RUNS / "sheets" / f"{name}-{kind}.png")]

    table(["Cohort", "Scans", "Failed", "Labels move by", "Opened or bent", "Shortened"], rows())


if __name__ == "__main__":
    main()
