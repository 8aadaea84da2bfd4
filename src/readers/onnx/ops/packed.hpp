// Weights of a few bits each, as an Unpack.
#pragma once

#include <set>
#include <string>

#include "readers/onnx/ops/call.hpp"

namespace kiln::onnx {

/// `scales` and `zeros` have an entry for each `block` values along `axis`; with no block, for each position on it.
struct QuantizedTensor {
  Value values, scales, zeros;  ///< `zeros` may be none.
  std::int64_t axis = 0, block = 0;
};

/// The tensors that the nodes of a graph and its subgraphs take as the codes or zero points of weights that may stay
/// packed.
std::set<std::string_view> names_of_weight_codes(const GraphDef& graph);

/// A Param of any type. However small it is, an engine keeps no copy of it beside what is made from it.
Value param_without_copy(Builder& b, const std::string& name, const Tensor& data);

/// The real values of a constant matrix of 4-bit integers, or of 8-bit ones in blocks. None for any other tensor.
Value as_packed_weights(Builder& b, const QuantizedTensor& x, DType dtype);

/// The real values of a tensor whose values and zero points are packed into bytes along its last axis.
Value unpack_bytes(Builder& b, const QuantizedTensor& x, std::int64_t bits);

/// com.microsoft.MatMulNBits
Value matmul_n_bits(Builder& b, const Call& c);

}  // namespace kiln::onnx
