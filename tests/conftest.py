import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data_dir():
    if "GEOAUG_DATA" not in os.environ:
        pytest.skip("needs real scans: set GEOAUG_DATA to the folder of data sets")
    return Path(os.environ["GEOAUG_DATA"])
