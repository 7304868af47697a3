import re

import numpy as np
import pytest
import torch

from monai_geoaug import GeodesicSubspace, load_model
from monai_geoaug.io.phantoms import phantom
from monai_geoaug.report import summarise


def rows(text):
    return [line.split() for line in text.splitlines() if re.match(r" *\d+ +-?\d\.\d\d ", line)]


def test_scans_are_named_in_any_order(model, files, unseen_files):
    text = summarise(model, [unseen_files[0], *files[::-1]])
    assert "6 scans, 6 labelled" in text
    assert [row[-1] for row in rows(text)] == [item["image"] for item in files]
    assert f"such as {unseen_files[0]['image']}, were not in the fit" in text
    assert "No outliers" in text
    assert "phantom" not in summarise(model)


def test_lengths_are_in_millimetres(model, files):
    text, rng = summarise(model), np.random.RandomState(1)
    draws = [model.sample(item["image"], rng).displacement().norm(dim=0).mean() for item in files * 4]
    assert float(re.search(r"mean ([\d.]+),.* mm", text)[1]) == pytest.approx(np.mean(draws), rel=0.4)
    cell = torch.tensor(model.fitted.atlases[0].space.lattice.spacing).view(3, 1, 1, 1)
    distances = (model.fitted.scans.maps[:, 0] * cell).norm(dim=1).flatten(1).mean(1)
    assert [float(row[2]) for row in rows(text)] == pytest.approx(distances.tolist(), rel=0.15, abs=0.06)


def test_an_outlier_is_flagged_and_a_scan_beyond_max_scans_is_not():
    images = [phantom(seed, (40, 40))["image"].as_tensor() for seed in range(7)]
    images.insert(2, torch.rand(1, 40, 40, generator=torch.Generator().manual_seed(0)))
    with pytest.warns(UserWarning, match="registered poorly"):
        model = GeodesicSubspace.fit(images, max_scans=5, progress=False)
    text = summarise(model)
    assert [row[0] for row in rows(text) if "OUTLIER" in row] == ["2"]
    assert "pixels" in text
    assert " mm" not in text


def test_pairwise_and_random_models(pairwise_model):
    text = summarise(pairwise_model)
    assert "pairwise strategy" in text
    assert len(rows(text)) == 4
    assert "3.0% of a scan's size" in summarise(None)


@pytest.mark.parametrize("name", ["brain-t1", "hippocampus-mri"])
def test_a_pretrained_model_shows_its_card(name):
    model, text = load_model(name), " ".join(summarise(name).split())
    assert f"{model.cohort_size} scans" in text
    assert "Displacement" in text
    assert all(" ".join(entry.split()) in text for entry in model.card.values())
