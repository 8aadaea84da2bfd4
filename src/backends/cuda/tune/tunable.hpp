#pragma once

#include <any>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

struct Rivalry;

/// A MatMul's weights as its kernel holds them, for another kernel to read.
struct SharedMatrix {
  PackedWeights memory;  ///< Null if they are read in place.
  /// Source of `u64 chunk_offset(u32 n, u32 chunk)`, which says where 16 bytes of the weights of result `n` lie. Empty
  /// for a row-major [N, K].
  std::string offset_source = {};
};

/// One form of a kernel. Each takes every shape, and needs no weights of its own.
struct Variant {
  std::string name;  ///< Short and without spaces, such as "128x64k2". Caches hold this.
  std::any fields;   ///< The kernel's own struct.

  template <class Fields>
  const Fields& as() const {
    return std::any_cast<const Fields&>(fields);
  }
};

/// The variant for outputs of about `size` elements.
struct Choice {
  std::int64_t size = 0;
  Variant variant;
  std::vector<Function> functions;
};

/// A kernel with interchangeable variants, among which the tuner chooses for each of the profile's shapes.
class TunableKernel : public Kernel {
 public:
  /// "wgmma"
  virtual std::string family() const = 0;
  /// Whatever decides the variants' speed, besides the family and the operands' types, shapes and strides.
  virtual std::string signature() const = 0;
  /// The variants worth timing at these shapes, the likeliest first: that one is taken when nothing is timed.
  virtual std::vector<Variant> candidates(const Arguments& shapes) const = 0;
  /// The code of a variant, which may have been listed for other shapes.
  virtual std::vector<KernelSource> sources(const Variant& variant) const = 0;
  /// `choice.functions` are its `sources`, compiled. The launch must hold its own copies of them.
  virtual std::unique_ptr<Launch> bind_choice(const Choice& choice, const Arguments& shapes,
                                              const Bindings& symbols) const = 0;

  /// A guess at a variant's time, in any unit; 0 if the kernel has no model of it.
  virtual double estimate(const Variant& /*variant*/, const Arguments& /*shapes*/) const { return 0; }

  /// Of a MatMul by a constant matrix; nothing if no other kernel could read it.
  virtual std::optional<SharedMatrix> matrix() const { return std::nullopt; }

  std::string name() const final;
  std::string source() const final;
  bool is_idle(const Bindings& symbols) const final;
  /// Between two tuned sizes, binds the choice of the one with the lower estimate, or else of the nearer.
  std::unique_ptr<Launch> bind(const Arguments& shapes, const Bindings& symbols) const final;

  /// Filled by the tuner; the choice for the `opt` shapes is first.
  std::vector<Choice> choices;
  /// Set where steps take turns by shape.
  std::function<bool(const Bindings&)> idles_at;
  /// Set where the kernel is on one of several routes, which the tuner races.
  std::shared_ptr<Rivalry> rivalry;
  std::size_t route = 0;
  /// Its step without the kernel, and before any buffer moved into another: what the tuner checks.
  Step as_lowered;
};

}  // namespace kiln::cuda
