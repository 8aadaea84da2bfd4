// Builds a classifier, and runs it on a batch of raw float32 images.
//   cc classify.c $(pkg-config --cflags --libs tensorkiln) -o classify
//   ./classify model.onnx images.bin
#include <kiln/kiln.h>
#include <stdio.h>
#include <stdlib.h>

enum { kMaxBatch = 32, kMaxRank = 8 };

static void quit(const char* reason) {
  fprintf(stderr, "classify: %s\n", reason);
  exit(1);
}

static void check(kiln_status status) {
  if (status != KILN_OK) quit(kiln_last_error());
}

static void bind(kiln_context* context, const kiln_tensor_info* info, float* data, int64_t* shape) {
  const DLTensor tensor = {
      .data = data, .device = {kDLCPU, 0}, .ndim = info->ndim, .dtype = {kDLFloat, 32, 1}, .shape = shape};
  check(kiln_context_bind(context, info->name, &tensor));
}

int main(int argc, char** argv) {
  if (argc != 3) quit("give a model and a file of images");

  kiln_config* config;
  kiln_engine* engine;
  check(kiln_config_create(&config));
  check(kiln_config_set(config, "max_batch_size", "32"));
  check(kiln_build(argv[1], config, &engine));
  kiln_config_destroy(config);

  kiln_tensor_info input, output;
  check(kiln_engine_input(engine, 0, &input));
  check(kiln_engine_output(engine, 0, &output));
  if (input.ndim > kMaxRank) quit("the input has too many dimensions");
  int64_t input_shape[kMaxRank], output_shape[2];
  size_t image_bytes = sizeof(float);
  for (int axis = 1; axis < input.ndim; ++axis) {
    input_shape[axis] = input.opt[axis];
    image_bytes *= (size_t)input.opt[axis];
  }

  FILE* file = fopen(argv[2], "rb");
  float* images = malloc(kMaxBatch * image_bytes);
  if (!file || !images) quit("cannot read the images");
  input_shape[0] = (int64_t)fread(images, image_bytes, kMaxBatch, file);
  fclose(file);

  kiln_context* context;
  check(kiln_context_create(engine, &context));
  bind(context, &input, images, input_shape);
  check(kiln_context_output_shape(context, output.name, output_shape, 2));
  const int64_t count = output_shape[0], classes = output_shape[1];
  float* scores = malloc((size_t)(count * classes) * sizeof(float));
  bind(context, &output, scores, output_shape);
  check(kiln_context_enqueue(context));
  check(kiln_context_synchronize(context));

  for (const float* row = scores; row < scores + count * classes; row += classes) {
    int best = 0;
    for (int i = 1; i < classes; ++i) best = row[i] > row[best] ? i : best;
    printf("class %d\n", best);
  }
  kiln_context_destroy(context);
  kiln_engine_destroy(engine);
  free(scores);
  free(images);
  return 0;
}
