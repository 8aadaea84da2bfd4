#include "backends/cuda/ops/conversion/conversion.hpp"

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/conversion/conversion_parameters.cuh"

namespace kiln::cuda {

KernelSource conversion_source() { return {"convert_input", "#include \"ops/conversion/conversion.cuh\"\n"}; }

bool launch_conversion(Queue& queue, const Function& function, const TensorView& from, void* to, DType dtype,
                       void* doubt) {
  const bool has_types = from.dtype == dtype || (has_device_type(from.dtype) && has_device_type(dtype));
  if (!has_types || from.shape.size() > kConversionAxes) return false;
  ConversionParameters p{.from = from.data,
                         .to = to,
                         .doubt = static_cast<unsigned*>(doubt),
                         .count = from.size(),
                         .from_type = static_cast<int>(from.dtype),
                         .to_type = static_cast<int>(dtype),
                         .element_bytes = static_cast<int>(size_of(dtype))};
  // Each axis costs a division, so neighbours that lie end to end become one.
  const Ints strides = from.strides.empty() ? dense_strides(from.shape) : from.strides;
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    if (from.shape[axis] == 1) continue;
    if (p.rank == 0 || p.strides[p.rank - 1] != strides[axis] * from.shape[axis]) p.shape[p.rank++] = 1;
    p.shape[p.rank - 1] *= from.shape[axis];
    p.strides[p.rank - 1] = strides[axis];
  }
  const auto blocks = static_cast<unsigned>((p.count + kConversionThreads - 1) / kConversionThreads);
  launch(queue, function, {{blocks, 1, 1}, {kConversionThreads, 1, 1}}, p);
  return true;
}

}  // namespace kiln::cuda
