#include "cli/feeds.hpp"

#include <algorithm>

#include "cli/settings.hpp"
#include "support/files.hpp"
#include "support/format.hpp"

namespace kiln::cli {
namespace {

const TensorSpec* find_input(const Engine& engine, const std::string& name) {
  for (const TensorSpec& spec : engine.inputs()) {
    if (names_tensor(name, spec.name)) return &spec;
  }
  return nullptr;
}

/// By name, or by position if there is none. An engine's only input takes whatever is unnamed.
const TensorSpec& input_for(const Engine& engine, const std::string& name, std::size_t& position) {
  const std::vector<TensorSpec>& inputs = engine.inputs();
  if (name.empty()) {
    if (inputs.size() == 1) return inputs[0];
    if (position == inputs.size()) refuse("the engine has only {} inputs", inputs.size());
    return inputs[position++];
  }
  if (const TensorSpec* spec = find_input(engine, name)) return *spec;
  std::vector<std::string> names;
  for (const TensorSpec& spec : inputs) names.push_back(spec.name);
  refuse("there is no input '{}'; the engine takes {}.{}", printable(name), printable(join(names)),
         suggestion(name, names));
}

std::optional<Preprocess> preprocess_for(const Engine& engine, const Arguments& arguments) {
  const std::optional<Preprocess> given = config_of(arguments).preprocess;
  return given ? given : engine.config().preprocess;
}

/// The sizes that the inputs so far have given to the engine's dynamic dimensions.
class SharedSizes {
 public:
  void note(const TensorSpec& spec, const Ints& shape) {
    for (std::size_t axis = 0; axis < std::min(shape.size(), spec.shape.size()); ++axis) {
      if (spec.shape[axis] < 0) sizes_.emplace(spec.dim_names[axis], shape[axis]);
    }
  }

  /// The shape that the engine is tuned for, but with the sizes that the input shares with others as those have them.
  Ints shape_for(const TensorSpec& spec) const {
    Ints shape = spec.opt;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const auto shared = sizes_.find(spec.dim_names[axis]);
      shape[axis] = shared != sizes_.end() ? shared->second : shape[axis] < 0 ? 1 : shape[axis];
    }
    return shape;
  }

 private:
  std::map<std::string, std::int64_t> sizes_;
};

}  // namespace

Option input_option() {
  return {"-i,--input", "[NAME=]FILE", "An .npy, .npz, JPEG or PNG file; repeat it for other inputs, or for a batch"};
}

Option shapes_option() { return {"--shapes", "NAME:AxB,...", "The shapes of random inputs (default: as tuned)"}; }

Feeds read_feeds(const Engine& engine, const Arguments& arguments) {
  std::map<std::string, std::vector<Tensor>> parts;
  std::size_t position = 0;
  bool has_images = false;
  const auto parts_for = [&](const std::string& name) -> std::pair<const TensorSpec&, std::vector<Tensor>&> {
    const TensorSpec* spec = &input_for(engine, name, position);
    while (name.empty() && engine.inputs().size() > 1 && parts.contains(spec->name)) {
      spec = &input_for(engine, name, position);
    }
    return {*spec, parts[spec->name]};
  };
  for (const std::string& word : arguments.all("--input")) {
    const std::size_t equals = is_file(word) ? std::string::npos : word.find('=');
    const std::string name = equals == std::string::npos ? "" : word.substr(0, equals), path = word.substr(equals + 1);
    const DataFormat kind = data_format(path);
    if (kind == DataFormat::kUnknown) refuse("'{}' is not an .npy, .npz, JPEG or PNG file", printable(path));
    if (kind == DataFormat::kJpeg || kind == DataFormat::kPng) {
      const auto [spec, images] = parts_for(name);
      images.push_back(load_image(path, required_preprocess(preprocess_for(engine, arguments), spec), spec));
      has_images = true;
      continue;
    }
    std::vector<NamedTensor> arrays = read_arrays(path);
    if (!name.empty() && arrays.size() > 1) {
      std::erase_if(arrays, [&](const NamedTensor& array) { return array.name != name; });
      if (arrays.empty()) refuse("'{}' holds several arrays, and none is named '{}'", printable(path), printable(name));
    }
    for (const NamedTensor& array : arrays) {
      const bool stands_alone = arrays.size() == 1 && engine.inputs().size() == 1;
      const bool by_position = stands_alone || (array.name.starts_with("arr_") && !find_input(engine, array.name));
      const std::string wanted = !name.empty() || by_position ? name : array.name;
      parts_for(wanted).second.push_back(array.tensor);
    }
  }
  if (!has_images && !parts.empty() && arguments.has("--preprocess") && !arguments.has("--calibration")) {
    config_of(arguments).log(LogLevel::kWarning, "--preprocess applies to images alone; arrays are taken as they are");
  }
  Feeds feeds;
  for (const auto& [name, tensors] : parts) feeds[name] = concatenate_rows(tensors);
  return feeds;
}

FeedMaker::FeedMaker(const Engine& engine, const Arguments& arguments)
    : engine_(engine), maker_(engine), given_(read_feeds(engine, arguments)) {
  for (const auto& [name, tensor] : given_) shapes_[name] = tensor.shape();
  std::size_t position = 0;
  for (const NamedShape& wanted : shapes_of(arguments, "--shapes")) {
    const TensorSpec& spec = input_for(engine, wanted.name, position);
    if (std::ranges::count(wanted.shape, -1) > 0) throw UsageError("--shapes must give every size of a shape to run");
    if (const Ints& shape = shapes_.emplace(spec.name, wanted.shape).first->second; shape != wanted.shape) {
      refuse("input '{}' has the shape {}, but --shapes asks for {}", printable(spec.name), to_string(shape),
             to_string(wanted.shape));
    }
  }
  SharedSizes sizes;
  for (const TensorSpec& spec : engine.inputs()) {
    if (shapes_.contains(spec.name)) sizes.note(spec, shapes_.at(spec.name));
  }
  for (const TensorSpec& spec : engine.inputs()) {
    if (shapes_.contains(spec.name)) continue;
    if (arguments.has("--input")) {
      config_of(arguments).log(LogLevel::kWarning,
                               format("input '{}' is not given, and gets random values", printable(spec.name)));
    }
    sizes.note(spec, shapes_[spec.name] = sizes.shape_for(spec));
  }
}

Feeds FeedMaker::make(const InputMaker::Draw& draw) const {
  Feeds feeds = given_;
  for (std::size_t i = 0; i < engine_.inputs().size(); ++i) {
    const std::string& name = engine_.inputs()[i].name;
    if (!feeds.contains(name)) feeds[name] = maker_.make(i, shapes_.at(name), draw);
  }
  return feeds;
}

Feeds read_or_generate_feeds(const Engine& engine, const Arguments& arguments) {
  return FeedMaker(engine, arguments).make({.small_ids = true});
}

InputViews views_of(const Feeds& feeds) {
  InputViews views;
  for (const auto& [name, tensor] : feeds) views[name] = tensor.view();
  return views;
}

std::string describe(const Feeds& feeds) {
  std::vector<std::string> parts;
  for (const auto& [name, tensor] : feeds) parts.push_back(format("{} {}", printable(name), to_string(tensor.shape())));
  return join(parts);
}

}  // namespace kiln::cli
