// NonZero, NonMaxSuppression and SelectBoxes.
#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.hpp"

namespace kiln::reference {
namespace {

/// In float32, the type for which ONNX defines it, so that an overlap that equals the threshold does so here too.
struct Box {
  float low[2], high[2];

  Box(const float* numbers, bool centered) {
    for (int axis = 0; axis < 2; ++axis) {
      const float a = numbers[axis], b = numbers[axis + 2];
      low[axis] = centered ? a - b / 2 : std::min(a, b);
      high[axis] = centered ? a + b / 2 : std::max(a, b);
    }
  }

  float area(float padding) const { return (high[0] - low[0] + padding) * (high[1] - low[1] + padding); }

  bool overlaps(const Box& other, float threshold, float padding = 0) const {
    float shared = 1;
    for (int axis = 0; axis < 2; ++axis) {
      shared *= std::max(std::min(high[axis], other.high[axis]) - std::max(low[axis], other.low[axis]), 0.0F);
    }
    return (shared > 0 ? shared / (area(padding) + other.area(padding) - shared) : 0) > threshold;
  }
};

}  // namespace

Tensor find_nonzero(const TensorView& x) {
  const Tensor is_set(DType::kBool, x.shape);
  convert_view(x, is_set.view());
  const std::span flags(is_set.as<std::uint8_t>(), is_set.size());
  const std::int64_t count = std::ssize(flags) - std::count(flags.begin(), flags.end(), 0);
  Tensor result(DType::kInt64, {rank_of(x), count});
  Ints index(x.shape.size());
  std::int64_t found = 0;
  for (const std::uint8_t flag : flags) {
    for (int axis = 0; flag && axis < rank_of(x); ++axis) result.as<std::int64_t>()[axis * count + found] = index[axis];
    found += flag != 0;
    next_index(index, x.shape);
  }
  return result;
}

// Of equal scores the lower index goes first. A score threshold of -inf admits every score but NaN.
Tensor suppress_boxes(const op::NonMaxSuppression& op, std::span<const TensorView> operands) {
  const Tensor boxes = Tensor::copy_of(operands[0]).cast(DType::kFloat32);
  const std::vector<double> scores = load<double>(operands[1]);
  const std::int64_t images = operands[1].shape[0], classes = operands[1].shape[1], count = operands[1].shape[2];
  const std::int64_t limit = load<std::int64_t>(operands[2]).at(0);
  const auto overlap_threshold = static_cast<float>(load<double>(operands[3]).at(0));
  const double score_threshold = load<double>(operands[4]).at(0);

  Ints selected;
  for (std::int64_t image = 0; image < images; ++image) {
    for (std::int64_t label = 0; label < classes; ++label) {
      const double* score = scores.data() + (image * classes + label) * count;
      std::vector<std::pair<double, std::int64_t>> candidates;
      for (std::int64_t i = 0; i < count; ++i) {
        if (score[i] > score_threshold || (score_threshold == -INFINITY && score[i] == -INFINITY)) {
          candidates.emplace_back(-score[i], i);
        }
      }
      std::sort(candidates.begin(), candidates.end());
      std::vector<Box> kept;
      for (const auto& [negated_score, index] : candidates) {
        if (std::ssize(kept) >= limit) break;
        const Box box(boxes.as<float>() + (image * count + index) * 4, op.center_boxes);
        const auto hides_it = [&](const Box& earlier) {
          return box.overlaps(earlier, std::max(overlap_threshold, 0.0F));
        };
        if (std::any_of(kept.begin(), kept.end(), hides_it)) continue;
        kept.push_back(box);
        selected.insert(selected.end(), {image, label, index});
      }
    }
  }
  Tensor result(DType::kInt64, {std::ssize(selected) / 3, 3});
  store(selected, result.view());
  return result;
}

void compute(const op::SelectBoxes& op, const Invocation& call) {
  const std::int64_t images = call.in[1].shape[0], anchors = call.in[1].shape[1], classes = call.in[1].shape[2];
  const std::int64_t shapes = call.in[0].shape[2];
  for (std::int64_t image = 0; image < images; ++image) {
    const float* scores = call.in[1].as<float>() + image * anchors * classes;
    const auto box_at = [&](std::int64_t at) {
      return Box(call.in[0].as<float>() + ((image * anchors + at / classes) * shapes + at % shapes) * 4, false);
    };
    std::vector<std::pair<float, std::int64_t>> candidates;
    for (std::int64_t at = 0; at < anchors * classes; ++at) {
      if (scores[at] > static_cast<float>(op.least_score)) candidates.emplace_back(-scores[at], at);
    }
    std::sort(candidates.begin(), candidates.end());
    Ints kept, visits(classes);
    for (const auto& candidate : candidates) {
      const std::int64_t at = candidate.second;
      const auto hides_it = [&](std::int64_t earlier) {
        return (op.across_classes || earlier % classes == at % classes) &&
               box_at(at).overlaps(box_at(earlier), static_cast<float>(op.most_overlap),
                                   static_cast<float>(op.side_padding));
      };
      if (std::ssize(kept) == op.count) break;
      if (op.visits_per_class > 0 && ++visits[at % classes] > op.visits_per_class) continue;
      if (std::none_of(kept.begin(), kept.end(), hides_it)) kept.push_back(at);
    }
    kept.resize(op.count, -1);
    std::copy(kept.begin(), kept.end(), call.out[0].as<std::int64_t>() + image * op.count);
  }
}

}  // namespace kiln::reference
