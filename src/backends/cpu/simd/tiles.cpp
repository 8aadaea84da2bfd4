#include "backends/cpu/simd/tile_routines.hpp"

#ifdef __x86_64__
#include "backends/cpu/simd/finish.hpp"
#include "backends/cpu/simd/tile_instructions.hpp"

namespace kiln::cpu {
namespace {

constexpr Index kLine = 64, kHalfSums = kTileRows * kTileSide;
/// At each step. More than memory can deliver meanwhile would only hold up the tiles' own loads.
constexpr Index kMostFetchedLines = 32;
/// Between the rows of a panel, and of a tile of sums.
constexpr Index kPanelStride = 4 * kTileSide;

constexpr bool holds_bytes(TileKind kind) { return kind == TileKind::kUnsignedBytes || kind == TileKind::kSignedBytes; }
constexpr int parts_of(TileKind kind) {
  return kind == TileKind::kThreeParts ? 3 : kind == TileKind::kTwoParts ? 2 : 1;
}

/// Cuts floats into parts of 8 bits each, which are `stride` bytes apart. An infinity or a NaN goes into the last part
/// alone: that is multiplied only by the other operand's first, and so never meets a zero that is none.
template <int Parts>
KILN_INLINE void store_parts(std::byte* to, Index stride, Floats low, Floats high) {
  KILN_UNROLL for (int part = 0; part + 1 < Parts; ++part, to += stride) {
    const Floats low_part = from_bits(bits(made_finite(low)) & ~0xffff);
    const Floats high_part = from_bits(bits(made_finite(high)) & ~0xffff);
    store(to, upper_halves(low_part, high_part));
    low -= low_part;
    high -= high_part;
  }
  store(to, upper_halves(low, high));
}

KILN_INLINE Floats next_vector(const std::byte* row, const Piece*& piece) {
  Floats x = load_lanes(Floats{}, piece->lanes, row + piece->offset);
  while (__builtin_expect(!piece++->ends_vector, 0)) x = load_lanes(x, piece->lanes, row + piece->offset);
  return x;
}

/// Floats become that many BF16 each. With no parts, words are copied.
template <int Parts>
void gather_rows(const TileRows& task) {
  const TileRows rows = task;
  for (Index r = 0; r < rows.count; ++r) {
    const std::byte* row = rows.rows[r];
    const Piece* piece = rows.pieces;
    std::byte* to = rows.out + r * rows.out_stride;
    for (Index step = 0; step < rows.steps; ++step, to += (Parts > 1 ? Parts : 1) * kStepRowBytes) {
      const Floats first = next_vector(row, piece);
      if constexpr (Parts == 0) {
        store(to, first);
      } else if constexpr (Parts == 1) {
        store(to, to_bfloats(first, next_vector(row, piece)));
      } else {
        store_parts<Parts>(to, kStepRowBytes, first, next_vector(row, piece));
      }
    }
  }
}

/// As in a gathered row, each word of a step holds two elements that are 16 apart.
template <int Parts>
void split_panel(const std::byte* panel, Index depth, std::byte* out) {
  for (; depth > 0; depth -= 2 * kStepWords, panel += 2 * kStepPanelBytes, out += Parts * kStepPanelBytes) {
    const auto vector = [&](Index at) { return at < depth * kPanelStride ? load(panel + at) : Floats{}; };
    for (Index at = 0; at < kStepPanelBytes; at += kVectorBytes) {
      store_parts<Parts>(out + at, kStepPanelBytes, vector(at), vector(kStepPanelBytes + at));
    }
  }
}

/// Fetches runs of memory, an equal share at each turn.
class Fetcher {
 public:
  Fetcher(const Runs& runs, Index turns, Index most_lines)
      : runs_(runs), share_(smaller((runs.count * runs.bytes / kLine + turns - 1) / turns, most_lines) * kLine) {}

  KILN_INLINE void take_turn() {
    for (Index left = share_; left > 0 && runs_.count > 0;) {
      const Index end = smaller(at_ + left, runs_.bytes);
      for (left -= end - at_; at_ < end; at_ += kLine) __builtin_prefetch(runs_.first + at_, 0, 2);
      if (at_ < runs_.bytes) return;
      runs_.first += runs_.stride;
      --runs_.count;
      at_ = 0;
    }
  }

 private:
  Runs runs_;
  Index share_, at_ = 0;
};

/// For a head with BF16 tensors, which has whole panels.
inline void finish_bfloats(const Head& head, const Sums& sums) {
  const auto first_of = [&](auto* rows, Index stride, Index size) {
    return rows != nullptr ? rows + sums.first_row * stride + sums.first_col * size : nullptr;
  };
  const Index strides[2] = {head.strides[0], head.strides[1]};
  const float* addends[2] = {first_of(head.addends[0], strides[0], 1), first_of(head.addends[1], strides[1], 1)};
  const Index residual_stride = head.narrow_residual.stride, stride = head.narrow_result.stride,
              out_stride = sums.out_stride;
  const std::byte* residual = first_of(head.narrow_residual.data, residual_stride, 2);
  std::byte* result = first_of(head.narrow_result.data, stride, 2);
  float* out = first_of(sums.out, out_stride, 1);
  const Floats low = splat(head.low), high = splat(head.high);
  const float *row = sums.data + sums.first_row * kTileSide, *end = sums.data + sums.rows * kTileSide;
  for (; row < end; row += kTileSide) {
    Floats left = load(row), right = load(row + kLanes);
    KILN_UNROLL for (int i = 0; i < 2; ++i) {
      if (addends[i] == nullptr) break;
      left += load(addends[i]), right += load(addends[i] + kLanes);
      addends[i] += strides[i];
    }
    if (residual != nullptr) {
      left += from_bfloats(residual), right += from_bfloats(residual + 2 * kLanes);
      residual += residual_stride;
    }
    left = at_most(at_least(left, low), high), right = at_most(at_least(right, low), high);
    if (result != nullptr) {
      store(result, to_bfloats(left, right));
      result += stride;
    } else {
      store(out, left), store(out + kLanes, right);
      out += out_stride;
    }
  }
}

/// In two groups of rows, which may overlap.
template <int Rows>
KILN_INLINE void finish_in_halves(const Head& head, const Sums& sums) {
  for (Index row = sums.first_row;; row = sums.rows - Rows) {
    finish_rows<Rows>(head, sums, Columns<2, false>{sums.first_col}, row);
    if (row + Rows == sums.rows) return;
  }
}

/// The sums of one span and one panel that are still to be finished.
struct Waiting {
  const Span* span = nullptr;
  Index col = 0;
};

__attribute__((noinline)) void finish_span(const TileBlock& block, Waiting waiting, const float* tile) {
  const Head& head = block.head;
  const Span& span = *waiting.span;
  const Sums sums = {.kind = Sums::kAsTheyAre,
                     .data = tile - span.row * kTileSide,
                     .stride = kTileSide,
                     .rows = span.row + block.height,
                     .first_col = waiting.col,
                     .end_col = smaller(waiting.col + kTileSide, block.cols),
                     .out = block.out,
                     .out_stride = block.out_stride,
                     .first_row = span.row + span.fresh};
  const Index rows = block.height - span.fresh;
  if (head.narrow_residual.data != nullptr || head.narrow_result.data != nullptr) return finish_bfloats(head, sums);
  if (rows < 7 || waiting.col + kTileSide > block.cols) return avx512_routines.finish(head, sums);
  rows <= 14 ? finish_in_halves<7>(head, sums) : finish_in_halves<8>(head, sums);
}

/// One panel times two spans, or only one unless it is `Tall`.
template <TileKind Kind, bool Tall>
struct TileSums {
  const std::byte* rows[2];
  Index a_stride;

  template <int Half>
  KILN_INLINE static void start(const float* from, bool from_zero) {
    if (Half == 1 && !Tall) return;
    if (from_zero) return zero_tile<2 * Half>(), zero_tile<2 * Half + 1>();
    load_tile<2 * Half>(from + Half * kHalfSums, kPanelStride);
    load_tile<2 * Half + 1>(from + Half * kHalfSums + kLanes, kPanelStride);
  }
  template <int Half>
  KILN_INLINE static void save(float* to) {
    if (Half == 1 && !Tall) return;
    store_tile<2 * Half>(to + Half * kHalfSums, kPanelStride);
    store_tile<2 * Half + 1>(to + Half * kHalfSums + kLanes, kPanelStride);
  }

  template <int Sums>
  KILN_INLINE static void add() {
    if (Tall || Sums < 2) add_tile_product<Kind, Sums, 4 + Sums / 2, 6 + Sums % 2>();
  }
  template <int Half>
  KILN_INLINE void load_rows(Index a) const {
    if (Tall || Half == 0) load_tile<4 + Half>(rows[Half] + a, a_stride);
  }
  template <int Half>
  KILN_INLINE static void load_cols(const std::byte* b) {
    stream_tile<6 + Half>(b + Half * kVectorBytes, kPanelStride);
  }
  KILN_INLINE void add_with_rows(Index a) const {
    load_rows<0>(a), add<0>(), add<1>(), load_rows<1>(a), add<2>(), add<3>();
  }
  KILN_INLINE static void add_with_cols(const std::byte* b) {
    load_cols<0>(b), add<0>(), add<2>(), load_cols<1>(b), add<1>(), add<3>();
  }

  /// Of floats in parts, it leaves out the products that are smaller than the last part. Each changes only one operand.
  KILN_INLINE void step(Index a, const std::byte* b) const {
    const Index last = a + (parts_of(Kind) - 1) * kStepRowBytes;
    load_rows<0>(last), load_cols<0>(b), add<0>(), load_cols<1>(b), add<1>(), load_rows<1>(last), add<2>(), add<3>();
    if constexpr (Kind == TileKind::kTwoParts) {
      add_with_rows(a), add_with_cols(b + kStepPanelBytes);
    } else if constexpr (Kind == TileKind::kThreeParts) {
      add_with_rows(a), add_with_cols(b + 2 * kStepPanelBytes), add_with_cols(b + kStepPanelBytes);
      add_with_rows(a + kStepRowBytes), add_with_cols(b);
    }
  }
};

/// Multiplies a block, a tile at a time. Each tile is finished while the next is being multiplied.
template <TileKind Kind>
class BlockRun {
 public:
  explicit BlockRun(const TileBlock& block)
      : block_(block),
        pairs_((block.span_count + 1) / 2),
        panels_((block.cols + kTileSide - 1) / kTileSide),
        fetcher_(block.ahead, pairs_ * panels_ * block.steps, kMostFetchedLines * parts_of(Kind)) {}

  KILN_INLINE void run(float* sums) {
    sums_ = sums;
    for (Index pair = 0; pair < pairs_; ++pair) {
      const Span* spans = block_.spans + 2 * pair;
      const bool is_tall = 2 * pair + 1 < block_.span_count;
      for (Index panel = 0; panel < panels_; ++panel) {
        const Tile tile = {spans, block_.b + panel * block_.b_stride,
                           block_.partial + (panel * pairs_ + pair) * 2 * kHalfSums};
        if constexpr (Kind == TileKind::kVectorBFloats) {
          on_vectors(tile, is_tall);
        } else {
          is_tall ? on_tiles<true>(tile) : on_tiles<false>(tile);
        }
        if (!block_.is_last) continue;
        waiting_[0] = {spans, panel * kTileSide};
        waiting_[1] = {is_tall ? spans + 1 : nullptr, panel * kTileSide};
      }
    }
    finish(0), finish(1);
  }

 private:
  struct Tile {
    const Span* spans;
    const std::byte* b;
    float* partial;
  };

  KILN_INLINE void finish(int half) {
    if (waiting_[half].span != nullptr) finish_span(block_, waiting_[half], sums_ + half * kHalfSums);
  }

  template <bool Tall>
  KILN_INLINE void on_tiles(const Tile& tile) {
    const TileSums<Kind, Tall> sums = {{tile.spans[0].a, tile.spans[Tall ? 1 : 0].a}, block_.a_stride};
    const Index steps = block_.steps, *offsets = block_.offsets, middle = steps / 2;
    const std::byte* b = tile.b;
    sums.template start<0>(tile.partial, block_.is_first), sums.template start<1>(tile.partial, block_.is_first);
    for (Index step = 0; step < steps; ++step, b += parts_of(Kind) * kStepPanelBytes) {
      sums.step(offsets[step], b);
      fetcher_.take_turn();
      if (step == middle) finish(0);
    }
    finish(1);
    float* to = block_.is_last ? sums_ : tile.partial;
    sums.template save<0>(to), sums.template save<1>(to);
  }

  KILN_INLINE void on_vectors(const Tile& tile, bool is_tall) {
    finish(0), finish(1);
    for (Index half = 0; half < (is_tall ? 2 : 1); ++half) {
      for (Index row = 0; row < block_.height; row += kVectorRows) {
        const std::byte* a[kVectorRows];
        for (int r = 0; r < kVectorRows; ++r)
          a[r] = tile.spans[half].a + smaller(row + r, block_.height - 1) * block_.a_stride;
        const Index at = half * kHalfSums + row * kTileSide;
        multiply_vectors(a, tile.b, tile.partial + at, (block_.is_last ? sums_ : tile.partial) + at, at == 0);
      }
    }
  }

  KILN_INLINE void multiply_vectors(const std::byte* const* a, const std::byte* b, const float* from, float* to,
                                    bool fetches) {
#define KILN_EACH_SUM KILN_UNROLL for (int r = 0; r < kVectorRows; ++r) KILN_UNROLL for (int v = 0; v < 2; ++v)
    Floats sums[kVectorRows][2];
    KILN_EACH_SUM sums[r][v] = block_.is_first ? Floats{} : load(from + r * kTileSide + v * kLanes);
    for (Index step = 0; step < block_.steps; ++step) {
      for (Index at = block_.offsets[step], end = at + kStepRowBytes; at < end; at += 4, b += kPanelStride) {
        asm("" : "+r"(at));
        const Words right[2] = {load<Words>(b), load<Words>(b + kVectorBytes)};
        KILN_EACH_SUM sums[r][v] = add_bfloat_products(sums[r][v], Words{} + load<int>(a[r] + at), right[v]);
      }
      if (fetches) fetcher_.take_turn();
    }
    KILN_EACH_SUM store(to + r * kTileSide + v * kLanes, sums[r][v]);
#undef KILN_EACH_SUM
  }

  static constexpr int kVectorRows = 8;

  const TileBlock& block_;
  Index pairs_, panels_;
  Fetcher fetcher_;
  float* sums_ = nullptr;
  Waiting waiting_[2];
};

template <TileKind Kind>
void multiply_block(const TileBlock& block) {
  alignas(64) float sums[2 * kHalfSums];
  BlockRun<Kind>(block).run(sums);
}

template <TileKind Kind>
constexpr TileRoutines routines_for() {
  TileRoutines routines = {.gather_words = gather_rows<0>, .multiply = multiply_block<Kind>};
  if constexpr (!holds_bytes(Kind)) routines.gather_floats = gather_rows<parts_of(Kind)>;
  if constexpr (parts_of(Kind) > 1) routines.split = split_panel<parts_of(Kind)>;
  return routines;
}

}  // namespace

TileRoutines tile_routines(TileKind kind) {
  using enum TileKind;
  if (kind == kUnsignedBytes) return routines_for<kUnsignedBytes>();
  if (kind == kSignedBytes) return routines_for<kSignedBytes>();
  if (kind == kBFloats) return routines_for<kBFloats>();
  if (kind == kVectorBFloats) return routines_for<kVectorBFloats>();
  return kind == kTwoParts ? routines_for<kTwoParts>() : routines_for<kThreeParts>();
}

void claim_tiles(Index height) { configure_tiles(height); }
void release_tiles() { reset_tiles(); }

}  // namespace kiln::cpu
#else
namespace kiln::cpu {

TileRoutines tile_routines(TileKind /*kind*/) { return {}; }
void claim_tiles(Index /*height*/) {}
void release_tiles() {}

}  // namespace kiln::cpu
#endif
