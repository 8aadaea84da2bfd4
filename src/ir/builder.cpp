#include "ir/builder.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "ir/dim_terms.hpp"
#include "ir/infer.hpp"
#include "ir/limits.hpp"
#include "ir/size_arithmetic.hpp"
#include "ir/steps.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"

namespace kiln {
namespace {

/// Params up to this size, such as BatchNorm's, stay in their recipes.
constexpr std::size_t kMostKeptParamBytes = std::size_t{32} << 10;

/// Whether `op` would only hand its operand on.
bool changes_nothing(const Op& op, const std::vector<Value>& operands, const TensorType& result) {
  if (operands.empty() || operands[0].type() != result) return false;
  const auto all_equal = [](const auto& list, std::int64_t value) {
    return std::all_of(list.begin(), list.end(), [&](const auto& entry) { return entry == value; });
  };
  if (const auto* transpose = op.as<op::Transpose>())
    return std::is_sorted(transpose->perm.begin(), transpose->perm.end());
  if (const auto* slice = op.as<op::Slice>()) return all_equal(slice->starts, 0) && all_equal(slice->steps, 1);
  if (const auto* pad = op.as<op::Pad>()) return all_equal(pad->begin, 0);
  if (const auto* reduce = op.as<op::Reduce>()) return reduce->axes.empty();
  return op.is<op::Reshape>() || op.is<op::Expand>() || op.is<op::Cast>() ||
         (op.is<op::Concat>() && operands.size() == 1);
}

Shape divisors_among_sizes(const Op& op, const std::vector<Value>& operands) {
  const auto* binary = op.as<op::Binary>();
  const bool divides =
      binary && (binary->fn == BinaryFn::kDiv || binary->fn == BinaryFn::kMod || binary->fn == BinaryFn::kRem);
  return divides ? *tracked_elements(operands[1]) : Shape();
}

std::vector<TensorType> result_types(const Node& node) {
  std::vector<TensorType> types;
  for (const Node::Result& result : node.results) types.push_back(result.type);
  return types;
}

bool is_evaluable(const Node& node) {
  if (node.op.is<op::Input>() || node.op.is<op::RandomState>() || decides_sizes(node.op)) return false;
  if (!is_static(dims_in(node.op))) return false;
  return std::all_of(node.results.begin(), node.results.end(),
                     [](const auto& result) { return is_static(result.type.shape); });
}

bool is_proved(const Guard& guard) {
  if (guard.relation == Relation::kLessEqual) return provably_less_equal(guard.a, guard.b);
  return guard.a == guard.b || (guard.relation == Relation::kEqualOrOne && guard.a == 1);
}

bool is_impossible(const Guard& guard) {
  const Dim &a = guard.a, &b = guard.b;
  if (guard.relation == Relation::kLessEqual) return a.min() > b.max();
  const bool differ = a.min() > b.max() || b.min() > a.max() || (a - b).is_constant();
  return differ && (guard.relation == Relation::kEqual || a.min() > 1 || a.max() < 1);
}

/// Whether a size is more than 1 where its symbols are large.
bool grows(const Dim& size) {
  Bindings large;
  for (const Dim& symbol : size.symbols()) {
    large.set(symbol.symbol_name(), std::min(std::max<std::int64_t>(symbol.min(), 4096), symbol.max()));
  }
  return size.evaluate(large) > 1;
}

/// As where hundreds of inputs each have a batch of their own. Spelling it out at each node would take quadratic time.
bool is_long_broadcast(const Dim& size) {
  constexpr std::size_t kFewOperands = 8;
  const Atom* atom = as_atom(size);
  return atom && atom->kind == AtomKind::kBroadcast && atom->operands.size() > kFewOperands;
}

/// Marks the nodes that `roots` need, those that bind a symbol which they use included.
std::vector<bool> live_nodes(const std::vector<const Node*>& nodes, std::span<const Value> roots,
                             std::set<std::string>& symbols) {
  std::vector<bool> live(nodes.size());
  for (const Value root : roots) live[root.node().position] = true;
  for (std::size_t i = nodes.size(); i-- > 0;) {
    const Node& node = *nodes[i];
    if (!live[i] && !node.op.is<op::Input>() && !decides_sizes(node.op)) continue;
    std::vector<std::string> mentioned;
    for (const Dim& dim : dims_in(node.op)) {
      for (const Dim& symbol : dim.symbols()) mentioned.emplace_back(symbol.symbol_name());
    }
    const auto is_used = [&](const std::string& name) { return symbols.contains(name); };
    const auto* read = node.op.as<op::ReadDims>();
    if (node.op.is<op::Input>() || (read && read->is_check) || std::ranges::any_of(mentioned, is_used)) live[i] = true;
    if (!live[i]) continue;
    symbols.insert(mentioned.begin(), mentioned.end());
    for (const Value operand : node.inputs) live[operand.node().position] = true;
  }
  return live;
}

}  // namespace

struct Builder::State {
  Evaluator evaluator = nullptr;
  Graph graph;
  std::vector<SourceNode> sources;
  std::size_t value_count = 0;
  std::shared_ptr<int> symbol_count = std::make_shared<int>(0);
  std::unordered_multimap<std::uint64_t, std::size_t> guard_index;
  std::set<std::string> pinned;
  std::optional<std::pair<std::int64_t, Dim>> replaced_batch;
  /// Shared with the builders of subgraphs.
  std::shared_ptr<std::int64_t> ops_left = std::make_shared<std::int64_t>(kSpareCoreOps);
  std::unordered_map<const Recipe*, int> recipe_depths;
  /// By node: whether it follows from constants alone, and its results once someone has asked for them.
  std::vector<bool> computable;
  std::unordered_map<const Node*, std::vector<Tensor>> computed;
  std::unordered_map<Value, Shape> read_dims;

  const Node& append(const Op& op, std::vector<Value> operands, std::vector<TensorType> types) {
    if (--*ops_left < 0) {
      refuse("the model's ops expand past the limit of {} steps each and {} more", kCoreOpsForEachNode, kSpareCoreOps);
    }
    auto node = std::make_unique<Node>(Node{op, std::move(operands), {}, sources, graph.order_.size(), value_count});
    for (TensorType& type : types) node->results.push_back({std::move(type), {}});
    value_count += types.size();
    const auto is_computable = [&](Value operand) -> bool { return computable[operand.node().position]; };
    computable.push_back(std::all_of(node->inputs.begin(), node->inputs.end(), is_computable) && is_evaluable(*node));
    graph.order_.push_back(node.get());
    return *graph.storage_.emplace_back(std::move(node));
  }

  int depth_of(const Recipe& recipe) {
    if (const auto known = recipe_depths.find(&recipe); known != recipe_depths.end()) return known->second;
    int depth = 0;
    for (const auto& operand : recipe.operands) depth = std::max(depth, depth_of(*operand) + 1);
    return recipe_depths[&recipe] = depth;
  }

  /// The nodes that must still be computed for `value`, in order; nothing if they would take too long.
  std::optional<std::vector<const Node*>> work_for(Value value) const {
    std::set<std::size_t> needed;
    double steps = 0;
    for (std::vector<const Node*> pending = {&value.node()}; !pending.empty();) {
      const Node& node = *pending.back();
      pending.pop_back();
      if (computed.contains(&node) || !needed.insert(node.position).second) continue;
      steps += steps_of(node.op, node.inputs, result_types(node));
      for (const Value operand : node.inputs) pending.push_back(&operand.node());
    }
    if (steps > kMaxKnownSteps) return std::nullopt;
    std::vector<const Node*> order;
    for (const std::size_t position : needed) order.push_back(graph.order_[position]);
    return order;
  }

  void add_guard(Guard guard) {
    const std::uint64_t key = mix_hash(guard.a.hash(), guard.b.hash());
    for (auto [at, end] = guard_index.equal_range(key); at != end; ++at) {
      const Guard& known = graph.guards_[at->second];
      if (known.relation == guard.relation && known.a == guard.a && known.b == guard.b) return;
    }
    guard_index.emplace(key, graph.guards_.size());
    graph.guards_.push_back(std::move(guard));
  }
};

Builder::Builder(Evaluator evaluator) : state_(std::make_unique<State>()) { state_->evaluator = evaluator; }
Builder::Builder(Builder&& other) noexcept = default;
Builder::~Builder() = default;

Builder Builder::nested() const {
  Builder inner(state_->evaluator);
  inner.state_->symbol_count = state_->symbol_count;
  inner.state_->ops_left = state_->ops_left;
  inner.state_->sources = state_->sources;
  return inner;
}

Evaluator Builder::evaluator() const { return state_->evaluator; }

void Builder::set_sources(std::vector<SourceNode> sources) {
  *state_->ops_left += kCoreOpsForEachNode;
  state_->sources = std::move(sources);
}

const std::vector<SourceNode>& Builder::sources() const { return state_->sources; }

void Builder::add_sources(std::span<const SourceNode> sources) {
  auto& known = state_->sources;
  for (const SourceNode& source : sources) {
    if (std::find(known.begin(), known.end(), source) == known.end()) known.push_back(source);
  }
}

Value Builder::input(std::string name, TensorType type, std::string layout) {
  const Value value = add(op::Input{std::move(type)});
  this->name(value, name);
  state_->graph.inputs_.push_back({std::move(name), value, std::move(layout)});
  return value;
}

Value Builder::literal(Tensor data) { return add(op::Constant{std::move(data)}); }

Value Builder::weight(std::string name, Tensor data) {
  std::shared_ptr<Recipe> recipe;
  if (is_float(data.dtype())) {
    recipe = std::make_shared<Recipe>(Recipe{name, {data.dtype(), to_shape(data.shape())}});
    if (data.bytes() <= kMostKeptParamBytes) recipe->data = data;
  }
  const Value value = add(op::Constant{std::move(data), std::move(recipe)});
  this->name(value, name);
  return value;
}

Value Builder::add(const Op& op, std::vector<Value> operands) {
  const std::vector<Value> results = add_multi(op, std::move(operands));
  if (results.size() != 1) fail("{} has {} results where one was expected", op.name(), results.size());
  return results[0];
}

std::vector<Value> Builder::add_multi(const Op& op, std::vector<Value> operands) {
  std::vector<TensorType> types = infer_types(*this, op, operands);
  if (types.size() == 1) {
    const TensorType& type = types[0];
    if (changes_nothing(op, operands, type)) return {operands[0]};
    if (const auto* dims = op.as<op::Dims>(); dims && is_static(dims->values)) {
      return {literal(Tensor::from_ints(dims->dtype, dims->shape, static_sizes(dims->values)))};
    }
    if (auto elements = compute_on_sizes(op, operands, type, state_->evaluator)) {
      for (const Dim& divisor : divisors_among_sizes(op, operands)) {
        require(1, Relation::kLessEqual, max(divisor, -divisor), "an integer is divided by zero");
      }
      return {add(op::Dims{type.dtype, static_sizes(type.shape), std::move(*elements)})};
    }
  }
  return state_->append(op, std::move(operands), std::move(types)).outputs();
}

std::vector<Value> Builder::fold(const Op& op, const std::vector<Value>& operands) {
  const std::vector<TensorType> types = infer_types(*this, op, operands);
  std::vector<Tensor> tensors;
  std::vector<std::shared_ptr<const Recipe>> recipes;
  bool from_weights = false, is_too_deep = false;
  for (const Value operand : operands) {
    const auto* constant = operand.as<op::Constant>();
    if (!constant) fail("cannot fold {}: an operand is not a constant", op.name());
    tensors.push_back(constant->data);
    from_weights |= operand.is_weight();
    is_too_deep |= operand.is_weight() && state_->depth_of(*constant->recipe) >= kMaxRecipeDepth;
    recipes.push_back(constant->recipe
                          ? constant->recipe
                          : std::make_shared<Recipe>(Recipe{.type = operand.type(), .data = constant->data}));
  }
  if (is_too_deep) {
    for (const Value operand : operands) pin(operand);
    from_weights = false;
  }
  const std::vector<Tensor> data = op.is<op::Reshape>() ? std::vector{tensors[0].reshaped(static_sizes(types[0].shape))}
                                                        : state_->evaluator(op, tensors, types);
  std::vector<Value> results;
  for (int i = 0; i < std::ssize(types); ++i) {
    results.push_back(add(op::Constant{
        data[i], from_weights ? std::make_shared<Recipe>(Recipe{{}, types[i], op, i, recipes}) : nullptr}));
  }
  return results;
}

void Builder::name(Value value, const std::string& name) {
  std::string& known = state_->graph.storage_[value.node().position]->results[value.index()].name;
  if (known.empty()) known = name;
}

void Builder::output(std::string name, Value value, std::string layout) {
  if (!value) refuse("the output '{}' has no value", printable(name));
  this->name(value, name);
  state_->graph.outputs_.push_back({std::move(name), value, std::move(layout)});
}

void Builder::replace_fixed_batch(std::int64_t fixed, Dim batch) { state_->replaced_batch = {fixed, std::move(batch)}; }

const std::optional<std::pair<std::int64_t, Dim>>& Builder::replaced_batch() const { return state_->replaced_batch; }

Dim Builder::fresh_symbol(const std::string& hint, std::int64_t min, std::int64_t max) {
  return Dim::symbol(format("{}#{}", hint, fresh_number()), min, max);
}

int Builder::fresh_number() { return (*state_->symbol_count)++; }

void Builder::require(const Dim& a, Relation relation, const Dim& b, const std::string& reason) {
  Guard guard{relation, a, b};
  if (is_proved(guard)) return;
  if (is_impossible(guard)) refuse("{} ({} against {})", reason, to_string(a), to_string(b));
  const auto& sources = state_->sources;
  guard.reason = sources.empty()
                     ? reason
                     : format("node '{}' ({}): {}", printable(sources[0].name), printable(sources[0].op), reason);
  state_->add_guard(std::move(guard));
}

Dim Builder::unify(const Dim& a, const Dim& b, const std::string& reason) {
  require(a, Relation::kEqual, b, reason);
  const auto complexity = [](const Dim& dim) { return dim.is_constant() ? 0 : dim.sum()->complexity; };
  return complexity(b) < complexity(a) ? b : a;
}

Shape Builder::broadcast_shapes(std::span<const Shape> shapes) {
  Shape result;
  for (const Shape& shape : shapes) {
    if (shape.size() > result.size()) result.insert(result.begin(), shape.size() - result.size(), 1);
    for (std::size_t i = 1; i <= shape.size(); ++i) {
      Dim& size = result[result.size() - i];
      const Dim before = size, &other = shape[shape.size() - i];
      if (before == other || before == 1 || other == 1) {
        size = broadcast(before, other);
        continue;
      }
      std::vector<std::string> texts;
      const bool is_long = is_long_broadcast(before) || is_long_broadcast(other);
      for (const Shape& each : is_long ? shapes.first(0) : shapes) texts.push_back(to_string(each));
      const std::string reason =
          format("the shapes {} must broadcast", is_long ? "of its operands" : join(texts, " and "));
      // Two formulas in the same symbols are one size that algebra could not see through, as after down- and
      // upsampling. Not so the length of x[-1:], which is 1 unless x is empty.
      if (!is_long && !before.is_constant() && before.symbols() == other.symbols() && grows(before) && grows(other)) {
        size = unify(before, other, reason);
        continue;
      }
      size = broadcast(before, other);
      require(before, Relation::kEqualOrOne, size, reason);
      require(other, Relation::kEqualOrOne, size, reason);
    }
  }
  return result;
}

std::optional<Tensor> Builder::known_value(Value value) {
  if (!state_->computable[value.node().position]) return std::nullopt;
  const auto work = state_->work_for(value);
  if (!work) return std::nullopt;
  auto& computed = state_->computed;
  for (const Node* node : *work) {
    std::vector<Tensor> operands;
    for (const Value operand : node->inputs) operands.push_back(computed[&operand.node()][operand.index()]);
    const auto* constant = node->op.as<op::Constant>();
    if (constant) pin(node->output());
    computed[node] =
        constant ? std::vector{constant->data} : state_->evaluator(node->op, operands, result_types(*node));
  }
  return computed[&value.node()][value.index()];
}

std::optional<Shape> Builder::known_dims(Value value) {
  if (auto elements = tracked_elements(value)) return elements;
  if (const auto read = state_->read_dims.find(value); read != state_->read_dims.end()) return read->second;
  if (const auto data = known_value(value); data && data->size() <= kMaxResults) return to_shape(data->to_ints());
  return std::nullopt;
}

Shape Builder::dims(Value value, std::int64_t min) {
  if (auto known = known_dims(value)) return *known;
  const Dim count = product(value.shape());
  if (!count.is_constant() || count.value() > kMostTrackedElements) {
    refuse("a tensor of shape {} is used as a list of sizes, whose length must be small and fixed",
           to_string(value.shape()));
  }
  // A list that joins known sizes with data keeps the known ones, and shares the others with their other users.
  const bool joined = value.as<op::Concat>() && value.rank() == 1;
  Shape sizes;
  for (Value part : joined ? value.node().inputs : std::vector{value}) {
    while (part.as<op::Reshape>() && is_static(part.input(0).shape())) part = part.input(0);
    std::optional<Shape> known = known_dims(part);
    if (!known) {
      known.emplace();
      while (std::ssize(*known) < product(part.shape()).value()) known->push_back(fresh_symbol("size", min));
      if (!known->empty()) add_multi(op::ReadDims{*known}, {add(op::Cast{DType::kInt64}, {part})});
      state_->read_dims[part] = *known;
    }
    sizes.insert(sizes.end(), known->begin(), known->end());
  }
  return state_->read_dims[value] = sizes;
}

void Builder::require(Value condition, const std::string& reason) {
  const Value flags = add(op::Reshape{{product(condition.shape())}}, {condition});
  const Value all = add(op::Cast{DType::kInt64}, {add(op::Reduce{ReduceFn::kMin, {0}}, {flags})});
  std::optional<Shape> truth = known_dims(all);
  if (!truth) add_multi(op::ReadDims{truth.emplace(Shape{fresh_symbol("condition", 0, 1)}), true}, {all});
  require((*truth)[0], Relation::kEqual, 1, reason);
}

void Builder::pin(Value constant) {
  if (!constant.is_weight()) return;
  std::unordered_set<const Recipe*> seen;
  for (std::vector<const Recipe*> pending = {constant.as<op::Constant>()->recipe.get()}; !pending.empty();) {
    const Recipe* recipe = pending.back();
    pending.pop_back();
    if (!seen.insert(recipe).second) continue;
    if (!recipe->param.empty()) state_->pinned.insert(recipe->param);
    for (const auto& operand : recipe->operands) pending.push_back(operand.get());
  }
}

void Builder::inherit(const Graph& graph) { inherit(graph.guards(), graph.pinned_params()); }

void Builder::inherit(std::span<const Guard> guards, std::span<const std::string> pinned_params) {
  for (const Guard& guard : guards) state_->add_guard(guard);
  state_->pinned.insert(pinned_params.begin(), pinned_params.end());
}

Graph Builder::finish_pruned(std::span<const Value> also_keep) && {
  Graph& graph = state_->graph;
  std::vector<Value> roots(also_keep.begin(), also_keep.end());
  for (const Port& port : graph.outputs_) roots.push_back(port.value);
  std::set<std::string> symbols;
  const std::vector<bool> live = live_nodes(graph.order_, roots, symbols);

  // A guard on a symbol that only a dropped node would have bound can never be checked.
  std::set<std::string> unbound;
  for (const Node* node : graph.order_) {
    if (live[node->position] || !decides_sizes(node->op)) continue;
    for (const Dim& dim : dims_in(node->op)) {
      if (!dim.symbol_name().empty()) unbound.emplace(dim.symbol_name());
    }
  }
  std::erase_if(graph.guards_, [&](const Guard& guard) {
    if (unbound.empty()) return false;
    const auto is_unbound = [&](const Dim& symbol) { return unbound.contains(std::string(symbol.symbol_name())); };
    const Shape left = guard.a.symbols(), right = guard.b.symbols();
    return std::any_of(left.begin(), left.end(), is_unbound) || std::any_of(right.begin(), right.end(), is_unbound);
  });
  std::erase_if(graph.storage_, [&](const auto& node) { return !live[node->position]; });
  return std::move(*this).finish();
}

Graph Builder::finish() && {
  Graph graph = std::move(state_->graph);
  graph.order_.clear();
  for (const auto& node : graph.storage_) {
    node->position = graph.order_.size();
    node->first_value = graph.users_.size();
    graph.order_.push_back(node.get());
    graph.users_.resize(graph.users_.size() + node->results.size());
    for (const Value operand : node->inputs) graph.users_[operand.id()].push_back(node.get());
  }
  graph.is_output_.resize(graph.users_.size());
  for (const Port& port : graph.outputs_) graph.is_output_[port.value.id()] = true;
  graph.pinned_params_.assign(state_->pinned.begin(), state_->pinned.end());
  return graph;
}

}  // namespace kiln
