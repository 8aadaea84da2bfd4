#include "backends/cpu/packed_gemm.hpp"

#include <cmath>

namespace kiln::cpu {
namespace {

/// The panels that every strip passes over, and the rows that pass over them, share a second-level cache.
constexpr Index kPackedBlockBytes = 96 << 10, kPackedRowsBytes = 512 << 10;
/// Keeps a strip of sums in the first-level cache until the epilogue reads it.
constexpr Index kPackedBlockCols = 256;
/// How far a single pass fetches ahead of itself: about what memory delivers in twice its latency.
constexpr Index kStreamAheadBytes = 4096;
/// Up to this many strips, decoding for each costs less than a trip through the cache.
constexpr Index kMostFloatStrips = 1, kMostRoundedStrips = 3;

const PackedRoutines& packed_routines_for([[maybe_unused]] const Routines& routines) {
#ifdef __x86_64__
  if (&routines == &avx512_routines) return avx512_packed_routines;
  if (&routines == &avx2_routines) return avx2_packed_routines;
#endif
  return portable_packed_routines;
}

}  // namespace

bool can_round_rows(const PackedLayout& layout) {
  return layout.scales != Stored::kNot && layout.block % kRoundedGroup == 0 &&
         (layout.zeros == Stored::kNot || layout.zeros == Stored::kBytes);
}

PackedGemm::PackedGemm(Device& device, const PackedMatrix& matrix, bool rounds_rows, const Program& epilogue,
                       const Arguments& shapes, Workspace& workspace)
    : device_(&device),
      routines_(&packed_routines_for(device.routines)),
      matrix_(&matrix),
      rounds_(rounds_rows),
      layout_(matrix.layout()),
      epilogue_(device.routines, epilogue, DType::kFloat32, shapes.inputs, shapes.outputs[0], Epilogue::Reach::kBytes),
      left_(shapes.inputs[0].shape, {byte_strides(shapes.inputs[0], shapes.inputs[0].shape)}),
      rows_(left_.rows()),
      groups_(ceil_div(layout_.depth, kRoundedGroup)) {
  strips_ = ceil_div(rows_, rounds_ ? routines_->rounded_rows : routines_->float_rows);
  // Without VNNI, only nibbles keep the sums within 16 bits.
  widens_ = rounds_ ? strips_ > kMostRoundedStrips && layout_.codes == Codes::kNibbles && device.set.vnni
                    : strips_ > kMostFloatStrips;
  if (widens_ && rounds_) {
    layout_ = with_offsets({Codes::kBytes, Stored::kFloats, Stored::kNot, kWidenedZero, layout_.depth, layout_.block},
                           matrix.panel_cols());
  }
  panel_bytes_ = layout_.panel_bytes;
  if (widens_ && !rounds_) {
    strips_ = ceil_div(rows_, device.routines.strip_rows);
    panel_bytes_ = 4 * layout_.depth * matrix.panel_cols();
  }
  divide_work();
  if (rounds_) rounded_ = workspace.shared(rows_ * groups_ * Index{sizeof(RoundedGroup)});
  if (widens_) widened_ = workspace.per_thread(block_panels_ * panel_bytes_);
  sums_ = workspace.per_thread(4 * ceil_div(rows_, strips_) * block_panels_ * matrix.panel_cols());
}

void PackedGemm::divide_work() {
  const Index panels = matrix_->panels(), most = kPackedBlockCols / matrix_->panel_cols();
  block_panels_ = strips_ == 1 ? most : std::clamp<Index>(kPackedBlockBytes / panel_bytes_, 1, most);
  const Index row_bytes = rounds_ ? groups_ * Index{sizeof(RoundedGroup)} : 4 * layout_.depth;
  // A part must be long enough to repay its widening, however deep its rows are.
  const Index part_rows = std::max<Index>(kPackedRowsBytes / row_bytes, 128);
  const Index tasks = device_->tasks_for(panels * layout_.depth * (rounds_ ? rows_ / 4 + 2 : rows_ + 4));
  // A single pass is bound by memory, which long runs suit best.
  const Index wanted = strips_ == 1 ? std::min<Index>(tasks, 2 * device_->pool.threads()) : tasks;
  row_parts_ = std::min(strips_, std::max(ceil_div(rows_, part_rows), ceil_div(wanted, panels)));
  col_parts_ = std::min(panels, ceil_div(wanted, row_parts_));
}

const float* PackedGemm::row_at(const Arguments& arguments, Index row) const {
  return reinterpret_cast<const float*>(address(arguments.inputs[0]) + left_.offset(0, row));
}

void PackedGemm::round_strip(const Arguments& arguments, Index strip) const {
  const RowRounding rounding = {layout_.depth, layout_.zero, matrix_->layout().codes == Codes::kNibbles};
  const Index first = first_row(strip), count = first_row(strip + 1) - first;
  RoundedGroup* groups = rounded_.in<RoundedGroup>(arguments.workspace) + first * groups_;
  for (Index r = 0; r < count; ++r) routines_->round_row(rounding, row_at(arguments, first + r), groups + r, count);
}

void PackedGemm::multiply_strip(const Arguments& arguments, const Block& block, Index strip, Index ahead_bytes,
                                float* sums) const {
  const Index first = first_row(strip), cols = block.count * matrix_->panel_cols();
  const auto count = static_cast<int>(first_row(strip + 1) - first);
  if (widens_ && !rounds_) {
    constexpr Index kOneRun = 0;
    Strip floats = {.runs = &kOneRun,
                    .run_count = 1,
                    .run_words = layout_.depth,
                    .b = block.panels,
                    .cols = cols,
                    .out = sums,
                    .out_stride = cols,
                    .head = {.low = -HUGE_VALF, .high = HUGE_VALF},
                    .ahead = block.next,
                    .ahead_step = ceil_div(4 * ahead_bytes, block.count * layout_.depth)};
    for (int r = 0; r < count; ++r) floats.a[r] = reinterpret_cast<const std::byte*>(row_at(arguments, first + r));
    return device_->routines.multiply(Word::kFloat, count)(floats);
  }
  PackedStrip packed = {.layout = &layout_,
                        .panels = block.panels,
                        .panel_count = block.count,
                        .out = sums,
                        .out_stride = cols,
                        .ahead = block.next,
                        .ahead_step = ceil_div(ahead_bytes, block.count * ceil_div(layout_.depth, layout_.block))};
  if (rounds_) {
    packed.groups = rounded_.in<RoundedGroup>(arguments.workspace) + first * groups_;
    return routines_->multiply_rounded(layout_.codes, count, device_->set.has_byte_dots())(packed);
  }
  for (int r = 0; r < count; ++r) packed.rows[r] = row_at(arguments, first + r);
  routines_->multiply_floats(layout_.codes, count)(packed);
}

void PackedGemm::finish_strip(const Arguments& arguments, const Block& block, Index strip, float* sums) const {
  const Addresses addresses = {arguments.inputs.data(), address(arguments.outputs[0])};
  const Index row = first_row(strip), count = first_row(strip + 1) - row;
  const Index col = block.first * matrix_->panel_cols(), stride = block.count * matrix_->panel_cols();
  const Index cols = std::min(stride, matrix_->weights().rows - col);
  const bool direct = epilogue_.is_direct();
  device_->routines.finish(
      epilogue_.head_at(addresses, row, col),
      {Sums::kAsTheyAre, sums, stride, count, 0, cols, direct ? epilogue_.output_at(addresses, row, col) : sums,
       direct ? epilogue_.output_stride() : stride});
  if (!direct) epilogue_.finish(addresses, {row, count, col, cols}, sums, stride);
}

void PackedGemm::run_part(const Arguments& arguments, Index row_part, Index col_part, int thread) const {
  const Index first_strip = strips_ * row_part / row_parts_, end_strip = strips_ * (row_part + 1) / row_parts_;
  const Index end = matrix_->panels() * (col_part + 1) / col_parts_;
  float* sums = sums_.in<float>(arguments.workspace, thread);
  for (Index first = matrix_->panels() * col_part / col_parts_; first < end; first += block_panels_) {
    const Index count = std::min(block_panels_, end - first);
    Block block = {first, count, matrix_->panel(first),
                   strips_ == 1 ? matrix_->panel(first) + kStreamAheadBytes : matrix_->panel(first + count)};
    if (widens_) {
      std::byte* widened = widened_.in(arguments.workspace, thread);
      const auto widen = rounds_ ? routines_->widen_to_bytes : routines_->widen_to_floats;
      for (Index i = 0; i < count; ++i) widen(matrix_->layout(), matrix_->panel(first + i), widened + i * panel_bytes_);
      block.panels = widened;
    }
    // The strips share the fetching.
    const Index share =
        (strips_ == 1 ? count : block_panels_) * matrix_->layout().panel_bytes / (end_strip - first_strip);
    for (Index strip = first_strip; strip < end_strip; ++strip, block.next += share) {
      multiply_strip(arguments, block, strip, share, sums);
      finish_strip(arguments, block, strip, sums);
    }
  }
}

void PackedGemm::run(const Arguments& arguments) const {
  if (rounds_) {
    device_->for_ranges(strips_, rows_ / strips_ * layout_.depth, [&](Index first, Index end, int /*thread*/) {
      for (Index strip = first; strip < end; ++strip) round_strip(arguments, strip);
    });
  }
  device_->pool.run(row_parts_ * col_parts_,
                    [&](Index task, int thread) { run_part(arguments, task / col_parts_, task % col_parts_, thread); });
}

}  // namespace kiln::cpu
