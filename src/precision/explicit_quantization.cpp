#include "precision/explicit_quantization.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "passes/axes.hpp"
#include "passes/channel_affine.hpp"
#include "precision/dequantized_weights.hpp"
#include "precision/layer_rules.hpp"
#include "precision/quantized_ops.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// A float value of the old graph as 8-bit numbers in the new one.
struct StoredForm {
  Value stored;
  Encoding encoding;
};

/// real = (values - zeros) * scales, with one entry of `zeros` and `scales` for each output channel.
struct StoredWeights {
  Value values, scales;
  Ints zeros;
};

/// The per-tensor encoding of a Quantize or Dequantize.
std::optional<Encoding> encoding_of(const Node& node) {
  const Tensor *scale = node.inputs[1].constant(), *zero = node.inputs[2].constant();
  if (!scale || !zero || scale->size() != 1 || zero->size() != 1) return std::nullopt;
  if (!is_quantized_type(zero->dtype()) || compute_type(scale->dtype()) != DType::kFloat32) return std::nullopt;
  if (is_fp8(zero->dtype()) && zero->to_doubles()[0] != 0) return std::nullopt;
  if (node.inputs[0].shape() != node.output().shape()) return std::nullopt;
  const double step = scale->to_doubles()[0];
  if (!(step > 0) || !std::isnormal(static_cast<float>(step))) return std::nullopt;
  return Encoding{zero->dtype(), {step}, zero->to_ints()[0]};
}

class ExplicitLowering {
 public:
  ExplicitLowering(const Graph& graph, const Config& config, const Reporter& reporter)
      : graph_(graph),
        config_(config),
        reporter_(reporter),
        forms_(graph.value_count()),
        after_layer_(graph.value_count()) {}

  Replacement operator()(Rewriter& rewriter, const Node& node) {
    if (node.results.size() != 1 || node.inputs.empty()) return {};
    const Replacement results = lowered(rewriter, node);
    // Scales are applied in float32, whatever the model's own floats are.
    return results.empty() ? results : Replacement{cast(rewriter.builder(), results[0], node.output().dtype())};
  }

 private:
  Replacement lowered(Rewriter& rewriter, const Node& node) {
    Builder& b = rewriter.builder();
    const std::size_t id = node.output().id();
    after_layer_[id] =
        std::any_of(node.inputs.begin(), node.inputs.end(), [&](Value v) { return after_layer_[v.id()]; });
    if (const auto done = taken_over_.find(&node); done != taken_over_.end()) return {done->second};
    if (node.op.is<op::Dequantize>() || node.op.is<op::Quantize>()) {
      const auto encoding = encoding_of(node);
      if (!encoding || node.inputs[0].constant()) return {};
      if (node.op.is<op::Quantize>() && !after_layer_[id] && !forms_[node.inputs[0].id()].stored) return {};
      b.pin(rewriter[node.inputs[1]]);
      if (node.op.is<op::Quantize>()) return {stored_as(rewriter, node.inputs[0], *encoding)};
      forms_[id] = {rewriter[node.inputs[0]], *encoding};
      return {dequantized(b, forms_[id].stored, *encoding)};
    }
    if (works_on_stored(node.op)) {
      const Encoding& encoding = forms_[node.inputs[0].id()].encoding;
      std::vector<Value> operands;
      for (const Value input : node.inputs) {
        if (!forms_[input.id()].stored || forms_[input.id()].encoding != encoding) return {};
        operands.push_back(forms_[input.id()].stored);
      }
      forms_[id] = {b.add(node.op, operands), encoding};
      return {dequantized(b, forms_[id].stored, encoding)};
    }
    if (!is_bare_product(node.op) || !forms_[node.inputs[0].id()].stored) return {};
    if (is_pinned_wide(node, config_)) return {};
    if (node.op.is<op::MatMul>() && forms_[node.inputs[1].id()].stored) return replace_with(two_activations(b, node));
    return replace_with(has_layer_form(node) ? quantized_layer(rewriter, node) : Value{});
  }

  Value stored_as(Rewriter& rewriter, Value old, const Encoding& encoding) {
    const StoredForm& form = forms_[old.id()];
    if (form.stored && form.encoding == encoding) return form.stored;
    if (form.stored || !works_on_stored(old.node().op) || !graph_.only_user(old)) {
      return quantized(rewriter.builder(), rewriter[old], encoding);
    }
    // Quantising the parts instead lets that work join their producers' epilogues.
    std::vector<Value> parts;
    for (const Value part : old.node().inputs) parts.push_back(stored_as(rewriter, part, encoding));
    rewriter.builder().set_sources(old.node().sources);
    const Value result = rewriter.builder().add(old.node().op, parts);
    rewriter.builder().set_sources({});
    return result;
  }

  /// Reads weights that are a Dequantize of constants, perhaps behind views, with parameters by output channel.
  static std::optional<StoredWeights> stored_weights(Rewriter& rewriter, const Node& product, bool as_fp8) {
    std::vector<const Op*> views;
    Value source = product.inputs[1];
    for (; is_view(source.node().op); source = source.input(0)) views.insert(views.begin(), &source.node().op);
    if (!source.as<op::Dequantize>() || !(as_fp8 ? is_fp8 : is_8bit)(source.input(0).dtype())) return std::nullopt;
    Builder& b = rewriter.builder();
    std::vector<Value> parts = rewriter.operands(source.node());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (!parts[i].constant() || !is_static(source.shape())) return std::nullopt;
      if (i > 0 && parts[i].constant()->size() == 1) {
        parts[i] = b.fold(op::Expand{{product.output().dim(-1)}}, {fold_reshape(b, parts[i], {})})[0];
        continue;
      }
      if (parts[i].shape() != source.shape()) parts[i] = b.fold(op::Expand{source.shape()}, {parts[i]})[0];
      for (const Op* view : views) parts[i] = b.fold(*view, {parts[i]})[0];
      if (i == 0) continue;
      const Value least = per_output_channel(b, ReduceFn::kMin, product, parts[i]);
      parts[i] = per_output_channel(b, ReduceFn::kMax, product, parts[i]);
      if (least.constant()->to_doubles() != parts[i].constant()->to_doubles()) return std::nullopt;
    }
    if (as_fp8 && std::ranges::any_of(parts[2].constant()->to_doubles(), [](double zero) { return zero != 0; }))
      return std::nullopt;
    b.pin(parts[2]);
    StoredWeights weights{parts[0], fold_cast(b, parts[1], DType::kFloat32), parts[2].constant()->to_ints()};
    if (weights.values.dtype() == DType::kUInt8) {
      const Value shifted = b.fold(op::Binary{BinaryFn::kXor}, {weights.values, scalar(b, DType::kUInt8, 128)})[0];
      weights.values = fold_cast(b, shifted, DType::kInt8);
      for (std::int64_t& zero : weights.zeros) zero -= 128;
    }
    return weights;
  }

  Value quantized_layer(Rewriter& rewriter, const Node& node) {
    const StoredForm& x = forms_[node.inputs[0].id()];
    const auto weights = stored_weights(rewriter, node, is_fp8(x.encoding.dtype));
    if (!weights) {
      reporter_.debug(
          format("{} stays in floats: its weights are not of its input's kind, with scales by output channel",
                 node.describe()));
      return {};
    }
    Builder& b = rewriter.builder();
    const std::int64_t zero = x.encoding.zero;
    const std::vector<const Node*> steps = affine_steps(graph_, node.output());
    auto [factor, offset] = fold_affine(b, node.output(), steps);
    Value scale = fold_binary(b, BinaryFn::kMul, weights->scales, float_literal(b, x.encoding.scales));
    if (factor) scale = fold_binary(b, BinaryFn::kMul, scale, factor);
    offset = without_zero_point(b, node, weights->values, zero, scale, offset);
    Value surplus;
    if (std::any_of(weights->zeros.begin(), weights->zeros.end(), [](std::int64_t z) { return z != 0; })) {
      // The weights' zero point multiplies the sum of each window, which is a product with ones.
      Ints shape = weights->values.constant()->shape();
      const std::int64_t depth = element_count(shape) / shape[output_axis(node)];
      if (!node.op.is<op::Conv>() || node.op.as<op::Conv>()->groups == 1) shape[output_axis(node)] = 1;
      const Value ones = b.literal(Tensor::from_ints(DType::kInt8, shape, {1}));
      const Value windows = sub(b, stored_sums(b, node, x.stored, zero, ones), static_cast<double>(depth * zero));
      surplus =
          mul(b, windows, b.literal(Tensor::from_ints(DType::kInt32, {std::ssize(weights->zeros)}, weights->zeros)));
    }
    const Value sums = stored_sums(b, node, x.stored, zero, weights->values);
    for (const Node* step : steps) rewriter.absorb(*step);
    const Value result = rescaled(b, surplus ? sub(b, sums, surplus) : sums, scale, offset);
    after_layer_[node.output().id()] = true;
    if (steps.empty()) return result;
    taken_over_[steps.back()] = result;
    return {};
  }

  /// (x - p)(y - q) = xy - q * sum(x) - p * sum(y) + pq * depth, which keeps the large product in 8 bits.
  Value two_activations(Builder& b, const Node& node) {
    const StoredForm &x = forms_[node.inputs[0].id()], &y = forms_[node.inputs[1].id()];
    if (is_fp8(x.encoding.dtype) != is_fp8(y.encoding.dtype)) return {};
    // A depth with no bound is a length of text or audio, far below the limit.
    if (is_8bit(x.encoding.dtype) && x.stored.dim(-1).min() > kDeepestIntegerSum / 2) return {};
    const auto totals = [&](Value stored, std::int64_t axis, std::int64_t own_zero, std::int64_t other_zero) {
      const Value centred = sub(b, cast(b, stored, DType::kInt32), static_cast<double>(own_zero));
      return mul(b, reduce(b, ReduceFn::kSum, centred, {axis}, true), static_cast<double>(other_zero));
    };
    const Value rows = y.encoding.zero == 0 ? Value{} : totals(x.stored, -1, x.encoding.zero, y.encoding.zero);
    const bool transposed = node.op.as<op::MatMul>()->transpose_b;
    Value columns = x.encoding.zero == 0 ? Value{} : totals(y.stored, transposed ? -1 : -2, 0, x.encoding.zero);
    if (columns && transposed) columns = reshape(b, columns, permute(columns.shape(), swap_last_axes(columns.rank())));
    Value sums = b.add(node.op, {x.stored, y.stored});
    for (const Value surplus : {rows, columns}) sums = surplus ? sub(b, sums, surplus) : sums;
    after_layer_[node.output().id()] = true;
    return rescaled(b, sums, float_literal(b, {x.encoding.scales[0] * y.encoding.scales[0]}), {});
  }

  const Graph& graph_;
  const Config& config_;
  const Reporter& reporter_;
  std::vector<StoredForm> forms_;
  /// Past a quantised product, multiplying by a reciprocal is as good as the division that a Quantize stands for.
  std::vector<bool> after_layer_;
  /// The results of the biases and scales that a layer has taken over.
  std::unordered_map<const Node*, Value> taken_over_;
};

}  // namespace

bool has_quantized_products(const Graph& graph) {
  return std::any_of(graph.nodes().begin(), graph.nodes().end(), [](const Node* node) {
    return is_product(node->op) && is_quantized_type(node->inputs[0].dtype());
  });
}

bool is_quantized(const Graph& graph) {
  return has_quantized_products(graph) || std::any_of(graph.nodes().begin(), graph.nodes().end(),
                                                      [](const Node* node) { return node->op.is<op::Dequantize>(); });
}

Graph lower_explicit_quantization(const Graph& graph, const Config& config, const PassContext& context) {
  return transform_with_subgraphs(graph, context.evaluator, [&](const Graph& part) {
    const Graph lowered = rewrite(part, context.evaluator, ExplicitLowering(part, config, context.reporter));
    return pack_dequantized_weights(lowered, context);
  });
}

}  // namespace kiln
