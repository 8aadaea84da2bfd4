#include "backends/cuda/ops/gemm/sm90/hopper.hpp"

#include <algorithm>
#include <utility>

#include "backends/cuda/ops/gemm/sm90/chain_kernel.hpp"
#include "backends/cuda/ops/gemm/sm90/launch.hpp"
#include "backends/cuda/ops/gemm/sm90/packing.hpp"
#include "backends/cuda/ops/gemm/sm90/sources.hpp"
#include "backends/cuda/ops/gemm/sm90/terms.hpp"
#include "backends/cuda/tune/tunable.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

class ProductKernel final : public TunableKernel {
 public:
  ProductKernel(GemmForm form, std::size_t weight_bytes)
      : form_(std::move(form)), layer_(*form_.layer), plan_(layer_.plan), weight_bytes_(weight_bytes) {}

  std::size_t weight_bytes() const override { return weight_bytes_; }
  bool skips_rows() const override { return plan_.token_rows > 0; }

  // Its pitches are run-time values, while the portable kernels have theirs in their code.
  bool follows_buffer_to(const Operand& place) const override { return suits_bulk_copies(place) && as_matrix(place); }

  std::optional<SharedMatrix> matrix() const override {
    const Term& term = plan_.terms[0];
    if (plan_.terms.size() > 1 || !term.weights || !term.is_matrix || !term.repack.empty()) return std::nullopt;
    return SharedMatrix{layer_.weights, chunk_offset_source(plan_.problem)};
  }

  std::string family() const override {
    if (plan_.problem.batched) return "wgmma_batch";
    const char* second_term = plan_.reads_concat()                                                 ? "+concat"
                              : plan_.problem.sum_sets > 1 && !is_quantized_type(plan_.input_type) ? "+gate"
                                                                                                   : "+shortcut";
    return format("{}wgmma{}{}", plan_.terms[0].repack.empty() ? "" : "repack+",
                  plan_.terms.size() > 1 ? second_term : "", form_.ending ? "+" + form_.ending->name() : "");
  }

  std::string signature() const override {
    return signature_of(plan_) + (form_.ending ? to_string(form_.ending->node().op) : "");
  }

  std::vector<Variant> candidates(const Arguments& shapes) const override {
    std::vector<Variant> variants;
    for (const Tile& tile : ranked_tiles(problem_at(shapes), form_.ending.get(), layer_.device)) {
      variants.push_back({to_string(tile), tile});
    }
    return variants;
  }

  double estimate(const Variant& variant, const Arguments& shapes) const override {
    const Tile& tile = variant.as<Tile>();
    return form_.ending ? form_.ending->microseconds(tile, problem_at(shapes), layer_.device)
                        : estimate_microseconds(tile, problem_at(shapes), layer_.device);
  }

  std::vector<KernelSource> sources(const Variant& variant) const override {
    std::vector<KernelSource> list = {product_source(plan_, variant.as<Tile>(), form_.ending.get())};
    if (!plan_.terms[0].repack.empty()) list.push_back(repack_source(plan_));
    return list;
  }

  std::unique_ptr<Launch> bind_choice(const Choice& choice, const Arguments& shapes,
                                      const Bindings& symbols) const override {
    return make_launch(form_, choice.variant.as<Tile>(), choice.functions, shapes, symbols);
  }

 private:
  Problem problem_at(const Arguments& shapes) const {
    const Ints& result = shapes.outputs[0].shape;
    return plan_.problem_at(form_.ending ? Ints{form_.ending->gemm_rows(result), plan_.channels()} : result);
  }

  GemmForm form_;
  const Layer& layer_;
  const Plan& plan_;
  std::size_t weight_bytes_;
};

}  // namespace

std::vector<Tile> ranked_tiles(const Problem& problem, const Ending* ending, const DeviceProperties& device) {
  if (!ending) return candidate_tiles(problem, device);
  std::vector<Tile> tiles = ending->tiles(problem, device);
  std::ranges::stable_sort(tiles, {}, [&](const Tile& tile) { return ending->microseconds(tile, problem, device); });
  return tiles;
}

std::pair<std::shared_ptr<const Layer>, std::size_t> Products::layer_of(const Plan& plan, const RegionJob& job) {
  std::weak_ptr<const Layer>& known = layers_[plan.nodes];
  if (const auto shared = known.lock()) return {shared, 0};
  const auto layer = std::make_shared<Layer>(Layer{plan, job.device.properties()});
  for (const EpilogueInput& input : plan.epilogue_inputs) {
    if (input.kind == EpilogueInput::kScalar) layer->scalars.push_back(constant_words(*input.values)[0]);
  }
  const auto bytes = static_cast<std::size_t>(packed_bytes(plan.problem));
  layer->weights = job.device.upload(bytes, [layer, release = job.lowering.release] {
    Tensor packed = pack_weights(layer->plan);
    for (const Term& term : layer->plan.terms) {
      if (term.weights) release(*term.weights);
    }
    return packed;
  });
  known = layer;
  return {layer, bytes};
}

std::optional<Step> Products::lower(const Node& node, const RegionJob& job) {
  const std::optional<Plan> plan = make_plan(node, {job.region, job.lowering, job.device});
  if (!plan) return std::nullopt;
  Step step = lower(*plan, job);
  if (&node != &job.region.root()) step.nodes.push_back(&job.region.root());
  return step;
}

Step Products::lower(const Plan& plan, const RegionJob& job, const std::shared_ptr<const Ending>& ending) {
  const auto [layer, weight_bytes] = layer_of(plan, job);
  reverse = !reverse;
  Step step{plan.nodes,
            plan.inputs,
            {plan.output},
            std::make_shared<ProductKernel>(GemmForm{layer, ending, reverse}, weight_bytes),
            plan.input_type == DType::kFloat32 ? "tf32" : ""};
  if (!ending) return step;
  step.nodes.push_back(&ending->node());
  std::ranges::copy(ending->inputs(), std::back_inserter(step.inputs));
  step.outputs.assign(1, whole(ending->node().output()));
  if (ending->stores_gemm()) step.outputs.push_back(plan.output);
  return step;
}

Step Products::lower(const Chain& chain, const RegionJob& job) {
  ChainLayers layers;
  std::size_t weight_bytes = 0;
  for (const Chain::Role role : Chain::kRoles) {
    if (!chain.gemms[role]) continue;
    const auto [layer, bytes] = layer_of(*chain.gemms[role], job);
    layers[role] = layer;
    weight_bytes += bytes;
  }
  reverse = !reverse;
  return chain_step(layers, chain.stores_body, reverse, weight_bytes);
}

}  // namespace kiln::cuda::hopper
