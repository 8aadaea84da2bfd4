#include "plugins/onnxruntime/provider.hpp"

#include <algorithm>

#include "plugins/onnxruntime/claims.hpp"
#include "plugins/onnxruntime/context_node.hpp"
#include "plugins/onnxruntime/values.hpp"
#include "support/format.hpp"

namespace kiln::ort {
namespace {

void require_among(const std::string& name, const std::vector<std::string>& names, std::string_view what) {
  if (std::ranges::count(names, name) > 0) return;
  refuse("the model has no {} '{}'.{}", what, printable(name), suggestion(name, names));
}

/// ONNX Runtime 1.23 names no parent for a body that it offers.
bool is_body(Ort::ConstGraph graph) {
  return graph.GetParentNode() || std::ranges::any_of(graph.GetNodes(), [](Ort::ConstNode node) {
           return std::ranges::any_of(values_read_by(node),
                                      [](Ort::ConstValueInfo value) { return value.IsFromOuterScope(); });
         });
}

void add_claim(const std::vector<Ort::ConstNode>& nodes, OrtEpGraphSupportInfo* claims) {
  const std::vector<const OrtNode*> handles(nodes.begin(), nodes.end());
  // An engine has its own copy of the weights. But the initializers that a context node names are inputs of its engine.
  const OrtNodeFusionOptions fusion{.ort_version_supported = kAbiVersion,
                                    .drop_constant_initializers = !is_our_context_node(nodes[0])};
  Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, handles.data(), handles.size(), &fusion));
}

}  // namespace

Provider::Provider(Options options, const Gpus& gpus, std::optional<int> gpu)
    : OrtEp{.ort_version_supported = kAbiVersion}, options_(std::move(options)), gpus_(gpus), gpu_(gpu) {
  GetName = [](const OrtEp*) noexcept { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    return status_of([&] { static_cast<Provider*>(self)->claim(Ort::ConstGraph(graph), claims); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, std::size_t count,
               OrtNodeComputeInfo** computations, OrtNode** context_nodes) noexcept {
    return status_of([&] {
      for (std::size_t i = 0; i < count; ++i) {
        static_cast<Provider*>(self)->compile(Ort::ConstGraph(graphs[i]), Ort::ConstNode(fused[i]), computations + i,
                                              context_nodes + i);
      }
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo**, std::size_t) noexcept {};  // They go with `nodes_`.
}

void Provider::claim(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims) {
  // Bodies are offered first. An If or a Loop can be taken whole only if its bodies are left as they are.
  if (is_body(graph)) return;
  bool is_compiled = false;
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    if (!is_our_context_node(node)) continue;
    add_claim({node}, claims);
    is_compiled = true;
  }
  if (is_compiled) return;
  try {
    take_model_inputs(graph);
    for (const Subgraph& part : claim_nodes(graph, model_inputs_, options_)) add_claim(part.nodes, claims);
  } catch (const ValueError&) {
    // ONNX Runtime would only log this and run without us, so a wrong setting is reported when a node is compiled.
    wrong_setting_ = std::current_exception();
    if (!graph.GetNodes().empty()) add_claim({graph.GetNodes().front()}, claims);
  }
}

/// Each engine gets only the settings that concern it, so those that concern none are refused here.
void Provider::take_model_inputs(Ort::ConstGraph graph) {
  model_inputs_.clear();
  std::vector<std::string> dims;
  for (const Ort::ConstValueInfo& input : graph.GetInputs()) {
    if (!input.IsRequiredGraphInput()) continue;
    model_inputs_.push_back(input.GetName());
    for (const std::string& dim : type_of(input, options_.host_knows_ranks).dim_names) dims.push_back(dim);
  }
  std::vector<Input>& inputs = options_.config.inputs;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].name.empty() && i < model_inputs_.size()) inputs[i].name = model_inputs_[i];
    require_among(inputs[i].name, model_inputs_, "input");
    if (inputs[i].dtype || !inputs[i].format.empty()) refuse("a session's inputs keep the model's type and layout");
  }
  for (const auto& [name, range] : options_.config.dims) require_among(name, dims, "dimension");
  std::vector<std::string> patterns = options_.config.exclude;
  for (const auto& [pattern, precision] : options_.config.layer_precisions) patterns.push_back(pattern);
  for (const std::string& pattern : patterns) {
    if (names_any(pattern, graph.GetNodes())) continue;
    options_.config.log(LogLevel::kWarning,
                        format("'{}' matches no node that ONNX Runtime's optimizers have left", printable(pattern)));
  }
}

Engine Provider::engine_for(Ort::ConstGraph graph) const {
  Subgraph part{graph.GetNodes(), graph.GetInputs(), graph.GetOutputs()};
  if (is_our_context_node(part.nodes[0])) return load_context_node(part.nodes[0], graph.GetModelPath(), options_);
  std::erase_if(part.inputs, [](Ort::ConstValueInfo input) { return input.IsConstantInitializer(); });
  const SubgraphModel model = model_of(part, graph.GetOperatorSets(), model_inputs_, options_);
  options_.config.log(LogLevel::kInfo, format("building an engine of {} nodes", part.nodes.size()));
  return build(model.bytes(), model.config);
}

void Provider::compile(Ort::ConstGraph graph, Ort::ConstNode fused, OrtNodeComputeInfo** computation,
                       OrtNode** context_node) {
  if (wrong_setting_) std::rethrow_exception(wrong_setting_);
  const Engine engine = engine_for(graph);
  options_.config.log(LogLevel::kDebug, engine.summary());
  if (options_.writes_context) {
    *context_node = make_context_node(engine, fused, graph, options_).release();
  }
  const bool is_elsewhere = gpu_ && engine.device() != format("cuda:{}", *gpu_);
  *computation =
      nodes_.emplace_back(std::make_unique<EngineNode>(engine, fused, is_elsewhere ? &gpus_ : nullptr)).get();
}

}  // namespace kiln::ort
