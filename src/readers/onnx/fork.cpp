#include "readers/onnx/fork.hpp"

#include <algorithm>

#include "support/format.hpp"

namespace kiln::onnx {
namespace {

/// Each fork inside another doubles the nodes that follow.
constexpr int kMostOpenForks = 6;

/// The value of a condition on sizes when none of them is 0 or 1.
bool usual_truth(const Dim& condition) {
  Bindings usual;
  for (const Dim& symbol : condition.symbols()) {
    usual.set(symbol.symbol_name(), std::min(std::max<std::int64_t>(symbol.min(), 64), symbol.max()));
  }
  return condition.evaluate(usual) != 0;
}

/// Each side of the forks around a node reads it anew.
void warn_once(Import& import, const std::string& message) {
  if (import.warnings.insert(message).second) import.context.reporter.warn(message);
}

/// Gives `item` the rank of `higher`, with absent axes of size 1 where their shapes part.
void pad_rank(Builder& b, Item& item, const Shape& higher) {
  Shape shape = item.tensor.shape();
  item.absent_axes.resize(shape.size());
  for (std::ptrdiff_t axis = 0; shape.size() < higher.size(); ++axis) {
    if (axis < std::ssize(shape) && shape[axis] == higher[axis]) continue;
    shape.insert(shape.begin() + axis, 1);
    item.absent_axes.insert(item.absent_axes.begin() + axis, 1);
  }
  item.tensor = reshape(b, item.tensor, shape);
}

}  // namespace

Fork::Fork(Scope& scope, const Scope::Schedule& schedule, std::size_t start, Undecided open)
    : scope_(scope), schedule_(schedule), start_(start), open_(std::move(open)) {
  Names shared;
  const auto note = [&](const Names& names, std::size_t position) {
    for (const std::string_view name : names) {
      if (last_reads_.insert_or_assign(name, position).second && scope.items_.contains(name)) shared.push_back(name);
    }
  };
  for (std::size_t position = start; position < schedule.nodes.size(); ++position) {
    note(schedule.nodes[position]->inputs, position);
    note(schedule.nodes[position]->captures, position);
  }
  note(schedule.outputs, schedule.nodes.size());

  Items items;
  for (const std::string_view name : shared) items.push_back(scope.find(name));
  Builder& b = scope.builder();
  branches_.emplace(b, b.add(op::Dims{DType::kBool, {}, {open_.condition}}), values_in(items));
  for (const bool truth : {false, true}) {
    Scope& side = sides_.emplace_back(Side{scope, start}).scope;
    side.builder_ = &branches_->builder(truth);
    side.assumptions_.emplace_back(open_.condition, truth);
    ++side.open_forks_;
    side.items_.clear();
    const Items seen = with_values(items, branches_->seen(truth));
    for (std::size_t i = 0; i < shared.size(); ++i) side.bind(shared[i], seen[i]);
  }
}

std::size_t Fork::run() && {
  if (scope_.open_forks_ >= kMostOpenForks) {
    keep_the_usual_side(format("more than {} ranks would depend on sizes at once", kMostOpenForks));
    return start_;
  }
  Names live;
  do {
    if (!advance()) return start_;
    live = live_names();
  } while (sides_[0].position < schedule_.nodes.size() && !has_converged(live));

  std::array<Items, 2> results;
  for (const bool truth : {false, true}) {
    for (const std::string_view name : live) results[truth].push_back(sides_[truth].scope.find(name));
  }
  const bool is_whole = scope_.depth_ > 0 || pad_outputs(results);
  if (is_whole && std::ranges::equal(results[0], results[1], can_merge)) return merge(live, std::move(results));
  // The scope around this one has more nodes to try.
  if (scope_.depth_ > 0 && scope_.given_sizes_.has(open_.condition)) throw open_;  // NOLINT(hicpp-exception-baseclass)
  keep_the_usual_side("the results of the two differ in rank or type");
  return start_;
}

bool Fork::advance() {
  do {
    const bool truth = sides_[1].position <= sides_[0].position;
    Side& side = sides_[truth];
    try {
      side.position = side.scope.step(schedule_, side.position);
    } catch (const ValueError& error) {
      const std::string reason = format("the model takes a path that the engine lacks, because {}", error.what());
      if (is_refused_form(error)) {
        if (open_.is_data) throw;
        const std::string node = schedule_.nodes[start_]->describe();
        warn_once(scope_.import(), format("{}: at some sizes {}", node, reason));
      }
      keep_only(!truth, reason);
      return false;
    }
    // A side that has only settled a further condition has not moved.
  } while (sides_[0].position != sides_[1].position || sides_[0].position == start_);
  return true;
}

Names Fork::live_names() const {
  Names live;
  const std::size_t end = sides_[0].position;
  for (std::size_t position = start_; position < end; ++position) {
    for (const std::string_view name : schedule_.nodes[position]->outputs) {
      const auto last = last_reads_.find(name);
      const bool is_cut = scope_.depth_ == 0 && scope_.items_.contains(name);
      if (!name.empty() && !is_cut && last != last_reads_.end() && last->second >= end) live.push_back(name);
    }
  }
  return live;
}

bool Fork::has_converged(const Names& live) {
  return std::ranges::all_of(live, [&](std::string_view name) {
    const Item a = sides_[0].scope.find(name), b = sides_[1].scope.find(name);
    if (!can_merge(a, b)) return false;
    // Later nodes may need to know these elements, as they do a rank or a list of axes.
    return !a.tensor || (is_passed(a.tensor) && is_passed(b.tensor)) || branches_->is_same_known(a.tensor, b.tensor);
  });
}

bool Fork::pad_outputs(std::array<Items, 2>& results) {
  for (std::size_t i = 0; i < results[0].size(); ++i) {
    Item &if_not = results[0][i], &if_so = results[1][i];
    if (!if_not.tensor || !if_so.tensor) continue;
    pad_rank(branches_->builder(false), if_not, if_so.tensor.shape());
    pad_rank(branches_->builder(true), if_so, if_not.tensor.shape());
    for (std::size_t axis = 0; axis < if_so.absent_axes.size(); ++axis) {
      Dim& absent = if_so.absent_axes[axis];
      absent = open_.condition * absent + (1 - open_.condition) * if_not.absent_axes[axis];
      if (!branches_->outer_sizes().has(absent)) return false;
    }
  }
  return true;
}

std::size_t Fork::merge(const Names& live, std::array<Items, 2> results) {
  const NodeDef& node = *schedule_.nodes[start_];
  Builder& b = scope_.builder();
  b.set_sources({{scope_.prefix_ + std::string(node.name), node.op}});
  const Items merged = merge_branches(std::move(*branches_), std::move(results));
  for (std::size_t i = 0; i < live.size(); ++i) {
    scope_.bind(live[i], merged[i]);
    if (merged[i].tensor) b.name(merged[i].tensor, scope_.prefix_ + std::string(live[i]));
  }
  return sides_[0].position;
}

void Fork::keep_only(bool side, const std::string& reason) {
  scope_.builder().require(open_.condition, Relation::kEqual, side ? 1 : 0, reason);
  scope_.assumptions_.emplace_back(open_.condition, side);
}

void Fork::keep_the_usual_side(std::string_view cause) {
  const std::string node = schedule_.nodes[start_]->describe();
  if (open_.is_data)
    refuse("{}: its branches cannot both be kept, because {}; pin its condition with `constants`", node, cause);
  const std::string reason = format("only the path for sizes above 1 is in the engine, because {}", cause);
  warn_once(scope_.import(), format("{}: {}", node, reason));
  keep_only(usual_truth(open_.condition), reason);
}

}  // namespace kiln::onnx
