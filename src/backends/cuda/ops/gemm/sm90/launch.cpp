#include "backends/cuda/ops/gemm/sm90/launch.hpp"

#include <algorithm>
#include <limits>

#include "backends/cuda/driver/driver.hpp"
#include "backends/cuda/ops/gemm/sm90/packing.hpp"
#include "backends/cuda/ops/gemm/sm90/parameters.cuh"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

// All of a tensor map but its address. Axes go from the channels outwards.
struct MapLayout {
  int type = 0, swizzle_bytes = 0;
  bool im2col = false;
  unsigned rank = 2, box[4] = {1, 1, 1, 1}, steps[4] = {1, 1, 1, 1};
  std::uint64_t sizes[4] = {}, pitches[3] = {};
  int lower[2] = {}, upper[2] = {};  ///< For im2col: how far the filter's first tap goes beyond each edge.

  MapLayout() = default;
  MapLayout(int element_bytes, std::span<const std::int64_t> shape, std::span<const std::int64_t> strides)
      : type(element_bytes / 2), rank(shape.size()) {
    std::uint64_t span = shape.back() * element_bytes;
    for (unsigned i = 0; i < rank; ++i) {
      sizes[i] = shape[rank - 1 - i];
      if (i == 0) continue;
      pitches[i - 1] = sizes[i] > 1 ? strides[rank - 1 - i] * element_bytes : round_up(span, 16);
      span = pitches[i - 1] * sizes[i];
    }
  }

  void encode(TensorMap& map, void* data) const {
    constexpr int kPromoteTo128Bytes = 2;
    const int swizzle = swizzle_bytes == 128 ? 3 : swizzle_bytes == 64 ? 2 : 0;
    check(!im2col ? driver().encode_tiled_map(&map, type, rank, data, sizes, pitches, box, steps, 0, swizzle,
                                              kPromoteTo128Bytes, 0)
                  : driver().encode_im2col_map(&map, type, rank, data, sizes, pitches, lower, upper, box[0], box[1],
                                               steps, 0, swizzle, kPromoteTo128Bytes, 0),
          "describe a tensor for bulk copies");
  }
};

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

// The distance between the rows of a view that can be seen as a matrix.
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

class ProductLaunch final : public Launch {
 public:
  ProductLaunch(std::shared_ptr<const Layer> layer, const Tile& tile, std::vector<Function> functions,
                const Arguments& shapes, const Bindings& symbols)
      : layer_(std::move(layer)), plan_(layer_->plan), tile_(tile), functions_(std::move(functions)) {
    const Problem problem = layer_->problem_at(shapes);
    if (shapes.outputs[0].size() == 0) return;
    const Ints& output = shapes.outputs[0].shape;
    p_.weights = static_cast<const char*>(layer_->weights->memory.get());
    p_.table = p_.weights + table_offset(problem);
    p_.rows = narrow_size(problem.batches * problem.rows);
    p_.channels = narrow_size(plan_.channels());
    p_.packed_columns = problem.columns;
    p_.tiles = narrow_size(tile.count(problem));
    p_.tiles_across = narrow_size(ceil_div(problem.columns, tile.columns));
    p_.steps = problem.steps;
    p_.first_term_steps = plan_.steps(plan_.terms[0]);
    p_.height = narrow_size(output.size() == 4 ? output[1] : 1);
    p_.width = narrow_size(output[output.size() - 2]);
    p_.group_outputs = problem.group_outputs;
    p_.group_inputs = problem.group_outputs ? narrow_size(plan_.terms[0].tap_channels()) : 0;
    p_.stages = tile.stages;
    p_.output_buffers = tile.output_buffers;
    p_.keeps_weights = tile.keeps_weights;
    p_.reverse = layer_->reverse;
    std::copy(layer_->scalars.begin(), layer_->scalars.end(), p_.scalars);
    if (problem.batched) {
      bind_batch_operand(0, shapes.inputs[0], plan_.terms[0].input_transposed, tile.rows());
      bind_batch_operand(1, shapes.inputs[1], plan_.terms[0].weights_transposed, tile.columns);
    } else {
      for (std::size_t i = 0; i < plan_.terms.size(); ++i) bind_term(i, shapes, symbols);
    }
    bind_epilogue(problem, shapes);
    shape_ = {{static_cast<unsigned>(narrow_size(tile.blocks(problem, layer_->device))), 1, 1},
              {static_cast<unsigned>(tile.threads()), 1, 1},
              static_cast<unsigned>(tile.shared_bytes(problem)),
              static_cast<unsigned>(tile.split)};
  }

  std::size_t workspace_bytes() const override { return std::size_t{repack_.chunks} * 16; }

  void run(const Arguments& arguments, Queue& queue) override {
    p_.fault_sink = repack_.fault_sink = {arguments.fault_word, arguments.fault_tag};
    for (std::size_t i = 0; i < plan_.terms.size(); ++i) {
      void* data = repack_.chunks ? arguments.workspace : arguments.inputs[plan_.terms[i].first_input].data;
      inputs_[i].encode(p_.input_maps[i], data);
    }
    if (plan_.problem.batched) inputs_[1].encode(p_.input_maps[1], arguments.inputs[1].data);
    if (repack_.chunks) {
      for (std::size_t i = 0; i < plan_.terms[0].input_count; ++i) repack_.inputs[i].data = arguments.inputs[i].data;
      repack_.output = arguments.workspace;
      launch(queue, functions_[1], {{repack_blocks_, 1, 1}, {kRepackThreads, 1, 1}}, repack_);
    }
    for (const EpilogueInput& input : plan_.epilogue_inputs) {
      if (input.kind == EpilogueInput::kStrided) p_.strided[input.slot].data = arguments.inputs[input.step_input].data;
      if (input.kind != EpilogueInput::kResidual) continue;
      p_.residual = arguments.inputs[input.step_input].as<char>();
      if (tile_.staged) residual_.encode(p_.residual_map, arguments.inputs[input.step_input].data);
    }
    p_.output = arguments.outputs[0].as<char>();
    if (tile_.staged) output_.encode(p_.output_map, p_.output);
    launch(queue, functions_[0], shape_, p_);
  }

 private:
  // Describes the repack, and changes the input's shape and strides to those of its result as the product reads it.
  void bind_repack(const Term& term, const Arguments& shapes, const Bindings& symbols, Ints& shape, Ints& strides) {
    const Ints packed = evaluate(packed_shape(term, plan_.output.shape), symbols);
    for (std::size_t i = 0; i < term.input_count; ++i) repack_.inputs[i] = strided_over(shapes.inputs[i], shape);
    const std::int64_t pixel_chunks = term.packed_channels * plan_.element_bytes() / 16;
    repack_.chunks = narrow_size(packed[0] * packed[1] * packed[2] * pixel_chunks);
    const int pixels = staged_pixels(narrow_size(term.axes[1].fold), narrow_size(16 * pixel_chunks));
    repack_blocks_ = ceil_div(repack_.chunks, pixels ? pixels * pixel_chunks : kRepackThreads);
    repack_.packed_height = packed[1];
    repack_.packed_width = packed[2];
    repack_.height = shape[1];
    repack_.width = shape[2];
    repack_.pad_y = narrow_size(term.axes[0].pad_begin.evaluate(symbols));
    repack_.pad_x = narrow_size(term.axes[1].pad_begin.evaluate(symbols));
    repack_.pad_value = narrow_size(term.pad_value);
    shape = packed;
    strides = dense_strides(packed);
    if (!term.merges_columns) return;
    shape[2] -= term.axes[1].folded_taps() - 1;
    shape[3] *= term.axes[1].folded_taps();
  }

  void bind_batch_operand(std::size_t side, TensorView view, bool transposed, int rows) {
    if (transposed) {
      std::swap(view.shape[2], view.shape[3]);
      std::swap(view.strides[2], view.strides[3]);
    }
    inputs_[side] = operand_map(plan_, view.shape, view.strides, transposed ? 64 : rows);
    for (const int axis : {0, 1}) p_.batch_steps[side][axis] = view.shape[axis] > 1;
  }

  void bind_term(std::size_t index, const Arguments& shapes, const Bindings& symbols) {
    const Term& term = plan_.terms[index];
    const bool repacked = !term.repack.empty();
    Ints shape = evaluate(term.input_shape, symbols), strides = shapes.inputs[term.first_input].strides;
    if (repacked) bind_repack(term, shapes, symbols, shape, strides);
    const std::size_t skipped = term.is_matrix ? 2 : 0;
    MapLayout& map = inputs_[index];
    map = operand_map(plan_, std::span(shape).subspan(skipped), std::span(strides).subspan(skipped), tile_.rows());
    map.im2col = !term.is_matrix;
    for (int i = 0; i < 2 && !term.is_matrix; ++i) {
      const Axis& axis = term.axes[1 - i];
      const std::int64_t reach = ((i == 0 ? term.taps_x() : axis.folded_taps()) - 1) * axis.dilation;
      map.lower[i] = narrow_size(repacked ? 0 : -axis.pad_begin.evaluate(symbols));
      map.upper[i] = narrow_size((repacked ? 0 : axis.pad_end.evaluate(symbols)) - reach);
      map.steps[i + 1] = axis.stride / axis.fold;
    }
    p_.walks[index] = {!term.is_matrix,
                       plan_.chunks(term),
                       narrow_size(term.taps_x()),
                       narrow_size(map.steps[1]),
                       narrow_size(map.steps[2]),
                       narrow_size(term.axes[1].dilation),
                       narrow_size(term.axes[0].dilation),
                       -map.lower[0],
                       -map.lower[1]};
  }

  void bind_epilogue(const Problem& problem, const Arguments& shapes) {
    const auto describe = [&](const TensorView& view, MapLayout& map, long long& pitch) {
      pitch = row_pitch(view) * problem.out_bytes;
      map = {problem.out_bytes, Ints{problem.rows, plan_.channels()}, Ints{row_pitch(view), 1}};
      map.swizzle_bytes = tile_.box_bytes(problem) == 128 ? 128 : 0;
      map.box[0] = tile_.box_bytes(problem) / problem.out_bytes;
      map.box[1] = tile_.rows();
    };
    const Ints& output = shapes.outputs[0].shape;
    describe(shapes.outputs[0], output_, p_.output_pitch);
    for (const EpilogueInput& input : plan_.epilogue_inputs) {
      if (input.kind == EpilogueInput::kResidual)
        describe(shapes.inputs[input.step_input], residual_, p_.residual_pitch);
      if (input.kind != EpilogueInput::kStrided) continue;
      p_.strided[input.slot] = strided_over(shapes.inputs[input.step_input], output);
      std::copy(output.begin(), output.end() - 1, p_.row_sizes);
    }
  }

  ProductParameters p_{};
  RepackParameters repack_{};
  std::shared_ptr<const Layer> layer_;
  const Plan& plan_;
  Tile tile_;
  std::vector<Function> functions_;
  LaunchShape shape_;
  unsigned repack_blocks_ = 0;
  MapLayout inputs_[2], output_, residual_;
};

}  // namespace

Problem Layer::problem_at(const Arguments& shapes) const {
  Problem problem = plan.problem;
  problem.rows = shapes.outputs[0].size() / plan.channels();
  if (problem.batched && problem.rows > 0) {
    const Ints& output = shapes.outputs[0].shape;
    problem.batches = problem.rows / output[output.size() - 2];
    problem.rows = output[output.size() - 2];
  }
  return problem;
}

std::unique_ptr<Launch> make_launch(std::shared_ptr<const Layer> layer, const Tile& tile,
                                    std::vector<Function> functions, const Arguments& shapes, const Bindings& symbols) {
  return std::make_unique<ProductLaunch>(std::move(layer), tile, std::move(functions), shapes, symbols);
}

}  // namespace kiln::cuda::hopper
