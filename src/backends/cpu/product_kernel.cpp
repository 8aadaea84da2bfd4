#include "backends/cpu/product_kernel.hpp"

#include "backends/cpu/gemm.hpp"
#include "backends/cpu/pairing.hpp"
#include "backends/cpu/tile_gemm.hpp"
#include "backends/cpu/winograd.hpp"
#include "support/format.hpp"

namespace kiln::cpu {

std::string_view algorithm_name(Algorithm algorithm) {
  if (algorithm == Algorithm::kDirect) return "direct";
  return algorithm == Algorithm::kWinograd2 ? "winograd2" : "winograd4";
}

std::string ProductKernel::name() const {
  const std::string_view method = product_.paired ? "paired" : product_.splits ? "split" : algorithm_name(algorithm_);
  if (!product_.conv && method == "direct") return format("matmul_{}", device().set.name);
  return format("{}_{}_{}", product_.conv ? "conv" : "matmul", method, device().set.name);
}

void ProductKernel::allow_shortcuts(const Bindings& symbols) {
  const Ints shape = evaluate(product_.node->output().shape(), symbols);
  if (const int tile = integer_winograd_tile(product_, device(), shape); tile != 0) {
    algorithm_ = tile == 2 ? Algorithm::kWinograd2 : Algorithm::kWinograd4;
  }
  const Ints left = evaluate(product_.inputs[0].shape, symbols);
  if (algorithm_ != Algorithm::kDirect || is_mostly_padding(product_.slides(left, shape, symbols))) return;
  const Ints right = evaluate(product_.right.shape, symbols);
  const Index rows = count_of(shape, 0, shape.size() - 1);
  const bool has_one_matrix = product_.conv || count_of(right, 0, right.size() - 2) == 1;
  product_.paired = suits_pairing(product_, device(), rows);
  product_.splits =
      !runs_by_rows_ && suits_splitting(product_, device(), has_one_matrix ? rows : shape.end()[-2], right);
}

std::size_t ProductKernel::weight_bytes() const {
  if (!product_.weights) return 0;
  if (algorithm_ != Algorithm::kDirect) return winograd_weight_bytes(product_, tile());
  const Ints& shape = product_.weights->shape;
  const Index panels = count_of(shape, 0, shape.size() - 2) * product_.layout(device(), shape).matrix_bytes();
  return static_cast<std::size_t>(panels) + (product_.excess ? product_.excess->bytes() : 0);
}

void ProductKernel::pack(WeightArena& arena, const std::function<void(const Tensor&)>& release) {
  if (!product_.weights) return;
  if (algorithm_ == Algorithm::kDirect) {
    pack_panels(arena);
  } else {
    packed_ = arena.take(weight_bytes());
    pack_winograd(device(), product_, tile(), packed_.get());
  }
  release(product_.weights_owner);
}

void ProductKernel::pack_panels(WeightArena& arena) {
  const TensorView& weights = *product_.weights;
  std::shared_ptr<ExcessWeights> excess;
  if (weights.dtype == DType::kInt8 && !device().set.has_byte_dots() &&
      device().routines.multiply(Word::kSmallBytes, 1) != nullptr && has_few_large_pairs(weights)) {
    product_.excess = excess = std::make_shared<ExcessWeights>();
  }
  packed_ = arena.take(weight_bytes());
  const PanelLayout layout = product_.layout(device(), weights.shape);
  PanelPacker(layout, weights).run(device(), address(weights), packed_.get());
  if (excess) *excess = ExcessWeights(layout, count_of(weights.shape, 0, weights.shape.size() - 2), packed_.get());
  if (product_.paired && !balance_weights(device(), layout, packed_.get())) {
    product_.paired = false;
    PanelPacker(product_.layout(device(), weights.shape), weights).run(device(), address(weights), packed_.get());
  }
}

Runner ProductKernel::plan(const Arguments& shapes, const Bindings& symbols) const {
  if (algorithm_ != Algorithm::kDirect)
    return plan_winograd(device(), product_, tile(), packed_.get(), shapes, symbols);
  const TensorView& right = product_.weights ? *product_.weights : shapes.inputs.back();
  return product_.tile_kind(device(), right.shape) ? plan_direct<TileGemm>(right, shapes, symbols)
                                                   : plan_direct<Gemm>(right, shapes, symbols);
}

template <class Multiplier>
Runner ProductKernel::plan_direct(const TensorView& right, const Arguments& shapes, const Bindings& symbols) const {
  const std::size_t skipped = product_.prologue ? product_.prologue->inputs.size() - 1 : 0;
  std::vector<TensorView> inputs(shapes.inputs.begin() + skipped,
                                 shapes.inputs.begin() + skipped + product_.inputs.size());
  if (product_.prologue) inputs[0] = dense_view(DType::kFloat32, evaluate(product_.inputs[0].shape, symbols));
  Workspace workspace(device());
  Multiplier gemm(device(), product_, inputs, right.shape, shapes.outputs[0], symbols, workspace);
  if (product_.prologue)
    gemm.bind_prologue(product_.prologue->program, std::span(shapes.inputs).first(skipped + 1), inputs[0]);
  std::optional<PanelPacker> packer;
  if (!product_.weights) packer.emplace(product_.layout(device(), right.shape), right);
  const Workspace::Part panels = workspace.shared(packer ? packer->bytes() : 0);
  return {[this, gemm = std::move(gemm), packer, panels, skipped](const Arguments& arguments) {
            if (packer) packer->run(device(), address(arguments.inputs.back()), panels.in(arguments.workspace));
            gemm.run_all({gemm.stage(address(arguments.inputs[0]), arguments.workspace),
                          packer ? panels.in(arguments.workspace) : packed_.get(),
                          {arguments.inputs.data() + skipped, address(arguments.outputs[0])},
                          arguments.workspace,
                          arguments.inputs.data()});
          },
          workspace.bytes()};
}

bool multiplies_in_bfloats(const Product& product, const Device& device) {
  if (!device.set.bfloat_dots || !product.weights || product.weights->dtype != DType::kBFloat16) return false;
  return product.weights->shape.back() >= kFewestBFloatTerms && product.weights->size() > 0;
}

Step product_step(const std::shared_ptr<Device>& device, Product product) {
  product.rounds = multiplies_in_bfloats(product, *device);
  Step step = {.nodes = {product.node},
               .inputs = product.prologue ? product.prologue->inputs : std::vector{product.inputs[0]},
               .outputs = {whole(product.node->output())},
               .precision = product.precision()};
  step.inputs.insert(step.inputs.end(), product.inputs.begin() + 1, product.inputs.end());
  if (!product.weights) step.inputs.push_back(product.right);
  if (product.prologue) step.nodes.push_back(&product.node->inputs[0].node());
  step.kernel = std::make_shared<ProductKernel>(device, std::move(product));
  return step;
}

}  // namespace kiln::cpu
