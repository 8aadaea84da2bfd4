// Readers of windows, element-wise work and concatenations.
#include <algorithm>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/families.hpp"
#include "ir/packed_weights.hpp"
#include "passes/match.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

/// This bounds the size of a kernel's code and parameters.
constexpr std::size_t kMaxConcatParts = 64;

/// Those that are not empty.
std::vector<Value> concat_parts(const Node& node) {
  const int axis = node.op.as<op::Concat>()->axis;
  std::vector<Value> parts;
  for (const Value part : node.inputs) {
    if (part.dim(axis) != 0) parts.push_back(part);
  }
  return parts;
}

/// The width in which all the elements of a vector are one and the same.
int splat_width(const Operand& window, int limit) {
  Dim run = 1;
  for (std::size_t axis = window.shape.size(); axis-- > 0 && (window.strides[axis] == 0 || window.shape[axis] == 1);) {
    run = run * window.shape[axis];
  }
  return width_dividing(run, limit);
}

}  // namespace

bool can_decode(const Node& unpack) {
  return std::ranges::all_of(unpack.inputs, [](Value part) { return has_device_type(part.dtype()); });
}

bool is_decoded_in_place(Value buffer) { return is_packed_weight(buffer) && can_decode(buffer.node()); }

bool can_compute(const Node& node) {
  const Op& op = node.op;
  if (op.is<op::Concat>()) return node.inputs.size() <= kMaxConcatParts;
  return is_elementwise(op) || is_view(op) || is_gather_op(op) || op.is<op::Dims>() || op.is<op::Iota>() ||
         op.is<op::Pad>() || op.is<op::Unpack>() || (is_image_op(op) && !is_global_pool(node));
}

bool Generator::is_computed(Value buffer) const {
  return is_decoded_in_place(buffer) || region_->has(buffer.node(), DevicePass::kProducerFusion);
}

std::string Generator::at_width(const std::string& narrow, DType dtype, int from, int to) {
  if (from == to) return narrow;
  return reader(dtype, format("  UNROLL for (int j = 0; j < {}; j += {}) {}(i + j, y + j);\n", to, from, narrow));
}

std::string Generator::read(const Operand& window, int width) {
  const DType dtype = window.dtype();
  const int loaded = contiguous_width(window, width), splat = splat_width(window, width);
  const std::string at = offset("i", window.shape, window.strides);
  std::string body;
  if (is_computed(window.buffer)) {
    take_over(window.buffer.node());
    body = format("  {}({} + {}, y);\n", compute(window.buffer.node(), loaded), size(window.offset), at);
    body += round_result(window.buffer.node(), loaded);
  } else {
    body = format("  load<{}>({} + {}, y);\n", loaded, input(window), at);
  }
  if (splat > 1) body += format("  UNROLL for (int j = 1; j < {}; ++j) y[j] = y[0];\n", splat);
  return at_width(reader(dtype, body), dtype, std::max(loaded, splat), width);
}

std::string Generator::compute(const ElementwiseWork& work, int width) {
  std::string body;
  std::vector<DType> types;
  for (const Operand& operand : work.inputs) {
    body += format("  {0} x{1}[{2}];\n  {3}(i, x{1});\n", device_type(compute_type(operand.dtype())), types.size(),
                   width, read(broadcast_to(operand, work.output.shape), width));
    types.push_back(operand.dtype());
  }
  body += format("  UNROLL for (int j = 0; j < {}; ++j) {}", width, call_program(work.program, types));
  return reader(work.output.dtype(), body);
}

// Where the parts are all in memory it picks an address and then loads once: loads in diverging branches would wait
// for each other.
std::string Generator::read_concat(const Node& node, int width) {
  const Value result = node.output();
  const auto axis = static_cast<std::size_t>(node.op.as<op::Concat>()->axis);
  std::vector<Operand> parts;
  Shape starts = {0};
  int part_width = width;
  bool in_memory = true;
  for (const Value part : concat_parts(node)) {
    parts.push_back(strided(part));
    starts.push_back(starts.back() + product_of(part.shape(), axis));
    part_width = width_dividing(starts.back(), part_width);
    in_memory = in_memory && !is_computed(parts.back().buffer);
  }
  if (parts.empty()) return reader(result.dtype(), "");
  for (const Operand& part : parts) in_memory = in_memory && contiguous_width(part, part_width) == part_width;

  const std::function<std::string(std::size_t, std::size_t)> choose = [&](std::size_t first, std::size_t last) {
    if (last - first > 1) {
      const std::size_t middle = (first + last) / 2;
      const std::string low = choose(first, middle), high = choose(middle, last);
      return format("(at < {} ? {} : {})", size(starts[middle]), low, high);
    }
    const Operand& part = parts[first];
    const std::string index = format("row * {} + at - {}", size(starts[last] - starts[first]), size(starts[first]));
    if (!in_memory) return format("{}({}, y)", read(part, part_width), index);
    const std::string pointer = input(part);
    return format("{} + {}", pointer, offset(index, part.shape, part.strides));
  };
  std::string choice = choose(0, parts.size());
  if (in_memory) choice = format("load<{}>({}, y)", part_width, choice);
  const std::string body = format("  const int row = i / {0}, at = i % {0};\n  {1};\n", size(starts.back()), choice);
  return at_width(reader(result.dtype(), body), result.dtype(), part_width, width);
}

std::string Generator::compute(const Node& node, int width) {
  const Op& op = node.op;
  const DType dtype = node.output().dtype();
  if (op.is<op::Concat>()) return read_concat(node, width);
  if (is_elementwise(op) || is_view(op)) return compute(elementwise_work(node)[0], width);
  Reader narrow;
  if (const auto* dims = op.as<op::Dims>()) {
    std::string body;
    for (std::size_t i = 0; i < dims->values.size(); ++i) {
      body += format("  if (i == {}) *y = {};\n", i, long_size(dims->values[i]));
    }
    narrow.name = reader(dtype, "  *y = 0;\n" + body);
  } else if (op.is<op::Iota>()) {
    narrow.name = reader(dtype, "  *y = i;\n");
  } else {
    const auto make = is_gather_op(op)          ? gather_reader
                      : op.is<op::Unpack>()     ? unpack_reader
                      : op.is<op::Pad>()        ? pad_reader
                      : op.is<op::Pool>()       ? pool_reader
                      : op.is<op::GridSample>() ? grid_sample_reader
                      : op.is<op::RoiAlign>()   ? roi_align_reader
                                                : resize_reader;
    narrow = make(*this, node, width);
  }
  return at_width(narrow.name, dtype, narrow.width, width);
}

}  // namespace kiln::cuda
