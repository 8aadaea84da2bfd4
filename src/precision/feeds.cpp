#include "precision/feeds.hpp"

#include <algorithm>
#include <utility>

#include "ir/compose.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// A feed has at most this many rows, and fewer if they hold more than one 3 x 300 x 300 image.
constexpr std::int64_t kMostFeedRows = 8, kMostFeedElements = 1 << 18;
/// A batch whose rows affect each other stays whole up to this size.
constexpr std::int64_t kMostWholeElements = 1 << 21;

Tensor as_input(Tensor tensor, const Port& port) {
  if (!tensor.memory().is_host()) refuse("the input '{}' is not in host memory", printable(port.name));
  Ints shape = tensor.shape();
  const int rank = port.value.rank();
  if (std::ssize(shape) == rank - 1) shape.insert(shape.begin(), 1);
  if (std::ssize(shape) == rank + 1 && shape[0] == 1) shape.erase(shape.begin());
  bool fits = std::ssize(shape) == rank;
  for (int axis = 1; fits && axis < rank; ++axis) {
    fits = !port.value.dim(axis).is_constant() || port.value.dim(axis) == shape[axis];
  }
  if (!fits) {
    refuse("the input '{}' has the shape {}, but the model takes {}", printable(port.name), to_string(tensor.shape()),
           to_string(port.value.shape()));
  }
  tensor = tensor.reshaped(shape);
  const DType dtype = port.value.dtype();
  if (tensor.dtype() == dtype) return tensor;
  Tensor converted = tensor.cast(dtype);
  if (is_float(dtype) ? has_overflowed(tensor, converted) : converted.to_doubles() != tensor.to_doubles()) {
    refuse("the input '{}' holds {} values that the model's {} cannot", printable(port.name), to_string(tensor.dtype()),
           to_string(dtype));
  }
  return converted;
}

Feed as_feed(const Batch& batch, const Graph& graph) {
  const std::vector<Port>& ports = graph.inputs();
  std::vector<std::string> given;
  for (const NamedTensor& entry : batch) given.push_back(entry.name);
  // NumPy names the arrays of an .npz file arr_0, arr_1... if the user did not.
  const bool by_position =
      batch.size() == ports.size() && (ports.size() == 1 || given[0].empty() || given[0] == "arr_0");
  Feed feed;
  for (const Port& port : ports) {
    auto found = std::find_if(batch.begin(), batch.end(),
                              [&](const NamedTensor& entry) { return names_tensor(entry.name, port.name); });
    if (found == batch.end() && by_position) found = batch.begin() + std::ssize(feed);
    if (found == batch.end() && !given.empty() && given[0].empty()) {
      refuse("it has {} arrays, but the model has {} inputs", batch.size(), ports.size());
    }
    if (found == batch.end())
      refuse("it lacks the input '{}'; it has: {}", printable(port.name), printable(join(given)));
    feed.push_back(as_input(found->tensor, port));
  }
  return feed;
}

bool have_equal_rows(const Feed& a, const Feed& b) {
  return std::equal(a.begin(), a.end(), b.begin(), [](const Tensor& p, const Tensor& q) {
    return std::equal(p.shape().begin() + 1, p.shape().end(), q.shape().begin() + 1);
  });
}

/// The sizes along which a node combines elements, or counts them.
Shape mixed_sizes(const Node& node) {
  const Op& op = node.op;
  if (op.is<op::Iota>() || op.is<op::Dims>()) return dims_in(op);
  if (node.inputs.empty()) return {};
  const Value x = node.inputs[0];
  Ints axes;
  if (const auto* a = op.as<op::Reduce>()) axes = a->axes;
  if (const auto* a = op.as<op::Norm>()) axes = a->axes;
  if (const auto* a = op.as<op::Softmax>()) axes = {a->axis};
  if (const auto* a = op.as<op::Cumulate>()) axes = {a->axis};
  if (const auto* a = op.as<op::ArgReduce>()) axes = {a->axis};
  if (const auto* a = op.as<op::TopK>()) axes = {a->axis};
  if (const auto* a = op.as<op::Gather>()) axes = {a->axis};
  if (op.is<op::MatMul>()) axes = {-1};
  if (op.is<op::Recurrent>()) axes = {0};
  if (op.is<op::Conv>() || op.is<op::ConvTranspose>() || op.is<op::Pool>()) axes = axis_range(1, x.rank());
  Shape sizes;
  for (const std::int64_t axis : axes) sizes.push_back(x.dim(axis));
  if (op.is<op::Attention>()) sizes.push_back(node.inputs[1].dim(1));
  const auto* slice = op.as<op::Slice>();
  for (int axis = 0; slice && axis < x.rank(); ++axis) {
    if (slice->sizes[axis] != x.dim(axis) || slice->steps[axis] != 1) sizes.push_back(x.dim(axis));
  }
  return sizes;
}

}  // namespace

std::int64_t rows_in(const Feed& feed) { return feed[0].shape()[0]; }

Feed rows_of(const Feed& feed, std::int64_t first, std::int64_t count) {
  Feed part;
  for (const Tensor& tensor : feed) {
    TensorView view = tensor.view();
    view.data = tensor.as<char>() + tensor.bytes() / rows_in(feed) * first;
    view.shape[0] = count;
    part.push_back(Tensor::copy_of(view));
  }
  return part;
}

Feed joined(Feed feed, const Feed& more) {
  for (std::size_t i = 0; i < feed.size(); ++i) feed[i] = concatenate_rows({feed[i], more[i]});
  return feed;
}

bool rows_interact(const Graph& graph) {
  const Dim& rows = graph.inputs()[0].value.dim(0);
  for (const Node* node : graph.nodes()) {
    for (const Dim& size : mixed_sizes(*node)) {
      const Shape symbols = size.symbols();
      if (std::find(symbols.begin(), symbols.end(), rows) != symbols.end()) return true;
    }
  }
  return false;
}

bool has_batch_axis(const Graph& graph) {
  const std::vector<Port>& ports = graph.inputs();
  return !ports.empty() && std::all_of(ports.begin(), ports.end(), [&](const Port& port) {
    return port.value.rank() > 0 && port.value.dim(0) == ports[0].value.dim(0) && port.value.dim(0).max() > 0;
  });
}

Rebatcher::Rebatcher(const Graph& graph, std::function<void(const Feed&)> consume)
    : graph_(graph), consume_(std::move(consume)) {}

void Rebatcher::push(const Batch& batch) {
  Feed feed = as_feed(batch, graph_);
  if (!has_batch_axis(graph_)) return consume_(feed);
  std::int64_t elements = 0;
  for (const Tensor& tensor : feed) {
    if (tensor.shape()[0] != rows_in(feed)) refuse("its inputs have {} and {} rows", rows_in(feed), tensor.shape()[0]);
    elements += tensor.size();
  }
  if (elements == 0) return;
  // Even one small batch gives several feeds, so that some can be held out.
  std::int64_t wanted = std::min({kMostFeedRows, kMostFeedElements * rows_in(feed) / elements, rows_in(feed) / 4});
  if (elements <= kMostWholeElements && rows_interact(graph_)) wanted = rows_in(feed);
  const Dim& size = graph_.inputs()[0].value.dim(0);
  const std::int64_t fewest = std::max<std::int64_t>(size.min(), 1), each = std::clamp(wanted, fewest, size.max());
  if (!pending_.empty() && !have_equal_rows(pending_, feed)) flush();
  if (!pending_.empty()) feed = joined(std::exchange(pending_, {}), feed);
  for (std::int64_t first = 0; first < rows_in(feed); first += each) {
    const Feed part = rows_of(feed, first, std::min(each, rows_in(feed) - first));
    if (rows_in(part) < fewest) {
      pending_ = part;
    } else {
      consume_(part);
    }
  }
}

void Rebatcher::flush() {
  if (pending_.empty()) return;
  Feed feed = std::exchange(pending_, {});
  const std::int64_t fewest = graph_.inputs()[0].value.dim(0).min();
  while (rows_in(feed) < fewest) feed = joined(feed, feed);
  consume_(rows_of(feed, 0, fewest));
}

std::vector<Feed> FeedSample::offer(const Feed& feed) {
  if (offered_++ % spacing_ != 0) return {feed};
  feeds_.push_back(feed);
  std::size_t bytes = 0;
  for (const Feed& kept : feeds_) {
    for (const Tensor& tensor : kept) bytes += tensor.bytes();
  }
  if (feeds_.size() <= capacity_ && (bytes <= most_bytes_ || feeds_.size() <= 2)) return {};
  std::vector<Feed> dropped;
  for (std::size_t i = 0; const Feed& each : std::exchange(feeds_, {}))
    (i++ % 2 == 0 ? feeds_ : dropped).push_back(each);
  spacing_ *= 2;
  return dropped;
}

}  // namespace kiln
