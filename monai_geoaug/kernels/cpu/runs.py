"""Read an image by runs: points whose cells follow each other in memory, as most do under a smooth map.

A run is read as one vector of ``RUN`` values whatever its length, and the next run overwrites what was too much.
"""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros

from monai_geoaug.kernels.cpu.jit import helper, instructions

BLOCK, RUN = 256, 8
ROW = BLOCK + 16  # There is room for a run at the end, and rows a power of two apart would share their cache sets.
_EIGHT_BITS = np.uint64(0x0102040810204080)  # Multiplies eight bytes of 0 or 1 into the bits of the top byte.


@helper
def as_bits(flags: np.ndarray, group: int) -> np.uint64:
    """A group of 64 bytes that are 0 or 1, as the bits of one number. ``flags`` is viewed as eight bytes an item."""
    bits = np.uint64(0)
    for word in range(8):
        bits |= (flags[8 * group + word] * _EIGHT_BITS >> np.uint64(56)) << np.uint64(8 * word)
    return bits


@helper
def next_bit(bits: np.uint64, group: int) -> tuple[np.uint64, np.uint64]:
    """The index of the group's first flag that is set, and the bits that remain."""
    first: np.uint64 = trailing_zeros(bits)  # type: ignore[call-arg]
    return np.uint64(64 * group) + first, bits & (bits - np.uint64(1))


@helper
def find(cells: np.ndarray, layout: np.ndarray, length: int, starts: np.ndarray) -> bool:
    """Mark the points whose cell does not follow the one before in memory.

    Returns whether to read by runs: rows must be contiguous, and no run may pass the image's ``length``.
    """
    if layout[1, 3] != 1:
        return False
    flags, later, last = starts.view(np.uint8), cells[1:], cells[0]
    for n in range(len(later)):
        flags[n + 1] = (later[n] - cells[n] != np.uint64(1)) | (n % RUN == RUN - 1)
        last = last if last > later[n] else later[n]
    flags[0] = 1
    for n in range(len(cells), BLOCK):
        flags[n] = 0
    reach = (layout[0, 0] - 1) * layout[1, 0] + layout[1, 1] * (layout[0, 1] > 1) + layout[1, 2] + 1 + RUN
    return np.int64(last) + reach <= length


def _vector_at(context: Any, builder: Any, kind: Any, array: Any, *offsets: Any) -> Any:
    address = context.make_array(kind)(context, builder, array).data
    for offset in offsets:
        address = builder.gep(address, [offset])
    return builder.bitcast(address, ir.VectorType(context.get_data_type(kind.dtype), RUN).as_pointer())


def _corners(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """A vector for each corner of a run's cells, first axis slowest. The arguments begin ``image, at, steps``."""
    ends: list[Any] = [([], [builder.extract_value(values[2], axis)]) for axis in range(len(signature.args[2]))]
    return [
        builder.load(_vector_at(context, builder, signature.args[0], *values[:2], *itertools.chain(*way)), align=1)
        for way in itertools.product(*ends)
    ]


@instructions
def copy(typing: Any, image: Any, at: Any, steps: Any, out: Any, to: Any) -> Any:
    """Copy each corner of the run of cells from ``at`` on into its row of ``out``. ``steps`` has one for each axis."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for row, corner in enumerate(_corners(context, builder, signature, values)):
            builder.store(corner, _vector_at(context, builder, out, *values[3:], values[4].type(row * ROW)), align=1)

    return types.void(image, at, steps, out, to), generate


@instructions
def blend(typing: Any, image: Any, at: Any, steps: Any, out: Any, to: Any, fractions: Any) -> Any:
    """As ``copy``, but interpolate between the corners, by the last rows of the three in ``fractions``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        corners, flags = _corners(context, builder, signature, values), ["contract"]
        for axis in (2, 1, 0)[: len(steps)]:
            address = _vector_at(context, builder, fractions, values[5], values[4], values[4].type(axis * ROW))
            share = builder.fpext(builder.load(address, align=1), corners[0].type)
            corners = [
                builder.fadd(low, builder.fmul(share, builder.fsub(high, low), flags=flags), flags=flags)
                for low, high in itertools.batched(corners, 2, strict=True)
            ]
        builder.store(corners[0], _vector_at(context, builder, out, *values[3:5]), align=1)

    return types.void(image, at, steps, out, to, fractions), generate
