// Rollouts of an ensemble of MLPs with SiLU, whose mean output is the change of a vector.
#include "matmul.h"

namespace {

// A step reads the newest of `size` vectors, the changes that led to it, and its code. The first
// `read` of those are whitened. `stacked` holds each hidden layer's weight below the one before.
void rollout(Index threads, Index rows, Index size, Index n, Index steps, Index code, Index read,
             Index, Index members, Index height, Index width, Index layers, Index outs, double limit,
             const float* start, const float* codes, const float* mean, float* whitening,
             const float* mover, float* stacked, const float* biases, float* last,
             const float* last_bias, float* vectors, float* outputs) {
  const Index raw = size * n + code, inputs = read + raw, widest = std::max(width, inputs);
  const Index padded = blocks(width, PANEL) * PANEL;
  const float *drift = mover, *unit = drift + n, *low = unit + n, *high = low + n, edge = limit;
  auto top = [&](Index layer) { return layer ? inputs + (layer - 1) * width : 0; };
  float* packed = scratch(members * height * padded, 1);
  for (Index g = 0; g < members; g++)
    for (Index l = 0, at = g * height; l < layers; l++)
      pack_alone(top(l + 1) - top(l), width, {stacked + (at + top(l)) * width, 0, width, 1},
                 packed + (at + top(l)) * padded);
  // A share of the rows goes through all steps, so threads never wait for each other.
  const Index share = blocks(rows, blocks(rows, 256 * threads) * threads);
#pragma omp parallel for num_threads(threads)
  for (Index first = 0; first < rows; first += share) {
    Index count = std::min(share, rows - first);
    float *x = scratch(count * inputs, 2), *memory = scratch(2 * count * widest, 3);
    auto seen = [&](Index r, Index t) {
      return t < size ? start + (r * size + t) * n : vectors + (r * steps + t - size) * n;
    };
    for (Index t = 0; t < steps; t++) {
      for (Index r = first; r < first + count; r++) {
        float *own = memory + (r - first) * raw, *to = std::copy_n(seen(r, t + size - 1), n, own);
        for (Index k = t + 1; k < t + size; k++)
          to = std::transform(seen(r, k), seen(r, k) + n, seen(r, k - 1), to, std::minus());
        std::copy_n(codes + (r * steps + t) * code, code, to);
        std::transform(own, own + read, mean, own, std::minus());
        std::copy(own + read, own + raw, x + (r - first) * inputs + 2 * read);
      }
      multiply_alone(1, count, read, 2 * read, {memory, 0, raw, 1}, {whitening, 0, 2 * read, 1}, false,
                     {x, 0, inputs, 1}, {});
      for (float* own = x; own < x + count * inputs; own += inputs)
#pragma omp simd
        for (Index i = 0; i < 2 * read; i++) own[i] = std::clamp(own[i], -edge, edge);
      for (Index g = 0; g < members; g++) {
        Matrix in{x, 0, inputs, 1};
        for (Index l = 0; l < layers; l++) {
          float* y = memory + l % 2 * count * width;
          multiply_alone(1, count, in.row, width, in, {packed + (g * height + top(l)) * padded}, true,
                         {y, 0, width, 1}, {}, biases + (g * layers + l) * width);
#pragma omp simd
          for (Index i = 0; i < count * width; i++) y[i] *= sigmoid(y[i]);
          in = {y, 0, width, 1};
        }
        multiply_alone(1, count, width, outs, in, {last + g * width * outs, 0, outs, 1}, false,
                       {outputs + ((g * rows + first) * steps + t) * outs, 0, steps * outs, 1}, {},
                       last_bias + g * outs);
      }
      for (Index r = first; r < first + count; r++)
        for (Index i = 0; i < n; i++) {
          float now = seen(r, t + size - 1)[i], change = 0;
          for (Index g = 0; g < members; g++) change += outputs[((g * rows + r) * steps + t) * outs + i];
          float moved = now + drift[i] + unit[i] * change / members;
          vectors[(r * steps + t) * n + i] = std::clamp(moved, std::min(low[i], now), std::max(high[i], now));
        }
    }
  }
}

}  // namespace

EXPORT(rollout)
