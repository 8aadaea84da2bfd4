#include "readers/dataflow/network.hpp"

#include <algorithm>

#include "ir/limits.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::dataflow {

std::int64_t truncated(double value) {
  std::int64_t whole = 0;
  convert_elements(&value, DType::kFloat64, &whole, DType::kInt64, 1);
  return whole;
}

void Attribute::add_real(double value) {
  reals.push_back(value);
  integers.push_back(truncated(value));
}

void Attribute::add_integer(std::int64_t value) {
  reals.push_back(static_cast<double>(value));
  integers.push_back(value);
}

void Network::check_variable_count(std::int64_t count) {
  if (count > kMaxNodes) refuse("the model has more than {} tensors", kMaxNodes);
}

int Network::add_variable(Variable variable) {
  check_variable_count(std::ssize(variables) + 1);
  variables.push_back(std::move(variable));
  return static_cast<int>(variables.size()) - 1;
}

RuleTable::RuleTable(std::initializer_list<std::vector<Rule>> families) {
  for (const std::vector<Rule>& family : families) {
    for (const Rule& rule : family) {
      for (const std::string_view type : words(rule.types, '|')) rules_.emplace(type, rule);
    }
  }
}

const Rule* RuleTable::find(std::string_view type) const {
  const auto found = rules_.find(type);
  return found == rules_.end() ? nullptr : &found->second;
}

std::vector<std::string> RuleTable::types() const {
  std::vector<std::string> names;
  for (const auto& [type, rule] : rules_) names.emplace_back(type);
  return names;
}

std::vector<std::string_view> words(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t start = 0; start < text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    if (end > start) parts.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

}  // namespace kiln::dataflow
