// What generated kernels build on.
//
// A kernel is a template over a config, `C`, which the host generates (ops/generator.hpp). Its types and constants are
// static, as `C::kWidth`. Its one object, `p`, holds the launch's parameters, and gives sizes, addresses and readers.
#pragma once

#include "device/faults.cuh"

#define INLINED __attribute__((always_inline))
#define READER(name) [&](u32 at, auto* values) INLINED { name(at, values); }
#define KERNEL(name, Kernel, Config)                                                                       \
  extern "C" __global__ void __launch_bounds__(Kernel<Config>::kMostThreads, Kernel<Config>::kLeastBlocks) \
      name(const Config::Given given) {                                                                    \
    const Config p{{given}};                                                                               \
    Kernel<Config>::run(p);                                                                                \
    p.faults.report(given.fault_sink);                                                                     \
  }

/// A launch's parameters. Each array has a spare entry, as none may be empty.
template <int kInputs, int kOutputs, int kSizes>
struct Parameters {
  const void* inputs[kInputs + 1];
  void* outputs[kOutputs + 1];
  i64 sizes[kSizes + 1];
  const void* weights;
  const i64* skipped_rows;
  void* workspace;
  FaultSink fault_sink;
};

/// The base of every config.
template <class Launched>
struct ConfigBase : Launched {
  using Given = Launched;
  mutable Faults faults;
  static constexpr bool kSkipsRows = false;
};

/// The base of every kernel. With kBlocks, the compiler leaves registers for that many on one SM.
template <int kThreads, int kBlocks = 0>
struct Bounds {
  static constexpr int kMostThreads = kThreads, kLeastBlocks = kBlocks;
};

template <int N>
struct Width {};

/// The further operands of a kernel's last program, for N neighbouring results.
template <class C, int N>
using Extras = decltype(C::extras_for(Width<N>()));

/// One spatial axis of a sliding window. `pitch` is the input's stride in memory.
struct Axis {
  int in, out, kernel, stride, dilation, pad, pad_end, pitch;
};

template <int kRank>
struct Axes {
  Axis at[kRank];

  DEV const Axis& operator[](int axis) const { return at[axis]; }
};

DEV u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
DEV constexpr int divide_up(int a, int b) { return (u32(a) + b - 1) / b; }
DEV constexpr int smaller(int a, int b) { return a < b ? a : b; }
DEV int floor_mod(int a, int b) { return (a % b + b) % b; }

DEV void prefetch_line(const void* data) { asm volatile("prefetch.global.L2 [%0];" ::"l"(data)); }

DEV void prefetch(const void* data, u32 bytes) {
  if (blockIdx.y != 0) return;
  NO_UNROLL
  for (u64 at = thread_index() * 128ull; at < bytes; at += gridDim.x * 128ull * blockDim.x) {
    prefetch_line(static_cast<const char*>(data) + at);
  }
}

template <class T>
DEV T shuffle_xor(T value, int mask) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  UNROLL
  for (u32& word : words) word = __shfl_xor_sync(~0u, word, mask);
  memcpy(&value, words, sizeof(T));
  return value;
}

template <int N, class T, class From>
DEV void fill(T* values, From value) {
  UNROLL
  for (int j = 0; j < N; ++j) values[j] = T(value);
}

/// Rounds as a trip through memory of the narrow float type T would.
template <class T, int N>
DEV void round_to(f32* values) {
  Vec<T, N> rounded;
  store<N>(rounded.at, values);
  load<N>(rounded.at, values);
}

template <class T, int N>
DEV void note_roundings(Faults& faults, const f32* values) {
  UNROLL
  for (int j = 0; j < N; ++j) faults.note_rounding<T>(values[j]);
}

#include "device/sampling.cuh"
