#include "cli/classes.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kiln/data.hpp"
#include "support/files.hpp"
#include "support/format.hpp"
#include "support/table.hpp"
#include "support/text.hpp"

namespace kiln::cli {
namespace {

struct Scores {
  explicit Scores(const Tensor& tensor) : values(tensor.to_doubles()) {
    if (values.empty()) refuse("the first output is empty, so it has no classes");
    rows = tensor.shape().size() < 2 ? 1 : tensor.shape()[0];
    classes = values.size() / rows;
  }

  double at(std::size_t row, std::size_t index) const { return values[row * classes + index]; }

  std::vector<std::size_t> best(std::size_t row, std::size_t count) const {
    std::vector<std::size_t> order(classes);
    std::iota(order.begin(), order.end(), 0);
    const auto rank = [&](std::size_t index) {
      return std::pair(std::isnan(at(row, index)) ? HUGE_VAL : -at(row, index), index);
    };
    count = std::min(count, classes);
    std::ranges::partial_sort(order, order.begin() + static_cast<std::ptrdiff_t>(count), {}, rank);
    order.resize(count);
    return order;
  }

  std::vector<double> values;
  std::size_t rows = 0, classes = 0;
};

/// A blank line counts as a label only if the classes need it.
std::vector<std::string> read_labels(const std::string& path, std::size_t classes) {
  const Bytes file = Bytes::read(path);
  std::vector<std::string> labels;
  for (const std::string_view line : lines_of(file.text())) {
    if (!is_utf8_text(line)) refuse("line {} of '{}' is not UTF-8 text; save it as UTF-8", labels.size() + 1, path);
    labels.emplace_back(trimmed(line));
  }
  while (labels.size() > classes && labels.back().empty()) labels.pop_back();
  if (labels.size() != classes || labels.back().empty()) std::erase(labels, "");
  if (labels.size() != classes) {
    refuse("'{}' has {} labels, but the first output has {} classes", path, labels.size(), classes);
  }
  return labels;
}

}  // namespace

void add_top_classes(const Tensor& tensor, const std::string& labels_path, std::int64_t count, Result& result) {
  const Scores scores(tensor);
  const auto labels = labels_path.empty() ? std::vector<std::string>() : read_labels(labels_path, scores.classes);
  TableRows table{{">item", ">class", ">score", labels.empty() ? "" : "label"}};
  for (std::size_t row = 0; row < scores.rows; ++row) {
    Json best = Json::array();
    for (const std::size_t index : scores.best(row, count)) {
      const std::string label = labels.empty() ? "" : labels[index];
      table.push_back(
          {best.empty() ? format("{}", row) : "", format("{}", index), format("{:.4f}", scores.at(row, index)), label});
      best.push_back(
          {{"class", index}, {"score", scores.at(row, index)}, {"label", labels.empty() ? Json() : Json(label)}});
    }
    result.json["top_k"].push_back(best);
  }
  result.text += format_table(table);
}

void add_accuracy(const Tensor& tensor, const std::string& truth_path, Result& result) {
  const Scores scores(tensor);
  const std::vector<NamedTensor> arrays = read_arrays(truth_path);
  if (arrays.size() != 1 || static_cast<std::size_t>(arrays[0].tensor.size()) != scores.rows) {
    refuse("'{}' must hold one array, with a class number for each of the {} items", printable(truth_path),
           scores.rows);
  }
  const Ints truth = arrays[0].tensor.to_ints();
  std::size_t right = 0;
  for (std::size_t row = 0; row < scores.rows; ++row) right += std::cmp_equal(scores.best(row, 1)[0], truth[row]);
  const double accuracy = static_cast<double>(right) / static_cast<double>(scores.rows);
  result.text += format("Top-1 accuracy: {:.2f}% ({} of {})\n", 100 * accuracy, right, scores.rows);
  result.json["accuracy"] = accuracy;
}

}  // namespace kiln::cli
