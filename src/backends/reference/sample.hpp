// How op::Sample picks a token, on every device. ops/untuned/sample.cuh is the GPU's form.
//
// A token's weight is floor(exp((logit - largest) / temperature) * 2^31). Whole numbers make every sum exact, so no
// order of summation can change the token. Only weights from a threshold up stay in the draw: `top_k` sets it first,
// and `top_p` then raises it.
#pragma once

namespace kiln::reference {

struct Draw {
  float temperature = 0;  ///< 0 takes the first of the largest logits.
  float top_k = 0;        ///< 0 keeps every token.
  float top_p = 1;
  float uniform = 0;  ///< In [0, 1).
};

}  // namespace kiln::reference
