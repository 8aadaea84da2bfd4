// What generation feeds to each input of a decoder.
#pragma once

#include <vector>

#include "kiln/state.hpp"
#include "plan/compiled.hpp"

namespace kiln {

/// The tokens of one run, for a batch of texts that have been padded to one length.
struct TokenStep {
  std::int64_t past = 0;      ///< Positions before this run, padding included.
  std::int64_t dropped = 0;   ///< Positions before even those, which have left a sliding window.
  std::int64_t length = 0;    ///< Positions in this run.
  Ints tokens;                ///< [texts, length]
  std::vector<Ints> padding;  ///< For each text, in order, the places that hold none of its tokens.
};

class DecoderInputs {
 public:
  /// Refuses a model that generation cannot drive, and `given` inputs that do not fit it.
  DecoderInputs(const Compiled& compiled, const std::map<std::string, Tensor>& given);

  /// Whether so many texts can be one batch. If `is_padded`, the model must follow a mask and positions.
  bool can_batch(std::int64_t texts, bool is_padded) const;
  /// The same for texts that all the padding comes before.
  DecoderInputs for_left_padding() const;
  /// The most tokens of a prompt that one run takes, after `past` others.
  std::int64_t longest_step(std::int64_t past) const;
  /// For a model whose tokens see later ones, so that a prompt cannot be cut.
  void read_prompts_whole() { longest_part_ = longest_input_; }
  std::int64_t fewest_texts() const { return batch_.min(); }
  std::int64_t longest_input() const { return longest_input_; }
  /// Of the given inputs that only a text's first run reads; nothing if there are none.
  std::optional<std::uint64_t> first_step_fingerprint(Queue& queue) const;
  /// Refuses a token that the model's table lacks.
  void check_token(std::int64_t token) const;
  /// The same for `count` of `texts`: the given inputs that have a row for each keep only theirs.
  DecoderInputs for_texts(std::int64_t first, std::int64_t count, std::int64_t texts) const;

  /// Views of the model's inputs, valid until the next call; null for those of the state.
  std::span<const TensorView* const> fill(const TokenStep& step);

 private:
  enum class Role { kState, kGiven, kTokens, kMask, kPositions, kCachePositions, kHasPast };
  struct Feed {
    Role role = Role::kGiven;
    TensorView view = {};
    Tensor given = {};
    std::optional<std::size_t> emptied_axis = {};  ///< Of an input that only a text's first run takes.
    Ints numbers = {};
    bool has_row_for_each_text = false;
  };

  bool has(Role role) const;
  void fill(Feed& feed, const TokenStep& step) const;

  std::vector<Feed> feeds_;
  std::vector<const TensorView*> views_;
  Dim batch_;
  std::int64_t longest_input_ = 1, longest_part_ = 1, vocabulary_ = Dim::kUnbounded;
  bool counts_mask_ = false, keeps_every_position_ = false;
  bool takes_marked_padding_ = false;  ///< As GroupQueryAttention does, where it appends to its cache.
  std::int64_t padding_mark_ = 0;
};

}  // namespace kiln
