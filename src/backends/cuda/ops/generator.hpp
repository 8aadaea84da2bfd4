// Writes the source of one kernel, and makes it a Step.
//
// A kernel is a .cuh template behind generated text. That text holds its sizes, as literals where the graph fixes them
// and as parameters elsewhere, and its readers. A reader, `void name(const Params& p, u32 i, Wide<T>* y)`, gives
// `width` neighbouring elements of a tensor from row-major index `i`, a multiple of `width`. It loads them, or does the
// work of their producer, if producer_fusion has put that in the region.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/device.hpp"

namespace kiln::cuda {

/// How one variant runs at one set of shapes.
struct LaunchPlan {
  /// The template is compiled for each, with PHASE defined as its position. Their number depends on the variant alone.
  std::vector<LaunchShape> phases;
  std::size_t workspace_bytes = 0;
};

struct KernelFamily {
  std::string name;                ///< Of the template below ops/, without ".cuh". Its last part names the entry point.
  std::vector<std::string> knobs;  ///< Macros; a variant is a value for each.
  /// The variants worth timing, the likeliest first. Called only while lowering.
  std::function<std::vector<Ints>(const Bindings&)> candidates;
  std::function<LaunchPlan(const Ints& variant, const Bindings&)> plan;
};

/// A Map or the like that reads nothing of its input `slot` but the element at its own index.
struct Follower {
  ElementwiseWork work;
  std::size_t slot = 0;
  bool keeps_operand = false;  ///< Whether later steps read that input too, so that it is stored as well.
};

class Generator {
 public:
  /// For the kernel of `node`, which is in the job's region.
  Generator(const Node& node, const RegionJob& job);

  const Node& node() const { return *step_.nodes.front(); }
  const DeviceProperties& gpu() const { return device_->properties(); }
  Device& device() const { return *device_; }
  const Lowering& lowering() const { return *lowering_; }
  const Region& region() const { return *region_; }

  // ---- Expressions, in terms of `const Params& p` ----

  /// An int.
  std::string size(const Dim& dim);
  std::string long_size(const Dim& dim);
  /// The int offset of row-major element `index` of a window.
  std::string offset(std::string_view index, const Shape& shape, const Shape& strides);
  /// Typed pointers.
  std::string input(const Operand& operand);
  std::string output(const Operand& operand);
  /// To a dense copy, as `dtype`, of the `window` on a constant.
  std::string weights(const Tensor& constant, const TensorView& window, DType dtype);
  /// To the bytes that another kernel has packed.
  std::string shared_weights(PackedWeights weights);

  // ---- Definitions ----

  void append(std::string_view text) { text_ += text; }
  void define(std::string_view macro, std::string_view expression);
  void define(std::string_view macro, const Dim& dim) { define(macro, size(dim)); }
  void define_type(std::string_view name, DType dtype);
  /// Defines a reader with this body, and returns its name.
  std::string reader(DType dtype, std::string_view body);
  /// A reader of a window. List it in fusion/producers.cpp, so that its producer can be fused.
  std::string read(const Operand& window, int width);
  /// A reader that does the work of `node`, which `can_compute`. It leaves 16-bit results unrounded.
  std::string compute(const Node& node, int width);
  /// A reader that does element-wise work.
  std::string compute(const ElementwiseWork& work, int width);
  /// Statements for a reader, which round its elements `y` as storing the result of `producer` would.
  std::string round_result(const Node& producer, int width) const;
  /// Lists `node` among those whose work the step does.
  void take_over(const Node& node);

  /// Makes the kernel write the result of `node`, whose operand it computes, instead of that operand.
  void follow_with(const Node& node, Follower follower);
  /// Defines the end of the kernel, at one width. `fetch(p, i, Extras<width>&)` reads `operands`, and
  /// `write(p, i, extras, x)` stores at `i` what `program` makes of `x`, of type `computed`, and of them.
  void define_write(DType computed, Program program, std::vector<Operand> operands, const Operand& result, int width);
  /// The same, to store the elements as they are.
  void define_write(DType computed, const Operand& result, int width);

  Step finish(KernelFamily family) &&;

 private:
  friend class GeneratedKernel;
  bool is_computed(Value buffer) const;
  std::string read_concat(const Node& node, int width);
  std::string at_width(const std::string& narrow, DType dtype, int from, int to);
  std::string call_program(const Program& program, const std::vector<DType>& inputs);
  std::string store_results(const Program& program, const std::vector<DType>& inputs, const Operand& target, int width);
  std::string full_text() const;

  const Region* region_;
  const Lowering* lowering_;
  Device* device_;
  Step step_;
  std::optional<Follower> follower_;
  std::string text_;
  Shape sizes_;
  Shape extents_;  ///< The element counts that an int must hold.
  PackedWeights weights_;
  int functions_ = 0;
  bool shares_weights_ = false;
};

/// The most elements that a tensor may have: kernels index with an int.
constexpr std::int64_t kMaxElements = (std::int64_t{1} << 31) - 4096;

bool divides(std::int64_t divisor, const Dim& dim);
/// The largest power of two, up to `limit`, that divides `dim` in every run.
int width_dividing(const Dim& dim, int limit);
/// The elements in 16 bytes, but no more than 8.
int vector_limit(DType dtype);
/// The widest aligned vectors, up to `limit`, in which the window can be moved.
int contiguous_width(const Operand& window, int limit);
Operand broadcast_to(const Operand& operand, const Shape& shape);
/// The product of the sizes from axis `first` up to, but not including, `last`.
Dim product_of(const Shape& shape, std::size_t first, std::size_t last = std::string::npos);
/// One thread an item.
LaunchShape launch_over(std::int64_t items, std::int64_t threads);

/// Whether kernels have the types of an Unpack's operands.
bool can_decode(const Node& unpack);
/// Whether `Generator::compute` takes this node.
bool can_compute(const Node& node);

}  // namespace kiln::cuda
