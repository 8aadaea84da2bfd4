// Work along one run of neighbouring axes.
#include <cmath>

#include "backends/cpu/steps.hpp"

namespace kiln::cpu {
namespace {

/// Longer columns are folded in pieces of this many rows, which threads share and which keep rounding errors small.
constexpr Index kPieceRows = 256;
constexpr Index kPieceCols = 256;

/// Folds [outer, count, inner] to [outer, pieces, inner].
void fold_pieces(Device& device, Fold fold, const AxisSplit& split, Index pieces, float scale, const float* in,
                 float* out) {
  const Index col_parts = ceil_div(split.inner, kPieceCols);
  const Index cycles = split.count / pieces * (std::min(split.inner, kPieceCols) / 4 + 1) + 20;
  device.for_ranges(split.outer * pieces * col_parts, cycles, [&](Index first, Index end, int /*thread*/) {
    for (Index i = first; i < end; ++i) {
      const Index result = i / col_parts, piece = result % pieces, col = i % col_parts * kPieceCols;
      const Index row = split.count * piece / pieces;
      device.routines.fold_rows({.fold = fold,
                                 .in = in + (result / pieces * split.count + row) * split.inner + col,
                                 .stride = split.inner,
                                 .count = split.count * (piece + 1) / pieces - row,
                                 .cols = std::min(kPieceCols, split.inner - col),
                                 .scale = scale,
                                 .out = out + result * split.inner + col});
    }
  });
}

Runner plan_reduce(Device& device, const op::Reduce& op, const Arguments& shapes) {
  const AxisSplit split(shapes.inputs[0].shape, op.axes.front(), op.axes.back());
  const Fold fold = op.fn == ReduceFn::kMin ? Fold::kMin : op.fn == ReduceFn::kMax ? Fold::kMax : Fold::kSum;
  const float scale = op.fn == ReduceFn::kMean ? 1.0F / static_cast<float>(split.count) : 1;
  if (split.inner == 1) {
    return {[&device, split, fold, scale](const Arguments& arguments) {
      device.for_ranges(split.outer, split.count / 4 + 20, [&](Index first, Index end, int /*thread*/) {
        for (Index i = first; i < end; ++i) {
          const float* in = arguments.inputs[0].as<float>() + i * split.count;
          arguments.outputs[0].as<float>()[i] = device.routines.fold_run(fold, in, split.count) * scale;
        }
      });
    }};
  }
  AxisSplit partial = split;
  partial.count = ceil_div(split.count, kPieceRows);
  return {[&device, split, partial, fold, scale](const Arguments& arguments) {
            const float* in = arguments.inputs[0].as<float>();
            auto *pieces = static_cast<float*>(arguments.workspace), *out = arguments.outputs[0].as<float>();
            if (partial.count <= 1) return fold_pieces(device, fold, split, 1, scale, in, out);
            fold_pieces(device, fold, split, partial.count, 1, in, pieces);
            fold_pieces(device, fold, partial, 1, scale, pieces, out);
          },
          static_cast<std::size_t>(4 * partial.outer * partial.count * partial.inner)};
}

/// Calls `work(outer, inner, thread)` for each line along the axis.
template <class Work>
void for_lines(Device& device, const AxisSplit& split, const Work& work) {
  device.for_ranges(split.outer * split.inner, 3 * split.count + 10, [&](Index first, Index end, int thread) {
    for (Index line = first; line < end; ++line) work(line / split.inner, line % split.inner, thread);
  });
}

template <class T, class Sum>
Runner plan_running_sum(Device& device, const op::Cumulate& op, const Arguments& shapes) {
  return {[&device, op, split = AxisSplit(shapes.inputs[0].shape, op.axis, op.axis)](const Arguments& arguments) {
    const T* in = arguments.inputs[0].as<T>();
    T* out = arguments.outputs[0].as<T>();
    for_lines(device, split, [&](Index outer, Index inner, int /*thread*/) {
      Index at = (outer * split.count + (op.reverse ? split.count - 1 : 0)) * split.inner + inner;
      Sum sum = 0;
      for (Index i = 0; i < split.count; ++i, at += op.reverse ? -split.inner : split.inner) {
        const Sum before = sum;
        sum += in[at];
        out[at] = static_cast<T>(op.exclusive ? before : sum);
      }
    });
  }};
}

struct Ranked {
  float value;
  std::int32_t index;
};

Runner plan_top_k(Device& device, const op::TopK& op, const Arguments& shapes) {
  const AxisSplit split(shapes.inputs[0].shape, op.axis, op.axis);
  Workspace workspace(device);
  const Workspace::Part lines = workspace.per_thread(split.count * Index{sizeof(Ranked)});
  return {
      [&device, split, lines, largest = op.largest, k = shapes.outputs[0].shape[op.axis]](const Arguments& arguments) {
        // NaN ranks above every number.
        const auto above = [](float a, float b) { return a > b || (std::isnan(a) && !std::isnan(b)); };
        const auto precedes = [&](const Ranked& a, const Ranked& b) {
          if (above(a.value, b.value)) return largest;
          return above(b.value, a.value) ? !largest : a.index < b.index;
        };
        for_lines(device, split, [&](Index outer, Index inner, int thread) {
          Ranked* line = lines.in<Ranked>(arguments.workspace, thread);
          const float* in = arguments.inputs[0].as<float>() + outer * split.count * split.inner + inner;
          for (std::int32_t i = 0; i < split.count; ++i) line[i] = {in[i * split.inner], i};
          std::partial_sort(line, line + k, line + split.count, precedes);
          for (Index i = 0, at = outer * k * split.inner + inner; i < k; ++i, at += split.inner) {
            arguments.outputs[0].as<float>()[at] = line[i].value;
            arguments.outputs[1].as<Index>()[at] = line[i].index;
          }
        });
      },
      workspace.bytes()};
}

Runner plan_arg_reduce(Device& device, const op::ArgReduce& op, const Arguments& shapes) {
  return {[&device, op, split = AxisSplit(shapes.inputs[0].shape, op.axis, op.axis)](const Arguments& arguments) {
    for_lines(device, split, [&](Index outer, Index inner, int /*thread*/) {
      const float* in = arguments.inputs[0].as<float>() + outer * split.count * split.inner + inner;
      const float sign = op.largest ? 1 : -1;
      Index best = op.last ? split.count - 1 : 0;
      float extreme = -HUGE_VALF;
      for (Index n = 0, i = best; n < split.count && !std::isnan(extreme); ++n, i += op.last ? -1 : 1) {
        const float value = sign * in[i * split.inner];
        if (value <= extreme) continue;
        extreme = value;
        best = i;
      }
      arguments.outputs[0].as<Index>()[outer * split.inner + inner] = best;
    });
  }};
}

/// A step that reads the node's one operand densely, and writes all its results.
template <class Attributes>
Step line_step(const Node& node, const DevicePointer& device, const char* name,
               Runner (*plan)(Device&, const Attributes&, const Arguments&)) {
  std::vector<Operand> outputs;
  for (const Value output : node.outputs()) outputs.push_back(whole(output));
  return make_step(node, device, name, {dense(node.inputs[0])}, std::move(outputs),
                   [plan, op = *node.op.as<Attributes>()](Device& on, const Arguments& shapes, const Bindings&) {
                     return plan(on, op, shapes);
                   });
}

}  // namespace

std::optional<Step> reduce_step(const Node& node, const DevicePointer& device) {
  const op::Reduce& op = *node.op.as<op::Reduce>();
  if (node.inputs[0].dtype() != DType::kFloat32 || op.fn == ReduceFn::kProd || !is_one_run(op.axes)) {
    return std::nullopt;
  }
  return line_step(node, device, "reduce", plan_reduce);
}

std::optional<Step> arg_reduce_step(const Node& node, const DevicePointer& device) {
  if (node.inputs[0].dtype() != DType::kFloat32) return std::nullopt;
  return line_step(node, device, "arg_reduce", plan_arg_reduce);
}

std::optional<Step> cumulate_step(const Node& node, const DevicePointer& device) {
  if (node.op.as<op::Cumulate>()->fn != ReduceFn::kSum) return std::nullopt;
  const DType dtype = node.inputs[0].dtype();
  if (dtype == DType::kFloat32) return line_step(node, device, "running_sum", plan_running_sum<float, double>);
  if (dtype == DType::kInt32)
    return line_step(node, device, "running_sum", plan_running_sum<std::uint32_t, std::uint32_t>);
  if (dtype == DType::kInt64)
    return line_step(node, device, "running_sum", plan_running_sum<std::uint64_t, std::uint64_t>);
  return std::nullopt;
}

std::optional<Step> top_k_step(const Node& node, const DevicePointer& device) {
  if (node.inputs[0].dtype() != DType::kFloat32) return std::nullopt;
  return line_step(node, device, "top_k", plan_top_k);
}

}  // namespace kiln::cpu
