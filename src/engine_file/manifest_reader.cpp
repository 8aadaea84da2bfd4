#include <algorithm>
#include "backends/reference/reference.hpp"
#include "config/settings.hpp"
#include "engine_file/manifest.hpp"
#include "ir/dim_terms.hpp"
#include "ir/limits.hpp"
#include "ir/reflection.hpp"
#include "support/format.hpp"
#include "support/json.hpp"

namespace kiln {
namespace {

class ManifestReader {
 public:
  explicit ManifestReader(const BlobSource& data) : data_(data) {}

  EngineContents read(const Json& root) {
    for (const Json& entry : list(root.at("sizes"))) sizes_.push_back(formula(entry));
    for (const Json& entry : list(root.at("recipes"))) recipes_.push_back(recipe(entry));
    EngineContents contents;
    Model& model = contents.model;
    model.config = saved_settings(as<std::string>(root.at("settings")));
    get(root.at("graph"), model.graph);
    get(root.at("inputs_by_name_only"), model.inputs_by_name_only);
    get(root.at("stored_weights"), model.stored_weights);
    if (root.contains("metadata")) get(root.at("metadata"), model.metadata);
    get(root.at("fixed_weights"), model.fixed_weights);
    get(root.at("unused_weights"), model.unused_weights);
    if (root.contains("source_signature")) get(root.at("source_signature"), model.source_signature);
    if (root.contains("source")) get(root.at("source"), model.source);
    if (root.contains("fitting_inputs")) {
      get(root.at("fitting_inputs"), model.fitting_inputs);
      get(root.at("calibrated_losses"), model.calibrated_losses);
    }
    get(root.at("preferred_shapes"), model.preferred_shapes);
    get(root.at("report"), model.report);
    get(root.at("device"), contents.kernels.device);
    get(root.at("fingerprint"), contents.kernels.fingerprint);
    for (const auto& [key, value] : root.at("kernels").items()) contents.kernels.cache[key] = blob(value).text();
    for (const Port& port : model.graph->inputs()) {
      for (const Dim& dim : port.value.shape()) {
        if (!dim.is_constant() && dim.symbol_name().empty()) refuse("an input's size is a formula");
        if (dim.min() < 0) refuse("an input's size may be negative");
      }
    }
    for (const Port& port : model.graph->outputs()) {
      if (!root.contains("absent_axes") || !root["absent_axes"].contains(port.name)) continue;
      const Shape& flags = model.absent_axes[port.name] = as<Shape>(root["absent_axes"][port.name]);
      if (flags.size() != port.value.shape().size()) refuse("an output's absent axes do not fit its rank");
    }
    if (root.contains("faint_limits")) get(root.at("faint_limits"), model.faint_limits);
    for (const FaintLimit& limit : model.faint_limits) check_limit(limit, model.graph->inputs());
    return contents;
  }

 private:
  static void check_limit(const FaintLimit& limit, const std::vector<Port>& inputs) {
    const auto suits = [&](std::int64_t input) {
      return input >= 0 && input < std::ssize(inputs) && inputs[input].value.dtype() == DType::kFloat32 &&
             (!(limit.by_row || limit.by_vector) || inputs[input].value.rank() > 0);
    };
    if (limit.inputs.empty() || !std::ranges::all_of(limit.inputs, suits)) refuse("a limit does not fit its inputs");
  }

  static const Json::array_t& list(const Json& json) { return json.get_ref<const Json::array_t&>(); }

  template <class T>
  T as(const Json& json) {
    T value{};
    get(json, value);
    return value;
  }

  template <class T>
  static const T& entry_of(const std::vector<T>& table, const Json& index) {
    if (!index.is_number_unsigned() || index.get<std::size_t>() >= table.size()) refuse("an index is out of range");
    return table[index.get<std::size_t>()];
  }

  /// An attribute that the file lacks keeps its default: it was added after the file was written.
  template <class T>
  void get(const Json& json, T& value) {
    if constexpr (HasAttributes<T>) {
      for_each_attribute(value, [&](std::string_view name, auto& field) {
        if (const auto found = json.find(name); found != json.end()) get(*found, field);
      });
    } else if constexpr (NamedEnum<T>) {
      value = static_cast<T>(enumerator_index(enumerator_names(value), as<std::string>(json)));
    } else {
      if (std::is_integral_v<T> && json.is_number_float()) refuse("a whole number has a fraction");
      json.get_to(value);
    }
  }

  static std::size_t enumerator_index(std::string_view names, const std::string& name) {
    for (std::size_t i = 0; !nth_name(names, i).empty(); ++i) {
      if (nth_name(names, i).substr(1) == name) return i;
    }
    refuse("this release does not know '{}'", printable(name));
  }

  template <class T>
  void get(const Json& json, std::vector<T>& values) {
    values.clear();
    for (const Json& entry : list(json)) get(entry, values.emplace_back());
  }

  void get(const Json& json, DType& dtype) {
    const auto parsed = parse_dtype(as<std::string>(json));
    if (!parsed) refuse("this release does not know the type '{}'", printable(as<std::string>(json)));
    dtype = *parsed;
  }

  void get(const Json& json, Dim& dim) {
    dim = json.is_array() ? entry_of(sizes_, json.at(0)) : as<std::int64_t>(json);
  }

  Dim formula(const Json& entry) {
    if (entry.contains("symbol")) {
      const auto name = as<std::string>(entry.at("symbol"));
      const auto low = as<std::int64_t>(entry.at("min"));
      const auto high = as<std::int64_t>(entry.at("max"));
      if (name.empty() || low > high || low < -Dim::kUnbounded) refuse("a size has no name or no range");
      return Dim::symbol(name, low, high);
    }
    if (entry.contains("function")) {
      const auto kind = as<AtomKind>(entry.at("function"));
      const auto operands = as<Shape>(entry.at("operands"));
      if (kind == AtomKind::kSymbol || operands.size() < 2) refuse("a size's formula is malformed");
      return apply_atom(kind, operands);
    }
    Dim sum;
    for (const Json& term : list(entry.at("terms"))) sum = sum + product(as<Shape>(term));
    return sum;
  }

  Bytes blob(const Json& json) { return data_(as<std::size_t>(json.at(0)), as<std::size_t>(json.at(1))); }

  void get(const Json& json, Tensor& tensor) {
    tensor = blob(json.at("data")).as_tensor(as<DType>(json.at("dtype")), as<Ints>(json.at("shape")));
  }

  Op op_of(const Json& json) {
    const auto name = as<std::string>(json.at("op"));
    if (name == "Append" || name == "Sample" || json.value("cached", false)) refuse("it holds an op of a plan");
#define KILN_READ_OP(Name) \
  if (name == #Name) return as<op::Name>(json);
    KILN_FOR_EACH_OP(KILN_READ_OP)
#undef KILN_READ_OP
    refuse("this release does not know the op '{}'", printable(name));
  }

  void get(const Json& json, std::shared_ptr<const Recipe>& recipe) {
    recipe = json.is_null() ? nullptr : entry_of(recipes_, json);
  }

  std::shared_ptr<const Recipe> recipe(const Json& entry) {
    auto made = std::make_shared<Recipe>();
    int depth = 0;
    get(entry.at("type"), made->type);
    if (entry.contains("param")) get(entry.at("param"), made->param);
    if (entry.contains("data")) made->data = as<Tensor>(entry.at("data"));
    if (entry.contains("step")) {
      made->op = op_of(entry.at("step"));
      get(entry.at("result"), made->result);
      for (const Json& operand : list(entry.at("operands"))) {
        made->operands.push_back(entry_of(recipes_, operand));
        depth = std::max(depth, entry_of(recipe_depths_, operand) + 1);
      }
      if (depth > kMaxRecipeDepth) refuse("a weight's recipe has more than {} steps in a row", kMaxRecipeDepth);
      if (decides_sizes(*made->op) || made->op->is<op::Input>() || made->op->is<op::Random>()) {
        refuse("a weight's recipe is malformed");
      }
    } else if (made->param.empty() && !made->data) {
      refuse("a weight has no origin");
    }
    recipe_depths_.push_back(depth);
    return made;
  }

  void get(const Json& json, std::shared_ptr<const Graph>& graph) {
    Builder builder(reference::evaluate);
    builder.inherit(as<std::vector<Guard>>(json.at("guards")), as<std::vector<std::string>>(json.at("pinned_params")));
    std::vector<Value> values;
    std::size_t inputs = 0;
    for (const Json& node : list(json.at("nodes"))) {
      const Op op = op_of(node);
      builder.set_sources(as<std::vector<SourceNode>>(node.at("sources")));
      if (const auto* input = op.as<op::Input>()) {
        const Json& port = json.at("inputs").at(inputs++);
        values.push_back(
            builder.input(as<std::string>(port.at("name")), input->type, as<std::string>(port.at("format"))));
        continue;
      }
      std::vector<Value> operands;
      for (const Json& operand : list(node.at("operands"))) operands.push_back(entry_of(values, operand));
      std::size_t index = 0;
      for (const Value result : builder.add_multi(op, std::move(operands))) {
        builder.name(result, as<std::string>(node.at("names").at(index++)));
        values.push_back(result);
      }
    }
    for (const Json& port : list(json.at("outputs"))) {
      builder.output(as<std::string>(port.at("name")), entry_of(values, port.at("value")),
                     as<std::string>(port.at("format")));
    }
    graph = std::make_shared<const Graph>(std::move(builder).finish());
  }

  void get(const Json& json, Bindings& bindings) {
    for (const auto& [name, size] : json.items()) bindings.set(name, as<std::int64_t>(size));
  }

  void get(const Json& json, PrecisionReport& report) {
    get(json.at("method"), report.method);
    get(json.at("metric"), report.metric);
    get(json.at("samples"), report.samples);
    get(json.at("held_out"), report.held_out);
    get(json.at("errors"), report.errors);
    for (const Json& layer : list(json.at("layers"))) {
      report.layers.push_back({as<std::string>(layer.at(0)), as<std::string>(layer.at(1)), as<double>(layer.at(2))});
    }
  }

  const BlobSource& data_;
  Shape sizes_;
  std::vector<std::shared_ptr<const Recipe>> recipes_;
  std::vector<int> recipe_depths_;
};

}  // namespace

EngineContents read_manifest(std::string_view cbor, const BlobSource& data) {
  try {
    return ManifestReader(data).read(parse_cbor(cbor, "its manifest"));
  } catch (const Json::exception& error) {
    refuse("its manifest is malformed: {}", printable(error.what()));
  }
}

}  // namespace kiln
