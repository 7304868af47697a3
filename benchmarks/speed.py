"""Every public interface against its peers, on one thread: python -m benchmarks.speed [parts]."""

import functools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.data import MetaTensor, TestTimeAugmentation, list_data_collate

import monai_geoaug as geo
from benchmarks import peers
from benchmarks.data import KEYS, RUNS, case
from benchmarks.measure import alone, extra_memory, milliseconds, named, run, table

SMALL, MEDIUM, LARGE, PICTURE = (35, 50, 35), (96, 96, 96), (160, 192, 160), (256, 256)
SHAPES = PICTURE, SMALL, MEDIUM, LARGE
PATCH = 96, 96, 96


def deform(model: Any, **options: Any) -> geo.RandGeodesicDeformd:
    return geo.RandGeodesicDeformd(KEYS, model, **{"prob": 1.0, **options})


def with_channels(samples: Sequence[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    return [{**item, "image": item["image"].repeat_interleave(count, 0)} for item in samples]


def augment() -> None:
    def rows() -> Iterator[list[Any]]:
        for shape in SHAPES:
            model, samples = case(shape)
            others = {
                **peers.in_monai(shape),
                "batchgeneratorsv2": peers.batchgenerators(shape),
                "TorchIO": peers.torchio(),
            }
            ours, *times = milliseconds([deform(model), *others.values()], samples)
            yield [named(shape), ours, *times, min(times) / ours, times[2] / ours]

    names = *peers.in_monai(SMALL), "batchgeneratorsv2", "TorchIO"
    table(["ms a call", "RandGeodesicDeformd", *names, "Fastest peer / ours", "MONAI elastic / ours"], rows())


def interfaces() -> None:
    """Each way of calling, as a multiple of RandGridDistortiond's speed at the nearest job that it can do."""

    def ratios(shape: Sequence[int]) -> dict[str, float]:
        model, samples = case(shape)
        peer, found = peers.in_monai(shape)["RandGridDistortiond"], {}
        aligned = [geo.GeodesicAlignd("image", model)(item) for item in samples]
        plain = [{**item, **{key: item[key].as_tensor() for key in KEYS}} for item in aligned]
        affine = {"rotate_range": [0.2] * 3, "scale_range": [0.1] * 3}
        array, array_peer = geo.RandGeodesicDeform(model, 1.0), transforms.RandGridDistortion(prob=1)
        half = [size // 2 for size in shape]
        cut = transforms.RandCropByPosNegLabeld(KEYS, "label", half, num_samples=2)
        batch = geo.RandGeodesicBatchd(KEYS, model, 1.0)
        batches, rng = [(list_data_collate(samples), samples)], np.random.RandomState(0)
        jobs = {
            "Four channels": (deform(model), peer, with_channels(samples, 4)),
            "With affine ranges": (deform(model, **affine), peer, samples),
            "With sharpen=True": (deform(model, sharpen=True), peer, samples),
            "With detail=1": (deform(model, detail=1), peer, samples),
            "RandomGeodesics": (deform(None), peer, samples),
            "After GeodesicAlignd": (deform(model), peer, aligned),
            "The same, no metadata": (deform(model), peer, plain),
            "RandGeodesicDeform": (array, array_peer, [item["image"] for item in samples]),
            "model.sample and its call": (
                lambda image: model.sample(image, rng)(image),
                array_peer,
                [item["image"] for item in samples],
            ),
            "RandGeodesicBatchd of 3": (lambda pair: batch(pair[0]), lambda pair: list(map(peer, pair[1])), batches),
            "RandGeodesicCropd, 2 half-size": (
                geo.RandGeodesicCropd(KEYS, model, spatial_size=half, num_samples=2),
                lambda item: list(map(peer, cut(item))),
                samples,
            ),
        }
        for name, (ours, theirs, inputs) in jobs.items():
            own, other = milliseconds([ours, theirs], inputs, 0.6)
            found[name] = other / own
        ours, theirs = deform(model), transforms.RandAffined(KEYS, prob=1, mode=peers.MODES, **affine)
        made = [(ours(item), theirs(item)) for item in samples]
        own, other = milliseconds(
            [
                lambda pair: ours.inverse(pair[0]),
                lambda pair: theirs.inverse({k: v.clone() for k, v in pair[1].items()}),
            ],
            made,
            0.6,
        )
        return {**found, "inverse, against RandAffined's": other / own}

    columns = [ratios(shape) for shape in SHAPES]
    table(["Peer / ours", *map(named, SHAPES)], ([name, *(column[name] for column in columns)] for name in columns[0]))


def patches() -> None:
    crops, peer = [], peers.batchgenerators(PATCH, crop=True)
    for size in (256, 128):
        model, samples = case((size,) * 3, fitted_at=(128,) * 3)
        crop = geo.RandGeodesicCropd(KEYS, model, spatial_size=PATCH, label_key="label")
        crops.append((crop, samples))
    calls = [lambda n, crop=crop, samples=samples: crop(samples[n]) for crop, samples in crops]
    large, small, theirs = milliseconds([*calls, lambda n: peer(crops[0][1][n])], range(3))
    header = (
        "ms a 96x96x96 patch",
        "From 256x256x256",
        "From 128x128x128",
        "batchgeneratorsv2",
        "Peer / ours",
        "Large / small",
    )
    table(header, [["RandGeodesicCropd", large, small, theirs, theirs / large, large / small]])


def _first_call(path: str, item: dict[str, Any]) -> float:
    start = time.perf_counter()
    deform(path)(item)
    return time.perf_counter() - start


def _memory_of_a_call(path: str, item: dict[str, Any]) -> float:
    transform = deform(path)
    transform(item)
    return extra_memory(lambda: transform(item)) / sum(item[key].nbytes / 1e6 for key in KEYS)


def details() -> None:
    model, samples = case(LARGE)
    model.save(path := str(RUNS / "large.safetensors"))

    def threaded(item: dict[str, Any], transform: Any = deform(model)) -> Any:  # noqa: B008
        torch.set_num_threads(2)
        result = transform(item)
        torch.set_num_threads(1)
        return result

    calls = deform(model), deform(model, mode=peers.MODES), deform(model, prob=0.0), threaded
    labels_only = [geo.RandGeodesicDeformd("label", model, 1.0, mode=mode) for mode in ("label", "nearest")]
    full, nearest, skipped, two, label_alone, nearest_alone = milliseconds([*calls, *labels_only], samples, 3)
    classes = len(samples[0]["label"].unique()) - 1
    table(
        [f"At {named(LARGE)}", "Figure"],
        [
            [f'"label" / "nearest", {classes} classes, with the image', full / nearest],
            ["The same, the label alone", label_alone / nearest_alone],
            ["A skipped call, % of a full one", 100 * skipped / full],
            ["Speed on two threads / on one", full / two],
            ["Loading the model and a first call in a new process, s", alone(_first_call, path, samples[0])],
            ["Extra memory / size of the outputs", alone(_memory_of_a_call, path, samples[0])],
        ],
    )


def _memory_of_views(shape: Sequence[int], classes: int, views: int) -> float:
    image = MetaTensor(torch.rand(1, 1, *shape))

    def fuse(count: int, given: torch.Tensor) -> None:
        inferer = geo.GeodesicTTAInferer(activation="softmax", num_samples=count, progress=False)
        inferer.predict(given, lambda batch: batch * torch.linspace(-1, 1, classes).view(1, -1, 1, 1, 1))

    fuse(2, image[..., :16, :16, :16])
    return extra_memory(functools.partial(fuse, views, image))


def inferer(views: int = 5) -> None:
    def rows() -> Iterator[list[Any]]:
        for shape in SHAPES:
            model, samples = case(shape)
            scores, item = torch.randn(1, 4, *shape), {"image": samples[0]["image"]}
            ours = geo.GeodesicTTAInferer(
                model, activation="softmax", num_samples=views, include_original=False, progress=False
            )
            tie = model.tie(item["image"], blind=True)
            affine = transforms.RandAffined(
                "image", prob=1, rotate_range=[0.2] * len(shape), scale_range=[0.1] * len(shape)
            )
            theirs = TestTimeAugmentation(
                affine,
                1,
                0,
                lambda batch, scores=scores: MetaTensor(scores.softmax(1)),
                orig_key="image",
                nearest_interp=False,
                progress=False,
            )
            calls = (
                lambda item, ours=ours, scores=scores, tie=tie: ours(item["image"][None], lambda _: scores, tie=tie),
                lambda item, theirs=theirs: theirs(item, views),
            )
            own, other = milliseconds(calls, [item], 0.1)
            yield [named(shape), own / views, other / views, other / own]

    table(["ms a view, 4 classes", "GeodesicTTAInferer", "TestTimeAugmentation", "Peer / ours"], rows())
    few, many = (alone(_memory_of_views, MEDIUM, 4, count) for count in (4, 64))
    crowded = alone(_memory_of_views, (128,) * 3, 100, 3) / (100 * 128**3 * 4 / 1e6)
    table(
        ["Peak memory of predict", "Ratio"],
        [["64 views / 4 views", many / few], ["100 classes at 128x128x128 / one prediction", crowded]],
    )


if __name__ == "__main__":
    run([augment, interfaces, patches, details, inferer], sys.argv[1:])
