#include "backends/cpu/tuner.hpp"

#include <cctype>
#include <chrono>
#include <cmath>

#include "backends/cpu/denormals.hpp"
#include "backends/cpu/product_kernel.hpp"
#include "backends/cpu/winograd.hpp"
#include "support/files.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace kiln::cpu {
namespace {

constexpr Algorithm kAlgorithms[] = {Algorithm::kDirect, Algorithm::kWinograd2, Algorithm::kWinograd4};
/// Larger weights must buy this much time.
constexpr double kWorthwhile = 0.93;
/// With more, each has too little work to repay cutting its operands, and waits for cores that share their AMX unit.
constexpr int kMostSplittingThreads = 4;
/// A network with more weights than this finds them in main memory on every run.
constexpr std::size_t kCachedWeightBytes = std::size_t{16} << 20;

std::optional<Algorithm> cached_algorithm(const KernelCache& cache, const std::string& key) {
  const auto entry = cache.find(key);
  for (const Algorithm algorithm : kAlgorithms) {
    if (entry != cache.end() && entry->second == algorithm_name(algorithm)) return algorithm;
  }
  return std::nullopt;
}

/// One file for each kind of machine, with a line of "key=algorithm" for each layer.
class TimingCache {
 public:
  TimingCache(const Device& device, const BackendOptions& options) : reporter_(options.reporter) {
    folder_ = options.config.timing_cache.value_or(user_cache_folder());
    std::string machine = format("{}-{}-{}", processor_name(), device.set.name, device.pool.threads());
    std::replace_if(machine.begin(), machine.end(), [](unsigned char c) { return std::isalnum(c) == 0; }, '-');
    path_ = format("{}/cpu-{}.txt", folder_, machine);
    guarded([&] { read(); });
  }

  KernelCache entries;

  /// Keeps what other builds have added meanwhile.
  void save() {
    guarded([&] {
      read();
      std::string text;
      for (const auto& [key, value] : entries) text += format("{}={}\n", key, value);
      create_folders(folder_);
      write_file(path_, text);
    });
  }

 private:
  void guarded(const std::function<void()>& work) const {
    try {
      if (!folder_.empty()) work();
    } catch (const Error& error) {
      reporter_.warn(format("the timing cache is not in use: {}", error.what()));
    }
  }

  void read() {
    if (!is_file(path_)) return;
    const std::string text = InputFile(path_).head(SIZE_MAX);
    for (std::string_view rest = without_byte_order_mark(text); !rest.empty();) {
      const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
      rest.remove_prefix(std::min(rest.size(), line.size() + 1));
      const std::size_t split = line.find('=');
      if (split != std::string_view::npos)
        entries.emplace(trimmed(line.substr(0, split)), trimmed(line.substr(split + 1)));
    }
  }

  const Reporter& reporter_;
  std::string folder_, path_;
};

/// In cycles of one core: the multiplications or the weights' trip from memory, and the transforms.
double estimated_cycles(const Device& device, Algorithm algorithm, const Ints& in, const Ints& out, bool cold) {
  const Index tile = algorithm == Algorithm::kDirect ? 1 : algorithm == Algorithm::kWinograd2 ? 2 : 4;
  const auto points = static_cast<double>((tile + 2) * (tile + 2)), lanes = static_cast<double>(device.routines.lanes);
  const auto tiles = static_cast<double>(out[0] * ceil_div(out[1], tile) * ceil_div(out[2], tile));
  const double weights = points * static_cast<double>(in[3] * out[3]);
  const double transforms = tile == 1 ? 0 : 5 * points * tiles * static_cast<double>(in[3] + out[3]) / lanes;
  const double per_cycle = device.set.spare_adders ? (tile == 1 ? 19 : 15) : 1.8 * lanes;
  return std::max(tiles * weights / per_cycle, weights * (cold ? 0.85 : 0.3)) + transforms;
}

Algorithm cheapest(const std::function<double(Algorithm)>& cost) {
  Algorithm best = Algorithm::kDirect;
  for (const Algorithm algorithm : kAlgorithms) {
    if (cost(algorithm) < kWorthwhile * cost(best)) best = algorithm;
  }
  return best;
}

void evict([[maybe_unused]] std::span<const std::byte> memory) {
#if defined(__aarch64__)
  for (std::size_t at = 0; at < memory.size(); at += 64) asm volatile("dc civac, %0" : : "r"(memory.data() + at));
  asm volatile("dsb ish" : : : "memory");
#elif defined(__x86_64__)
  for (std::size_t at = 0; at < memory.size(); at += 64) __builtin_ia32_clflush(memory.data() + at);
  __builtin_ia32_mfence();
#endif
}

/// One algorithm on a layer's own weights, without its epilogue.
struct Candidate {
  Candidate(const std::shared_ptr<Device>& device, const Product& product, Algorithm algorithm, const Tensor& input,
            const Ints& out_shape, const Bindings& symbols)
      : kernel(device, product), output(DType::kFloat32, out_shape) {
    WeightArena arena;
    kernel.choose(algorithm);
    kernel.allow_shortcuts(symbols);
    kernel.pack(arena, [](const Tensor&) {});
    arguments = {.inputs = {dense_view(DType::kFloat32, input.shape())},
                 .outputs = {dense_view(DType::kFloat32, out_shape)}};
    runner = kernel.plan(arguments, symbols);
    workspace = map_pages(runner.workspace_bytes);
    arguments.inputs[0].data = input.data();
    arguments.outputs[0].data = output.data();
    arguments.workspace = workspace.get();
  }

  double time(bool cold) {
    if (cold) evict(kernel.packed());
    kernel.device().pool.run(2, [](Index, int) {});
    const auto start = std::chrono::steady_clock::now();
    const DenormalMode mode(true);
    runner.run(arguments);
    const double taken = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    seconds = std::min(seconds, taken);
    return taken;
  }

  bool matches(const Candidate& direct) const {
    const float *actual = output.as<float>(), *expected = direct.output.as<float>();
    double error = 0, size = 0;
    for (Index i = 0, count = output.size(); i < count; ++i) {
      error += double{actual[i] - expected[i]} * (actual[i] - expected[i]);
      size += double{expected[i]} * expected[i];
    }
    return std::sqrt(error) <= 2e-5 * std::sqrt(size);
  }

  ProductKernel kernel;
  Tensor output;
  Arguments arguments;
  Runner runner;
  std::shared_ptr<std::byte> workspace;
  double seconds = HUGE_VAL;
};

Algorithm fastest(const std::shared_ptr<Device>& device, Product product, Ints in, Ints out, const Bindings& symbols,
                  bool cold, int rounds) {
  // Past a few thousand pixels for each thread, more images tell nothing new.
  in[0] = out[0] = std::min(out[0], ceil_div(4096 * device->pool.threads(), out[1] * out[2]));
  product.epilogue = {};
  product.inputs.resize(1);
  product.rounds = false;
  const Tensor input(DType::kFloat32, in);
  std::uint32_t state = 1;
  for (float& value : std::span(input.as<float>(), static_cast<std::size_t>(input.size()))) {
    state = state * 1664525 + 1013904223;
    value = static_cast<float>(state >> 8) * 0x1p-23F - 1;
  }

  const auto estimate = [&](Algorithm algorithm) { return estimated_cycles(*device, algorithm, in, out, cold); };
  std::optional<Candidate> candidates[std::size(kAlgorithms)];
  for (const Algorithm algorithm : kAlgorithms) {
    if (algorithm != Algorithm::kDirect && estimate(algorithm) > 1.7 * estimate(cheapest(estimate))) continue;
    candidates[static_cast<int>(algorithm)].emplace(device, product, algorithm, input, out, symbols);
  }
  double spent = 0;
  for (int round = 0; round < rounds && (round < 2 || spent < 0.01 * rounds); ++round) {
    for (std::optional<Candidate>& candidate : candidates) spent += candidate ? candidate->time(cold) : 0;
  }
  for (std::optional<Candidate>& candidate : std::span(candidates).subspan(1)) {
    if (candidate && !candidate->matches(*candidates[0])) candidate.reset();
  }
  return cheapest([&](Algorithm algorithm) {
    const std::optional<Candidate>& candidate = candidates[static_cast<int>(algorithm)];
    return candidate ? candidate->seconds : HUGE_VAL;
  });
}

}  // namespace

void choose_algorithms(const std::shared_ptr<Device>& device, std::span<Step* const> steps, const Bindings& symbols,
                       const BackendOptions& options) {
  std::size_t weight_bytes = 0;
  for (const Step* step : steps) weight_bytes += step->kernel->weight_bytes();
  const bool cold = weight_bytes > kCachedWeightBytes;
  const int level = options.config.optimization_level;
  KernelCache unsaved;
  KernelCache& choices = options.cache != nullptr ? *options.cache : unsaved;
  if (!options.loading && device->set.amx && device->pool.threads() <= kMostSplittingThreads)
    choices["floats"] = "split";
  device->may_split = device->set.amx && choices.contains("floats");
  std::optional<TimingCache> timings;
  bool has_timed = false;

  for (std::size_t i = 0; i < steps.size(); ++i) {
    auto* kernel = dynamic_cast<ProductKernel*>(steps[i]->kernel.get());
    if (kernel == nullptr || !suits_winograd(kernel->product(), steps[i]->outputs[0], device->routines.lanes)) continue;
    if (kernel->product().rounds && device->set.amx) continue;  // No float algorithm comes near.
    const Ints in = evaluate(steps[i]->inputs[0].shape, symbols), out = evaluate(steps[i]->outputs[0].shape, symbols);
    if (element_count(in) == 0 || element_count(out) == 0) continue;
    const std::string key = format("conv3x3 {} {} {}", to_string(in), to_string(out), cold ? "cold" : "warm");
    std::optional<Algorithm> choice = cached_algorithm(choices, key);
    if (!choice && level == 0 && !options.loading) choice = Algorithm::kDirect;
    if (!choice && level < 2) {
      choice = cheapest([&](Algorithm algorithm) { return estimated_cycles(*device, algorithm, in, out, cold); });
    }
    if (!choice) {
      if (!timings) timings.emplace(*device, options);
      choice = cached_algorithm(timings->entries, key);
    }
    if (!choice) {
      options.reporter.progress("timing kernels", static_cast<double>(i) / static_cast<double>(steps.size()));
      choice = fastest(device, kernel->product(), in, out, symbols, cold, level * level);
      timings->entries[key] = algorithm_name(*choice);
      has_timed = true;
    }
    if (!options.loading) choices[key] = algorithm_name(*choice);
    kernel->choose(*choice);
  }
  if (has_timed) timings->save();

  if (!options.loading && level == 0) choices["products"] = "plain";
  for (const Step* step : steps) {
    auto* kernel = dynamic_cast<CpuKernel*>(step->kernel.get());
    if (kernel != nullptr && !choices.contains("products")) kernel->allow_shortcuts(symbols);
  }
}

}  // namespace kiln::cpu
