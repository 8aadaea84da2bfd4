// The command line of TensorRT 10's trtexec.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "cli/parser.hpp"

namespace kiln::cli {

/// The flags that we act on, under trtexec's names. Warns of those that mean nothing here, and refuses those that
/// would change the results.
Arguments parse_trtexec(const std::vector<std::string>& words);
std::string trtexec_help();

/// A flag's "name:value,'other:0':value" as pairs.
std::vector<std::pair<std::string, std::string>> trtexec_pairs(const Arguments& flags, const std::string& flag);
/// Spells out the input names that hold a wildcard. `input_names` is called only if one does.
Arguments with_input_names(Arguments flags, const std::function<std::vector<std::string>()>& input_names);
void trtexec_warning(const std::string& message);

}  // namespace kiln::cli
