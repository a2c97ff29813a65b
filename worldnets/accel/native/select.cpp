// Kernels that choose and copy values, with no arithmetic to speak of.
#include "scalar.h"

namespace {

void move(Index threads, Index rows, Index n, double add, const float* source, Index source_row,
          float* target, Index target_row) {
#pragma omp parallel for num_threads(useful(threads, rows * n / 4))
  for (Index row = 0; row < rows; row++) {
    const float* in = source + row * source_row;
    float* out = target + row * target_row;
    if (add)
      for (Index i = 0; i < n; i++) out[i] += in[i];
    else
      std::copy_n(in, n, out);
  }
}

// `fill` in the rows under `mask`, and `x` in the others.
void reset(Index threads, Index rows, Index n, const float* x, const bool* mask, const float* fill,
           float* y) {
#pragma omp parallel for num_threads(useful(threads, rows * n / 4))
  for (Index row = 0; row < rows; row++) std::copy_n(mask[row] ? fill : x + row * n, n, y + row * n);
}

void reset_backward(Index, Index rows, Index n, const float*, const bool* mask, const float*,
                    const float* dy, float* dx, float* dfill) {
  std::fill_n(dfill, n, 0.f);
  std::copy_n(dy, rows * n, dx);
  for (Index row = 0; row < rows; row++)
    for (Index i = 0; mask[row] && i < n; i++) dfill[i] += std::exchange(dx[row * n + i], 0.f);
}

template <class From, class To>
INLINE void convert(const From* from, Index n, To* to) {
#pragma omp simd
  for (Index i = 0; i < n; i++) to[i] = To(int(from[i]));
}

// 2x2 max pooling; `corner` notes the first largest of each window. A row's corners pass through
// floats, since a loop that touches bytes is vectorised only from 16 channels on.
template <class Real>
void pool(Index threads, Index rows, Index cols, Index n, const Real* x, Real* y, uint8_t* corner) {
#pragma omp parallel for num_threads(useful(threads, rows * cols * n))
  for (Index row = 0; row < rows; row++) {
    float* corners = scratch(cols * n);
    for (Index col = 0; col < cols; col++) {
      const Real *top = x + (4 * row * cols + 2 * col) * n, *bottom = top + 2 * cols * n;
      Real* out = y + (row * cols + col) * n;
      float* which = corners + col * n;
#pragma omp simd
      for (Index i = 0; i < n; i++) {
        float best = widen(top[i]), b = widen(top[n + i]);
        float c = widen(bottom[i]), d = widen(bottom[n + i]), at = 0;
        bool take = (b > best) | (b != b);
        best = take ? b : best, at = take ? 1 : at;
        take = (c > best) | (c != c);
        best = take ? c : best, at = take ? 2 : at;
        take = (d > best) | (d != d);
        store(out[i], take ? d : best), which[i] = take ? 3 : at;
      }
    }
    convert(corners, cols * n, corner + row * cols * n);
  }
}

template <class Real>
void pool_backward(Index threads, Index rows, Index cols, Index n, const Real* dy,
                   const uint8_t* corner, Real* dx) {
#pragma omp parallel for num_threads(useful(threads, rows * cols * n))
  for (Index row = 0; row < rows; row++) {
    float* corners = scratch(cols * n);
    convert(corner + row * cols * n, cols * n, corners);
    for (Index col = 0; col < cols; col++) {
      Real *top = dx + (4 * row * cols + 2 * col) * n, *bottom = top + 2 * cols * n;
      const Real* grad = dy + (row * cols + col) * n;
      const float* which = corners + col * n;
#pragma omp simd
      for (Index i = 0; i < n; i++) {
        Real g = grad[i], zero{};
        float at = which[i];
        top[i] = at == 0 ? g : zero, top[n + i] = at == 1 ? g : zero;
        bottom[i] = at == 2 ? g : zero, bottom[n + i] = at == 3 ? g : zero;
      }
    }
  }
}

}  // namespace

EXPORT(move)
EXPORT(reset)
EXPORT(reset_backward)
EXPORT_BOTH(pool)
EXPORT_BOTH(pool_backward)
