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

/// A reader checks data by a Gather whose index is then out of range, as that needs no wait for the device. Its source
/// is a "Require", named after what is wrong. If `message` blames one, this refuses with that name alone.
void refuse_if_requirement_failed(std::string_view message, std::string_view when = {});

}  // namespace kiln
