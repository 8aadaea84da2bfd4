// What a model keeps from one run to the next, and text generation, which builds on that.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kiln/tensor.hpp"

namespace kiln {

/// The caches and recurrent states of one stream, from `Engine::state`. Copies of this handle share them. A call that
/// overlaps with one from another thread is refused, and a run that is refused changes nothing.
class State {
 public:
  /// Its size along the axis that grows, such as the tokens in a cache; 0 if none does.
  std::int64_t length() const;
  /// Makes it as it started. It keeps its memory.
  void reset();
  /// Another state with the same contents.
  State copy() const;

  class Impl;
  explicit State(std::shared_ptr<Impl> impl);
  Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<Impl> impl_;
};

struct GenerationOptions {
  std::int64_t max_new_tokens = 0;
  double temperature = 0;  ///< 0 takes the likeliest token.
  std::int64_t top_k = 0;  ///< Draws from only so many of the likeliest tokens; 0 for all.
  double top_p = 1;        ///< Of those, from only the likeliest ones that together have this probability.
  std::optional<std::int64_t> seed = {};
  Ints stop = {};  ///< Each of these tokens ends a text, and is not part of it.
  /// Row-major tensors for the inputs that generation does not fill itself, such as an encoder's result.
  std::map<std::string, Tensor> inputs = {};
  /// What came before the prompts. It takes in every token but the last that is made.
  std::optional<State> state = {};
};

/// Texts in the making, from `Engine::generate`. For one thread at a time.
class Generation {
 public:
  static constexpr std::int64_t kStopped = -1;

  Generation(Generation&& other) noexcept;
  Generation& operator=(Generation&& other) noexcept;
  ~Generation();

  /// The next token of each text, or `kStopped`. Empty once all have ended.
  Ints next();

  class Impl;
  explicit Generation(std::unique_ptr<Impl> impl);

 private:
  std::unique_ptr<Impl> impl_;
};

}  // namespace kiln
