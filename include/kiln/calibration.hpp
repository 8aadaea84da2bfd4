// Sample data, calibrators and error metrics: what a build needs to choose lower precisions.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kiln/data.hpp"
#include "kiln/tensor.hpp"

namespace kiln {

/// A host tensor for each input of a model, by name, or unnamed and in the model's order.
using Batch = std::vector<NamedTensor>;

/// Gives the next batch, or nothing at the end. A build may keep the tensors, so later batches must not reuse them.
using BatchStream = std::function<std::optional<Batch>()>;

/// Sample inputs. A build reads them once, from front to back, and keeps only a bounded part in memory.
struct Dataset {
  /// An .npy or .npz file, or a folder of those or of images. For `Config::calibration` it may be "live".
  std::string path;
  /// Or a function that starts a stream. It is called once in each build, so a one-shot stream serves one build.
  std::shared_ptr<const std::function<BatchStream()>> open = {};

  static Dataset from_batches(std::vector<Batch> batches);
  static Dataset from_stream(std::function<BatchStream()> start);

  bool empty() const { return path.empty() && !open; }
  bool operator==(const Dataset&) const = default;
};

/// TensorRT's calibrator interface.
class Calibrator {
 public:
  virtual ~Calibrator() = default;
  virtual std::int64_t get_batch_size() = 0;
  /// A view for each of `names`, valid until the next call, or nothing at the end. A view with no shape is a bare
  /// address: it has the input's own type and shape, with `get_batch_size()` on a dynamic first axis.
  virtual std::optional<std::vector<TensorView>> get_batch(const std::vector<std::string>& names) = 0;
  /// If this gives a cache, no batch is asked for.
  virtual std::optional<std::string> read_calibration_cache() { return std::nullopt; }
  virtual void write_calibration_cache(const std::string& /*cache*/) {}
};

/// The error of one output against its FP32 value. Lower is better.
using MetricFunction = std::function<double(const Tensor& expected, const Tensor& actual)>;

/// What a build measured against FP32. Empty if it had no data.
struct PrecisionReport {
  struct LayerEffect {
    std::string name, precision;
    double error = 0;  ///< The outputs' relative L2 error when this layer alone is narrow.
  };

  std::string method;  ///< How INT8 or FP8 ranges were found.
  std::string metric;
  std::int64_t samples = 0;
  bool held_out = false;                 ///< Whether calibration never saw those samples.
  std::map<std::string, double> errors;  ///< By output.
  std::vector<LayerEffect> layers;       ///< Measured only under `tolerance`.
};

}  // namespace kiln
