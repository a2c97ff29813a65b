// A "same" 3x3 convolution, channels last, by Winograd's F(4x4, 3x3) (Lavin and Gray 2016).
// A tile of 4x4 pixels becomes 36 points, each of which takes one product over the channels.
#include "matmul.h"

namespace {

// The points are 0, A, -A, B, -B and infinity. These lose a digit less than the usual 1 and 2.
constexpr float A = 0.625f, B = 1.5f, A2 = A * A, B2 = B * B;
using Line = std::array<float __attribute__((vector_size(4 * LANES))), 6>;

INLINE Line from_patch(Line d) {
  Vec even_a = d[4] - B2 * d[2], odd_a = d[3] - B2 * d[1];
  Vec even_b = d[4] - A2 * d[2], odd_b = d[3] - A2 * d[1];
  return {A2 * B2 * d[0] - A2 * d[2] + even_a, even_a + A * odd_a, even_a - A * odd_a,
          even_b + B * odd_b, even_b - B * odd_b, d[5] - A2 * odd_a - B2 * d[3]};
}

INLINE Line to_pixels(Line m) {
  Vec even_a = m[1] + m[2], odd_a = A * (m[1] - m[2]), even_b = m[3] + m[4], odd_b = B * (m[3] - m[4]);
  return {m[0] + even_a + even_b, odd_a + odd_b, A2 * even_a + B2 * even_b, A2 * odd_a + B2 * odd_b + m[5]};
}

INLINE Line from_pixels(Line y) {  // the transpose of `to_pixels`
  Vec even_a = y[0] + A2 * y[2], odd_a = y[1] + A2 * y[3];
  Vec even_b = y[0] + B2 * y[2], odd_b = y[1] + B2 * y[3];
  return {y[0], even_a + A * odd_a, even_a - A * odd_a, even_b + B * odd_b, even_b - B * odd_b, y[3]};
}

// Lagrange's weights of the points 0, A and B.
constexpr float W0 = 1 / (A2 * B2), WA = 0.5f / (A2 * (A2 - B2)), WB = 0.5f / (B2 * (B2 - A2));

INLINE Line from_taps(Line w) {
  Line m = from_pixels({w[0], w[1], w[2]});
  return {W0 * m[0], WA * m[1], WA * m[2], WB * m[3], WB * m[4], w[2]};
}

INLINE Line to_taps(Line m) {  // the transpose of `from_taps`
  Line w = to_pixels({W0 * m[0], WA * m[1], WA * m[2], WB * m[3], WB * m[4]});
  return {w[0], w[1], w[2] + m[5]};
}

struct Frames {
  float* data;
  Index count, rows, cols, channels;
  Index tiles() const { return count * blocks(rows, 4) * blocks(cols, 4); }
};

// 36 matrices in the thread's memory number `slot`. The gaps keep them in different cache sets.
Matrix points(int slot, Index rows, Index cols) {
  Index each = blocks(rows * cols, 2 * LINE) * 2 * LINE + LINE;
  return {scratch(36 * each, slot), each, cols, 1};
}

// Between `count` tiles of SIDE x SIDE pixels, from number `first` on, and the rows of `points`.
// The image must have at least LANES channels.
template <int SIDE, bool WRITES, Line (*along)(Line)>
void transform(Frames image, Matrix points, Index first = 0, Index count = 1, const float* bias = nullptr) {
  constexpr int IN = WRITES ? 6 : SIDE, OUT = WRITES ? SIDE : 6, MARGIN = SIDE == 6;
  const Index down = blocks(image.rows, 4), across = blocks(image.cols, 4), channels = image.channels;
  float *outside = scratch(channels), *pixel[SIDE][SIDE];  // stands in for pixels beyond the edge
  std::fill_n(outside, channels, 0.f);
  for (Index t = 0; t < count; t++) {
    Index tile = first + t, frame = tile / across / down;
    Index top = tile / across % down * 4 - MARGIN, left = tile % across * 4 - MARGIN;
    each<SIDE, SIDE>([&](int i, int j) INLINED {
      Index r = top + i, c = left + j, at = (frame * image.rows + r) * image.cols + c;
      bool inside = r >= 0 && r < image.rows && c >= 0 && c < image.cols;
      pixel[i][j] = inside ? image.data + at * channels : outside;
    });
    for (Index next = 0; next < channels; next += LANES) {
      Index c = std::min(next, channels - LANES);  // the last vector may overlap the one before
      auto at = [&](bool is_pixel, int i, int j) INLINED {
        return (is_pixel ? pixel[i][j] : points.at(6 * i + j, t, 0)) + c;
      };
      Line half[6], line = {};
      each<IN, 1>([&](int i, int) INLINED {
        each<1, IN>([&](int, int j) INLINED { line[j] = *(Vec*)at(!WRITES, i, j); });
        half[i] = along(line);
      });
      Vec offset = WRITES && bias ? *(const Vec*)(bias + c) : Vec{};
      each<1, OUT>([&](int, int j) INLINED {
        each<IN, 1>([&](int i, int) INLINED { line[i] = half[i][j]; });
        line = along(line);
        each<OUT, 1>([&](int i, int) INLINED {
          *(Vec*)at(WRITES, i, j) = WRITES ? line[i] + offset : line[i];
        });
      });
    }
  }
}

constexpr Index CHUNK = 16 * ROWS;  // tiles, whose points stay in cache from one stage to the next

// To the transforms, a weight is one frame of 3x3 pixels with very many channels. `flipped` turns
// it half around, as the input's gradient needs it.
void winograd(Index threads, Index frames, Index rows, Index cols, Index inputs, Index outputs,
              double flipped, float* x, float* weight, Index per_output, Index per_input, Index per_row,
              Index per_col, const float* bias, float* y) {
  Index panel = inputs * PANEL, size = blocks(outputs, PANEL) * panel;
  Matrix packed = points(1, 1, size);
#pragma omp parallel for num_threads(threads)
  for (Index first = 0; first < outputs; first += PANEL) {
    Frames taps{scratch(9 * panel, 2), 1, 3, 3, panel};
    for (int i = 0; i < 9; i++) {
      float* tap = weight + first * per_output + i / 3 * per_row + i % 3 * per_col;
      pack_alone(inputs, std::min<Index>(PANEL, outputs - first), {tap, 0, per_input, per_output},
                 taps.data + (flipped ? 8 - i : i) * panel);
    }
    transform<3, false, from_taps>(taps, {packed.data + first * inputs, packed.batch});
  }
  Frames in{x, frames, rows, cols, inputs}, out{y, frames, rows, cols, outputs};
  Index tiles = in.tiles(), chunk = blocks(tiles, blocks(tiles, CHUNK * threads) * threads);
#pragma omp parallel for num_threads(threads)
  for (Index first = 0; first < tiles; first += chunk) {
    Index count = std::min(chunk, tiles - first);
    Matrix patches = points(2, count, inputs), sums = points(3, count, outputs);
    transform<6, false, from_patch>(in, patches, first, count);
    multiply_alone(36, count, inputs, outputs, patches, {packed.data, packed.batch - size}, true, sums, {});
    transform<4, true, to_pixels>(out, sums, first, count, bias);
  }
}

// Each of `parts` sums its tiles into its own `dweight`, (3, 3, inputs, outputs).
void winograd_backward(Index threads, Index frames, Index rows, Index cols, Index inputs,
                       Index outputs, Index parts, float* x, float* dy, float* dweight) {
  Frames in{x, frames, rows, cols, inputs}, out{dy, frames, rows, cols, outputs};
  Index tiles = in.tiles(), chunk = blocks(tiles, blocks(tiles, CHUNK * parts) * parts);
#pragma omp parallel for num_threads(threads)
  for (Index part = 0; part < parts; part++) {
    Matrix total = points(1, inputs, outputs);
    std::fill_n(total.data, 36 * total.batch, 0.f);
    for (Index first = part * chunk; first < tiles; first += parts * chunk) {
      Index count = std::min(chunk, tiles - first);
      Matrix patches = points(2, count, inputs), grads = points(3, count, outputs);
      transform<6, false, from_patch>(in, patches, first, count);
      transform<4, false, from_pixels>(out, grads, first, count);
      std::swap(patches.row, patches.col);
      multiply_alone(36, inputs, count, outputs, patches, grads, false, total, total);
    }
    transform<3, true, to_taps>({dweight + part * 9 * inputs * outputs, 1, 3, 3, inputs * outputs}, total);
  }
}

}  // namespace

EXPORT(winograd)
EXPORT(winograd_backward)
