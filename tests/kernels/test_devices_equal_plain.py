"""The Triton and lean kernels against the reference. Those with ``mark.cuda`` run Triton on a real card."""

import numpy as np
import pytest
import torch

from monai_geoaug import kernels
from monai_geoaug.geometry.grid import homogeneous
from monai_geoaug.kernels import LatticeMap, Source, plain
from tests.kernels.backends import CARD, TRITON, running
from tests.kernels.test_cpu_equals_plain import mapping_for, noise, smooth_field

pytestmark = pytest.mark.parametrize("backend", ["lean", TRITON, CARD])

DTYPES = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64".split()  # noqa: SIM905


def blobs(shape, channels=1, seed=0):
    """Thick classes, with specks."""
    smooth = torch.cat([smooth_field(shape, 1.5, seed + n)[:1] for n in range(channels)]) if 1 not in shape else 0
    return (smooth + (noise(channels, *shape, seed=seed) > 2.3)).round().abs()


def shift(*voxels):
    dims = len(voxels)
    return LatticeMap(np.eye(dims + 1), torch.zeros(dims, *(1,) * dims), homogeneous(np.eye(dims), np.array(voxels)))


def warped(backend, mappings, shape, sources, copied=None):
    with running(backend) as device:
        moved = [source._replace(values=source.values.to(device)) for source in sources]
        results = kernels.warp_batch(mappings, shape, moved, copied or [False] * len(mappings))
    assert all(result.is_contiguous() and result.device.type == device.type for result in results)
    return [result.cpu() for result in results]


def compare(backend, mappings, shape, sources, copied=None, *, tolerance=1e-5, ties=1e-3):
    """Images must agree to ``tolerance`` of their range, and labels exactly, at all but a share of ``ties``."""
    results = warped(backend, mappings, shape, sources, copied)
    with running("plain"):
        expected = kernels.warp_batch(mappings, shape, sources, copied or [False] * len(mappings))
    for source, found, truth in zip(sources, results, expected, strict=True):
        assert (found.dtype, found.shape) == (truth.dtype, truth.shape)
        blended = source.mode == "bilinear" and truth.is_floating_point()
        finite = source.values.double().nan_to_num(0, 0, 0)
        atol = max(tolerance, torch.finfo(truth.dtype).eps) * float(finite.max() - finite.min()) if blended else 0
        different = ~found.double().isclose(truth.double(), rtol=0, atol=atol, equal_nan=True)
        continuous = blended and isinstance(source.padding, str) and not source.sharpen
        assert different.float().mean() <= (0 if continuous else ties), source[1:]


@pytest.mark.parametrize("shape", [(20, 23, 17), (33, 40), (14, 1, 15)])
@pytest.mark.parametrize("padding", ["border", "reflection", 7.0])
def test_modes_and_paddings(backend, shape, padding):
    sources = [Source(noise(1, 2, *shape), "bilinear", padding)]
    sources += [Source(blobs(shape, 2)[None], mode, padding) for mode in ("nearest", "label")]
    mapping = mapping_for(len(shape), "oblique").between(shift(*(-3,) * len(shape)).after, np.eye(len(shape) + 1))
    compare(backend, [mapping], [size + 7 for size in shape], sources)


@pytest.mark.parametrize("shape", [(24, 25, 23), (40, 41)])
@pytest.mark.parametrize("channels", [1, 3])
def test_labels_are_outvoted_where_the_reference_s_are(backend, shape, channels):
    classes, mapping = (smooth_field(shape, 1)[:1] * 1.5).floor().clamp(-1, 1), mapping_for(len(shape), "oblique")
    classes[noise(1, *shape) > 2.6] = 0
    label = (classes if channels == 1 else classes == torch.arange(-1, 2).view(3, *(1,) * len(shape)))[None].long()
    voted, near = warped(backend, [mapping], shape, [Source(label, "label"), Source(label, "nearest")])
    (truth,) = plain.warp(mapping, shape, [Source(label[0], "label")])
    assert (voted != truth).sum() <= 0.02 * (near != truth).sum() > 0


@pytest.mark.parametrize("name", DTYPES)
def test_dtypes(backend, name):
    dtype, shape = getattr(torch, name), (15, 17, 13)
    image, label = (noise(1, 1, *shape).abs() * 20).round().clamp(max=127), blobs(shape)[None]
    sources = [Source(image.to(dtype), "bilinear", 1.0), Source(label.to(dtype), "label", 1.0)]
    compare(backend, [mapping_for(3, "oblique")], shape, [*sources, sources[1]._replace(mode="nearest")])


@pytest.mark.parametrize("name", DTYPES[1:9])
def test_the_largest_and_least_integers_stay_exact(backend, name):
    limits, shape = np.iinfo(name), (16, 18)
    image = np.full((1, 1, *shape), limits.max, name)
    image[..., :6, :] = limits.min
    image[..., 6:11, :] = limits.max - 1
    sources = [Source(torch.from_numpy(image), mode) for mode in ("bilinear", "nearest", "label")]
    results = warped(backend, [shift(0.3, 0.4)], shape, [*sources, sources[0]._replace(sharpen=0.1)])
    for result in results:
        rows = result.numpy()[0, 0, :, 5]
        assert (rows[[0, 4, 7, 9, 11, 15]] == image[0, 0, [0, 4, 7, 9, 11, 15], 5]).all()
        assert (rows[1:] >= rows[:-1]).all()


@pytest.mark.parametrize("name", DTYPES[1:9])
def test_integers_are_rounded_to_the_nearest_at_the_ends_of_their_range(backend, name):
    limits = np.iinfo(name)
    ends = [limits.min, limits.max - 8] if limits.bits < 64 else [-(1 << 50) * (limits.min < 0), 1 << 50]
    image = np.array([[[[end, end + 8] for end in ends]]], name)
    (found,) = warped(backend, [shift(0, 0.7)], (2, 2), [Source(torch.from_numpy(image))])
    assert found[0, 0].tolist() == [[end + 6, end + 8] for end in ends]


def test_a_constant_stays_exactly_constant(backend):
    image = torch.full((1, 1, 12, 13, 14), -1024.3)
    assert torch.equal(warped(backend, [mapping_for(3, "oblique")], (12, 13, 14), [Source(image)])[0], image)


@pytest.mark.slow
def test_batches_of_strided_images_with_lattices_of_their_own(backend):
    shape, first = (14, 15, 13), mapping_for(3, "oblique")
    image = noise(3, 13, 2, 31, 14).permute(0, 2, 4, 3, 1)[:, :, :, 1::2]
    image[1, 0, 5, 5, 5] = torch.nan
    label = blobs(shape).to(torch.uint8).expand(3, -1, -1, -1, -1)
    mappings = [first, shift(2, -1, 0), first._replace(displacement=smooth_field((4, 12, 3), 0.3, seed=1))]
    sources = [Source(image, sharpen=0.12), Source(image, "bilinear", 0.0), Source(label, "label", 9.0)]
    compare(backend, mappings, (9, 16, 11), sources, [False, True, False], tolerance=2e-5, ties=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(13, 12, 11), (20, 21), (12, 2, 9)])
@pytest.mark.parametrize(("dtype", "padding"), [(torch.float32, -9.0), (torch.int16, "border")])
def test_sharpening(backend, shape, dtype, padding):
    image = (noise(2, 2, *shape).clamp(min=-0.2) * torch.tensor([50, 500]).view(2, *(1,) * len(shape))).to(dtype)
    if dtype.is_floating_point:
        image[0, 1, 4] = torch.nan
    mappings = [mapping_for(len(shape), "oblique"), shift(*(0.4,) * len(shape))]
    (blurred,) = warped(backend, mappings, shape, [Source(image, "bilinear", padding)])
    (found,) = warped(backend, mappings, shape, [Source(image, "bilinear", padding, 0.12)])
    with running("plain"):
        truth = torch.stack([kernels.sharpened(item, 0.12, padding) for item in blurred])
    torch.testing.assert_close(found, truth, rtol=0, atol=5e-3, equal_nan=True)
    assert (found != blurred).float().mean() > 0.3


def squeezed(dims):
    """A sheared map that does not fold, though it squeezes some cells to a twentieth and stretches others threefold."""
    widths = torch.tensor([0, 3, 0.05, 0.05, 2.5, 0.05, 0.3, 2, 0.05])
    field = torch.zeros(dims, *(9,) * dims)
    for axis in range(dims):
        field[axis] = (widths.cumsum(0) - torch.arange(9)).view(-1, *(1,) * (dims - 1 - axis)) * (
            1 if axis < 1 else 0.3
        )
    field[0] += 0.8 * torch.arange(9.0).sin()
    assert not plain.folds(field)
    return LatticeMap(homogeneous(np.eye(dims) / 3, 0.0), field, homogeneous(np.eye(dims) * 3, 0.0))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(24, 22, 20), (30, 26)])
@pytest.mark.parametrize("kind", ["oblique", "squeezed"])
def test_an_inverse_brings_coordinates_back(backend, shape, kind):
    mapping = squeezed(len(shape)) if kind == "squeezed" else mapping_for(len(shape), kind)
    places = plain.indices(shape, torch.empty(0))
    (found,) = warped(backend, [mapping.inverse()], shape, [Source(places[None])])
    in_view = plain.inside(plain.map_grid(mapping.inverse(), shape) - 0.6, [size - 2.2 for size in shape])
    misses = (plain.map_points(mapping, found[0]) - places).norm(dim=0)[in_view]
    assert in_view.float().mean() > 0.4
    assert misses.mean() < 0.002
    assert misses.max() < 0.05


@pytest.mark.parametrize("shape", [(15, 14, 13), (20, 22)])
def test_accumulating(backend, shape):
    mapping, values = mapping_for(len(shape), "oblique").inverse(), smooth_field([size - 3 for size in shape], 1)
    truth = torch.ones(len(values) + 1, *shape)
    plain.accumulate(plain.sample, plain.map_grid(mapping, shape), values, truth[1:], truth[0])
    with running(backend) as device:
        sums, add = torch.ones_like(truth, device=device), kernels.accumulator(mapping, shape, device)
        add(values[:1].to(device), sums[1:2], sums[0])
        add(values[1:].to(device), sums[2:], None)
    assert 1.2 < truth[0].mean() < 1.9
    assert ((sums.cpu() - truth).abs() > 5e-3).float().mean() < 2e-3


def test_gradients_reach_a_source_that_wants_them(backend):
    image, mapping = noise(1, 1, 9, 10).requires_grad_(), mapping_for(2, "oblique")
    (result,) = warped(backend, [mapping], (9, 10), [Source(image)])
    assert torch.autograd.grad(result.sum(), image)[0].sum() == pytest.approx(90)


def test_deterministic_mode(backend):
    sources = [Source(blobs((9, 10, 8))[None], mode, 0.0) for mode in ("bilinear", "nearest", "label")]
    torch.use_deterministic_algorithms(True)
    try:
        compare(backend, [mapping_for(3, "oblique")], (9, 10, 8), sources)
    finally:
        torch.use_deterministic_algorithms(False)


def test_offsets_beyond_32_bits(backend):
    with running(backend) as device:
        # The host backs only the pages that are touched.
        memory = torch.from_numpy(np.empty(9 << 28, np.uint8)) if backend != "cuda" else None
        memory = torch.empty(9 << 28, dtype=torch.uint8, device=device) if memory is None else memory
        image = memory.as_strided((1, 1, 9, 10, 11), (0, 0, (1 << 28) + 4096, 11, 1))
        image.copy_(blobs((9, 10, 11)) * 40)
        sources = [Source(image, mode) for mode in ("bilinear", "nearest", "label")]
        found = kernels.warp_batch([shift(0.3, 0.2, 0.1)], (9, 10, 11), sources, [False])
        packed = [source._replace(values=image.contiguous()) for source in sources]
        expected = kernels.warp_batch([shift(0.3, 0.2, 0.1)], (9, 10, 11), packed, [False])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
