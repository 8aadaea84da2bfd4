#include "backends/cuda/kernel_graph.hpp"

#include "backends/cuda/library.hpp"
#include "support/format.hpp"

namespace kiln::cuda {

void launch_on(Handle stream, const CompiledFunction& function, const LaunchShape& shape, const void* parameters,
               bool dependent) {
  const auto& [grid, block, shared_bytes, cluster] = shape;
  LaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (dependent) attributes[count++] = {LaunchAttribute::kDependentLaunch, {1}};
  if (cluster > 1) attributes[count++] = {LaunchAttribute::kClusterSize, {cluster, 1, 1}};
  const LaunchConfig config{
      {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, shared_bytes, stream, attributes, count};
  void* pointer = const_cast<void*>(parameters);
  if (const Status status = driver().launch(&config, function.handle, &pointer, nullptr)) {
    check(status, format("launch the kernel {} ({}x{}x{} blocks of {} threads, {} bytes shared)", function.source.entry,
                         grid[0], grid[1], grid[2], block[0] * block[1] * block[2], shared_bytes));
  }
}

KernelGraph::KernelGraph(const Gpu& gpu, std::span<const KernelCall> calls, bool dependent) {
  constexpr int kRelaxed = 2;
  const Driver& api = driver();
  const Resource stream = gpu.create_stream(false);
  Handle graph = nullptr, instance = nullptr;
  check(api.begin_capture(stream.get(), kRelaxed), "begin a graph");
  try {
    for (const KernelCall& call : calls) {
      launch_on(stream.get(), *call.function, call.shape, call.parameters.data(), dependent);
      int status = 0;
      const Handle* last = nullptr;
      const void* edges = nullptr;
      std::size_t count = 0;
      check(api.capture_info(stream.get(), &status, nullptr, nullptr, &last, &edges, &count), "record a graph");
      if (count != 1) fail("CUDA recorded {} nodes for one launch", count);
      nodes_.push_back(*last);
    }
  } catch (...) {
    if (api.end_capture(stream.get(), &graph) == 0) api.destroy_graph(graph);
    throw;
  }
  check(api.end_capture(stream.get(), &graph), "end a graph");
  graph_ = gpu.own(graph, api.destroy_graph);
  check(api.instantiate_graph(&instance, graph, 0), "instantiate a graph");
  instance_ = gpu.own(instance, api.destroy_instance);
}

void KernelGraph::update(std::size_t index, const KernelCall& call) {
  const auto& [grid, block, shared_bytes, cluster] = call.shape;
  void* pointer = const_cast<char*>(call.parameters.data());
  const KernelNodeParameters node{
      call.function->handle, {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, shared_bytes, &pointer};
  check(driver().update_node(instance_.get(), nodes_[index], &node), "update a graph");
}

void KernelGraph::launch(Handle stream) const {
  check(driver().launch_graph(instance_.get(), stream), "launch a graph");
}

}  // namespace kiln::cuda
