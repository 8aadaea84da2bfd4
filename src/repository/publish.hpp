#pragma once

#include "kiln/repository.hpp"

namespace kiln {

/// The version that `publish` would write now. Refuses a destination that it would refuse.
std::int64_t check_destination(const Destination& destination);

}  // namespace kiln
