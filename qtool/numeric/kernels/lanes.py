"""A SIMD vector type for Numba kernels, so that code for one matrix row runs on many rows at once, in registers.

LLVM's auto-vectorizer gives up on GPTQ's nested loops. It does map this type onto any CPU's instructions.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from qtool.numeric.scale_search import LANES

Lanes = Any
"""A vector of `LANES` fp32 values. It exists only in compiled code, where a scalar operand is broadcast."""

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, _FLOATS if kind == _LANES else ir.VectorType(ir.IntType(1), LANES))


_LANES = _VectorType("lanes")
_MASK = _VectorType("mask")


def _emit(result: _VectorType, build: Callable[..., Any], *kinds: Any) -> Any:
    """Returns the signature and the code generator of an elementwise operation."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = []
        for value, kind in zip(values, kinds, strict=True):
            if not isinstance(kind, _VectorType):
                scalar = context.cast(builder, value, kind, types.float32)
                first = builder.insert_element(_FLOATS(ir.Undefined), scalar, ir.IntType(32)(0))
                value = builder.shuffle_vector(first, first, _INTEGERS(None))
            vectors.append(value)
        return build(builder, *vectors)

    return result(*kinds), generate


def _llvm_function(name: str) -> Callable[..., Any]:
    def build(builder: Any, *values: Any) -> Any:
        signature = ir.FunctionType(_FLOATS, [_FLOATS] * len(values))
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32"), values)

    return build


def _unary(build: Callable[..., Any]) -> Any:
    return intrinsic(lambda context, value: _emit(_LANES, build, value))


def _binary(build: Callable[..., Any], result: _VectorType = _LANES) -> Any:
    return intrinsic(lambda context, left, right: _emit(result, build, left, right))


def _ternary(build: Callable[..., Any]) -> Any:
    return intrinsic(lambda context, first, second, third: _emit(_LANES, build, first, second, third))


def _define(symbol: Callable[..., Any], operation: Any) -> None:
    @overload(symbol, strict=False, jit_options={"forceinline": True})
    def implement(left: Any, right: Any) -> Any:
        if _LANES in (left, right):
            return lambda left, right: operation(left, right)
        return None


_define(operator.add, _binary(ir.IRBuilder.fadd))
_define(operator.sub, _binary(ir.IRBuilder.fsub))
_define(operator.mul, _binary(ir.IRBuilder.fmul))
_define(operator.truediv, _binary(ir.IRBuilder.fdiv))
_define(operator.lt, _binary(lambda builder, left, right: builder.fcmp_ordered("<", left, right), _MASK))

splat = _unary(lambda builder, value: value)
rint = _unary(_llvm_function("rint"))
absolute = _unary(_llvm_function("fabs"))
multiply_add = _ternary(_llvm_function("fmuladd"))
where = _ternary(ir.IRBuilder.select)
# Each of these returns its second operand if the first is NaN.
minimum = _binary(lambda builder, left, right: builder.select(builder.fcmp_ordered("<", left, right), left, right))
maximum = _binary(lambda builder, left, right: builder.select(builder.fcmp_ordered(">", left, right), left, right))


def _row_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, values[0])
    index = [context.cast(builder, values[1], signature.args[1], types.intp), context.get_constant(types.intp, 0)]
    return builder.bitcast(cgutils.get_item_pointer(context, builder, kind, array, index), _FLOATS.as_pointer())


@intrinsic
def load(typing_context: Any, matrix: Any, row: Any) -> Any:
    """Reads the first `LANES` values of a row of an fp32 matrix, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_row_pointer(context, builder, signature, values), align=4)

    return _LANES(matrix, row), generate


@intrinsic
def store(typing_context: Any, matrix: Any, row: Any, lanes: Any) -> Any:
    """Writes the first `LANES` values of a row of an fp32 matrix, with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _row_pointer(context, builder, signature, values), align=4)

    return types.none(matrix, row, _LANES), generate
