"""Records elementwise arithmetic, so that one formula can be compiled for the CPU and the GPU.

A formula is ordinary Python over `Value` symbols. Each number that meets a symbol becomes a
run-time scalar, so a new learning rate gives the same `Program` and needs no new kernel, and
arithmetic among numbers is done once, in double precision.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

# (name, *arguments). The arguments of "input" and "scalar" are positions in those lists;
# all others are positions of earlier operations.
Operation: TypeAlias = tuple[str, *tuple[int, ...]]
Operand: TypeAlias = "Value | float"

_new = object.__new__


class Program(NamedTuple):
    """The shape of a formula. Input 0 is the gradient, 1 the weight, and the rest are state."""

    operations: tuple[Operation, ...]
    results: tuple[int, ...]  # the new weight and state; empty when it only measures
    squared: tuple[int, ...]  # operations whose squares are summed over a key, for `norm`


class Rule(NamedTuple):
    """A program with its scalars: what one update does to each element."""

    program: Program
    scalars: tuple[float, ...]


def _operator(name: str, is_reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    def apply(own: "Value", other: Operand) -> "Value":
        tape, left = own.tape, own.position
        right = other.position if type(other) is Value else tape.position(other)
        result = _new(Value)  # `Value(...)`, without the call: this runs at every step
        result.tape, result.position = tape, len(tape.operations)
        tape.operations.append((name, right, left) if is_reflected else (name, left, right))
        return result

    return apply


class Value:
    """One element of an array, as a symbol. It supports + - * /, abs, < and >."""

    __slots__ = ("position", "tape")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to this class

    def __init__(self, tape: "_Tape", operation: Operation) -> None:
        self.tape = tape
        self.position = len(tape.operations)
        tape.operations.append(operation)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", is_reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", is_reflected=True)

    def __neg__(self) -> "Value":
        return self * -1.0

    def __abs__(self) -> "Value":
        return Value(self.tape, ("abs", self.position))

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on an element; use where(condition, a, b)")

    def __eq__(self, other: object) -> bool:
        raise TypeError("a formula compares elements with < and > only")


class _Tape:
    def __init__(self, sums: Sequence[float] | None) -> None:
        self.operations: list[Operation] = []
        self.scalars: list[float] = []
        self.squared: list[int] = []
        self.sums = sums

    def position(self, operand: Operand) -> int:
        if type(operand) is Value:
            return operand.position
        self.operations.append(("scalar", len(self.scalars)))
        self.scalars.append(float(operand))  # type: ignore[arg-type]
        return len(self.operations) - 1


def sqrt(x: Value) -> Value:
    return Value(x.tape, ("sqrt", x.position))


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    """`yes` where `condition`, a comparison, holds, and `no` elsewhere."""
    tape = condition.tape
    if tape.operations[condition.position][0] != "less":
        raise TypeError("the condition of where() must be a comparison")
    return Value(tape, ("where", condition.position, tape.position(yes), tape.position(no)))


def maximum(x: Value, y: Operand) -> Value:
    """The larger of the two. A NaN in `x` is kept."""
    return where(x < y, y, x)


def clip(x: Value, limit: float | None) -> Value:
    """`x` held within ±limit, if there is one. A NaN is kept."""
    return x if limit is None else where(x > limit, limit, maximum(x, -limit))


def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, x))


def norm(x: Value) -> float:
    """The Euclidean norm of `x` over its whole key, on every server. It costs an extra pass.

    `x` must not itself depend on a norm.
    """
    tape = x.tape
    tape.squared.append(x.position)
    return 1.0 if tape.sums is None else math.sqrt(tape.sums[len(tape.squared) - 1])


def trace(
    formula: Callable[..., Sequence[Value]], states: int, sums: Sequence[float] | None = None
) -> Rule:
    """Record `formula(gradient, weight, *state)`, which returns the new weight and state.

    If it calls `norm`, the rule only measures. Trace again with the measured `sums` of squares
    for the rule that updates.
    """
    tape = _Tape(sums)
    results = formula(*[Value(tape, ("input", position)) for position in range(2 + states)])
    if len(results) != 1 + states:
        raise TypeError(f"expected the weight and {states} state values, got {len(results)} values")
    positions = tuple([tape.position(result) for result in results])
    if tape.squared and sums is None:
        program = Program(tuple(tape.operations[: max(tape.squared) + 1]), (), tuple(tape.squared))
    else:
        program = Program(tuple(tape.operations), positions, ())
    return Rule(program, tuple(tape.scalars))
