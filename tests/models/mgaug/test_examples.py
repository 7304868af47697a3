import numpy as np
import pytest

from examples import mgaug_classification, mgaug_segmentation

pytestmark = pytest.mark.slow


def test_the_classification_example_scores_both_arms(tmp_path):
    rng, rows = np.random.default_rng(0), []
    y, x = np.mgrid[:28, :28] - 13.5
    for n in range(20):
        radius = np.hypot(x / rng.normal(7, 0.5), y / rng.normal(8, 0.5))
        rows.append([*(255 * np.exp(-20 * np.square(radius - 1) if n % 2 else -(radius**4))).ravel(), n % 2])
    np.savetxt(tmp_path / "shapes.csv", rows, "%d", ",")
    scores = mgaug_classification.main([str(tmp_path / "shapes.csv"), "--count", "4", "--steps", "55"])
    assert scores == {"frozen": 1, "joint": 1}


def test_the_segmentation_example_scores_both_arms():
    scores = mgaug_segmentation.main(["--size", "32", "32", "--unlabelled", "2", "--tested", "2", "--steps", "100"])
    assert min(scores["frozen"], scores["joint"]) > 0.6
    assert scores["frozen"] != scores["joint"]
