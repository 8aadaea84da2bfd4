// A CUDA driver for two GPUs that logs calls, checks limits and runs no kernel. Device memory is the host's.
// STAND_IN_DRIVER and STAND_IN_CAPABILITY say what it claims to be; `stand_in_*` are for the tests.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "backends/cuda/device/fault_sink.cuh"
#include "backends/cuda/driver/driver.hpp"

using kiln::cuda::Handle;

namespace {

constexpr int kInvalidValue = 1, kOutOfMemory = 2, kInvalidImage = 200, kNoContext = 201, kBreaksCapture = 900;
constexpr std::size_t kMemoryBytes = std::size_t{1} << 30;

/// What a captured graph owns, each with its destructor.
using UserObject = std::pair<void*, void (*)(void*)>;

struct State {
  std::recursive_mutex mutex;
  std::string log, taken_log;
  std::map<void*, std::size_t> memory;
  std::map<Handle, std::vector<UserObject>*> captures;  ///< By stream.
  std::atomic<std::uintptr_t> handles = 100;
  std::set<const void*> fault_words;
  /// Whether to find where the next kernel reports its faults; and that word, with the kernel's tag.
  bool watches_launch = false;
  kiln::cuda::FaultSink watched = {};
};
// A driver is global by nature.
// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables)
State& state = *new State;
thread_local std::vector<Handle> contexts;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)
thread_local const std::uintptr_t kOwnDefaultStream = ++state.handles;

int setting(const char* name, int fallback) { return std::getenv(name) ? std::atoi(std::getenv(name)) : fallback; }
std::uintptr_t number(const void* handle) { return reinterpret_cast<std::uintptr_t>(handle); }
std::uintptr_t id_of(Handle stream) {
  return number(stream) == 2 ? kOwnDefaultStream : std::max<std::uintptr_t>(number(stream), 1);
}
int create(Handle* handle) { return *handle = reinterpret_cast<Handle>(++state.handles), 0; }
int device() { return static_cast<int>(number(contexts.back())) - 1; }

template <class... Numbers>
int note(const std::string& call, Numbers... numbers) {
  const std::lock_guard lock(state.mutex);
  state.log += (call + ... + (" " + std::to_string(numbers))) + "\n";
  return contexts.empty() ? kNoContext : 0;
}

std::vector<UserObject>* capture_of(Handle stream) {
  const std::lock_guard lock(state.mutex);
  return state.captures.contains(stream) ? state.captures[stream] : nullptr;
}

int shared_limit() { return setting("STAND_IN_SHARED_KIB", 227) << 10; }

bool fits(const unsigned* grid, const unsigned* block, unsigned shared_bytes) {
  return grid[0] > 0 && grid[1] - 1 < 65535 && grid[2] - 1 < 65535 && block[0] * block[1] * block[2] - 1 < 1024 &&
         shared_bytes <= static_cast<unsigned>(shared_limit());
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
const char* stand_in_take_log() {
  const std::lock_guard lock(state.mutex);
  return (state.taken_log = std::exchange(state.log, {})).c_str();
}
std::size_t stand_in_used_bytes() {
  const std::lock_guard lock(state.mutex);
  std::size_t total = 0;
  for (const auto& [address, bytes] : state.memory) total += bytes;
  return total;
}
void stand_in_set_device(int device) { contexts = {reinterpret_cast<Handle>(std::uintptr_t{1} + device)}; }
void stand_in_begin_capture(Handle stream) { state.captures[stream] = new std::vector<UserObject>; }
void* stand_in_end_capture(Handle stream) { return state.captures.extract(stream).mapped(); }
void stand_in_destroy_graph(std::vector<UserObject>* graph) {
  for (const auto& [object, destroy] : std::exchange(*graph, {})) destroy(object);
}
void stand_in_watch_next_launch() { state.watches_launch = true; }
/// Does what that kernel would on a fault.
void stand_in_report_fault(int fault) { *static_cast<std::uint64_t*>(state.watched.word) = state.watched.tag + fault; }

int cuInit() { return 0; }
int cuGetExportTable() { return kInvalidValue; }  // A real NVRTC asks.
int cuDriverGetVersion(int* version) { return *version = setting("STAND_IN_DRIVER", 13000), 0; }
int cuGetErrorString(int, const char** text) { return *text = "refused by the stand-in driver", 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int size) { return std::strncpy(name, "Stand-in", size), 0; }
int cuDeviceGetAttribute(int* value, int which) {
  const int capability = setting("STAND_IN_CAPABILITY", 90);
  const std::map<int, int> values{
      {16, 132}, {75, capability / 10}, {76, capability % 10}, {81, shared_limit() + 1024}, {97, shared_limit()}};
  return *value = values.at(which), 0;
}
int cuDevicePrimaryCtxRetain(std::uintptr_t* context, int device) { return *context = device + 1, 0; }
int cuCtxGetCurrent(Handle* context) { return *context = contexts.empty() ? nullptr : contexts.back(), 0; }
int cuCtxGetDevice(int* found) { return contexts.empty() ? kNoContext : (*found = device(), 0); }
int cuCtxPushCurrent_v2(Handle context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2() { return contexts.pop_back(), 0; }
int cuCtxSynchronize() { return note("synchronize_device"); }

int cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  return *total = kMemoryBytes, *free = kMemoryBytes - stand_in_used_bytes(), 0;
}
int cuMemAlloc_v2(void** address, std::size_t bytes) {
  const std::lock_guard lock(state.mutex);
  if (stand_in_used_bytes() + bytes > kMemoryBytes) return kOutOfMemory;
  state.memory[*address = std::aligned_alloc(256, (bytes + 255) / 256 * 256)] = bytes;
  std::memset(*address, 0, bytes);
  return note("allocate", number(*address), bytes, device());
}
int cuMemFree_v2(void* address) {
  const std::lock_guard lock(state.mutex);
  const int status = note("free", number(address));
  state.memory.erase(address);
  return std::free(address), status;
}
int cuMemHostAlloc(void** address, std::size_t bytes) {
  const std::lock_guard lock(state.mutex);
  *address = std::calloc(bytes, 1);
  if (bytes == sizeof(std::uint64_t)) state.fault_words.insert(*address);
  return 0;
}
int cuMemHostGetDevicePointer_v2(void** address, void* host) { return *address = host, 0; }
int cuMemFreeHost(void* address) {
  const std::lock_guard lock(state.mutex);
  state.fault_words.erase(address);
  return std::free(address), 0;
}
int cuMemcpyAsync(void* to, const void* from, std::size_t bytes, Handle stream) {
  std::memmove(to, from, bytes);
  return note("copy", id_of(stream), number(to), bytes);
}

int cuModuleLoadData(Handle* module, const char* cubin) {
  const bool is_elf = *cubin == '\177';
  return !is_elf && *cubin > setting("STAND_IN_DRIVER", 13000) / 1000 ? kInvalidImage : create(module);
}
int cuModuleUnload() { return note("unload"); }
int cuModuleGetFunction(Handle* function) { return create(function); }
int cuFuncGetAttribute(int* value) { return *value = 0, 0; }
int cuFuncSetAttribute() { return 0; }
int cuTensorMapEncodeTiled() { return 0; }
int cuTensorMapEncodeIm2col() { return 0; }
int cuLaunchKernelEx(const kiln::cuda::LaunchConfig* launch, Handle, void*** parameters) {
  if (const std::lock_guard lock(state.mutex); std::exchange(state.watches_launch, false)) {
    void** word = parameters[0];
    while (!state.fault_words.contains(*word)) ++word;
    state.watched = {word[0], number(word[1])};
  }
  return fits(launch->grid, launch->block, launch->shared_bytes) ? note("launch", id_of(launch->stream))
                                                                 : kInvalidValue;
}

int cuStreamCreate(Handle* stream) { return create(stream); }
int cuStreamDestroy_v2() { return 0; }
int cuStreamGetId(Handle stream, std::uint64_t* id) {
  return capture_of(stream) ? kBreaksCapture : (*id = id_of(stream), 0);
}
int cuStreamSynchronize(Handle stream) {
  return capture_of(stream) ? kBreaksCapture : note("synchronize", id_of(stream));
}
int cuStreamWaitEvent(Handle stream, Handle event) { return note("wait", id_of(stream), number(event)); }
int cuEventCreate(Handle* event) { return create(event); }
int cuEventDestroy_v2() { return 0; }
int cuEventRecord(Handle event, Handle stream) { return note("record", id_of(stream), number(event)); }
int cuEventSynchronize(Handle event) { return note("synchronize_event", number(event)); }
int cuEventElapsedTime(float* milliseconds) { return *milliseconds = 1, 0; }

// It has no cuStreamBeginCapture, so a library that needed one would not start.
int cuThreadExchangeStreamCaptureMode() { return 0; }
int cuStreamIsCapturing(Handle stream, int* status) { return *status = capture_of(stream) != nullptr, 0; }
int cuStreamGetCaptureInfo_v3(Handle stream, int* status, std::uint64_t* id, Handle* graph) {
  return *graph = capture_of(stream), *id = number(*graph), cuStreamIsCapturing(stream, status);
}
int cuUserObjectCreate(UserObject** owner, void* object, void (*destroy)(void*)) {
  return *owner = new UserObject(object, destroy), 0;
}
int cuGraphRetainUserObject(std::vector<UserObject>* graph, UserObject* owner) {
  return graph->push_back(*owner), delete owner, 0;
}
int cuGraphCreate(Handle* graph) { return create(graph); }
int cuGraphAddKernelNode_v2(Handle* node, Handle, Handle*, std::size_t,
                            const kiln::cuda::KernelNodeParameters* launch) {
  return fits(launch->grid, launch->block, launch->shared_bytes) ? create(node) + note("add_node") : kInvalidValue;
}
int cuGraphConditionalHandleCreate(std::uint64_t* condition) { return *condition = ++state.handles, 0; }
int cuGraphAddNode_v2(Handle* node, Handle, Handle*, void*, std::size_t,
                      kiln::cuda::ConditionalNodeParameters* parameters) {
  parameters->bodies = node;
  return create(node) + note("add_conditional", static_cast<int>(parameters->kind));
}
int cuGraphKernelNodeSetAttribute() { return 0; }
int cuGraphAddDependencies_v2(Handle, Handle*, Handle*, const kiln::cuda::GraphEdge* edge) {
  return note("add_edge", edge ? edge->type : 0);
}
int cuGraphDestroy() { return 0; }
int cuGraphInstantiateWithFlags(Handle* instance) { return create(instance); }
int cuGraphExecDestroy() { return 0; }
int cuGraphExecKernelNodeSetParams_v2() { return 0; }
int cuGraphLaunch(Handle, Handle stream) { return note("launch", id_of(stream)); }
}
// NOLINTEND(readability-identifier-naming)
