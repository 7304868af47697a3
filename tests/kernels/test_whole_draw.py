import numpy as np
import pytest
import torch

from monai_geoaug.geometry import GaussianMetric, Grid, ShapeSpace
from monai_geoaug.geometry.grid import homogeneous
from monai_geoaug.kernels import cpu, plain


def drawn(lattice, speed):
    grid = Grid.from_affine(lattice, np.eye(4))
    space = ShapeSpace(grid, GaussianMetric(), grid.size)
    momentum = torch.randn(1, *space.momentum_shape) * space.root_gain(torch.ones(1))
    return space, momentum[0] * speed / space.velocity(momentum).abs().max()


@pytest.mark.parametrize("lattice", [(13, 18, 7), (4, 4, 4), (5, 6, 35), (16, 16, 16), (27, 33), (6, 16)])
@pytest.mark.parametrize("finer", [1, 2])
def test_a_draw_in_one_piece_is_that_of_its_plain_parts(lattice, finer):
    (space, momentum), dims = drawn(lattice, 0.05), len(lattice)
    to_lattice, shape = homogeneous(np.eye(dims) * 0.7 + 0.1 * np.tri(dims), -0.4), (9, 11, 17)[:dims]
    for maps in None, 0.02 * torch.randn(2, dims, *lattice):
        tuned = space.shoot_onto(momentum, maps, to_lattice, shape, finer)
        true = space.shoot_onto(momentum.double(), maps, to_lattice, shape, finer)
        torch.testing.assert_close(tuned.double(), true, atol=2e-5, rtol=0)


def test_a_draw_that_folds_is_withheld_and_leaves_nothing_behind():
    space, momentum = drawn((9, 10, 11), 0.05)
    onto = np.eye(4), (9, 10, 11)
    before = space.shoot_onto(momentum, None, *onto)
    assert space.shoot_onto(momentum, 2 * torch.randn(2, 3, 9, 10, 11), *onto) is None
    assert space.shoot_onto(momentum * torch.nan, None, *onto) is None
    assert torch.equal(space.shoot_onto(momentum, None, *onto), before)


@pytest.mark.parametrize("lattice", [(3, 4, 15), (2, 1, 3), (1, 3, 4), (3, 17)])
@pytest.mark.parametrize("shift", [0.97, 0.99, -0.99, torch.inf])
def test_the_fold_check_sees_every_point(lattice, shift):
    for at in np.ndindex(len(lattice), *lattice):
        field = torch.zeros(len(lattice), *lattice)
        field[at] = shift
        squeezes = 0 <= at[1 + at[0]] + np.sign(shift) < lattice[at[0]]
        assert bool(cpu.folds(field)) == (shift == torch.inf or (abs(shift) > 0.98 and squeezes))


@pytest.mark.parametrize("lattice", [(2, 2, 2), (3, 2, 4), (3, 3)])
def test_the_fold_check_draws_the_line_where_the_plain_one_does(lattice):
    fields = [0.3 * torch.randn(len(lattice), *lattice) for _ in range(150)]
    verdicts = [bool(cpu.folds(field)) for field in fields]
    assert verdicts == [bool(plain.folds(field)) for field in fields]
    assert 0 < sum(verdicts) < len(fields)


@pytest.mark.parametrize(
    ("old", "new"), [((5, 40, 3), (9, 2, 33)), ((7, 6, 50), (7, 6, 50)), ((1, 3, 20), (1, 8, 5)), ((70, 9), (3, 65))]
)
def test_products_along_short_axes(old, new):
    values, matrices = torch.randn(2, *old), [torch.randn(shape) for shape in zip(new, old, strict=True)]
    true = plain.along_axes(values.double(), [matrix.double() for matrix in matrices])
    torch.testing.assert_close(cpu.along_short_axes(values, matrices).double(), true, atol=2e-4, rtol=0)
