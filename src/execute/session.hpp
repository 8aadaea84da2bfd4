#pragma once

#include <memory>
#include <vector>

#include "backends/reference/sample.hpp"
#include "execute/state_store.hpp"
#include "kiln/engine.hpp"
#include "plan/compiled.hpp"

namespace kiln {

/// What one thread needs to run a compiled model: queues, activations, and the shapes that it has seen.
class Session {
 public:
  explicit Session(std::shared_ptr<const Compiled> compiled);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  /// Waits for work in flight, which uses its memory. A fault that nobody has asked for goes to standard error.
  ~Session();

  const Compiled& compiled() const { return *compiled_; }
  Queue& queue() const { return queues_[Place::kDevice]; }
  const Queues& queues() const { return queues_; }
  Memory device_memory() const { return queues_.device_memory(); }

  /// The elements must be row-major, of the input's own type.
  void set_input(std::size_t index, const Ints& shape, Address address);
  /// Takes any strides and type. What is converted on the host is held in `copies`.
  void convert_input(std::size_t index, const TensorView& view, std::vector<Tensor>& copies);
  /// Later runs take their state's inputs from `state` and put its outputs there; null ends that.
  void use_state(StateStore* state);
  /// Has later runs of a decoder pick a token for each of `draws`, into `tokens`; empty spans end that.
  void use_sampling(std::span<const reference::Draw> draws, std::span<std::int64_t> tokens);
  /// The sizes that the inputs decide. Refuses shapes that the model does not take.
  const Bindings& symbols();
  /// Throws for a fault that a GPU kernel has reported so far, in this run or an earlier one.
  void run(OutputSink& sink, std::vector<double>* times = nullptr);
  /// Waits for the device, and throws for any such fault.
  void synchronize();
  /// Whether a graph that the caller captured still reports its faults to this session.
  bool serves_callers_graph() const { return !callers_graphs_.expired(); }

 private:
  class Sink;

  /// Whether a merged decoder is told to ignore a state that holds something.
  bool starts_caches_again();
  void note_callers_graph();
  void run_plan(OutputSink& sink, std::vector<double>* times);
  /// A null address if the device cannot convert it, or if a value may not survive.
  Address convert_on_device(const TensorView& view, DType dtype, Block& block);

  std::shared_ptr<const Compiled> compiled_;
  Queues queues_;
  Executor executor_;
  std::vector<Ints> shapes_;
  std::vector<Address> addresses_;  ///< Of the plan's inputs, which start with the model's.
  StateStore* state_ = nullptr;
  std::span<std::int64_t> tokens_;
  std::vector<Block> converted_;
  Bindings symbols_;
  bool matched_ = false;
  std::weak_ptr<const void> callers_graphs_;  ///< Those graphs own it.
};

/// The shape of an output as the caller sees it; nothing if its rank depends on data that no run has seen yet.
std::optional<Ints> without_absent_axes(const Model& model, std::size_t output, const Ints& shape,
                                        const Bindings& symbols);

/// Runs on any views of the inputs, in the model's order. Those of the session's state are null.
void run_session(Session& session, std::span<const TensorView* const> inputs, Stream stream, OutputSink& sink);
/// The same, and gives results that the caller owns.
std::vector<Tensor> run_session(Session& session, std::span<const TensorView* const> inputs, Stream stream);

}  // namespace kiln
