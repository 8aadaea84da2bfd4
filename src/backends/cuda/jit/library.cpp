#include "backends/cuda/jit/library.hpp"

#include <algorithm>
#include <utility>

#include "backends/cuda/jit/compiler.hpp"
#include "backends/cuda/jit/nvrtc.hpp"
#include "support/format.hpp"
#include "support/parallel.hpp"

namespace kiln::cuda {
namespace {

constexpr const char* kCompilerEntry = "nvrtc_major";

std::string cubin_entry(const std::string& key) { return "cubin/" + key; }

}  // namespace

std::string why_driver_rejects(const KernelCache& cache) {
  const auto compiler = cache.find(kCompilerEntry);
  const int newest = driver().version / 1000;
  if (compiler == cache.end() || compiler->second <= std::to_string(newest)) return {};
  return format("its kernels were compiled by NVRTC {}, and this driver is for CUDA {}", printable(compiler->second),
                newest);
}

Library::Library(std::optional<Gpu> gpu, DeviceProperties properties, BackendOptions options)
    : gpu_(gpu), properties_(std::move(properties)), options_(std::move(options)), disk_(options_.config) {}

const Gpu& Library::gpu() const {
  if (!gpu_) fail("this CUDA back end has no GPU, and can only compile");
  return *gpu_;
}

Function Library::request(KernelSource source) {
  if (properties_.real_capability) source.text.insert(0, format("#define KILN_ARCH {}0\n", properties_.capability));
  std::weak_ptr<CompiledFunction>& known = functions_[source_key(source, properties_.architecture())];
  auto function = known.lock();
  if (!function) known = function = std::make_shared<CompiledFunction>(CompiledFunction{std::move(source)});
  return function;
}

PackedWeights Library::upload(std::size_t bytes, std::function<Tensor()> pack) {
  return waiting_.emplace_back(std::make_shared<WeightBlock>(WeightBlock{nullptr, bytes}), std::move(pack)).first;
}

void Library::pack_uploads() {
  constexpr std::size_t kAlignment = 1024;
  const auto aligned = [](std::size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; };
  const auto waiting = std::exchange(waiting_, {});
  if (!gpu_ || waiting.empty()) return;
  std::size_t total = 0, at = 0;
  for (const auto& [block, pack] : waiting) total += aligned(block->bytes);
  const Gpu::Scope scope(*gpu_);
  const Resource memory = gpu_->allocate(total), stream = gpu_->create_stream(false);
  padding_bytes_ += footprint_of({&total, 1});
  for (const auto& [block, pack] : waiting) {
    const Tensor packed = pack();
    if (packed.bytes() != block->bytes) fail("weights were packed into {} bytes, not {}", packed.bytes(), block->bytes);
    block->memory = Resource(memory, static_cast<char*>(memory.get()) + at);
    check(driver().copy(block->memory.get(), packed.data(), block->bytes, stream.get()), "upload weights");
    check(driver().synchronize_stream(stream.get()), "upload weights");
    uploads_.push_back(*block);
    at += aligned(block->bytes);
    padding_bytes_ -= block->bytes;
  }
}

std::size_t Library::overhead_bytes() const {
  std::size_t code = 0;
  for (const auto& [key, held] : functions_) {
    if (const auto function = held.lock()) code += function->cubin.size();
  }
  return padding_bytes_ + footprint_of({&code, 1});
}

void Library::compile_requests() {
  std::vector<std::shared_ptr<CompiledFunction>> pending;
  std::vector<std::pair<std::string, CompiledFunction*>> missing;
  for (const auto& [key, held] : functions_) {
    const auto function = held.lock();
    if (!function || function->handle || !function->cubin.empty()) continue;
    pending.push_back(function);
    if (options_.cache && options_.cache->contains(cubin_entry(key))) {
      function->cubin = options_.cache->at(cubin_entry(key));
    } else {
      missing.emplace_back(key, function.get());
    }
  }
  std::atomic<int> compiled = 0;
  const auto obtain = [&](std::size_t i) {
    const auto& [key, function] = missing[i];
    const std::string name = format("{}-{}.cubin", key, nvrtc_for(properties_.compile_target()).version());
    if (auto cubin = disk_.read(name)) {
      function->cubin = std::move(*cubin);
      return;
    }
    function->cubin = compile(function->source, properties_);
    disk_.write(name, function->cubin);
    ++compiled;
  };
  for_each_in_parallel(missing.size(), obtain,
                       [&](double done) { options_.reporter.progress("compiling kernels", done); });
  if (options_.cache && !missing.empty()) {
    std::string& newest = (*options_.cache)[kCompilerEntry];
    newest = std::max(newest, std::to_string(nvrtc_for(properties_.compile_target()).major));
  }
  if (compiled) options_.reporter.debug(format("compiled {} GPU kernels", compiled.load()));
  if (!gpu_) return;
  const Gpu::Scope scope(*gpu_);
  for (const auto& function : pending) load(*function);
}

void Library::load(CompiledFunction& function) const {
  enum { kStaticShared = 1, kDynamicSharedLimit = 8, kSharedCarveOut = 9 };
  const Driver& api = driver();
  const std::string action = "load the kernel " + function.source.entry;
  Handle module = nullptr;
  check(api.load_module(&module, function.cubin.data()), action);
  function.module = gpu_->own(module, api.unload_module);
  check(api.module_function(&function.handle, module, function.source.entry.c_str()), action);
  int fixed = 0;
  check(api.function_attribute(&fixed, kStaticShared, function.handle), action);
  check(api.set_function_attribute(function.handle, kDynamicSharedLimit, properties_.shared_per_block - fixed), action);
  // Two kernels can overlap on an SM only if they divide its memory alike between L1 and shared.
  if (properties_.capability >= 90) check(api.set_function_attribute(function.handle, kSharedCarveOut, 100), action);
}

void Library::save_code() {
  disk_.finish(options_.reporter);
  if (!options_.cache) return;
  for (const auto& [key, held] : functions_) {
    if (const auto function = held.lock()) options_.cache->try_emplace(cubin_entry(key), function->cubin);
  }
}

}  // namespace kiln::cuda
