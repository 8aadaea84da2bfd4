#include "backends/cpu/panels.hpp"

#include <cstring>

#include "backends/cpu/grid.hpp"
#include "backends/cpu/scalar_operations.hpp"

namespace kiln::cpu {
namespace {

void move_block(Operation move, const Slot& to, const Slot& from, Index rows, Index cols) {
  move(to, from, from, from, rows, cols);
}

DType packed_type(Word word) {
  if (word == Word::kTileBFloats) return DType::kBFloat16;
  return word == Word::kFloat ? DType::kFloat32 : word == Word::kShorts ? DType::kInt16 : DType::kInt8;
}

}  // namespace

void PanelLayout::pack(const MatrixSource& source, Index panel, std::byte* matrix) const {
  const Index width = panel_cols(), count = std::min(width, cols - panel * width), row_bytes = 4 * width;
  std::byte* to = matrix + panel * panel_bytes();
  std::byte* from = const_cast<std::byte*>(source.data) + panel * width * source.col_stride;
  const Operation move_words = routines->operation(Micro::kMove32);
  if (count < width || panel_words() > words()) std::memset(to, 0, static_cast<std::size_t>(panel_bytes()));
  to += header_bytes();
  const DType packed = packed_type(word);
  const Operation convert = conversion(*routines, source.dtype, packed);
  if (word == Word::kFloat && (source.dtype == packed || source.col_stride == bytes_of(source.dtype))) {
    return move_block(convert, {to, row_bytes, 4}, {from, source.depth_stride, source.col_stride}, words(), count);
  }

  // Each column is first turned into words, a piece at a time, and the words are then transposed.
  constexpr Index kPieceBytes = 512;
  alignas(64) std::byte piece[2 * kMaxLanes][kPieceBytes];
  std::int32_t initial[2 * kMaxLanes] = {};
  const Index size = bytes_of(packed), length = is_float(packed) ? taps * depth : depth;
  for (Index start = 0; start < taps * depth; start += length) {
    for (Index first = 0; first < length; first += kPieceBytes / size) {
      const Index elements = std::min(kPieceBytes / size, length - first), piece_words = ceil_div(elements * size, 4);
      for (Index col = 0; col < count; ++col) std::memset(piece[col] + 4 * (piece_words - 1), 0, 4);
      move_block(convert, {piece[0], kPieceBytes, size},
                 {from + (start + first) * source.depth_stride, source.col_stride, source.depth_stride}, count,
                 elements);
      move_block(move_words, {to, row_bytes, 4}, {piece[0], 4, kPieceBytes}, piece_words, count);
      to += piece_words * row_bytes;
      for (Index col = 0; shifted && col < count; ++col) {
        int sum = 0;
        for (Index i = 0; i < elements; ++i) sum += static_cast<std::int8_t>(piece[col][i]);
        initial[col] = static_cast<std::int32_t>(initial[col] - kSignShift * sum);
      }
    }
  }
  if (shifted) std::memcpy(matrix + panels() * panel_bytes() + panel * row_bytes, initial, row_bytes);
}

PanelPacker::PanelPacker(const PanelLayout& layout, const TensorView& view) : layout_(layout) {
  const Ints strides = byte_strides(view, view.shape);
  const std::size_t batch_rank = view.shape.size() - 2;
  source_ = {nullptr, view.dtype, strides[batch_rank], strides.back()};
  const Grid grid(Ints(view.shape.begin(), view.shape.end() - 1), {Ints(strides.begin(), strides.end() - 1)});
  matrices_ = count_of(view.shape, 0, batch_rank);
  for (Index matrix = 0; matrix < matrices_; ++matrix) offsets_.push_back(grid.offset(0, matrix));
}

void PanelPacker::run(Device& device, const std::byte* data, std::byte* packed) const {
  const Index panels = layout_.panels();
  device.for_ranges(matrices_ * panels, layout_.panel_bytes() / 4, [&](Index first, Index end, int /*thread*/) {
    for (Index i = first; i < end; ++i) {
      MatrixSource source = source_;
      source.data = data + offsets_[i / panels];
      layout_.pack(source, i % panels, packed + i / panels * layout_.matrix_bytes());
    }
  });
}

}  // namespace kiln::cpu
