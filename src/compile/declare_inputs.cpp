#include "compile/declare_inputs.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "execute/feed.hpp"
#include "ir/compose.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

using Axis = DeclaredInput::Axis;

/// An input that the caller feeds, with its axes in the caller's order.
struct Fed {
  const DeclaredInput* declared;
  Input given = {};
  std::vector<Axis> axes = {};
  std::string model_format = {};

  bool is_transposed() const { return !given.format.empty() && given.format != model_format; }
};

struct SizeRange {
  std::optional<std::int64_t> min, opt, max;
};

std::size_t find_declared(const std::vector<DeclaredInput>& declared, const std::string& name,
                          std::string_view setting) {
  std::vector<std::string> names;
  for (const DeclaredInput& input : declared) names.push_back(input.name);
  for (const std::string& spelling :
       {name, name + ":0", name.ends_with(":0") ? name.substr(0, name.size() - 2) : name}) {
    if (const auto found = std::ranges::find(names, spelling); found != names.end()) return found - names.begin();
  }
  refuse("{}: the model has no input '{}'; it has: {}.{}", setting, printable(name), printable(join(names)),
         suggestion(name, names));
}

Value pinned_value(Builder& builder, const DeclaredInput& input, const Tensor& given) {
  const Tensor value = converted(given, input.dtype, input.name);
  if (!input.shape) return builder.literal(value);
  Ints shape;
  for (const Axis& axis : *input.shape) shape.push_back(axis.size);
  const auto fits = [](std::int64_t wanted, std::int64_t size) { return wanted < 0 || wanted == size; };
  if (std::ranges::equal(shape, value.shape(), fits)) return builder.literal(value);
  if (value.size() != 1) {
    refuse("constants: '{}' has the shape {}, not {}", printable(input.name), to_string(shape),
           to_string(value.shape()));
  }
  std::ranges::replace_if(shape, [](std::int64_t size) { return size < 0; }, 1);
  return builder.literal(Tensor::copy_of({value.data(), value.dtype(), shape, Ints(shape.size())}));
}

std::vector<const Ints*> shapes_in(const Input& input) {
  std::vector<const Ints*> shapes;
  for (const auto* shape : {&input.shape, &input.min, &input.opt, &input.max}) {
    if (*shape) shapes.push_back(&**shape);
  }
  for (const Tensor& sample : input.samples) shapes.push_back(&sample.shape());
  return shapes;
}

/// Where the model does not say, its channels are on the end axis that could be those of an image.
std::string layout_of_model(const Fed& input) {
  if (!input.declared->format.empty()) return input.declared->format;
  if (!input.declared->shape) return input.given.format;
  const auto is_channels = [](const Axis& axis) { return axis.size >= 1 && axis.size <= 4; };
  const bool first = is_channels(input.axes[1]);
  if (first == is_channels(input.axes.back()))
    refuse("`format` cannot be applied, because the model's own layout is not known");
  return first ? "nchw" : "nhwc";
}

std::string anonymous_name(const Fed& input, std::size_t axis) {
  return format("{}.dim{}", input.declared->name, axis);
}

void find_axes(Fed& input) {
  const std::vector<const Ints*> shapes = shapes_in(input.given);
  if (!input.declared->shape && shapes.empty()) refuse("the model does not give its rank; give its shape in `inputs`");
  input.axes = input.declared->shape.value_or(std::vector<Axis>(shapes.empty() ? 0 : shapes[0]->size()));
  for (const Ints* shape : shapes) {
    if (shape->size() != input.axes.size())
      refuse("it has {} dimensions, so {} does not fit", input.axes.size(), to_string(*shape));
  }
  input.model_format = input.declared->format;
  if (!input.given.format.empty()) {
    if (input.axes.size() < 3) refuse("`format` needs an input of three or more dimensions");
    input.model_format = layout_of_model(input);
  }
  if (input.is_transposed()) {
    const auto pivot = input.given.format == "nhwc" ? input.axes.begin() + 2 : input.axes.end() - 1;
    std::rotate(input.axes.begin() + 1, pivot, input.axes.end());
  }
  const std::set<std::string> anonymous{"", "?", "*", "-1", "None"};
  for (std::size_t i = 0; i < input.axes.size(); ++i) {
    Axis& axis = input.axes[i];
    if (axis.size < 0 && anonymous.contains(axis.name)) axis.name = anonymous_name(input, i);
  }
}

class Declarer {
 public:
  Declarer(Builder& builder, const std::vector<DeclaredInput>& declared, const Config& config)
      : builder_(builder), declared_(declared), config_(config), values_(declared.size()) {}

  DeclaredValues run(const std::map<std::string, std::string>& ties) && {
    for (const auto& [name, value] : config_.constants) {
      const std::size_t index = find_declared(declared_, name, "constants");
      values_[index] = pinned_value(builder_, declared_[index], value);
    }
    match_given_inputs();
    for_each_input(find_axes);
    open_batch_axis();
    split_namesakes(ties);
    for_each_input([&](const Fed& input) { collect_ranges(input); });
    collect_named_ranges();
    share_ranges();
    for_each_input([&](const Fed& input) { values_[input.declared - declared_.data()] = make_input(input); });
    if (fixed_batch_) builder_.replace_fixed_batch(*fixed_batch_, size_named(batch_name_));
    return {std::move(values_), preferred_shapes(), namesakes_};
  }

 private:
  void for_each_input(const std::function<void(Fed&)>& work) {
    for (Fed& input : fed_) {
      with_context([&] { return format("the input '{}'", printable(input.declared->name)); }, [&] { work(input); });
    }
  }

  void match_given_inputs() {
    for (std::size_t i = 0; i < declared_.size(); ++i) {
      if (!values_[i]) fed_.push_back({&declared_[i]});
    }
    std::set<const Fed*> matched;
    for (std::size_t i = 0; i < config_.inputs.size(); ++i) {
      const Input& given = config_.inputs[i];
      if (given.name.empty() && i >= fed_.size())
        refuse("inputs: {} are given, but the model has {}", config_.inputs.size(), fed_.size());
      const auto found =
          given.name.empty()
              ? fed_.begin() + static_cast<std::ptrdiff_t>(i)
              : std::ranges::find(fed_, &declared_[find_declared(declared_, given.name, "inputs")], &Fed::declared);
      if (found == fed_.end()) refuse("'{}' is in both `inputs` and `constants`", printable(given.name));
      if (!matched.insert(&*found).second) refuse("inputs: '{}' is given twice", printable(found->declared->name));
      found->given = given;
    }
  }

  /// Makes the leading axes one symbol, under `max_batch_size` or where a fixed batch is to change.
  void open_batch_axis() {
    const auto changes_batch = [](const Fed& input) {
      return !input.axes.empty() && input.axes[0].size > 0 &&
             std::ranges::any_of(shapes_in(input.given),
                                 [&](const Ints* shape) { return (*shape)[0] != input.axes[0].size; });
    };
    if (!config_.max_batch_size && std::ranges::none_of(fed_, changes_batch)) return;
    std::set<std::int64_t> sizes;
    std::set<std::string> names;
    for (const Fed& input : fed_) {
      if (input.axes.empty()) continue;
      const Axis& axis = input.axes[0];
      sizes.insert(std::max<std::int64_t>(axis.size, -1));
      if (axis.size < 0) names.insert(axis.name);
      if (axis.size < 0 && batch_name_.empty() && !axis.name.ends_with(".dim0")) batch_name_ = axis.name;
    }
    if (sizes.size() != 1) refuse("{}", kInconsistentBatch);
    if (*sizes.begin() >= 0) fixed_batch_ = *sizes.begin();
    if (batch_name_.empty()) batch_name_ = "batch";
    for (Fed& input : fed_) {
      for (Axis& axis : input.axes) {
        if (&axis == input.axes.data() || (axis.size < 0 && names.contains(axis.name))) axis = {-1, batch_name_};
      }
    }
    if (config_.max_batch_size) narrow_range(batch_name_, {1, {}, config_.max_batch_size});
  }

  void split_namesakes(const std::map<std::string, std::string>& ties) {
    std::set<std::string> seen;
    for (Fed& input : fed_) {
      for (std::size_t i = 0; i < input.axes.size(); ++i) {
        Axis& axis = input.axes[i];
        if (axis.size >= 0 || axis.name == batch_name_ || seen.insert(axis.name).second) continue;
        const std::string own = anonymous_name(input, i), &symbol = ties.contains(own) ? ties.at(own) : own;
        if (symbol == own) namesakes_.emplace_back(own, axis.name);
        axis.name = symbol;
      }
    }
  }

  /// An axis for which the user gave no range takes that of another with its name.
  void share_ranges() {
    const auto fill = [&](const std::string& name, const std::string& other) {
      SizeRange& range = ranges_.at(name);
      if (!range.min && !range.opt && !range.max) range = ranges_.at(other);
    };
    for (const auto& [own, name] : namesakes_) fill(name, own);
    for (const auto& [own, name] : namesakes_) fill(own, name);
  }

  void narrow_range(const std::string& name, const SizeRange& more) {
    SizeRange& range = ranges_[name];
    if (more.min) range.min = std::max(*more.min, range.min.value_or(0));
    if (more.max) range.max = std::min(*more.max, range.max.value_or(Dim::kUnbounded));
    if (more.opt) range.opt = more.opt;
    const std::int64_t low = range.min.value_or(0);
    const std::int64_t high = range.max.value_or(Dim::kUnbounded);
    if (low > high)
      refuse("the dimension '{}' would have to be at least {} and at most {}", printable(name), low, high);
    if (range.opt && (*range.opt < low || *range.opt > high)) {
      refuse("the dimension '{}' has the opt size {}, which is outside its range", printable(name), *range.opt);
    }
  }

  void collect_ranges(const Fed& input) {
    for (std::size_t i = 0; i < input.axes.size(); ++i) {
      const Axis& axis = input.axes[i];
      for (const Ints* shape : shapes_in(input.given)) {
        if (axis.size >= 0 && (*shape)[i] >= 0 && (*shape)[i] != axis.size) {
          refuse("the model fixes its dimension {} at {}, so {} does not fit", i, axis.size, to_string(*shape));
        }
      }
      if (axis.size >= 0) continue;
      const auto size_in = [&](const std::optional<Ints>& shape) {
        return shape && (*shape)[i] >= 0 ? std::optional((*shape)[i]) : std::nullopt;
      };
      narrow_range(axis.name, {size_in(input.given.min), size_in(input.given.opt), size_in(input.given.max)});
      // Under `max_batch_size`, a shape only illustrates the batch.
      const auto fixed = i == 0 && config_.max_batch_size ? std::nullopt : size_in(input.given.shape);
      narrow_range(axis.name, {fixed, {}, fixed});
    }
  }

  void collect_named_ranges() {
    std::vector<std::string> names;
    for (const auto& [name, range] : ranges_) names.push_back(name);
    for (const auto& [name, range] : config_.dims) {
      if (!ranges_.contains(name)) {
        refuse("dims: no input has a dimension '{}'; they have: {}.{}", printable(name), printable(join(names)),
               suggestion(name, names));
      }
      narrow_range(name, {range.min, range.opt, range.max});
      for (const auto& [own, given] : namesakes_) {
        if (given == name && !config_.dims.contains(own)) narrow_range(own, {range.min, range.opt, range.max});
      }
    }
  }

  Dim size_named(const std::string& name) const {
    const SizeRange& range = ranges_.at(name);
    const std::int64_t high = range.max.value_or(Dim::kUnbounded);
    const std::int64_t low = range.min.value_or(range.max && high > 0 ? 1 : 0);
    // A fixed batch gives way to another only by the proof that needs a symbol.
    const bool needs_proof = fixed_batch_ && name == batch_name_ && low != *fixed_batch_;
    return low == high && !needs_proof ? Dim(low) : Dim::symbol(name, low, high);
  }

  Value make_input(const Fed& input) {
    Shape shape;
    for (const Axis& axis : input.axes) shape.push_back(axis.size >= 0 ? Dim(axis.size) : size_named(axis.name));
    const DeclaredInput& declared = *input.declared;
    const std::string& layout = input.is_transposed() ? input.given.format : input.model_format;
    Value value = builder_.input(declared.name, {input.given.dtype.value_or(declared.dtype), shape}, layout);
    value = cast(builder_, value, declared.dtype);
    if (!input.is_transposed()) return value;
    return layout == "nhwc" ? to_channels_first(builder_, value) : to_channels_last(builder_, value);
  }

  std::vector<Bindings> preferred_shapes() const {
    std::vector<Bindings> samples;
    for (const Fed& input : fed_) {
      samples.resize(std::max(samples.size(), input.given.samples.size()));
      for (std::size_t sample = 0; sample < input.given.samples.size(); ++sample) {
        for (std::size_t i = 0; i < input.axes.size(); ++i) {
          if (input.axes[i].size >= 0) continue;
          const Dim size = size_named(input.axes[i].name);
          samples[sample].set(input.axes[i].name,
                              std::clamp(input.given.samples[sample].shape()[i], size.min(), size.max()));
        }
      }
    }
    // Without `opt`, the sample of median size stands for it.
    std::ranges::stable_sort(samples, {}, [](const Bindings& sizes) {
      double elements = 1;
      for (const auto& [name, size] : sizes.entries()) elements *= static_cast<double>(size);
      return elements;
    });
    Bindings optimal = samples.empty() ? Bindings() : samples[samples.size() / 2];
    for (const auto& [name, range] : ranges_) {
      if (range.opt) optimal.set(name, *range.opt);
    }
    samples.erase(std::unique(samples.begin(), samples.end()), samples.end());
    std::vector<Bindings> shapes{optimal};
    const std::size_t count = std::min<std::size_t>(samples.size(), 5);
    for (std::size_t i = 0; i < count; ++i)
      shapes.push_back(samples[count == 1 ? 0 : i * (samples.size() - 1) / (count - 1)]);
    return shapes;
  }

  Builder& builder_;
  const std::vector<DeclaredInput>& declared_;
  const Config& config_;
  std::vector<Value> values_;
  std::vector<Fed> fed_;
  std::map<std::string, SizeRange> ranges_;
  Namesakes namesakes_;
  std::string batch_name_;
  std::optional<std::int64_t> fixed_batch_;
};

}  // namespace

DeclaredValues declare_inputs(Builder& builder, const std::vector<DeclaredInput>& declared, const Config& config,
                              const std::map<std::string, std::string>& ties) {
  return Declarer(builder, declared, config).run(ties);
}

}  // namespace kiln
