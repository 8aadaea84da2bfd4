#include "compile/skip_padding.hpp"

#include <algorithm>
#include <cmath>

#include "backends/reference/reference.hpp"
#include "ir/ports.hpp"
#include "passes/match.hpp"
#include "passes/token_packing.hpp"
#include "plan/state_layout.hpp"
#include "plan/tuning_shapes.hpp"
#include "precision/explicit_quantization.hpp"
#include "precision/made_up_inputs.hpp"
#include "precision/metrics.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// Relative L2 errors. Sums in another order can tip an 8-bit rounding, and so differ by far more than floats do.
constexpr double kFloatLimit = 1e-3, kQuantizedLimit = 5e-2;

std::size_t mask_index(const Graph& graph, const Config& config) {
  return required_port(graph.inputs(), config.padding_mask, "input", "padding_mask");
}

/// A row of a mask, to be stretched to any length: '1' is a real token. The first and the last position stand for one.
using Pattern = std::string_view;
/// A gap shows a sequence that the mask is not about, even a causal one. The position that the count picks is real.
constexpr Pattern kGapThenPadding = "11101110", kPaddingThenGap = "01110111";
constexpr Pattern kEveryKindOfRow[] = {kGapThenPadding, "10000000", "11111100", "00000001", "00111111", "00000000"};
constexpr std::int64_t kShortRow = 16;
/// One token in a long row shows a read of any later, or earlier, position.
constexpr Pattern kLongRows[] = {"10000000", "00000001"};
constexpr std::int64_t kLongRow = 128;

bool is_real_in(Pattern pattern, std::int64_t position, std::int64_t length) {
  if (position == 0 || position == length - 1) return (position == 0 ? pattern.front() : pattern.back()) == '1';
  return pattern[1 + (position - 1) * (std::ssize(pattern) - 2) / (length - 2)] == '1';
}

/// Small sizes, but with rows as near to `row` as the graph takes.
Bindings sizes_to_compare(const Graph& graph, Value mask, std::int64_t row, const PrecisionHost& host) {
  const std::optional<Bindings> small = host.small_sizes(graph);
  if (!small)
    refuse("padding_mask: no usual shape suits the model, so its answers cannot be compared; give one as `opt`");
  Bindings wanted = *small;
  const std::int64_t length = mask.dim(1).evaluate(wanted);
  for (const Port& port : graph.inputs()) {
    if (port.value.rank() < 2) continue;
    const Dim& size = port.value.dim(1);
    if (size.is_constant() || size.evaluate(*small) != length) continue;
    wanted.set(size.symbol_name(), std::clamp(row, size.min(), size.max()));
  }
  return choose_small_sizes(graph, {wanted}, row).value_or(*small);
}

/// `expected`, with zeros where `packed` has them at padding: along any axis that may be the mask's length.
Tensor without_skipped(const Tensor& expected, const Tensor& packed, const Tensor& mask) {
  const Ints &shape = expected.shape(), strides = dense_strides(shape);
  if (packed.shape() != shape || shape.empty()) return expected;
  const std::vector<double> got = packed.to_doubles(), is_real = mask.to_doubles();
  const std::int64_t length = mask.shape()[1];
  std::vector<double> wanted = expected.to_doubles();
  for (std::int64_t i = 0; i < std::ssize(wanted); ++i) {
    if (got[i] != 0) continue;
    bool is_padding = shape[0] == mask.size() && is_real[i / strides[0]] == 0;
    for (std::size_t axis = 1; axis < shape.size() && shape[0] == mask.shape()[0]; ++axis) {
      is_padding |= shape[axis] == length && is_real[i / strides[0] * length + i / strides[axis] % length] == 0;
    }
    if (is_padding) wanted[i] = 0;
  }
  return Tensor::from_doubles(expected.dtype(), shape, wanted);
}

/// Runs a graph that skips nothing beside ones that do, on made-up inputs.
class Comparison {
 public:
  Comparison(const Graph& whole, const Config& config, const PrecisionHost& host)
      : whole_(whole), config_(config), host_(host), mask_(mask_index(whole, config)), run_whole_(compiled(whole)) {}

  std::vector<Feed> rows_like(Pattern pattern) const { return feeds_with({&pattern, 1}, kShortRow); }

  std::vector<Feed> every_kind_of_row() const {
    std::vector<Feed> feeds = feeds_with(kEveryKindOfRow, kShortRow);
    for (Feed& feed : feeds_with(kLongRows, kLongRow)) {
      if (feed[mask_].shape()[1] > feeds[0][mask_].shape()[1]) feeds.push_back(std::move(feed));
    }
    return feeds;
  }

  /// What skipping changes on these inputs, for a message; or nothing.
  std::optional<std::string> change_by(const Runner& run_packed, const std::vector<Feed>& feeds) const {
    const ErrorMeter meter(whole_, {});
    std::vector<double> worst(whole_.outputs().size());
    RunResults answers;
    for (const Feed& feed : feeds) {
      try {
        answers.push_back(run_whole_(feed));
      } catch (const ValueError&) {
        if (feed[mask_].shape() == feeds[0][mask_].shape()) throw;
        continue;  // The long rows are beyond its table of positions.
      }
      const std::vector<Tensor> actual = run_packed(feed);
      std::vector<Tensor> expected = answers.back();
      for (std::size_t i = 0; i < expected.size(); ++i)
        expected[i] = without_skipped(expected[i], actual[i], feed[mask_]);
      std::ranges::transform(worst, meter.errors({expected}, {actual}), worst.begin(), std::ranges::max);
    }
    const bool is_quantized = !config_.weight_precision.empty() || has_quantized_products(whole_);
    for (std::size_t i = 0; i < worst.size(); ++i) {
      const std::string name = printable(whole_.outputs()[i].name);
      if (is_never_finite(i, answers)) {
        refuse(
            "padding_mask: the output '{}' has no finite element on made-up inputs, so its answers cannot be compared. "
            "Build without padding_mask, or give the inputs a `value_range`",
            name);
      }
      if (worst[i] <= (is_quantized ? kQuantizedLimit : kFloatLimit)) continue;
      return format("skipping the positions where '{}' is 0 changes the output '{}' (relative error {:.2g})",
                    printable(config_.padding_mask), name, worst[i]);
    }
    return std::nullopt;
  }

  Runner compiled(const Graph& graph) const { return host_.compile_unrounded(copy_graph(graph, reference::evaluate)); }

 private:
  /// As few as have a row for each pattern.
  std::vector<Feed> feeds_with(std::span<const Pattern> patterns, std::int64_t row) const {
    const Bindings sizes = sizes_to_compare(whole_, whole_.inputs()[mask_].value, row, host_);
    const Feed usual = MadeUpInputs(whole_, config_).feed(sizes, {});
    const Tensor& like = usual[mask_];
    const std::int64_t length = like.shape()[1];
    std::vector<Feed> feeds;
    for (std::int64_t first = 0; first < std::ssize(patterns); first += std::max<std::int64_t>(like.shape()[0], 1)) {
      std::vector<double> is_real;
      for (std::int64_t token = 0; token < like.size(); ++token) {
        is_real.push_back(is_real_in(patterns[(first + token / length) % patterns.size()], token % length, length));
      }
      feeds.emplace_back(usual)[mask_] = Tensor::from_doubles(like.dtype(), like.shape(), is_real);
    }
    return feeds;
  }

  const Graph& whole_;
  const Config& config_;
  const PrecisionHost& host_;
  std::size_t mask_;
  Runner run_whole_;
};

}  // namespace

void check_padding_mask(const Model& model) {
  if (model.config.padding_mask.empty()) return;
  const Value mask = model.graph->inputs()[mask_index(*model.graph, model.config)].value;
  if (mask.rank() != 2) {
    refuse("padding_mask: '{}' has the shape {}, and must be [batch, length]", printable(model.config.padding_mask),
           to_string(mask.shape()));
  }
  if (!find_state(model).slots.empty()) {
    refuse("padding_mask serves encoders, and this model keeps state. `generate` takes prompts of different lengths");
  }
}

Graph skip_padding(Graph graph, const Config& config, const PrecisionHost& host) {
  if (config.padding_mask.empty()) return graph;
  const auto pack = [&](Skipping skipping) {
    return pack_tokens(graph, mask_index(graph, config), skipping, reference::evaluate);
  };
  std::optional<Graph> anywhere = pack(Skipping::kAnywhere);
  if (!anywhere) {
    refuse(
        "padding_mask: no MatMul by weights takes [batch, length, features] with the sizes of '{}', so nothing could "
        "be skipped. Build without it",
        printable(config.padding_mask));
  }
  const Comparison comparison(graph, config, host);
  const Runner run_anywhere = comparison.compiled(*anywhere);
  const std::vector<Feed> every_kind = comparison.every_kind_of_row();
  const std::optional<std::string> change = comparison.change_by(run_anywhere, every_kind);
  if (!change) return std::move(*anywhere);
  for (const auto& [skipping, gapped] :
       {std::pair(Skipping::kAfterTokens, kGapThenPadding), std::pair(Skipping::kBeforeTokens, kPaddingThenGap)}) {
    if (comparison.change_by(run_anywhere, comparison.rows_like(gapped))) continue;
    Graph packed = pack(skipping).value();
    if (!comparison.change_by(comparison.compiled(packed), every_kind)) return packed;
  }
  refuse(
      "padding_mask: {}, so the model reads them, as a mean over all positions does. Build without padding_mask, or "
      "choose other `outputs`",
      *change);
}

void require_padding_to_stay_unread(const Graph& refitted, const Config& config, const PrecisionHost& host) {
  if (config.padding_mask.empty()) return;
  const Graph whole = keeping_all_tokens(refitted, reference::evaluate);
  const Comparison comparison(whole, config, host);
  if (const auto change = comparison.change_by(comparison.compiled(refitted), comparison.every_kind_of_row())) {
    refuse("with the new weights, {}. Build the model again, without padding_mask", *change);
  }
}

}  // namespace kiln
