"""A deformation belongs to the anatomy, whatever grid shows it."""

import nibabel
import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import MetaTensor, list_data_collate

from monai_geoaug import PlacementError, RandomGeodesics
from tests.transforms.helpers import (
    KEYS,
    deform,
    dice,
    interior,
    like,
    noise,
    oblique,
    ruled,
    ruler,
    same,
    values,
    with_ruler,
    world,
)

MODES = ("bilinear", "nearest")
STEPS = {
    "crop": lambda: mt.SpatialCropd(KEYS, roi_start=(3, 8, 2), roi_end=(24, 30, 21)),
    "pad": lambda: mt.SpatialPadd(KEYS, (40, 36, 32), method="end"),
    "flip": lambda: mt.RandFlipd(KEYS, 1.0, spatial_axis=(0, 2)),
    "turn": lambda: mt.RandRotate90d(KEYS, 1.0, max_k=1),
    "orient": lambda: mt.Orientationd(KEYS, "SLP", labels=None),
    "spacing": lambda: mt.Spacingd(KEYS, (2.0, 2.5, 4.0), mode=MODES),
    "resize": lambda: mt.Resized(KEYS, (24, 40, 20), mode=("trilinear", "nearest")),
    "rotate": lambda: mt.RandRotated(KEYS, range_z=(0.4, 0.4), prob=1.0, mode=MODES),
    "affine": lambda: mt.RandAffined(KEYS, prob=1.0, rotate_range=[0.3] * 3, scale_range=[0.1] * 3, mode=MODES),
}


def worst_miss(out, original, whole, scan):
    """How far, in mm, a ruler warped on any grid is from the deformation of the scan on its own."""
    kept = interior(out, original) & interior(world(out), scan["image"])
    expected = deform().deformation_of(whole).inverse().map_points(world(out)[:, kept].T)
    assert kept.sum() > 2000
    return (values(out)[:, kept].T - expected).norm(dim=1).max()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", ["random_model", "model"])
def test_spatial_steps_commute_with_the_deformation(scan, step, name, request):
    model = request.getfixturevalue(name)
    whole = with_ruler(model, t_range=(1.5, 1.5))(ruled(scan))["ruler"]
    before = ruled(mt.Compose([STEPS[step]()]).set_random_state(1)(scan))
    out = with_ruler(model, t_range=(1.5, 1.5))(before)["ruler"]
    assert (values(whole) - world(whole)).norm(dim=0).nanmean() > 1
    assert worst_miss(out, before["ruler"], whole, scan) < 0.01


@pytest.mark.parametrize("step", ["crop", "flip", "orient"])
def test_deforming_first_or_last_gives_the_same_voxels(scan, model, step):
    first, before = STEPS[step]()(deform(model=model)(scan)), ruled(STEPS[step]()(scan))
    last = with_ruler(model)(before)
    kept = interior(last["ruler"], before["ruler"])
    assert torch.allclose(first["image"].affine, last["image"].affine)
    assert (first["image"] - last["image"])[0][kept].abs().max() < 1e-3 * scan["image"].max()
    assert (first["label"] != last["label"])[0][kept].sum() <= 2


def test_cropped_finer_key_gets_the_image_s_deformation(scan, model):
    fine = mt.Flip(1)(mt.Spacing(1.7)(mt.CenterSpatialCrop((20, 24, 18))(scan["label"])))
    out = with_ruler(model)({**scan, "label": fine, "ruler": ruler(fine)})
    assert torch.equal(out["label"].affine, fine.affine)
    assert worst_miss(out["ruler"], fine, deform(model=model)(scan)["image"], scan) < 0.01


def test_in_memory_keys_on_different_grids_move_together():
    image = MetaTensor(noise(1, 20, 24, 16), oblique())
    out = deform(mode="bilinear", label_affine="own")(
        {"image": image, "label": MetaTensor(values(image).flip(1), mt.Flip(0)(image).affine)}
    )
    assert torch.allclose(values(out["image"]), values(out["label"]).flip(1), atol=1e-3)


@pytest.mark.parametrize("bare", KEYS)
@pytest.mark.parametrize("step", ["flip", "resize"])
def test_key_that_lost_its_metadata_follows_the_other(scan, bare, step):
    expected = deform()(STEPS[step]()(scan))
    out = deform()(STEPS[step]()({**scan, bare: values(scan[bare])}))
    assert all(same(out[key], expected[key]) for key in KEYS)


def test_array_label_follows_an_in_memory_image():
    content = noise(1, 20, 24, 16)
    sample = mt.Flipd(KEYS, 0)({"image": MetaTensor(content, oblique(origin=(0, 0, 0))), "label": content.numpy()})
    out = deform(mode="bilinear")(sample)
    assert same(out["image"], out["label"])


def test_unrelated_shapes_without_affines_are_an_error():
    with pytest.raises(PlacementError, match=r"'label'.*no affines"):
        deform()({"image": noise(1, 20, 20, 20), "label": noise(1, 10, 10, 10)})


def test_label_elsewhere_in_the_world_is_an_error_that_names_it(scan):
    scan["label"].affine[:3, 3] += 500
    with pytest.raises(PlacementError, match=r"phantom_000.*do not overlap"):
        deform()(scan)


@pytest.mark.parametrize("name", ["random_model", "model"])
def test_lps_metadata_gives_the_same_voxels(scan, name, request):
    options = {"model": request.getfixturevalue(name), "translate_range": [(6, 6), (-3, -3)], "rotate_range": 0.3}
    expected, flip = deform(**options)(scan), np.diag([-1.0, -1, 1, 1])
    for image in scan.values():
        image.affine = torch.from_numpy(flip) @ image.affine
        image.meta.update(space="LPS", original_affine=flip @ image.meta["original_affine"])
    out = deform(**options)(scan)
    assert same(out["image"], expected["image"])
    assert torch.equal(out["image"].affine, scan["image"].affine)


def test_landmarks_move_with_the_anatomy(scan, model):
    transform = with_ruler(model, rotate_range=[0.2] * 3)
    out = transform(ruled(scan))
    kept = interior(out["ruler"], scan["image"])
    moved = transform.deformation_of(mt.Flip(0)(out["image"])).map_points(values(out["ruler"])[:, kept].T)
    assert (moved - world(out["image"])[:, kept].T).abs().max() < 0.02
    assert transform.deformation_of(deform(prob=0.0)(scan)["image"]) is None
    with pytest.raises(ValueError, match="history"):
        transform.deformation_of(scan["image"])


@pytest.mark.parametrize(
    ("ranges", "linear", "shift"),
    [
        ({"translate_range": [(3, 3), (-2, -2), (4.5, 4.5)]}, np.eye(3), (3, -2, 4.5)),
        ({"scale_range": [(0.25, 0.25), None, (-0.1, -0.1)]}, np.diag([1.25, 1, 0.9]), 0),
        ({"rotate_range": [(0.2, 0.2), (-0.1, -0.1), (0.3, 0.3)]}, mt.create_rotate(3, (0.2, -0.1, 0.3))[:3, :3], 0),
    ],
)
def test_affine_ranges_move_the_anatomy_in_the_world(ranges, linear, shift):
    image = ruler(MetaTensor(torch.zeros(1, 40, 26, 14), oblique()))
    out = deform("image", t_range=(0, 0), **ranges)({"image": image})["image"]
    kept, centre = interior(out, image), world(image).flatten(1).mean(1).numpy()
    arrived = (values(out)[:, kept].T.numpy() - centre) @ linear.T + centre + shift
    assert torch.equal(out.affine, image.affine)
    assert np.abs(arrived - world(image)[:, kept].T.numpy()).max() < 1e-3


def test_affine_follows_the_deformation_in_the_same_resampling(scan, model):
    plain, shifted = deform(model=model)(scan), deform(model=model, translate_range=[(6, 6)])(scan)
    assert dice(shifted["label"][:, 2:], plain["label"][:, :-2]) > 0.98


def test_a_number_is_a_symmetric_range_on_the_first_axis():
    image, transform = ruler(MetaTensor(torch.zeros(1, 15, 15))), deform("image", t_range=(0, 0), translate_range=4)
    shifts = torch.stack([7 - values(transform({"image": image})["image"])[:, 7, 7] for _ in range(100)])
    assert -4 <= shifts[:, 0].min() < -3.5
    assert 3.5 < shifts[:, 0].max() <= 4
    assert not shifts[:, 1].any()


@pytest.mark.parametrize("size", [(20, 21, 16), (36, -1, 31), 24])
@pytest.mark.parametrize("prob", [0.0, 1.0])
def test_spatial_size_is_a_central_crop_or_pad(scan, model, size, prob):
    whole, out = deform(model=model, prob=prob)(scan), deform(model=model, prob=prob, spatial_size=size)(scan)
    assert out["image"].shape == mt.ResizeWithPadOrCrop(size)(scan["image"]).shape
    back = mt.ResampleToMatch(mode="nearest", padding_mode="zeros")(out["label"], whole["label"])
    expected = mt.ResizeWithPadOrCrop(whole["label"].shape[1:])(mt.CenterSpatialCrop(size)(whole["label"]))
    assert dice(mt.CenterSpatialCrop(size)(back), mt.CenterSpatialCrop(size)(whole["label"])) > 0.999
    assert float(back.sum()) == pytest.approx(float(expected.sum()), rel=0.002)


def test_skipped_crop_is_exact_on_an_oblique_grid():
    image = MetaTensor(noise(1, 41, 37, 19), oblique((0.7, 1.3, 2.9)))
    out, expected = deform("image", prob=0.0, spatial_size=16)({"image": image}), mt.CenterSpatialCrop(16)(image)
    assert same(out["image"], expected)
    assert torch.allclose(out["image"].affine, expected.affine)


@pytest.mark.parametrize("spacing", [0.05, 40.0])
def test_random_deformations_follow_the_scan_s_size(spacing):
    content = noise(1, 24, 20, 22)
    outs = [deform("image")({"image": MetaTensor(content, oblique((mm,) * 3))})["image"] for mm in (1.0, spacing)]
    assert torch.allclose(*map(values, outs), atol=2e-3)


def test_random_deformations_have_their_magnitude_and_do_not_drift():
    image, rng = torch.zeros(1, 32, 32), np.random.RandomState(0)
    model = RandomGeodesics(magnitude=0.02)
    fields = torch.stack([model.sample(image, rng, t_range=(1, 1)).displacement() for _ in range(200)])
    assert float(fields.square().sum(1).mean().sqrt()) == pytest.approx(0.02 * 32, rel=0.15)
    assert fields.mean(0).abs().max() < 0.25 * 0.02 * 32


def test_zero_magnitude_returns_the_input(scan):
    assert same(deform(model=RandomGeodesics(magnitude=0))(scan)["image"], scan["image"])


def test_autocast_leaves_coordinates_alone(scan, model):
    expected = deform(model=model)(scan)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert same(deform(model=model)(scan)["image"], expected["image"])


def test_no_strength_folds_and_frequent_shortening_warns_once():
    image = like(MetaTensor(torch.zeros(1, 40, 40)), world(MetaTensor(torch.zeros(1, 40, 40))))
    transform = deform("image", RandomGeodesics(magnitude=0.6))
    with pytest.warns(UserWarning, match="shortened") as caught:
        outs = [transform({"image": image})["image"] for _ in range(20)]
    assert len(caught) == 1
    assert min(transform.deformation_of(out).jacobian_determinant().min() for out in outs) > 0


@pytest.mark.parametrize("normal", range(3))
def test_a_slice_turns_and_shifts_along_the_world_s_axes_as_a_slab_does(normal):
    rotate_range, translate_range = np.zeros((3, 2)), np.array([[1.0] * 2, [-2] * 2, [3] * 2])
    rotate_range[normal], translate_range[normal] = 0.5, 0
    transform = deform("image", t_range=(0, 0), rotate_range=rotate_range, translate_range=translate_range)
    plane = noise(1, 20, 20).unsqueeze(normal + 1)
    one, three = (
        values(transform({"image": MetaTensor(plane.repeat_interleave(n, normal + 1))})["image"]) for n in (1, 3)
    )
    assert torch.allclose(one, three.narrow(normal + 1, 1, 1), atol=1e-4)


def test_deformations_of_a_batch_are_a_list(scan):
    outs = [deform(seed=1)(scan), deform(prob=0.0)(scan)]
    first, second = deform().deformation_of(list_data_collate(outs)["image"])
    assert same(first(scan["image"]), outs[0]["image"])
    assert second is None


def test_after_orientation_a_random_draw_is_that_of_the_bare_voxels(tmp_path):
    nibabel.save(
        nibabel.Nifti1Image(noise(20, 24, 16).numpy(), np.diag([-1.0, 1, 1, 1])[[1, 0, 2, 3]]), tmp_path / "a.nii"
    )
    image = mt.Orientation("RAS", labels=None)(mt.LoadImage(ensure_channel_first=True)(tmp_path / "a.nii"))
    loaded, bare = (values(deform("image")({"image": each})["image"]) for each in (image, values(image)))
    assert torch.allclose(loaded, bare, atol=1e-3)


def test_an_output_far_larger_than_the_anatomy_is_refused_before_its_lattice_is_made(scan):
    with pytest.raises(ValueError, match="spatial_size"):
        deform(spatial_size=2000)(scan)
