#include "compile/live_calibration.hpp"

#include <algorithm>

#include "compile/optimize_model.hpp"
#include "engine_file/engine_file.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"

namespace kiln {
namespace {

constexpr std::size_t kMostRememberedSamples = 1 << 16;

std::string_view bytes_of_row(const Tensor& tensor, std::int64_t row, std::int64_t rows) {
  const std::size_t size = tensor.bytes() / rows;
  return {tensor.as<char>() + row * size, size};
}

bool repeats_one_element(std::string_view bytes, std::size_t element) {
  return bytes.size() > element && bytes.starts_with(bytes.substr(element));
}

}  // namespace

LiveCalibration::LiveCalibration(const Model& model)
    : iterations_(model.config.calibration_iters), source_(self_contained(model)) {
  check_precision_settings(*model.graph, model.config);
  calibration_ =
      std::make_unique<Calibration>(*source_.graph, model.config, pass_context_for(model), precision_host_for(model));
  calibration_->read_sources();
}

void LiveCalibration::observe(const Batch& batch) {
  if (batch.empty()) return calibration_->observe(batch);
  // The smaller inputs are masks, sizes and the like, which real traffic may hold constant too.
  const Tensor& largest =
      std::ranges::max_element(batch, {}, [](const NamedTensor& x) { return x.tensor.size(); })->tensor;
  const std::int64_t rows = has_batch_axis(*source_.graph) ? largest.shape()[0] : 1;
  bool is_news = false;
  for (std::int64_t row = 0; row < rows; ++row) {
    std::uint64_t sum = 0;
    for (const NamedTensor& input : batch) sum = checksum(bytes_of_row(input.tensor, row, rows), sum);
    if (seen_samples_.contains(sum) || repeats_one_element(bytes_of_row(largest, row, rows), size_of(largest.dtype())))
      continue;
    if (seen_samples_.size() < kMostRememberedSamples) seen_samples_.insert(sum);
    is_news = true;
  }
  if (is_news) calibration_->observe(batch);
}

std::shared_ptr<const Compiled> LiveCalibration::finish(const Compiled& wide) {
  if (calibration_->batches() == 0) {
    refuse("calibration has seen no input yet, other than constant ones; run the engine on real data first");
  }
  Model model = decided_model(source_, calibration_->finish());
  model.config.device = wide.kernels.device;
  return std::make_shared<const Compiled>(self_contained(model));
}

}  // namespace kiln
