#include "engine_file/source_record.hpp"

#include <algorithm>

#include "engine_file/same_model.hpp"
#include "engine_file/weight_replay.hpp"
#include "ir/named_constants.hpp"

namespace kiln {

bool rests_on_data(const Model& model) { return !model.report.method.empty() || !model.config.tolerance.empty(); }

void note_source(const Graph& source, Model& model) {
  const ParamIndex used(*model.graph);
  const std::map<std::string, Tensor> literals = named_constants(source, ConstantKinds::kLiterals);
  model.fixed_weights.clear();
  model.unused_weights.clear();
  for (const auto& [name, data] : named_constants(source, ConstantKinds::kAll)) {
    if (literals.contains(name) || std::ranges::binary_search(model.graph->pinned_params(), name)) {
      model.fixed_weights[name] = fingerprint_of(data);
    } else if (!used.types.contains(name)) {
      model.unused_weights.push_back(name);
    }
  }
  model.source_signature = signature_of(source);
  if (rests_on_data(model)) model.source = std::make_shared<const Graph>(without_weights(source, used));
}

}  // namespace kiln
