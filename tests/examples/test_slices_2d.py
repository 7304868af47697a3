import pytest

from examples import slices_2d
from monai_geoaug.io.phantoms import write_phantoms

pytestmark = pytest.mark.slow


def test_a_2d_network_learns_from_slices_of_a_3d_model(tmp_path):
    write_phantoms(tmp_path, 4, (32, 32, 12))
    losses = slices_2d.main([str(tmp_path), "--size", "32", "--epochs", "12"])
    assert losses[-1] < 0.8 * losses[0]
