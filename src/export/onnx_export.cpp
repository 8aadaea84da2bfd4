#include "export/onnx_export.hpp"

#include <algorithm>
#include <bit>

#include "export/onnx_lowering.hpp"
#include "export/onnx_writer.hpp"
#include "ir/compose.hpp"
#include "readers/onnx/tensors.hpp"
#include "support/format.hpp"

namespace kiln {
namespace onnx {
namespace {

template <class Enum>
const char* spelled(Enum value, std::initializer_list<const char*> names) {
  return names.begin()[static_cast<int>(value)];
}

Option reduction_of(ScatterFn fn) { return {"reduction", spelled(fn, {"none", "add", "mul", "min", "max"})}; }

}  // namespace

Tensors GraphWriter::operands(const Node& node) const {
  Tensors names;
  for (const Value input : node.inputs) names.push_back(names_.at(input));
  return names;
}

std::string GraphWriter::reshaped(const std::string& x, const Shape& shape) {
  return text_.node("Reshape", {x, text_.sizes(shape)}, {{"allowzero", 1}});
}

std::string GraphWriter::write_resize(const Node& node, const op::Resize& resize) {
  const Value x = node.inputs[0];
  const int rank = x.rank();
  // Runtimes interpolate only the last axes.
  const bool turn = rank > 2 && resize.shape.back() == x.dim(-1) && resize.shape[1] != x.dim(1) && resize.roi.empty();
  Shape shape = resize.shape;
  std::vector<double> scales = resize.scales;
  bool by_scales = false;
  for (int axis = 0; axis < rank; ++axis) {
    const Dim& in = x.dim(axis);
    const bool implied = scales[axis] == 0 ||
                         (in.is_constant() && shape[axis].is_constant() &&
                          scales[axis] * static_cast<double>(in.value()) == static_cast<double>(shape[axis].value()));
    by_scales = by_scales || !implied;
    if (!implied && in.is_constant() &&
        shape[axis] != static_cast<std::int64_t>(static_cast<float>(scales[axis]) * static_cast<float>(in.value()))) {
      refuse("its size does not follow from its scale, as ONNX needs");
    }
    if (scales[axis] == 0 && shape[axis] == in) scales[axis] = 1;
  }
  if (by_scales && std::count(scales.begin(), scales.end(), 0) > 0)
    refuse("it mixes sizes and scales, which ONNX cannot");
  if (turn) {
    std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
    std::rotate(scales.begin() + 1, scales.end() - 1, scales.end());
  }
  const auto floats = [&](const std::vector<double>& values) {
    return values.empty() ? "" : text_.constant(Tensor::from_doubles(DType::kFloat32, {std::ssize(values)}, values));
  };
  const auto float_sizes = [&](Shape sizes) {
    if (turn) std::rotate(sizes.begin() + 1, sizes.end() - 1, sizes.end());
    return text_.cast(text_.sizes(sizes), DType::kInt64, DType::kFloat32);
  };
  Tensors inputs{turn ? channels_first(x, rank) : names_.at(x), floats(resize.roi), by_scales ? floats(scales) : ""};
  if (!resize.scale_numerators.empty()) {
    inputs[2] = text_.node("Div", {float_sizes(resize.scale_numerators), float_sizes(resize.scale_denominators)});
  } else if (!by_scales) {
    inputs.push_back(text_.sizes(shape));
  }
  // TensorFlow's rule floors a position that lies half a pixel further on.
  const bool shifted = resize.coordinates == ResizeCoordinates::kTfHalfPixelForNearest;
  if (shifted && resize.rounding != NearestRounding::kFloor) refuse("ONNX no longer has its coordinate mode");
  const std::string y =
      text_.node("Resize", inputs,
                 {{"mode", spelled(resize.interpolation, {"nearest", "linear", "cubic"})},
                  {"coordinate_transformation_mode",
                   spelled(resize.coordinates, {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                                                "align_corners", "asymmetric", "half_pixel", "tf_crop_and_resize"})},
                  {"nearest_mode",
                   shifted ? "round_prefer_ceil"
                           : spelled(resize.rounding, {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})},
                  {"exclude_outside", resize.exclude_outside},
                  {"antialias", resize.antialias},
                  Option::real("cubic_coeff_a", resize.cubic_a),
                  Option::real("extrapolation_value", resize.extrapolation)});
  return turn ? channels_last(y, rank) : y;
}

std::string GraphWriter::write_random(const Node& node, const op::Random& random) {
  const std::string like = text_.node("Expand", {text_.number(random.type.dtype, 0), text_.sizes(random.type.shape)});
  const op::RandomState& state = *node.inputs[0].as<op::RandomState>();
  std::vector<Option> options;
  if (state.repeatable) options.push_back(Option::real("seed", std::bit_cast<double>(state.stream)));
  return text_.node(spelled(random.distribution, {"RandomUniformLike", "RandomNormalLike"}), {like}, options);
}

std::string GraphWriter::write_movement(const Node& node) {
  const DType dtype = node.output().dtype();
  Tensors in = operands(node);
  if (!is_fp8(dtype) || node.op.is<op::Reshape>() || node.op.is<op::Transpose>()) return write_movement(node, in);
  // ONNX's other ops take no 8-bit floats. Float32 holds each of those exactly.
  for (std::size_t i = 0; i < in.size(); ++i) {
    if (node.inputs[i].dtype() == dtype) in[i] = text_.cast(in[i], dtype, DType::kFloat32);
  }
  return text_.cast(write_movement(node, in), DType::kFloat32, dtype);
}

std::string GraphWriter::write_movement(const Node& node, const Tensors& in) {
  const Op& op = node.op;
  if (const auto* a = op.as<op::Reshape>()) return reshaped(in[0], a->shape);
  if (const auto* a = op.as<op::Transpose>()) return text_.transpose(in[0], a->perm);
  if (const auto* a = op.as<op::Expand>()) return text_.node("Expand", {in[0], text_.sizes(a->shape)});
  if (const auto* a = op.as<op::Concat>()) {
    if (is_fp8(node.output().dtype()) || !is_turned(node.inputs[0]))
      return text_.node("Concat", in, {{"axis", a->axis}});
    const int rank = node.output().rank(), axis = a->axis == rank - 1 ? 1 : a->axis == 0 ? 0 : a->axis + 1;
    Tensors parts;
    for (const Value part : node.inputs) parts.push_back(channels_first(part, rank));
    return channels_last(text_.node("Concat", parts, {{"axis", axis}}), rank);
  }
  if (const auto* a = op.as<op::Slice>()) {
    Shape starts, ends;
    for (std::size_t i = 0; i < a->steps.size(); ++i) {
      // Counted from the end, a backward slice can stop before element 0.
      const Dim origin = a->steps[i] > 0 ? 0 : node.inputs[0].shape()[i];
      starts.push_back(a->starts[i] - origin);
      ends.push_back(starts.back() + a->sizes[i] * a->steps[i]);
    }
    return text_.node("Slice", {in[0], text_.sizes(starts), text_.sizes(ends),
                                text_.list(axis_range(0, std::ssize(starts))), text_.list(a->steps)});
  }
  if (const auto* a = op.as<op::Pad>()) {
    Shape pads = a->begin;
    pads.insert(pads.end(), a->end.begin(), a->end.end());
    return text_.node("Pad", {in[0], text_.sizes(pads), reshaped(in[1], {})},
                      {{"mode", spelled(a->mode, {"constant", "edge", "reflect", "", "wrap"})}});
  }
  if (const auto* a = op.as<op::Gather>()) return text_.node("Gather", in, {{"axis", a->axis}});
  if (const auto* a = op.as<op::GatherElements>()) return text_.node("GatherElements", in, {{"axis", a->axis}});
  if (const auto* a = op.as<op::ScatterElements>())
    return text_.node("ScatterElements", in, {{"axis", a->axis}, reduction_of(a->fn)});
  const std::string indices = as_type(node.inputs[1], DType::kInt64);
  if (const auto* a = op.as<op::GatherND>())
    return text_.node("GatherND", {in[0], indices}, {{"batch_dims", a->batch_dims}});
  return text_.node("ScatterND", {in[0], indices, in[2]}, {reduction_of(op.as<op::ScatterND>()->fn)});
}

Tensors GraphWriter::write_control(const Node& node) {
  Tensors in = operands(node), results;
  for (std::size_t i = 0; i < node.results.size(); ++i) results.push_back(text_.unique(node.results[i].name));
  const auto subgraph = [&](const char* name, const Graph& graph, std::ptrdiff_t first_captured) {
    const Tensors captured(in.begin() + first_captured, in.end());
    return Option::graph(name, GraphWriter(graph, text_.nested(), evaluator_).write(false, captured));
  };
  if (const auto* a = node.op.as<op::If>()) {
    text_.add("If", {in[0]}, results,
              {subgraph("then_branch", *a->then_branch, 1), subgraph("else_branch", *a->else_branch, 1)});
  } else {
    const op::Loop& loop = *node.op.as<op::Loop>();
    text_.add("Loop", {in.begin(), in.begin() + 2 + loop.carried}, results,
              {subgraph("body", *loop.body, 2 + loop.carried)});
  }
  return results;
}

Tensors GraphWriter::write_node(const Node& node) {
  const Op& op = node.op;
  const Tensors in = operands(node);
  if (const auto* a = op.as<op::Constant>()) return {text_.constant(a->data, node.output().name())};
  if (const auto* a = op.as<op::Dims>())
    return {text_.cast(reshaped(text_.sizes(a->values), to_shape(a->shape)), DType::kInt64, a->dtype)};
  if (const auto* a = op.as<op::Iota>()) {
    return {text_.node("Range", {text_.number(DType::kInt64, 0), reshaped(text_.sizes({a->count}), {}),
                                 text_.number(DType::kInt64, 1)})};
  }
  if (op.is<op::RandomState>()) return {""};
  if (const auto* a = op.as<op::Random>()) return {write_random(node, *a)};
  if (const auto* a = op.as<op::BitCast>()) return {text_.node("BitCast", in, {{"to", element_type_code(a->to)}})};
  if (const auto* a = op.as<op::Unpack>()) return {write_unpack(node, *a)};
  if (is_elementwise(op)) {
    const bool turned = std::ranges::any_of(
        node.inputs, [&](Value input) { return input.rank() == node.output().rank() && is_turned(input); });
    return {write_elementwise(node, to_program(op, dtypes_of(node.inputs)), {}, 0, turned)};
  }
  if (is_product(op)) return {write_product(node)};
  if (op.is<op::If>() || op.is<op::Loop>()) return write_control(node);
  if (op.is<op::Opaque>()) refuse("a custom or fallback op cannot be exported");
  if (const auto* a = op.as<op::ReadDims>()) {
    const std::string sizes = reshaped(as_type(node.inputs[0], DType::kInt64), {std::ssize(a->symbols)});
    for (std::int64_t i = 0; i < std::ssize(a->symbols); ++i)
      text_.define_size(a->symbols[i], text_.node("Gather", {sizes, text_.list({i})}));
    return {};
  }

  const Value x = node.inputs[0];
  if (op.kind() >= OpKind::kReshape && op.kind() <= OpKind::kScatterND) return {write_movement(node)};
  if (const auto* a = op.as<op::Pool>()) return {write_pool(node, *a)};
  if (const auto* a = op.as<op::Resize>()) return {write_resize(node, *a)};
  if (const auto* a = op.as<op::Reduce>()) {
    const DType wide = compute_type(x.dtype());
    const std::string y =
        text_.node(format("Reduce{}", to_string(a->fn)).c_str(), {as_type(x, wide), text_.list(a->axes)});
    return {text_.cast(y, wide, x.dtype())};
  }
  if (const auto* a = op.as<op::ArgReduce>()) {
    return {text_.node(a->largest ? "ArgMax" : "ArgMin", in, {{"axis", a->axis}, {"select_last_index", a->last}})};
  }
  if (const auto* a = op.as<op::Cumulate>(); a && a->fn == ReduceFn::kSum) {
    return {text_.node("CumSum", {in[0], text_.number(DType::kInt64, a->axis)},
                       {{"exclusive", a->exclusive}, {"reverse", a->reverse}})};
  }
  if (const auto* a = op.as<op::TopK>()) {
    const Tensors results{text_.unique("values"), text_.unique("indices")};
    text_.add("TopK", {in[0], text_.sizes({a->k})}, results, {{"axis", a->axis}, {"largest", a->largest}});
    return results;
  }
  if (const auto* a = op.as<op::Softmax>())
    return {text_.node(a->log ? "LogSoftmax" : "Softmax", in, {{"axis", a->axis}})};
  if (const auto* a = op.as<op::Norm>()) {
    Tensors inputs;
    for (const Value input : node.inputs) inputs.push_back(as_type(input, x.dtype()));
    return {text_.node("LayerNormalization", inputs, {Option::real("epsilon", a->epsilon)})};
  }
  if (const auto* a = op.as<op::GridSample>()) {
    const std::string y = text_.node("GridSample", {channels_first(x, x.rank()), as_type(node.inputs[1], x.dtype())},
                                     {{"mode", spelled(a->interpolation, {"nearest", "linear", "cubic"})},
                                      {"padding_mode", spelled(a->padding, {"zeros", "border", "reflection"})},
                                      {"align_corners", a->align_corners}});
    return {channels_last(y, x.rank())};
  }
  if (const auto* a = op.as<op::RoiAlign>()) {
    const std::string y = text_.node(
        "RoiAlign", {channels_first(x, 4), as_type(node.inputs[1], x.dtype()), as_type(node.inputs[2], DType::kInt64)},
        {{"mode", spelled(a->fn, {"max", "avg"})},
         {"output_height", a->height},
         {"output_width", a->width},
         {"sampling_ratio", a->sampling_ratio},
         Option::real("spatial_scale", a->spatial_scale),
         {"coordinate_transformation_mode", a->half_pixel ? "half_pixel" : "output_half_pixel"}});
    return {channels_last(y, 4)};
  }
  if (op.is<op::NonZero>()) return {text_.node("NonZero", in)};
  if (const auto* a = op.as<op::NonMaxSuppression>()) {
    Tensors inputs;
    for (const Value input : node.inputs)
      inputs.push_back(as_type(input, inputs.size() == 2 ? DType::kInt64 : DType::kFloat32));
    return {text_.node("NonMaxSuppression", inputs, {{"center_point_box", a->center_boxes}})};
  }
  refuse("{} has no form in ONNX opset 21", to_string(op));
}

/// Writes a node that only moves or picks 8-bit elements once more, on their dequantised form.
void GraphWriter::move_steps(const Node& node) {
  const auto* pool = node.op.as<op::Pool>();
  const auto* resize = node.op.as<op::Resize>();
  const bool picks = (pool && pool->fn == PoolFn::kMax) ||
                     (resize && resize->interpolation == Interpolation::kNearest && resize->roi.empty());
  if (!picks && (node.op.kind() < OpKind::kReshape || node.op.kind() > OpKind::kConcat)) return;
  for (const Value input : node.inputs) {
    if (!steps_.contains(input) || steps_.at(input).step != steps_.at(node.inputs[0]).step) return;
  }
  const Tensors stored = operands(node);
  for (const Value input : node.inputs) names_[input] = steps_.at(input).real;
  const Steps moved{picks ? write_node(node)[0] : write_movement(node, operands(node)), steps_.at(node.inputs[0]).step};
  steps_[node.output()] = moved;
  for (std::size_t i = 0; i < stored.size(); ++i) names_[node.inputs[i]] = stored[i];
}

std::string GraphWriter::write(bool is_main, const Tensors& captured, const std::map<std::string, Shape>& absent_axes) {
  std::vector<NamedType> inputs, outputs;
  const std::size_t own = graph_.inputs().size() - captured.size();
  for (std::size_t i = 0; i < graph_.inputs().size(); ++i) {
    const Port& port = graph_.inputs()[i];
    if (i < own) inputs.push_back({text_.unique(port.name), port.value.type()});
    names_[port.value] = i < own ? inputs.back().name : captured[i - own];
  }
  for (const Port& port : graph_.outputs()) {
    const bool is_input = is_main && port.value.as<op::Input>() && names_.at(port.value) == port.name;
    outputs.push_back({is_input ? port.name : text_.unique(port.name), port.value.type()});
  }
  for (const Port& port : graph_.inputs()) text_.learn_sizes(names_.at(port.value), port.value.shape());
  for (const Node* node : graph_.nodes()) {
    if (node->op.is<op::Input>()) continue;
    text_.set_label(node->sources.empty() ? std::string(node->op.name()) : node->sources[0].name);
    const Tensors results = with_context([&] { return node->describe(); }, [&] { return write_node(*node); });
    move_steps(*node);
    for (const Value value : node->outputs()) {
      names_[value] = results[value.index()];
      text_.learn_sizes(results[value.index()], value.shape());
    }
  }
  const std::string zero = write_guards(is_main);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    std::string name = names_.at(graph_.outputs()[i].value);
    if (!zero.empty() && name != outputs[i].name) {
      name = text_.node("Reshape", {name, text_.node("Add", {text_.node("Shape", {name}), zero})}, {{"allowzero", 1}});
    }
    if (const auto absent = absent_axes.find(graph_.outputs()[i].name); absent != absent_axes.end()) {
      const std::string stays = text_.node("Equal", {text_.sizes(absent->second), text_.list({0})});
      const std::string shape = text_.node("Compress", {text_.node("Shape", {name}), stays});
      text_.add("Reshape", {name, shape}, {outputs[i].name}, {{"allowzero", 1}});
      outputs[i].has_fixed_rank = false;
    } else if (name != outputs[i].name) {
      text_.add("Identity", {name}, {outputs[i].name});
    }
  }
  return text_.finish(inputs, outputs);
}

/// The oldest that can say what the graph does, since fewer runtimes know the newer ones.
int opset_for(const Graph& graph) {
  int opset = 21;
  for (const Node* node : graph.nodes()) {
    for (const auto& inner : subgraphs_of(node->op)) opset = std::max(opset, opset_for(*inner));
    if (node->op.is<op::BitCast>()) opset = 26;
    std::vector<DType> types = dtypes_of(node->outputs());
    const auto* map = node->op.as<op::Map>();
    if (const Program* program = map ? &map->program : epilogue_of(node->op)) {
      for (const Instruction& step : program->code) types.push_back(step.type);
    }
    for (const DType type : types) {
      if (type == DType::kBFloat16) opset = std::max(opset, node->op.is<op::TopK>() ? 24 : 22);
      if (type == DType::kFloat4E2M1FN) opset = std::max(opset, 23);
      // Before 24, an infinity cast to these types became NaN rather than the largest value.
      if (type == DType::kFloat8E4M3FNUZ || type == DType::kFloat8E5M2FNUZ) opset = std::max(opset, 24);
    }
  }
  return opset;
}

}  // namespace onnx

std::string to_onnx(const Graph& graph, Evaluator evaluator, const std::map<std::string, Shape>& absent_axes,
                    const std::map<std::string, std::string>& metadata) {
  const Graph lowered = onnx::lower_for_onnx(graph, evaluator);
  return onnx::encode_model(onnx::GraphWriter(lowered, {}, evaluator).write(true, {}, absent_axes),
                            onnx::opset_for(lowered), metadata);
}

}  // namespace kiln
