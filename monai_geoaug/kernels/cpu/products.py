"""Products of small matrices, for which a call into BLAS takes longer than the arithmetic."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from monai_geoaug.kernels.cpu.jit import helper, instructions, kernel

_ROWS, _LANES = 4, 16
SLACK = _LANES
"""Every array is read, and ``out`` is written, up to this many values past its end."""


@instructions
def _tile(
    typing: Any, out: Any, left: Any, right: Any, outs: Any, lefts: Any, column: Any, depth: Any, width: Any
) -> Any:
    """Sum a few rows by 16 columns of a product in registers, which numba's loops cannot be made to do.

    ``outs`` and ``lefts`` hold where each row starts, and ``column`` where the first row of ``right`` does.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to, a, b = (context.make_array(signature.args[n])(context, builder, values[n]).data for n in range(3))
        out_rows, left_rows = (cgutils.unpack_tuple(builder, starts) for starts in values[3:5])
        vector, first = ir.VectorType(ir.FloatType(), _LANES), ir.VectorType(cgutils.int32_t, _LANES)(None)

        def lanes(data: Any, at: Any) -> Any:
            return builder.bitcast(builder.gep(data, [at]), vector.as_pointer())

        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(_ROWS)]
        with cgutils.for_range(builder, values[6]) as loop:
            row = builder.load(lanes(b, builder.add(values[5], builder.mul(loop.index, values[7]))), align=4)
            for total, start in zip(sums, left_rows, strict=True):
                factor = builder.load(builder.gep(a, [builder.add(start, loop.index)]))
                factor = builder.insert_element(vector(None), factor, cgutils.int32_t(0))
                term = builder.fmul(builder.shuffle_vector(factor, factor, first), row, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for total, start in zip(sums, out_rows, strict=True):
            builder.store(builder.load(total), lanes(to, start), align=4)

    return types.void(out, left, right, outs, lefts, types.int64, types.int64, types.int64), generate


@helper
def _multiply(
    out: np.ndarray, to: int, left: np.ndarray, right: np.ndarray, at: int, height: int, depth: int, width: int
) -> None:
    """``out[to:] = left @ right[at:]``, all flat. A row's last tile spills into the next row, so it is done first."""
    for top in range(0, height, _ROWS):
        a, b, c = min(top + 1, height - 1), min(top + 2, height - 1), min(top + 3, height - 1)
        lefts = (top * depth, a * depth, b * depth, c * depth)
        for column in range((width - 1) // _LANES * _LANES, -1, -_LANES):
            start = to + column
            outs = (start + top * width, start + a * width, start + b * width, start + c * width)
            _tile(out, left, right, outs, lefts, at + column, depth, width)


@kernel
def along_axes(
    out: np.ndarray, values: np.ndarray, spare: np.ndarray, count: int, matrices: np.ndarray, old: tuple, new: tuple
) -> None:
    """As ``plain.along_axes``, on ``count`` flat volumes. ``matrices`` has one a row, with the last transposed.

    ``spare`` is scratch space, and ``out`` too must have room for the largest volumes on the way.
    """
    solid = old[0] * new[0] > 1
    first, second = (out, spare) if solid else (spare, out)
    _multiply(first, 0, values, matrices[2], 0, count * old[0] * old[1], old[2], new[2])
    line = new[2]
    for n in range(count * old[0]):
        _multiply(second, n * new[1] * line, matrices[1], first, n * old[1] * line, new[1], old[1], line)
    plane = new[1] * new[2]
    for n in range(count if solid else 0):
        _multiply(out, n * new[0] * plane, matrices[0], second, n * old[0] * plane, new[0], old[0], plane)
