// A graph made ready for its devices, for every shape at once. All contexts share it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "kiln/custom_op.hpp"
#include "plan/aliasing.hpp"
#include "plan/devices.hpp"
#include "plan/state_layout.hpp"

namespace kiln {

/// The memory of one value, as one segment sees it.
struct Buffer {
  enum class Kind {
    kArena,     ///< Lives and dies in the segment.
    kConstant,  ///< At `constant`.
    kImported,  ///< An input, or the result of an earlier segment.
    kExported,  ///< An output, or read by a later segment.
  };

  Value value;
  Kind kind = Kind::kArena;
  std::size_t first_step = 0, last_step = 0;
  void* constant = nullptr;
};

struct Plan;

/// Steps whose sizes are all known before the first starts; or else one node that decides sizes.
struct PlanSegment {
  Place place = Place::kDevice;
  std::string reason;

  std::vector<Region> regions;  ///< Last first.
  std::vector<Alias> aliases;
  std::vector<Step> steps;
  std::vector<Buffer> buffers;
  /// For each step, the buffer of each input and then of each output.
  std::vector<std::vector<std::size_t>> step_buffers;
  /// Everything that the steps' sizes depend on.
  Shape symbols;
  /// The distinct sizes, strides and offsets of the steps' operands; and which of them each one is, in that order.
  Shape numbers;
  std::vector<std::uint32_t> operand_numbers;

  const Node* sizing = nullptr;
  SymbolSet found_symbols;
  bool stays_on_device = false;      ///< Whether the node counts skipped rows, which all later kernels read there.
  std::vector<const Guard*> guards;  ///< Checked once those are bound.
  std::vector<std::unique_ptr<Plan>> subplans;
  CustomKernel custom_kernel;
  bool in_framework = false;
};

struct Plan {
  std::shared_ptr<const Graph> graph;
  std::vector<const Guard*> input_guards;
  std::vector<PlanSegment> segments;
  std::vector<WeightBlock> uploads, host_copies;  ///< Of constants, for the device and for the fallback.
  /// On a GPU, the copies of constants that are outputs, or operands of subgraphs and custom kernels.
  std::unordered_map<Value, void*> uploaded;
  std::size_t constant_bytes = 0;  ///< Of the constants that steps read on the engine's device.
};

struct PlanContext {
  Devices& devices;
  const std::vector<Bindings>& shapes;
  const std::vector<CustomOp>& custom_ops;
  std::function<void(const Tensor&)> release;
  /// With a `cache_flag` the graph is one If, whose branches are prepared already. These are the shapes for each.
  std::span<const std::vector<Bindings>> branch_shapes = {};
};

/// `graph` must be prepared for the device.
std::unique_ptr<Plan> make_plan(std::shared_ptr<const Graph> graph, const StateLayout& state,
                                const PlanContext& context);

}  // namespace kiln
