#include "execute/faint_inputs.hpp"

#include <algorithm>

#include "backends/faults.hpp"
#include "execute/feed.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// The largest magnitude, or the first one that is `enough`.
double peak_up_to(std::span<const float> elements, double enough) {
  constexpr std::size_t kBlock = 64;
  float peak = 0;
  for (std::size_t at = 0; at < elements.size() && peak < enough; at += kBlock) {
    peak = std::max(peak, largest_finite_magnitude(elements.subspan(at, std::min(kBlock, elements.size() - at))));
  }
  return peak;
}

[[noreturn]] void refuse_faint(const Graph& graph, const FaintLimit& limit, std::int64_t row, double peak) {
  std::vector<std::string> names;
  for (const std::int64_t input : limit.inputs) names.push_back(format("'{}'", printable(graph.inputs()[input].name)));
  const std::string part = limit.by_vector ? format("vector {} (along the last axis) of ", row)
                           : limit.by_row  ? format("sample {} of ", row)
                                           : "";
  refuse(
      "{}the input {} is too small for FP16: it reaches only {:.2g}, and below {:.2g} rounding spoils this model's "
      "answers. {}",
      part, join(names, " with "), peak, limit.peak, kRemedyForFaintInput);
}

std::span<const float> row_of(const TensorView& matrix, std::int64_t row) {
  return {matrix.as<float>() + row * matrix.shape[1], static_cast<std::size_t>(matrix.shape[1])};
}

/// `inputs` are [rows, length], on the host.
void enforce(const FaintLimit& limit, const Graph& graph, std::span<const TensorView> inputs) {
  for (std::int64_t row = 0; row < inputs[0].shape[0]; ++row) {
    double peak = 0;
    for (const TensorView& input : inputs) {
      if (peak < limit.peak) peak = std::max(peak, peak_up_to(row_of(input, row), limit.peak));
    }
    if (peak > 0 && peak < limit.peak) refuse_faint(graph, limit, row, peak);
  }
}

}  // namespace

void check_faint_inputs(const Compiled& compiled, std::span<const Ints> shapes, std::span<const Address> inputs,
                        Queue& queue) {
  const Model& model = compiled.model;
  if (compiled.kernels.device == "cpu" && !model.config.strict_types) return;
  for (const FaintLimit& limit : model.faint_limits) {
    const std::span<const std::int64_t> first = shapes[limit.inputs[0]];
    const std::int64_t rows = element_count(first.first(limit.by_vector ? first.size() - 1 : limit.by_row ? 1 : 0));
    if (rows == 0) continue;
    std::vector<TensorView> views;
    for (const std::int64_t input : limit.inputs) {
      const Ints shape = {rows, element_count(shapes[input]) / rows};
      views.push_back({inputs[input].data, DType::kFloat32, shape, {}, inputs[input].memory});
    }
    const auto suffices = [&](const TensorView& view) {
      return view.memory.is_host() && peak_up_to(row_of(view, 0), limit.peak) >= limit.peak;
    };
    if (rows == 1 && std::ranges::any_of(views, suffices)) continue;
    const bool is_on_gpu = std::ranges::none_of(views, [](const TensorView& view) { return view.memory.is_host(); });
    if (is_on_gpu && compiled.backend().report_faint_rows(queue, views, limit.peak)) continue;
    std::vector<Tensor> copies;
    for (TensorView& view : views) {
      if (!view.memory.is_host()) view = copies.emplace_back(host_copy(view, queue)).view();
    }
    enforce(limit, *model.graph, views);
  }
}

}  // namespace kiln
