#include "readers/onnx/ops/packed.hpp"

#include <algorithm>

#include "readers/onnx/ops/common.hpp"
#include "support/numeric.hpp"

namespace kiln::onnx {
namespace {

/// MatMulNBits' `accuracy_level` that allows 8-bit activations.
constexpr std::int64_t kInt8Accuracy = 4;

/// A constant is folded here, since the pass leaves alone what would grow.
Value folded_now(Builder& b, const Op& op, const std::vector<Value>& operands) {
  return operands[0].constant() ? b.fold(op, operands)[0] : b.add(op, operands);
}

Value in_rows(Builder& b, Value x, const Dim& rows) {
  return folded_now(b, op::Reshape{{rows, floor_div(product(x.shape()), rows)}}, {x});
}

/// The first `count` fields of `bits` bits in each row of bytes, as bytes.
Value unpack_fields(Builder& b, Value bytes, int bits, const Dim& count) {
  if (bytes.dtype() != DType::kUInt8) refuse("packed values must be uint8, not {}", to_string(bytes.dtype()));
  Ints shifts;
  for (std::int64_t shift = 0; shift < 8; shift += bits) shifts.push_back(shift);
  const Value amounts = b.literal(Tensor::from_ints(DType::kUInt8, {std::ssize(shifts)}, shifts));
  const Value apart = folded_now(b, op::Reshape{{bytes.dim(0), bytes.dim(1), 1}}, {bytes});
  const Value shifted = folded_now(b, op::Binary{BinaryFn::kShiftRight}, {apart, amounts});
  const Value fields = folded_now(b, op::Binary{BinaryFn::kAnd}, {shifted, scalar(b, DType::kUInt8, (1 << bits) - 1)});
  return folded_now(b, op::Slice{{0, 0}, {bytes.dim(0), count}, {1, 1}}, {in_rows(b, fields, bytes.dim(0))});
}

Value unpack_rows(Builder& b, const op::Unpack& unpack, const Dim& rows, Value codes, Value scales, Value zeros) {
  const std::int64_t blocks = ceil_div(unpack.depth, unpack.block);
  codes = in_rows(b, codes, rows);
  const Dim missing = blocks * unpack.block * unpack.bits / 8 - codes.dim(1);
  if (missing != 0 && codes.dim(1) == ceil_div(unpack.depth * unpack.bits, std::int64_t{8})) {
    codes = folded_now(b, op::Pad{PadMode::kConstant, {0, 0}, {0, missing}}, {codes, scalar(b, codes.dtype(), 0)});
  }
  std::vector<Value> operands = {codes, in_rows(b, scales, rows)};
  if (zeros) zeros = in_rows(b, zeros, rows);
  if (zeros) operands.push_back(is_float(zeros.dtype()) ? zeros : unpack_fields(b, zeros, unpack.bits, blocks));
  return b.add(unpack, operands);
}

int checked_bits(std::int64_t bits) {
  if (8 % bits != 0) refuse("{} bits are not supported", bits);
  return static_cast<int>(bits);
}

/// A matrix of integers as codes of `bits` bits from 0 up, in rows of `length`. They are folded, so a refit can do the
/// same.
Value codes_of(Builder& b, Value integers, bool transposed, int bits, int codes_in_byte, const Dim& length) {
  Builder own = b.nested();  // So that the steps between do not outlive this call.
  const auto fold = [&](const Op& op, const Values& operands) { return own.fold(op, operands)[0]; };
  const auto with = [&](BinaryFn fn, Value x, int y) {
    return fold(op::Binary{fn}, {x, scalar(own, DType::kUInt8, y)});
  };
  Value codes = own.add(integers.node().op);
  if (transposed) codes = fold(op::Transpose{{1, 0}}, {codes});
  if (codes.dtype() != DType::kUInt8) codes = fold(op::Cast{DType::kUInt8}, {codes});
  if (is_signed(integers.dtype())) codes = with(BinaryFn::kAdd, codes, 1 << (bits - 1));
  if (codes.dim(1) != length) {
    codes =
        fold(op::Pad{PadMode::kConstant, {0, 0}, {0, length - codes.dim(1)}}, {codes, scalar(own, DType::kUInt8, 0)});
  }
  if (codes_in_byte == 2) {
    const auto half = [&](int first) {
      return fold(op::Slice{{0, first}, {codes.dim(0), floor_div(length, 2)}, {1, 2}}, {codes});
    };
    codes = fold(op::Binary{BinaryFn::kOr}, {half(0), with(BinaryFn::kShiftLeft, half(1), 4)});
  }
  return b.add(codes.node().op);
}

void add_nodes_within(const GraphDef& graph, std::vector<const NodeDef*>& nodes) {
  for (const NodeDef& node : graph.nodes) {
    nodes.push_back(&node);
    for (const Attribute& attribute : node.attributes) {
      if (attribute.graph) add_nodes_within(*attribute.graph, nodes);
    }
  }
}

}  // namespace

std::set<std::string_view> names_of_weight_codes(const GraphDef& graph) {
  std::vector<const NodeDef*> nodes;
  add_nodes_within(graph, nodes);
  // The integers of a layer that computes in them are tied to the scales of its activations.
  const bool rounds_activations =
      std::ranges::any_of(nodes, [](const NodeDef* node) { return node->op == "QuantizeLinear"; });
  std::set<std::string_view> names;
  for (const NodeDef* node : nodes) {
    const auto add_inputs = [&](std::size_t codes, std::size_t zeros) {
      for (const std::size_t index : {codes, zeros}) {
        if (index < node->inputs.size()) names.insert(node->inputs[index]);
      }
    };
    if (node->op == "com.microsoft.MatMulNBits") add_inputs(1, 3);
    if (node->op == "com.microsoft.GatherBlockQuantized") add_inputs(0, 3);
    if (node->op == "DequantizeLinear" && !rounds_activations) add_inputs(0, 2);
  }
  return names;
}

Value param_without_copy(Builder& b, const std::string& name, const Tensor& data) {
  return b.add(
      op::Constant{data, std::make_shared<const Recipe>(Recipe{name, {data.dtype(), to_shape(data.shape())}})});
}

Value as_packed_weights(Builder& b, const QuantizedTensor& x, DType dtype) {
  const DType stored = x.values.dtype();
  const int bits = stored == DType::kInt4 || stored == DType::kUInt4 ? 4 : is_8bit(stored) && x.block > 0 ? 8 : 0;
  if (bits == 0 || x.block < 0 || x.block % 16 != 0 || x.values.rank() != 2 || product(x.values.shape()) == 0)
    return {};
  if (!x.values.constant() || !x.scales.constant()) return {};
  if (x.zeros && (!x.zeros.constant() || x.zeros.type() != TensorType{stored, x.scales.shape()})) return {};
  // One scale for all is the same scale for each output of a MatMul.
  if (x.block == 0 && x.scales.rank() <= 1 && product(x.scales.shape()) == 1 && x.values.dim(1) != 1) {
    const auto repeated = [&](Value one) { return one ? b.fold(op::Expand{{x.values.dim(1)}}, {one})[0] : one; };
    return as_packed_weights(b, {x.values, repeated(x.scales), repeated(x.zeros), 1, 0}, dtype);
  }
  if (x.scales.rank() != (x.block > 0 ? 2 : 1)) return {};

  // Without blocks, each position on the axis is a row, and one block.
  const bool transposed = normalize_axis(x.axis, 2) == (x.block > 0 ? 0 : 1);
  const Dim rows = x.values.dim(transposed ? 1 : 0);
  const std::int64_t depth = x.values.dim(transposed ? 0 : 1).value();
  const std::int64_t block = x.block > 0 ? x.block : round_up(depth, 32), blocks = ceil_div(depth, block);
  if (product(x.scales.shape()) != rows * blocks || block > round_up(depth, 256)) return {};
  const auto by_row = [&](Value v) {
    return v.rank() == 1 ? in_rows(b, v, rows) : transposed ? b.fold(op::Transpose{{1, 0}}, {v})[0] : v;
  };
  const std::string param = x.scales.is_weight() ? x.scales.as<op::Constant>()->recipe->param : "";
  const Value scales = param.empty() ? x.scales : param_without_copy(b, param, *x.scales.constant());
  std::vector<Value> operands = {codes_of(b, x.values, transposed, bits, 8 / bits, blocks * block), by_row(scales)};
  const Value given = x.zeros ? by_row(x.zeros) : b.literal(Tensor::zeros(stored, {rows.value(), blocks}));
  const Value zeros = codes_of(b, given, false, bits, 1, blocks);
  const Tensor& points = *zeros.constant();
  if (std::count(points.as<std::uint8_t>(), points.as<std::uint8_t>() + points.size(), 1 << (bits - 1)) ==
      points.size()) {
    b.pin(zeros);
  } else {
    operands.push_back(zeros);
  }
  const Value real = b.add(op::Unpack{bits, block, depth, dtype}, operands);
  return transposed ? transpose(b, real, {1, 0}) : real;
}

Value unpack_bytes(Builder& b, const QuantizedTensor& x, std::int64_t bits) {
  if (normalize_axis(x.axis, x.values.rank()) + 1 != x.values.rank()) {
    refuse("values that are packed into bytes must be quantised along their last axis");
  }
  Shape shape = x.values.shape();
  if (!shape.back().is_constant()) refuse("the last axis of packed values must have a fixed size");
  shape.back() = shape.back() * (8 / checked_bits(bits));
  const op::Unpack unpack{checked_bits(bits), x.block, shape.back().value(), x.scales.dtype()};
  const Dim rows = product(std::span(shape).first(shape.size() - 1));
  return reshape(b, unpack_rows(b, unpack, rows, x.values, x.scales, x.zeros), shape);
}

Value matmul_n_bits(Builder& b, const Call& c) {
  c.refuse_input(4, "g_idx");
  const op::Unpack unpack{checked_bits(c.positive("bits", 4)), c.positive("block_size"), c.positive("K"), c[0].dtype(),
                          c.integer("accuracy_level", 0) == kInt8Accuracy};
  if (unpack.block % 16 != 0) refuse("block_size must be a multiple of 16, not {}", unpack.block);
  const Value weights = unpack_rows(b, unpack, c.positive("N"), c[1], c[2], c.optional(3));
  return add_optional(b, matmul(b, c[0], transpose(b, weights, {1, 0})), c.optional(5));
}

}  // namespace kiln::onnx
