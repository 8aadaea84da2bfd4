#include "backends/cuda/rewrites/channel_layouts.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "backends/fuser.hpp"
#include "backends/reference/reference.hpp"
#include "ir/compose.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

constexpr std::int64_t kVectorChannels = 8;

/// Each set goes by its least member.
class DisjointSets {
 public:
  std::size_t add() { return parents_.emplace_back(parents_.size()); }
  std::size_t find(std::size_t item) {
    while (parents_[item] != item) item = parents_[item] = parents_[parents_[item]];
    return item;
  }
  void join(std::size_t a, std::size_t b) {
    a = find(a), b = find(b);
    parents_[std::max(a, b)] = std::min(a, b);
  }

 private:
  std::vector<std::size_t> parents_;
};

bool is_float_conv(const Node& node) {
  return node.op.is<op::Conv>() && is_float(node.inputs[0].dtype()) && !is_fp8(node.inputs[0].dtype()) &&
         node.inputs[1].constant() && product(node.inputs[1].shape()) != 0;
}

bool keeps_channels_apart(const Node& node) {
  if (is_float_conv(node)) return node.inputs[1].dim(-1) == 1 && node.inputs[0].dim(-1) == node.output().dim(-1);
  if (const auto* reduce = node.op.as<op::Reduce>())
    return std::ranges::count(reduce->axes, node.output().rank() - 1) == 0;
  return node.op.is<op::Pool>() || is_elementwise(node.op);
}

/// The op for one pixel, if it moves nothing but the axes from `first` on.
std::optional<Op> within_a_pixel(const Node& node, std::size_t first) {
  const Shape &before = node.inputs[0].shape(), &after = node.output().shape();
  if (after.size() <= first || !std::ranges::equal(std::span(before).first(first), std::span(after).first(first)) ||
      !is_static(std::span(after).subspan(first)) || product(std::span(after).subspan(first)) == 0) {
    return std::nullopt;
  }
  Shape pixel = after;
  std::fill_n(pixel.begin(), first, 1);
  if (node.op.is<op::Reshape>()) return op::Reshape{pixel};
  if (const auto* concat = node.op.as<op::Concat>(); concat && std::cmp_greater_equal(concat->axis, first))
    return node.op;
  if (const auto* transpose = node.op.as<op::Transpose>()) {
    if (std::ranges::equal(std::span(transpose->perm).first(first), axis_range(0, std::int64_t(first)))) return node.op;
  }
  if (const auto* slice = node.op.as<op::Slice>(); slice && is_static(slice->starts)) {
    const auto is_one = [](std::int64_t step) { return step == 1; };
    if (std::ranges::all_of(std::span(slice->steps).first(first), is_one))
      return op::Slice{slice->starts, pixel, slice->steps};
  }
  return std::nullopt;
}

class ChannelFlow {
 public:
  explicit ChannelFlow(const Graph& graph) {
    for (const Node* node : graph.nodes()) {
      if (follow_layer(*node) || follow_movement(*node)) continue;
      for (const Value input : node->inputs) pin(input, *node, "it needs the channels in their order");
    }
    for (const Port& port : graph.outputs()) pin(port.value, port.value.node(), "its result is an output");
  }

  std::unordered_map<Value, ChannelLayout> layouts(const Reporter& reporter) {
    std::map<std::size_t, std::vector<Value>> families;
    for (const Value value : used_) families[family_of(value)].push_back(value);
    std::unordered_map<Value, ChannelLayout> all;
    for (const auto& entry : families) {
      const auto is_in_family = [&](Value value) { return family_of(value) == entry.first; };
      if (std::ranges::none_of(entry.second, has_odd_pixels) && std::ranges::none_of(shuffled_, is_in_family)) continue;
      if (const auto pin = std::ranges::find_if(pins_, is_in_family, &Pin::value); pin != pins_.end()) {
        report_decline(reporter, DevicePass::kChannelPacking, pin->value.node(), *pin->reader, pin->why);
      } else {
        all.merge(lay_out(entry.second));
      }
    }
    return all;
  }

 private:
  struct Channel {
    Value stored;
    std::size_t lane;
  };
  struct Pin {
    Value value;
    const Node* reader;
    Objection why;
  };

  /// A single pixel goes to kernels that take any number of channels as well.
  static bool has_odd_pixels(Value value) {
    const Shape& shape = value.shape();
    return shape.back().value() % kVectorChannels != 0 && product(std::span(shape).subspan(1)) != shape.back();
  }

  std::size_t family_of(Value value) { return families_.find(channels_.at(value)[0].lane); }
  /// Whether it is followed, and has its channels on one axis.
  bool is_image(Value value) const {
    return channels_.contains(value) && channels_.at(value)[0].stored.rank() == value.rank();
  }
  void pin(Value value, const Node& reader, Objection why) {
    if (channels_.contains(value)) pins_.push_back({value, &reader, why});
  }
  void use(Value value) {
    if (is_used_.insert(value.id()).second) used_.push_back(value);
  }

  bool follow_layer(const Node& node) {
    const bool mixes = mixes_channels(node);
    if (!mixes && !keeps_channels_apart(node)) return false;
    const Value result = node.output();
    const auto is_alike = [&](Value x) {
      return is_image(x) && x.rank() == result.rank() && x.dim(-1) == result.dim(-1);
    };
    std::vector<Value> operands = node.inputs;
    if (is_product(node.op)) operands.erase(operands.begin() + (mixes ? 0 : 1), operands.begin() + 2);
    if (!mixes && std::ranges::none_of(operands, is_alike)) return false;
    if (mixes && is_image(node.inputs[0])) {
      use(node.inputs[0]);
    } else if (mixes) {
      pin(node.inputs[0], node, "it needs the channels in their order");
    }
    std::vector<Channel> own;
    for (std::int64_t i = 0; i < result.dim(-1).value(); ++i) {
      own.push_back({result, lanes_.add()});
      families_.join(families_.add(), own[0].lane);
    }
    channels_[result] = own;
    use(result);
    for (const Value operand : operands) {
      if (is_alike(operand)) {
        use(operand);
        for (std::size_t i = 0; i < own.size(); ++i) lanes_.join(own[i].lane, channels_.at(operand)[i].lane);
        families_.join(own[0].lane, family_of(operand));
        continue;
      }
      pin(operand, node, "it broadcasts the channels");
      const bool is_uniform = operand.rank() == 0 || (operand.dim(-1) == 1 && own.size() > 1);
      if (!operand.constant() && !is_uniform) pin(result, node, "it has an operand that no convolution makes");
    }
    return true;
  }

  bool follow_movement(const Node& node) {
    if (node.inputs.empty() || node.results.size() != 1 || !channels_.contains(node.inputs[0])) return false;
    const auto pixel_axes = [&](Value x) { return channels_.contains(x) ? channels_.at(x)[0].stored.rank() - 1 : 0; };
    const int first = pixel_axes(node.inputs[0]);
    const std::optional<Op> op = within_a_pixel(node, static_cast<std::size_t>(first));
    if (!op || std::ranges::count(node.inputs, first, pixel_axes) != std::ssize(node.inputs)) return false;
    const auto one_pixel = [&](Value x) {
      Shape shape = x.shape();
      std::fill_n(shape.begin(), first, 1);
      return shape;
    };
    std::vector<Channel> given;
    std::vector<Tensor> numbers;
    for (const Value input : node.inputs) {
      const std::int64_t start = std::ssize(given);
      given.insert(given.end(), channels_.at(input).begin(), channels_.at(input).end());
      numbers.push_back(
          Tensor::from_ints(DType::kInt64, static_sizes(one_pixel(input)), axis_range(start, std::ssize(given))));
      families_.join(family_of(input), given[0].lane);
    }
    const TensorType type{DType::kInt64, one_pixel(node.output())};
    for (const std::int64_t number : reference::evaluate(*op, numbers, {&type, 1})[0].to_ints()) {
      channels_[node.output()].push_back(given[static_cast<std::size_t>(number)]);
    }
    if (node.op.is<op::Transpose>()) shuffled_.push_back(node.output());
    return true;
  }

  /// For each lane, the least one of its bundle. Nothing if a tensor holds a lane twice.
  std::map<std::size_t, std::size_t> bundle_lanes(const std::vector<Value>& values) {
    using Places = std::vector<std::pair<std::size_t, std::size_t>>;
    std::map<std::size_t, Places> places;
    for (const Value value : values) {
      for (const Channel& channel : channels_.at(value)) {
        Places& own = places[lanes_.find(channel.lane)];
        if (!own.empty() && own.back().first == value.id()) return {};
        own.emplace_back(value.id(), channel.stored.id());
      }
    }
    std::map<Places, std::size_t> firsts;
    std::map<std::size_t, std::size_t> bundles;
    for (const auto& [lane, own] : places) bundles[lane] = firsts.try_emplace(own, lane).first->second;
    return bundles;
  }

  /// `values` are a family, with each layer's result before what is made of it. Nothing if padding would cost too much.
  std::unordered_map<Value, ChannelLayout> lay_out(const std::vector<Value>& values) {
    const std::map<std::size_t, std::size_t> bundles = bundle_lanes(values);
    if (bundles.empty()) return {};
    std::unordered_map<Value, ChannelLayout> layouts;
    std::map<std::pair<std::size_t, std::size_t>, std::int64_t> starts;  // Of a bundle in a layer's result.
    std::int64_t needed = 0, taken = 0;
    for (const Value value : values) {
      const std::vector<Channel>& channels = channels_.at(value);
      std::map<std::size_t, std::map<std::size_t, std::int64_t>> sorted;
      for (std::int64_t i = 0; i < std::ssize(channels); ++i) {
        const std::size_t lane = lanes_.find(channels[i].lane);
        sorted[bundles.at(lane)][lane] = i;
      }
      ChannelLayout& layout = layouts[value];
      for (const auto& [bundle, members] : sorted) {
        const Value stored = channels[members.begin()->second].stored;
        const std::int64_t at = std::ssize(layout.channels), size = round_up(std::ssize(members), kVectorChannels);
        const std::int64_t start = starts.try_emplace({stored.id(), bundle}, at).first->second;
        for (const auto& member : members) layout.channels.push_back(member.second);
        layout.channels.resize(at + size, members.rbegin()->second);
        std::vector<ChannelLayout::Piece>& pieces = layout.pieces;
        if (pieces.empty() || pieces.back().stored != stored || pieces.back().start + pieces.back().size != start) {
          pieces.push_back({stored, start});
        }
        pieces.back().size += size;
      }
      needed += round_up(std::ssize(channels), kVectorChannels);
      taken += std::ssize(layout.channels);
    }
    if (taken > 2 * needed) layouts.clear();
    return layouts;
  }

  std::unordered_map<Value, std::vector<Channel>> channels_;
  DisjointSets lanes_, families_;  ///< A family's lanes get new places together, or not at all.
  std::vector<Value> used_;        ///< The results and operands of layers.
  std::set<std::size_t> is_used_;
  std::vector<Value> shuffled_;
  std::vector<Pin> pins_;
};

}  // namespace

bool mixes_channels(const Node& node) { return is_float_conv(node) && node.op.as<op::Conv>()->groups == 1; }

std::unordered_map<Value, ChannelLayout> choose_channel_layouts(const Graph& graph, const Reporter& reporter) {
  return ChannelFlow(graph).layouts(reporter);
}

}  // namespace kiln::cuda
