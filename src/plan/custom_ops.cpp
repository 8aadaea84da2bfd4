#include "plan/custom_ops.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "plan/describe.hpp"
#include "support/format.hpp"
#include "support/job_files.hpp"

namespace kiln {
namespace {

void load_plugin(const std::string& path, std::vector<CustomOp>& ops) {
  JobFiles::note_read(path);
  // A full path, so that the system's folders are not searched. It is never closed: kernels may outlive any engine.
  void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) refuse("cannot load the plugin '{}': {}", path, dlerror());  // NOLINT(concurrency-mt-unsafe)
  void* entry = dlsym(library, "kiln_register_ops_v1");
  if (!entry) refuse("'{}' is not a plugin: it does not define kiln_register_ops_v1", path);
  reinterpret_cast<decltype(&kiln_register_ops_v1)>(entry)(ops);
}

// The payload is a line of JSON for the attributes and, if there is a source, a second; a zero byte; the ONNX model.
std::string payload_of(const CustomNode& node) {
  return node.attributes + (node.source.empty() ? "" : '\n' + node.source) + '\0' + node.onnx;
}

CustomNode node_of(const op::Opaque& opaque) {
  const std::size_t end = opaque.payload.find('\0');
  const std::string lines = opaque.payload.substr(0, end);
  const std::size_t second = lines.find('\n');
  return {opaque.name, lines.substr(0, second), opaque.payload.substr(end + 1),
          second == std::string::npos ? "" : lines.substr(second + 1)};
}

bool is_framework(std::string_view fallback) { return fallback != "cpu" && fallback != "none"; }

}  // namespace

std::vector<CustomOp> gather_custom_ops(const Config& config) {
  std::vector<CustomOp> ops;
  for (const auto& op : config.custom_ops) {
    if (op && (op->name != "*" || is_framework(config.fallback))) ops.push_back(*op);
  }
  for (const std::string& path : config.plugins) load_plugin(path, ops);
  for (const CustomOp& op : ops) {
    if (!op.shape_rule || (!op.cpu && !op.cuda))
      refuse("the custom op '{}' needs a shape rule and a kernel", printable(op.name));
    if (std::ranges::count(ops, op.name, &CustomOp::name) > 1)
      refuse("the custom op '{}' is given twice", printable(op.name));
  }
  if (is_framework(config.fallback) && !find_custom_op(ops, "*")) {
    refuse("fallback: {} works only through the Python package, with that framework installed", config.fallback);
  }
  return ops;
}

const CustomOp* find_custom_op(const std::vector<CustomOp>& ops, const std::string& name) {
  const std::size_t domain_end = name.rfind("::");
  for (const std::string& wanted :
       {name, domain_end == std::string::npos ? name : name.substr(domain_end + 2), {"*"}}) {
    if (const auto found = std::ranges::find(ops, wanted, &CustomOp::name); found != ops.end()) return &*found;
  }
  return nullptr;
}

std::vector<Value> add_custom_node(Builder& builder, const std::vector<CustomOp>& ops, const CustomNode& node,
                                   const std::vector<Value>& operands) {
  std::vector<TensorSpec> specs;
  std::map<std::string, Dim> sizes;
  for (const Value operand : operands) {
    specs.push_back(spec_of({operand.name(), operand}, {}));
    for (const Dim& dim : operand.shape()) sizes.emplace(to_string(dim), dim);
  }
  op::Opaque opaque{node.op, payload_of(node), {}};
  for (const TensorSpec& spec : find_custom_op(ops, node.op)->shape_rule(node, specs)) {
    TensorType& type = opaque.results.emplace_back(TensorType{spec.dtype, {}});
    for (std::size_t axis = 0; axis < spec.shape.size(); ++axis) {
      const auto named = axis < spec.dim_names.size() ? sizes.find(spec.dim_names[axis]) : sizes.end();
      type.shape.push_back(spec.shape[axis] >= 0  ? spec.shape[axis]
                           : named != sizes.end() ? named->second
                                                  : builder.fresh_symbol("custom"));
    }
  }
  return builder.add_multi(opaque, operands);
}

ChosenKernel make_custom_kernel(const Node& opaque, const std::vector<CustomOp>& ops, bool on_gpu) {
  const CustomNode node = node_of(*opaque.op.as<op::Opaque>());
  const CustomOp* op = find_custom_op(ops, node.op);
  if (!op) {
    refuse("{} needs the custom op '{}': give it in `plugins` or `custom_ops`", opaque.describe(), printable(node.op));
  }
  const bool is_cuda = on_gpu && op->cuda;
  if (!is_cuda && !op->cpu)
    refuse("{}: the custom op '{}' has only a CUDA kernel", opaque.describe(), printable(node.op));
  return {is_cuda ? op->cuda(node) : op->cpu(node), is_cuda, op->name == "*"};
}

}  // namespace kiln
