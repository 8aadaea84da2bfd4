// Paddle's files. A program's parameters come out as variables that are marked as such but hold no data yet.
#pragma once

#include "readers/dataflow/network.hpp"

namespace kiln::paddle {

bool is_pir_program(std::string_view bytes);
dataflow::Network read_pir_program(std::string_view json);

bool is_legacy_program(std::string_view bytes);
/// The rules say in which order an op's named slots become operands.
dataflow::Network read_legacy_program(std::string_view bytes, const dataflow::RuleTable& rules);

/// Empty for a type that is no tensor element here.
std::optional<DType> dtype_of_code(std::int64_t code);

bool is_params_file(std::string_view bytes);
/// In the order of their records in a file that holds them all.
std::vector<std::string> parameter_names(const dataflow::Network& network);
/// Refuses a file that does not have one record for each of `names`.
std::map<std::string, Tensor> read_combined_params(const Bytes& file, const std::vector<std::string>& names);
/// From a folder that has a file for each.
void load_separate_params(dataflow::Network& network, const std::string& folder);
void load_param_arrays(dataflow::Network& network, const std::map<std::string, Tensor>& arrays);

}  // namespace kiln::paddle
