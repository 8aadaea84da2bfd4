#include "runtime/suppression.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

namespace kiln {
namespace {

struct Rectangle {
  std::array<float, 2> low, high;
  float area;

  Rectangle(const float* numbers, bool centered) : low(), high() {
    for (int axis = 0; axis < 2; ++axis) {
      const float a = numbers[axis], b = numbers[axis + 2];
      low[axis] = centered ? a - b / 2 : std::min(a, b);
      high[axis] = centered ? a + b / 2 : std::max(a, b);
    }
    area = (high[0] - low[0]) * (high[1] - low[1]);
  }

  bool overlaps(const Rectangle& other, float threshold) const {
    const auto common = [&](int axis) {
      return std::max(std::min(high[axis], other.high[axis]) - std::max(low[axis], other.low[axis]), 0.0F);
    };
    const float shared = common(0) * common(1);
    return shared > 0 && shared / (area + other.area - shared) > threshold;
  }
};

/// The boxes kept so far, listed under each strip of the first axis that they touch. Detectors move each class far
/// from the others, so a strip holds few.
class Strips {
 public:
  explicit Strips(std::span<const Rectangle> all) {
    double end = -origin_, widths = 0;
    for (const Rectangle& box : all) {
      if (!std::isfinite(box.area)) continue;
      origin_ = std::min<double>(origin_, box.low[0]);
      end = std::max<double>(end, box.high[0]);
      widths += std::abs(box.high[0] - box.low[0]);
    }
    // A strip is about as wide as a box.
    const double wanted = widths > 0 ? (end - origin_) * static_cast<double>(all.size()) / widths : 1;
    strips_.resize(static_cast<std::size_t>(std::clamp(wanted, 1.0, static_cast<double>(all.size()) / 16 + 1)));
    density_ = static_cast<double>(strips_.size()) / (end - origin_);
  }

  bool keep_unless_hidden(const Rectangle& box, float threshold) {
    const std::size_t first = strip_of(box.low[0]), last = strip_of(box.high[0]);
    for (std::size_t i = first; i <= last; ++i) {
      if (std::ranges::any_of(strips_[i], [&](const Rectangle& kept) { return box.overlaps(kept, threshold); })) {
        return false;
      }
    }
    for (std::size_t i = first; i <= last; ++i) strips_[i].push_back(box);
    return true;
  }

  void clear() {
    for (std::vector<Rectangle>& strip : strips_) strip.clear();
  }

 private:
  std::size_t strip_of(float position) const {
    const double strip = (position - origin_) * density_;
    return strip > 0 ? static_cast<std::size_t>(std::min(strip, static_cast<double>(strips_.size() - 1))) : 0;
  }

  double origin_ = std::numeric_limits<double>::infinity(), density_ = 0;
  std::vector<std::vector<Rectangle>> strips_;
};

}  // namespace

Tensor suppress_nearby_boxes(const op::NonMaxSuppression& op, std::span<const TensorView> operands) {
  const Tensor corners = Tensor::copy_of(operands[0]).cast(DType::kFloat32);
  const std::vector<double> scores = Tensor::copy_of(operands[1]).to_doubles();
  const std::int64_t images = operands[1].shape[0], classes = operands[1].shape[1], count = operands[1].shape[2];
  const std::int64_t limit = Tensor::copy_of(operands[2]).to_ints().at(0);
  const auto most_overlap = static_cast<float>(Tensor::copy_of(operands[3]).to_doubles().at(0));
  const double least_score = Tensor::copy_of(operands[4]).to_doubles().at(0);
  const bool admits_all = std::isinf(least_score) && least_score < 0;

  Ints selected;
  std::vector<std::pair<double, std::int64_t>> candidates;
  for (std::int64_t image = 0; image < images; ++image) {
    std::vector<Rectangle> boxes;
    for (std::int64_t i = 0; i < count; ++i) {
      boxes.emplace_back(corners.as<float>() + (image * count + i) * 4, op.center_boxes);
    }
    Strips strips(boxes);
    for (std::int64_t label = 0; label < classes; ++label) {
      const double* score = scores.data() + (image * classes + label) * count;
      candidates.clear();
      for (std::int64_t i = 0; i < count; ++i) {
        if (admits_all ? !std::isnan(score[i]) : score[i] > least_score) candidates.emplace_back(-score[i], i);
      }
      std::ranges::sort(candidates);
      strips.clear();
      std::int64_t kept = 0;
      for (auto next = candidates.begin(); next != candidates.end() && kept < limit; ++next) {
        if (!strips.keep_unless_hidden(boxes[next->second], most_overlap)) continue;
        selected.insert(selected.end(), {image, label, next->second});
        ++kept;
      }
    }
  }
  const Ints shape{std::ssize(selected) / 3, 3};
  return selected.empty() ? Tensor(DType::kInt64, shape) : Tensor::from_ints(DType::kInt64, shape, selected);
}

}  // namespace kiln
