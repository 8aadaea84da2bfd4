#include "readers/foreign.hpp"

#include <algorithm>
#include <string_view>

#include "support/format.hpp"
#include "support/text.hpp"

namespace kiln {
namespace {

using namespace std::string_view_literals;

constexpr const char* kExportFromKeras =
    "Load it with keras.models.load_model, call model.export(\"folder\"), and build that SavedModel folder";
constexpr const char* kExportFromTorch = "Load the model in PyTorch and write an ONNX file with torch.onnx.export";
constexpr const char* kBinaryFromTensorFlow =
    "Parse it with google.protobuf.text_format, and write the message's SerializeToString() to a .pb file";

struct Magic {
  std::size_t offset;
  std::string_view bytes;
  const char *what, *advice;
};

constexpr const char* kTensorRtPlan = "a TensorRT plan, which holds compiled kernels and not the model";
constexpr const char* kUseSource = "Build the ONNX file or SavedModel that it was made from";
constexpr Magic kMagics[] = {
    {0, "\x89HDF\r\n\x1a\n"sv, "an HDF5 file, such as a Keras .h5 model", kExportFromKeras},
    {4, "TFL3"sv, "a TensorFlow Lite model",
     "Build the SavedModel that it was made from, or convert it with python -m tf2onnx.convert --tflite"},
    {0, "ptrt"sv, kTensorRtPlan, kUseSource},
    {0, "ftrt"sv, kTensorRtPlan, kUseSource},
    {4, "ORTM"sv, "an ONNX Runtime .ort model", kUseSource},
    {0, "GGUF"sv, "a GGUF file of weights", kExportFromTorch},
    {8, "{\""sv, "a safetensors file, which holds weights but no graph", kExportFromTorch},
    {0, "\x93NUMPY"sv, "a NumPy array", "Name the model's file instead"},
    {0, "\x1f\x8b"sv, "a gzip archive", "Unpack it, and name the model inside"},
    {257, "ustar"sv, "a tar archive", "Unpack it, and name the model inside"},
    {0, "version https://git-lfs"sv, "a Git LFS pointer, not the file that it stands for", "Run 'git lfs pull'"},
};

std::string described(std::string_view what, std::string_view advice) { return format("{}. {}.", what, advice); }
bool holds(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

std::string describe_zip(std::string_view file) {
  // The directory of members is at the end.
  const std::string_view names = file.substr(file.size() - std::min<std::size_t>(file.size(), 1 << 20));
  if (holds(names, "model.weights.")) return described("a Keras .keras archive", kExportFromKeras);
  if (holds(names, "data.pkl") || holds(file.substr(0, 256), "data.pkl")) {
    return described("a PyTorch .pt archive", kExportFromTorch);
  }
  if (holds(names, ".npy")) return described("a NumPy .npz archive, which holds no graph", "Name the model's file");
  return described("a zip archive", "Unpack it, and name the model inside");
}

std::optional<std::string> describe_text(std::string_view head) {
  // A protobuf may well start with a newline and '<': a field's tag, and its length.
  const auto is_binary = [](unsigned char c) { return c < ' ' && c != '\t' && c != '\r' && c != '\n'; };
  if (std::any_of(head.begin(), head.end(), is_binary)) return {};
  head = without_byte_order_mark(head);
  while (!head.empty()) {
    head.remove_prefix(std::min(head.size(), head.find_first_not_of(" \t\r\n")));
    if (!head.starts_with('#')) break;
    head.remove_prefix(std::min(head.size(), head.find('\n')));
  }
  std::string text = lowercase(head);
  std::erase_if(text, [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; });
  if (text.starts_with('<')) {
    if (holds(text, "<netname=")) return described("an OpenVINO IR model", kUseSource);
    return described(holds(text, "html") ? "an HTML page, probably from a failed download"
                                         : "an XML document, probably from a failed download",
                     "Download the model again, from a link to the raw file");
  }
  for (const std::string_view start :
       {"node{", "node:{", "saved_model_schema_version:", "meta_graphs{", "meta_info_def{"}) {
    if (text.starts_with(start)) return described("a TensorFlow graph in text form (.pbtxt)", kBinaryFromTensorFlow);
  }
  if (text.starts_with("ir_version:")) {
    return described("an ONNX model in text form", "Load it with onnx.load and write a .onnx file with onnx.save");
  }
  if (text.starts_with("name:\"") && (holds(text, "layer{") || holds(text, "layers{"))) {
    return described("a Caffe .prototxt", "Convert the model to ONNX");
  }
  return {};
}

}  // namespace

std::optional<std::string> describe_foreign_file(const ModelSource& source) {
  if (!source.path.empty() && is_folder(source.path)) {
    const auto has = [&](const char* name) { return is_file(source.path + "/" + name); };
    if (has("saved_model.pbtxt") && !has("saved_model.pb")) {
      return described("a SavedModel in text form (.pbtxt)", kBinaryFromTensorFlow);
    }
    if (has("model.weights.h5")) return described("an unpacked Keras .keras model", kExportFromKeras);
    if (has("model.safetensors") || has("pytorch_model.bin")) {
      return described("a folder of PyTorch weights", kExportFromTorch);
    }
    return {};
  }
  const std::string_view file = source.bytes.text();
  for (const Magic& magic : kMagics) {
    if (file.size() > magic.offset && file.substr(magic.offset).starts_with(magic.bytes)) {
      // A safetensors header's length leaves these bytes zero; in JSON text they never are.
      if (magic.offset == 8 && file.substr(4, 4) != "\0\0\0\0"sv) continue;
      return described(magic.what, magic.advice);
    }
  }
  if (file.starts_with("PK\3\4")) return describe_zip(file);
  if (file.size() > 2 && file[0] == '\x80' && file[1] >= 2 && file[1] <= 5) {
    return described("a Python pickle, such as a PyTorch .pt or a Paddle .pdparams file, and pickles are never opened",
                     "Load it in its framework and export it with torch.onnx.export or paddle.jit.save");
  }
  return describe_text(file.substr(0, 4096));
}

}  // namespace kiln
