#include "backends/cuda/ops/gemm/sm90/launch.hpp"

#include <algorithm>
#include <optional>

#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

class ProductLaunch final : public Launch {
 public:
  ProductLaunch(GemmForm form, const Tile& tile, std::vector<Function> functions, const Arguments& shapes,
                const Bindings& symbols)
      : form_(std::move(form)), plan_(form_.layer->plan), functions_(std::move(functions)) {
    if (shapes.outputs[0].size() == 0) return;
    const Layer& layer = *form_.layer;
    const TensorView output = has_output()
                                  ? shapes.outputs.back()
                                  : TensorView{nullptr, plan_.output.dtype(), evaluate(plan_.output.shape, symbols),
                                               evaluate(plan_.output.strides, symbols)};
    gemm_.emplace(layer, tile, form_.reverse, shapes, output, symbols);
    if (!plan_.terms[0].repack.empty()) bind_repack(plan_.terms[0], shapes, symbols);
    const Problem problem = plan_.problem_at(output.shape);
    shape_ = form_.ending ? form_.ending->launch_shape(tile, problem, layer.device)
                          : LaunchShape{{static_cast<unsigned>(narrow_size(tile.blocks(problem, layer.device))), 1, 1},
                                        {static_cast<unsigned>(tile.threads()), 1, 1},
                                        static_cast<unsigned>(tile.shared_bytes(problem)),
                                        static_cast<unsigned>(tile.cluster())};
  }

  std::size_t workspace_bytes() const override { return std::size_t{repack_.chunks} * 16; }

  void run(const Arguments& arguments, Queue& queue) override {
    if (repack_.chunks) {
      repack_.fault_sink = {arguments.fault_word, arguments.fault_tag};
      for (std::size_t i = 0; i < plan_.terms[0].input_count; ++i) repack_.inputs[i].data = arguments.inputs[i].data;
      repack_.output = arguments.workspace;
      launch(queue, functions_[1], {{repack_blocks_, 1, 1}, {kRepackThreads, 1, 1}}, repack_);
    }
    ProductParameters& p = gemm_->at(arguments, has_output() ? arguments.outputs.back().data : nullptr);
    if (form_.ending) {
      const TensorView& result = arguments.outputs[0];
      std::ranges::transform(std::span(arguments.inputs).subspan(plan_.inputs.size()), p.ending_inputs,
                             &TensorView::data);
      p.ending_output = result.as<char>();
      p.ending_pitch = row_pitch(result) * plan_.problem.out_bytes;
    }
    launch(queue, functions_[0], shape_, p);
  }

 private:
  bool has_output() const { return !form_.ending || form_.ending->stores_gemm(); }

  void bind_repack(const Term& term, const Arguments& shapes, const Bindings& symbols) {
    const Ints shape = evaluate(term.input_shape, symbols);
    const Ints packed = evaluate(packed_shape(term, plan_.output.shape), symbols);
    for (std::size_t i = 0; i < term.input_count; ++i) {
      auto& strides = (repack_.inputs[i] = strided_over(shapes.inputs[i], shape)).strides;
      if (term.is_volume()) std::rotate(strides + 1, strides + 2, strides + 4);
    }
    const std::int64_t pixel_chunks = term.packed_channels * plan_.element_bytes() / 16;
    repack_.chunks = narrow_size(element_count(packed) / packed.back() * pixel_chunks);
    const int pixels = staged_pixels(narrow_size(term.axes[1].fold), narrow_size(16 * pixel_chunks));
    repack_blocks_ = ceil_div(repack_.chunks, pixels ? pixels * pixel_chunks : kRepackThreads);
    repack_.packed_height = packed.end()[-3];
    repack_.packed_width = packed.end()[-2];
    repack_.depth = term.is_volume() ? shape[1] : 1;
    repack_.height = shape.end()[-3];
    repack_.width = shape.end()[-2];
    repack_.pad_y = narrow_size(term.axes[0].pad_begin.evaluate(symbols));
    repack_.pad_x = narrow_size(term.axes[1].pad_begin.evaluate(symbols));
    repack_.pad_value = narrow_size(term.pad_value);
  }

  GemmForm form_;
  const Plan& plan_;
  std::vector<Function> functions_;
  std::optional<GemmBinding> gemm_;
  LaunchShape shape_;
  RepackParameters repack_{};
  unsigned repack_blocks_ = 0;
};

}  // namespace

std::unique_ptr<Launch> make_launch(GemmForm form, const Tile& tile, std::vector<Function> functions,
                                    const Arguments& shapes, const Bindings& symbols) {
  return std::make_unique<ProductLaunch>(std::move(form), tile, std::move(functions), shapes, symbols);
}

}  // namespace kiln::cuda::hopper
