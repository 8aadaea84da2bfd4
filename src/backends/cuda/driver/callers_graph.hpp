#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backends/cuda/driver/driver.hpp"

namespace kiln::cuda {

/// Ties memory and code to the life of a graph that the caller is capturing, and of its executable copies.
class CallersGraph {
 public:
  /// `stream` is being captured, and its context is current.
  void keep(Handle stream, std::shared_ptr<const void> resource);

 private:
  std::uint64_t capture_id_ = 0;
  /// Owned by the graph of that capture, and so valid only while it goes on.
  std::vector<std::shared_ptr<const void>>* kept_ = nullptr;
};

bool is_being_captured(Handle stream);

}  // namespace kiln::cuda
