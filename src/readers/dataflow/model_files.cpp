#include "readers/dataflow/model_files.hpp"

#include <algorithm>

#include "support/folders.hpp"
#include "support/format.hpp"

namespace kiln::dataflow {

std::vector<std::string> files_in(const std::string& folder) {
  const std::string prefix = folder.empty() || folder.ends_with('/') ? folder : folder + "/";
  std::vector<std::string> paths;
  for (const std::string& name : list_folder(folder.empty() ? "." : folder)) {
    if (is_file(prefix + name)) paths.push_back(prefix + name);
  }
  return paths;
}

std::string file_name(const std::string& path) { return path.substr(path.rfind('/') + 1); }

std::string only_one(const std::vector<std::string>& paths, std::string_view what, std::string_view advice) {
  if (paths.size() < 2) return paths.empty() ? "" : paths[0];
  std::vector<std::string> names;
  for (const std::string& path : paths) names.push_back(printable(file_name(path)));
  refuse("it has several {} ({}): {}", what, join(names), advice);
}

Bytes ByteCursor::take(std::uint64_t count) {
  if (count > bytes_.size() - position_) refuse("it is cut short or damaged: it ends after {} bytes", bytes_.size());
  position_ += count;
  return bytes_.slice(position_ - count, count);
}

Tensor ByteCursor::take_tensor(DType dtype, const Ints& shape) {
  const std::uint64_t count = std::min<std::uint64_t>(element_count(shape), bytes_.size());
  return take(count * size_of(dtype)).as_tensor(dtype, shape);
}

}  // namespace kiln::dataflow
