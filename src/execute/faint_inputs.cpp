#include "execute/faint_inputs.hpp"

#include <algorithm>
#include <bit>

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

[[noreturn]] void refuse_faint(const Graph& graph, const FaintLimit& limit, std::size_t row, double peak) {
  std::vector<std::string> names;
  for (const std::int64_t input : limit.inputs) names.push_back(format("'{}'", printable(graph.inputs()[input].name)));
  refuse(
      "{}the input {} is too small for FP16: it reaches only {:.2g}, and below {:.2g} rounding spoils this model's "
      "answers. Build with only inputs like this one as `validation`, which keeps such tensors in FP32, or with the "
      "precision bf16 or fp32",
      limit.by_row ? format("sample {} of ", row) : "", join(names, " with "), peak, limit.peak);
}

/// Whether any element is not zero. `inputs` are on the host.
bool enforce(const FaintLimit& limit, const Graph& graph, std::span<const Ints> shapes,
             std::span<const Address> inputs) {
  const std::size_t rows = limit.by_row ? shapes[limit.inputs[0]].at(0) : 1;
  bool has_data = false;
  for (std::size_t row = 0; row < rows; ++row) {
    double peak = 0;
    for (const std::int64_t input : limit.inputs) {
      const std::size_t length = element_count(shapes[input]) / rows;
      const std::span elements(static_cast<const float*>(inputs[input].data) + row * length, length);
      if (peak < limit.peak) peak = std::max(peak, peak_up_to(elements, limit.peak));
    }
    if (peak > 0 && peak < limit.peak) refuse_faint(graph, limit, row, peak);
    has_data = has_data || peak > 0;
  }
  return has_data;
}

/// The same for inputs of which some are on the GPU. Their first elements usually settle it.
bool download_and_enforce(const FaintLimit& limit, const Graph& graph, std::span<const Ints> shapes,
                          std::span<const Address> inputs, Queue& queue) {
  constexpr std::int64_t kFirstElements = 1024;
  std::vector<Tensor> copies;
  std::vector<Address> on_host(inputs.size());
  for (const std::int64_t input : limit.inputs) {
    const auto download = [&](std::int64_t count) {
      return host_copy({inputs[input].data, DType::kFloat32, {count}, {}, inputs[input].memory}, queue);
    };
    const std::int64_t count = element_count(shapes[input]);
    const Tensor first = download(std::min(count, kFirstElements));
    if (!limit.by_row && largest_finite_magnitude({first.as<float>(), std::size_t(first.size())}) >= limit.peak)
      return true;
    on_host[input] = {copies.emplace_back(download(count)).data()};
  }
  return enforce(limit, graph, shapes, on_host);
}

}  // namespace

void FaintInputCheck::run(const Compiled& compiled, std::span<const Ints> shapes, std::span<const Address> inputs,
                          Queue& queue) {
  const Model& model = compiled.model;
  if (model.faint_limits.empty() || (compiled.kernels.device == "cpu" && !model.config.strict_types)) return;
  const bool reads_gpu = !has_passed_ && !queue.is_captured() && std::has_single_bit(runs_of_zeros_ + 1);
  const auto is_on_host = [&](std::int64_t input) { return inputs[input].memory.is_host(); };
  bool meets_gpu = false, has_data = reads_gpu;
  for (const FaintLimit& limit : model.faint_limits) {
    if (std::ranges::all_of(limit.inputs, is_on_host)) {
      enforce(limit, *model.graph, shapes, inputs);
    } else {
      meets_gpu = true;
      if (reads_gpu) has_data = download_and_enforce(limit, *model.graph, shapes, inputs, queue) && has_data;
    }
  }
  if (!meets_gpu) return;
  has_passed_ = has_passed_ || has_data;
  ++runs_of_zeros_;
}

}  // namespace kiln
