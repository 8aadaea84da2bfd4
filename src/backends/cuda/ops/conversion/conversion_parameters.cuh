// Shared by the host and conversion.cuh.
#pragma once

constexpr int kConversionThreads = 256, kConversionAxes = 12;

struct ConversionParameters {
  const void* from;
  void* to;
  unsigned* doubt;
  long long count, shape[kConversionAxes], strides[kConversionAxes];
  int rank, from_type, to_type, element_bytes;
};
