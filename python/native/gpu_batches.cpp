// The native half of gpu_batches.py.
#include <algorithm>

#include "convert.hpp"

namespace kiln::python {
namespace {

using Parts = std::vector<ArrayView>;

/// `copies` keeps the memory if there is more than one part.
TensorView joined(const Parts& parts, const TensorSpec& spec, const GpuMemory& gpu, Memory memory,
                  std::vector<std::shared_ptr<void>>& copies) {
  TensorView whole{parts.at(0).view.data, parts[0].view.dtype, parts[0].view.shape, {}, parts[0].view.memory};
  for (const ArrayView& part : parts) {
    const TensorView& view = part.view;
    const bool fits =
        parts.size() == 1 || (!view.shape.empty() && view.shape.size() == whole.shape.size() &&
                              std::equal(view.shape.begin() + 1, view.shape.end(), whole.shape.begin() + 1));
    if (!fits || view.dtype != whole.dtype || !view.is_dense() || !(view.memory.is_host() || view.memory == memory)) {
      throw ValueError("The requests' tensors for '" + spec.name +
                       "' must be alike, row-major, and on the host or the engine's GPU.");
    }
    if (&part != parts.data()) whole.shape[0] += view.shape[0];
  }
  while (whole.shape.size() > spec.shape.size() && whole.shape.back() == 1) whole.shape.pop_back();
  if (parts.size() == 1) return whole;
  whole.data = copies.emplace_back(gpu.allocate(std::max<std::size_t>(whole.bytes(), 1))).get();
  whole.memory = memory;
  auto* next = whole.as<std::byte>();
  for (const ArrayView& part : parts) {
    gpu.copy(next, memory, part.view.data, part.view.memory, part.view.bytes());
    next += part.view.bytes();
  }
  return whole;
}

/// Windows on `whole`, each with as many rows as one of `requests`.
nb::list split(const Tensor& whole, const Parts& requests, std::size_t least_rank) {
  Ints shape = whole.shape();
  shape.resize(std::max(shape.size(), least_rank), 1);
  nb::list pieces;
  std::size_t offset = 0;
  for (const ArrayView& request : requests) {
    if (requests.size() > 1) shape.at(0) = request.view.shape[0];
    const Tensor piece(whole.dtype(), shape, {whole.as<std::byte>() + offset, [whole](void*) {}}, whole.memory());
    offset += piece.bytes();
    pieces.append(to_python(piece, Wrapper::kCapsule));
  }
  if (offset != whole.bytes()) throw ValueError("A result does not have one row for each of the requests' rows.");
  return pieces;
}

nb::list run_joined(const GpuMemory& gpu, const Engine& engine, nb::handle requests, std::size_t least_rank) {
  std::vector<Parts> inputs;
  for (const nb::handle capsules : requests) {
    Parts& parts = inputs.emplace_back();
    for (const nb::handle capsule : capsules) parts.emplace_back(capsule);
  }
  const Memory memory = Memory::cuda(std::stoi(engine.device().substr(std::string_view("cuda:").size())));
  std::vector<Tensor> results(engine.outputs().size());
  unlocked([&] {
    std::vector<std::shared_ptr<void>> copies;
    std::vector<TensorView> views;
    for (const Parts& parts : inputs)
      views.push_back(joined(parts, engine.inputs().at(views.size()), gpu, memory, copies));
    const auto allocate = [&](std::size_t index, const Ints& shape) {
      const DType dtype = engine.outputs()[index].dtype;
      const std::size_t bytes = std::max<std::size_t>(element_count(shape) * size_of(dtype), 1);
      return (results[index] = Tensor(dtype, shape, gpu.allocate(bytes), memory)).view();
    };
    engine.run_into(views, allocate, nullptr);
  });
  return list_of(results, [&](const Tensor& result) { return split(result, inputs.at(0), least_rank); });
}

}  // namespace

void bind_gpu_batches(nb::module_& module) {
  nb::class_<GpuMemory>(module, "GpuMemory").def(nb::init<int>()).def("run_joined", run_joined);
}

}  // namespace kiln::python
