#include "backends/cpu/depthwise.hpp"

#include <utility>

#include "backends/cpu/gemm.hpp"
#include "backends/cpu/product_kernel.hpp"
#include "support/format.hpp"

namespace kiln::cpu {
namespace {

/// Sums of this many products of bytes are exact in float32, which is what integer layers compute in here.
constexpr Index kMaxExactTaps = (1 << 24) / (255 * 255);

Index group_size(const Product& product) { return product.weights->shape[1]; }
Index channel_count(const Product& product) { return product.groups * group_size(product); }

class DepthwiseKernel final : public CpuKernel {
 public:
  DepthwiseKernel(const std::shared_ptr<Device>& device, DepthwiseChain chain)
      : CpuKernel(device), product(std::move(chain.depthwise)) {
    if (chain.expand) expand.emplace(device, std::move(*chain.expand), true);
    if (chain.project) project.emplace(device, std::move(*chain.project), true);
  }

  std::string name() const override {
    return format("{}depthwise{}_{}", expand ? "conv_" : "", project ? "_conv" : "", device().set.name);
  }
  std::size_t weight_bytes() const override {
    return own_bytes() + 4 * columns.size() + (expand ? expand->weight_bytes() : 0) +
           (project ? project->weight_bytes() : 0);
  }
  bool takes_windows() const override { return true; }
  void allow_shortcuts(const Bindings& symbols) override {
    if (expand) expand->allow_shortcuts(symbols);
    if (project) project->allow_shortcuts(symbols);
  }
  void pack(WeightArena& arena, const std::function<void(const Tensor&)>& release) override;
  Runner plan(const Arguments& shapes, const Bindings& symbols) const override;

  Product product;
  std::optional<ProductKernel> expand, project;
  std::shared_ptr<std::byte> weights;
  std::vector<std::int32_t> columns;  ///< See DepthwiseRow.

 private:
  bool takes_columns() const {
    return device().set.vnni && device().routines.lanes == kMaxLanes && product.left_type() == DType::kUInt8 &&
           product.weights->dtype == DType::kInt8 && product.kernel == Ints{3, 3} && group_size(product) == 1;
  }
  void pack_columns();
  std::size_t own_bytes() const {
    return static_cast<std::size_t>(4 * round_up(channel_count(product), device().routines.lanes) *
                                    product.weights->shape[2]);
  }
};

void DepthwiseKernel::pack_columns() {
  const Index lanes = device().routines.lanes, channels = channel_count(product);
  for (Index next = 0; next < channels; next += lanes) {
    for (Index x = 0; x < 3; ++x) {
      const std::uint8_t* top = product.weights->as<std::uint8_t>() + std::min(next, channels - lanes) * 9 + x;
      for (Index lane = 0; lane < lanes; ++lane, top += 9) columns.push_back(top[0] | top[3] << 8 | top[6] << 16);
    }
  }
}

void DepthwiseKernel::pack(WeightArena& arena, const std::function<void(const Tensor&)>& release) {
  if (expand) expand->pack(arena, release);
  const Index lanes = device().routines.lanes, channels = channel_count(product), group = group_size(product);
  const Index taps = product.weights->shape[2];
  std::vector<float> source(static_cast<std::size_t>(channels * taps));
  convert_elements(product.weights->data, product.weights->dtype, source.data(), DType::kFloat32, channels * taps);
  if (takes_columns()) pack_columns();
  release(product.weights_owner);
  weights = arena.take(own_bytes());
  auto* to = reinterpret_cast<float*>(weights.get());
  for (Index next = 0; next < channels; next += lanes) {
    const float* from = source.data() + std::min(next, channels - lanes) * taps;
    for (Index turn = 0; turn < group; ++turn) {
      for (Index tap = 0; tap < taps; tap += group) {
        for (Index lane = 0; lane < lanes; ++lane) {
          // The rotations that are still to come take this lane's sum to that output.
          const Index member = lane & (group - 1), output = lane - member + ((member + turn + 1) & (group - 1));
          *to++ = from[output * taps + tap + member];
        }
      }
    }
  }
  if (project) project->pack(arena, release);
}

/// The step's inputs are those of each product in turn. A left operand that the chain makes itself is left out, and
/// the place before that product's other inputs stands for it.
class DepthwiseRun {
 public:
  DepthwiseRun(const DepthwiseKernel& kernel, const Arguments& shapes, const Bindings& symbols, Workspace& workspace)
      : kernel_(&kernel), channels_(channel_count(kernel.product)) {
    Device& device = kernel.device();
    const Product& product = kernel.product;
    const std::span<const TensorView> all = shapes.inputs;
    const auto made = [&](Value value) { return dense_view(value.dtype(), evaluate(value.shape(), symbols)); };
    const TensorView in = kernel.expand ? made(product.node->inputs[0]) : all[0];
    const TensorView out = kernel.project ? made(product.node->output()) : shapes.outputs[0];
    own_inputs_ = kernel.expand ? kernel.expand->product().inputs.size() - 1 : 0;
    project_inputs_ = own_inputs_ + product.inputs.size() - 1;

    const std::vector<Slide> slides = product.slides(in.shape, out.shape, symbols);
    down_ = slides.size() == 3 ? slides[1] : Slide{1, 1};
    across_ = slides.back();
    images_ = slides[0].out;
    strides_ = {in.strides[0], in.strides[1], in.strides[slides.size() - 1]};
    const bool integers = in.dtype != DType::kFloat32;
    if (integers) pixels_ = in.dtype == DType::kUInt8 ? Pixels::kUInt8 : Pixels::kInt8;
    const auto inputs = all.subspan(own_inputs_, product.inputs.size());
    epilogue_ = Epilogue(device.routines, product.epilogue, product.sum_type(), inputs, out,
                         integers ? Epilogue::Reach::kBytes : Epilogue::Reach::kFloats);
    if (kernel.expand && in.size() > 0) {
      const Product& first = kernel.expand->product();
      expand_.emplace(device, first, all.first(own_inputs_ + 1), first.weights->shape, in, symbols, workspace, true);
    }
    if (kernel.project) {
      const Product& last = kernel.project->product();
      std::vector<TensorView> views(all.begin() + static_cast<std::ptrdiff_t>(project_inputs_), all.end());
      views[0] = out;
      project_.emplace(device, last, views, last.weights->shape, shapes.outputs[0], symbols, workspace, true);
    }
    divide_work(workspace);
  }

  void operator()(const Arguments& arguments) const {
    const std::byte* left = address(arguments.inputs[0]);
    if (expand_) left = expand_->stage(left, arguments.workspace);
    const Head head = epilogue_.head({arguments.inputs.data() + own_inputs_});
    const Index rows = images_ * down_.out;
    kernel_->device().pool.run(row_parts_ * col_parts_, [&](Index task, int thread) {
      const Index r = task / col_parts_, c = task % col_parts_;
      Band band = {arguments, head, left, thread, across_.out * c / col_parts_, across_.out * (c + 1) / col_parts_};
      for (Index row = rows * r / row_parts_; row < rows * (r + 1) / row_parts_; ++row) run_row(band, row);
    });
  }

 private:
  struct Band {
    const Arguments& arguments;
    const Head& head;
    const std::byte* left;
    int thread;
    Index first_x, end_x;
    Index next_row = 0;  ///< Input rows from here on, counted over all images, are not in the ring yet.
  };

  void divide_work(Workspace& workspace) {
    const Device& device = kernel_->device();
    const Index rows = images_ * down_.out, threads = device.pool.threads();
    Index wanted = device.tasks_for(rows * across_.out * channels_ * (kernel_->product.weights->shape[2] + 8) / 12);
    if (expand_) {
      // Each band makes the rows at its edges again, so bands are tall.
      ring_rows_ = (down_.kernel - 1) * down_.dilation + 1;
      ring_ = workspace.per_thread(4 * ring_rows_ * across_.in * channels_);
      wanted = std::min(wanted, threads * std::max<Index>(1, rows * down_.stride / (threads * 16 * ring_rows_)));
    } else if (rows < threads) {
      col_parts_ = std::clamp<Index>(across_.out / 64, 1, wanted);
    }
    row_parts_ = std::min(rows, wanted);
    const Index row_bytes = 4 * ceil_div(across_.out, col_parts_) * channels_;
    if (pixels_ != Pixels::kFloats) sums_ = workspace.per_thread(4 * channels_ * kDepthwiseTile);
    if (!epilogue_.is_direct()) results_ = workspace.per_thread(row_bytes);
    if (project_) middle_ = workspace.per_thread(row_bytes);
  }

  const void* input_row(Band& band, Index image, Index y) const {
    if (ring_rows_ == 0)
      return band.left + (image * strides_[0] + y * strides_[1]) * (pixels_ == Pixels::kFloats ? 4 : 1);
    const Index row = image * down_.in + y, row_size = across_.in * channels_;
    float* ring = ring_.in<float>(band.arguments.workspace, band.thread);
    // With dilation, the rows between this output row's taps are made too: the next ones need them.
    if (down_.dilation == 1) band.next_row = std::max(band.next_row, row);
    for (Index r = std::max(band.next_row, row - ring_rows_ + 1); r <= row; band.next_row = ++r) {
      // The output's base is placed so that row `r` lands in its place in the ring.
      const Addresses addresses = {band.arguments.inputs.data(),
                                   reinterpret_cast<std::byte*>(ring + (r % ring_rows_ - r) * row_size)};
      expand_->run_rows({band.left, kernel_->expand->packed().data(), addresses, band.arguments.workspace},
                        r * across_.in, across_.in, band.thread);
    }
    return ring + row % ring_rows_ * row_size;
  }

  /// All but where its results go.
  DepthwiseRow task_for(Band& band, Index row) const {
    DepthwiseRow task;
    task.pixels = pixels_;
    task.padding = static_cast<float>(kernel_->product.conv->pad_value);
    for (Index tap = 0; tap < down_.kernel; ++tap) {
      const Index y = row % down_.out * down_.stride + tap * down_.dilation - down_.pad;
      task.rows[tap] = y >= 0 && y < down_.in && across_.in > 0 ? input_row(band, row / down_.out, y) : nullptr;
    }
    task.weights = reinterpret_cast<const float*>(kernel_->weights.get());
    task.columns = kernel_->columns.empty() ? nullptr : kernel_->columns.data();
    task.kernel_height = down_.kernel;
    task.kernel_width = across_.kernel;
    task.stride = across_.stride;
    task.dilation = across_.dilation;
    task.pad = across_.pad - band.first_x * across_.stride;
    task.width = across_.in;
    task.out_width = band.end_x - band.first_x;
    task.pixel_stride = ring_rows_ == 0 ? strides_[2] : channels_;
    task.channels = channels_;
    task.group = group_size(kernel_->product);
    task.head = band.head;
    task.sums = sums_.in<float>(band.arguments.workspace, band.thread);
    return task;
  }

  void run_row(Band& band, Index row) const {
    const Arguments& arguments = band.arguments;
    const Index pixel = row * across_.out + band.first_x, width = band.end_x - band.first_x;
    std::byte* out = address(arguments.outputs[0]);
    if (project_) out = middle_.in(arguments.workspace, band.thread) - 4 * pixel * channels_;
    const Addresses addresses = {arguments.inputs.data() + own_inputs_, out};
    const bool direct = epilogue_.is_direct();
    DepthwiseRow task = task_for(band, row);
    task.out = direct ? epilogue_.output_at(addresses, pixel, 0) : results_.in<float>(arguments.workspace, band.thread);
    task.out_stride = direct ? epilogue_.output_stride() : channels_;
    epilogue_.place_head(task.head, addresses, pixel, 0);
    kernel_->device().routines.depthwise(task);
    if (!direct) epilogue_.finish(addresses, {pixel, width, 0, channels_}, task.out, channels_);
    if (!project_) return;
    project_->run_rows({out,
                        kernel_->project->packed().data(),
                        {arguments.inputs.data() + project_inputs_, address(arguments.outputs[0])},
                        arguments.workspace},
                       pixel, width, band.thread);
  }

  const DepthwiseKernel* kernel_;
  Index channels_, images_ = 0, ring_rows_ = 0, row_parts_ = 1, col_parts_ = 1;
  std::size_t own_inputs_ = 0, project_inputs_ = 0;
  Pixels pixels_ = Pixels::kFloats;
  Slide down_ = {}, across_ = {};
  Ints strides_;
  Epilogue epilogue_;
  std::optional<Gemm> expand_, project_;
  Workspace::Part ring_, sums_, results_, middle_;
};

Runner DepthwiseKernel::plan(const Arguments& shapes, const Bindings& symbols) const {
  Workspace workspace(device());
  DepthwiseRun run(*this, shapes, symbols, workspace);
  return {std::move(run), workspace.bytes()};
}

}  // namespace

bool suits_depthwise(const Product& product, const Device& device) {
  if (!product.conv || !product.weights || product.groups == 1) return false;
  const Index lanes = device.routines.lanes, group = group_size(product), taps = product.weights->shape[2];
  return taps == group * element_count(product.kernel) && lanes % group == 0 && channel_count(product) >= lanes &&
         (product.kernel.size() == 1 || (product.kernel.size() == 2 && product.kernel[0] <= kMaxDepthwiseRows)) &&
         (product.left_type() == DType::kFloat32 || taps <= kMaxExactTaps);
}

Step depthwise_step(const std::shared_ptr<Device>& device, DepthwiseChain chain) {
  const Operand output = whole((chain.project ? *chain.project : chain.depthwise).node->output());
  Step step = {.nodes = {chain.depthwise.node}, .outputs = {output}, .precision = chain.depthwise.precision()};
  step.inputs = chain.expand ? chain.expand->inputs : std::vector{with_dense_rows(chain.depthwise.node->inputs[0])};
  step.inputs.insert(step.inputs.end(), chain.depthwise.inputs.begin() + 1, chain.depthwise.inputs.end());
  if (chain.expand) step.nodes.push_back(chain.expand->node);
  if (chain.project) {
    step.inputs.insert(step.inputs.end(), chain.project->inputs.begin() + 1, chain.project->inputs.end());
    step.nodes.push_back(chain.project->node);
  }
  step.kernel = std::make_shared<DepthwiseKernel>(device, std::move(chain));
  return step;
}

}  // namespace kiln::cpu
