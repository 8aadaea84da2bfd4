#include "backends/cuda/ops/gemm/sm90/binding.hpp"

#include <algorithm>
#include <limits>

#include "backends/cuda/ops/gemm/sm90/packing.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

MapLayout operand_map(const Plan& plan, std::span<const std::int64_t> shape, std::span<const std::int64_t> strides,
                      int rows) {
  constexpr int kRoundedToTf32 = 11;
  MapLayout map(plan.element_bytes(), shape, strides);
  if (plan.input_type == DType::kFloat32) map.type = kRoundedToTf32;
  map.swizzle_bytes = plan.problem.step_bytes;
  map.box[0] = map.swizzle_bytes / plan.element_bytes();
  map.box[1] = rows;
  return map;
}

/// The fewest equal bands of columns whose weights each stay in the L2 cache, beside the rows that stream through.
int band_of(const Problem& problem, int tiles_across) {
  // Each band reads all the rows again, so none is narrower than what the GPU makes at once is tall.
  constexpr std::int64_t kCachedWeights = 10 << 20, kNarrowest = 8;
  const std::int64_t wanted = ceil_div(static_cast<std::int64_t>(table_offset(problem)), kCachedWeights);
  const std::int64_t bands = std::max<std::int64_t>(std::min(wanted, tiles_across / kNarrowest), 1);
  return static_cast<int>(ceil_div(tiles_across, bands));
}

}  // namespace

std::int64_t row_pitch(const TensorView& view) {
  for (std::size_t axis = view.shape.size() - 1; axis-- > 0;) {
    if (view.shape[axis] > 1) return view.strides[axis];
  }
  return view.shape.back();
}

Strided strided_over(const TensorView& view, const Ints& shape) {
  const Ints strides = broadcast_strides(view, shape);
  Strided result{};
  std::copy(strides.begin(), strides.end() - 1, result.strides);
  result.strides[kMaxRowAxes] = strides.back();
  return result;
}

int narrow_size(std::int64_t size) {
  if (size > std::numeric_limits<int>::max() - 1024) refuse("a layer with {} rows is too large for the GPU", size);
  return static_cast<int>(size);
}

GemmBinding::GemmBinding(const Layer& layer, const Tile& tile, bool reverse, const Arguments& shapes,
                         const TensorView& result, const Bindings& symbols)
    : plan_(layer.plan), tile_(tile) {
  const Ints& output = result.shape;
  const Problem problem = plan_.problem_at(output);
  p_.weights = static_cast<const char*>(layer.weights->memory.get());
  p_.table = p_.weights + table_offset(problem);
  p_.rows = narrow_size(problem.batches * problem.rows);
  p_.channels = narrow_size(plan_.channels());
  p_.packed_columns = problem.columns;
  p_.tiles = narrow_size(tile.count(problem));
  p_.tiles_across = narrow_size(ceil_div(problem.columns, tile.columns));
  p_.steps = problem.steps;
  p_.first_term_steps = plan_.steps(plan_.terms[0]);
  p_.depth = narrow_size(output.size() == 5 ? output[1] : 1);
  p_.height = narrow_size(output.size() >= 4 ? output.end()[-3] : 1);
  p_.width = narrow_size(output[output.size() - 2]);
  p_.group_outputs = problem.group_outputs;
  p_.group_inputs = problem.group_outputs ? narrow_size(plan_.terms[0].tap_channels()) : 0;
  p_.stages = tile.stages;
  p_.weight_slots = tile.weight_slots(problem);
  p_.band = band_of(problem, p_.tiles_across);
  p_.token_rows = narrow_size(plan_.token_rows);
  p_.output_buffers = tile.output_buffers;
  p_.keeps_weights = tile.keeps_weights;
  p_.reverse = reverse;
  std::copy(layer.scalars.begin(), layer.scalars.end(), p_.scalars);
  if (problem.batched) {
    bind_batch_operand(0, shapes.inputs[0], plan_.terms[0].input_transposed, tile.rows());
    bind_batch_operand(1, shapes.inputs[1], plan_.terms[0].weights_transposed, tile.columns);
  } else {
    for (std::size_t i = 0; i < plan_.terms.size(); ++i) bind_term(i, shapes, symbols);
  }
  bind_epilogue(problem, shapes, result);
}

ProductParameters& GemmBinding::at(const Arguments& arguments, void* output) {
  p_.fault_sink = {arguments.fault_word, arguments.fault_tag};
  p_.skipped_rows = reinterpret_cast<const long long*>(arguments.skipped_rows);
  for (std::size_t i = 0; i < plan_.terms.size(); ++i) {
    const Term& term = plan_.terms[i];
    void* data = term.repack.empty() ? arguments.inputs[term.first_input].data : arguments.workspace;
    if (data) inputs_[i].encode(p_.input_maps[i], data);
  }
  if (plan_.problem.batched) inputs_[1].encode(p_.input_maps[1], arguments.inputs[1].data);
  for (const EpilogueInput& input : plan_.epilogue_inputs) {
    if (input.kind == EpilogueInput::kStrided) p_.strided[input.slot].data = arguments.inputs[input.step_input].data;
    if (input.kind != EpilogueInput::kResidual) continue;
    p_.residual = arguments.inputs[input.step_input].as<char>();
    if (tile_.staged) residual_.encode(p_.residual_map, arguments.inputs[input.step_input].data);
  }
  p_.output = static_cast<char*>(output);
  if (tile_.staged && p_.output) output_.encode(p_.output_map, p_.output);
  return p_;
}

void GemmBinding::bind_batch_operand(std::size_t side, TensorView view, bool transposed, int rows) {
  if (transposed) {
    std::swap(view.shape[2], view.shape[3]);
    std::swap(view.strides[2], view.strides[3]);
  }
  inputs_[side] = operand_map(plan_, view.shape, view.strides, transposed ? 64 : rows);
  for (const int axis : {0, 1}) p_.batch_steps[side][axis] = view.shape[axis] > 1;
}

void GemmBinding::bind_term(std::size_t index, const Arguments& shapes, const Bindings& symbols) {
  const Term& term = plan_.terms[index];
  const bool repacked = !term.repack.empty();
  Ints shape = evaluate(term.input_shape, symbols), strides = shapes.inputs[term.first_input].strides;
  if (repacked) {
    shape = evaluate(packed_shape(term, plan_.output.shape), symbols);
    strides = dense_strides(shape);
  }
  if (term.merges_columns) {
    shape.end()[-2] -= term.axes[1].folded_taps() - 1;
    shape.back() *= term.axes[1].folded_taps();
  }
  const std::size_t skipped = term.is_matrix ? 2 : 0;
  MapLayout& map = inputs_[index];
  map = operand_map(plan_, std::span(shape).subspan(skipped), std::span(strides).subspan(skipped), tile_.rows());
  map.im2col = !term.is_matrix && !tile_.patches;
  if (tile_.patches) {
    map.box[1] = kPatchWidth + plan_.problem.filter.reach_x;
    map.box[2] = tile_.rows() / kPatchWidth + plan_.problem.filter.reach_y;
  }
  for (int i = 0; i < 2 && !term.is_matrix; ++i) {
    const Axis& axis = term.axes[1 - i];
    const std::int64_t reach = ((i == 0 ? term.taps_x() : axis.folded_taps()) - 1) * axis.dilation;
    map.lower[i] = narrow_size(repacked ? 0 : -axis.pad_begin.evaluate(symbols));
    map.upper[i] = narrow_size((repacked ? 0 : axis.pad_end.evaluate(symbols)) - reach);
    map.steps[i + 1] = axis.stride / axis.fold;
  }
  const Axis& z = term.z;
  if (term.is_volume()) {
    map.lower[2] = narrow_size(-z.pad_begin.evaluate(symbols));
    map.upper[2] = narrow_size(z.pad_end.evaluate(symbols) - (z.taps - 1) * z.dilation);
    map.steps[3] = z.stride;
  }
  p_.walks[index] = {!term.is_matrix,
                     plan_.chunks(term),
                     narrow_size(term.taps_x()),
                     narrow_size(map.steps[1]),
                     narrow_size(map.steps[2]),
                     narrow_size(term.axes[1].dilation),
                     narrow_size(term.axes[0].dilation),
                     -map.lower[0],
                     -map.lower[1],
                     narrow_size(term.axes[0].folded_taps()),
                     narrow_size(z.stride),
                     narrow_size(z.dilation),
                     -map.lower[2]};
}

void GemmBinding::bind_epilogue(const Problem& problem, const Arguments& shapes, const TensorView& result) {
  const auto describe = [&](const TensorView& view, MapLayout& map, long long& pitch) {
    pitch = row_pitch(view) * problem.out_bytes;
    const std::int64_t pixel = row_pitch(view), line = problem.width * pixel;
    map = tile_.patches ? MapLayout(problem.out_bytes, result.shape, Ints{problem.height * line, line, pixel, 1})
                        : MapLayout(problem.out_bytes, Ints{problem.rows, plan_.channels()}, Ints{pixel, 1});
    map.swizzle_bytes = tile_.box_bytes(problem) >= 64 ? tile_.box_bytes(problem) : 0;
    map.box[0] = tile_.box_bytes(problem) / problem.out_bytes;
    map.box[1] = tile_.patches ? kPatchWidth : tile_.rows();
    map.box[2] = tile_.rows() / map.box[1];
  };
  const Ints& output = result.shape;
  describe(result, output_, p_.output_pitch);
  for (const EpilogueInput& input : plan_.epilogue_inputs) {
    if (input.kind == EpilogueInput::kResidual) describe(shapes.inputs[input.step_input], residual_, p_.residual_pitch);
    if (input.kind != EpilogueInput::kStrided) continue;
    p_.strided[input.slot] = strided_over(shapes.inputs[input.step_input], output);
    std::copy(output.begin(), output.end() - 1, p_.row_sizes);
  }
}

}  // namespace kiln::cuda::hopper
