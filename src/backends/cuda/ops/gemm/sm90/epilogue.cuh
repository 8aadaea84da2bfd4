// From sums to stored elements, four channels at a time. The config has:
//   kConstants          values for each channel in the table; at least 1
//   kHasResidual        whether one operand has the output's shape, and so comes in tiles
//   kRowAxes            output axes before the channels, for strided operands
//   kRelu, kSaturate    last steps that are left to the packing instruction
//   kReportsOverflow    whether rounding to Out must not overflow
//   kSpreadsNan         whether the weights are padded with zeros, so that a NaN may reach sums that should not have it
//   result              the element-wise functor, of the faults and an Element
#pragma once

#include "ops/gemm/sm90/tile.cuh"

// A byte becomes a whole int, out of the compiler's sight: converting from a byte takes the slow unit.
template <class T>
DEV auto unpack(const u32* words, int i) {
  if constexpr (sizeof(T) == 1) {
    int wide;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(wide) : "r"(words[0]), "r"(kIsSigned<T> ? 0x8880 + 0x1111 * i : 0x4440 + i));
    return wide;
  } else if constexpr (sizeof(T) == 2) {
    return widen(T{u16(words[i / 2] >> i % 2 * 16)});
  } else {
    return reinterpret_cast<const T*>(words)[i];
  }
}

template <class C>
struct Epilogue {
  using Tile = GemmTile<C>;
  using Sum = typename C::Sum;
  using Out = typename C::Out;

  // Eight channels of one row.
  struct alignas(Tile::kOutBytes == 1 ? 8 : 16) Piece {
    u32 words[2 * Tile::kOutBytes];
  };
  struct alignas(16) FourSums {
    Sum at[4];
  };
  struct alignas(16) FourWords {
    u32 at[4];
  };
  struct Constants {
    FourWords rows[C::kConstants];
  };

  static DEV Constants load_constants(const char* table, int piece, int half, int quarter) {
    const FourWords* first =
        reinterpret_cast<const FourWords*>(table) + (piece * 2 + half) * C::kConstants * 4 + quarter;
    Constants constants;
    UNROLL
    for (int i = 0; i < C::kConstants; ++i) constants.rows[i] = first[4 * i];
    return constants;
  }

  static DEV FourSums gather(const typename Tile::Sums& sums, int unit, int half, int set = 0) {
    const Sum* d =
        sums[set * C::kSlabs + unit / 2 / Tile::kPieces] + unit / 2 % Tile::kPieces * 16 + 8 * half + unit % 2 * 2;
    return {d[0], d[1], d[4], d[5]};
  }

  template <class T, class From>
  static DEV void pack(u32* words, const From (&y)[4]) {
    if constexpr (C::kSaturate) {
      const int a = __float2int_rn(y[0]), b = __float2int_rn(y[1]), c = __float2int_rn(y[2]), d = __float2int_rn(y[3]);
#define PACK_BYTES(type)                                                                                           \
  asm("{.reg .b32 hi; cvt.pack.sat." type ".s32.b32 hi, %4, %3, 0; cvt.pack.sat." type ".s32.b32 %0, %2, %1, hi;}" \
      : "=r"(words[0])                                                                                             \
      : "r"(a), "r"(b), "r"(c), "r"(d))
      if constexpr (kIsSigned<T>) {
        PACK_BYTES("s8");
      } else {
        PACK_BYTES("u8");
      }
    } else if constexpr (kSame<T, e4m3>) {
      words[0] = pack_fp8_pair(y[0], y[1]) | u32(pack_fp8_pair(y[2], y[3])) << 16;
    } else if constexpr (sizeof(T) == 1) {
      words[0] = u8(y[0]) | u8(y[1]) << 8 | u8(y[2]) << 16 | u8(y[3]) << 24;
    } else if constexpr (sizeof(T) == 2) {
      UNROLL
      for (int i = 0; i < 2; ++i) {
        const f32 low = y[2 * i], high = y[2 * i + 1];
        if constexpr (!C::kRelu) {
          words[i] = pack_pair<T>(low, high);
        } else if constexpr (kSame<T, f16>) {
          asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(high), "f"(low));
        } else {
          asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(high), "f"(low));
        }
      }
    } else {
      UNROLL
      for (int i = 0; i < 4; ++i) reinterpret_cast<T*>(words)[i] = y[i];
    }
  }

  // A tile may overhang the output; what is read for those elements is never stored.
  // With a kWidth of 4, the compiler makes one load of those for `first` + 0 to 3.
  template <class T, int kWidth>
  static DEV Wide<T> load_strided(const ProductParameters& p, const Strided& operand, int row, int first, int i) {
    u32 rest = min(row, p.rows - 1);
    i64 offset =
        kWidth > 1 ? min(first, p.channels - kWidth) : min(first + i, p.channels - 1) * operand.strides[kMaxRowAxes];
    UNROLL
    for (int axis = C::kRowAxes - 1; axis > 0; --axis) {
      offset += rest % p.row_sizes[axis] * operand.strides[axis];
      rest /= p.row_sizes[axis];
    }
    const T* at = static_cast<const T*>(operand.data) + offset + rest * operand.strides[0];
    return widen(load_raw<kWidth>(at).at[i % kWidth]);
  }

  /// What the functor may read of element `i` of four.
  struct Element {
    const ProductParameters& p;
    const Constants& constants;
    const u32* residuals;
    Sum sum, second_sum;
    int row, first_channel, i;

    DEV auto residual() const { return unpack<typename C::Residual>(residuals, i); }
    DEV u32 constant(int k) const { return constants.rows[k].at[i]; }
    DEV u32 scalar(int k) const { return p.scalars[k]; }
    template <class T, int kWidth>
    DEV Wide<T> strided(int k) const {
      return load_strided<T, kWidth>(p, p.strided[k], row, first_channel, i);
    }
  };

  // `io` holds the residual on entry and the result on return. `channel` is its first. Of the elements that overhang
  // the output, from `end_row` on or beyond its channels, no fault counts.
  static DEV void finish(const ProductParameters& p, Piece& io, int half, const FourSums& sums,
                         const FourSums& second_sums, const Constants& constants, int row, int end_row, int channel,
                         Faults& counted) {
    u32* words = io.words + half * Tile::kOutBytes;
    Faults faults = counted;
    const auto element = [&](int i) {
      const Sum sum = sums.at[i];
      const auto y =
          C::result(faults, Element{p, constants, words, sum, second_sums.at[i], row, channel + 4 * half, i});
      if constexpr (C::kSpreadsNan) faults.note(sum != sum, Fault::kSpreadNan);
      if constexpr (C::kReportsOverflow)
        C::kRelu ? faults.note_rectified_rounding<Out>(y) : faults.note_rounding<Out>(y);
      if ((C::kRagged || i == 3) && row < end_row && channel + 4 * half + i < p.channels) counted = faults;
      return y;
    };
    const decltype(element(0)) y[4] = {element(0), element(1), element(2), element(3)};
    pack<Out>(words, y);
  }
};
