// Reading a model without building it, which is how a host program finds the nodes that it can hand over.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "kiln/config.hpp"

namespace kiln {

struct ModelSurvey {
  std::vector<std::string> inputs;  ///< Empty if the reading stopped before it came to them.
  std::string problem;              ///< Why a build would refuse the model; empty if all of it can be read.
  std::string node;                 ///< The node that was being read then, if any.
};

ModelSurvey survey(const std::string& model, const Config& config = {});
ModelSurvey survey(std::span<const std::byte> model, const Config& config = {});

}  // namespace kiln
