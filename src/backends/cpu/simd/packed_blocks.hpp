// What the kernels on packed weights share.
#pragma once

#include "backends/cpu/simd/moves.hpp"
#include "backends/cpu/simd/packed_routines.hpp"

#define KILN_EACH_VECTOR KILN_UNROLL for (int v = 0; v < 2; ++v)
#define KILN_EACH_ROW KILN_UNROLL for (int r = 0; r < Rows; ++r)

namespace kiln::cpu {
namespace {

constexpr int kWordRowBytes = 2 * kVectorBytes;

template <bool Brain>
KILN_INLINE Floats load_halves(const std::byte* from) {
  using Halves = VectorOf<std::uint16_t, kLanes>::Type;
  Floats x;
#if defined(__AVX2__)
  const auto& halves = *reinterpret_cast<const std::byte(*)[2 * kLanes]>(from);
  if (!Brain) asm("vcvtph2ps %1, %0" : "=v"(x) : "m"(halves));
  if (Brain) asm("vpmovzxwd %1, %0\n\tvpslld $16, %0, %0" : "=v"(x) : "m"(halves));
  static_assert(sizeof halves == sizeof(Halves));
#elif defined(__aarch64__)
  if (!Brain) asm("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(load<Halves>(from)));
  if (Brain) asm("shll %0.4s, %1.4h, #16" : "=w"(x) : "w"(load<Halves>(from)));
#else
  x = widen_half<Brain>(__builtin_convertvector(load<Halves>(from), Words));
#endif
  return x;
}

KILN_INLINE Words load_bytes(const std::byte* from) {
  Words x;
  convert_vector<std::uint8_t, std::int32_t>(reinterpret_cast<std::byte*>(&x), from);
  return x;
}

/// Vector `v` of a block's scales or zero points.
KILN_INLINE Floats load_stored(Stored stored, const std::byte* from, int v) {
  if (stored == Stored::kBFloats) return load_halves<true>(from + 2 * kLanes * v);
  if (stored == Stored::kFloats) return load(from + kVectorBytes * v);
  if (stored == Stored::kHalves) return load_halves<false>(from + 2 * kLanes * v);
  return to_floats(load_bytes(from + kLanes * v));
}

KILN_INLINE void fetch_ahead(const std::byte*& ahead, Index bytes) {
  for (Index at = 0; at < bytes; at += 64) __builtin_prefetch(ahead + at, 0, 2);
  ahead += bytes;
}

}  // namespace
}  // namespace kiln::cpu
