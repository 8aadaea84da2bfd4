#include "readers/reader.hpp"

#include <algorithm>
#include <filesystem>

#include "readers/foreign.hpp"
#include "readers/mxnet/mxnet.hpp"
#include "readers/onnx/onnx.hpp"
#include "readers/paddle/paddle.hpp"
#include "readers/tensorflow/tensorflow.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// Whether `path` is what the files of a checkpoint start with.
bool is_checkpoint_prefix(const std::string& path) {
  const std::string stem = std::filesystem::path(path).filename();
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(parent_folder(path), unreadable)) {
    const std::string name = entry.path().filename();
    if (!stem.empty() && (name.starts_with(stem + ".") || name.starts_with(stem + "-"))) return true;
  }
  return false;
}

}  // namespace

void UnsupportedOps::add(const std::string& op, const std::string& node) {
  const auto known = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& entry) { return entry.op == op; });
  known == entries_.end() ? entries_.push_back({op, node, 1}) : void(++known->count);
}

void UnsupportedOps::refuse_if_any(const std::string& model_format, const std::string& remedy) const {
  if (entries_.empty()) return;
  std::string lines;
  for (const auto& [op, node, count] : entries_) {
    lines += format("\n  {} ({} node{}, such as '{}')", printable(op), count, count == 1 ? "" : "s", printable(node));
  }
  if (!remedy.empty()) lines += "\n" + remedy;
  refuse(
      "the model uses {} unsupported {} op{}:{}\nCut them off by naming inner tensors in `inputs` or `outputs`; `kiln "
      "ops` lists what is supported.",
      entries_.size(), model_format, entries_.size() == 1 ? "" : "s", lines);
}

std::vector<Reader> all_readers() {
  return {
      onnx_reader(),
      tensorflow_reader(),
      mxnet_reader(),
      paddle_reader(),
  };
}

ModelSource open_model(const std::string& path) {
  if (is_folder(path) || (!is_file(path) && is_checkpoint_prefix(path))) return {path, {}};
  return {path, Bytes::read(path)};
}

Reader find_reader(const ModelSource& source) {
  const std::string name = source.path.empty() ? "the model" : format("'{}'", source.path);
  const bool has_bytes = source.path.empty() || is_file(source.path);
  if (has_bytes && source.bytes.size() == 0) refuse("{} is empty", name);
  if (const auto what = describe_foreign_file(source)) refuse("{} is {}", name, *what);
  std::vector<std::string> formats;
  for (const Reader& reader : all_readers()) {
    if (reader.recognises(source)) return reader;
    formats.emplace_back(reader.format);
  }
  if (!has_bytes && !is_folder(source.path)) refuse("cannot open {}: No such file or directory", name);
  refuse("{} {} model in a format that Tensorkiln reads ({})", name, has_bytes ? "is not a" : "holds no",
         join(formats));
}

}  // namespace kiln
