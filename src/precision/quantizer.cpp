#include "precision/quantizer.hpp"

#include <algorithm>
#include <cmath>

#include "support/numeric.hpp"

namespace kiln {
namespace {

/// One number for each input channel, shaped to broadcast over the layer's weights.
Value along_input_channels(Builder& b, const Node& layer, const std::vector<double>& numbers) {
  const Value weights = layer.inputs[1];
  Ints shape(weights.shape().size(), 1);
  const auto* conv = layer.op.as<op::Conv>();
  if (!conv || conv->groups == 1) {
    shape[output_axis(layer) == 0 ? shape.size() - 1 : 0] = std::ssize(numbers);
    return b.literal(Tensor::from_doubles(DType::kFloat32, shape, numbers));
  }
  shape.front() = weights.dim(0).value();
  shape.back() = weights.dim(-1).value();
  std::vector<double> spread;
  for (std::int64_t output = 0; output < shape.front(); ++output) {
    const auto first = numbers.begin() + output / (shape.front() / conv->groups) * shape.back();
    spread.insert(spread.end(), first, first + shape.back());
  }
  return b.literal(Tensor::from_doubles(DType::kFloat32, shape, spread));
}

/// The steps that make the type's highest number of each of these largest magnitudes.
Value steps_for(Builder& b, DType type, Value peaks) {
  const Value steps = fold_binary(b, BinaryFn::kMul, peaks, float_literal(b, {1 / highest_of(type)}));
  return fold_binary(b, BinaryFn::kMax, steps, float_literal(b, {1e-20}));
}

class QuantizingRewrite {
 public:
  QuantizingRewrite(Quantizer& quantizer, const QuantizationPlan& plan, const TensorRanges& ranges,
                    const QuantizerOptions& options)
      : quantizer_(quantizer), plan_(plan), ranges_(ranges), corrects_(options.bias_correction) {
    for (const TensorGroup& group : plan.groups) {
      encodings_.push_back(plan.is_fp8 ? encode_group_as_fp8(group, ranges)
                                       : encode_group(group, ranges, options.equalization,
                                                      quantizer.factors(group, ranges, options.equalization)));
    }
    for (const Node* layer : plan.layers) layers_[layer] = {};
  }

  Replacement operator()(Rewriter& rewriter, const Node& node) {
    if (node.results.empty()) return {};
    Builder& b = rewriter.builder();
    Replacement results;
    if (const auto found = layers_.find(&node); found == layers_.end()) {
      results = node.op.is<op::Input>() ? Replacement{rewriter[node.output()]}
                                        : b.add_multi(node.op, rewriter.operands(node));
    } else if (found->second) {
      results = {found->second};
    } else if (!is_weighted_layer(node)) {
      results = {quantized_product(b, node)};
    } else if (const Value result = quantized_layer(rewriter, node); bias_of(rewriter.graph(), node)) {
      layers_[rewriter.graph().only_user(node.output())] = result;
      return {};
    } else {
      results = {result};
    }
    for (const Value old : node.outputs()) {
      if (plan_.group_of[old.id()] >= 0) store(b, old, results[old.index()]);
    }
    return results;
  }

 private:
  const GroupEncoding& encoding_for(Value old) const { return encodings_[plan_.group_of[old.id()]]; }

  /// Makes the 8-bit form of `old`, and sets `floats` to what its float readers are to see.
  void store(Builder& b, Value old, Value& floats) {
    const Encoding& encoding = encoding_for(old).encoding;
    b.set_sources({});
    if (plan_.from_stored[old.id()]) {
      std::vector<Value> operands;
      for (const Value input : old.node().inputs) operands.push_back(stored_.at(input));
      b.set_sources(old.node().sources);
      stored_[old] = b.add(old.node().op, operands);
      b.set_sources({});
    } else {
      stored_[old] = quantized(b, floats, encoding);
    }
    if (plan_.only_stored[old.id()]) floats = dequantized(b, stored_[old], encoding);
  }

  Value quantized_product(Builder& b, const Node& node) {
    std::vector<Value> operands;
    Value scale = float_literal(b, {1});
    for (const Value old : node.inputs) {
      const Quantizer::Weights* weights = old.constant() ? &quantizer_.matrices(node) : nullptr;
      operands.push_back(weights ? b.add(weights->values) : stored_.at(old));
      scale = fold_binary(b, BinaryFn::kMul, scale,
                          weights ? b.add(weights->scales) : float_literal(b, {encoding_for(old).step}));
    }
    return rescaled(b, b.add(node.op, operands), scale, {});
  }

  Value quantized_layer(Rewriter& rewriter, const Node& node) {
    Builder& b = rewriter.builder();
    const GroupEncoding& input = encoding_for(node.inputs[0]);
    const auto known = ranges_.find(node.inputs[0]);
    const Quantizer::Weights& weights = quantizer_.weights(
        node, input.factors, known == ranges_.end() ? std::vector<ChannelStatistics>{} : known->second.channels);
    const Value values = b.add(weights.values);
    const Value scale = fold_binary(b, BinaryFn::kMul, b.add(weights.scales), float_literal(b, {input.step}));
    Value offset = bias_of(rewriter.graph(), node);
    if (offset) {
      offset = fold_reshape(b, copy_constant(b, offset), {product(offset.shape())});
      rewriter.absorb(*rewriter.graph().only_user(node.output()));
    }
    if (corrects_ && weights.mean_error) {
      offset = offset ? fold_binary(b, BinaryFn::kAdd, offset, b.add(*weights.mean_error)) : b.add(*weights.mean_error);
    }
    offset = without_zero_point(b, node, values, input.encoding.zero, scale, offset);
    return rescaled(b, stored_sums(b, node, stored_.at(node.inputs[0]), input.encoding.zero, values), scale, offset);
  }

  Quantizer& quantizer_;
  const QuantizationPlan& plan_;
  const TensorRanges& ranges_;
  bool corrects_;
  std::vector<GroupEncoding> encodings_;
  std::unordered_map<Value, Value> stored_;
  /// The layers to be made, and the results of the bias Adds that they took over.
  std::unordered_map<const Node*, Value> layers_;
};

}  // namespace

const Quantizer::Weights& Quantizer::weights(const Node& layer, const std::vector<double>& factors,
                                             const std::vector<ChannelStatistics>& channels) {
  if (const auto known = weights_.find({layer.position, factors}); known != weights_.end()) return known->second;
  Builder b(evaluator_);
  const auto fold = [&](const Op& op, const std::vector<Value>& operands) { return b.fold(op, operands)[0]; };
  const op::Binary times{BinaryFn::kMul};
  Value real = copy_constant(b, layer.inputs[1]);
  if (!factors.empty()) real = fold(times, {real, along_input_channels(b, layer, factors)});
  const Value scales =
      steps_for(b, weight_type_, per_output_channel(b, ReduceFn::kMax, layer, fold(op::Unary{UnaryFn::kAbs}, {real})));
  Shape along(real.shape().size(), 1);
  along[output_axis(layer)] = scales.dim(0);
  const Value step = fold_reshape(b, scales, along), zero = scalar(b, weight_type_, 0);
  const Value values = fold(op::Quantize{}, {real, step, zero});
  Weights result{*values.as<op::Constant>(), *scales.as<op::Constant>(), std::nullopt};
  if (!channels.empty()) {
    std::vector<double> scaled;
    for (std::size_t c = 0; c < channels.size(); ++c)
      scaled.push_back(channels[c].mean / (factors.empty() ? 1 : factors[c]));
    const Value lost = fold(op::Binary{BinaryFn::kSub}, {real, fold(op::Dequantize{}, {values, step, zero})});
    const Value error = fold(times, {lost, along_input_channels(b, layer, scaled)});
    // The means belong to the old weights' activations, so a refit replays the correction as zeros.
    result.mean_error = {*per_output_channel(b, ReduceFn::kSum, layer, error).constant(),
                         fold(times, {scales, float_literal(b, {0})}).as<op::Constant>()->recipe};
  }
  return weights_[{layer.position, factors}] = std::move(result);
}

const Quantizer::Weights& Quantizer::matrices(const Node& product) {
  if (const auto known = weights_.find({product.position, {}}); known != weights_.end()) return known->second;
  Builder b(evaluator_);
  const bool is_left = product.inputs[0].constant() != nullptr;
  const bool is_transposed = !is_left && product.op.as<op::MatMul>()->transpose_b;
  const Value real = copy_constant(b, product.inputs[is_left ? 0 : 1]);
  const int depth_axis = real.rank() - (is_left || is_transposed ? 1 : 2);
  Shape shape = real.shape();
  shape[depth_axis] = 1;
  const Value magnitudes = b.fold(op::Unary{UnaryFn::kAbs}, {real})[0];
  const Value peaks = b.fold(op::Reduce{ReduceFn::kMax, {depth_axis}}, {magnitudes})[0];
  const Value steps = fold_reshape(b, steps_for(b, weight_type_, peaks), shape);
  const Value values = b.fold(op::Quantize{}, {real, steps, scalar(b, weight_type_, 0)})[0];
  if (is_transposed) std::iter_swap(shape.end() - 2, shape.end() - 1);
  return weights_[{product.position, {}}] = {*values.as<op::Constant>(),
                                             *fold_reshape(b, steps, shape).as<op::Constant>(), std::nullopt};
}

const std::vector<double>& Quantizer::factors(const TensorGroup& group, const TensorRanges& ranges, Equalization mode) {
  std::vector<std::size_t> key(1, static_cast<std::size_t>(mode));
  for (const Value member : group.members) key.push_back(member.id());
  for (const Node* layer : group.layers) key.push_back(layer->output().id());
  const auto [entry, is_new] = factors_.try_emplace(key);
  if (is_new) entry->second = equalizing_factors(group, ranges, mode);
  return entry->second;
}

void Quantizer::forget() {
  weights_.clear();
  factors_.clear();
}

Graph Quantizer::run(const QuantizationPlan& plan, const TensorRanges& ranges, const QuantizerOptions& options) {
  return rewrite(graph_, evaluator_, QuantizingRewrite(*this, plan, ranges, options));
}

}  // namespace kiln
