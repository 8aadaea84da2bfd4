// NonMaxSuppression and SelectBoxes.
#include "backends/cpu/suppression.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "backends/cpu/ranking.hpp"
#include "backends/cpu/steps.hpp"
#include "support/format.hpp"

namespace kiln::cpu {
namespace {

struct Rectangle {
  std::array<float, 2> low, high;
  float area;

  Rectangle(const float* numbers, bool centered, float padding = 0) : low(), high() {
    for (int axis = 0; axis < 2; ++axis) {
      const float a = numbers[axis], b = numbers[axis + 2];
      low[axis] = centered ? a - b / 2 : std::min(a, b);
      high[axis] = centered ? a + b / 2 : std::max(a, b);
    }
    area = (high[0] - low[0] + padding) * (high[1] - low[1] + padding);
  }

  bool overlaps(const Rectangle& other, float threshold) const {
    const auto common = [&](int axis) {
      return std::max(std::min(high[axis], other.high[axis]) - std::max(low[axis], other.low[axis]), 0.0F);
    };
    const float shared = common(0) * common(1);
    return (shared > 0 ? shared / (area + other.area - shared) : 0) > threshold;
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

void require_rankable(Index scores) {
  if (scores > UINT32_MAX) refuse("it has {} scores to rank, and the limit is {}", scores, UINT32_MAX);
}

struct KeptBox {
  Rectangle box;
  Index label;
};

/// Where the selection for one image works.
struct Scratch {
  std::uint64_t* keys;
  Index* visits;
  KeptBox* kept;
};

void select_in_image(const op::SelectBoxes& op, const Arguments& arguments, Index image, const Scratch& scratch) {
  const Index anchors = arguments.inputs[1].shape[1], classes = arguments.inputs[1].shape[2];
  const Index shapes = arguments.inputs[0].shape[2];
  const float* corners = arguments.inputs[0].as<float>() + image * anchors * shapes * 4;
  Index* selected = arguments.outputs[0].as<Index>() + image * op.count;
  const auto passes = [least = static_cast<float>(op.least_score)](float score) { return score > least; };
  Ranking ranking(arguments.inputs[1].as<float>() + image * anchors * classes, anchors * classes, passes, 4 * op.count,
                  scratch.keys);
  std::fill_n(scratch.visits, classes, 0);
  Index count = 0;
  while (count < op.count && !ranking.empty()) {
    const Index at = ranking.pop();
    if (op.visits_per_class > 0 && ++scratch.visits[at % classes] > op.visits_per_class) continue;
    const KeptBox next{
        {corners + (at / classes * shapes + at % shapes) * 4, false, static_cast<float>(op.side_padding)},
        op.across_classes ? 0 : at % classes};
    const auto hides_it = [&](const KeptBox& kept) {
      return kept.label == next.label && next.box.overlaps(kept.box, static_cast<float>(op.most_overlap));
    };
    if (std::any_of(scratch.kept, scratch.kept + count, hides_it)) continue;
    scratch.kept[count] = next;
    selected[count++] = at;
  }
  std::fill(selected + count, selected + op.count, -1);
}

Runner plan_selection(Device& device, const op::SelectBoxes& op, const Ints& scores) {
  const Index images = scores[0], classes = scores[2], count = scores[1] * classes;
  require_rankable(count);
  Workspace workspace(device);
  const Workspace::Part keys = workspace.shared(8 * images * count), visits = workspace.per_thread(8 * classes);
  const Workspace::Part kept = workspace.per_thread(op.count * Index{sizeof(KeptBox)});
  return {[=, &device](const Arguments& arguments) {
            void* room = arguments.workspace;
            device.pool.run(images, [&](Index image, int thread) {
              select_in_image(op, arguments, image,
                              {keys.in<std::uint64_t>(room) + image * count, visits.in<Index>(room, thread),
                               kept.in<KeptBox>(room, thread)});
            });
          },
          workspace.bytes()};
}

/// `view` itself if it holds float32, and otherwise a conversion that `storage` keeps.
const float* as_floats(const TensorView& view, Tensor& storage) {
  if (view.dtype == DType::kFloat32) return view.as<float>();
  storage = Tensor::copy_of(view).cast(DType::kFloat32);
  return storage.as<float>();
}

}  // namespace

std::optional<Step> select_boxes_step(const Node& node, const DevicePointer& device) {
  return make_step(node, device, "select boxes", {dense(node.inputs[0]), dense(node.inputs[1])}, {whole(node.output())},
                   [op = *node.op.as<op::SelectBoxes>()](Device& on, const Arguments& shapes, const Bindings&) {
                     return plan_selection(on, op, shapes.inputs[1].shape);
                   });
}

Tensor suppress_nearby_boxes(const op::NonMaxSuppression& op, std::span<const TensorView> operands) {
  Tensor converted[2];
  const float *corners = as_floats(operands[0], converted[0]), *scores = as_floats(operands[1], converted[1]);
  const Index images = operands[1].shape[0], classes = operands[1].shape[1], count = operands[1].shape[2];
  const Index limit = Tensor::copy_of(operands[2]).to_ints().at(0);
  const auto setting = [&](int i) { return static_cast<float>(Tensor::copy_of(operands[i]).to_doubles().at(0)); };
  const float most_overlap = std::max(setting(3), 0.0F), threshold = setting(4);
  // With no branch in it, the scan of the scores is vectorised.
  const float also_passing = threshold == -INFINITY ? threshold : NAN;
  const auto passes = [=](float score) { return int{score > threshold} + int{score == also_passing} > 0; };
  require_rankable(count);

  Ints selected;
  std::vector<std::uint64_t> keys(count);
  std::vector<Rectangle> boxes;
  boxes.reserve(count);
  for (Index image = 0; image < images; ++image) {
    boxes.clear();
    for (Index i = 0; i < count; ++i) boxes.emplace_back(corners + (image * count + i) * 4, op.center_boxes);
    Strips strips(boxes);
    for (Index label = 0; label < classes; ++label) {
      Ranking ranking(scores + (image * classes + label) * count, count, passes, limit, keys.data());
      for (Index kept = 0; kept < limit && !ranking.empty();) {
        if (kept == 0) strips.clear();
        const Index at = ranking.pop();
        if (!strips.keep_unless_hidden(boxes[at], most_overlap)) continue;
        selected.insert(selected.end(), {image, label, at});
        ++kept;
      }
    }
  }
  const Ints shape{std::ssize(selected) / 3, 3};
  return selected.empty() ? Tensor(DType::kInt64, shape) : Tensor::from_ints(DType::kInt64, shape, selected);
}

}  // namespace kiln::cpu
