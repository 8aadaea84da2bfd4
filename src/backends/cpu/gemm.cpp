#include "backends/cpu/gemm.hpp"

namespace kiln::cpu {
namespace {

/// The weights that every strip passes over before the next ones start. Two such blocks, one in use and one being
/// fetched, leave room for the activations in a second-level cache of 512 KiB.
constexpr Index kBlockBytes = 128 << 10;
/// Keeps a strip of results in the first-level cache until the epilogue's tail reads it.
constexpr Index kMaxBlockCols = 512;

}  // namespace

Gemm::Gemm(Device& device, const Product& product, std::span<const TensorView> inputs, const Ints& right_shape,
           const TensorView& output, const Bindings& symbols, Workspace& workspace, bool by_rows)
    : device_(&device),
      layout_(product.layout(device, right_shape)),
      epilogue_(device.routines, product.epilogue, product.sum_type(), inputs, output, Epilogue::Reach::kBytes),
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
  block_panels_ = std::clamp<Index>(kBlockBytes / std::max<Index>(layout_.panel_bytes(), 1), 1,
                                    kMaxBlockCols / layout_.panel_cols());
  locate_left(product, inputs[0], product.slides(inputs[0].shape, output.shape, symbols), workspace);
  divide_work();
  if (layout_.paired) {
    // An odd number of cache lines from row to row spreads a strip over the cache's sets.
    balanced_stride_ = round_up(layout_.words() + kMaxLanes, 2 * kMaxLanes) + kMaxLanes;
    shares_balanced_ = !by_rows && col_parts_ > 1;
    const Index strips = by_rows ? 12 : ceil_div(ceil_div(rows_, layout_.strip_rows()), row_parts_);
    held_rows_ = (layout_.panels() > block_panels_ ? strips : 1) * layout_.strip_rows();
    balanced_ = shares_balanced_ ? workspace.shared(4 * rows_ * balanced_stride_)
                                 : workspace.per_thread(4 * held_rows_ * balanced_stride_);
  }
  if (!epilogue_.is_direct()) results_ = workspace.per_thread(4 * kMaxStripRows * block_panels_ * layout_.panel_cols());
}

void Gemm::locate_left(const Product& product, const TensorView& left, std::vector<Slide> slides,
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
  const bool is_dense = !padded && (strides.back() == size || shape.back() == 1);
  const bool is_words = size == layout_.element_bytes() && !layout_.shifted && layout_.depth * size % 4 == 0;
  // Converting strip by strip saves a pass over memory, but is repeated for each block of weights.
  if (is_dense && !is_words && layout_.taps == 1 && block_panels_ >= std::min<Index>(8, layout_.panels())) {
    widen_ = left_conversion(product, layout_);
    widened_ = workspace.per_thread(4 * kMaxStripRows * layout_.words());
  }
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
    if (axis + 1 == slides.size() && spacing == 4 * run_words_) {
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

void Gemm::divide_work() {
  const Index strip_rows = layout_.strip_rows(), strips = ceil_div(rows_, strip_rows);
  const Index panels = layout_.panels(), blocks = ceil_div(panels, block_panels_), matrices = std::ssize(matrices_);
  const Index tasks = device_->tasks_for(matrices * strips * panels * (layout_.words() + 8) * strip_rows);
  const Index wanted = ceil_div(tasks, matrices), threads = std::min<Index>(device_->pool.threads(), wanted);
  // Threads share the smaller operand, and divide the larger.
  by_columns_ =
      layout_.cols * layout_.taps > rows_ && (panels % threads == 0 || panels > 4 * threads || strips < threads);
  if (by_columns_) {
    col_parts_ = std::min(panels, round_up(blocks, threads));
    row_parts_ = std::min(strips, ceil_div(wanted, col_parts_));
    return;
  }
  row_parts_ = std::min(strips, wanted);
  if (blocks > 1) {
    // Each part reads all the weights, so it should be long enough to repay that, but its rows should stay cached.
    const Index part_strips = std::clamp<Index>(kBlockBytes / (4 * layout_.tap_words() * strip_rows), 12, 48);
    row_parts_ = std::min(strips, round_up(ceil_div(strips, part_strips), threads));
  }
  col_parts_ = std::min(row_parts_ < threads ? panels : blocks, ceil_div(wanted, row_parts_));
}

const std::byte* Gemm::stage(const std::byte* left, void* workspace) const {
  if (!staging_) return left + left_offset_;
  staging_->run(*device_, left, staged_.in(workspace));
  return staged_.in(workspace);
}

void Gemm::point_at_rows(Strip& strip, const std::byte* left, Index row, Index count, std::byte* widened) const {
  const Index stride = left_rows_.stride(0), widened_stride = 4 * run_words_;
  for (Index done = 0; done < count;) {
    const Index rows = std::min(count - done, left_rows_.even_rows(row + done));
    const std::byte* first = left + left_rows_.offset(0, row + done);
    if (widen_ != nullptr) {
      const Slot from = {const_cast<std::byte*>(first), stride, left_rows_.step(0)};
      widen_({widened + done * widened_stride, widened_stride, layout_.element_bytes()}, from, from, from, rows,
             layout_.depth);
    }
    for (Index r = 0; r < rows; ++r, ++done) {
      strip.a[done] = widen_ != nullptr ? widened + done * widened_stride : first + r * stride;
    }
  }
}

Strip Gemm::empty_strip() const {
  Strip strip;
  strip.head = epilogue_.head();
  strip.runs = runs_.data();
  strip.run_count = std::ssize(runs_);
  strip.run_words = run_words_;
  return strip;
}

float* Gemm::balanced_row(void* workspace, int thread, Index index) const {
  return balanced_.in<float>(workspace, shares_balanced_ ? 0 : thread) + index * balanced_stride_ + kMaxLanes;
}

void Gemm::balance(const Operands& operands, Strip& strip, Index row, Index count, float* to) const {
  const auto* factors = reinterpret_cast<const float*>(operands.panels + layout_.panels() * layout_.panel_bytes());
  point_at_rows(strip, operands.left, row, count, nullptr);
  device_->routines.balance_rows(strip, count, factors, to, balanced_stride_);
}

void Gemm::multiply(const Operands& operands, const Rows& rows, Index first_panel, Index end_panel, int thread) const {
  const Index width = layout_.panel_cols(), panel_bytes = layout_.panel_bytes();
  const std::byte* matrix = operands.panels + matrices_[rows.matrix] * layout_.matrix_bytes();
  const std::byte* left = operands.left + (is_grouped_ ? rows.matrix * group_stride_ : 0);
  const Index first_row = rows.row + (is_grouped_ ? 0 : rows.matrix * rows_);
  const Index blocks = ceil_div(end_panel - first_panel, block_panels_);
  // The strips that pass over one block share the fetching of the next, a cache line at a time at most.
  const Index sharing = by_columns_ ? rows.strips : rows.end - rows.first;
  const bool fetches = sharing >= layout_.turn_words() * width / 16 && layout_.panels() * panel_bytes > kBlockBytes;
  const Index top = first_row + rows.rows * rows.first / rows.strips;

  Strip strip = empty_strip();
  strip.ahead_step = fetches ? ceil_div(4 * layout_.turn_words() * width, sharing) : 0;
  for (Index block = 0, panel = first_panel; block < blocks; ++block) {
    const Index end = first_panel + (end_panel - first_panel) * (block + 1) / blocks;
    const Index col = panel * width + (is_grouped_ ? rows.matrix * layout_.cols : 0);
    const Index share = fetches ? (end - panel) * panel_bytes / sharing : 0;
    const std::byte* next = end == layout_.panels() && !by_columns_ ? matrix : matrix + end * panel_bytes;
    strip.b = matrix + panel * panel_bytes;
    strip.initial = layout_.shifted
                        ? reinterpret_cast<const std::int32_t*>(matrix + layout_.panels() * panel_bytes) + panel * width
                        : nullptr;
    strip.cols = std::min(layout_.cols, end * width) - panel * width;
    for (Index s = rows.first, row = top; s < rows.end; ++s) {
      const Index count = first_row + rows.rows * (s + 1) / rows.strips - row;
      if (layout_.paired) {
        float* first = balanced_row(operands.workspace, thread, shares_balanced_ ? row : blocks > 1 ? row - top : 0);
        if (!shares_balanced_ && block == 0) balance(operands, strip, row, count, first);
        for (Index r = 0; r < count; ++r) strip.a[r] = reinterpret_cast<std::byte*>(first + r * balanced_stride_);
      } else {
        point_at_rows(strip, left, row, count, widened_.in(operands.workspace, thread));
      }
      const bool direct = epilogue_.is_direct();
      strip.out =
          direct ? epilogue_.output_at(operands.addresses, row, col) : results_.in<float>(operands.workspace, thread);
      strip.out_stride = direct ? epilogue_.output_stride() : strip.cols;
      epilogue_.place_head(strip.head, operands.addresses, row, col);
      strip.ahead = fetches ? next + (by_columns_ ? s : s - rows.first) * share : strip.b;
      device_->routines.multiply(layout_.paired ? Word::kPaired : layout_.word, static_cast<int>(count))(strip);
      if (!direct) epilogue_.finish(operands.addresses, {row, count, col, strip.cols}, strip.out, strip.cols);
      row += count;
    }
    panel = end;
  }
}

void Gemm::run_rows(const Operands& operands, Index row, Index rows, int thread) const {
  const Index most = held_rows_ > layout_.strip_rows() ? held_rows_ : rows;
  for (const Index end = row + rows; row < end; row += most) {
    const Index count = std::min(most, end - row), strips = ceil_div(count, layout_.strip_rows());
    for (Index group = 0; group < std::ssize(matrices_); ++group) {
      multiply(operands, {group, row, count, strips, 0, strips}, 0, layout_.panels(), thread);
    }
  }
}

void Gemm::run_all(const Operands& operands) const {
  const Index strips = ceil_div(rows_, layout_.strip_rows()), panels = layout_.panels();
  const Index parts = row_parts_ * col_parts_, total = parts * std::ssize(matrices_);
  const Index cycles = strips * panels * (layout_.words() + 8) * layout_.strip_rows() / parts;
  if (shares_balanced_) {
    device_->for_ranges(rows_, layout_.words() / 2, [&](Index row, Index end, int thread) {
      Strip strip = empty_strip();
      for (Index count = 0; row < end; row += count) {
        count = std::min<Index>(end - row, std::clamp<Index>(2048 / layout_.words(), 1, kMaxStripRows));
        balance(operands, strip, row, count, balanced_row(operands.workspace, thread, row));
      }
    });
  }
  const auto run_part = [&](Index task, int thread) {
    const Index part = task % parts;
    const Index r = by_columns_ ? part % row_parts_ : part / col_parts_;
    const Index c = by_columns_ ? part / row_parts_ : part % col_parts_;
    multiply(operands, {task / parts, 0, rows_, strips, strips * r / row_parts_, strips * (r + 1) / row_parts_},
             panels * c / col_parts_, panels * (c + 1) / col_parts_, thread);
  };
  if (matrices_.size() == 1) return device_->pool.run(total, run_part);
  device_->for_ranges(total, cycles, [&](Index first, Index end, int thread) {
    for (Index task = first; task < end; ++task) run_part(task, thread);
  });
}

}  // namespace kiln::cpu
