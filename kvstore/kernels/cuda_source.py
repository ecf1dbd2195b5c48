"""The sweep as CUDA source, with the traced programs written into it.

Segments are cut into tiles, and each warp takes one, so that a few large parts and thousands of
short rows both fill the GPU. The source includes no header, so NVRTC alone can compile it.
"""

from typing import NamedTuple

from kvstore.arrays.dtypes import BY_NAME, FLOAT32, HALVES, widened
from kvstore.kernels import sweep
from kvstore.kernels.trace import Program

NAME = "kvstore_sweep"
OPTIONS = ("--fmad=false",)  # round as the CPU does; memory is the limit, not arithmetic
TILE = 512  # elements
WARP = 32
WARPS_PER_BLOCK = 8

_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int32": "int",
    "int64": "long long",
}
_EXPRESSIONS = {
    "add": "v{0} + v{1}",
    "subtract": "v{0} - v{1}",
    "multiply": "v{0} * v{1}",
    "divide": "v{0} / v{1}",
    "less": "v{0} < v{1} ? 1 : 0",
    "where": "v{0} != 0 ? v{1} : v{2}",
    "sqrt": "sqrt{f}(v{0})",
    "abs": "fabs{f}(v{0})",
    "input": "x[{0}]",
    "scalar": "scalars[{0}]",
}


class Variant(NamedTuple):
    """What is fixed when a kernel is compiled."""

    dtype: str
    source_dtype: str
    programs: tuple[Program, ...]
    master: bool

    @property
    def states(self) -> int:
        """How many state arrays the programs take, not counting a master weight."""
        operations = self.programs[0].operations if self.programs else ()
        return max(0, sum(name == "input" for name, *_ in operations) - 2)

    @property
    def squares(self) -> int:
        """How many sums the programs measure; 0 if they update."""
        return max((len(program.squared) for program in self.programs), default=0)


class Arguments(NamedTuple):
    """The kernel's parameters. The first ten are addresses, and 0 stands for an empty array."""

    table: int
    tile_ends: int  # how many tiles there are up to the end of each segment
    source_starts: int
    sources: int
    out_starts: int
    outs: int
    choice: int
    programs: int  # for each rule, a position in `Variant.programs`
    scalars: int  # a row of `width` for each rule, of the widened dtype
    sums: int  # a row of float64 for each tile
    segments: int
    width: int
    base: int
    divisor: int


def source(variant: Variant) -> str:
    """The kernel's text. Its first line is `variant` as a literal."""
    dtype = BY_NAME[variant.dtype]
    constants = {
        **{name: getattr(sweep, name) for name in _SWEEP_CONSTANTS},
        "TILE": TILE,
        "WARP": WARP,
        "WARPS_PER_BLOCK": WARPS_PER_BLOCK,
        "STATES": variant.states,
        "SQUARES": variant.squares,
        "HAS_RULES": bool(variant.programs),
        "MASTER": variant.master and dtype in HALVES,
        "SOURCES_ARE_STORED": variant.dtype == variant.source_dtype,
    }
    suffix = "f" if widened(dtype) == FLOAT32 else ""
    lines = [
        f"// {tuple(variant._replace(programs=tuple(map(tuple, variant.programs))))}",  # type: ignore[arg-type]
        *(f"constexpr int {name} = {int(value)};" for name, value in constants.items()),
        _HALF_TYPES,
        f"typedef {_C_TYPES[variant.dtype]} Stored;",
        f"typedef {_C_TYPES[variant.source_dtype]} Source;",
        f"typedef {_C_TYPES[widened(dtype).name]} Wide;",
        "INLINE void formula(int program, Wide* x, const Wide* scalars, double* squares) {",
    ]
    for position, program in enumerate(variant.programs):
        is_last = position == len(variant.programs) - 1
        lines += ["  {" if is_last else f"  if (program == {position}) {{"]
        lines += [f"    {line}" for line in _statements(program, suffix)]
        lines += ["    return;", "  }"]
    return "\n".join([*lines, "}", _KERNEL])


def _statements(program: Program, suffix: str) -> list[str]:
    lines = [
        f"const Wide v{position} = {_EXPRESSIONS[name].format(*arguments, f=suffix)};"
        for position, (name, *arguments) in enumerate(program.operations)
    ]
    lines += [f"x[{1 + n}] = v{result};" for n, result in enumerate(program.results)]
    return lines + [f"squares[{n}] += (double)v{v} * v{v};" for n, v in enumerate(program.squared)]


_SWEEP_CONSTANTS = ("SIZE", "ROW", "OFFSET", "VALUE", "STATE", "STRIDE", "ASSIGN")

_HALF_TYPES = r"""
#define INLINE __device__ __forceinline__
typedef long long i64;

#ifdef __CUDACC__
INLINE float from_float16(unsigned short bits) {
  float number;
  asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
  return number;
}
INLINE unsigned short to_float16(float number) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(number));
  return bits;
}
#endif

struct Float16 { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

template <typename T> INLINE T widen(T number) { return number; }
INLINE float widen(Float16 half) { return from_float16(half.bits); }
INLINE float widen(BFloat16 half) { return __uint_as_float((unsigned)half.bits << 16); }

template <typename T> INLINE void narrow(T& target, T number) { target = number; }
INLINE void narrow(Float16& target, float number) { target.bits = to_float16(number); }
INLINE void narrow(BFloat16& target, float number) {
  const unsigned bits = __float_as_uint(number);
  target.bits = number != number ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
"""

_KERNEL = r"""
// Loops of unknown length stay rolled: fewer registers let more warps wait on memory at once.
constexpr int LANES = 4;  // elements that a thread moves at once, where addresses allow

template <typename T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack { T at[N]; };

template <typename T, int N> INLINE Pack<T, N>& pack(i64 address, i64 element) {
  return *(Pack<T, N>*)(address + element * (i64)sizeof(T));
}

template <typename T> INLINE i64 misalignment(i64 address, i64 element) {
  return (address + element * (i64)sizeof(T)) & (i64)(alignof(Pack<T, LANES>) - 1);
}

template <typename T, int N> INLINE Pack<Wide, N> widened(const Pack<T, N> given) {
  Pack<Wide, N> wide;
  for (int n = 0; n < N; ++n) wide.at[n] = (Wide)widen(given.at[n]);
  return wide;
}

struct Segment {
  i64 value, state, stride, offset;
  const i64 *sources, *outs;
  int source_count, out_count, program, divisor;
  const Wide* scalars;
};

template <int N> INLINE Pack<Wide, N> summed(const Segment& s, i64 i) {
  Pack<Wide, N> sum = widened(pack<Source, N>(s.sources[0], s.offset + i));
#pragma unroll 1
  for (int source = 1; source < s.source_count; ++source) {
    const Pack<Wide, N> next = widened(pack<Source, N>(s.sources[source], s.offset + i));
    for (int n = 0; n < N; ++n) sum.at[n] += next.at[n];
  }
  if (s.divisor != 1)
    for (int n = 0; n < N; ++n) sum.at[n] /= (Wide)s.divisor;
  return sum;
}

template <int N> INLINE Pack<Wide, N> updated(const Segment& s, i64 i, double* squares) {
  const i64 state = s.state + MASTER * s.stride;
  Pack<Wide, N> arrays[2 + STATES];  // gradient, weight, state
  arrays[1] = MASTER ? pack<Wide, N>(s.state, i) : widened(pack<Stored, N>(s.value, i));
#pragma unroll
  for (int a = 0; a < STATES; ++a) arrays[2 + a] = pack<Wide, N>(state + a * s.stride, i);
  arrays[0] = summed<N>(s, i);
#pragma unroll
  for (int n = 0; n < N; ++n) {
    Wide x[2 + STATES];
    for (int a = 0; a < 2 + STATES; ++a) x[a] = arrays[a].at[n];
    formula(s.program, x, s.scalars, squares);
    for (int a = 1; a < 2 + STATES; ++a) arrays[a].at[n] = x[a];
  }
  if (!SQUARES) {
    if (MASTER) pack<Wide, N>(s.state, i) = arrays[1];
#pragma unroll
    for (int a = 0; a < STATES; ++a) pack<Wide, N>(state + a * s.stride, i) = arrays[2 + a];
  }
  return arrays[1];
}

// N elements of a segment, from element i.
template <int N> INLINE void step(const Segment& s, i64 i, double* squares) {
  const bool has_rule = HAS_RULES && s.program != ASSIGN;
  if (SQUARES) {
    if (has_rule && s.source_count) updated<N>(s, i, squares);
    return;
  }
  Pack<Stored, N> result;
  if (!s.source_count) {
    result = pack<Stored, N>(s.value, i);
  } else if (SOURCES_ARE_STORED && !has_rule && s.source_count == 1 && s.divisor == 1) {
    result = pack<Stored, N>(s.sources[0], s.offset + i);
  } else {
    const Pack<Wide, N> wide = has_rule ? updated<N>(s, i, squares) : summed<N>(s, i);
    for (int n = 0; n < N; ++n) narrow(result.at[n], wide.at[n]);
  }
  if (s.source_count) pack<Stored, N>(s.value, i) = result;
#pragma unroll 1
  for (int out = 0; out < s.out_count; ++out) pack<Stored, N>(s.outs[out], s.offset + i) = result;
}

INLINE bool is_aligned(const Segment& s) {
  i64 off = misalignment<Stored>(s.value, 0);
  if (s.program != ASSIGN && STATES + MASTER > 0) off |= misalignment<Wide>(s.state, 0);
  if (s.program != ASSIGN && STATES + MASTER > 1) off |= misalignment<Wide>(s.stride, 0);
#pragma unroll 1
  for (int n = 0; n < s.source_count; ++n) off |= misalignment<Source>(s.sources[n], s.offset);
#pragma unroll 1
  for (int n = 0; n < s.out_count; ++n) off |= misalignment<Stored>(s.outs[n], s.offset);
  return !off;
}

extern "C" __global__ void kvstore_sweep(
    const i64* __restrict__ table, const i64* __restrict__ tile_ends,
    const i64* __restrict__ source_starts, const i64* __restrict__ sources,
    const i64* __restrict__ out_starts, const i64* __restrict__ outs,
    const i64* __restrict__ choice, const i64* __restrict__ programs,
    const Wide* __restrict__ scalars, double* __restrict__ sums,
    long long segments, long long width, long long base, long long divisor) {
  const int lane = threadIdx.x % WARP;
  const i64 tile = (i64)blockIdx.x * WARPS_PER_BLOCK + threadIdx.x / WARP;
  if (tile >= tile_ends[segments - 1]) return;  // the whole warp leaves

  i64 found = 0;  // the first segment that ends after this tile
  for (i64 last = segments - 1; found < last;) {
    const i64 middle = (found + last) / 2;
    if (tile_ends[middle] > tile) last = middle; else found = middle + 1;
  }
  const i64* column = table + found;
  const i64 row = column[ROW * segments];
  const i64 rule = !HAS_RULES ? ASSIGN : choice ? choice[found] : 0;
  Segment s;
  s.value = base + column[VALUE * segments];
  s.state = column[STATE * segments];
  s.stride = column[STRIDE * segments];
  s.offset = column[OFFSET * segments];
  s.sources = sources ? sources + source_starts[row] : sources;
  s.source_count = sources ? source_starts[row + 1] - source_starts[row] : 0;
  s.outs = outs ? outs + out_starts[row] : outs;
  s.out_count = outs ? out_starts[row + 1] - out_starts[row] : 0;
  s.program = rule == ASSIGN ? ASSIGN : programs[rule];
  s.scalars = rule == ASSIGN ? scalars : scalars + rule * width;
  s.divisor = divisor;

  const i64 start = (tile - (found ? tile_ends[found - 1] : 0)) * TILE;
  const i64 left = column[SIZE * segments] - start;
  const int count = left < TILE ? left : TILE;
  const int packed = is_aligned(s) ? count - count % LANES : 0;
  double squares[SQUARES + 1] = {};
#pragma unroll 1
  for (int i = lane * LANES; i < packed; i += WARP * LANES) step<LANES>(s, start + i, squares);
#pragma unroll 1
  for (int i = packed + lane; i < count; i += WARP) step<1>(s, start + i, squares);

  // No atomics: the host adds up the tiles, so a norm is the same on every run.
  for (int n = 0; n < SQUARES; ++n) {
    for (int gap = WARP / 2; gap; gap /= 2) squares[n] += __shfl_down_sync(~0u, squares[n], gap);
    if (lane == 0) sums[tile * SQUARES + n] = squares[n];
  }
}
"""
