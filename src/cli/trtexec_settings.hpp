#pragma once

#include "cli/parser.hpp"
#include "kiln/config.hpp"

namespace kiln::cli {

/// The settings that trtexec's flags stand for. With --loadEngine, only those that a load takes.
Config trtexec_config(const Arguments& flags);

}  // namespace kiln::cli
