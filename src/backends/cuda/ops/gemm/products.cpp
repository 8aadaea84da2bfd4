// Any MatMul, Conv or ConvTranspose, as the operands and sizes that product_geometry.cuh asks for.
#include <algorithm>
#include <numeric>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/families.hpp"
#include "backends/cuda/ops/gemm/product_variants.hpp"
#include "ir/packed_weights.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

int elements_in_chunk(DType dtype) { return 16 / static_cast<int>(size_of(dtype)); }

/// As `contiguous_width`, but a vector never crosses the end of the last axis.
int row_width(const Operand& operand) {
  int width = width_dividing(operand.offset, width_dividing(operand.shape.back(), elements_in_chunk(operand.dtype())));
  if (operand.strides.back() != 1) return 1;
  for (std::size_t axis = 0; axis + 1 < operand.shape.size(); ++axis) {
    if (operand.shape[axis] != 1) width = width_dividing(operand.strides[axis], width);
  }
  return width;
}

/// `value` in place, unless a copy would be read in wider vectors and its rows are long enough to repay one.
Operand rows_of(Value value) {
  const Operand view = strided(value);
  return value.dim(-1).max() <= 4 || (view.has_dense_rows() && row_width(view) >= row_width(dense(value)))
             ? view
             : dense(value);
}

Operand with_last_axes_swapped(const Operand& operand) {
  Ints perm(operand.shape.size());
  std::iota(perm.begin(), perm.end(), 0);
  std::swap(perm[perm.size() - 1], perm[perm.size() - 2]);
  return operand.transposed(perm);
}

Shape leading_axes(const Shape& shape, std::ptrdiff_t dropped) { return {shape.begin(), shape.end() - dropped}; }

Shape with_matrix(Shape batch, const Shape& matrix) {
  batch.insert(batch.end(), matrix.end() - 2, matrix.end());
  return batch;
}

/// Defines `b` and kBWidth for a MatMul, and returns b as [..., N, K]. A constant is turned so that K is last.
Operand define_right_matrix(Generator& g, ProductSizes& sizes) {
  const Value value = g.node().inputs[1];
  const bool has_k_last = g.node().op.as<op::MatMul>()->transpose_b;
  const auto as_rows = [&](const Operand& b) { return has_k_last ? b : with_last_axes_swapped(b); };
  Operand b = as_rows(strided(value));
  const Tensor* constant = b.buffer.constant();
  if (constant != nullptr && b.strides.back() != 1 && is_static(b.shape) && is_static(b.strides) && b.offset == 0 &&
      product(b.shape) != 0) {
    const TensorView window{constant->data(), b.dtype(), static_sizes(b.shape), static_sizes(b.strides)};
    g.config().function("b()", g.weights(*constant, window, b.dtype()));
    b.strides = dense_strides(b.shape);
  } else {
    // Bytes that lie along N would be gathered one by one, so a copy that has K last is better.
    const auto along_n = [&] { return b.strides[b.strides.size() - 2] == 1; };
    if (b.strides.back() != 1 && (!along_n() || (has_k_last && is_quantized_type(b.dtype()))))
      b = as_rows(dense(value));
    sizes.b_along_n = b.strides.back() != 1 && along_n() && size_of(b.dtype()) > 1;
    g.config().function("b()", g.input(b));
  }
  g.config().constant("kBConstant", b.buffer.constant() != nullptr);
  g.config().constant("kBWidth", row_width(sizes.b_along_n ? with_last_axes_swapped(b) : b));
  return b;
}

/// Defines readers in place of `b`: for the tiles' loader, and for the narrower vectors of a product without tiles.
Operand define_packed_matrix(Generator& g, Value weights, int a_width) {
  const int width = row_width(whole(weights));
  g.name_reader("read_b", g.read(whole(weights), width));
  g.name_reader("read_b_narrow", g.read(whole(weights), std::min(width, a_width)));
  g.config().constant("kBConstant", true);
  g.config().constant("kBWidth", width);
  return whole(weights);
}

Operand define_matmul(Generator& g, ProductSizes& sizes) {
  const Shape& result = g.node().output().shape();
  const Shape batch = leading_axes(result, 2);
  Operand a = rows_of(g.node().inputs[0]);
  const Value packed = packed_weight_of(g.node());
  Operand b = packed ? define_packed_matrix(g, packed, row_width(a)) : define_right_matrix(g, sizes);
  const Operand all_a = broadcast_to(a, with_matrix(batch, a.shape));
  b = broadcast_to(b, with_matrix(batch, b.shape));
  const Shape b_batch = leading_axes(b.strides, 2);
  // Batches that share b are more rows of one product.
  const bool shared = std::all_of(b_batch.begin(), b_batch.end(), [](const Dim& stride) { return stride == 0; });
  sizes.batches = shared ? 1 : product(batch);
  sizes.m = shared ? product(leading_axes(result, 1)) : result[result.size() - 2];
  sizes.n = result.back();
  sizes.k = a.shape.back();
  g.config().constant("kRank", 0);
  g.config().constant("kTransposed", false);
  g.config().constant("kPadValue", 0);
  g.config().function("a_row(u32 row)", g.offset("row", leading_axes(all_a.shape, 1), leading_axes(all_a.strides, 1)));
  g.config().function("b_batch(u32 batch)", g.offset("batch", batch, b_batch));
  g.define_size("b_row_stride", b.strides[b.strides.size() - 2]);
  g.define_size("b_stride", b.strides.back());
  return a;
}

Operand define_convolution(Generator& g, ProductSizes& sizes) {
  const Node& node = g.node();
  const auto* conv = node.op.as<op::Conv>();
  const auto* transposed = node.op.as<op::ConvTranspose>();
  const Window& window = conv != nullptr ? conv->window : transposed->window;
  const std::int64_t groups = conv != nullptr ? conv->groups : transposed->groups;
  Operand x = rows_of(node.inputs[0]);
  const Operand w = dense(node.inputs[1]);
  const Shape& result = node.output().shape();
  const Shape kernel(w.shape.begin() + 1, w.shape.end() - 1), out(result.begin() + 1, result.end() - 1);
  sizes.batches = groups;
  sizes.m = result[0];
  sizes.n = floor_div(result.back(), groups);
  sizes.k = w.shape.back();
  bool padded = transposed != nullptr;
  std::vector<std::string> steps;
  for (std::size_t axis = 0; axis < kernel.size(); ++axis) {
    const std::int64_t phases = transposed != nullptr ? window.strides[axis] : 1;
    const std::int64_t step = phases / std::gcd(phases, window.dilations[axis]);
    steps.push_back(format("{}", step));
    sizes.batches = sizes.batches * phases;
    sizes.m = sizes.m * ceil_div(out[axis], Dim(phases));
    sizes.k = sizes.k * ceil_div(kernel[axis], Dim(step));
    padded = padded || window.pads_begin[axis] != 0 || window.pads_end[axis] != 0;
  }
  g.config().constant("kRank", kernel.size());
  g.config().function("axes()", format("Axes<kRank>{{{}}}", window_axes(g, window, kernel, x, out)));
  g.config().append(
      format("  static DEV int tap_step(int axis) {{ constexpr int kSteps[] = {{{}}}; return kSteps[axis]; }}\n",
             join(steps)));
  g.config().constant("kTransposed", transposed != nullptr);
  g.config().constant("kPadded", padded);
  g.config().constant("kPadValue", conv != nullptr && !is_float(x.dtype()) ? conv->pad_value : 0);
  g.config().constant("kGroups", groups);
  g.define_size("channels", w.shape.back());
  g.define_size("image_stride", x.strides[0]);
  g.config().function("b()", g.input(w));
  g.config().constant("kBConstant", w.buffer.constant() != nullptr);
  g.define_size("b_row_stride", product_of(w.shape, 1));
  g.config().constant("kBWidth",
                      width_dividing(w.offset, width_dividing(transposed != nullptr ? w.shape.back() : sizes.k,
                                                              elements_in_chunk(w.dtype()))));
  sizes.channels = w.shape.back();
  return x;
}

}  // namespace

bool uses_tensor_cores(DType dtype, const Config& config) {
  return is_half(dtype) || is_quantized_type(dtype) ||
         (dtype == DType::kFloat32 && config.precision == Precision::kTf32);
}

bool uses_tensor_cores(DType dtype, const Device& device) {
  return uses_tensor_cores(dtype, device.config()) && (dtype != DType::kFloat32 || device.properties().has_tf32());
}

void define_epilogue(Generator& g, int width) {
  const Node& node = g.node();
  const DType sum = accumulator_type(node.inputs[0].dtype());
  const Program& epilogue = *epilogue_of(node.op);
  if (epilogue.empty()) return g.define_write(sum, whole(node.output()), width);
  std::vector<Operand> operands;
  for (std::size_t index = 2; index < node.inputs.size(); ++index) operands.push_back(strided(node.inputs[index]));
  g.define_write(sum, epilogue, std::move(operands), whole(node.output()), width);
}

Step lower_product(Generator g) {
  const Node& node = g.node();
  const DType dtype = node.inputs[0].dtype();
  ProductSizes sizes;
  const Operand a = node.op.is<op::MatMul>() ? define_matmul(g, sizes) : define_convolution(g, sizes);
  sizes.dtype = dtype;
  sizes.tensor_cores = uses_tensor_cores(dtype, g.device());
  sizes.count = product(node.output().shape());
  sizes.width = width_dividing(sizes.n, vector_limit(node.output().dtype()));
  sizes.a_width = node.op.is<op::MatMul>() ? row_width(a) : width_dividing(sizes.channels, row_width(a));

  g.config().type("A", dtype);
  g.config().type("B", node.inputs[1].dtype());
  g.config().type("Sum", accumulator_type(dtype));
  g.config().function("a()", g.input(a));
  g.define_size("a_stride", a.strides.back());
  g.config().constant("kAWidth", sizes.a_width);
  g.config().constant("kDecodesB", static_cast<bool>(packed_weight_of(node)));
  g.config().constant("kBAlongN", sizes.b_along_n);
  g.config().constant("kTensorCores", sizes.tensor_cores);
  g.config().constant("kMostK", std::min(sizes.k.max(), kMaxElements));
  g.config().constant("kWidth", sizes.width);
  g.define_kept_size("count", sizes.count);
  define_epilogue(g, sizes.width);
  g.define_size("batches", sizes.batches);
  g.define_kept_size("m", sizes.m);
  g.define_size("n", sizes.n);
  g.define_size("k", sizes.k);
  KernelFamily<ProductVariant> family = product_family(sizes, g.gpu(), g.device().config().max_workspace_bytes);
  Step step = std::move(g).finish(std::move(family));
  if (sizes.tensor_cores && dtype == DType::kFloat32) step.precision = "tf32";
  return step;
}

}  // namespace kiln::cuda
