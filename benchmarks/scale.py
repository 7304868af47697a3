"""Large cohorts, large volumes and long runs: python -m benchmarks.scale [parts]."""

import itertools
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import CacheDataset, DataLoader
from monai.transforms import Compose, Resized

from benchmarks.data import KEYS, VENTRICLES, case, files, load
from benchmarks.measure import alone, extra_memory, milliseconds, resident, run, table
from monai_geoaug import GeodesicSubspace, RandGeodesicDeformd, load_model


def _fit(count: int) -> list[float]:
    GeodesicSubspace.fit(files("hippocampus", "validation")[:3], progress=False)
    scans = list(itertools.islice(itertools.cycle(files("hippocampus")), count))
    start, models = time.perf_counter(), []
    memory = extra_memory(lambda: models.append(GeodesicSubspace.fit(scans, progress=False)))
    return [
        time.perf_counter() - start,
        memory,
        sum(tensor.nbytes for tensor in models[0].state().tensors.values()) / 1e6,
    ]


def cohort() -> None:
    header = "Hippocampus scans, one thread", "Seconds", "Extra memory, MB", "The model's size, MB"
    table(header, ([count, *alone(_fit, count)] for count in (14, 140, 420)))


def volume() -> None:
    model, (item, *_) = case((256,) * 3, fitted_at=(128,) * 3)
    shapes, transform, costs = ((256, 256, 256), (512, 512, 600)), RandGeodesicDeformd(KEYS, model, 1.0), []
    for shape in shapes:
        sized = Resized(KEYS, shape, mode=["trilinear", "nearest"])(item)
        costs.append(milliseconds([transform], [sized])[0] * 1e6 / float(np.prod(shape)))
    table(["ns a voxel", "256x256x256", "512x512x600", "Ratio"], [["Image and label", *costs, costs[1] / costs[0]]])


def _own_memory(item: dict[str, Any]) -> dict[str, Any]:
    return {**item, "memory": resident("RssAnon")}


def endurance() -> None:
    model, scans = case((35, 50, 35))
    steps = Compose([RandGeodesicDeformd(KEYS, model, 1.0), _own_memory])
    loader = DataLoader(CacheDataset(scans, steps, progress=False), sampler=np.arange(5000) % len(scans), num_workers=2)
    seen = np.array([(float(batch["memory"]), resident("RssAnon")) for batch in loader])
    rows = ([name, seen[500:1000, n].max(), seen[-500:, n].max()] for n, name in enumerate(["A worker", "The trainer"]))
    table(["MB", "Calls 500 to 1,000", "Calls 4,500 to 5,000"], rows)


def digits() -> None:
    rows = np.loadtxt(Path(os.environ["GEOAUG_DATA"], "mnist-5k", "mnist_5k.csv.gz"), np.float32, delimiter=",")
    images, classes = torch.from_numpy(rows[:, :-1]).view(-1, 1, 28, 28), rows[:, -1]
    data = [{"image": image, "label": digit} for image, digit in zip(images[::25], classes[::25], strict=True)]
    model, rates = GeodesicSubspace.fit(data, class_key="label", progress=False), []
    for step, known in ((5, True), (25, False)):
        start = time.perf_counter()
        ties = model.tie_all(images[1::step], groups=classes[1::step] if known else None)
        rates.append(len(ties) / (time.perf_counter() - start))
    table(["Digits tied a second, one thread", "Class known", "Class unknown"], [["tie_all", *rates]])


def ventricles() -> None:
    """How the pretrained brain varies unseen heads, against how real heads vary."""

    def log_volume(label: Any) -> float:
        return float(np.log(np.isin(label.numpy(), VENTRICLES).sum()))

    model, rng, rows = load_model("brain-t1"), np.random.RandomState(0), []
    real = np.array(
        [
            log_volume(load(item)["label"])
            for split in ("train", "validation", "test")
            for item in files("ixi-head", split)
        ]
    )
    for scan in map(load, files("ixi-head", "test")):
        tie = model.tie(scan["image"])
        draws = [model.sample(scan["image"], rng, tie=tie) for _ in range(200)]
        drawn = np.array([log_volume(draw(scan["label"], "label")) for draw in draws])
        least = min(float(draw.jacobian_determinant().min()) for draw in draws)
        rows.append([least, np.exp(drawn).std() / np.exp(real).std(), drawn.std() / real.std()])
    header = (
        "200 draws on each of 9 heads",
        "Least Jacobian",
        "Spread of ventricle volume / cohort's",
        "The same, of its logarithm",
    )
    table(
        header,
        [
            ["Lowest", *np.min(rows, 0).tolist()],
            ["Median", *np.median(rows, 0).tolist()],
            ["Highest", *np.max(rows, 0).tolist()],
        ],
    )


if __name__ == "__main__":
    run([cohort, volume, endurance, digits, ventricles], sys.argv[1:])
