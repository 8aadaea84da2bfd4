#include "readers/onnx/ops/packed.hpp"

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

/// The rows of a matrix of integers, each plus `offset`, as `row_bytes` of codes.
Tensor codes_of(const Tensor& integers, int offset, int bits, std::int64_t row_bytes) {
  const std::int64_t rows = integers.shape()[0], depth = integers.shape()[1];
  Tensor codes = Tensor::zeros(DType::kUInt8, {rows, row_bytes});
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::uint8_t* from = integers.as<std::uint8_t>() + row * depth;
    std::uint8_t* to = codes.as<std::uint8_t>() + row * row_bytes;
    for (std::int64_t k = 0; k < depth; ++k) {
      to[k * bits / 8] |= ((from[k] + offset) & ((1 << bits) - 1)) << (k * bits % 8);
    }
  }
  return codes;
}

}  // namespace

Value as_packed_weights(Builder& b, const QuantizedTensor& x, DType dtype) {
  const DType stored = x.values.dtype();
  const int bits = stored == DType::kInt4 || stored == DType::kUInt4 ? 4 : is_8bit(stored) && x.block > 0 ? 8 : 0;
  if (bits == 0 || x.block < 0 || x.block % 16 != 0 || x.values.rank() != 2 || product(x.values.shape()) == 0)
    return {};
  if (!x.values.constant() || !x.scales.constant() || x.scales.rank() != (x.block > 0 ? 2 : 1)) return {};
  if (x.zeros && (!x.zeros.constant() || x.zeros.type() != TensorType{stored, x.scales.shape()})) return {};

  // Without blocks, each position on the axis is a row, and one block.
  const bool transposed = normalize_axis(x.axis, 2) == (x.block > 0 ? 0 : 1);
  const Dim rows = x.values.dim(transposed ? 1 : 0);
  const std::int64_t depth = x.values.dim(transposed ? 0 : 1).value();
  const std::int64_t block = x.block > 0 ? x.block : round_up(depth, 32), blocks = ceil_div(depth, block);
  if (product(x.scales.shape()) != rows * blocks || block > round_up(depth, 256)) return {};
  const auto by_row = [&](Value v) {
    return v.rank() == 1 ? in_rows(b, v, rows) : transposed ? b.fold(op::Transpose{{1, 0}}, {v})[0] : v;
  };
  const int middle = 1 << (bits - 1), offset = is_signed(stored) ? middle : 0;
  const Tensor codes = codes_of(*by_row(x.values).constant(), offset, bits, blocks * block * bits / 8);
  const Tensor given = x.zeros ? *by_row(x.zeros).constant() : Tensor::zeros(stored, {rows.value(), blocks});
  const Tensor zeros = codes_of(given, offset, 8, blocks);
  std::vector<Value> operands = {b.literal(codes), by_row(x.scales)};
  if (std::count(zeros.as<std::uint8_t>(), zeros.as<std::uint8_t>() + zeros.size(), middle) != zeros.size()) {
    operands.push_back(b.literal(zeros));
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
