import pytest

from benchmarks.mgaug_modes import cohort
from monai_geoaug import MGAug, TrainingSettings


@pytest.fixture(scope="session")
def planted():
    return cohort(0)


@pytest.fixture(scope="session")
def three_modes(planted):
    return MGAug.fit(planted.images, progress=False)


@pytest.fixture(scope="session")
def quick():
    """The arguments of a short fit."""
    return {"training": TrainingSettings(steps=8), "progress": False}


@pytest.fixture(scope="session")
def classed(planted):
    """Class 0 has the first planted mode, and class 1 the other two."""
    return [{"image": image, "label": int(mode > 0)} for image, mode in zip(*planted, strict=True)]


@pytest.fixture(scope="session")
def by_class(classed, quick):
    return MGAug.fit(classed, class_key="label", **quick)
