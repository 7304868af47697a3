import json

import pytest
import torch
from monai.data import Dataset

from monai_geoaug.io import list_items
from monai_geoaug.io.listing.discovery import ignore_label


def images(data, **options):
    return [item["image"] for item in list_items(data, **options)]


@pytest.mark.parametrize("spell", [int, float, str])
def test_a_list_with_folds_needs_to_be_told_which_to_hold_out(spell):
    entries = [{"image": f"{n}.nii", "fold": spell(n % 3)} for n in range(5)]
    with pytest.raises(ValueError, match=r"folds 0, 1, 2\. Pass fold="):
        list_items(entries)
    with pytest.raises(ValueError, match="fold=3 would hold nothing out"):
        list_items(entries, fold=3)
    assert images(entries, fold=0) == ["1.nii", "2.nii", "4.nii"]
    assert images(torch.utils.data.Subset(Dataset(entries), [0, 4]), fold=0) == ["4.nii"]
    assert list_items(entries, fold="all") == entries


def test_the_ignore_label_of_nnunet(tmp_path):
    assert ignore_label(tmp_path) is None
    assert ignore_label([{"image": "a.nii"}]) is None
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "liver": 1, "ignore": 2}}))
    assert ignore_label(tmp_path) == ignore_label(tmp_path / "dataset.json") == 2


def test_all_folds_are_not_the_test_scans(tree, found):
    rows = [{"image": "a.nii", "fold": 0}, {"image": "b.nii", "fold": 1}, {"image": "c.nii", "subset": "test"}]
    path = tree("a.nii", "b.nii", "c.nii", "d.nii") / "list.json"
    path.write_text(json.dumps({"training": [*rows, "d.nii"], "testing": [{"image": "./d.nii"}]}))
    assert found(path, fold="all") == [("a.nii",), ("b.nii",)]
    assert images(rows, fold=1) == ["a.nii"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("split.json", {"train": ["p1_ed.nii", "p1_es.nii"], "validation": ["p2_ed.nii"], "test": ["p2_es"]}),
        ("splits.json", {"val_files": ["p2"]}),
        ("dataset.json", {"valid": [{"image": "imagesTr/p2_ed.nii"}], "Testing": ["./imagesTr/p2_es.nii"]}),
        ("dataset.json", {"train": [f"imagesTr/{case}.nii" for case in ("p1_ed", "p1_es", "p21_ed")]}),
    ],
)
def test_a_folder_leaves_out_what_its_lists_hold_out(tree, found, name, content):
    scans = [f"imagesTr/{case}_0000.nii" for case in ("p1_ed", "p1_es", "p21_ed", "p2_ed", "p2_es")]
    (tree(*scans) / name).write_text(json.dumps(content))
    assert found(tree()) == [(scan,) for scan in scans[:3]]


def test_a_test_scan_may_have_the_name_of_a_training_scan(tree, found):
    (tree("imagesTr/a.nii", "imagesTs/a.nii") / "dataset.json").write_text(json.dumps({"test": ["imagesTs/a.nii"]}))
    assert found(tree()) == [("imagesTr/a.nii",)]


def test_a_split_that_names_no_scan_is_refused(tree):
    (tree("images/a.nii", "images/b.nii") / "split.json").write_text(json.dumps({"train": [0], "test": [1]}))
    with pytest.raises(ValueError, match="names none of the scans"):
        list_items(tree())


@pytest.mark.parametrize("splits", ["nnUNet_preprocessed/Data001/splits_final.json", "nnUNet_raw/Data001/splits.json"])
def test_the_folds_of_nnunet(tree, found, splits):
    raw = "nnUNet_raw/Data001"
    scans = [f"{raw}/imagesTr/case_{n}_0000.nii" for n in range(3)]
    folds = [{"train": ["case_1", "case_2"], "val": ["case_0"]}, {"train": ["case_0"], "val": ["case_1"]}]
    (tree(*scans, splits) / splits).write_text(json.dumps(folds))
    with pytest.raises(ValueError, match=r"\.json has the folds 0, 1"):
        list_items(tree() / raw)
    assert [found(tree() / raw, fold=fold) for fold in (0, 1)] == [[(scans[1],), (scans[2],)], [(scans[0],)]]
    assert len(found(tree() / raw, fold="all")) == 3


@pytest.mark.parametrize("place", [".", "splits", "ImageSets/Segmentation"])
@pytest.mark.parametrize("line", ["{}", "{}.png 3", "images/{0}.png labels/{0}.png"])
def test_lists_in_text_files(tree, found, place, line):
    folder = tree("images/a.png", "images/b.png", "images/c.png", f"{place}/trainval.txt")
    for name, case in (("train", "a"), ("val_list", "b"), ("test", "c")):
        (folder / place / f"{name}.txt").write_text(line.format(case) + "\r\n\n")
    assert found(folder) == [("images/a.png",)]


@pytest.mark.parametrize(
    ("key", "kept", "held_out"), [("Usage", "Training", "Val"), ("is_valid", False, True), ("is_train", "1", "0")]
)
def test_other_ways_to_mark_a_row(key, kept, held_out):
    assert images([{"image": "a.nii", key: kept}, {"image": "b.nii", key: held_out}]) == ["a.nii"]


@pytest.mark.parametrize("names", [("train_1.nii", "val_1.nii"), ("trainA/a.nii", "testA/b.nii")])
def test_names_that_hold_a_scan_out(tree, found, names):
    assert len(found(tree(names[1], "other/b.nii" if "/" in names[1] else "b.nii"))) == 2
    assert (names[1],) not in found(tree(names[0]))
