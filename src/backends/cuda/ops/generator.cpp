// Sizes, addresses and the way from a template's results to memory.
#include "backends/cuda/ops/generator.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/faults.hpp"
#include "backends/skipped_rows.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

/// Constants up to this size are fetched into the L2 cache while the previous kernel still runs.
constexpr std::size_t kPrefetchBytes = 1 << 20;

struct MergedAxis {
  Dim size, stride;
};

/// The fewest axes that describe a window, innermost first.
std::vector<MergedAxis> merged_axes(const Shape& shape, const Shape& strides) {
  std::vector<MergedAxis> axes;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    if (!axes.empty() && strides[axis] == axes.back().size * axes.back().stride) {
      axes.back().size = axes.back().size * shape[axis];
    } else {
      axes.push_back({shape[axis], strides[axis]});
    }
  }
  return axes;
}

std::size_t operand_slot(std::vector<Operand>& operands, const Operand& operand) {
  for (std::size_t slot = 0; slot < operands.size(); ++slot) {
    const Operand& known = operands[slot];
    if (known.buffer == operand.buffer && known.offset == operand.offset && known.shape == operand.shape &&
        known.strides == operand.strides) {
      return slot;
    }
  }
  operands.push_back(operand);
  return operands.size() - 1;
}

/// Statements, two spaces further in.
std::string indented(std::string_view lines) {
  std::string text;
  for (const char letter : lines) {
    if (text.empty() || text.back() == '\n') text += "  ";
    text += letter;
  }
  return text;
}

}  // namespace

bool divides(std::int64_t divisor, const Dim& dim) {
  return dim.is_constant() ? dim.value() % divisor == 0 : divisor == 1 || exact_div(dim, divisor).has_value();
}

int width_dividing(const Dim& dim, int limit) {
  while (!divides(limit, dim)) limit /= 2;
  return limit;
}

int vector_limit(DType dtype) { return std::min(8, 16 / static_cast<int>(size_of(dtype))); }

int contiguous_width(const Operand& window, int limit) {
  const std::vector<MergedAxis> axes = merged_axes(window.shape, window.strides);
  if (axes.empty() || axes[0].stride != 1) return 1;
  limit = width_dividing(window.offset, width_dividing(axes[0].size, limit));
  for (std::size_t axis = 1; axis < axes.size(); ++axis) limit = width_dividing(axes[axis].stride, limit);
  return limit;
}

Operand broadcast_to(const Operand& operand, const Shape& shape) {
  Operand result{operand.buffer, operand.offset, shape, Shape(shape.size())};
  const std::size_t added = shape.size() - operand.shape.size();
  for (std::size_t axis = 0; axis < operand.shape.size(); ++axis) {
    const Dim& size = operand.shape[axis];
    if (size == 1) continue;
    // A dynamic size that is not known to be the full one may be 1 in some run.
    const bool full = size == shape[added + axis] || size.min() > 1;
    result.strides[added + axis] = full ? operand.strides[axis] : operand.strides[axis] * min(size - 1, 1);
  }
  return result;
}

Dim product_of(const Shape& shape, std::size_t first, std::size_t last) {
  return product(std::span(shape).first(std::min(last, shape.size())).subspan(first));
}

LaunchShape launch_over(std::int64_t items, std::int64_t threads) {
  return {.grid = {static_cast<unsigned>(ceil_div(items, threads)), 1, 1},
          .block = {static_cast<unsigned>(threads), 1, 1}};
}

Generator::Generator(const Node& node, const RegionJob& job)
    : region_(&job.region), lowering_(&job.lowering), device_(&job.device) {
  take_over(node);
}

void Generator::take_over(const Node& node) {
  if (std::find(step_.nodes.begin(), step_.nodes.end(), &node) == step_.nodes.end()) step_.nodes.push_back(&node);
  for (const Value value : node.outputs()) extents_.push_back(product(value.shape()));
  for (const Value value : node.inputs) extents_.push_back(product(value.shape()));
}

std::string Generator::long_size(const Dim& dim) {
  if (dim.is_constant()) return format("i64({}ull)", static_cast<std::uint64_t>(dim.value()));
  const auto slot = std::find(sizes_.begin(), sizes_.end(), dim) - sizes_.begin();
  if (slot == std::ssize(sizes_)) sizes_.push_back(dim);
  return format("sizes[{}]", slot);
}

std::string Generator::size(const Dim& dim) {
  if (dim.is_constant()) return format("({})", static_cast<int>(dim.value()));
  return format("int({})", long_size(dim));
}

std::string Generator::offset(std::string_view index, const Shape& shape, const Shape& strides) {
  if (product(shape) == 0) return "0";
  const std::vector<MergedAxis> axes = merged_axes(shape, strides);
  std::vector<std::string> terms;
  Dim below = 1;
  for (const MergedAxis& axis : axes) {
    if (axis.stride != 0) {
      std::string term = format("u32({})", index);
      if (below != 1) term += " / " + size(below);
      if (&axis != &axes.back()) term += " % " + size(axis.size);
      if (axis.stride != 1) term += " * " + size(axis.stride);
      terms.push_back(term);
    }
    below = below * axis.size;
  }
  return terms.empty() ? "0" : format("static_cast<int>({})", join(terms, " + "));
}

std::string Generator::input(const Operand& operand) {
  extents_.push_back(product(operand.buffer.shape()));
  return format("static_cast<const {}*>(inputs[{}])", device_type(operand.dtype()),
                operand_slot(step_.inputs, operand));
}

std::string Generator::output(const Operand& operand) {
  extents_.push_back(product(operand.buffer.shape()));
  return format("static_cast<{}*>(outputs[{}])", device_type(operand.dtype()), operand_slot(step_.outputs, operand));
}

std::string Generator::weights(const Tensor& constant, const TensorView& window, DType dtype) {
  const auto pack = [&constant, window, dtype, release = lowering_->release] {
    const Tensor packed = Tensor::copy_of(window);
    release(constant);
    return packed.cast(dtype);
  };
  weights_ = device_->upload(static_cast<std::size_t>(window.size()) * size_of(dtype), pack);
  return format("static_cast<const {}*>(weights)", device_type(dtype));
}

std::string Generator::own_weights(PackedWeights weights) {
  weights_ = std::move(weights);
  return "static_cast<const char*>(weights)";
}

std::string Generator::shared_weights(PackedWeights weights) {
  shares_weights_ = true;
  return own_weights(std::move(weights));
}

std::size_t Generator::input_slot(const Operand& operand) { return operand_slot(step_.inputs, operand); }

void Generator::include(std::string_view path) { preamble_ += format("#include \"{}\"\n", path); }

void Generator::define_size(std::string_view name, const Dim& dim) {
  config_.function(format("{}()", name), size(dim));
}

void Generator::define_kept_size(std::string_view name, const Dim& items) {
  const std::optional<Dim> per_token = items_per_token(items, node().output().shape(), lowering_->skipped_rows);
  if (!per_token) return define_size(name, items);
  if (!std::exchange(skips_rows_, true)) {
    config_.constant("kSkipsRows", true);
    config_.append("  const int skipped = read_skipped_rows(skipped_rows);\n");
  }
  config_.function(format("{}()", name), format("{} - skipped * {}", size(items), size(*per_token)));
}

void Generator::name_reader(std::string_view name, std::string_view reader) {
  config_.append(format("  template <class Y> DEV void {}(u32 i, Y* y) const {{ {}(i, y); }}\n", name, reader));
}

std::string Generator::reader(DType dtype, std::string_view body) {
  std::string name = format("read{}", functions_++);
  config_.append(
      format("  DEV void {}(u32 i, {}* y) const {{\n{}  }}\n", name, device_type(compute_type(dtype)), indented(body)));
  return name;
}

std::string Generator::call_program(const Program& program, const std::vector<DType>& inputs) {
  const std::string name = format("program{}", functions_++);
  preamble_ += device_function(name, program, inputs);
  std::vector<std::string> arguments = {"faults"};
  for (std::size_t index = 0; index < inputs.size(); ++index) arguments.push_back(format("x{}[j]", index));
  return format("y[j] = {}({});\n", name, join(arguments));
}

std::string Generator::round_result(const Node& producer, int width) const {
  const DType dtype = producer.output().dtype();
  if (!is_half(dtype) && !is_fp8(dtype)) return "";
  const std::string arguments = format("<{}, {}>", device_type(dtype), width);
  const std::string check =
      reports_overflow(producer, device_->config()) ? format("  note_roundings{}(faults, y);\n", arguments) : "";
  return format("{}  round_to{}(y);\n", check, arguments);
}

void Generator::follow_with(const Node& node, Follower follower) {
  take_over(node);
  follower_ = std::move(follower);
}

void Generator::define_write(DType computed, const Operand& result, int width) {
  Program identity;
  identity.input(0, computed);
  define_write(computed, std::move(identity), {}, result, width);
}

std::string Generator::store_results(const Program& program, const std::vector<DType>& inputs, const Operand& target,
                                     int width) {
  const std::string statement = call_program(program, inputs), pointer = output(target);
  return format(R"(  {{
    {0} y[{1}];
    UNROLL for (int j = 0; j < {1}; ++j) {2}    UNROLL for (int j = 0; j < {1}; j += {3}) store<{3}>({4} + {5}, y + j);
  }}
)",
                device_type(compute_type(target.dtype())), width, statement, contiguous_width(target, width), pointer,
                offset("i + j", target.shape, target.strides));
}

void Generator::define_write(DType computed, Program program, std::vector<Operand> operands, const Operand& result,
                             int width) {
  for (Operand& operand : operands) operand = broadcast_to(operand, result.shape);
  const auto convert_to = [&](DType dtype) {
    if (program.result_type() != dtype) program.cast(static_cast<int>(program.code.size()) - 1, dtype);
    return static_cast<int>(program.code.size()) - 1;
  };
  convert_to(result.dtype());
  if (reports_overflow(node(), device_->config())) program = reporting_overflow(std::move(program));
  const Program own = program;
  if (follower_) {
    const ElementwiseWork& work = follower_->work;
    std::vector<int> arguments(work.inputs.size(), convert_to(compute_type(result.dtype())));
    for (std::size_t index = 0; index < work.inputs.size(); ++index) {
      if (index == follower_->slot) continue;
      operands.push_back(broadcast_to(work.inputs[index], work.output.shape));
      arguments[index] = program.input(static_cast<int>(operands.size()), work.inputs[index].dtype());
    }
    const int last = program.call(work.program, arguments);
    if (last + 1 != std::ssize(program.code)) program.code.push_back(Instruction(program.code[last]));
    convert_to(work.output.dtype());
    if (reports_overflow(*step_.nodes[1], device_->config())) program = reporting_overflow(std::move(program));
  }

  extras_ = operands;
  std::vector<DType> types = {computed};
  std::string fields, fetches, body;
  for (const Operand& operand : operands) {
    const std::size_t index = types.size();
    fields += format(" {} x{}[{}];", device_type(compute_type(operand.dtype())), index, width);
    fetches += format("  {}(i, extras.x{});\n", read(operand, width), index);
    body += format("  const auto& x{0} = extras.x{0};\n", index);
    types.push_back(operand.dtype());
  }
  body += store_results(program, types, follower_ ? follower_->work.output : result, width);
  if (follower_ && follower_->keeps_operand) body += store_results(own, types, result, width);
  config_.append(
      format("  struct Extras{0} {{{1} }};\n  static DEV Extras{0} extras_for(Width<{0}>) {{ return {{}}; }}\n", width,
             fields));
  config_.append(format("  DEV void fetch(u32 i, Extras{}& extras) const {{\n{}  }}\n", width, indented(fetches)));
  config_.append(format("  DEV void write(u32 i, const Extras{}& extras, const {}* x0) const {{\n{}  }}\n", width,
                        device_type(computed), indented(body)));
}

bool Generator::extras_repeat(const Dim& period, const Dim& run) const {
  return std::ranges::all_of(extras_, [&](const Operand& operand) {
    Dim below = 1;
    for (const MergedAxis& axis : merged_axes(operand.shape, operand.strides)) {
      if (axis.size == 0 || (axis.stride != 0 && !exact_div(period, below * axis.size) && !exact_div(below, run)))
        return false;
      below = below * axis.size;
    }
    return true;
  });
}

void Generator::define_stage(std::string_view name, const Node* product) {
  const std::string constants = camel_case(name) + "Constants";
  if (!product) return config_.append(format("  struct {} {{}};\n", constants));
  take_over(*product);
  Program program = *epilogue_of(product->op);
  if (program.empty()) program = Program::cast(DType::kFloat32, product->output().dtype());
  if (reports_overflow(*product, device_->config())) program = reporting_overflow(std::move(program));
  std::vector<DType> types = {DType::kFloat32};
  std::string fields, fetches, body;
  for (const Value operand : std::span(product->inputs).subspan(2)) {
    const Operand by_channel{operand, 0, {product->output().dim(-1)}, {operand.constant()->size() > 1 ? 1 : 0}};
    fields += format(" {} x{}[2];", device_type(compute_type(operand.dtype())), types.size());
    fetches += format("    {}(channel, constants.x{});\n", read(by_channel, 2), types.size());
    body += format("    const auto& x{0} = constants.x{0};\n", types.size());
    types.push_back(operand.dtype());
  }
  config_.append(format("  struct {} {{{} }};\n", constants, fields));
  config_.append(
      format("  DEV void fetch_{}(u32 channel, {}& constants) const {{\n{}  }}\n", name, constants, fetches));
  config_.append(
      format("  DEV void finish_{}(const {}& constants, const f32* x0, f32* y) const {{\n{}"
             "    UNROLL for (int j = 0; j < 2; ++j) {}  }}\n",
             name, constants, body, call_program(program, types)));
}

void Generator::define_begin() {
  std::string body;
  if (weights_ && weights_->bytes <= kPrefetchBytes) body = format("  prefetch(weights, {});\n", weights_->bytes);
  for (std::size_t slot = 0; slot < step_.inputs.size(); ++slot) {
    const Tensor* constant = step_.inputs[slot].buffer.constant();
    if (constant == nullptr || step_.inputs[slot].offset != 0 || constant->bytes() > kPrefetchBytes) continue;
    body += format("  prefetch(inputs[{}], {});\n", slot, constant->bytes());
  }
  body += "  wait_for_previous_kernel();\n  release_next_kernel();\n";
  config_.append(format("  DEV void begin() const {{\n{}  }}\n", indented(body)));
}

}  // namespace kiln::cuda
