#pragma once

#include <memory>
#include <string>

#include "backends/backend.hpp"

namespace kiln::cpu {

std::unique_ptr<Backend> make_backend(const BackendOptions& options);

/// The instruction set and thread count that a back end would use, for `kiln doctor`.
std::string describe_machine();

}  // namespace kiln::cpu
