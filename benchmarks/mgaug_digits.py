"""Few-shot digit classification under each augmentation: ``python -m benchmarks.mgaug_digits``

Half of each class is the test split. Of the other half, a seed draws the training digits, and what seed 0 leaves is
the validation split on which every arm is tuned. Each run is kept under ``runs/``, so the benchmark resumes.
"""

import argparse
import functools
import itertools
import json
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Rand2DElastic, RandAffine
from torch import Tensor, nn

from monai_geoaug import JointSettings, MGAug, train_jointly
from monai_geoaug.geometry.images import sharpened

FOLDER = Path("runs/mgaug-digits")
BATCH = 32
_PER_CLASS, _NOT_TESTED = 500, 250
_CHANNELS = 4  # MONAI's transforms warp this many digits a call, each for another step. A call costs more than a step.

Setting = dict[str, Any]


def _affine(strength: float, shift: float, *, shear: bool = True) -> Setting:
    ranges = {"rotate_range": strength, "scale_range": [0.6 * strength] * 2, "translate_range": [shift] * 2}
    return {**ranges, "shear_range": [0.8 * strength] * 2} if shear else ranges


_MESHES = (4, 0.25), (4, 0.5), (7, 0.15), (7, 0.3), (7, 0.5)  # Control points' spacing, and their greatest magnitude.
CANDIDATES: dict[str, list[Setting]] = {
    "affine": [_affine(*both) for both in itertools.product((0.25, 0.33, 0.4, 0.5), (1, 2, 3))],
    "elastic": [
        {"spacing": spacing, "magnitude_range": [0.3 * most, most], **_affine(strength, 2)}
        for strength, meshes in ((0.15, _MESHES), (0.27, _MESHES), (0.38, _MESHES[1::2]))
        for spacing, most in meshes
    ],
    "MGAug": [
        {"t_range": t_range, **_affine(strength, 2, shear=False)}
        for strength, t_ranges in (
            (0, [[-1, 2]]),
            (0.2, [[-0.5, 0.5], [-1, 1], [-0.5, 1.5], [-1, 2], [-1.5, 2.5]]),
            (0.32, [[-0.5, 1.5], [-1, 2]]),
        )
        for t_range in t_ranges
    ],
    "MGAug joint": [{"augmenter_steps": 3, "adversarial": adversarial} for adversarial in (False, True)],
}
_SHARPNESS: list[Setting] = [{}, {"sharpen": True}]  # Tried on each arm's best setting.


@functools.cache
def digits() -> tuple[Tensor, Tensor]:
    if "GEOAUG_DATA" not in os.environ:
        raise SystemExit("This benchmark needs mnist-5k: set GEOAUG_DATA to the folder of data sets.")
    rows = np.loadtxt(Path(os.environ["GEOAUG_DATA"], "mnist-5k", "mnist_5k.csv.gz"), np.uint8, delimiter=",")
    return torch.tensor(rows[:, :-1]).view(-1, 1, 28, 28) / 255, torch.tensor(rows[:, -1]).long()


def splits(count: int, seed: int) -> dict[str, np.ndarray]:
    order = np.random.default_rng(seed).permutation(_NOT_TESTED)
    places = {"train": order[:count], "validation": order[count:], "test": np.arange(_NOT_TESTED, _PER_CLASS)}
    return {name: (_PER_CLASS * np.arange(10)[:, None] + at).ravel() for name, at in places.items()}


def training_data(count: int, seed: int) -> list[dict[str, Any]]:
    images, classes = digits()
    return [{"image": images[n], "label": int(classes[n])} for n in splits(count, seed)["train"]]


@functools.cache
def fitted(count: int, seed: int, num_modes: Any) -> MGAug:
    data = training_data(count, seed)
    model = MGAug.fit(data, num_modes=num_modes, class_key="label", cache_dir=FOLDER / "cache", progress=False)
    print(f"{count} a class, seed {seed}: modes {model.num_modes}", flush=True)
    return model


def small_cnn() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = nn.Flatten(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*block(1, 16), *block(16, 32), *head).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _baseline(arm: str, setting: Setting, seed: int) -> Callable[[Tensor], Tensor]:
    if arm == "none":
        return lambda image: image
    options = {name: value for name, value in setting.items() if name != "sharpen"}
    transform = {"affine": RandAffine, "elastic": Rand2DElastic}[arm](prob=1, padding_mode="zeros", **options)
    transform.set_random_state(seed)
    finish = functools.partial(sharpened, padding=0.0) if setting.get("sharpen") else Tensor.contiguous
    return lambda image: finish(transform(image).as_subclass(Tensor))


def trained(arm: str, setting: Setting, count: int, seed: int, steps: int) -> nn.Module:
    """Every arm has the same first weights, optimiser, schedule, batch size and number of steps."""
    torch.manual_seed(seed)
    network, (images, classes) = small_cnn(), digits()
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3, weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.1)
    if arm not in ("none", "affine", "elastic"):
        train_jointly(
            fitted(count, seed, 1 if arm == "one mode" else "auto"),
            network,
            training_data(count, seed),
            task="classification",
            optimizer=optimizer,
            scheduler=scheduler,
            steps=steps,
            settings=JointSettings(**{"batch_size": BATCH, "augmenter_steps": 0, "padding_mode": "zeros", **setting}),
            seed=seed,
            progress=False,
        )
        return network
    augment, rng, rows = _baseline(arm, setting, seed), np.random.default_rng(seed), splits(count, seed)["train"]
    order = np.concatenate([rng.permutation(rows) for _ in range((steps + _CHANNELS) * BATCH // len(rows) + 1)])
    for step in range(steps):
        if step % _CHANNELS == 0:
            chosen = order[step * BATCH : (step + _CHANNELS) * BATCH].reshape(_CHANNELS, BATCH).T
            warped = torch.stack([augment(images[own, 0]) for own in chosen])
        optimizer.zero_grad()
        at = step % _CHANNELS
        nn.functional.cross_entropy(network(warped[:, at, None]), classes[chosen[:, at]]).backward()
        optimizer.step()
        scheduler.step()
    return network


def error(arm: str, setting: Setting, count: int, seed: int, steps: int, split: str) -> float:
    """In per cent. The network sees the digits as they are, and nothing else sees them at all."""
    path, key = FOLDER / "errors.json", json.dumps([arm, setting, count, seed, steps])
    known = json.loads(path.read_text()) if path.exists() else {}
    if key not in known:
        network, (images, classes) = trained(arm, setting, count, seed, steps).eval(), digits()
        with torch.no_grad():
            wrong = torch.cat([network(part).argmax(1) for part in images.split(250)]) != classes
        known[key] = {name: 100 * wrong[rows].double().mean().item() for name, rows in splits(count, seed).items()}
        FOLDER.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(known, indent=1))
    return known[key][split]


def tuned(count: int, steps: int) -> dict[str, Setting]:
    def best(arm: str, base: Setting, changes: list[Setting] | None = None) -> Setting:
        settings = [{**base, **change} for change in changes or CANDIDATES[arm]]
        errors = [error(arm, setting, count, 0, steps, "validation") for setting in settings]
        chosen = settings[int(np.argmin(errors))]
        print(f"{count} a class, {arm}: validation errors {np.round(errors, 2).tolist()}, chose {chosen}", flush=True)
        return chosen

    baselines = {arm: best(arm, best(arm, {}), [*_SHARPNESS, {"mode": "bicubic"}]) for arm in ("affine", "elastic")}
    ours = best("MGAug", best("MGAug", {}), _SHARPNESS)
    joint = best("MGAug joint", ours)
    return {"none": {}, **baselines, "MGAug untuned": {}, "one mode": ours, "MGAug": ours, "MGAug joint": joint}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[20, 100], help="training digits a class")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1200)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(registered poorly|could not be registered)")
    for count in arguments.counts:
        errors = {
            arm: [error(arm, setting, count, seed, arguments.steps, "test") for seed in range(arguments.seeds)]
            for arm, setting in tuned(count, arguments.steps).items()
        }
        baseline = min(np.mean(errors[arm]) for arm in ("none", "affine", "elastic"))
        print(f"| Arm, {count} a class | Test error, % | Each seed | Over the best baseline's |")
        for arm, own in errors.items():
            print(f"| {arm} | {np.mean(own):.2f} | {np.round(own, 2).tolist()} | {np.mean(own) / baseline:.2f} |")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
