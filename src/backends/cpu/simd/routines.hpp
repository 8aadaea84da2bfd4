// The single-threaded inner loops, as one table for each instruction set.
//
// Only plain data crosses this header. An inline function here would be compiled once for each instruction set, and
// the linker could keep the AVX-512 copy for everyone.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kiln::cpu {

using Index = std::int64_t;

constexpr int kMaxLanes = 16;
constexpr int kMaxStripRows = 8;
/// A single row of floats takes this many panels at a time.
constexpr int kVectorPanels = 4;
constexpr int kMaxDepthwiseRows = 32;
constexpr int kDepthwiseTile = 8;  ///< The most pixels in one.
/// Whether the dot product of four bytes takes both operands as signed, as Arm's does. VNNI takes one as unsigned.
#ifdef __aarch64__
constexpr bool kSignedDots = true;
#else
constexpr bool kSignedDots = false;
#endif

/// A block of elements. `stride` and `step` are the bytes between its rows and between its columns.
struct Slot {
  std::byte* data;
  Index stride, step;
};

/// One instruction over a block. Arithmetic works on whole vectors of 32-bit lanes, so it may run past `cols`, and a
/// step of 0 means that the row is one vector of equal lanes. Moves take any steps and touch nothing past `cols`.
using Operation = void (*)(const Slot& out, const Slot& a, const Slot& b, const Slot& c, Index rows, Index cols);

// clang-format off
enum class Micro {
  kAdd, kSub, kMul, kDiv, kMin, kMax, kMulAdd, kSubMul, kMulRoundAdd, kClamp, kEqual, kLess, kLessEqual,
  kAbs, kNeg, kFloor, kCeil, kRound, kSqrt, kReciprocal, kExp, kErf, kTanh, kSigmoid, kMulSigmoid, kSoftplus, kGelu,
  kGeluTanh,
  kIntAdd, kIntSub, kIntMul, kIntMin, kIntMax, kIntEqual, kIntLess, kIntLessEqual, kAnd, kOr, kXor, kWhere,
  kIntToFloat, kSaturate, kRefuseNan,
  kSplat, kMove8, kMove16, kMove32, kMove64, kUInt8To32, kInt8To32, k32To8, kUInt8To16, kInt8To16, kFlipSign8,
  kUInt8ToFloat, kInt8ToFloat, kHalfToFloat, kBFloatToFloat, kFloatToBFloat,
};
// clang-format on

/// One number for each column, or one for all.
struct Factors {
  const float* values;
  bool varies;
};

/// Bytes stand for (byte - zero) * scale. Where they are made, `scales` holds the inverses.
struct Encoding {
  Factors scales;
  const float* zero;
  bool is_signed;
  bool rounds_first;  ///< Before the zero is added.
};

struct ByteTensor {
  std::byte* data;
  Index stride;
  Encoding encoding;
};

struct BFloatTensor {
  std::byte* data;
  Index stride;
};

/// The start of an epilogue, applied in this order while the sums are at hand. Null pointers are skipped.
struct Head {
  const std::int32_t* offsets;  ///< Added to integer sums, by column.
  Factors scales;               ///< Multiplies integer sums; without it they stay integers.
  const float* addends[2];
  Index strides[2];               ///< Between the addends' rows.
  Encoding to_bytes, from_bytes;  ///< A round trip, which quantised models make before they add a bias or a residual.
  const float* late_bias;
  ByteTensor residual;
  float low, high;
  ByteTensor result;  ///< In place of the 32-bit output.
  /// As in most calibrated layers, it is no more than scales, a bias, bounds around 0, and then unsigned bytes with
  /// positive scales and no zero point.
  bool is_plain;
  bool refuses_nan;  ///< In what it rounds to bytes.
  /// For tiles alone, with no other steps than the addends and the bounds.
  BFloatTensor narrow_residual, narrow_result;
};

[[noreturn]] void refuse_rounded_nan();

/// A block of sums, and where their 32-bit results go. `out` and a Head's pointers are those of column 0.
struct Sums {
  enum Kind { kAsTheyAre, kWholeFloats } kind;
  const float* data;  ///< That of `first_col`.
  Index stride, rows, first_col, end_col;
  float* out;
  Index out_stride;
  Index first_row;  ///< Those before it are left alone.
};

/// What one 32-bit word of a product's operands holds.
enum class Word {
  kFloat,        ///< One float.
  kPaired,       ///< One balanced float, for the method of pairing.hpp.
  kShorts,       ///< Two int16: exact at full 8-bit range, where a byte multiply-add would saturate.
  kVnniShorts,   ///< The same, for VNNI.
  kBytes,        ///< Four bytes, signed on the right. On the left they are unsigned for VNNI, and signed for Arm.
  kSmallBytes,   ///< The same without VNNI, for weights that have had their Excess taken out.
  kTileBytes,    ///< The same for AMX, in panels that are padded to whole tiles.
  kTileBFloats,  ///< Two BF16, in such panels.
};

/// Vectors of weights that are multiplied after the panels, as excess.hpp explains.
struct Excess {
  const std::int32_t* starts;  ///< For each vector of columns, its first entry.
  const std::int32_t* words;   ///< For each entry, the word of the left operand that it multiplies.
  const std::int8_t* vectors;
  const Index* word_offsets;  ///< Where each word of a row lies, in bytes.
  /// Whether each lane instead takes its own word, as many further on as its first byte says. That byte is no weight.
  bool lanes_pick_words;
};

/// In place of a run's offset, for a tap that lies in the padding.
constexpr Index kSkippedRun = INT64_MIN;

/// A few rows times packed panels. A row is `run_count` runs of `run_words` words, at byte offsets `runs` from `a`.
struct Strip {
  const std::byte* a[kMaxStripRows];
  const Index* runs;
  Index run_count, run_words;
  const std::byte* b;           ///< [panel, word, 2 * lanes]
  const std::int32_t* initial;  ///< What integer sums start from, padded to whole panels; may be null.
  Excess excess;
  Index cols;
  float* out;
  Index out_stride;
  Head head;
  /// What is needed next: fetched into the cache on the way, `ahead_step` bytes for each turn of the inner loop. That
  /// is a cache line at most, but for plain floats and shorts.
  const std::byte* ahead;
  Index ahead_step;
  bool is_large;  ///< Whether the output and the residual are unlikely to be in the cache.
};
using Multiply = void (*)(const Strip& strip);

/// Before a paired panel's words: minus the sum of each column's pairs, and each column's scale.
constexpr Index kPairedHeaderRows = 2;

/// Lies just before a balanced row of the left operand.
struct RowHeader {
  bool suits_pairing;
  float minus_pairs, scale;
};

/// How one instruction set mixes pairs with plain words.
struct Pairing {
  int group_words;  ///< Words beyond a row's last whole group are plain.
  int strip_rows, turn_words;
  int percent_saved;      ///< Of a plain product's time.
  bool repays_gathering;  ///< Whether that is worth copying a convolution's windows into rows.
};

struct WeightPanels {
  float* data;
  Index count, stride;
};

enum class Pixels { kFloats, kUInt8, kInt8 };

/// One output row of a depthwise convolution with at least `lanes` channels. Small groups of channels run as one such
/// convolution for each member, between which the sums rotate within their group.
struct DepthwiseRow {
  Pixels pixels;                        ///< Bytes are summed as floats.
  float padding;                        ///< For bytes.
  const void* rows[kMaxDepthwiseRows];  ///< The input under each kernel row; null in the padding.
  /// [channel vector, turn, tap, lane]. The last vector overlaps its neighbour, to end at the last channel.
  const float* weights;
  /// For VNNI, or null: a 3x3 filter of bytes again, as [channel vector, column, lane], with a column in each word.
  const std::int32_t* columns;
  Index kernel_height, kernel_width, stride, dilation, pad;
  Index width, pixel_stride, out_width, channels, group;
  float* out;
  Index out_stride;
  Head head;
  float* sums;  ///< For bytes, room for a tile.
};

/// The input of one Winograd tile, with at least a vector of words. Bytes are transformed as int16, two to a word, and
/// summed as int32.
struct WinogradInput {
  const std::byte* pixels[36];
  Index channels;
  float* points;
  Index point_stride;
};

/// The output of one Winograd tile, for whole vectors of channels.
struct WinogradOutput {
  const float* points;
  Index point_stride, channels;
  Index height, width, image_width;  ///< The part of the tile that lies inside the image.
  float* out;
  Index out_stride;
  const Head* head;  ///< For floats.
};

struct WinogradTransforms {
  /// From [9, count] words to (tile + 2)^2 runs of `count`, a multiple of `lanes`.
  void (*filters)(const float* taps, Index count, float* points, Index point_stride);
  void (*input)(const WinogradInput& input);
  void (*output)(const WinogradOutput& output);
};

enum class Fold { kSum, kMin, kMax, kUInt8Max, kInt8Max };

/// Combines `count` rows, column by column. They lie at `offsets` from `in`, or else `stride` apart, in elements.
struct FoldRows {
  Fold fold;
  const void* in;
  const Index* offsets;
  const float* weights;  ///< Of each row in a sum; may be null.
  Index stride, count, cols;
  float scale;  ///< Of a sum.
  void* out;
};

enum class SoftmaxKind { kPlain, kLog, kZeroHidden };

struct Routines {
  const char* name;
  int lanes, strip_rows;
  Pairing pairing;
  Operation (*operation)(Micro micro);
  /// From dense rows of bytes to their entries in a `table` of 256.
  void (*look_up)(const std::uint8_t* table, Slot out, Slot in, Index rows, Index cols);
  /// Null for a word that this instruction set cannot multiply.
  Multiply (*multiply)(Word word, int rows);
  /// Lists the words of one vector of a panel's columns that hold a pair of bytes whose sum is beyond +-128.
  Index (*find_large_pairs)(const std::int8_t* panel, Index words, std::int32_t* found);
  void (*finish)(const Head& head, const Sums& sums);
  void (*word_factors)(const WeightPanels& weights, Index first, Index end, float* factors);
  /// Returns the most tiny weights that any column has in words that count; all of them if a weight is not finite.
  Index (*balance_panel)(float* panel, Index words, const float* factors);
  /// Gathers a strip's left operand into rows that have a vector to spare on either side. A row suits pairing if
  /// more than `fewest` of its words are sizeable.
  void (*balance_rows)(const Strip& strip, Index rows, const float* factors, float fewest, float* out, Index stride);
  /// For floats, this and Winograd's output take only the addends and the bounds of a Head.
  void (*depthwise)(const DepthwiseRow& row);
  /// `tile` is 2 or 4.
  WinogradTransforms (*winograd)(int tile, Pixels pixels);
  void (*fold_rows)(const FoldRows& rows);
  /// Repeats that `count` times, with its input and its output moving on by these bytes.
  void (*fold_windows)(FoldRows rows, Index count, Index in_step, Index out_step);
  float (*fold_run)(Fold fold, const float* in, Index count);
  /// The dot products of `vector` with `count` rows of that `length`, which lie `stride` elements apart.
  void (*dot_rows)(const float* vector, Index length, const float* rows, Index stride, Index count, float* out);
  /// Of `in * scale + bias`. `bias` may be null, and `out` may be `in`. A bias below `selected` replaces its element.
  void (*softmax)(SoftmaxKind kind, const float* in, float scale, const float* bias, float selected, float* out,
                  Index count);
  /// Replaces each x by tanh(x * scale).
  void (*scaled_tanh)(float* row, float scale, Index count);
  /// `scale` and `bias` may be null.
  void (*normalize)(const float* in, const float* scale, const float* bias, float* out, Index count, float epsilon,
                    bool rms);
};

/// Every aarch64 processor has NEON, so there the portable table is built with it.
extern const Routines portable_routines, avx2_routines, avx512_routines;

}  // namespace kiln::cpu
