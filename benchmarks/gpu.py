"""Every interface on a card, beside MONAI's transforms there: python -m benchmarks.gpu [device] [--shape X Y Z].

It needs neither SimpleITK nor outside data. A time is that of a whole call, until the device has finished.
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from monai import transforms
from monai.data import list_data_collate, set_track_meta

from benchmarks.data import KEYS, case
from benchmarks.measure import milliseconds, named, table
from monai_geoaug import (
    GeodesicAlignd,
    GeodesicTTAInferer,
    RandGeodesicBatchd,
    RandGeodesicCropd,
    RandGeodesicDeform,
    RandGeodesicDeformd,
)

RANGES = {"rotate_range": [0.2] * 3, "scale_range": [0.1] * 3}
BATCH, PATCHES, CLASSES, VIEWS = 4, 4, 14, 8

type Call = Callable[[], Any]


class Row(NamedTuple):
    title: str
    ours: Call
    peers: dict[str, Call]


def peers(keys: Sequence[str], shape: Sequence[int], device: torch.device) -> dict[str, Any]:
    options = {"prob": 1, "mode": ["bilinear", "nearest"][: len(keys)], "padding_mode": "border", "device": device}
    return {
        "RandAffined": transforms.RandAffined(keys, spatial_size=shape, cache_grid=True, **RANGES, **options),
        "RandGridDistortiond": transforms.RandGridDistortiond(keys, **options),
    }


def interfaces(shape: tuple[int, ...], device: torch.device) -> Iterator[Row]:
    model, samples = case(shape)
    aligned = GeodesicAlignd(KEYS, model)(samples[0])
    pair, tie = {key: aligned[key].to(device) for key in KEYS}, {"geodesic_tie": aligned["geodesic_tie"]}

    def beside(items: Callable[[], list[Any]], keys: Sequence[str] = KEYS, size: Sequence[int] = shape) -> Any:
        own = peers(keys, size, device)
        return {name: lambda peer=peer: list(map(peer, items())) for name, peer in own.items()}

    def dictionary(title: str, item: dict[str, Any], **options: Any) -> Row:
        transform = RandGeodesicDeformd(KEYS, model, 1.0, **options)
        return Row(title, functools.partial(transform, item | tie), beside(lambda: [item]))

    yield dictionary("Dictionary", pair)
    yield dictionary("Nearest label", pair, mode=["bilinear", "nearest"])
    yield dictionary("With affine ranges", pair, **RANGES)
    yield dictionary("With sharpen", pair, sharpen=True)
    one_hot = transforms.AsDiscrete(to_onehot=CLASSES)(pair["label"] % CLASSES)
    yield dictionary(f"{CLASSES}-channel one-hot label", {**pair, "label": one_hot})

    array = functools.partial(RandGeodesicDeform(model, 1.0), pair["image"], tie=tie["geodesic_tie"])
    yield Row("Array, image alone", array, beside(lambda: [pair], KEYS[:1]))

    batch = functools.partial(RandGeodesicBatchd(KEYS, model, 1.0), list_data_collate([pair | tie] * BATCH))
    yield Row(f"Batch of {BATCH}", batch, beside(lambda: [pair] * BATCH))

    patch = {"spatial_size": [size // 2 for size in shape], "label_key": "label", "num_samples": PATCHES}
    crop, cut = RandGeodesicCropd(KEYS, model, **patch), transforms.RandCropByPosNegLabeld(KEYS, **patch)
    cut_first = beside(functools.partial(cut, pair), size=patch["spatial_size"])
    yield Row(f"{PATCHES} patches of half the sides", functools.partial(crop, pair | tie), cut_first)

    # RandGridDistortiond has no inverse.
    ours, affine = RandGeodesicDeformd(KEYS, model, 1.0), peers(KEYS, shape, device)["RandAffined"]
    yield Row("Inverse", undoing(ours, pair | tie), {"RandAffined": undoing(affine, pair)})

    network, scan = torch.nn.Conv3d(1, 4, 1).to(device), pair["image"][None]
    inferer = GeodesicTTAInferer(model, activation="softmax", num_samples=VIEWS, progress=False)
    views = functools.partial(affine_views, peers(KEYS[:1], shape, device)["RandAffined"], scan, network)
    # With a tie that came from the scan's labels, each call would register it again.
    fused = functools.partial(inferer, scan, network, tie=model.tie(samples[0]["image"], blind=True))
    yield Row(f"Inferer, {VIEWS} views of 4 classes", fused, {"RandAffined": views})

    bare = {key: image.as_tensor() for key, image in pair.items()}
    set_track_meta(False)
    yield dictionary("No metadata", bare)
    set_track_meta(True)


def undoing(transform: Any, item: dict[str, Any]) -> Call:
    """An inverse that can be repeated, though each takes its record off the images."""
    done = transform(item)
    records = {key: list(done[key].applied_operations) for key in KEYS}

    def undo() -> Any:
        for key in KEYS:
            done[key].applied_operations = list(records[key])
        return transform.inverse(done)

    return undo


@torch.no_grad()
def affine_views(transform: Any, scan: Any, network: torch.nn.Module) -> Any:
    total = network(scan)[0].softmax(0).as_tensor()
    for _ in range(VIEWS - 1):
        view = transform({"image": scan[0]})["image"]
        total += transform.inverse({"image": network(view[None])[0].softmax(0)})["image"].as_tensor()
    return (total / VIEWS).log()


def memory(call: Call, device: torch.device) -> float | str:
    """The MB that a call holds on a card at its peak, beyond its outputs."""
    if device.type != "cuda":
        return "-"
    torch.cuda.reset_peak_memory_stats(device)
    outputs = call()  # noqa: F841  They are still held at the next line.
    return (torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)) / 1e6


def measured(row: Row, device: torch.device, seconds: float) -> list[Any]:
    def finished(call: Call, _: None) -> Any:
        result = call()
        torch.get_device_module(device).synchronize()
        return result

    calls = [functools.partial(finished, call) for call in (row.ours, *row.peers.values())]
    ours, *others = milliseconds(calls, [None], seconds)
    fastest, name = min(zip(others, row.peers, strict=True))
    return [row.title, ours, name, fastest, fastest / ours, memory(row.ours, device), memory(row.peers[name], device)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda", type=torch.device)
    parser.add_argument("--shape", nargs=3, type=int, default=(160, 192, 160))
    parser.add_argument("--seconds", type=float, default=1.5, help="how long to time each call")
    given = parser.parse_args()
    device, name = given.device, str(given.device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("This benchmark needs a CUDA card. To try it without one, name the device cpu.")
        torch.cuda.set_device(device.index or 0)
        name = torch.cuda.get_device_name(device)
    header = [f"{named(given.shape)} on {name}", "ms", "Faster peer", "Its ms", "Its / ours", "Extra MB", "Its MB"]
    table(header, (measured(row, device, given.seconds) for row in interfaces(tuple(given.shape), device)))


if __name__ == "__main__":
    main()
