import json
import shutil
from pathlib import Path

import pytest

from monai_geoaug.io import list_items


def test_flat_folder(tree, found):
    folder = tree("b.mhd", "b.raw", "a.nii.gz", "._a.nii.gz", ".c.nii", "notes.txt", "c.hdr", "c.img", "x/d.nii")
    assert found(folder) == [("a.nii.gz",), ("b.mhd",), ("c.hdr",)]


@pytest.mark.parametrize(("images", "labels"), [("images", "labels"), ("imagesTr", "labelsTr")])
def test_images_and_labels_pair_by_name(tree, found, images, labels):
    folder = tree(f"{images}/a.jpg", f"{images}/b.jpg", f"{labels}/b.png", f"{labels}/._b.png", "imagesTs/c.jpg")
    assert found(folder) == [(f"{images}/a.jpg",), (f"{images}/b.jpg", f"{labels}/b.png")]


def test_labels_that_match_no_image(tree, caplog):
    with pytest.raises(ValueError, match=r"b_seg\.nii, have no image"):
        list_items(tree("images/a.nii", "images/c.nii", "labels/b_seg.nii"))
    assert len(list_items(tree("labels/a.nii"))) == 2
    assert "b_seg.nii" in caplog.text


@pytest.mark.parametrize("description", [{"numTraining": 2}, {"training": ["./imagesTr/a.nii", "imagesTr/b.nii"]}])
def test_nnunet(tree, found, description):
    channels = [[f"imagesTr/{case}_000{n}.nii" for n in (0, 1)] for case in "ab"]
    folder = tree(*channels[0], *channels[1], "labelsTr/a.nii")
    (folder / "dataset.json").write_text(json.dumps(description))
    assert found(folder) == found(folder / "dataset.json") == [(channels[0], "labelsTr/a.nii"), (channels[1],)]
    (folder / channels[1][0]).unlink()
    with pytest.raises(ValueError, match=r"b has the channels \[1\]"):
        list_items(folder)


@pytest.mark.parametrize("labels", [(), ("labels/case_0000.nii", "labels/case_0001.nii")])
def test_numbered_cases_are_not_channels(tree, labels):
    assert len(list_items(tree("images/case_0000.nii", "images/case_0001.nii", *labels))) == 2


def test_dicom_folders(tmp_path, series, found):
    series("a"), series("b")
    assert found(tmp_path) == [("a",), ("b",)]
    assert found(tmp_path / "a") == [("a",)]
    (tmp_path / "films").mkdir()
    for name in "ab":
        shutil.copy(tmp_path / name / "IM0", tmp_path / "films" / f"{name}.dcm")
    assert found(tmp_path / "films") == [("films/a.dcm",), ("films/b.dcm",)]
    (tmp_path / "films/masks").mkdir()
    (tmp_path / "films/masks/b.png").touch()
    assert found(tmp_path / "films")[1] == ("films/b.dcm", "films/masks/b.png")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("bare", [False, True])
def test_datalists(tree, found, encoding, bare):
    folder = tree("x/é.nii", "x/b.nii", "y/é.nii")
    entries = [{"image": "./x/é.nii", "label": "y\\é.nii"}, {"image": ["x/b.nii"], "label": None}, "x/b.nii"]
    content = entries if bare else {"training": entries, "validation": ["v.nii"], "test": ["t.nii"]}
    (folder / "dataset.json").write_text(json.dumps(content, ensure_ascii=False), encoding)
    assert found(folder) == found(folder / "dataset.json") == [("x/é.nii", "y/é.nii"), (["x/b.nii"],), ("x/b.nii",)]


def test_a_datalist_keeps_classes_and_paths_from_the_working_folder(tree, monkeypatch):
    monkeypatch.chdir(tree("a.png", "lists/list.json"))
    entries = [{"image": "a.png", "label": "benign", "fold": 0}]
    Path("lists/list.json").write_text(json.dumps(entries))
    assert list_items("lists/list.json") == entries


@pytest.mark.parametrize(("content", "cause"), [('{"test": ["a.nii"]}', "lists no scans"), ("{", "Cannot read")])
def test_bad_datalists(tmp_path, content, cause):
    (tmp_path / "list.json").write_text(content)
    with pytest.raises(ValueError, match=cause):
        list_items(tmp_path / "list.json")


def test_nothing_to_list(tmp_path):
    with pytest.raises(ValueError, match="empty"):
        list_items([])
    with pytest.raises(ValueError, match="holds no scans"):
        list_items(tmp_path)
    with pytest.raises(FileNotFoundError, match="gone"):
        list_items(tmp_path / "gone")
    with pytest.raises(ValueError, match=r"data\[0\] has no 'image'.*image_key"):
        list_items([{"img": "a.nii"}])
    with pytest.raises(TypeError, match="list of scans"):
        list_items({"image": "a.nii"})
