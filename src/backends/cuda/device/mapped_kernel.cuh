// The entry of a generated kernel that reads some of its inputs by TMA.
#pragma once

#include "device/prelude.cuh"
#include "ops/gemm/sm90/instructions.cuh"

template <class Given, int kMaps>
struct MappedParameters {
  TensorMap maps[kMaps];
  Given given;
};

#define MAPPED_KERNEL(name, Kernel, Config, kMaps)                                                         \
  extern "C" __global__ void __launch_bounds__(Kernel<Config>::kMostThreads, Kernel<Config>::kLeastBlocks) \
      name(const __grid_constant__ MappedParameters<Config::Given, kMaps> all) {                           \
    const Config p{{all.given}};                                                                           \
    Kernel<Config>::run(p, all.maps);                                                                      \
    p.faults.report(all.given.fault_sink);                                                                 \
  }
