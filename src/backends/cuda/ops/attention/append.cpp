// Appends to caches. One kernel may write several, and an Attention's queries.
#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/families.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

class PartWriter {
 public:
  explicit PartWriter(Generator g) : g_(std::move(g)) {}

  void add_append(const Node& node) {
    g_.take_over(node);
    const Operand cache = whole(node.output());
    const Dim& stride = cache.strides[node.op.as<op::Append>()->axis];
    const int width = width_dividing(stride, vector_limit(cache.dtype()));
    const std::vector<ElementwiseWork> copies = elementwise_work(node);
    const std::string spare = format("spare_elements({}, {}, {})", g_.input(whole(node.inputs.back())), g_.size(stride),
                                     g_.size(copies.back().output.offset));
    for (const ElementwiseWork& copy : copies) {
      const Operand& window = copy.output;
      const std::string address = format("{} + ({} - {} + {})", g_.output(cache), g_.size(window.offset), spare,
                                         g_.offset("i", window.shape, window.strides));
      add_part(window, width, g_.read(copy.inputs[0], width), address);
    }
  }

  void add_elementwise(const Node& node) {
    g_.take_over(node);
    const Operand result = whole(node.output());
    const int width = width_dividing(result.shape.back(), vector_limit(result.dtype()));
    const std::string body = format("  {}(i, y);\n", g_.compute(node, width)) + g_.round_result(node, width);
    add_part(result, width, g_.reader(result.dtype(), body), g_.output(result) + " + i");
  }

  Step finish() && {
    g_.config().append(format("  DEV void write_parts(int thread) const {{\n{}  }}\n", statements_));
    const auto plan = [all = threads_](std::int64_t threads, const Bindings& symbols) {
      return LaunchPlan{{launch_over(all.evaluate(symbols), threads)}};
    };
    return std::move(g_).finish(untuned_family("attention/append", 128, plan));
  }

 private:
  void add_part(const Operand& window, int width, const std::string& reader, const std::string& address) {
    const Dim threads = floor_div(product(window.shape), width);
    statements_ += format("    write_part<{}, {}>(thread, {}, READER({}), [&](u32 i) INLINED {{ return {}; }});\n",
                          device_type(window.dtype()), width, g_.size(threads), reader, address);
    threads_ = threads_ + threads;
  }

  Generator g_;
  std::string statements_;
  Dim threads_ = 0;
};

}  // namespace

Step lower_append(Generator g) {
  const Node& node = g.node();
  PartWriter writer(std::move(g));
  writer.add_append(node);
  return std::move(writer).finish();
}

Step lower_attention_operands(const RegionJob& job) {
  PartWriter writer(Generator(*job.region.fused_into(job.region.root(), DevicePass::kAppendFusion), job));
  for (const Region::Member& member : job.region.members()) {
    if (member.pass != DevicePass::kAppendFusion) continue;
    member.node->op.is<op::Append>() ? writer.add_append(*member.node) : writer.add_elementwise(*member.node);
  }
  return std::move(writer).finish();
}

}  // namespace kiln::cuda
