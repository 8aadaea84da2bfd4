#include "backends/cuda/ops/depthwise/separable.hpp"

#include <algorithm>
#include <cmath>

#include "backends/cuda/ops/depthwise/separable_layout.cuh"
#include "backends/cuda/ops/families.hpp"
#include "passes/match.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

/// The products are unrolled over their whole depth.
constexpr int kDeepestSeparable = 256;
constexpr int kMostSeparableTaps = 49;
constexpr std::size_t kSeparableCandidates = 5;

struct SeparableVariant {
  std::int64_t tile_y = 1, tile_x = 1, slices = 1, threads = 256;

  KILN_ATTRIBUTES(tile_y, tile_x, slices, threads)
};

/// What the variants' speed depends on.
struct SeparableSizes {
  explicit SeparableSizes(const SeparableBlock& block) : result(block.depthwise->output().shape()) {
    const auto size = [](const Dim& dim) { return static_cast<int>(dim.value()); };
    const Value filters = block.depthwise->inputs[1];
    const Ints& strides = block.depthwise->op.as<op::Conv>()->window.strides;
    // An epilogue with no operand still takes a word.
    const auto operands = [](const Node* stage) { return stage ? std::max<int>(std::ssize(stage->inputs) - 2, 1) : 1; };
    untiled = {block.expansion ? size(block.expansion->inputs[0].dim(3)) : 0,
               size(filters.dim(0)),
               block.projection ? size(block.projection->output().dim(3)) : 0,
               size(filters.dim(1)),
               size(filters.dim(2)),
               size(strides[0]),
               size(strides[1]),
               4 * (operands(block.expansion) + operands(block.projection ? block.depthwise : nullptr))};
  }

  SeparableLayout layout(const SeparableVariant& variant) const {
    SeparableLayout tiled = untiled;
    tiled.tile_y = static_cast<int>(variant.tile_y);
    tiled.tile_x = static_cast<int>(variant.tile_x);
    tiled.slices = static_cast<int>(variant.slices);
    return tiled;
  }

  std::int64_t blocks(const SeparableVariant& variant, const Bindings& symbols) const {
    const Ints sizes = evaluate(result, symbols);
    return sizes[0] * ceil_div(sizes[1], variant.tile_y) * ceil_div(sizes[2], variant.tile_x) * variant.slices;
  }

  Shape result;
  SeparableLayout untiled;
};

std::vector<SeparableVariant> fitting_variants(const SeparableSizes& sizes, const DeviceProperties& gpu) {
  const int most_slices = sizes.untiled.outputs == 0 ? 64 : gpu.uses_warpgroups() ? 8 : 1;
  std::vector<SeparableVariant> variants;
  for (int slices = 1; slices <= most_slices; ++slices) {
    for (const int tile_y : {1, 2, 4, 7, 8}) {
      for (const int tile_x : {kStripPixels, 2 * kStripPixels, 4 * kStripPixels}) {
        const SeparableLayout layout = sizes.layout({tile_y, tile_x, slices});
        const bool has_idle_slice = (slices - 1) * layout.slice() >= layout.hidden;
        if (has_idle_slice || layout.slice() > kDeepestSeparable || layout.bytes() > gpu.shared_per_block) continue;
        for (const int threads : {256, 512}) variants.push_back({tile_y, tile_x, slices, threads});
      }
    }
  }
  return variants;
}

/// It counts the instructions of each phase. A warp issues one in kWarpCycles, and an SM about two in a cycle.
double separable_microseconds(const SeparableSizes& sizes, const SeparableVariant& variant, const DeviceProperties& gpu,
                              const Bindings& symbols) {
  constexpr double kCycles = 1750, kWarpCycles = 4, kIntake = 70e3, kLaunchAndLoad = 1.5, kClusterSum = 0.4;
  const SeparableLayout l = sizes.layout(variant);
  const std::int64_t warps = variant.threads / 32, squares = l.slice() / 16;
  double all = 0, longest = 0;
  const auto add_phase = [&](std::int64_t items, int instructions) {
    all += static_cast<double>(items * instructions);
    longest += static_cast<double>(ceil_div(items, warps) * instructions + 20);
  };
  const int strip = l.strip(static_cast<int>(variant.threads)), strip_span = (strip - 1) * l.stride_x + l.kernel_x;
  add_phase(ceil_div(l.window_rows() * (l.inputs ? l.inputs : l.slice()), 256), 25);
  if (l.inputs) add_phase(l.window_rows() / 16 * squares, 55 + l.padded(l.inputs) / 3);
  add_phase(ceil_div(l.pixels() / strip * l.slice(), 64),
            25 + 9 * strip + l.kernel_y * (3 * strip_span + (2 * strip + 1) * l.kernel_x));
  if (l.outputs) add_phase(l.padded(l.pixels()) * l.padded(l.outputs) / 256, 25 + l.slice() / 3);
  if (l.outputs) add_phase(ceil_div(l.own_pixels() * l.outputs, 128), 40 + 5 * l.slices);
  const double weight_bytes = 2.0 * l.slice() * (l.inputs + l.outputs + 2 * l.kernel_y * l.kernel_x);
  const auto rounds =
      static_cast<double>(ceil_div(sizes.blocks(variant, symbols), gpu.sms_for_clusters_of(l.outputs ? l.slices : 1)));
  const int resident =
      std::min(gpu.shared_per_sm / (l.bytes() + 1024), kSeparableThreadsPerSm / static_cast<int>(variant.threads));
  const double latency = longest * kWarpCycles / kCycles + (l.outputs && l.slices > 1 ? kClusterSum : 0);
  const double busy = (all + weight_bytes / 40) / 2 / kCycles, fetch = weight_bytes / kIntake;
  const double later_rounds = std::ceil(rounds / resident) - 1;
  return kLaunchAndLoad + (resident > 1 ? fetch / 4 : fetch) +
         std::max(rounds * busy, latency + later_rounds * (latency + fetch + 0.7)) +
         0.2 * std::min(rounds * busy, latency);
}

std::vector<std::pair<double, SeparableVariant>> ranked_variants(const SeparableSizes& sizes,
                                                                 const DeviceProperties& gpu, const Bindings& symbols) {
  std::vector<std::pair<double, SeparableVariant>> ranked;
  for (const SeparableVariant& variant : fitting_variants(sizes, gpu)) {
    ranked.emplace_back(separable_microseconds(sizes, variant, gpu, symbols), variant);
  }
  std::ranges::stable_sort(ranked, {}, &std::pair<double, SeparableVariant>::first);
  ranked.resize(std::min(ranked.size(), kSeparableCandidates));
  return ranked;
}

bool is_pointwise_convolution(const Node& node) {
  const auto* conv = node.op.as<op::Conv>();
  const Value weights = node.inputs[1];
  return conv && conv->groups == 1 && weights.constant() && weights.rank() == 4 && weights.dim(1) == 1 &&
         weights.dim(2) == 1 && conv->window.strides == Ints{1, 1} && conv->window.pads_begin == Shape{0, 0} &&
         conv->window.pads_end == Shape{0, 0};
}

bool reads_only_channel_constants(const Node& node) {
  return std::all_of(node.inputs.begin() + 2, node.inputs.end(), [&](Value operand) {
    return operand.constant() && size_of(operand.dtype()) <= 4 && is_per_channel(operand, node.output());
  });
}

}  // namespace

std::string_view objection_to_separable(const SeparableBlock& block, const DeviceProperties& gpu) {
  const Node& depthwise = *block.depthwise;
  const DType dtype = depthwise.inputs[0].dtype();
  const Value filters = depthwise.inputs[1];
  if (filters.rank() != 4 || depthwise.op.as<op::Conv>()->window.dilations != Ints{1, 1} ||
      (filters.dim(1) * filters.dim(2)).value() > kMostSeparableTaps) {
    return "the filter is dilated, too large or not two-dimensional";
  }
  for (const Node* stage : {block.expansion, block.depthwise, block.projection}) {
    if (!stage) continue;
    if (stage != &depthwise && !is_pointwise_convolution(*stage)) return "it is no pointwise convolution";
    if (!is_half(dtype) || stage->inputs[0].dtype() != dtype) return "the kernel takes 16-bit floats";
    const auto fills_vectors = [](const Dim& channels) {
      return channels.is_constant() && channels != 0 && divides(8, channels);
    };
    if (!fills_vectors(stage->inputs[0].dim(3)) || !fills_vectors(stage->output().dim(3)))
      return "its channels are no multiple of 8";
    const bool is_last = stage == (block.projection ? block.projection : block.depthwise);
    if (!is_last && !reads_only_channel_constants(*stage)) return "its epilogue reads another tensor";
  }
  const SeparableSizes sizes(block);
  const bool fits = sizes.untiled.inputs <= kDeepestSeparable && !fitting_variants(sizes, gpu).empty();
  return fits ? "" : "their channels do not fit in shared memory";
}

double estimate_microseconds(const SeparableBlock& block, const DeviceProperties& gpu, const Bindings& symbols) {
  return ranked_variants(SeparableSizes(block), gpu, symbols).at(0).first;
}

Step lower_separable(const SeparableBlock& block, const RegionJob& job) {
  const Node& depthwise = *block.depthwise;
  const SeparableSizes sizes(block);
  const SeparableLayout& layout = sizes.untiled;
  Generator g(block.projection ? *block.projection : depthwise, job);
  const Value input = (block.expansion ? *block.expansion : depthwise).inputs[0];
  Operand x = strided(input);
  const auto is_forwards = [](const Dim& stride) { return stride.min() >= 0; };
  if (!x.has_dense_rows() || contiguous_width(x, 8) != 8 || !std::ranges::all_of(x.strides, is_forwards))
    x = dense(input);
  const Tensor& filters = *depthwise.inputs[1].constant();
  const std::int64_t taps = filters.size() / layout.hidden;
  const Shape kernel = {layout.kernel_y, layout.kernel_x}, out = {sizes.result[1], sizes.result[2]};

  ConfigStruct& config = g.config();
  config.type("T", x.dtype());
  for (const auto& [name, value] : {std::pair("kInputs", layout.inputs),
                                    {"kHidden", layout.hidden},
                                    {"kOutputs", layout.outputs},
                                    {"kKernelY", layout.kernel_y},
                                    {"kKernelX", layout.kernel_x},
                                    {"kStrideY", layout.stride_y},
                                    {"kStrideX", layout.stride_x},
                                    {"kConstantBytes", layout.constant_bytes}}) {
    config.constant(name, value);
  }
  config.function("input()", g.input(x));
  g.define_size("image_stride", x.strides[0]);
  config.function("axes()",
                  format("Axes<2>{{{}}}", window_axes(g, depthwise.op.as<op::Conv>()->window, kernel, x, out)));
  config.function("filters()", g.weights(filters, {filters.data(), filters.dtype(), {taps, layout.hidden}, {1, taps}},
                                         DType::kFloat32));
  if (block.expansion) config.function("expansion()", g.input(whole(block.expansion->inputs[1])));
  if (block.projection) config.function("projection()", g.input(whole(block.projection->inputs[1])));
  g.define_stage("expanded", block.expansion);
  g.define_stage("filtered", block.projection ? &depthwise : nullptr);
  define_epilogue(g, block.projection ? 4 : 2);

  const auto candidates = [&sizes, gpu = g.gpu()](const Bindings& symbols) {
    std::vector<SeparableVariant> variants;
    for (const auto& [time, variant] : ranked_variants(sizes, gpu, symbols)) variants.push_back(variant);
    return variants;
  };
  const auto plan = [sizes](const SeparableVariant& variant, const Bindings& symbols) {
    LaunchShape shape = launch_over(sizes.blocks(variant, symbols) * variant.threads, variant.threads);
    shape.shared_bytes = static_cast<unsigned>(sizes.layout(variant).bytes());
    shape.cluster = sizes.untiled.outputs > 0 ? static_cast<unsigned>(variant.slices) : 1;
    return LaunchPlan{{shape}};
  };
  return std::move(g).finish(KernelFamily<SeparableVariant>{"depthwise/separable", candidates, plan});
}

}  // namespace kiln::cuda
