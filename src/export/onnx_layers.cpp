// Products and pools, which ONNX has only with channels first, and the element-wise work between them.
#include <algorithm>

#include "export/onnx_writer.hpp"
#include "ir/compose.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::onnx {
namespace {

Ints channels_first_order(int rank) {
  Ints perm = axis_range(0, rank);
  std::rotate(perm.begin() + 1, perm.end() - 1, perm.end());
  return perm;
}

Tensor transposed(Evaluator evaluator, const Tensor& data, const Ints& perm) {
  TensorType type{data.dtype(), {}};
  for (const std::int64_t axis : perm) type.shape.emplace_back(data.shape()[axis]);
  return evaluator(op::Transpose{perm}, {&data, 1}, {&type, 1})[0];
}

Shape both_ends(const Window& window) {
  Shape pads = window.pads_begin;
  pads.insert(pads.end(), window.pads_end.begin(), window.pads_end.end());
  return pads;
}

/// The operand of a Pad that adds `sign` times the window's padding to a channels-first tensor.
Shape pad_operand(const Window& window, std::int64_t sign) {
  Shape pads;
  for (const Shape& side : {window.pads_begin, window.pads_end}) {
    pads.insert(pads.end(), 2, 0);
    for (const Dim& pad : side) pads.push_back(pad * sign);
  }
  return pads;
}

/// Whether ONNX's own op can do a convolution's padding.
bool pads_itself(const Node& node, double fill) {
  const auto* conv = node.op.as<op::Conv>();
  const Shape pads = both_ends(conv ? conv->window : node.op.as<op::ConvTranspose>()->window);
  return std::all_of(pads.begin(), pads.end(),
                     [&](const Dim& pad) { return pad == 0 || (fill == 0 && pad.is_constant() && pad.value() > 0); });
}

double pad_value_of(const Node& product) {
  const auto* conv = product.op.as<op::Conv>();
  return conv ? static_cast<double>(conv->pad_value) : 0;
}

/// The sum of each output channel's weights.
std::vector<double> channel_totals(const Node& product) {
  const auto* matmul = product.op.as<op::MatMul>();
  const Ints weights = product.inputs[1].constant()->to_ints();
  std::vector<double> totals(static_cast<std::size_t>(product.output().dim(-1).value()));
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const bool by_column = matmul && !matmul->transpose_b;
    totals[by_column ? i % totals.size() : i / (weights.size() / totals.size())] += static_cast<double>(weights[i]);
  }
  return totals;
}

/// Whether an epilogue reads its integer sums only to turn them into floats.
bool reads_sums_as_floats(const Program& epilogue) {
  const auto is_sums = [&](int at) { return epilogue.code[at].code == Opcode::kInput && epilogue.code[at].a == 0; };
  for (const Instruction& step : epilogue.code) {
    const int operands[] = {step.a, step.b, step.c};
    const bool to_float = step.code == Opcode::kCast && step.type == DType::kFloat32;
    if (!to_float && std::any_of(operands, operands + step.operand_count(), is_sums)) return false;
  }
  return epilogue.code.size() > 1;
}

/// If all that the epilogue does with its float sums is to multiply them by a constant for each channel, takes that
/// step out and returns the constant.
std::optional<std::vector<double>> take_channel_scales(Program& epilogue, const Node& node) {
  std::vector<Instruction>& code = epilogue.code;
  const auto is_sums = [&](int at) {
    return (code[at].code == Opcode::kCast ? code[code[at].a] : code[at]).code == Opcode::kInput &&
           (code[at].code == Opcode::kCast ? code[code[at].a] : code[at]).a == 0;
  };
  std::vector<Instruction*> readers;
  for (Instruction& step : code) {
    const int operands[] = {step.a, step.b, step.c};
    const bool is_conversion = step.code == Opcode::kCast && code[step.a].code == Opcode::kInput;
    if (!is_conversion && std::any_of(operands, operands + step.operand_count(), is_sums)) readers.push_back(&step);
  }
  if (readers.size() != 1 || readers[0]->code != Opcode::kBinary || readers[0]->binary != BinaryFn::kMul) return {};
  Instruction& times = *readers[0];
  if (!is_sums(times.a) || is_sums(times.b) || code[times.b].code != Opcode::kInput) return {};
  const Value factor = node.inputs[code[times.b].a + 1];
  if (!factor.constant() || (factor.rank() > 0 && factor.dim(-1) != factor.constant()->size())) return {};
  std::vector<double> scales = factor.constant()->to_doubles();
  if (!std::all_of(scales.begin(), scales.end(), [](double scale) { return scale > 1e-30; })) return {};
  times = {Opcode::kCast, times.type, times.a};
  return scales;
}

}  // namespace

std::string GraphWriter::channels_first(const std::string& x, Shape shape, int rank) {
  if (shape.empty()) return x;
  if (std::ssize(shape) == rank) return text_.transpose(x, channels_first_order(rank));
  shape.insert(shape.begin(), static_cast<std::size_t>(rank) - shape.size(), 1);
  return text_.transpose(reshaped(x, shape), channels_first_order(rank));
}

std::string GraphWriter::channels_first(Value value, int rank) {
  const Tensor* data = value.constant();
  if (!data || value.rank() == 0) return channels_first(names_.at(value), value.shape(), rank);
  Ints shape = data->shape();
  shape.insert(shape.begin(), static_cast<std::size_t>(rank - value.rank()), 1);
  return text_.constant(transposed(evaluator_, data->reshaped(shape), channels_first_order(rank)), value.name());
}

bool GraphWriter::is_turned(Value value) const {
  return value.rank() > 2 &&
         text_.is_transposed(names_.at(value), inverse_permutation(channels_first_order(value.rank())));
}

std::string GraphWriter::channels_last(const std::string& x, int rank) {
  return text_.transpose(x, inverse_permutation(channels_first_order(rank)));
}

/// A product's second operand, which is called `name`, as ONNX wants it. A constant is rearranged in the file.
std::string GraphWriter::product_weights(const Node& node, const std::string& name) {
  const Value weights = node.inputs[1];
  if (node.op.is<op::Conv>()) {
    return weights.constant() ? channels_first(weights, weights.rank())
                              : channels_first(name, weights.shape(), weights.rank());
  }
  if (const auto* conv = node.op.as<op::ConvTranspose>()) {  // [O, kernel..., C / groups] to [C, O / groups, kernel...]
    const Dim outputs = floor_div(weights.dim(0), conv->groups);
    Shape shape(weights.shape().begin() + 1, weights.shape().end() - 1);
    const std::string grouped = reshaped(name, {conv->groups, outputs * product(shape), weights.dim(-1)});
    shape.insert(shape.begin(), {weights.dim(-1) * conv->groups, outputs});
    return reshaped(text_.transpose(grouped, {0, 2, 1}), shape);
  }
  if (!node.op.as<op::MatMul>()->transpose_b) return name;
  Ints perm = axis_range(0, weights.rank());
  std::swap(perm.back(), perm[perm.size() - 2]);
  return weights.constant() ? text_.constant(transposed(evaluator_, *weights.constant(), perm), weights.name())
                            : text_.transpose(name, perm);
}

std::string GraphWriter::product_sums(const Node& node, const std::string& x, const std::string& weights,
                                      bool on_integers, double fill) {
  if (node.op.is<op::MatMul>()) return text_.node(on_integers ? "MatMulInteger" : "MatMul", {x, weights});
  const auto* conv = node.op.as<op::Conv>();
  const auto* up = node.op.as<op::ConvTranspose>();
  const Window& window = conv ? conv->window : up->window;
  std::vector<Option> options{
      {"strides", window.strides}, {"dilations", window.dilations}, {"group", conv ? conv->groups : up->groups}};
  const bool fixed = pads_itself(node, fill);
  if (fixed) options.emplace_back("pads", static_sizes(both_ends(window)));
  if (conv) return text_.node(on_integers ? "ConvInteger" : "Conv", {x, weights}, options);
  const std::string whole = text_.node("ConvTranspose", {x, weights}, options);
  return fixed ? whole : text_.node("Pad", {whole, text_.sizes(pad_operand(window, -1))});
}

std::string GraphWriter::write_elementwise(const Node& node, const Program& program, std::vector<ProgramInput> inputs,
                                           std::size_t first, bool turned) {
  const int rank = node.output().rank();
  for (const Value operand : std::span(node.inputs).subspan(first)) {
    ProgramInput input{turned ? channels_first(operand, rank) : names_.at(operand), operand.dtype(),
                       operand.constant()};
    if (const auto known = steps_.find(operand); known != steps_.end()) {
      input.steps = known->second;
      if (turned) input.steps->real = channels_first(input.steps->real, operand.shape(), rank);
    }
    inputs.push_back(input);
  }
  const WrittenProgram result =
      program.empty() ? WrittenProgram{inputs[0].name} : write_program(text_, program, inputs);
  const auto turned_back = [&](const std::string& x) { return turned ? channels_last(x, rank) : x; };
  if (result.steps) steps_[node.output()] = {turned_back(result.steps->real), result.steps->step};
  return turned_back(result.name);
}

/// A product's channels-last input `x` as ONNX wants it. Padding that Conv itself cannot do is done here.
std::string GraphWriter::padded_input(const Node& product, const std::string& x, DType dtype, double fill) {
  if (product.op.is<op::MatMul>()) return x;
  std::string turned = channels_first(x, product.inputs[0].shape(), product.inputs[0].rank());
  const auto* conv = product.op.as<op::Conv>();
  if (!conv || pads_itself(product, fill)) return turned;
  return text_.node("Pad", {turned, text_.sizes(pad_operand(conv->window, 1)), text_.number(dtype, fill)});
}

Steps GraphWriter::steps_of(Value bytes) {
  if (const auto known = steps_.find(bytes); known != steps_.end()) return known->second;
  const std::string real = as_type(bytes, DType::kFloat32);
  const double shift = shift_of(bytes.dtype());
  return {shift == 0 ? real : text_.node("Sub", {real, text_.number(DType::kFloat32, shift)})};
}

/// An operand of an 8-bit product as ONNX wants it, in floats, and what one of its steps is then worth.
std::pair<std::string, double> GraphWriter::dequantized_operand(const Node& node, int index) {
  const Value bytes = node.inputs[index];
  const Steps x = bytes.constant() ? Steps{names_.at(bytes)} : steps_of(bytes);
  const auto arranged = [&](const std::string& name, DType dtype) {
    return index == 0 ? padded_input(node, name, dtype, pad_value_of(node) * x.step) : product_weights(node, name);
  };
  if (bytes.constant()) {
    const std::string stored = arranged(x.real, bytes.dtype());
    return {text_.node("DequantizeLinear", {stored, text_.number(DType::kFloat32, 1), text_.number(bytes.dtype(), 0)}),
            1};
  }
  const double shift = shift_of(bytes.dtype()) * x.step;
  if (shift == 0) return {text_.quantize_pair(arranged(x.real, DType::kFloat32), x.step, bytes.dtype()), x.step};
  return {arranged(text_.node("Add", {x.real, text_.number(DType::kFloat32, shift)}), DType::kFloat32), x.step};
}

/// The float sums of an 8-bit product that is no layer with weights, such as one of two activations.
std::string GraphWriter::dequantized_sums(const Node& node) {
  const auto [left, left_step] = dequantized_operand(node, 0);
  const auto [right, right_step] = dequantized_operand(node, 1);
  const std::string sums = product_sums(node, left, right, false, pad_value_of(node) * left_step);
  return text_.node("Mul", {sums, text_.number(DType::kFloat32, 1 / (left_step * right_step))});
}

/// The float sums of an 8-bit layer, through DQ nodes. Takes over the epilogue's scaling where it can.
std::string GraphWriter::quantized_sums(const Node& node, Program& epilogue) {
  const Value input = node.inputs[0];
  const auto* conv = node.op.as<op::Conv>();
  const double shift = shift_of(input.dtype());
  const Steps x = steps_of(input);
  const double fill = (pad_value_of(node) - shift) * x.step;

  const std::vector<double> scales = take_channel_scales(epilogue, node).value_or(std::vector<double>{1});
  std::vector<double> weight_steps = scales;
  for (double& each : weight_steps) each /= x.step;
  const Ints shape = scales.size() == 1 ? Ints{} : Ints{std::ssize(scales)};
  const std::string weights = text_.node("DequantizeLinear",
                                         {product_weights(node, names_.at(node.inputs[1])),
                                          text_.constant(Tensor::from_doubles(DType::kFloat32, shape, weight_steps)),
                                          text_.constant(Tensor::zeros(node.inputs[1].dtype(), shape))},
                                         {{"axis", conv ? 0 : 1}});
  const std::string operand =
      text_.quantize_pair(padded_input(node, x.real, DType::kFloat32, fill), x.step, input.dtype());
  std::string sums = product_sums(node, operand, weights, false, fill);
  if (shift == 0) return sums;

  std::vector<double> lost = channel_totals(node);
  for (std::size_t i = 0; i < lost.size(); ++i) lost[i] *= shift * scales[i % scales.size()];
  Ints along(conv ? static_cast<std::size_t>(input.rank() - 1) : 1, 1);
  along[0] = std::ssize(lost);
  return text_.node("Add", {sums, text_.constant(Tensor::from_doubles(DType::kFloat32, along, lost))});
}

std::string GraphWriter::write_product(const Node& node) {
  const Value input = node.inputs[0];
  const auto* conv = node.op.as<op::Conv>();
  const bool turned = !node.op.is<op::MatMul>(), on_bytes = is_8bit(input.dtype()), on_fp8 = is_fp8(input.dtype());
  Program epilogue = *epilogue_of(node.op);
  const bool is_layer = node.inputs[1].constant() && (conv || (!turned && node.inputs[1].rank() == 2));
  if ((on_bytes || on_fp8) && turned && !conv) refuse("ONNX has no ConvTranspose on 8-bit operands");
  if (on_fp8 || (on_bytes && reads_sums_as_floats(epilogue))) {
    const std::string sums = is_layer ? quantized_sums(node, epilogue) : dequantized_sums(node);
    for (Instruction& each : epilogue.code) {
      if (each.code == Opcode::kInput && each.a == 0) each.type = DType::kFloat32;
    }
    return write_elementwise(node, epilogue, {{sums, DType::kFloat32}}, 2, turned);
  }
  // Sums that go on in float32 may not fit 16 bits.
  const DType dtype =
      is_half(input.dtype()) && node.output().dtype() == DType::kFloat32 ? DType::kFloat32 : input.dtype();
  const double fill = pad_value_of(node);
  const std::string x = text_.cast(padded_input(node, names_.at(input), input.dtype(), fill), input.dtype(), dtype);
  const std::string weights = text_.cast(product_weights(node, names_.at(node.inputs[1])), input.dtype(), dtype);
  const std::string sums = product_sums(node, x, weights, on_bytes, fill);
  return write_elementwise(node, epilogue, {{sums, on_bytes ? DType::kInt32 : dtype}}, 2, turned);
}

std::string GraphWriter::write_pool(const Node& node, const op::Pool& pool) {
  const int rank = node.output().rank();
  std::vector<Option> options{{"kernel_shape", pool.kernel},
                              {"strides", pool.window.strides},
                              {"dilations", pool.window.dilations},
                              {"pads", static_sizes(both_ends(pool.window))}};
  if (pool.fn == PoolFn::kAverage) options.emplace_back("count_include_pad", pool.count_padding);
  const char* op = pool.fn == PoolFn::kMax ? "MaxPool" : "AveragePool";
  return channels_last(text_.node(op, {channels_first(node.inputs[0], rank)}, options), rank);
}

}  // namespace kiln::onnx
