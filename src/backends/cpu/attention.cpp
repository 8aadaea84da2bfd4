// Attention, a few queries at a time: their scores are made, normalised and used while they are in the cache.
#include <cmath>

#include "backends/cpu/grid.hpp"
#include "backends/cpu/panels.hpp"
#include "backends/cpu/steps.hpp"

namespace kiln::cpu {
namespace {

class AttentionRun {
 public:
  AttentionRun(Device& device, const op::Attention& op, const Arguments& shapes, Workspace& workspace)
      : device_(&device), op_(op) {
    const Ints &q = shapes.inputs[0].shape, &k = shapes.inputs[1].shape, &out = shapes.outputs[0].shape;
    queries_ = q[1];
    heads_ = q[2];
    sharing_ = heads_ / k[2];
    keys_ = {.routines = &device.routines, .cols = k[1], .depth = q[3]};
    values_ = {.routines = &device.routines, .cols = out[3], .depth = k[1]};
    for (std::size_t i = 0; i < 3; ++i) {
      Ints shape = shapes.inputs[i].shape;
      shape[0] = out[0];
      strides_[i] = byte_strides(shapes.inputs[i], shape);
    }
    if (shapes.inputs.size() > 3) strides_[3] = byte_strides(shapes.inputs[3], {out[0], heads_, queries_, k[1]});
    strips_ = ceil_div(queries_, device.routines.strip_rows);
    total_strips_ = out[0] * heads_ * strips_;
    score_stride_ = round_up(k[1], kMaxLanes);
    packed_keys_ = workspace.per_thread(keys_.matrix_bytes());
    packed_values_ = workspace.per_thread(values_.matrix_bytes());
    scores_ = workspace.per_thread(4 * (kMaxStripRows + 1) * score_stride_);
  }

  void operator()(const Arguments& arguments) const {
    const Index heads = total_strips_ / strips_, cycles = keys_.cols * (keys_.depth + values_.cols + 32) / 2;
    // A task packs the keys and values of each head that it touches, so heads are cut only to feed every thread.
    const Index threads = device_->pool.threads();
    const Index tasks = std::min({total_strips_, device_->tasks_for(total_strips_ * cycles),
                                  heads % threads == 0 ? heads : threads * std::max<Index>(1, heads / threads / 2)});
    const Index unit = heads % threads == 0 ? strips_ : 1, units = total_strips_ / unit;
    device_->pool.run(tasks, [&](Index task, int thread) {
      Index packed = -1;
      for (Index i = units * task / tasks * unit; i < units * (task + 1) / tasks * unit; ++i) {
        const Index batch = i / strips_ / heads_, head = i / strips_ % heads_, s = i % strips_;
        if (packed != i / strips_ / sharing_) pack(arguments, batch, head / sharing_, thread);
        packed = i / strips_ / sharing_;
        attend(arguments, batch, head, queries_ * s / strips_, queries_ * (s + 1) / strips_, thread);
      }
    });
  }

 private:
  void pack(const Arguments& arguments, Index batch, Index head, int thread) const {
    const Ints &k = strides_[1], &v = strides_[2];
    const MatrixSource keys = {address(arguments.inputs[1]) + batch * k[0] + head * k[2], DType::kFloat32, k[1], k[3]};
    const MatrixSource values = {address(arguments.inputs[2]) + batch * v[0] + head * v[2], DType::kFloat32, v[3],
                                 v[1]};
    for (Index p = 0; p < keys_.panels(); ++p) keys_.pack(keys, p, packed_keys_.in(arguments.workspace, thread));
    for (Index p = 0; p < values_.panels(); ++p)
      values_.pack(values, p, packed_values_.in(arguments.workspace, thread));
  }

  const float* bias_row(const Arguments& arguments, Index batch, Index head, Index query, float* spare) const {
    const Ints& strides = strides_[3];
    if (strides.empty()) return nullptr;
    const std::byte* row = address(arguments.inputs[3]) + batch * strides[0] + head * strides[1] + query * strides[2];
    if (strides[3] == 4) return reinterpret_cast<const float*>(row);
    for (Index key = 0; key < keys_.cols; ++key) spare[key] = *reinterpret_cast<const float*>(row + key * strides[3]);
    return spare;
  }

  void attend(const Arguments& arguments, Index batch, Index head, Index first, Index end, int thread) const {
    const Routines& routines = device_->routines;
    const Index rows = end - first, keys = keys_.cols, run = 0;
    const auto visible = [&](Index query) {
      return op_.causal ? std::clamp<Index>(query + keys - queries_ + 1, 0, keys) : keys;
    };
    const Multiply multiply = routines.multiply(Word::kFloat, static_cast<int>(rows));
    float* scores = scores_.in<float>(arguments.workspace, thread);
    const Ints& q = strides_[0];
    Strip strip = {.runs = &run,
                   .run_count = 1,
                   .run_words = keys_.depth,
                   .b = packed_keys_.in(arguments.workspace, thread),
                   .cols = round_up(visible(end - 1), routines.lanes),
                   .out = scores,
                   .out_stride = score_stride_,
                   .head = {.low = -HUGE_VALF, .high = HUGE_VALF},
                   .ahead = reinterpret_cast<std::byte*>(scores)};
    for (Index r = 0; r < rows; ++r) {
      strip.a[r] = address(arguments.inputs[0]) + batch * q[0] + (first + r) * q[1] + head * q[2];
    }
    multiply(strip);

    for (Index r = 0; r < rows; ++r) {
      float* row = scores + r * score_stride_;
      const Index count = visible(first + r);
      routines.softmax(op_.zero_hidden ? SoftmaxKind::kZeroHidden : SoftmaxKind::kPlain, row,
                       static_cast<float>(op_.scale),
                       bias_row(arguments, batch, head, first + r, scores + kMaxStripRows * score_stride_), row, count);
      std::fill(row + count, row + keys, count > 0 || op_.zero_hidden ? 0 : NAN);
      strip.a[r] = reinterpret_cast<std::byte*>(row);
    }
    strip.run_words = keys;
    strip.b = packed_values_.in(arguments.workspace, thread);
    strip.cols = values_.cols;
    strip.out_stride = heads_ * values_.cols;
    strip.out = arguments.outputs[0].as<float>() + (batch * queries_ + first) * strip.out_stride + head * values_.cols;
    multiply(strip);
  }

  Device* device_;
  op::Attention op_;
  PanelLayout keys_, values_;
  Ints strides_[4];
  Index queries_, heads_, sharing_, strips_, total_strips_, score_stride_;
  Workspace::Part packed_keys_, packed_values_, scores_;
};

}  // namespace

std::optional<Step> attention_step(const Node& node, const DevicePointer& device) {
  std::vector<Operand> inputs;
  for (const Value input : node.inputs) {
    if (input.dtype() != DType::kFloat32) return std::nullopt;
    inputs.push_back(inputs.empty() ? with_dense_rows(input) : strided(input));
  }
  return make_step(node, device, "attention", std::move(inputs), {whole(node.output())},
                   [op = *node.op.as<op::Attention>()](Device& on, const Arguments& shapes, const Bindings&) -> Runner {
                     Workspace workspace(on);
                     AttentionRun run(on, op, shapes, workspace);
                     return {std::move(run), workspace.bytes()};
                   });
}

}  // namespace kiln::cpu
