// Ops whose kernel has one variant.
#include <algorithm>
#include <utility>

#include "backends/cuda/ops/families.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

Step finish_untuned(Generator g, const char* name, std::int64_t threads,
                    const std::function<LaunchPlan(std::int64_t threads, const Bindings&)>& plan) {
  return std::move(g).finish(
      {name,
       {"THREADS"},
       [threads](const Bindings&) { return std::vector<Ints>{{threads}}; },
       [plan](const Ints& variant, const Bindings& symbols) { return plan(variant[0], symbols); }});
}

}  // namespace

Step lower_random(Generator g) {
  const Node& node = g.node();
  const Dim count = product(node.output().shape());
  g.define_type("T", node.output().dtype());
  g.define("NORMAL", node.op.as<op::Random>()->distribution == Distribution::kNormal);
  g.define("COUNT", count);
  g.define("STATE", g.input(whole(node.inputs[0])));
  g.define("RESULT", g.output(whole(node.output())));
  return finish_untuned(std::move(g), "untuned/random", 256, [count](std::int64_t threads, const Bindings& symbols) {
    return LaunchPlan{{launch_over((count.evaluate(symbols) + 1) / 2, threads), launch_over(1, 1)}};
  });
}

Step lower_sample(Generator g) {
  const Node& node = g.node();
  const Value logits = node.inputs[0];
  const Dim rows = product(node.output().shape()), count = product(logits.shape());
  const int width = width_dividing(logits.dim(-1), vector_limit(logits.dtype()));
  g.define_type("T", logits.dtype());
  g.define("VOCABULARY", logits.dim(-1));
  g.define("WIDTH", width);
  g.define("READ", g.read(strided(logits), width));
  // One SM takes 10 us to read a large vocabulary.
  const unsigned cluster = g.gpu().uses_warpgroups() && logits.dim(-1).min() > 16384 ? 8 : 1;
  g.append(format("#define CLUSTER {}\n", cluster));
  g.define("DRAWS", g.input(dense(node.inputs[1])));
  g.define("TOKENS", g.output(whole(node.output())));
  return finish_untuned(std::move(g), "untuned/sample", 1024, [=](std::int64_t threads, const Bindings& symbols) {
    LaunchShape shape = launch_over(rows.evaluate(symbols) * cluster * threads, threads);
    shape.cluster = cluster;
    return LaunchPlan{{shape}, static_cast<std::size_t>(count.evaluate(symbols)) * sizeof(std::uint32_t)};
  });
}

Step lower_bit_cast(Generator g) {
  const Node& node = g.node();
  const Dim count = product(node.output().shape());
  g.define_type("T", node.output().dtype());
  g.define("COUNT", count);
  g.define("SOURCE", g.input(dense(node.inputs[0])));
  g.define("RESULT", g.output(whole(node.output())));
  return finish_untuned(std::move(g), "untuned/bit_cast", 256, [count](std::int64_t threads, const Bindings& symbols) {
    return LaunchPlan{{launch_over(count.evaluate(symbols), threads)}};
  });
}

Step lower_select_boxes(Generator g) {
  const Node& node = g.node();
  const op::SelectBoxes& select = *node.op.as<op::SelectBoxes>();
  const Value corners = node.inputs[0], scores = node.inputs[1];
  g.define("IMAGES", scores.dim(0));
  g.define("ANCHORS", scores.dim(1));
  g.define("CLASSES", scores.dim(2));
  g.define("SHAPES", corners.dim(2));
  g.define("COUNT", select.count);
  g.define("ACROSS_CLASSES", select.across_classes);
  g.define("VISITS_PER_CLASS", std::min(select.visits_per_class, kMaxElements));
  g.define("LEAST_SCORE", "f32(" + double_source(select.least_score) + ")");
  g.define("MOST_OVERLAP", "f32(" + double_source(select.most_overlap) + ")");
  g.define("SIDE_PADDING", "f32(" + double_source(select.side_padding) + ")");
  g.define("READ_CORNERS", g.read(strided(corners), 4));
  g.define("READ_SCORE", g.read(strided(scores), 1));
  g.define("RESULT", g.output(whole(node.output())));
  const auto plan = [shape = scores.shape(), count = select.count](std::int64_t threads, const Bindings& symbols) {
    constexpr std::int64_t kBoxBytes = 24;
    const Ints sizes = evaluate(shape, symbols);
    const std::int64_t images = sizes[0], counters = images * (1 + sizes[2]), candidates = element_count(sizes);
    return LaunchPlan{
        {launch_over(counters, threads), launch_over(candidates, threads), launch_over(images * threads, threads)},
        static_cast<std::size_t>(8 * candidates + kBoxBytes * images * count + 4 * counters)};
  };
  return finish_untuned(std::move(g), "untuned/select_boxes", 1024, plan);
}

}  // namespace kiln::cuda
