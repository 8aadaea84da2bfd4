// A kernel cannot throw. Each thread notes its faults in registers as it goes, and reports them when it is done.
#pragma once

#include "device/fault_sink.cuh"
#include "device/scalar.cuh"

using kiln::cuda::FaultSink;

/// As in backends/faults.hpp.
enum class Fault : u32 { kNone, kOverflow, kIndex, kDivision, kSpreadNan, kRoundedNan, kFaintInput };

class Faults {
 public:
  DEV void note(bool has_happened, Fault fault) { kind_ = has_happened ? fault : kind_; }

  /// `x` is about to be rounded to the 16-bit type T.
  template <class T>
  DEV void note_rounding(f32 x) {
    u32& peak = peaks_[kSame<T, bf16>];
    peak = max(peak, magnitude_key(__float_as_uint(x)));
  }
  /// The same in one instruction, where a Relu comes between.
  template <class T>
  DEV void note_rectified_rounding(f32 x) {
    int& peak = positive_peaks_[kSame<T, bf16>];
    peak = max(peak, positive_key(__float_as_uint(x)));
  }

  DEV void report(const FaultSink& sink) const {
    // The least floats that round to an infinity.
    constexpr u32 kBeyondF16 = 0x477ff000, kBeyondBf16 = 0x7f7f8000;
    const bool overflows = peaks_[0] >= magnitude_key(kBeyondF16) || peaks_[1] >= magnitude_key(kBeyondBf16) ||
                           positive_peaks_[0] >= positive_key(kBeyondF16) ||
                           positive_peaks_[1] >= positive_key(kBeyondBf16);
    if ((kind_ == Fault::kNone && !overflows) || sink.word == nullptr) return;
    // The first layer's report stays: later ones are likely to follow from it.
    volatile u64& word = *static_cast<u64*>(sink.word);
    if (word == 0) word = sink.tag + u32(kind_ == Fault::kNone ? Fault::kOverflow : kind_);
  }

 private:
  // Finite floats keep their order in these keys. Adding 1 to the exponent wraps an infinity or a NaN, which is the
  // model's own, around to the low end.
  static DEV constexpr u32 magnitude_key(u32 bits) { return bits * 2 + (1u << 24); }
  static DEV constexpr int positive_key(u32 bits) { return int(bits + (1u << 23)); }

  Fault kind_ = Fault::kNone;
  u32 peaks_[2] = {};  // For f16 and for bf16.
  int positive_peaks_[2] = {};
};
