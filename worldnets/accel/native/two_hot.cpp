// The mean and the loss of a two-hot prediction, each in one pass over rows of logits.
#include "scalar.h"

namespace {

// Fills `weights` with exp(logit - top), and gives their sum.
INLINE float exponentials(const float* logits, Index n, float top, float* weights) {
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (Index i = 0; i < n; i++) total += weights[i] = exponential(logits[i] - top);
  return total;
}

INLINE float largest(const float* x, Index n) {
  float top = x[0];
#pragma omp simd reduction(max : top)
  for (Index i = 0; i < n; i++) top = x[i] > top ? x[i] : top;
  return top;
}

// The `bins` are mirrored and the outer ones huge, so opposite weights cancel first.
void two_hot_mean(Index threads, Index rows, Index n, const float* logits, const float* bins,
                  float* mean) {
#pragma omp parallel for num_threads(useful(threads, rows * n))
  for (Index row = 0; row < rows; row++) {
    float *weights = scratch(n), sum = 0;
    const float* x = logits + row * n;
    float total = exponentials(x, n, largest(x, n), weights);
#pragma omp simd reduction(+ : sum)
    for (Index i = n - (n + 1) / 2; i < n; i++) sum += (weights[i] - weights[n - 1 - i]) * bins[i];
    mean[row] = sum / total;
  }
}

// The sum of `shares` times the negative log-probabilities of the `k` bins at `index`.
void two_hot_loss(Index threads, Index rows, Index n, Index k, const float* logits,
                  const Index* index, const float* shares, float* loss) {
#pragma omp parallel for num_threads(useful(threads, rows * n))
  for (Index row = 0; row < rows; row++) {
    const float *x = logits + row * n, top = largest(x, n);
    float log_total = std::log(exponentials(x, n, top, scratch(n))), sum = 0;
    for (Index i = row * k; i < (row + 1) * k; i++)
      sum += shares[i] * (top - x[std::clamp<Index>(index[i], 0, n - 1)] + log_total);
    loss[row] = sum;
  }
}

void two_hot_loss_backward(Index threads, Index rows, Index n, Index k, const float* logits,
                           const Index* index, const float* shares, const float* dloss,
                           float* dlogits) {
#pragma omp parallel for num_threads(useful(threads, rows * n))
  for (Index row = 0; row < rows; row++) {
    const float* x = logits + row * n;
    float *out = dlogits + row * n, mass = 0;
    for (Index i = row * k; i < (row + 1) * k; i++) mass += shares[i];
    float scale = dloss[row] * mass / exponentials(x, n, largest(x, n), out);
#pragma omp simd
    for (Index i = 0; i < n; i++) out[i] *= scale;
    for (Index i = row * k; i < (row + 1) * k; i++)
      out[std::clamp<Index>(index[i], 0, n - 1)] -= dloss[row] * shares[i];
  }
}

}  // namespace

EXPORT(two_hot_mean)
EXPORT(two_hot_loss)
EXPORT(two_hot_loss_backward)
