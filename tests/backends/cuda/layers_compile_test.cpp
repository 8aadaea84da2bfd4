// What the kernels show without a GPU: what they fuse, what their source holds, and that they compile.
#include <algorithm>
#include <map>
#include <set>

#include "backends/cuda/jit/compiler.hpp"
#include "backends/cuda/jit/nvrtc.hpp"
#include "backends/cuda/layer_cases.hpp"
#include "backends/cuda/offline.hpp"
#include "backends/cuda/ops/conversion/conversion.hpp"
#include "backends/cuda/ops/faintness/faintness.hpp"
#include "backends/cuda/tune/tunable.hpp"
#include "backends/fuser.hpp"
#include "support/format.hpp"

namespace kiln::harness {
namespace {

struct LoweredLayer {
  std::string family;
  std::vector<std::vector<cuda::KernelSource>> variants;
};

cuda::DeviceProperties imagined_gpu(int capability) {
  const int shared_bytes = (capability == 75 ? 64 : capability == 120 ? 99 : 163) << 10;
  return {"imagined", capability, 108, shared_bytes, shared_bytes + 1024, false, true};
}

/// Lowers an unoptimised model at its `opt` shapes, from its last node to its first.
std::vector<LoweredLayer> lower_model(const Define& define, int capability) {
  Model model;
  define(model);
  const BackendOptions options{model.config};
  const auto gpu = cuda::make_offline_backend(imagined_gpu(capability), options);
  std::vector<Bindings> shapes(1);
  for (const auto& [name, range] : model.config.dims) shapes[0].set(name, range.opt.value());
  Graph graph = std::move(model).finish();
  if (std::optional<Graph> prepared = gpu->prepare(graph)) graph = std::move(*prepared);
  std::set<std::size_t> needed, written;
  for (const Port& port : graph.outputs()) needed.insert(port.value.id());
  const Lowering lowering{graph, shapes, [&](Value value) { return needed.contains(value.id()); },
                          [](const Tensor&) {}};
  Fuser fuser(*gpu, options, lowering, [&](const Node& node) { return !gpu->declines(node); });
  const auto is_due = [&](Value value) { return needed.contains(value.id()) && !written.contains(value.id()); };
  std::vector<LoweredLayer> layers;
  for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
    if (std::ranges::none_of((*node)->outputs(), is_due) || !fuser.owns(**node)) continue;
    for (const Step& step : gpu->lower(fuser.form_region(**node), lowering)) {
      for (const Operand& output : step.outputs) written.insert(output.buffer.id());
      for (const Operand& input : step.inputs) {
        EXPECT_FALSE(written.contains(input.buffer.id())) << (*node)->describe() << " reads what is not written yet";
        needed.insert(input.buffer.id());
      }
      const auto& kernel = dynamic_cast<const cuda::TunableKernel&>(*step.kernel);
      layers.push_back({kernel.family()});
      for (const cuda::Variant& variant : kernel.candidates(arguments_of(step, shapes[0], Memory::cuda()))) {
        layers.back().variants.push_back(kernel.sources(variant));
      }
    }
  }
  return layers;
}

Define case_named(const std::string& name) {
  OpCases cases = gpu_layer_cases();
  for (const auto add_cases :
       {add_elementwise_cases, add_movement_cases, add_reduction_cases, add_image_cases, add_product_cases}) {
    add_cases(cases);
  }
  const auto found = std::ranges::find(cases.all(), name, &OpCases::Case::name);
  if (found == cases.all().end()) throw std::invalid_argument("there is no case " + name);
  return found->define;
}

using FamilyCounts = std::map<std::string, int>;

FamilyCounts families_of(const std::string& name, int capability = 80) {
  FamilyCounts counts;
  for (const LoweredLayer& layer : lower_model(case_named(name), capability)) ++counts[layer.family];
  return counts;
}

TEST(GpuFusion, AttentionReadsAMergedProjectionInPlace) {
  for (const std::string type : {"float16", "float32", "tf32"}) {
    EXPECT_EQ(families_of("MergedAttention_" + type), (FamilyCounts{{"attention", 5}}));
  }
}

TEST(GpuFusion, ANormAddsItsResidualAndQuantisesItsResult) {
  EXPECT_EQ(families_of("ResidualNorms_float16"), (FamilyCounts{{"normalize", 3}, {"elementwise", 3}}));
}

TEST(GpuFusion, AConcatIsWrittenInPlaceOrReadInPlace) {
  EXPECT_EQ(families_of("Concats_float16"),
            (FamilyCounts{{"product", 1}, {"depthwise", 1}, {"softmax", 1}, {"elementwise", 3}}));
}

TEST(GpuFusion, ASeparableBlockIsOneKernel) {
  EXPECT_EQ(families_of("SeparableBlocks_float16", 90), (FamilyCounts{{"separable", 4}}));
}

TEST(GpuFusion, IntegerProductsTurnComputedOperandsThatLackKLast) {
  for (const std::string type : {"int8", "uint8"}) {
    EXPECT_EQ(families_of("IntegerBatches_" + type), (FamilyCounts{{"product", 5}, {"transpose", 2}}));
    EXPECT_EQ(families_of("IntegerBatches_" + type, 90),
              (FamilyCounts{{"wgmma_batch", 4}, {"product", 1}, {"transpose", 2}}));
  }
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

std::string all_source_text(const Define& define, int capability) {
  std::string text;
  for (const LoweredLayer& layer : lower_model(define, capability)) {
    for (const auto& sources : layer.variants) {
      for (const cuda::KernelSource& source : sources) text += source.entry + source.text;
    }
  }
  return text;
}

// Every input, weight, size, node and output has a name that starts with `name`.
void define_named_layers(Model& m, const std::string& name) {
  const Dim n = m.dynamic(name + "n", {3}), length = m.dynamic(name + "length", {9});
  int count = 0;
  const auto next_name = [&] { return name + std::to_string(count++); };
  const auto input = [&](DType dtype, const Shape& shape) { return m.input(next_name(), {dtype, shape}); };
  const auto weight = [&](const Ints& shape) { return m.weight(next_name(), random_tensor(kF16, shape)); };
  m.set_sources({{next_name(), next_name()}});
  const Value x = input(kF16, {n, length, 4, 16}), indices = input(kI64, {n, length, 4, 16});
  const Value product = m.add(op::Conv{Window::plain(2)}, {x, weight({64, 1, 1, 16})});
  for (const Value result :
       {product, m.add(op::Conv{Window::plain(2), 16}, {x, weight({16, 1, 1, 1})}),
        m.add(op::Attention{0.5}, {x, x, x}), m.add(op::Norm{{3}}, {x, weight({16})}), softmax(m, x, 1),
        reduce(m, ReduceFn::kSum, x, {1}, false), m.add(op::ScatterElements{1}, {x, indices, x}),
        gather(m, weight({7, 8}), indices, 0), m.add_multi(op::TopK{1, 1}, {x})[0], concat(m, {x, x}, 1),
        m.add(op::Dims{kI64, {2}, {n, length}}, {})}) {
    m.output(next_name(), result);
  }
}

TEST(GpuKernels, NoNameFromTheModelReachesTheirSource) {
  const auto named = [](const std::string& name) { return [=](Model& m) { define_named_layers(m, name); }; };
  for (const int capability : {80, 90}) {
    const std::string text = all_source_text(named("marker\"*/\n#error "), capability);
    EXPECT_NE(text.find(capability == 90 ? "ops/gemm/sm90/gemm.cuh" : "ops/gemm/product.cuh"), text.npos);
    EXPECT_EQ(text.find("marker"), text.npos);
    EXPECT_EQ(text.size(), all_source_text(named("x"), capability).size());
  }
}

void expect_to_compile(const std::vector<cuda::KernelSource>& sources, int capability) {
  for (const cuda::KernelSource& source : sources) {
    EXPECT_TRUE(cuda::compile(source, {.capability = capability}).starts_with("\177ELF"));
  }
}

constexpr std::array kCapabilities{75, 80, 87, 90, 100, 120};

TEST(GpuKernels, EveryFamilyCompilesForEveryArchitecture) {
  for (const int capability : kCapabilities) {
    if (!cuda::nvrtc_for(capability).problem.empty()) GTEST_SKIP() << cuda::nvrtc_for(capability).problem;
    // Between them, these two take both sides of every test of the architecture, so they get each element type.
    const bool every_case = capability == 75 || capability == 90;
    std::set<std::string> families;
    for (const std::string name :
         {"MergedAttention_float16", "AttentionSizes_bfloat16", "FreeSizes_float32", "LongRows_float16",
          "Depthwise_uint8", "Chains_float16", "Cumulate_int64", "Scatter_float16", "GridSample_float16",
          "RoiAlign_float32", "TiledProducts_float16", "TiledProducts_float32", "MergedAttention_tf32", "ExtremeSums",
          "QuantizedLayers_uint8", "IntegerBatches_int8", "IntegerBatches_uint8"}) {
      std::set<std::string> seen = every_case ? std::set<std::string>() : families;
      for (const LoweredLayer& layer : lower_model(case_named(name), capability)) {
        if (seen.insert(layer.family).second) expect_to_compile(layer.variants.at(0), capability);
      }
      families.merge(seen);
    }
    EXPECT_EQ(std::ranges::count_if(families, [](const std::string& name) { return name.find("wgmma") == name.npos; }),
              12);
  }
}

TEST(GpuKernels, TheKernelsOfLongAttentionSlabsAndGatesCompile) {
  if (!cuda::nvrtc_for(90).problem.empty()) GTEST_SKIP() << cuda::nvrtc_for(90).problem;
  std::set<std::string> entries;
  for (const int capability : {90, 75}) {
    for (const std::string name : {"MaskedAttention", "ComputedBiases", "GroupNorms", "Excitations"}) {
      const auto layers = lower_model(case_named(name + "_float16"), capability);
      for (const LoweredLayer& layer : layers) {
        for (const cuda::KernelSource& source : layer.variants.at(0)) {
          if (entries.insert(format("{} {}", source.entry, capability)).second) expect_to_compile({source}, capability);
        }
      }
    }
  }
  for (const char* entry : {"attention_pipeline 90", "key_spans 75", "slab_moments 75", "normalize_slabs 90"}) {
    EXPECT_TRUE(entries.contains(entry)) << entry;
  }
}

TEST(GpuFusion, AProductOfFewRowsNormalisesThemAndDecodesItsWeights) {
  const Define layer = [](Model& m) {
    const Value x = m.add(op::Norm{{1}, 1e-5, true}, {m.input(kF16, {2, 256}), m.weight(kF16, {256})});
    m.output(m.add(op::MatMul{true}, {x, packed_weight(m, {4, 32, 256, kF16}, 96, kF16, kU8)}));
  };
  const std::vector<LoweredLayer> layers = lower_model(layer, 90);
  ASSERT_EQ(layers.size(), 1);
  EXPECT_EQ(layers[0].family, "matvec");
}

TEST(GpuKernels, TheKernelsForPackedWeightsAndFewRowsCompile) {
  if (!cuda::nvrtc_for(0).problem.empty()) GTEST_SKIP() << cuda::nvrtc_for(0).problem;
  for (const auto& [name, capability] :
       {std::pair("FewRows_float16", 90), std::pair("PackedProducts_float32", 80),
        std::pair("PackedTables_float16", 80), std::pair("FewRows_float32", 75),
        std::pair("WideRecurrence_float32", 75), std::pair("SeparableBlocks_float16", 90),
        std::pair("SeparableBlocks_bfloat16", 75), std::pair("Fp8Products_float16", 100)}) {
    for (const LoweredLayer& layer : lower_model(case_named(name), capability)) {
      if (layer.family.find("wgmma") == layer.family.npos) expect_to_compile(layer.variants.at(0), capability);
    }
  }
}

TEST(GpuKernels, TheUntunedKernelsCompile) {
  const Define draws = [](Model& m) {
    m.output(m.add(op::Random{Distribution::kNormal, {kF32, {5}}}, {m.add(op::RandomState{})}));
  };
  for (const int capability : kCapabilities) {
    if (!cuda::nvrtc_for(capability).problem.empty()) GTEST_SKIP() << cuda::nvrtc_for(capability).problem;
    expect_to_compile({cuda::conversion_source(), cuda::faintness_source()}, capability);
    for (const Define& define :
         {draws, case_named("BitCast"), case_named("SelectBoxes"), case_named("ResizeBySizes")}) {
      expect_to_compile(lower_model(define, capability).at(0).variants.at(0), capability);
    }
  }
}

// This takes minutes. Run it with --gtest_also_run_disabled_tests after a change to a template.
TEST(GpuKernels, DISABLED_EveryVariantOfEveryCaseCompiles) {
  const OpCases cases = gpu_layer_cases();
  for (const OpCases::Case& each : cases.all()) {
    SCOPED_TRACE(each.name);
    for (const int capability : {75, 80, 90}) {
      for (const LoweredLayer& layer : lower_model(each.define, capability)) {
        for (const auto& sources : layer.variants) expect_to_compile(sources, capability);
      }
    }
  }
}

}  // namespace
}  // namespace kiln::harness
