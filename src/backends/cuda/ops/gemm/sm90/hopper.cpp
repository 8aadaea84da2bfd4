#include "backends/cuda/ops/gemm/sm90/hopper.hpp"

#include <algorithm>
#include <utility>

#include "backends/cuda/ops/gemm/sm90/expected.hpp"
#include "backends/cuda/ops/gemm/sm90/launch.hpp"
#include "backends/cuda/ops/gemm/sm90/packing.hpp"
#include "backends/cuda/ops/gemm/sm90/sources.hpp"
#include "backends/cuda/ops/gemm/sm90/terms.hpp"
#include "support/format.hpp"

namespace kiln::cuda::hopper {
namespace {

class ProductKernel final : public TunableKernel {
 public:
  explicit ProductKernel(std::shared_ptr<const Layer> layer) : layer_(std::move(layer)), plan_(layer_->plan) {}

  std::size_t weight_bytes() const override { return layer_->weights->bytes; }

  // Its pitches are run-time values, while the portable kernels have theirs in their code.
  bool follows_buffer_to(const Operand& place) const override { return suits_bulk_copies(place) && as_matrix(place); }

  std::optional<SharedMatrix> matrix() const override {
    const Term& term = plan_.terms[0];
    if (plan_.terms.size() > 1 || !term.weights || !term.is_matrix || !term.repack.empty()) return std::nullopt;
    return SharedMatrix{layer_->weights, chunk_offset_source(plan_.problem)};
  }

  std::string family() const override {
    if (plan_.problem.batched) return "wgmma_batch";
    return format("{}wgmma{}", plan_.terms[0].repack.empty() ? "" : "repack+",
                  plan_.reads_concat()     ? "+concat"
                  : plan_.terms.size() > 1 ? "+shortcut"
                                           : "");
  }

  std::string signature() const override {
    std::string text = format("{} {}", plan_source(plan_), to_string(plan_.weight_type));
    for (const Term& term : plan_.terms) {
      for (const Axis& axis : term.axes) text += format(" {}/{}/{}", axis.taps, axis.stride, axis.dilation);
      text += format(" {}", term.groups);
    }
    return plan_.terms[0].repack.empty() ? text : text + repack_source(plan_).text;
  }

  std::vector<std::string> candidates(const Arguments& shapes) const override {
    Problem problem = layer_->problem_at(shapes);
    problem.rows = std::max<std::int64_t>(problem.rows, 1);
    std::vector<std::string> names;
    for (const Tile& tile : candidate_tiles(problem, layer_->device)) names.push_back(to_string(tile));
    return names;
  }

  double estimate(const std::string& variant, const Arguments& shapes) const override {
    return estimate_microseconds(parse_tile(variant), layer_->problem_at(shapes), layer_->device);
  }

  std::vector<KernelSource> sources(const std::string& variant) const override {
    std::vector<KernelSource> list = {product_source(plan_, parse_tile(variant))};
    if (!plan_.terms[0].repack.empty()) list.push_back(repack_source(plan_));
    return list;
  }

  std::unique_ptr<Launch> bind_choice(const Choice& choice, const Arguments& shapes,
                                      const Bindings& symbols) const override {
    return make_launch(layer_, parse_tile(choice.variant), choice.functions, shapes, symbols);
  }

  std::vector<double> expected(const Arguments& shapes, const Bindings& symbols, const ElementReader& read,
                               const Ints& indices) const override {
    return expected_elements(plan_, shapes, symbols, read, indices);
  }

 private:
  std::shared_ptr<const Layer> layer_;
  const Plan& plan_;
};

}  // namespace

std::optional<Step> Products::lower(const Node& node, const RegionJob& job) {
  std::optional<Plan> made = make_plan(node, {job.region, job.lowering, job.device});
  if (!made) return std::nullopt;
  Plan& plan = *made;
  if (&node != &job.region.root()) plan.nodes.push_back(&job.region.root());
  const auto layer = std::make_shared<Layer>(Layer{plan, job.device.properties()});
  for (const EpilogueInput& input : plan.epilogue_inputs) {
    if (input.kind == EpilogueInput::kScalar) layer->scalars.push_back(constant_words(*input.values)[0]);
  }
  layer->reverse = reverse_ = !reverse_;
  layer->weights =
      job.device.upload(static_cast<std::size_t>(packed_bytes(plan.problem)), [layer, release = job.lowering.release] {
        Tensor packed = pack_weights(layer->plan);
        for (const Term& term : layer->plan.terms) {
          if (term.weights) release(*term.weights);
        }
        return packed;
      });
  return Step{std::move(plan.nodes),
              std::move(plan.inputs),
              {plan.output},
              std::make_shared<ProductKernel>(layer),
              plan.input_type == DType::kFloat32 ? "tf32" : ""};
}

}  // namespace kiln::cuda::hopper
