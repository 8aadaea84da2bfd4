// What every kernel needs. NVRTC compiles these files as C++17, with no system headers.
#pragma once

typedef unsigned u32;
typedef unsigned long long u64;
#define DEV __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// Test this, never __CUDA_ARCH__: the host lowers it to run an older GPU's instructions on a newer one.
#ifndef KILN_ARCH
#define KILN_ARCH __CUDA_ARCH__
#endif

// From sm_90 on, a kernel may start while the one before it still runs. Until it has waited it may read weights, but
// must neither read nor write any other global memory. Some thread of every kernel must wait, or the kernel after it
// could overtake the one before.
DEV void wait_for_previous_kernel() {
#if KILN_ARCH >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// See backends/skipped_rows.hpp. The count is older than the previous kernel, so it may be read before the wait.
DEV int read_skipped_rows(const long long* count) { return count != nullptr ? int(*count) : 0; }

// Lets the next kernel start, once every block has said so or ended. Best right after the wait: at most two kernels
// are then resident.
DEV void release_next_kernel() {
#if KILN_ARCH >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
