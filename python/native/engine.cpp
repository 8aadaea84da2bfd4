#include "convert.hpp"
#include "kiln/export.hpp"
#include "kiln/survey.hpp"

namespace kiln::python {
namespace {

nb::list layers_to_python(const Engine& engine) {
  return list_of(engine.layers(), [](const Layer& layer) {
    const nb::list sources = list_of(layer.source_nodes, [](const std::string& name) { return to_python(name); });
    return nb::make_tuple(to_python(layer.name), to_python(layer.op), to_python(layer.device),
                          to_python(layer.precision), to_python(layer.kernel), nb::tuple(sources));
  });
}

nb::list segments_to_python(const Engine& engine) {
  return list_of(engine.segments(), [](const Segment& segment) {
    return nb::make_tuple(to_python(segment.device), segment.first_layer, segment.layer_count,
                          to_python(segment.reason));
  });
}

nb::list run(const Engine& engine, nb::handle names, const nb::list& arrays, nb::handle stream_address, int wrapper,
             const State* state) {
  std::vector<ArrayView> owners;
  std::vector<TensorView> ordered;
  InputViews named;
  owners.reserve(arrays.size());
  for (std::size_t index = 0; index < arrays.size(); ++index) {
    TensorView& view = owners.emplace_back(arrays[index]).view;
    if (names.is_none()) {
      ordered.push_back(std::move(view));
    } else {
      named.emplace(text_of(names[index]), std::move(view));
    }
  }
  const Stream stream = stream_of(stream_address);
  const bool by_name = !names.is_none();
  const auto run_on = [&](const auto& inputs) {
    return state ? engine.run(inputs, *state, stream) : engine.run(inputs, stream);
  };
  const Outputs outputs = unlocked([&] { return by_name ? run_on(named) : run_on(ordered); });
  return list_of(outputs.tensors, [&](const Tensor& tensor) { return to_python(tensor, Wrapper{wrapper}); });
}

void refit(Engine& engine, nb::handle weights, const Config& settings) {
  if (!nb::isinstance<nb::dict>(weights)) {
    const std::string path = text_of(weights);
    return unlocked([&] { engine.refit(path, settings.calibration); });
  }
  std::map<std::string, Tensor> arrays;
  for (const auto [name, array] : nb::borrow<nb::dict>(weights)) arrays[text_of(name)] = copy_of(array);
  unlocked([&] { engine.refit(arrays, settings.calibration); });
}

nb::tuple precision_report(const Engine& engine) {
  const PrecisionReport report = engine.precision_report();
  nb::dict errors;
  for (const auto& [name, error] : report.errors) errors[to_python(name)] = error;
  const nb::list layers = list_of(report.layers, [](const PrecisionReport::LayerEffect& layer) {
    return nb::make_tuple(to_python(layer.name), to_python(layer.precision), layer.error);
  });
  return nb::make_tuple(to_python(report.method), to_python(report.metric), report.samples, report.held_out, errors,
                        layers);
}

/// Opens a model or an engine from a path or from bytes.
template <Engine (*kFromPath)(const std::string&, const Config&),
          Engine (*kFromBytes)(std::span<const std::byte>, const Config&)>
Engine open(nb::handle source, const Config& config) {
  if (nb::isinstance<nb::bytes>(source)) {
    const auto bytes = nb::borrow<nb::bytes>(source);
    const std::span view(static_cast<const std::byte*>(bytes.data()), bytes.size());
    return unlocked([&] { return kFromBytes(view, config); });
  }
  const std::string path = text_of(source);
  return unlocked([&] { return kFromPath(path, config); });
}

void bind_context(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Context>(module, "Context")
      .def("bind",
           [](Context& context, nb::handle name, nb::handle array, bool writable) {
             const ArrayView buffer(array, writable);
             context.bind(text_of(name), buffer.view);
             return buffer.keeper();
           })
      .def(
          "set_stream", [](Context& context, nb::handle address) { context.set_stream(stream_of(address)); },
          nb::arg().none())
      .def("enqueue", &Context::enqueue, without_gil)
      .def("synchronize", &Context::synchronize, without_gil)
      .def("timed_run", &Context::timed_run, without_gil)
      .def("warmup",
           [](Context& context, const nb::dict& shapes) {
             InputShapes parsed;
             for (const auto [name, shape] : shapes) parsed[text_of(name)] = ints_of(shape);
             unlocked([&] { context.warmup(parsed); });
           })
      .def("output_shape",
           [](Context& context, nb::handle name) { return to_python(context.output_shape(text_of(name))); })
      .def("profile", [](Context& context) {
        return list_of(unlocked([&] { return context.profile(); }), [](double time) { return time; });
      });
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_context(module);
  bind_state(module);
  nb::class_<Engine>(module, "Engine")
      .def("run", run, nb::arg().none(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none() = nb::none())
      .def(
          "context",
          [](const Engine& engine, nb::handle address, const State* state) {
            const Stream stream = stream_of(address);
            return unlocked([&] { return state ? engine.context(*state, stream) : engine.context(stream); });
          },
          nb::arg().none(), nb::arg().none())
      .def("synchronize", [](const Engine& engine) { unlocked([&] { engine.synchronize(); }); })
      .def("state_pairs",
           [](const Engine& engine) {
             nb::dict pairs;
             for (const auto& [input, output] : engine.state_pairs()) pairs[to_python(input)] = to_python(output);
             return pairs;
           })
      .def("mark",
           [](const Engine& engine, nb::handle stream) {
             return nb::cpp_function([wait = engine.mark(stream_of(stream).value_or(nullptr))](nb::handle other) {
               wait(stream_of(other).value_or(nullptr));
             });
           })
      .def("batching_problem", [](const Engine& engine) { return to_python(engine.batching_problem()); })
      .def("save",
           [](const Engine& engine, nb::handle file) {
             const std::string path = text_of(file);
             unlocked([&] { engine.save(path); });
           })
      .def("export_onnx",
           [](const Engine& engine, nb::handle file) {
             const std::string path = text_of(file);
             unlocked([&] { export_onnx(engine, path); });
           })
      .def("serialize",
           [](const Engine& engine) {
             const std::vector<std::byte> bytes = unlocked([&] { return engine.serialize(); });
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("refit", refit)
      .def("weights", [](const Engine& engine) { return specs_to_python(engine.weights()); })
      .def("calibrating", &Engine::calibrating, nb::call_guard<nb::gil_scoped_release>())
      .def("finish_calibration", &Engine::finish_calibration, nb::call_guard<nb::gil_scoped_release>())
      .def("precision_report", precision_report)
      .def("inputs", [](const Engine& engine) { return specs_to_python(engine.inputs()); })
      .def("outputs", [](const Engine& engine) { return specs_to_python(engine.outputs()); })
      .def("metadata",
           [](const Engine& engine) {
             nb::dict pairs;
             for (const auto& [key, value] : engine.metadata()) pairs[to_python(key)] = to_python(value);
             return pairs;
           })
      .def("layers", layers_to_python)
      .def("segments", segments_to_python)
      .def("memory_use",
           [](const Engine& engine) {
             const MemoryUse use = engine.memory_use();
             return nb::make_tuple(use.weights, use.activations, use.workspace);
           })
      .def("device", [](const Engine& engine) { return to_python(engine.device()); })
      .def("replanned", &Engine::replanned)
      .def("max_batch_size", [](const Engine& engine) { return engine.max_batch_size().value_or(0); })
      .def("config", &Engine::config)
      .def("summary", [](const Engine& engine) { return to_python(engine.summary()); });

  module.def("build", open<build, build>);
  module.def("load", open<load, load>);
  module.def("survey", [](const nb::bytes& model, const Config& config) {
    const std::span bytes(static_cast<const std::byte*>(model.data()), model.size());
    const ModelSurvey found = unlocked([&] { return survey(bytes, config); });
    return nb::make_tuple(to_python(found.problem), to_python(found.node));
  });
}

}  // namespace kiln::python
