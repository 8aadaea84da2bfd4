// What ONNX Runtime calls when it registers this library.
#include <cstdio>
#include <string>

#include "kiln/info.hpp"
#include "plugins/onnxruntime/provider.hpp"
#include "support/format.hpp"

namespace kiln::ort {
namespace {

/// In a device's metadata: where ONNX Runtime keeps the provider's tensors, "cuda:N" or "cpu".
constexpr const char* kTensorsKey = "tensors";

class Factory final : public OrtEpFactory {
 public:
  explicit Factory(bool host_knows_ranks)
      : OrtEpFactory{.ort_version_supported = kAbiVersion}, host_knows_ranks_(host_knows_ranks) {
    GetName = [](const OrtEpFactory*) noexcept { return kProviderName; };
    GetVendor = [](const OrtEpFactory*) noexcept { return "Tensorkiln"; };
    GetVendorId = [](const OrtEpFactory*) noexcept { return std::uint32_t{0}; };
    GetVersion = [](const OrtEpFactory*) noexcept { return version().data(); };
    IsStreamAware = [](const OrtEpFactory*) noexcept { return false; };
    GetSupportedDevices = [](OrtEpFactory* self, const OrtHardwareDevice* const* hardware, std::size_t hardware_count,
                             OrtEpDevice** devices, std::size_t room, std::size_t* count) noexcept {
      return status_of([&] { *count = from(self).offer_devices({hardware, hardware_count}, {devices, room}); });
    };
    CreateEp = [](OrtEpFactory* self, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const* metadata,
                  std::size_t, const OrtSessionOptions* session, const OrtLogger* logger, OrtEp** provider) noexcept {
      return status_of([&] { *provider = from(self).make_provider(metadata[0], session, logger); });
    };
    ReleaseEp = [](OrtEpFactory*, OrtEp* provider) noexcept { delete static_cast<Provider*>(provider); };
    CreateAllocator = [](OrtEpFactory* self, const OrtMemoryInfo* info, const OrtKeyValuePairs*,
                         OrtAllocator** allocator) noexcept {
      return status_of([&] { *allocator = &from(self).gpus_[Ort::ConstMemoryInfo(info).GetDeviceId()]; });
    };
    ReleaseAllocator = [](OrtEpFactory*, OrtAllocator*) noexcept {};
    CreateDataTransfer = [](OrtEpFactory* self, OrtDataTransferImpl** transfer) noexcept -> OrtStatus* {
      *transfer = from(self).gpus_.count() > 0 ? &from(self).gpus_ : nullptr;
      return nullptr;
    };
  }

 private:
  static Factory& from(OrtEpFactory* self) { return *static_cast<Factory*>(self); }

  /// A device for each GPU, and last one whose tensors are on the host. All hang on the CPU's hardware entry: ONNX
  /// Runtime misses GPUs in containers, and does not number those that it finds as CUDA does.
  std::size_t offer_devices(std::span<const OrtHardwareDevice* const> hardware, std::span<OrtEpDevice*> devices) {
    const auto cpu = std::ranges::find(hardware, OrtHardwareDeviceType_CPU, Ort::GetApi().HardwareDevice_Type);
    if (cpu == hardware.end() || devices.empty()) return 0;
    Ort::ConstHardwareDevice host(*cpu);
    const int gpu_count = std::min(gpus_.count(), static_cast<int>(devices.size()) - 1);
    for (int i = 0; i <= gpu_count; ++i) {
      Ort::KeyValuePairs metadata;
      metadata.Add(kTensorsKey, i < gpu_count ? format("cuda:{}", i).c_str() : "cpu");
      // By this key ONNX Runtime's Python package finds the device that the option `device_id` names.
      metadata.Add("cuda_device_id", std::to_string(i).c_str());
      Ort::EpDevice device(*this, host, metadata.GetConst());
      if (i < gpu_count) Ort::ThrowOnError(Ort::GetEpApi().EpDevice_AddAllocatorInfo(device, gpus_[i].info()));
      devices[i] = device.release();
    }
    return gpu_count + 1;
  }

  Provider* make_provider(const OrtKeyValuePairs* metadata, const OrtSessionOptions* session, const OrtLogger* logger) {
    const std::string place = Ort::ConstKeyValuePairs(metadata).GetValue(kTensorsKey);
    const auto gpu = place == "cpu" ? std::nullopt : std::optional(std::stoi(place.substr(place.find(':') + 1)));
    Options options = read_options(session, logger, gpu);
    options.host_knows_ranks = host_knows_ranks_;
    return new Provider(std::move(options), gpus_, gpu);
  }

  bool host_knows_ranks_;
  Gpus gpus_;
};

}  // namespace
}  // namespace kiln::ort

extern "C" OrtStatus* CreateEpFactories(const char* /*name*/, const OrtApiBase* base, const OrtLogger* /*logger*/,
                                        OrtEpFactory** factories, std::size_t /*room*/, std::size_t* count) {
  using namespace kiln::ort;
  unsigned major = 0, minor = 0;
  std::sscanf(base->GetVersionString(), "%u.%u", &major, &minor);
  if (major == 1 && minor < kAbiVersion) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "Tensorkiln's provider needs ONNX Runtime 1.23 or later");
  }
  const bool host_knows_ranks = major > 1 || minor > kAbiVersion;
  Ort::InitApi(base->GetApi(host_knows_ranks ? kAbiVersion + 1 : kAbiVersion));
  return status_of([&] {
    factories[0] = new Factory(host_knows_ranks);
    *count = 1;
  });
}

extern "C" OrtStatus* ReleaseEpFactory(OrtEpFactory* factory) {
  delete static_cast<kiln::ort::Factory*>(factory);
  return nullptr;
}
