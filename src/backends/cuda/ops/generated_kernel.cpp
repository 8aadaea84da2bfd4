// The one Kernel class of every generated kernel.
#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/cuda/ops/gemm/sm90/tensor_map.hpp"
#include "backends/cuda/ops/generator.hpp"
#include "backends/cuda/tune/tunable.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

Variant named_variant(const Ints& values) {
  std::vector<std::string> parts;
  for (const std::int64_t value : values) parts.push_back(format("{}", value));
  return {join(parts, "x"), values};
}

std::string template_name(const std::string& path) { return path.substr(path.rfind('/') + 1); }

/// A launch's parameters with tensor maps before them, as MAPPED_KERNEL takes them.
class MappedParameters {
 public:
  MappedParameters(const std::vector<MappedInput>& maps, const Arguments& shapes, std::size_t words) {
    for (const MappedInput& map : maps) {
      const TensorView& view = shapes.inputs[map.slot];
      hopper::MapLayout layout(static_cast<int>(size_of(view.dtype)), view.shape, view.strides);
      layout.swizzle_bytes = 128;
      std::copy(map.box.rbegin(), map.box.rend(), layout.box);
      layouts_.emplace_back(map.slot, layout);
    }
    if (!maps.empty()) storage_.resize(maps.size() + ceil_div(words * sizeof(std::int64_t), sizeof(hopper::TensorMap)));
  }

  bool empty() const { return layouts_.empty(); }

  const void* fill(const Arguments& arguments, const Ints& words) {
    for (std::size_t i = 0; i < layouts_.size(); ++i) {
      const TensorView& view = arguments.inputs[layouts_[i].first];
      // No map describes an empty tensor, and no kernel reads one.
      if (view.size() > 0) layouts_[i].second.encode(storage_[i], view.data);
    }
    std::memcpy(&storage_[layouts_.size()], words.data(), words.size() * sizeof(words[0]));
    return storage_.data();
  }
  std::size_t bytes() const { return storage_.size() * sizeof(hopper::TensorMap); }

 private:
  std::vector<std::pair<std::size_t, hopper::MapLayout>> layouts_;
  std::vector<hopper::TensorMap> storage_;
};

class GeneratedLaunch final : public Launch {
 public:
  /// `words` are laid out as the struct Parameters, with the sizes and the weights filled in.
  GeneratedLaunch(std::vector<Function> functions, LaunchPlan plan, Ints words, std::vector<MappedParameters> mapped)
      : functions_(std::move(functions)),
        plan_(std::move(plan)),
        words_(std::move(words)),
        mapped_(std::move(mapped)) {}

  std::size_t workspace_bytes() const override { return plan_.workspace_bytes; }

  void run(const Arguments& arguments, Queue& queue) override {
    std::size_t word = 0;
    for (const TensorView& input : arguments.inputs) words_[word++] = std::bit_cast<std::int64_t>(input.data);
    for (const TensorView& output : arguments.outputs) words_[++word] = std::bit_cast<std::int64_t>(output.data);
    const std::int64_t last_words[] = {std::bit_cast<std::int64_t>(arguments.skipped_rows),
                                       plan_.workspace_bytes > 0 ? std::bit_cast<std::int64_t>(arguments.workspace) : 0,
                                       std::bit_cast<std::int64_t>(arguments.fault_word),
                                       std::bit_cast<std::int64_t>(arguments.fault_tag)};
    std::ranges::copy(last_words, words_.end() - std::size(last_words));
    for (std::size_t phase = 0; phase < functions_.size(); ++phase) {
      if (plan_.phases[phase].grid[0] == 0) continue;
      MappedParameters& mapped = mapped_[phase];
      launch_bytes(queue, functions_[phase], plan_.phases[phase],
                   mapped.empty() ? words_.data() : mapped.fill(arguments, words_),
                   mapped.empty() ? words_.size() * sizeof(words_[0]) : mapped.bytes());
    }
  }

 private:
  std::vector<Function> functions_;
  LaunchPlan plan_;
  Ints words_;
  std::vector<MappedParameters> mapped_;  ///< By phase.
};

}  // namespace

class GeneratedKernel final : public TunableKernel {
 public:
  GeneratedKernel(const Generator& g, AnyKernelFamily family)
      : family_(std::move(family)),
        preamble_(g.preamble_),
        config_head_(format("Config : ConfigBase<Parameters<{}, {}, {}>>", g.step_.inputs.size(),
                            g.step_.outputs.size(), g.sizes_.size())),
        config_(g.config_),
        sizes_(g.sizes_),
        weights_(g.weights_),
        shares_weights_(g.shares_weights_),
        skips_rows_(g.skips_rows_),
        some_symbols_(g.lowering().shapes.front()) {
    for (const Dim& extent : g.extents_) {
      if (extent.max() > kMaxElements && std::find(extents_.begin(), extents_.end(), extent) == extents_.end()) {
        extents_.push_back(extent);
      }
    }
    for (const Bindings& symbols : g.lowering().shapes) {
      Shortlist& list = shortlists_.emplace_back();
      list.size = product(g.step_.outputs[0].shape).evaluate(symbols);
      for (const Ints& variant : family_.candidates(symbols)) list.variants.push_back(named_variant(variant));
    }
    family_.candidates = nullptr;
  }

  std::string family() const override { return template_name(family_.name); }
  std::string signature() const override {
    return format("{:x}", std::hash<std::string>()(preamble_ + config_.members()));
  }
  std::size_t weight_bytes() const override { return weights_ && !shares_weights_ ? weights_->bytes : 0; }
  bool skips_rows() const override { return skips_rows_; }
  std::optional<SharedMatrix> matrix() const override { return SharedMatrix{weights_}; }

  std::vector<Variant> candidates(const Arguments& shapes) const override {
    const auto distance = [size = shapes.outputs[0].size()](const Shortlist& list) {
      return std::abs(list.size - size);
    };
    return std::min_element(shortlists_.begin(), shortlists_.end(),
                            [&](const Shortlist& a, const Shortlist& b) { return distance(a) < distance(b); })
        ->variants;
  }

  std::vector<KernelSource> sources(const Variant& named) const override {
    const Ints& variant = named.as<Ints>();
    const std::vector<Phase> phases = phases_of(variant);
    std::vector<KernelSource> result(phases.size());
    for (std::size_t phase = 0; phase < result.size(); ++phase) {
      ConfigStruct config = config_;
      for (std::size_t i = 0; i < variant.size(); ++i) config.constant("k" + camel_case(family_.fields[i]), variant[i]);
      config.constant("kPhase", phase);
      config.append(phases[phase].members);
      const std::string name = template_name(phases[phase].name);
      const std::size_t maps = phases[phase].maps.size();
      const std::string entry = maps == 0 ? format("KERNEL({}, {}, Config)", name, camel_case(name))
                                          : format("MAPPED_KERNEL({}, {}, Config, {})", name, camel_case(name), maps);
      result[phase] = {name, format("#include \"ops/{}.cuh\"\n{}{}{}\n", phases[phase].name, preamble_,
                                    config.text(config_head_), entry)};
    }
    return result;
  }

  std::unique_ptr<Launch> bind_choice(const Choice& choice, const Arguments& shapes,
                                      const Bindings& symbols) const override {
    for (const Dim& extent : extents_) {
      const std::int64_t count = extent.evaluate(symbols);
      if (count > kMaxElements) {
        refuse("a tensor has {} elements, and GPU kernels take at most {}; use a smaller batch", count, kMaxElements);
      }
    }
    Ints words(shapes.inputs.size() + shapes.outputs.size() + 2);
    for (const Dim& size : sizes_) words.push_back(size.evaluate(symbols));
    words.insert(words.end(), {0, weights_ ? std::bit_cast<std::int64_t>(weights_->memory.get()) : 0, 0, 0, 0, 0});
    const Ints& variant = choice.variant.as<Ints>();
    LaunchPlan plan = family_.plan(variant, symbols);
    std::vector<MappedParameters> mapped;
    for (const Phase& phase : phases_of(variant)) mapped.emplace_back(phase.maps, shapes, words.size());
    return std::make_unique<GeneratedLaunch>(choice.functions, std::move(plan), std::move(words), std::move(mapped));
  }

 private:
  std::vector<Phase> phases_of(const Ints& variant) const {
    if (family_.phases) return family_.phases(variant);
    return {family_.plan(variant, some_symbols_).phases.size(), Phase{family_.name}};
  }

  struct Shortlist {
    std::int64_t size = 0;
    std::vector<Variant> variants;
  };

  AnyKernelFamily family_;
  std::string preamble_, config_head_;
  ConfigStruct config_;
  Shape sizes_, extents_;
  PackedWeights weights_;
  bool shares_weights_, skips_rows_;
  Bindings some_symbols_;
  std::vector<Shortlist> shortlists_;  ///< One for each of the profile's shapes.
};

Step Generator::finish_any(AnyKernelFamily family) && {
  define_begin();
  step_.kernel = std::make_shared<GeneratedKernel>(*this, std::move(family));
  return std::move(step_);
}

}  // namespace kiln::cuda
