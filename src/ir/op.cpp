#include "ir/op.hpp"

#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

int quantize_program(Program& p, std::span<const int> in, DType to) {
  const DType type = p.code[static_cast<std::size_t>(in[1])].type;
  const int scaled = p.binary(BinaryFn::kDiv, p.cast(in[0], type), in[1]);
  const int zero = p.cast(in[2], type);
  if (is_float(to)) return p.cast(p.binary(BinaryFn::kAdd, scaled, zero), to);
  // Rounding comes first: an odd zero point would otherwise change which way a tie goes.
  return p.saturate(p.binary(BinaryFn::kAdd, p.unary(UnaryFn::kRound, scaled), zero), to);
}

int dequantize_program(Program& p, std::span<const int> in) {
  const DType type = p.code[static_cast<std::size_t>(in[1])].type;
  const int value = p.cast(in[0], type);
  return p.binary(BinaryFn::kMul, p.binary(BinaryFn::kSub, value, p.cast(in[2], type)), in[1]);
}

}  // namespace

#define KILN_DEFINE_CONSTRUCTOR(Name) \
  Op::Op(op::Name attributes)         \
      : kind_(OpKind::k##Name), attributes_(std::make_shared<op::Name>(std::move(attributes))) {}
KILN_FOR_EACH_OP(KILN_DEFINE_CONSTRUCTOR)
#undef KILN_DEFINE_CONSTRUCTOR

Op::Op(const Op& other) = default;
Op& Op::operator=(const Op& other) = default;
Op::~Op() = default;

std::string_view Op::name() const {
#define KILN_NAME(Name) #Name,
  static constexpr std::string_view kNames[] = {KILN_FOR_EACH_OP(KILN_NAME)};
#undef KILN_NAME
  return kNames[static_cast<std::size_t>(kind_)];
}

std::string to_string(const TensorType& type) { return std::string(to_string(type.dtype)) + to_string(type.shape); }

Window Window::plain(int spatial_rank) {
  const auto rank = static_cast<std::size_t>(std::max(spatial_rank, 0));
  return {Ints(rank, 1), Ints(rank, 1), Shape(rank), Shape(rank)};
}

bool is_elementwise(const Op& op) { return op.kind() >= OpKind::kUnary && op.kind() <= OpKind::kMap; }

Program to_program(const Op& op, std::span<const DType> operands) {
  if (const auto* map = op.as<op::Map>()) return map->program;
  Program p;
  std::vector<int> in;
  for (const DType dtype : operands) in.push_back(p.input(static_cast<int>(in.size()), dtype));
  if (const auto* unary = op.as<op::Unary>()) {
    p.cast(p.unary(unary->fn, in[0]), result_type(unary->fn, operands[0]));
  } else if (const auto* binary = op.as<op::Binary>()) {
    p.cast(p.binary(binary->fn, in[0], in[1]), result_type(binary->fn, operands[0]));
  } else if (op.is<op::Where>()) {
    p.cast(p.where(in[0], in[1], in[2]), operands[1]);
  } else if (const auto* cast = op.as<op::Cast>()) {
    p.cast(in[0], cast->to);
  } else if (op.is<op::Quantize>()) {
    quantize_program(p, in, operands[2]);
  } else if (op.is<op::Dequantize>()) {
    p.cast(dequantize_program(p, in), operands[1]);
  } else {
    fail("{} is not element-wise", op.name());
  }
  return p;
}

bool is_product(const Op& op) { return epilogue_of(op) != nullptr; }

const Program* epilogue_of(const Op& op) {
  if (const auto* conv = op.as<op::Conv>()) return &conv->epilogue;
  if (const auto* conv = op.as<op::ConvTranspose>()) return &conv->epilogue;
  if (const auto* matmul = op.as<op::MatMul>()) return &matmul->epilogue;
  return nullptr;
}

Op with_epilogue(const Op& product, Program epilogue) {
  const auto replaced = [&](auto attributes) -> Op {
    attributes.epilogue = std::move(epilogue);
    return attributes;
  };
  if (const auto* conv = product.as<op::Conv>()) return replaced(*conv);
  if (const auto* conv = product.as<op::ConvTranspose>()) return replaced(*conv);
  if (const auto* matmul = product.as<op::MatMul>()) return replaced(*matmul);
  fail("{} takes no epilogue", product.name());
}

DType accumulator_type(DType operand) {
  return is_integer(operand) && size_of(operand) == 1 ? DType::kInt32 : compute_type(operand);
}

op::Resize with_known_scales(op::Resize resize, const Bindings& symbols) {
  for (std::size_t axis = 0; axis < resize.scale_numerators.size(); ++axis) {
    const auto numerator = static_cast<float>(resize.scale_numerators[axis].evaluate(symbols));
    const auto denominator = static_cast<float>(resize.scale_denominators[axis].evaluate(symbols));
    resize.scales[axis] = numerator > 0 && denominator > 0 ? numerator / denominator : 0;
  }
  return resize;
}

bool is_leaf(const Op& op) { return op.is<op::Input>() || op.is<op::Constant>() || op.is<op::RandomState>(); }

bool is_composite(const Op& op) {
  return op.is<op::Softmax>() || op.is<op::Norm>() || op.is<op::Attention>() || op.is<op::Recurrent>();
}

bool decides_sizes(const Op& op) { return op.kind() >= OpKind::kReadDims; }

std::vector<std::shared_ptr<const Graph>> subgraphs_of(const Op& op) {
  if (const auto* branch = op.as<op::If>()) return {branch->then_branch, branch->else_branch};
  if (const auto* loop = op.as<op::Loop>()) return {loop->body};
  return {};
}

Op with_subgraphs(const Op& op, std::span<const std::shared_ptr<const Graph>> subgraphs) {
  if (const auto* branch = op.as<op::If>()) return op::If{subgraphs[0], subgraphs[1], branch->results};
  if (const auto* loop = op.as<op::Loop>()) return op::Loop{subgraphs[0], loop->carried, loop->results, loop->joined};
  return op;
}

}  // namespace kiln
