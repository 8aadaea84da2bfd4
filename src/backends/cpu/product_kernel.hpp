#pragma once

#include "backends/cpu/product.hpp"

namespace kiln::cpu {

enum class Algorithm { kDirect, kWinograd2, kWinograd4 };
std::string_view algorithm_name(Algorithm algorithm);

/// A MatMul or a dense or grouped Conv. Its step's inputs are the product's, and then a right operand that varies. A
/// prologue's inputs stand in place of the left operand.
class ProductKernel final : public CpuKernel {
 public:
  /// With `runs_by_rows`, its weights are for another kernel's `Gemm::run_rows`.
  ProductKernel(std::shared_ptr<Device> device, Product product, bool runs_by_rows = false)
      : CpuKernel(std::move(device)), product_(std::move(product)), runs_by_rows_(runs_by_rows) {}

  const Product& product() const { return product_; }
  /// Takes effect with the next `pack`.
  void choose(Algorithm algorithm) { algorithm_ = algorithm; }

  std::string name() const override;
  std::size_t weight_bytes() const override;
  bool takes_windows() const override { return true; }
  void allow_shortcuts(const Bindings& symbols) override;
  void pack(WeightArena& arena, const std::function<void(const Tensor&)>& release) override;
  Runner plan(const Arguments& shapes, const Bindings& symbols) const override;

  std::span<const std::byte> packed() const { return {packed_.get(), weight_bytes()}; }

 private:
  void pack_panels(WeightArena& arena);
  template <class Multiplier>
  Runner plan_direct(const TensorView& right, const Arguments& shapes, const Bindings& symbols) const;
  int tile() const { return algorithm_ == Algorithm::kWinograd2 ? 2 : 4; }

  Product product_;
  bool runs_by_rows_;
  Algorithm algorithm_ = Algorithm::kDirect;
  std::shared_ptr<std::byte> packed_;
};

/// Whether its step would round the left operand to BF16, for this processor's BF16 instructions.
bool multiplies_in_bfloats(const Product& product, const Device& device);

Step product_step(const std::shared_ptr<Device>& device, Product product);

}  // namespace kiln::cpu
