#include <algorithm>
#include <cmath>

#include "backends/reference/kernels.hpp"

namespace kiln::reference {
namespace {

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

/// Updates one unit. Its gates' shares of the input and of the hidden state lie `stride` apart.
void advance_unit(RecurrentCell cell, const double* from_input, const double* from_hidden, std::int64_t stride,
                  double& h, double& c) {
  const auto sum = [&](int gate) { return from_input[gate * stride] + from_hidden[gate * stride]; };
  if (cell == RecurrentCell::kLstm) {
    c = logistic(sum(2)) * c + logistic(sum(0)) * std::tanh(sum(3));
    h = logistic(sum(1)) * std::tanh(c);
  } else if (cell == RecurrentCell::kGru) {
    const double candidate = std::tanh(from_input[2 * stride] + logistic(sum(1)) * from_hidden[2 * stride]);
    h = (1 - logistic(sum(0))) * candidate + logistic(sum(0)) * h;
  } else {
    h = cell == RecurrentCell::kTanh ? std::tanh(sum(0)) : larger(sum(0), 0.0);
  }
}

}  // namespace

void compute(const op::Recurrent& op, const Invocation& call) {
  const std::vector<double> gates = load<double>(call.in[0]), weights = load<double>(call.in[1]);
  const std::vector<double> bias = load<double>(call.in[2]), initial = load<double>(call.in[3]);
  const std::int64_t steps = call.in[0].shape[0], batch = call.in[0].shape[1], directions = call.in[0].shape[2];
  const std::int64_t width = call.in[0].shape[3], hidden = call.in[3].shape[3], rows = batch * directions;
  const Ints lengths = call.in.size() > 4 ? load<std::int64_t>(call.in[4]) : Ints(batch, steps);

  std::vector<double> y(steps * rows * hidden);
  y.insert(y.end(), initial.begin(), initial.end());
  std::vector<double> from_hidden(width);
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t direction = row % directions;
    double* h = y.data() + (steps * rows + row) * hidden;
    double* c = op.cell == RecurrentCell::kLstm ? h + rows * hidden : h;
    for (std::int64_t step = 0; step < steps; ++step) {
      const std::int64_t time = op.reverse != (direction == 1) ? steps - 1 - step : step;
      if (time >= lengths[row / directions]) continue;
      for (std::int64_t i = 0; i < width; ++i) {
        from_hidden[i] = bias[direction * width + i];
        for (std::int64_t k = 0; k < hidden; ++k)
          from_hidden[i] += weights[(direction * width + i) * hidden + k] * h[k];
      }
      const double* from_input = gates.data() + (time * rows + row) * width;
      for (std::int64_t k = 0; k < hidden; ++k)
        advance_unit(op.cell, from_input + k, &from_hidden[k], hidden, h[k], c[k]);
      std::copy_n(h, hidden, y.data() + (time * rows + row) * hidden);
    }
  }
  store(y, call.out[0]);
}

}  // namespace kiln::reference
