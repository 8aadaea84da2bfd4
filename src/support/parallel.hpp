#pragma once

#include <cstddef>
#include <functional>

namespace kiln {

/// Calls `work` for every index on all usable cores, for a build's long jobs. Only the calling thread tells `progress`
/// the share that is done. Either may throw.
void for_each_in_parallel(std::size_t count, const std::function<void(std::size_t)>& work,
                          const std::function<void(double)>& progress = {});

}  // namespace kiln
