// The table of ONNX ops. To add one, write a function and a row in the file of its family.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/compose.hpp"
#include "readers/onnx/ops/call.hpp"
#include "support/format.hpp"

namespace kiln::onnx {

class OpRule {
 public:
  /// `attributes` lists, with spaces between, every attribute that the op may have. Any other is refused, so that one
  /// from a newer opset is never ignored.
  constexpr OpRule(const char* op, Value (*translate)(Builder&, const Call&), const char* attributes = "")
      : op_(op), attributes_(attributes), one_(translate) {}
  constexpr OpRule(const char* op, Items (*translate)(Builder&, const Call&), const char* attributes = "")
      : op_(op), attributes_(attributes), many_(translate) {}

  std::string_view op() const { return op_; }
  Items apply(const Call& call) const;

 private:
  const char *op_, *attributes_;
  Value (*one_)(Builder&, const Call&) = nullptr;
  Items (*many_)(Builder&, const Call&) = nullptr;
};

using Rules = std::vector<OpRule>;

Rules attention_rules();
Rules control_rules();
Rules elementwise_rules();
Rules indexing_rules();
Rules linear_attention_rules();
Rules loop_rules();
Rules microsoft_rules();
Rules group_query_attention_rules();
Rules ml_rules();
Rules norm_rules();
Rules product_rules();
Rules quantized_rules();
Rules random_rules();
Rules recurrent_rules();
Rules reduction_rules();
Rules sampling_rules();
Rules sequence_rules();
Rules shape_rules();
Rules signal_rules();
Rules tensorrt_rules();
Rules window_rules();

/// Null for an unknown op.
const OpRule* find_rule(std::string_view op);
std::vector<std::string> rule_names();

}  // namespace kiln::onnx
