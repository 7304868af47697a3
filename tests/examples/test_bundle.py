from pathlib import Path

import nibabel
import numpy as np
import pytest
from monai.bundle import ConfigParser

pytestmark = pytest.mark.slow


def test_the_bundle_fits_trains_and_saves_a_mask(files, tmp_path):
    parser = ConfigParser()
    parser.read_config(Path(__file__).parents[2] / "examples" / "bundle.json")
    parser.update(
        {"data_dir": str(Path(files[0]["image"]).parents[1]), "output_dir": str(tmp_path), "epochs": 12, "views": 2}
    )
    parser.get_parsed_content("run")
    found, truth = nibabel.load(next(tmp_path.iterdir())), nibabel.load(files[-1]["label"])
    np.testing.assert_allclose(found.affine, truth.affine, atol=1e-4)
    assert (found.get_fdata()[truth.get_fdata() > 0] > 0).mean() > 0.3
    assert (found.get_fdata() == truth.get_fdata()).mean() > 0.9
