#include "readers/onnx/item.hpp"

#include <algorithm>

#include "support/format.hpp"

namespace kiln::onnx {
namespace {

template <class Visit>
void for_each_value(Items& items, const Visit& visit) {
  for (Item& item : items) {
    if (item.tensor) visit(item.tensor);
    if (item.sequence) std::ranges::for_each(*item.sequence, visit);
    if (item.packed) visit(item.packed->elements), visit(item.packed->table);
  }
}

bool are_matching_lists(const Item& a, const Item& b) {
  return a.sequence && b.sequence && std::ranges::equal(*a.sequence, *b.sequence, is_same_kind);
}

/// Gives two sequences one form.
void pack_alike(Branches& branches, const std::array<Item*, 2>& pair) {
  const bool first = pair[0]->is_empty_list();
  PackedSequence one = pair[first]->as_packed(branches.builder(first));
  PackedSequence other = pair[!first]->is_empty_list()
                             ? empty_like(branches.builder(!first), one.elements.dtype(), one.common)
                             : pair[!first]->as_packed(branches.builder(!first));
  one.keep_common(other.common);
  one.keep_common(branches.outer_sizes());
  other.common = one.common;
  *pair[first] = one;
  *pair[!first] = other;
}

}  // namespace

Item Item::sequence_of(Values values) {
  Item item;
  item.sequence = std::move(values);
  return item;
}

Values values_in(const Items& items) {
  Items copy = items;
  Values values;
  for_each_value(copy, [&](Value value) { values.push_back(value); });
  return values;
}

Items with_values(Items items, const Values& values) {
  auto next = values.begin();
  for_each_value(items, [&](Value& value) { value = *next++; });
  return items;
}

Values as_tensors(const Items& items) {
  Values values;
  for (const Item& item : items) {
    if (!item.tensor) refuse("it gives a sequence or an empty optional where a tensor is needed");
    values.push_back(item.tensor);
  }
  return values;
}

bool can_merge(const Item& a, const Item& b) {
  if (a.tensor || b.tensor) return a.tensor && b.tensor && is_same_kind(a.tensor, b.tensor);
  if (!a.is_sequence() || !b.is_sequence()) return a.is_sequence() == b.is_sequence();
  if (are_matching_lists(a, b) || a.is_empty_list() || b.is_empty_list()) return true;
  const auto rank = [](const Item& item) { return item.packed ? item.packed->rank() : item.sequence->front().rank(); };
  return rank(a) == rank(b);
}

Items merge_branches(Branches branches, std::array<Items, 2> results) {
  for (std::size_t i = 0; i < results[0].size(); ++i) {
    Item &if_not = results[0][i], &if_so = results[1][i];
    if (if_so.is_sequence() && !are_matching_lists(if_not, if_so)) pack_alike(branches, {&if_not, &if_so});
  }
  return with_values(results[1], std::move(branches).finish({values_in(results[0]), values_in(results[1])}));
}

}  // namespace kiln::onnx
