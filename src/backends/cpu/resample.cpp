// Pad and Resize. Each axis has a table of where its positions read, filled by the reference so that ties agree.
#include <numeric>

#include "backends/cpu/scalar_operations.hpp"
#include "backends/cpu/steps.hpp"
#include "backends/reference/reference.hpp"
#include "backends/reference/resampling.hpp"

namespace kiln::cpu {
namespace {

using reference::Taps;
/// For each output position of an axis, the input positions that it blends; none where it takes the fill value.
using AxisTable = std::vector<Taps>;

bool is_identity(const AxisTable& table, Index size) {
  for (Index i = 0; i < std::ssize(table); ++i) {
    if (table[i].size() != 1 || table[i][0].position != i || table[i][0].weight != 1) return false;
  }
  return std::ssize(table) == size;
}

/// The output as lines along the last axis that changes, each of runs that are copied or blended whole.
struct Lines {
  Lines(std::vector<AxisTable> all, const TensorView& in) : tables(std::move(all)), strides(dense_strides(in.shape)) {
    while (tables.size() > 1 && is_identity(tables.back(), in.shape[tables.size() - 1])) tables.pop_back();
    along = std::move(tables.back());
    tables.pop_back();
    in_width = in.shape[tables.size()];
    inner = count_of(in.shape, tables.size() + 1, in.shape.size());
    for (const AxisTable& table : tables) count *= std::ssize(table);
  }

  std::vector<AxisTable> tables;
  AxisTable along;
  Ints strides;
  Index count = 1, in_width = 0, inner = 0;
};

/// `fill` is the fill value, or else it is the step's second input.
Runner plan_copying(Device& device, const Lines& lines, DType dtype, const std::optional<Tensor>& fill) {
  struct Span {
    Index source, length;  ///< A source of -1 is the fill value.
  };
  const Index size = bytes_of(dtype), run = lines.inner * size;
  std::vector<Span> spans;
  for (const Taps& taps : lines.along) {
    const Index source = taps.empty() ? -1 : taps[0].position * run;
    if (spans.empty() || source != (spans.back().source < 0 ? -1 : spans.back().source + spans.back().length)) {
      spans.push_back({source, 0});
    }
    spans.back().length += run;
  }
  const Operation move = conversion(device.routines, dtype, dtype);
  return {[&device, lines, spans, fill, size, move,
           line_bytes = std::ssize(lines.along) * run](const Arguments& arguments) {
    const Slot value = {fill ? fill->as<std::byte>() : address(arguments.inputs[1]), 0, 0};
    const bool is_zero = std::all_of(value.data, value.data + size, [](std::byte b) { return b == std::byte{0}; });
    const auto fill_bytes = [&](std::byte* to, Index bytes) {
      if (is_zero) return static_cast<void>(std::memset(to, 0, static_cast<std::size_t>(bytes)));
      move({to, 0, size}, value, value, value, 1, bytes / size);
    };
    device.for_ranges(lines.count, line_bytes / 8 + 4 * std::ssize(spans), [&](Index first, Index end, int /*thread*/) {
      for (Index line = first; line < end; ++line) {
        Index source = 0, rest = line;
        for (std::size_t axis = lines.tables.size(); axis-- > 0 && source >= 0;
             rest /= std::ssize(lines.tables[axis])) {
          const Taps& taps = lines.tables[axis][rest % std::ssize(lines.tables[axis])];
          source = taps.empty() ? -1 : source + taps[0].position * lines.strides[axis] * size;
        }
        std::byte* to = address(arguments.outputs[0]) + line * line_bytes;
        for (const Span& span : spans) {
          if (source < 0 || span.source < 0) {
            fill_bytes(to, span.length);
          } else {
            copy_bytes(to, address(arguments.inputs[0]) + source + span.source, span.length);
          }
          to += span.length;
        }
      }
    });
  }};
}

/// Lists of offsets and weights, one after the other.
struct Blends {
  Ints offsets, starts = {0};
  std::vector<float> weights;

  void append(const Taps& taps, Index stride) {
    for (const reference::Tap& tap : taps) {
      offsets.push_back(tap.position * stride);
      weights.push_back(static_cast<float>(tap.weight));
    }
    starts.push_back(std::ssize(offsets));
  }
  FoldRows sum(Index list, const float* in, Index cols, float* out) const {
    const Index first = starts[list];
    return {Fold::kSum, in, offsets.data() + first, weights.data() + first, 0, starts[list + 1] - first, cols, 1, out};
  }
};

/// Blends whole input lines into one, and then positions along that.
Runner plan_blending(Device& device, const Lines& lines) {
  Blends down, across;
  for (const Taps& taps : lines.along) across.append(taps, lines.inner);
  for (Index line = 0; line < lines.count; ++line) {
    Taps all = {{0, 1}};
    Index rest = line;
    for (std::size_t axis = lines.tables.size(); axis-- > 0; rest /= std::ssize(lines.tables[axis])) {
      Taps next;
      for (const reference::Tap& tap : lines.tables[axis][rest % std::ssize(lines.tables[axis])]) {
        for (const auto& [offset, weight] : all)
          next.push_back({offset + tap.position * lines.strides[axis], weight * tap.weight});
      }
      all = std::move(next);
    }
    down.append(all, 1);
  }
  Workspace workspace(device);
  const Index inner = lines.inner, in_size = lines.in_width * inner, width = std::ssize(lines.along);
  const Workspace::Part blended = workspace.per_thread(4 * in_size);
  return {[&device, down, across, blended, inner, in_size, width, count = lines.count](const Arguments& arguments) {
            device.for_ranges(count, width * (inner / 2 + 6), [&](Index first, Index end, int thread) {
              float* middle = blended.in<float>(arguments.workspace, thread);
              float* out = arguments.outputs[0].as<float>() + first * width * inner;
              for (Index line = first; line < end; ++line) {
                device.routines.fold_rows(down.sum(line, arguments.inputs[0].as<float>(), in_size, middle));
                for (Index x = 0; x < width && inner > 1; ++x, out += inner) {
                  device.routines.fold_rows(across.sum(x, middle, inner, out));
                }
                for (Index x = 0, i = 0; x < width && inner == 1; ++x) {
                  float sum = 0;
                  for (; i < across.starts[x + 1]; ++i) sum += across.weights[i] * middle[across.offsets[i]];
                  *out++ = sum;
                }
              }
            });
          },
          workspace.bytes()};
}

/// Pads the positions themselves.
AxisTable padding_table(PadMode mode, Index size, Index begin, Index end) {
  const Tensor operands[] = {Tensor(DType::kInt64, {size}), Tensor::from_ints(DType::kInt64, {}, {-1})};
  std::iota(operands[0].as<Index>(), operands[0].as<Index>() + size, 0);
  const TensorType padded = {DType::kInt64, {size + begin + end}};
  AxisTable table;
  for (const Index position : reference::evaluate(op::Pad{mode, {begin}, {end}}, operands, {&padded, 1})[0].to_ints()) {
    table.push_back(position < 0 ? Taps{} : Taps{{position, 1}});
  }
  return table;
}

}  // namespace

std::optional<Step> pad_step(const Node& node, const DevicePointer& device) {
  if (node.inputs[0].rank() == 0) return std::nullopt;
  return make_step(node, device, "pad", {dense(node.inputs[0]), dense(node.inputs[1])}, {whole(node.output())},
                   [op = *node.op.as<op::Pad>()](Device& on, const Arguments& shapes, const Bindings& symbols) {
                     const TensorView& in = shapes.inputs[0];
                     std::vector<AxisTable> tables;
                     for (std::size_t axis = 0; axis < in.shape.size(); ++axis) {
                       tables.push_back(padding_table(op.mode, in.shape[axis], op.begin[axis].evaluate(symbols),
                                                      op.end[axis].evaluate(symbols)));
                     }
                     return plan_copying(on, Lines(std::move(tables), in), in.dtype, std::nullopt);
                   });
}

std::optional<Step> resize_step(const Node& node, const DevicePointer& device) {
  const op::Resize& op = *node.op.as<op::Resize>();
  const bool nearest = op.interpolation == Interpolation::kNearest;
  const bool blends = node.inputs[0].dtype() == DType::kFloat32 && op.coordinates != ResizeCoordinates::kCropAndResize;
  if (node.inputs[0].rank() == 0 || !(nearest || blends)) return std::nullopt;
  return make_step(
      node, device, "resize", {dense(node.inputs[0])}, {whole(node.output())},
      [op, nearest](Device& on, const Arguments& shapes, const Bindings& symbols) {
        const op::Resize now = with_known_scales(op, symbols);
        const TensorView& in = shapes.inputs[0];
        std::vector<AxisTable> tables;
        for (int axis = 0; axis < std::ssize(in.shape); ++axis) {
          tables.push_back(reference::resize_taps(now, axis, in.shape[axis], shapes.outputs[0].shape[axis]));
        }
        const Lines lines(std::move(tables), in);
        if (!nearest) return plan_blending(on, lines);
        return plan_copying(on, lines, in.dtype, Tensor::from_doubles(in.dtype, {}, {op.extrapolation}));
      });
}

}  // namespace kiln::cpu
