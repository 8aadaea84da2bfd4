#include "backends/cpu/bound_product.hpp"

#include <utility>

namespace kiln::cpu {

BoundProduct::BoundProduct(Device& device, const Product& product, std::span<const TensorView> inputs,
                           const Ints& right_shape, const TensorView& output, const Bindings& symbols,
                           Workspace& workspace)
    : device_(&device),
      layout_(product.layout(device, right_shape)),
      epilogue_(device.routines, product.epilogue, product.sum_type(), inputs, output,
                product.rounds && layout_.cols % kTileSide == 0 ? Epilogue::Reach::kBFloats : Epilogue::Reach::kBytes),
      is_grouped_(product.conv.has_value()) {
  rows_ = count_of(output.shape, 0, output.shape.size() - 1);
  const Ints right_batch(right_shape.begin(), right_shape.end() - 2);
  if (is_grouped_ || element_count(right_batch) == 1) {
    for (Index group = 0; group < product.groups; ++group) matrices_.push_back(group);
  } else {
    Ints batch(output.shape.begin(), output.shape.end() - 2);
    Ints strides = broadcast_strides(dense_view(DType::kInt8, right_batch), batch);
    batch.push_back(1);
    strides.push_back(0);
    const Grid grid(batch, {strides});
    for (Index entry = 0; entry < grid.rows(); ++entry) matrices_.push_back(grid.offset(0, entry));
    rows_ /= grid.rows();
  }
  locate_left(product, inputs[0], product.slides(inputs[0].shape, output.shape, symbols), workspace);
}

void BoundProduct::bind_prologue(const Program& program, std::span<const TensorView> inputs, TensorView left) {
  for (Index axis = std::ssize(left.shape) - 2, stride = prologue_stride_ / 4; axis >= 0;
       stride *= left.shape[axis--]) {
    left.strides[axis] = stride;
  }
  prologue_.emplace(device_->routines, program, dtypes_of(inputs), left.dtype, operand_grid(inputs, left, false));
}

void BoundProduct::locate_left(const Product& product, const TensorView& left, std::vector<Slide> slides,
                               Workspace& workspace) {
  Ints shape;
  for (const Slide& slide : slides) shape.push_back(slide.in);
  shape.push_back(left.shape.back());
  Ints strides = byte_strides(left, shape);
  bool padded = false;
  for (std::size_t axis = 0; axis < slides.size(); ++axis) {
    Slide& slide = slides[axis];
    padded = padded || slide.reads_padding();
    if (slide.kernel > 1 || slide.pad != 0 || slide.reads_padding()) continue;
    // One tap with a stride is just a sparser view.
    strides[axis] *= slide.stride;
    slide = {slide.out, slide.out};
  }

  const Index size = bytes_of(left.dtype);
  const bool has_dense_rows = strides.back() == size || shape.back() == 1;
  if (has_dense_rows && layout_.word == Word::kFloat && !layout_.paired && !product.splits && is_mostly_padding(slides))
    find_live_taps(slides);
  const bool is_dense = has_dense_rows && (!padded || !live_taps_.empty());
  const bool is_words = size == layout_.element_bytes() && !layout_.shifted && layout_.depth * size % 4 == 0;
  if (is_dense && !is_words && layout_.taps == 1 && !layout_.is_tiled()) widen_ = left_conversion(product, layout_);
  if (widen_ != nullptr || (is_dense && is_words)) {
    group_stride_ = layout_.depth * size;
    for (std::size_t axis = 0; axis < slides.size(); ++axis) left_offset_ -= slides[axis].pad * strides[axis];
  } else {
    staging_.emplace(product, layout_, slides, strides);
    staged_ = workspace.shared(staging_->bytes());
    group_stride_ = 4 * layout_.tap_words();
    std::copy(staging_->strides().begin(), staging_->strides().end(), strides.begin());
  }

  // Taps that are neighbours in memory form one run.
  runs_ = {0};
  run_words_ = layout_.tap_words();
  for (std::size_t axis = 0; axis < slides.size(); ++axis) {
    const Slide& slide = slides[axis];
    const Index spacing = slide.dilation * strides[axis];
    shape[axis] = slide.out;
    strides[axis] *= slide.stride;
    if (axis + 1 == slides.size() && spacing == 4 * run_words_ && live_taps_.empty()) {
      run_words_ *= slide.kernel;
      continue;
    }
    Ints runs;
    for (const Index run : runs_) {
      for (Index tap = 0; tap < slide.kernel; ++tap) runs.push_back(run + tap * spacing);
    }
    runs_ = std::move(runs);
  }
  if (widen_ != nullptr) strides.back() = size;
  left_rows_ = Grid(shape, {strides});
}

void BoundProduct::find_live_taps(const std::vector<Slide>& slides) {
  live_taps_ = {1};
  Index inner_taps = 1;
  for (std::size_t axis = slides.size() - 1; axis > 0; inner_taps *= slides[axis--].kernel) {
    const std::vector<std::uint64_t> inner = std::exchange(live_taps_, {});
    for (Index position = 0; position < slides[axis].out; ++position) {
      std::uint64_t copies = 0;
      for (Index tap = 0; tap < slides[axis].kernel; ++tap) {
        if (slides[axis].is_inside(position, tap)) copies |= std::uint64_t{1} << tap * inner_taps;
      }
      for (const std::uint64_t taps : inner) live_taps_.push_back(taps * copies);
    }
  }
}

const std::byte* BoundProduct::stage(const std::byte* left, void* workspace) const {
  if (!staging_) return left + left_offset_;
  staging_->run(*device_, left, staged_.in(workspace));
  return staged_.in(workspace);
}

void BoundProduct::point_at_rows(const std::byte** pointers, const std::byte* left, Index row, Index count,
                                 EvenRows& known) const {
  const Index stride = left_rows_.stride(0);
  for (const Index end = row + count; row < end;) {
    if (row < known.first || row >= known.end) {
      known = {row, row + left_rows_.even_rows(row), left_rows_.offset(0, row)};
    }
    const std::byte* at = left + known.offset + (row - known.first) * stride;
    for (const Index stop = std::min(end, known.end); row < stop; ++row, at += stride) *pointers++ = at;
  }
}

BoundProduct::Matrix BoundProduct::matrix_at(const Operands& operands, Index matrix) const {
  const std::byte* panels = operands.panels + matrices_[matrix] * layout_.matrix_bytes();
  if (is_grouped_) return {operands.left + matrix * group_stride_, panels, 0, matrix * layout_.cols};
  return {operands.left, panels, matrix * rows_, 0};
}

}  // namespace kiln::cpu
