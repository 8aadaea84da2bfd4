#include "backends/cpu/tile_gemm.hpp"

#include <cmath>

namespace kiln::cpu {
namespace {

constexpr Index kTallestSpan = kTileSide / 2;
/// Shorter spans would load the weights so often that gathering their rows costs less.
constexpr Index kShortestSpanInPlace = 11;
/// A task's gathered rows, its unfinished sums, and a block of weights, which share a second-level cache of 2 MiB.
constexpr Index kGatheredBytes = 640 << 10, kPartialBytes = 512 << 10, kTileBlockBytes = 64 << 10;
/// Rows that are gathered just before their use stay in the first-level cache.
constexpr Index kBatchBytes = 16 << 10;
constexpr Index kLongestPanelBytes = 160 << 10;
constexpr Index kMostTaskSpans = 32, kMostBlockPanels = 16;

/// What one core gets from memory, and from other cores' caches.
constexpr Index kFetchedBytesACycle = 7, kSharedBytesACycle = 4;

Index products_of(Index parts) { return parts * (parts + 1) / 2; }

class TileClaim {
 public:
  TileClaim(TileKind kind, Index height) : is_held_(kind != TileKind::kVectorBFloats) {
    if (is_held_) claim_tiles(height);
  }
  TileClaim(const TileClaim&) = delete;
  TileClaim& operator=(const TileClaim&) = delete;
  ~TileClaim() {
    if (is_held_) release_tiles();
  }

 private:
  bool is_held_;
};

}  // namespace

bool suits_splitting(const Product& product, const Device& device, Index rows, const Ints& right_shape) {
  if (!device.may_split || product.left_type() != DType::kFloat32 || product.rounds) return false;
  const Index cols = right_shape[right_shape.size() - 2], depth = right_shape.back();
  if (rows == 0 || cols == 0 || depth == 0) return false;
  const auto m = static_cast<double>(rows), n = static_cast<double>(cols), k = static_cast<double>(depth);
  // Shares of a plain product's time, as measured on Emerald Rapids. Each of two threads cuts up its own operands.
  const double products = 0.52 * static_cast<double>(round_up(cols, kTileSide) * round_up(depth, kTileSide)) / (n * k);
  const double cutting = std::max(28 / m + 30 / n, 94 / std::sqrt(m * n));
  return (products + cutting + 20 / k) * (product.parts() == 2 ? 0.55 : 1) < 0.82;
}

TileGemm::TileGemm(Device& device, const Product& product, std::span<const TensorView> inputs, const Ints& right_shape,
                   const TensorView& output, const Bindings& symbols, Workspace& workspace)
    : BoundProduct(device, product, inputs, right_shape, output, symbols, workspace),
      kind_(*product.tile_kind(device, right_shape)),
      routines_(tile_routines(kind_)),
      parts_(product.splits ? product.parts() : 1),
      step_words_(layout_.element_bytes() == 4 ? 2 * kStepWords : kStepWords),
      steps_(ceil_div(std::ssize(runs_) * run_words_, step_words_)),
      step_bytes_(layout_.word == Word::kFloat ? 2 * kStepPanelBytes : kStepPanelBytes) {
  choose_spans();
  if (!is_in_place_) list_pieces();
  list_offsets();
  divide_work();
  reserve(workspace, product.prologue.has_value());
}

void TileGemm::choose_spans() {
  const auto cut_lines = [&](Index line) {
    line_ = line;
    line_spans_ = ceil_div(line, kTallestSpan);
    height_ = ceil_div(line, line_spans_);
    spans_ = rows_ / line * line_spans_;
  };
  const Index line = left_rows_.is_even(0) ? rows_ : std::min(rows_, left_rows_.even_rows(0));
  cut_lines(line);
  const bool has_whole_lines = rows_ % line == 0 && (left_rows_.is_even(0) || line == left_rows_.even_rows(0));
  is_in_place_ = step_words_ == kStepWords && run_words_ % kStepWords == 0 && has_whole_lines &&
                 (line == rows_ || height_ >= kShortestSpanInPlace);
  if (!is_in_place_) cut_lines(rows_);
}

void TileGemm::list_offsets() {
  for (Index step = 0; step < steps_; ++step) {
    const Index word = step * kStepWords;
    offsets_.push_back(is_in_place_ ? runs_[word / run_words_] + 4 * (word % run_words_)
                                    : step * parts_ * kStepRowBytes);
  }
}

void TileGemm::reserve(Workspace& workspace, bool has_prologue) {
  const Index task_spans = round_up(ceil_div(spans_, row_parts_), 2),
              task_panels = ceil_div(layout_.panels(), col_parts_);
  stretch_ = stretch_steps(task_spans);
  block_panels_ =
      std::clamp<Index>(kTileBlockBytes / (stretch_ * step_bytes_), 1, std::min(kMostBlockPanels, task_panels));
  // An odd number of cache lines from row to row spreads them over the cache's sets.
  gathered_stride_ = (stretch_ * parts_ | 1) * kStepRowBytes;
  if (stretch_ == steps_ && block_panels_ == task_panels) {
    batch_spans_ = 2 * (is_in_place_ ? 4 : std::clamp<Index>(kBatchBytes / gathered_stride_ / kTileSide, 1, 4));
  }
  const Index held_spans = batch_spans_ > 0 ? batch_spans_ : task_spans, held_rows = held_spans * kTallestSpan;
  listed_ = workspace.per_thread(held_spans * Index{sizeof(Span)});
  if (!is_in_place_) gathered_ = workspace.per_thread((held_rows + kTallestSpan) * gathered_stride_);
  if (routines_.split != nullptr) split_ = workspace.per_thread(block_panels_ * stretch_ * parts_ * kStepPanelBytes);
  if (stretch_ < steps_) partial_ = workspace.per_thread(4 * held_rows * task_panels * kTileSide);
  if (!epilogue_.is_direct()) results_ = workspace.per_thread(4 * held_rows * block_panels_ * kTileSide);
  if (has_prologue) {
    prologue_stride_ = 4 * (stretch_ * step_words_ + kMaxLanes);
    made_ = workspace.per_thread(kTallestSpan * prologue_stride_);
  }
}

void TileGemm::list_pieces() {
  const Index words = std::ssize(runs_) * run_words_;
  for (Index first = 0; first < steps_ * step_words_; first += kStepWords) {
    if (first % step_words_ == 0) first_pieces_.push_back(std::ssize(pieces_));
    const Index end = std::min(first + kStepWords, words);
    if (first >= end) pieces_.push_back({pieces_.back().offset, 0, true});
    for (Index word = first, count = 0; word < end; word += count) {
      count = std::min(end - word, run_words_ - word % run_words_);
      const Index lane = word - first, offset = runs_[word / run_words_] + 4 * (word % run_words_ - lane);
      pieces_.push_back({offset, static_cast<std::uint16_t>(((1U << count) - 1) << lane), word + count == end});
    }
  }
}

Index TileGemm::stretch_steps(Index spans) const {
  const Index room = kind_ == TileKind::kVectorBFloats ? kGatheredBytes / 2 : kGatheredBytes;
  const Index row_steps = room / (spans * height_ * parts_ * kStepRowBytes),
              panel_steps = kLongestPanelBytes / step_bytes_;
  // In place, the taps of neighbouring rows share their memory.
  const Index most = std::min(is_in_place_ ? row_steps * layout_.taps : row_steps, panel_steps);
  return ceil_div(steps_, ceil_div(steps_, std::max<Index>(most, 1)));
}

double TileGemm::task_cycles(Index spans, Index panels, bool shares_rows) const {
  const Index rows = spans * height_, step_cycles = kind_ == TileKind::kVectorBFloats ? 1024 : 90 * products_of(parts_);
  const Index multiplying = rows * panels * (steps_ * step_cycles + 400) / kTileSide;
  const Index fetching = panels * steps_ * step_bytes_ / kFetchedBytesACycle;
  const Index splitting = parts_ > 1 ? panels * steps_ * parts_ * 150 : 0;
  // Rows that tasks share lie mostly in another core's cache. A convolution's taps read each of them several times.
  const Index travel = shares_rows ? 4 * steps_ * step_words_ / layout_.taps / kSharedBytesACycle : 0;
  const Index gathering = rows * (travel + (is_in_place_ ? 0 : 7 * steps_ * parts_));
  const Index overlapped = std::max(multiplying, fetching) + std::min(multiplying, fetching) / 4;
  return static_cast<double>(overlapped + splitting + gathering);
}

/// Of all the ways to cut rows and columns, takes the one that should end first.
void TileGemm::divide_work() {
  const Index panels = layout_.panels(), matrices = std::ssize(matrices_);
  const Index threads = std::min<Index>(
      device_->pool.threads(), device_->tasks_for(matrices * std::llround(task_cycles(spans_, panels, false))));
  const Index fewest = ceil_div(spans_, parts_ > 1 ? kMostTaskSpans / 2 : kMostTaskSpans);
  double best = HUGE_VAL;
  for (Index row_parts = fewest; row_parts < std::min(spans_ + 1, fewest + threads); ++row_parts) {
    const Index spans = ceil_div(spans_, row_parts), held = round_up(spans, 2);
    const Index fitting = kPartialBytes / (4 * held * kTallestSpan * kTileSide);
    const Index least = stretch_steps(held) < steps_ ? ceil_div(panels, fitting) : 1;
    for (Index col_parts = least; col_parts < std::min(panels + 1, least + threads); ++col_parts) {
      const Index turns = ceil_div(matrices * row_parts * col_parts, threads);
      const bool shares_rows = col_parts > turns;
      const double time = static_cast<double>(turns) * task_cycles(spans, ceil_div(panels, col_parts), shares_rows);
      if (time >= best) continue;
      best = time;
      row_parts_ = row_parts;
      col_parts_ = col_parts;
    }
  }
}

TileGemm::Range TileGemm::rows_of(const Task& task, Range spans) const {
  return {task.matrix.row + fresh_row(spans.first), task.matrix.row + fresh_row(spans.end)};
}

void TileGemm::gather(const Task& task, Range rows, Range steps) const {
  const std::byte* pointers[kTallestSpan];
  TileRows some = {.rows = pointers,
                   .pieces = &pieces_[first_pieces_[steps.first]],
                   .steps = steps.size(),
                   .out = gathered_.in(task.operands.workspace, task.thread),
                   .out_stride = gathered_stride_};
  EvenRows known;
  for (Index row = rows.first; row < rows.end; row += kTallestSpan, some.out += kTallestSpan * gathered_stride_) {
    some.count = std::min(kTallestSpan, rows.end - row);
    if (prologue_) {
      const Index first = steps.first * step_words_, end = std::min(steps.end * step_words_, layout_.depth);
      std::byte* made = made_.in(task.operands.workspace, task.thread) - 4 * first;
      prologue_->run({task.operands.prologue_inputs, made - row * prologue_stride_},
                     {row, some.count, first, end - first});
      for (Index r = 0; r < some.count; ++r) pointers[r] = made + r * prologue_stride_;
    } else {
      point_at_rows(pointers, task.matrix.left, row, some.count, known);
    }
    (step_words_ == kStepWords ? routines_.gather_words : routines_.gather_floats)(some);
  }
}

void TileGemm::prepare(const Task& task, Range spans, Range steps) const {
  Span* span = listed_.in<Span>(task.operands.workspace, task.thread);
  const std::byte* gathered = gathered_.in(task.operands.workspace, task.thread);
  const Range rows = rows_of(task, spans);
  Index top = 0;
  EvenRows known;
  for (Index i = spans.first, row = rows.first, x = i % line_spans_ * height_; i < spans.end; ++i, ++span) {
    const Index fresh = std::max<Index>(0, x + height_ - line_);
    if (i == spans.first) top = row - fresh;
    *span = {gathered + (row - fresh - top) * gathered_stride_, row - fresh - rows.first, fresh};
    if (is_in_place_) point_at_rows(&span->a, task.matrix.left, row - fresh, 1, known);
    row += height_ - fresh;
    x = x + height_ < line_ ? x + height_ : 0;
  }
  if (!is_in_place_) gather(task, {top, rows.end}, steps);
}

Runs TileGemm::weights_of(const Task& task, Range panels, Range steps) const {
  return {task.matrix.panels + panels.first * layout_.panel_bytes() + steps.first * step_bytes_,
          steps.size() * step_bytes_, layout_.panel_bytes(), panels.size()};
}

TileBlock TileGemm::block_of(const Task& task, Range panels, Range steps) const {
  const Runs weights = weights_of(task, panels, steps);
  TileBlock block = {.spans = listed_.in<Span>(task.operands.workspace, task.thread),
                     .offsets = &offsets_[is_in_place_ ? steps.first : 0],
                     .b = weights.first,
                     .height = height_,
                     .a_stride = is_in_place_ ? left_rows_.stride(0) : gathered_stride_,
                     .b_stride = weights.stride,
                     .cols = std::min(layout_.cols, panels.end * kTileSide) - panels.first * kTileSide,
                     .steps = steps.size(),
                     .partial = partial_.in<float>(task.operands.workspace, task.thread),
                     .is_first = steps.first == 0,
                     .is_last = steps.end == steps_,
                     .head = task.head};
  if (stretch_ < steps_) {
    block.partial += (panels.first - task.panels.first) * ceil_div(task.spans.size(), 2) * kTileSide * kTileSide;
  }
  if (routines_.split == nullptr) return block;
  std::byte* parts = split_.in(task.operands.workspace, task.thread);
  block.b = parts;
  block.b_stride = steps.size() * parts_ * kStepPanelBytes;
  const Index depth = std::min(steps.end * step_words_, layout_.words()) - steps.first * step_words_;
  for (Index i = 0; i < panels.size(); ++i) {
    routines_.split(weights.first + i * weights.stride, depth, parts + i * block.b_stride);
  }
  return block;
}

void TileGemm::multiply(const Task& task, TileBlock& block, Range spans, Index first_panel) const {
  const Range rows = rows_of(task, spans);
  const Addresses& addresses = task.operands.addresses;
  const Index col = task.matrix.col + first_panel * kTileSide;
  const bool direct = epilogue_.is_direct();
  block.span_count = spans.size();
  block.out = direct ? epilogue_.output_at(addresses, rows.first, col)
                     : results_.in<float>(task.operands.workspace, task.thread);
  block.out_stride = direct ? epilogue_.output_stride() : block.cols;
  epilogue_.place_head(block.head, addresses, rows.first, col);
  routines_.multiply(block);
  if (!direct && block.is_last) {
    epilogue_.finish(addresses, {rows.first, rows.size(), col, block.cols}, block.out, block.cols);
  }
}

void TileGemm::run_blocks(const Task& task) const {
  const Range all_steps = {0, steps_};
  for (Index step = 0; step < steps_; step += stretch_) {
    const Range steps = all_steps.from(step, stretch_);
    prepare(task, task.spans, steps);
    for (Index panel = task.panels.first; panel < task.panels.end; panel += block_panels_) {
      const Range panels = task.panels.from(panel, block_panels_);
      TileBlock block = block_of(task, panels, steps);
      if (panels.end < task.panels.end) {
        block.ahead = weights_of(task, task.panels.from(panels.end, block_panels_), steps);
      } else if (steps.end < steps_) {
        block.ahead =
            weights_of(task, task.panels.from(task.panels.first, block_panels_), all_steps.from(steps.end, stretch_));
      }
      multiply(task, block, task.spans, panel);
    }
  }
}

void TileGemm::run_one_block(const Task& task) const {
  TileBlock block = block_of(task, task.panels, {0, steps_});
  for (Index span = task.spans.first; span < task.spans.end; span += batch_spans_) {
    const Range spans = task.spans.from(span, batch_spans_);
    prepare(task, spans, {0, steps_});
    multiply(task, block, spans, task.panels.first);
  }
}

void TileGemm::run_all(const Operands& operands) const {
  const Head head = epilogue_.head(operands.addresses);
  const Range spans = {0, spans_}, panels = {0, layout_.panels()};
  device_->pool.run(std::ssize(matrices_) * row_parts_ * col_parts_, [&](Index index, int thread) {
    const Task task = {operands,
                       head,
                       matrix_at(operands, index / col_parts_ / row_parts_),
                       spans.part(index / col_parts_ % row_parts_, row_parts_),
                       panels.part(index % col_parts_, col_parts_),
                       thread};
    const TileClaim tiles(kind_, height_);
    batch_spans_ > 0 ? run_one_block(task) : run_blocks(task);
  });
}

}  // namespace kiln::cpu
