// A norm and an activation in one pass over contiguous rows. Backward needs only the inputs.
#include "scalar.h"

namespace {

enum Norm { NO_NORM, RMS, LAYER };
enum Activation { IDENTITY, RELU, SILU, ELU, MISH, GELU };

// tanh(softplus(x)), from one exponential. Beyond 20 it is 1.
INLINE float mish_gate(float x) {
  float e = exponential(x > 20 ? 20 : x), grown = e * (e + 2);
  return grown / (grown + 2);
}

// The normal distribution function, within 1e-7 (Abramowitz and Stegun, 26.2.17).
INLINE float density(float x) { return 0.39894228f * exponential(-0.5f * x * x); }
INLINE float normal_below(float x) {
  float t = 1 / (1 + 0.2316419f * std::fabs(x));
  float series = 0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  float tail = density(x) * t * series;
  return x < 0 ? tail : 1 - tail;
}

template <int A>
INLINE float activate(float x) {
  if (A == SILU) return x * sigmoid(x);
  if (A == MISH) return x * mish_gate(x);
  if (A == GELU) return x * normal_below(x);
  if (A == ELU) return x > 0 ? x : exponential_minus_one(x);
  return A == RELU && x < 0 ? 0 : x;
}

template <int A>
INLINE float slope(float x) {
  if (A == SILU) {
    float s = sigmoid(x);
    return s * (1 + x * (1 - s));
  }
  if (A == MISH) {
    float gate = mish_gate(x);
    return gate + x * sigmoid(x) * (1 - gate * gate);
  }
  if (A == GELU) return normal_below(x) + x * density(x);
  if (A == ELU) return x > 0 ? 1 : exponential(x);
  return A == RELU && x <= 0 ? 0 : 1;
}

// Short rows go a group at a time, so that their square roots overlap and the loops are long.
constexpr Index GROUP = 32;
Index group_size(Index n) { return std::clamp<Index>(1024 / n, 1, GROUP); }

struct Moments {
  float mean[GROUP], scale[GROUP];

  INLINE Moments(Index norm, float eps, const float* x, const float* bias, Index rows, Index n) {
    for (Index r = 0; r < rows; r++, x += n) {
      float total = 0, squares = 0;
      if (norm == LAYER) {
#pragma omp simd reduction(+ : total)
        for (Index i = 0; i < n; i++) total += x[i] + bias[i];
      }
      float centre = mean[r] = total / n;
      if (norm != NO_NORM) {
#pragma omp simd reduction(+ : squares)
        for (Index i = 0; i < n; i++) squares += (x[i] + bias[i] - centre) * (x[i] + bias[i] - centre);
      }
      scale[r] = norm == NO_NORM ? 1 : 1 / std::sqrt(squares / n + eps);
    }
  }
};

// The arguments of activation(norm(x + bias) * gain + shift) on rows of `n`.
struct Block {
  Index n, norm;
  float eps;
  const float *bias, *gain, *shift;
};

template <int A>
void forward_rows(const Block block, Index rows, const float* x, float* y) {
  const Index n = block.n;
  const float *bias = block.bias, *gain = block.gain, *shift = block.shift;
  Moments moments(block.norm, block.eps, x, bias, rows, n);
  for (Index r = 0; r < rows; r++) {
    const float *in = x + r * n, mean = moments.mean[r], scale = moments.scale[r];
    float* out = y + r * n;
#pragma omp simd
    for (Index i = 0; i < n; i++) out[i] = (in[i] + bias[i] - mean) * scale * gain[i] + shift[i];
  }
#pragma omp simd
  for (Index i = 0; i < rows * n; i++) y[i] = activate<A>(y[i]);
}

template <int A>
void backward_rows(const Block block, Index rows, const float* x, const float* dy, float* dx,
                   float* sums) {
  const Index n = block.n, norm = block.norm;
  const float *bias = block.bias, *gain = block.gain, *shift = block.shift;
  float *dbias = sums, *dgain = sums + n, *dshift = sums + 2 * n, level[GROUP], tilt[GROUP];
  Moments moments(norm, block.eps, x, bias, rows, n);
  for (Index r = 0; r < rows; r++) {
    const float *in = x + r * n, mean = moments.mean[r], scale = moments.scale[r];
    float* out = dx + r * n;
#pragma omp simd
    for (Index i = 0; i < n; i++) out[i] = (in[i] + bias[i] - mean) * scale * gain[i] + shift[i];
  }
#pragma omp simd
  for (Index i = 0; i < rows * n; i++) dx[i] = dy[i] * slope<A>(dx[i]);
  for (Index r = 0; r < rows; r++) {
    const float *in = x + r * n, mean = moments.mean[r], scale = moments.scale[r];
    float *out = dx + r * n, total = 0, along = 0;
#pragma omp simd reduction(+ : total, along)
    for (Index i = 0; i < n; i++) {
      float unit = (in[i] + bias[i] - mean) * scale, pulled = out[i] * gain[i];
      dgain[i] += out[i] * unit;
      dshift[i] += out[i];
      out[i] = pulled;
      total += pulled;
      along += pulled * unit;
    }
    level[r] = norm == LAYER ? total / n : 0;
    tilt[r] = norm == NO_NORM ? 0 : along / n * scale;
  }
  for (Index r = 0; r < rows; r++) {
    const float *in = x + r * n, mean = moments.mean[r], scale = moments.scale[r];
    float *out = dx + r * n, offset = level[r], lean = tilt[r];
#pragma omp simd
    for (Index i = 0; i < n; i++) {
      out[i] = (out[i] - offset - (in[i] + bias[i] - mean) * lean) * scale;
      dbias[i] += out[i];
    }
  }
}

constexpr std::array FORWARD{forward_rows<IDENTITY>, forward_rows<RELU>, forward_rows<SILU>,
                             forward_rows<ELU>, forward_rows<MISH>, forward_rows<GELU>};
constexpr std::array BACKWARD{backward_rows<IDENTITY>, backward_rows<RELU>, backward_rows<SILU>,
                              backward_rows<ELU>, backward_rows<MISH>, backward_rows<GELU>};

// Runs `work(inputs..., output)` on floats. Values in bfloat16 pass through the thread's memory.
template <class Work>
void as_floats(Index, const float* x, const float* dy, float* out, Work work) {
  work(x, dy, out);
}

template <class Work>
void as_floats(Index count, const BFloat16* x, const BFloat16* dy, BFloat16* out, Work work) {
  float *wide_x = scratch(3 * count), *wide_dy = wide_x + count, *wide_out = wide_dy + count;
#pragma omp simd
  for (Index i = 0; i < count; i++) wide_x[i] = widen(x[i]), wide_dy[i] = widen(dy[i]);
  work(wide_x, wide_dy, wide_out);
#pragma omp simd
  for (Index i = 0; i < count; i++) store(out[i], wide_out[i]);
}

template <class Real>
void norm_act(Index threads, Index rows, Index n, double norm, double activation, double eps,
              const Real* x, const float* bias, const float* gain, const float* shift, Real* y) {
  const Block block{n, Index(norm), float(eps), bias, gain, shift};
  const auto run = FORWARD[Index(activation)];
  Index group = group_size(n);
#pragma omp parallel for num_threads(useful(threads, rows * n))
  for (Index first = 0; first < rows; first += group) {
    Index count = std::min(group, rows - first), at = first * n;
    as_floats(count * n, x + at, x + at, y + at,
              [&](const float* in, const float*, float* out) { run(block, count, in, out); });
  }
}

// `sums` is (3, n): the gradients of bias, gain and shift.
template <class Real>
void norm_act_backward(Index threads, Index rows, Index n, double norm, double activation,
                       double eps, const Real* x, const float* bias, const float* gain,
                       const float* shift, const Real* dy, Real* dx, float* sums) {
  const Block block{n, Index(norm), float(eps), bias, gain, shift};
  const auto run = BACKWARD[Index(activation)];
  // Fixed parts, added in order: the result does not depend on which thread takes which.
  Index parts = useful(threads, rows * n) * (1 + std::min<Index>(rows / 2048, 15));
  Index span = blocks(rows, parts), stride = 3 * n + 32, group = group_size(n);
  std::vector<float> partial(parts * stride);
#pragma omp parallel for num_threads(useful(threads, rows * n)) schedule(dynamic)
  for (Index part = 0; part < parts; part++) {
    Index end = std::min(rows, (part + 1) * span);
    for (Index first = part * span; first < end; first += group) {
      Index count = std::min(group, end - first), at = first * n;
      as_floats(count * n, x + at, dy + at, dx + at,
                [&](const float* in, const float* grad, float* out) {
                  run(block, count, in, grad, out, &partial[part * stride]);
                });
    }
  }
  std::fill(sums, sums + 3 * n, 0.f);
  for (Index part = 0; part < parts; part++)
    for (Index i = 0; i < 3 * n; i++) sums[i] += partial[part * stride + i];
}

// One frame (rows, n) under a group norm, if it has `groups`, and then `steer`'s scale and shift.
struct Frame {
  Index rows, n, groups;
  std::vector<float> bias, scale, gain;
  Block block;

  Frame(Index rows, Index n, Index groups, float eps, const float* x, const float* steer)
      : rows(rows), n(n), groups(groups), bias(n), scale(n, !groups), gain(n) {
    if (groups) {
      visit([&](Index i, Index at) { bias[i] -= x[at]; }), average(bias.data());
      visit([&](Index i, Index at) { scale[i] += (x[at] + bias[i]) * (x[at] + bias[i]); });
      average(scale.data());
      for (float& each : scale) each = 1 / std::sqrt(each + eps);
    }
    for (Index i = 0; i < n; i++) gain[i] = scale[i] * (1 + steer[i]);
    block = {n, NO_NORM, eps, bias.data(), gain.data(), steer + n};
  }

  template <class Visit>
  INLINE void visit(Visit work) const {
    for (Index at = 0; at < rows * n; at += n)
#pragma omp simd
      for (Index i = 0; i < n; i++) work(i, at + i);
  }

  // From each channel's sum over the rows to its group's mean.
  void average(float* sums) const {
    for (Index size = n / groups, i = 0; i + size <= n; i += size)
      std::fill_n(sums + i, size, std::accumulate(sums + i, sums + i + size, 0.) / (rows * size));
  }
};

void film(Index threads, Index frames, Index rows, Index n, double groups, double activation,
          double eps, const float* x, const float* steer, float* y) {
  Index parts = blocks(threads, frames), span = blocks(rows, parts), group = group_size(n);
#pragma omp parallel for num_threads(useful(threads, frames * rows * n))
  for (Index task = 0; task < frames * parts; task++) {
    Index f = task / parts, first = f * rows + task % parts * span;
    Frame frame(rows, n, groups, eps, x + f * rows * n, steer + 2 * f * n);
    for (Index r = first, end = std::min(first + span, (f + 1) * rows); r < end; r += group)
      FORWARD[Index(activation)](frame.block, std::min(group, end - r), x + r * n, y + r * n);
  }
}

void film_backward(Index threads, Index frames, Index rows, Index n, double groups,
                   double activation, double eps, const float* x, const float* steer,
                   const float* dy, float* dx, float* dsteer) {
#pragma omp parallel for num_threads(useful(threads, frames * rows * n))
  for (Index f = 0; f < frames; f++) {
    const float *in = x + f * rows * n, *grad = dy + f * rows * n;
    Frame frame(rows, n, groups, eps, in, steer + 2 * f * n);
    std::vector<float> sums(3 * n);
    float *out = dx + f * rows * n, *level = sums.data(), *tilt = level + n;
    for (Index r = 0, group = group_size(n); r < rows; r += group)
      BACKWARD[Index(activation)](frame.block, std::min(group, rows - r), in + r * n, grad + r * n,
                                  out + r * n, level);
    for (Index i = 0; i < n; i++) {
      dsteer[2 * f * n + i] = tilt[i] * frame.scale[i], dsteer[(2 * f + 1) * n + i] = sums[2 * n + i];
      tilt[i] *= frame.gain[i] * frame.scale[i] * frame.scale[i];
    }
    if (!groups) continue;
    frame.average(level), frame.average(tilt);
    frame.visit([&](Index i, Index at) { out[at] -= level[i] + (in[at] + frame.bias[i]) * tilt[i]; });
  }
}

}  // namespace

EXPORT(film)
EXPORT(film_backward)
EXPORT_BOTH(norm_act)
EXPORT_BOTH(norm_act_backward)
