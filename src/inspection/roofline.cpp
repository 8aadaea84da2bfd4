#include "inspection/roofline.hpp"

#include <algorithm>
#include <cmath>

#include "api/engine_impl.hpp"
#include "backends/reference/reference.hpp"
#include "inspection/layers.hpp"

namespace kiln {
namespace {

constexpr int kRooflineRuns = 8;

/// Large enough to fill the device and to outgrow its caches.
struct RooflineSizes {
  std::int64_t side, elements;
};

RooflineSizes roofline_sizes(const Backend& backend) {
  if (!backend.memory().is_host()) return {4096, 1 << 26};
  return backend.name() == "reference" ? RooflineSizes{128, 1 << 18} : RooflineSizes{768, 1 << 23};
}

}  // namespace

double Roofline::time(Graph graph) const {
  const Engine engine(std::make_shared<Engine::Impl>(compile_like(compiled_, std::move(graph), 3)));
  Context context = engine.context();
  std::vector<Tensor> buffers;
  for (const TensorSpec& spec : {engine.inputs()[0], engine.outputs()[0]}) {
    context.bind(spec.name, buffers.emplace_back(engine.to_device(Tensor::zeros(spec.dtype, spec.shape))).view());
  }
  double best = HUGE_VAL;
  for (int run = 0; run < kRooflineRuns; ++run) best = std::min(best, context.timed_run());
  return best;
}

double Roofline::milliseconds_to_move(double bytes) {
  if (bytes_per_ms_ == 0) {
    const std::int64_t elements = roofline_sizes(compiled_.backend()).elements;
    Builder b(reference::evaluate);
    b.output("y", b.add(op::Unary{UnaryFn::kNeg}, {b.input("x", {DType::kFloat32, {elements}})}));
    bytes_per_ms_ = 2.0 * sizeof(float) * static_cast<double>(elements) / time(std::move(b).finish());
  }
  return bytes / bytes_per_ms_;
}

double Roofline::milliseconds_to_multiply(double operations, DType dtype) {
  if (!operations_per_ms_.contains(dtype)) {
    const std::int64_t side = roofline_sizes(compiled_.backend()).side;
    Builder b(reference::evaluate);
    const Value weights =
        b.literal(Tensor::from_doubles(dtype == DType::kUInt8 ? DType::kInt8 : dtype, {side, side}, {1}));
    b.output("y", b.add(op::MatMul{true}, {b.input("x", {dtype, {side, side}}), weights}));
    operations_per_ms_[dtype] = 2 * std::pow(static_cast<double>(side), 3) / time(std::move(b).finish());
  }
  return operations / operations_per_ms_.at(dtype);
}

}  // namespace kiln
