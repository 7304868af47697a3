"""Records, and MONAI's ways of undoing them."""

import copy
import pickle

import pytest
import torch
from monai import transforms as mt
from monai.data import DataLoader, Dataset, TestTimeAugmentation, decollate_batch, set_track_meta
from monai.transforms.inverse_batch_transform import BatchInverseTransform

from tests.transforms.helpers import KEYS, deform, dice, like, ruler, same, values

TestTimeAugmentation.__test__ = False
MODES = ("bilinear", "nearest")
STEPS = {
    "spacing": lambda: mt.Spacingd(KEYS, (2.0, 2.5, 2.2), mode=MODES),
    "affine": lambda: mt.RandAffined(KEYS, prob=1.0, rotate_range=[0.2] * 3, translate_range=[2] * 3, mode=MODES),
    "zoom": lambda: mt.RandZoomd(KEYS, 1.0, 1.1, 1.25, mode=("trilinear", "nearest-exact")),
    "rotate": lambda: mt.RandRotated(KEYS, 0.3, prob=1.0, mode=MODES),
    "flip": lambda: mt.RandFlipd(KEYS, 1.0, 1),
    "pad": lambda: mt.SpatialPadd(KEYS, (33, 40, 31)),
}


def classes(image):
    return [record["class"] for record in image.applied_operations]


@pytest.mark.parametrize("prob", [0.0, 1.0])
def test_one_record_a_key_on_a_new_tensor(scan, prob):
    flipped, transform = mt.Flipd(KEYS, 0)(scan), deform(prob=prob)
    out = transform(flipped)
    for key in KEYS:
        assert classes(flipped[key]) == classes(transform.inverse(out)[key]) == ["Flip"]
        assert classes(out[key]) == ["Flip", "RandGeodesicDeformd"]
        assert out[key].applied_operations[-1]["do_transforms"] == bool(prob)
        assert out[key].meta.keys() == flipped[key].meta.keys()
        assert out[key].affine is not flipped[key].affine


def test_skipped_call_copies_no_voxel_and_needs_no_tie(unseen_files, model, load):
    scan = load(unseen_files[0])
    out = deform(model=model, prob=0.0)(scan)
    assert all(out[key].data_ptr() == scan[key].data_ptr() for key in KEYS)


def test_record_is_small_and_shared_by_deep_copies(scan, model):
    large = mt.Spacingd(KEYS, 1.0)(scan)
    transform = deform(model=model)
    out = transform(large)["image"]
    assert transform.deformation_of(copy.deepcopy(out)) is transform.deformation_of(out)
    assert len(pickle.dumps(out.applied_operations[-1])) < out.numel() * 4 / 5


@pytest.mark.filterwarnings("ignore:'lazy' is set to True")
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("first", [True, False], ids=["deform first", "deform last"])
@pytest.mark.parametrize("step", STEPS)
def test_invertd_restores_the_label(scan, model, step, first, lazy):
    def restored(prob):
        steps = [deform(model=model, prob=prob, t_range=(1.5, 1.5)), STEPS[step]()]
        pipeline = mt.Compose(steps if first else steps[::-1], lazy=lazy, overrides={"label": {"mode": "nearest"}})
        pipeline.set_random_state(1)
        out = pipeline(scan)
        return mt.Invertd("pred", pipeline, "image")({**out, "pred": out["label"]})["pred"]

    back, undeformed = restored(1.0), restored(0.0)
    assert back.shape == scan["label"].shape
    assert torch.allclose(back.affine, undeformed.affine)
    assert dice(back, scan["label"]) > dice(undeformed, scan["label"]) - 0.07 > 0.6


@pytest.mark.parametrize("nearest", [False, True])
def test_prediction_has_its_own_channels_and_dtype(scan, model, nearest):
    transform = deform(model=model, padding_mode=(-1024, 255))
    out = transform(scan)
    scores = torch.cat([values(out["label"]) == n for n in range(4)]).half()
    back = mt.Invertd("pred", transform, "image", nearest_interp=nearest)({**out, "pred": like(out["image"], scores)})[
        "pred"
    ]
    assert back.dtype == torch.float16
    assert (len(back.unique()) == 2) == nearest
    assert back.min() == 0
    assert dice(back.argmax(0, keepdim=True), scan["label"]) > 0.93


def test_labels_are_never_blended_on_the_way_back(scan, model):
    transform = deform(model=model)
    back = mt.Invertd("label", transform, "label", nearest_interp=False)(transform(scan))["label"]
    assert back.unique().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("prob", [0.0, 1.0])
def test_spatial_size_is_undone(scan, model, prob):
    transform = deform(model=model, prob=prob, spatial_size=(36, 31, 29), rotate_range=[0.2] * 3)
    back = transform.inverse(transform(scan))["label"]
    assert torch.allclose(back.affine, scan["label"].affine)
    assert dice(back, scan["label"]) > 0.93


def test_inverse_depends_only_on_the_record(scan, model):
    transform = deform(model=model)
    out = transform(scan)
    expected = transform.inverse(out)
    transform(scan)
    other = pickle.loads(pickle.dumps(transform))
    assert same(other.inverse(pickle.loads(pickle.dumps(out)))["image"], expected["image"])


def test_two_deformations_and_one_of_are_undone(scan):
    pipeline = mt.Compose([deform(), mt.OneOf([deform(), deform(rotate_range=0.2)])]).set_random_state(0)
    given = dict.fromkeys(KEYS, ruler(scan["image"]))
    back = pipeline.inverse(pipeline(given))["image"]
    assert not back.applied_operations
    assert (back - given["image"])[:, 8:-8, 8:-8, 8:-8].abs().mean() < 0.15


def test_out_of_order_inverse_fails(scan):
    transform = deform()
    with pytest.raises(RuntimeError, match="last transform was Flip"):
        transform.inverse(mt.Flipd(KEYS, 0)(transform(scan)))


def test_inverse_of_another_model_s_record_fails(scan, model):
    with pytest.raises(RuntimeError, match="another model"):
        deform(model=model).inverse(deform()(scan))


def test_inverse_on_another_grid_fails(scan):
    transform = deform("image")
    out = transform(scan)["image"]
    elsewhere = like(out, values(out))
    elsewhere.affine = mt.Flip(0)(out).affine
    for image in (out[:, ::2], elsewhere):
        with pytest.raises(RuntimeError, match="changed the grid"):
            transform.inverse({"image": image})


def test_inverse_without_history_fails(scan):
    transform = deform()
    with transform.trace_transform(False):
        untraced = transform(scan)
    set_track_meta(False)
    for out in (untraced, transform(scan)):
        with pytest.raises(RuntimeError, match="no history"):
            transform.inverse(out)


@pytest.mark.parametrize("prob", [0.0, 1.0])
def test_pending_operations_are_applied_first(scan, model, prob):
    pending = mt.Flipd(KEYS, 0, lazy=True)(mt.CenterSpatialCropd(KEYS, 22, lazy=True)(scan))
    out = deform(model=model, prob=prob)(pending)
    expected = deform(model=model, prob=prob)(mt.Flipd(KEYS, 0)(mt.CenterSpatialCropd(KEYS, 22)(scan)))
    assert len(pending["image"].pending_operations) == 2
    assert not out["image"].pending_operations
    assert all(same(out[key], expected[key]) for key in KEYS)


def test_batch_of_skipped_and_deformed_items_is_inverted(files, model, load):
    pipeline = mt.Compose([*load.transforms, deform(model=model, prob=0.5)]).set_random_state(0)
    loader = DataLoader(Dataset(files, pipeline), batch_size=len(files))
    batch = next(iter(loader))
    done = {item["image"].applied_operations[-1]["do_transforms"] for item in decollate_batch(batch)}
    assert done == {False, True}
    for back, item in zip(BatchInverseTransform(pipeline, loader)(batch), files, strict=True):
        assert dice(back["label"], load(item)["label"]) > 0.93


def test_monai_s_test_time_augmentation(scan, model):
    pipeline = mt.Compose([deform("image", model, t_range=(-1, 2), num_targets=2)]).set_random_state(0)
    augment = TestTimeAugmentation(
        pipeline, 4, inferrer_fn=lambda x: x, orig_key="image", return_full_data=True, progress=False
    )
    views = values(augment({"image": like(scan["image"], values(scan["label"]))}, num_examples=4))
    assert len(views.unique(dim=0)) == 4
    assert dice(views.round().mode(0).values, scan["label"]) > 0.85
