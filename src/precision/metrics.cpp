#include "precision/metrics.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/format.hpp"

namespace kiln {
namespace {

/// The mean of `error(expected row, actual row, length)` over the rows of one output.
template <class Error>
double mean_over_rows(std::size_t output, const RunResults& expected, const RunResults& actual, const Error& error) {
  double sum = 0, rows = 0;
  for (std::size_t run = 0; run < expected.size(); ++run) {
    Ints shape = expected[run][output].shape();
    while (shape.size() > 2 && shape.back() == 1) shape.pop_back();
    const std::vector<double> e = expected[run][output].to_doubles(), a = actual[run][output].to_doubles();
    const std::size_t length = shape.empty() ? 1 : static_cast<std::size_t>(shape.back());
    for (std::size_t at = 0; at < e.size(); at += length, ++rows) sum += error(&e[at], &a[at], length);
  }
  return rows > 0 ? sum / rows : 0;
}

double cosine_distance(const double* e, const double* a, std::size_t length) {
  const auto dot = [&](const double* p, const double* q) { return std::inner_product(p, p + length, q, 0.0); };
  const double norms = std::sqrt(dot(e, e) * dot(a, a));
  return std::equal(e, e + length, a) ? 0 : norms == 0 ? 1 : 1 - dot(e, a) / norms;
}

double top1_differs(const double* e, const double* a, std::size_t length) {
  return std::max_element(e, e + length) - e != std::max_element(a, a + length) - a;
}

bool shapes_differ(std::size_t output, const RunResults& expected, const RunResults& actual) {
  return !std::equal(expected.begin(), expected.end(), actual.begin(),
                     [&](const auto& e, const auto& a) { return e[output].shape() == a[output].shape(); });
}

}  // namespace

ErrorMeter::ErrorMeter(const Graph& model, const Config& config)
    : metric_(config.metric), function_(config.metric_function) {
  if (metric_ != "l2" && metric_ != "cosine" && metric_ != "top1") {
    refuse("metric: '{}' is none of l2, cosine and top1", printable(metric_));
  }
  std::vector<std::string> names;
  for (const Port& port : model.outputs()) {
    auto limit = config.tolerance.find(port.name);
    if (limit == config.tolerance.end()) limit = config.tolerance.find("");
    Output& output =
        outputs_.emplace_back(Output{port.name, limit == config.tolerance.end() ? HUGE_VAL : limit->second});
    names.push_back(port.name);
    Value value = port.value;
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

double ErrorMeter::l2(std::size_t output, const RunResults& expected, const RunResults& actual) const {
  if (shapes_differ(output, expected, actual)) return HUGE_VAL;
  const Output& layout = outputs_[output];
  const Ints& ends = layout.part_ends;
  std::vector<double> differences(ends.size() + 1), norms(ends.size() + 1);
  for (std::size_t run = 0; run < expected.size(); ++run) {
    const std::vector<double> e = expected[run][output].to_doubles(), a = actual[run][output].to_doubles();
    const std::int64_t stride = ends.empty() ? 1 : dense_strides(expected[run][output].shape())[layout.axis];
    for (std::int64_t i = 0; i < std::ssize(e); ++i) {
      if (!std::isfinite(e[i])) continue;
      if (!std::isfinite(a[i])) return HUGE_VAL;
      const auto part =
          ends.empty() ? 0 : std::upper_bound(ends.begin(), ends.end(), i / stride % ends.back()) - ends.begin();
      differences[part] += (a[i] - e[i]) * (a[i] - e[i]);
      norms[part] += e[i] * e[i];
    }
  }
  double worst = 0;
  for (std::size_t part = 0; part < norms.size(); ++part) {
    worst = std::max(worst, std::sqrt(differences[part] / (norms[part] > 0 ? norms[part] : 1)));
  }
  return worst;
}

std::vector<double> ErrorMeter::errors(const RunResults& expected, const RunResults& actual) const {
  std::vector<double> result;
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    double error = 0;
    if (function_) {
      for (std::size_t run = 0; run < expected.size(); ++run) error += function_(expected[run][i], actual[run][i]);
      error /= static_cast<double>(expected.size());
    } else if (error = l2(i, expected, actual); metric_ != "l2" && std::isfinite(error)) {
      error = mean_over_rows(i, expected, actual, metric_ == "cosine" ? cosine_distance : top1_differs);
    }
    result.push_back(std::isnan(error) ? HUGE_VAL : error);
  }
  return result;
}

double ErrorMeter::worst_l2(const RunResults& expected, const RunResults& actual) const {
  double worst = 0;
  for (std::size_t i = 0; i < outputs_.size(); ++i) worst = std::max(worst, l2(i, expected, actual));
  return worst;
}

bool ErrorMeter::tolerates(const std::vector<double>& errors) const {
  return std::equal(errors.begin(), errors.end(), outputs_.begin(),
                    [](double error, const Output& output) { return error <= output.tolerance; });
}

std::string ErrorMeter::describe(const std::vector<double>& errors) const {
  std::vector<std::string> parts;
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    parts.push_back(format("'{}' {:.3g}", printable(outputs_[i].name), errors[i]));
    if (std::isfinite(outputs_[i].tolerance)) parts.back() += format(" (tolerance {:.3g})", outputs_[i].tolerance);
  }
  return join(parts);
}

}  // namespace kiln
