#include "c_api/dlpack.hpp"

#include <utility>

#include "support/format.hpp"

namespace kiln::c_api {
namespace {

// Type codes that DLPack has had only since 0.8 and 1.1.
constexpr std::uint8_t kBoolCode = 6, kE4M3FnCode = 10, kE4M3FnuzCode = 11, kE5M2Code = 12, kE5M2FnuzCode = 13;

constexpr std::pair<DType, std::uint8_t> kTypeCodes[] = {{DType::kFloat16, kDLFloat},
                                                         {DType::kFloat32, kDLFloat},
                                                         {DType::kFloat64, kDLFloat},
                                                         {DType::kBFloat16, kDLBfloat},
                                                         {DType::kInt8, kDLInt},
                                                         {DType::kInt16, kDLInt},
                                                         {DType::kInt32, kDLInt},
                                                         {DType::kInt64, kDLInt},
                                                         {DType::kUInt8, kDLUInt},
                                                         {DType::kUInt16, kDLUInt},
                                                         {DType::kUInt32, kDLUInt},
                                                         {DType::kUInt64, kDLUInt},
                                                         {DType::kBool, kBoolCode},
                                                         {DType::kFloat8E4M3FN, kE4M3FnCode},
                                                         {DType::kFloat8E4M3FNUZ, kE4M3FnuzCode},
                                                         {DType::kFloat8E5M2, kE5M2Code},
                                                         {DType::kFloat8E5M2FNUZ, kE5M2FnuzCode}};

/// Far above any model's, and low enough that an uninitialised rank is refused before its shape is read.
constexpr int kHighestRank = 64;

DType dtype_of(DLDataType type) {
  for (const auto& [dtype, code] : kTypeCodes) {
    if (type.code == code && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  refuse("its type (code {}, {} bits, {} lanes) is not supported", type.code, type.bits, type.lanes);
}

Memory memory_of(const DLDevice& device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Memory::host();
  if (device.device_type == kDLCUDA && device.device_id >= 0) return Memory::cuda(device.device_id);
  refuse("its device (type {}, number {}) is neither the host nor a CUDA GPU", static_cast<int>(device.device_type),
         device.device_id);
}

}  // namespace

DLDataType to_dlpack(DType dtype) {
  for (const auto& [ours, code] : kTypeCodes) {
    if (ours == dtype) return {code, static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
  }
  refuse("the type {} cannot be a DLTensor", to_string(dtype));
}

TensorView view_of(const DLTensor& tensor) {
  if (tensor.ndim < 0 || tensor.ndim > kHighestRank) refuse("its ndim is {}", tensor.ndim);
  if (tensor.ndim > 0 && !tensor.shape) refuse("its shape is null");
  TensorView view{.dtype = dtype_of(tensor.dtype),
                  .shape = Ints(tensor.shape, tensor.shape + tensor.ndim),
                  .memory = memory_of(tensor.device)};
  if (tensor.strides) view.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  if (view.size() > 0 && !tensor.data) refuse("its data is null");
  if (tensor.data) view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  return view;
}

}  // namespace kiln::c_api
