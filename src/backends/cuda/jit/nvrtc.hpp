// Finds NVRTC, which is opened at run time.
#pragma once

#include <cstddef>
#include <string>

#include "backends/cuda/driver/driver.hpp"

namespace kiln::cuda {

struct Nvrtc {
  std::string problem;  ///< Empty if the rest can be used.
  int major = 0, minor = 0;
  int (*create)(Handle*, const char*, const char*, int, const char* const*, const char* const*) = nullptr;
  int (*destroy)(Handle*) = nullptr;
  int (*compile)(Handle, int, const char* const*) = nullptr;
  int (*log_size)(Handle, std::size_t*) = nullptr;
  int (*log)(Handle, char*) = nullptr;
  int (*cubin_size)(Handle, std::size_t*) = nullptr;
  int (*cubin)(Handle, char*) = nullptr;

  std::string version() const;
};

/// The first that compiles for GPUs of this capability (90 for sm_90; 0 for any), into code that the driver can load.
const Nvrtc& nvrtc_for(int capability);

}  // namespace kiln::cuda
