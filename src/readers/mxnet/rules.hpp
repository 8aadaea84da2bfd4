// MXNet's ops. To add one, write a function and a row in the file of its family.
#pragma once

#include <algorithm>

#include "readers/dataflow/layers.hpp"

namespace kiln::mxnet {

using namespace dataflow;

/// Their second operand is a label, which inference does not read.
constexpr const char* kLossLayers =
    "SoftmaxOutput|Softmax|LinearRegressionOutput|LogisticRegressionOutput|MAERegressionOutput|SVMOutput";
constexpr const char* kBatchNorms =
    "BatchNorm|BatchNorm_v1|CuDNNBatchNorm|_contrib_SyncBatchNorm|_contrib_BatchNormWithReLU";

inline bool is_one_of(std::string_view type, std::string_view types) {
  const std::vector<std::string_view> names = words(types, '|');
  return std::find(names.begin(), names.end(), type) != names.end();
}

/// The attribute "dtype".
DType dtype_attribute(const Call& c, DType fallback = DType::kFloat32);

std::vector<Rule> arithmetic_rules();
std::vector<Rule> control_rules();
std::vector<Rule> layer_rules();
std::vector<Rule> tensor_rules();
std::vector<Rule> sequence_rules();
std::vector<Rule> detection_rules();

}  // namespace kiln::mxnet
