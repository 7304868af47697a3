"""Labels that were saved from a bare array, with an identity affine, lie on the image of their shape."""

import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Flip

from monai_geoaug import RandGeodesicCropd, RandGeodesicDeformd
from monai_geoaug.io import Cohort

KEYS = ["image", "label"]


@pytest.fixture(params=[(1, 1, 1, 1), (-1, -1, 1, 1)], ids=["nibabel", "SimpleITK"])
def bare(request, files, tmp_path):
    values = np.asarray(nibabel.load(files[0]["label"]).dataobj)
    nibabel.save(nibabel.Nifti1Image(values, np.diag(request.param).astype(float)), tmp_path / "label.nii")
    return {**files[0], "label": str(tmp_path / "label.nii")}


def test_it_is_deformed_with_its_image_and_can_be_inverted(model, bare, load, scan):
    transform = RandGeodesicDeformd(KEYS, model, 1, spatial_size=(28, 30, 26))
    found, expected = (transform.set_random_state(0)(sample) for sample in (load(bare), scan))
    assert torch.equal(found["label"], expected["label"])
    assert torch.equal(transform.inverse(found)["label"], transform.inverse(expected)["label"])


def test_patches_and_direct_calls_agree_too(model, bare, load, scan):
    crop = RandGeodesicCropd(KEYS, model, spatial_size=12, label_key="label")
    found, expected = (crop.set_random_state(0)(sample)[0]["label"] for sample in (load(bare), scan))
    assert torch.equal(found, expected)
    deformation = model.sample(scan["image"], np.random.RandomState(0))
    assert torch.equal(deformation(load(bare)["label"], "label"), deformation(scan["label"], "label"))


def test_a_fit_reads_it_on_the_images_grid(bare):
    scan = Cohort([bare])[0]
    assert scan.label_grid is scan.grid


def test_a_label_that_is_only_flipped_keeps_its_own_grid():
    label = MetaTensor(torch.rand(1, 9, 8, 7), meta={"original_affine": np.eye(4)})
    scan = Cohort([{"image": MetaTensor(torch.rand(1, 9, 8, 7)), "label": Flip(0)(label)}])[0]
    assert scan.label_grid.voxel_to_world[0, 0] == -1


def test_arrays_of_different_shapes_are_refused(tmp_path):
    for key, channels in zip(KEYS, (3, 1), strict=True):
        np.save(tmp_path / f"{key}.npy", np.random.default_rng(0).random((channels, 9, 8)))
    with pytest.raises(ValueError, match="must have one spatial shape"):
        Cohort([{key: tmp_path / f"{key}.npy" for key in KEYS}])[0]
