#include "backends/cuda/ops/gemm/sm90/launch.hpp"

#include <optional>

#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

class ProductLaunch final : public Launch {
 public:
  ProductLaunch(std::shared_ptr<const Layer> layer, const Tile& tile, bool reverse, std::vector<Function> functions,
                const Arguments& shapes, const Bindings& symbols)
      : layer_(std::move(layer)), plan_(layer_->plan), functions_(std::move(functions)) {
    if (shapes.outputs[0].size() == 0) return;
    gemm_.emplace(*layer_, tile, reverse, shapes, symbols);
    if (!plan_.terms[0].repack.empty()) bind_repack(plan_.terms[0], shapes, symbols);
    const Problem problem = layer_->problem_at(shapes.outputs[0].shape);
    shape_ = {{static_cast<unsigned>(narrow_size(tile.blocks(problem, layer_->device))), 1, 1},
              {static_cast<unsigned>(tile.threads()), 1, 1},
              static_cast<unsigned>(tile.shared_bytes(problem)),
              static_cast<unsigned>(tile.split)};
  }

  std::size_t workspace_bytes() const override { return std::size_t{repack_.chunks} * 16; }

  void run(const Arguments& arguments, Queue& queue) override {
    if (repack_.chunks) {
      repack_.fault_sink = {arguments.fault_word, arguments.fault_tag};
      for (std::size_t i = 0; i < plan_.terms[0].input_count; ++i) repack_.inputs[i].data = arguments.inputs[i].data;
      repack_.output = arguments.workspace;
      launch(queue, functions_[1], {{repack_blocks_, 1, 1}, {kRepackThreads, 1, 1}}, repack_);
    }
    launch(queue, functions_[0], shape_, gemm_->at(arguments));
  }

 private:
  void bind_repack(const Term& term, const Arguments& shapes, const Bindings& symbols) {
    const Ints shape = evaluate(term.input_shape, symbols);
    const Ints packed = evaluate(packed_shape(term, plan_.output.shape), symbols);
    for (std::size_t i = 0; i < term.input_count; ++i) repack_.inputs[i] = strided_over(shapes.inputs[i], shape);
    const std::int64_t pixel_chunks = term.packed_channels * plan_.element_bytes() / 16;
    repack_.chunks = narrow_size(packed[0] * packed[1] * packed[2] * pixel_chunks);
    const int pixels = staged_pixels(narrow_size(term.axes[1].fold), narrow_size(16 * pixel_chunks));
    repack_blocks_ = ceil_div(repack_.chunks, pixels ? pixels * pixel_chunks : kRepackThreads);
    repack_.packed_height = packed[1];
    repack_.packed_width = packed[2];
    repack_.height = shape[1];
    repack_.width = shape[2];
    repack_.pad_y = narrow_size(term.axes[0].pad_begin.evaluate(symbols));
    repack_.pad_x = narrow_size(term.axes[1].pad_begin.evaluate(symbols));
    repack_.pad_value = narrow_size(term.pad_value);
  }

  std::shared_ptr<const Layer> layer_;
  const Plan& plan_;
  std::vector<Function> functions_;
  std::optional<GemmBinding> gemm_;
  LaunchShape shape_;
  RepackParameters repack_{};
  unsigned repack_blocks_ = 0;
};

}  // namespace

std::unique_ptr<Launch> make_launch(std::shared_ptr<const Layer> layer, const Tile& tile, bool reverse,
                                    std::vector<Function> functions, const Arguments& shapes, const Bindings& symbols) {
  return std::make_unique<ProductLaunch>(std::move(layer), tile, reverse, std::move(functions), shapes, symbols);
}

}  // namespace kiln::cuda::hopper
