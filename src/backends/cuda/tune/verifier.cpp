#include "backends/cuda/tune/verifier.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>
#include <utility>

#include "backends/cuda/tune/oracle.hpp"
#include "backends/reference/excerpts.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"
#include "support/parallel.hpp"

namespace kiln::cuda {
namespace {

/// A sample is a run of neighbours, which cost the Oracle little more than one of them.
constexpr std::int64_t kSampleLength = 8;
/// Where each reads much, as in a norm of a whole image, there are fewer.
struct Sampling {
  std::size_t samples;
  std::int64_t budget;
};
constexpr Sampling kSamplings[] = {{32, Oracle::kLargestBudget / 8}, {4, Oracle::kLargestBudget}};
constexpr std::int64_t kLargestWholeOutput = 8 << 20;
/// Of the elements that differ by more than rounding, the worst are put to the Oracle's slower question.
constexpr std::size_t kDoubts = 6;

// Each coordinate is the first or the last of its axis as often as it is anything else.
std::vector<Ints> sample_indices(Ints shape, std::size_t count) {
  if (element_count(shape) == 0) return {};
  if (shape.empty()) shape = {1};
  const std::int64_t length = std::min(shape.back(), kSampleLength);
  std::vector<Ints> samples(count, Ints(length));
  std::uint64_t state = 1;
  for (std::size_t sample = 0; sample < count; ++sample) {
    std::int64_t index = 0;
    for (const std::int64_t& size : shape) {
      const std::int64_t last = size - (&size == &shape.back() ? length : 1);
      const std::uint64_t kind = sample < 2 ? sample : next_random(state) % 4;
      const auto anywhere = static_cast<std::int64_t>(next_random(state)) % (last + 1);
      index = index * size + (kind == 0 ? 0 : kind == 1 ? last : anywhere);
    }
    std::iota(samples[sample].begin(), samples[sample].end(), index);
  }
  std::ranges::sort(samples);
  samples.erase(std::unique(samples.begin(), samples.end()), samples.end());
  return samples;
}

double root_mean_square(const std::vector<double>& values) {
  double squares = 0;
  for (const double value : values) squares += std::isfinite(value) ? value * value : 0;
  return std::sqrt(squares / static_cast<double>(values.size()));
}

/// One output of the step, with the elements that are checked.
struct CheckedOutput {
  const Operand& window;
  TensorView view;
  Resource memory = {};
  Ints indices = {};
  std::vector<double> wanted = {};
  std::optional<Tensor> first_whole = {};
};

class Check {
 public:
  Check(const TunableKernel& kernel, const Bindings& symbols, RandomMemory& memory, const Config& config)
      : kernel_(kernel),
        symbols_(symbols),
        memory_(memory),
        device_(Memory::cuda(memory.queue().gpu().ordinal())),
        data_(kernel.as_lowered, symbols, memory),
        oracle_(kernel.as_lowered, std::bind_front(&TestData::elements, &data_), symbols, config),
        arguments_(arguments_of(kernel.as_lowered, symbols, device_)) {
    const Step& step = kernel.as_lowered;
    for (std::size_t i = 0; i < step.inputs.size(); ++i) {
      place(arguments_.inputs[i], data_.address(step.inputs[i].buffer), arguments_.input_offsets[i]);
    }
    for (std::size_t i = 0; i < step.outputs.size(); ++i) outputs_.push_back({step.outputs[i], arguments_.outputs[i]});
  }

  void find_wanted(const Choice& baseline) {
    for (CheckedOutput& output : outputs_) {
      if (ask_oracle(output, kSamplings[0]) || ask_oracle(output, kSamplings[1])) continue;
      choose_samples(output, kSamplings[0]);
      run(baseline);
      output.wanted = fetch_samples(output);
    }
  }

  /// Empty if it is right.
  std::string fault_of(const Choice& choice, bool compares_whole) {
    run(choice);
    for (CheckedOutput& output : outputs_) {
      std::string fault = disagreement(output, fetch_samples(output), output.wanted, &output.indices);
      if (fault.empty() && compares_whole) fault = disagreement_with_first(output);
      if (!fault.empty()) return fault;
    }
    return {};
  }

 private:
  static void place(TensorView& view, void* buffer, std::int64_t offset) {
    view.data = static_cast<std::byte*>(buffer) + offset * static_cast<std::int64_t>(size_of(view.dtype));
  }

  std::vector<Ints> choose_samples(CheckedOutput& output, const Sampling& sampling) const {
    std::vector<Ints> samples = sample_indices(output.view.shape, sampling.samples);
    output.indices.clear();
    for (const Ints& sample : samples) output.indices.insert(output.indices.end(), sample.begin(), sample.end());
    return samples;
  }

  bool ask_oracle(CheckedOutput& output, const Sampling& sampling) const {
    const std::vector<Ints> samples = choose_samples(output, sampling);
    std::vector<std::optional<std::vector<double>>> answers(samples.size());
    std::atomic<bool> has_answers = data_.is_consistent();
    for_each_in_parallel(samples.size(), [&](std::size_t i) {
      if (has_answers && !(answers[i] = oracle_.expected(output.window, samples[i], sampling.budget)))
        has_answers = false;
    });
    if (!has_answers) return false;
    for (const auto& answer : answers) output.wanted.insert(output.wanted.end(), answer->begin(), answer->end());
    return true;
  }

  std::int64_t buffer_size(const CheckedOutput& output) const {
    return product(output.window.buffer.shape()).evaluate(symbols_);
  }

  void run(const Choice& choice) {
    const Tensor poison = Tensor::from_ints(DType::kUInt8, {1 << 16}, {0x7f});
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      CheckedOutput& output = outputs_[i];
      output.memory.reset();
      output.memory = memory_.filled(buffer_size(output) * size_of(output.view.dtype), poison);
      place(output.view, output.memory.get(), arguments_.output_offsets[i]);
      arguments_.outputs[i] = output.view;
    }
    StreamQueue& queue = memory_.queue();
    const auto launch = kernel_.bind_choice(choice, arguments_, symbols_);
    const Resource workspace = launch->workspace_bytes() ? queue.gpu().allocate(launch->workspace_bytes()) : nullptr;
    arguments_.workspace = workspace.get();
    launch->run(arguments_, queue);
    queue.synchronize();
  }

  Tensor download(const Resource& memory, DType dtype, std::int64_t count) const {
    Tensor tensor(dtype, {count});
    memory_.queue().copy(tensor.data(), Memory::host(), memory.get(), device_, tensor.bytes());
    return tensor;
  }

  std::vector<double> fetch_samples(const CheckedOutput& output) const {
    const TensorView& view = output.view;
    const auto size = static_cast<std::int64_t>(size_of(view.dtype));
    const Resource samples = memory_.queue().gpu().allocate(output.indices.size() * size);
    auto* next = static_cast<std::byte*>(samples.get());
    for (const std::int64_t offset : reference::offsets_in(view.shape, view.strides, 0, output.indices)) {
      memory_.queue().copy(std::exchange(next, next + size), device_, view.as<std::byte>() + offset * size, device_,
                           size);
    }
    return download(samples, view.dtype, std::ssize(output.indices)).to_doubles();
  }

  std::string disagreement_with_first(CheckedOutput& output) const {
    if (buffer_size(output) > kLargestWholeOutput) return {};
    const Tensor buffer = download(output.memory, output.view.dtype, buffer_size(output));
    TensorView view{nullptr, buffer.dtype(), output.view.shape, output.view.strides};
    place(view, buffer.data(), output.window.offset.evaluate(symbols_));
    const Tensor got = Tensor::copy_of(view);
    if (!output.first_whole) output.first_whole = got;
    if (same_contents(got, *output.first_whole)) return {};
    return disagreement(output, got.to_doubles(), output.first_whole->to_doubles(), nullptr);
  }

  /// The elements are those at `indices`, or else all.
  std::string disagreement(const CheckedOutput& output, const std::vector<double>& got,
                           const std::vector<double>& wanted, const Ints* indices) const {
    const double typical = root_mean_square(wanted);
    std::vector<std::pair<double, std::size_t>> doubts;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (oracle_.are_close(got[i], wanted[i], typical, output.view.dtype)) continue;
      doubts.emplace_back(std::isnan(got[i]) ? HUGE_VAL : std::abs(got[i] - wanted[i]), i);
    }
    std::ranges::sort(doubts, std::greater());
    for (const auto& [error, i] : std::span(doubts).first(std::min(doubts.size(), kDoubts))) {
      const std::int64_t index = indices ? (*indices)[i] : static_cast<std::int64_t>(i);
      if (oracle_.is_within_reach(got[i], output.window, index, typical)) continue;
      return format("element {} is {} and should be {}, and {} differ in all", index, got[i], wanted[i], doubts.size());
    }
    return {};
  }

  const TunableKernel& kernel_;
  const Bindings& symbols_;
  RandomMemory& memory_;
  Memory device_;
  TestData data_;
  Oracle oracle_;
  Arguments arguments_;
  std::vector<CheckedOutput> outputs_;
};

}  // namespace

std::vector<std::string> Verifier::faults(const TunableKernel& kernel, std::span<const Choice> choices,
                                          const Choice& baseline, const Bindings& symbols) {
  Check check(kernel, symbols, memory_, config_);
  check.find_wanted(baseline);
  std::vector<std::string> found;
  for (const Choice& choice : choices) {
    const std::string fault = check.fault_of(choice, choices.size() > 1);
    if (!fault.empty()) found.push_back(format("{} {}: {}", kernel.family(), choice.variant.name, fault));
  }
  return found;
}

}  // namespace kiln::cuda
