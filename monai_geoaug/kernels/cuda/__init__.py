"""The Triton kernels for CUDA. Importing this package imports Triton.

A call is one copy of ``table`` and one launch, with another to sharpen, and never waits for the card. A kernel is
compiled for its sources' dtypes and modes and for its map's direction, and serves every shape, stride and padding.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monai_geoaug.kernels.cuda import table, warping
from monai_geoaug.kernels.types import Accumulate, LatticeMap, Source

BLOCKS = frozendict({False: 256, True: 128})
"""Voxels to a program, by whether the map is inverted: Newton's method needs a thread's registers for one voxel."""

# Left to itself, the assembler would rather spill a few registers than fit fewer programs on a multiprocessor.
_OPTIONS = frozendict(num_warps=4, num_stages=1, maxnreg=168, enable_fp_fusion=True)
_MODES = {"nearest": warping.NEAREST.value, "label": warping.LABEL.value, "bilinear": warping.BILINEAR.value}


def _is_wide(values: Tensor) -> bool:
    """Whether offsets within one channel of a batch may need more than 32 bits."""
    return sum(map(operator.mul, values.shape[2:], values.stride()[2:], strict=True)) >= 1 << 31


def _as_numbers(values: Tensor) -> Tensor:
    return values.view(torch.uint8) if values.dtype == torch.bool else values


def _launch(
    kernels: Sequence[Any],
    mappings: Sequence[LatticeMap],
    shape: Sequence[int],
    sources: Sequence[Source],
    copied: Sequence[bool],
    *arguments: Any,
) -> None:
    inverted = any(mapping.inverted for mapping, copy in zip(mappings, copied, strict=True) if not copy)
    programs, wide = math.ceil(math.prod(shape) / BLOCKS[inverted]), any(_is_wide(own.values) for own in sources)
    with torch.cuda.device(sources[0].values.get_device()):  # Triton launches on the current card's current stream.
        words = table.upload(mappings, shape, sources, copied, programs)
        for kernel in kernels:
            kernel[programs * len(mappings),](words, *arguments, inverted, wide, BLOCKS[inverted], **_OPTIONS)


def warp_batch(
    mappings: Sequence[LatticeMap], shape: Sequence[int], sources: Sequence[Source], copied: Sequence[bool]
) -> list[Tensor]:
    """``kernels.warp_batch``, for maps on the host. Those that are not ``copied`` must have one direction."""
    outs = [source.values.new_empty((len(mappings), source.values.shape[1], *shape)) for source in sources]
    values = tuple(_as_numbers(source.values) for source in sources)
    modes = tuple(warping.SHARPENED.value if source.sharpen else _MODES[source.mode] for source in sources)
    kernels = [warping.warp, warping.sharpen] if warping.SHARPENED.value in modes else [warping.warp]
    _launch(kernels, mappings, shape, sources, copied, values, tuple(map(_as_numbers, outs)), modes)
    return outs


def accumulator(mapping: LatticeMap, shape: Sequence[int], device: torch.device) -> Accumulate:
    """``kernels.accumulator``. Each call maps the voxels anew, so that their places take no memory."""

    def accumulate(values: Tensor, total: Tensor, weight: Tensor | None) -> None:
        sources = [Source(values[None], padding=0.0)]
        _launch([warping.accumulate], [mapping], shape, sources, [False], values, total, weight)

    return accumulate
