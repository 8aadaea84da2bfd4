// One rule for each core op. Kernels rely on these checks, for graphs read from a damaged engine too.
#include "ir/infer.hpp"

#include <algorithm>
#include <cmath>

#include "ir/limits.hpp"
#include "ir/recurrence.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

using Types = std::vector<TensorType>;

/// A running sum of many symbols would sort all its terms again for each one.
Dim sum_by_halves(std::span<const Dim> sizes) {
  const std::size_t half = sizes.size() / 2;
  return half == 0 ? sizes[0] : sum_by_halves(sizes.first(half)) + sum_by_halves(sizes.subspan(half));
}

class TypeRules {
 public:
  TypeRules(Builder& builder, const Op& op, const std::vector<Value>& operands) : b_(builder), op_(op), in_(operands) {}

  Types operator()(const op::Input& a) { return arity(0), Types{a.type}; }
  Types operator()(const op::Constant& a) { return arity(0), one(a.data.dtype(), to_shape(a.data.shape())); }
  Types operator()(const op::Iota& a) { return arity(0), one(DType::kInt64, {size(a.count)}); }
  Types operator()(const op::Dims& a) {
    arity(0);
    check(element_count(a.shape) == std::ssize(a.values) && !is_float(a.dtype), "its values do not fill its shape");
    return one(a.dtype, to_shape(a.shape));
  }

  Types operator()(const op::RandomState&) { return arity(0), one(DType::kInt64, {2}); }
  Types operator()(const op::Random& a) {
    arity(1);
    check(in_[0].as<op::RandomState>() != nullptr, "its operand is not a generator's state");
    check(a.type.dtype == DType::kFloat32 || a.type.dtype == DType::kFloat64, "it draws only float32 and float64");
    for (const Dim& dim : a.type.shape) size(dim);
    return {a.type};
  }

  Types operator()(const op::Unary&) { return arity(1), elementwise(); }
  Types operator()(const op::Binary&) { return arity(2), same_type(0, 1), elementwise(); }
  Types operator()(const op::Where&) { return arity(3), same_type(1, 2), has_type(0, DType::kBool), elementwise(); }
  Types operator()(const op::Cast&) { return arity(1), elementwise(); }
  Types operator()(const op::Quantize&) { return arity(3), floating(1), elementwise(); }
  Types operator()(const op::Dequantize&) { return arity(3), floating(1), elementwise(); }
  Types operator()(const op::Map&) { return elementwise(); }
  Types operator()(const op::BitCast& a) {
    arity(1);
    const auto is_nibble = [](DType t) { return t == DType::kInt4 || t == DType::kUInt4 || t == DType::kFloat4E2M1FN; };
    check(size_of(a.to) == size_of(in_[0].dtype()) && !is_nibble(a.to) && !is_nibble(in_[0].dtype()),
          "the two types must have one width, in whole bytes");
    check(a.to != DType::kBool, "most bytes are not bools");
    return one(a.to, shape(0));
  }

  Types operator()(const op::Unpack& a) {
    arity(2, 3), has_type(0, DType::kUInt8), has_rank(0, 2), floating(1), bounded(size(a.depth));
    check(is_float(a.to), "its result must be a float");
    const Dim rows = shape(0)[0], blocks = packed_blocks(a.bits, a.block, a.depth);
    has_shape(0, {rows, blocks * (a.block * a.bits / 8)});
    for (std::size_t i = 1; i < in_.size(); ++i) has_shape(i, {rows, blocks});
    if (in_.size() == 3 && !is_float(in_[2].dtype())) has_type(2, DType::kUInt8);
    return one(a.to, {rows, a.depth});
  }
  Types operator()(const op::Pack& a) {
    arity(1), floating(0), has_rank(0, 2);
    check(a.bits == 4 || a.bits == 8, "it makes codes of 4 or 8 bits");
    const Dim rows = shape(0)[0], blocks = packed_blocks(a.bits, a.block, shape(0)[1]);
    Types results = {{DType::kUInt8, {rows, blocks * (a.block * a.bits / 8)}}, {DType::kBFloat16, {rows, blocks}}};
    if (a.bits == 4) results.push_back({DType::kUInt8, {rows, blocks}});
    return results;
  }

  Types operator()(const op::Reshape& a) {
    arity(1);
    for (const Dim& dim : a.shape) size(dim);
    const Dim from = product(shape(0)), to = product(a.shape);
    if (from != to) {
      b_.require(
          from, Relation::kEqual, to,
          format("a reshape of {} to {} must keep the number of elements", to_string(shape(0)), to_string(a.shape)));
    }
    return like(a.shape);
  }
  Types operator()(const op::Transpose& a) {
    arity(1);
    Ints sorted = a.perm;
    std::sort(sorted.begin(), sorted.end());
    per_axis(sorted), ascending(sorted);
    Shape result;
    for (const std::int64_t axis : a.perm) result.push_back(in_[0].dim(axis));
    return like(result);
  }
  Types operator()(const op::Expand& a) {
    arity(1);
    for (const Dim& dim : a.shape) size(dim);
    broadcasts_to(0, a.shape);
    return like(a.shape);
  }
  Types operator()(const op::Slice& a) {
    arity(1), per_axis(a.starts), per_axis(a.sizes), per_axis(a.steps);
    for (std::size_t i = 0; i < a.steps.size(); ++i) {
      check(a.steps[i] != 0, "a step is zero");
      bounded(a.steps[i], kMaxWindow + 1), bounded(a.starts[i], kMaxTensorBytes);
      // An empty slice may start anywhere, which multiplying by min(size, 1) allows for.
      const Dim first = a.starts[i], last = first + (size(a.sizes[i]) - 1) * a.steps[i], any = min(a.sizes[i], 1);
      const Dim &low = a.steps[i] > 0 ? first : last, end = (a.steps[i] > 0 ? last : first) + 1;
      if (!provably_less_equal(0, low))
        b_.require(0, Relation::kLessEqual, low * any, "a slice must start inside its tensor");
      if (!provably_less_equal(end, shape(0)[i])) {
        b_.require(end * any, Relation::kLessEqual, shape(0)[i], "a slice must end inside its tensor");
      }
    }
    return like(a.sizes);
  }
  Types operator()(const op::Concat& a) {
    arity(1, in_.size()), axis(a.axis);
    Shape result = shape(0), lengths = {result[a.axis]};
    for (std::size_t i = 1; i < in_.size(); ++i) {
      same_type(0, i), has_rank(i, in_[0].rank());
      lengths.push_back(shape(i)[a.axis]);
      for (int d = 0; d < in_[0].rank(); ++d) {
        if (d == a.axis) continue;
        result[d] = b_.unify(result[d], shape(i)[d], "the parts of a concatenation must agree on their other axes");
      }
    }
    result[a.axis] = sum_by_halves(lengths);
    return like(result);
  }
  Types operator()(const op::Pad& a) {
    arity(2), same_type(0, 1), per_axis(a.begin), per_axis(a.end);
    check(product(shape(1)) == 1, "its fill value is not a scalar");
    Shape result;
    for (std::size_t i = 0; i < a.begin.size(); ++i) {
      bounded(a.begin[i]), bounded(a.end[i]);
      result.push_back(size(shape(0)[i] + a.begin[i] + a.end[i]));
      if (a.mode != PadMode::kConstant && (a.begin[i].max() > 0 || a.end[i].max() > 0)) {
        b_.require(1, Relation::kLessEqual, shape(0)[i], "an empty axis has no edge to pad with");
      }
    }
    return like(result);
  }

  Types operator()(const op::Gather& a) {
    arity(2), axis(a.axis), indices(1);
    Shape result = shape(0);
    result.insert(result.erase(result.begin() + a.axis), shape(1).begin(), shape(1).end());
    return like(result);
  }
  Types operator()(const op::GatherElements& a) { return arity(2), element_indices(a.axis), like(shape(1)); }
  Types operator()(const op::GatherND& a) { return arity(2), like(coordinate_indices(a.batch_dims)); }
  Types operator()(const op::ScatterElements& a) {
    return arity(3), element_indices(a.axis), same_type(0, 2), has_shape(2, shape(1)), like(shape(0));
  }
  Types operator()(const op::ScatterND&) {
    return arity(3), same_type(0, 2), has_shape(2, coordinate_indices(0)), like(shape(0));
  }

  Types operator()(const op::Reduce& a) {
    arity(1), ascending(a.axes);
    Shape result = shape(0);
    for (const std::int64_t d : a.axes) result[d] = 1;
    return like(result);
  }
  Types operator()(const op::ArgReduce& a) {
    arity(1), axis(a.axis);
    b_.require(1, Relation::kLessEqual, shape(0)[a.axis], "an empty axis has no extreme");
    return one(DType::kInt64, resized(a.axis, 1));
  }
  Types operator()(const op::Cumulate& a) {
    check(a.fn == ReduceFn::kSum || a.fn == ReduceFn::kProd, "it runs sums and products only");
    return arity(1), axis(a.axis), like(shape(0));
  }
  Types operator()(const op::TopK& a) {
    arity(1), axis(a.axis);
    b_.require(size(a.k), Relation::kLessEqual, shape(0)[a.axis], "K must not exceed the axis");
    return {{in_[0].dtype(), resized(a.axis, a.k)}, {DType::kInt64, resized(a.axis, a.k)}};
  }

  Types operator()(const op::Conv& a) {
    Shape result = convolution_shape(a.window, a.groups);
    for (std::size_t i = 1; i + 1 < result.size(); ++i) result[i] = positions(a.window, i - 1, shape(1)[i], 0);
    return product_result(a.epilogue, result);
  }
  Types operator()(const op::ConvTranspose& a) {
    Shape result = convolution_shape(a.window, a.groups);
    const Window& w = a.window;
    for (std::size_t i = 0; i < w.strides.size(); ++i) {
      result[i + 1] = size((result[i + 1] - 1) * w.strides[i] + (shape(1)[i + 1] - 1) * w.dilations[i] + 1 -
                           w.pads_begin[i] - w.pads_end[i]);
    }
    return product_result(a.epilogue, result);
  }
  Types operator()(const op::MatMul& a) {
    arity(2, in_.size());
    check(in_[0].rank() >= 2 && in_[1].rank() >= 2, "its operands are not matrices");
    b_.unify(in_[0].dim(-1), in_[1].dim(a.transpose_b ? -1 : -2), "the inner sizes of a matrix product must agree");
    const Shape batches[] = {{shape(0).begin(), shape(0).end() - 2}, {shape(1).begin(), shape(1).end() - 2}};
    Shape result = b_.broadcast_shapes(batches);
    result.insert(result.end(), {in_[0].dim(-2), in_[1].dim(a.transpose_b ? -2 : -1)});
    return product_result(a.epilogue, result);
  }

  Types operator()(const op::Pool& a) {
    arity(1), window(a.window);
    check(a.kernel.size() == a.window.strides.size() && a.overhang.size() == a.kernel.size(),
          "its kernel does not match its input's rank");
    Shape result = shape(0);
    for (std::size_t i = 0; i < a.kernel.size(); ++i) {
      bounded(a.kernel[i]), bounded(size(a.overhang[i]));
      result[i + 1] = positions(a.window, i, a.kernel[i], a.overhang[i]);
    }
    bounded(product(to_shape(a.kernel)));
    return like(result);
  }
  Types operator()(const op::Resize& a) {
    arity(1), per_axis(a.shape), per_axis(a.scales);
    check(a.roi.size() == 2 * a.shape.size() || (a.roi.empty() && a.coordinates != ResizeCoordinates::kCropAndResize),
          "its region does not match its input's rank");
    if (!a.scale_numerators.empty()) per_axis(a.scale_numerators), per_axis(a.scale_denominators);
    for (const double edge : a.roi) check(std::abs(edge) <= kMaxWindow, "its region is huge or not a number");
    for (std::size_t i = 0; i < a.shape.size(); ++i) {
      check(a.scales[i] >= 0 && a.scales[i] <= kMaxWindow, "a scale is negative, huge or not a number");
      b_.require(min(size(a.shape[i]), 1), Relation::kLessEqual, shape(0)[i], "an empty axis cannot be enlarged");
    }
    return like(a.shape);
  }
  Types operator()(const op::GridSample&) {
    arity(2), floating(1), has_rank(1, in_[0].rank());
    check(in_[0].rank() >= 3 && in_[1].dim(-1) == in_[0].rank() - 2, "its grid does not hold one coordinate an axis");
    Shape result = shape(1);
    result[0] = b_.unify(in_[0].dim(0), result[0], "a grid must have its image's batch size");
    result.back() = in_[0].dim(-1);
    return like(result);
  }
  Types operator()(const op::RoiAlign& a) {
    arity(3), floating(0), floating(1), indices(2), has_rank(0, 4), has_rank(2, 1), has_shape(1, {in_[2].dim(0), 4});
    check(a.sampling_ratio >= 0 && a.sampling_ratio <= 1024, "its sampling ratio is not from 0 to 1024");
    return like({in_[1].dim(0), size(a.height), size(a.width), in_[0].dim(3)});
  }
  Types operator()(const op::SelectBoxes& a) {
    arity(2), has_type(0, DType::kFloat32), has_type(1, DType::kFloat32), has_rank(0, 4), has_rank(1, 3);
    const Shape& scores = shape(1);
    has_shape(0, {scores[0], scores[1], shape(0)[2], 4});
    b_.require(shape(0)[2], Relation::kEqualOrOne, scores[2], "boxes must be shared, or given for each class");
    check(a.count > 0 && a.count <= kMaxResults && a.visits_per_class >= 0, "a count is out of range");
    return one(DType::kInt64, {scores[0], a.count});
  }

  Types operator()(const op::Softmax& a) { return arity(1), floating(0), axis(a.axis), like(shape(0)); }
  Types operator()(const op::Norm& a) {
    arity(1, 3), ascending(a.axes);
    for (std::size_t i = 0; i < in_.size(); ++i) floating(i), broadcasts_to(i, shape(0));
    return like(shape(0));
  }
  Types operator()(const op::Attention& a) {
    check(a.softcap >= 0, "its softcap is negative");
    const std::size_t spares = a.cached || a.has_spans() ? 1 : 0;
    arity(3 + spares, 4 + spares), floating(0), same_type(0, 1), same_type(0, 2), has_rank(0, 4), has_rank(1, 4),
        has_rank(2, 4);
    const Shape &q = shape(0), &k = shape(1), &v = shape(2);
    has_shape(1, {q[0], k[1], k[2], q[3]}), has_shape(2, {q[0], k[1], k[2], v[3]});
    b_.require(mod(q[2], k[2]), Relation::kEqual, 0, "query heads must be a multiple of key heads");
    if (in_.size() == 4 + spares) floating(3), broadcasts_to(3, {q[0], q[2], q[1], k[1]});
    check(!a.padded || in_.size() == 4 + spares, "it is padded, but has no bias");
    if (a.cached) has_type(in_.size() - 1, DType::kInt64), has_rank(in_.size() - 1, 0);
    if (a.has_spans())
      arity(5), has_type(4, DType::kInt32), has_shape(4, {q[1], 2}), check(q[0] == 1, "it has a batch");
    return like({q[0], q[1], q[2], v[3]});
  }
  Types operator()(const op::Recurrent& a) {
    arity(4, 5), has_rank(0, 4), has_rank(1, 3);
    for (std::size_t i = 0; i < 4; ++i) floating(i);
    const Dim &steps = shape(0)[0], &batch = shape(0)[1], &directions = shape(1)[0], &hidden = shape(1)[2];
    check(directions == 1 || directions == 2, "it needs one or two directions");
    const Dim width = hidden * gate_count(a.cell), states = state_count(a.cell);
    has_shape(0, {steps, batch, directions, width}), has_shape(1, {directions, width, hidden});
    has_shape(2, {directions, width}), has_shape(3, {states, batch, directions, hidden});
    if (in_.size() == 5) has_type(4, DType::kInt64), has_shape(4, {batch});
    return one(in_[3].dtype(), {steps + states, batch, directions, hidden});
  }

  Types operator()(const op::Append& a) {
    arity(2, in_.size()), has_type(in_.size() - 1, DType::kInt64), has_rank(in_.size() - 1, 0);
    const std::vector<Value> parts(in_.begin(), in_.end() - 1);
    Types types = TypeRules(b_, op_, parts)(op::Concat{a.axis});
    types[0].shape[a.axis] = a.capacity;
    return types;
  }
  Types operator()(const op::Sample&) {
    arity(2), floating(0), has_type(1, DType::kFloat32), axis(0);
    Shape rows = shape(0);
    rows.pop_back();
    b_.require(product(shape(1)), Relation::kEqual, product(rows) * 4, "there must be logits for each text");
    return one(DType::kInt64, rows);
  }

  Types operator()(const op::ReadDims& a) {
    arity(1);
    check(!is_float(in_[0].dtype()) && product(shape(0)) == std::ssize(a.symbols), "it needs one integer a symbol");
    return {};
  }
  Types operator()(const op::NonZero& a) { return arity(1), one(DType::kInt64, {in_[0].rank(), a.count}); }
  Types operator()(const op::NonMaxSuppression& a) {
    arity(5), has_rank(1, 3), has_shape(0, {in_[1].dim(0), in_[1].dim(2), 4});
    for (std::size_t i = 2; i < 5; ++i) check(product(shape(i)) == 1, "a limit or threshold is not a scalar");
    return one(DType::kInt64, {a.count, 3});
  }
  Types operator()(const op::If& a) {
    arity(1, in_.size()), has_type(0, DType::kBool);
    for (const auto& branch : {a.then_branch, a.else_branch}) {
      subgraph(branch.get(), 1, a.results.size());
      for (std::size_t i = 0; i < a.results.size(); ++i) same_kind(branch->outputs()[i].value.type(), a.results[i]);
    }
    return a.results;
  }
  Types operator()(const op::Loop& a) {
    check(a.carried >= 0 && a.carried <= std::ssize(a.results), "it carries more values than it returns");
    arity(2 + a.carried, in_.size()), has_type(0, DType::kInt64), has_type(1, DType::kBool);
    subgraph(a.body.get(), 0, a.results.size() + 1);
    check(a.body->outputs()[0].value.dtype() == DType::kBool, "its body gives no condition");
    for (int i = 0; i < std::ssize(a.results); ++i) {
      TensorType given = a.body->outputs()[i + 1].value.type();
      if (i < a.carried) {
        same_kind(given, in_[i + 2].type());
      } else if (i < std::ssize(a.results) - a.joined) {
        given.shape.emplace_back();
      } else {
        check(given.shape.size() == 1, "it joins only vectors");
      }
      same_kind(given, a.results[i]);
    }
    return a.results;
  }
  Types operator()(const op::Opaque& a) { return a.results; }

 private:
  void check(bool holds, std::string_view problem) const {
    if (holds) return;
    std::vector<std::string> types;
    for (const Value operand : in_) types.push_back(to_string(operand.type()));
    refuse("{} of {}: {}", op_.name(), types.empty() ? "nothing" : join(types), problem);
  }
  const Shape& shape(std::size_t i) const { return in_[i].shape(); }
  static Types one(DType dtype, const Shape& shape) { return {{dtype, shape}}; }
  Types like(const Shape& shape) const { return one(in_[0].dtype(), shape); }
  Shape resized(int axis, const Dim& to) const {
    Shape result = shape(0);
    result[axis] = to;
    return result;
  }

  void arity(std::size_t count) const { arity(count, count); }
  void arity(std::size_t least, std::size_t most) const {
    check(in_.size() >= least && in_.size() <= most, "it has the wrong number of operands");
  }
  void axis(std::int64_t d) const { check(d >= 0 && d < in_[0].rank(), "an axis is out of range"); }
  void ascending(const Ints& axes) const {
    for (const std::int64_t d : axes) axis(d);
    check(std::adjacent_find(axes.begin(), axes.end(), std::greater_equal()) == axes.end(),
          "an axis is repeated or out of order");
  }
  template <class List>
  void per_axis(const List& list) const {
    check(std::ssize(list) == in_[0].rank(), "it needs one setting for each axis");
  }
  void same_type(std::size_t i, std::size_t j) const { has_type(j, in_[i].dtype()); }
  void has_type(std::size_t i, DType dtype) const { check(in_[i].dtype() == dtype, "the element types do not fit"); }
  void floating(std::size_t i) const { check(is_float(in_[i].dtype()), "it needs floating-point operands"); }
  void indices(std::size_t i) const {
    check(in_[i].dtype() == DType::kInt32 || in_[i].dtype() == DType::kInt64, "indices must be int32 or int64");
  }
  void has_rank(std::size_t i, int rank) const { check(in_[i].rank() == rank, "an operand has the wrong rank"); }
  void has_shape(std::size_t i, const Shape& wanted) {
    has_rank(i, static_cast<int>(wanted.size()));
    for (std::size_t d = 0; d < wanted.size(); ++d) b_.unify(shape(i)[d], wanted[d], "the operands' shapes must agree");
  }
  void broadcasts_to(std::size_t i, const Shape& wanted) {
    check(shape(i).size() <= wanted.size(), "an operand has too many axes to broadcast");
    for (std::size_t d = 1; d <= shape(i).size(); ++d) {
      b_.require(shape(i).end()[-d], Relation::kEqualOrOne, wanted.end()[-d], "the shapes must broadcast");
    }
  }
  const Dim& size(const Dim& dim) {
    b_.require(0, Relation::kLessEqual, dim, "a size must not be negative");
    return dim;
  }

  Types elementwise() {
    const std::vector<DType> dtypes = dtypes_of(in_);
    std::vector<Shape> shapes;
    for (const Value operand : in_) shapes.push_back(operand.shape());
    const Program program = to_program(op_, dtypes);
    program.verify(dtypes);
    return one(program.result_type(), b_.broadcast_shapes(shapes));
  }

  Dim packed_blocks(int bits, std::int64_t block, const Dim& depth) const {
    check(bits > 0 && 8 % bits == 0, "a code must have 1, 2, 4 or 8 bits");
    check(block > 0 && block % 16 == 0, "the block size must be a multiple of 16");
    bounded(block);
    return ceil_div(depth, Dim(block));
  }

  void element_indices(int along) {
    axis(along), indices(1), has_rank(1, in_[0].rank());
    for (int d = 0; d < in_[0].rank(); ++d) {
      if (d != along) b_.require(shape(1)[d], Relation::kLessEqual, shape(0)[d], "indices must not outgrow their data");
    }
  }
  /// The shape of the elements that the indices select.
  Shape coordinate_indices(int batch_dims) {
    indices(1);
    check(batch_dims >= 0 && batch_dims < in_[1].rank(), "its indices have too few axes");
    const std::int64_t used = batch_dims + in_[1].dim(-1).value();
    check(used <= in_[0].rank(), "its indices have more coordinates than its data has axes");
    for (int d = 0; d < batch_dims; ++d)
      b_.unify(shape(0)[d], shape(1)[d], "data and indices must agree on their batch axes");
    Shape result(shape(1).begin(), shape(1).end() - 1);
    result.insert(result.end(), shape(0).begin() + used, shape(0).end());
    return result;
  }

  void window(const Window& w) const {
    const std::size_t rank = w.strides.size();
    check(rank > 0 && rank + 2 == shape(0).size() && w.dilations.size() == rank && w.pads_begin.size() == rank &&
              w.pads_end.size() == rank,
          "its strides, dilations or pads do not match its input's rank");
    for (std::size_t i = 0; i < rank; ++i) {
      check(w.strides[i] > 0 && w.dilations[i] > 0, "strides and dilations must be positive");
      bounded(w.strides[i]), bounded(w.dilations[i]), bounded(w.pads_begin[i]), bounded(w.pads_end[i]);
    }
  }
  void bounded(const Dim& setting, std::int64_t limit = kMaxWindow) const {
    if (setting.min() <= limit && setting.max() >= -limit) return;
    check(false, format("its setting {} is past the limit of {}", to_string(setting), limit));
  }
  Dim positions(const Window& w, std::size_t i, const Dim& kernel, const Dim& overhang) {
    check(kernel.max() > 0, "its kernel is empty");
    for (const Dim& pad : {w.pads_begin[i], w.pads_end[i]})
      b_.require(0, Relation::kLessEqual, pad, "padding must not be negative");
    const Dim padded = shape(0)[i + 1] + w.pads_begin[i] + w.pads_end[i] + overhang,
              span = (kernel - 1) * w.dilations[i] + 1;
    const Dim count = floor_div(padded - span, w.strides[i]) + 1;
    b_.require(0, Relation::kLessEqual, count, "the input is too small for the window");
    return count;
  }
  /// The input's shape with the result's channels.
  Shape convolution_shape(const Window& w, std::int64_t groups) {
    arity(2, in_.size()), window(w), has_rank(1, in_[0].rank());
    check(groups > 0, "it has no groups");
    b_.unify(in_[0].dim(-1), in_[1].dim(-1) * groups, "the input's channels must match the weights'");
    b_.require(mod(in_[1].dim(0), groups), Relation::kEqual, 0, "output channels must be a multiple of the groups");
    return resized(in_[0].rank() - 1, in_[1].dim(0));
  }
  Types product_result(const Program& epilogue, const Shape& result) {
    const DType dtype = in_[0].dtype(), sums = accumulator_type(dtype);
    const bool bytes =
        is_integer(dtype) && size_of(dtype) == 1 && is_integer(in_[1].dtype()) && size_of(in_[1].dtype()) == 1;
    if (!bytes) same_type(0, 1);
    check(dtype != DType::kBool, "it does not take bools");
    if (epilogue.empty()) return arity(2), one(is_half(dtype) ? dtype : sums, result);
    std::vector<DType> dtypes = {sums};
    for (std::size_t i = 2; i < in_.size(); ++i) dtypes.push_back(in_[i].dtype()), broadcasts_to(i, result);
    epilogue.verify(dtypes);
    return one(epilogue.result_type(), result);
  }

  /// Its inputs are the operands from `first` on.
  void subgraph(const Graph* graph, std::size_t first, std::size_t outputs) const {
    check(graph && graph->inputs().size() == in_.size() - first && graph->outputs().size() == outputs,
          "a subgraph has the wrong number of inputs or outputs");
    for (std::size_t i = first; i < in_.size(); ++i) has_type(i, graph->inputs()[i - first].value.dtype());
  }
  void same_kind(const TensorType& a, const TensorType& b) const {
    check(a.dtype == b.dtype && a.shape.size() == b.shape.size(), "a subgraph's result has another type or rank");
  }

  Builder& b_;
  const Op& op_;
  const std::vector<Value>& in_;
};

}  // namespace

std::vector<TensorType> infer_types(Builder& builder, const Op& op, const std::vector<Value>& operands) {
  for (const Value operand : operands) {
    if (!operand) refuse("{} lacks an operand", op.name());
  }
  Types types = op.visit(TypeRules(builder, op, operands));
  for (const TensorType& type : types) {
    if (std::ssize(type.shape) > kMaxRank)
      refuse("a tensor has {} axes, and the limit is {}", type.shape.size(), kMaxRank);
    for (const Dim& size : type.shape) {
      if (size.max() < 0) refuse("the shape {} has a negative size", to_string(type.shape));
    }
    // Empty axes count as 1, since strides are products of the others.
    auto bytes = static_cast<double>(size_of(type.dtype));
    for (const Dim& size : type.shape) bytes *= static_cast<double>(std::max<std::int64_t>(size.min(), 1));
    if (bytes > kMaxTensorBytes) {
      refuse("a tensor of {} is past the limit of {}", to_string(type), format_bytes(kMaxTensorBytes));
    }
  }
  return types;
}

}  // namespace kiln
