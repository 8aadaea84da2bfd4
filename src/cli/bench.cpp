#include "cli/bench.hpp"

#include <algorithm>
#include <numeric>

#include "cli/bench_generation.hpp"
#include "cli/command.hpp"
#include "cli/description.hpp"
#include "cli/settings.hpp"
#include "cli/timing.hpp"
#include "support/files.hpp"
#include "support/format.hpp"
#include "support/table.hpp"

namespace kiln::cli {
namespace {

Json latency_json(const std::string& title, const std::vector<double>& times, TableRows& table) {
  const Json json = {{"min", percentile(times, 0)},
                     {"median", percentile(times, 50)},
                     {"mean", std::reduce(times.begin(), times.end()) / static_cast<double>(times.size())},
                     {"p90", percentile(times, 90)},
                     {"p95", percentile(times, 95)},
                     {"p99", percentile(times, 99)},
                     {"max", percentile(times, 100)}};
  std::vector<std::string> cells = {title};
  for (const Json& time : json) cells.push_back(format("{:.4f}", time.get<double>()));
  table.push_back(cells);
  return json;
}

Json chrome_trace(const std::vector<Layer>& layers, const std::vector<double>& times) {
  Json events = Json::array();
  double start = 0;
  for (std::size_t index = 0; index < layers.size(); start += times[index++]) {
    events.push_back({{"name", layers[index].name},
                      {"cat", layers[index].op},
                      {"ph", "X"},
                      {"ts", 1000 * start},
                      {"dur", 1000 * times[index]},
                      {"pid", 0},
                      {"tid", layers[index].device.starts_with("cuda") ? 1 : 0},
                      {"args", layer_json(layers[index])}});
  }
  return {{"traceEvents", events}, {"displayTimeUnit", "ms"}};
}

Result bench_engine(const Arguments& arguments) {
  TimingPlan plan;
  plan.warmup_ms = arguments.number("--warmup", plan.warmup_ms);
  plan.seconds = arguments.number("--duration", arguments.has("--iterations") ? 0 : plan.seconds);
  plan.iterations = arguments.count("--iterations", plan.iterations);
  plan.streams = arguments.count("--streams", plan.streams, kMaxStreams);
  if (arguments.has("--trace")) check_writable(arguments.text("--trace"));
  if (arguments.has("--prompt-length") && !arguments.has("--generate")) refuse("--prompt-length needs --generate");
  const Engine engine = open_engine(arguments);
  if (arguments.has("--generate")) return bench_generation(engine, arguments, plan);
  const Feeds feeds = read_or_generate_feeds(engine, arguments);
  const auto time = [&] { return time_on_device(engine, feeds, plan); };
  Result result = bench_report(engine, feeds, plan, naming_random_inputs(!arguments.has("--input"), time));
  if (arguments.on("--profile") || arguments.has("--trace")) {
    const std::vector<double> times = time_layers(engine, feeds);
    if (arguments.on("--profile")) add_profile(engine.layers(), times, result);
    if (arguments.has("--trace")) write_file(arguments.text("--trace"), to_text(chrome_trace(engine.layers(), times)));
  }
  return result;
}

}  // namespace

Result bench_report(const Engine& engine, const Feeds& feeds, TimingPlan plan, const Timings& timings) {
  Result result{"", {{"device", engine.device()}, {"streams", plan.streams}, {"runs", timings.milliseconds.size()}}};
  for (const auto& [name, tensor] : feeds) result.json["shapes"][name] = tensor.shape();
  TableRows table{{"ms", ">min", ">median", ">mean", ">p90", ">p95", ">p99", ">max"}};
  result.json["latency_ms"] = latency_json("latency", timings.milliseconds, table);
  if (engine.device().starts_with("cuda")) {
    plan.seconds /= 2;
    const Timings whole = time_with_transfers(engine, feeds, plan);
    result.json["latency_with_transfers_ms"] = latency_json("with transfers", whole.milliseconds, table);
  }
  const Ints first = feeds.empty() ? Ints() : feeds.at(engine.inputs()[0].name).shape();
  const double runs_per_second = static_cast<double>(timings.milliseconds.size()) / timings.seconds;
  const double items_per_second = runs_per_second * static_cast<double>(first.empty() ? 1 : first[0]);
  result.json["throughput"] = runs_per_second;
  result.json["items_per_second"] = items_per_second;
  result.text = format("{} on {}: {} runs in {} stream(s)\n{}Throughput: {:.1f} runs/s, {:.1f} items/s\n",
                       describe(feeds), engine.device(), timings.milliseconds.size(), plan.streams, format_table(table),
                       runs_per_second, items_per_second);
  return result;
}

void add_profile(const std::vector<Layer>& layers, const std::vector<double>& times, Result& result) {
  const double total = std::reduce(times.begin(), times.end());
  TableRows table{{">ms", ">share", "layer", "op", "device", "precision", "kernel"}};
  Json& rows = result.json["profile"] = Json::array();
  for (std::size_t index = 0; index < layers.size(); ++index) {
    const Layer& layer = layers[index];
    table.push_back({format("{:.4f}", times[index]), format("{:.1f}%", total > 0 ? 100 * times[index] / total : 0),
                     layer.name, layer.op, layer.device, layer.precision, layer.kernel});
    rows.emplace_back(layer_json(layer))["ms"] = times[index];
  }
  table.push_back({format("{:.4f}", total), "", "(all, run one at a time)"});
  result.text += "\n" + format_table(table);
}

Command bench_command() {
  return {"bench",
          "Measure the latency and throughput of an engine or a model",
          "kiln bench resnet50.kiln --shapes x:8x3x224x224 --profile",
          Settings::kLoadOrBuild,
          {{"ENGINE", "", "An engine file, or a model", true},
           shapes_option(),
           input_option(),
           {"--warmup", "MS", "How long to run before measuring (default: 200)"},
           {"--duration", "SECONDS", "Measure for at least this long (default: 2, or 0 with --iterations)"},
           {"--iterations", "N", "Measure at least this many runs in each stream (default: 10)"},
           {"--streams", "N", "How many runs are in flight at once (default: 1)"},
           {"--generate", "N", "Time a decoder that generates N tokens"},
           {"--prompt-length", "N", "The tokens of that decoder's prompt (default: 128)"},
           {"--profile", "", "Also time each layer"},
           {"--trace", "FILE", "Write the layers' times as a Chrome trace"}},
          bench_engine};
}

}  // namespace kiln::cli
