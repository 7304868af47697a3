"""Deformed, class-balanced patches."""

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import DataLoader, Dataset, MetaTensor, set_track_meta
from scipy import ndimage

from monai_geoaug import GeodesicAlignd, PlacementError, RandGeodesicCropd, kernels
from tests.transforms.helpers import (
    KEYS,
    deform,
    distinct,
    indices_read,
    interior,
    like,
    noise,
    oblique,
    ruled,
    same,
    values,
    with_ruler,
    world,
)

INDICES = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}


def crop(model=None, keys=KEYS, **options):
    return deform(keys, model, kind=RandGeodesicCropd, **{"spatial_size": (12, 13, 10), **options})


def centre(image):
    return float(values(image)[(0, *(size // 2 for size in image.shape[1:]))])


def specks(shape, margin):
    """Single voxels, none of them near a face."""
    return mt.BorderPad(margin)((noise(1, *np.subtract(shape, 2 * margin)) < 0.03).float()).as_tensor()


def test_patches_are_a_list_that_collates(scan, model):
    patches = crop(model, num_samples=3)({**scan, "note": 7})
    assert [(patch["image"].meta["patch_index"], patch["note"]) for patch in patches] == [(0, 7), (1, 7), (2, 7)]
    assert distinct(patch["image"] for patch in patches) == 3
    (batch,) = DataLoader(Dataset([scan] * 2, mt.Compose([crop(model, num_samples=3)])), batch_size=2)
    assert batch["image"].shape == batch["label"].shape == (6, 1, 12, 13, 10)


@pytest.mark.parametrize(("pos", "neg"), [(1, 0), (0, 1), (3, 1)])
@pytest.mark.parametrize("indexed", [False, True])
def test_chosen_class_is_at_the_centre_after_the_warp(scan, model, pos, neg, indexed):
    scan["label"] = like(scan["label"], specks(scan["label"].shape[1:], 9))
    given = mt.FgBgToIndicesd("label")(scan) if indexed else scan
    options = {
        "pos": pos,
        "neg": neg,
        "num_samples": 40,
        "rotate_range": [0.5] * 3,
        "spatial_size": 4,
        **(INDICES if indexed else {}),
    }
    patches = crop(model, **options)(given)
    share = np.mean([centre(patch["label"]) for patch in patches])
    assert share == pytest.approx(pos / (pos + neg), abs=0.2 if pos and neg else 0)
    assert set(patches[0]) == set(KEYS)


def test_centres_are_uniform_over_the_class():
    label = torch.zeros(1, 30, 30)
    label[0, 8, 8], label[0, 20, 18:21] = 1, 2
    patches = crop(keys="label", spatial_size=5, neg=0, num_samples=200, prob=0.0)({"label": label})
    assert np.mean([centre(patch["label"]) == 1 for patch in patches]) == pytest.approx(0.25, abs=0.1)


@pytest.mark.parametrize("voxel", [(0, 0, 0), (50, 31, 77)])
def test_one_foreground_voxel_is_found_even_in_a_corner(voxel):
    label = torch.zeros(1, 90, 80, 100, dtype=torch.uint8)
    label[(0, *voxel)] = 1
    assert all(
        patch["label"].any()
        for patch in crop(keys="label", neg=0, num_samples=3, prob=min(voxel) > 0)({"label": label})
    )


def test_patch_is_read_from_the_whole_volume_and_its_affine_is_true(scan, model):
    transform = with_ruler(model, kind=RandGeodesicCropd, spatial_size=8, neg=0, num_samples=4, rotate_range=[0.4] * 3)
    for patch in transform(ruled(scan)):
        assert interior(patch["ruler"], scan["image"]).all()
        expected = ndimage.map_coordinates(
            scan["image"][0].numpy(), indices_read(patch["ruler"], scan["image"]), order=1
        )
        assert np.abs(patch["image"][0].numpy() - expected).max() < 1e-3 * expected.max()
        moved = transform.deformation_of(patch["image"]).map_points(values(patch["ruler"]).flatten(1).T)
        assert (moved - world(patch["image"]).flatten(1).T).abs().max() < 0.02


def test_only_the_patch_is_resampled(scan, model, monkeypatch):
    shapes, warp = [], kernels.warp
    monkeypatch.setattr(kernels, "warp", lambda *given: shapes.append(given[1]) or warp(*given))
    crop(model, num_samples=2)(scan)
    assert shapes == [(12, 13, 10)] * 2


def test_undeformed_patches_are_exact_crops_inside_the_image():
    image = MetaTensor(noise(1, 30, 34, 26), oblique((0.7, 1.3, 2.9)))
    for patch in crop(keys="image", prob=0.0, num_samples=20)({"image": image}):
        start = torch.linalg.solve(image.affine, patch["image"].affine)[:3, 3].round().long().tolist()
        assert same(patch["image"], mt.SpatialCrop(roi_start=start, roi_end=np.add(start, (12, 13, 10)))(image))


def test_patch_larger_than_the_image_is_padded(scan):
    (patch,) = crop(spatial_size=(40, -1, 8), padding_mode=(-7, 0), prob=0.0, pos=0)(scan)
    assert patch["image"].shape == (1, 40, 34, 8)
    assert (patch["image"] == -7).any()


@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize("indexed", [False, True])
def test_other_class_stands_in_for_an_absent_one(value, indexed):
    sample = {"label": torch.full((1, 20, 20, 20), value)}
    given, options = (mt.FgBgToIndicesd("label")(sample), INDICES) if indexed else (sample, {})
    assert [centre(patch["label"]) for patch in crop(keys="label", num_samples=6, **options)(given)] == [value] * 6


def test_background_keeps_above_the_image_threshold(scan):
    patches = crop(pos=0, image_key="image", image_threshold=100, num_samples=20)(scan)
    assert all(centre(patch["image"]) > 99 and centre(patch["label"]) == 0 for patch in patches)
    with pytest.raises(ValueError, match="no voxel"):
        crop(image_key="image", image_threshold=1e9)({**scan, "label": scan["label"] * 0})


def test_first_channel_of_one_hot_labels_is_background(scan):
    hot = like(scan["label"], torch.cat([values(scan["label"]) == n for n in range(4)]))
    assert not any(centre(patch["label"]) for patch in crop(neg=0, num_samples=8)({**scan, "label": hot}))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float16, torch.bool], ids=str)
def test_any_dtype_chooses_centres(scan, dtype):
    given = {key: image.to(dtype) for key, image in scan.items()}
    (patch,) = crop(neg=0, image_key="image")(given)
    assert patch["label"].dtype == dtype
    assert centre(patch["label"].float())
    assert not centre(crop(pos=0, image_key="image")(given)[0]["label"].float())


def test_label_on_its_own_grid_chooses_centres_there(scan, model):
    fine = mt.Flip(1)(mt.Spacing(1.5, mode="nearest")(scan["label"]))
    for keys in (KEYS, "image"):
        for patch in crop(model, keys, label_key="label", neg=0, num_samples=4)({**scan, "label": fine}):
            shown = crop().deformation_of(patch["image"]).inverse().map_points(world(patch["image"])[:, 6, 6, 5][None])
            assert fine[(0, *indices_read(shown[0], fine).round().astype(int))] > 0


@pytest.mark.parametrize("shape", [(40, 36), (40, 36, 1)])
def test_pictures_and_one_slice_volumes(shape):
    label = specks(shape[:2], 9).view(1, *shape)
    patches = crop(keys="label", spatial_size=(9, 8, 1)[: len(shape)], neg=0, num_samples=4)({"label": label})
    assert all(patch["label"].shape[1:] == (9, 8, 1)[: len(shape)] and centre(patch["label"]) for patch in patches)


def test_without_metadata_patches_are_the_same_and_a_flip_is_refused(scan, model):
    aligned = GeodesicAlignd(KEYS, model)(scan)
    expected = crop(model)(aligned)
    set_track_meta(False)
    bare = {key: values(item) for key, item in aligned.items()}
    assert same(crop(model)(bare)[0]["image"], expected[0]["image"])
    with pytest.raises(PlacementError, match="flipped"):
        crop(model)(mt.Flipd(KEYS, 0)(bare))


def test_inverse_puts_a_patch_back_in_its_place(scan, model):
    transform = crop(model, neg=0)
    back = values(transform.inverse(transform(scan)[0])["label"])
    assert back.shape == scan["label"].shape
    assert (back == values(scan["label"]))[back > 0].float().mean() > 0.9


def test_indices_from_before_a_crop_are_refused(scan):
    stale = mt.CenterSpatialCropd(KEYS, 16)(mt.FgBgToIndicesd("label")(scan))
    with pytest.raises(ValueError, match="FgBgToIndicesd"):
        crop(num_samples=4, **INDICES)(stale)


def test_missing_keys(scan):
    assert crop(num_samples=2, allow_missing_keys=True)({"note": 1}) == [{"note": 1}] * 2
    assert crop(allow_missing_keys=True)({"image": scan["image"]})[0]["image"].shape == (1, 12, 13, 10)
    with pytest.raises(KeyError, match="'organ'"):
        crop(label_key="organ")(scan)


@pytest.mark.parametrize("options", [{"pos": 0, "neg": 0}, {"pos": -1}, {"num_samples": 0}, {"fg_indices_key": "fg"}])
def test_bad_arguments_fail_at_construction(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        crop(**options)


@pytest.mark.parametrize("prob", [0.0, 1.0])
def test_patches_about_a_corner_show_it_and_stay_inside(prob):
    label = MetaTensor(torch.zeros(1, 40, 40, 30), oblique())
    label[0, 3:6, 34:37, 12:15] = 1
    for patch in crop(keys="label", spatial_size=(24, 24, 30), neg=0, num_samples=8, prob=prob)({"label": label}):
        start = torch.linalg.solve(label.affine, patch["label"].affine)[:3, 3]
        assert (start > -1e-3).all()
        assert (start < torch.tensor([16, 16, 0]) + 1e-3).all()
        assert patch["label"].sum() > 15


@pytest.mark.parametrize(
    "options", [{"spatial_size": 50_000}, {"num_samples": 10**8}, {"spatial_size": 1000, "num_samples": 1000}]
)
def test_absurd_sizes_are_refused(scan, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        crop(**options)(scan)
