// Shared by the host and faintness.cuh.
#pragma once

#include "device/fault_sink.cuh"

constexpr int kFaintnessThreads = 512, kFaintnessInputs = 64;

struct FaintnessParameters {
  const float* inputs[kFaintnessInputs];
  long long lengths[kFaintnessInputs], rows;
  int count;
  float least_peak;
  kiln::cuda::FaultSink fault_sink;
};
