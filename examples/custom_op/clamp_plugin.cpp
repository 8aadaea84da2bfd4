// A plugin with one op, example::Clamp, which limits its input to plus or minus the attribute `limit`.
//
//   c++ -std=c++20 -shared -fPIC clamp_plugin.cpp -lkiln -o libclamp.so
//   kiln build model.onnx --plugins libclamp.so -o model.kiln
//
// A program can put the same CustomOp in Config::custom_ops instead.
#include <algorithm>
#include <kiln/kiln.hpp>
#include <nlohmann/json.hpp>

namespace {

std::vector<kiln::TensorSpec> like_the_input(const kiln::CustomNode& /*node*/,
                                             const std::vector<kiln::TensorSpec>& inputs) {
  if (inputs.size() != 1 || inputs[0].dtype != kiln::DType::kFloat32) throw kiln::ValueError("it takes one float32");
  return inputs;
}

kiln::CustomKernel clamp_on_cpu(const kiln::CustomNode& node) {
  const float limit = nlohmann::json::parse(node.attributes).value("limit", 1.0F);
  return [limit](const kiln::CustomCall& call) {
    const kiln::TensorView& x = call.inputs[0];
    const kiln::TensorView y = call.output(0, x.shape);
    std::transform(x.as<float>(), x.as<float>() + x.size(), y.as<float>(),
                   [limit](float value) { return std::clamp(value, -limit, limit); });
  };
}

}  // namespace

void kiln_register_ops_v1(std::vector<kiln::CustomOp>& ops) {
  ops.push_back({.name = "example::Clamp", .shape_rule = like_the_input, .cpu = clamp_on_cpu});
}
