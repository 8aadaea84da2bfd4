// What the kernels of src/backends/cuda/layers show without a GPU: what they fuse, and that they compile.
#include <algorithm>
#include <map>
#include <set>

#include "backends/cuda/compiler.hpp"
#include "backends/cuda/layer_cases.hpp"
#include "backends/cuda/layers/layers.hpp"
#include "backends/cuda/tunable.hpp"

namespace kiln::harness {
namespace {

class ImaginedGpu final : public cuda::Device {
 public:
  ImaginedGpu(int capability, Config config)
      : properties_{"imagined", capability, 108, 163 << 10, 164 << 10}, config_(std::move(config)) {}

  const cuda::DeviceProperties& properties() const override { return properties_; }
  const Config& config() const override { return config_; }
  cuda::Function request(cuda::KernelSource /*source*/) override { return nullptr; }
  std::shared_ptr<void> upload(const void* /*data*/, std::size_t /*bytes*/) override { return nullptr; }

 private:
  cuda::DeviceProperties properties_;
  Config config_;
};

struct LoweredLayer {
  std::string family;
  std::vector<std::vector<cuda::KernelSource>> variants;
};

/// Lowers an unoptimised model at its `opt` shapes, from its last node to its first.
std::vector<LoweredLayer> lower_model(const Define& define, int capability) {
  Model model;
  define(model);
  ImaginedGpu gpu(capability, model.config);
  std::vector<Bindings> shapes(1);
  for (const auto& [name, range] : model.config.dims) shapes[0].set(name, range.opt.value());
  const Graph graph = std::move(model).finish();
  std::set<std::size_t> needed, written;
  for (const Port& port : graph.outputs()) needed.insert(port.value.id());
  const Lowering lowering{graph, shapes, [&](Value value) { return needed.contains(value.id()); },
                          [](const Node& node) { return !cuda::declines_layer(node); }, [](const Tensor&) {}};
  const auto is_due = [&](Value value) { return needed.contains(value.id()) && !written.contains(value.id()); };
  std::vector<LoweredLayer> layers;
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    if (std::ranges::none_of((*node)->outputs(), is_due) || !lowering.owns(**node)) continue;
    for (const Step& step : cuda::lower_layer(**node, lowering, gpu)) {
      for (const Operand& output : step.outputs) written.insert(output.buffer.id());
      for (const Operand& input : step.inputs) {
        EXPECT_FALSE(written.contains(input.buffer.id())) << (*node)->describe() << " reads what is not written yet";
        needed.insert(input.buffer.id());
      }
      const auto& kernel = dynamic_cast<const cuda::TunableKernel&>(*step.kernel);
      layers.push_back({kernel.family()});
      for (const std::string& variant : kernel.candidates(arguments_of(step, shapes[0], Memory::cuda()))) {
        layers.back().variants.push_back(kernel.sources(variant));
      }
    }
  }
  return layers;
}

Define case_named(const std::string& name) {
  OpCases cases = gpu_layer_cases();
  for (const auto add_cases : {add_elementwise_cases, add_movement_cases, add_reduction_cases, add_image_cases}) {
    add_cases(cases);
  }
  const auto found = std::ranges::find(cases.all(), name, &OpCases::Case::name);
  if (found == cases.all().end()) throw std::invalid_argument("there is no case " + name);
  return found->define;
}

using FamilyCounts = std::map<std::string, int>;

FamilyCounts families_of(const std::string& name) {
  FamilyCounts counts;
  for (const LoweredLayer& layer : lower_model(case_named(name), 80)) ++counts[layer.family];
  return counts;
}

TEST(GpuFusion, AttentionReadsAMergedProjectionInPlace) {
  EXPECT_EQ(families_of("MergedAttention_float16"), (FamilyCounts{{"attention", 5}}));
}

TEST(GpuFusion, ANormAddsItsResidualAndQuantisesItsResult) {
  EXPECT_EQ(families_of("ResidualNorms_float16"), (FamilyCounts{{"normalize", 3}, {"elementwise", 3}}));
}

TEST(GpuFusion, AConcatIsWrittenInPlaceOrReadInPlace) {
  EXPECT_EQ(families_of("Concats_float16"),
            (FamilyCounts{{"product", 1}, {"depthwise", 1}, {"softmax", 1}, {"elementwise", 3}}));
}

TEST(GpuFusion, ANormDoesNotStoreWhatIsAlsoItsBias) {
  const auto layers = lower_model(
      [](Model& m) {
        const Value x = unary(m, UnaryFn::kTanh, m.input(kF32, {3, 8}));
        m.output(x);
        m.output(m.add(op::Norm{{1}}, {x, m.weight(kF32, {8}), x}));
      },
      80);
  EXPECT_EQ(layers.size(), 2);
}

void expect_to_compile(const std::vector<cuda::KernelSource>& sources, int capability) {
  for (const cuda::KernelSource& source : sources) {
    EXPECT_TRUE(cuda::compile(source, capability == 90 ? "sm_90a" : "sm_80").starts_with("\177ELF"));
  }
}

TEST(GpuKernels, EveryFamilyCompilesForAmpereAndHopper) {
  if (!cuda::compiler_info().problem.empty()) GTEST_SKIP() << cuda::compiler_info().problem;
  for (const int capability : {80, 90}) {
    std::set<std::string> families;
    for (const std::string name :
         {"MergedAttention_float16", "AttentionSizes_bfloat16", "FreeSizes_float32", "LongRows_float16",
          "Depthwise_uint8", "Chains_float16", "Cumulate_int64", "Scatter_float16", "GridSample_float16",
          "RoiAlign_float32", "TiledProducts_float16", "TiledProducts_float32"}) {
      std::set<std::string> seen;
      for (const LoweredLayer& layer : lower_model(case_named(name), capability)) {
        if (seen.insert(layer.family).second) expect_to_compile(layer.variants.at(0), capability);
      }
      families.merge(seen);
    }
    EXPECT_EQ(families.size(), 11);
  }
}

// This takes minutes. Run it with --gtest_also_run_disabled_tests after a change to a template.
TEST(GpuKernels, DISABLED_EveryVariantOfEveryCaseCompiles) {
  const OpCases cases = gpu_layer_cases();
  for (const OpCases::Case& each : cases.all()) {
    SCOPED_TRACE(each.name);
    for (const int capability : {80, 90}) {
      for (const LoweredLayer& layer : lower_model(each.define, capability)) {
        for (const auto& sources : layer.variants) expect_to_compile(sources, capability);
      }
    }
  }
}

}  // namespace
}  // namespace kiln::harness
