// The functions of kiln.h: each checks its arguments, calls the C++ API, and turns an exception into a status.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iterator>

#include "c_api/handles.hpp"
#include "kiln/info.hpp"
#include "support/format.hpp"

namespace kiln::c_api {
namespace {

std::span<const std::byte> bytes_at(const void* bytes, std::size_t size, std::string_view name) {
  return {static_cast<const std::byte*>(required(bytes, name)), size};
}

void* malloc_copy(const void* bytes, std::size_t size) {
  void* copy = std::malloc(size);
  if (!copy) fail("out of host memory: {} more is needed", format_bytes(size));
  return std::memcpy(copy, bytes, size);
}

template <class Open>
kiln_status make_engine(const kiln_config* config, kiln_engine** engine, const Open& open) {
  return status_of([&] {
    *required(engine, "engine") = nullptr;
    *engine = new kiln_engine{.value = open(config ? required(config, "config")->value : Config())};
  });
}

kiln_status make_context(const kiln_engine* engine, Stream stream, kiln_context** context) {
  return status_of([&] {
    *required(context, "context") = nullptr;
    *context = new kiln_context{.value = required(engine, "engine")->value.context(stream)};
  });
}

const auto& inputs_of(const kiln_engine& engine) { return engine.value.inputs(); }
const auto& outputs_of(const kiln_engine& engine) { return engine.value.outputs(); }
const auto& weights_of(const kiln_engine& engine) { return engine.weights; }
const auto& metadata_of(const kiln_engine& engine) { return engine.metadata; }

template <class List>
const auto& item_of(const List& list, std::size_t index) {
  if (index >= list.size()) refuse("the index is {}, but there are only {}", index, list.size());
  return *std::next(list.begin(), static_cast<std::ptrdiff_t>(index));
}

kiln_status count_items(const kiln_engine* engine, const auto& list_of, std::size_t* count) {
  return status_of([&] { *required(count, "count") = list_of(*required(engine, "engine")).size(); });
}

kiln_status describe_tensor(const kiln_engine* engine, const auto& list_of, std::size_t index, kiln_tensor_info* info) {
  return status_of([&] {
    const TensorSpec& spec = item_of(list_of(*required(engine, "engine")), index);
    *required(info, "info") = {spec.name.c_str(), to_dlpack(spec.dtype), static_cast<std::int32_t>(spec.shape.size()),
                               spec.shape.data(), spec.min.data(),       spec.opt.data(),
                               spec.max.data()};
  });
}

}  // namespace
}  // namespace kiln::c_api

using namespace kiln::c_api;

const char* kiln_last_error() { return last_error().data(); }
const char* kiln_version() { return kiln::version().data(); }

kiln_status kiln_config_create(kiln_config** config) {
  return status_of([&] {
    *required(config, "config") = nullptr;
    *config = new kiln_config;
  });
}

kiln_status kiln_config_set(kiln_config* config, const char* name, const char* value) {
  return status_of([&] { required(config, "config")->value.set(required(name, "name"), required(value, "value")); });
}

kiln_status kiln_config_set_json(kiln_config* config, const char* json) {
  return status_of([&] { required(config, "config")->value.update_from_json(required(json, "json")); });
}

kiln_status kiln_config_set_log(kiln_config* config, kiln_log_callback callback, void* user) {
  return status_of([&] {
    if (!callback) kiln::refuse("the argument `callback` is null");
    required(config, "config")->value.log = [=](kiln::LogLevel level, std::string_view message) {
      callback(user, static_cast<kiln_log_level>(level), std::string(message).c_str());
    };
  });
}

void kiln_config_destroy(kiln_config* config) { destroy(config); }

kiln_status kiln_build(const char* model, const kiln_config* config, kiln_engine** engine) {
  return make_engine(config, engine, [&](const auto& given) { return kiln::build(required(model, "model"), given); });
}

kiln_status kiln_build_from_memory(const void* model, size_t size, const kiln_config* config, kiln_engine** engine) {
  return make_engine(config, engine,
                     [&](const auto& given) { return kiln::build(bytes_at(model, size, "model"), given); });
}

kiln_status kiln_load(const char* path, const kiln_config* config, kiln_engine** engine) {
  return make_engine(config, engine, [&](const auto& given) { return kiln::load(required(path, "path"), given); });
}

kiln_status kiln_load_from_memory(const void* bytes, size_t size, const kiln_config* config, kiln_engine** engine) {
  return make_engine(config, engine,
                     [&](const auto& given) { return kiln::load(bytes_at(bytes, size, "bytes"), given); });
}

kiln_status kiln_engine_save(const kiln_engine* engine, const char* path) {
  return status_of([&] { required(engine, "engine")->value.save(required(path, "path")); });
}

kiln_status kiln_engine_serialize(const kiln_engine* engine, void** bytes, size_t* size) {
  return status_of([&] {
    *required(bytes, "bytes") = nullptr;
    const std::vector<std::byte> image = required(engine, "engine")->value.serialize();
    *required(size, "size") = image.size();
    *bytes = malloc_copy(image.data(), image.size());
  });
}

void kiln_engine_destroy(kiln_engine* engine) { destroy(engine); }

kiln_status kiln_engine_input_count(const kiln_engine* engine, size_t* count) {
  return count_items(engine, inputs_of, count);
}

kiln_status kiln_engine_input(const kiln_engine* engine, size_t index, kiln_tensor_info* info) {
  return describe_tensor(engine, inputs_of, index, info);
}

kiln_status kiln_engine_output_count(const kiln_engine* engine, size_t* count) {
  return count_items(engine, outputs_of, count);
}

kiln_status kiln_engine_output(const kiln_engine* engine, size_t index, kiln_tensor_info* info) {
  return describe_tensor(engine, outputs_of, index, info);
}

kiln_status kiln_engine_weight_count(const kiln_engine* engine, size_t* count) {
  return count_items(engine, weights_of, count);
}

kiln_status kiln_engine_weight(const kiln_engine* engine, size_t index, kiln_tensor_info* info) {
  return describe_tensor(engine, weights_of, index, info);
}

kiln_status kiln_engine_metadata_count(const kiln_engine* engine, size_t* count) {
  return count_items(engine, metadata_of, count);
}

kiln_status kiln_engine_metadata(const kiln_engine* engine, size_t index, const char** key, const char** value) {
  return status_of([&] {
    const auto& pair = item_of(required(engine, "engine")->metadata, index);
    *required(key, "key") = pair.first.c_str();
    *required(value, "value") = pair.second.c_str();
  });
}

kiln_status kiln_engine_device(const kiln_engine* engine, DLDevice* device) {
  return status_of([&] {
    constexpr std::string_view kGpu = "cuda:";
    const std::string name = required(engine, "engine")->value.device();
    *required(device, "device") =
        name.starts_with(kGpu) ? DLDevice{kDLCUDA, std::stoi(name.substr(kGpu.size()))} : DLDevice{kDLCPU, 0};
  });
}

kiln_status kiln_engine_summary(const kiln_engine* engine, char** text) {
  return status_of([&] {
    *required(text, "text") = nullptr;
    const std::string summary = required(engine, "engine")->value.summary();
    *text = static_cast<char*>(malloc_copy(summary.c_str(), summary.size() + 1));
  });
}

kiln_status kiln_engine_refit(kiln_engine* engine, const char* const* names, const DLTensor* tensors, size_t count) {
  return status_of([&] {
    kiln::Engine& target = required(engine, "engine")->value;
    target.refit(named_tensors(target, names, tensors, count));
  });
}

kiln_status kiln_engine_refit_from_file(kiln_engine* engine, const char* path) {
  return status_of([&] { required(engine, "engine")->value.refit(std::string(required(path, "path"))); });
}

kiln_status kiln_engine_refit_and_calibrate(kiln_engine* engine, const char* path, const char* calibration) {
  return status_of([&] {
    kiln::Dataset samples;
    samples.path = required(calibration, "calibration");
    required(engine, "engine")->value.refit(std::string(required(path, "path")), samples);
  });
}

kiln_status kiln_engine_finish_calibration(kiln_engine* engine) {
  return status_of([&] { required(engine, "engine")->value.finish_calibration(); });
}

kiln_status kiln_context_create(const kiln_engine* engine, kiln_context** context) {
  return make_context(engine, {}, context);
}

kiln_status kiln_context_create_on_stream(const kiln_engine* engine, void* stream, kiln_context** context) {
  return make_context(engine, stream, context);
}

kiln_status kiln_context_bind(kiln_context* context, const char* name, const DLTensor* buffer) {
  return status_of([&] {
    const kiln::TensorView view = view_named(required(name, "name"), *required(buffer, "buffer"));
    required(context, "context")->value.bind(name, view);
  });
}

kiln_status kiln_context_output_shape(kiln_context* context, const char* name, int64_t* shape, int32_t ndim) {
  return status_of([&] {
    const kiln::Ints sizes = required(context, "context")->value.output_shape(required(name, "name"));
    if (std::ssize(sizes) != ndim) {
      kiln::refuse("'{}' has {} dimensions, not {}", kiln::printable(name), sizes.size(), ndim);
    }
    if (ndim > 0) std::ranges::copy(sizes, required(shape, "shape"));
  });
}

kiln_status kiln_context_enqueue(kiln_context* context) {
  return status_of([&] { required(context, "context")->value.enqueue(); });
}

kiln_status kiln_context_synchronize(kiln_context* context) {
  return status_of([&] { required(context, "context")->value.synchronize(); });
}

void kiln_context_destroy(kiln_context* context) { destroy(context); }
