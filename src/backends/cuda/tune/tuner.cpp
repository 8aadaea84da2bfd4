#include "backends/cuda/tune/tuner.hpp"

#include <algorithm>
#include <numeric>

#include "backends/cuda/jit/compiler.hpp"
#include "backends/cuda/tune/heats.hpp"
#include "backends/cuda/tune/verifier.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

// By optimization level: how many candidates are timed alone, how many of those inside the network, and how many once
// more, when every neighbour has had its turn.
constexpr std::size_t kTimedAlone[] = {1, 4, 12, 48, 96, 1000}, kTimedInNetwork[] = {1, 1, 4, 12, 20, 32};
constexpr std::size_t kTimedAgain[] = {1, 1, 1, 4, 6, 8};
constexpr int kCheckEveryCandidate = 5;

// Layers that are alike at one of the profile's shapes, and so share a choice.
struct Contest {
  std::string key;
  std::size_t shape = 0;
  Arguments arguments;
  std::vector<Step*> steps;
  std::vector<Choice> candidates;  ///< The best so far is first.
  Choice baseline;
  bool open = false;
  std::size_t finalists = 0;  ///< Of the candidates, once they were timed alone.

  const TunableKernel& kernel() const { return static_cast<const TunableKernel&>(*steps[0]->kernel); }

  void rank(const std::vector<double>& times) {
    std::vector<std::size_t> order(times.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) { return times[a] < times[b]; });
    const std::vector<Choice> before = candidates;
    for (std::size_t i = 0; i < order.size(); ++i) candidates[i] = before[order[i]];
  }
};

class Tuner {
 public:
  Tuner(Library& library, const ChoiceCache& cache, std::span<Step* const> steps, const std::vector<Bindings>& shapes)
      : library_(library), options_(library.options()), cache_(cache), shapes_(shapes), level_(cache.level()) {
    for (Step* step : steps) {
      if (auto* kernel = dynamic_cast<TunableKernel*>(step->kernel.get())) enter(*step, *kernel);
    }
    for (std::size_t shape = 0; shape < shapes.size(); ++shape) heats_.emplace_back(steps, shape);
  }

  void run(const std::function<Trial(const Bindings&)>& trial) {
    publish();
    if (std::ranges::any_of(contests_, &Contest::open) || has_open_heats()) {
      options_.reporter.progress("timing kernels", 0);
      const Gpu::Scope scope(library_.gpu());
      StreamQueue queue(library_.gpu(), library_.properties(), true);
      for (std::size_t shape = 0; shape < shapes_.size(); ++shape) time_shape(shape, queue, trial);
      verify(queue);
      publish();
    }
    for (const Contest& contest : contests_) cache_.keep(contest.key, contest.candidates[0].variant.name, contest.open);
    // The engine need not hold the code of a route that has lost.
    for (const auto& [kernel, contests] : entries_) {
      if (kernel->rivalry && !kernel->rivalry->ever_takes(kernel->route)) kernel->choices.clear();
    }
  }

  bool has_open_heats() const { return !std::ranges::all_of(heats_, &OpenHeats::empty); }

 private:
  void enter(Step& step, TunableKernel& kernel) {
    std::vector<std::size_t>& mine = entries_.emplace_back(&kernel, std::vector<std::size_t>()).second;
    const std::string signature = kernel.family() + kernel.signature();
    for (std::size_t shape = 0; shape < shapes_.size(); ++shape) {
      // A kernel that is idle at every shape still needs a choice, which is not timed.
      const bool is_idle = kernel.is_idle(shapes_[shape]);
      if (is_idle && (!mine.empty() || shape + 1 < shapes_.size())) continue;
      Arguments arguments = arguments_of(step, shapes_[shape], Memory::cuda());
      std::string text = is_idle ? signature + " idle" : signature;
      for (const auto* views : {&arguments.inputs, &arguments.outputs}) {
        for (const TensorView& view : *views) {
          text += format(" {}{}{}", to_string(view.dtype), to_string(view.shape), to_string(view.strides));
        }
      }
      const auto [found, is_new] = by_key_.try_emplace(hash_text(text), contests_.size());
      if (is_new) contests_.push_back({found->first, shape, std::move(arguments)});
      Contest& contest = contests_[found->second];
      if (std::find(mine.begin(), mine.end(), found->second) != mine.end()) continue;
      mine.push_back(found->second);
      if (contest.shape == shape) contest.steps.push_back(&step);
      if (is_new) list_candidates(contest);
    }
  }

  Choice request(const TunableKernel& kernel, std::int64_t size, const Variant& variant) {
    Choice choice{size, variant};
    for (KernelSource& source : kernel.sources(variant))
      choice.functions.push_back(library_.request(std::move(source)));
    return choice;
  }

  void list_candidates(Contest& contest) {
    std::vector<Variant> variants = contest.kernel().candidates(contest.arguments);
    const std::int64_t size = contest.arguments.outputs[0].size();
    const auto known = std::ranges::find(variants, cache_.find(contest.key).value_or(""), &Variant::name);
    if (known != variants.end()) {
      variants = {Variant(*known)};
    } else {
      contest.open = level_ > 0 && size > 0 && !contest.kernel().is_idle(shapes_[contest.shape]);
      variants.resize(std::min(variants.size(), contest.open ? kTimedAlone[level_] : 1));
    }
    for (const Variant& variant : variants) contest.candidates.push_back(request(contest.kernel(), size, variant));
    contest.baseline = contest.candidates.at(0);
  }

  // Hands every kernel the best choices so far.
  void publish() {
    for (const auto& [kernel, contests] : entries_) {
      kernel->choices.clear();
      for (const std::size_t index : contests) {
        const Choice& best = contests_[index].candidates[0];
        kernel->choices.push_back(request(*kernel, best.size, best.variant));
      }
    }
    library_.compile_requests();
  }

  void time_shape(std::size_t shape, StreamQueue& queue, const std::function<Trial(const Bindings&)>& trial) {
    std::vector<Contest*> open;
    for (Contest& contest : contests_) {
      if (contest.open && contest.shape == shape && contest.candidates.size() > 1) open.push_back(&contest);
    }
    OpenHeats& heats = heats_[shape];
    if (open.empty() && heats.empty()) return;
    Trial bound;
    try {
      bound = trial(shapes_[shape]);
    } catch (const Error& error) {
      // The caller may never run this shape, as when it does not fit in memory.
      options_.reporter.info(format("kernels for one of the shapes are chosen without timing: {}", error.what()));
      for (Contest& contest : contests_) contest.open = contest.open && contest.shape != shape;
      return heats.decide(nullptr, cache_, options_.reporter);
    }
    Race race(queue, std::move(bound), shapes_[shape]);
    for (std::size_t turn = 0, turns = heats.turns(); turn < turns; ++turn) {
      const std::vector<const Step*> resting = heats.give_turn(turn, race);
      const auto must_wait = [&](const Contest* contest) { return std::ranges::count(resting, contest->steps[0]) > 0; };
      const auto due = std::ranges::stable_partition(open, must_wait);
      time_contests(due, race);
      open.erase(due.begin(), due.end());
    }
    heats.decide(&race, cache_, options_.reporter);
  }

  void time_contests(std::span<Contest* const> contests, Race& race) {
    for (Contest* contest : contests) {
      const std::vector<double> times = race.time_alone(*contest->steps[0], contest->candidates);
      take_times(*contest, "alone", times, race);
      // Neighbours change a layer's time by a microsecond or two, and by a tenth through L2.
      const double limit = *std::min_element(times.begin(), times.end()) * 1.1 + 1.5;
      contest->finalists = std::ranges::count_if(times, [&](double time) { return time <= limit; });
    }
    for (const auto& [most, rounds] : {std::pair(kTimedInNetwork[level_], 7), std::pair(kTimedAgain[level_], 21)}) {
      for (Contest* contest : contests) {
        const auto entrants = std::span(contest->candidates).first(std::min(contest->finalists, most));
        if (entrants.size() < 2) continue;
        take_times(*contest, "among its neighbours", race.time_in_network(contest->steps, entrants, rounds), race);
      }
    }
  }

  void take_times(Contest& contest, std::string_view how, const std::vector<double>& times, Race& race) {
    std::string line = format("{} {} {}, us {}:", contest.steps[0]->nodes[0]->describe(), contest.kernel().family(),
                              to_string(contest.arguments.outputs[0].shape), how);
    for (std::size_t i = 0; i < times.size(); ++i)
      line += format(" {} {:.2f}", contest.candidates[i].variant.name, times[i]);
    options_.reporter.debug(line);
    options_.reporter.progress("timing kernels",
                               static_cast<double>(++timed_) / static_cast<double>(3 * contests_.size()));
    contest.rank(times);
    race.use(contest.steps, contest.candidates[0]);
  }

  void verify(StreamQueue& queue) {
    Verifier verifier(queue, options_.config);
    std::vector<std::string> lines;
    for (const Contest& contest : contests_) {
      // A kernel with one form is the same in every build, and the tests cover it.
      if (!contest.open || (contest.candidates.size() < 2 && !is_product(contest.steps[0]->nodes[0]->op))) continue;
      options_.reporter.progress(
          "checking kernels", static_cast<double>(&contest - contests_.data()) / static_cast<double>(contests_.size()));
      const auto checked =
          std::span(contest.candidates).first(level_ >= kCheckEveryCandidate ? contest.candidates.size() : 1);
      for (const std::string& fault :
           verifier.faults(contest.kernel(), checked, contest.baseline, shapes_[contest.shape])) {
        lines.push_back(format("{}, {}", contest.steps[0]->nodes[0]->describe(), fault));
      }
    }
    if (lines.empty()) return;
    fail("GPU kernels gave wrong answers on test data, which is a fault in Tensorkiln or in the GPU:\n  {}",
         join(lines, "\n  "));
  }

  Library& library_;
  const BackendOptions& options_;
  const ChoiceCache& cache_;
  const std::vector<Bindings>& shapes_;
  const int level_;
  std::vector<OpenHeats> heats_;  ///< By shape.
  std::vector<Contest> contests_;
  std::map<std::string, std::size_t> by_key_;
  std::vector<std::pair<TunableKernel*, std::vector<std::size_t>>> entries_;
  std::size_t timed_ = 0;
};

}  // namespace

bool choose_kernels(Library& library, const ChoiceCache& cache, std::span<Step* const> steps,
                    const std::vector<Bindings>& shapes, const std::function<Trial(const Bindings&)>& trial) {
  Tuner tuner(library, cache, steps, shapes);
  const bool races_routes = tuner.has_open_heats();
  tuner.run(trial);
  return races_routes;
}

}  // namespace kiln::cuda
