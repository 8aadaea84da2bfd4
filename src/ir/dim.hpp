// Symbolic sizes.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kiln/tensor.hpp"

namespace kiln {

/// The values of symbols in one run.
class Bindings {
 public:
  void set(std::string_view symbol, std::int64_t value);
  std::optional<std::int64_t> find(std::string_view symbol) const;
  const std::vector<std::pair<std::string, std::int64_t>>& entries() const { return entries_; }
  bool operator==(const Bindings&) const = default;

 private:
  std::vector<std::pair<std::string, std::int64_t>> entries_;
};

/// An immutable int64 expression over named symbols, held in a canonical form: `a == b` means that they are equal for
/// every binding, and `a != b` only that this could not be shown.
class Dim {
 public:
  static constexpr std::int64_t kUnbounded = std::numeric_limits<std::int64_t>::max();

  Dim(std::int64_t value = 0) : constant_(value) {}  // NOLINT(google-explicit-constructor)
  /// A symbol is identified by its name. Whoever binds it checks the range.
  static Dim symbol(std::string name, std::int64_t min = 0, std::int64_t max = kUnbounded);

  // Out of line, because reference counting in every caller doubles the compile time.
  Dim(const Dim& other);
  Dim(Dim&& other) noexcept;
  Dim& operator=(const Dim& other);
  Dim& operator=(Dim&& other) noexcept;
  ~Dim();

  bool is_constant() const { return !sum_; }
  /// Refuses a size that is not constant.
  std::int64_t value() const;
  /// The name, if this is a bare symbol; else empty.
  std::string_view symbol_name() const;
  /// The symbols that it depends on, sorted by name.
  std::vector<Dim> symbols() const;
  /// Bounds that hold for every binding; plus or minus kUnbounded where there is none.
  std::int64_t min() const;
  std::int64_t max() const;

  std::int64_t evaluate(const Bindings& bindings) const;
  /// Empty if a symbol is not bound.
  std::optional<std::int64_t> try_evaluate(const Bindings& bindings) const;
  std::size_t hash() const;
  bool operator==(const Dim& other) const;

  struct Sum;  ///< Defined in dim_terms.hpp.
  explicit Dim(std::shared_ptr<const Sum> sum);
  const Sum* sum() const { return sum_.get(); }

 private:
  std::int64_t constant_ = 0;
  std::shared_ptr<const Sum> sum_;
};

Dim operator+(const Dim& a, const Dim& b);
Dim operator-(const Dim& a, const Dim& b);
Dim operator-(const Dim& a);
Dim operator*(const Dim& a, const Dim& b);
/// Rounds down; a zero divisor gives 0.
Dim floor_div(const Dim& a, const Dim& b);
Dim ceil_div(const Dim& a, const Dim& b);
/// Has the sign of `b`.
Dim mod(const Dim& a, const Dim& b);
Dim min(const Dim& a, const Dim& b);
Dim max(const Dim& a, const Dim& b);
/// `b` where `a` is 1, else `a`.
Dim broadcast(const Dim& a, const Dim& b);
/// The whole part of `size` * (`numerator` / `denominator`) with each step rounded to float32, which is how runtimes
/// scale an image. It is 0 unless all three are positive.
Dim scale_in_float(const Dim& size, const Dim& numerator, const Dim& denominator);
/// `a / b`, if the division is exact by algebra alone.
std::optional<Dim> exact_div(const Dim& a, const Dim& b);
bool provably_less_equal(const Dim& a, const Dim& b);
std::string to_string(const Dim& dim);

using Shape = std::vector<Dim>;

Shape to_shape(std::span<const std::int64_t> sizes);
bool is_static(std::span<const Dim> shape);
/// Refuses a shape that is not static.
Ints static_sizes(std::span<const Dim> shape);
Ints evaluate(std::span<const Dim> shape, const Bindings& bindings);
Dim product(std::span<const Dim> shape);
Shape dense_strides(std::span<const Dim> shape);
/// "[batch, 3, 224]"
std::string to_string(std::span<const Dim> shape);

}  // namespace kiln

template <>
struct std::hash<kiln::Dim> {
  std::size_t operator()(const kiln::Dim& dim) const noexcept { return dim.hash(); }
};
