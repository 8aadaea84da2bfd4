#pragma once

#include "execute/sizing_node.hpp"

namespace kiln {

/// One run of an If or a Loop. A GPU steers it where the condition is the GPU's own result and all shapes are known.
class ControlFlow {
 public:
  explicit ControlFlow(SizingNode& sizing);

  void run_if();
  void run_loop(const op::Loop& loop);

 private:
  struct Stack;
  struct Progress;

  /// The others have only their shapes, so that nothing is uploaded for the branch that is not taken.
  std::vector<TensorView> operands_read_by(const Graph& branch);
  void run_inner(Executor& inner, const std::vector<TensorView>& inputs, OutputSink& sink);
  bool can_steer() const;
  /// Runs `attempt`, and leaves this node to the host from now on unless it succeeds.
  bool try_steering(const std::function<bool()>& attempt);
  void steer_loop(const op::Loop& loop, Progress& progress);
  bool steer_iterations(const op::Loop& loop, const std::vector<TensorView>& inputs, std::int64_t end,
                        Progress& progress);
  void loop_on_host(const op::Loop& loop, Progress& progress);
  void give_results(const op::Loop& loop, const Progress& progress);

  SizingNode& sizing_;
  Executor& executor_;
  const PlanSegment& segment_;
  Executor::SegmentState& state_;
  const Node& node_;
  const Queues& queues_;
  Memory memory_;
};

}  // namespace kiln
