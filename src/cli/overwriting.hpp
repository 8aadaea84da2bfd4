// Keeps a command's outputs off the files that it reads.
#pragma once

#include <string>
#include <vector>

namespace kiln::cli {

/// Before a long job, refuses an output that cannot be written, that is one of the job's own `sources`, or that holds
/// the graph or the weights of a model among them.
void check_writable(const std::string& path, const std::vector<std::string>& sources);

}  // namespace kiln::cli
