// What an op's conversion sees. To add an op, add a row to the table in one of the ops_*.cpp files.
#pragma once

#include <span>
#include <vector>

#include "ir/compose.hpp"
#include "ir/limits.hpp"
#include "readers/tensorflow/flat_graph.hpp"
#include "support/format.hpp"

namespace kiln::tensorflow {

class Converter;

/// One node, with its inputs converted.
struct Call {
  Converter& converter;
  Builder& b;
  const FlatNode& node;
  const NodeDef& def;
  std::vector<Value> inputs;
  int variant = 0;                  ///< From the op's row.
  std::vector<Value> results = {};  ///< Set by an op that does not have exactly one.

  Value in(std::size_t index) const;
  /// An input that must follow from constants.
  Tensor constant(std::size_t index) const;
  Ints ints(std::size_t index) const { return constant(index).to_ints(); }
  std::int64_t integer(std::size_t index) const;
  /// An input that holds sizes. If they depend on data they are read at run time, and must be at least `min`.
  Shape dims(std::size_t index, std::int64_t min = -Dim::kUnbounded) const;
  /// The same, for exactly `count` of them.
  Shape exact_dims(std::size_t index, std::size_t count, std::int64_t min = -Dim::kUnbounded) const;
  /// Whether `data_format` puts the channels before the spatial axes.
  bool channels_first() const { return def.text("data_format").starts_with("NC"); }
  /// The node that makes an input, unless that input is fed.
  std::optional<Call> producer(std::size_t index) const;
  /// Sets `results`.
  Value several(std::vector<Value> values);
};

struct OpRule {
  std::string_view op;
  Value (*convert)(Call& call);
  int variant = 0;
  /// The names of its outputs, if it has several named ones: functions refer to outputs by name.
  std::string_view outputs = {};
};

const OpRule* find_rule(std::string_view op);
std::vector<std::string> rule_names();

std::span<const OpRule> control_rules();
std::span<const OpRule> convolution_rules();
std::span<const OpRule> elementwise_rules();
std::span<const OpRule> image_rules();
std::span<const OpRule> indexing_rules();
std::span<const OpRule> list_rules();
std::span<const OpRule> network_rules();
std::span<const OpRule> quantization_rules();
std::span<const OpRule> shape_rules();

}  // namespace kiln::tensorflow
