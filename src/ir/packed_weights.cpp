#include "ir/packed_weights.hpp"

#include <algorithm>

namespace kiln {

bool is_packed_weight(Value value) {
  return value.as<op::Unpack>() != nullptr && product(value.shape()) != 0 &&
         std::ranges::all_of(value.node().inputs, [](Value operand) { return operand.constant() != nullptr; });
}

Value matrix_read_by_rows(const Node& node) {
  const auto* matmul = node.op.as<op::MatMul>();
  const auto* gather = node.op.as<op::Gather>();
  const Value matrix = matmul && matmul->transpose_b ? node.inputs[1]
                       : gather && gather->axis == 0 ? node.inputs[0]
                                                     : Value();
  return matrix && matrix.rank() == 2 ? matrix : Value();
}

Value packed_weight_of(const Node& node) {
  const Value matrix = matrix_read_by_rows(node);
  return matrix && is_packed_weight(matrix) ? matrix : Value();
}

}  // namespace kiln
