// Ops along axes: Softmax, Norm, the reductions, Cumulate and TopK.
#include <algorithm>
#include <bit>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/families.hpp"
#include "backends/cuda/ops/rows/slabs.hpp"
#include "ir/compose.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

/// A tensor as rows whose elements are reduced together.
struct RowLayout {
  Shape kept, kept_strides, reduced, reduced_strides;
  bool along = true;  ///< Whether neighbours in memory are in one row.
  Dim run = 1;        ///< How many neighbours are all in one row, or all in different ones.

  RowLayout(const Shape& shape, const Ints& axes) {
    const Shape strides = dense_strides(shape);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 1) continue;
      const bool is_reduced = std::count(axes.begin(), axes.end(), static_cast<std::int64_t>(axis)) > 0;
      (is_reduced ? reduced : kept).push_back(shape[axis]);
      (is_reduced ? reduced_strides : kept_strides).push_back(strides[axis]);
      run = is_reduced == along ? run * shape[axis] : shape[axis];
      along = is_reduced;
    }
  }
};

Ints reduced_axes(const Node& node) {
  if (const auto* softmax = node.op.as<op::Softmax>()) return {softmax->axis};
  if (const auto* norm = node.op.as<op::Norm>()) return norm->axes;
  if (const auto* reduce = node.op.as<op::Reduce>()) return reduce->axes;
  if (const auto* arg = node.op.as<op::ArgReduce>()) return {arg->axis};
  return axis_range(1, node.inputs[0].rank() - 1);
}

/// Defines Total, `merge` and its `identity`, and returns the first.
DType define_merge(Generator& g, ReduceFn fn, DType dtype) {
  const bool extreme = fn == ReduceFn::kMin || fn == ReduceFn::kMax;
  const DType total = is_float(dtype) || extreme || dtype == DType::kUInt64 ? compute_type(dtype) : DType::kInt64;
  g.config().type("Total", total);
  const std::string function = extreme ? lowercase(to_string(fn)) : fn == ReduceFn::kProd ? "mul" : "add";
  g.config().static_function("merge(Total a, Total b)", format("fn_{}(a, b)", function));
  g.config().static_function("identity()", fn == ReduceFn::kMin    ? "highest<Total>()"
                                           : fn == ReduceFn::kMax  ? "lowest<Total>()"
                                           : fn == ReduceFn::kProd ? "Total(1)"
                                                                   : "Total(0)");
  g.config().constant("kMean", fn == ReduceFn::kMean);
  return total;
}

/// A reader that computes `x`, and also stores it.
std::string read_and_keep(Generator& g, Value x, int width) {
  g.take_over(x.node());
  const std::string compute = g.compute(x.node(), width);
  const std::string body = format("  {}(i, y);\n  store<{}>({} + i, y);\n", compute, width, g.output(whole(x)));
  return g.reader(x.dtype(), body + g.round_result(x.node(), width));
}

void define_affine(Generator& g, const Node& node, int width) {
  const DType real = compute_type(node.inputs[0].dtype());
  Program affine;
  std::vector<Operand> operands;
  int value = affine.input(0, real);
  for (std::size_t index = 1; index < node.inputs.size(); ++index) {
    int operand = affine.input(static_cast<int>(index), node.inputs[index].dtype());
    if (compute_type(node.inputs[index].dtype()) != real) operand = affine.cast(operand, real);
    value = affine.binary(index == 1 ? BinaryFn::kMul : BinaryFn::kAdd, value, operand);
    operands.push_back(strided(node.inputs[index]));
  }
  g.define_write(real, std::move(affine), std::move(operands), whole(node.output()), width);
}

/// The threads that scan one row.
struct ScanVariant {
  std::int64_t lanes = 1;

  KILN_ATTRIBUTES(lanes)
};

/// For `teams` rows of `vectors` vectors, `neighbours` of which lie side by side.
std::vector<TeamVariant> team_variants(const DeviceProperties& gpu, std::int64_t teams, std::int64_t vectors,
                                       std::int64_t neighbours, bool keeps) {
  constexpr std::int64_t kMaxKept = 4, kMaxThreads = 512, kMaxCluster = 8;
  // Neighbouring teams read 128 bytes together, or as few as 32 where that spreads the rows over more of the GPU.
  std::int64_t across = std::min<std::int64_t>(8, std::bit_ceil<std::uint64_t>(neighbours));
  while (across > 2 && teams / across < gpu.sm_count / 2) across /= 2;
  const std::int64_t enough = std::int64_t{gpu.sm_count} * 512;
  const auto turns = [&](std::int64_t lanes) { return ceil_div(vectors, lanes); };
  const auto variant = [&](std::int64_t team, std::int64_t cluster) {
    const std::int64_t count = turns(team * cluster);
    return TeamVariant{team, across, cluster, count <= kMaxKept ? count : keeps ? kMaxKept : 0};
  };
  // Shuffles are cheap, so a team fills a warp if that helps to fill the GPU; beyond that only long rows widen it.
  std::int64_t team = 1, cluster = 1;
  while (team * across < 32 && turns(team) > (teams * team < enough ? 1 : kMaxKept)) team *= 2;
  while (team * across < kMaxThreads && turns(team) > (keeps || teams * team < enough ? kMaxKept : 16)) team *= 2;
  const bool has_clusters = gpu.capability >= 90 && !gpu.portable && team * across > 32;
  while (has_clusters && cluster < kMaxCluster && turns(team * cluster) > kMaxKept &&
         ceil_div(teams, across) * cluster * 2 <= gpu.sm_count) {
    cluster *= 2;
  }
  std::vector<TeamVariant> variants = {variant(team, cluster)};
  if (cluster > 1) variants.push_back(variant(team, 1));
  // Blocks that read long rows are too few to keep the memory busy, unless several share each SM.
  for (std::int64_t more = 2 * cluster; more <= std::min(kMaxCluster, 4 * cluster) && !keeps; more *= 2) {
    if (has_clusters && turns(team * more) >= kMaxKept && ceil_div(teams, across) * more <= 4 * gpu.sm_count) {
      variants.push_back(variant(team, more));
    }
  }
  for (const std::int64_t narrower : {team / 2, team / 4}) {
    if (!keeps && narrower * across >= 128) variants.push_back(variant(narrower, cluster));
  }
  for (std::int64_t wider = team; wider * across < kMaxThreads && turns(wider) > 1 && variants.size() < 3;) {
    variants.push_back(variant(wider *= 2, 1));
  }
  return variants;
}

/// Defines the sizes of [..., length, inner] and its reader, and returns the number of rows.
Dim define_scan_axis(Generator& g, int axis_index) {
  const Value x = g.node().inputs[0];
  const auto axis = static_cast<std::size_t>(axis_index);
  const Dim inner = product_of(x.shape(), axis + 1);
  Dim rows = product_of(x.shape(), 0, axis) * inner;
  g.config().type("T", x.dtype());
  g.define_size("rows", rows);
  g.define_size("length", x.shape()[axis]);
  g.define_size("inner", inner);
  g.name_reader("read", g.read(strided(x), 1));
  return rows;
}

}  // namespace

Step lower_rows(Generator g, const Node& node) {
  const Value x = node.inputs[0];
  const RowLayout layout(x.shape(), reduced_axes(node));
  const Dim rows = product(layout.kept), length = product(layout.reduced);
  const int width = width_dividing(layout.run, vector_limit(x.dtype())), together = layout.along ? 1 : width;
  g.config().type("T", x.dtype());
  g.config().constant("kWidth", width);
  g.config().constant("kAlong", layout.along);
  g.define_size("length", length);
  g.config().function("row_offset(u32 row)", g.offset("row", layout.kept, layout.kept_strides));
  g.config().function("column_offset(u32 column)", g.offset("column", layout.reduced, layout.reduced_strides));

  const bool keeps = is_composite(node.op);
  std::string name = "rows/reduce";
  std::optional<SlabLayout> slabs;
  if (const auto* norm = node.op.as<op::Norm>()) {
    name = "rows/normalize";
    g.config().constant("kRms", norm->rms);
    g.config().constant("kEpsilon", norm->epsilon);
    define_affine(g, node, width);
    slabs = SlabLayout::of(g, node);
  } else if (const auto* softmax = node.op.as<op::Softmax>()) {
    name = "rows/softmax";
    g.config().constant("kLog", softmax->log);
    g.define_write(compute_type(x.dtype()), whole(node.output()), width);
  } else if (const auto* arg = node.op.as<op::ArgReduce>()) {
    name = "rows/arg_reduce";
    g.config().constant("kLargest", arg->largest);
    g.config().constant("kLast", arg->last);
    g.define_write(DType::kInt64, whole(node.output()), together);
  } else {
    const auto* pool = node.op.as<op::Pool>();
    const ReduceFn fn = pool == nullptr            ? node.op.as<op::Reduce>()->fn
                        : pool->fn == PoolFn::kMax ? ReduceFn::kMax
                                                   : ReduceFn::kMean;
    g.define_write(define_merge(g, fn, x.dtype()), whole(node.output()), together);
  }
  slabs ? g.define_size("rows", rows) : g.define_kept_size("rows", rows);
  const bool stores_input = g.region().fused_into(node, DevicePass::kResidualFusion) != nullptr;
  const auto read = [&](int wide) { return stores_input ? read_and_keep(g, x, wide) : g.read(strided(x), wide); };
  const std::string reader = read(width);
  g.name_reader("read", reader);
  if (slabs) {
    if (slabs->width != width) define_affine(g, node, slabs->width);
    g.name_reader("read_slab", slabs->width == width ? reader : read(slabs->width));
    slabs->define(g);
  }

  const auto candidates = [&, gpu = g.gpu()](const Bindings& symbols) {
    const std::int64_t neighbours = layout.along ? 1 : std::max<std::int64_t>(layout.run.evaluate(symbols) / width, 1);
    std::vector<TeamVariant> variants = team_variants(gpu, rows.evaluate(symbols) / together,
                                                      length.evaluate(symbols) * together / width, neighbours, keeps);
    if (slabs) slabs->add_variants(variants, symbols);
    return variants;
  };
  const auto plan = [rows, together, slabs](const TeamVariant& variant, const Bindings& symbols) {
    if (variant.takes_slabs()) return slabs->plan(variant, symbols);
    return LaunchPlan{{launch_teams(rows.evaluate(symbols) / together, variant.team, variant.across, variant.cluster)}};
  };
  const auto phases = [name](const TeamVariant& variant) {
    return variant.takes_slabs() ? std::vector<Phase>{{"rows/slab_moments"}, {"rows/normalize_slabs"}}
                                 : std::vector<Phase>{{name}};
  };
  return std::move(g).finish(KernelFamily<TeamVariant>{name, candidates, plan, phases});
}

LaunchShape launch_teams(std::int64_t teams, std::int64_t team, std::int64_t across, std::int64_t cluster) {
  const std::int64_t span = team * across;
  LaunchShape shape = launch_over(teams * team, span > 32 ? span : 128);
  shape.cluster = static_cast<unsigned>(cluster);
  shape.grid[0] *= shape.cluster;
  return shape;
}

Step lower_cumulate(Generator g) {
  const op::Cumulate& scan = *g.node().op.as<op::Cumulate>();
  const Value result = g.node().output();
  const Dim rows = define_scan_axis(g, scan.axis),
            inner = product_of(result.shape(), static_cast<std::size_t>(scan.axis) + 1);
  g.config().constant("kExclusive", scan.exclusive);
  g.config().constant("kReverse", scan.reverse);
  g.define_write(define_merge(g, scan.fn, result.dtype()), whole(result), 1);
  const auto candidates = [&](const Bindings& symbols) {
    return std::vector<ScanVariant>{{inner.evaluate(symbols) >= 8 && rows.evaluate(symbols) >= 4096 ? 1 : 32}};
  };
  const auto plan = [rows](const ScanVariant& variant, const Bindings& symbols) {
    return LaunchPlan{{launch_over(rows.evaluate(symbols) * variant.lanes, 128)}};
  };
  return std::move(g).finish(KernelFamily<ScanVariant>{"rows/cumulate", candidates, plan});
}

Step lower_top_k(Generator g) {
  const Node& node = g.node();
  const op::TopK& top = *node.op.as<op::TopK>();
  const Dim rows = define_scan_axis(g, top.axis), k = node.output().dim(top.axis);
  g.define_size("k", k);
  g.config().constant("kLargest", top.largest);
  g.config().function("values()", g.output(whole(node.output(0))));
  g.config().function("indices()", g.output(whole(node.output(1))));
  const auto candidates = [&](const Bindings& symbols) {
    const std::int64_t length = node.inputs[0].dim(top.axis).evaluate(symbols);
    return std::vector<BlockSize>{{length > 4096 ? 1024 : length > 256 ? 256 : 64}};
  };
  const auto plan = [rows, k](const BlockSize& block, const Bindings& symbols) {
    constexpr std::int64_t kEntryBytes = 16;
    const std::int64_t threads = block.threads, entries = (rows * k).evaluate(symbols);
    return LaunchPlan{{launch_over(rows.evaluate(symbols) * threads, threads), launch_over(entries, 64)},
                      static_cast<std::size_t>(entries * kEntryBytes)};
  };
  return std::move(g).finish(KernelFamily<BlockSize>{"rows/top_k", candidates, plan});
}

}  // namespace kiln::cuda
