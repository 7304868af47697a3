"""The other libraries' deformations, each as a call on a dictionary of an image and its label, and ANTs."""

import functools
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK
from monai import transforms

from benchmarks.data import KEYS

Call = Callable[[dict[str, Any]], Any]
MODES = ["bilinear", "nearest"]
_ANTS = ("antsRegistration", "antsApplyTransforms", "antsJointFusion")


def in_monai(shape: Sequence[int], device: str | None = None) -> dict[str, Call]:
    dims = len(shape)
    if dims == 3:
        elastic = transforms.Rand3DElasticd(KEYS, (5, 7), (50, 150), prob=1, mode=MODES, device=device)
    else:
        elastic = transforms.Rand2DElasticd(KEYS, (20, 20), (1, 2), prob=1, mode=MODES, device=device)
    field_mode = "trilinear" if dims == 3 else "bilinear"
    return {
        "RandGridDistortiond": transforms.RandGridDistortiond(KEYS, prob=1, mode=MODES, device=device),
        "RandSmoothDeformd": transforms.RandSmoothDeformd(
            KEYS, shape, (6,) * dims, prob=1, field_mode=field_mode, grid_mode=MODES, device=device
        ),
        "MONAI elastic": elastic,
    }


def batchgenerators(shape: Sequence[int], *, crop: bool = False) -> Call:
    from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform

    transform = SpatialTransform(
        tuple(shape),
        [size // 2 for size in shape],
        random_crop=crop,
        p_elastic_deform=1,
        elastic_deform_scale=(0.1, 0.2),
        elastic_deform_magnitude=(3, 6),
        bg_style_seg_sampling=False,
        mode_seg="nearest",
    )
    return lambda item: transform(image=item["image"].as_tensor(), segmentation=item["label"].as_tensor())


def torchio() -> Call:
    import torchio as tio

    transform = tio.RandomElasticDeformation(max_displacement=3)

    def call(item: dict[str, Any]) -> Any:
        image, label = (item[key].as_tensor()[(..., None) if item[key].ndim == 3 else ...] for key in KEYS)
        return transform(tio.Subject(image=tio.ScalarImage(tensor=image), label=tio.LabelMap(tensor=label)))

    return call


def needs_ants(part: Callable[[], None]) -> Callable[[], None]:
    """Skip a benchmark, saying why, where ANTs is not installed."""

    @functools.wraps(part)
    def guarded() -> None:
        if missing := [program for program in _ANTS if not shutil.which(program)]:
            print(f"\nSkipped {part.__name__}: PATH lacks {', '.join(missing)}. conda-forge's ants package has them.")
        else:
            part()

    return guarded


def _run(*command: object) -> None:
    """Run one of the ANTs programs on one thread."""
    environment = {**os.environ, "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1", "ANTS_RANDOM_SEED": "1"}
    subprocess.run(list(map(str, command)), check=True, env=environment)


def _registered(moving: str | Path, fixed: str | Path, folder: str) -> Callable[[str | Path, str], SimpleITK.Image]:
    """Run SyN at ANTsPy's defaults, and return what resamples a file through its maps with an interpolator."""
    pair, dims = f"{fixed},{moving}", SimpleITK.ReadImage(fixed).GetDimension()
    _run(
        *("antsRegistration", "-d", dims, "-r", f"[{pair},1]", "-m", f"mattes[{pair},1,32,regular,0.2]"),
        *("-t", "Affine[0.25]", "-c", "2100x1200x1200x0", "-s", "3x2x1x0", "-f", "4x2x2x1"),
        *("-m", f"mattes[{pair},1,32]", "-t", "SyN[0.2,3,0]", "-c", "[40x20x0,1e-7,8]", "-s", "2x1x0", "-f", "4x2x1"),
        *("-u", 0, "-z", 1, "--float", 1, "-o", f"{folder}/"),
    )

    def resample(path: str | Path, interpolator: str) -> SimpleITK.Image:
        maps, result = ("-t", f"{folder}/1Warp.nii.gz", "-t", f"{folder}/0GenericAffine.mat"), f"{folder}/moved.nii"
        _run("antsApplyTransforms", "-d", dims, "-i", path, "-r", fixed, "-n", interpolator, *maps, "-o", result)
        return SimpleITK.ReadImage(result, SimpleITK.sitkFloat32)

    return resample


def _voxels(image: SimpleITK.Image) -> np.ndarray:
    return SimpleITK.GetArrayFromImage(image).T


def syn(moving: str, fixed: str) -> Callable[[str], np.ndarray]:
    """Register two files with SyN, and return what carries a label file across."""
    folder = tempfile.TemporaryDirectory()
    resample = _registered(moving, fixed, folder.name)

    def carry(label: str) -> np.ndarray:
        return _voxels(resample(label, "GenericLabel"))

    weakref.finalize(carry, folder.cleanup)
    return carry


def joint_fusion(labelled: Sequence[dict[str, str]], image: str, *, search: int, patch: int, beta: float) -> np.ndarray:
    """An image's labels from SyN and joint label fusion, which runs only near the warped labels."""
    with tempfile.TemporaryDirectory() as folder:

        def saved(values: SimpleITK.Image, name: str) -> Path:
            SimpleITK.WriteImage(values, path := Path(folder, f"{name}.nii"))
            return path

        def normalised(path: str, name: str) -> Path:
            return saved(SimpleITK.RescaleIntensity(SimpleITK.ReadImage(path, SimpleITK.sitkFloat32), 0, 1), name)

        target, labels, atlases = normalised(image, "target"), [], []
        for n, item in enumerate(labelled):
            resample = _registered(source := normalised(item["image"], "source"), target, folder)
            labels.append(resample(item["label"], "GenericLabel"))
            # Fusion never chooses class 0 inside the mask, so the background becomes class 1.
            shifted = SimpleITK.Cast(labels[-1] + 1, SimpleITK.sitkUInt32)
            atlases += ["-g", saved(resample(source, "Linear"), f"image{n}"), "-l", saved(shifted, f"label{n}")]
        dims, fused = labels[0].GetDimension(), Path(folder, "fused.nii")
        mask = saved(SimpleITK.BinaryDilate(SimpleITK.NaryMaximum(labels) > 0, [1] * dims), "mask")
        settings = "-a", 0.01, "-b", beta, "-m", "PC", "-p", patch, "-s", search
        _run("antsJointFusion", "-d", dims, "-t", target, *atlases, *settings, "-x", mask, "-o", fused)
        return (_voxels(SimpleITK.ReadImage(fused, SimpleITK.sitkInt32)) - 1).clip(min=0)
