// Finds what each device does with each core op by asking its back end about a sample node.
#include <map>

#include "backends/cpu/cpu.hpp"
#include "backends/cuda/offline.hpp"
#include "backends/reference/reference.hpp"
#include "ir/compose.hpp"
#include "kiln/inspection.hpp"

namespace kiln {
namespace {

Graph one_of_each_op(DType real) {
  Builder b(reference::evaluate);
  const auto input = [&](DType dtype, const Shape& shape) { return b.input("", {dtype, shape}); };
  // A device may rewrite a node, but keeps its source.
  const auto add = [&](const Op& op, const std::vector<Value>& operands = {}) {
    b.set_sources({{"", std::string(op.name())}});
    return b.add_multi(op, operands)[0];
  };
  const Shape shape{8, 8, 8, 8};
  const Value x = input(real, shape);
  const Value indices = input(DType::kInt64, shape);
  const Value coordinates = input(DType::kInt64, {8, 8, 8, 1});
  const Value scale = input(real, {});
  const Value zero = input(DType::kInt8, {});
  const Value filters = b.weight("filters", Tensor::zeros(real, {8, 1, 1, 8}));
  const Window window = Window::plain(2);
  const Dim size = Dim::symbol("size");
  add(op::Dims{DType::kInt64, {}, {size}});
  add(op::Iota{size});
  for (const Op& op : std::initializer_list<Op>{
           op::Unary{}, op::Cast{DType::kInt32}, op::Map{Program::cast(real, real)}, op::Reshape{{4096}},
           op::Transpose{{0, 2, 1, 3}}, op::Expand{{2, 8, 8, 8, 8}}, op::Slice{Shape(4), Shape(4, 2), Ints(4, 1)},
           op::Reduce{ReduceFn::kSum, {3}}, op::ArgReduce{3}, op::Cumulate{ReduceFn::kSum, 3}, op::TopK{3, 2},
           op::Pool{PoolFn::kMax, {2, 2}, window, Shape(2)}, op::Resize{{8, 16, 16, 8}, std::vector<double>(4)},
           op::Softmax{3}, op::Norm{{3}}}) {
    add(op, {x});
  }
  for (const Op& op : std::initializer_list<Op>{op::Binary{}, op::Concat{}, op::MatMul{}}) add(op, {x, x});
  add(op::Where{}, {input(DType::kBool, shape), x, x});
  add(op::Dequantize{}, {add(op::Quantize{}, {x, scale, zero}), scale, zero});
  add(op::Pad{PadMode::kConstant, Shape(4, 1), Shape(4, 1)}, {x, scalar(b, real, 0)});
  add(op::Gather{}, {x, coordinates});
  add(op::GatherElements{}, {x, indices});
  add(op::ScatterElements{}, {x, indices, x});
  add(op::ScatterND{}, {x, coordinates, add(op::GatherND{}, {x, coordinates})});
  add(op::Conv{window}, {x, filters});
  add(op::ConvTranspose{window}, {x, filters});
  add(op::GridSample{}, {x, input(real, {8, 8, 8, 2})});
  add(op::RoiAlign{}, {x, input(real, {2, 4}), input(DType::kInt64, {2})});
  add(op::SelectBoxes{}, {input(DType::kFloat32, {2, 8, 1, 4}), input(DType::kFloat32, {2, 8, 3})});
  add(op::Random{Distribution::kNormal, {DType::kFloat32, shape}}, {add(op::RandomState{})});
  add(op::BitCast{DType::kFloat64}, {indices});
  add(op::Unpack{4, 32, 32, real},
      {b.literal(Tensor::zeros(DType::kUInt8, {8, 16})), b.literal(Tensor::zeros(real, {8, 1}))});
  add(op::Attention{}, {x, x, x});
  add(op::Append{1, 16}, {x, input(DType::kInt64, {})});
  add(op::Sample{}, {x, input(DType::kFloat32, {8, 8, 8, 4})});
  add(op::Recurrent{},
      {input(real, {8, 8, 1, 8}), input(real, {1, 8, 8}), input(real, {1, 8}), input(real, {1, 8, 1, 8})});
  return std::move(b).finish();
}

}  // namespace

std::vector<DeviceOp> device_ops() {
  const BackendOptions options{.config = {.threads = 1, .timing_cache = ""}};
  std::map<std::string, DeviceOp> ops;

  const std::unique_ptr<Backend> cpu = cpu::make_backend(options);
  const Graph wide = cpu->prepare(one_of_each_op(DType::kFloat32)).value_or(one_of_each_op(DType::kFloat32));
  const std::vector<Bindings> shapes(1);
  const Lowering alone{wide, shapes, [](Value) { return true; }, [](const Tensor&) {}};
  for (const Node* node : wide.nodes()) {
    if (is_leaf(node->op)) continue;
    if (cpu->declines(*node)) {
      ops[node->sources.at(0).op].cpu = "spelled out";
      continue;
    }
    const bool is_plain = cpu->lower(Region(*node), alone).at(0).kernel->name() == "reference";
    std::string& support = ops[node->sources.at(0).op].cpu;
    if (is_plain || support.empty()) support = is_plain ? "reference kernel" : "kernel";
  }

  const Graph narrow = one_of_each_op(DType::kFloat16);
  const std::unique_ptr<Backend> gpu = cuda::make_offline_backend({"any", 80, 108, 166912, 167936}, options);
  for (const Node* node : narrow.nodes()) {
    if (is_leaf(node->op)) continue;
    ops[node->sources.at(0).op].cuda = !gpu->declines(*node)    ? "kernel"
                                       : is_composite(node->op) ? "spelled out"
                                                                : "fallback";
  }

#define KILN_LIST_RUNTIME_OP(Name) \
  if (OpKind::k##Name >= OpKind::kReadDims) ops[#Name] = {#Name, "runtime", "runtime"};
  KILN_FOR_EACH_OP(KILN_LIST_RUNTIME_OP)
#undef KILN_LIST_RUNTIME_OP

  ops["RandomState"] = {"RandomState", "runtime", "runtime"};
  ops["Pack"] = {"Pack", "folded", "folded"};

  std::vector<DeviceOp> list;
  for (const auto& [name, op] : ops) list.push_back({name, op.cpu, op.cuda});
  return list;
}

}  // namespace kiln
