"""What reading between voxels must keep: thin structures, smooth outlines, combinations of channels, and integers."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from monai_geoaug.kernels import Source, cpu, plain

pytestmark = pytest.mark.parametrize("backend", [cpu, plain], ids=["cpu", "plain"])

X, Y, Z = np.indices((15, 15, 15)) - 7
BOX = np.maximum.reduce([abs(X), abs(Y), abs(Z)]) < 6
THIN = {
    **{str(size): np.pad(np.ones(size, bool), 4) for size in [(1, 1), (3, 3), (1, 9), (1, 1, 1), (2, 2, 2), (3, 3, 3)]},
    "bar": np.pad(np.ones((2, 2, 8), bool), 4),
    "one slice": np.pad(np.ones((6, 6, 1), bool), 4),
    "diagonal line": BOX & (X == Y) & (Y == Z),
    "oblique line": BOX & (np.rint(0.3 * X) == Y) & (np.rint(0.6 * X) == Z),
    "oblique sheet": BOX & (X + Y + Z == 0),
    "stairs": BOX & (abs(X + Y + Z) <= 1),
    "ring": abs(np.hypot(X[..., 0], Y[..., 0]) - 4) < 0.5,
}


def anywhere(shape, count=20000):
    return torch.rand(len(shape), count, generator=torch.Generator().manual_seed(0)) * (
        torch.tensor(shape)[:, None] - 1
    )


def regions(shape, count):
    coarse = torch.randn(1, count, *(3,) * len(shape), generator=torch.Generator().manual_seed(1))
    return functional.interpolate(coarse, shape, mode="trilinear" if len(shape) == 3 else "bilinear").argmax(1)


@pytest.mark.parametrize("name", THIN)
def test_thin_structures_keep_their_volume_when_shifted(backend, name):
    mask = torch.from_numpy(THIN[name])
    halves = torch.tensor(list(itertools.product([0, 0.5], repeat=mask.ndim))).T
    shifts = torch.cat([halves, anywhere((2,) * mask.ndim, 40)], 1)
    points = plain.indices(mask.shape, shifts).flatten(1)[:, None] + shifts[..., None]
    for own, around in ((1, 0), (0, 3)):
        found = backend.sample(Source(torch.where(mask, own, around)[None], "label"), points)[0]
        kept = (found == own).sum(1) / mask.sum()
        assert 0.9 <= kept[: 2**mask.ndim].min() <= kept.max() <= 1.15
        assert kept.mean() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(("radii", "share"), [((6, 8, 10), 0.7), ((9, 14), 0.85)])
def test_outlines_are_nearer_the_truth_than_with_nearest(backend, radii, share):
    def ellipsoid(points):
        return sum(((x - radius - 2.3) / radius) ** 2 for x, radius in zip(points, radii, strict=True)) < 1

    shape = [2 * radius + 6 for radius in radii]
    points = anywhere(shape, 60000)
    label = ellipsoid(plain.indices(shape, points))[None]
    voted, nearest = (backend.sample(Source(label, mode), points)[0] for mode in ("label", "nearest"))
    assert (voted != ellipsoid(points)).sum() < share * (nearest != ellipsoid(points)).sum()


def test_a_slice_is_read_as_a_picture_whatever_its_neighbours_hold(backend):
    label, points = regions((30, 28), 4), anywhere((30, 28))
    stack = torch.stack([label + 1, label, label.flip(1)], -1)
    in_stack = backend.sample(Source(stack, "label"), torch.cat([points, torch.ones_like(points[:1])]))
    assert torch.equal(in_stack, backend.sample(Source(label, "label"), points))


@pytest.mark.parametrize("shape", [(24, 20, 22), (40, 36)])
def test_channels_are_copied_from_one_voxel(backend, shape):
    label, points = regions(shape, 5), anywhere(shape)
    warped = plain.sample(Source(label, "label"), points)[0]
    assert not torch.equal(warped, plain.sample(Source(label, "nearest"), points)[0])
    colours = torch.tensor([[0, 255, 0, 255, 0], [0, 0, 255, 255, 0], [0, 0, 0, 9, 255]], dtype=torch.uint8)
    for palette in (torch.eye(5), colours):
        assert torch.equal(backend.sample(Source(palette[:, label[0]], "label"), points), palette[:, warped])


@pytest.mark.parametrize("shape", [(24, 20, 22), (40, 36)])
def test_the_order_of_a_label_in_memory_does_not_matter(backend, shape):
    label, points = regions(shape, 5), anywhere(shape, int(np.prod(shape))).view(-1, *shape)
    label = torch.cat([label // 2, label % 2])
    fortran = torch.from_numpy(np.asfortranarray(label.numpy()))
    assert torch.equal(backend.sample(Source(fortran, "label"), points), plain.sample(Source(label, "label"), points))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_neither_wrap_around_nor_lose_bits(backend, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    steps = [low, low + 1, 3, high // 3, high - 1, high]
    image = torch.from_numpy(np.array(steps, dtype).repeat(2)[None, None])
    x = torch.arange(0, 11.1, 1 / 8)
    found = backend.sample(Source(image), torch.stack([0 * x, x]))[0].tolist()
    assert found[4::16] == steps
    assert found[4 * 16 - 6] == pytest.approx(high / 2, rel=1e-14, abs=1)
    assert all(after >= before - (high >> 52) for before, after in itertools.pairwise(found))
