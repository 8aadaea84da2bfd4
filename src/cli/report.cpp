#include "cli/report.hpp"

#include <filesystem>

#include "cli/baseline.hpp"
#include "cli/console.hpp"
#include "cli/description.hpp"
#include "cli/timing.hpp"
#include "kiln/info.hpp"
#include "kiln/inspection.hpp"

namespace kiln::cli {
namespace {

constexpr std::string_view kPage =
#include "report_page.inc"
    ;
constexpr std::string_view kDataMark = "@DATA@";

Json report_json(const Engine& engine, const Arguments& arguments) {
  const ProgressScope progress;
  const std::string path = arguments.text("ENGINE");
  const std::string model = arguments.text("--against", is_engine_file(path) ? "" : path);
  const Feeds feeds = read_or_generate_feeds(engine, arguments);
  InputShapes shapes;
  for (const auto& [name, tensor] : feeds) shapes[name] = tensor.shape();
  const std::vector<double> times = time_layers(engine, feeds);
  const std::vector<LayerWork> work = layer_work(engine, shapes);
  std::vector<std::optional<double>> errors(work.size());
  if (!model.empty()) errors = layer_errors(engine, build_baseline(model, engine, arguments), views_of(feeds));

  Json json = engine_json(engine);
  json.erase("config");  // A page gets passed around, and need not hold its author's paths.
  json.update({{"name", std::filesystem::path(path).filename().string()},
               {"against", std::filesystem::path(model).filename().string()},
               {"version", version()},
               {"feeds", describe(feeds) + (arguments.has("--input") ? "" : " (random)")},
               {"latency_ms", percentile(time_on_device(engine, feeds, {20, 0.3, 3}).milliseconds, 50)}});
  for (std::size_t index = 0; index < work.size(); ++index) {
    const LayerWork& layer = work[index];
    json["layers"][index].update({{"ms", times[index]},
                                  {"error", error_json(errors[index])},
                                  {"producers", layer.producers},
                                  {"inputs", layer.inputs},
                                  {"outputs", layer.outputs},
                                  {"shape", layer.shape},
                                  {"operations", layer.operations},
                                  {"bytes", layer.bytes},
                                  {"roofline_ms", layer.roofline_ms}});
  }
  return json;
}

}  // namespace

std::string html_report(const Engine& engine, const Arguments& arguments) {
  std::string data;
  // With no '<' in it, no name can end the element that holds the data.
  for (const char letter : to_text(report_json(engine, arguments), -1)) {
    data += letter == '<' ? std::string_view("\\u003c") : std::string_view(&letter, 1);
  }
  return std::string(kPage).replace(kPage.find(kDataMark), kDataMark.size(), data);
}

}  // namespace kiln::cli
