#include "api/callers_buffers.hpp"

#include <algorithm>

#include "execute/feed.hpp"

namespace kiln {

bool overlap(const TensorView& view, const TensorView& buffer, std::size_t bytes) {
  return view.memory == buffer.memory && view.bytes() > 0 && bytes > 0 && view.as<char>() < buffer.as<char>() + bytes &&
         buffer.as<char>() < view.as<char>() + view.bytes();
}

Address CallersBuffers::reserve(std::size_t index, const Ints& shape, std::size_t bytes) {
  const TensorView given = allocate_(index, shape);
  const Port& port = session_.compiled().model.graph->outputs()[index];
  const TensorView buffer{given.data, port.value.dtype(), shape, {}, given.memory};
  check_view(buffer, port, session_.device_memory());
  if (std::ranges::none_of(inputs_, [&](const TensorView& input) { return overlap(input, buffer, bytes); })) {
    return {buffer.data, buffer.memory};
  }
  const Tensor result = buffer.memory.is_host()
                            ? Tensor(buffer.dtype, shape)
                            : Tensor(buffer.dtype, shape, session_.compiled().backend().allocate(bytes), buffer.memory);
  set_aside_.emplace_back(result, buffer);
  return {result.data(), result.memory()};
}

void CallersBuffers::overwrite_inputs() {
  for (const auto& [result, buffer] : set_aside_) {
    session_.queue().copy(buffer.data, buffer.memory, result.data(), result.memory(), result.bytes());
  }
  if (!set_aside_.empty()) session_.synchronize();
}

}  // namespace kiln
