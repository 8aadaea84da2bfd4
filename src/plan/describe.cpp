#include "plan/describe.hpp"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "backends/fp8_emulation.hpp"
#include "plan/bound_segment.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"
#include "support/table.hpp"

namespace kiln {
namespace {

std::string precision_of(const Node& node) {
  if (node.results.empty()) return "int64";
  DType dtype = node.output().dtype();
  const bool by_operand = is_product(node.op) || !(is_float(dtype) || is_8bit(dtype));
  if (by_operand && !node.inputs.empty()) dtype = node.inputs[0].dtype();
  if (dtype == DType::kFloat32) return "fp32";
  if (dtype == DType::kFloat16) return "fp16";
  if (dtype == DType::kBFloat16) return "bf16";
  return is_fp8(dtype) ? "fp8" : is_8bit(dtype) ? "int8" : std::string(to_string(dtype));
}

/// Whether a step computes one of the model's FP8 products in wider floats.
bool emulates_fp8(const Step& step, const std::vector<const Node*>& fp8_products) {
  const Node& main = *step.nodes[0];
  const auto is_its_origin = [&](const Node* origin) { return origin->sources == main.sources; };
  return is_product(main.op) && !is_fp8(main.inputs[0].dtype()) && std::ranges::any_of(fp8_products, is_its_origin);
}

Layer layer_of(std::span<const Node* const> nodes, std::string device, std::string kernel, std::size_t index) {
  const Node& main = *nodes[0];
  Layer layer{{}, std::string(main.op.name()), std::move(device), precision_of(main), std::move(kernel), {}};
  if (const auto* opaque = main.op.as<op::Opaque>()) layer.op = opaque->name;
  std::set<std::string_view> listed;
  for (const Node* node : nodes) {
    for (const SourceNode& source : node->sources) {
      if (listed.insert(source.name).second) layer.source_nodes.push_back(source.name);
    }
  }
  const bool is_named = !layer.source_nodes.empty() && !layer.source_nodes[0].empty();
  layer.name = is_named ? layer.source_nodes[0] : format("{}_{}", layer.op, index);
  return layer;
}

std::string device_of(const PlanSegment& segment, const Compiled& compiled) {
  if (segment.in_framework) return compiled.model.config.fallback;
  const bool is_host_work = segment.sizing && segment.subplans.empty() && !segment.custom_kernel;
  if (is_host_work && !compiled.backend().memory().is_host()) return "cpu";
  return (*compiled.devices)[segment.place].name();
}

std::string sizing_kernel(const PlanSegment& segment) {
  return segment.custom_kernel ? "custom" : segment.subplans.empty() ? "host" : "subgraph";
}

/// `blocks` gets the sizes of the blocks that a context allocates for the plan.
void add_memory_use(const Plan& plan, const Compiled& compiled, MemoryUse& use, std::vector<std::size_t>& blocks) {
  const Memory memory = compiled.backend().memory();
  MemoryUse peak;
  std::unordered_set<Value> held;
  use.weights += plan.constant_bytes;
  for (const PlanSegment& segment : plan.segments) {
    for (const auto& inner : segment.subplans) add_memory_use(*inner, compiled, use, blocks);
    if (segment.place != Place::kDevice || segment.sizing) continue;
    for (const Step& step : segment.steps) use.weights += step.kernel->weight_bytes();
    if (!compiled.runs_at_optimal_sizes) continue;
    const BoundSegment bound(segment, compiled.optimal_sizes, memory);
    peak.activations = std::max(peak.activations, bound.activation_bytes());
    peak.workspace = std::max(peak.workspace, bound.workspace_bytes());
    for (const auto& [buffer, bytes] : bound.shared()) {
      // The host uses the caller's inputs and outputs in place. A GPU needs room for those that come from the host.
      const bool is_between = buffer->kind == Buffer::Kind::kExported && &segment != &plan.segments.back();
      if ((is_between || !memory.is_host()) && held.insert(buffer->value).second) blocks.push_back(bytes);
    }
  }
  blocks.push_back(peak.activations + peak.workspace);
  use.workspace += peak.workspace;
}

std::string sizes_text(const Ints& sizes) {
  std::vector<std::string> parts;
  for (const std::int64_t size : sizes) parts.push_back(size < 0 ? "any" : std::to_string(size));
  return join(parts, "x");
}

/// Cuts between two UTF-8 characters.
std::string shortened(const std::string& text, std::size_t bytes) {
  while (bytes > 0 && (text[bytes] & 0xC0) == 0x80) --bytes;
  return format("{}... ({} bytes in all)", text.substr(0, bytes), text.size());
}

void add_port_rows(TableRows& rows, const char* role, const std::vector<Port>& ports, const Compiled& compiled) {
  const std::vector<TensorSpec> specs = specs_of(ports, compiled);
  for (std::size_t i = 0; i < ports.size(); ++i) {
    const TensorSpec& spec = specs[i];
    const Port& port = ports[i];
    const std::string range =
        format("min {}, opt {}, max {}", sizes_text(spec.min), sizes_text(spec.opt), sizes_text(spec.max));
    rows.push_back(
        {role, spec.name, to_string(port.value.type()), spec.format, is_static(port.value.shape()) ? "" : range});
  }
}

}  // namespace

TensorSpec spec_of(const Port& port, const Bindings& optimal_sizes) {
  TensorSpec spec{.name = port.name, .dtype = port.value.dtype(), .format = port.format};
  for (const Dim& dim : port.value.shape()) {
    spec.shape.push_back(dim.is_constant() ? dim.value() : -1);
    spec.dim_names.push_back(dim.is_constant() ? "" : to_string(dim));
    spec.min.push_back(std::max<std::int64_t>(dim.min(), 0));
    spec.opt.push_back(dim.try_evaluate(optimal_sizes).value_or(-1));
    spec.max.push_back(dim.max() == Dim::kUnbounded ? -1 : dim.max());
  }
  return spec;
}

std::vector<TensorSpec> specs_of(const std::vector<Port>& ports, const Compiled& compiled) {
  Bindings of_inputs;  // The others are guesses.
  for (const auto& [name, symbol] : input_symbols(*compiled.model.graph))
    of_inputs.set(name, symbol.evaluate(compiled.optimal_sizes));
  std::vector<TensorSpec> specs;
  for (const Port& port : ports) specs.push_back(spec_of(port, of_inputs));
  return specs;
}

std::vector<Layer> layers_of(const Compiled& compiled) {
  std::vector<const Node*> fp8_products;
  std::ranges::copy_if(compiled.model.graph->nodes(), std::back_inserter(fp8_products), is_fp8_product);
  std::vector<Layer> layers;
  for (const PlanSegment& segment : compiled.plan->segments) {
    const std::string device = device_of(segment, compiled);
    if (segment.sizing) layers.push_back(layer_of({&segment.sizing, 1}, device, sizing_kernel(segment), layers.size()));
    for (const Step& step : segment.steps) {
      layers.push_back(layer_of(step.nodes, device, step.kernel->name(), layers.size()));
      if (!step.precision.empty()) layers.back().precision = step.precision;
      if (emulates_fp8(step, fp8_products)) layers.back().precision = "fp8 (emulated)";
    }
  }
  return layers;
}

std::vector<Segment> segments_of(const Compiled& compiled) {
  std::vector<Segment> segments;
  std::size_t first = 0;
  for (const PlanSegment& segment : compiled.plan->segments) {
    const std::size_t count = segment.sizing ? 1 : segment.steps.size();
    segments.push_back({device_of(segment, compiled), first, count, segment.reason});
    first += count;
  }
  return segments;
}

MemoryUse memory_use_of(const Compiled& compiled) {
  const Backend& backend = compiled.backend();
  MemoryUse use{.weights = backend.overhead_bytes()};
  std::vector<std::size_t> blocks;
  add_memory_use(*compiled.plan, compiled, use, blocks);
  use.activations = backend.footprint(blocks) - use.workspace;
  return use;
}

std::string segment_table(const Compiled& compiled) {
  const std::vector<Layer> layers = layers_of(compiled);
  const auto node_count = [&](std::size_t first, std::size_t count) {
    double nodes = 0;
    for (const Layer& layer : std::span(layers).subspan(first, count))
      nodes += static_cast<double>(std::max<std::size_t>(layer.source_nodes.size(), 1));
    return nodes;
  };
  const double total = node_count(0, layers.size());
  TableRows rows{{"segment", "device", "layers", "nodes", "why"}};
  for (const Segment& segment : segments_of(compiled)) {
    rows.push_back({std::to_string(rows.size() - 1), segment.device, std::to_string(segment.layer_count),
                    format("{:.1f}%", 100 * node_count(segment.first_layer, segment.layer_count) / total),
                    segment.reason});
  }
  return format_table(rows);
}

std::string summary_of(const Compiled& compiled) {
  const Model& model = compiled.model;
  const MemoryUse use = memory_use_of(compiled);
  TableRows facts{
      {"device", compiled.kernels.device + (compiled.replanned ? ", planned again at load" : "")},
      {"precision", model.config.precision ? std::string(to_string(*model.config.precision)) : "the model's own"},
      {"memory", format("weights {}, activations {}, workspace {}", format_bytes(use.weights),
                        format_bytes(use.activations), format_bytes(use.workspace))},
  };
  for (const auto& [output, error] : model.report.errors) {
    facts.push_back({"error", format("{}: {:.3g} ({}, against FP32 on {} samples)", output, error, model.report.metric,
                                     model.report.samples)});
  }
  for (const auto& [key, value] : model.metadata) {
    constexpr std::size_t kShown = 100;
    facts.push_back({"metadata", format("{}: {}", key, value.size() > kShown ? shortened(value, kShown) : value)});
  }
  TableRows ports;
  add_port_rows(ports, "input", model.graph->inputs(), compiled);
  add_port_rows(ports, "output", model.graph->outputs(), compiled);
  TableRows layers{{"#", "layer", "op", "device", "precision", "kernel", "nodes"}};
  for (const Layer& layer : layers_of(compiled)) {
    layers.push_back({std::to_string(layers.size() - 1), layer.name, layer.op, layer.device, layer.precision,
                      layer.kernel, std::to_string(layer.source_nodes.size())});
  }
  const std::vector<PlanSegment>& segments = compiled.plan->segments;
  const bool is_cut = std::ranges::any_of(segments, [](const PlanSegment& segment) { return !segment.reason.empty(); });
  return format("{}\n{}\n{}{}", format_table(facts), format_table(ports), format_table(layers),
                is_cut ? "\n" + segment_table(compiled) : "");
}

}  // namespace kiln
