#include "backends/cuda/tune/test_data.hpp"

#include <algorithm>

#include "backends/reference/excerpts.hpp"
#include "passes/match.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

constexpr std::int64_t kPeriod = 10007;  // A prime, so that no stride meets the same elements again.
constexpr std::int64_t kAlignedElements = 256;

/// Wide integers are mostly indices and lengths, for which 0 and 1 are valid.
Tensor random_period(DType dtype) {
  std::vector<double> values;
  for (std::uint64_t state = 2; std::ssize(values) < kPeriod;) {
    const std::uint64_t bits = next_random(state);
    const auto byte = static_cast<double>(bits % 256);
    values.push_back(is_float(dtype)  ? (byte - 127.5) / 128
                     : is_8bit(dtype) ? byte + lowest_of(dtype)
                                      : static_cast<double>(bits % 2));
  }
  return Tensor::from_doubles(dtype, {kPeriod}, values);
}

}  // namespace

std::uint64_t next_random(std::uint64_t& state) {
  state = state * 6364136223846793005ULL + 1442695040888963407ULL;
  return state >> 33;
}

Resource RandomMemory::filled(std::size_t bytes, const Tensor& period) const {
  const Memory device = Memory::cuda(queue_.gpu().ordinal());
  // A kernel may read to the end of a constant's last 16 bytes, as it may in a plan.
  Resource memory = queue_.gpu().allocate((bytes + 15) / 16 * 16);
  auto* start = static_cast<std::byte*>(memory.get());
  queue_.copy(start, device, period.data(), Memory::host(), std::min(bytes, period.bytes()));
  for (std::size_t done = period.bytes(); done < bytes; done *= 2) {
    queue_.copy(start + done, device, start, device, std::min(done, bytes - done));
  }
  return memory;
}

RandomMemory::Pattern RandomMemory::at_least(DType dtype, std::size_t bytes) {
  Pattern& pattern = patterns_[dtype];
  if (!pattern.memory) pattern.period = random_period(dtype);
  if (!pattern.memory || bytes > pattern.bytes) {
    pattern.memory.reset();
    pattern.memory = filled(pattern.bytes = bytes, pattern.period);
  }
  return pattern;
}

TestData::TestData(const Step& step, const Bindings& symbols, RandomMemory& memory) {
  for (const Operand& input : step.inputs) {
    const Value value = input.buffer;
    if (buffers_.contains(value)) continue;
    if (const Tensor* constant = value.constant()) {
      const Resource copy = memory.filled(constant->bytes(), *constant);
      buffers_[value] = {copy, copy.get()};
      continue;
    }
    // Inputs of one type share their memory, and must not be equal.
    const std::int64_t phase = std::ssize(buffers_) * kAlignedElements;
    const std::size_t size = size_of(value.dtype());
    const auto pattern = memory.at_least(value.dtype(), (phase + product(value.shape()).evaluate(symbols)) * size);
    buffers_[value] = {pattern.memory, static_cast<std::byte*>(pattern.memory.get()) + phase * size, pattern.period,
                       phase};
  }
}

std::optional<Tensor> TestData::elements(Value value, const Ints& offsets) const {
  if (value.constant()) return reference::take(*value.constant(), offsets);
  const auto found = buffers_.find(value);
  if (found == buffers_.end()) return std::nullopt;
  Ints wrapped = offsets;
  for (std::int64_t& offset : wrapped) offset = (offset + found->second.phase) % kPeriod;
  return reference::take(found->second.period, wrapped);
}

bool TestData::is_consistent() const {
  for (const auto& [buffer, data] : buffers_) {
    for (Value value = buffer; is_view(value.node().op);) {
      value = value.input(0);
      if (buffers_.contains(value)) return false;
    }
  }
  return true;
}

}  // namespace kiln::cuda
