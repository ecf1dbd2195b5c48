// Just enough of CUDA to run the sweep kernel on the host, one thread after another.
#include <math.h>
#include <string.h>

#define __global__
#define __device__
#define __forceinline__ inline

static struct { unsigned x; } threadIdx, blockIdx;

template <typename To, typename From> static To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
static float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
static unsigned __float_as_uint(float number) { return bits_as<unsigned>(number); }
static float from_float16(unsigned short bits) { return bits_as<_Float16>(bits); }
static unsigned short to_float16(float number) { return bits_as<unsigned short>((_Float16)number); }

// Threads run from last to first, so a higher lane has already made the same call.
static double offered[32][64];
static int shuffles;
static double __shfl_down_sync(unsigned, double value, int gap) {
  const int lane = threadIdx.x % 32, call = shuffles++;
  offered[lane][call] = value;
  return lane + gap < 32 ? offered[lane + gap][call] : value;
}

template <typename... Parameters, typename... Words>
static void call(void (*kernel)(Parameters...), Words... words) {
  kernel((Parameters)words...);
}

#define LAUNCHER(kernel)                                                                     \
  extern "C" void launch(int blocks, int threads, const long long* w) {                      \
    for (blockIdx.x = blocks; blockIdx.x--;)                                                 \
      for (threadIdx.x = threads; threadIdx.x--; shuffles = 0)                               \
        call(kernel, w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], \
             w[12], w[13]);                                                                  \
  }
