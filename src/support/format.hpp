// Message formatting. Only fmt's light core header is seen here; format.cpp holds the rest.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "kiln/error.hpp"

namespace kiln {

std::string format_packed(fmt::string_view pattern, fmt::format_args arguments);
[[noreturn]] void throw_value_error(fmt::string_view pattern, fmt::format_args arguments);
[[noreturn]] void throw_error(fmt::string_view pattern, fmt::format_args arguments);

/// An object rather than a function, so that argument-dependent lookup never finds std::format beside it.
inline constexpr struct Formatter {
  template <class... Args>
  std::string operator()(fmt::format_string<const Args&...> pattern, const Args&... args) const {
    return format_packed(pattern, fmt::make_format_args(args...));
  }
} format;

/// Refuses a model, a setting or an input.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<const Args&...> pattern, const Args&... args) {
  throw_value_error(pattern, fmt::make_format_args(args...));
}

/// Reports a failure of the machine, or of this library.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> pattern, const Args&... args) {
  throw_error(pattern, fmt::make_format_args(args...));
}

/// Runs `work`, and puts "`where()`: " before the message of any kiln::Error that it throws.
template <class Where, class Work>
decltype(auto) with_context(const Where& where, const Work& work) {
  try {
    return work();
  } catch (const ValueError& error) {
    refuse("{}: {}", where(), error.what());
  } catch (const Error& error) {
    fail("{}: {}", where(), error.what());
  }
}

/// "[1, 3, 224]"
std::string to_string(std::span<const std::int64_t> values);
std::string join(std::span<const std::string> parts, std::string_view separator = ", ");
std::string lowercase(std::string_view text);
/// Whether `given` is `name`, or that without TensorFlow's ":0".
bool names_tensor(std::string_view given, std::string_view name);
/// "97.5 MiB"
std::string format_bytes(std::size_t bytes);
/// `text` with its control characters escaped, so that a name from a model cannot steer a terminal.
std::string printable(std::string_view text);
/// " Did you mean 'x'?" for the candidate nearest to `name`, or nothing if none is near.
std::string suggestion(std::string_view name, std::span<const std::string> candidates);

}  // namespace kiln
