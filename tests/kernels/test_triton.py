"""What the Triton kernels compile to, and how they are chosen. None of it needs a card."""

import re
import subprocess
import sys
import types

import pytest
import torch

from monai_geoaug import kernels
from monai_geoaug.kernels import Source, probe
from tests.kernels.backends import interpreted, triton_kernels
from tests.kernels.test_cpu_equals_plain import mapping_for

pytestmark = [pytest.mark.triton, pytest.mark.slow]

CPU, SHAPE = torch.device("cpu"), (5, 6, 7)


@pytest.fixture
def compiling(monkeypatch):
    """Given a card's capability, a list of what each launch would run there. Triton's own launcher chooses it."""
    cuda, built = triton_kernels(), []
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    run = jit.JITFunction.run
    monkeypatch.setattr(jit.JITFunction, "run", lambda *a, warmup, **k: built.append(run(*a, warmup=True, **k)))
    monkeypatch.setattr(kernels, "_device_backend", lambda device: cuda)

    def on(capability):
        card = types.SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(jit, "driver", types.SimpleNamespace(active=card))
        return built

    return on


def resources(kernel, folder):
    import triton

    (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path], text=True)
    return {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}


def source(dtype, mode="bilinear", sharpen=0.0):
    return Source(torch.zeros(1, *SHAPE, dtype=dtype), mode, "border", sharpen)


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_the_kernels_build_without_spilling_registers(compiling, capability, tmp_path):
    built, mapping = compiling(capability), mapping_for(3, "oblique")
    kernels.warp(mapping, SHAPE, [source(torch.float32, sharpen=0.1), source(torch.uint8, "label")])
    kernels.warp(mapping.inverse(), SHAPE, [source(torch.bfloat16), source(torch.int64, "label")])
    add = kernels.accumulator(mapping.inverse(), SHAPE, CPU)
    add(torch.zeros(2, *SHAPE), torch.zeros(2, *SHAPE), torch.zeros(SHAPE) if capability != 80 else None)
    assert [kernel.name for kernel in built] == ["warp", "sharpen", "warp", "accumulate"]
    for kernel in built:
        used = resources(kernel, tmp_path)
        assert used["STACK"] == used["LOCAL"] == 0 < used["REG"], kernel.name


def test_wide_and_unsigned_dtypes_build(compiling, tmp_path):
    built = compiling(90)
    sources = [source(torch.uint64), source(torch.uint16, sharpen=0.1), source(torch.bool, "nearest")]
    kernels.warp(mapping_for(3, "oblique"), SHAPE, sources)
    assert [resources(kernel, tmp_path)["STACK"] for kernel in built] == [0, 0]


def test_one_kernel_serves_every_shape_stride_and_padding(compiling):
    built = compiling(90)
    for shape, batch, channels, padding in [
        ((16, 32, 1), 1, 1, "border"),
        ((7, 5), 3, 14, 2.0),
        ((3, 1, 4), 2, 16, 0.0),
    ]:
        image = torch.zeros(batch, *shape, channels).movedim(-1, 1)
        sources = [Source(image, "bilinear", padding, 0.1), Source(image.byte(), "label", "reflection")]
        kernels.warp_batch([mapping_for(len(shape), "oblique")] * batch, shape, sources, [False] * batch)
    assert len(built) == 6
    assert len(set(built)) == 2


def test_one_kernel_accumulates_any_slice_of_classes(compiling):
    built, add = compiling(90), kernels.accumulator(mapping_for(3, "oblique").inverse(), SHAPE, CPU)
    values, total = torch.zeros(2, 3, *SHAPE)
    for start in range(3):
        add(values[start:], total[start:], values[start])
    assert built == built[:1] * 3


def test_programs_share_out_the_voxels_of_a_batch():
    mappings = [mapping_for(3, "oblique"), mapping_for(3, "permuted")]
    sources, results = [Source(torch.randn(2, 1, 5, 9, 7), sharpen=0.1)], []
    for block in (128, 512):
        with interpreted(block):
            results += kernels.warp_batch(mappings, (5, 9, 7), sources, [False, False])
    assert torch.equal(*results)


@pytest.fixture
def unprobed(monkeypatch):
    monkeypatch.setattr(probe, "_verdicts", {})


def test_the_first_use_tries_every_kernel_once(unprobed):
    with interpreted() as launched:
        assert probe.triton_kernels(CPU) is probe.triton_kernels(CPU) is triton_kernels()
    assert launched == ["warp", "warp", "warp", "sharpen", "accumulate"]


@pytest.mark.parametrize(("fault", "cause"), [("result", "differ from the reference"), ("build", "no compiler")])
def test_kernels_that_fail_give_way_with_one_warning(unprobed, monkeypatch, fault, cause):
    cuda = triton_kernels()
    right = cuda.warp_batch

    def wrong(*arguments):
        if fault == "build":
            raise RuntimeError("no compiler")
        return [result.roll(1, -1) for result in right(*arguments)]

    monkeypatch.setattr(cuda, "warp_batch", wrong)
    with interpreted(), pytest.warns(UserWarning, match=cause) as caught:
        assert probe.triton_kernels(CPU) is probe.triton_kernels(CPU) is None
    assert len(caught) == 1


def test_cuda_takes_triton_if_it_is_installed_and_other_devices_the_lean_path(unprobed, monkeypatch):
    cuda = triton_kernels()
    monkeypatch.setattr(probe, "_compare", lambda kernels, device: None)
    assert kernels._device_backend(torch.device("cuda:0")) is cuda
    assert kernels._device_backend(torch.device("mps")) is kernels.lean
    monkeypatch.setitem(sys.modules, "triton", None)
    assert kernels._device_backend(torch.device("cuda:1")) is kernels.lean
