#include "backends/op_suite.hpp"

namespace kiln::harness {
namespace {

void define_pool(Model& m, DType type) {
  const Dim n = odd_batch(m), height = m.dynamic("height", {9, 3, 6});
  const Value x = m.input(type, {n, height, 8, 19}), line = m.input(type, {n, 11, 8}),
              volume = m.input(type, {n, 4, 3, 5, 1});
  const Window padded{{2, 2}, {1, 1}, {1, 1}, {1, 0}}, dilated{{1, 2}, {2, 3}, {1, 0}, {0, 1}};
  const Shape overhang = ceil_overhang(padded, x, {3, 3}, true);
  for (const PoolFn fn : {PoolFn::kMax, PoolFn::kAverage}) {
    if (fn == PoolFn::kAverage && !is_float(type)) continue;
    m.output(m.add(op::Pool{fn, {3, 3}, padded, overhang, false}, {x}));
    m.output(m.add(op::Pool{fn, {3, 3}, padded, overhang, true}, {x}));
    m.output(m.add(op::Pool{fn, {2, 2}, dilated, {0, 0}}, {x}));
    m.output(m.add(op::Pool{fn, {11}, Window::plain(1), {0}}, {line}));
    m.output(m.add(op::Pool{fn, {2, 1, 3}, Window::plain(3), {0, 0, 0}}, {volume}));
  }
}

void define_nearest_resize(Model& m, DType type) {
  const Dim n = odd_batch(m), height = m.dynamic("height", {5, 1, 4});
  const Value x = m.input(type, {n, height, 6, 3});
  using enum ResizeCoordinates;
  using enum NearestRounding;
  const std::pair<ResizeCoordinates, NearestRounding> rules[] = {{kAsymmetric, kFloor},
                                                                 {kHalfPixel, kRoundPreferFloor},
                                                                 {kAlignCorners, kRoundPreferCeil},
                                                                 {kTfHalfPixelForNearest, kFloor},
                                                                 {kPytorchHalfPixel, kCeil}};
  for (const auto& [coordinates, rounding] : rules) {
    m.output(
        m.add(op::Resize{{n, height * 2, 3, 3}, {1, 2, .5, 1}, Interpolation::kNearest, coordinates, rounding}, {x}));
    m.output(m.add(op::Resize{{n, 7, 14, 3}, {0, 0, 0, 0}, Interpolation::kNearest, coordinates, rounding}, {x}));
  }
  m.tolerance = 0;
}

void define_smooth_resize(Model& m, DType type) {
  const Dim n = odd_batch(m);
  const Value x = m.input(type, {n, m.dynamic("height", {9, 1, 4}), 6, 5});
  using enum ResizeCoordinates;
  for (const Interpolation interpolation : {Interpolation::kLinear, Interpolation::kCubic}) {
    op::Resize resize{{n, 4, 13, 5}, {0, 0, 2.2, 0}, interpolation};
    for (const ResizeCoordinates coordinates : {kHalfPixelSymmetric, kAlignCorners, kAsymmetric, kHalfPixel}) {
      resize.coordinates = coordinates;
      m.output(m.add(resize, {x}));
    }
    resize.antialias = resize.exclude_outside = true;
    m.output(m.add(resize, {x}));
    m.output(m.add(op::Resize{{n, x.dim(1), 1, 8}, {0, 0, 0, 0}, interpolation, kPytorchHalfPixel}, {x}));
    op::Resize crop{{n, 3, 4, 5}, {0, 0, 0, 0}, interpolation, kCropAndResize};
    crop.roi = {0, .25, -.25, 0, 1, .75, 1.5, 1};
    crop.extrapolation = 2;
    m.output(m.add(crop, {x}));
  }
}

void define_grid_sample(Model& m, DType type) {
  const Dim n = odd_batch(m);
  const Value x = m.input(type, {n, 4, 7, 3}), grid = m.input(kF32, {n, 5, 3, 2}, {-2, 2});
  for (const Interpolation interpolation : {Interpolation::kNearest, Interpolation::kLinear, Interpolation::kCubic}) {
    for (const GridPadding padding : {GridPadding::kZeros, GridPadding::kBorder, GridPadding::kReflection}) {
      for (const bool corners : {false, true})
        m.output(m.add(op::GridSample{interpolation, padding, corners}, {x, grid}));
    }
  }
  const Value volume = m.input(type, {1, 3, 1, 4, 2});
  m.output(m.add(op::GridSample{}, {volume, m.input(type, {1, 2, 3, 2, 3})}));
}

void define_roi_align(Model& m, DType type) {
  const Dim count = odd_batch(m);
  const Value x = m.input(type, {2, 9, 8, 5}), corner = m.input(type, {count, 2}, {-3, 9});
  const Value boxes = concat(m, {corner, m.input(type, {count, 2}, {9, 20})}, 1),
              images = m.input(kI64, {count}, {0, 1});
  m.output(m.add(op::RoiAlign{PoolFn::kAverage, 3, 2, 0, 0.5, true}, {x, boxes, images}));
  m.output(m.add(op::RoiAlign{PoolFn::kMax, 2, 2, 2, 0.5, false}, {x, boxes, images}));
}

void define_suppression(Model& m) {
  const Dim count = m.dynamic("count", {70, 1, 0});
  const Value boxes = m.input(kF32, {2, count, 4}, {0, 1}), scores = m.input(kF32, {2, 3, count});
  for (const bool centered : {false, true}) {
    const op::NonMaxSuppression suppression{m.fresh_symbol("kept"), centered};
    m.output(m.add(suppression, {boxes, scores, scalar(m, kI64, 9), scalar(m, kF32, 0.3), scalar(m, kF32, 0.1)}));
  }
}

void define_box_selection(Model& m) {
  const Dim count = m.dynamic("count", {1500, 70, 1, 0});
  const Value corner = m.input(kF32, {2, count, 3, 2}, {0, 1});
  const Value boxes = concat(m, {corner, add(m, corner, m.input(kF32, {2, count, 3, 2}, {-0.1, 1}))}, 3);
  const Value shared = narrow(m, boxes, 2, 0, 1), scores = m.input(kF32, {2, count, 3});
  const Value tied = cast(m, m.input(kI32, {2, count, 3}, {-2, 2}), kF32);
  m.output(m.add(op::SelectBoxes{20, 0.5, 0.3}, {shared, scores}));
  m.output(m.add(op::SelectBoxes{900, -0.9, 0.2}, {boxes, scores}));
  m.output(m.add(op::SelectBoxes{300, -5, 0.1, true}, {shared, tied}));
  m.output(m.add(op::SelectBoxes{400, -0.5, 0.3, false, 700}, {boxes, scores}));
  m.output(m.add(op::SelectBoxes{30, 0, 0.05, false, 7, 1}, {shared, tied}));
}

void define_resize_by_sizes(Model& m) {
  const Dim from = m.dynamic("from", {10, 23, 7}), to = m.dynamic("to", {11, 9, 7});
  const Value x = m.input(kF32, {2, from, 3});
  m.output(m.input(kF32, {to}));
  for (const Interpolation interpolation : {Interpolation::kNearest, Interpolation::kLinear, Interpolation::kCubic}) {
    op::Resize resize{{2, scale_in_float(from, to, from), 3}, {0, 0, 0}, interpolation};
    resize.scale_numerators = {1, to, 1};
    resize.scale_denominators = {1, from, 1};
    m.output(m.add(resize, {x}));
  }
}

}  // namespace

void add_image_cases(OpCases& cases) {
  cases.add("Pool", {kF32, kF16, kBF16, kI8, kU8}, define_pool);
  cases.add("ResizeNearest", {kF32, kF16, kI64, kU8}, define_nearest_resize);
  cases.add("ResizeSmooth", {kF32, kF16}, define_smooth_resize);
  cases.add("GridSample", {kF32, kF16}, define_grid_sample);
  cases.add("RoiAlign", {kF32, kF16}, define_roi_align);
  cases.add("ResizeBySizes", define_resize_by_sizes);
  cases.add("SelectBoxes", define_box_selection);
  cases.add("NonMaxSuppression", define_suppression);
}

}  // namespace kiln::harness
