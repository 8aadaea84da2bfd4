// The kernels that have no weights of their own. Each is empty for a node that it does not take.
#pragma once

#include <cstring>
#include <optional>

#include "backends/cpu/kernel.hpp"

namespace kiln::cpu {

using DevicePointer = std::shared_ptr<Device>;

/// Whether the kernels can run a product's epilogue.
bool has_quick_epilogue(const Node& node);
/// Whether `norm_step` and `softmax_step` take it: statistics over the last axes.
bool is_row_norm(const Node& node);
bool is_row_softmax(const Node& node);
inline bool is_one_run(const Ints& axes) { return !axes.empty() && axes.back() - axes.front() + 1 == std::ssize(axes); }

std::optional<Step> attention_step(const Node& node, const DevicePointer& device);
std::optional<Step> softmax_step(const Node& node, const DevicePointer& device);
std::optional<Step> norm_step(const Node& node, const DevicePointer& device);

std::optional<Step> pool_step(const Node& node, const DevicePointer& device);
std::optional<Step> reduce_step(const Node& node, const DevicePointer& device);
std::optional<Step> arg_reduce_step(const Node& node, const DevicePointer& device);
std::optional<Step> cumulate_step(const Node& node, const DevicePointer& device);
std::optional<Step> top_k_step(const Node& node, const DevicePointer& device);

std::optional<Step> gather_step(const Node& node, const DevicePointer& device);
std::optional<Step> gather_elements_step(const Node& node, const DevicePointer& device);
std::optional<Step> gather_nd_step(const Node& node, const DevicePointer& device);
std::optional<Step> scatter_step(const Node& node, const DevicePointer& device);
std::optional<Step> pad_step(const Node& node, const DevicePointer& device);
std::optional<Step> resize_step(const Node& node, const DevicePointer& device);
std::optional<Step> grid_sample_step(const Node& node, const DevicePointer& device);
std::optional<Step> roi_align_step(const Node& node, const DevicePointer& device);
std::optional<Step> select_boxes_step(const Node& node, const DevicePointer& device);
std::optional<Step> random_step(const Node& node, const DevicePointer& device);
std::vector<Step> append_steps(const Node& node, const DevicePointer& device);
/// Iota and Dims, whose elements follow from the shapes.
std::optional<Step> sizes_step(const Node& node, const DevicePointer& device);

/// A memcpy that makes no call for a single float.
inline void copy_bytes(std::byte* to, const std::byte* from, Index bytes) {
  bytes == 4 ? std::memcpy(to, from, 4) : std::memcpy(to, from, static_cast<std::size_t>(bytes));
}

/// A row-major tensor as the axes before, within and after a range of axes.
struct AxisSplit {
  Index outer, count, inner;

  AxisSplit(const Ints& shape, Index first, Index last)
      : outer(count_of(shape, 0, static_cast<std::size_t>(first))),
        count(count_of(shape, static_cast<std::size_t>(first), static_cast<std::size_t>(last) + 1)),
        inner(count_of(shape, static_cast<std::size_t>(last) + 1, shape.size())) {}
};

}  // namespace kiln::cpu
