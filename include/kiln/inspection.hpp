// A closer look at an engine's layers, and at what the devices run. A `layer_` function gives one entry for each of
// `Engine::layers()`.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "kiln/engine.hpp"

namespace kiln {

/// What a layer reads, writes and computes at one set of input shapes.
struct LayerWork {
  std::vector<std::size_t> producers;        ///< The earlier layers whose results it reads.
  std::vector<std::string> inputs, outputs;  ///< Those of the engine's that it reads and writes.
  Ints shape;                                ///< Of its first result as stored; -1 where the data decides.
  double operations = 0;                     ///< Two for a multiply-add; else one for each element.
  double bytes = 0;                          ///< Read and written, weights included.
  /// Its time at the speed of a large matrix product, or of a large copy if that is longer. 0 for a fallback's layer.
  double roofline_ms = 0;
};

/// Times that product and that copy on the engine's device, which takes about a second.
std::vector<LayerWork> layer_work(const Engine& engine, const InputShapes& shapes);

/// The relative L2 error of each layer's result against the same tensor in `baseline`: the same model, built in FP32
/// and best with every pass disabled. Empty where the two share no tensor. An 8-bit result is first fitted to the
/// baseline's scale, so an error in its scale shows only in later layers.
std::vector<std::optional<double>> layer_errors(const Engine& engine, const Engine& baseline, const InputViews& inputs);

/// The relative L2 error of each output, as `tolerance` measures it: the parts that a final Concat joins are judged
/// apart, and the worst counts.
std::vector<double> output_errors(const Engine& engine, const Outputs& expected, const Outputs& actual);

/// What each device does with a core op in its usual form: "kernel", "reference kernel" (plain loops), "spelled out"
/// (as other ops), "fallback", or "runtime" (between segments). Every op of a model becomes core ops.
struct DeviceOp {
  std::string op, cpu, cuda;
};

std::vector<DeviceOp> device_ops();

}  // namespace kiln
