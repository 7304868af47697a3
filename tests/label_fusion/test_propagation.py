import os

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Orientationd, Spacingd
from PIL import Image

from monai_geoaug import RandGeodesicDeformd, propagate_labels, register
from monai_geoaug.io import read_image
from monai_geoaug.io.labels import numbered
from monai_geoaug.io.phantoms import phantom
from monai_geoaug.label_fusion import multi_atlas, voting

pytestmark = pytest.mark.slow

KEYS = ["image", "label"]


def dice(found, truth):
    found, truth = np.asarray(found), np.asarray(truth)
    return np.mean(
        [
            2 * ((found == c) & (truth == c)).sum() / ((found == c).sum() + (truth == c).sum())
            for c in np.unique(truth)[1:]
        ]
    )


def bare(items):
    return [{"image": item["image"]} for item in items]


def carried(labelled, others, output=None, **options):
    return propagate_labels([*labelled, *bare(others)], output, progress=False, **options)


@pytest.fixture(scope="module")
def pictures():
    return [phantom(seed, (56, 48), 1.5) for seed in range(5)]


def test_the_results_train_like_labelled_files(files, model, load, tmp_path):
    data = [files[0], {"image": files[1]["image"], "label": np.nan, "site": "a"}]
    (found,) = propagate_labels(data, tmp_path / "new", progress=False)
    assert found.keys() == {"image", "label", "site"}
    assert data[1]["label"] is np.nan
    sample, truth = load(found), load(files[1])["label"]
    assert torch.allclose(sample["label"].affine, sample["image"].affine)
    assert nibabel.load(found["label"]).get_data_dtype() == np.uint8
    assert dice(sample["label"], truth) > 0.85
    assert RandGeodesicDeformd(KEYS, model, 1)(sample)["label"].unique().tolist() == truth.unique().tolist()


def test_voting_beats_registration_alone_on_real_scans(real_files, load, tmp_path):
    scans = real_files("ixi-deep-brain")[:4]
    truth, source = load(scans[3])["label"], load(scans[0])
    warped = register(source["image"], scans[3]["image"])(source["label"], "label")
    one, three = (load(carried(scans[:n], scans[3:], tmp_path)[0])["label"] for n in (1, 3))
    assert dice(three, truth) > dice(one, truth) + 0.01 > dice(warped, truth) + 0.03
    assert dice(three, truth) > 0.9


def test_a_second_call_keeps_the_files_and_new_labels_make_new_ones(files_2d, tmp_path, monkeypatch):
    first = carried(files_2d[:2], files_2d[3:5], tmp_path)
    other = carried([files_2d[0], files_2d[2]], files_2d[3:5], tmp_path)
    assert len({item["label"] for item in first + other}) == len(list(tmp_path.glob("*.nii*"))) == 4
    monkeypatch.setattr(multi_atlas, "register_pair", None)
    assert carried(files_2d[:2], files_2d[3:5], tmp_path) == first
    assert carried(files_2d[:3], files_2d[4:5], tmp_path, max_sources=2) == first[1:]


def test_the_scans_may_differ_in_orientation_spacing_and_intensity(files, load):
    source, scan = load(files[0]), load(files[1])
    scan = Compose([Orientationd(KEYS, "PIL"), Spacingd(KEYS, (2, 2, 4.5), mode=["bilinear", "nearest"])])(scan)
    source["label"] = Orientationd("label", "LPS")(source)["label"]
    (found,) = carried([source], [{"image": scan["image"] * 0.01 - 5}])
    assert torch.equal(found["label"].affine, scan["image"].affine)
    assert dice(found["label"], scan["label"]) > 0.8


def test_tiles_do_not_change_the_votes(pictures, monkeypatch):
    whole = carried(pictures[:1], pictures[1:2])[0]["label"]
    monkeypatch.setitem(voting._TILE, 2, 7)
    assert torch.equal(carried(pictures[:1], pictures[1:2])[0]["label"], whole)


def test_what_lies_beyond_the_labelled_scan_is_background(pictures):
    cut = {key: MetaTensor(image.as_tensor()[:, :34], image.affine) for key, image in pictures[0].items()}
    assert cut["label"][0, -1].any()
    found = carried([cut], pictures[:1])[0]["label"]
    assert not found[:, 37:].any()
    assert dice(found[:, :32], pictures[0]["label"][:, :32]) > 0.95


@pytest.mark.parametrize(
    "encode",
    [
        lambda label: label.float() * 100 - 0.5 * (label > 0),
        lambda label: torch.cat([label == n for n in range(4)]).float(),
        lambda label: torch.cat([label > 0, label > 1, label == 3]),
    ],
    ids=["any values", "one-hot", "nested masks"],
)
def test_labels_keep_their_values_channels_and_dtype(pictures, encode):
    expected = encode(carried(pictures[:1], pictures[1:2])[0]["label"])
    found = carried([{**pictures[0], "label": encode(pictures[0]["label"])}], pictures[1:2])[0]["label"]
    assert found.dtype == expected.dtype
    assert (found == expected).float().mean() > 0.999


@pytest.mark.parametrize("seed", range(5))
def test_numbering_loses_nothing(seed):
    rng = np.random.default_rng(seed)
    labels = [rng.integers(-n, 2 + n, (1 + seed % 3, 9, 8)) for n in (1, 2)]
    labels[0][:, 0, 0] = 0
    palette, indices = numbered(labels, ["a", "b"])
    assert not palette[:, 0].any()
    assert all(np.array_equal(palette[:, index], label) for index, label in zip(indices, labels, strict=True))


def test_arrays_and_single_slices_get_labels_of_their_kind(pictures):
    arrays = [{key: image.numpy() for key, image in item.items()} for item in pictures[:2]]
    found = carried(arrays[:1], arrays[1:])[0]["label"]
    assert isinstance(found, np.ndarray)
    assert dice(found, arrays[1]["label"]) > 0.85
    slices = [{key: image[..., None] for key, image in item.items()} for item in pictures[:2]]
    assert dice(carried(slices[:1], slices[1:])[0]["label"], slices[1]["label"]) > 0.85


def test_pictures_get_pictures_in_the_same_colours(pictures, load, tmp_path):
    colours, items = np.array([[0, 0, 0], [128, 0, 0], [255, 0, 0], [0, 9, 200]], np.uint8), []
    for n, item in enumerate(pictures[:2]):
        items.append({key: str(tmp_path / f"{key}{n}.png") for key in KEYS})
        image = item["image"][0].numpy()
        Image.fromarray((255 * image / image.max()).astype(np.uint8)).save(items[n]["image"])
        Image.fromarray(colours[item["label"][0].numpy()]).save(items[n]["label"])
    (found,) = carried(items[:1], items[1:], tmp_path / "out")
    assert found["label"].endswith(".png")
    assert (load(found)["label"] == load(items[1])["label"]).all(0).float().mean() > 0.97


def test_a_written_label_lies_where_itk_puts_its_image(files, tmp_path):
    items = [{key: str(tmp_path / f"{key}{n}.nrrd") for key in KEYS} for n in range(2)]
    for item, original in zip(items, files, strict=False):
        for key in KEYS:
            SimpleITK.WriteImage(SimpleITK.DICOMOrient(SimpleITK.ReadImage(original[key]), "SAL"), item[key])
    (found,) = carried(items[:1], items[1:], tmp_path / "out")
    image, label = (SimpleITK.ReadImage(found[key]) for key in KEYS)
    assert found["label"].endswith(".nrrd")
    assert np.allclose(image.GetDirection() + image.GetOrigin(), label.GetDirection() + label.GetOrigin())
    assert dice(read_image(found["label"]), read_image(items[1]["label"])) > 0.85


def test_a_lesion_is_refused_before_anything_is_written(files_2d, load, tmp_path):
    scans = [phantom(seed, (96, 96)) for seed in range(2)]
    for scan, at in zip(scans, (20, 60), strict=True):
        scan["label"][:, at : at + 14, 40:54] = 9
    with pytest.raises(ValueError, match=r"do not carry over.*: 9 \(Dice 0.00\)"):
        carried(scans, files_2d[2:3], tmp_path)
    assert not os.listdir(tmp_path)
    assert len(carried(scans, [phantom(3, (96, 96))], min_dice=0)) == 1


@pytest.mark.parametrize("count", [1, 2])
def test_other_anatomy_is_left_out(real_files, load, count):
    scans = [load(item) for item in real_files("ixi-deep-brain")[: count + 2]]
    image = scans[-1]["image"]
    flipped = {"image": MetaTensor(image.as_tensor().flip(2), image.affine)}
    with pytest.warns(UserWarning, match=rf"1 of 3 unlabelled scans, such as data\[{count}\]"):
        found = carried(scans[:count], [flipped, *scans[count:]])
    assert [item["image"] is scan["image"] for item, scan in zip(found, scans[count:], strict=True)] == [True] * 2


def test_mistakes_are_named(files, pictures, tmp_path):
    with pytest.raises(ValueError, match="No scan has a 'label'"):
        carried([], files, tmp_path)
    with pytest.raises(ValueError, match="Pass output="):
        carried(files[:1], files[1:])
    with pytest.raises(ValueError, match=r"is 3D but .* is 2D"):
        carried(files[:1], pictures)
    with pytest.raises(ValueError, match="max_sources"):
        carried(pictures[:1], pictures, max_sources=0)
    with pytest.raises(ValueError, match="only background"):
        carried([{**pictures[0], "label": pictures[0]["label"] * 0}], pictures)
    with pytest.raises(ValueError, match="no segmentation"):
        carried([{"image": torch.rand(1, 80, 80), "label": torch.rand(1, 80, 80)}], pictures)
    with pytest.raises(ValueError, match="match no labelled scan"):
        carried(files[:1], [{"image": MetaTensor(torch.rand(1, 30, 34, 26), torch.diag(torch.tensor([3.0, 3, 3, 1])))}])
    with pytest.raises(NotADirectoryError, match="is a file"):
        carried(files[:1], files[1:], files[0]["image"])
    with pytest.warns(UserWarning, match="nothing to propagate"):
        assert carried(pictures, []) == []


def saved(path, values, affine, dtype=None):
    nibabel.save(nibabel.Nifti1Image(np.asarray(values), np.asarray(affine), dtype=dtype), path)
    return str(path)


def test_a_moved_scan_or_a_stricter_check_is_not_served_an_old_file(pictures, load, tmp_path):
    for height in (0, 50):
        affine = pictures[1]["image"].affine.numpy().copy()
        affine[2, 3] = height
        scan = [{"image": saved(tmp_path / "slice.nii", pictures[1]["image"][0, ..., None], affine)}]
        (found,) = carried(pictures[:1], scan, tmp_path, min_dice=0)
        assert load(found)["label"].affine[2, 3] == height
    assert carried(pictures[:1], scan, tmp_path) != [found]


def test_whole_numbers_that_a_files_scaling_left_inexact_are_one_class(pictures, tmp_path):
    sources = [
        {**item, "label": saved(tmp_path / f"{n}.nii", item["label"][0].double(), item["label"].affine, dtype)}
        for n, (item, dtype) in enumerate(zip(pictures, (np.int16, np.float32), strict=False))
    ]
    assert read_image(sources[0]["label"]).unique().tolist() != [0, 1, 2, 3]
    assert carried(sources, pictures[3:4])[0]["label"].unique().tolist() == [0, 1, 2, 3]


def test_a_class_beyond_one_scans_field_of_view_is_no_lesion():
    scans = [phantom(seed, (110, 110), 1.2) for seed in range(3)]
    cut = {key: MetaTensor(image.as_tensor()[..., 47:], image.affine) for key, image in scans[0].items()}
    assert 3 not in cut["label"]
    assert dice(carried([cut, scans[1]], scans[2:])[0]["label"], scans[2]["label"]) > 0.9


def test_a_file_for_each_mask_gives_a_file_for_each_mask(files_2d, load, tmp_path):
    label = load(files_2d[0])["label"]
    masks = [saved(tmp_path / f"{n}.nii", (label[0] == n).byte(), label.affine) for n in (1, 2, 3)]
    (found,) = carried([{**files_2d[0], "label": masks}], files_2d[1:2], tmp_path)
    truth = torch.cat([load(files_2d[1])["label"] == n for n in (1, 2, 3)])
    assert dice(load(found)["label"], truth) > 0.85


def test_a_repeated_scan_counts_once(pictures):
    once = carried(pictures[:2], pictures[2:3])[0]["label"]
    assert torch.equal(carried([*pictures[:1] * 3, pictures[1]], pictures[2:3], max_sources=2)[0]["label"], once)


def test_labels_on_a_coarser_grid_teach_no_shift(pictures):
    coarse = map(Spacingd("label", (3, 3), mode="nearest"), pictures[:4])
    found, truth = carried(coarse, pictures[4:])[0]["label"], pictures[4]["label"]
    assert np.abs(np.argwhere(found.numpy()).mean(0) - np.argwhere(truth.numpy()).mean(0)).max() < 0.2
