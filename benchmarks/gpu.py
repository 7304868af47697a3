"""One pair and one batch on a CUDA card, against MONAI's transforms there: python -m benchmarks.gpu [device].

It needs neither SimpleITK nor outside data.
"""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from monai.data import list_data_collate

from benchmarks import peers
from benchmarks.data import KEYS, case
from benchmarks.measure import milliseconds, table
from monai_geoaug import RandGeodesicBatchd, RandGeodesicDeformd

PATHS = "", "graphs", "graphs,compile"


def rows(device: str) -> Iterator[list[Any]]:
    def waited(call: Callable[[Any], Any], path: str = "") -> Callable[[Any], None]:
        def finished(given: Any) -> None:
            os.environ["GEOAUG_CUDA"] = path
            call(given)
            torch.get_device_module(device).synchronize()

        return finished

    for title, shape, count in (("One 160x192x160 pair", (160, 192, 160), 1), ("8 at 128x128x128", (128, 128, 128), 8)):
        model, samples = case(shape)
        items = [{key: samples[n % len(samples)][key].to(device) for key in KEYS} for n in range(count)]
        transform = (RandGeodesicBatchd if count > 1 else RandGeodesicDeformd)(KEYS, model, 1.0)
        ours = milliseconds(
            [waited(transform, path) for path in PATHS], [list_data_collate(items) if count > 1 else items[0]], 6
        )
        others = [
            waited(lambda batch, peer=peer: list(map(peer, batch))) for peer in peers.in_monai(shape, device).values()
        ]
        fastest = min(milliseconds(others, [items]))
        yield [title, *ours, fastest, fastest / ours[0], fastest / min(ours)]


if __name__ == "__main__":
    chosen = sys.argv[1] if len(sys.argv) > 1 else "cuda"
    if chosen.startswith("cuda") and not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA card.")
    name = torch.cuda.get_device_name(chosen) if chosen.startswith("cuda") else chosen
    table([f"ms on {name}", "Default", *PATHS[1:], "Fastest peer", "Peer / default", "Peer / best"], rows(chosen))
