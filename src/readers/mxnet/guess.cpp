#include "readers/mxnet/formats.hpp"
#include "readers/mxnet/rules.hpp"

namespace kiln::mxnet {
namespace {

std::string attribute_text(const Operation& operation, const char* name) {
  const auto found = operation.attributes.find(name);
  return found == operation.attributes.end() ? "" : found->second.text;
}

bool keeps_shape(const std::string& type) {
  return type.ends_with("_scalar") || type.ends_with("Scalar") || is_one_of(type, kBatchNorms) ||
         is_one_of(type, kLossLayers) ||
         is_one_of(
             type,
             "_copy|identity|Cast|cast|amp_cast|BlockGrad|Dropout|Activation|LeakyReLU|relu|clip|LRN|InstanceNorm|"
             "broadcast_sub|broadcast_add|broadcast_mul|broadcast_div|elemwise_add|_Plus|softmax");
}

/// What `operation` implies for its first operand.
Variable implied_by(const Network& network, const Operation& operation) {
  const Variable& result = network.variables[operation.results[0]];
  if (keeps_shape(operation.type)) {
    const bool casts = is_one_of(operation.type, "Cast|cast|amp_cast");
    return {.dtype = casts ? DType::kFloat32 : result.dtype, .shape = result.shape, .format = result.format};
  }
  if (is_one_of(operation.type, "Flatten|flatten")) return {.dtype = result.dtype, .shape = result.shape};
  if (is_one_of(operation.type, "Pooling|Pad|pad") && !result.format.empty()) return result;
  if (operation.type == "Embedding") return {.shape = Ints{-1, -1}};
  if (operation.operands.size() < 2) return {};
  const Variable& weights = network.variables[operation.operands[1][0]];
  if (!weights.data || weights.data->shape().size() < 2) return {};
  const Ints& sizes = weights.data->shape();
  if (operation.type == "FullyConnected") return {.dtype = weights.dtype, .shape = Ints{-1, sizes[1]}};
  if (!is_one_of(operation.type, "Convolution|Convolution_v1|Deconvolution")) return {};

  const bool channels_last = attribute_text(operation, "layout").ends_with('C');
  const std::string groups = attribute_text(operation, "num_group");
  Ints shape(sizes.size(), -1);
  if (operation.type == "Deconvolution") {
    shape[1] = sizes[0];
  } else if (groups.empty() || groups == "1") {
    channels_last ? shape.back() = sizes.back() : shape[1] = sizes[1];
  }
  return {.dtype = weights.dtype, .shape = shape, .format = sizes.size() != 4 ? "" : channels_last ? "nhwc" : "nchw"};
}

}  // namespace

void guess_shapes(Network& network) {
  for (auto operation = network.operations.rbegin(); operation != network.operations.rend(); ++operation) {
    if (operation->operands.empty()) continue;
    Variable& operand = network.variables[operation->operands[0][0]];
    const Variable implied = implied_by(network, *operation);
    if (operand.is_parameter || !implied.shape) continue;
    if (!operand.shape) operand.shape = implied.shape;
    if (operand.shape->size() == implied.shape->size()) operand.format = implied.format;
    if (operand.dtype == DType::kFloat32) operand.dtype = implied.dtype;
  }
}

}  // namespace kiln::mxnet
