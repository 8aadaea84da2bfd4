// Pooling of any rank: each output pixel folds the input pixels under its window, a vector of channels at a time.
#include "backends/cpu/grid.hpp"
#include "backends/cpu/steps.hpp"

namespace kiln::cpu {
namespace {

/// The taps of one output position on one axis.
struct PoolTaps {
  Index offset = 0, count = 0;  ///< Of those inside the input.
  Index counted = 0;            ///< By an average.
  Index alike = 1;              ///< How many positions from this one on have the same taps, each a stride further.
};

class PoolRun {
 public:
  PoolRun(Device& device, const op::Pool& op, const Arguments& shapes, const Bindings& symbols, Workspace& workspace)
      : device_(&device),
        channels_(shapes.outputs[0].shape.back()),
        pixels_(shapes.outputs[0].size() / channels_),
        taps_(element_count(op.kernel)),
        output_(shapes.outputs[0].shape, {byte_strides(shapes.outputs[0], shapes.outputs[0].shape)}) {
    const TensorView& in = shapes.inputs[0];
    fold_ = op.fn == PoolFn::kAverage ? Fold::kSum : Fold::kMax;
    if (in.dtype != DType::kFloat32) fold_ = in.dtype == DType::kInt8 ? Fold::kInt8Max : Fold::kUInt8Max;
    image_stride_ = in.strides[0];
    for (std::size_t axis = 0; axis < op.kernel.size(); ++axis) {
      const Index size = in.shape[axis + 1], dilation = op.window.dilations[axis];
      const Index begin = op.window.pads_begin[axis].evaluate(symbols),
                  end = op.window.pads_end[axis].evaluate(symbols);
      spacings_.push_back(dilation * in.strides[axis + 1]);
      std::vector<PoolTaps>& table = axes_.emplace_back(shapes.outputs[0].shape[axis + 1]);
      for (Index position = -begin; PoolTaps & taps : table) {
        const auto taps_before = [&](Index limit) {
          return std::min(ceil_div(std::max<Index>(limit - position, 0), dilation), op.kernel[axis]);
        };
        const Index first = taps_before(0), last = taps_before(size);
        const Index padded = op.count_padding ? taps_before(size + end) : 0;
        taps.count = last - first;
        taps.counted = padded + std::max<Index>(last - std::max(first, padded), 0);
        if (taps.count > 0) taps.offset = (position + first * dilation) * in.strides[axis + 1];
        position += op.window.strides[axis];
      }
    }
    window_step_ = op.window.strides.back() * in.strides[op.kernel.size()];
    count_alike(axes_.back());
    offsets_ = workspace.per_thread(8 * taps_);
  }

  void operator()(const Arguments& arguments) const {
    const Index size = bytes_of(arguments.inputs[0].dtype), width = std::ssize(axes_.back());
    device_->for_ranges(pixels_, taps_ * (channels_ * size / 32 + 2), [&](Index first, Index end, int thread) {
      Index* offsets = offsets_.in<Index>(arguments.workspace, thread);
      FoldRows rows = {.fold = fold_, .offsets = offsets, .cols = channels_};
      for (Index pixel = first, count = 0; pixel < end; pixel += count) {
        const PoolTaps& along = axes_.back()[pixel % width];
        count = std::min(along.alike, end - pixel);
        rows.in = address(arguments.inputs[0]) + list_taps(pixel, offsets, rows) * size;
        rows.out = address(arguments.outputs[0]) + output_.offset(0, pixel);
        device_->routines.fold_windows(rows, count, window_step_ * size, output_.stride(0));
      }
    });
  }

 private:
  void count_alike(std::vector<PoolTaps>& line) const {
    for (Index x = std::ssize(line) - 2; x >= 0; --x) {
      const PoolTaps &taps = line[x], &next = line[x + 1];
      if (next.count == taps.count && next.counted == taps.counted && next.offset == taps.offset + window_step_) {
        line[x].alike = next.alike + 1;
      }
    }
  }

  /// Fills in the taps' offsets from the first one, their count and the scale, and returns where the first one is.
  Index list_taps(Index pixel, Index* offsets, FoldRows& rows) const {
    Index origin = 0, count = 1, counted = 1;
    offsets[0] = 0;
    for (std::size_t axis = axes_.size(); axis-- > 0; pixel /= std::ssize(axes_[axis])) {
      const PoolTaps& taps = axes_[axis][pixel % std::ssize(axes_[axis])];
      for (Index i = count; i < count * taps.count; ++i) offsets[i] = offsets[i - count] + spacings_[axis];
      origin += taps.offset;
      count *= taps.count;
      counted *= taps.counted;
    }
    rows.count = count;
    rows.scale = counted == 0 ? 0 : 1.0F / static_cast<float>(counted);
    return origin + pixel * image_stride_;
  }

  Device* device_;
  Index channels_, pixels_, taps_, image_stride_, window_step_;
  Grid output_;
  Fold fold_;
  std::vector<std::vector<PoolTaps>> axes_;
  Ints spacings_;
  Workspace::Part offsets_;
};

}  // namespace

std::optional<Step> pool_step(const Node& node, const DevicePointer& device) {
  const op::Pool& op = *node.op.as<op::Pool>();
  const DType dtype = node.inputs[0].dtype();
  const bool bytes = op.fn == PoolFn::kMax && is_8bit(dtype);
  if ((dtype != DType::kFloat32 && !bytes) || op.kernel.empty()) return std::nullopt;
  return make_step(
      node, device, "pool", {with_dense_rows(node.inputs[0])}, {whole(node.output())},
      [op](Device& on, const Arguments& shapes, const Bindings& symbols) -> Runner {
        Workspace workspace(on);
        PoolRun run(on, op, shapes, symbols, workspace);
        return {std::move(run), workspace.bytes()};
      },
      Windows::kYes);
}

}  // namespace kiln::cpu
