// The gates and the draws of one RSSM step, on contiguous rows. Backward needs only the inputs.
#include "scalar.h"

namespace {

// Dreamer's GRU update of each group's `state`, from its three `parts`.
template <class Real>
void gates(Index threads, Index batch, Index groups, Index n, const Real* parts,
           const float* state, float* next) {
  Index rows = batch * groups;
#pragma omp parallel for num_threads(useful(threads, rows * n))
  for (Index row = 0; row < rows; row++) {
    const Real* p = parts + 3 * row * n;
    const float* h = state + row * n;
    float* out = next + row * n;
#pragma omp simd
    for (Index i = 0; i < n; i++) out[i] = sigmoid(widen(p[i])) * widen(p[n + i]);
#pragma omp simd
    for (Index i = 0; i < n; i++) out[i] = hyperbolic_tangent(out[i]) - h[i];
#pragma omp simd
    for (Index i = 0; i < n; i++) out[i] = h[i] + sigmoid(widen(p[2 * n + i]) - 1) * out[i];
  }
}

template <class Real>
void gates_backward(Index threads, Index batch, Index groups, Index n, const Real* parts,
                    const float* state, const float* dnext, Real* dparts, float* dstate) {
  Index rows = batch * groups;
#pragma omp parallel for num_threads(useful(threads, rows * n))
  for (Index row = 0; row < rows; row++) {
    const Real* p = parts + 3 * row * n;
    const float *h = state + row * n, *grad = dnext + row * n;
    Real* dp = dparts + 3 * row * n;
    float *dh = dstate + row * n, *resets = scratch(2 * n), *updates = resets + n;
    // Short loops pipeline better than one long chain.
#pragma omp simd
    for (Index i = 0; i < n; i++)
      resets[i] = sigmoid(widen(p[i])), updates[i] = sigmoid(widen(p[2 * n + i]) - 1);
#pragma omp simd
    for (Index i = 0; i < n; i++) {
      float reset = resets[i], update = updates[i], raw = widen(p[n + i]);
      float candidate = hyperbolic_tangent(reset * raw);
      float inner = grad[i] * update * (1 - candidate * candidate);
      store(dp[i], inner * raw * reset * (1 - reset));
      store(dp[n + i], inner * reset);
      store(dp[2 * n + i], grad[i] * (candidate - h[i]) * update * (1 - update));
      dh[i] = grad[i] * (1 - update);
    }
  }
}

// The update of nn.GRUCell, from its two projections (rows, 3, n).
void standard_gates(Index threads, Index rows, Index n, const float* from_input,
                    const float* from_state, const float* state, float* next) {
#pragma omp parallel for num_threads(useful(threads, rows * n))
  for (Index row = 0; row < rows; row++) {
    const float *x = from_input + 3 * row * n, *s = from_state + 3 * row * n, *h = state + row * n;
    float* out = next + row * n;
#pragma omp simd
    for (Index i = 0; i < n; i++) {
      float candidate = hyperbolic_tangent(x[2 * n + i] + sigmoid(x[i] + s[i]) * s[2 * n + i]);
      out[i] = candidate + sigmoid(x[n + i] + s[n + i]) * (h[i] - candidate);
    }
  }
}

void standard_gates_backward(Index threads, Index rows, Index n, const float* from_input,
                             const float* from_state, const float* state, const float* dnext,
                             float* dinput, float* dfrom_state, float* dstate) {
#pragma omp parallel for num_threads(useful(threads, rows * n))
  for (Index row = 0; row < rows; row++) {
    const float *x = from_input + 3 * row * n, *s = from_state + 3 * row * n, *h = state + row * n;
    const float* grad = dnext + row * n;
    float *dx = dinput + 3 * row * n, *ds = dfrom_state + 3 * row * n, *dh = dstate + row * n;
#pragma omp simd
    for (Index i = 0; i < n; i++) {
      float reset = sigmoid(x[i] + s[i]), keep = sigmoid(x[n + i] + s[n + i]);
      float candidate = hyperbolic_tangent(x[2 * n + i] + reset * s[2 * n + i]);
      float inner = grad[i] * (1 - keep) * (1 - candidate * candidate);
      dx[i] = ds[i] = inner * s[2 * n + i] * reset * (1 - reset);
      dx[n + i] = ds[n + i] = grad[i] * (h[i] - candidate) * keep * (1 - keep);
      dx[2 * n + i] = inner, ds[2 * n + i] = inner * reset, dh[i] = grad[i] * keep;
    }
  }
}

// mean + (softplus(spread) + min_std) * noise from `params` (rows, 2, n); without noise, the mean.
void gaussian(Index, Index rows, Index n, double min_std, const float* params,
              const float* noise, float* y) {
  for (Index row = 0; row < rows; row++, params += 2 * n)
    for (Index i = 0; i < n; i++) {
      float spread = params[n + i];
      float deviation = (spread > 20 ? spread : std::log1p(exponential(spread))) + float(min_std);
      y[row * n + i] = params[i] + (noise ? deviation * noise[row * n + i] : 0);
    }
}

void gaussian_backward(Index, Index rows, Index n, double, const float* params,
                       const float* noise, const float* dy, float* dparams) {
  for (Index row = 0; row < rows; row++, params += 2 * n, dparams += 2 * n)
    for (Index i = 0; i < n; i++) {
      dparams[i] = dy[row * n + i];
      dparams[n + i] = noise ? dparams[i] * noise[row * n + i] * sigmoid(params[n + i]) : 0;
    }
}

// The softmax of up to SPAN categoricals, laid out class by class, so that vectors run across the
// categoricals however few classes they have.
constexpr Index SPAN = 32;

struct Softmax {
  float* probs;  // (n, SPAN)

  INLINE Softmax(const float* logits, Index count, Index n) : probs(scratch(n * SPAN)) {
    float top[SPAN], total[SPAN] = {};
    for (Index r = 0; r < SPAN; r++)
      for (Index i = 0; i < n; i++) probs[i * SPAN + r] = logits[std::min(r, count - 1) * n + i];
    std::copy_n(probs, SPAN, top);
    each(n, [&](Index, Index r, float& p) { top[r] = p > top[r] ? p : top[r]; });
    each(n, [&](Index, Index r, float& p) { total[r] += p = exponential(p - top[r]); });
    for (Index r = 0; r < SPAN; r++) total[r] = 1 / total[r];
    each(n, [&](Index, Index r, float& p) { p *= total[r]; });
  }

  template <class Visit>
  INLINE void each(Index n, Visit visit) {
    for (Index i = 0; i < n; i++)
#pragma omp simd
      for (Index r = 0; r < SPAN; r++) visit(i, r, probs[i * SPAN + r]);
  }
};

// One-hot draws, by inverting the cumulative sum at `noise`; if that is null, the mode.
void one_hot(Index threads, Index batch, Index groups, Index n, double unimix, const float* logits,
             const float* noise, float* y) {
  float keep = 1 - unimix, floor = unimix / n;
  Index rows = batch * groups;
#pragma omp parallel for num_threads(useful(threads, rows * n))
  for (Index first = 0; first < rows; first += SPAN) {
    Index count = std::min(SPAN, rows - first);
    Softmax softmax(logits + first * n, count, n);
    float total[SPAN] = {}, level[SPAN] = {};
    int choice[SPAN] = {};
    if (!noise)
      softmax.each(n, [&](Index i, Index r, float& p) {
        choice[r] = p > level[r] ? int(i) : choice[r], level[r] = std::max(p, level[r]);
      });
    softmax.each(n, [&](Index, Index r, float& p) { p = total[r] += p * keep + floor; });
    if (noise) {
      for (Index r = 0; r < count; r++) level[r] = (1 - noise[first + r]) * total[r];
      softmax.each(n, [&](Index, Index r, float& p) { choice[r] += p < level[r]; });
    }
    std::fill_n(y + first * n, count * n, 0.f);
    for (Index r = 0; r < count; r++) {
      float* out = y + (first + r) * n;
      out[std::min<Index>(choice[r], n - 1)] = 1;
      if (std::isnan(total[r])) std::fill_n(out, n, total[r]);
    }
  }
}

void one_hot_backward(Index threads, Index batch, Index groups, Index n, double unimix,
                      const float* logits, const float*, const float* dy, float* dlogits) {
  float keep = 1 - unimix;
  Index rows = batch * groups;
#pragma omp parallel for num_threads(useful(threads, rows * n))
  for (Index first = 0; first < rows; first += SPAN) {
    Index count = std::min(SPAN, rows - first);
    Softmax softmax(logits + first * n, count, n);
    for (Index r = 0; r < count; r++) {
      const float *grad = dy + (first + r) * n, *probs = softmax.probs + r;
      float *out = dlogits + (first + r) * n, along = 0;
      for (Index i = 0; i < n; i++) along += probs[i * SPAN] * grad[i];
      for (Index i = 0; i < n; i++) out[i] = probs[i * SPAN] * keep * (grad[i] - along);
    }
  }
}

}  // namespace

EXPORT_BOTH(gates)
EXPORT_BOTH(gates_backward)
EXPORT(standard_gates)
EXPORT(standard_gates_backward)
EXPORT(gaussian)
EXPORT(gaussian_backward)
EXPORT(one_hot)
EXPORT(one_hot_backward)
