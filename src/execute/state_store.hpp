#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "execute/executor.hpp"
#include "plan/compiled.hpp"

namespace kiln {

/// The tensors of one stream's state, on the device. A cache is appended to in place; any other state has two buffers,
/// of which a run reads one and writes the other. So nothing has changed until `commit`.
class StateStore {
 public:
  explicit StateStore(std::optional<std::int64_t> max_length) : max_length_(max_length) {}

  std::int64_t length() const { return is_started_ ? length_ : 0; }
  /// The tokens that a decoder has read, but that have left its sliding window, and so its `length`.
  std::int64_t dropped_tokens() const { return dropped_tokens_; }
  /// Refuses a length beyond `max_length`.
  void check_length(std::int64_t length) const;
  void reset();
  /// Counts its runs and resets.
  std::int64_t changes() const { return changes_; }
  StateStore copy(const Queues& queues) const;
  /// A copy that serves only `roll_back`. It shares the caches, since runs only append to those.
  StateStore checkpoint(const Queues& queues) const;
  /// A reset that `roll_back` can undo.
  StateStore set_aside();
  void roll_back(StateStore checkpoint);
  /// On the host, the last mask that was kept; nothing if there is none.
  std::optional<Tensor> kept_mask(const Queues& queues) const;

  /// A fingerprint of the inputs that only a text's first run reads, if generation began this text.
  std::optional<std::uint64_t> first_step_inputs;

  // The steps of a run, in order.

  /// Fills in the state's entries among the inputs. The other entries decide its first shapes.
  void feed(const Compiled& compiled, const Queues& queues, std::span<Ints> shapes, std::span<Address> addresses);
  /// Lets the caches hold the run, and binds their capacities. Refuses a run beyond `max_length`.
  void make_room(const Compiled& compiled, const Queues& queues, Bindings& symbols);
  /// Where an output of the plan goes, if it is a cache's; nowhere, if it is the copy for a run without a state.
  std::optional<Address> cache_address(const Compiled& compiled, const Queues& queues, std::size_t output) const;
  /// Where an output of the plan goes, if it is any other state's.
  std::optional<Address> reserve(const Compiled& compiled, const Queues& queues, std::size_t output, const Ints& shape,
                                 std::size_t bytes);
  /// Notes a decoder's mask, so that generation can go on from a padded batch.
  void keep_mask(const Queues& queues, DType dtype, const Ints& shape, Address address);
  void commit(const Compiled& compiled, const Queues& queues, const Bindings& symbols);

 private:
  struct Held {
    DType dtype = DType::kFloat32;
    Ints shape, next_shape;
    Block memory, next_memory;
    std::optional<std::int64_t> capacity;  ///< Of a cache, on its growing axis.
    int growing_axis = 0;                  ///< Of a cache.

    /// Those of `memory` that it spans.
    std::size_t bytes() const;
  };

  StateStore copied(const Queues& queues, bool shares_caches) const;
  void start(const Compiled& compiled, const Queues& queues, std::span<const Ints> shapes);
  void grow(Held& held, int axis, std::int64_t capacity, const Queues& queues) const;
  void wait_for_last_run(const Queues& queues) const;
  void mark_last_run(const Queues& queues);

  std::optional<std::int64_t> max_length_;
  std::vector<Held> held_;        ///< By slot.
  std::size_t counted_slot_ = 0;  ///< The first that grows, whose length is the state's.
  std::optional<Held> mask_;
  std::int64_t length_ = 0, dropped_tokens_ = 0, changes_ = 0;
  bool is_started_ = false;
  std::function<void(void*)> wait_for_last_run_;  ///< The next run may be in another stream.
};

}  // namespace kiln
