// An output read as a classifier's scores: a row for each item of the batch.
#pragma once

#include <cstdint>
#include <string>

#include "cli/command.hpp"
#include "kiln/tensor.hpp"

namespace kiln::cli {

/// With no `labels_path`, classes go by number.
void add_top_classes(const Tensor& scores, const std::string& labels_path, std::int64_t count, Result& result);
void add_accuracy(const Tensor& scores, const std::string& truth_path, Result& result);

}  // namespace kiln::cli
