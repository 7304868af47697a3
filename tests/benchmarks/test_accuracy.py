import json
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.networks.layers import GaussianFilter

from benchmarks.accuracy import baselines, cohorts, report, runs, store, study
from benchmarks.accuracy.__main__ import main
from benchmarks.accuracy.cohorts import Cohort, DataSet
from benchmarks.accuracy.study import HIPPOCAMPUS, Cell
from monai_geoaug.geometry import Grid
from monai_geoaug.io.phantoms import write_phantoms

pytestmark = pytest.mark.slow


@pytest.fixture
def small_study(tmp_path, monkeypatch):
    """Phantoms in place of the hippocampi, and two steps a network."""
    folder = tmp_path / HIPPOCAMPUS
    names = [item["image"].rsplit("/", 1)[1] for item in write_phantoms(folder, 7, (16, 20, 16), 4.0)]
    (folder / "split.json").write_text(json.dumps({"train": names[:6], "test": names[6:]}))
    monkeypatch.setenv("GEOAUG_DATA", str(tmp_path))
    monkeypatch.setattr(store, "FOLDER", tmp_path / "runs")
    monkeypatch.setitem(cohorts.DATA, HIPPOCAMPUS, DataSet(4, 4.0, (16, 20, 16), patches=False, steps=2))
    threads = torch.get_num_threads()
    yield tmp_path
    torch.set_num_threads(threads)
    runs._atlas.cache_clear()


def test_a_second_run_trains_nothing_and_reports_the_same(small_study, monkeypatch):
    arguments = ["--data", HIPPOCAMPUS, "--labels", "1", "--arms", "elastic", "appearance", "--seeds", "1"]
    main(arguments)
    table = (store.FOLDER / "accuracy.md").read_text(encoding="utf-8")
    assert "| Real appearance, geodesic views | 1 |" in table
    monkeypatch.setattr(runs, "train", None)
    main(arguments)
    assert (store.FOLDER / "accuracy.md").read_text(encoding="utf-8") == table
    assert (store.FOLDER / "accuracy.png").stat().st_size


def test_a_fit_gets_only_training_scans_and_only_the_chosen_labels(small_study):
    cohort = Cohort(HIPPOCAMPUS, 2, 1)
    assert sorted(item["label"] for item in cohort.mixed() if "label" in item) == sorted(
        item["label"] for item in cohort.labelled()
    )
    assert [len(cohort.labelled()), len(cohort.mixed()), len(cohort.mixed(1))] == [2, 6, 3]
    assert not any("phantom_006" in item["image"] for item in cohort.mixed())


def test_propagated_labels_owe_nothing_to_the_unlabelled_scans_own(small_study):
    cohort = Cohort(HIPPOCAMPUS, 1, 0)
    for item in cohort.unlabelled():
        Path(item["image"].replace("/images/", "/labels/")).unlink()
    scans = runs.Run(cohort, runs.Arm("affine", propagated=0.5))._scans()
    assert len(scans) == 10
    assert len({scan["image"].meta["filename_or_obj"] for scan in scans}) == 6


def test_the_elastic_field_is_monais():
    grid = Grid((12, 14, 10), np.eye(4))
    field = baselines.elastic((2, 2), (30, 30))(grid, np.random.RandomState(0))
    noise = torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, (1, 3, *grid.shape))).float()
    assert torch.allclose(field, 30 * GaussianFilter(3, 2.0, 3.0)(noise)[0], atol=1e-4)


def test_differences_are_paired_by_seed():
    results = {
        Cell(HIPPOCAMPUS, 5, "affine"): [70, 80],
        Cell(HIPPOCAMPUS, 5, "elastic"): [71, 81],
        Cell(HIPPOCAMPUS, 5, "atlas"): [73, 83],
        Cell(HIPPOCAMPUS, 5, "random"): [72],
        study.upper_bound(HIPPOCAMPUS): [84, 84],
    }
    assert "| Atlas subspace | 2 | 78.00 ± 7.07 | +2.00 ± 0.00 | 25% |" in report.tables(results)
    assert "| Random geodesics | 1 | 72.00 | +1.00 | 8% |" in report.tables(results)


def test_tuning_scores_only_scans_that_are_neither_fitted_nor_for_testing(small_study, monkeypatch):
    split = small_study / HIPPOCAMPUS / "split.json"
    names = json.loads(split.read_text())
    split.write_text(json.dumps({**names, "train": names["train"][:5], "validation": names["train"][5:]}))
    monkeypatch.setitem(cohorts._TUNING_SCANS, HIPPOCAMPUS, 3)
    cohort = Cohort(HIPPOCAMPUS, 2, 0, tuning=True)
    fitted, scored = ({item["image"][-10:-7] for item in items} for items in (cohort.mixed(), cohort.scored()))
    assert (fitted, scored) == ({"000", "001", "002"}, {"003", "004", "005"})
