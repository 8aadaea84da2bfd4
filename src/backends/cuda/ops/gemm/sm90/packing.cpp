#include "backends/cuda/ops/gemm/sm90/packing.hpp"

#include <algorithm>
#include <cstring>

#include "backends/cuda/ops/gemm/sm90/parameters.cuh"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

// A tile that overhangs the last column still loads its whole share of the table.
constexpr int kTableOverhang = 256;

// The channel whose sums the tensor cores put in accumulator column `column`.
int channel_of(int column, int group) {
  return first_channel(column / 32, column % 8 / 2, group) + column % 32 / 8 * 2 + column % 2;
}

template <class T>
void copy_columns(const Tensor& matrix, std::int64_t first, std::int64_t count, std::byte* rows,
                  std::size_t row_bytes) {
  const std::int64_t width = matrix.shape().back(), height = matrix.size() / width;
  constexpr std::int64_t kBand = 32;  // Rows that stay in L1 while each column crosses them.
  for (std::int64_t top = 0; top < height; top += kBand) {
    const std::int64_t bottom = std::min(height, top + kBand);
    for (std::int64_t j = 0; j < count; ++j) {
      T* to = reinterpret_cast<T*>(rows + j * row_bytes);
      const T* from = matrix.as<T>() + first + j;
      for (std::int64_t k = top; k < bottom; ++k) to[k] = from[k * width];
    }
  }
}

// Writes the term's part of the K rows of `count` channels from `first`. Whatever it skips stays zero.
void fill_rows(const Plan& plan, const Term& term, std::int64_t first, std::int64_t count, std::byte* rows,
               std::size_t row_bytes) {
  const std::int64_t size = plan.element_bytes();
  if (term.weights_transposed) {
    const auto copy = size == 1   ? copy_columns<std::uint8_t>
                      : size == 2 ? copy_columns<std::uint16_t>
                                  : copy_columns<float>;
    return copy(*term.weights, first, count, rows, row_bytes);
  }
  const auto& [y, x] = term.axes;
  const auto [by_y, by_x, by_channel] = term.packed_strides;
  const std::int64_t inputs = term.channels() / term.groups, outputs = plan.channels() / term.groups;
  const std::int64_t tap_bytes = plan.chunks(term) * plan.problem.step_bytes;
  const std::int64_t tap_pitch = term.weights->shape().back() * size;
  const std::byte* from = term.weights->as<std::byte>() + first * term.taps() * tap_pitch + term.first_weight * size;
  for (std::int64_t j = 0; j < count; ++j) {
    const std::int64_t in_group = (first + j) / outputs % term.merged_groups * inputs;
    for (std::int64_t line = 0; line < term.z.taps * y.taps; ++line) {
      const std::int64_t r = line % y.taps, folded_line = line / y.taps * y.folded_taps() + r / y.fold;
      for (std::int64_t s = 0; s < x.taps; ++s, from += tap_pitch) {
        const std::int64_t tap = folded_line * term.taps_x() + (term.merges_columns ? 0 : s / x.fold);
        const std::int64_t channel = (term.merges_columns ? s / x.fold * term.packed_channels : 0) + r % y.fold * by_y +
                                     s % x.fold * by_x + in_group;
        std::byte* to = rows + j * row_bytes + tap * tap_bytes + channel * size;
        const std::int64_t run = by_channel == 1 ? inputs : 1;
        for (std::int64_t c = 0; c < inputs; c += run)
          std::memcpy(to + c * by_channel * size, from + c * size, run * size);
      }
    }
  }
}

// Tensor cores would drop the low 13 bits, which is a bias; rounding first is not.
void round_to_tf32(std::span<std::uint32_t> words) {
  for (std::uint32_t& bits : words) {
    if ((bits & 0x7fffffff) < 0x7f7ff000) bits = (bits + 0x1000) & ~0x1fffU;
  }
}

void pack_table(const Plan& plan, std::uint32_t* table) {
  const Problem& problem = plan.problem;
  for (const EpilogueInput& input : plan.epilogue_inputs) {
    if (input.kind != EpilogueInput::kConstant) continue;
    const std::vector<std::uint32_t> words = constant_words(*input.values);
    for (int i = 0; i < problem.columns; ++i) {
      const int piece = i / 32, half = i / 16 % 2, quarter = i / 4 % 4;
      const int channel = first_channel(piece, quarter, problem.group) + 4 * half + i % 4;
      if (channel < plan.channels())
        table[(i / 16 * problem.constants + input.slot) * 16 + i % 16] = words[channel % words.size()];
    }
  }
}

}  // namespace

std::size_t table_offset(const Problem& problem) {
  return problem.batched ? 0 : static_cast<std::size_t>(problem.steps) * problem.columns * problem.step_bytes;
}

std::int64_t packed_bytes(const Problem& problem) {
  return static_cast<std::int64_t>(table_offset(problem)) +
         std::int64_t{problem.columns + kTableOverhang} * problem.constants * 4;
}

std::vector<std::uint32_t> constant_words(const Tensor& values) {
  const Tensor wide = values.cast(is_float(values.dtype()) ? DType::kFloat32 : DType::kInt32);
  std::vector<std::uint32_t> words(wide.size());
  std::memcpy(words.data(), wide.data(), wide.bytes());
  return words;
}

// Its column undoes `channel_of`.
std::string chunk_offset_source(const Problem& problem) {
  return format(R"(static DEV u64 chunk_offset(u32 n, u32 chunk) {{
  constexpr u32 kGroup = {}, kColumns = {}, kChunks = {};
  const u32 quarter = n % kGroup / (kGroup / 4), rest = n % (kGroup / 4);
  const u32 column = n / kGroup * kGroup + rest / 8 * 32 + rest % 8 / 2 * 8 + quarter * 2 + rest % 2;
  const u32 swizzle = kChunks == 8 ? column % 8 : column / 2 % 4;
  return u64((chunk / kChunks * kColumns + column) * kChunks + (chunk % kChunks ^ swizzle)) * 16;
}}
)",
                problem.group, problem.columns, problem.step_bytes / 16);
}

Tensor pack_weights(const Plan& plan) {
  const Problem& problem = plan.problem;
  const std::size_t step_bytes = problem.step_bytes, row_bytes = problem.steps * step_bytes;
  Tensor packed(DType::kUInt8, {packed_bytes(problem)});
  std::vector<std::uint32_t> scratch(problem.group * row_bytes / 4);
  auto* rows = reinterpret_cast<std::byte*>(scratch.data());
  for (int first = 0; first < problem.columns && !problem.batched; first += problem.group) {
    std::fill(scratch.begin(), scratch.end(), 0);
    std::size_t at = 0;
    for (const Term& term : plan.terms) {
      fill_rows(plan, term, first, std::min<std::int64_t>(problem.group, plan.channels() - first), rows + at,
                row_bytes);
      at += plan.steps(term) * step_bytes;
    }
    if (plan.weight_type == DType::kFloat32) round_to_tf32(scratch);
    for (int column = first; column < first + problem.group; ++column) {
      const std::byte* from = rows + (channel_of(column, problem.group) - first) * row_bytes;
      const std::size_t swizzle = 16 * (step_bytes == 128 ? column % 8 : column / 2 % 4);
      std::byte* to = packed.as<std::byte>() + column * step_bytes;
      for (int step = 0; step < problem.steps; ++step, from += step_bytes, to += problem.columns * step_bytes) {
        for (std::size_t byte = 0; byte < step_bytes; byte += 16) std::memcpy(to + (byte ^ swizzle), from + byte, 16);
      }
    }
  }
  std::byte* table = packed.as<std::byte>() + table_offset(problem);
  std::memset(table, 0, packed.bytes() - table_offset(problem));
  pack_table(plan, reinterpret_cast<std::uint32_t*>(table));
  return packed;
}

}  // namespace kiln::cuda::hopper
