"""Vectors of floats as values in a kernel, for the loops that numba does not vectorise well by itself.

They have ``+``, ``-`` and ``*``, also with a number, and ``abs``. ``>=`` gives an integer with a bit for each lane.
LLVM splits a vector that is wider than the processor's. No index is checked, and none counts from the end.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import lower_builtin, models, register_model, type_callable

from monai_geoaug.kernels.cpu.jit import instructions

_FEATURES = config.CPU_FEATURES or codegen.get_host_cpu_features()  # type: ignore[attr-defined]
LANES = 16 if "+avx512f" in _FEATURES else 8
"""As many as one register holds, so that a kernel's sums all stay in registers."""


class _Vector(types.Type):
    def __init__(self, count: int) -> None:
        super().__init__(f"float32x{count}")
        self.count = count


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.FloatType(), kind.count))


def _chosen(builder: Any, vectors: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vectors[0], vectors[-1], ir.VectorType(cgutils.int32_t, len(lanes))(lanes))


def _spread(context: Any, builder: Any, value: Any, kind: Any, vector: _Vector) -> Any:
    if kind == vector:
        return value
    number = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(context.get_value_type(vector)(None), number, cgutils.int32_t(0))
    return _chosen(builder, [first], [0] * vector.count)


def _define(function: Callable[..., Any], emit: Callable[..., Any], result: Any = None) -> None:
    """Give vectors a binary operator. Its result is a vector unless another type is given."""

    def vector_among(*kinds: Any) -> Any:
        return next((kind for kind in kinds if isinstance(kind, _Vector)), None)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = vector_among(*signature.args)
        return emit(
            builder, *(_spread(context, builder, *given, vector) for given in zip(values, signature.args, strict=True))
        )

    type_callable(function)(lambda _: lambda a, b: vector_among(a, b) and (result or vector_among(a, b)))
    for kinds in (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector):
        lower_builtin(function, *kinds)(generate)


def _at_least(builder: Any, a: Any, b: Any) -> Any:
    return builder.zext(builder.bitcast(builder.fcmp_ordered(">=", a, b), ir.IntType(a.type.count)), ir.IntType(64))


for _function in operator.add, operator.iadd:
    _define(_function, lambda builder, a, b: builder.fadd(a, b, flags=["contract", "nsz"]))
for _function in operator.sub, operator.isub:
    _define(_function, lambda builder, a, b: builder.fsub(a, b, flags=["contract", "nsz"]))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract", "nsz"]))
_define(operator.ge, _at_least, types.int64)
type_callable(abs)(lambda _: lambda a: a if isinstance(a, _Vector) else None)


@lower_builtin(abs, _Vector)
def _magnitude(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = ir.FunctionType(values[0].type, [values[0].type])
    name = f"llvm.fabs.v{values[0].type.count}f32"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


def _loader(count: int) -> Any:
    """What reads ``count`` values from a flat index of a contiguous array: as a vector, or one as a number."""
    kind = _Vector(count) if count > 1 else types.float32

    @instructions
    def load(typing: Any, array: Any, at: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            address = _address(context, builder, signature, values)
            return builder.load(builder.bitcast(address, context.get_value_type(kind).as_pointer()), align=4)

        return kind(array, types.intp), generate

    return load


load, load_eight, load_one = _loader(LANES), _loader(8), _loader(1)


@instructions
def store(typing: Any, array: Any, at: Any, value: Any) -> Any:
    """Write a vector, or a float32, at a flat index of a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values)
        builder.store(values[2], builder.bitcast(address, values[2].type.as_pointer()), align=4)

    return types.void(array, types.intp, value), generate


@instructions
def zeros(typing: Any) -> Any:
    return _Vector(LANES)(), lambda context, builder, signature, _: context.get_constant_null(signature.return_type)


@instructions
def halves(typing: Any, vector: Any) -> Any:
    half = vector.count // 2

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        parts = [_chosen(builder, values, list(range(start, start + half))) for start in (0, half)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(_Vector(half), 2)(vector), generate


@instructions
def unzip(typing: Any, first: Any, second: Any) -> Any:
    """The even lanes of two vectors laid end to end, and the odd ones."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        parts = [_chosen(builder, values, list(range(start, 2 * first.count, 2))) for start in (0, 1)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(first, 2)(first, second), generate


def aligned(*shape: int) -> np.ndarray:
    """An empty float32 array that starts on a cache line. A vector that straddles two takes twice as long to read."""
    room = np.empty(math.prod(shape) + LANES, np.float32)
    return room[-room.ctypes.data // 4 % LANES :][: len(room) - LANES].reshape(shape)
