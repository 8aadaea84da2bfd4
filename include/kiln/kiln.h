// The C API, in C99. docs/c.md introduces it.
//
// A function that can fail returns a status, and kiln_last_error() then has the reason. A null pointer is an error
// unless the comment allows it. An engine may be used by many threads at once; any other handle, by one at a time.
#ifndef KILN_KILN_H_
#define KILN_KILN_H_

#include <stddef.h>
#include <stdint.h>

#include "dlpack/dlpack.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum kiln_status {
  KILN_OK = 0,
  KILN_INVALID = 1,  ///< An argument, a model, a setting or an input is at fault.
  KILN_FAILED = 2    ///< The machine is at fault: it is out of memory, say, or has no GPU.
} kiln_status;

typedef struct kiln_config kiln_config;
typedef struct kiln_engine kiln_engine;
typedef struct kiln_context kiln_context;
typedef struct kiln_state kiln_state;
typedef struct kiln_generation kiln_generation;

/// Why this thread's last failed call failed; empty if none has. Valid until its next call fails.
const char* kiln_last_error(void);
const char* kiln_version(void);

// Settings.

typedef enum kiln_log_level { KILN_LOG_DEBUG, KILN_LOG_INFO, KILN_LOG_WARNING } kiln_log_level;
typedef void (*kiln_log_callback)(void* user, kiln_log_level level, const char* message);

kiln_status kiln_config_create(kiln_config** config);
/// Sets one of the settings in docs/settings.md from text, as written on a command line: "precision", "fp16".
kiln_status kiln_config_set(kiln_config* config, const char* name, const char* value);
/// Sets every setting that a JSON object names.
kiln_status kiln_config_set_json(kiln_config* config, const char* json);
/// Without a callback, warnings go to standard error. Engines keep it, so `user`, which may be null, must outlive them.
kiln_status kiln_config_set_log(kiln_config* config, kiln_log_callback callback, void* user);
/// Like the other `destroy` functions, does nothing with null.
void kiln_config_destroy(kiln_config* config);

// Making engines. `config` may be null for the defaults. After a failure `*engine` is null.

/// Compiles a model file, folder or checkpoint prefix.
kiln_status kiln_build(const char* model, const kiln_config* config, kiln_engine** engine);
kiln_status kiln_build_from_memory(const void* model, size_t size, const kiln_config* config, kiln_engine** engine);
kiln_status kiln_load(const char* path, const kiln_config* config, kiln_engine** engine);
/// The bytes are copied.
kiln_status kiln_load_from_memory(const void* bytes, size_t size, const kiln_config* config, kiln_engine** engine);
/// Replaces `path` atomically.
kiln_status kiln_engine_save(const kiln_engine* engine, const char* path);
/// Gives the bytes that `kiln_engine_save` writes, in memory that the caller releases with free().
kiln_status kiln_engine_serialize(const kiln_engine* engine, void** bytes, size_t* size);
/// The engine's contexts stay usable.
void kiln_engine_destroy(kiln_engine* engine);

// Describing an engine. Every pointer that these give is valid until the engine is destroyed.

typedef struct kiln_tensor_info {
  const char* name;
  DLDataType dtype;
  int32_t ndim;
  const int64_t* shape;  ///< -1 where a dimension is dynamic.
  /// The range of shapes, and the one that was tuned for; -1 where there is no bound or the data decides.
  const int64_t *min, *opt, *max;
} kiln_tensor_info;

kiln_status kiln_engine_input_count(const kiln_engine* engine, size_t* count);
kiln_status kiln_engine_input(const kiln_engine* engine, size_t index, kiln_tensor_info* info);
kiln_status kiln_engine_output_count(const kiln_engine* engine, size_t* count);
kiln_status kiln_engine_output(const kiln_engine* engine, size_t index, kiln_tensor_info* info);
/// The weights that a refit takes.
kiln_status kiln_engine_weight_count(const kiln_engine* engine, size_t* count);
kiln_status kiln_engine_weight(const kiln_engine* engine, size_t index, kiln_tensor_info* info);
/// The model's own key-value pairs, sorted by key.
kiln_status kiln_engine_metadata_count(const kiln_engine* engine, size_t* count);
kiln_status kiln_engine_metadata(const kiln_engine* engine, size_t index, const char** key, const char** value);
/// Where the engine computes: kDLCPU, or kDLCUDA and the GPU's number.
kiln_status kiln_engine_device(const kiln_engine* engine, DLDevice* device);
/// Gives the table that `kiln inspect` prints, in memory that the caller releases with free().
kiln_status kiln_engine_summary(const kiln_engine* engine, char** text);

// Changing an engine. A refit is all or nothing: a run in flight sees the old weights or the new.

/// Puts in `count` weights, by their names in the model. The tensors are copied.
kiln_status kiln_engine_refit(kiln_engine* engine, const char* const* names, const DLTensor* tensors, size_t count);
/// The same, from a model or parameter file, an .npz or a .safetensors file.
kiln_status kiln_engine_refit_from_file(kiln_engine* engine, const char* path);
/// The same for an engine that is INT8 or FP8, or has a tolerance: it is calibrated again on a file or folder of
/// samples.
kiln_status kiln_engine_refit_and_calibrate(kiln_engine* engine, const char* path, const char* calibration);
/// Where "calibration" is "live", switches to INT8 or FP8 with what has been observed.
kiln_status kiln_engine_finish_calibration(kiln_engine* engine);

// Running, on buffers that the caller owns.

/// On a GPU the context has a stream of its own.
kiln_status kiln_context_create(const kiln_engine* engine, kiln_context** context);
/// `stream` is a cudaStream_t; null is CUDA's default stream.
kiln_status kiln_context_create_on_stream(const kiln_engine* engine, void* stream, kiln_context** context);
/// Names the row-major buffer, in the tensor's own type, of an input or output. It may be on the host or on the
/// engine's GPU, and must outlive the runs; the DLTensor itself need not. An output's may be larger than its result.
kiln_status kiln_context_bind(kiln_context* context, const char* name, const DLTensor* buffer);
/// For the inputs now bound; a size that depends on the data is known after a run. `shape` has room for `ndim` sizes,
/// which must be the output's rank, and may be null for a scalar.
kiln_status kiln_context_output_shape(kiln_context* context, const char* name, int64_t* shape, int32_t ndim);
/// Runs on the bound buffers; asynchronous on a GPU.
kiln_status kiln_context_enqueue(kiln_context* context);
kiln_status kiln_context_synchronize(kiln_context* context);
void kiln_context_destroy(kiln_context* context);

// State, as docs/generation.md describes it.

/// One stream's state. A `max_length` of 0 sets no limit.
kiln_status kiln_state_create(const kiln_engine* engine, int64_t max_length, kiln_state** state);
kiln_status kiln_state_copy(const kiln_state* state, kiln_state** copy);
kiln_status kiln_state_length(const kiln_state* state, int64_t* length);
kiln_status kiln_state_reset(kiln_state* state);
/// Contexts and generations that use the state stay usable.
void kiln_state_destroy(kiln_state* state);
/// A context whose runs take the state's inputs from `state`, and put its outputs there. `stream` points to a
/// cudaStream_t, or is null for a stream of the context's own.
kiln_status kiln_context_create_with_state(const kiln_engine* engine, kiln_state* state, void* const* stream,
                                           kiln_context** context);

// Generating text.

/// Apart from `max_new_tokens`, zeros give the defaults: the likeliest token, no stop tokens and a new state.
typedef struct kiln_generation_options {
  int64_t max_new_tokens;
  double temperature;
  int64_t top_k;
  double top_p;
  const int64_t* seed;  ///< Null takes one from the operating system.
  const int64_t* stop;  ///< Each of these tokens ends a text, and is not part of it.
  size_t stop_count;
  /// The inputs that generation does not fill itself. They are copied.
  const char* const* input_names;
  const DLTensor* inputs;
  size_t input_count;
  kiln_state* state;
} kiln_generation_options;

/// Starts to continue `count` prompts, of which prompt i has `lengths[i]` tokens. Nothing runs yet.
kiln_status kiln_generate(const kiln_engine* engine, const int64_t* const* prompts, const size_t* lengths, size_t count,
                          const kiln_generation_options* options, kiln_generation** generation);
/// Writes the next token of each of the `count` texts, or -1 for one that has stopped. `*has_tokens` becomes 0 once all
/// have ended, and is 1 until then.
kiln_status kiln_generation_next(kiln_generation* generation, int64_t* tokens, size_t count, int* has_tokens);
void kiln_generation_destroy(kiln_generation* generation);

#ifdef __cplusplus
}
#endif

#endif  // KILN_KILN_H_
