// The native half of _state.py.
#include "convert.hpp"

namespace kiln::python {
namespace {

std::optional<std::int64_t> optional_integer(nb::handle number) {
  return number.is_none() ? std::nullopt : std::optional(nb::cast<std::int64_t>(number));
}

Generation start_generation(const Engine& engine, const nb::list& prompts, const nb::dict& settings,
                            const nb::dict& inputs, const State* state) {
  std::vector<Ints> texts;
  for (const nb::handle prompt : prompts) texts.push_back(ints_of(prompt));
  GenerationOptions options{nb::cast<std::int64_t>(settings["max_new_tokens"]),
                            nb::cast<double>(settings["temperature"]),
                            nb::cast<std::int64_t>(settings["top_k"]),
                            nb::cast<double>(settings["top_p"]),
                            optional_integer(settings["seed"]),
                            ints_of(settings["stop"])};
  if (state) options.state = *state;
  for (const auto [name, array] : inputs) options.inputs[text_of(name)] = copy_of(array);
  return unlocked([&] { return engine.generate(std::move(texts), std::move(options)); });
}

}  // namespace

void bind_state(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<State>(module, "State")
      .def("length", &State::length)
      .def("reset", &State::reset)
      .def("copy", &State::copy, without_gil);
  nb::class_<Generation>(module, "Generation").def("next", [](Generation& generation) {
    return to_python(unlocked([&] { return generation.next(); }));
  });
  module.def(
      "new_state",
      [](const Engine& engine, nb::handle max_length) { return engine.state(optional_integer(max_length)); }, nb::arg(),
      nb::arg().none());
  module.def("start_generation", start_generation, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace kiln::python
