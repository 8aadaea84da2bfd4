// The numeric ops of ai.onnx.ml that are compositions. Where their specification is silent, they follow ONNX Runtime.
#include <cmath>
#include <numbers>

#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

Value float_list(Builder& b, const std::vector<double>& values) {
  return b.literal(Tensor::from_doubles(DType::kFloat32, {std::ssize(values)}, values));
}

Value int_list(Builder& b, const Ints& values) {
  return b.literal(Tensor::from_ints(DType::kInt64, {std::ssize(values)}, values));
}

/// A value for each feature, or one for them all.
Value per_feature(Builder& b, Value values) { return values.dim(0) == 1 ? reshape(b, values, {}) : values; }

/// The input as float32 [samples, features]; a vector is one sample.
Value feature_rows(Builder& b, Value x) {
  expect_rank(x, 1, kMaxRank, "the input");
  return cast(b, flatten(b, x, x.rank() == 1 ? 0 : 1), DType::kFloat32);
}

Value scaler_op(Builder& b, const Call& c) {
  const DType wide = c[0].dtype() == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  const auto setting = [&](const char* name) { return cast(b, per_feature(b, float_list(b, c.reals(name))), wide); };
  Value x = cast(b, c[0], wide);
  if (c.has("offset")) x = sub(b, x, setting("offset"));
  return cast(b, c.has("scale") ? mul(b, x, setting("scale")) : x, DType::kFloat32);
}

Value normalizer_op(Builder& b, const Call& c) {
  const Value x = cast(b, c[0], DType::kFloat32);
  const int order = c.choice("norm", {"MAX", "L1", "L2"});
  const Value norm = order == 0 ? reduce(b, ReduceFn::kMax, x, {-1}, true) : vector_norm(b, x, {-1}, order, 0, true);
  return where(b, equal_to(b, norm, 0.0), x, divide(b, x, norm));
}

Value binarizer_op(Builder& b, const Call& c) {
  const Value x = is_float(c[0].dtype()) ? c[0] : cast(b, c[0], DType::kFloat32);
  return cast(b, less_than(b, c.real("threshold", 0), x), c[0].dtype());
}

Value imputer_op(Builder& b, const Call& c) {
  const Value x = c[0];
  const bool real = is_float(x.dtype());
  const Value fill =
      real ? float_list(b, c.reals("imputed_value_floats")) : int_list(b, c.integers("imputed_value_int64s"));
  const double missing = c.real("replaced_value_float", 0);
  const Value is_missing = !real ? equal_to(b, x, dim_scalar(b, c.integer("replaced_value_int64", 0), x.dtype()))
                           : std::isnan(missing) ? unary(b, UnaryFn::kIsNan, x)
                                                 : equal_to(b, x, missing);
  return where(b, is_missing, cast(b, per_feature(b, fill), x.dtype()), x);
}

Value array_feature_extractor_op(Builder& b, const Call& c) {
  const Value x = c[0].rank() == 1 ? unsqueeze(b, c[0], {0}) : c[0];
  return gather(b, x, reshape(b, c[1], {product(c[1].shape())}), -1);
}

Value feature_vectorizer_op(Builder& b, const Call& c) {
  const Ints widths = c.integers("inputdimensions");
  Values parts = c.tensors();
  expect_count(widths.size(), parts.size(), "inputdimensions");
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Value rows = feature_rows(b, parts[i]);
    parts[i] = pad_constant(b, rows, {0, 0}, {0, widths[i] - rows.dim(1)}, scalar(b, DType::kFloat32, 0));
  }
  return concat(b, parts, 1);
}

Value one_hot_encoder_op(Builder& b, const Call& c) {
  const Value column = unsqueeze(b, cast(b, c[0], DType::kInt64), {-1});
  Value matches = equal_to(b, column, int_list(b, c.integers("cats_int64s")));
  // The cast makes a NaN 0.
  if (is_float(c[0].dtype())) {
    matches = keep_where(b, unsqueeze(b, logical_not(b, unary(b, UnaryFn::kIsNan, c[0])), {-1}), matches, 0);
  }
  if (!c.flag("zeros", true)) {
    b.require(reduce(b, ReduceFn::kMax, matches, {-1}, false), "every value must be one of its categories");
  }
  return cast(b, matches, DType::kFloat32);
}

/// A LabelEncoder's keys or values, in whichever attribute holds them.
Value encoder_list(Builder& b, const Call& c, const std::string& role) {
  if (c.has(role + "_tensor")) return b.literal(c.scope().import().tensors.read(c.stored_tensor(role + "_tensor")));
  if (c.has(role + "_strings") || c.has("classes_strings")) refuse("an engine holds no strings");
  return c.has(role + "_floats") ? float_list(b, c.reals(role + "_floats")) : int_list(b, c.integers(role + "_int64s"));
}

Value label_encoder_op(Builder& b, const Call& c) {
  const Value keys = encoder_list(b, c, "keys"), values = encoder_list(b, c, "values");
  b.unify(keys.dim(0), values.dim(0), "it needs a value for each key");
  const Value otherwise = c.has("default_tensor")    ? encoder_list(b, c, "default")
                          : is_float(values.dtype()) ? float_list(b, {c.real("default_float", -0.0)})
                                                     : int_list(b, {c.integer("default_int64", -1)});
  const Value column = unsqueeze(b, c[0], {-1});
  Value matches = equal_to(b, column, keys);
  if (is_float(keys.dtype())) {
    const Value both_nan =
        binary(b, BinaryFn::kAnd, unary(b, UnaryFn::kIsNan, column), unary(b, UnaryFn::kIsNan, keys));
    matches = binary(b, BinaryFn::kOr, matches, both_nan);
  }
  // Of equal keys the last counts. Position 0 is the default.
  const Value places = keep_where(b, matches, add(b, counting(b, keys.dim(0)), 1.0), 0);
  const Value table = concat(b, {cast(b, reshape(b, otherwise, {1}), values.dtype()), values}, 0);
  return gather(b, table, maximum(b, reduce(b, ReduceFn::kMax, places, {-1}, false), 0.0), 0);
}

/// The normal distribution's quantile, by Winitzki's approximation of the inverse error function.
Value probit(Builder& b, Value probability) {
  constexpr double kShape = 0.147;
  const Value x = affine(b, probability, 2, -1);
  const Value log = unary(b, UnaryFn::kLog, mul(b, sub(b, 1.0, x), add(b, x, 1.0)));
  const Value middle = affine(b, log, 0.5, 2 / (std::numbers::pi * kShape));
  const Value root = unary(b, UnaryFn::kSqrt, sub(b, mul(b, middle, middle), divide(b, log, kShape)));
  return mul(b, mul(b, unary(b, UnaryFn::kSign, x), std::numbers::sqrt2),
             unary(b, UnaryFn::kSqrt, sub(b, root, middle)));
}

enum PostTransform { kNoTransform, kSoftmax, kLogistic, kSoftmaxZero, kProbit };

int post_transform_of(const Call& c) {
  return c.choice("post_transform", {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"});
}

/// Only a probit applies to a single score.
Value post_transformed(Builder& b, const Call& c, Value scores) {
  const int kind = post_transform_of(c);
  if (kind == kProbit) return probit(b, scores);
  if (kind == kNoTransform || scores.dim(1) == 1) return scores;
  if (kind == kLogistic) return unary(b, UnaryFn::kSigmoid, scores);
  if (kind == kSoftmax) return softmax(b, scores, 1);
  return softmax(b, keep_where(b, less_than(b, 1e-7, unary(b, UnaryFn::kAbs, scores)), scores, -kInfinity), 1);
}

/// x times the transpose of the matrix in the attribute `name`, which has `rows` rows.
Value times_rows(Builder& b, const Call& c, Value x, std::string_view name, const Dim& rows) {
  return b.add(op::MatMul{true}, {x, reshape_inferred(b, float_list(b, c.reals(name)), {rows, -1})});
}

Value linear_scores(Builder& b, const Call& c, const Dim& count) {
  const Value sums = times_rows(b, c, feature_rows(b, c[0]), "coefficients", count);
  return c.reals("intercepts").empty() ? sums : add(b, sums, float_list(b, c.reals("intercepts")));
}

Value linear_regressor_op(Builder& b, const Call& c) {
  return post_transformed(b, c, linear_scores(b, c, c.positive("targets", 1)));
}

/// Labels that are text leave the first output empty.
Items linear_classifier_op(Builder& b, const Call& c) {
  const Ints labels = c.integers("classlabels_ints", Ints());
  const std::int64_t classes = std::ssize(labels) + std::ssize(c.texts("classlabels_strings"));
  const std::int64_t count = c.has("intercepts") ? std::ssize(c.reals("intercepts")) : classes;
  const Value raw = linear_scores(b, c, count);
  const Value best = count == 1 ? cast(b, less_than(b, 0.0, raw), DType::kInt64) : b.add(op::ArgReduce{1}, {raw});
  Value label = squeeze(b, best, {1}), scores = post_transformed(b, c, raw);
  if (count > 1 || classes == 2) label = labels.empty() ? Value() : gather(b, int_list(b, labels), label, 0);
  if (count == 1 && classes == 2) {
    if (post_transform_of(c) == kProbit) refuse("a probit of one score for two classes has no meaning");
    if (post_transform_of(c) == kLogistic) scores = unary(b, UnaryFn::kSigmoid, raw);
    scores = concat(b, {sub(b, 1.0, scores), scores}, 1);
  }
  return {label, scores};
}

Value svm_regressor_op(Builder& b, const Call& c) {
  Value x = feature_rows(b, c[0]);
  if (const std::int64_t supports = c.integer("n_supports", 0); supports > 0) {
    std::vector<double> parameters = c.reals("kernel_params");
    parameters.resize(3);
    const double gamma = parameters[0], offset = parameters[1], degree = parameters[2];
    const int kernel = c.choice("kernel_type", {"LINEAR", "POLY", "SIGMOID", "RBF"});
    if (kernel == 3) {
      const Value vectors = reshape_inferred(b, float_list(b, c.reals("support_vectors")), {supports, -1});
      const Value gaps = sub(b, unsqueeze(b, x, {1}), vectors);
      x = unary(b, UnaryFn::kExp, mul(b, reduce(b, ReduceFn::kSum, mul(b, gaps, gaps), {2}, false), -gamma));
    } else {
      x = times_rows(b, c, x, "support_vectors", supports);
      if (kernel == 1) x = binary(b, BinaryFn::kPow, affine(b, x, gamma, offset), degree);
      if (kernel == 2) x = unary(b, UnaryFn::kTanh, affine(b, x, gamma, offset));
    }
  }
  if (post_transform_of(c) == kProbit) refuse_form("a probit of its score is not supported");
  const Value score = add(b, times_rows(b, c, x, "coefficients", 1), float_list(b, c.reals("rho")));
  return c.flag("one_class") ? keep_where(b, less_than(b, 0.0, score), scalar(b, score.dtype(), 1), -1) : score;
}

}  // namespace

Rules ml_rules() {
  return {
      {"ai.onnx.ml.ArrayFeatureExtractor", array_feature_extractor_op},
      {"ai.onnx.ml.Binarizer", binarizer_op, "threshold"},
      {"ai.onnx.ml.FeatureVectorizer", feature_vectorizer_op, "inputdimensions"},
      {"ai.onnx.ml.Imputer", imputer_op,
       "imputed_value_floats imputed_value_int64s replaced_value_float replaced_value_int64"},
      {"ai.onnx.ml.LabelEncoder", label_encoder_op,
       "classes_strings default_float default_int64 default_string default_tensor keys_floats keys_int64s keys_strings "
       "keys_tensor values_floats values_int64s values_strings values_tensor"},
      {"ai.onnx.ml.LinearClassifier", linear_classifier_op,
       "classlabels_ints classlabels_strings coefficients intercepts multi_class post_transform"},
      {"ai.onnx.ml.LinearRegressor", linear_regressor_op, "coefficients intercepts post_transform targets"},
      {"ai.onnx.ml.Normalizer", normalizer_op, "norm"},
      {"ai.onnx.ml.OneHotEncoder", one_hot_encoder_op, "cats_int64s zeros"},
      {"ai.onnx.ml.Scaler", scaler_op, "offset scale"},
      {"ai.onnx.ml.SVMRegressor", svm_regressor_op,
       "coefficients kernel_params kernel_type n_supports one_class post_transform rho support_vectors"},
  };
}

}  // namespace kiln::onnx
