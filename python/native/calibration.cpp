// Python's iterables, calibrators and metrics behind the library's interfaces. _calibration.py shapes what they give.
#include "convert.hpp"

namespace kiln::python {
namespace {

/// `next()` gives a list of (name, array) pairs, or None at the end.
BatchStream batch_stream(nb::handle next) {
  return [callback = share(next)]() -> std::optional<Batch> {
    const nb::gil_scoped_acquire lock;
    const nb::object pairs = (*callback)();
    if (pairs.is_none()) return std::nullopt;
    Batch batch;
    for (const nb::handle pair : pairs) batch.push_back({text_of(pair[0]), copy_of(pair[1])});
    return batch;
  };
}

Dataset dataset_of(nb::handle start) {
  return Dataset::from_stream([callback = share(start)] {
    const nb::gil_scoped_acquire lock;
    return batch_stream((*callback)());
  });
}

class PythonCalibrator : public Calibrator {
 public:
  explicit PythonCalibrator(nb::handle adapter) : adapter_(share(adapter)) {}

  std::int64_t get_batch_size() override {
    const nb::gil_scoped_acquire lock;
    return nb::cast<std::int64_t>(adapter_->attr("get_batch_size")());
  }

  std::optional<std::vector<TensorView>> get_batch(const std::vector<std::string>& names) override {
    const nb::gil_scoped_acquire lock;
    const nb::object items =
        adapter_->attr("get_batch")(list_of(names, [](const std::string& name) { return to_python(name); }));
    if (items.is_none()) return std::nullopt;
    nb::list kept;
    std::vector<TensorView> views;
    for (const nb::handle item : items) {
      if (nb::isinstance<nb::int_>(item)) {
        views.push_back({.data = reinterpret_cast<void*>(nb::cast<std::uintptr_t>(item)), .memory = Memory::cuda()});
      } else {
        const ArrayView array(item);
        views.push_back(array.view);
        kept.append(array.keeper());
      }
    }
    batch_ = share(kept);
    return views;
  }

  std::optional<std::string> read_calibration_cache() override {
    const nb::gil_scoped_acquire lock;
    const nb::object cache = adapter_->attr("read_calibration_cache")();
    return cache.is_none() ? std::nullopt : std::optional(text_of(cache));
  }

  void write_calibration_cache(const std::string& cache) override {
    const nb::gil_scoped_acquire lock;
    adapter_->attr("write_calibration_cache")(nb::bytes(cache.data(), cache.size()));
  }

 private:
  std::shared_ptr<nb::object> adapter_, batch_;
};

void set_metric(Config& config, nb::handle metric) {
  config.metric_function = [callback = share(metric)](const Tensor& expected, const Tensor& actual) {
    const nb::gil_scoped_acquire lock;
    // Copies, since the function may change its arguments.
    return nb::cast<double>(
        (*callback)(to_python(Tensor::copy_of(expected.view())), to_python(Tensor::copy_of(actual.view()))));
  };
}

}  // namespace

void bind_calibration(nb::class_<Config>& type) {
  type.def("set_calibration", [](Config& config, nb::handle start) { config.calibration = dataset_of(start); })
      .def("set_validation", [](Config& config, nb::handle start) { config.validation = dataset_of(start); })
      .def("set_calibrator",
           [](Config& config, nb::handle adapter) {
             config.calibrator_object = std::make_shared<PythonCalibrator>(adapter);
           })
      .def("set_metric", set_metric);
}

}  // namespace kiln::python
