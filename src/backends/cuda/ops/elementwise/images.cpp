// Readers of Pool, Resize, GridSample and RoiAlign.
#include <bit>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/families.hpp"
#include "support/format.hpp"

namespace kiln::cuda {

std::string double_source(double value) {
  return format("__longlong_as_double({}ull)", std::bit_cast<std::uint64_t>(value));
}

std::string window_axes(Generator& g, const Window& window, const Shape& kernel, const Operand& x, const Shape& out) {
  std::vector<std::string> axes;
  for (std::size_t axis = 0; axis < kernel.size(); ++axis) {
    std::vector<std::string> fields;
    for (const Dim& field :
         Shape{x.shape[axis + 1], out[axis], kernel[axis], window.strides[axis], window.dilations[axis],
               window.pads_begin[axis], window.pads_end[axis], x.strides[axis + 1]}) {
      fields.push_back(g.size(field));
    }
    axes.push_back("{" + join(fields) + "}");
  }
  return "{" + join(axes) + "}";
}

bool is_global_pool(const Node& node) {
  const auto* pool = node.op.as<op::Pool>();
  if (pool == nullptr) return false;
  for (std::size_t axis = 0; axis < pool->kernel.size(); ++axis) {
    if (node.inputs[0].shape()[axis + 1] != pool->kernel[axis] || node.output().shape()[axis + 1] != 1 ||
        pool->window.pads_begin[axis] != 0 || pool->window.dilations[axis] != 1) {
      return false;
    }
  }
  return true;
}

Reader pool_reader(Generator& g, const Node& node, int limit) {
  const op::Pool& pool = *node.op.as<op::Pool>();
  const Value x = node.inputs[0];
  const Shape& out = node.output().shape();
  const int width = width_dividing(x.dim(-1), limit);
  const std::string read = g.read(strided(x), width);
  const std::string axes =
      window_axes(g, pool.window, to_shape(pool.kernel), whole(x), Shape(out.begin() + 1, out.end()));
  const std::string body =
      format("  const Axis axes[] = {};\n  pool<{}, {}, {}, {}>(axes, {}, i, y, READER({}));\n", axes, width,
             element_count(pool.kernel), pool.fn == PoolFn::kMax, pool.count_padding, g.size(x.dim(-1)), read);
  return {g.reader(x.dtype(), body), width};
}

// One reader for each axis that changes, each calling the one before.
Reader resize_reader(Generator& g, const Node& node, int limit) {
  const op::Resize& resize = *node.op.as<op::Resize>();
  const Value x = node.inputs[0];
  const Shape &in = x.shape(), &out = node.output().shape();
  const auto scale = [&](std::size_t axis) { return resize.scales.empty() ? 0 : resize.scales[axis]; };
  const auto start = [&](std::size_t axis) { return resize.roi.empty() ? 0 : resize.roi[axis]; };
  const auto end = [&](std::size_t axis) { return resize.roi.empty() ? 1 : resize.roi[in.size() + axis]; };
  const auto is_scaled_by_run = [&](std::size_t axis) {
    return !resize.scale_numerators.empty() && resize.scale_numerators[axis] != resize.scale_denominators[axis];
  };
  std::vector<std::size_t> changed;
  for (std::size_t axis = 0; axis < in.size(); ++axis) {
    const bool scaled = (scale(axis) != 0 && scale(axis) != 1) || is_scaled_by_run(axis);
    if (in[axis] != out[axis] || scaled || start(axis) != 0 || end(axis) != 1) {
      changed.push_back(axis);
    }
  }
  const int width = width_dividing(product_of(in, changed.empty() ? 0 : changed.back() + 1), limit);
  std::string read = g.read(strided(x), width);
  for (const std::size_t axis : changed) {
    const std::string from = g.size(in[axis]), to = g.size(out[axis]);
    std::string ratio = scale(axis) != 0 ? double_source(scale(axis)) + ", 1" : format("f64({}), f64({})", to, from);
    if (is_scaled_by_run(axis)) {
      const std::string top = g.long_size(resize.scale_numerators[axis]);
      ratio = format("f64(__fdiv_rn(f32({}), f32({}))), 1", top, g.long_size(resize.scale_denominators[axis]));
    }
    const bool rounds = (scale(axis) != 0 || is_scaled_by_run(axis)) && resize.interpolation == Interpolation::kNearest;
    const std::string geometry = format("{{{}, {}, {}, {}, {}, {}}}", from, to, ratio, double_source(start(axis)),
                                        double_source(end(axis)), rounds);
    const std::string method = format("{{Interpolation::k{}, Coordinates::k{}, Rounding::k{}, {}, {}, {}, {}}}",
                                      to_string(resize.interpolation), to_string(resize.coordinates),
                                      to_string(resize.rounding), resize.exclude_outside, resize.antialias,
                                      double_source(resize.cubic_a), double_source(resize.extrapolation));
    read = g.reader(x.dtype(), format("  resize<{}>({}, {}, {}, i, y, READER({}));\n", width, geometry, method,
                                      g.size(product_of(in, axis + 1)), read));
  }
  return {read, width};
}

Reader grid_sample_reader(Generator& g, const Node& node, int limit) {
  const op::GridSample& sample = *node.op.as<op::GridSample>();
  const Value x = node.inputs[0], grid = node.inputs[1];
  const int width = width_dividing(x.dim(-1), limit);
  std::vector<std::string> sizes;
  for (int axis = 1; axis + 1 < x.rank(); ++axis) sizes.push_back(g.size(x.dim(axis)));
  const std::string channels = g.size(x.dim(-1)), points = g.size(product_of(grid.shape(), 1, sizes.size() + 1));
  const std::string read = g.read(strided(x), width), read_grid = g.read(strided(grid), 1);
  g.include("device/coordinates.cuh");
  const std::string body = format(
      "  using Line = GridAxis<Interpolation::k{}, GridPadding::k{}, {}>;\n  const int extents[] = {{{}}};\n"
      "  grid_sample<{}, Line, {}>(extents, {}, {}, i, y, READER({}), READER({}));\n",
      to_string(sample.interpolation), to_string(sample.padding), sample.align_corners, join(sizes), width,
      device_type(compute_type(grid.dtype())), channels, points, read, read_grid);
  return {g.reader(x.dtype(), body), width};
}

Reader roi_align_reader(Generator& g, const Node& node, int limit) {
  const op::RoiAlign& roi = *node.op.as<op::RoiAlign>();
  const Value x = node.inputs[0], boxes = node.inputs[1], images = node.inputs[2];
  const int width = width_dividing(x.dim(-1), limit);
  std::vector<std::string> sizes;
  for (const Dim& size : x.shape()) sizes.push_back(g.size(size));
  const std::vector<std::string> reads = {g.read(strided(x), width), g.read(strided(boxes), 4),
                                          g.read(strided(images), 1)};
  g.include("device/coordinates.cuh");
  const std::string body = format(
      "  roi_align<{}, {}, {}>(faults, {{{}, {}, {}, {}, {}, {}}}, {{{}}}, i, y, READER({}), READER({}), "
      "READER({}));\n",
      width, device_type(compute_type(boxes.dtype())), device_type(images.dtype()), roi.fn == PoolFn::kMax,
      roi.half_pixel, roi.height, roi.width, roi.sampling_ratio, double_source(roi.spatial_scale), join(sizes),
      reads[0], reads[1], reads[2]);
  return {g.reader(x.dtype(), body), width};
}

}  // namespace kiln::cuda
