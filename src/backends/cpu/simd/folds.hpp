// Sums and extremes along and across rows, and the normalisations built on them.
#pragma once

#include "backends/cpu/simd/math.hpp"
#include "backends/cpu/simd/moves.hpp"

namespace kiln::cpu {
namespace {

template <Fold Kind>
KILN_INLINE Floats combine(Floats a, Floats b) {
  return Kind == Fold::kSum ? a + b : Kind == Fold::kMax ? maximum(a, b) : minimum(a, b);
}
template <Fold Kind>
constexpr float kNeutral = Kind == Fold::kSum ? 0 : (Kind == Fold::kMax ? -kInfinity : kInfinity);

/// `Vectors` whole vectors, or with 0 the columns that are left.
template <Fold Kind, int Vectors>
KILN_INLINE void fold_columns(const FoldRows& rows, Index col) {
  constexpr int kCount = Vectors > 0 ? Vectors : 1;
  Floats results[kCount];
  KILN_UNROLL for (int v = 0; v < kCount; ++v) results[v] = splat(kNeutral<Kind>);
  for (Index r = 0; r < rows.count; ++r) {
    const float* in =
        static_cast<const float*>(rows.in) + (rows.offsets != nullptr ? rows.offsets[r] : r * rows.stride) + col;
    const Floats weight = splat(rows.weights != nullptr ? rows.weights[r] : 1);
    KILN_UNROLL for (int v = 0; v < kCount; ++v) {
      const Floats x = Vectors > 0 ? load(in + v * kLanes) : load_first(in, rows.cols - col);
      results[v] = Kind == Fold::kSum ? mul_add(x, weight, results[v]) : combine<Kind>(results[v], x);
    }
  }
  float* out = static_cast<float*>(rows.out) + col;
  KILN_UNROLL for (int v = 0; v < kCount; ++v) {
    if (Kind == Fold::kSum) results[v] *= rows.scale;
    Vectors > 0 ? store(out + v * kLanes, results[v]) : store_first(out, results[v], rows.cols - col);
  }
}

template <Fold Kind>
KILN_INLINE void fold_floats(const FoldRows& rows) {
  Index col = 0;
  for (; col + 4 * kLanes <= rows.cols; col += 4 * kLanes) fold_columns<Kind, 4>(rows, col);
  for (; col + kLanes <= rows.cols; col += kLanes) fold_columns<Kind, 1>(rows, col);
  if (col < rows.cols) fold_columns<Kind, 0>(rows, col);
}

/// Two vectors of columns, which may overlap.
template <class Byte, class T>
KILN_INLINE void largest_bytes(const FoldRows& rows, Index first, Index second) {
  T one = T{} + static_cast<Byte>(Byte(-1) < 0 ? -128 : 0), other = one;
  for (Index r = 0; r < rows.count; ++r) {
    const Byte* row = static_cast<const Byte*>(rows.in) + rows.offsets[r];
    const T x = load<T>(row + first), y = load<T>(row + second);
    one = x > one ? x : one;
    other = y > other ? y : other;
  }
  store(static_cast<Byte*>(rows.out) + first, one);
  store(static_cast<Byte*>(rows.out) + second, other);
}

/// By the widest vectors that the columns fill.
template <class Byte, int Width = kVectorBytes>
KILN_INLINE void fold_bytes(const FoldRows& rows) {
  if constexpr (Width > 1) {
    if (rows.cols < Width) return fold_bytes<Byte, Width / 2>(rows);
  }
  const Index last = rows.cols - Width;
  for (Index col = 0; col < rows.cols; col += 2 * Width) {
    largest_bytes<Byte, typename VectorOf<Byte, Width>::Type>(rows, smaller(col, last), smaller(col + Width, last));
  }
}

inline void fold_windows(FoldRows rows, Index count, Index in_step, Index out_step) {
  for (; count > 0; --count) {
    switch (rows.fold) {
      case Fold::kSum:
        fold_floats<Fold::kSum>(rows);
        break;
      case Fold::kMin:
        fold_floats<Fold::kMin>(rows);
        break;
      case Fold::kMax:
        fold_floats<Fold::kMax>(rows);
        break;
      case Fold::kUInt8Max:
        fold_bytes<std::uint8_t>(rows);
        break;
      case Fold::kInt8Max:
        fold_bytes<std::int8_t>(rows);
        break;
    }
    rows.in = static_cast<const std::byte*>(rows.in) + in_step;
    rows.out = static_cast<std::byte*>(rows.out) + out_step;
  }
}

inline void fold_rows(const FoldRows& rows) { fold_windows(rows, 1, 0, 0); }

/// Folds `term` of each element. Blocks keep the rounding error of a long sum small.
template <Fold Kind, class Term>
KILN_INLINE float fold_terms(const float* in, Index count, Term term) {
  const Floats neutral = splat(kNeutral<Kind>);
  Floats result = neutral;
  Index i = 0;
  while (i + 4 * kLanes <= count) {
    Floats parts[4] = {neutral, neutral, neutral, neutral};
    for (const Index end = smaller(count, i + 256 * kLanes); i + 4 * kLanes <= end; i += 4 * kLanes) {
      KILN_UNROLL for (int v = 0; v < 4; ++v) parts[v] = combine<Kind>(parts[v], term(load(in + i + v * kLanes)));
    }
    result = combine<Kind>(result, combine<Kind>(combine<Kind>(parts[0], parts[1]), combine<Kind>(parts[2], parts[3])));
  }
  for (; i + kLanes <= count; i += kLanes) result = combine<Kind>(result, term(load(in + i)));
  if (i < count) result = combine<Kind>(result, first_lanes(count - i) ? term(load_first(in + i, count - i)) : neutral);
  return across(result, [](Floats a, Floats b) { return combine<Kind>(a, b); });
}

inline float fold_run(Fold fold, const float* in, Index count) {
  const auto itself = [](Floats x) { return x; };
  if (fold == Fold::kSum) return fold_terms<Fold::kSum>(in, count, itself);
  return fold == Fold::kMax ? fold_terms<Fold::kMax>(in, count, itself) : fold_terms<Fold::kMin>(in, count, itself);
}

template <int Rows>
KILN_INLINE void dot_some_rows(const float* vector, Index length, const float* rows, Index stride, float* out) {
  Floats sums[Rows] = {};
  Index i = 0;
  for (; i + kLanes <= length; i += kLanes) {
    KILN_UNROLL for (int r = 0; r < Rows; ++r) sums[r] =
        mul_add(load(vector + i), load(rows + r * stride + i), sums[r]);
  }
  KILN_UNROLL for (int r = 0; r < Rows; ++r) {
    if (i < length)
      sums[r] = mul_add(load_first(vector + i, length - i), load_first(rows + r * stride + i, length - i), sums[r]);
    out[r] = total(sums[r]);
  }
}

inline void dot_rows(const float* vector, Index length, const float* rows, Index stride, Index count, float* out) {
  Index r = 0;
  for (; r + 4 <= count; r += 4) dot_some_rows<4>(vector, length, rows + r * stride, stride, out + r);
  for (; r < count; ++r) dot_some_rows<1>(vector, length, rows + r * stride, stride, out + r);
}

/// Stores `function(fetch, lanes)` over a run, where `fetch` reads the same place of any other run.
template <class Function>
KILN_INLINE void map_run(float* out, Index count, Function function) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(out + i, function([&](const float* from) { return load(from + i); }, ~Words{}));
  }
  if (i == count) return;
  const Floats last =
      function([&](const float* from) { return load_first(from + i, count - i); }, first_lanes(count - i));
  store_first(out + i, last, count - i);
}

inline void softmax(SoftmaxKind kind, const float* in, float scale, const float* bias, float selected, float* out,
                    Index count) {
  Floats peaks = splat(-kInfinity);
  map_run(out, count, [&](auto fetch, Words lanes) {
    const auto biased = [&](Floats b) { return b < selected ? b : mul_add(fetch(in), splat(scale), b); };
    const Floats x = bias != nullptr ? biased(fetch(bias)) : fetch(in) * scale;
    peaks = at_least(peaks, lanes ? x : peaks);
    return x;
  });
  float peak = across(peaks, [](Floats a, Floats b) { return at_least(a, b); });
  if (kind == SoftmaxKind::kZeroHidden && peak == -kInfinity) peak = 0;
  if (kind == SoftmaxKind::kLog) {
    // The peak's own term is 1, which would swallow a small rest.
    const auto sum = [&](auto term) { return fold_terms<Fold::kSum>(out, count, term); };
    const float rest = sum([&](Floats x) { return x - peak == 0 ? Floats{} : exp_of_negative(x - peak); });
    const float log_sum = __builtin_log1pf(sum([&](Floats x) { return x == peak ? splat(1) : Floats{}; }) - 1 + rest);
    return map_run(out, count, [&](auto fetch, Words) { return fetch(out) - peak - log_sum; });
  }
  Floats sums = {};
  map_run(out, count, [&](auto fetch, Words lanes) {
    const Floats e = exp_of_negative(fetch(out) - peak);
    sums += from_bits(bits(e) & lanes);
    return e;
  });
  const float sum = count > 4096 ? fold_run(Fold::kSum, out, count) : total(sums);
  const float factor = sum == 0 ? 0 : 1 / sum;
  map_run(out, count, [&](auto fetch, Words) { return fetch(out) * factor; });
}

inline void scaled_tanh(float* row, float scale, Index count) {
  map_run(row, count, [&](auto fetch, Words) { return hyperbolic_tangent(fetch(row) * scale); });
}

inline void normalize(const float* in, const float* scale, const float* bias, float* out, Index count, float epsilon,
                      bool rms) {
  const auto size = static_cast<float>(count);
  const float mean = rms ? 0 : fold_run(Fold::kSum, in, count) / size;
  const float variance = fold_terms<Fold::kSum>(in, count, [&](Floats x) { return (x - mean) * (x - mean); }) / size;
  const float factor = 1 / __builtin_sqrtf(variance + epsilon);
  map_run(out, count, [&](auto fetch, Words) {
    const Floats x = (fetch(in) - mean) * factor;
    return bias != nullptr ? mul_add(x, fetch(scale), fetch(bias)) : scale != nullptr ? x * fetch(scale) : x;
  });
}

}  // namespace
}  // namespace kiln::cpu
