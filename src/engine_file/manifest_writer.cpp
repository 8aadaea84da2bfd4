#include <unordered_map>

#include "config/settings.hpp"
#include "engine_file/manifest.hpp"
#include "ir/dim_terms.hpp"
#include "ir/reflection.hpp"
#include "kiln/info.hpp"
#include "support/hash.hpp"
#include "support/json.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

class ManifestWriter {
 public:
  Manifest write(const Model& model, const SavedKernels& kernels) && {
    Json root;
    root["release"] = version();
    root["settings"] = portable_settings(model.config).to_json();
    root["graph"] = put(model.graph);
    root["inputs_by_name_only"] = model.inputs_by_name_only;
    root["stored_weights"] = put(model.stored_weights);
    if (!model.metadata.empty()) root["metadata"] = model.metadata;
    root["fixed_weights"] = model.fixed_weights;
    root["unused_weights"] = put(model.unused_weights);
    root["source_signature"] = model.source_signature;
    if (model.source) root["source"] = put(model.source);
    if (!model.fitting_inputs.empty()) {
      root["fitting_inputs"] = model.fitting_inputs;
      root["calibrated_losses"] = model.calibrated_losses;
    }
    root["preferred_shapes"] = put(model.preferred_shapes);
    for (const auto& [name, flags] : model.absent_axes) root["absent_axes"][name] = put(flags);
    if (!model.faint_limits.empty()) root["faint_limits"] = put(model.faint_limits);
    root["report"] = put(model.report);
    root["device"] = kernels.device;
    root["fingerprint"] = kernels.fingerprint;
    Json& cache = root["kernels"] = Json::object();
    for (const auto& [key, value] : kernels.cache) cache[key] = blob(value);
    root["sizes"] = std::move(sizes_);
    root["recipes"] = std::move(recipes_);
    Json::to_cbor(root, manifest_.cbor);
    return std::move(manifest_);
  }

 private:
  template <class T>
  Json put(const T& value) {
    if constexpr (HasAttributes<T>) {
      Json fields = Json::object();
      for_each_attribute(value,
                         [&](std::string_view name, const auto& field) { fields[std::string(name)] = put(field); });
      return fields;
    } else if constexpr (std::is_enum_v<T>) {
      return to_string(value);
    } else {
      return value;
    }
  }

  template <class T>
  Json put(const std::vector<T>& values) {
    Json list = Json::array();
    for (const T& value : values) list.push_back(put(value));
    return list;
  }

  /// A constant, or the index of a formula in a list of one.
  Json put(const Dim& dim) {
    if (dim.is_constant()) return dim.value();
    if (const auto known = size_indices_.find(dim); known != size_indices_.end()) return Json::array({known->second});
    Json entry = formula(dim);
    sizes_.push_back(std::move(entry));
    return Json::array({size_indices_[dim] = sizes_.size() - 1});
  }

  Json formula(const Dim& dim) {
    Json entry;
    if (const Atom* atom = as_atom(dim); !atom) {
      for (const Term& term : terms_of(dim)) {
        Shape factors{term.coefficient};
        for (const auto& factor : term.factors) factors.push_back(from_terms({{1, {factor}}}));
        entry["terms"].push_back(put(factors));
      }
    } else if (atom->kind == AtomKind::kSymbol) {
      entry["symbol"] = atom->name;
      entry["min"] = atom->min;
      entry["max"] = atom->max;
    } else {
      entry["function"] = put(atom->kind);
      entry["operands"] = put(atom->operands);
    }
    return entry;
  }

  Json blob(std::string_view bytes) {
    const auto [entry, is_new] = blob_offsets_.try_emplace({bytes.data(), bytes.size()});
    if (is_new) {
      entry->second = round_up(static_cast<std::int64_t>(manifest_.data_bytes), kBlobAlignment);
      manifest_.blobs.emplace_back(entry->second, bytes);
      manifest_.data_bytes = entry->second + bytes.size();
    }
    return Json::array({entry->second, bytes.size()});
  }

  Json put(const Tensor& tensor) {
    Json entry;
    entry["dtype"] = put(tensor.dtype());
    entry["shape"] = tensor.shape();
    entry["data"] = blob({tensor.as<char>(), tensor.bytes()});
    return entry;
  }

  Json put(const Op& op) {
    Json entry = op.visit([&](const auto& attributes) { return put(attributes); });
    entry["op"] = op.name();
    return entry;
  }

  Json put(const std::shared_ptr<const Recipe>& recipe) {
    if (!recipe) return nullptr;
    if (const auto known = recipe_indices_.find(recipe.get()); known != recipe_indices_.end()) return known->second;
    Json entry;
    entry["type"] = put(recipe->type);
    if (!recipe->param.empty()) entry["param"] = recipe->param;
    if (recipe->data) entry["data"] = put(*recipe->data);
    if (recipe->op) {
      entry["step"] = put(*recipe->op);
      entry["result"] = recipe->result;
      entry["operands"] = put(recipe->operands);
    }
    recipes_.push_back(std::move(entry));
    return recipe_indices_[recipe.get()] = recipes_.size() - 1;
  }

  Json put(const Value& value) { return value.id(); }

  Json put(const Port& port) {
    Json entry;
    entry["name"] = port.name;
    entry["value"] = put(port.value);
    entry["format"] = port.format;
    return entry;
  }

  /// A hash of a weight's Params and steps.
  std::uint64_t lineage(const Recipe& recipe) {
    if (const auto known = lineages_.find(&recipe); known != lineages_.end()) return known->second;
    std::uint64_t hash = checksum(recipe.param, recipe.op ? recipe.op->hash() + recipe.result : 0);
    if (recipe.param.empty() && recipe.data) hash = checksum({recipe.data->as<char>(), recipe.data->bytes()}, hash);
    for (const auto& operand : recipe.operands) hash = mix_hash(hash, lineage(*operand));
    return lineages_[&recipe] = hash;
  }

  /// Each branch of an If converts a weight for itself. Weights that are merely equal stay apart, as a refit may part
  /// them.
  op::Constant stored_once(const op::Constant& weight) {
    const Tensor& first = weights_.try_emplace(lineage(*weight.recipe), weight.data).first->second;
    return {first.data() != weight.data.data() && same_contents(first, weight.data) ? first : weight.data,
            weight.recipe};
  }

  Json put(const Node* node) {
    const auto* constant = node->op.as<op::Constant>();
    Json entry = constant && constant->recipe ? put(Op(stored_once(*constant))) : put(node->op);
    entry["operands"] = put(node->inputs);
    entry["sources"] = put(node->sources);
    Json& names = entry["names"] = Json::array();
    for (const Node::Result& result : node->results) names.push_back(result.name);
    return entry;
  }

  Json put(const std::shared_ptr<const Graph>& graph) {
    Json entry;
    entry["nodes"] = put(graph->nodes());
    entry["inputs"] = put(graph->inputs());
    entry["outputs"] = put(graph->outputs());
    entry["guards"] = put(graph->guards());
    entry["pinned_params"] = put(graph->pinned_params());
    return entry;
  }

  Json put(const Bindings& bindings) {
    Json entry = Json::object();
    for (const auto& [name, size] : bindings.entries()) entry[name] = size;
    return entry;
  }

  Json put(const PrecisionReport& report) {
    Json entry;
    entry["method"] = report.method;
    entry["metric"] = report.metric;
    entry["samples"] = report.samples;
    entry["held_out"] = report.held_out;
    entry["errors"] = report.errors;
    Json& layers = entry["layers"] = Json::array();
    for (const auto& layer : report.layers) layers.push_back(Json::array({layer.name, layer.precision, layer.error}));
    return entry;
  }

  struct DimHash {
    std::size_t operator()(const Dim& dim) const { return dim.hash(); }
  };

  Manifest manifest_;
  Json sizes_ = Json::array(), recipes_ = Json::array();
  std::unordered_map<Dim, std::size_t, DimHash> size_indices_;
  std::unordered_map<const Recipe*, std::size_t> recipe_indices_;
  std::unordered_map<const Recipe*, std::uint64_t> lineages_;
  std::unordered_map<std::uint64_t, Tensor> weights_;  ///< By lineage.
  std::map<std::pair<const char*, std::size_t>, std::size_t> blob_offsets_;
};

}  // namespace

Manifest write_manifest(const Model& model, const SavedKernels& kernels) {
  return ManifestWriter().write(model, kernels);
}

}  // namespace kiln
