#include "readers/tensorflow/ops_lists.hpp"

#include "readers/tensorflow/call.hpp"

namespace kiln::tensorflow {
namespace {

Value unfilled_list(Call& c, std::size_t size_input) {
  const Value nothing = c.b.literal(Tensor::zeros(kUnfilledList, {1, 0}));
  return c.b.add(op::Expand{{c.exact_dims(size_input, 1, 0)[0], 0}}, {nothing});
}

Value filled_list(Value list) {
  if (list.dtype() == kUnfilledList) refuse("it reads a list in which nothing is stored");
  return list;
}

/// `indices` is a scalar for one item, or a vector for a stack of them.
Value stored_in(Call& c, Value list, Value indices, Value items) {
  if (c.def.flag("resize_if_index_out_of_bounds")) refuse("a list that grows is not supported");
  if (indices.rank() == 0) items = unsqueeze(c.b, items, {0});
  const Dim count = items.dim(0);
  if (list.dtype() == kUnfilledList) {
    Shape shape = items.shape();
    shape[0] = list.dim(0);
    list = full(c.b, items.dtype(), shape, 0);
  }
  return c.b.add(op::ScatterND{}, {list, reshape(c.b, indices, {count, 1}), items});
}

// TensorFlow 1 orders an array's reads and writes by a "flow" tensor. That carries the list here; the handle, nothing.
Value convert_array(Call& c) {
  if (c.def.flag("dynamic_size")) refuse("an array that grows is not supported");
  return c.several({scalar(c.b, DType::kInt32, 0), unfilled_list(c, 0)});
}

Value convert_array_write(Call& c) { return stored_in(c, c.in(3), c.in(1), c.in(2)); }

/// `variant` is the position of the list among the inputs.
Value convert_list_read(Call& c) { return gather(c.b, filled_list(c.in(c.variant)), c.in(1), 0); }
Value convert_list_length(Call& c) { return dim_scalar(c.b, c.in(c.variant).dim(0), DType::kInt32); }

constexpr OpRule kListRules[] = {
    {"TensorArrayGatherV3", convert_list_read, 2},
    {"TensorArrayReadV3", convert_list_read, 2},
    {"TensorArrayScatterV3", convert_array_write},
    {"TensorArraySizeV3", convert_list_length, 1},
    {"TensorArrayV3", convert_array, 0, "handle, flow"},
    {"TensorArrayWriteV3", convert_array_write},
    {"TensorListFromTensor", [](Call& c) { return c.in(0); }},
    {"TensorListGather", convert_list_read},
    {"TensorListGetItem", convert_list_read},
    {"TensorListLength", convert_list_length},
    {"TensorListReserve", [](Call& c) { return unfilled_list(c, 1); }},
    {"TensorListScatterIntoExistingList", [](Call& c) { return stored_in(c, c.in(0), c.in(2), c.in(1)); }},
    {"TensorListSetItem", [](Call& c) { return stored_in(c, c.in(0), c.in(1), c.in(2)); }},
    {"TensorListStack", [](Call& c) { return filled_list(c.in(0)); }},
};

}  // namespace

std::span<const OpRule> list_rules() { return kListRules; }

}  // namespace kiln::tensorflow
