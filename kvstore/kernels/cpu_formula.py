"""Compiles a traced program to a vectorised C function, cached on disk by numba."""

import ast
import hashlib
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from kvstore.arrays.dtypes import DType
from kvstore.kernels.native import LINE_BYTES, variant
from kvstore.kernels.trace import Program

_I32, _I64, _F64 = ir.IntType(32), ir.IntType(64), ir.DoubleType()
_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_FUNCTIONS = {"sqrt": "llvm.sqrt", "abs": "llvm.fabs"}


@cache
def compiled(program: Program, dtype: DType) -> Any:
    """A function of (count, gradient, weight, state, state stride, scalars, sums).

    All but the count and stride are addresses. Scalars and sums are float64; the rest, `dtype`.
    """
    text = repr((dtype.itemsize, *program))

    def formula(
        count: int, gradient: int, weight: int, state: int, stride: int, scalars: int, sums: int
    ) -> None:
        _run(text, (count, gradient, weight, state, stride, scalars, sums))

    name = "formula_" + hashlib.sha256(text.encode()).hexdigest()[:24]
    return numba.cfunc(types.void(*[types.int64] * 7), cache=True)(variant(formula, name))


@intrinsic
def _run(context: Any, text: Any, arguments: Any) -> Any:
    if not isinstance(text, types.StringLiteral):
        return None
    itemsize, *fields = ast.literal_eval(text.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        count, *addresses = cgutils.unpack_tuple(builder, values[1])
        # Explicit vectors: LLVM gives up proving that this many arrays do not overlap.
        lanes = LINE_BYTES // itemsize
        whole = builder.and_(count, _I64(-lanes))
        _Loop(builder, Program(*fields), itemsize, lanes).emit(_I64(0), whole, *addresses)
        _Loop(builder, Program(*fields), itemsize, 1).emit(whole, count, *addresses)

    return types.void(text, arguments), emit


class _Loop:
    """Emits a program as a loop that handles `lanes` elements at a time."""

    def __init__(self, builder: Any, program: Program, itemsize: int, lanes: int) -> None:
        self.builder = builder
        self.program = program
        self.itemsize = itemsize
        self.lanes = lanes
        self.vector = ir.VectorType(ir.FloatType() if itemsize == 4 else _F64, lanes)
        self.doubles = ir.VectorType(_F64, lanes)

    def emit(self, start: Any, stop: Any, *addresses: Any) -> None:
        builder, program = self.builder, self.program
        gradient, weight, state, stride, scalars, sums = addresses
        states = sum(name == "input" for name, *_ in program.operations) - 2
        arrays = [gradient, weight]
        arrays += [builder.add(state, builder.mul(stride, _I64(n))) for n in range(states)]
        constants = {
            arguments[0]: self._spread(builder.load(self._double(scalars, arguments[0])))
            for name, *arguments in program.operations
            if name == "scalar"
        }
        totals = [cgutils.alloca_once_value(builder, self.doubles(None)) for _ in program.squared]

        with cgutils.for_range_slice(builder, start, stop, _I64(self.lanes)) as (index, _):
            offset = builder.mul(index, _I64(self.itemsize))
            places = [
                builder.inttoptr(builder.add(array, offset), self.vector.as_pointer())
                for array in arrays
            ]
            values = self._evaluate(places, constants)
            for place, result in zip(places[1:], program.results, strict=False):
                builder.store(values[result], place, align=self.itemsize)
            for total, position in zip(totals, program.squared, strict=True):
                value = values[position]
                wide = value if self.itemsize == 8 else builder.fpext(value, self.doubles)
                builder.store(builder.fadd(builder.load(total), builder.fmul(wide, wide)), total)

        for position, total in enumerate(totals):
            place, partial = self._double(sums, position), builder.load(total)
            result = builder.load(place)
            for lane in range(self.lanes):
                result = builder.fadd(result, builder.extract_element(partial, _I32(lane)))
            builder.store(result, place)

    def _evaluate(self, places: list[Any], constants: dict[int, Any]) -> list[Any]:
        builder = self.builder
        values: list[Any] = []
        for name, *arguments in self.program.operations:
            if name == "input":
                values.append(builder.load(places[arguments[0]], align=self.itemsize))
            elif name == "scalar":
                values.append(constants[arguments[0]])
            else:
                values.append(self._apply(name, [values[position] for position in arguments]))
        return values

    def _apply(self, name: str, operands: list[Any]) -> Any:
        builder = self.builder
        if name == "less":  # 1 or 0, so that a comparison also works as a number
            return builder.uitofp(builder.fcmp_ordered("<", *operands), self.vector)
        if name == "where":
            condition = builder.fcmp_ordered("!=", operands[0], self.vector(None))
            return builder.select(condition, *operands[1:])
        if name in _ARITHMETIC:
            return getattr(builder, _ARITHMETIC[name])(*operands)
        symbol = f"{_FUNCTIONS[name]}.v{self.lanes}f{8 * self.itemsize}"
        kind = ir.FunctionType(self.vector, [self.vector])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), operands)

    def _double(self, address: Any, position: int) -> Any:
        return self.builder.inttoptr(
            self.builder.add(address, _I64(8 * position)), _F64.as_pointer()
        )

    def _spread(self, double: Any) -> Any:
        builder = self.builder
        number = double if self.itemsize == 8 else builder.fptrunc(double, self.vector.element)
        first = builder.insert_element(self.vector(None), number, _I32(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_I32, self.lanes)(None))
