// Build requests and model repositories.
#include "kiln/repository.hpp"

#include "convert.hpp"

namespace kiln::python {
namespace {

nb::tuple request_to_python(const BuildRequest& request) {
  const Destination& destination = request.destination;
  const auto texts = [](const auto& words) {
    return list_of(words, [](const std::string& word) { return to_python(word); });
  };
  return nb::make_tuple(
      to_python(request.input_model), to_python(destination.export_path), to_python(destination.model_name),
      destination.version ? nb::object(nb::int_(*destination.version)) : nb::none(), texts(destination.input_formats),
      texts(destination.input_signatures), texts(destination.output_signatures),
      list_of(request.input_shapes, [](const Ints& shape) { return to_python(shape); }), request.config);
}

Destination destination_of(const nb::tuple& fields) {
  Destination destination{text_of(fields[0]), text_of(fields[1]), {}, {}};
  if (!fields[2].is_none()) destination.version = nb::cast<std::int64_t>(fields[2]);
  for (const nb::handle label : fields[3]) destination.input_formats.push_back(text_of(label));
  for (const nb::handle name : fields[4]) destination.input_signatures.push_back(text_of(name));
  for (const nb::handle name : fields[5]) destination.output_signatures.push_back(text_of(name));
  return destination;
}

nb::tuple published_to_python(const Published& published) {
  return nb::make_tuple(published.version, to_python(published.folder), to_python(published.archive));
}

}  // namespace

void bind_repository(nb::module_& module) {
  module.def("request_from_json",
             [](nb::handle json) { return request_to_python(BuildRequest::from_json(text_of(json))); });
  module.def("request_from_file",
             [](nb::handle path) { return request_to_python(BuildRequest::from_json_file(text_of(path))); });
  module.def("request_from_env", [](const nb::dict& variables) {
    return request_to_python(BuildRequest::from_env(variables_of(variables)));
  });
  module.def("run_request",
             [](nb::handle model, const nb::tuple& fields, const nb::list& shapes, const Config& config) {
               BuildRequest request{text_of(model), destination_of(fields), config, {}};
               for (const nb::handle shape : shapes) request.input_shapes.push_back(ints_of(shape));
               return published_to_python(unlocked([&] { return request.run(); }));
             });
  module.def("publish", [](const Engine& engine, const nb::tuple& fields, const Config& callbacks) {
    const Destination destination = destination_of(fields);
    return published_to_python(unlocked([&] { return publish(engine, destination, callbacks.log); }));
  });
}

}  // namespace kiln::python
