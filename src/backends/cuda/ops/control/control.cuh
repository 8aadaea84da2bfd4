// The kernels around a conditional node of a CUDA graph. Plain edges order them, so they wait for no other kernel.
#include "ops/control/control_parameters.cuh"

extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned value);

extern "C" __global__ void steer(const kiln::cuda::SteerParameters p) {
  if (p.next_flag != nullptr) {
    *p.flag = *p.next_flag;
    ++*p.iteration;
  }
  const bool holds = *p.flag && (p.iteration == nullptr || *p.iteration < p.end);
  cudaGraphSetConditional(p.conditions[0], holds);
  if (p.condition_count > 1) cudaGraphSetConditional(p.conditions[1], !holds);
}

/// Each thread copies 16 bytes.
extern "C" __global__ void copy_bytes(const kiln::cuda::CopyParameters p) {
  const long long first = (blockIdx.x * 1ll * blockDim.x + threadIdx.x) * 16;
  char* to = p.to + (p.row != nullptr ? *p.row * p.bytes : 0) + first;
  const char* from = p.from + first;
  const bool is_aligned =
      (reinterpret_cast<unsigned long long>(to) | reinterpret_cast<unsigned long long>(from)) % 16 == 0;
  if (is_aligned && first + 16 <= p.bytes) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
    return;
  }
  for (int i = 0; i < 16 && first + i < p.bytes; ++i) to[i] = from[i];
}
