import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import CacheDataset, Dataset, MetaTensor, PersistentDataset, get_track_meta, set_track_meta
from torch.utils.data import Subset

from monai_geoaug.geometry import Grid
from monai_geoaug.io import Cohort, read_image
from monai_geoaug.io.fingerprints import of_id, of_path, of_voxels

KEYS = ["image", "label"]


@pytest.fixture
def items(nifti):
    return [{"image": nifti(f"image{n}.nii"), "label": nifti(f"label{n}.nii")} for n in range(3)]


def steps():
    return [mt.LoadImaged(KEYS), mt.EnsureChannelFirstd(KEYS), mt.Spacingd(KEYS, 2.0, mode=["bilinear", "nearest"])]


def assert_preprocessed(scan, item):
    expected = mt.Compose(steps())(item)
    assert torch.equal(scan.image, expected["image"].as_tensor())
    assert scan.grid.matches(Grid.of(expected["image"]))
    if scan.label is not None:
        np.testing.assert_array_equal(scan.label, expected["label"].numpy()[0])


def test_entries_may_be_mixed(items, noise):
    paths = [item["image"] for item in items]
    cohort = Cohort([items[0], Path(paths[1]), {"image": paths}, read_image(paths[2]), noise(1, 4, 5, 6)])
    scans = list(pickle.loads(pickle.dumps(cohort)))
    assert [scan.name for scan in scans] == [paths[0], paths[1], paths[0], "data[3]", "data[4]"]
    assert [scan.label is not None for scan in scans] == [True, False, False, False, False]
    assert [len(scan.image) for scan in scans] == [1, 1, 3, 1, 1]
    assert [cohort.file_fingerprint(n) for n in range(5)] == [*map(of_path, (paths[0], paths[1], paths[0])), None, None]


@pytest.mark.parametrize("start", [0, 1, 2])
def test_a_transform_may_or_may_not_load(items, start):
    transform = mt.Compose(steps()[start:])
    cohort = Cohort([items[0], items[1]["image"]], transform=transform)
    assert_preprocessed(cohort[0], items[0])
    assert_preprocessed(cohort[1], items[1])
    assert (cohort[0].label is None, cohort[1].label is None) == (False, True)
    assert not any(step.allow_missing_keys for step in transform.transforms)


@pytest.mark.parametrize("start", [0, 1, 2])
def test_an_array_transform_leaves_the_label_on_its_own_grid(items, start):
    scan = Cohort(items, transform=[mt.LoadImage(), mt.EnsureChannelFirst(), mt.Spacing(2.0)][start:])[0]
    np.testing.assert_allclose(scan.grid.spacing, 2, atol=1e-5)
    assert scan.label.shape == scan.label_grid.shape == (9, 8, 7)


def test_a_function_takes_what_the_list_holds(items):
    negated = -read_image(items[0]["image"]).as_tensor().float()
    assert torch.equal(Cohort([items[0]["image"]], transform=lambda image: -image)[0].image, negated)
    assert torch.equal(Cohort(items, transform=lambda item: {"image": -item["image"]})[0].image, negated)


def test_a_transform_may_assemble_the_image(items):
    transform = [*steps()[:2], mt.ConcatItemsd(KEYS, "both")]
    cohort = Cohort(items, transform=transform, image_key="both", label_key="seg")
    assert len(cohort[0].image) == 2
    assert of_path(items[0]["image"]) in cohort.fingerprints(0, cohort[0])


@pytest.mark.parametrize("kind", ["plain", "cache", "persistent", "stacked"])
def test_datasets_stop_before_the_first_random_transform(tmp_path, items, caplog, kind):
    load, channel, spacing = steps()
    rest = mt.Compose([spacing, mt.RandSpatialCropd(KEYS, 3), mt.ScaleIntensityd("image")])
    transform = mt.Compose([load, channel, rest])
    dataset = {
        "plain": lambda: Dataset(items, transform),
        "cache": lambda: CacheDataset(items, transform, progress=False),
        "persistent": lambda: PersistentDataset(items, transform, tmp_path / "cache"),
        "stacked": lambda: Dataset(Dataset(items, [load, channel]), rest),
    }[kind]()
    state = pickle.dumps(rest.transforms[1].R)
    cohort = Cohort(Subset(Subset(dataset, [2, 1]), torch.tensor([0])))
    assert len(cohort) == 1
    assert_preprocessed(cohort[0], items[2])
    assert "Spacingd. Left out: RandSpatialCropd, ScaleIntensityd" in caplog.text
    assert pickle.dumps(rest.transforms[1].R) == state


def test_a_random_choice_is_random(items):
    assert_preprocessed(Cohort(items, transform=[*steps(), mt.OneOf([mt.Flipd(KEYS)])])[0], items[0])


def test_geometry_survives_with_metadata_switched_off(items):
    set_track_meta(False)
    try:
        scans = Cohort(items, transform=steps())[0], Cohort(items, transform=steps()[1:])[0]
        assert not get_track_meta()
    finally:
        set_track_meta(True)
    for scan in scans:
        assert_preprocessed(scan, items[0])


def test_images_in_memory_are_left_unchanged_and_recognised_once_preprocessed(noise):
    image, transform = MetaTensor(noise(2, 5, 6, dtype="float32")), mt.NormalizeIntensity(channel_wise=True)
    before = image.clone()
    cohort = Cohort([image], transform=transform)
    identities = cohort.fingerprints(0, cohort[0])
    assert torch.equal(image, before)
    assert identities[:-1] == [of_voxels(before), of_voxels(transform(image))]


def test_failures_under_a_transform_name_the_scan(items, series):
    with pytest.raises(ValueError, match=r"failed on .*image0\.nii.*Key `mask`"):
        Cohort(items, transform=mt.ScaleIntensityd("mask"))[0]
    folder = series("ct")
    (folder / "IM2").unlink()
    with pytest.raises(ValueError, match=r"ct: .*missing"):
        Cohort([folder], transform=steps())[0]


def test_a_missing_file_is_found_before_any_is_read(items):
    Path(items[2]["label"]).unlink()
    with pytest.raises(FileNotFoundError, match="label2"):
        Cohort(items)


@pytest.mark.parametrize("label", [3, 3.0, np.int64(3), torch.tensor(3), np.array([3]), "3"])
def test_a_scalar_label_is_a_class(items, label):
    data = [{"image": items[0]["image"], "label": label}]
    with pytest.raises(ValueError, match="class_key='label'"):
        Cohort(data)
    cohort = Cohort(data, class_key="label", transform=steps()[2:])
    assert (cohort.groups[0], cohort[0].group, cohort[0].label) == ("3", "3", None)
    assert "label" in data[0]


def test_ids(items):
    data = [item | {"id": n} for n, item in enumerate(items)]
    cohort = Cohort(data, id_key="id")
    assert of_id(torch.tensor(0)) in cohort.fingerprints(0, cohort[0])
    with pytest.raises(ValueError, match=r"image0\.nii and .*image1\.nii have the same 'id'"):
        Cohort([data[0], data[1] | {"id": 0.0}], id_key="id")
    with pytest.raises(ValueError, match=r"data\[1\] has no 'id'"):
        Cohort([data[0], items[1]], id_key="id")
