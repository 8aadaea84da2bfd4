#include "compile/skip_padding.hpp"

#include <algorithm>
#include <cmath>

#include "backends/reference/reference.hpp"
#include "ir/ports.hpp"
#include "passes/match.hpp"
#include "passes/token_packing.hpp"
#include "plan/state_layout.hpp"
#include "precision/explicit_quantization.hpp"
#include "precision/made_up_inputs.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// Relative L2 errors. Sums in another order can tip an 8-bit rounding, and so differ by far more than floats do.
constexpr double kFloatLimit = 1e-3, kQuantizedLimit = 5e-2;

std::size_t mask_index(const Graph& graph, const Config& config) {
  return required_port(graph.inputs(), config.padding_mask, "input", "padding_mask");
}

/// Made-up inputs whose rows end in padding. They have a gap too, which a sequence that the mask is not about reads
/// even if it is causal. The first position is real, and so is the one that the count of real ones picks.
Feed padded_feed(const Graph& graph, const Config& config, const Bindings& sizes) {
  Feed feed = MadeUpInputs(graph, config).feed(sizes, {});
  Tensor& mask = feed[mask_index(graph, config)];
  std::vector<double> is_real = mask.to_doubles();
  for (std::int64_t token = 0, length = mask.shape()[1]; token < mask.size(); ++token) {
    const std::int64_t eighth = token % length * 8 / length;
    is_real[token] = eighth != 2 && eighth < 6;
  }
  mask = Tensor::from_doubles(mask.dtype(), mask.shape(), is_real);
  return feed;
}

/// Of `packed` against `expected`, but for its zeros at the padded positions of an output that has positions.
double error_of(const Tensor& packed, const Tensor& expected, const Tensor& mask) {
  const Ints& shape = expected.shape();
  if (packed.shape() != shape) return HUGE_VAL;
  const bool has_positions = (shape.size() >= 2 && Ints(shape.begin(), shape.begin() + 2) == mask.shape()) ||
                             (!shape.empty() && shape[0] == mask.size());
  const std::vector<double> got = packed.to_doubles(), wanted = expected.to_doubles(), is_real = mask.to_doubles();
  double squares = 0, errors = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    const bool is_skipped = has_positions && got[i] == 0 && is_real[i / (got.size() / is_real.size())] == 0;
    if (is_skipped || !std::isfinite(wanted[i])) continue;
    squares += wanted[i] * wanted[i];
    errors += (got[i] - wanted[i]) * (got[i] - wanted[i]);
  }
  return errors == 0 ? 0 : std::sqrt(errors / squares);
}

void require_same_answers(const Graph& graph, const Graph& packed, const Config& config, const PrecisionHost& host) {
  const std::optional<Bindings> sizes = host.small_sizes(graph);
  if (!sizes)
    refuse("padding_mask: no usual shape suits the model, so its answers cannot be compared; give one as `opt`");
  const Feed feed = padded_feed(graph, config, *sizes);
  const auto run = [&](const Graph& of) { return host.compile_unrounded(copy_graph(of, reference::evaluate))(feed); };
  const std::vector<Tensor> expected = run(graph), actual = run(packed);
  const bool is_quantized = !config.weight_precision.empty() || has_quantized_products(graph);
  const Tensor& mask = feed[mask_index(graph, config)];
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const auto is_finite = [](double value) { return std::isfinite(value); };
    if (expected[i].size() > 0 && std::ranges::none_of(expected[i].to_doubles(), is_finite)) {
      refuse(
          "padding_mask: the output '{}' has no finite element on made-up inputs, so its answers cannot be compared. "
          "Build without padding_mask, or give the inputs a `value_range`",
          printable(graph.outputs()[i].name));
    }
    const double error = error_of(actual[i], expected[i], mask);
    if (error <= (is_quantized ? kQuantizedLimit : kFloatLimit)) continue;
    refuse(
        "padding_mask: skipping the positions where '{}' is 0 changes the output '{}' (relative error {:.2g}), so the "
        "model reads them, as a mean over all positions does. Build without padding_mask, or choose other `outputs`",
        printable(config.padding_mask), printable(graph.outputs()[i].name), error);
  }
}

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
  std::optional<Graph> packed = pack_tokens(graph, mask_index(graph, config), reference::evaluate);
  if (!packed) {
    refuse(
        "padding_mask: no MatMul by weights takes [batch, length, features] with the sizes of '{}', so nothing could "
        "be skipped. Build without it",
        printable(config.padding_mask));
  }
  require_same_answers(graph, *packed, config, host);
  return std::move(*packed);
}

}  // namespace kiln
