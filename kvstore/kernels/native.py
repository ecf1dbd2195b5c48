"""What the CPU kernels need below the level of numba's Python: raw memory, half types, vectors."""

import types as python_types
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE_BYTES = 64

_I8, _I16, _I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)


def variant(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """`function` under a name of its own, and so with cache files of its own.

    numba numbers the files of one function without a lock, so two processes that compile
    different variants at once could each load the other's code.
    """
    assert isinstance(function, python_types.FunctionType)
    function.__name__ = function.__qualname__ = name
    return function


@intrinsic
def pointer(context: Any, address: Any, element: Any) -> Any:
    """`address` as a pointer to elements of the NumPy type `element`."""
    result = types.CPointer(element.dtype)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, element), emit


@intrinsic
def stack_bytes(context: Any, count: Any) -> Any:
    """The address of `count` aligned bytes on the stack."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.ArrayType(_I8, count.literal_value))
        memory.align = LINE_BYTES
        return builder.ptrtoint(memory, cgutils.intp_t)

    return types.int64(count), emit


# numba has no half types, so their bits travel as integers: float16 as uint16, bfloat16 as int16.


@intrinsic
def widen(context: Any, element: Any) -> Any:
    """A half type's bits as float32; any other element as it is."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (bits,) = arguments
        if element == types.uint16:
            return _widen_float16(context, builder, bits)
        if element == types.int16:
            return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), ir.FloatType())
        return bits

    return (types.float32 if element in (types.uint16, types.int16) else element)(element), emit


@intrinsic
def narrow(context: Any, number: Any, element: Any) -> Any:
    """`number` as an element of the NumPy type `element`, rounded to nearest even."""
    target = element.dtype

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if target == types.uint16:
            return _narrow_float16(context, builder, arguments[0])
        if target == types.int16:
            bits = builder.bitcast(arguments[0], _I32)
            is_nan = builder.fcmp_unordered("uno", arguments[0], arguments[0])
            rounded = builder.select(is_nan, _I32(0x7FC0), _shift_to_even(builder, bits, 16))
            return builder.trunc(rounded, _I16)
        return context.cast(builder, arguments[0], number, target)

    return target(number, element), emit


def _shift_to_even(builder: Any, bits: Any, places: int) -> Any:
    odd = builder.and_(builder.lshr(bits, _I32(places)), _I32(1))
    bias = builder.add(odd, _I32((1 << places - 1) - 1))
    return builder.lshr(builder.add(bits, bias), _I32(places))


def _converts_float16(context: Any) -> bool:
    # Without the instructions, LLVM would call a run-time library that numba does not link.
    triple, _, features = context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))


def _widen_float16(context: Any, builder: Any, bits: Any) -> Any:
    single = ir.FloatType()
    if _converts_float16(context):
        return builder.fpext(builder.bitcast(bits, ir.HalfType()), single)
    wide = builder.zext(bits, _I32)
    magnitude = builder.shl(builder.and_(wide, _I32(0x7FFF)), _I32(13))
    scaled = builder.fmul(builder.bitcast(magnitude, single), single(2.0**112))
    special = builder.icmp_unsigned(">=", magnitude, _I32(0x7C00 << 13))
    exponent = builder.select(special, _I32(0x7F800000), _I32(0))
    sign = builder.shl(builder.and_(wide, _I32(0x8000)), _I32(16))
    result = builder.or_(builder.bitcast(scaled, _I32), builder.or_(exponent, sign))
    return builder.bitcast(result, single)


def _narrow_float16(context: Any, builder: Any, number: Any) -> Any:
    single = ir.FloatType()
    if _converts_float16(context):
        return builder.bitcast(builder.fptrunc(number, ir.HalfType()), _I16)
    bits = builder.bitcast(number, _I32)
    magnitude = builder.and_(bits, _I32(0x7FFFFFFF))
    result = _shift_to_even(builder, builder.sub(magnitude, _I32(112 << 23)), 13)
    # Adding 0.5 leaves a subnormal's rounded bits at the bottom of the sum.
    lifted = builder.bitcast(builder.fadd(builder.bitcast(magnitude, single), single(0.5)), _I32)
    for relation, bound, instead in (
        ("<", 113 << 23, builder.sub(lifted, _I32(126 << 23))),
        (">=", 143 << 23, _I32(0x7C00)),
        (">", 255 << 23, _I32(0x7E00)),
    ):
        applies = builder.icmp_unsigned(relation, magnitude, _I32(bound))
        result = builder.select(applies, instead, result)
    sign = builder.and_(builder.lshr(bits, _I32(16)), _I32(0x8000))
    return builder.trunc(builder.or_(result, sign), _I16)


@intrinsic
def move_bytes(context: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, origin = (builder.inttoptr(address, _I8.as_pointer()) for address in arguments[:2])
        cgutils.raw_memmove(builder, to, origin, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def stream_line(context: Any, target: Any, source: Any) -> Any:
    """Copy one cache line to an aligned `target` without first reading it into the cache."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = ir.VectorType(_I32, LINE_BYTES // 4).as_pointer()
        to, origin = (builder.inttoptr(address, line) for address in arguments)
        store = builder.store(builder.load(origin, align=1), to, align=LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def fence(context: Any) -> Any:
    """Make streamed lines visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        line = builder.inttoptr(arguments[0], _I8.as_pointer())
        builder.call(function, [line, _I32(0), _I32(3), _I32(1)])  # to read, keep close, data

    return types.void(types.int64), emit


@intrinsic
def call(context: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at the address `function` with a tuple of 64-bit integers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(arguments))
        target = builder.inttoptr(values[0], kind.as_pointer())
        builder.call(target, cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit
