// Attention, a few queries at a time: their scores are made, normalised and used while they are in the cache.
#include <cmath>
#include <utility>

#include "backends/cpu/grid.hpp"
#include "backends/cpu/panels.hpp"
#include "backends/cpu/steps.hpp"

namespace kiln::cpu {
namespace {

/// For so few queries, as when a decoder makes one token, packing keys and values costs more than it saves.
constexpr Index kMostUnpackedQueries = 2;

class AttentionRun {
 public:
  AttentionRun(Device& device, const op::Attention& op, const Arguments& shapes, Workspace& workspace)
      : device_(&device), op_(op) {
    const Ints &q = shapes.inputs[0].shape, &k = shapes.inputs[1].shape, &out = shapes.outputs[0].shape;
    queries_ = q[1];
    heads_ = q[2];
    sharing_ = heads_ / k[2];
    capacity_ = k[1];
    depth_ = q[3];
    value_size_ = out[3];
    for (std::size_t i = 0; i < 3; ++i) {
      Ints shape = shapes.inputs[i].shape;
      shape[0] = out[0];
      strides_[i] = byte_strides(shapes.inputs[i], shape);
    }
    if (shapes.inputs.size() > (op.cached ? 4 : 3)) {
      strides_[3] = byte_strides(shapes.inputs[3], {out[0], heads_, queries_, capacity_});
    }
    packs_ = queries_ > kMostUnpackedQueries || strides_[1][3] != 4 || strides_[2][3] != 4;
    strips_ = ceil_div(queries_, device.routines.strip_rows);
    total_strips_ = out[0] * heads_ * strips_;
    score_stride_ = round_up(k[1], kMaxLanes);
    packed_keys_ = workspace.per_thread(packs_ ? key_layout(capacity_).matrix_bytes() : 0);
    packed_values_ = workspace.per_thread(packs_ ? value_layout(capacity_).matrix_bytes() : 0);
    scores_ = workspace.per_thread(4 * (kMaxStripRows + 1) * score_stride_);
  }

  void operator()(const Arguments& arguments) const {
    const Index heads = total_strips_ / strips_, cycles = key_count(arguments) * (depth_ + value_size_ + 32) / 2;
    if (!packs_) {
      return device_->for_ranges(heads, cycles * queries_, [&](Index first, Index end, int thread) {
        for (Index i = first; i < end; ++i) attend_unpacked(arguments, i / heads_, i % heads_, thread);
      });
    }
    // A task packs the keys and values of each head that it touches, so heads are cut only to feed every thread.
    const Index threads = device_->pool.threads();
    const Index tasks = std::min({total_strips_, device_->tasks_for(total_strips_ * cycles),
                                  heads % threads == 0 ? heads : threads * std::max<Index>(1, heads / threads / 2)});
    const Index unit = heads % threads == 0 ? strips_ : 1, units = total_strips_ / unit;
    device_->pool.run(tasks, [&](Index task, int thread) {
      Index packed = -1, scanned = -1;
      Unpadded unpadded;
      for (Index i = units * task / tasks * unit; i < units * (task + 1) / tasks * unit; ++i) {
        const Index batch = i / strips_ / heads_, head = i / strips_ % heads_, s = i % strips_;
        if (std::exchange(scanned, batch) != batch) unpadded = without_padding(arguments, batch);
        const Index first = queries_ * s / strips_, end = queries_ * (s + 1) / strips_;
        if (end <= unpadded.first_query || first >= unpadded.end_query) {
          for (Index query = first; query < end; ++query)
            std::fill_n(result_of(arguments, batch, head, query), value_size_, 0);
          continue;
        }
        if (packed != i / strips_ / sharing_) pack(arguments, batch, head / sharing_, unpadded.keys, thread);
        packed = i / strips_ / sharing_;
        attend(arguments, batch, head, first, end, unpadded.keys, thread);
      }
    });
  }

 private:
  /// The queries that see some key, and how many leading keys hold all that are seen.
  struct Unpadded {
    Index first_query = 0, end_query = 0, keys = 0;
  };

  Unpadded without_padding(const Arguments& arguments, Index batch) const {
    if (!op_.padded) return {0, queries_, key_count(arguments)};
    const Ints& strides = strides_[3];
    Unpadded unpadded{.first_query = queries_};
    for (Index head = 0; head < (strides[1] == 0 ? 1 : heads_); ++head) {
      for (Index query = 0; query < queries_; ++query) {
        const std::byte* row =
            address(arguments.inputs[3]) + batch * strides[0] + head * strides[1] + query * strides[2];
        Index keys = key_count(arguments);
        while (keys > 0 && *reinterpret_cast<const float*>(row + (keys - 1) * strides[3]) == -HUGE_VALF) --keys;
        if (keys == 0) continue;
        unpadded = {std::min(unpadded.first_query, query), std::max(unpadded.end_query, query + 1),
                    std::max(unpadded.keys, keys)};
      }
    }
    return unpadded;
  }

  Index key_count(const Arguments& arguments) const {
    return capacity_ - (op_.cached ? *arguments.inputs.back().as<std::int64_t>() : 0);
  }
  /// Of the first `keys`.
  Index visible_keys(const Arguments& arguments, Index query, Index keys) const {
    return op_.causal ? std::clamp<Index>(query + key_count(arguments) - queries_ + 1, 0, keys) : keys;
  }
  PanelLayout key_layout(Index keys) const { return {.routines = &device_->routines, .cols = keys, .depth = depth_}; }
  PanelLayout value_layout(Index keys) const {
    return {.routines = &device_->routines, .cols = value_size_, .depth = keys};
  }
  /// Of q, k or v.
  const std::byte* head_of(const Arguments& arguments, std::size_t input, Index batch, Index head) const {
    return address(arguments.inputs[input]) + batch * strides_[input][0] + head * strides_[input][2];
  }
  float* result_of(const Arguments& arguments, Index batch, Index head, Index query) const {
    return arguments.outputs[0].as<float>() + ((batch * queries_ + query) * heads_ + head) * value_size_;
  }

  void pack(const Arguments& arguments, Index batch, Index head, Index count, int thread) const {
    const MatrixSource k = {head_of(arguments, 1, batch, head), DType::kFloat32, strides_[1][1], strides_[1][3]};
    const MatrixSource v = {head_of(arguments, 2, batch, head), DType::kFloat32, strides_[2][3], strides_[2][1]};
    const PanelLayout keys = key_layout(count), values = value_layout(count);
    for (Index p = 0; p < keys.panels(); ++p) keys.pack(k, p, packed_keys_.in(arguments.workspace, thread));
    for (Index p = 0; p < values.panels(); ++p) values.pack(v, p, packed_values_.in(arguments.workspace, thread));
  }

  const float* bias_row(const Arguments& arguments, Index batch, Index head, Index query, float* spare) const {
    const Ints& strides = strides_[3];
    if (strides.empty()) return nullptr;
    const std::byte* row = address(arguments.inputs[3]) + batch * strides[0] + head * strides[1] + query * strides[2];
    if (strides[3] == 4) return reinterpret_cast<const float*>(row);
    for (Index key = 0, keys = key_count(arguments); key < keys; ++key)
      spare[key] = *reinterpret_cast<const float*>(row + key * strides[3]);
    return spare;
  }

  /// Turns one query's row of scores into weights.
  void weigh(const Arguments& arguments, Index batch, Index head, Index query, float* row, Index keys,
             int thread) const {
    const Index count = visible_keys(arguments, query, keys);
    float* spare = scores_.in<float>(arguments.workspace, thread) + kMaxStripRows * score_stride_;
    if (op_.softcap > 0) device_->routines.scaled_tanh(row, static_cast<float>(op_.scale / op_.softcap), count);
    device_->routines.softmax(op_.zero_hidden ? SoftmaxKind::kZeroHidden : SoftmaxKind::kPlain, row,
                              static_cast<float>(op_.softcap > 0 ? op_.softcap : op_.scale),
                              bias_row(arguments, batch, head, query, spare),
                              op_.selects ? static_cast<float>(op_.selected_bias) : -HUGE_VALF, row, count);
    std::fill(row + count, row + keys, count > 0 || op_.zero_hidden ? 0 : NAN);
  }

  void attend_unpacked(const Arguments& arguments, Index batch, Index head, int thread) const {
    const Index keys = key_count(arguments);
    const auto* k = reinterpret_cast<const float*>(head_of(arguments, 1, batch, head / sharing_));
    float* scores = scores_.in<float>(arguments.workspace, thread);
    for (Index query = 0; query < queries_; ++query) {
      const auto* q = reinterpret_cast<const float*>(head_of(arguments, 0, batch, head) + query * strides_[0][1]);
      device_->routines.dot_rows(q, depth_, k, strides_[1][1] / 4, visible_keys(arguments, query, keys), scores);
      weigh(arguments, batch, head, query, scores, keys, thread);
      device_->routines.fold_rows({.fold = Fold::kSum,
                                   .in = head_of(arguments, 2, batch, head / sharing_),
                                   .weights = scores,
                                   .stride = strides_[2][1] / 4,
                                   .count = keys,
                                   .cols = value_size_,
                                   .scale = 1,
                                   .out = result_of(arguments, batch, head, query)});
    }
  }

  void attend(const Arguments& arguments, Index batch, Index head, Index first, Index end, Index keys,
              int thread) const {
    const Routines& routines = device_->routines;
    const Index rows = end - first, run = 0;
    const Multiply multiply = routines.multiply(Word::kFloat, static_cast<int>(rows));
    float* scores = scores_.in<float>(arguments.workspace, thread);
    Strip strip = {.runs = &run,
                   .run_count = 1,
                   .run_words = depth_,
                   .b = packed_keys_.in(arguments.workspace, thread),
                   .cols = round_up(visible_keys(arguments, end - 1, keys), routines.lanes),
                   .out = scores,
                   .out_stride = score_stride_,
                   .head = {.low = -HUGE_VALF, .high = HUGE_VALF},
                   .ahead = reinterpret_cast<std::byte*>(scores)};
    for (Index r = 0; r < rows; ++r) {
      strip.a[r] = head_of(arguments, 0, batch, head) + (first + r) * strides_[0][1];
    }
    multiply(strip);

    for (Index r = 0; r < rows; ++r) {
      float* row = scores + r * score_stride_;
      weigh(arguments, batch, head, first + r, row, keys, thread);
      strip.a[r] = reinterpret_cast<std::byte*>(row);
    }
    strip.run_words = keys;
    strip.b = packed_values_.in(arguments.workspace, thread);
    strip.cols = value_size_;
    strip.out_stride = heads_ * value_size_;
    strip.out = result_of(arguments, batch, head, first);
    multiply(strip);
  }

  Device* device_;
  op::Attention op_;
  bool packs_;
  Ints strides_[4];
  Index queries_, capacity_, depth_, value_size_, heads_, sharing_, strips_, total_strips_, score_stride_;
  Workspace::Part packed_keys_, packed_values_, scores_;
};

}  // namespace

std::optional<Step> attention_step(const Node& node, const DevicePointer& device) {
  if (node.op.as<op::Attention>()->has_spans()) return std::nullopt;
  std::vector<Operand> inputs;
  for (const Value input : node.inputs) {
    if (is_float(input.dtype()) && input.dtype() != DType::kFloat32) return std::nullopt;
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
