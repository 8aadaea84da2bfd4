// Writes the source of one kernel, and makes it a Step.
//
// A kernel is a .cuh template over a generated config (device/prelude.cuh). The config holds its sizes, as literals
// where the graph fixes them and as parameters elsewhere, and its readers. A reader, `void name(u32 i, Wide<T>* y)`,
// gives `width` neighbouring elements of a tensor from row-major index `i`, a multiple of `width`. It loads them, or
// does the work of their producer, if producer_fusion has put that in the region.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/jit/config_struct.hpp"
#include "backends/cuda/ops/kernel_family.hpp"

namespace kiln::cuda {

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

  // ---- Expressions, for the config's member functions ----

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
  /// To bytes that are made for this kernel alone.
  std::string own_weights(PackedWeights weights);
  /// To the bytes that another kernel has packed.
  std::string shared_weights(PackedWeights weights);

  /// Its position among the step's inputs.
  std::size_t input_slot(const Operand& operand);
  /// A statement that sets `y[j]` to what `program` makes of `x0[j]`, `x1[j]` and so on.
  std::string call_program(const Program& program, const std::vector<DType>& inputs);

  // ---- Definitions ----

  ConfigStruct& config() { return config_; }
  /// Makes the kernel include a header that its readers need.
  void include(std::string_view path);
  /// Defines the member function `name()`.
  void define_size(std::string_view name, const Dim& dim);
  /// The same for a count of items in the result's order, less those of any skipped rows. The kernel's grid is for
  /// them all, and it must leave the others alone.
  void define_kept_size(std::string_view name, const Dim& items);
  /// For a kernel that runs only on so few rows that none is skipped.
  void keep_all_rows() { skips_rows_ = true; }
  /// Gives `reader` the name by which the template calls it.
  void name_reader(std::string_view name, std::string_view reader);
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
  /// Defines the end of the kernel, at one width. `fetch(i, extras)` reads `operands`, and
  /// `write(i, extras, x)` stores at `i` what `program` makes of `x`, of type `computed`, and of them.
  void define_write(DType computed, Program program, std::vector<Operand> operands, const Operand& result, int width);
  /// The same, to store the elements as they are.
  void define_write(DType computed, const Operand& result, int width);
  /// Whether `fetch` gives the same again after `period` results, within each `run` of them.
  bool extras_repeat(const Dim& period, const Dim& run) const;

  /// For a product in the middle of a kernel, whose epilogue reads only constants by channel. For the name "expanded",
  /// `fetch_expanded(channel, constants)` fills an ExpandedConstants for two channels, and `finish_expanded(constants,
  /// sums, y)` runs the epilogue on them. With no product, only the struct is defined.
  void define_stage(std::string_view name, const Node* product);

  template <class Variant>
  Step finish(KernelFamily<Variant> family) && {
    return std::move(*this).finish_any(erase_variant_type(std::move(family)));
  }

 private:
  friend class GeneratedKernel;
  bool is_computed(Value buffer) const;
  std::string read_concat(const Node& node, int width);
  std::string at_width(const std::string& narrow, DType dtype, int from, int to);
  std::string store_results(const Program& program, const std::vector<DType>& inputs, const Operand& target, int width);
  void define_begin();
  Step finish_any(AnyKernelFamily family) &&;

  const Region* region_;
  const Lowering* lowering_;
  Device* device_;
  Step step_;
  std::optional<Follower> follower_;
  std::string preamble_;  ///< What stands before the config: includes, and element-wise programs.
  ConfigStruct config_;
  std::vector<Operand> extras_;
  Shape sizes_;
  Shape extents_;  ///< The element counts that an int must hold.
  PackedWeights weights_;
  int functions_ = 0;
  bool shares_weights_ = false, skips_rows_ = false;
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
/// Whether it is a packed weight that its readers decode, with or without fusion.
bool is_decoded_in_place(Value buffer);
/// Whether `Generator::compute` takes this node.
bool can_compute(const Node& node);

}  // namespace kiln::cuda
