import json
import os
from pathlib import Path

import pytest
import torch
from monai.data import set_track_meta
from monai.transforms import Compose, EnsureChannelFirstd, LoadImaged

from monai_geoaug import GeodesicSubspace, MGAug, RandomGeodesics
from monai_geoaug.io.phantoms import write_phantoms

KEYS = ["image", "label"]
SHAPE = (30, 34, 26)

# Sums round by the thread count, and tests compare fits with those of one-thread workers.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_ignore_collect(collection_path, config):
    """``-m cuda`` imports only files with such tests, since others need readers that a GPU machine may lack."""
    if config.option.markexpr != "cuda":
        return None
    sources = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    return not any(path.suffix == ".py" and b"mark.cuda" in path.read_bytes() for path in sources) or None


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA card")


@pytest.fixture(autouse=True)
def _seeded_and_metadata_back_on():
    torch.manual_seed(0)
    yield
    set_track_meta(True)


@pytest.fixture(scope="session")
def data_dir():
    if "GEOAUG_DATA" not in os.environ:
        pytest.skip("needs real scans: set GEOAUG_DATA to the folder of data sets")
    return Path(os.environ["GEOAUG_DATA"])


@pytest.fixture(scope="session")
def real_files(data_dir):
    """The data list of one split of a real data set."""

    def listed(name, split="train"):
        names = json.loads((data_dir / name / "split.json").read_text())[split]
        return [{key: str(data_dir / name / f"{key}s" / file) for key in KEYS} for file in names]

    return listed


@pytest.fixture(scope="session")
def load():
    return Compose([LoadImaged(KEYS, allow_missing_keys=True), EnsureChannelFirstd(KEYS, allow_missing_keys=True)])


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Six labelled 3D phantoms, on which ``model`` and ``pairwise_model`` are fitted."""
    return write_phantoms(tmp_path_factory.mktemp("cohort"), 6, SHAPE, 3.0)


@pytest.fixture(scope="session")
def unseen_files(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("unseen"), 2, SHAPE, 3.0, first_seed=100)


@pytest.fixture(scope="session")
def files_2d(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("cohort_2d"), 8, (56, 48), 1.5)


@pytest.fixture(scope="session")
def model(files):
    return GeodesicSubspace.fit(files, progress=False)


@pytest.fixture(scope="session")
def pairwise_model(files):
    return GeodesicSubspace.fit(files[:4], strategy="pairwise", progress=False)


@pytest.fixture(scope="session")
def model_2d(files_2d):
    return GeodesicSubspace.fit(files_2d, progress=False)


@pytest.fixture(scope="session")
def hippocampus_model(real_files):
    return GeodesicSubspace.fit(real_files("hippocampus")[:12], progress=False)


@pytest.fixture(scope="session")
def mgaug_model(files):
    return MGAug.fit(files, progress=False)


@pytest.fixture(scope="session")
def random_model():
    return RandomGeodesics()


@pytest.fixture(scope="session", params=["random_model", "model", "pairwise_model", "mgaug_model"])
def any_model(request):
    """Each kind of model in turn. All that are fitted know ``files[:4]``."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def scan(files, load):
    """The first phantom, loaded afresh."""
    return load(files[0])
