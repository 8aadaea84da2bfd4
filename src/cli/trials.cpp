#include "cli/trials.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kiln/error.hpp"

namespace kiln::cli {
namespace {

/// For a model that takes a logarithm or a root, or that has a threshold.
constexpr std::pair<double, double> kOtherRanges[] = {{-1, 1}, {1, 4}, {0, 255}, {-32, 32}, {0, 0.01}};

template <class Predicate>
bool any_element(const Trials& trials, const std::string& output, const Predicate& is_wanted) {
  return std::ranges::any_of(
      trials.expected, [&](const Outputs& run) { return std::ranges::any_of(run[output].to_doubles(), is_wanted); });
}

bool is_number(double element) { return std::isfinite(element); }
bool is_news(double element) { return std::isfinite(element) && element != 0; }

}  // namespace

std::string why_vacuous(const Trials& trials, const TensorSpec& output, bool is_made_up) {
  const auto shows_something = [&](const std::string& name) { return any_element(trials, name, is_news); };
  if (shows_something(output.name)) return "";
  // An output that can never hold anything hides nothing, as long as another one does.
  const bool others_show = std::ranges::any_of(trials.expected[0].names, shows_something);
  if (others_show && std::ranges::count(output.shape, 0) > 0) return "";
  if (any_element(trials, output.name, is_number)) return is_made_up && !others_show ? "it is all zeros" : "";
  return any_element(trials, output.name, [](double) { return true; }) ? "it is all NaN or infinite" : "it is empty";
}

Trials run_baseline(const Engine& baseline, const Engine& engine, const FeedMaker& maker) {
  Trials trials;
  bool small_ids = false;
  const auto add = [&](double low, double high) {
    const auto run = [&] {
      Feeds feeds = maker.make({std::ssize(trials.feeds), low, high, small_ids});
      trials.expected.push_back(baseline.run(views_of(feeds)));
      trials.feeds.push_back(std::move(feeds));
    };
    try {
      run();
    } catch (const ValueError&) {
      if (!maker.makes_any_up() || std::exchange(small_ids, true)) throw;
      naming_random_inputs(true, run);
    }
  };
  add(0, 1);
  if (!maker.makes_any_up()) return trials;
  for (const std::int64_t rounds = maker.rounds_to_cover(); std::ssize(trials.feeds) < rounds && !small_ids;) add(0, 1);
  // Negative inputs tell a Relu from nothing, but an INT8 engine may rightly know none.
  bool wants_more = usual_error(engine) < 0.1;
  const auto is_vacuous = [&](const TensorSpec& output) { return !why_vacuous(trials, output, true).empty(); };
  for (const auto& [low, high] : kOtherRanges) {
    if (!std::exchange(wants_more, false) && std::ranges::none_of(engine.outputs(), is_vacuous)) break;
    try {
      add(low, high);
    } catch (const ValueError&) {  // NOLINT(bugprone-empty-catch): the model need not take every magnitude.
    }
  }
  return trials;
}

}  // namespace kiln::cli
