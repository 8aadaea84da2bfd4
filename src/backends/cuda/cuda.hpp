#pragma once

#include <memory>
#include <string>

#include "backends/backend.hpp"

namespace kiln::cuda {

/// What was found of CUDA on this machine. Each problem says what is missing and how to get it.
struct Availability {
  bool gpu_present = false;     ///< The machine has a GPU, usable or not.
  std::string run_problem;      ///< Empty if a built engine can run.
  std::string compile_problem;  ///< Empty if NVRTC works.
  std::string driver, device, nvrtc;
  int capability = 0;  ///< 90 for sm_90; 0 without a GPU.
};

Availability probe(int device);
/// That of this thread's context, as `cudaSetDevice` chooses it; 0 if there is none.
int current_device();

/// Fails with `probe`'s problem if the device cannot be used.
std::unique_ptr<Backend> make_backend(int device, const BackendOptions& options);

}  // namespace kiln::cuda
