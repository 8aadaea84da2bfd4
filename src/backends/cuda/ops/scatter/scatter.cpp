// ScatterND and ScatterElements.
#include <algorithm>
#include <utility>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/families.hpp"
#include "backends/faults.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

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
  g.config().append(format("  DEV int locate(u32 i) const {{\n{}  return found ? at : -1;\n  }}\n", lookup.code));
  g.config().type("T", updates.dtype());
  g.name_reader("read", g.read(used, lookup.width));
  g.config().function("result()", g.output(whole(node.output())));
  g.config().constant("kMethod", static_cast<int>(scatter.method));
  g.define_size("count", scatter.columns * scatter.length);
  g.define_size("columns", scatter.columns);
  g.define_size("length", scatter.length);
  g.define_size("inner", scatter.inner);
  g.define_size("slice", scatter.slice);
  g.define_size("result_count", scatter.result_count);
  g.config().constant("kWidth", lookup.width);
  g.config().constant("kReportsOverflow", reports_overflow(node, g.device().config()));
  g.config().constant("kAdds", fn == ScatterFn::kAdd);
  g.config().static_function(format("combine({0} a, {0} b)", device_type(compute_type(updates.dtype()))),
                             fn == ScatterFn::kReplace ? "b" : format("fn_{}(a, b)", lowercase(to_string(fn))));
  const auto plan = [scatter](std::int64_t threads, const Bindings& symbols) { return scatter.plan(threads, symbols); };
  return std::move(g).finish(untuned_family("scatter/scatter", 256, plan));
}

}  // namespace kiln::cuda
