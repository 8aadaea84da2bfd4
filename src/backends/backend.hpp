// What the runtime asks of a device.
//
// A back end fuses nodes into Regions and lowers those to Steps, once for all shapes. For each new set of input shapes,
// a context binds every step to a Launch, and a Queue records those of a segment as a Sequence, which then runs any
// number of times.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/operand.hpp"
#include "backends/region.hpp"
#include "backends/steering.hpp"
#include "ir/builder.hpp"
#include "kiln/config.hpp"
#include "support/reporter.hpp"

namespace kiln {

class Fuser;
class Queue;
struct ElementwiseWork;

/// A step's operands for one set of shapes. Strides are always filled in. Addresses may change from one run to the
/// next, and are null while a kernel is asked for a Launch. A buffer is aligned to 256 bytes if the runtime made it,
/// and to `Backend::alignment()` if the caller did; an operand's offset comes on top of that.
struct Arguments {
  std::vector<TensorView> inputs, outputs;
  Ints input_offsets, output_offsets;  ///< The operands' offsets in elements; already included in their addresses.
  void* workspace = nullptr;
  /// Where a GPU kernel reports a Fault, which it adds to `fault_tag`. Null in a trial, whose data means nothing.
  std::uint64_t* fault_word = nullptr;
  std::uint64_t fault_tag = 0;
  const std::int64_t* skipped_rows = nullptr;  ///< On the device: see skipped_rows.hpp. Null where none are.
};

/// A kernel prepared for one set of shapes, owned by one context.
class Launch {
 public:
  virtual ~Launch() = default;
  /// Scratch memory that it needs during `run`, and that holds nothing between runs.
  virtual std::size_t workspace_bytes() const { return 0; }
  /// Must not allocate. Never called if all the outputs are empty.
  virtual void run(const Arguments& arguments, Queue& queue) = 0;
};

/// The code and packed weights of one step. It takes any shapes, and is shared by every context.
class Kernel {
 public:
  virtual ~Kernel() = default;
  /// As `kiln inspect` shows it.
  virtual std::string name() const = 0;
  /// The memory that its own copy of the weights takes.
  virtual std::size_t weight_bytes() const { return 0; }
  /// Whether it does nothing at these sizes, since another step then does its work.
  virtual bool is_idle(const Bindings& /*symbols*/) const { return false; }
  /// Whether it heeds `Arguments::skipped_rows`.
  virtual bool skips_rows() const { return false; }
  /// Whether a buffer that it reads or writes may move to `place`, a window on another, after it was lowered.
  virtual bool follows_buffer_to(const Operand& /*place*/) const { return false; }
  /// The code that was generated for it, if any.
  virtual std::string source() const { return {}; }
  /// Never times or compiles anything. `symbols` evaluates any Dims among the op's attributes.
  virtual std::unique_ptr<Launch> bind(const Arguments& shapes, const Bindings& symbols) const = 0;
};

/// One layer of a plan.
struct Step {
  /// The nodes whose work it does, the one that names the layer first.
  std::vector<const Node*> nodes;
  /// The runtime brings a constant that is listed here to the device. Weights that the kernel packs are not listed.
  std::vector<Operand> inputs;
  /// Windows on the buffers of its nodes' results.
  std::vector<Operand> outputs;
  std::shared_ptr<Kernel> kernel;
  /// What it computes in, where that is not what its operands' type says: "tf32", "fp32 (fp16 weights)".
  std::string precision = {};
};

struct Call {
  const Step* step = nullptr;
  std::unique_ptr<Launch> launch;
  Arguments arguments;
};

/// The calls of one segment, ready to run. Between runs the runtime may change the addresses in their arguments.
class Sequence {
 public:
  virtual ~Sequence() = default;
  virtual void run() = 0;
};

/// Runs work in order, for one context: a CUDA stream, or the calling thread and its helpers.
class Queue {
 public:
  virtual ~Queue() = default;
  /// `calls` outlive the result. The default runs them one by one.
  virtual std::unique_ptr<Sequence> record(std::span<Call> calls);
  /// Copies in the queue's order. Host memory is free to change, or holds its bytes, once this returns.
  virtual void copy(void* to, Memory to_memory, const void* from, Memory from_memory, std::size_t bytes);
  virtual void synchronize() {}
  /// The milliseconds that the work enqueued by `work` takes on the device. Waits for it.
  virtual double time(const std::function<void()>& work);
  /// Memory for a result that the caller will own, usable in the queue's order. It may outlive the back end.
  virtual std::shared_ptr<void> allocate_result(std::size_t bytes);
  /// Orders later work after what was enqueued so far, and puts it on the caller's `stream`, or with none on the
  /// queue's own. Recorded sequences stay valid. Call it before each run.
  virtual void use_stream(std::optional<void*> /*stream*/) {}
  /// Whether the caller was capturing that stream into a graph of its own, which will use the same addresses again.
  virtual bool is_captured() const { return false; }
  /// Gives that graph a share in `memory`, whose deleter may then run on any thread.
  virtual void keep_for_capture(const std::shared_ptr<const void>& /*memory*/) {}
  /// Where its kernels, which cannot throw, report the first fault: host memory that the device can write. Or null.
  virtual std::uint64_t* fault_word() const { return nullptr; }
  /// The `cudaStream_t` that work now goes to, for a custom kernel. Its context is current while `work` runs.
  virtual void with_stream(const std::function<void(void*)>& work) { work(nullptr); }
};

/// Kernel choices and compiled code, by key. It is saved in the engine, and only ever a cache.
using KernelCache = std::map<std::string, std::string, std::less<>>;

/// What a back end knows while it plans one graph.
struct Lowering {
  const Graph& graph;
  /// The shapes to tune for: `opt` first, then others from across the profile. Every symbol is bound in each, those
  /// that are known only at run time by a guess.
  const std::vector<Bindings>& shapes;
  /// Whether a later step, or the caller, reads a value's own buffer.
  std::function<bool(Value)> is_needed;
  /// Call once a constant is packed: a loaded engine then gives its pages back.
  std::function<void(const Tensor&)> release;
  std::optional<Dim> skipped_rows = {};  ///< See skipped_rows.hpp.
};

/// Offers nodes to the region that the Fuser is forming.
struct FusionPass {
  DevicePass name;
  std::function<void(Fuser&)> run;
};

/// Steps bound to real memory, so that a tuner can time kernels among their neighbours. Buffers start as zeros.
struct Trial {
  std::vector<Call> calls;
  std::vector<std::shared_ptr<void>> memory;
};

struct BackendOptions {
  /// `optimization_level` is 0 in a load, which never times anything.
  Config config;
  Reporter reporter;
  /// Filled by a build, and read by a load. It outlives the back end.
  KernelCache* cache = nullptr;
  bool loading = false;
};

struct WeightBlock {
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;
  /// "cpu", "cuda:0" or "reference".
  virtual std::string name() const = 0;
  /// Differs wherever a KernelCache would not carry over, as on another kind of GPU.
  virtual std::string fingerprint() const = 0;
  /// Why a cache with the same fingerprint is of no use here all the same; empty if it is.
  virtual std::string rejects(const KernelCache& /*cache*/) const { return {}; }
  virtual Memory memory() const { return Memory::host(); }
  /// What kernels may assume of a caller's buffer, beyond its elements' own alignment. Others are staged.
  virtual std::size_t alignment() const { return 1; }
  /// Aligned to 256 bytes. It may outlive the back end. Says how much was needed if it fails.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) const;
  /// The most memory that blocks of these sizes take from the device. The default is their sum.
  virtual std::size_t footprint(std::span<const std::size_t> blocks) const;
  /// The device memory that its kernels take beyond their `weight_bytes`, as for their code.
  virtual std::size_t overhead_bytes() const { return 0; }
  virtual std::unique_ptr<Queue> create_queue() const = 0;
  /// Null where the host steers all control flow.
  virtual std::unique_ptr<Steering> create_steering(Queue& /*queue*/) const { return nullptr; }
  /// For a device whose callers may capture its work: all the memory that its kernels packed weights into, in the order
  /// of packing, so that a refit can keep their addresses.
  virtual std::optional<std::vector<WeightBlock>> weight_blocks() const { return std::nullopt; }
  /// Waits for all work on the device, the caller's included.
  virtual void wait_until_idle() const {}
  /// See `Engine::mark`.
  virtual std::function<void(void*)> mark(void* /*stream*/) const {
    return [](void*) {};
  }
  /// Enqueues a row-major copy of `from` in the type `dtype`, within the device's memory, and sets the 32-bit word at
  /// `doubt`, unless that is null, if a value may not have survived. False if the device leaves this to the host.
  virtual bool convert(Queue& /*queue*/, const TensorView& /*from*/, void* /*to*/, DType /*dtype*/,
                       void* /*doubt*/) const {
    return false;
  }
  /// Enqueues a check of float32 `inputs`, each [rows, length] in the device's memory. It reports Fault::kFaintInput
  /// if one row of them all has a peak between 0 and `least_peak`. False if the device leaves this to the host.
  virtual bool report_faint_rows(Queue& /*queue*/, std::span<const TensorView> /*inputs*/,
                                 double /*least_peak*/) const {
    return false;
  }

  /// Rewrites the optimised graph for this device, if it wants to. The types of inputs and outputs stay.
  virtual std::optional<Graph> prepare(const Graph& /*graph*/) const { return std::nullopt; }
  /// Why the device cannot run `node`, or nothing if it can. A composite that it declines is decomposed, and any other
  /// node goes to the fallback. Inputs, constants and ops that decide sizes are the runtime's, and never asked about.
  virtual std::optional<std::string> declines(const Node& node) const = 0;
  /// In the order of DevicePass.
  virtual std::vector<FusionPass> fusion_passes() const { return {}; }
  /// The steps that fill the buffers of the root's results. Called from the last node to the first, and only for a node
  /// with a result that is needed and that no step writes yet: one that a step looked through or fused is skipped. A
  /// step may also write a member's results, if no node before the root reads them.
  virtual std::vector<Step> lower(const Region& region, const Lowering& lowering) = 0;
  /// A step for one of a Concat's copies. Only asked of a back end that lowers them all to one step.
  virtual Step lower_copy(const Node& concat, const ElementwiseWork& copy, const Lowering& lowering);
  /// Called once with this back end's steps, in running order, before any is bound: the place to compile, tune and
  /// pack. `trial` binds them all at one of `lowering.shapes`; it needs every kernel to be ready for `bind`.
  virtual void finish(std::span<Step* const> /*steps*/, const Lowering& /*lowering*/,
                      const std::function<Trial(const Bindings&)>& /*trial*/) {}
  /// Whether `finish` raced steps against each other, so that the plan is only a trial. Its cache then holds the
  /// winners, and planning again leaves the others out.
  virtual bool has_raced() const { return false; }
};

/// The arguments of a step at one set of shapes, with null addresses.
Arguments arguments_of(const Step& step, const Bindings& symbols, Memory memory);

/// The work of an element-wise node, or of a Reshape, Transpose, Slice or Expand that must be a copy, as one Program
/// over strided inputs that broadcast to the output.
struct ElementwiseWork {
  Program program;
  std::vector<Operand> inputs;
  Operand output;
};
/// Empty for any other node, but for a Concat or an Append, which give one copy for each part. An Append's come last
/// first, and its outputs are those for a `spare` of 0.
std::vector<ElementwiseWork> elementwise_work(const Node& node);
/// A Concat's copies, with one for each run of parts that already lie side by side in a buffer.
std::vector<ElementwiseWork> concat_copies(const Node& node);

}  // namespace kiln
