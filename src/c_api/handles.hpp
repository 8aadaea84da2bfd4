// The handles of kiln.h, and what every function does with its arguments and errors.
#pragma once

#include <cstdio>

#include "c_api/dlpack.hpp"
#include "kiln/engine.hpp"
#include "kiln/error.hpp"
#include "support/format.hpp"

// Each handle starts with a mark of its own, so that one of the wrong kind is an error rather than a crash.
struct kiln_config {
  static constexpr std::uint64_t kMark = 0x6b696c6e2d636667;
  std::uint64_t mark = kMark;
  kiln::Config value;
};

struct kiln_engine {
  static constexpr std::uint64_t kMark = 0x6b696c6e2d656e67;
  std::uint64_t mark = kMark;
  kiln::Engine value;
  // The caller gets pointers into these.
  std::vector<kiln::TensorSpec> weights = value.weights();
  std::map<std::string, std::string> metadata = value.metadata();
};

struct kiln_context {
  static constexpr std::uint64_t kMark = 0x6b696c6e2d637478;
  std::uint64_t mark = kMark;
  kiln::Context value;
};

struct kiln_state {
  static constexpr std::uint64_t kMark = 0x6b696c6e2d737461;
  std::uint64_t mark = kMark;
  kiln::State value;
};

struct kiln_generation {
  static constexpr std::uint64_t kMark = 0x6b696c6e2d67656e;
  std::uint64_t mark = kMark;
  kiln::Generation value;
  std::size_t texts = 0;
};

namespace kiln::c_api {

/// A fixed buffer, so that keeping a message cannot fail.
inline std::span<char> last_error() {
  thread_local char text[8192];
  return text;
}

template <class Work>
kiln_status status_of(const Work& work) noexcept {
  const auto failed = [](kiln_status status, const char* message) {
    std::snprintf(last_error().data(), last_error().size(), "%s", message);
    return status;
  };
  try {
    work();
    return KILN_OK;
  } catch (const ValueError& error) {
    return failed(KILN_INVALID, error.what());
  } catch (const std::exception& error) {
    return failed(KILN_FAILED, error.what());
  } catch (...) {
    return failed(KILN_FAILED, "a callback or a plugin threw an exception of an unknown type");
  }
}

template <class T>
T* required(T* pointer, std::string_view name) {
  if (!pointer) refuse("the argument `{}` is null", name);
  if constexpr (requires { T::kMark; }) {
    if (pointer->mark != T::kMark) refuse("the argument `{}` is a handle of another kind", name);
  }
  return pointer;
}

template <class Handle>
void destroy(Handle* handle) {
  if (handle && handle->mark == Handle::kMark) delete handle;
}

inline TensorView view_named(const char* name, const DLTensor& tensor) {
  return with_context([&] { return format("the tensor for '{}'", printable(name)); }, [&] { return view_of(tensor); });
}

inline Tensor on_host(const TensorView& view, const Engine& engine) {
  if (view.memory.is_host()) return Tensor::copy_of(view);
  if (!view.is_dense() || engine.device() != format("cuda:{}", view.memory.cuda_device)) {
    refuse("a tensor must be on the host, or row-major on the engine's GPU");
  }
  return engine.to_host({view.dtype, view.shape, {view.data, [](void*) {}}, view.memory});
}

/// Copies of `count` tensors, by name.
inline std::map<std::string, Tensor> named_tensors(const Engine& engine, const char* const* names,
                                                   const DLTensor* tensors, std::size_t count) {
  std::map<std::string, Tensor> copies;
  for (std::size_t i = 0; i < count; ++i) {
    const char* name = required(required(names, "names")[i], format("names[{}]", i));
    const Tensor copy = on_host(view_named(name, required(tensors, "tensors")[i]), engine);
    if (!copies.emplace(name, copy).second) refuse("'{}' is given twice", printable(name));
  }
  return copies;
}

}  // namespace kiln::c_api
