#pragma once

#include <optional>
#include <string_view>

namespace kiln {

/// N of "cuda:N".
std::optional<int> numbered_gpu(std::string_view name);
/// Refuses what is no value of the setting `device`. It does not start CUDA.
void check_device_name(std::string_view name);

}  // namespace kiln
