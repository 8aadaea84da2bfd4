// Every way in which a product reaches the Hopper kernel: compiled where there is NVRTC, and run where there is a GPU.
#include "backends/cuda/cuda.hpp"
#include "backends/cuda/layer_cases.hpp"
#include "backends/cuda/offline.hpp"
#include "backends/fuser.hpp"
#include "harness/harness.hpp"

namespace kiln::cuda {
namespace {

using namespace harness;

constexpr DType kFp8 = DType::kFloat8E4M3FN;

// activation(sums * scale + bias + extra), stored as `out`. Only integer sums are scaled.
Value with_tail(Model& m, const Op& op, Value x, Value w, std::int64_t channels, DType out, Value extra = {},
                std::optional<UnaryFn> activation = UnaryFn::kRelu) {
  Program p;
  std::vector<Value> operands = {x, w};
  const auto operand = [&](Value value) {
    operands.push_back(value);
    const int read = p.input(static_cast<int>(operands.size()) - 2, value.dtype());
    return is_float(value.dtype()) ? read : p.cast(read, kF32);
  };
  int y = p.input(0, accumulator_type(x.dtype()));
  if (!is_float(x.dtype()))
    y = p.binary(BinaryFn::kMul, p.cast(y, kF32), operand(m.weight(kF32, {channels}, {2e-4, 4e-4})));
  y = p.binary(BinaryFn::kAdd, y, operand(m.weight(kF32, {channels})));
  if (extra) y = p.binary(BinaryFn::kAdd, y, operand(extra));
  if (activation) y = p.unary(*activation, y);
  if (!is_float(out)) {
    p.saturate(p.binary(BinaryFn::kMul, y, operand(m.weight(kF32, {1}, {0.7, 0.9}))), out);
    m.integer_slack = 1;
  } else if (out != kF32) {
    p.cast(y, out);
  }
  return m.add(with_epilogue(op, p), operands);
}

struct Filter {
  std::int64_t outputs, size = 1, stride = 1, pad = 0, dilation = 1, groups = 1, pad_value = 0;
};

Value convolve(Model& m, Value x, const Filter& f, std::optional<DType> out = {}, Value extra = {},
               std::optional<UnaryFn> activation = UnaryFn::kRelu) {
  const auto axes = static_cast<std::size_t>(x.rank() - 2);
  Ints shape(axes + 2, f.size);
  shape.front() = f.outputs;
  shape.back() = x.dim(-1).value() / f.groups;
  const Window window{Ints(axes, f.stride), Ints(axes, f.dilation), Shape(axes, f.pad), Shape(axes, f.pad)};
  return with_tail(m, op::Conv{window, f.groups, f.pad_value}, x,
                   m.weight(is_float(x.dtype()) ? x.dtype() : kI8, shape), f.outputs, out.value_or(x.dtype()), extra,
                   activation);
}

Value project(Model& m, Value x, std::int64_t outputs, DType out, Value extra = {},
              UnaryFn activation = UnaryFn::kGelu) {
  const Value w = m.weight(is_float(x.dtype()) ? x.dtype() : kI8, {x.dim(-1).value(), outputs});
  return with_tail(m, op::MatMul{}, x, w, outputs, out, extra, activation);
}

// A pointwise layer whose result, and `extra`, are stored with an odd zero point. Its scales are powers of two, so
// every device meets the same ties.
Value requantized(Model& m, Value x, Value extra, double zero) {
  Program p;
  std::vector<Value> operands = {x, m.weight(kI8, {40, 1, 1, x.dim(-1).value()})};
  const auto operand = [&](Value value) {
    operands.push_back(value);
    return p.cast(p.input(static_cast<int>(operands.size()) - 2, value.dtype()), kF32);
  };
  const auto number = [&](double value) { return operand(m.literal(Tensor::from_doubles(kF32, {}, {value}))); };
  int y = p.cast(p.input(0, kI32), kF32);
  y = p.binary(BinaryFn::kMul, y, number(0x1p-10));
  if (extra) {
    const int stored = operand(extra);
    y = p.binary(BinaryFn::kAdd, y, p.binary(BinaryFn::kSub, stored, number(zero)));
  }
  y = p.unary(UnaryFn::kRound, y);
  p.saturate(p.binary(BinaryFn::kAdd, y, number(zero)), kU8);
  return m.add(op::Conv{Window::plain(2), 1, 0, p}, operands);
}

Value max_pool(Model& m, Value x, std::int64_t size, std::int64_t stride, std::int64_t pad) {
  return m.add(op::Pool{PoolFn::kMax, {size, size}, {{stride, stride}, {1, 1}, {pad, pad}, {pad, pad}}, {0, 0}}, {x});
}

// Batches that take, in turn, persistent and one-shot tiles.
Dim batch(Model& m) { return m.dynamic("n", {67, 1, 2}); }

struct HopperCase {
  const char *name, *family;
  Value (*define)(Model&);
};

// clang-format off
const HopperCase kHopperCases[] = {
    {"OddChannels", "wgmma", [](Model& m) { return convolve(m, m.input(kF16, {batch(m), 13, 11, 24}), {40, 3, 1, 1}); }},
    {"StrideAndDilation", "wgmma", [](Model& m) { return convolve(m, m.input(kBF16, {3, 19, 23, 72}), {96, 3, 2, 3, 2}); }},
    {"OneAxis", "wgmma", [](Model& m) { return convolve(m, m.input(kF16, {2, m.dynamic("t", {301, 5}), 80}), {64, 5, 3, 2}); }},
    {"Residual", "wgmma", [](Model& m) {
       const Dim n = batch(m);
       return convolve(m, m.input(kF16, {n, 13, 11, 16}), {120}, kF16, m.input(kF16, {n, 13, 11, 120}));
     }},
    {"RaggedRows", "wgmma", [](Model& m) {
       return convolve(m, m.input(kF16, {2, 9, 9, 136}), {37}, kF16, m.input(kF16, {2, 9, 9, 37}));
     }},
    {"Stem", "repack+wgmma", [](Model& m) {
       const Value image = m.input(kF32, {m.dynamic("n", {3, 1}), 3, 45, m.dynamic("w", {38, 7})});
       return convolve(m, cast(m, to_channels_last(m, image), kF16), {64, 7, 2, 3});
     }},
    {"GroupedStem", "repack+wgmma", [](Model& m) { return convolve(m, m.input(kF16, {batch(m), 27, 40, 3}), {64, 7, 2, 3}, kU8); }},
    {"GroupedPixels", "wgmma", [](Model& m) { return convolve(m, m.input(kF16, {batch(m), 33, 30, 16}), {4, 3, 1, 1}); }},
    {"PlanarPatches", "repack+wgmma", [](Model& m) {
       return convolve(m, to_channels_last(m, m.input(kF16, {2, 3, 21, 25})), {24, 5, 6, 1});
     }},
    {"Patches", "repack+wgmma", [](Model& m) { return convolve(m, m.input(kF16, {2, 30, 45, 3}), {48, 14, 14}); }},
    {"DilatedOddInput", "repack+wgmma", [](Model& m) { return convolve(m, m.input(kF16, {2, 12, 9, 37}), {8, 3, 2, 1, 2}); }},
    {"Shortcut", "wgmma+shortcut", [](Model& m) {
       const Value skip = convolve(m, m.input(kF16, {3, 14, 9, 200}), {72, 1, 2}, kF16, {}, {});
       return convolve(m, m.input(kF16, {3, 7, 5, 48}), {72, 3, 1, 1}, kF16, skip);
     }},
    {"NarrowGroups", "wgmma", [](Model& m) { return convolve(m, m.input(kF16, {2, 9, 8, 192}), {192, 3, 1, 1, 1, 48}); }},
    {"ChannelSlices", "wgmma", [](Model& m) {
       const Value x = m.input(kF16, {batch(m), 13, 11, 48});
       return concat(m, {convolve(m, narrow(m, x, 3, 8, 16), {24, 3, 1, 1}), x, convolve(m, narrow(m, x, 3, 24, 24), {40})}, 3);
     }},
    {"JoinedInput", "wgmma+concat", [](Model& m) {
       const Dim n = batch(m);
       return convolve(m, concat(m, {m.input(kF16, {n, 13, 11, 96}), m.input(kF16, {n, 13, 11, 32})}, 3), {24, 3, 1, 1});
     }},
    {"BroadcastOperand", "wgmma", [](Model& m) {
       return project(m, m.input(kF16, {batch(m), 101, 40}), 72, kF32, m.input(kF16, {1, 101, 72}));
     }},
    {"OddDepth", "repack+wgmma", [](Model& m) { return project(m, m.input(kF16, {m.dynamic("n", {5, 1, 0}), 333}), 10, kF16); }},
    {"Tf32", "wgmma", [](Model& m) {
       m.config.precision = Precision::kTf32;
       m.tolerance = 2e-3;
       const Dim n = batch(m);
       return convolve(m, m.input(kF32, {n, 13, 11, 12}), {40, 3, 1, 1}, kF32, m.input(kF32, {n, 13, 11, 40}));
     }},
    {"Int8Residual", "wgmma", [](Model& m) {
       const Dim n = batch(m);
       return convolve(m, m.input(kU8, {n, 13, 11, 32}), {48, 3, 1, 1}, kU8, m.input(kI8, {n, 13, 11, 48}));
     }},
    {"NarrowerResidual", "wgmma", [](Model& m) {
       const Dim n = batch(m);
       return convolve(m, m.input(kU8, {n, 13, 11, 32}), {48}, kF16, m.input(kU8, {n, 13, 11, 48}));
     }},
    {"Int8ZeroPoint", "repack+wgmma", [](Model& m) {
       return convolve(m, m.input(kI8, {2, 9, 8, 64}), {35, 3, 2, 1, 1, 1, -77}, kI8, {}, {});
     }},
    {"Int8Shortcut", "wgmma+shortcut", [](Model& m) {
       const Dim n = batch(m);
       const Value skip = convolve(m, m.input(kU8, {n, 26, 21, 144}), {80, 1, 2}, kI8, {}, {});
       const Value sum = convolve(m, m.input(kU8, {n, 13, 11, 48}), {80}, kU8, skip);
       m.integer_slack = 2;  // A tie in each of two roundings.
       return sum;
     }},
    {"Int8ShortcutWithZeroPoints", "wgmma+shortcut", [](Model& m) {
       const Value skip = requantized(m, m.input(kU8, {3, 9, 9, 80}), {}, 77);
       return requantized(m, m.input(kU8, {3, 9, 9, 48}), skip, 77);
     }},
    {"ResidentWeights", "wgmma", [](Model& m) { return convolve(m, m.input(kF16, {batch(m), 25, 23, 32}), {128, 3, 1, 1}); }},
    {"PatchesOfOddChannels", "wgmma", [](Model& m) {
       const Dim n = m.dynamic("n", {19, 1}), w = m.dynamic("w", {37, 3});
       return convolve(m, m.input(kF16, {n, 45, w, 168}), {24, 3, 1, 1}, kF16, m.input(kF16, {n, 45, w, 24}));
     }},
    {"DilatedPatches", "wgmma", [](Model& m) {
       const Dim n = m.dynamic("n", {19, 1});
       return convolve(m, m.input(kBF16, {n, 33, 33, 32}), {136, 3, 1, 1, 2}, kBF16, m.input(kBF16, {n, 1, 31, 136}));
     }},
    {"PatchesOfJoinedInput", "wgmma+concat", [](Model& m) {
       const Dim n = m.dynamic("n", {19, 1});
       return convolve(m, concat(m, {m.input(kF16, {n, 30, 39, 96}), m.input(kF16, {n, 30, 39, 64})}, 3), {64, 3, 1, 1});
     }},
    {"PatchesOfGroups", "wgmma", [](Model& m) { return convolve(m, m.input(kF16, {batch(m), 15, 14, 128}), {128, 3, 1, 1, 1, 32}); }},
    {"Int8Patches", "wgmma", [](Model& m) { return convolve(m, m.input(kU8, {m.dynamic("n", {19, 1}), 31, 38, 64}), {64, 5, 1, 2}); }},
    {"PairsOfBlocks", "wgmma", [](Model& m) {
       const Dim n = m.dynamic("n", {67, 1});
       return project(m, m.input(kF16, {n, 101, 392}), 712, kF16, m.input(kF16, {n, 101, 712}));
     }},
    {"PairsOfImages", "wgmma", [](Model& m) { return convolve(m, m.input(kF16, {batch(m), 35, 33, 48}), {256, 3, 2, 1}); }},
    {"Batch", "wgmma_batch", [](Model& m) {
       const Dim n = m.dynamic("n", {5, 1});
       return with_tail(m, op::MatMul{}, m.input(kF16, {n, 3, 141, 328}), m.input(kF16, {n, 1, 328, 200}), 200, kF16, m.input(kF16, {n, 3, 141, 200}));
     }},
    {"BatchOfHeads", "wgmma_batch", [](Model& m) {
       const auto heads = [&](std::int64_t length) { return transpose(m, m.input(kBF16, {2, length, 5, 40}), {0, 2, 1, 3}); };
       return m.add(op::MatMul{true}, {heads(70), heads(45)});
     }},
    {"TransposedLeft", "wgmma_batch", [](Model& m) {
       return m.add(op::MatMul{}, {transpose(m, m.input(kF16, {20, 77, 264}), {0, 2, 1}), m.input(kF16, {77, 136})});
     }},
    {"Int8Batch", "wgmma_batch", [](Model& m) {
       const Dim n = m.dynamic("n", {5, 1});
       const Value turned = transpose(m, m.input(kU8, {n, 1, 336, 200}), {0, 1, 3, 2});
       return with_tail(m, op::MatMul{true}, m.input(kI8, {n, 3, 141, 336}), turned, 200, kU8, m.input(kU8, {n, 3, 141, 200}));
     }},
    {"Bottleneck", "wgmma_chain", [](Model& m) {
       m.tolerance = 4e-3;
       const Dim n = batch(m);
       const Value narrow = convolve(m, m.input(kF16, {n, 13, 11, 64}), {64, 3, 1, 1});
       const Value wide = convolve(m, narrow, {256}, kF16, m.input(kF16, {n, 13, 11, 256}));
       m.output(wide);
       return convolve(m, wide, {64});
     }},
    {"ChainOverManyTiles", "wgmma_chain", [](Model& m) {
       m.tolerance = 4e-3;
       const Dim n = m.dynamic("n", {67, 1});
       const Value narrow = convolve(m, m.input(kF16, {n, 35, 31, 16}), {32, 3, 1, 1});
       const Value wide = convolve(m, narrow, {128}, kF16, m.input(kF16, {n, 35, 31, 128}));
       return convolve(m, wide, {24});
     }},
    {"ChainWithShortcut", "wgmma_chain", [](Model& m) {
       const Dim n = batch(m);
       const Value skip = convolve(m, m.input(kBF16, {n, 26, 21, 72}), {200, 1, 2}, kBF16, {}, {});
       return convolve(m, convolve(m, m.input(kBF16, {n, 13, 11, 24}), {128, 3, 1, 1}), {200}, kBF16, skip);
     }},
    {"Perceptron", "wgmma_chain", [](Model& m) {
       const Value x = m.input(kF16, {batch(m), 131, 96});
       return project(m, project(m, x, 384, kF16), 96, kF16, x, UnaryFn::kRelu);
     }},
    {"PerceptronToFloats", "wgmma_chain", [](Model& m) {
       m.tolerance = 2e-3;
       return project(m, project(m, m.input(kF16, {batch(m), 131, 40}), 192, kF16), 136, kF32);
     }},
    {"Int8Bottleneck", "wgmma_chain", [](Model& m) {
       const Dim n = batch(m);
       const Value narrow = convolve(m, m.input(kU8, {n, 13, 11, 32}), {64, 3, 1, 1});
       const Value skip = convolve(m, m.input(kU8, {n, 13, 11, 48}), {256}, kI8, {}, {});
       const Value wide = convolve(m, narrow, {256}, kU8, skip);
       m.output(wide);
       const Value next = convolve(m, wide, {80});
       m.integer_slack = 2;
       return next;
     }},
    {"Fp8", "wgmma", [](Model& m) {
       const Dim n = batch(m);
       return convolve(m, m.input(kFp8, {n, 13, 11, 48}), {72, 3, 1, 1}, kF16, m.input(kF16, {n, 13, 11, 72}));
     }},
    {"Fp8Result", "wgmma", [](Model& m) {
       m.tolerance = 0.125;  // One step.
       return project(m, m.input(kFp8, {batch(m), 131, 256}), 208, kFp8);
     }},
    {"Volume", "wgmma", [](Model& m) {
       const Dim n = m.dynamic("n", {19, 1});
       return convolve(m, m.input(kF16, {n, 7, 9, 11, 24}), {72, 3, 1, 1}, kF16, m.input(kF16, {n, 7, 9, 11, 72}));
     }},
    {"VolumeWithShortcut", "wgmma+shortcut", [](Model& m) {
       const Value skip = convolve(m, m.input(kBF16, {2, 7, 9, 11, 40}), {48, 1, 2}, kBF16, {}, {});
       return convolve(m, m.input(kBF16, {2, 8, 10, 12, 136}), {48, 3, 2, 2, 2}, kBF16, skip);
     }},
    {"VolumeStem", "repack+wgmma", [](Model& m) {
       const Value video = m.input(kF32, {m.dynamic("n", {3, 1}), 3, 9, 21, 19});
       return convolve(m, cast(m, to_channels_last(m, video), kF16), {45, 5, 2, 2});
     }},
    {"PooledStem", "repack+wgmma+pool", [](Model& m) {
       const Value image = m.input(kF16, {m.dynamic("n", {19, 1}), 58, 72, 3});
       return max_pool(m, convolve(m, image, {64, 7, 2, 3}, kF16, {}, {}), 3, 2, 1);
     }},
    {"PooledResidual", "wgmma+pool", [](Model& m) {
       const Dim n = batch(m);
       return max_pool(m, convolve(m, m.input(kBF16, {n, 13, 11, 16}), {88, 3, 1, 1}, kBF16, m.input(kBF16, {n, 13, 11, 88})), 2, 2, 0);
     }},
    {"PooledBytes", "wgmma+pool", [](Model& m) {
       return max_pool(m, convolve(m, m.input(kF16, {batch(m), 23, 50, 16}), {48}, kI8, {}, {}), 2, 3, 1);
     }},
    {"LayerNorm", "wgmma+norm", [](Model& m) {
       m.tolerance = 4e-3;
       const Dim n = m.dynamic("n", {5, 1});
       const Value sum = project(m, m.input(kF16, {n, 45, 136}), 384, kF16, m.input(kF16, {n, 45, 384}, {20, 21}));
       m.output(sum);
       return m.add(op::Norm{{2}}, {sum, m.weight(kF32, {384}), m.weight(kF16, {384})});
     }},
    {"RmsNorm", "wgmma+norm", [](Model& m) {
       return m.add(op::Norm{{3}, 1e-6, true}, {convolve(m, m.input(kBF16, {batch(m), 13, 11, 24}), {96, 3, 2, 1})});
     }},
    {"Gate", "wgmma+gate", [](Model& m) {
       const Value x = m.input(kF16, {m.dynamic("n", {5, 1}), 45, 136});
       return project(m, x, 200, kF16, project(m, x, 200, kF16));
     }},
    {"Int8Sums", "wgmma", [](Model& m) { return m.add(op::MatMul{true}, {m.input(kU8, {70, 2064}), m.weight(kI8, {24, 2064})}); }},
};
// clang-format on

class HopperProduct : public testing::TestWithParam<HopperCase> {};

TEST_P(HopperProduct, CompilesWithoutAGpu) {
  if (const std::string problem = probe(0).compile_problem; !problem.empty()) GTEST_SKIP() << problem;
  Model m;
  const Value result = GetParam().define(m);
  m.output(result);
  KernelCache cache;
  const BackendOptions options{m.config, {}, &cache};
  const auto backend = make_offline_backend({"H100", 90, 132, 232448, 233472, false, true}, options);
  const Graph graph = std::move(m).finish();
  std::vector<Bindings> shapes(1);
  for (const char* symbol : {"n", "t", "w"}) shapes[0].set(symbol, 67);
  const Lowering lowering{graph, shapes, [&](Value value) { return graph.is_output(value); }, [](const Tensor&) {}};
  Fuser fuser(*backend, options, lowering, [](const Node&) { return true; });
  std::vector<Step> steps = backend->lower(fuser.form_region(result.node()), lowering);
  std::vector<Step*> pointers;
  for (Step& step : steps) pointers.push_back(&step);
  backend->finish(pointers, lowering, nullptr);
  const std::string name = steps.at(0).kernel->name();
  EXPECT_EQ(name.substr(0, name.find(' ')), GetParam().family);
  EXPECT_TRUE(cache.lower_bound("cubin/") != cache.end() && cache.lower_bound("cubin/")->second.starts_with("\177ELF"));
}

// With nothing timed, this is quick enough for a race detector.
TEST_P(HopperProduct, FirstTilesMatchTheReference) {
  SKIP_WITHOUT("cuda");
  const AlwaysFusing fusing;
  check("cuda", [](Model& m) { m.output(GetParam().define(m)); });
}

// At level 5 the build itself checks every candidate tile.
TEST_P(HopperProduct, MatchesTheReference) {
  SKIP_WITHOUT("cuda");
  const AlwaysFusing fusing;
  check("cuda", [](Model& m) {
    m.config.optimization_level = 5;
    m.output(GetParam().define(m));
  });
}

// Whichever routes win, the engine keeps no other, and a load takes the same.
TEST(HopperRoutes, AreRacedAtEachShape) {
  SKIP_WITHOUT("cuda");
  int races = 0;
  const Engine engine = check("cuda", [&](Model& m) {
    m.config.optimization_level = 4;
    m.config.log = [&](LogLevel, std::string_view line) { races += line.find("by route") != line.npos; };
    m.dynamic("n", {67, 1});
    const Dim bounded = Dim::symbol("n", 1, 67);  // An open range is tuned at one size only.
    m.output(convolve(m, convolve(m, m.input(kF16, {bounded, 13, 11, 32}), {64}), {32}));
  });
  if (!engine.layers()[0].kernel.starts_with("wgmma")) GTEST_SKIP() << "the GPU has no wgmma";
  EXPECT_GE(races, 2);
  EXPECT_LE(engine.layers().size(), 4) << "two GEMMs, and two ways to chain them";
}

// As in a YOLO block, later layers read the parts of the Concat: as halves, as windows' pixels and as residuals.
TEST(HopperConcat, PartsWithSeveralReadersAreWrittenInPlace) {
  SKIP_WITHOUT("cuda");
  for (const int level : {0, 5}) {
    const Engine engine = check("cuda", [&](Model& m) {
      m.config.optimization_level = level;
      m.tolerance = 4e-3;
      const Value x = m.input(kF16, {batch(m), 13, 11, 24});
      std::vector<Value> parts = split(m, convolve(m, x, {64}), 3, {32, 32});
      for (const std::int64_t size : {3, 1})
        parts.push_back(convolve(m, parts.back(), {32, size, 1, size / 2}, kF16, parts.back()));
      m.output(concat(m, parts, 3));
      const Value shared = convolve(m, x, {40});
      m.output(concat(m, {shared, x, convolve(m, shared, {16, 3, 1, 1})}, 3));
    });
    const std::vector<Layer> layers = engine.layers();
    if (layers[0].kernel.starts_with("wgmma")) {
      EXPECT_EQ(layers.size(), 6) << "five products, and the copy of x";
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cuda, HopperProduct, testing::ValuesIn(kHopperCases),
                         [](const auto& named) { return std::string(named.param.name); });

}  // namespace
}  // namespace kiln::cuda
