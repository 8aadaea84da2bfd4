// Settings travel as JSON; only arrays and callbacks, which JSON cannot hold, have bindings of their own.
#include "convert.hpp"

namespace kiln::python {
namespace {

Input input_of(nb::handle source) {
  const auto field = [&](const char* name) { return nb::getattr(source, name); };
  const auto shape = [&](const char* name) {
    return field(name).is_none() ? std::nullopt : std::optional(ints_of(field(name)));
  };
  Input input;
  if (!field("name").is_none()) input.name = text_of(field("name"));
  input.shape = shape("shape");
  input.min = shape("min");
  input.opt = shape("opt");
  input.max = shape("max");
  for (const nb::handle sample : field("_native_samples")) input.samples.push_back(copy_of(sample));
  if (!field("dtype").is_none()) input.dtype = parse_dtype(text_of(field("dtype").attr("name")));
  if (!field("format").is_none()) input.format = text_of(field("format"));
  if (const nb::object range = field("value_range"); !range.is_none()) {
    input.value_range = {nb::cast<double>(range[0]), nb::cast<double>(range[1])};
  }
  return input;
}

void set_callbacks(Config& config, nb::handle log, nb::handle progress) {
  config.log = [callback = share(log)](LogLevel level, std::string_view message) {
    const nb::gil_scoped_acquire lock;
    (*callback)(static_cast<int>(level), to_python(message));
  };
  // Calling into Python runs its signal handlers, which is how Ctrl-C cancels a job.
  config.progress = [callback = share(progress)](std::string_view step, double fraction) {
    const nb::gil_scoped_acquire lock;
    (*callback)(to_python(step), fraction);
  };
  config.check_interrupt = [] {
    const nb::gil_scoped_acquire lock;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
}

}  // namespace

void bind_config(nb::module_& module) {
  nb::class_<Config> type(module, "Config");
  bind_calibration(type);
  bind_custom_ops(type);
  type.def(nb::init<>())
      .def("update", [](Config& config, nb::handle json) { config.update_from_json(text_of(json)); })
      .def("set", [](Config& config, nb::handle name, nb::handle text) { config.set(text_of(name), text_of(text)); })
      .def("to_json", [](const Config& config) { return to_python(config.to_json()); })
      .def("equals", [](const Config& config, const Config& other) { return config == other; })
      .def("add_input", [](Config& config, nb::handle input) { config.inputs.push_back(input_of(input)); })
      .def("set_constant",
           [](Config& config, nb::handle name, nb::handle value) { config.constants[text_of(name)] = copy_of(value); })
      .def("set_param", [](Config& config, nb::handle name,
                           nb::handle value) { config.param_arrays[text_of(name)] = copy_of(value); })
      .def("set_callbacks", set_callbacks);

  module.def("config_from_json", [](nb::handle json) { return Config::from_json(text_of(json)); });
  module.def("config_from_file", [](nb::handle path) { return Config::from_json_file(text_of(path)); });
  module.def("config_from_env", [](const nb::dict& variables) { return Config::from_env(variables_of(variables)); });
  module.def("settings", [] {
    return list_of(Config::settings(), [](const Setting& setting) { return to_python(setting.name); });
  });
  module.def("generate", [](nb::handle input, std::uint64_t seed) {
    return list_of(input_of(input).generate(seed), [](const Tensor& tensor) { return to_python(tensor); });
  });
}

}  // namespace kiln::python
