// The core ops. The reference back end is their specification.
//
// Axes are never negative. Operands broadcast as in NumPy wherever a comment says so; a dynamic size that is 1 in a run
// broadcasts too. Ops on 16-bit floats compute in float32 and round once, at their result.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/attributes.hpp"
#include "ir/dim.hpp"
#include "ir/program.hpp"
#include "kiln/tensor.hpp"

namespace kiln {

class Graph;
struct Recipe;

struct TensorType {
  DType dtype = DType::kFloat32;
  Shape shape;

  bool operator==(const TensorType&) const = default;
  KILN_ATTRIBUTES(dtype, shape)
};

/// "float32[batch, 10]"
std::string to_string(const TensorType& type);

/// How a filter or a pool slides over the spatial axes. Each list has one entry an axis.
struct Window {
  Ints strides, dilations;
  Shape pads_begin, pads_end;

  /// Stride and dilation 1, no padding.
  static Window plain(int spatial_rank);
  KILN_ATTRIBUTES(strides, dilations, pads_begin, pads_end)
};

KILN_NAMED_ENUM(ReduceFn, kSum, kMean, kProd, kMin, kMax)
KILN_NAMED_ENUM(PoolFn, kMax, kAverage)
KILN_NAMED_ENUM(PadMode, kConstant, kEdge, kReflect, kSymmetric, kWrap)
KILN_NAMED_ENUM(ScatterFn, kReplace, kAdd, kMul, kMin, kMax)
KILN_NAMED_ENUM(Interpolation, kNearest, kLinear, kCubic)
/// ONNX's coordinate_transformation_mode, and TensorFlow's half-pixel rule for nearest neighbours.
KILN_NAMED_ENUM(ResizeCoordinates, kHalfPixel, kHalfPixelSymmetric, kPytorchHalfPixel, kAlignCorners, kAsymmetric,
                kTfHalfPixelForNearest, kCropAndResize)
KILN_NAMED_ENUM(NearestRounding, kRoundPreferFloor, kRoundPreferCeil, kFloor, kCeil)
KILN_NAMED_ENUM(GridPadding, kZeros, kBorder, kReflection)
KILN_NAMED_ENUM(Distribution, kUniform, kNormal)
KILN_NAMED_ENUM(RecurrentCell, kTanh, kRelu, kGru, kLstm)

namespace op {

// ---- Sources ----

struct Input {
  TensorType type;
  KILN_ATTRIBUTES(type)
};

/// A literal, or with a `recipe` a weight: a Param of the source model, or something folded from Params.
struct Constant {
  Tensor data;
  std::shared_ptr<const Recipe> recipe = {};
  KILN_ATTRIBUTES(data, recipe)
};

/// A small integer tensor whose elements are sizes.
struct Dims {
  DType dtype = DType::kInt64;
  Ints shape;
  Shape values;
  KILN_ATTRIBUTES(dtype, shape, values)
};

/// int64 0, 1, ... count - 1.
struct Iota {
  Dim count;
  KILN_ATTRIBUTES(count)
};

/// int64 [key, draws so far], which each context holds for itself. The key follows from `stream` and from the `seed`
/// setting. Without that setting it comes from the operating system, unless the stream is `repeatable`.
struct RandomState {
  std::int64_t stream = 0;
  bool repeatable = false;
  KILN_ATTRIBUTES(stream, repeatable)
};

/// (RandomState) -> float32 or float64 numbers, uniform in [0, 1) or standard normal. It counts the draw in its
/// operand, which no other op writes to.
struct Random {
  Distribution distribution = Distribution::kUniform;
  TensorType type;
  KILN_ATTRIBUTES(distribution, type)
};

// ---- Element-wise; operands broadcast. `to_program` gives each of them as a Program. ----

struct Unary {
  UnaryFn fn = UnaryFn::kAbs;
  KILN_ATTRIBUTES(fn)
};

struct Binary {
  BinaryFn fn = BinaryFn::kAdd;
  KILN_ATTRIBUTES(fn)
};

/// (condition, a, b)
struct Where {
  KILN_ATTRIBUTES()
};

struct Cast {
  DType to = DType::kFloat32;
  KILN_ATTRIBUTES(to)
};

/// (x, scale, zero point) -> saturate(round(x / scale) + zero point), in the zero point's type. If that is a float, it
/// is a Cast of x / scale + zero point.
struct Quantize {
  KILN_ATTRIBUTES()
};

/// (q, scale, zero point) -> (q - zero point) * scale, in the scale's type.
struct Dequantize {
  KILN_ATTRIBUTES()
};

/// Fused element-wise work.
struct Map {
  Program program;
  KILN_ATTRIBUTES(program)
};

/// The same bits as another type of the same width, in whole bytes. It is not part of any Program.
struct BitCast {
  DType to = DType::kFloat32;
  KILN_ATTRIBUTES(to)
};

// ---- Packed weights ----
//
// Each row of a matrix is cut into blocks of `block` elements, a multiple of 16, and the last block is padded. An
// element is a code of `bits` bits, the lowest of a byte first, and stands for (code - zero) * scale with its block's
// zero point and scale.

/// (uint8 codes [rows, bytes], float scales [rows, blocks][, uint8 or float zero points [rows, blocks]]) -> [rows,
/// depth]. Without zero points they are 2^(bits - 1). A back end decodes the rows inside the MatMul or Gather that
/// reads them, and with `rounds_activations` such a MatMul may round its left operand to 8 bits, in blocks of 32.
struct Unpack {
  int bits = 4;
  std::int64_t block = 32, depth = 0;
  DType to = DType::kFloat32;
  bool rounds_activations = false;
  KILN_ATTRIBUTES(bits, block, depth, to, rounds_activations)
};

/// (finite floats [rows, depth]) -> the operands of an Unpack that comes close to them, with bfloat16 scales. `bits` is
/// 4, with zero points, or 8, without. It is only ever folded, which lets a refit pack new weights.
struct Pack {
  int bits = 4;
  std::int64_t block = 32;
  KILN_ATTRIBUTES(bits, block)
};

// ---- Movement ----

struct Reshape {
  Shape shape;
  KILN_ATTRIBUTES(shape)
};

struct Transpose {
  Ints perm;
  KILN_ATTRIBUTES(perm)
};

/// Broadcasts to exactly `shape`.
struct Expand {
  Shape shape;
  KILN_ATTRIBUTES(shape)
};

/// On every axis, `sizes` elements from `starts`, `steps` apart. Already clamped; a step may be negative.
struct Slice {
  Shape starts, sizes;
  Ints steps;
  KILN_ATTRIBUTES(starts, sizes, steps)
};

struct Concat {
  int axis = 0;
  KILN_ATTRIBUTES(axis)
};

/// (x, scalar fill), with an entry in `begin` and `end` for every axis. A negative one crops.
struct Pad {
  PadMode mode = PadMode::kConstant;
  Shape begin, end;
  KILN_ATTRIBUTES(mode, begin, end)
};

// The indices of the Gather and Scatter families are int32 or int64, and negative ones count from the end. One that
// is out of range is an error.

/// (data, indices), as numpy.take.
struct Gather {
  int axis = 0;
  bool from_end = true;  ///< Without it, a negative index is out of range.
  KILN_ATTRIBUTES(axis, from_end)
};

/// (data, indices), as numpy.take_along_axis.
struct GatherElements {
  int axis = 0;
  KILN_ATTRIBUTES(axis)
};

/// (data, indices); the last axis of `indices` holds coordinates.
struct GatherND {
  int batch_dims = 0;
  KILN_ATTRIBUTES(batch_dims)
};

/// (data, indices, updates)
struct ScatterElements {
  int axis = 0;
  ScatterFn fn = ScatterFn::kReplace;
  KILN_ATTRIBUTES(axis, fn)
};

/// (data, indices, updates)
struct ScatterND {
  ScatterFn fn = ScatterFn::kReplace;
  KILN_ATTRIBUTES(fn)
};

// ---- Reductions. A reduced axis stays, with size 1. ----

/// `axes` ascend. Min and Max pass NaN on, and over nothing give the type's extreme; on bools they are all and any.
struct Reduce {
  ReduceFn fn = ReduceFn::kSum;
  Ints axes;
  KILN_ATTRIBUTES(fn, axes)
};

/// The int64 index of the first or last extreme. NaN counts as the extreme.
struct ArgReduce {
  int axis = 0;
  bool largest = true, last = false;
  KILN_ATTRIBUTES(axis, largest, last)
};

/// A running Sum or Prod.
struct Cumulate {
  ReduceFn fn = ReduceFn::kSum;
  int axis = 0;
  bool exclusive = false, reverse = false;
  KILN_ATTRIBUTES(fn, axis, exclusive, reverse)
};

/// -> (values, int64 indices), sorted; of equal values the lower index comes first.
struct TopK {
  int axis = 0;
  Dim k;
  bool largest = true;
  KILN_ATTRIBUTES(axis, k, largest)
};

// ---- Products ----
//
// The first two operands have one float type, or are each int8 or uint8, or have one wider integer type. Their sums of
// products have `accumulator_type`. With no `epilogue` the sums are the result, rounded to the operands' type if that
// is a 16-bit float. With one, the sums are its input 0, the further operands (which broadcast to the result's shape)
// are its other inputs, and its result is the op's. The scales of INT8 and FP8 operands are the epilogue's to apply.

/// (x [N, spatial..., C], weights [O, kernel..., C / groups], ...) -> [N, spatial..., O]. Channels are always last.
struct Conv {
  Window window;
  std::int64_t groups = 1;
  std::int64_t pad_value = 0;  ///< What an integer input is padded with: its zero point.
  Program epilogue = {};
  KILN_ATTRIBUTES(window, groups, pad_value, epilogue)
};

/// Laid out as Conv. Input position i and tap k add into i * stride + k * dilation - pad_begin, and the result has
/// (in - 1) * stride + (kernel - 1) * dilation + 1 - pad_begin - pad_end positions. A negative pad extends it.
struct ConvTranspose {
  Window window;
  std::int64_t groups = 1;
  Program epilogue = {};
  KILN_ATTRIBUTES(window, groups, epilogue)
};

/// (a [..., M, K], b [..., K, N], ...) -> [..., M, N]; the leading axes broadcast. With `transpose_b`, b is [..., N,
/// K].
struct MatMul {
  bool transpose_b = false;
  Program epilogue = {};
  KILN_ATTRIBUTES(transpose_b, epilogue)
};

// ---- Images ----

/// [N, spatial..., C]. Each axis has (in + pads + overhang - (kernel - 1) * dilation - 1) / stride + 1 positions.
/// `overhang` is further padding at the end, from rounding that size up; an average never counts it.
struct Pool {
  PoolFn fn = PoolFn::kMax;
  Ints kernel;
  Window window;
  Shape overhang;
  bool count_padding = false;
  KILN_ATTRIBUTES(fn, kernel, window, overhang, count_padding)
};

/// ONNX's Resize over any axes, to `shape`. An axis's entry in `scales` maps its coordinates; 0 means out / in. `roi`
/// is empty, or for CropAndResize every axis's start and then every end. Scales that only the run knows are given for
/// every axis as `scale_numerators` over `scale_denominators`, and are divided in float32.
struct Resize {
  Shape shape;
  std::vector<double> scales;
  Interpolation interpolation = Interpolation::kNearest;
  ResizeCoordinates coordinates = ResizeCoordinates::kHalfPixel;
  NearestRounding rounding = NearestRounding::kRoundPreferFloor;
  double cubic_a = -0.75;
  bool exclude_outside = false, antialias = false;
  std::vector<double> roi = {};
  double extrapolation = 0;
  Shape scale_numerators = {}, scale_denominators = {};
  KILN_ATTRIBUTES(shape, scales, interpolation, coordinates, rounding, cubic_a, exclude_outside, antialias, roi,
                  extrapolation, scale_numerators, scale_denominators)
};

/// (x [N, spatial..., C], grid [N, out..., spatial rank]) -> [N, out..., C], as ONNX's.
struct GridSample {
  Interpolation interpolation = Interpolation::kLinear;
  GridPadding padding = GridPadding::kZeros;
  bool align_corners = false;
  KILN_ATTRIBUTES(interpolation, padding, align_corners)
};

/// (x [N, H, W, C], boxes [R, 4], batch indices [R]) -> [R, height, width, C], as ONNX's.
struct RoiAlign {
  PoolFn fn = PoolFn::kAverage;
  std::int64_t height = 1, width = 1, sampling_ratio = 0;
  double spatial_scale = 1;
  bool half_pixel = true;
  KILN_ATTRIBUTES(fn, height, width, sampling_ratio, spatial_scale, half_pixel)
};

/// Non-maximum suppression with a fixed number of results, in float32: (corners [B, N, 1 or C, 4], scores [B, N, C])
/// -> int64 [B, count], the positions n * C + c that are kept, and then -1s. Scores above `least_score` are visited
/// from the highest, and equal ones from the lowest position. A box is dropped if its IoU with a kept box of its class
/// exceeds `most_overlap`.
struct SelectBoxes {
  std::int64_t count = 1;
  double least_score = 0, most_overlap = 0.5;
  bool across_classes = false;        ///< Whether a box also drops those of other classes.
  std::int64_t visits_per_class = 0;  ///< How many of each class's best scores count at all; 0 for every one.
  double side_padding = 0;            ///< Added to each side of a box for its area, but not for an intersection.
  KILN_ATTRIBUTES(count, least_score, most_overlap, across_classes, visits_per_class, side_padding)
};

// ---- Composites. `decompose` is both their fallback and their test oracle. The result has the first operand's type.
// ----

struct Softmax {
  int axis = 0;
  bool log = false;
  KILN_ATTRIBUTES(axis, log)
};

/// (x[, scale[, bias]]) -> (x - mean) / sqrt(variance + epsilon) * scale + bias, with statistics over `axes`, which
/// ascend. `rms` takes the mean as 0. Scale and bias broadcast to x, and may have any float type.
struct Norm {
  Ints axes;
  double epsilon = 1e-5;
  bool rms = false;
  KILN_ATTRIBUTES(axes, epsilon, rms)
};

/// (q [B, Sq, H, D], k [B, Sk, Hk, D], v [B, Sk, Hk, Dv][, bias]) -> softmax(scale * q k^T + bias) v as [B, Sq, H, Dv].
/// Head h uses key head h / (H / Hk). The bias has any float type and broadcasts to [B, H, Sq, Sk]. `causal` hides
/// key j from query i where j > i + Sk - Sq. A row of scores that are all -inf gives NaN, or zeros with `zero_hidden`.
/// With a `softcap` above 0, each scaled product x becomes softcap * tanh(x / softcap) before the bias is added.
struct Attention {
  double scale = 1;
  bool causal = false, zero_hidden = false;
  double softcap = 0;
  /// Whether k, v and the bias are Append's results. Its `spare` is then the last operand, and does not count in Sk.
  bool cached = false;
  /// A hint, with `zero_hidden`: the bias is -inf for whole queries and keys, which are finite and so may be skipped.
  bool padded = false;
  /// Unless this is 0, B is 1 and the last of five operands is int32 [Sq, 2]: each query sees only the keys from its
  /// first number up to its second: none, or at most so many around its own position. Only a plan has this form.
  Dim longest_span = 0;
  /// The bias stands for a Where: below `selected_bias` it replaces the score, even a NaN, instead of being added.
  bool selects = false;
  double selected_bias = -1e25;
  KILN_ATTRIBUTES(scale, causal, zero_hidden, softcap, cached, padded, longest_span, selects, selected_bias)

  bool has_spans() const { return longest_span != 0; }
};

/// (the input's share of the gates [T, B, D, G * H], weights [D, G * H, H], bias [D, G * H], first state [S, B, D, H][,
/// int64 lengths [B]]) -> [T + S, B, D, H]: the hidden state at each time, and then the last state. Each operand has
/// any float type, and the result has the state's. The gates are ONNX's, with a GRU's `linear_before_reset`; S is 2 for
/// an LSTM, and else 1. The second of D directions runs backwards, or with `reverse` the first. From its length on, a
/// sequence keeps its state and gives zeros.
struct Recurrent {
  RecurrentCell cell = RecurrentCell::kTanh;
  bool reverse = false;
  KILN_ATTRIBUTES(cell, reverse)
};

// ---- Ops that only a plan holds, for the sake of state. No engine file has them. ----

/// (parts..., int64 scalar `spare`) -> a buffer of `capacity` on `axis`. It writes the parts' concatenation so that
/// `spare` positions follow it, and leaves the rest of the buffer as it is.
struct Append {
  int axis = 0;
  Dim capacity;
  KILN_ATTRIBUTES(axis, capacity)
};

/// (logits [..., V], float32 [..., 4]) -> int64 [...]: a token for each row, or -1 if the logits allow none, as when
/// one is NaN. The four numbers are a reference::Draw.
struct Sample {
  KILN_ATTRIBUTES()
};

// ---- Ops that decide sizes at run time. A symbol that is new in a result's shape takes the size that was found. ----

/// Binds one symbol to each element of an integer tensor. It has no result.
struct ReadDims {
  Shape symbols;
  bool is_check = false;  ///< Whether it stays for the sake of its symbols' guards, even if no node uses them.
  /// Whether its one symbol counts rows that tensors lack at their end, and that would not change the outputs.
  bool counts_skipped_rows = false;
  KILN_ATTRIBUTES(symbols, is_check, counts_skipped_rows)
};

/// -> int64 [rank, count]
struct NonZero {
  Dim count;
  KILN_ATTRIBUTES(count)
};

/// (boxes [B, N, 4], scores [B, C, N], int64 limit, IoU threshold, score threshold) -> int64 [count, 3], as ONNX's.
struct NonMaxSuppression {
  Dim count;
  bool center_boxes = false;
  KILN_ATTRIBUTES(count, center_boxes)
};

// A subgraph sees the symbols of the graphs around it, but only the values that it is given as inputs.

/// (condition, the inputs of both branches...)
struct If {
  std::shared_ptr<const Graph> then_branch, else_branch;
  std::vector<TensorType> results;
  KILN_ATTRIBUTES(then_branch, else_branch, results)
};

/// (int64 limit, condition, carried..., invariant...) -> (carried..., scanned...). The body maps (iteration, condition,
/// carried..., invariant...) to (condition, carried..., scanned...); each scanned result is stacked on a new axis 0.
/// The last `joined` of them are vectors of any lengths, which are concatenated instead.
struct Loop {
  std::shared_ptr<const Graph> body;
  int carried = 0;
  std::vector<TensorType> results;
  int joined = 0;
  KILN_ATTRIBUTES(body, carried, results, joined)
};

/// A custom or fallback node, run by whatever is registered under `name`.
struct Opaque {
  std::string name, payload;
  std::vector<TensorType> results;
  KILN_ATTRIBUTES(name, payload, results)
};

}  // namespace op

// clang-format off
#define KILN_FOR_EACH_OP(X)                                                                            \
  X(Input) X(Constant) X(Dims) X(Iota) X(RandomState) X(Random)                                        \
  X(Unary) X(Binary) X(Where) X(Cast) X(Quantize) X(Dequantize) X(Map) X(BitCast)                      \
  X(Unpack) X(Pack)                                                                                    \
  X(Reshape) X(Transpose) X(Expand) X(Slice) X(Concat) X(Pad)                                          \
  X(Gather) X(GatherElements) X(GatherND) X(ScatterElements) X(ScatterND)                              \
  X(Reduce) X(ArgReduce) X(Cumulate) X(TopK) X(Conv) X(ConvTranspose) X(MatMul)                        \
  X(Pool) X(Resize) X(GridSample) X(RoiAlign) X(SelectBoxes) X(Softmax) X(Norm) X(Attention)           \
  X(Recurrent) X(Append) X(Sample)                                                                     \
  X(ReadDims) X(NonZero) X(NonMaxSuppression) X(If) X(Loop) X(Opaque)
// clang-format on

}  // namespace kiln
