// Compiles the kernel sources that are embedded in the library.
#pragma once

#include <string>
#include <string_view>

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

/// The cubin. Safe to call from many threads.
std::string compile(const KernelSource& source, const DeviceProperties& device);

/// Differs wherever the compiled code would, given one compiler. It needs none.
std::string source_key(const KernelSource& source, const std::string& architecture);

/// A hash of every embedded file.
std::string embedded_sources_key();

/// 32 hexadecimal digits.
std::string hash_text(std::string_view text);

}  // namespace kiln::cuda
