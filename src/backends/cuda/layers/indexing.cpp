// The Gather and Scatter families, and Pad.
#include <algorithm>
#include <utility>

#include "backends/cuda/codegen.hpp"
#include "backends/cuda/layers/families.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

struct Lookup {
  std::string code;  ///< Sets `at`, the index in the data that goes with index `i`, and `found`.
  int width = 1;
};

/// `shape` is that of a gather's result, or of a scatter's updates.
Lookup look_up(Generator& g, const Node& node, const Shape& shape, int limit) {
  const Shape& data = node.inputs[0].shape();
  const Value indices = node.inputs[1];
  const Shape data_strides = dense_strides(data);
  // The indices replace `count` axes of the data from `first` on. `base` has the strides of the data's other axes.
  std::size_t first = 0, count = 1;
  Shape base(shape.size());
  std::string tuple = "i";
  Dim inner = 1;
  if (node.op.is<op::GatherElements>() || node.op.is<op::ScatterElements>()) {
    const auto* gather = node.op.as<op::GatherElements>();
    first = static_cast<std::size_t>(gather != nullptr ? gather->axis : node.op.as<op::ScatterElements>()->axis);
    base = data_strides;
    base[first] = 0;
  } else {
    if (const auto* gather = node.op.as<op::Gather>()) {
      first = static_cast<std::size_t>(gather->axis);
    } else {
      if (const auto* nd = node.op.as<op::GatherND>()) first = static_cast<std::size_t>(nd->batch_dims);
      count = static_cast<std::size_t>(indices.dim(-1).value());
    }
    const std::size_t trailing = data.size() - first - count;
    std::copy_n(data_strides.begin(), first, base.begin());
    std::copy_n(data_strides.rbegin(), trailing, base.rbegin());
    inner = product_of(data, first + count);
    tuple = "i / " + g.size(inner);
    if (node.op.is<op::Gather>()) tuple += " % " + g.size(product(indices.shape()));
  }
  const std::string read = g.read(strided(indices), 1, inner != 1);
  std::string code = format("  int at = {};\n  bool found = true;\n  {} index;\n", g.offset("i", shape, base),
                            device_type(indices.dtype()));
  for (std::size_t j = 0; j < count; ++j) {
    const std::string size = g.size(data[first + j]), stride = g.size(data_strides[first + j]);
    code += format("  {}(p, {} * {} + {}, &index);\n  found &= advance(at, index, {}, {});\n", read, tuple, count, j,
                   size, stride);
  }
  return {code, width_dividing(inner, limit)};
}

/// In the terms of scatter.cuh. One index moves a `slice` of neighbouring elements.
struct Scatter {
  Dim columns, length, inner, slice, result_count;
  enum Method { kInOrder, kLastStays, kFixedPointSum, kAnyOrder } method = kInOrder;
  int width = 1;

  LaunchPlan plan(std::int64_t threads, const Bindings& symbols) const {
    const auto over = [&](std::int64_t items) { return launch_over(items, threads); };
    const std::int64_t across = columns.evaluate(symbols), count = across * length.evaluate(symbols);
    const std::int64_t results = result_count.evaluate(symbols);
    const std::int64_t together = std::max<std::int64_t>(slice.evaluate(symbols), 1);
    switch (method) {
      case kInOrder:
        return {{over(across / width)}};
      case kLastStays:
        return {{over(count / together), over(count / together), over(count / width)},
                static_cast<std::size_t>(results / together * 4)};
      case kFixedPointSum:
        return {{over(results), over(count), over(count), over(results)}, static_cast<std::size_t>(results * 12)};
      default:
        return {{over(count)}};
    }
  }
};

Scatter size_scatter(const Node& node, const Shape& updates) {
  const Dim result_count = product(node.output().shape());
  if (const auto* elements = node.op.as<op::ScatterElements>()) {
    const auto axis = static_cast<std::size_t>(elements->axis);
    const Dim inner = product_of(updates, axis + 1);
    return {product_of(updates, 0, axis) * inner, updates[axis], inner, 1, result_count};
  }
  const std::size_t tuple_axes = node.inputs[1].shape().size() - 1;
  const Dim slice = product_of(updates, tuple_axes);
  return {slice, product_of(updates, 0, tuple_axes), slice, slice, result_count};
}

Scatter::Method choose_method(const Generator& g, Scatter scatter, ScatterFn fn) {
  // So few updates, one after the other, take no longer than the other methods' launches.
  constexpr std::int64_t kFewUpdates = 4;
  const DType dtype = g.node().output().dtype();
  if (scatter.length.max() <= kFewUpdates) return Scatter::kInOrder;
  if (fn == ScatterFn::kReplace) {
    scatter.method = Scatter::kLastStays;
  } else if (dtype == DType::kFloat64 || (is_float(dtype) && fn == ScatterFn::kMul)) {
    return Scatter::kInOrder;
  } else {
    scatter.method = is_float(dtype) && fn == ScatterFn::kAdd ? Scatter::kFixedPointSum : Scatter::kAnyOrder;
  }
  // A narrow element is swapped with its whole word, which must not reach past the result.
  const Dim result_bytes = scatter.result_count * static_cast<std::int64_t>(size_of(dtype));
  if (scatter.method == Scatter::kAnyOrder && !exact_div(result_bytes, 4)) return Scatter::kInOrder;
  const bool fits = std::ranges::all_of(g.lowering().shapes, [&](const Bindings& symbols) {
    return std::cmp_less_equal(scatter.plan(1, symbols).workspace_bytes, g.device().config().max_workspace_bytes);
  });
  return fits ? scatter.method : Scatter::kInOrder;
}

}  // namespace

Reader gather_reader(Generator& g, const Node& node, int limit) {
  const Lookup lookup = look_up(g, node, node.output().shape(), limit);
  const std::string body = format("{}  fill<{}>(y, 0);\n  if (found) {}(p, at, y);\n", lookup.code, lookup.width,
                                  g.read(strided(node.inputs[0]), lookup.width, true));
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
      "  int at = {0};\n  bool inside = true;\n{1}  {2}(p, 0, y);\n  fill<{3}>(y, *y);\n  if (inside) {4}(p, at, y);\n",
      start, moves, g.read(strided(node.inputs[1]), 1, true), width, data);
  return {g.reader(node.output().dtype(), body), width};
}

Step lower_scatter(Generator g) {
  const Node& node = g.node();
  const Value updates = node.inputs[2];
  const auto* nd = node.op.as<op::ScatterND>();
  const ScatterFn fn = nd != nullptr ? nd->fn : node.op.as<op::ScatterElements>()->fn;
  // The updates of a ScatterElements may be larger than its indices, which say how many count.
  Operand used = strided(updates);
  if (nd == nullptr) used.shape = node.inputs[1].shape();
  Scatter scatter = size_scatter(node, used.shape);
  scatter.method = choose_method(g, scatter, fn);
  const bool in_vectors = scatter.method == Scatter::kInOrder || scatter.method == Scatter::kLastStays;
  const Lookup lookup = look_up(g, node, used.shape, in_vectors ? vector_limit(updates.dtype()) : 1);
  scatter.width = lookup.width;
  g.append(format("DEV int locate(const Params& p, u32 i) {{\n{}  return found ? at : -1;\n}}\n", lookup.code));
  g.define_type("T", updates.dtype());
  g.define("READ", g.read(used, lookup.width));
  g.define("RESULT", g.output(whole(node.output())));
  g.define("METHOD", static_cast<int>(scatter.method));
  g.define("COUNT", scatter.columns * scatter.length);
  g.define("COLUMNS", scatter.columns);
  g.define("LENGTH", scatter.length);
  g.define("INNER", scatter.inner);
  g.define("SLICE", scatter.slice);
  g.define("RESULT_COUNT", scatter.result_count);
  g.define("WIDTH", lookup.width);
  g.define("ADDS", fn == ScatterFn::kAdd);
  g.define("COMBINE(a, b)", fn == ScatterFn::kReplace ? "b" : format("fn_{}(a, b)", lowercase(to_string(fn))));
  return std::move(g).finish(
      {"scatter",
       {"THREADS"},
       [](const Bindings&) { return std::vector<Ints>{{256}}; },
       [scatter](const Ints& variant, const Bindings& symbols) { return scatter.plan(variant[0], symbols); }});
}

}  // namespace kiln::cuda
