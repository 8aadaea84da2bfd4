#include "precision/metrics.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "passes/match.hpp"
#include "precision/explicit_quantization.hpp"
#include "precision/feeds.hpp"
#include "precision/hazards.hpp"
#include "precision/layer_rules.hpp"
#include "precision/selections.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// The margin for fresh data, in standard errors. bench/tolerance.py measures how often it is too small.
constexpr double kMarginErrors = 2.5;
/// With fewer there is no spread to speak of.
constexpr std::int64_t kFewestSamples = 4;
/// What happens to one row in n is seen 19 times in 20 among this many times n rows.
constexpr double kRuleOfThree = 3;

/// An error that is the sum of the samples' errors over the sum of their weights.
class SampleErrors {
 public:
  void start_sample() { samples_.emplace_back(); }
  void add(double error, double weight) {
    samples_.back().error += error;
    samples_.back().weight += weight;
  }

  double mean() const { return total(&Sample::error) / weight(); }

  /// Errors are skewed: a few samples make most of them, and a small set may lack those. So this counts the worst
  /// sample twice before it takes the standard error.
  double bound() const {
    double worst = 0, squares = 0;
    const double ratio = mean();
    for (const Sample& sample : samples_) {
      worst = std::max(worst, sample.error);
      squares += std::pow(sample.error - ratio * sample.weight, 2);
    }
    return ratio + (worst + kMarginErrors * std::sqrt(squares + worst * worst)) / weight();
  }

 private:
  struct Sample {
    double error = 0, weight = 0;
  };

  double total(double Sample::* field) const {
    return std::transform_reduce(samples_.begin(), samples_.end(), 0.0, std::plus(), std::mem_fn(field));
  }
  double weight() const { return total(&Sample::weight) > 0 ? total(&Sample::weight) : 1; }

  std::vector<Sample> samples_;
};

double cosine_distance(const double* e, const double* a, std::size_t length) {
  const auto dot = [&](const double* p, const double* q) { return std::inner_product(p, p + length, q, 0.0); };
  const double norms = std::sqrt(dot(e, e) * dot(a, a));
  return std::equal(e, e + length, a) ? 0 : norms == 0 ? 1 : 1 - dot(e, a) / norms;
}

double top1_differs(const double* e, const double* a, std::size_t length) {
  return std::max_element(e, e + length) - e != std::max_element(a, a + length) - a;
}

/// Of the rows that `cosine` and `top1` compare.
std::size_t row_length(Ints shape) {
  while (shape.size() > 2 && shape.back() == 1) shape.pop_back();
  return shape.empty() ? 1 : static_cast<std::size_t>(std::max<std::int64_t>(shape.back(), 1));
}

bool shapes_differ(std::size_t output, const RunResults& expected, const RunResults& actual) {
  const auto is_alike = [&](const auto& e, const auto& a) { return e[output].shape() == a[output].shape(); };
  return !std::ranges::equal(expected, actual, is_alike);
}

/// The highest element of an output that is a mask, such as -1e4 for a class that is ruled out, or else -inf.
double highest_mask(std::size_t output, const RunResults& expected) {
  constexpr double kMaskBound = -900, kMaskGap = 10;
  double mask = -HUGE_VAL, others = 0;
  for (const std::vector<Tensor>& run : expected) {
    for (const double element : run[output].to_doubles()) {
      if (element < kMaskBound) mask = std::max(mask, element);
      if (element >= kMaskBound && std::isfinite(element)) others = std::max(others, std::abs(element));
    }
  }
  return others > 0 && kMaskGap * others < -mask ? mask : -HUGE_VAL;
}

/// Before any Cast to floats.
DType computed_type(Value value) {
  while (is_view(value.node().op) || (value.as<op::Cast>() && is_float(value.dtype()))) value = value.input(0);
  if (!value.as<op::Map>()) return value.dtype();
  const Program program = program_of(value.node());
  const Instruction* last = &program.code.back();
  while (last->code == Opcode::kCast && is_float(last->type)) last = &program.code[last->a];
  return last->type;
}

/// Ids and labels are right or wrong, however near they are. Short integers are pixels or sound.
bool is_made_of_ids(Value value) {
  const DType dtype = computed_type(value);
  return dtype == DType::kBool || (is_integer(dtype) && size_of(dtype) >= 4);
}

}  // namespace

bool is_never_finite(std::size_t output, const RunResults& expected) {
  bool has_elements = false;
  for (const std::vector<Tensor>& run : expected) {
    if (std::ranges::any_of(run[output].to_doubles(), [](double element) { return std::isfinite(element); }))
      return false;
    has_elements = has_elements || run[output].size() > 0;
  }
  return has_elements;
}

double usual_error(const Graph& graph, const Config& config) {
  const auto has = [&](Precision precision, DType dtype) {
    const auto names_it = [&](const auto& entry) { return entry.second == precision; };
    const auto gives_it = [&](const Node* node) { return !node->results.empty() && node->output().dtype() == dtype; };
    return config.precision == precision || std::ranges::any_of(config.layer_precisions, names_it) ||
           (is_half(dtype) && std::ranges::any_of(graph.nodes(), gives_it));
  };
  if (wants_quantization(config) || has_quantized_products(graph) || !config.weight_precision.empty()) return 1e-1;
  if (has(Precision::kBf16, DType::kBFloat16)) return 5e-2;
  return has(Precision::kFp16, DType::kFloat16) || config.precision == Precision::kTf32 ? 1e-2 : 1e-4;
}

ErrorMeter::ErrorMeter(const Graph& model, const Config& config)
    : metric_(config.metric), function_(config.metric_function) {
  if (metric_ != "l2" && metric_ != "cosine" && metric_ != "top1") {
    refuse("metric: '{}' is none of l2, cosine and top1", printable(metric_));
  }
  const std::vector<bool> selected = follows_selection(model);
  const double usual = usual_error(model, config);
  std::vector<std::string> names;
  for (const Port& port : model.outputs()) {
    auto limit = config.tolerance.find(port.name);
    if (limit == config.tolerance.end()) limit = config.tolerance.find("");
    const bool has_tolerance = limit != config.tolerance.end();
    Value value = port.value;
    Output& output = outputs_.emplace_back(Output{
        .name = port.name,
        .limit = has_tolerance ? limit->second : usual,
        .has_tolerance = has_tolerance,
        .has_rows = has_batch_axis(model) && value.rank() > 0 && value.dim(0) == model.inputs()[0].value.dim(0),
        .holds_ids = is_made_of_ids(value),
        .is_selected = selected[value.node().position] && !config.tolerance.contains(port.name),
    });
    names.push_back(port.name);
    Ints axes(value.shape().size());
    std::iota(axes.begin(), axes.end(), 0);
    for (; value.as<op::Cast>() || value.as<op::Transpose>(); value = value.input(0)) {
      for (std::int64_t& axis : axes) axis = value.as<op::Transpose>() ? value.as<op::Transpose>()->perm[axis] : axis;
    }
    const auto* concat = value.as<op::Concat>();
    if (!concat || !value.dim(concat->axis).is_constant()) continue;
    output.axis = static_cast<int>(std::find(axes.begin(), axes.end(), concat->axis) - axes.begin());
    Dim end = 0;
    for (const Value part : value.node().inputs) {
      if ((end = end + part.dim(concat->axis)).is_constant()) output.part_ends.push_back(end.value());
    }
  }
  for (const auto& [name, limit] : config.tolerance) {
    if (!(limit >= 0)) refuse("tolerance: {} is not a number of 0 or more", limit);
    if (!name.empty() && std::count(names.begin(), names.end(), name) == 0) {
      refuse("tolerance: the model has no output '{}'.{}", printable(name), suggestion(name, names));
    }
  }
}

ErrorMeter::Estimate ErrorMeter::l2(std::size_t output, const RunResults& expected, const RunResults& actual) const {
  if (shapes_differ(output, expected, actual)) return {HUGE_VAL, HUGE_VAL};
  const Output& layout = outputs_[output];
  const Ints& ends = layout.part_ends;
  // Masks are the last part, since they would hide the error of all other elements.
  std::vector<SampleErrors> parts(ends.size() + 2);
  const double mask = layout.holds_ids ? -HUGE_VAL : highest_mask(output, expected);
  for (std::size_t run = 0; run < expected.size(); ++run) {
    const Ints& shape = expected[run][output].shape();
    const std::vector<double> e = expected[run][output].to_doubles(), a = actual[run][output].to_doubles();
    if (e.empty()) continue;
    const std::int64_t stride = ends.empty() ? 1 : dense_strides(shape)[layout.axis];
    const std::int64_t sample = std::ssize(e) / (layout.has_rows ? shape[0] : 1);
    for (std::int64_t i = 0; i < std::ssize(e); ++i) {
      if (i % sample == 0) std::ranges::for_each(parts, &SampleErrors::start_sample);
      if (!std::isfinite(e[i])) continue;
      if (!std::isfinite(a[i])) return {HUGE_VAL, HUGE_VAL};
      const auto joined_part =
          ends.empty() ? 0 : std::ranges::upper_bound(ends, i / stride % ends.back()) - ends.begin();
      SampleErrors& part = e[i] <= mask ? parts.back() : parts[joined_part];
      layout.holds_ids ? part.add(a[i] != e[i], 1) : part.add((a[i] - e[i]) * (a[i] - e[i]), e[i] * e[i]);
    }
  }
  Estimate worst;
  for (const SampleErrors& part : parts)
    worst = {std::max(worst.error, part.mean()), std::max(worst.bound, part.bound())};
  return layout.holds_ids ? worst : Estimate{std::sqrt(worst.error), std::sqrt(worst.bound)};
}

ErrorMeter::Estimate ErrorMeter::by_metric(std::size_t output, const RunResults& expected,
                                           const RunResults& actual) const {
  if (!function_) {
    const Estimate plain = l2(output, expected, actual);
    if (metric_ == "l2" || !std::isfinite(plain.error)) return plain;
  }
  SampleErrors samples;
  for (std::size_t run = 0; run < expected.size(); ++run) {
    if (function_) {
      samples.start_sample();
      samples.add(function_(expected[run][output], actual[run][output]), 1);
      continue;
    }
    const Ints& shape = expected[run][output].shape();
    const std::vector<double> e = expected[run][output].to_doubles(), a = actual[run][output].to_doubles();
    const std::size_t length = row_length(shape);
    for (std::size_t at = 0; at < e.size(); at += length) {
      if (at % (e.size() / (outputs_[output].has_rows ? shape[0] : 1)) == 0) samples.start_sample();
      samples.add((metric_ == "cosine" ? cosine_distance : top1_differs)(&e[at], &a[at], length), 1);
    }
  }
  return std::isnan(samples.mean()) ? Estimate{HUGE_VAL, HUGE_VAL} : Estimate{samples.mean(), samples.bound()};
}

ErrorMeter::Estimate ErrorMeter::limited(std::size_t output, const RunResults& expected,
                                         const RunResults& actual) const {
  if (outputs_[output].is_selected) return {};
  if (outputs_[output].has_tolerance) return by_metric(output, expected, actual);
  const double error = l2(output, expected, actual).error;
  return {error, error};
}

std::vector<double> ErrorMeter::errors(const RunResults& expected, const RunResults& actual) const {
  std::vector<double> result;
  for (std::size_t i = 0; i < outputs_.size(); ++i) result.push_back(by_metric(i, expected, actual).error);
  return result;
}

double ErrorMeter::worst_l2(const RunResults& expected, const RunResults& actual) const {
  double worst = 0;
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    if (!outputs_[i].is_selected) worst = std::max(worst, l2(i, expected, actual).error);
  }
  return worst;
}

bool ErrorMeter::tolerates(const RunResults& expected, const RunResults& actual) const {
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    if (!(limited(i, expected, actual).bound <= outputs_[i].limit)) return false;
  }
  return true;
}

void ErrorMeter::require_enough_samples(std::int64_t held_out, const RunResults& all) const {
  if (held_out < kFewestSamples) {
    refuse(
        "{} held-out sample(s) are too few to tell whether the tolerance holds on fresh data; constant and repeated "
        "ones do not count. Give at least {} as "
        "`validation`, or {} as `calibration`; a hundred or more leave more layers narrow",
        held_out, kFewestSamples, 4 * kFewestSamples);
  }
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    if (!outputs_[i].has_tolerance || !is_never_finite(i, all)) continue;
    refuse("the model's output '{}' is NaN or infinite on all of the data, so its tolerance cannot be checked",
           printable(outputs_[i].name));
  }
  for (std::size_t i = 0; i < outputs_.size() && metric_ == "top1" && !function_; ++i) {
    std::size_t rows = 0;
    for (const std::vector<Tensor>& run : all) rows += run[i].size() / row_length(run[i].shape());
    const Output& output = outputs_[i];
    if (!output.has_tolerance || output.is_selected || static_cast<double>(rows) * output.limit >= kRuleOfThree)
      continue;
    refuse(
        "{} samples are too few to tell whether the top1 error of '{}' stays within {:.3g} on fresh data. Give more "
        "as `validation`, or a tolerance of {:.3g} or more",
        rows, printable(output.name), output.limit, kRuleOfThree / static_cast<double>(rows) * 1.005);
  }
}

std::string ErrorMeter::describe(const RunResults& expected, const RunResults& actual) const {
  std::vector<std::string> parts;
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    const Output& output = outputs_[i];
    if (output.is_selected) continue;
    const auto [error, bound] = limited(i, expected, actual);
    parts.push_back(output.has_tolerance
                        ? format("'{}' {:.3g} (tolerance {:.3g}), or {:.3g} with the margin for fresh data",
                                 printable(output.name), error, output.limit, bound)
                        : format("'{}' {:.3g} (limit {:.3g})", printable(output.name), error, output.limit));
  }
  return join(parts, "; ");
}

}  // namespace kiln
