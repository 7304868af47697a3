from pathlib import Path

import pytest
from monai.utils import set_determinism

from examples import gpu_cached_training

pytestmark = pytest.mark.slow


@pytest.fixture
def main():
    yield gpu_cached_training.main
    set_determinism(None)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_network_learns(main, files, device):
    folder = Path(files[0]["image"]).parents[1]
    losses = main(["--data", str(folder), "--scans", "3", "--epochs", "6", "--patch", "16", "--device", device])
    assert losses[-1] < 0.9 * losses[0]


def test_folder_without_scans_is_explained(main, tmp_path):
    with pytest.raises(SystemExit, match="images and labels"):
        main(["--data", str(tmp_path)])
