"""Registration on every cohort, beside Greedy and SyN on one thread: python -m benchmarks.cohorts --help."""

import argparse
import io
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch

from benchmarks import peers
from benchmarks.data import RUNS, files, load, mean_dice
from benchmarks.measure import one_thread, table
from monai_geoaug import GeodesicSubspace, RegistrationSettings, kernels, register
from monai_geoaug.atlas.atlas import Atlas
from monai_geoaug.atlas.template import with_labels
from monai_geoaug.geometry import Grid
from monai_geoaug.io import as_scan
from monai_geoaug.kernels import LatticeMap, Source
from monai_geoaug.registration.confidence import LEAST_CONFIDENCE
from monai_geoaug.registration.pair import best_attempt, registering
from monai_geoaug.registration.preparation import registration_image
from monai_geoaug.registration.volume import Volume

type Item = dict[str, str]
type Carrier = Callable[[str], Any]

VOLUMES = "hippocampus", "ixi-deep-brain", "ixi-head", "chaos", "acdc", "acdc mixed", "acdc phases"


def pairs(name: str, split: str, count: int) -> list[tuple[Item, Item]]:
    """Moving and fixed scans of different people, or for ``acdc phases`` of one heart at diastole and systole.

    Those of ``acdc`` are at diastole, and half of ``acdc mixed`` at systole. A validation split of a few scans is
    paired with training scans.
    """
    scans = files(name.split()[0], split)
    if name == "acdc phases":
        return list(zip(scans[::2], scans[1::2], strict=True))[:count]
    if name in ("acdc", "acdc mixed", "hippocampus"):  # Neighbours in these lists are one person.
        scans = [scans[n + (n // 4) % 2 * (name != "acdc")] for n in range(0, len(scans) - 1, 2)]
    if split == "validation":
        scans = scans + files(name)[: max(6 - len(scans), 0)]
    steps = itertools.product([*range(2, len(scans)), 1], range(len(scans)))
    return [(scans[n], scans[(n + step) % len(scans)]) for step, n in steps][:count]


def label_of(item: Item) -> Volume:
    label = load({"label": item["label"]})["label"]
    return Volume(label.as_tensor().int(), Grid.of(label))


def voted(label: Volume, grid: Grid, pull: LatticeMap) -> torch.Tensor:
    """The class with the most interpolation weight at each voxel, which is how both peers carry labels."""
    points = label.map_grid(grid, pull)
    result, blended = (
        kernels.sample(Source(label.values.float(), mode, 0.0), points)[0] for mode in ("nearest", "bilinear")
    )
    mixed = (result - blended).abs() > 1e-6
    shares = {int(value): Source((label.values == value).float()) for value in label.values.unique()}
    winners = torch.cat([kernels.sample(share, points[:, mixed]) for share in shares.values()]).argmax(0)
    result[mixed] = result.new_tensor(list(shares))[winners]
    return result


def ours(moving: str, fixed: str) -> Carrier:
    found = register(moving, fixed)
    return lambda path: found(load({"label": path})["label"], "label")


def ours_voted(moving: str, fixed: str) -> Carrier:
    """Mode "label" spares thin structures, which costs some Dice. This carries labels as the peers do."""
    found = register(moving, fixed)
    return lambda path: voted(label_of({"label": path}), found.target, found.pull)


def greedy(moving: str, fixed: str) -> Carrier:
    """An affine and then a deformation, each by weighted local correlation at three levels, or fewer for few slices."""
    from picsl_greedy import Greedy3D

    folder, slices = tempfile.TemporaryDirectory(), min(min(nibabel.load(path).shape) for path in (moving, fixed))  # type: ignore[attr-defined]
    matrix, warp, carried = (f"{folder.name}/{name}" for name in ("affine.mat", "warp.nii", "label.nii"))
    common = (
        f"-i {fixed} {moving} -m WNCC 2x2x2 -n {'100x40x10' if slices >= 16 else '100x40' if slices >= 8 else '100'}"
    )

    def execute(command: str) -> None:
        Greedy3D().execute(f"-threads 1 -V 0 {command}", out=io.StringIO())

    def carry(label: str) -> Any:
        with folder:
            execute(f"-rf {fixed} -ri LABEL 0.2vox -rm {label} {carried} -r {warp} {matrix}")
            return load({"label": carried})["label"].round()

    execute(f"{common} -a -dof 12 -ia-image-centers -o {matrix}")
    execute(f"{common} -it {matrix} -o {warp}")
    return carry


METHODS: dict[str, Callable[[str, str], Carrier]] = {
    "ours": ours,
    "voted": ours_voted,
    "Greedy": greedy,
    "SyN": peers.syn,
}


def measured(method: str, moving: Item, fixed: Item) -> list[float]:
    """Dice, and seconds of processor time with that of any program that was started. The peers' are kept on disk."""
    kept = RUNS / "cohorts" / "-".join([method, *Path(moving["image"]).parts[-3::2], Path(fixed["image"]).name])
    if kept.exists():
        return json.loads(kept.read_text())
    start = sum(os.times()[:4])
    carry = METHODS[method](moving["image"], fixed["image"])
    seconds = sum(os.times()[:4]) - start
    result = [mean_dice(carry(moving["label"]), load(fixed)["label"]), seconds]
    if method in ("Greedy", "SyN"):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(result))
    return result


def accuracy(names: Sequence[str], methods: Sequence[str], split: str, count: int) -> None:
    def rows() -> Iterator[list[Any]]:
        for name in names:
            chosen = pairs(name, split, count)
            if "ours" in methods:
                ours(chosen[0][0]["image"], chosen[0][1]["image"])  # Compiles.
            for method in methods if name in VOLUMES else {"ours"} & set(methods):
                dice, seconds = np.transpose([measured(method, *pair) for pair in chosen])
                yield [name, len(chosen), method, float(dice.mean()), float(dice.min()), float(seconds.mean())]

    table(["Cohort", "Pairs", "Method", "Mean Dice", "Worst pair", "Seconds"], rows())


def _of_pairs(name: str, split: str, count: int) -> Iterator[tuple[float, float]]:
    settings = RegistrationSettings()
    for moving, fixed in pairs(name, split, count):
        source, target = (registration_image(as_scan(item["image"])) for item in (moving, fixed))
        found = best_attempt(source, target, settings)
        yield (
            mean_dice(voted(label_of(moving), target.grid, found.finished(settings)), label_of(fixed).values),
            found.confidence,
        )


def _fitted(name: str, count: int) -> Atlas:
    """The template of some training scans, from intensities alone, with the labels on which they agree."""
    scans = files(name)[:: 2 if name == "acdc" else 1][:count]
    fit = GeodesicSubspace.fit([item["image"] for item in scans], cache_dir=RUNS / "cache", progress=False).fitted
    return with_labels(fit.atlases[0], zip(map(label_of, scans), fit.scans.poses, fit.scans.momenta, strict=True))


def _placed(atlas: Atlas, image: Any) -> tuple[LatticeMap, float]:
    scan = registration_image(as_scan(image))
    poses, _, momenta, _, confidences, _ = atlas.register([scan])
    assert confidences is not None
    return atlas.onto_template(poses[0], momenta[0]), float(confidences)


def _of_ties(atlas: Atlas, scans: Sequence[Item]) -> Iterator[tuple[float, float]]:
    assert atlas.template.label
    for item in scans:
        pull, believed = _placed(atlas, item["image"])
        yield mean_dice(voted(label_of(item), atlas.template.grid, pull), atlas.template.label.values), believed


def failures(names: Sequence[str], split: str, count: int) -> None:
    """How many bad registrations go unflagged and how many good ones are flagged, for pairs and onto templates."""

    def row(title: str, results: Iterable[tuple[float, float]]) -> list[Any]:
        dice, believed = np.transpose(list(results))
        bad, good, flagged = dice < 0.4, dice > 0.7, believed < LEAST_CONFIDENCE[2 if "hc18" in title else 3]
        return [
            title,
            len(dice),
            float(dice.mean()),
            *(f"{(kind & wrong).sum()} of {kind.sum()}" for kind, wrong in ((bad, ~flagged), (good, flagged))),
        ]

    def rows() -> Iterator[list[Any]]:
        for name in names:
            yield row(f"{name}, pairs", _of_pairs(name, split, count))
            if " " not in name:
                atlas = _fitted(name, 24)
                yield row(f"{name}, template", _of_ties(atlas, files(name, split)[: 2 * count]))
            if name == "hc18":
                slices = [load(item)["image"][..., 20] for item in files("chaos", split)]
                noise = torch.rand(2, 1, 400, 270, generator=torch.Generator().manual_seed(0))
                yield row("hc18, abdomens and noise", ((0.0, _placed(atlas, image)[1]) for image in (*slices, *noise)))

    with registering():
        table(["", "Count", "Mean Dice", "Under 0.4, not flagged", "Over 0.7, flagged"], rows())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", default="validation", choices=["train", "validation", "test"])
    parser.add_argument("--cohorts", nargs="+", default=[*VOLUMES, "hc18"], choices=[*VOLUMES, "hc18"])
    parser.add_argument("--methods", nargs="*", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--pairs", type=int, default=12, help="the most pairs of each cohort")
    parser.add_argument("--parts", nargs="+", default=["accuracy", "failures"], choices=["accuracy", "failures"])
    given = parser.parse_args()
    one_thread()
    if "SyN" in given.methods and not shutil.which("antsRegistration"):
        print("Skipped SyN: PATH lacks antsRegistration. conda-forge's ants package has it.")
        given.methods.remove("SyN")
    if "accuracy" in given.parts:
        accuracy(given.cohorts, given.methods, given.split, given.pairs)
    if "failures" in given.parts:
        failures(given.cohorts, given.split, given.pairs)


if __name__ == "__main__":
    main()
