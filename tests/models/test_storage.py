import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from monai_geoaug import (
    GeodesicAlignd,
    GeodesicSubspace,
    RandGeodesicDeformd,
    RegistrationSettings,
    ShapeStatistics,
    load_model,
)
from monai_geoaug.io import storage
from monai_geoaug.io.phantoms import phantom
from monai_geoaug.models import loading


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "liver.safetensors")
    return tmp_path / "liver.safetensors"


def test_a_file_holds_no_name_and_may_be_replaced_once_loaded(saved, model, files):
    assert b"phantom" not in saved.read_bytes()
    assert b"signatures" not in saved.read_bytes()
    assert os.stat(saved).st_mode & 0o044
    assert list(saved.parent.iterdir()) == [saved]
    loaded = load_model(saved)
    saved.write_bytes(b"")
    assert storage.checksum(loaded.kind, loaded.state())[:16] == loaded.fingerprint == model.fingerprint
    assert loaded.contains(files) == [True] * len(files)


def test_saving_in_the_home_folder_makes_nothing_elsewhere(random_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    random_model.save("~/models/random.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["models"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b'seed\\": 0', b'seed\\": 1'), "checksum"),
        (lambda data: data.replace(b'format_version\\": 2', b'format_version\\": 9'), "Upgrade"),
        (lambda data: safetensors.torch.save({"weight": torch.ones(2)}), "not a monai_geoaug model"),
    ],
)
def test_damage_is_named(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=rf"liver\.safetensors.*{message}"):
        load_model(saved)


def test_a_header_that_claims_a_huge_size_is_refused(saved, model):
    config, tensors = model.state()
    config["templates"][0]["lattice"] = [4000] * 3
    storage.write(saved, model.kind, storage.State(config, tensors))
    with pytest.raises(ValueError, match=r"liver\.safetensors.*claims a lattice"):
        load_model(saved)
    header = json.dumps(
        {"template.0": {"dtype": "F32", "shape": [8192] * 3, "data_offsets": [0, 4 * 8192**3]}}
    ).encode()
    saved.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match=r"liver\.safetensors is truncated"):
        load_model(saved)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(FileNotFoundError, match=r"brain-t2.*'brain-t1', 'hippocampus-mri'"):
        load_model("brain-t2")


@pytest.mark.parametrize("name", ["brain-t1", "hippocampus-mri"])
def test_pretrained_models_are_small_anonymous_and_credited(name):
    model, folder = load_model(name), Path(loading.__file__).parent / "pretrained"
    assert (folder / f"{name}.safetensors").stat().st_size < 5e6
    assert model.fitted.identities == model.fitted.label_identities == []
    assert not any(len(rows) for rows in model.fitted.scans if rows is not None)
    assert model.components <= model.cohort_size / 2
    assert "CC BY-SA" in model.card["licence"]
    assert (folder / f"{name}.md").read_text().split("## Cases seen")[1].count(",") == model.cohort_size - 1


def test_statistics_draw_targets_about_as_varied_as_the_cohorts_own():
    cohort = [phantom(seed, (40, 40))["image"] for seed in range(20)]
    subspace, spreads = GeodesicSubspace.fit(cohort, progress=False), []
    for model in (subspace, ShapeStatistics.of(subspace)):
        item, rng = GeodesicAlignd("image", model)({"image": cohort[0]}), np.random.RandomState(0)
        assert not torch.equal(RandGeodesicDeformd("image", model, prob=1)(item)["image"], cohort[0])
        draws = [
            model.sample(cohort[0], rng, tie=item["geodesic_tie"], t_range=(1, 1)).displacement() for _ in range(150)
        ]
        spreads.append(float(torch.stack(draws).std(0).mean()))
    assert spreads[1] == pytest.approx(spreads[0], rel=0.2)
    with pytest.raises(ValueError, match="half the number of scans"):
        ShapeStatistics.of(subspace, 19)


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parent.glob("released/*/*.safetensors")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_file_of_a_released_format_opens_whole(path):
    """These files were fitted on phantoms, among them ``scan.nii.gz``. They are never written again."""
    model, scan = load_model(path), path.with_name("scan.nii.gz")
    assert storage.checksum(model.kind, model.state()) == storage.read(path)[2]
    assert model.tie(scan).index == (-1 if path.stem in ("random", "statistics") else 0)
    assert model.sample(scan, np.random.RandomState(0), t_range=(1, 1)).displacement().abs().max() > 1


def test_statistics_of_a_pairwise_model_open(tmp_path):
    scans = [phantom(seed, (28, 24)) for seed in range(10)]
    settings = RegistrationSettings(evaluations=(2, 2))
    shared = ShapeStatistics.of(GeodesicSubspace.fit(scans, strategy="pairwise", settings=settings, progress=False))
    shared.save(tmp_path / "shared.safetensors")
    assert load_model(tmp_path / "shared.safetensors").fingerprint == shared.fingerprint
