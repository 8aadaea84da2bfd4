#include "backends/cuda/driver/kernel_graph.hpp"

#include "backends/cuda/jit/library.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

/// `parameters` must outlive the result.
KernelNodeParameters node_of(const KernelCall& call, void*& parameters) {
  const auto& [grid, block, shared_bytes, cluster, cooperative] = call.shape;
  parameters = const_cast<char*>(call.parameters.data());
  return {
      call.function->handle, {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, shared_bytes, &parameters};
}

}  // namespace

void launch_on(Handle stream, const CompiledFunction& function, const LaunchShape& shape, const void* parameters,
               bool dependent) {
  const auto& [grid, block, shared_bytes, cluster, cooperative] = shape;
  LaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (cooperative) attributes[count++] = {LaunchAttribute::kCooperative, {1}};
  if (dependent && !cooperative) attributes[count++] = {LaunchAttribute::kDependentLaunch, {1}};
  if (cluster > 1) attributes[count++] = {LaunchAttribute::kClusterSize, {cluster, 1, 1}};
  const LaunchConfig config{
      {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, shared_bytes, stream, attributes, count};
  void* pointer = const_cast<void*>(parameters);
  if (const Status status = driver().launch(&config, function.handle, &pointer, nullptr)) {
    check(status, format("launch the kernel {} ({}x{}x{} blocks of {} threads, {} bytes shared)", function.source.entry,
                         grid[0], grid[1], grid[2], block[0] * block[1] * block[2], shared_bytes));
  }
}

std::vector<Handle> add_chain(Handle graph, std::span<const KernelCall> calls, bool dependent) {
  constexpr GraphEdge kProgrammatic{.from_port = 1, .type = 1};
  const Driver& api = driver();
  std::vector<Handle> nodes;
  for (const KernelCall& call : calls) {
    Handle node = nullptr;
    void* parameters = nullptr;
    const KernelNodeParameters launch = node_of(call, parameters);
    check(api.add_kernel_node(&node, graph, nullptr, 0, &launch), "add a kernel to a graph");
    if (call.shape.cluster > 1) {
      const LaunchAttribute cluster{LaunchAttribute::kClusterSize, {call.shape.cluster, 1, 1}};
      check(api.set_node_attribute(node, LaunchAttribute::kClusterSize, cluster.value), "set the size of a cluster");
    }
    if (call.shape.cooperative) {
      const LaunchAttribute cooperative{LaunchAttribute::kCooperative, {1}};
      check(api.set_node_attribute(node, LaunchAttribute::kCooperative, cooperative.value),
            "make a kernel cooperative");
    }
    if (!nodes.empty()) {
      const bool overlaps = dependent && !call.shape.cooperative && !calls[nodes.size() - 1].shape.cooperative;
      check(api.add_edges(graph, &nodes.back(), &node, overlaps ? &kProgrammatic : nullptr, 1), "order two kernels");
    }
    nodes.push_back(node);
  }
  return nodes;
}

void update_launch(Handle instance, Handle node, const KernelCall& call) {
  void* parameters = nullptr;
  const KernelNodeParameters launch = node_of(call, parameters);
  check(driver().update_node(instance, node, &launch), "update a graph");
}

// Built from nodes: capturing a stream would break, and be broken by, any thread that synchronises the device.
KernelGraph::KernelGraph(const Gpu& gpu, std::span<const KernelCall> calls, bool dependent) {
  const Driver& api = driver();
  Handle graph = nullptr, instance = nullptr;
  check(api.create_graph(&graph, 0), "create a graph");
  graph_ = gpu.own(graph, api.destroy_graph);
  nodes_ = add_chain(graph, calls, dependent);
  check(api.instantiate_graph(&instance, graph, 0), "instantiate a graph");
  instance_ = gpu.own(instance, api.destroy_instance);
}

void KernelGraph::update(std::size_t index, const KernelCall& call) {
  update_launch(instance_.get(), nodes_[index], call);
}

void KernelGraph::launch(Handle stream) const {
  check(driver().launch_graph(instance_.get(), stream), "launch a graph");
}

}  // namespace kiln::cuda
