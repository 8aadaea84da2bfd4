// Packed weights, as a DequantizeLinear in blocks.
#include "export/onnx_writer.hpp"
#include "ir/packed_weights.hpp"
#include "support/format.hpp"

namespace kiln::onnx {
namespace {

/// ONNX's tensor of the codes, without the padding of each row.
Tensor stored_codes(const Tensor& codes, const op::Unpack& unpack, DType dtype) {
  const Tensor stored(dtype, {codes.shape()[0], unpack.depth});
  for (std::int64_t row = 0; row < codes.shape()[0]; ++row) {
    const std::uint8_t* from = codes.as<std::uint8_t>() + row * codes.shape()[1];
    std::uint8_t* to = stored.as<std::uint8_t>() + row * unpack.depth;
    for (std::int64_t k = 0; k < unpack.depth; ++k) to[k] = static_cast<std::uint8_t>(code_at(from, k, unpack.bits));
  }
  return stored;
}

}  // namespace

std::string GraphWriter::write_unpack(const Node& node, const op::Unpack& unpack) {
  const DType stored = unpack.bits == 8 ? DType::kUInt8 : DType::kUInt4;
  const DType real = unpack.to == DType::kFloat16 && node.inputs[1].dtype() == unpack.to ? unpack.to : DType::kFloat32;
  const Tensor& scales = *node.inputs[1].constant();
  const Tensor zeros = node.inputs.size() > 2 ? node.inputs[2].constant()->cast(stored)
                                              : Tensor::from_ints(stored, scales.shape(), {1 << (unpack.bits - 1)});
  const Tensors inputs = {text_.constant(stored_codes(*node.inputs[0].constant(), unpack, stored), "codes"),
                          text_.constant(scales.cast(real), "scales"), text_.constant(zeros, "zero_points")};
  return text_.cast(text_.node("DequantizeLinear", inputs, {{"axis", 1}, {"block_size", unpack.block}}), real,
                    unpack.to);
}

}  // namespace kiln::onnx
