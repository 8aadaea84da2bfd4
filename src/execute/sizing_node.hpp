#pragma once

#include <vector>

#include "execute/executor.hpp"

namespace kiln {

/// One run of a node whose data decides sizes, or which nodes run.
class SizingNode {
 public:
  SizingNode(Executor& executor, const PlanSegment& segment, Executor::SegmentState& state);
  void run();

 private:
  friend class ControlFlow;

  void read_dims(const op::ReadDims& read);
  void run_on_host();
  void run_custom();

  TensorView operand(std::size_t index, Memory memory);
  std::int64_t scalar_operand(std::size_t index);
  /// Binds the symbols that are new in the result's shape, and checks its other sizes.
  Address make_result(std::size_t index, const Ints& shape, Memory memory);

  Executor& executor_;
  const PlanSegment& segment_;
  Executor::SegmentState& state_;
  const Node& node_;
  const Queues& queues_;
};

}  // namespace kiln
