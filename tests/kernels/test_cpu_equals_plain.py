"""Each tuned kernel against the reference."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from monai_geoaug.geometry import GaussianMetric, Grid, ShapeSpace
from monai_geoaug.geometry.grid import homogeneous
from monai_geoaug.kernels import LatticeMap, Source, cpu, plain

SHAPES = [(9, 12, 7), (13, 10), (8, 1, 9)]
COMPILED_APART = [pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.float64, torch.float16, torch.int64)]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def scattered(shape, count=3000):
    return (noise(len(shape), count, seed=1) * 0.6 + 0.5) * torch.tensor(shape)[:, None]


def smooth_field(lattice, strength, seed=0):
    coarse = noise(1, len(lattice), *(4,) * len(lattice), seed=seed) * strength
    return functional.interpolate(coarse, lattice, mode="trilinear" if len(lattice) == 3 else "bilinear")[0]


def mapping_for(dims, kind):
    linear = np.diag([0.31, 0.27, 0.35][:dims])
    if kind == "permuted":
        linear = -linear[::-1]
    if kind == "oblique":
        linear = linear + 0.04 * np.random.default_rng(0).normal(size=(dims, dims))
    before = homogeneous(linear, 9.0 if kind == "permuted" else -0.7)
    return LatticeMap(
        before, smooth_field((10, 11, 9)[:dims], 0.4), np.linalg.inv(before) + 0.001 * np.eye(dims + 1, k=1)
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("padding", ["border", "reflection", 7.0])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "label"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, *COMPILED_APART])
def test_sample(shape, padding, mode, dtype):
    values = (noise(2, *shape[::-1]).abs() * 2).round().to(dtype).permute(0, *range(len(shape), 0, -1))
    source, points = Source(values, mode, padding), scattered(shape)
    tuned, reference = cpu.sample(source, points), plain.sample(source, points)
    assert tuned.dtype == reference.dtype == dtype
    assert ((tuned.double() - reference.double()).abs() > 5e-3).float().mean() < 1e-3


@pytest.mark.parametrize("shape", SHAPES)
def test_slopes_and_the_gradient_of_sample(shape):
    values, results = noise(2, *shape), []
    for backend in (cpu, plain):
        points = scattered(shape).requires_grad_()
        (gradient,) = torch.autograd.grad(backend.sample(Source(values), points).square().sum(), points)
        results.append((gradient, *backend.slopes(values, points.detach())))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(30, 41, 28), (33, 40)])
@pytest.mark.parametrize("kind", ["parallel", "permuted", "oblique"])
@pytest.mark.parametrize("inverted", [False, True])
def test_maps(shape, kind, inverted):
    mapping = mapping_for(len(shape), kind)._replace(inverted=inverted)
    tolerance = {"atol": 0.02 if inverted else 1e-4, "rtol": 0}
    torch.testing.assert_close(cpu.map_grid(mapping, shape), plain.map_grid(mapping, shape), **tolerance)
    points = scattered(shape)
    torch.testing.assert_close(cpu.map_points(mapping, points), plain.map_points(mapping, points), **tolerance)
    sources = [Source(noise(2, *shape) / 5)]
    torch.testing.assert_close(cpu.warp(mapping, shape, sources), plain.warp(mapping, shape, sources), **tolerance)


@pytest.mark.parametrize("shape", [(12, 21, 30), (45, 50), (30, 1, 40), (40, 30, 1)])
@pytest.mark.parametrize(
    ("mode", "dtype"), [("bilinear", torch.float32), ("bilinear", torch.float64), ("label", torch.uint8)]
)
def test_smooth_maps_read_by_runs(shape, mode, dtype):
    values = (smooth_field(shape, 0.5, seed=2)[:2] + 3).to(dtype)
    points = plain.indices(shape, noise(1)) + smooth_field(shape, 1.5)
    for source in Source(values, mode, "reflection"), Source(values[..., 3:] if shape[-1] > 1 else values, mode, 7.0):
        torch.testing.assert_close(cpu.sample(source, points), plain.sample(source, points), atol=1e-4, rtol=0)


def test_planes_larger_than_a_slab():
    mapping, shape = mapping_for(3, "parallel"), (3, 230, 170)
    torch.testing.assert_close(cpu.map_grid(mapping, shape), plain.map_grid(mapping, shape), atol=1e-3, rtol=0)


def test_threads_do_not_change_the_result():
    mapping, sources, threads = mapping_for(3, "parallel"), [Source(noise(1, 30, 30, 30))], torch.get_num_threads()
    try:
        results = []
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(cpu.warp(mapping, (80, 80, 80), sources)[0])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


@pytest.mark.parametrize("lattice", [(7, 6, 8), (9, 8)])
def test_fold_checks_agree_and_miss_no_fold(lattice):
    verdicts = []
    for seed in range(60):
        field = noise(len(lattice), *lattice, seed=seed) * (0.05 + seed / 250)
        verdicts.append(bool(cpu.folds(field)))
        assert verdicts[-1] == bool(plain.folds(field))
        slopes = plain.slopes(field, scattered(lattice, 20000))[1].permute(2, 0, 1)
        assert verdicts[-1] or torch.linalg.det(slopes + torch.eye(len(lattice))).min() > 0
    assert 5 < sum(verdicts) < 55


@pytest.mark.parametrize("backend", [cpu, plain])
def test_nan_is_a_fold_and_never_an_index(backend):
    field = torch.zeros(3, 5, 5, 5)
    field[1, 2, 2, 2] = torch.nan
    assert backend.folds(field)
    assert backend.sample(Source(noise(1, 4, 4, 4), "nearest", -1.0), torch.full((3, 1), torch.nan)) == -1


@pytest.mark.parametrize("lattice", [(13, 18, 7), (4, 4, 4), (5, 6, 35), (27, 33), (6, 16)])
def test_shooting_its_gradient_and_what_is_done_with_its_maps(lattice):
    grid = Grid.from_affine(lattice, np.eye(4))
    space = ShapeSpace(grid, GaussianMetric(), grid.size)
    momentum = noise(2, *space.momentum_shape) * space.root_gain(noise(1))
    momentum *= 0.1 / space.velocity(momentum).abs().max()
    operators, dims, results, gradients = space._on(momentum), len(lattice), [], []
    new_to_old = homogeneous(np.eye(dims) * 0.7 + 0.1 * np.tri(dims), -0.4)
    for backend in (cpu, plain):
        final, inverse = backend.shoot(momentum, operators, 2)
        regridded = backend.regrid(inverse[0], new_to_old, (9, 11, 8)[:dims])
        results.append((final, inverse, backend.compose(*inverse), regridded, backend.peak_speed(momentum, operators)))
        shot = backend.shoot(tracked := momentum.clone().requires_grad_(), operators, 3)
        gradients.append([torch.autograd.grad(out, tracked, noise(*out.shape), retain_graph=True)[0] for out in shot])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
    assert all((tuned - true).norm() < 1e-4 * true.norm() for tuned, true in zip(*gradients, strict=True))


@pytest.mark.parametrize("shape", [*SHAPES, (5, 6, 1), (1, 1)])
def test_sharpen(shape):
    values = noise(2, *shape[::-1]).permute(0, *range(len(shape), 0, -1))
    values = values.mul(4).round()
    values[(1, *(0,) * len(shape))] = np.nan
    torch.testing.assert_close(cpu.sharpen(values, 0.1), plain.sharpen(values, 0.1), equal_nan=True)
