#include "backends/cpu/gemm.hpp"

#include <numeric>
#include <utility>

namespace kiln::cpu {
namespace {

/// The weights that every strip passes over before the next ones start. Two such blocks, one in use and one being
/// fetched, leave room for the activations in a second-level cache of 512 KiB.
constexpr Index kBlockBytes = 128 << 10;
/// Keeps a strip of results in the first-level cache until the epilogue's tail reads it.
constexpr Index kMaxBlockCols = 512;
/// With this many rows, weights can come from main memory as fast as they are used.
constexpr Index kRowsToHideMemory = 48;
constexpr Index kCacheLine = 64;

}  // namespace

Gemm::Gemm(Device& device, const Product& product, std::span<const TensorView> inputs, const Ints& right_shape,
           const TensorView& output, const Bindings& symbols, Workspace& workspace, bool by_rows)
    : BoundProduct(device, product, inputs, right_shape, output, symbols, workspace), excess_(product.excess.get()) {
  block_panels_ = std::clamp<Index>(kBlockBytes / std::max<Index>(layout_.panel_bytes(), 1),
                                    rows_ == 1 ? 4 * kVectorPanels : 1, kMaxBlockCols / layout_.panel_cols());
  for (const Index run : excess_ != nullptr ? runs_ : Ints{}) {
    for (Index word = 0; word < run_words_; ++word) word_offsets_.push_back(run + 4 * word);
  }
  divide_work();
  if (layout_.paired || widen_ != nullptr || product.prologue) {
    // An odd number of cache lines from row to row spreads a strip over the cache's sets.
    prologue_stride_ = prepared_stride_ = round_up(4 * layout_.words() + kCacheLine, 2 * kCacheLine) + kCacheLine;
    const Index strips = by_rows ? 12 : ceil_div(ceil_div(rows_, layout_.strip_rows()), row_parts_);
    const bool reuses = layout_.panels() > block_panels_ || (!by_rows && col_parts_ > 1);
    held_rows_ = (reuses ? strips : 1) * layout_.strip_rows();
    prepared_ = workspace.per_thread(held_rows_ * prepared_stride_);
    held_part_ = workspace.per_thread(sizeof(Index));
  }
  has_large_output_ =
      !by_rows && epilogue_.is_direct() && output.dtype == DType::kFloat32 && output.size() > kBlockBytes;
  if (!epilogue_.is_direct())
    results_ = workspace.per_thread(4 * layout_.strip_rows() * block_panels_ * layout_.panel_cols());
}

Index Gemm::skip_padding(Index row, Index most, Index* runs) const {
  const auto taps_at = [&](Index offset) { return live_taps_[(row + offset) % std::ssize(live_taps_)]; };
  const std::uint64_t taps = taps_at(0);
  for (std::size_t tap = 0; tap < runs_.size(); ++tap) runs[tap] = (taps >> tap & 1) != 0 ? runs_[tap] : kSkippedRun;
  Index count = 1;
  while (count < most && taps_at(count) == taps) ++count;
  return count;
}

void Gemm::divide_work() {
  const Index strip_rows = layout_.strip_rows(), strips = ceil_div(rows_, strip_rows);
  const Index panels = layout_.panels(), blocks = ceil_div(panels, block_panels_), matrices = std::ssize(matrices_);
  const Index tasks = device_->tasks_for(matrices * strips * panels * (layout_.words() + 8) * strip_rows);
  const Index wanted = ceil_div(tasks, matrices), threads = std::min<Index>(device_->pool.threads(), wanted);
  if (rows_ == 1) {
    col_parts_ = std::clamp<Index>(threads, 1, std::max<Index>(panels, 1));
    return;
  }
  // Threads divide the rows where they can, as each then finds its input in its own cache, left by the layer before.
  if (blocks == 1) {
    row_parts_ = std::min(strips, wanted < 8 * threads ? wanted : 2 * wanted);
    col_parts_ = row_parts_ < threads ? std::min(panels, ceil_div(threads, row_parts_)) : 1;
    return;
  }
  // Each part reads all the weights, so it should be long enough to repay that, but its rows should stay cached.
  const Index row_bytes = 4 * (layout_.paired ? layout_.words() : layout_.tap_words());
  const Index longest = std::clamp<Index>(2 * kBlockBytes / row_bytes, 112, 384);
  Index teams = threads;
  while (teams > 1 && (threads % teams != 0 || rows_ < teams * kRowsToHideMemory)) --teams;
  row_parts_ = round_up(ceil_div(rows_, longest), teams);
  // Parts smaller than a block let threads of unequal speed end together, if each call still has some work to do.
  const Index most = std::max(blocks, panels * layout_.words() / 256);
  const Index team = threads / std::gcd(threads, row_parts_);
  col_parts_ = std::min(panels, round_up(std::min(most, ceil_div(2 * wanted, row_parts_)), team));
}

void Gemm::prepare(const Operands& operands, Strip& strip, const std::byte* left, const std::byte* matrix, Index row,
                   Index count, std::byte* to) const {
  EvenRows known;
  if (prologue_) {
    prologue_->run({operands.prologue_inputs, to - row * prepared_stride_}, {row, count, 0, layout_.depth});
    for (Index r = 0; r < count; ++r) strip.a[r] = to + r * prepared_stride_;
  }
  if (layout_.paired) {
    const auto* factors = reinterpret_cast<const float*>(matrix + layout_.panels() * layout_.panel_bytes());
    if (!prologue_) point_at_rows(strip.a, left, row, count, known);
    device_->routines.balance_rows(strip, count, factors, factors[layout_.padded_words()], reinterpret_cast<float*>(to),
                                   prepared_stride_ / 4);
  }
  if (widen_ == nullptr) return;
  for (Index done = 0, rows = 0; done < count; done += rows) {
    rows = std::min(count - done, left_rows_.even_rows(row + done));
    const Slot from = {const_cast<std::byte*>(left) + left_rows_.offset(0, row + done), left_rows_.stride(0),
                       left_rows_.step(0)};
    widen_({to + done * prepared_stride_, prepared_stride_, layout_.element_bytes()}, from, from, from, rows,
           layout_.depth);
  }
}

void Gemm::multiply(const Operands& operands, const Rows& rows, Index first_panel, Index end_panel, int thread) const {
  const Index width = layout_.panel_cols(), panel_bytes = layout_.panel_bytes(), panels = layout_.panels();
  const auto [left, matrix, first_row, first_col] = matrix_at(operands, rows.matrix);
  const Index top = first_row + rows.first;
  const Index blocks = ceil_div(end_panel - first_panel, block_panels_);
  const Index strips = ceil_div(rows.count, layout_.strip_rows()), height = rows.count / strips,
              taller = rows.count % strips;
  const Word word = layout_.paired ? Word::kPaired : layout_.word;
  const auto kernel_for = [&](Index count) { return device_->routines.multiply(word, static_cast<int>(count)); };
  const Multiply kernels[] = {kernel_for(height), kernel_for(height + 1)};
  const bool skips = !live_taps_.empty();
  // The strips that pass over one block share the fetching of the next.
  const bool fetches = !skips && strips > 1 && panels * panel_bytes > kBlockBytes, direct = epilogue_.is_direct();
  const bool holds_all = held_rows_ >= rows.count;

  // With few weights, it is the next strip that is fetched.
  const Index row_bytes = 4 * layout_.words();
  const bool fetches_rows = !fetches && !prologue_ && blocks == 1 && runs_.size() == 1 && left_rows_.is_even(0) &&
                            left_rows_.stride(0) == row_bytes;

  // A small part would not repay the look at every column.
  const bool is_short = rows.count * (end_panel - first_panel) < panels * std::ssize(matrices_);

  EvenRows known;
  Index live_runs[kMaxSkippableTaps];
  Strip strip;
  strip.is_large = has_large_output_;
  strip.head = is_short ? epilogue_.head() : epilogue_.head(operands.addresses);
  strip.runs = skips ? live_runs : runs_.data();
  strip.run_count = std::ssize(runs_);
  strip.run_words = run_words_;
  strip.ahead_step = fetches ? ceil_div(4 * layout_.turn_words() * width, strips) : 0;
  if (word != Word::kFloat && word != Word::kShorts) strip.ahead_step = std::min(kCacheLine, strip.ahead_step);
  if (fetches_rows)
    strip.ahead_step = std::min(kCacheLine, ceil_div(4 * layout_.turn_words() * (height + 1), end_panel - first_panel));
  for (Index block = 0, panel = first_panel; block < blocks; ++block) {
    const Index end = rows_ == 1 ? std::min(panel + block_panels_, end_panel)
                                 : first_panel + (end_panel - first_panel) * (block + 1) / blocks;
    const Index col = first_col + panel * width;
    const Index share = (end - panel) * layout_.words() / layout_.turn_words() * strip.ahead_step;
    // After the last block come the next layer's weights.
    const bool starts_again = end == panels && row_parts_ > device_->pool.threads();
    strip.b = matrix + panel * panel_bytes;
    strip.ahead = !fetches ? strip.b : starts_again ? matrix : matrix + end * panel_bytes;
    strip.initial = layout_.shifted
                        ? reinterpret_cast<const std::int32_t*>(matrix + panels * panel_bytes) + panel * width
                        : nullptr;
    if (excess_ != nullptr) strip.excess = excess_->from(matrices_[rows.matrix] * panels + panel, word_offsets_.data());
    strip.cols = std::min(layout_.cols, end * width) - panel * width;
    for (Index s = 0, row = top; row < top + rows.count; ++s, strip.ahead += share) {
      const Index count = skips ? skip_padding(row, std::min(height, top + rows.count - row), live_runs)
                                : height + (s < taller ? 1 : 0);
      if (fetches_rows) strip.ahead = left + (row + count) * row_bytes;
      if (held_rows_ > 0) {
        std::byte* first =
            prepared_.in(operands.workspace, thread) + kCacheLine + (holds_all ? row - top : 0) * prepared_stride_;
        if (block == 0 && !rows.are_prepared) prepare(operands, strip, left, matrix, row, count, first);
        for (Index r = 0; r < count; ++r) strip.a[r] = first + r * prepared_stride_;
      } else {
        point_at_rows(strip.a, left, row, count, known);
      }
      strip.out =
          direct ? epilogue_.output_at(operands.addresses, row, col) : results_.in<float>(operands.workspace, thread);
      strip.out_stride = direct ? epilogue_.output_stride() : strip.cols;
      epilogue_.place_head(strip.head, operands.addresses, row, col);
      (skips ? kernel_for(count) : kernels[count - height])(strip);
      if (!direct) epilogue_.finish(operands.addresses, {row, count, col, strip.cols}, strip.out, strip.cols);
      row += count;
    }
    panel = end;
  }
}

void Gemm::run_rows(const Operands& operands, Index row, Index rows, int thread) const {
  const Index most = held_rows_ > layout_.strip_rows() ? held_rows_ : rows;
  for (const Index end = row + rows; row < end; row += most) {
    for (Index group = 0; group < std::ssize(matrices_); ++group) {
      multiply(operands, {group, row, std::min(most, end - row), false}, 0, layout_.panels(), thread);
    }
  }
}

void Gemm::run_all(const Operands& operands) const {
  const Index strip_rows = layout_.strip_rows(), strips = ceil_div(rows_, strip_rows), panels = layout_.panels();
  const Index parts = row_parts_ * col_parts_, total = parts * std::ssize(matrices_);
  const bool remembers = held_rows_ > 0 && col_parts_ > 1;
  for (int thread = 0; remembers && thread < device_->pool.threads(); ++thread) {
    *held_part_.in<Index>(operands.workspace, thread) = -1;
  }
  const auto boundary = [&](Index part) { return rows_ * (strips * part / row_parts_) / strips; };
  const auto run_part = [&](Index task, int thread) {
    const Index part = task / col_parts_, r = part % row_parts_, c = task % col_parts_;
    const bool prepared = remembers && std::exchange(*held_part_.in<Index>(operands.workspace, thread), part) == part;
    multiply(operands, {task / parts, boundary(r), boundary(r + 1) - boundary(r), prepared}, panels * c / col_parts_,
             panels * (c + 1) / col_parts_, thread);
  };
  if (matrices_.size() == 1) return device_->pool.run(total, run_part);
  const Index cycles = strips * panels * (layout_.words() + 8) * strip_rows / parts;
  device_->for_ranges(total, cycles, [&](Index first, Index end, int thread) {
    for (Index task = first; task < end; ++task) run_part(task, thread);
  });
}

}  // namespace kiln::cpu
