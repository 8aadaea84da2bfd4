#include "backends/cuda/tune/verifier.hpp"

#include <algorithm>
#include <cmath>

#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

constexpr std::int64_t kPeriod = 10007;  // A prime, so that no stride meets the same elements again.
constexpr std::int64_t kSamples = 200;
constexpr std::int64_t kAlignedElements = 256;

std::uint64_t next_random(std::uint64_t& state) {
  state = state * 6364136223846793005ULL + 1442695040888963407ULL;
  return state >> 33;
}

// Where a view's first element goes in a buffer of its own, and that buffer's size; both in elements.
struct Placement {
  std::int64_t first = 0, size = 1;
};

Placement place(const TensorView& view, std::size_t index) {
  Placement placement;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    const std::int64_t reach = std::max<std::int64_t>(view.shape[axis] - 1, 0) * view.strides[axis];
    (reach < 0 ? placement.first : placement.size) += std::abs(reach);
  }
  // Inputs of one type share a buffer, and must not be equal.
  placement.first = round_up(placement.first, kAlignedElements) + static_cast<std::int64_t>(index) * kAlignedElements;
  placement.size += placement.first;
  return placement;
}

// Each coordinate is the first or the last of its axis as often as it is anything else.
Ints sample_indices(const Ints& shape) {
  Ints indices = {0, element_count(shape) - 1};
  std::uint64_t state = 1;
  while (static_cast<std::int64_t>(indices.size()) < kSamples) {
    std::int64_t index = 0;
    for (const std::int64_t size : shape) {
      const auto kind = next_random(state) % 4;
      index = index * size + (kind == 0   ? 0
                              : kind == 1 ? size - 1
                                          : static_cast<std::int64_t>(next_random(state)) % size);
    }
    indices.push_back(index);
  }
  return indices;
}

// Empty if they agree. An epilogue with a step or a pole in it may throw out an element or two.
std::string disagreement(const std::vector<double>& got, const std::vector<double>& want, const Ints& indices,
                         DType dtype) {
  double squares = 0;
  for (const double value : want) squares += std::isfinite(value) ? value * value : 0;
  const double typical = std::sqrt(squares / static_cast<double>(want.size()));
  std::vector<std::int64_t> wrong;
  std::string first;
  for (std::size_t i = 0; i < want.size(); ++i) {
    const double allowed = is_float(dtype) ? 0.02 * (std::abs(want[i]) + typical) : 1;
    if (got[i] == want[i] || std::abs(got[i] - want[i]) <= allowed || !std::isfinite(want[i])) continue;
    if (wrong.empty()) first = format("element {} is {} and should be {}", indices[i], got[i], want[i]);
    if (std::find(wrong.begin(), wrong.end(), indices[i]) == wrong.end()) wrong.push_back(indices[i]);
  }
  return wrong.size() > 2 ? format("{}, and {} more differ", first, wrong.size() - 1) : "";
}

}  // namespace

void Verifier::fill(std::byte* memory, std::size_t bytes, const Tensor& period) {
  const Memory device = Memory::cuda(queue_.gpu().ordinal());
  queue_.copy(memory, device, period.data(), Memory::host(), std::min(bytes, period.bytes()));
  for (std::size_t done = period.bytes(); done < bytes; done *= 2) {
    queue_.copy(memory + done, device, memory, device, std::min(done, bytes - done));
  }
}

std::byte* Verifier::random_elements(DType dtype, std::size_t bytes) {
  Pattern& pattern = patterns_[dtype];
  if (pattern.values.empty()) {
    std::uint64_t state = 2;
    for (std::int64_t i = 0; i < kPeriod; ++i) {
      const auto byte = static_cast<double>(next_random(state) % 256);
      pattern.values.push_back(is_float(dtype) ? (byte - 127.5) / 128 : is_signed(dtype) ? byte - 128 : byte);
    }
    pattern.period = Tensor::from_doubles(dtype, {kPeriod}, pattern.values);
    pattern.values = pattern.period.to_doubles();
  }
  if (bytes > pattern.bytes) {
    pattern.memory.reset();
    pattern.memory = queue_.gpu().allocate(pattern.bytes = bytes);
    fill(static_cast<std::byte*>(pattern.memory.get()), bytes, pattern.period);
  }
  return static_cast<std::byte*>(pattern.memory.get());
}

std::vector<std::string> Verifier::faults(const TunableKernel& kernel, std::span<const TunableKernel::Choice> choices,
                                          const TunableKernel::Choice& baseline, Arguments arguments,
                                          const Bindings& symbols) {
  const Gpu& gpu = queue_.gpu();
  Ints firsts;
  for (int pass = 0; pass < 2; ++pass) {  // A later input may move the buffer of an earlier one.
    firsts.clear();
    for (TensorView& view : arguments.inputs) {
      const auto [first, size] = place(view, firsts.size());
      view.data = random_elements(view.dtype, size * size_of(view.dtype)) + first * size_of(view.dtype);
      firsts.push_back(first);
    }
  }
  std::vector<Resource> outputs;
  for (TensorView& view : arguments.outputs) {
    view.data = outputs.emplace_back(gpu.allocate(place(view, 0).size * size_of(view.dtype))).get();
  }
  const TensorView& output = arguments.outputs[0];
  const std::size_t element = size_of(output.dtype);
  const Ints indices = sample_indices(output.shape);
  const Tensor poison = Tensor::from_ints(DType::kUInt8, {1 << 16}, {0x7f});
  const Resource samples = gpu.allocate(indices.size() * element);
  const Memory device = Memory::cuda(gpu.ordinal());

  const auto run = [&](const TunableKernel::Choice& choice) {
    const auto launch = kernel.bind_choice(choice, arguments, symbols);
    const Resource workspace = launch->workspace_bytes() ? gpu.allocate(launch->workspace_bytes()) : nullptr;
    arguments.workspace = workspace.get();
    fill(output.as<std::byte>(), place(output, 0).size * element, poison);
    launch->run(arguments, queue_);
    for (std::size_t i = 0; i < indices.size(); ++i) {
      queue_.copy(static_cast<std::byte*>(samples.get()) + i * element, device,
                  output.as<std::byte>() + offset_of(indices[i], output.shape, output.strides) * element, device,
                  element);
    }
    const Tensor got(output.dtype, {static_cast<std::int64_t>(indices.size())});
    queue_.copy(got.data(), Memory::host(), samples.get(), device, got.bytes());
    return got.to_doubles();
  };
  const auto read = [&](std::size_t input, std::int64_t offset) {
    return patterns_[arguments.inputs[input].dtype].values[(firsts[input] + offset) % kPeriod];
  };
  std::vector<double> want = kernel.expected(arguments, symbols, read, indices);
  if (want.empty()) want = run(baseline);
  std::vector<std::string> found;
  for (const TunableKernel::Choice& choice : choices) {
    const std::string fault = disagreement(run(choice), want, indices, output.dtype);
    if (!fault.empty()) found.push_back(format("{} {}: {}", kernel.family(), choice.variant, fault));
  }
  return found;
}

}  // namespace kiln::cuda
