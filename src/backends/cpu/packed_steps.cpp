#include "backends/cpu/packed_steps.hpp"

#include "backends/cpu/indices.hpp"
#include "backends/cpu/lower.hpp"
#include "backends/cpu/packed_gemm.hpp"
#include "backends/cpu/product_kernel.hpp"
#include "ir/packed_weights.hpp"
#include "support/format.hpp"

namespace kiln::cpu {
namespace {

/// Fewer rows are bound by memory either way.
constexpr Index kFewestBFloatRows = 8;

class PackedKernel final : public CpuKernel {
 public:
  using Plan = std::function<Runner(Device& device, const PackedMatrix& matrix, const Arguments& shapes)>;

  /// Of the kernels that share a matrix, the one that `owns` it packs and counts it.
  PackedKernel(const DevicePointer& device, std::shared_ptr<PackedMatrix> matrix, bool owns, std::string name,
               Plan plan, Windows windows)
      : CpuKernel(device),
        matrix_(std::move(matrix)),
        owns_(owns),
        name_(std::move(name)),
        plan_(std::move(plan)),
        windows_(windows) {}

  std::string name() const override { return name_; }
  std::size_t weight_bytes() const override { return owns_ ? matrix_->bytes() : 0; }
  bool takes_windows() const override { return windows_ == Windows::kYes; }
  void pack(WeightArena& arena, const std::function<void(const Tensor&)>& release) override {
    matrix_->pack(device(), arena, release);
  }
  Runner plan(const Arguments& shapes, const Bindings& /*symbols*/) const override {
    return plan_(device(), *matrix_, shapes);
  }

 private:
  std::shared_ptr<PackedMatrix> matrix_;
  bool owns_;
  std::string name_;
  Plan plan_;
  Windows windows_;
};

/// The rows that its input names, or without one every row.
PackedKernel::Plan rows_plan(bool from_end) {
  return [from_end](Device& device, const PackedMatrix& matrix, const Arguments& shapes) -> Runner {
    const Index depth = matrix.layout().depth, count = shapes.outputs[0].size() / depth;
    return {[&device, &matrix, depth, count, from_end](const Arguments& arguments) {
      std::optional<Indices> indices;
      if (!arguments.inputs.empty()) indices.emplace(arguments.inputs[0], count, matrix.weights().rows, 0, from_end);
      device.for_ranges(count, 4 * depth, [&](Index first, Index end, int /*thread*/) {
        for (Index i = first; i < end; ++i) {
          matrix.decode_row(indices ? (*indices)[i] : i, arguments.outputs[0].as<float>() + i * depth);
        }
      });
    }};
  };
}

PackedKernel::Plan product_plan(const Program& epilogue, bool rounds) {
  return [epilogue, rounds](Device& device, const PackedMatrix& matrix, const Arguments& shapes) -> Runner {
    Workspace workspace(device);
    PackedGemm gemm(device, matrix, rounds, epilogue, shapes, workspace);
    return {[gemm = std::move(gemm)](const Arguments& arguments) { gemm.run(arguments); }, workspace.bytes()};
  };
}

std::string weights_name(const NarrowWeights& weights) {
  if (weights.bits < 16) return format("int{}", weights.bits);
  return weights.codes.dtype() == DType::kFloat16 ? "fp16" : "bf16";
}

}  // namespace

bool is_better_in_bfloats(const Node& node, const Lowering& lowering, const Device& device) {
  const std::optional<Product> product =
      device.set.bfloat_dots && node.op.is<op::MatMul>() ? product_of(node) : std::nullopt;
  if (!product || !multiplies_in_bfloats(*product, device)) return false;
  for (const Node* reader : lowering.graph.users(product->right.buffer)) {
    if (reader->op.is<op::Gather>()) return false;
    for (const Node* later : lowering.graph.users(reader->output())) {
      if (later->op.is<op::Gather>() && later->inputs[0] == reader->output()) return false;
    }
  }
  return std::ranges::any_of(lowering.shapes, [&](const Bindings& symbols) {
    const Ints shape = evaluate(node.output().shape(), symbols);
    return count_of(shape, 0, shape.size() - 1) >= kFewestBFloatRows;
  });
}

std::optional<Step> PackedSteps::lower(const Node& node, const DevicePointer& device) {
  const auto* matmul = node.op.as<op::MatMul>();
  const Value value = matmul ? node.inputs[1] : node.op.is<op::Unpack>() ? node.output() : matrix_read_by_rows(node);
  if (!value || (matmul && !has_quick_epilogue(node))) return std::nullopt;
  std::optional<NarrowWeights> weights = NarrowWeights::of(value, matmul && !matmul->transpose_b);
  if (!weights) return std::nullopt;

  const auto known = std::ranges::find_if(matrices_, [&](const auto& m) { return m->weights().is_same_as(*weights); });
  const bool owns = known == matrices_.end();
  const std::shared_ptr<PackedMatrix> matrix =
      owns ? matrices_.emplace_back(std::make_shared<PackedMatrix>(std::move(*weights), *device)) : *known;
  const auto* unpack = value.as<op::Unpack>();
  const bool rounds = matmul && unpack && unpack->rounds_activations && can_round_rows(matrix->layout());
  Step step = {.nodes = {&node},
               .outputs = {whole(node.output())},
               .precision = format("{} ({} weights)", rounds ? "int8" : "fp32", weights_name(matrix->weights()))};
  if (!matmul) {
    const auto* gather = node.op.as<op::Gather>();
    if (gather) step.inputs = {dense(node.inputs[1])};
    step.kernel = std::make_shared<PackedKernel>(device, matrix, owns, "gather_packed",
                                                 rows_plan(gather && gather->from_end), Windows::kNo);
    return step;
  }
  step.inputs = {with_dense_rows(node.inputs[0])};
  for (const Value operand : std::span(node.inputs).subspan(2)) step.inputs.push_back(strided(operand));
  step.kernel = std::make_shared<PackedKernel>(device, matrix, owns, format("matmul_packed_{}", device->set.name),
                                               product_plan(matmul->epilogue, rounds), Windows::kYes);
  return step;
}

}  // namespace kiln::cpu
