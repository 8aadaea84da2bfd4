// A closer look at an engine's layers, and at what the devices run. A `layer_` function gives one entry for each of
// `Engine::layers()`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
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

/// The engine's graph, planned so that it rounds every tensor as a GPU would; nothing if the engine does that already.
std::optional<Engine> rounding_as_gpu(const Engine& engine);

/// The relative L2 error that rounding to the engine's narrowest type may cost a whole network.
double usual_error(const Engine& engine);

/// Makes up values that suit an engine's inputs. One that indexes a table gets ids from across that table.
class InputMaker {
 public:
  explicit InputMaker(const Engine& engine);

  struct Draw {
    std::int64_t round = 0;    ///< Successive rounds go through the whole of a table.
    double low = 0, high = 1;  ///< Of floats, unless the engine's settings give their range.
    bool small_ids = false;    ///< Only 0 and 1, for a model that adds to its ids.
  };
  Tensor make(std::size_t input, const Ints& shape, const Draw& draw) const;
  /// The rounds that it takes to read every row of every table at these shapes, or as many as are quickly run.
  std::int64_t rounds_to_cover(const InputShapes& shapes) const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

/// The relative L2 error of each output, as `tolerance` measures it: the parts that a final Concat joins are judged
/// apart, and the worst counts. For ids and labels it is the share that differ.
/// `expected` and `actual` hold one entry for each run.
std::vector<double> output_errors(const Engine& engine, std::span<const Outputs> expected,
                                  std::span<const Outputs> actual);

/// What each device does with a core op in its usual form: "kernel", "reference kernel" (plain loops), "spelled out"
/// (as other ops), "fallback", or "runtime" (between segments). Every op of a model becomes core ops.
struct DeviceOp {
  std::string op, cpu, cuda;
};

std::vector<DeviceOp> device_ops();

}  // namespace kiln
