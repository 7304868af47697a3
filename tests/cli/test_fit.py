import json
import os
from pathlib import Path

import pytest

from monai_geoaug import GeodesicSubspace, MGAug, RegistrationSettings, SobolevMetric, load_model


def test_options_reach_the_fit(run, files_2d):
    items = [{"scan": item["image"], "mask": item["label"], "case": n} for n, item in enumerate(files_2d[:3])]
    Path("list.json").write_text(json.dumps({"training": items}))
    run(
        "fit list.json -o new/model.safetensors --image-key scan --label-key mask --id-key case --strategy pairwise "
        "--lesion-labels 3 --similarity ssd --regularity 20 --evaluations 3 3 --seed 4 --channel 0"
    )
    expected = GeodesicSubspace.fit(
        items,
        image_key="scan",
        label_key="mask",
        id_key="case",
        strategy="pairwise",
        lesion_labels=[3],
        settings=RegistrationSettings(similarity="ssd", regularity=20.0, evaluations=(3, 3)),
        seed=4,
        channel=0,
        progress=False,
    )
    assert load_model("new/model.safetensors").fingerprint == expected.fingerprint
    assert files_2d[2]["image"] in run("info new/model.safetensors list.json")
    run("augment new/model.safetensors list.json -o out")
    assert len(list(Path("out/labels").iterdir())) == 3
    unseen = f"augment new/model.safetensors {files_2d[5]['image']} -o unseen"
    assert "references" in run(unseen, fails=True)
    assert "1 deformed copy" in run(f"{unseen} --references list.json")


def test_mgaug_goes_through_every_command(run, scans_2d):
    run(f"fit {scans_2d} -o model --method mgaug --num-modes 2 --steps 2 --evaluations 3 3")
    model = load_model("model")
    assert isinstance(model, MGAug)
    assert model.fitted.options.settings.metric == SobolevMetric()
    assert "Modes 2" in " ".join(run("info model").split())
    assert "Wrote" in run("preview model --sweep -n 2")
    assert "8 deformed copies" in run(f"augment model {scans_2d} -o out")


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("taken", "taken exists. Pass --overwrite"),
        (". --overwrite", "is a folder"),
        ("taken/model", "Cannot write in taken"),
        ("list.json --overwrite", "one of the inputs"),
    ],
)
def test_the_output_is_checked_before_the_work(run, files, monkeypatch, output, cause):
    Path("taken").write_text("mine")
    Path("list.json").write_text(json.dumps(files))
    monkeypatch.setattr(GeodesicSubspace, "fit", lambda *_, **__: pytest.fail("the fit began"))
    assert cause in run(f"fit list.json -o {output}", fails=True)
    assert Path("taken").read_text() == "mine"


def test_a_model_among_its_scans_can_be_replaced(run, files_2d, model_2d, monkeypatch):
    os.symlink(files_2d[0]["image"], "a.nii.gz")
    Path("model.safetensors").touch()
    monkeypatch.setattr(GeodesicSubspace, "fit", lambda *_, **__: model_2d)
    run("fit . -o model.safetensors --overwrite")
    assert load_model("model.safetensors").fingerprint == model_2d.fingerprint


def test_only_rank_zero_writes(run, scans, model, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr(GeodesicSubspace, "fit", lambda *_, **__: model)
    assert run(f"fit {scans} -o model") == ""
    assert not Path("model").exists()
