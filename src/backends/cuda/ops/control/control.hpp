// Steering by the conditional nodes of a CUDA graph.
#pragma once

#include "backends/cuda/driver/queue.hpp"

namespace kiln::cuda {

struct ControlFunctions {
  Function steer, copy;
};

ControlFunctions request_control_functions(Device& device);
std::unique_ptr<Steering> make_graph_steering(StreamQueue& queue, ControlFunctions functions);

}  // namespace kiln::cuda
