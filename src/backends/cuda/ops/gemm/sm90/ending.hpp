// What a GEMM's kernel may do with its tiles besides storing them: the work of the node that reads its result.
#pragma once

#include <string>
#include <vector>

#include "backends/cuda/jit/config_struct.hpp"
#include "backends/cuda/ops/gemm/sm90/plan.hpp"

namespace kiln::cuda::hopper {

/// The node's result is the step's first output, and the GEMM's is the second if it is stored too.
class Ending {
 public:
  Ending(const Node& node, bool stores_gemm) : node_(&node), stores_gemm_(stores_gemm) {}
  virtual ~Ending() = default;

  const Node& node() const { return *node_; }
  bool stores_gemm() const { return stores_gemm_; }

  /// "pool" makes the family "wgmma+pool", whose Store is the template PoolStore of pool_store.cuh.
  virtual std::string name() const = 0;
  /// The step's last inputs, which the kernel finds as `ending_inputs`.
  virtual std::vector<Operand> inputs() const { return {}; }
  /// The GEMM's rows, for a result of this shape.
  virtual std::int64_t gemm_rows(const Ints& result) const = 0;
  /// In any order. It is empty for all numbers of rows, or for none.
  virtual std::vector<Tile> tiles(const Problem& problem, const DeviceProperties& device) const = 0;
  virtual double microseconds(const Tile& tile, const Problem& problem, const DeviceProperties& device) const = 0;
  virtual void define(ConfigStruct& config, const Tile& tile) const = 0;
  virtual LaunchShape launch_shape(const Tile& tile, const Problem& problem, const DeviceProperties& device) const = 0;

 private:
  const Node* node_;
  bool stores_gemm_;
};

/// Of the GEMM and a max Pool, or a Norm of each row, of its result. Null if the kernel cannot do that node's work.
std::shared_ptr<const Ending> make_pool_ending(const Plan& plan, const Node& pool, const DeviceProperties& device);
std::shared_ptr<const Ending> make_norm_ending(const Plan& plan, const Node& norm, bool stores_gemm,
                                               const Device& device);

}  // namespace kiln::cuda::hopper
