// Results that go into the caller's own memory.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "execute/session.hpp"
#include "kiln/engine.hpp"

namespace kiln {

/// Whether `view` shares memory with the first `bytes` of `buffer`.
bool overlap(const TensorView& view, const TensorView& buffer, std::size_t bytes);

/// A result whose buffer is also an input's, as a carried state's often is, is set aside until the run is over.
class CallersBuffers final : public OutputSink {
 public:
  CallersBuffers(Session& session, std::span<const TensorView> inputs, const OutputAllocator& allocate)
      : session_(session), inputs_(inputs), allocate_(allocate) {}

  Address reserve(std::size_t index, const Ints& shape, std::size_t bytes) override;
  void overwrite_inputs();

 private:
  Session& session_;
  std::span<const TensorView> inputs_;
  const OutputAllocator& allocate_;
  std::vector<std::pair<Tensor, TensorView>> set_aside_;  ///< Each with its buffer.
};

}  // namespace kiln
