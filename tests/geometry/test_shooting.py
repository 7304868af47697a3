import numpy as np
import pytest
import scipy.linalg
import torch

from monai_geoaug import kernels
from monai_geoaug.geometry import GaussianMetric, Grid, ShapeSpace, SobolevMetric, affine
from monai_geoaug.kernels import Source


def space_of(shape, metric=None):
    grid = Grid.from_affine(shape, np.diag([2.0, 2.0, 2.0, 1.0]))
    return ShapeSpace(grid, metric or GaussianMetric(), grid.size)


def momentum_in(space, peak, dtype=torch.float32, seed=0):
    """A smooth momentum whose fastest point moves this share of the box."""
    noise = torch.randn(1, *space.momentum_shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    noise *= space.root_gain(noise) ** 2
    return noise * (peak / space.velocity(noise).norm(dim=1).max())


@pytest.mark.parametrize("shape", [(14, 18, 12), (28, 28, 28), (30, 24)])
@pytest.mark.parametrize("metric", [GaussianMetric(), SobolevMetric()])
@pytest.mark.parametrize("peak", [0.05, 0.13, 0.25])
def test_energy_is_conserved_at_default_settings(shape, metric, peak):
    space = space_of(shape, metric)
    momentum = momentum_in(space, peak)
    assert float(space.energy(space.shoot(momentum).momentum)) == pytest.approx(
        float(momentum.square().sum()), rel=0.02
    )


def test_energy_is_conserved_between_real_scans(hippocampus_model):
    space, momenta = hippocampus_model.fitted.atlases[0].space, hippocampus_model.fitted.scans.momenta
    for momentum in 2 * momenta[1:] - momenta[:-1]:
        assert float(space.energy(space.shoot(momentum[None]).momentum)) == pytest.approx(
            float(momentum.square().sum()), rel=0.02
        )


def test_steps_converge_at_fourth_order():
    space = space_of((24, 20))
    momentum = momentum_in(space, 0.15, torch.float64)
    errors = [(space.shoot(momentum, n).inverse - space.shoot(momentum, 64).inverse).abs().max() for n in (2, 4, 8)]
    assert errors[0] > 10 * errors[1] > 100 * errors[2] > 0


def test_lattices_converge():
    coarse = space_of((12, 12))
    momentum = momentum_in(coarse, 0.1, torch.float64)
    points = torch.from_numpy(np.random.default_rng(0).uniform(3, 19, (2, 500)))
    found = []
    for cell in (2, 1, 0.5, 0.125):
        space = coarse.with_cell(cell)
        found.append(kernels.map_points(space.as_map(space.shoot(space.adopt(momentum), 16).inverse[0]), points))
    errors = [(moved - found[-1]).norm(dim=0).mean() for moved in found[:-1]]
    assert errors[0] > 2.5 * errors[1] > 6 * errors[2] > 0


def test_a_constant_momentum_is_a_shift_and_its_negative_the_opposite_one():
    space = space_of((40, 40))
    momentum = torch.zeros(1, *space.momentum_shape)
    momentum[0, :, 0, 0] = torch.tensor([0.02, -0.01])
    for sign in (1, -1):
        middle = space.shoot(sign * momentum, 4).inverse[0, :, 20, 20]
        torch.testing.assert_close(middle, -sign * torch.tensor([0.8, -0.4]), atol=0.02, rtol=0)


def test_the_forward_map_is_the_flow_of_the_velocity():
    """Shen et al., equation 5, integrated here on its own with the midpoint rule."""
    space, count = space_of((64, 64)), 20
    momentum = momentum_in(space, 0.06, torch.float64)
    start = points = kernels.indices((64, 64), momentum)

    def velocity(time, at):
        field = space.shoot(momentum * time, 8).momentum / time
        return kernels.sample(Source(kernels.smooth(field, space._on(field))[0] * 64), at) / count

    for step in range(count):
        time = (step + 0.5) / count
        points = points + velocity(time, points + velocity(time, points) / 2)
    error = (space.forward(space.shoot(momentum).inverse[0]) - (points - start))[:, 6:-6, 6:-6].norm(dim=0)
    assert (points - start).norm(dim=0).max() > 3
    assert error.mean() < 0.01
    assert error.max() < 0.06


@pytest.mark.parametrize("shape", [(5, 4, 5), (7, 6)])
def test_the_gradient_in_float64(shape):
    space = space_of(shape)
    momentum = momentum_in(space, 0.2, torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(lambda m: space.shoot(m, 2).inverse, [momentum], fast_mode=True)


def test_the_tuned_gradient_is_the_float64_one():
    space, gradients = space_of((9, 12, 8)), []
    for dtype in (torch.float32, torch.float64):
        momentum = momentum_in(space, 0.2).to(dtype).requires_grad_()
        gradients += torch.autograd.grad(space.shoot(momentum, 2).inverse.sin().mean(), momentum)
    torch.testing.assert_close(gradients[0].double(), gradients[1], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("scale", [0.0, 0.02, 0.3, 0.7])
def test_logarithms_and_exponentials_against_scipy(scale):
    logarithm = np.random.default_rng(0).normal(0, scale, (3, 3))
    np.testing.assert_allclose(affine.exp(logarithm), scipy.linalg.expm(logarithm), atol=1e-5)
    np.testing.assert_allclose(affine.log(scipy.linalg.expm(logarithm)), logarithm, atol=1e-8)


def test_metrics_refuse_nonsense():
    with pytest.raises(ValueError, match="one positive weight for each"):
        GaussianMetric(sigmas=(0.1, 0.2), weights=(1.0,))
    with pytest.raises(ValueError, match="alpha must be positive"):
        SobolevMetric(alpha=0)
