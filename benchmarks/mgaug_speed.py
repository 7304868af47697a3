"""The cost of fitting MGAug and of one call, and the size of its draws: ``python -m benchmarks.mgaug_speed``"""

import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from benchmarks import data, mgaug_digits
from monai_geoaug import GeodesicSubspace, MGAug, RandGeodesicDeformd
from monai_geoaug.models.mgaug.shapes import displacement_scales, packed


def fit(name: str, cohort: Sequence[Any], **arguments: Any) -> MGAug:
    start = time.process_time()
    model = MGAug.fit(cohort, progress=False, **arguments)
    print(f"Fit on {name}: {time.process_time() - start:.0f} s of CPU, modes {model.num_modes}", flush=True)
    return model


def draws_against_cohort(model: MGAug) -> None:
    """Root mean square displacements, of velocity and pose, from the template and from the mean."""
    fitted, ratios = model.fitted, []
    for atlas, network, rows in zip(fitted.atlases, model.networks, fitted.targets, strict=True):
        real = packed(fitted.momenta(blind=True)[rows], fitted.pose_logs(blind=True)[rows]) * displacement_scales(
            atlas.space
        )
        drawn = network.draw(np.random.RandomState(0), 1000) * displacement_scales(atlas.space)
        ratios.append([drawn.square().mean() / real.square().mean(), drawn.var(0).sum() / real.var(0, False).sum()])
    size, spread = np.sqrt(ratios).mean(0)
    print(f"  Draws over the cohort's own shapes: size {size:.2f}, spread {spread:.2f}")


def calls(model: MGAug, subspace: GeodesicSubspace, keys: Sequence[str], samples: Sequence[Any], count: int) -> None:
    """The two take turns, so that a busy machine slows both alike."""
    transforms = [RandGeodesicDeformd(keys, own, prob=1).set_random_state(0) for own in (model, subspace)]
    times = np.zeros((count, 2))
    for n in range(count):
        for which, transform in enumerate(transforms):
            start = time.perf_counter()
            transform(samples[n % len(samples)])
            times[n, which] = time.perf_counter() - start
    ours, theirs = 1000 * np.median(times[len(samples) :], 0)
    print(f"  One call: {ours:.2f} ms, against the subspace's {theirs:.2f} ms: {ours / theirs:.2f}x")
    print(f"  Shortened so as not to fold: {model.folds.shortened} of {model.folds.draws}", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*registered poorly")
    digits = mgaug_digits.training_data(100, 0)
    model = fit("1,000 digits", digits, class_key="label")
    draws_against_cohort(model)
    samples = [digits[rows[0]] for rows in model.fitted.targets]
    calls(model, GeodesicSubspace.fit(digits, class_key="label", progress=False), ["image"], samples, 2000)

    brains = data.files("ixi-deep-brain")
    model = fit(f"{len(brains)} ixi-deep-brain scans", brains)
    draws_against_cohort(model)
    samples = [data.load(item) for item in brains]
    calls(model, GeodesicSubspace.fit(brains, progress=False), data.KEYS, samples, 1000)


if __name__ == "__main__":
    main()
