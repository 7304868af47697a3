import json
import os
import shutil
from pathlib import Path

import pytest

from monai_geoaug import load_model


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("fit data", "data/split.json"),
        ("fit data", "data/images/b.png"),
        ("fit data", "data/imagesTs/c.png"),
        ("fit list.csv", "data/images/b.png"),
        ("fit list.json", "d_0001.png"),
        ("fit data --template d_0001.png", "d_0001.png"),
        ("preview random list.csv", "list.csv"),
        ("preview random data/images/a.png --label d_0001.png", "d_0001.png"),
        ("demo --data data", "data/images/b.png"),
    ],
)
def test_no_input_is_replaced(run, command, kept, link):
    for name in ("data/images/a.png", "data/images/b.png", "data/imagesTs/c.png", "d_0001.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("data/split.json").write_text(json.dumps({"test": ["b.png"]}))
    Path("list.json").write_text(json.dumps({"training": ["data/images/a.png"], "test": ["d.png"]}))
    Path("list.csv").write_text("image,split\ndata/images/a.png,train\ndata/images/b.png,test\n")
    link(kept, "out.png")
    assert "one of the inputs" in run(f"{command} -o out.png --overwrite", fails=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("preview random a.nii -n 101", "room for 100"),
        ("preview random a.nii -n 999999999", "--num-samples: 999999999 is above the limit"),
        ("fit a.nii -o model --evaluations 999999999", "--evaluations"),
        ("fit a.nii -o model --seed 99999999999", "--seed"),
        ("preview random " + " ".join(f"{n}.nii" for n in range(30)) + " --num-scans 99 -n 50", "30 scans with 50"),
    ],
)
def test_an_absurd_count_is_refused(run, line, cause):
    assert cause in run(line, fails=True)


def test_a_fold_is_held_out_of_the_fit_alone(run, files_2d):
    rows = [f"{item['image']},{n % 2}" for n, item in enumerate(files_2d[:4])]
    Path("list.csv").write_text("\n".join(["image,fold", *rows]))
    assert "--fold" in run("fit list.csv -o model", fails=True)
    run("fit list.csv -o model --fold 1 --evaluations 2 2")
    assert list(load_model("model").contains("list.csv")) == [True, False, True, False]
    assert "2 of the given scans" in run("info model list.csv")


def test_masks_among_a_shells_files_are_labels(run, files_2d):
    for name, key in (("a.nii.gz", "image"), ("a_seg.nii.gz", "label")):
        shutil.copy(files_2d[0][key], name)
    assert "1 deformed copy" in run("augment random a.nii.gz a_seg.nii.gz -o out")
    assert Path("out/labels/a_aug000.nii.gz").exists()
