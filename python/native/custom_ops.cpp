// Python's custom ops behind the library's interface. _custom_ops.py shapes what they take and give.
#include "convert.hpp"

namespace kiln::python {
namespace {

nb::tuple node_to_python(const CustomNode& node) {
  return nb::make_tuple(to_python(node.op), to_python(node.attributes), nb::bytes(node.onnx.data(), node.onnx.size()),
                        to_python(node.source));
}

/// A window that is valid only during a kernel's call.
nb::object borrowed(const TensorView& view) {
  const Tensor tensor(view.dtype, view.shape, {view.data, [](void*) {}}, view.memory);
  return to_python(tensor, view.memory.is_host() ? Wrapper::kNumpy : Wrapper::kDlpackObject);
}

/// `rule(node, specs)` gives a (dtype's name, sizes) pair for each result; a dynamic size is a string.
std::vector<TensorSpec> apply_rule(nb::handle rule, const CustomNode& node, const std::vector<TensorSpec>& inputs) {
  std::vector<TensorSpec> results;
  for (const nb::handle pair : rule(node_to_python(node), specs_to_python(inputs))) {
    TensorSpec& spec = results.emplace_back();
    spec.dtype = parse_dtype(text_of(pair[0])).value_or(DType::kFloat32);
    for (const nb::handle size : pair[1]) {
      const bool is_dynamic = nb::isinstance<nb::str>(size);
      spec.shape.push_back(is_dynamic ? -1 : nb::cast<std::int64_t>(size));
      spec.dim_names.push_back(is_dynamic ? text_of(size) : "");
    }
  }
  return results;
}

/// `make(node)` gives a function of the inputs, a function that gives a result's buffer, and the stream.
std::function<CustomKernel(const CustomNode&)> kernel_maker(nb::handle make) {
  if (make.is_none()) return nullptr;
  return [maker = share(make)](const CustomNode& node) -> CustomKernel {
    const nb::gil_scoped_acquire making;
    return [kernel = share((*maker)(node_to_python(node)))](const CustomCall& call) {
      const nb::gil_scoped_acquire running;
      // The kernel may keep this function, which must then not reach the call.
      const auto alive = std::make_shared<const CustomCall*>(&call);
      const nb::object output = nb::cpp_function([held = std::weak_ptr(alive)](std::size_t index, nb::handle shape) {
        const auto current = held.lock();
        if (!current) throw ValueError("A kernel may ask for a result only while it runs.");
        return borrowed((*current)->output(index, ints_of(shape)));
      });
      (*kernel)(list_of(call.inputs, borrowed), output, reinterpret_cast<std::uintptr_t>(call.stream));
    };
  };
}

void add_custom_op(Config& config, nb::handle name, nb::handle rule, nb::handle cpu, nb::handle cuda) {
  const auto shape_rule = [callback = share(rule)](const CustomNode& node, const std::vector<TensorSpec>& inputs) {
    const nb::gil_scoped_acquire lock;
    return apply_rule(*callback, node, inputs);
  };
  config.custom_ops.push_back(
      std::make_shared<const CustomOp>(CustomOp{text_of(name), shape_rule, kernel_maker(cpu), kernel_maker(cuda)}));
}

}  // namespace

void bind_custom_ops(nb::class_<Config>& type) {
  type.def("add_custom_op", add_custom_op, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
}

}  // namespace kiln::python
