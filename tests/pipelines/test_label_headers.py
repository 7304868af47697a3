"""Which grid a label lies on: one rule, at every entry point."""

import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from monai.transforms import Flip, LoadImaged, Orientationd, Resized, Spacingd
from PIL import Image

from monai_geoaug import (
    GeodesicAlignd,
    GeodesicSubspace,
    PlacementError,
    RandGeodesicBatchd,
    RandGeodesicCropd,
    RandGeodesicDeformd,
    propagate_labels,
    register,
)
from monai_geoaug.io import Cohort

KEYS = ["image", "label"]


@pytest.fixture(params=[(1, 1, 1, 1), (-1, -1, 1, 1)], ids=["nibabel", "SimpleITK"])
def bare(request, files, tmp_path):
    values = np.asarray(nibabel.load(files[0]["label"]).dataobj)
    nibabel.save(nibabel.Nifti1Image(values, np.diag(request.param).astype(float)), tmp_path / "bare.nii")
    return {**files[0], "label": str(tmp_path / "bare.nii")}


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


@pytest.fixture(params=["shifted", "rescaled", "mirrored"])
def damaged(request, files, tmp_path):
    """The first phantom, with a label that has the right voxels under a wrong header."""
    label = nibabel.load(files[0]["label"])
    change = {
        "shifted": nibabel.affines.from_matvec(np.eye(3), [4, 0, 0]),
        "rescaled": np.diag([0.7, 0.7, 0.7, 1]),
        "mirrored": nibabel.affines.from_matvec(np.diag([-1, 1, 1]), [label.shape[0] - 1, 0, 0]),
    }[request.param]
    nibabel.save(nibabel.Nifti1Image(np.asarray(label.dataobj), label.affine @ change), tmp_path / "label.nii")
    return {**files[0], "label": str(tmp_path / "label.nii")}


def test_another_header_is_an_error_that_shows_both(model, damaged, files, load, tmp_path):
    sample, deformation = load(damaged), model.sample(files[0]["image"], np.random.RandomState(0))
    for call in (
        lambda: RandGeodesicDeformd(KEYS, model, 1)(sample),
        lambda: RandGeodesicDeformd(KEYS, None, 1)(Spacingd(KEYS, 4.0)(sample)),
        lambda: RandGeodesicCropd("image", model, spatial_size=8, label_key="label")(sample),
        lambda: RandGeodesicBatchd(KEYS, model, 1)(list_data_collate([sample] * 2)),
        lambda: GeodesicAlignd(KEYS, model)(sample),
        lambda: GeodesicSubspace.fit([damaged, files[1]], progress=False),
        lambda: propagate_labels([damaged, files[1]["image"]], tmp_path, progress=False),
        lambda: deformation(sample["label"], "label"),
    ):
        with pytest.raises(PlacementError, match=r"another header.*\[\[.*\[\[.*label_affine='image'.*'own'"):
            call()


def test_each_reading_has_its_option(model, damaged, load, scan):
    def deformed(sample, **options):
        return RandGeodesicDeformd(KEYS, model, 1, t_range=(1, 1), **options).set_random_state(0)(sample)["label"]

    sample, expected = load(damaged), deformed(scan)
    assert torch.equal(deformed(sample, label_affine="image"), expected)
    deformation = RandGeodesicDeformd.deformation_of(expected)
    assert torch.equal(deformation(sample["label"], "label", label_affine="image"), expected)
    by_its_header = deformation(sample["label"], "label", label_affine="own")
    assert torch.equal(deformed(sample, label_affine="own"), by_its_header)
    assert not torch.equal(by_its_header, expected)
    for reading, image in (("image", sample["image"]), ("own", sample["label"])):
        grid = Cohort([damaged], label_affine=reading)[0].label_grid
        np.testing.assert_allclose(grid.voxel_to_world, image.affine, atol=1e-4)


def test_a_bare_label_stays_on_its_anatomy_when_only_the_image_is_reoriented(model, bare, load, scan):
    transform = RandGeodesicDeformd(KEYS, model, 1)
    found = transform.set_random_state(0)(Orientationd("image", "LAS", labels=None)(load(bare)))
    assert (found["label"] != transform.set_random_state(0)(scan)["label"]).sum() < 3


def test_a_mask_of_another_resolution_must_be_resized_first(tmp_path):
    for key, size in zip(KEYS, (40, 20), strict=True):
        Image.fromarray(np.pad(np.ones((size // 2,) * 2, "u1"), size // 4)).save(tmp_path / f"{key}.png")
    sample = LoadImaged(KEYS, ensure_channel_first=True)({key: tmp_path / f"{key}.png" for key in KEYS})
    transform = RandGeodesicDeformd(KEYS, prob=1, mode="label", t_range=(2, 2))
    with pytest.raises(PlacementError, match="one spatial shape"):
        transform(sample)
    out = transform(Resized(KEYS, (60, 60), mode="nearest-exact")(sample))
    assert torch.equal(out["image"], out["label"])


def test_register_gives_the_fixed_grid_when_two_scans_share_a_header(scan):
    moved = register(scan["image"], scan["image"])(Flip(0)(scan["label"]), "label")
    assert torch.allclose(moved.affine, scan["image"].affine)
    assert (moved == scan["label"]).float().mean() > 0.99


def test_a_label_s_history_or_mode_or_solitude_hides_no_header(model, damaged, bare, load, scan):
    deformation = model.sample(scan["image"], np.random.RandomState(0), t_range=(1, 1))
    expected, oriented = deformation(scan["label"], "label"), Orientationd(KEYS, "RAS", labels=None)
    assert torch.equal(
        oriented.inverse({**(turned := oriented(load(bare))), "label": deformation(turned["label"], "label")})["label"],
        expected,
    )
    alone = RandGeodesicDeformd("label", model, 1, t_range=(1, 1))
    tie = {"geodesic_tie": model.tie(scan["image"]).to_tensor()}
    for call in (
        lambda: alone({"label": load(damaged)["label"], **tie}),
        lambda: RandGeodesicDeformd(KEYS, model, 1, mode="bilinear")(load(damaged)),
    ):
        with pytest.raises(PlacementError, match="another header"):
            call()


def test_keys_that_lay_apart_are_not_put_together_once_their_metadata_is_gone(model, damaged, load):
    aligned = GeodesicAlignd(KEYS, model, label_affine="own")(load(damaged))
    with pytest.raises(PlacementError, match="different grids"):
        RandGeodesicDeformd(KEYS, model, 1)({**aligned, **{key: aligned[key].as_tensor() for key in KEYS}})
