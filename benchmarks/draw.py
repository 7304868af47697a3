"""The host's time for one draw: random choices, shooting, composition and the fold check, on one thread.

    python benchmarks/draw.py

It uses the public interface alone, so it also runs against another release on ``PYTHONPATH``.
"""

import os
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import LoadImage

from monai_geoaug import RandomGeodesics, load_model

ROUNDS, DRAWS = 15, 100


def draw_time(model: Any, image: Any) -> float:
    """In milliseconds of processor time: the median over rounds of the same seeded draws."""
    tie, rounds = model.tie(image), []
    for _ in range(ROUNDS):
        rng, start = np.random.RandomState(0), time.process_time()
        for _ in range(DRAWS):
            model.sample(image, rng, tie=tie)
        rounds.append((time.process_time() - start) / DRAWS * 1e3)
    return statistics.median(rounds)


def first_scan(cohort: str) -> Any:
    folder = Path(os.environ["GEOAUG_DATA"], cohort, "images")
    return LoadImage(ensure_channel_first=True)(min(folder.iterdir()))


def main() -> None:
    torch.set_num_threads(1)
    head, hippocampus = first_scan("ixi-head"), first_scan("hippocampus")
    cases = [
        ("brain-t1", load_model("brain-t1"), head),
        ("hippocampus-mri", load_model("hippocampus-mri"), hippocampus),
        ("RandomGeodesics", RandomGeodesics(), head),
        ("RandomGeodesics", RandomGeodesics(), head[..., head.shape[-1] // 2]),
    ]
    print("| Model | Scan | ms a draw |\n|---|---|---|")
    for name, model, image in cases:
        print(f"| {name} | {'x'.join(map(str, image.shape[1:]))} | {draw_time(model, image):.3f} |")


if __name__ == "__main__":
    main()
