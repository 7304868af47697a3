"""What a new loader worker costs, which every epoch pays: python -m benchmarks.workers.

Each figure is a worker's processor time from its start by the fork server to its first sample. Each kind of script
runs twice in a new Python: with MONAI's RandAffined and no import of this package, and with this package.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.data import case
from benchmarks.measure import table
from monai_geoaug import GeodesicAlignd

EPOCHS = 7
SCRIPT = """
import json, statistics, time
import torch
from monai.data import DataLoader, Dataset
from monai.transforms import Compose, RandAffined
{top}

def clock(sample):
    return {{**sample, "seconds": time.process_time()}}

def main():
    {inside}
    keys, loaders = ["image", "label"], []
    for n, transform in enumerate({transforms}):
        data = Dataset(torch.load(f"{{n}}.pt", weights_only=False), Compose([transform, clock]))
        loaders.append(DataLoader(data, num_workers=1, multiprocessing_context="forkserver"))
    epochs = [[[float(batch["seconds"]) for batch in loader][0] for loader in loaders] for _ in range({epochs})]
    print(json.dumps([1e3 * statistics.median(times) for times in zip(*epochs)]))

if __name__ == "__main__":
    main()
"""
IMPORT = "from monai_geoaug import RandGeodesicDeformd"
MODELS = {"Fitted": "fitted.safetensors", "Pretrained": "hippocampus-mri", "No model": None}
PEER = '[RandAffined(keys, prob=1.0, rotate_range=[0.2] * 3, mode=["bilinear", "nearest"])]'
OURS = f"[RandGeodesicDeformd(keys, model, 1.0) for model in {list(MODELS.values())}]"


def measure(folder: Path, transforms: str, top: str = "", inside: str = "") -> list[float]:
    (folder / "train.py").write_text(SCRIPT.format(top=top, inside=inside, transforms=transforms, epochs=EPOCHS))
    done = subprocess.run([sys.executable, "train.py"], cwd=folder, check=True, stdout=subprocess.PIPE)
    return list(json.loads(done.stdout))


def rows(folder: Path) -> Iterator[list[Any]]:
    (peer,) = measure(folder, PEER)
    for name, where in {"At the top of the script": {"top": IMPORT}, "Inside main()": {"inside": IMPORT}}.items():
        ours = measure(folder, OURS, **where)
        yield [name, peer, *ours, max(ours) / peer]


def prepare(folder: Path) -> None:
    """Save the fitted model, and the samples for each model as a CacheDataset would hold them."""
    model, samples = case((35, 50, 35))
    model.save(folder / "fitted.safetensors")
    for n, own in enumerate([samples, list(map(GeodesicAlignd("image", MODELS["Pretrained"]), samples)), samples]):
        torch.save(own, folder / f"{n}.pt")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name))
        table(["ms, by where the package is imported", "RandAffined", *MODELS, "Slowest / RandAffined"], rows(folder))


if __name__ == "__main__":
    main()
