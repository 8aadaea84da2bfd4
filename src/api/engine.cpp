#include <algorithm>
#include <cstring>

#include "api/callers_buffers.hpp"
#include "api/loan.hpp"
#include "backends/reference/reference.hpp"
#include "compile/independent_rows.hpp"
#include "config/settings.hpp"
#include "engine_file/engine_file.hpp"
#include "engine_file/loaded_file.hpp"
#include "execute/feed.hpp"
#include "export/onnx_export.hpp"
#include "kiln/export.hpp"
#include "plan/custom_ops.hpp"
#include "plan/describe.hpp"
#include "refit/refit.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// `inputs` are null for the state's, if there is a state.
Outputs run_in_order(Engine::Impl& engine, Session& session, std::span<const TensorView* const> inputs,
                     const State* state, Stream stream) {
  std::optional<StateTurn> turn;
  if (state) turn.emplace(*state, engine, &session);
  auto weights = engine.hold_weights();
  Outputs outputs{{}, run_session(session, inputs, stream)};
  engine.share_weights_if_captured(session);
  weights.unlock();
  outputs.names.reserve(engine.outputs.size());
  for (std::size_t i = 0; i < engine.outputs.size(); ++i) {
    if (state && session.compiled().state.is_state_output(i)) continue;
    std::swap(outputs.tensors[outputs.names.size()], outputs.tensors[i]);
    outputs.names.push_back(engine.outputs[i].name);
  }
  outputs.tensors.resize(outputs.names.size());
  if (engine.calibrating() && !state) engine.observe(inputs, session.queue());
  return outputs;
}

/// The indices of the inputs that the caller gives.
std::vector<std::size_t> callers_inputs(const Compiled& compiled, const State* state) {
  std::vector<std::size_t> indices;
  for (std::size_t i = 0; i < compiled.model.graph->inputs().size(); ++i) {
    if (!state || !compiled.state.is_state_input(i)) indices.push_back(i);
  }
  return indices;
}

std::string names_of_inputs(const Compiled& compiled, const State* state) {
  std::vector<std::string> names;
  for (const std::size_t i : callers_inputs(compiled, state)) names.push_back(compiled.model.graph->inputs()[i].name);
  return printable(join(names));
}

std::vector<const TensorView*> one_for_each(const Compiled& compiled, std::span<const TensorView> inputs,
                                            const State* state) {
  const std::vector<std::size_t> indices = callers_inputs(compiled, state);
  if (inputs.size() != indices.size()) {
    refuse("the engine takes {} input(s), not {}: {}", indices.size(), inputs.size(), names_of_inputs(compiled, state));
  }
  std::vector<const TensorView*> views(compiled.model.graph->inputs().size());
  for (std::size_t i = 0; i < inputs.size(); ++i) views[indices[i]] = &inputs[i];
  return views;
}

Outputs run_by_name(Engine::Impl& engine, const InputViews& inputs, const State* state, Stream stream) {
  const Loan session(engine);
  const Compiled& compiled = session->compiled();
  const std::vector<Port>& ports = compiled.model.graph->inputs();
  const auto is_states = [&](std::size_t index) { return state && compiled.state.is_state_input(index); };
  std::vector<const TensorView*> ordered(ports.size());
  for (const auto& [name, view] : inputs) {
    const auto index = find_port(ports, name);
    if (!index) refuse_port(ports, name, "input");
    if (ordered[*index]) refuse("the input '{}' is given twice", printable(ports[*index].name));
    if (is_states(*index)) refuse("the input '{}' comes from the state; leave one of the two out", printable(name));
    ordered[*index] = &view;
  }
  for (std::size_t i = 0; i < ports.size(); ++i) {
    if (ordered[i] || is_states(i)) continue;
    refuse("the input '{}' is missing; the engine takes: {}", printable(ports[i].name),
           names_of_inputs(compiled, state));
  }
  return run_in_order(engine, *session, ordered, state, stream);
}

Outputs run_by_position(Engine::Impl& engine, std::span<const TensorView> inputs, const State* state, Stream stream) {
  const Loan session(engine);
  const Compiled& compiled = session->compiled();
  const std::vector<const TensorView*> ordered = one_for_each(compiled, inputs, state);
  if (inputs.size() > 1 && compiled.model.inputs_by_name_only) {
    refuse("this model's inputs have no order, so give them by name: {}", names_of_inputs(compiled, state));
  }
  return run_in_order(engine, *session, ordered, state, stream);
}

/// With every weight in memory.
std::shared_ptr<const Compiled> settled(const Engine::Impl& engine, std::string_view action) {
  if (engine.calibrating())
    refuse("cannot {} an engine that is still calibrating; call finish_calibration first", action);
  auto compiled = engine.compiled();
  if (compiled->model.file) compiled->model.file->restore();
  return compiled;
}

Engine open_engine(const Bytes& bytes, const Config& config, std::shared_ptr<LoadedFile> file = {}) {
  check_load_settings(config);
  EngineContents contents = read_engine(bytes);
  contents.model.file = std::move(file);
  take_load_settings(config, contents.model.config);
  contents.model.custom_ops = gather_custom_ops(contents.model.config);
  return Engine(std::make_shared<Engine::Impl>(
      std::make_shared<Compiled>(std::move(contents.model), std::move(contents.kernels))));
}

}  // namespace

const Tensor& Outputs::operator[](std::string_view name) const {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) refuse("there is no output '{}'; there are: {}", printable(name), printable(join(names)));
  return tensors[found - names.begin()];
}

Engine::Engine(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

Outputs Engine::run(const InputViews& inputs, Stream stream) const {
  return run_by_name(*impl_, inputs, nullptr, stream);
}

Outputs Engine::run(const InputViews& inputs, const State& state, Stream stream) const {
  return run_by_name(*impl_, inputs, &state, stream);
}

Outputs Engine::run(std::span<const TensorView> inputs, Stream stream) const {
  return run_by_position(*impl_, inputs, nullptr, stream);
}

Outputs Engine::run(std::span<const TensorView> inputs, const State& state, Stream stream) const {
  return run_by_position(*impl_, inputs, &state, stream);
}

void Engine::run_into(std::span<const TensorView> inputs, const OutputAllocator& output, Stream stream) const {
  const Loan session(*impl_);
  const std::vector<const TensorView*> ordered = one_for_each(session->compiled(), inputs, nullptr);
  CallersBuffers buffers(*session, inputs, output);
  auto weights = impl_->hold_weights();
  run_session(*session, ordered, stream, buffers);
  weights.unlock();
  session->synchronize();
  if (impl_->calibrating()) impl_->observe(ordered, session->queue());
  buffers.overwrite_inputs();
}

void Engine::synchronize() const {
  impl_->compiled()->backend().wait_until_idle();
  impl_->raise_faults_of_idle_sessions();
  impl_->raise_faults_of_retired_sessions();
}

StreamMark Engine::mark(void* stream) const { return impl_->compiled()->backend().mark(stream); }

void Engine::refit(const std::string& weights, const Dataset& calibration) {
  impl_->refit(read_weights(weights, settled(*impl_, "refit")->model), calibration);
}

void Engine::refit(const std::map<std::string, Tensor>& weights, const Dataset& calibration) {
  settled(*impl_, "refit");
  impl_->refit({weights}, calibration);
}

std::vector<TensorSpec> Engine::weights() const { return refittable_weights(*impl_->compiled()->model.graph); }

bool Engine::calibrating() const { return impl_->calibrating(); }
void Engine::finish_calibration() { impl_->finish_calibration(); }
PrecisionReport Engine::precision_report() const { return impl_->compiled()->model.report; }

void Engine::save(const std::string& path) const {
  const auto compiled = settled(*impl_, "save");
  AtomicFile file(path);
  EngineImage(compiled->model, compiled->kernels).write([&](std::string_view bytes) { file.write(bytes); });
  file.commit();
}

void export_onnx(const Engine& engine, const std::string& path) {
  const auto compiled = settled(engine.impl(), "export");
  write_file(path, to_onnx(*compiled->model.graph, reference::evaluate, compiled->model.absent_axes,
                           compiled->model.metadata));
}

std::vector<std::byte> Engine::serialize() const {
  const auto compiled = settled(*impl_, "save");
  const EngineImage image(compiled->model, compiled->kernels);
  std::vector<std::byte> bytes;
  bytes.reserve(image.size());
  image.write([&](std::string_view more) {
    const auto* start = reinterpret_cast<const std::byte*>(more.data());
    bytes.insert(bytes.end(), start, start + more.size());
  });
  return bytes;
}

const std::vector<TensorSpec>& Engine::inputs() const { return impl_->inputs; }
const std::vector<TensorSpec>& Engine::outputs() const { return impl_->outputs; }
std::map<std::string, std::string> Engine::metadata() const { return impl_->compiled()->model.metadata; }
std::vector<Layer> Engine::layers() const { return layers_of(*impl_->compiled()); }
std::vector<Segment> Engine::segments() const { return segments_of(*impl_->compiled()); }
MemoryUse Engine::memory_use() const { return memory_use_of(*impl_->compiled()); }
std::string Engine::device() const { return impl_->compiled()->kernels.device; }
bool Engine::replanned() const { return impl_->compiled()->replanned; }
std::optional<std::int64_t> Engine::max_batch_size() const { return impl_->compiled()->model.config.max_batch_size; }
std::string Engine::batching_problem() const {
  const auto compiled = impl_->compiled();
  if (!compiled->model.absent_axes.empty()) return "the rank of an output depends on the sizes of a run";
  return kiln::batching_problem(*compiled->model.graph);
}
std::string Engine::summary() const { return summary_of(*impl_->compiled()); }

Config Engine::config() const {
  Config config = impl_->compiled()->model.config;
  config.log = {};
  config.progress = {};
  config.check_interrupt = {};
  return config;
}

Tensor Engine::to_device(const Tensor& tensor) const {
  const Loan session(*impl_);
  Tensor copy(tensor.dtype(), tensor.shape(), session->compiled().backend().allocate(tensor.bytes()),
              session->device_memory());
  session->queue().use_stream({});
  session->queue().copy(copy.data(), copy.memory(), tensor.data(), tensor.memory(), tensor.bytes());
  session->queue().synchronize();
  return copy;
}

Tensor Engine::to_host(const Tensor& tensor) const {
  const Loan session(*impl_);
  // The default stream, in which a run without one leaves its results.
  session->queue().use_stream(nullptr);
  Tensor copy = host_copy(tensor.view(), session->queue());
  session->synchronize();
  return copy;
}

Engine load(const std::string& path, const Config& config) {
  const JobFiles job;
  const auto file = std::make_shared<LoadedFile>(path);
  Engine engine = with_context([&] { return format("cannot load '{}'", path); },
                               [&] { return open_engine(file->bytes(), config, file); });
  file->finish_loading();
  return engine;
}

Engine load(std::span<const std::byte> engine, const Config& config) {
  return with_context([] { return "cannot load the engine"; },
                      [&] { return open_engine(Bytes::copy(engine), config); });
}

bool is_engine_file(const std::string& path) { return is_file(path) && starts_as_engine(InputFile(path).head(8)); }

}  // namespace kiln
