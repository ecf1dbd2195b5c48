"""Stands in for the CUDA sweep on fake GPUs: it reads the launch's tables and runs the CPU's."""

import ast

import numpy as np

from kvstore.arrays.dtypes import BY_NAME, HALVES, Indices, widened
from kvstore.kernels import cuda_source
from kvstore.kernels.cuda_source import TILE, WARP, Arguments, Variant
from kvstore.kernels.sweep import ASSIGN, NOTHING, SIZE, Operands, Rules, Segments, Sweep
from kvstore.kernels.trace import Program, Rule
from kvstore.testing.fake_cupy.kernels import Launch, emulator


@emulator(cuda_source.NAME)
def emulate_sweep(launch: Launch) -> None:
    from kvstore.kernels import cpu  # this loads numba, which pytest's start should not wait for

    dtype, source_dtype, programs, master = ast.literal_eval(launch.source.split("\n", 1)[0][3:])
    variant = Variant(dtype, source_dtype, tuple(Program(*fields) for fields in programs), master)
    given = Arguments(*map(int, launch.args))
    sweep = _decode(launch, variant, given)
    tiles = -(-sweep.segments.table[SIZE] // TILE)
    tile_ends = _words(launch, given.tile_ends, given.segments)
    if (tile_ends != tiles.cumsum()).any() or launch.grid[0] * launch.block[0] < WARP * tiles.sum():
        raise ValueError("the launch does not cover its segments")
    _declare(launch, variant, sweep)
    if not variant.squares:
        cpu.run(sweep)
        return
    sums = launch.write(given.sums, tile_ends[-1] * variant.squares, np.float64)
    sums[:] = 0
    sums.reshape(-1, variant.squares)[tile_ends[tiles > 0] - 1] = cpu.measure(sweep)[tiles > 0]


def _words(launch: Launch, address: int, count: int) -> Indices:
    return launch.read(address, count, np.int64).copy()


def _decode(launch: Launch, variant: Variant, given: Arguments) -> Sweep:
    dtype = BY_NAME[variant.dtype]
    table = _words(launch, given.table, 6 * given.segments).reshape(6, -1)
    size, row, *_ = table

    def operands(starts_at: int, addresses_at: int) -> Operands:
        if not addresses_at:
            return NOTHING
        starts = _words(launch, starts_at, row.max() + 2)
        return Operands(starts, _words(launch, addresses_at, starts[-1]))

    rules = None
    if variant.programs:
        choice = _words(launch, given.choice, given.segments) if given.choice else None
        count = 1 if choice is None else max(1, choice.max() + 1)
        scalars = launch.read(given.scalars, count * given.width, widened(dtype))
        programs = [variant.programs[n] for n in _words(launch, given.programs, count)]
        rows = map(tuple, scalars.reshape(count, given.width).tolist())
        rules = Rules(tuple(map(Rule, programs, rows)), choice, variant.master)
    return Sweep(
        Segments(table, dtype, int(size.sum()) * dtype.itemsize),
        operands(given.source_starts, given.sources),
        operands(given.out_starts, given.outs),
        given.divisor,
        rules,
        given.base,
        BY_NAME[variant.source_dtype],
    )


def _declare(launch: Launch, variant: Variant, sweep: Sweep) -> None:
    dtype, source_dtype = BY_NAME[variant.dtype], BY_NAME[variant.source_dtype]
    states = variant.states + (variant.master and dtype in HALVES)
    change = launch.read if variant.squares else launch.write
    choice = sweep.rules.choice if sweep.rules else None
    for segment, column in enumerate(sweep.segments.table.T.tolist()):
        size, row, offset, value, state, stride = column
        sources = _row(sweep.sources, row)
        for source in sources:
            launch.read(source + offset * source_dtype.itemsize, size, source_dtype)
        (change if sources else launch.read)(sweep.base + value, size, dtype)
        if sources and (choice is None or choice[segment] != ASSIGN):
            for number in range(states):
                change(state + number * stride, size, widened(dtype))
        for out in _row(sweep.outs, row):
            launch.write(out + offset * dtype.itemsize, size, dtype)


def _row(operands: Operands, row: int) -> list[int]:
    starts, addresses = operands
    return addresses[starts[row] : starts[row + 1]].tolist() if len(addresses) else []
