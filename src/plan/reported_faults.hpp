// The host's side of the faults that GPU kernels report.
#pragma once

#include <span>
#include <string_view>

#include "backends/backend.hpp"

namespace kiln {

constexpr std::string_view kEarlierRun = "in an earlier run, whose results are wrong, ";

/// Tells the kernels of `calls` where to report, and as whom.
void listen_for_faults(std::span<Call> calls, const Queue& queue);

/// If a kernel has reported a fault, waits for the queue, clears the report and throws. `when` starts the message.
void raise_reported_fault(Queue& queue, std::string_view when = "");

}  // namespace kiln
