"""The CPU kernels: half types bit by bit, and every length, alignment and number of sources."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import kvstore
from kvstore.arrays.intake import address_of
from kvstore.kernels import cpu
from kvstore.kernels.sweep import Operands, Segments, Sweep
from support.reference import total
from support.stores import assert_same, noise

HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]


def converted(source, dtype):
    target = np.empty(source.shape, dtype)
    segments = Segments.build(target.dtype, [target.size], value=address_of(target))
    cpu.run(Sweep(segments, Operands.row([address_of(source)]), source_dtype=source.dtype))
    return target


def assert_same_bits(got, expected):
    is_nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(got), is_nan)
    bits = f"u{got.itemsize}"
    np.testing.assert_array_equal(got.view(bits)[~is_nan], expected.view(bits)[~is_nan])


@pytest.mark.parametrize("half", HALVES, ids=str)
@np.errstate(all="ignore")
def test_half_conversion_widens_every_value_exactly(half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    assert_same_bits(converted(every, np.float32), every.astype(np.float32))


@pytest.mark.parametrize("half", HALVES, ids=str)
@np.errstate(all="ignore")
def test_half_conversion_rounds_to_even_on_both_sides_of_every_tie(half):
    # Every value of either type, and every tie between two, ends in twelve zero bits.
    grid = np.arange(2**20, dtype=np.uint32) << 12
    singles = np.concatenate([grid - 1, grid, grid + 1]).view(np.float32)
    assert_same_bits(converted(singles, half), singles.astype(half))


@pytest.mark.slow
def test_halves_also_convert_on_a_processor_with_no_instructions_for_them():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "half_conversion"]
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
    assert "4 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8"])
def test_any_length_offset_and_number_of_sources_is_summed_and_nothing_else_is_written(dtype):
    lengths = [1, 2, 15, 16, 17, 63, 64, 65, 511, 512, 513, 1023, 1025, 4095, 4097, 9001]
    with kvstore.create("local") as kv:
        for key, length in enumerate(lengths):
            kv.init(key, np.zeros(length, dtype))
            for count in (1, 2, 3, 4, 5, 9):
                values = [noise((count, n), length + n, dtype)[n:] for n in range(count)]
                canvas = np.full(length + 80, 7, dtype)
                expected = canvas.copy()
                kv.pushpull(key, values, canvas[count:][:length])
                expected[count:][:length] = total(values)
                assert_same(canvas, expected)


def test_a_group_large_enough_for_threads_and_streaming_stores_gives_the_same_bits():
    sizes = [3_000_001, 5, 700_003]
    firsts = [noise(key, size) for key, size in enumerate(sizes)]
    grads = [[first[::-1].copy(), first * first] for first in firsts]
    canvases = [np.full(size + 9, 7, "float32") for size in sizes]
    with kvstore.create("local") as kv:
        kv.init(range(3), firsts)
        kv.set_optimizer(kvstore.optimizer.create("sgd", learning_rate=0.25))
        kv.pushpull(range(3), grads, [canvas[3:-6] for canvas in canvases])
    for first, pair, canvas in zip(firsts, grads, canvases, strict=True):
        assert_same(canvas, np.pad(first - total(pair) / 4, (3, 6), constant_values=7))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_integers_wrap_as_in_numpy(dtype):
    values = [np.array([np.iinfo(dtype).max, np.iinfo(dtype).min, 3], dtype)] * 3
    with kvstore.create("local") as kv:
        kv.init(0, values[0])
        kv.push(0, values)
        assert_same(kv.pull(0), total(values))


def test_ctrl_c_leaves_no_threaded_sweep_half_done():
    done = []

    def function(table, first, stop):
        done.extend(range(first, stop))
        if len(done) == stop - first:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cpu._run_threaded(function, Segments.build(np.dtype("f"), [10] * 50).table, 1, ())
    assert sorted(done) == list(range(50))
