#include "precision/id_uses.hpp"

#include <algorithm>
#include <optional>
#include <unordered_set>

#include "passes/match.hpp"
#include "precision/hazards.hpp"

namespace kiln {
namespace {

/// A longer last axis is a sequence, whose positions share their tables.
constexpr std::int64_t kMostIdColumns = 256;

/// A value that holds the input's ids, with at most `offset` added.
struct Ids {
  Value value;
  double offset = 0;
};

void note_table(const Dim& rows, const Ids& ids, IdUses& uses) {
  if (!rows.is_constant()) return;
  const auto size = static_cast<double>(rows.value());
  const auto usable = static_cast<std::int64_t>(ids.offset < size ? size - ids.offset : size);
  if (uses.table_rows == 0 || usable < uses.table_rows) uses.table_rows = usable;
}

/// The number of classes, if ids are compared with 0, 1, 2... to make one-hot vectors.
std::optional<Dim> classes_of(Value value) {
  while (value.as<op::Reshape>() || value.as<op::Cast>()) value = value.input(0);
  if (const auto* iota = value.as<op::Iota>()) return iota->count;
  if (!value.constant() || value.constant()->size() < 2) return std::nullopt;
  double next = 0;
  const bool counts = std::ranges::all_of(value.constant()->to_doubles(), [&](double id) { return id == next++; });
  return counts ? std::optional(Dim(value.constant()->size())) : std::nullopt;
}

/// What an element-wise node adds to `ids`, if its result is still those but for a type, a clamp or a modulus.
std::optional<double> offset_after(const Node& node, const Ids& ids, IdUses& uses) {
  using enum BinaryFn;
  const Program program = program_of(node);
  const auto operand_at = [&](int at) {
    return program.code[at].code == Opcode::kInput ? node.inputs[program.code[at].a] : Value();
  };
  const auto largest_at = [&](int at) {
    const Instruction& step = program.code[at];
    if (step.code == Opcode::kLiteral) return is_float(step.type) ? step.real : static_cast<double>(step.integer);
    const Tensor* data = operand_at(at) ? operand_at(at).constant() : nullptr;
    return data && data->size() > 0 ? std::ranges::max(data->to_doubles()) : 0;
  };
  std::vector<std::optional<double>> offsets;
  for (const Instruction& step : program.code) {
    std::optional<double> offset;
    if (step.code == Opcode::kInput) {
      if (node.inputs[step.a] == ids.value) offset = ids.offset;
    } else if (step.code == Opcode::kCast) {
      if (step.type != DType::kBool) offset = offsets[step.a];
    } else if (step.code == Opcode::kWhere) {
      // The larger is for negative ids, which count from the end.
      const std::optional<double> a = offsets[step.b], b = offsets[step.c];
      offset = a && b ? std::min(a, b) : std::max(a, b);
    } else if (step.code == Opcode::kBinary && (offsets[step.a] || offsets[step.b])) {
      const double before = *std::max(offsets[step.a], offsets[step.b]);
      const int other = offsets[step.a] ? step.b : step.a;
      uses.divides = uses.divides || (divides_integers(step) && offsets[step.b]);
      if (step.binary == kAdd) offset = before + std::max(largest_at(other), 0.0);
      if (step.binary == kSub || step.binary == kMax) offset = before;
      if (step.binary == kMin || ((step.binary == kMod || step.binary == kRem) && offsets[step.a])) offset = 0;
      if (step.binary == kEqual && operand_at(other)) {
        if (const std::optional<Dim> classes = classes_of(operand_at(other))) note_table(*classes, ids, uses);
      }
    }
    offsets.push_back(offset);
  }
  return offsets.back();
}

/// Whether a node leaves out position `column` of its operand's last axis.
bool skips_column(const Node& node, std::int64_t column) {
  const Value x = node.inputs[0];
  if (const auto* gather = node.op.as<op::Gather>(); gather && gather->axis == x.rank() - 1) {
    const auto is_column = [&](double index) {
      return static_cast<std::int64_t>(index) == (index < 0 ? column - x.dim(-1).value() : column);
    };
    return node.inputs[1].constant() && std::ranges::none_of(node.inputs[1].constant()->to_doubles(), is_column);
  }
  const auto* slice = node.op.as<op::Slice>();
  if (!slice || slice->steps.back() != 1 || !slice->starts.back().is_constant() || !slice->sizes.back().is_constant()) {
    return false;
  }
  return column < slice->starts.back().value() || column >= (slice->starts.back() + slice->sizes.back()).value();
}

/// Of all the input's elements, or of one `column`.
void follow_ids(const Graph& graph, const Ids& input, IdUses& uses, std::optional<std::int64_t> column = {}) {
  std::unordered_set<Value> seen, whole = {input.value};
  for (std::vector<Ids> pending = {input}; !pending.empty();) {
    const Ids ids = pending.back();
    pending.pop_back();
    if (!seen.insert(ids.value).second) continue;
    for (const Node* user : graph.users(ids.value)) {
      const Op& op = user->op;
      const std::size_t operand = std::ranges::find(user->inputs, ids.value) - user->inputs.begin();
      if (column && operand == 0 && whole.contains(ids.value)) {
        if (skips_column(*user, *column)) continue;
        if (op.is<op::Cast>()) whole.insert(user->output());
      }
      if (const auto* gather = op.as<op::Gather>(); gather && operand == 1) {
        note_table(user->inputs[0].dim(gather->axis), ids, uses);
      } else if (const auto* elements = op.as<op::GatherElements>(); elements && operand == 1) {
        note_table(user->inputs[0].dim(elements->axis), ids, uses);
      } else if (const auto* nd = op.as<op::GatherND>(); nd && operand == 1) {
        for (int axis = 0; axis < ids.value.dim(-1).value(); ++axis)
          note_table(user->inputs[0].dim(nd->batch_dims + axis), ids, uses);
      } else if (is_view(op) || op.is<op::Concat>() || op.is<op::Pad>() || op.is<op::Gather>()) {
        pending.push_back({user->output(), ids.offset});
      } else if (const auto offset = is_elementwise(op) ? offset_after(*user, ids, uses) : std::nullopt) {
        pending.push_back({user->output(), *offset});
      }
      // An If's branches do not take its condition.
      const std::size_t skipped = op.is<op::If>() ? 1 : 0;
      for (const auto& inner : subgraphs_of(op)) {
        if (operand >= skipped) follow_ids(*inner, {inner->inputs()[operand - skipped].value, ids.offset}, uses);
      }
    }
  }
}

}  // namespace

IdUses find_id_uses(const Graph& graph, Value input) {
  IdUses uses;
  follow_ids(graph, {input}, uses);
  if (uses.table_rows == 0 || input.rank() == 0 || input.dim(-1).max() > kMostIdColumns ||
      !input.dim(-1).is_constant()) {
    return uses;
  }
  for (std::int64_t column = 0; column < input.dim(-1).value(); ++column) {
    IdUses own;
    follow_ids(graph, {input}, own, column);
    uses.column_rows.push_back(std::max(own.table_rows, uses.table_rows));
  }
  if (std::ranges::count(uses.column_rows, uses.table_rows) == std::ssize(uses.column_rows)) uses.column_rows.clear();
  return uses;
}

}  // namespace kiln
