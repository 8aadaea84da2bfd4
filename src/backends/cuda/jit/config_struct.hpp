// The struct that a kernel's template takes, as CUDA source.
#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "kiln/tensor.hpp"

namespace kiln::cuda {

class ConfigStruct {
 public:
  void type(std::string_view name, DType dtype);
  /// An int, a bool or a double, as `value` is.
  void constant(std::string_view name, std::integral auto value) { integer(name, static_cast<std::int64_t>(value)); }
  void constant(std::string_view name, bool value);
  void constant(std::string_view name, double value);
  /// A member function that returns `expression`. `signature` is like "rows()" or "offset(u32 row)".
  void function(std::string_view signature, std::string_view expression);
  void static_function(std::string_view signature, std::string_view expression);
  void append(std::string_view members) { members_ += members; }

  const std::string& members() const { return members_; }
  /// `head` is its name and any base.
  std::string text(std::string_view head) const;

 private:
  void integer(std::string_view name, std::int64_t value);

  std::string members_;
};

/// "ArgReduce" for "arg_reduce".
std::string camel_case(std::string_view name);

}  // namespace kiln::cuda
