#include "backends/cpu/packed_matrix.hpp"

#include <cstring>

#include "ir/packed_weights.hpp"

namespace kiln::cpu {
namespace {

/// 16-bit floats have no blocks of their own. This many elements make a step of the fetching ahead.
constexpr Index kHalvesInBlock = 8;
/// Weights are in memory twice only from being packed until they are released, which is done in parts of this size.
constexpr Index kReleasedBytes = 2 << 20;

Stored stored_as(const std::optional<Tensor>& numbers) {
  if (!numbers) return Stored::kNot;
  if (numbers->dtype() == DType::kUInt8) return Stored::kBytes;
  if (numbers->dtype() == DType::kFloat16) return Stored::kHalves;
  return numbers->dtype() == DType::kBFloat16 ? Stored::kBFloats : Stored::kFloats;
}

Index stored_bytes(Stored stored) {
  if (stored == Stored::kHalves || stored == Stored::kBFloats) return 2;
  return stored == Stored::kNot ? 0 : stored == Stored::kBytes ? 1 : 4;
}

Codes codes_for(const NarrowWeights& weights) {
  if (weights.bits < 16) return weights.bits == 8 ? Codes::kBytes : Codes::kNibbles;
  return weights.codes.dtype() == DType::kFloat16 ? Codes::kHalves : Codes::kBFloats;
}

float stored_number(Stored stored, const std::byte* numbers, Index index) {
  if (stored == Stored::kBytes) return reinterpret_cast<const std::uint8_t*>(numbers)[index];
  if (stored == Stored::kFloats) return reinterpret_cast<const float*>(numbers)[index];
  const std::uint16_t bits = reinterpret_cast<const std::uint16_t*>(numbers)[index];
  return stored == Stored::kHalves ? half_to_float(bits) : bfloat16_to_float(bits);
}

void move_elements(const Routines& routines, Index size, const Slot& to, const Slot& from, Index rows, Index cols) {
  const Micro move = size == 1 ? Micro::kMove8 : size == 2 ? Micro::kMove16 : Micro::kMove32;
  routines.operation(move)(to, from, from, from, rows, cols);
}

Tensor rows_between(const Tensor& matrix, Index first, Index end) {
  const Index cols = matrix.shape()[1];
  std::byte* start = matrix.as<std::byte>() + first * cols * bytes_of(matrix.dtype());
  return {matrix.dtype(), {end - first, cols}, std::shared_ptr<void>(std::shared_ptr<void>(), start)};
}

/// Codes of one or two bits, in a nibble each.
Tensor as_nibbles(const Tensor& codes, int bits) {
  Tensor nibbles(DType::kUInt8, {codes.shape()[0], codes.shape()[1] * 4 / bits});
  const auto* from = codes.as<const std::uint8_t>();
  for (Index i = 0, count = nibbles.size(); i < count; ++i) {
    nibbles.as<std::uint8_t>()[i] =
        static_cast<std::uint8_t>(code_at(from, 2 * i, bits) | code_at(from, 2 * i + 1, bits) << 4);
  }
  return nibbles;
}

}  // namespace

std::optional<NarrowWeights> NarrowWeights::of(Value value, bool transposed) {
  if (value.rank() != 2 || value.dtype() != DType::kFloat32 || product(value.shape()) == 0) return std::nullopt;
  const bool is_halves = value.as<op::Cast>() && is_half(value.input(0).dtype()) && value.input(0).constant();
  if (!is_halves && (transposed || !is_packed_weight(value))) return std::nullopt;
  NarrowWeights weights{.rows = value.dim(transposed ? 1 : 0).value(),
                        .depth = value.dim(transposed ? 0 : 1).value(),
                        .block = kHalvesInBlock,
                        .transposed = transposed,
                        .codes = *value.input(0).constant()};
  if (is_halves) return weights;
  weights.block = value.as<op::Unpack>()->block;
  weights.bits = value.as<op::Unpack>()->bits;
  weights.scales = *value.input(1).constant();
  if (value.node().inputs.size() > 2) weights.zeros = *value.input(2).constant();
  return weights;
}

bool NarrowWeights::is_same_as(const NarrowWeights& other) const {
  const auto same = [](const std::optional<Tensor>& a, const std::optional<Tensor>& b) {
    return a && b ? a->data() == b->data() || same_contents(*a, *b) : !a && !b;
  };
  return codes.data() == other.codes.data() && codes.dtype() == other.codes.dtype() && rows == other.rows &&
         depth == other.depth && block == other.block && bits == other.bits && transposed == other.transposed &&
         same(scales, other.scales) && same(zeros, other.zeros);
}

PackedLayout with_offsets(PackedLayout layout, Index cols) {
  const Index bits = layout.codes == Codes::kNibbles ? 4 : layout.codes == Codes::kBytes ? 8 : 16;
  layout.zeros_offset = cols * stored_bytes(layout.scales);
  layout.codes_offset = layout.zeros_offset + cols * stored_bytes(layout.zeros);
  layout.block_bytes = layout.codes_offset + cols * layout.block * bits / 8;
  layout.panel_bytes = ceil_div(layout.depth, layout.block) * layout.block_bytes;
  return layout;
}

PackedMatrix::PackedMatrix(NarrowWeights weights, const Device& device)
    : weights_(std::move(weights)),
      cols_(2 * device.routines.lanes),
      layout_(with_offsets({codes_for(weights_), stored_as(weights_.scales), stored_as(weights_.zeros),
                            1 << (weights_.bits - 1), weights_.depth, weights_.block},
                           cols_)) {}

void PackedMatrix::pack(Device& device, WeightArena& arena, const std::function<void(const Tensor&)>& release) {
  memory_ = arena.take(bytes());
  const Index step = weights_.transposed ? panels() : ceil_div(kReleasedBytes, layout_.panel_bytes);
  for (Index first = 0; first < panels(); first += step) {
    const Index end = std::min(first + step, panels());
    device.for_ranges(end - first, layout_.panel_bytes / 4, [&](Index from, Index to, int /*thread*/) {
      for (Index panel = first + from; panel < first + to; ++panel) pack_panel(device.routines, panel);
    });
    for (const std::optional<Tensor>& part : {std::optional(weights_.codes), weights_.scales, weights_.zeros}) {
      if (part) release(end < panels() ? rows_between(*part, first * cols_, end * cols_) : *part);
    }
  }
}

void PackedMatrix::pack_numbers(const Routines& routines, const Tensor& numbers, Stored stored, Index panel,
                                Index offset) {
  Tensor part = rows_between(numbers, panel * cols_, std::min((panel + 1) * cols_, weights_.rows));
  if (stored == Stored::kFloats && part.dtype() != DType::kFloat32) part = part.cast(DType::kFloat32);
  const Index size = stored_bytes(stored), blocks = part.shape()[1];
  move_elements(routines, size, {memory_.get() + panel * layout_.panel_bytes + offset, layout_.block_bytes, size},
                {part.as<std::byte>(), size, blocks * size}, blocks, part.shape()[0]);
}

// The arena's memory starts as zeros, which pad the last panel.
void PackedMatrix::pack_panel(const Routines& routines, Index panel) {
  const Index first = panel * cols_, count = std::min(cols_, weights_.rows - first);
  std::byte* to = memory_.get() + panel * layout_.panel_bytes;
  if (weights_.bits == 16) {
    const Index along = weights_.transposed ? 2 * weights_.rows : 2,
                across = weights_.transposed ? 2 : 2 * weights_.depth;
    return move_elements(routines, 2, {to, 2 * cols_, 2},
                         {weights_.codes.as<std::byte>() + first * across, along, across}, weights_.depth, count);
  }
  pack_numbers(routines, *weights_.scales, layout_.scales, panel, 0);
  if (weights_.zeros) pack_numbers(routines, *weights_.zeros, layout_.zeros, panel, layout_.zeros_offset);
  Tensor codes = rows_between(weights_.codes, first, first + count);
  if (weights_.bits < 4) codes = as_nibbles(codes, weights_.bits);
  const Index row_bytes = codes.shape()[1], words = (layout_.block_bytes - layout_.codes_offset) / (4 * cols_);
  for (Index at = 0; at < row_bytes; at += 4 * words, to += layout_.block_bytes) {
    move_elements(routines, 4, {to + layout_.codes_offset, 4 * cols_, 4}, {codes.as<std::byte>() + at, 4, row_bytes},
                  words, count);
  }
}

void PackedMatrix::decode_row(Index row, float* out) const {
  const std::byte* block = panel(row / cols_);
  const Index col = row % cols_;
  if (weights_.bits == 16) {
    const Stored stored = layout_.codes == Codes::kHalves ? Stored::kHalves : Stored::kBFloats;
    for (Index k = 0; k < layout_.depth; ++k) out[k] = stored_number(stored, block, k * cols_ + col);
    return;
  }
  const int bits = layout_.codes == Codes::kNibbles ? 4 : 8;
  for (Index k = 0; k < layout_.depth; block += layout_.block_bytes) {
    const float scale = stored_number(layout_.scales, block, col);
    const float zero = weights_.zeros ? stored_number(layout_.zeros, block + layout_.zeros_offset, col)
                                      : static_cast<float>(layout_.zero);
    const auto* word = reinterpret_cast<const std::uint8_t*>(block + layout_.codes_offset + 4 * col);
    for (const Index end = std::min(k + layout_.block, layout_.depth); k < end; word += 4 * cols_) {
      for (int field = 0; field < 32 / bits && k < end; ++field) {
        out[k++] = (static_cast<float>(code_at(word, field, bits)) - zero) * scale;
      }
    }
  }
}

}  // namespace kiln::cpu
