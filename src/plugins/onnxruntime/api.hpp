// ONNX Runtime's API, which the host hands over when it loads this library.
#pragma once

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <cstdint>
#include <exception>

#include "kiln/error.hpp"

namespace kiln::ort {

inline constexpr const char* kProviderName = "TensorkilnExecutionProvider";
/// The oldest release, 1.23, whose plugin ABI is whole. Our structs claim no later member.
inline constexpr std::uint32_t kAbiVersion = 23;

/// Runs `work` on this side of the C ABI, where no exception may leave.
template <class Work>
OrtStatus* status_of(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const Ort::Exception& error) {
    return Ort::GetApi().CreateStatus(error.GetOrtErrorCode(), error.what());
  } catch (const ValueError& error) {
    return Ort::GetApi().CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return Ort::GetApi().CreateStatus(ORT_FAIL, error.what());
  }
}

}  // namespace kiln::ort
