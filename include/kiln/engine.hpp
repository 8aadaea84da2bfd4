#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/config.hpp"
#include "kiln/state.hpp"
#include "kiln/tensor.hpp"

namespace kiln {

/// One input or output of an engine.
struct TensorSpec {
  std::string name;
  DType dtype = DType::kFloat32;
  Ints shape;                          ///< -1 where a dimension is dynamic.
  std::vector<std::string> dim_names;  ///< A name or formula for each dynamic dimension, else empty.
  std::string format;
  Ints min, opt, max;  ///< -1 where there is no bound, or the size is known only at run time.

  bool operator==(const TensorSpec&) const = default;
};

/// One kernel launch of a run.
struct Layer {
  std::string name, op, device, precision, kernel;
  std::vector<std::string> source_nodes;
};

/// A run of layers on one device, whose shapes are all known before it starts.
struct Segment {
  std::string device;
  std::size_t first_layer = 0, layer_count = 0;
  std::string reason;  ///< Why the run is cut before it; empty for the first.
};

/// Bytes on the engine's device; activations and workspace are for each context, at the `opt` shapes.
struct MemoryUse {
  std::size_t weights = 0, activations = 0, workspace = 0;
};

/// A `cudaStream_t`. CUDA's default stream is a null pointer, so "no stream" is an empty optional.
using Stream = std::optional<void*>;

/// Makes later work in the `cudaStream_t` that it is given wait for some earlier work.
using StreamMark = std::function<void(void* stream)>;

using InputViews = std::map<std::string, TensorView, std::less<>>;
using InputShapes = std::map<std::string, Ints, std::less<>>;

/// Gives the row-major buffer of the output with this index, once its shape is known. Only the view's `data` and
/// `memory` are read.
using OutputAllocator = std::function<TensorView(std::size_t index, const Ints& shape)>;

/// The results of a run, in the model's output order.
struct Outputs {
  std::vector<std::string> names;
  std::vector<Tensor> tensors;

  const Tensor& operator[](std::string_view name) const;
  const Tensor& operator[](std::size_t index) const { return tensors.at(index); }
  std::size_t size() const { return tensors.size(); }
};

/// One thread's way to run an engine on buffers that the caller owns. It has activations of its own. A call
/// that overlaps with one from another thread is refused.
class Context {
 public:
  Context(Context&& other) noexcept;
  Context& operator=(Context&& other) noexcept;
  ~Context();

  /// Names the row-major buffer, in the tensor's own type, of an input or output. An output's may be larger than its
  /// result. An output that is not bound is not delivered.
  void bind(std::string_view name, const TensorView& buffer);
  /// Moves later runs to another stream, behind those already enqueued.
  void set_stream(Stream stream);
  /// Runs on the bound buffers; asynchronous on a GPU. Allocates nothing at shapes seen before.
  void enqueue();
  void synchronize();
  /// Prepares for these input shapes, so that the first `enqueue` with them is as quick as any other.
  void warmup(const InputShapes& shapes);
  /// For the inputs now bound. A size that depends on the data is known after `enqueue`.
  Ints output_shape(std::string_view name);

  /// Enqueues one run and waits for it. Returns its milliseconds by the device's clock.
  double timed_run();
  /// Runs once, a layer at a time. Returns the milliseconds of each of `Engine::layers()`.
  std::vector<double> profile();

  class Impl;
  explicit Context(std::unique_ptr<Impl> impl);

 private:
  std::unique_ptr<Impl> impl_;
};

/// A compiled model. Copies share it, and every member is safe to call from many threads.
class Engine {
 public:
  /// Takes any strides, and converts types where no integer changes its value. The results belong to the caller.
  /// They are on the GPU, ordered in `stream`, if an input is; otherwise they are on the host and complete.
  Outputs run(const InputViews& inputs, Stream stream = {}) const;
  /// The same, with the inputs in the model's order.
  Outputs run(std::span<const TensorView> inputs, Stream stream = {}) const;
  /// Runs on inputs in the order of `inputs()`, into buffers that the caller makes on request, and waits for them.
  void run_into(std::span<const TensorView> inputs, const OutputAllocator& output, Stream stream = {}) const;
  Context context(Stream stream = {}) const;
  /// Waits for all work on the GPU. Throws for a fault, such as an index out of range, in an asynchronous `run` or in
  /// a replay of a CUDA graph that captured one. A context reports its own.
  void synchronize() const;

  /// The inputs that a state feeds, each with the output that they come from.
  std::map<std::string, std::string> state_pairs() const;
  /// One stream's state, on the engine's device. It starts as zeros, or empty along an axis that grows.
  State state(std::optional<std::int64_t> max_length = {}) const;
  /// These take the state's inputs from `state`, and put its outputs there. The caller neither gives nor gets those.
  Outputs run(const InputViews& inputs, const State& state, Stream stream = {}) const;
  Outputs run(std::span<const TensorView> inputs, const State& state, Stream stream = {}) const;
  Context context(const State& state, Stream stream = {}) const;
  /// Continues each prompt with a decoder's tokens. Nothing runs before the result's `next`.
  Generation generate(std::vector<Ints> prompts, GenerationOptions options) const;

  /// Stands for the work now in `stream`, a `cudaStream_t` on the engine's GPU.
  StreamMark mark(void* stream) const;

  /// Puts new weights in, from a model or parameter file, an .npz or a .safetensors file, or by their names in the
  /// source. All or nothing: a run in flight sees the old weights or the new.
  /// With `calibration`, INT8 or FP8 ranges are measured and a `tolerance` is met again.
  void refit(const std::string& weights, const Dataset& calibration = {});
  void refit(const std::map<std::string, Tensor>& weights, const Dataset& calibration = {});
  /// The weights that `refit` takes.
  std::vector<TensorSpec> weights() const;

  /// Under `calibration="live"`: whether the engine still answers in FP32 and observes its inputs.
  bool calibrating() const;
  /// Switches to INT8 or FP8 with what has been observed. Does nothing if that has happened.
  void finish_calibration();
  PrecisionReport precision_report() const;

  /// Replaces `path` atomically.
  void save(const std::string& path) const;
  /// The bytes that `save` writes.
  std::vector<std::byte> serialize() const;

  const std::vector<TensorSpec>& inputs() const;
  const std::vector<TensorSpec>& outputs() const;
  /// The model's own key-value pairs, such as a detector's class names.
  std::map<std::string, std::string> metadata() const;
  std::vector<Layer> layers() const;
  std::vector<Segment> segments() const;
  MemoryUse memory_use() const;
  /// "cpu", "cuda:0" or "reference".
  std::string device() const;
  /// Whether loading had to choose kernels again.
  bool replanned() const;
  std::optional<std::int64_t> max_batch_size() const;
  /// Empty if the first axis of every input and output is a batch whose rows provably do not affect each other, so
  /// that requests may be joined or split. Otherwise the reason.
  std::string batching_problem() const;
  /// The settings of the build, without its data.
  Config config() const;
  /// The table that `kiln inspect` prints.
  std::string summary() const;

  /// Copies a row-major host tensor into the memory of the engine's device, and any tensor back.
  Tensor to_device(const Tensor& tensor) const;
  Tensor to_host(const Tensor& tensor) const;

  class Impl;
  explicit Engine(std::shared_ptr<Impl> impl);
  const Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<Impl> impl_;
};

/// Compiles a model file, folder or checkpoint prefix. The format is recognised by content.
Engine build(const std::string& model, const Config& config = {});
/// Compiles a model held in memory.
Engine build(std::span<const std::byte> model, const Config& config = {});

/// Opens a saved engine. Of `config`, only the callbacks and the settings marked `at_load` may be set.
Engine load(const std::string& path, const Config& config = {});
Engine load(std::span<const std::byte> engine, const Config& config = {});

/// Whether `path` is a file that starts as an engine does.
bool is_engine_file(const std::string& path);

}  // namespace kiln
