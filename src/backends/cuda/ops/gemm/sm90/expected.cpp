#include "backends/cuda/ops/gemm/sm90/expected.hpp"

#include "backends/reference/reference.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

using Columns = std::vector<std::vector<double>>;

std::vector<double> run_on_columns(const Program& program, std::span<const DType> types, const Columns& columns) {
  const Ints shape = {static_cast<std::int64_t>(columns[0].size())};
  if (shape[0] == 0) return {};
  std::vector<Tensor> operands;
  for (std::size_t i = 0; i < types.size(); ++i) operands.push_back(Tensor::from_doubles(types[i], shape, columns[i]));
  const TensorType result{program.result_type(), to_shape(shape)};
  return reference::evaluate(op::Map{program}, operands, {&result, 1})[0].to_doubles();
}

double element_of(const Tensor& tensor, std::int64_t index) {
  double value = 0;
  convert_elements(tensor.as<std::byte>() + index * size_of(tensor.dtype()), tensor.dtype(), &value, DType::kFloat64,
                   1);
  return value;
}

double term_sum(const Plan& plan, const Term& term, const Arguments& shapes, const Bindings& symbols,
                const ElementReader& read, std::int64_t row, std::int64_t channel) {
  const Ints input = evaluate(term.input_shape, symbols), &output = shapes.outputs[0].shape;
  const std::int64_t width = term.is_matrix ? input[2] : output[output.size() - 2];
  const std::int64_t height = !term.is_matrix && output.size() == 4 ? output[1] : 1;
  const std::int64_t depth = term.channels() / term.groups, first = channel / (plan.channels() / term.groups) * depth;
  const auto& [ay, ax] = term.axes;
  std::vector<DType> types;
  std::vector<Ints> strides;
  for (std::size_t i = 0; i < term.input_count; ++i) {
    types.push_back(shapes.inputs[term.first_input + i].dtype);
    strides.push_back(broadcast_strides(shapes.inputs[term.first_input + i], input));
  }
  const Ints right =
      term.weights ? Ints{} : broadcast_strides(shapes.inputs[1], {input[0], input[1], plan.channels(), depth});
  const auto weight_at = [&](std::int64_t tap, std::int64_t c) {
    if (!term.weights) {
      return read(
          1, row / width / height * right[0] + row / width % height * right[1] + channel * right[2] + c * right[3]);
    }
    return element_of(*term.weights,
                      term.weights_transposed
                          ? c * plan.channels() + channel
                          : (channel * ay.taps * ax.taps + tap) * term.weights->shape().back() + term.first_weight + c);
  };
  Columns values(term.input_count);
  std::vector<double> weights;
  double sum = 0;
  for (std::int64_t tap = 0, taps = ay.taps * ax.taps; tap < taps; ++tap) {
    const std::int64_t y =
        row / width % height * ay.stride + tap / ax.taps * ay.dilation - ay.pad_begin.evaluate(symbols);
    const std::int64_t x = row % width * ax.stride + tap % ax.taps * ax.dilation - ax.pad_begin.evaluate(symbols);
    for (std::int64_t c = 0; c < depth; ++c) {
      const double weight = weight_at(tap, c);
      if (y < 0 || y >= input[1] || x < 0 || x >= input[2]) {
        sum += weight * static_cast<double>(term.pad_value);
        continue;
      }
      weights.push_back(weight);
      for (std::size_t i = 0; i < term.input_count; ++i) {
        const Ints& by = strides[i];
        values[i].push_back(
            read(term.first_input + i, row / width / height * by[0] + y * by[1] + x * by[2] + (first + c) * by[3]));
      }
    }
  }
  if (!term.repack.empty()) values[0] = run_on_columns(term.repack, types, values);
  for (std::size_t k = 0; k < weights.size(); ++k) sum += weights[k] * values[0][k];
  return sum;
}

}  // namespace

std::vector<double> expected_elements(const Plan& plan, const Arguments& shapes, const Bindings& symbols,
                                      const ElementReader& read, const Ints& indices) {
  std::vector<DType> types;
  Columns columns;
  for (const EpilogueInput& input : plan.epilogue_inputs) {
    types.push_back(input.dtype);
    std::vector<double>& column = columns.emplace_back();
    for (const std::int64_t index : indices) {
      const std::int64_t row = index / plan.channels(), channel = index % plan.channels();
      double value = 0;
      if (input.kind == EpilogueInput::kSum) {
        for (const Term& term : std::span(plan.terms).first(plan.terms.size() + 1 - plan.problem.sum_sets)) {
          value += term_sum(plan, term, shapes, symbols, read, row, channel);
        }
      } else if (input.kind == EpilogueInput::kSecondSum) {
        value = term_sum(plan, plan.terms[1], shapes, symbols, read, row, channel);
      } else if (input.kind == EpilogueInput::kConstant || input.kind == EpilogueInput::kScalar) {
        value = element_of(*input.values, channel % input.values->size());
      } else {
        const TensorView& view = shapes.inputs[input.step_input];
        const Ints& shape = input.kind == EpilogueInput::kResidual ? view.shape : shapes.outputs[0].shape;
        value = read(input.step_input, offset_of(index, shape, broadcast_strides(view, shape)));
      }
      column.push_back(value);
    }
  }
  return run_on_columns(plan.epilogue, types, columns);
}

}  // namespace kiln::cuda::hopper
