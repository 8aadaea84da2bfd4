// Grows a graph from a seed, one random step at a time. A graph of fewer steps is a prefix of the longer one.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "harness/harness.hpp"

namespace kiln::harness {

/// A float value that later steps may read.
struct Item {
  Value value;
  /// Every back end and precision gives these very numbers, so a comparison or a rounding of them has one answer.
  bool exact = false;
};

/// What a graph is like. That decides its first input, and the steps that it mostly takes.
enum class Kind {
  kAny,
  kNetwork,       ///< Convolutions, on images that are large enough for the tiled kernels.
  kLargeImage,    ///< A few of them, on an image that outgrows a cache or a block's registers.
  kSequence,      ///< A transformer's layers on [batch, length, features], sometimes with hundreds of keys.
  kStream,        ///< The same with state. Its runs follow each other, at one batch.
  kPaddedTokens,  ///< The same with a `padding_mask`. No step lets a real token see the padding.
};

class Generator;
/// A step reads `x` and keeps what it makes. It does nothing if `x` does not suit it.
using Step = void (*)(Generator& g, const Item& x);

class Generator {
 public:
  /// Without `exact_inputs`, as in INT8 and FP8, no value counts as exact.
  Generator(Model& model, DType float_type, std::uint64_t seed, bool exact_inputs);

  /// Adds `steps` steps. The outputs are whatever nothing reads, and some values that something does.
  void grow(int steps);
  Kind kind() const { return kind_; }
  const std::vector<Item>& items() const { return items_; }

  // ---- For the steps ----

  std::int64_t between(std::int64_t low, std::int64_t high);
  bool chance(double probability);
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  int axis_of(Value x) { return static_cast<int>(between(0, x.rank() - 1)); }
  Ints axes_of(Value x);
  /// Odd sizes, and those on either side of a vector's width.
  std::int64_t width();
  /// A multiple of 1/4 in [-2, 2], which every float type holds.
  double number() { return static_cast<double>(between(-8, 8)) / 4; }

  Item input(const Shape& shape);
  /// Often the same weight as the last of this shape, so that twins differ in an attribute alone.
  Value weight(const Ints& shape, double magnitude = 1);
  /// Something that broadcasts to `x`: an earlier value, an input, a weight or a literal.
  Item partner(Value x);
  /// Offers a result to later steps. One that is not a float, or is too large, only becomes an output.
  void keep(Value value, bool exact = false);
  /// Returns `value`, and sometimes keeps it, so that a fusion meets a second reader of a result in its middle.
  Value maybe_keep(Value value);

  /// Whether `x` is [batch, length, ...] with the first input's sizes.
  bool has_tokens(Value x) const;
  /// Whether the first run has hundreds of tokens.
  bool has_long_tokens() const { return has_long_tokens_; }
  /// In a stream: the length of all earlier runs together, and that with this run's under a name of its own.
  const Dim& past() const { return past_; }
  Dim total();
  /// Makes `next` the value of the input `state` in the next run.
  void carry(Value state, Value next);

  Model& m;
  const DType dtype;
  /// Of padded tokens: bool [batch, length].
  Value is_real;
  /// Whether most dense layers have weights in 8 bits or fewer.
  bool packs_weights = false;
  /// What the graph itself lets an engine lose, by rounding weights or their operands to integers.
  double allowed_error = 0;
  /// The type from which products take their weights, as in a quantised model.
  std::optional<DType> quantised_weights;
  /// Whether a step may turn one NaN into several, as Winograd's transforms do.
  bool spreads_nan = false;

 private:
  Shape first_shape();
  Shape first_tokens();
  Step next_step();
  void output(Value value);
  Dim dynamic(const std::string& name, const Ints& runs);
  Shape loosened(Shape shape);
  bool is_small(Value value) const;

  std::mt19937_64 random_;
  bool exact_inputs_;
  Kind kind_;
  std::int64_t most_elements_;
  bool has_long_tokens_ = false;
  Dim past_;
  std::map<std::string, Ints, std::less<>> runs_;  ///< The values that each dynamic size takes.
  Bindings largest_;
  std::vector<Item> items_;
  std::vector<Value> results_;
  std::map<std::pair<Ints, double>, Value> weights_;
};

std::vector<Step> arithmetic_steps();
std::vector<Step> movement_steps();
std::vector<Step> layer_steps();
std::vector<Step> network_steps();
std::vector<Step> block_steps();
std::vector<Step> large_image_steps();
std::vector<Step> composite_steps();
/// Those that suit padded tokens too.
std::vector<Step> token_steps();
std::vector<Step> stream_steps();
void step_attention(Generator& g, const Item& item);
void step_recurrent(Generator& g, const Item& item);

/// They keep a sum of `terms` products as large as one operand.
Value random_weights(Generator& g, const Ints& shape, std::int64_t terms, int output_axis);
/// The same as [rows, depth], in 8 bits or fewer.
Value packed_rows(Generator& g, std::int64_t rows, std::int64_t depth);
/// A dense layer on the last axis, whose size must be fixed.
Value project(Generator& g, Value x, std::int64_t width);
/// Runs `layer`, which takes channels last, on an image in either layout, and keeps the result.
void on_image(Generator& g, Value x, const std::function<Value(Value)>& layer);
/// Padded enough to fit the smallest input, but never by a whole window.
Window random_window(Generator& g, Value x, Ints& kernel, bool dilates);

inline bool is_narrow(const Dim& size) { return size.is_constant() && size.value() > 0 && size.value() <= 128; }

/// Whether `axis` has at least one element in every run.
inline bool is_filled(Value x, int axis) { return x.dim(axis).min() > 0; }

}  // namespace kiln::harness
