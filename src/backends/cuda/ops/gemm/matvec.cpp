#include "backends/cuda/ops/gemm/matvec.hpp"

#include <algorithm>
#include <bit>

#include "backends/cuda/ops/families.hpp"
#include "ir/packed_weights.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

/// A tensor-core instruction takes 16 results of 8 rows. More rows take further passes, which find the weights in L2.
constexpr std::int64_t kMatvecTile = 16, kMatvecRows = 8, kMatvecPasses = 2;
/// Smaller weights take no longer than a launch, whichever kernel reads them.
constexpr std::int64_t kFewestMatvecWeights = 1 << 14;
/// The shared memory for the warps' partial sums.
constexpr std::int64_t kMatvecSumBytes = 10 << 10;

/// As matvec.cuh names them: a block's tiles, the warps that split each tile's K, and the steps in flight.
struct MatvecVariant {
  std::int64_t tiles = 1, split = 8, depth = 2;

  std::int64_t threads() const { return 32 * tiles * split; }
  bool operator==(const MatvecVariant&) const = default;
  KILN_ATTRIBUTES(tiles, split, depth)
};

struct MatvecSizes {
  std::int64_t n = 0, k = 0, bits = 0;
  std::int64_t steps = 0;  ///< In each, a warp reads 64 bytes of the weights of each result.
  std::int64_t pitch = 0;  ///< Of the staged rows, in bytes. An odd multiple of 64 keeps two rows in different banks.
  std::int64_t number_bytes = 0;  ///< Of one result's scales and zero points, as they are staged.
  std::int64_t rows = 0;          ///< Of one pass.

  std::int64_t shared_bytes(const MatvecVariant& variant, std::int64_t staged_rows) const {
    return variant.depth * variant.threads() * 32 + variant.tiles * kMatvecTile * number_bytes + staged_rows * pitch;
  }
};

MatvecSizes matvec_sizes(const Node& node, const DeviceProperties& gpu) {
  const Value packed = packed_weight_of(node);
  const auto bytes = static_cast<std::int64_t>(size_of(node.inputs[0].dtype()));
  MatvecSizes sizes{.n = node.output().dim(-1).value(), .bits = packed ? packed.as<op::Unpack>()->bits : 8 * bytes};
  sizes.k = product(node.inputs[1].shape()).value() / std::max<std::int64_t>(sizes.n, 1);
  sizes.steps = ceil_div(sizes.k * sizes.bits, 512);
  sizes.pitch = round_up(sizes.steps * 512 / sizes.bits * bytes, 128) + 64;
  for (std::size_t i = 1; packed && i < packed.node().inputs.size(); ++i) {
    const auto row = packed.input(i).dim(1).value() * static_cast<std::int64_t>(size_of(packed.input(i).dtype()));
    sizes.number_bytes += row % 32 == 0 ? row + 16 : row;
  }
  const std::int64_t room = gpu.shared_per_block - kMatvecSumBytes - sizes.shared_bytes({}, 0);
  sizes.rows = std::clamp<std::int64_t>(room / sizes.pitch, 0, kMatvecRows);
  return sizes;
}

bool fits_matvec_codes(const Node& node, std::int64_t depth) {
  const op::Unpack& unpack = *node.op.as<op::Unpack>();
  const std::int64_t chunk = 128 / unpack.bits;
  return unpack.bits >= 4 && unpack.block % chunk == 0 && depth % chunk == 0 && can_decode(node) &&
         (node.inputs.size() == 2 || !is_float(node.inputs[2].dtype()));
}

std::vector<MatvecVariant> matvec_variants(const MatvecSizes& sizes, const DeviceProperties& gpu) {
  std::vector<MatvecVariant> variants;
  const auto add = [&](std::int64_t tiles, std::int64_t warps, std::int64_t ring_kib) {
    if (tiles < 1 || tiles > warps) return;
    MatvecVariant variant{tiles, warps / tiles};
    variant.depth = std::min(ceil_div(sizes.steps, variant.split), ring_kib / warps);
    const auto fits = [&] { return sizes.shared_bytes(variant, sizes.rows) + kMatvecSumBytes <= gpu.shared_per_block; };
    while (!fits() && variant.depth > 2) --variant.depth;
    if (fits() && std::ranges::count(variants, variant) == 0) variants.push_back(variant);
  };
  // Each block stages the rows again, so they should be few, but enough to share the work evenly. Their rings must
  // leave room for the next kernel's.
  const std::int64_t all_tiles = ceil_div(sizes.n, kMatvecTile);
  const auto tiles = static_cast<std::int64_t>(
      std::bit_floor(static_cast<std::uint64_t>(std::clamp<std::int64_t>(all_tiles * 10 / (18 * gpu.sm_count), 1, 8))));
  const std::int64_t warps = sizes.steps * tiles >= 32 ? 16 : 8;
  for (const std::int64_t ring_kib : {32, 64}) {
    add(tiles, warps, ring_kib);
    add(tiles, 24 - warps, ring_kib);
    add(tiles / 2, 8, ring_kib);
    if (all_tiles > gpu.sm_count) add(2 * tiles, 16, ring_kib);
  }
  if (variants.empty()) add(1, 8, 16);
  return variants;
}

void define_row_major_chunks(Generator& g, std::int64_t row_bytes) {
  g.config().static_function("chunk_offset(u32 n, u32 chunk)", format("u64(n) * {} + chunk * 16", row_bytes));
}

/// Floats have no scales, and so no blocks.
void define_matvec_blocks(Generator& g, const Node* unpack) {
  g.config().type("Scale", unpack != nullptr ? unpack->inputs[1].dtype() : DType::kFloat32);
  g.config().constant("kBlocks", unpack != nullptr ? unpack->inputs[1].dim(1).value() : 0);
  g.config().constant("kHasZeros", unpack != nullptr && unpack->inputs.size() > 2);
}

void define_matvec_codes(Generator& g, const Node& unpack) {
  g.take_over(unpack);
  g.config().function("matrix()", format("reinterpret_cast<const char*>({})", g.input(whole(unpack.inputs[0]))));
  define_row_major_chunks(g, unpack.inputs[0].dim(1).value());
  g.config().constant("kBlock", unpack.op.as<op::Unpack>()->block);
  g.config().function("scales()", g.input(whole(unpack.inputs[1])));
  if (unpack.inputs.size() > 2) g.config().function("zeros()", g.input(whole(unpack.inputs[2])));
}

void define_matvec_floats(Generator& g, const SharedMatrix& matrix, const MatvecSizes& sizes) {
  const Value weights = g.node().inputs[1];
  const Tensor& data = *weights.constant();
  const std::string first =
      matrix.memory ? g.shared_weights(matrix.memory)
      : matrix_read_by_rows(g.node())
          ? g.input(whole(weights))
          : g.weights(data, {data.data(), data.dtype(), {sizes.n, sizes.k}, {1, sizes.n}}, data.dtype());
  g.config().function("matrix()", format("reinterpret_cast<const char*>({})", first));
  if (matrix.offset_source.empty()) define_row_major_chunks(g, sizes.k * sizes.bits / 8);
  g.config().append(matrix.offset_source);
}

void define_matvec_norm(Generator& g, const Node& node) {
  const op::Norm& norm = *node.op.as<op::Norm>();
  g.take_over(node);
  if (const Value left = dense(g.node().inputs[0]).buffer; left != node.output()) g.take_over(left.node());
  g.config().static_function("epsilon()", double_source(norm.epsilon));
  g.config().constant("kRms", norm.rms);
  if (node.inputs.size() > 1) g.name_reader("read_gain", g.read(whole(node.inputs[1]), 8));
  if (node.inputs.size() > 2) g.name_reader("read_bias", g.read(whole(node.inputs[2]), 8));
}

}  // namespace

std::int64_t most_matvec_rows(const Node& node, const DeviceProperties& gpu) {
  if (!node.op.is<op::MatMul>()) return 0;
  if (const DType dtype = node.inputs[0].dtype(); !is_half(dtype) && dtype != DType::kFloat32) return 0;
  const Value packed = packed_weight_of(node), weights = node.inputs[1];
  if (weights.rank() != 2 || (!packed && !weights.constant())) return 0;
  const MatvecSizes sizes = matvec_sizes(node, gpu);
  if (sizes.k % 8 != 0 || sizes.n < kMatvecTile || sizes.n * sizes.k < kFewestMatvecWeights) return 0;
  return packed && !fits_matvec_codes(packed.node(), sizes.k) ? 0 : kMatvecPasses * sizes.rows;
}

bool normalizes_rows_by_constants(const Node& node) {
  const auto* norm = node.op.as<op::Norm>();
  if (norm == nullptr || norm->axes != Ints{node.output().rank() - 1}) return false;
  const Dim depth = node.output().dim(-1);
  const auto is_narrow = [](Value operand) { return compute_type(operand.dtype()) == DType::kFloat32; };
  const auto is_one_row = [&](Value operand) {
    return operand.constant() && product(operand.shape()) == depth && operand.rank() > 0 && operand.dim(-1) == depth;
  };
  return std::ranges::all_of(node.inputs, is_narrow) &&
         std::all_of(node.inputs.begin() + 1, node.inputs.end(), is_one_row);
}

Step lower_matvec(Generator g, const SharedMatrix& matrix) {
  const Node& node = g.node();
  const Node* norm = g.region().fused_into(node, DevicePass::kNormFusion);
  MatvecSizes sizes = matvec_sizes(node, g.gpu());
  const Dim rows = product_of(node.output().shape(), 0, node.output().shape().size() - 1);
  sizes.rows = std::clamp<std::int64_t>(rows.max(), 1, sizes.rows);
  const Value packed = packed_weight_of(node);
  packed ? define_matvec_codes(g, packed.node()) : define_matvec_floats(g, matrix, sizes);
  define_matvec_blocks(g, packed ? &packed.node() : nullptr);
  g.config().constant("kNormalizes", norm != nullptr);
  g.config().constant("kHasGain", norm != nullptr && norm->inputs.size() > 1);
  g.config().constant("kHasBias", norm != nullptr && norm->inputs.size() > 2);
  if (norm != nullptr) define_matvec_norm(g, *norm);
  g.name_reader("read_rows", g.read(strided((norm != nullptr ? *norm : node).inputs[0]), 8));
  define_epilogue(g, 1);
  g.config().type("A", node.inputs[0].dtype());
  g.config().constant("kBits", sizes.bits);
  g.define_size("m", rows);
  g.config().constant("kN", sizes.n);
  g.config().constant("kK", sizes.k);
  g.config().constant("kRows", sizes.rows);
  g.config().constant("kRowPitch", sizes.pitch);
  const auto plan = [sizes, rows](const MatvecVariant& variant, const Bindings& symbols) {
    const std::int64_t count = rows.evaluate(symbols);
    const std::int64_t blocks = ceil_div(sizes.n, kMatvecTile * variant.tiles) * ceil_div(count, sizes.rows);
    LaunchShape shape = launch_over(blocks * variant.threads(), variant.threads());
    shape.shared_bytes = static_cast<unsigned>(sizes.shared_bytes(variant, std::min(count, sizes.rows)));
    return LaunchPlan{{shape}};
  };
  const auto candidates = [&sizes, gpu = g.gpu()](const Bindings&) { return matvec_variants(sizes, gpu); };
  return std::move(g).finish(KernelFamily<MatvecVariant>{"gemm/matvec", candidates, plan});
}

}  // namespace kiln::cuda
