#include "backends/cpu/kernel.hpp"

#include "backends/cpu/denormals.hpp"

namespace kiln::cpu {
namespace {

class RunnerLaunch final : public Launch {
 public:
  explicit RunnerLaunch(Runner runner, bool flushes = false) : runner_(std::move(runner)), flushes_(flushes) {}

  std::size_t workspace_bytes() const override { return runner_.workspace_bytes; }
  void run(const Arguments& arguments, Queue& /*queue*/) override {
    const DenormalMode mode(flushes_);
    runner_.run(arguments);
  }

 private:
  Runner runner_;
  bool flushes_;
};

class PlainKernel final : public CpuKernel {
 public:
  PlainKernel(std::shared_ptr<Device> device, std::string name, Planner planner, Windows windows)
      : CpuKernel(std::move(device)), name_(std::move(name)), planner_(std::move(planner)), windows_(windows) {}

  std::string name() const override { return name_; }
  bool takes_windows() const override { return windows_ == Windows::kYes; }
  Runner plan(const Arguments& shapes, const Bindings& symbols) const override {
    return planner_(device(), shapes, symbols);
  }

 private:
  std::string name_;
  Planner planner_;
  Windows windows_;
};

}  // namespace

std::unique_ptr<Launch> CpuKernel::bind(const Arguments& shapes, const Bindings& symbols) const {
  if (shapes.outputs[0].size() == 0) return std::make_unique<RunnerLaunch>(Runner{[](const Arguments&) {}});
  return std::make_unique<RunnerLaunch>(plan(shapes, symbols), flushes_denormals);
}

Step make_step(const Node& node, const std::shared_ptr<Device>& device, std::string name, std::vector<Operand> inputs,
               std::vector<Operand> outputs, Planner planner, Windows windows) {
  return {.nodes = {&node},
          .inputs = std::move(inputs),
          .outputs = std::move(outputs),
          .kernel = std::make_shared<PlainKernel>(device, std::move(name), std::move(planner), windows)};
}

Index count_of(const Ints& shape, std::size_t first, std::size_t end) {
  return element_count(std::span(shape).subspan(first, end - first));
}

TensorView dense_view(DType dtype, const Ints& shape) { return {nullptr, dtype, shape, dense_strides(shape)}; }

Operand with_dense_rows(Value value) {
  const Operand in_place = strided(value);
  return in_place.has_dense_rows() ? in_place : dense(value);
}

}  // namespace kiln::cpu
