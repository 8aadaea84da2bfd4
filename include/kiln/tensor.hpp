#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace kiln {

/// Element types. Each element of a 4-bit type takes a whole byte.
enum class DType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kBool,
  kInt4,
  kUInt4,
  kFloat8E4M3FN,
  kFloat8E4M3FNUZ,
  kFloat8E5M2,
  kFloat8E5M2FNUZ,
  kFloat4E2M1FN,
};

/// The NumPy name, such as "float32".
std::string_view to_string(DType dtype);
std::optional<DType> parse_dtype(std::string_view name);
std::size_t size_of(DType dtype);
bool is_float(DType dtype);
bool is_integer(DType dtype);

using Ints = std::vector<std::int64_t>;

/// The product of `shape`. Throws if a size is negative or the product overflows.
std::int64_t element_count(std::span<const std::int64_t> shape);

/// Row-major strides, in elements.
Ints dense_strides(std::span<const std::int64_t> shape);

/// Where a tensor's bytes live.
struct Memory {
  int cuda_device = -1;  ///< -1 is the host.

  static Memory host() { return {}; }
  static Memory cuda(int device = 0) { return {device}; }
  bool is_host() const { return cuda_device < 0; }
  bool operator==(const Memory&) const = default;
};

/// A window on elements that someone else owns.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Ints shape;
  Ints strides = {};  ///< In elements; empty means row-major.
  Memory memory = {};

  std::int64_t size() const { return element_count(shape); }
  std::size_t bytes() const { return static_cast<std::size_t>(size()) * size_of(dtype); }
  bool is_dense() const;
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

/// A row-major array. Copies share their elements.
class Tensor {
 public:
  Tensor();
  /// Allocates host memory, aligned for vector loads and not initialised.
  Tensor(DType dtype, Ints shape);
  /// Uses `data` in place and keeps its owner alive.
  Tensor(DType dtype, Ints shape, std::shared_ptr<void> data, Memory memory = {});
  Tensor(const Tensor& other);
  Tensor(Tensor&& other) noexcept;
  Tensor& operator=(const Tensor& other);
  Tensor& operator=(Tensor&& other) noexcept;
  ~Tensor();

  static Tensor zeros(DType dtype, Ints shape);
  /// A row-major copy of a view of host memory.
  static Tensor copy_of(const TensorView& view);
  /// Converts `values` to `dtype`. A single value fills the whole shape.
  static Tensor from_doubles(DType dtype, Ints shape, const std::vector<double>& values);
  static Tensor from_ints(DType dtype, Ints shape, const Ints& values);

  DType dtype() const { return dtype_; }
  const Ints& shape() const { return shape_; }
  Memory memory() const { return memory_; }
  std::int64_t size() const { return element_count(shape_); }
  std::size_t bytes() const { return static_cast<std::size_t>(size()) * size_of(dtype_); }
  void* data() const { return data_.get(); }
  template <class T>
  T* as() const {
    return static_cast<T*>(data());
  }

  TensorView view() const;
  /// The same elements under another shape.
  Tensor reshaped(Ints shape) const;
  /// The elements of a host tensor, converted.
  Tensor cast(DType dtype) const;
  std::vector<double> to_doubles() const;
  Ints to_ints() const;

 private:
  DType dtype_ = DType::kFloat32;
  Ints shape_ = {0};
  std::shared_ptr<void> data_;
  Memory memory_;
};

}  // namespace kiln
