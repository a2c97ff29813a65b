// The backward pass of a "same" convolution and then 2x2 max pooling, channels last. Only the
// winner of each window has a gradient, so this takes a quarter of the dense arithmetic.
#include "scalar.h"

namespace {

constexpr int VECTORS = LINE / LANES;

// One output channel of one frame: the winners' gradients, and where their patches start.
struct Winners {
  std::vector<float> grad;
  std::vector<int> at;
};

// `count` columns, at most LINE, of a kernel of K rows of `span`. A frame's rows are `row` apart.
template <int K>
void columns(const Winners& won, Index count, Index span, Index row, const float* x,
             const float* weight, float* dx, float* dweight) {
  Vec sum[K][VECTORS] = {}, taps[K][VECTORS];
  float line[K][LINE] = {};
  for (int r = 0; r < K; r++) std::copy_n(weight + r * span, count, line[r]);
  each<K, VECTORS>([&](int r, int v) INLINED { taps[r][v] = ((Vec*)line[r])[v]; });
  for (size_t i = 0, end = dx ? won.at.size() : 0; i < end; i++) {
    float grad = won.grad[i], *patch = dx + won.at[i];
    each<K, VECTORS>([&](int r, int v) INLINED { ((Vec*)(patch + r * row))[v] += grad * taps[r][v]; });
  }
  for (size_t i = 0; i < won.at.size(); i++) {
    const float grad = won.grad[i], *patch = x + won.at[i];
    each<K, VECTORS>([&](int r, int v) INLINED { sum[r][v] += grad * ((Vec*)(patch + r * row))[v]; });
  }
  each<K, VECTORS>([&](int r, int v) INLINED { ((Vec*)line[r])[v] = sum[r][v]; });
  for (int r = 0; r < K; r++)
    for (Index j = 0; j < count; j++) dweight[r * span + j] += line[r][j];
}

// `k` is 3 or 5, and `dx` may be null. Each of `parts` sums its frames into its own `dweight`.
void pooled_conv_backward(Index threads, Index frames, Index rows, Index cols, Index inputs,
                          Index outputs, Index k, Index parts, const float* x, const float* weight,
                          const float* dy, const uint8_t* corner, float* dx, float* dweight) {
  Index span = k * inputs, width = 2 * cols * inputs, row = width + span - inputs;
  Index padded = (2 * rows + k) * row + LINE, inside = k / 2 * (row + inputs);
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (Index part = 0; part < parts; part++) {
    float *frame = scratch(2 * padded), *dframe = frame + padded;
    float* sums = dweight + part * outputs * k * span;
    Winners won{std::vector<float>(rows * cols), std::vector<int>(rows * cols)};
    std::fill_n(sums, outputs * k * span, 0.f), std::fill_n(frame, padded, 0.f);
    for (Index f = part; f < frames; f += parts) {
      if (dx) std::fill_n(dframe, padded, 0.f);
      for (Index r = 0; r < 2 * rows; r++)
        std::copy_n(x + (2 * rows * f + r) * width, width, frame + inside + r * row);
      for (Index o = 0; o < outputs; o++) {
        for (Index r = 0, i = 0, from = f * rows * cols * outputs + o; r < rows; r++)
          for (Index c = 0; c < cols; c++, i++, from += outputs) {
            won.grad[i] = dy[from];
            won.at[i] = (2 * r + corner[from] / 2 % 2) * row + (2 * c + corner[from] % 2) * inputs;
          }
        for (Index j = 0, at = o * k * span; j < span; j += LINE)
          (k == 3 ? columns<3> : columns<5>)(won, std::min(LINE, span - j), span, row, frame + j,
                                             weight + at + j, dx ? dframe + j : dx, sums + at + j);
      }
      for (Index r = 0; dx && r < 2 * rows; r++)
        std::copy_n(dframe + inside + r * row, width, dx + (2 * rows * f + r) * width);
    }
  }
}

}  // namespace

EXPORT(pooled_conv_backward)
