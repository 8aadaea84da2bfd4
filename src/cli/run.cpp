#include <algorithm>

#include "cli/classes.hpp"
#include "cli/command.hpp"
#include "cli/feeds.hpp"
#include "cli/settings.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::cli {
namespace {

constexpr std::size_t kValuesInText = 10, kMaxValuesInJson = 1 << 16;

void describe_output(const std::string& name, const Tensor& tensor, Result& result) {
  const std::vector<double> values = tensor.to_doubles();
  const Ints integers = is_float(tensor.dtype()) ? Ints() : tensor.to_ints();
  std::vector<std::string> first;
  for (std::size_t at = 0; at < std::min(values.size(), kValuesInText); ++at) {
    first.push_back(integers.empty() ? format("{:.6g}", values[at]) : format("{}", integers[at]));
  }
  if (values.size() > first.size()) first.emplace_back("...");
  result.text += format("{}: {} {}  {}\n", printable(name), to_string(tensor.dtype()), to_string(tensor.shape()),
                        join(first, " "));
  Json& json = result.json["outputs"][name] = {{"dtype", to_string(tensor.dtype())}, {"shape", tensor.shape()}};
  if (values.size() <= kMaxValuesInJson) json["values"] = integers.empty() ? Json(values) : Json(integers);
}

void write_outputs(const std::string& path, const Outputs& outputs) {
  if (path.ends_with(".npy")) return write_npy(path, outputs[0]);
  std::vector<NamedTensor> arrays;
  for (std::size_t at = 0; at < outputs.size(); ++at) arrays.push_back({outputs.names[at], outputs[at]});
  write_npz(path, arrays);
}

Result run_engine(const Arguments& arguments) {
  const std::string path = arguments.text("--output");
  if (arguments.has("--output")) check_writable(path);

  const Engine engine = open_engine(arguments);
  if (path.ends_with(".npy") && engine.outputs().size() != 1) {
    refuse("an .npy file holds one array, but the engine has {} outputs; name an .npz file", engine.outputs().size());
  }
  const Feeds feeds = read_feeds(engine, arguments);
  for (const TensorSpec& input : engine.inputs()) {
    if (!feeds.contains(input.name))
      refuse("input '{0}' is missing; give it with --input {0}=FILE", printable(input.name));
  }
  const Outputs outputs = engine.run(views_of(feeds));

  Result result;
  for (std::size_t at = 0; at < outputs.size(); ++at) describe_output(outputs.names[at], outputs[at], result);
  if (arguments.has("--labels") || arguments.has("--top-k")) {
    result.text.clear();
    add_top_classes(outputs[0], arguments.text("--labels"), arguments.count("--top-k", 5), result);
  }
  if (arguments.has("--truth")) add_accuracy(outputs[0], arguments.text("--truth"), result);
  if (arguments.has("--output")) write_outputs(path, outputs);
  return result;
}

}  // namespace

Command run_command() {
  return {"run",
          "Run an engine or a model on arrays or images",
          "kiln run resnet50.kiln --input x=images.npy -o out.npz\n"
          "  kiln run resnet50.kiln --input cat.jpg --preprocess resize=256,crop=224,scale=1/255 --labels classes.txt",
          Settings::kLoadOrBuild,
          {{"ENGINE", "", "An engine file, or a model", true},
           input_option(),
           {"-o,--output", "FILE", "Write the outputs to an .npz file, or the only one to an .npy file"},
           {"--labels", "FILE", "Print the best classes of the first output, named by this file's lines"},
           {"--top-k", "N", "How many classes to print (default: 5)"},
           {"--truth", "FILE", "Print the top-1 accuracy against the class numbers in this .npy file"}},
          run_engine};
}

}  // namespace kiln::cli
