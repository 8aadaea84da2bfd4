// An engine's inputs, from files or made up.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/command.hpp"
#include "kiln/inspection.hpp"
#include "support/format.hpp"

namespace kiln::cli {

using Feeds = std::map<std::string, Tensor>;

/// `--input`, and `--shapes` for a command that makes up the inputs that it is not given.
Option input_option();
Option shapes_option();

/// What `--input` names. Several files for one input are joined into a batch.
Feeds read_feeds(const Engine& engine, const Arguments& arguments);

/// The same, and made-up values for the other inputs, at `--shapes` or else the shapes that the engine is tuned for.
class FeedMaker {
 public:
  FeedMaker(const Engine& engine, const Arguments& arguments);

  Feeds make(const InputMaker::Draw& draw) const;
  bool makes_any_up() const { return given_.size() < shapes_.size(); }
  std::int64_t rounds_to_cover() const { return maker_.rounds_to_cover(shapes_); }

 private:
  Engine engine_;
  InputMaker maker_;
  Feeds given_;
  InputShapes shapes_;
};

/// Runs `work`, whose error says so if the inputs were made up: a model may refuse those, and take real ones.
template <class Work>
decltype(auto) naming_random_inputs(bool are_made_up, const Work& work) {
  if (!are_made_up) return work();
  return with_context([] { return "on random inputs, which --input replaces"; }, work);
}

/// One set of inputs that any model is likely to take.
Feeds read_or_generate_feeds(const Engine& engine, const Arguments& arguments);

InputViews views_of(const Feeds& feeds);
/// "x [1, 3, 224, 224], y [1]"
std::string describe(const Feeds& feeds);

}  // namespace kiln::cli
