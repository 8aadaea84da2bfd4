// The sources of batches: files, folders, streams and calibrator objects.
#include <algorithm>
#include <filesystem>
#include <functional>
#include <set>

#include "kiln/engine.hpp"
#include "precision/feeds.hpp"
#include "support/files.hpp"
#include "support/folders.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

constexpr std::int64_t kRowsPerRead = 32;

/// `entered` ends a cycle of links, and keeps a folder that two links lead to from counting twice.
void list_files(const std::string& folder, std::vector<std::string>& files, std::set<std::filesystem::path>& entered) {
  if (std::error_code ignored; !entered.insert(std::filesystem::canonical(folder, ignored)).second) return;
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with('.')) continue;
    const std::string path = folder + "/" + name;
    if (is_folder(path)) list_files(path, files, entered);
    if (is_file(path)) files.push_back(path);
  }
}

/// Not a zip archive of something else, such as a spreadsheet, which starts as an .npz file does.
bool holds_samples(const std::string& path) {
  const DataFormat kind = data_format(path);
  if (kind == DataFormat::kNpz) return holds_arrays(path);
  return kind != DataFormat::kUnknown;
}

bool is_image(const std::string& path) {
  const DataFormat kind = data_format(path);
  return kind == DataFormat::kJpeg || kind == DataFormat::kPng;
}

TensorSpec image_input(const Graph& graph) {
  if (graph.inputs().size() != 1) refuse("images can feed one input, but the model has {}", graph.inputs().size());
  const Port& port = graph.inputs()[0];
  TensorSpec spec{.name = port.name, .dtype = port.value.dtype(), .format = port.format};
  for (const Dim& size : port.value.shape()) spec.shape.push_back(size.is_constant() ? size.value() : -1);
  if (!spec.shape.empty() && spec.shape[0] > 1) spec.shape[0] = 1;
  return spec;
}

class FileBatches {
 public:
  FileBatches(std::vector<std::string> files, const Graph& graph, std::optional<Preprocess> preprocess)
      : files_(std::move(files)), graph_(graph), preprocess_(std::move(preprocess)) {}

  std::optional<Batch> next() {
    while (arrays_.empty() || arrays_[0].rows_left() == 0) {
      arrays_.clear();
      if (opened_ == files_.size()) return std::nullopt;
      const std::string& path = files_[opened_++];
      if (is_image(path)) {
        const TensorSpec input = image_input(graph_);
        return Batch{{"", load_image(path, required_preprocess(preprocess_, input), input)}};
      }
      arrays_ = ArrayReader::open(path);
      if (!arrays_.empty()) rows_ = arrays_[0].rows_left();
    }
    const std::int64_t count = rows_per_read();
    Batch batch;
    for (ArrayReader& array : arrays_)
      batch.push_back({array.name(), array.read_rows(count ? count : array.rows_left())});
    return batch;
  }

  double fraction() const {
    const double left = arrays_.empty() || rows_ == 0 ? 0 : static_cast<double>(arrays_[0].rows_left()) / rows_;
    return (static_cast<double>(opened_) - left) / static_cast<double>(files_.size());
  }

 private:
  /// 0 if the file is one batch that cannot be cut.
  std::int64_t rows_per_read() const {
    std::int64_t highest_rank = 0, model_rank = 0;
    for (const ArrayReader& array : arrays_) {
      if (array.rows_left() != arrays_[0].rows_left()) return 0;
      highest_rank = std::max<std::int64_t>(highest_rank, std::ssize(array.shape()));
    }
    for (const Port& port : graph_.inputs()) model_rank = std::max<std::int64_t>(model_rank, port.value.rank());
    if (highest_rank > model_rank) return 1;
    return highest_rank == model_rank && has_batch_axis(graph_) ? std::min(kRowsPerRead, arrays_[0].rows_left()) : 0;
  }

  std::vector<std::string> files_;
  const Graph& graph_;
  std::optional<Preprocess> preprocess_;
  std::vector<ArrayReader> arrays_;
  std::size_t opened_ = 0;
  std::int64_t rows_ = 0;
};

}  // namespace

Dataset Dataset::from_stream(std::function<BatchStream()> start) {
  return {{}, std::make_shared<const std::function<BatchStream()>>(std::move(start))};
}

Dataset Dataset::from_batches(std::vector<Batch> batches) {
  return from_stream([all = std::make_shared<const std::vector<Batch>>(std::move(batches))]() -> BatchStream {
    return [all, next = std::size_t{0}]() mutable {
      return next < all->size() ? std::optional((*all)[next++]) : std::nullopt;
    };
  });
}

DataStream open_dataset(const Dataset& dataset, const Graph& graph, const Config& config, const Reporter& reporter) {
  const auto note_no_images = [&] {
    if (config.preprocess) reporter.warn("`preprocess` applies to images alone; the arrays are taken as they are");
  };
  if (dataset.open) {
    note_no_images();
    return {(*dataset.open)()};
  }
  std::vector<std::string> files;
  if (is_folder(dataset.path)) {
    std::set<std::filesystem::path> entered;
    list_files(dataset.path, files, entered);
  } else {
    files = {dataset.path};
  }
  const auto strays = std::erase_if(files, std::not_fn(holds_samples));
  if (files.empty()) refuse("'{}' holds no NumPy arrays and no JPEG or PNG images", printable(dataset.path));
  if (strays > 0)
    reporter.warn(format("{} files in '{}' are neither arrays nor images", strays, printable(dataset.path)));
  if (std::ranges::none_of(files, is_image)) note_no_images();
  const auto batches = std::make_shared<FileBatches>(files, graph, config.preprocess);
  return {[batches] { return batches->next(); }, [batches] { return batches->fraction(); }};
}

DataStream open_calibrator(Calibrator& calibrator, const Graph& graph, const PrecisionHost& host) {
  std::vector<std::string> names;
  for (const Port& port : graph.inputs()) names.push_back(port.name);
  return {[&calibrator, &graph, download = host.download, names,
           rows = calibrator.get_batch_size()]() -> std::optional<Batch> {
    const auto views = calibrator.get_batch(names);
    if (!views || views->empty()) return std::nullopt;
    if (views->size() != names.size()) refuse("get_batch gave {} arrays for {} inputs", views->size(), names.size());
    Batch batch;
    for (TensorView view : *views) {
      const Port& port = graph.inputs()[batch.size()];
      if (view.shape.empty() && port.value.rank() > 0) {
        Shape shape = port.value.shape();
        if (!shape[0].is_constant()) shape[0] = rows;
        if (!is_static(shape) || rows < 1 || !view.data) {
          refuse("an address does not tell the shape of the input '{}', which is {}; return an array instead",
                 printable(port.name), to_string(port.value.shape()));
        }
        view = {view.data, port.value.dtype(), static_sizes(shape), {}, view.memory};
      }
      Tensor tensor = view.memory.is_host() ? Tensor::copy_of(view) : download(view);
      // Calibrators written for TensorRT often flatten their arrays.
      const Shape row(port.value.shape().begin() + (port.value.rank() > 0), port.value.shape().end());
      if (tensor.shape().size() == 1 && port.value.rank() > 1 && is_static(row) && product(row) != 0 &&
          tensor.size() % product(row).value() == 0) {
        Ints shape = static_sizes(row);
        shape.insert(shape.begin(), tensor.size() / product(row).value());
        tensor = tensor.reshaped(shape);
      }
      batch.push_back({port.name, tensor});
    }
    return batch;
  }};
}

}  // namespace kiln
