// Prints the class of each image, through a Context on buffers that this program owns.
// Usage: classify ENGINE_OR_MODEL IMAGE...
#include <algorithm>
#include <cstdio>
#include <kiln/kiln.hpp>
#include <vector>

int main(int count, char** words) try {
  if (count < 3) throw kiln::ValueError("usage: classify ENGINE_OR_MODEL IMAGE...");
  const kiln::Engine engine = kiln::is_engine_file(words[1]) ? kiln::load(words[1]) : kiln::build(words[1]);
  const kiln::TensorSpec &input = engine.inputs().at(0), &output = engine.outputs().at(0);

  kiln::Context context = engine.context();
  std::vector<float> scores(output.shape.back());
  context.bind(output.name, {scores.data(), kiln::DType::kFloat32, {1, output.shape.back()}});
  for (int index = 2; index < count; ++index) {
    const kiln::Tensor pixels = kiln::load_image(words[index], {}, input);  // Pixels from 0 to 255.
    context.bind(input.name, pixels.view());
    context.enqueue();
    context.synchronize();
    std::printf("%s: class %td\n", words[index], std::ranges::max_element(scores) - scores.begin());
  }
} catch (const kiln::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
