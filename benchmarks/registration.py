"""Atlases, ties and label propagation, against ANTs, on one thread: python -m benchmarks.registration [parts]."""

import functools
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.data import RUNS, SETS, files, load, mean_dice
from benchmarks.measure import run, table
from monai_geoaug import GeodesicSubspace, load_model, propagate_labels, register
from monai_geoaug.geometry import Grid
from monai_geoaug.geometry.grid import homogeneous, transform_points

# Of four tried on the validation splits, the fastest that came within 0.003 of the best Dice.
FUSION: dict[str, dict[str, Any]] = {
    "hippocampus": {"search": 2, "patch": 1, "beta": 2},
    "ixi-deep-brain": {"search": 1, "patch": 1, "beta": 4},
}


def pairs(name: str) -> list[tuple[dict[str, str], dict[str, str]]]:
    """Ten pairs of test scans. Neighbours in the hippocampus list are one person's two sides, so none are paired."""
    scans = files(name, "test")
    return [(scans[n % len(scans)], scans[(n + 3 + n // len(scans)) % len(scans)]) for n in range(10)]


def timed(call: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def through_the_atlas() -> None:
    """The test scans are in no fit and are tied by their intensities, so both routes see the same."""

    def rows() -> Iterator[list[Any]]:
        for name in SETS[:2]:
            model = GeodesicSubspace.fit(files(name)[:20], cache_dir=RUNS / "cache", progress=False)
            centre, results = model.fitted.atlases[0].space.lattice.centre, []
            for source, target in itertools.starmap(lambda *pair: map(load, pair), pairs(name)):
                # A draw leaves out the offset between the scanners' tables, so the target is moved by it.
                here, there = (transform_points(model.tie(item["image"]).pose, centre) for item in (source, target))
                onto = Grid.of(target["label"]).transformed(homogeneous(np.eye(3), here - there))
                routes = (
                    model.towards(source["image"], target["image"]).onto(onto),
                    register(source["image"], target["image"]),
                )
                results.append([mean_dice(route(source["label"], "label"), target["label"]) for route in routes])
            yield [name, *np.mean(results, 0).tolist()]

    table(["Dice against the target", "One target at t = 1", "register"], rows())


@peers.needs_ants
def tying() -> None:
    model, scans = load_model("brain-t1"), files("ixi-head", "test")[:4]
    model.tie(scans[0]["image"])
    own = float(np.mean([timed(model.tie, item["image"])[1] for item in scans[1:]]))
    other = float(np.mean([timed(peers.syn, scans[0]["image"], item["image"])[1] for item in scans[1:]]))
    table(["Seconds", "model.tie", "SyN", "SyN / ours"], [["An unseen head", own, other, other / own]])


@peers.needs_ants
def propagation(sources: int = 5, count: int = 8) -> None:
    """Our time includes the check of the labelled scans against each other, which a larger cohort spreads thinner."""

    def rows() -> Iterator[list[Any]]:
        for name in SETS[:2]:
            labelled, scans = files(name)[: 2 * sources : 2], files(name, "test")[:count]
            register(labelled[0]["image"], labelled[1]["image"])
            with tempfile.TemporaryDirectory() as folder:
                data = [*labelled, *(item["image"] for item in scans)]
                ours, own = timed(functools.partial(propagate_labels, progress=False), data, folder)
                fuse = functools.partial(peers.joint_fusion, labelled, **FUSION[name])
                theirs, times = zip(*(timed(fuse, item["image"]) for item in scans), strict=True)
                found = [load(item)["label"] for item in ours], theirs
            truths = [load(item)["label"] for item in scans]
            dice = [float(np.mean(list(map(mean_dice, one, truths, strict=True)))) for one in found]
            yield [name, *dice, own / len(scans), sum(times) / len(scans), sum(times) / own]

    table(["A scan", "Dice, ours", "Dice, ANTs", "Seconds, ours", "Seconds, ANTs", "ANTs / ours"], rows())


if __name__ == "__main__":
    run([through_the_atlas, tying, propagation], sys.argv[1:])
