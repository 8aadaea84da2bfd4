// Paddle's ops. To add one, write a function and a row in the file of its family.
//
// One rule serves an op's PIR and legacy forms. It takes operands in PIR's order, and its `slots` list the legacy
// names in that order, as "X Shape|ShapeTensor > Out". Without them an op reads "X", and without '>' it writes "Out".
#pragma once

#include "readers/dataflow/layers.hpp"

namespace kiln::paddle {

using namespace dataflow;

/// The attribute that names a type, by name in PIR and by number before.
DType dtype_attribute(const Call& c, DType fallback, std::string_view names = "dtype|out_dtype");

/// An op of our own, for a variable that a block reads or keeps before anything has assigned it.
constexpr const char* kUnassigned = "unassigned";

inline bool is_channels_last(const Call& c) { return c.text("data_format|data_layout").ends_with('C'); }

std::vector<Rule> arithmetic_rules();
std::vector<Rule> control_rules();
std::vector<Rule> reduction_rules();
std::vector<Rule> layer_rules();
std::vector<Rule> window_rules();
std::vector<Rule> tensor_rules();
std::vector<Rule> indexing_rules();
std::vector<Rule> quantization_rules();
std::vector<Rule> detection_rules();

}  // namespace kiln::paddle
