// Calls each function of kiln.h rightly and wrongly. The model is y = x * [[1, 2], [3, 4], [5, 6]].
#include "expect.h"

static DLTensor matrix(float* data, int64_t* shape) {
  const DLTensor tensor = {.data = data, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};
  return tensor;
}

/// Runs on the rows [1, 1, 1] and [1, 0, 0], and expects `factor` times the model's own answer.
static void expect_answer(kiln_context* context, float factor) {
  float x[] = {-1, 1, 1, 1, 1, 0, 0}, y[4];
  int64_t x_shape[] = {2, 3}, y_shape[2];
  DLTensor input = matrix(x, x_shape), output = matrix(y, y_shape);
  input.byte_offset = sizeof(float);
  WORKS(kiln_context_bind(context, "x", &input));
  WORKS(kiln_context_output_shape(context, "y", y_shape, 2));
  EXPECT(y_shape[0] == 2 && y_shape[1] == 2);
  WORKS(kiln_context_bind(context, "y", &output));
  WORKS(kiln_context_enqueue(context));
  WORKS(kiln_context_synchronize(context));
  EXPECT(y[0] == 9 * factor && y[1] == 12 * factor && y[2] == factor && y[3] == 2 * factor);
}

static void count_message(void* count, kiln_log_level level, const char* message) {
  *(int*)count += level == KILN_LOG_WARNING && strstr(message, "signature") != NULL;
}

static kiln_engine* check_building(const char* model, int* warnings) {
  kiln_config* config;
  kiln_engine* engine;
  REFUSED(kiln_config_create(NULL), "`config` is null");
  WORKS(kiln_config_create(&config));
  REFUSED(kiln_config_set(config, "precison", "fp16"), "Did you mean 'precision'");
  REFUSED(kiln_config_set(config, "precision", NULL), "`value` is null");
  REFUSED(kiln_config_set(NULL, "precision", "fp16"), "`config` is null");
  REFUSED(kiln_config_set_json(config, "{"), "JSON");
  REFUSED(kiln_config_set_log(config, NULL, NULL), "`callback` is null");
  WORKS(kiln_config_set(config, "max_batch_size", "4"));
  WORKS(kiln_config_set_json(config, "{\"device\": \"cpu\", \"signature\": \"unused\"}"));
  WORKS(kiln_config_set_log(config, count_message, warnings));
  REFUSED(kiln_build(NULL, config, &engine), "`model` is null");
  REFUSED(kiln_build(model, config, NULL), "`engine` is null");
  REFUSED(kiln_build_from_memory("no model", 8, NULL, &engine), "not a model");
  REFUSED(kiln_load("missing.kiln", NULL, &engine), "missing.kiln");
  REFUSED(kiln_load_from_memory(NULL, 8, NULL, &engine), "`bytes` is null");
  EXPECT(engine == NULL);
  WORKS(kiln_build(model, config, &engine));
  EXPECT(*warnings == 1);
  REFUSED(kiln_engine_save((kiln_engine*)config, "never.kiln"), "another kind");
  WORKS(kiln_config_set(config, "device", "cuda:99"));
  kiln_engine* other;
  EXPECT(kiln_build(model, config, &other) == KILN_FAILED && other == NULL);
  kiln_config_destroy(config);
  return engine;
}

static void check_description(const kiln_engine* engine) {
  size_t count;
  kiln_tensor_info info;
  const char *key, *value;
  char* summary;
  DLDevice device;
  EXPECT(kiln_engine_input_count(engine, &count) == KILN_OK && count == 1);
  EXPECT(kiln_engine_output_count(engine, &count) == KILN_OK && count == 1);
  EXPECT(kiln_engine_weight_count(engine, &count) == KILN_OK && count == 1);
  EXPECT(kiln_engine_metadata_count(engine, &count) == KILN_OK && count == 1);
  WORKS(kiln_engine_input(engine, 0, &info));
  EXPECT(!strcmp(info.name, "x") && info.dtype.code == kDLFloat && info.dtype.bits == 32 && info.ndim == 2);
  EXPECT(info.shape[0] == -1 && info.shape[1] == 3 && info.min[0] == 1 && info.max[0] == 4);
  EXPECT(kiln_engine_output(engine, 0, &info) == KILN_OK && !strcmp(info.name, "y"));
  EXPECT(kiln_engine_weight(engine, 0, &info) == KILN_OK && !strcmp(info.name, "w"));
  WORKS(kiln_engine_metadata(engine, 0, &key, &value));
  EXPECT(!strcmp(key, "names") && !strcmp(value, "cat,dog"));
  EXPECT(kiln_engine_device(engine, &device) == KILN_OK && device.device_type == kDLCPU);
  EXPECT(kiln_engine_summary(engine, &summary) == KILN_OK && strstr(summary, "cat,dog") != NULL);
  free(summary);
  REFUSED(kiln_engine_input(engine, 1, &info), "there are only 1");
  REFUSED(kiln_engine_output(engine, 0, NULL), "`info` is null");
  REFUSED(kiln_engine_input_count(NULL, &count), "`engine` is null");
}

static void check_wrong_buffers(kiln_context* context) {
  float data[15];
  int64_t shape[] = {5, 3}, columns[] = {1, 5};
  const DLTensor good = matrix(data, shape);
  DLTensor bad;
  REFUSED(kiln_context_enqueue(context), "not bound");
  REFUSED(kiln_context_enqueue(NULL), "`context` is null");
  REFUSED(kiln_context_bind(context, "z", &good), "no input or output 'z'");
  REFUSED(kiln_context_bind(context, "x", NULL), "`buffer` is null");
  REFUSED((bad = good, bad.data = NULL, kiln_context_bind(context, "x", &bad)), "data is null");
  REFUSED((bad = good, bad.shape = NULL, kiln_context_bind(context, "x", &bad)), "shape is null");
  REFUSED((bad = good, bad.ndim = -1, kiln_context_bind(context, "x", &bad)), "ndim");
  REFUSED((bad = good, bad.dtype.lanes = 4, kiln_context_bind(context, "x", &bad)), "4 lanes");
  REFUSED((bad = good, bad.dtype.code = kDLInt, kiln_context_bind(context, "x", &bad)), "int32");
  REFUSED((bad = good, bad.strides = columns, kiln_context_bind(context, "x", &bad)), "row-major");
  REFUSED((bad = good, bad.device.device_type = kDLVulkan, kiln_context_bind(context, "x", &bad)), "device");
  WORKS(kiln_context_bind(context, "x", &good));
  REFUSED(kiln_context_enqueue(context), "from 1 to 4");
  shape[0] = 4;
  WORKS(kiln_context_bind(context, "x", &good));
  REFUSED(kiln_context_output_shape(context, "y", shape, 1), "has 2 dimensions");
}

static void check_refits(kiln_engine* engine, kiln_context* context, const char* doubled) {
  float tripled_by_column[] = {3, 9, 15, 6, 12, 18};
  int64_t shape[] = {3, 2}, strides[] = {1, 3};
  DLTensor weight = matrix(tripled_by_column, shape);
  weight.strides = strides;
  const char *name = "w", *unknown = "v", *none = NULL;
  REFUSED(kiln_engine_refit(engine, &unknown, &weight, 1), "'v'");
  REFUSED(kiln_engine_refit(engine, &none, &weight, 1), "names[0]");
  REFUSED(kiln_engine_refit(engine, &name, NULL, 1), "`tensors` is null");
  expect_answer(context, 1);
  WORKS(kiln_engine_refit(engine, &name, &weight, 1));
  expect_answer(context, 3);
  REFUSED(kiln_engine_refit_and_calibrate(engine, doubled, doubled), "this is neither");
  WORKS(kiln_engine_refit_from_file(engine, doubled));
  expect_answer(context, 2);
}

int main(int argc, char** argv) {
  int warnings = 0;
  void* bytes;
  size_t size;
  kiln_context* context;
  EXPECT(argc == 4 && !strcmp(kiln_last_error(), ""));
  kiln_engine* engine = check_building(argv[1], &warnings);
  check_description(engine);
  WORKS(kiln_engine_finish_calibration(engine));
  WORKS(kiln_engine_save(engine, argv[3]));
  WORKS(kiln_engine_serialize(engine, &bytes, &size));
  WORKS(kiln_context_create(engine, &context));
  check_wrong_buffers(context);
  check_refits(engine, context, argv[2]);
  kiln_engine_destroy(engine);
  expect_answer(context, 2);
  kiln_context_destroy(context);

  WORKS(kiln_load_from_memory(bytes, size, NULL, &engine));
  free(bytes);
  WORKS(kiln_context_create_on_stream(engine, NULL, &context));
  expect_answer(context, 1);
  kiln_context_destroy(context);
  kiln_engine_destroy(engine);
  kiln_engine_destroy(NULL);
  puts(kiln_version());
  return 0;
}
