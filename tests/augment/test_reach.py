"""Default draws stay believable, on a cohort that is registered loosely and lies at any angle."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import believable
from monai_geoaug import GeodesicSubspace
from monai_geoaug.augment.reach import UNBOUNDED, reach_of
from monai_geoaug.geometry import affine
from monai_geoaug.geometry.grid import homogeneous

pytestmark = pytest.mark.slow


def lengths(model, **options):
    rng = np.random.RandomState(0)
    paths = [model.draw(model.member(0), rng, **options) for _ in range(100)]
    return np.array([path.t * float(path.direction.norm()) for path in paths])


def test_only_the_default_range_is_held_to_the_reach(model_2d):
    reach = lengths(model_2d, t_range=(0, 1.5)).max() / 3
    model = GeodesicSubspace(replace(model_2d.fitted, reaches=[[float(reach), UNBOUNDED]]))
    assert 0.9 * reach < lengths(model).max() <= reach
    assert lengths(model, blind=True).max() > 2 * reach
    assert lengths(model, t_range=(0, 1.5)).max() == pytest.approx(3 * reach)


def test_the_reach_ends_where_geodesics_begin_to_fold(model_2d):
    def reach(t):
        rng = np.random.RandomState(0)
        return reach_of([model_2d.draw(model_2d.member(n % 8), rng, (t, t)) for n in range(24)])

    assert reach(0.2) == UNBOUNDED
    assert 0 < reach(20) < lengths(model_2d, t_range=(20, 20)).mean() / 2


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize(("degrees", "kept"), [(15, 15), (32.5, 10), (50, 0), (180, 0)])
def test_a_large_turn_is_no_part_of_a_shape(dims, degrees, kept):
    def turn(angle):
        return affine.rotation(np.radians([angle]), dims)

    stretch = np.diag([1.2, 0.9, 1.1][:dims])
    log = affine.shape_log(homogeneous(turn(degrees) @ stretch))
    np.testing.assert_allclose(affine.exp(log), turn(kept) @ stretch, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*(registered poorly|cannot be placed)")
@pytest.mark.parametrize(("name", "count", "least_move"), [("hc18", 16, 0.04), ("acdc", 8, 0.07)])
def test_skulls_stay_oval_and_hearts_closed(real_files, tmp_path, name, count, least_move):
    scans = real_files(name)[:count]
    model = GeodesicSubspace.fit(scans, progress=False)
    _, moved, faulty, shortened = believable.measured(name, model, scans, 96, tmp_path / "sheet.png")
    assert moved > least_move
    assert float(faulty[:-1]) <= 3
    assert float(shortened[:-1]) <= 5
