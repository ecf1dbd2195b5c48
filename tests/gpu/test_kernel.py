"""The CUDA text compiles, and computes what the CPU kernel does.

It runs on a GPU if there is one. Otherwise it is built as host C++: no emulator is involved.
"""

import ctypes
import functools
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from kvstore import optimizer
from kvstore.arrays.dtypes import BY_NAME, FLOATS, HALVES, widened
from kvstore.arrays.intake import address_of
from kvstore.arrays.keys import Directory, KeySpec
from kvstore.comm.gpus import Gpus
from kvstore.compression import Compression, Sender
from kvstore.kernels import cpu, cuda_source
from kvstore.kernels.cuda import encode
from kvstore.kernels.cuda_source import Variant
from kvstore.kernels.rows import summed_rows
from kvstore.kernels.sweep import Operands
from kvstore.optimizer.base import _KINDS
from kvstore.table import VALUE, Table
from support.gpus import real_gpus
from support.stores import assert_same, noise

OPTIMIZERS = sorted(name for name, kind in _KINDS.items() if kind.__module__.startswith("kvstore."))
SIZES = [1, 3, 0, 4, 130, 512, 513, 4096 + 7, 2048]
CUPY_OPTIONS = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space"]


def configured(name, **settings):
    chosen = optimizer.create(name, wd=0.01, clip_gradient=1.5, rescale_grad=0.5, **settings)
    if hasattr(chosen, "momentum"):
        chosen.momentum = 0.9
    return chosen


def all_variants():
    """Programs that take as much state share a kernel, which makes this quick."""
    formulas = [configured(name) for name in OPTIMIZERS] + list(map(optimizer.create, OPTIMIZERS))
    for kind in "1bit", "2bit", "topk":
        formulas.append(Sender(Compression(kind), Directory(), cpu).table.optimizer)
    kernels = {}
    for formula in formulas:
        for sums in None, (1.0, 1.0):
            program = formula.rule(0.1, formula.wd, 0, sums).program
            kind = len(formula.state_names()), bool(program.squared)
            kernels.setdefault(kind, {})[program] = None
    for dtype in BY_NAME.values():
        for source in {dtype, widened(dtype)}:
            yield Variant(dtype.name, source.name, (), False)
        for programs in kernels.values() if dtype in FLOATS else ():
            yield Variant(dtype.name, dtype.name, tuple(programs), dtype.name == "float16")
    yield from (Variant("float32", half.name, (), False) for half in HALVES)


def test_nvrtc_compiles_every_formula_for_every_dtype():
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    for variant in all_variants():
        program = nvrtc.createProgram(cuda_source.source(variant), "sweep.cu", [], [])
        try:
            nvrtc.compileProgram(program, ["-arch=sm_90", *CUPY_OPTIONS, *cuda_source.OPTIONS])
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        assert cuda_source.NAME.encode() in nvrtc.getCUBIN(program)
        nvrtc.destroyProgram(program)


def host_built(folder):
    """The CPU backend, with the CUDA text in place of its kernel."""

    @functools.cache
    def build(variant):
        library = folder / f"{build.cache_info().currsize}.so"
        text = f"{cuda_source.source(variant)}\nLAUNCHER({cuda_source.NAME})"
        shims = Path(__file__).with_name("host_shims.h")
        # A misaligned vector would fault on a GPU. Here the sanitizer prints it.
        flags = ["-shared", "-fPIC", "-fsanitize=alignment", "-ffp-contract=off", "-fwrapv"]
        command = ["g++", "-xc++", "-", "-include", shims, *flags, "-o", library]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(library).launch

    def run(sweep):
        encoded = encode(sweep)
        squares = encoded.variant.squares
        words = np.concatenate([*encoded.arrays, np.zeros(encoded.tiles * squares, np.int64)])
        arguments = np.array(encoded.arguments(address_of(words)), np.int64)
        build(encoded.variant)(encoded.blocks, 256, ctypes.c_void_p(address_of(arguments)))
        if squares:
            by_tile = words[-encoded.tiles * squares :].view(np.float64).reshape(-1, squares)
            return np.array([tiles.sum(0) for tiles in np.split(by_tile, encoded.arrays[1][:-1])])

    shared = {name: getattr(cpu, name) for name in ("zeros", "active", "write", "read")}
    return SimpleNamespace(**shared, run=run, measure=run)


@pytest.fixture(scope="module")
def kernel_backend(tmp_path_factory):
    if real_gpus():
        return Gpus(timeout=60).rank(0)
    if shutil.which("g++") is None:
        pytest.skip("needs a GPU or g++")
    return host_built(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def compare(kernel_backend, capfd):
    def check(scenario, tolerance=0):
        for got, expected in zip(scenario(kernel_backend), scenario(cpu), strict=True):
            if tolerance:
                np.testing.assert_allclose(got, expected, tolerance, tolerance)
            else:
                assert_same(got, expected)
        assert "runtime error" not in capfd.readouterr().err

    return check


def on(backend, host, shift=0):
    """`host` in the backend's memory, `shift` elements off its alignment."""
    array = backend.zeros((host.size + shift,), host.dtype)[shift:]
    backend.write(array, host.ravel())
    return array


def addresses(rows):
    return Operands.of(np.array([list(map(address_of, row)) for row in rows], np.int64))


def table_of(backend, dtype, shapes, chosen):
    directory, table = Directory(), Table(backend)
    directory.add(KeySpec(key, shape, dtype, key != 3) for key, shape in enumerate(shapes))
    for entry in table.add([(spec, 0, spec.size) for spec in directory]):
        backend.write(entry.value, noise(entry.spec.key, entry.spec.size, dtype))
    table.configure(chosen)
    return table, table.select_keys(directory.select(tuple(range(len(shapes)))))[0]


def contents(table):
    names = [(entry, name) for entry in table.entries for name in (VALUE, *entry.state_names)]
    return [table.backend.read(table.array(entry, name)).copy() for entry, name in names]


def train(dtype, chosen, backend, source_dtype=None):
    """Steps with one, two and three sources. In the last, sources and outs are misaligned."""
    table, selection = table_of(backend, dtype, [(size,) for size in SIZES], chosen)
    results = []
    for step, (source_shift, out_shift) in enumerate([(0, 0), (0, 1), (3, 0)]):
        hosts = [
            [noise([step, size, n], size, source_dtype or dtype) for n in range(step + 1)]
            for size in SIZES
        ]
        sources = [[on(backend, host, source_shift) for host in row] for row in hosts]
        outs = [[on(backend, np.ones(size, dtype), n) for n in (0, out_shift)] for size in SIZES]
        divisor = step + 1 if dtype in FLOATS else 1
        table.update(selection, addresses(sources), addresses(outs), divisor, None, source_dtype)
        results += [backend.read(out).copy() for row in outs for out in row]
    table.read(selection, addresses(outs := [[on(backend, np.ones(n, dtype))] for n in SIZES]))
    return results + contents(table) + [backend.read(out).copy() for (out,) in outs]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_matches_the_cpu(compare, name):
    chosen = configured(name, lr_mult={1: 0.5, 7: 2}, wd_mult={4: 0})
    # Only the order in which a norm is summed differs.
    compare(functools.partial(train, BY_NAME["float32"], chosen), 1e-6 * (name == "lamb"))


@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=BY_NAME)
def test_sums_of_every_dtype_match_the_cpu(compare, dtype):
    compare(functools.partial(train, dtype, None))


@pytest.mark.parametrize(
    ("dtype", "master", "source"),
    [
        ("float64", False, "float64"),
        ("float16", True, "float16"),
        ("float16", False, "float32"),
        ("bfloat16", True, "float32"),
        ("bfloat16", False, "bfloat16"),
        ("float32", True, "bfloat16"),
    ],
)
def test_mixed_precision_matches_the_cpu(compare, dtype, master, source):
    chosen = configured("adam", multi_precision=master)
    compare(lambda backend: train(BY_NAME[dtype], chosen, backend, BY_NAME[source]))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_halves_round_as_on_the_cpu(compare, dtype):
    edges = [np.nan, np.inf, -np.inf, 65519, 65520, 3e38, 6e-8, 2.98e-8, 1 + 2**-11, 1 + 2**-8]
    wide = np.array([*edges, 1 + 3 * 2**-11, 1 + 3 * 2**-8, -0.0], np.float32)

    def scenario(backend):
        table, selection = table_of(backend, dtype, [wide.shape], None)
        source = on(backend, wide)
        table.update(selection, addresses([[source]]), source_dtype=wide.dtype)
        return contents(table)

    compare(scenario)


def test_thousands_of_short_rows_match_the_cpu(compare):
    dtype, ids = BY_NAME["float32"], np.random.default_rng(0).integers(0, 5000, 4000)

    def scenario(backend):
        table, selection = table_of(backend, dtype, [(5000, 6)], configured("adagrad"))
        rows = on(backend, noise(1, (len(ids), 6)))
        table.update_rows(selection, summed_rows([(ids, address_of(rows))], 24), 2, None)
        return contents(table)

    compare(scenario)
