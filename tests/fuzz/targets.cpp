#include "fuzz/targets.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <sstream>

#include "cli/parser.hpp"
#include "cli/shape_text.hpp"
#include "config/settings.hpp"
#include "engine_file/manifest.hpp"
#include "kiln/kiln.hpp"
#include "precision/calibration_cache.hpp"
#include "readers/tensorflow/bundle.hpp"
#include "readers/tensorflow/crc32c.hpp"
#include "refit/weight_files.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"
#include "support/numeric.hpp"

namespace kiln::fuzz {
namespace {

namespace fs = std::filesystem;

std::string part(const Parts& parts, std::size_t index) { return index < parts.size() ? parts[index] : ""; }

std::string put(const std::string& path, std::string_view contents) {
  fs::create_directories(fs::path(path).parent_path());
  std::ofstream(path, std::ios::binary) << contents;
  return path;
}

template <class T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(std::size_t value) {
  return value < 128 ? std::string(1, static_cast<char>(value)) : static_cast<char>(value | 128) + varint(value >> 7);
}

Config quiet_cpu() {
  Config config;
  config.device = "cpu";
  config.threads = 1;
  config.log = [](auto&&...) {};
  // Nested Loops may rightly run for hours. A hang is what cannot be interrupted.
  config.check_interrupt = [end = std::chrono::steady_clock::now() + std::chrono::seconds(3)] {
    if (std::chrono::steady_clock::now() > end) refuse("it was interrupted");
  };
  return config;
}

void despite_refusal(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error&) {
    return;
  }
}

void exercise_state(const Engine& engine, InputViews views) {
  despite_refusal([&] {
    Generation texts =
        engine.generate({{1, 2, 0}, {2}}, {.max_new_tokens = 3, .temperature = 1, .top_k = 2, .seed = 1});
    while (!texts.next().empty()) continue;
  });
  for (const auto& [input, output] : engine.state_pairs()) views.erase(input);
  despite_refusal([&] {
    const State state = engine.state();
    engine.run(views, state);
    engine.run(views, state.copy());
  });
}

/// Runs an engine on small inputs, unless it would need much memory and so much time.
void exercise(const Engine& engine) {
  constexpr std::size_t kMostBytes = std::size_t{1} << 20;
  engine.summary();
  std::size_t bytes = engine.memory_use().activations + engine.memory_use().workspace;
  std::vector<Tensor> arrays;
  InputViews views;
  for (const TensorSpec& spec : engine.inputs()) {
    Ints shape = spec.shape;
    for (std::size_t i = 0; i < shape.size(); ++i)
      shape[i] = shape[i] < 0 ? std::max<std::int64_t>(spec.min[i], 4) : shape[i];
    if (element_count(shape) > std::int64_t{kMostBytes}) return;
    Ints values(static_cast<std::size_t>(element_count(shape)));
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<std::int64_t>((i + views.size() + 1) % 3);
    views[spec.name] = arrays.emplace_back(Tensor::from_ints(spec.dtype, shape, values)).view();
  }
  for (const TensorSpec& spec : engine.outputs()) {
    Ints shape = spec.shape;
    std::ranges::replace(shape, -1, 4);
    bytes += std::min(kMostBytes, static_cast<std::size_t>(element_count(shape)));
  }
  if (bytes >= kMostBytes) return;
  if (!engine.state_pairs().empty()) exercise_state(engine, views);
  engine.run(views);
}

void build_and_run(const std::string& path, const std::string& settings) {
  Config config = quiet_cpu();
  config.optimization_level = 0;
  config.timing_cache = "";
  // Only what some models need: other settings could name files to write or libraries to load.
  if (!settings.empty()) {
    const Config given = Config::from_json(settings);
    config.inputs = given.inputs;
    config.outputs = given.outputs;
    config.constants = given.constants;
    config.dims = given.dims;
    config.state = given.state;
    config.padding_mask = given.padding_mask;
    config.precision = given.precision;
    config.weight_precision = given.weight_precision;
    config.seed = given.seed;
    config.disable_passes = given.disable_passes;
  }
  exercise(build(path, config));
}

/// The graph, external data, and the settings.
void onnx_model(const Parts& parts, const std::string& folder) {
  if (parts.size() > 1) put(folder + "/data", parts[1]);
  build_and_run(put(folder + "/model.onnx", parts[0]), part(parts, 2));
}

/// A checkpoint from its index and its shard. The index may be one bare block and a byte that says how it is
/// compressed; it then gets the rest of a table, with checksums that hold.
void put_checkpoint(const std::string& prefix, const std::string& index, const std::string& shard) {
  put(prefix + ".data-00000-of-00001", shard);
  if (index.empty() || tensorflow::Bundle::is_index(index)) return void(put(prefix + ".index", index));
  const auto sealed = [](const std::string& block) { return block + raw(tensorflow::masked_crc32c(block)); };
  const std::string handle = varint(0) + varint(index.size() - 1);
  const std::string list = varint(0) + varint(1) + varint(handle.size()) + "~" + handle + std::string(4, '\0');
  std::string footer = varint(0) + varint(0) + varint(index.size() + 4) + varint(list.size());
  footer.resize(40);
  put(prefix + ".index", sealed(index) + sealed(list + '\0') + footer + raw(0xdb4775248b80fb57));
}

/// The graph, the settings, and a checkpoint.
void tensorflow_model(const Parts& parts, const std::string& folder) {
  if (parts.size() > 2) {
    put_checkpoint(folder + "/variables/variables", parts[2], part(parts, 3));
    put_checkpoint(folder + "/saved_model", parts[2], part(parts, 3));
  }
  build_and_run(put(folder + "/saved_model.pb", parts[0]), part(parts, 1));
}

/// The graph, the settings, and the parameters.
void mxnet_model(const Parts& parts, const std::string& folder) {
  put(folder + "/model-0000.params", part(parts, 2));
  build_and_run(put(folder + "/model-symbol.json", parts[0]), part(parts, 1));
}

void paddle_model(const Parts& parts, const std::string& folder) {
  if (parts.size() > 2) put(folder + "/model.pdiparams", parts[2]);
  build_and_run(put(folder + "/model.pdmodel", parts[0]), part(parts, 1));
}

/// A file of weights, and the names in it, one a line. With a shard as well, it is a checkpoint.
void weight_files(const Parts& parts, const std::string& folder) {
  Model model{std::make_shared<const Graph>(), quiet_cpu()};
  std::istringstream names(part(parts, 1));
  for (std::string name; std::getline(names, name);) model.stored_weights.push_back(name);
  if (parts.size() > 2) {
    put_checkpoint(folder + "/weights", parts[0], parts[2]);
    tensorflow::Bundle bundle(folder + "/weights");
    for (const std::string& name : model.stored_weights) bundle.read(name).to_doubles();
    return;
  }
  for (const auto& [name, array] : read_weights(put(folder + "/weights", parts[0]), model).arrays) array.to_doubles();
}

/// The manifest and the data, or else a whole file less its checksum.
void engine_file(const Parts& parts, const std::string& folder) {
  std::string file = parts[0];
  if (parts.size() > 1) {
    file = "\x89KILN\r\n\x1a" + raw(std::uint64_t{1}) + raw(parts[0].size()) + raw(parts[1].size()) + parts[0];
    file.resize(static_cast<std::size_t>(round_up(std::ssize(file), kBlobAlignment)));
    file += parts[1];
  }
  Config config = quiet_cpu();
  // A GPU's engine reads its saved choices only on a GPU, and no real one should be handed random code.
  if (std::getenv("KILN_FUZZ_STAND_IN") != nullptr && parts[0].find("choice/") != std::string::npos)
    config.device = "cuda";
  Engine engine = load(put(folder + "/engine", file + raw(checksum(file))), config);
  despite_refusal([&] { exercise(engine); });
  std::map<std::string, Tensor> weights;
  for (const TensorSpec& spec : engine.weights()) {
    if (element_count(spec.shape) > 1 << 16) return;
    weights[spec.name] = Tensor::from_doubles(spec.dtype, spec.shape, {0.5});
  }
  if (!weights.empty()) engine.refit(weights);
  engine.serialize();
}

/// NumPy arrays or an image.
void data_file(const Parts& parts, const std::string& folder) {
  const std::string path = put(folder + "/data", parts[0]);
  const DataFormat kind = data_format(path);
  if (kind == DataFormat::kJpeg || kind == DataFormat::kPng) return void(read_image(path));
  for (ArrayReader& reader : ArrayReader::open(path)) {
    reader.read_rows(1).to_doubles();
    reader.read_rows(reader.rows_left()).to_doubles();
  }
}

/// A calibration cache, a timing cache, and a model to build with them.
void cache_files(const Parts& parts, const std::string& folder) {
  Config config = quiet_cpu();
  config.timing_cache = folder;
  config.optimization_level = 2;
  if (!parts[0].empty()) {
    format_calibration_cache(parse_calibration_cache(parts[0]), "entropy");
    config.precision = Precision::kInt8;
    config.calibration_cache = put(folder + "/calibration.cache", parts[0]);
  }
  const std::string model = put(folder + "/model.onnx", part(parts, 2));
  // The first build tells what this machine's file is called.
  if (!part(parts, 1).empty()) build(model, config);
  for (const auto& file : fs::directory_iterator(folder)) {
    if (file.path().extension() == ".txt") put(file.path(), part(parts, 1));
  }
  exercise(build(model, config));
}

/// JSON, or lines of name=value. Nothing is built from them.
void settings_text(const Parts& parts, const std::string&) {
  const std::string& text = parts[0];
  std::map<std::string, std::string> variables;
  std::istringstream lines(text);
  for (std::string name, value; std::getline(lines, name, '=') && std::getline(lines, value);) variables[name] = value;
  const std::function<void()> readers[] = {
      [&] { Config::from_json(Config::from_json(text).to_json()); },
      [&] { BuildRequest::from_json(text); },
      [&] { Config::from_env(variables).to_json(); },
      [&] { BuildRequest::from_env(variables); },
      [&] { cli::parse_shapes(text, "--shapes"); },
      [&] { Preprocess::parse(text).to_json(); },
      [&] {
        Config config;
        for (const auto& [name, value] : variables) config.set(name, value);
        validate(config);
      },
  };
  for (const auto& read : readers) {
    try {
      read();
    } catch (const Error&) {
      continue;
    } catch (const cli::UsageError&) {
      continue;
    }
  }
}

constexpr Target kTargets[] = {
    {"onnx", onnx_model},     {"tensorflow", tensorflow_model}, {"mxnet", mxnet_model},
    {"paddle", paddle_model}, {"weights", weight_files},        {"engine", engine_file},
    {"data", data_file},      {"caches", cache_files},          {"settings", settings_text},
};

}  // namespace

Parts split_parts(std::string_view input) {
  Parts parts;
  for (std::size_t end = 0; (end = input.find(kNextPart)) != std::string_view::npos;) {
    parts.emplace_back(input.substr(0, end));
    input.remove_prefix(end + kNextPart.size());
  }
  parts.emplace_back(input);
  return parts;
}

std::span<const Target> all_targets() { return kTargets; }

const Target& find_target(std::string_view name) {
  const auto* found = std::ranges::find(kTargets, name, &Target::name);
  if (found == std::end(kTargets)) refuse("there is no fuzz target '{}'", name);
  return *found;
}

std::string feed(const Target& target, std::string_view input) {
  const fs::path folder = fs::temp_directory_path() / format("kiln-fuzz-{}", ::getpid());
  fs::create_directories(folder);
  std::string refusal;
  try {
    target.run(split_parts(input), folder);
  } catch (const Error& error) {
    refusal = error.what();
  }
  fs::remove_all(folder);
  return refusal;
}

}  // namespace kiln::fuzz
