// Checks on data that need no wait for the device: a Gather whose index is out of range where a condition fails.
#pragma once

#include <string>

#include "ir/builder.hpp"

namespace kiln {

/// `x`, in a run in which the one bool `holds` is true. Any other fails with `reason`.
Value required(Builder& b, Value x, Value holds, const std::string& reason);
/// The reason, if the node makes such a check; else null.
const std::string* requirement_of(const Node& node);

}  // namespace kiln
