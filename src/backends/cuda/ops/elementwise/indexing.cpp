// Readers for the Gathers and Pad.
#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/families.hpp"
#include "support/format.hpp"

namespace kiln::cuda {

namespace {

/// The axes of the data that the indices replace.
struct IndexedAxes {
  std::size_t first = 0, count = 1;
};

bool indexes_elements(const Op& op) { return op.is<op::GatherElements>() || op.is<op::ScatterElements>(); }

IndexedAxes indexed_axes(const Node& node) {
  const auto size = [](std::int64_t number) { return static_cast<std::size_t>(number); };
  if (const auto* gather = node.op.as<op::Gather>()) return {size(gather->axis)};
  if (const auto* gather = node.op.as<op::GatherElements>()) return {size(gather->axis)};
  if (const auto* scatter = node.op.as<op::ScatterElements>()) return {size(scatter->axis)};
  const auto* batched = node.op.as<op::GatherND>();
  return {batched != nullptr ? size(batched->batch_dims) : 0, size(node.inputs[1].dim(-1).value())};
}

}  // namespace

Dim elements_per_index(const Node& node) {
  const auto [first, count] = indexed_axes(node);
  return indexes_elements(node.op) ? 1 : product_of(node.inputs[0].shape(), first + count);
}

Lookup look_up(Generator& g, const Node& node, const Shape& shape, int limit) {
  const Shape& data = node.inputs[0].shape();
  const Value indices = node.inputs[1];
  const Shape data_strides = dense_strides(data);
  const auto [first, count] = indexed_axes(node);
  const Dim inner = elements_per_index(node);
  Shape base(shape.size());  // The strides of the data's other axes.
  std::string tuple = "i";
  if (indexes_elements(node.op)) {
    base = data_strides;
    base[first] = 0;
  } else {
    std::copy_n(data_strides.begin(), first, base.begin());
    std::copy_n(data_strides.rbegin(), data.size() - first - count, base.rbegin());
    tuple = "i / " + g.size(inner);
    if (node.op.is<op::Gather>()) tuple += " % " + g.size(product(indices.shape()));
  }
  const std::string read = g.read(strided(indices), 1);
  std::string code = format("  int at = {};\n  bool found = true;\n  {} index;\n", g.offset("i", shape, base),
                            device_type(indices.dtype()));
  for (std::size_t j = 0; j < count; ++j) {
    const std::string size = g.size(data[first + j]), stride = g.size(data_strides[first + j]);
    code += format("  {}({} * {} + {}, &index);\n  found &= advance(at, index, {}, {});\n", read, tuple, count, j, size,
                   stride);
  }
  if (const auto* gather = node.op.as<op::Gather>(); gather && !gather->from_end) code += "  found &= index >= 0;\n";
  return {code + "  faults.note(!found, Fault::kIndex);\n", width_dividing(inner, limit)};
}

Reader gather_reader(Generator& g, const Node& node, int limit) {
  const Lookup lookup = look_up(g, node, node.output().shape(), limit);
  const std::string body = format("{}  fill<{}>(y, 0);\n  if (found) {}(at, y);\n", lookup.code, lookup.width,
                                  g.read(strided(node.inputs[0]), lookup.width));
  return {g.reader(node.output().dtype(), body), lookup.width};
}

Reader pad_reader(Generator& g, const Node& node, int limit) {
  const op::Pad& pad = *node.op.as<op::Pad>();
  const Shape &in = node.inputs[0].shape(), &out = node.output().shape();
  Shape base = dense_strides(in);
  std::string moves;
  Dim inner = product(out);
  for (std::size_t axis = 0; axis < in.size(); ++axis) {
    if (pad.begin[axis] == 0 && pad.end[axis] == 0) continue;
    inner = product_of(out, axis + 1);
    // Cropping comes first, so padding never brings back what was cropped.
    const Dim first = max(-pad.begin[axis], 0), kept = in[axis] + min(pad.end[axis], 0) - first;
    const std::vector<std::string> sizes = {g.size(inner), g.size(out[axis]), g.size(pad.begin[axis] + first),
                                            g.size(kept),  g.size(first),     g.size(base[axis])};
    moves += format("  at += (pad_source<PadMode::k{}>(int(i / {} % {}) - {}, {}, inside) + {}) * {};\n",
                    to_string(pad.mode), sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5]);
    base[axis] = 0;
  }
  const int width = width_dividing(inner, limit);
  const std::string start = g.offset("i", out, base), data = g.read(strided(node.inputs[0]), width);
  const std::string body = format(
      "  int at = {0};\n  bool inside = true;\n{1}  {2}(0, y);\n  fill<{3}>(y, *y);\n  if (inside) {4}(at, y);\n",
      start, moves, g.read(strided(node.inputs[1]), 1), width, data);
  return {g.reader(node.output().dtype(), body), width};
}

}  // namespace kiln::cuda
