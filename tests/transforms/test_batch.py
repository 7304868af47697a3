"""One draw for each item of a collated batch."""

import pytest
import torch
from monai import transforms as mt
from monai.data import decollate_batch, list_data_collate, set_track_meta

from monai_geoaug import GeodesicAlignd, GeodesicSubspace, PlacementError, RandGeodesicBatchd
from monai_geoaug.io.phantoms import phantom
from tests.transforms.helpers import KEYS, deform, dice, distinct, noise, same, values


def batched(model=None, keys=KEYS, **options):
    return deform(keys, model, kind=RandGeodesicBatchd, **options)


@pytest.fixture
def scans(files, load):
    return [load(item) for item in files[:3]]


def test_each_item_is_deformed_in_its_own_world(scans, model):
    scans[1] = mt.Flipd(KEYS, 0)(scans[1])
    transform = batched(model, t_range=(1, 1))
    for scan, item in zip(scans, decollate_batch(transform(list_data_collate(scans))), strict=True):
        assert item["image"].meta["filename_or_obj"] == scan["image"].meta["filename_or_obj"]
        assert torch.equal(item["image"].affine, scan["image"].affine)
        assert len(item["image"].applied_operations) == len(scan["image"].applied_operations) + 1
        assert same(item["label"], transform.deformation_of(item["image"])(scan["label"], mode="label"))
        assert 0.3 < dice(item["label"], scan["label"]) < 0.98


def test_batch_of_one_equals_the_single_transform(scan, model):
    expected = deform(model=model)(scan)["image"]
    for batch in (list_data_collate([scan]), {key: scan[key][None] for key in KEYS}):
        assert same(batched(model)(batch)["image"][0], expected)


def test_draws_are_independent():
    image = noise(1, 20, 20)
    out = batched(keys="image", prob=0.5)({"image": image.expand(40, -1, -1, -1)})["image"]
    changed = [item for item in values(out) if not same(item, image)]
    assert 10 < distinct(changed) == len(changed) < 30


def test_ties_survive_collation_without_metadata(scans, model):
    aligned = [GeodesicAlignd(KEYS, model)(scan) for scan in scans]
    expected = batched(model)(list_data_collate(aligned))
    set_track_meta(False)
    batch = list_data_collate([{key: values(item) for key, item in scan.items()} for scan in aligned])
    out = batched(model)(batch)
    assert type(out["image"]) is torch.Tensor
    assert same(out["image"], expected["image"])
    with pytest.raises(PlacementError, match="flipped"):
        batched(model)({**batch, "image": batch["image"].flip(2)})


def test_collated_patches_keep_their_places(scan, model):
    patches = mt.RandSpatialCropSamplesd(KEYS, 20, 3).set_random_state(0)(scan)
    out = batched(model, spatial_size=16, t_range=(0, 0))(list_data_collate([patches]))
    for patch, item in zip(patches, decollate_batch(out), strict=True):
        expected = mt.CenterSpatialCrop(16)(patch["image"])
        assert same(item["image"], expected)
        assert torch.allclose(item["image"].affine, expected.affine)


def test_numeric_ids_survive_collation():
    scans = [{**phantom(seed, (32, 32), 2.0), "id": seed} for seed in range(3)]
    model = GeodesicSubspace.fit(scans, id_key="id", progress=False)
    out = batched(model)(list_data_collate([mt.ScaleIntensityd("image")(scans[2])]))
    assert same(out["label"][0], deform(model=model)(scans[2])["label"])


def test_batch_and_its_items_are_inverted_alike(scans, model):
    transform = batched(model, prob=0.7, seed=1)
    out = transform(list_data_collate(scans))
    back = transform.inverse(out)
    for scan, item, whole in zip(scans, decollate_batch(out), decollate_batch(back), strict=True):
        assert same(transform.inverse(item)["label"], whole["label"])
        assert dice(whole["label"], scan["label"]) > 0.93


def test_input_is_left_as_it_was(scans, model):
    batch = list_data_collate([mt.Flipd(KEYS, 0)(scan) for scan in scans])
    before = values(batch["image"]).clone()
    batched(model, prob=0.5)(batch)
    assert same(batch["image"], before)
    assert [len(history) for history in batch["image"].applied_operations] == [1, 1, 1]


def test_labels_alone_and_no_keys(scans, model):
    batch = list_data_collate(scans)
    assert same(batched(model, "label")(batch)["label"], batched(model)(batch)["label"])
    assert batched(model, allow_missing_keys=True)({"note": 1}) == {"note": 1}


def test_one_volume_is_not_taken_for_a_batch_of_pictures(scan):
    with pytest.raises(ValueError, match="not a batch"):
        batched()(scan)


def test_batch_is_not_taken_for_one_image(scans, files_2d, load):
    for batch in (scans, [load(item) for item in files_2d[:2]]):
        with pytest.raises(ValueError, match=r"one scan|one image"):
            deform()(list_data_collate(batch))


def test_stacked_images_with_one_image_s_metadata_are_refused(scans, model):
    with pytest.raises(ValueError, match="list_data_collate"):
        batched(model)({key: torch.stack([scan[key] for scan in scans]) for key in KEYS})
