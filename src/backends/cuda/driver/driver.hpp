// The part of the CUDA driver's ABI that this back end uses. It is declared here, and opened at run time, so that one
// build needs no toolkit and runs with or without a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace kiln::cuda {

using Status = int;
/// A context, module, function, stream, event, graph or graph node.
using Handle = void*;

struct LaunchAttribute {
  static constexpr std::uint64_t kCooperative = 2, kClusterSize = 4, kDependentLaunch = 6;
  std::uint64_t id;
  unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct GraphEdge {
  unsigned char from_port, to_port, type, reserved[5];
};

struct KernelNodeParameters {
  Handle function;
  unsigned grid[3], block[3], shared_bytes;
  void **parameters, **extra;
  Handle kernel, context;
};

enum class ConditionKind : unsigned { kIf, kWhile };

/// CUgraphNodeParams, for a conditional node.
struct ConditionalNodeParameters {
  unsigned node_type = 13, reserved[3] = {};
  std::uint64_t condition = 0;
  ConditionKind kind = ConditionKind::kIf;
  unsigned body_count = 1;
  Handle* bodies = nullptr;  ///< Set by the driver.
  Handle context = nullptr;
  std::uint64_t padding[26] = {};
};
static_assert(sizeof(ConditionalNodeParameters) == 256);

// clang-format off
#define KILN_FOR_EACH_DRIVER_CALL(X)                                                                                  \
  X(init, cuInit, unsigned)                                                                                           \
  X(error_text, cuGetErrorString, Status, const char**)                                                               \
  X(device_count, cuDeviceGetCount, int*)                                                                             \
  X(device_at, cuDeviceGet, int*, int)                                                                                \
  X(device_name, cuDeviceGetName, char*, int, int)                                                                    \
  X(device_attribute, cuDeviceGetAttribute, int*, int, int)                                                           \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, Handle*, int)                                                   \
  X(current_context, cuCtxGetCurrent, Handle*)                                                                        \
  X(current_device, cuCtxGetDevice, int*)                                                                             \
  X(push_context, cuCtxPushCurrent_v2, Handle)                                                                        \
  X(pop_context, cuCtxPopCurrent_v2, Handle*)                                                                         \
  X(memory_info, cuMemGetInfo_v2, std::size_t*, std::size_t*)                                                         \
  X(allocate, cuMemAlloc_v2, void**, std::size_t)                                                                     \
  X(free, cuMemFree_v2, void*)                                                                                        \
  X(allocate_pinned, cuMemHostAlloc, void**, std::size_t, unsigned)                                                   \
  X(free_pinned, cuMemFreeHost, void*)                                                                                \
  X(copy, cuMemcpyAsync, void*, const void*, std::size_t, Handle)                                                     \
  X(load_module, cuModuleLoadData, Handle*, const void*)                                                              \
  X(unload_module, cuModuleUnload, Handle)                                                                            \
  X(module_function, cuModuleGetFunction, Handle*, Handle, const char*)                                               \
  X(function_attribute, cuFuncGetAttribute, int*, int, Handle)                                                        \
  X(set_function_attribute, cuFuncSetAttribute, Handle, int, int)                                                     \
  X(launch, cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)                                            \
  X(create_stream, cuStreamCreate, Handle*, unsigned)                                                                 \
  X(destroy_stream, cuStreamDestroy_v2, Handle)                                                                       \
  X(synchronize_stream, cuStreamSynchronize, Handle)                                                                  \
  X(stream_id, cuStreamGetId, Handle, std::uint64_t*)                                                                 \
  X(synchronize_context, cuCtxSynchronize, void)                                                                      \
  X(wait_for_event, cuStreamWaitEvent, Handle, Handle, unsigned)                                                      \
  X(create_event, cuEventCreate, Handle*, unsigned)                                                                   \
  X(destroy_event, cuEventDestroy_v2, Handle)                                                                         \
  X(record_event, cuEventRecord, Handle, Handle)                                                                      \
  X(synchronize_event, cuEventSynchronize, Handle)                                                                    \
  X(elapsed_time, cuEventElapsedTime, float*, Handle, Handle)                                                         \
  X(is_capturing, cuStreamIsCapturing, Handle, int*)                                                                  \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, int*)                                                   \
  X(capture_info, cuStreamGetCaptureInfo_v3, Handle, int*, std::uint64_t*, Handle*, const Handle**, const void**,     \
    std::size_t*)                                                                                                     \
  X(create_user_object, cuUserObjectCreate, Handle*, void*, void (*)(void*), unsigned, unsigned)                      \
  X(retain_user_object, cuGraphRetainUserObject, Handle, Handle, unsigned, unsigned)                                  \
  X(create_graph, cuGraphCreate, Handle*, unsigned)                                                                   \
  X(add_kernel_node, cuGraphAddKernelNode_v2, Handle*, Handle, const Handle*, std::size_t,                            \
    const KernelNodeParameters*)                                                                                      \
  X(create_condition, cuGraphConditionalHandleCreate, std::uint64_t*, Handle, Handle, unsigned, unsigned)             \
  X(add_node, cuGraphAddNode_v2, Handle*, Handle, const Handle*, const GraphEdge*, std::size_t,                       \
    ConditionalNodeParameters*)                                                                                       \
  X(set_node_attribute, cuGraphKernelNodeSetAttribute, Handle, int, const void*)                                      \
  X(add_edges, cuGraphAddDependencies_v2, Handle, const Handle*, const Handle*, const GraphEdge*, std::size_t)        \
  X(destroy_graph, cuGraphDestroy, Handle)                                                                            \
  X(instantiate_graph, cuGraphInstantiateWithFlags, Handle*, Handle, std::uint64_t)                                   \
  X(destroy_instance, cuGraphExecDestroy, Handle)                                                                     \
  X(update_node, cuGraphExecKernelNodeSetParams_v2, Handle, Handle, const KernelNodeParameters*)                      \
  X(launch_graph, cuGraphLaunch, Handle, Handle)                                                                      \
  X(encode_tiled_map, cuTensorMapEncodeTiled, void*, int, unsigned, void*, const std::uint64_t*,                      \
    const std::uint64_t*, const unsigned*, const unsigned*, int, int, int, int)                                       \
  X(encode_im2col_map, cuTensorMapEncodeIm2col, void*, int, unsigned, void*, const std::uint64_t*,                    \
    const std::uint64_t*, const int*, const int*, unsigned, unsigned, const unsigned*, int, int, int, int)
// clang-format on

struct Driver {
  std::string problem;     ///< Empty if the driver is loaded and sees a GPU.
  int version = 0;         ///< 12030 for CUDA 12.3.
  unsigned opened_at = 0;  ///< The `fork_depth` of the process that it serves.
#define KILN_DECLARE_CALL(name, symbol, ...) Status (*name)(__VA_ARGS__) = nullptr;
  KILN_FOR_EACH_DRIVER_CALL(KILN_DECLARE_CALL)
#undef KILN_DECLARE_CALL
};

/// Opened on first use.
const Driver& driver();

/// Fails in a process that was forked after the driver was opened.
void check_not_forked();

/// Fails with the driver's words unless `status` is success. `action` completes "CUDA could not ...".
void check(Status status, std::string_view action);

}  // namespace kiln::cuda
