// Where a kernel reports a fault. Kernels and their host code both compile this file.
#pragma once

namespace kiln::cuda {

struct FaultSink {
  void* word;  // 64 bits of host memory, which hold 0 or a tag plus a Fault. Null where nobody listens.
  unsigned long long tag;
};

}  // namespace kiln::cuda
