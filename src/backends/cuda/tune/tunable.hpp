#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

/// The element of a step's input that lies `offset` elements after its first.
using ElementReader = std::function<double(std::size_t input, std::int64_t offset)>;

/// Where element `index`, in row-major order, lies in a view.
std::int64_t offset_of(std::int64_t index, const Ints& shape, const Ints& strides);

/// A MatMul's weights as its kernel holds them, for another kernel to read.
struct SharedMatrix {
  PackedWeights memory;  ///< Null if they are read in place.
  /// Source of `u64 chunk_offset(u32 n, u32 chunk)`, which says where 16 bytes of the weights of result `n` lie. Empty
  /// for a row-major [N, K].
  std::string offset_source = {};
};

/// A kernel with interchangeable variants, among which the tuner chooses for each of the profile's shapes. A variant is
/// a short name without spaces, such as "128x64k2". Each takes every shape and needs no weights of its own.
class TunableKernel : public Kernel {
 public:
  /// The variant for outputs of about `size` elements.
  struct Choice {
    std::int64_t size = 0;
    std::string variant;
    std::vector<Function> functions;
  };

  /// "mma_conv"
  virtual std::string family() const = 0;
  /// Whatever decides the variants' speed, besides the family and the operands' types, shapes and strides.
  virtual std::string signature() const = 0;
  /// The variants worth timing at these shapes, the likeliest first: that one is taken when nothing is timed.
  virtual std::vector<std::string> candidates(const Arguments& shapes) const = 0;
  /// The code of a variant, which may have been listed for other shapes.
  virtual std::vector<KernelSource> sources(const std::string& variant) const = 0;
  /// `choice.functions` are its `sources`, compiled. The launch must hold its own copies of them.
  virtual std::unique_ptr<Launch> bind_choice(const Choice& choice, const Arguments& shapes,
                                              const Bindings& symbols) const = 0;
  /// Some elements of the first output, by row-major index, computed on the host.
  /// Where a kernel gives none, the tuner checks its winner against the first candidate.
  virtual std::vector<double> expected(const Arguments& /*shapes*/, const Bindings& /*symbols*/,
                                       const ElementReader& /*read*/, const Ints& /*indices*/) const {
    return {};
  }

  /// A guess at a variant's time, in any unit; 0 if the kernel has no model of it.
  virtual double estimate(const std::string& /*variant*/, const Arguments& /*shapes*/) const { return 0; }

  /// Of a MatMul by a constant matrix; nothing if no other kernel could read it.
  virtual std::optional<SharedMatrix> matrix() const { return std::nullopt; }

  std::string name() const final;
  std::string source() const final;
  bool is_idle(const Bindings& symbols) const final { return idles_at && idles_at(symbols); }
  /// Between two tuned sizes, binds the choice of the one with the lower estimate, or else of the nearer.
  std::unique_ptr<Launch> bind(const Arguments& shapes, const Bindings& symbols) const final;

  /// Filled by the tuner; the choice for the `opt` shapes is first.
  std::vector<Choice> choices;
  /// Set where steps take turns by shape.
  std::function<bool(const Bindings&)> idles_at;
};

}  // namespace kiln::cuda
