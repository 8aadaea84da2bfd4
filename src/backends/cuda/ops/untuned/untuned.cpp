// Ops whose kernel has one variant.
#include <algorithm>
#include <utility>

#include "backends/cuda/ops/families.hpp"
#include "support/format.hpp"

namespace kiln::cuda {

Step lower_random(Generator g) {
  const Node& node = g.node();
  const Dim count = product(node.output().shape());
  g.config().type("T", node.output().dtype());
  g.config().constant("kNormal", node.op.as<op::Random>()->distribution == Distribution::kNormal);
  g.define_size("count", count);
  g.config().function("state()", g.input(whole(node.inputs[0])));
  g.config().function("result()", g.output(whole(node.output())));
  const auto plan = [count](std::int64_t threads, const Bindings& symbols) {
    return LaunchPlan{{launch_over((count.evaluate(symbols) + 1) / 2, threads), launch_over(1, 1)}};
  };
  return std::move(g).finish(untuned_family("untuned/random", 256, plan));
}

Step lower_sample(Generator g) {
  const Node& node = g.node();
  const Value logits = node.inputs[0];
  const Dim rows = product(node.output().shape()), count = product(logits.shape());
  const int width = width_dividing(logits.dim(-1), vector_limit(logits.dtype()));
  g.config().type("T", logits.dtype());
  g.define_size("vocabulary", logits.dim(-1));
  g.config().constant("kWidth", width);
  g.name_reader("read", g.read(strided(logits), width));
  // One SM takes 10 us to read a large vocabulary.
  const unsigned cluster = g.gpu().uses_warpgroups() && logits.dim(-1).min() > 16384 ? 8 : 1;
  g.config().constant("kCluster", cluster);
  g.config().function("draws()", g.input(dense(node.inputs[1])));
  g.config().function("tokens()", g.output(whole(node.output())));
  const auto plan = [=](std::int64_t threads, const Bindings& symbols) {
    LaunchShape shape = launch_over(rows.evaluate(symbols) * cluster * threads, threads);
    shape.cluster = cluster;
    return LaunchPlan{{shape}, static_cast<std::size_t>(count.evaluate(symbols)) * sizeof(std::uint32_t)};
  };
  return std::move(g).finish(untuned_family("untuned/sample", 1024, plan));
}

Step lower_bit_cast(Generator g) {
  const Node& node = g.node();
  const Dim count = product(node.output().shape());
  g.config().type("T", node.output().dtype());
  g.define_size("count", count);
  g.config().function("source()", g.input(dense(node.inputs[0])));
  g.config().function("result()", g.output(whole(node.output())));
  const auto plan = [count](std::int64_t threads, const Bindings& symbols) {
    return LaunchPlan{{launch_over(count.evaluate(symbols), threads)}};
  };
  return std::move(g).finish(untuned_family("untuned/bit_cast", 256, plan));
}

Step lower_select_boxes(Generator g) {
  const Node& node = g.node();
  const op::SelectBoxes& select = *node.op.as<op::SelectBoxes>();
  const Value corners = node.inputs[0], scores = node.inputs[1];
  g.define_size("images", scores.dim(0));
  g.define_size("anchors", scores.dim(1));
  g.define_size("classes", scores.dim(2));
  g.define_size("shapes", corners.dim(2));
  g.config().constant("kCount", select.count);
  g.config().constant("kAcrossClasses", select.across_classes);
  g.config().constant("kVisitsPerClass", std::min(select.visits_per_class, kMaxElements));
  g.config().static_function("least_score()", "f32(" + double_source(select.least_score) + ")");
  g.config().static_function("most_overlap()", "f32(" + double_source(select.most_overlap) + ")");
  g.config().static_function("side_padding()", "f32(" + double_source(select.side_padding) + ")");
  g.name_reader("read_corners", g.read(strided(corners), 4));
  g.name_reader("read_score", g.read(strided(scores), 1));
  g.config().function("result()", g.output(whole(node.output())));
  const auto plan = [shape = scores.shape(), count = select.count](std::int64_t threads, const Bindings& symbols) {
    constexpr std::int64_t kBoxBytes = 24;
    const Ints sizes = evaluate(shape, symbols);
    const std::int64_t images = sizes[0], counters = images * (1 + sizes[2]), candidates = element_count(sizes);
    return LaunchPlan{
        {launch_over(counters, threads), launch_over(candidates, threads), launch_over(images * threads, threads)},
        static_cast<std::size_t>(8 * candidates + kBoxBytes * images * count + 4 * counters)};
  };
  return std::move(g).finish(untuned_family("untuned/select_boxes", 1024, plan));
}

}  // namespace kiln::cuda
