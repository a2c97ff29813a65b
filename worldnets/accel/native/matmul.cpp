// A float32 matrix product for any strides, whose right side can be packed once and reused.
// It uses the compiler's portable vector type, so -march=native decides the instructions.
#include "scalar.h"

namespace {

#if defined(__AVX512F__)
constexpr int LANES = 16, ROWS = 8;
#elif defined(__AVX__)
constexpr int LANES = 8, ROWS = 6;
#else
constexpr int LANES = 4, ROWS = 6;
#endif
constexpr int PANEL = 2 * LANES;  // a tile of ROWS x PANEL sums fills the vector registers
constexpr Index DEPTH = 512, BLOCK = 65536;  // a block of the right side fits in the L2 cache

typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

struct Matrix {
  float* data;
  Index batch, row, col;  // strides
  float* at(Index b, Index i, Index j) const { return data + b * batch + i * row + j * col; }
};

// Where a tile's sums go, and what is added to them.
struct Target {
  float* out;
  const float *add, *bias;
  Index stride, add_stride, cols;
};

// Not inlined: inside the caller's loops, its pointers would no longer fit in registers.
template <int R>
__attribute__((noinline)) void tile(Index rows, Index depth, const float* a, Index a_row,
                                    Index a_col, const float* b, Index ahead, const Target& to) {
  if constexpr (R > 1)
    if (rows < R) return tile<R - 1>(rows, depth, a, a_row, a_col, b, ahead, to);
  Vec sum[R][2] = {};
#pragma GCC unroll 8
  for (int r = 0; r < R; r++) __builtin_prefetch(to.out + r * to.stride, 1);
#pragma GCC unroll 4
  for (Index k = 0; k < depth; k++, a += a_col, b += PANEL) {
    __builtin_prefetch(b + ahead);
    if (LANES == 16) __builtin_prefetch(b + ahead + LANES);
    Vec left = *(const Vec*)b, right = *(const Vec*)(b + LANES);
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) {
      sum[r][0] += a[r * a_row] * left;
      sum[r][1] += a[r * a_row] * right;
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < R; r++) {
    float* out = to.out + r * to.stride;
    const float* add = to.add ? to.add + r * to.add_stride : nullptr;
    Vec row[2] = {sum[r][0], sum[r][1]};
    if (to.cols == PANEL) {
#pragma GCC unroll 2
      for (int v = 0; v < 2; v++) {
        if (add) row[v] += ((const Vec*)add)[v];
        if (to.bias) row[v] += ((const Vec*)to.bias)[v];
        ((Vec*)out)[v] = row[v];
      }
    } else {
      float edge[PANEL];
      ((Vec*)edge)[0] = row[0], ((Vec*)edge)[1] = row[1];
      for (Index j = 0; j < to.cols; j++)
        out[j] = edge[j] + (add ? add[j] : 0) + (to.bias ? to.bias[j] : 0);
    }
  }
}

// Copy `depth` x `cols` values into panels of PANEL columns, `step` apart and padded with zeros.
void to_panels(const float* b, Index row, Index col, Index depth, Index cols, float* out,
               Index step) {
  Index whole = col == 1 ? cols / PANEL * PANEL : 0;
  for (Index k = 0; whole && k < depth; k++)
    for (Index j = 0; j < whole; j += PANEL)
      std::memcpy(out + j / PANEL * step + k * PANEL, b + k * row + j, 4 * PANEL);
  for (Index j = whole; j < cols; j += PANEL) {
    float* panel = out + j / PANEL * step;
    Index count = std::min<Index>(PANEL, cols - j);
    if (count < PANEL) std::memset(panel, 0, 4 * depth * PANEL);
    for (Index start = 0; start < depth; start += 16)  // a cache line of each column at a time
      for (Index c = 0; c < count; c++)
        for (Index k = start; k < std::min(depth, start + 16); k++)
          panel[k * PANEL + c] = b[k * row + (j + c) * col];
  }
}

// (batch, k, n) to (batch, panels, k, PANEL).
void pack(Index threads, Index batch, Index k, Index n, Index panels, Index, float* b,
          Index b_batch, Index b_row, Index b_col, float* out) {
  Matrix right{b, b_batch, b_row, b_col};
  Index span = 4 * PANEL, spans = blocks(n, span);
#pragma omp parallel for num_threads(useful(threads, batch * k * n / 4))
  for (Index task = 0; task < batch * spans; task++) {
    Index g = task / spans, j = task % spans * span;
    to_panels(right.at(g, 0, j), b_row, b_col, k, std::min(span, n - j),
              out + (g * panels + j / PANEL) * k * PANEL, k * PANEL);
  }
}

// out = left right + add + bias, for left (batch, m, k) and right (batch, k, n), or from `pack`.
// `add` and `bias` may be null.
void multiply(Index threads, Index batch, Index m, Index k, Index n, Matrix left, Matrix right,
              bool packed, Matrix out, Matrix add, const float* bias) {
  Index a_row = left.row, a_col = left.col;
  if (batch * m * k * n < 1 << 18) threads = 1;
  // With few rows the weights stream from memory: walk them in order, one panel at a time.
  bool streaming = packed && m <= 32;
  bool strided = a_col * std::min(k, DEPTH) > 8192;  // a transposed left side overflows the L1 cache
  // Rows so far apart share the sets of that cache, which eight of them fill.
  bool aliased = ROWS >= 8 && !streaming && a_col == 1 && a_row % 512 == 0;
  Index slice = blocks(k, blocks(k, streaming || strided ? DEPTH / 2 : DEPTH));
  Index width = streaming ? PANEL : slice > 256 ? BLOCK / DEPTH : 256, height = m;
  auto tasks = [&] { return batch * blocks(n, width) * blocks(m, height); };
  while (threads > 1 && tasks() < 4 * threads && height > 16 * ROWS)
    height = blocks(height, 2 * ROWS) * ROWS;
  while (tasks() < threads && width > PANEL) width /= 2;
  Index across = blocks(n, width), down = blocks(m, height), panels = blocks(n, PANEL);
  Index total = tasks(), chunk = blocks(total, 8 * threads);

#pragma omp parallel for num_threads(threads) schedule(dynamic, chunk)
  for (Index task = 0; task < total; task++) {
    Index g = task / (across * down), j0 = task / down % across * width, i0 = task % down * height;
    Index cols = std::min(width, n - j0), i1 = std::min(m, i0 + height);
    float *block = scratch(BLOCK + (DEPTH + 16) * ROWS), *strip = block + BLOCK;
    for (Index k0 = 0; k0 < k; k0 += slice) {
      Index depth = std::min(slice, k - k0), step = (packed ? k : depth) * PANEL;
      const float* weights = block;
      if (packed)
        weights = right.data + (g * panels + j0 / PANEL) * step + k0 * PANEL;
      else
        to_panels(right.at(g, k0, j0), right.row, right.col, depth, cols, block, step);
      for (Index i = i0; i < i1; i += ROWS) {
        Index rows = std::min<Index>(ROWS, i1 - i), row = a_row, col = a_col;
        const float* x = left.at(g, i, k0);
        if (strided) {
          for (Index d = 0; d < depth; d++)
            for (Index r = 0; r < rows; r++) strip[d * ROWS + r] = x[r * a_row + d * a_col];
          x = strip, row = 1, col = ROWS;
        } else if (aliased) {
          for (Index r = 0; r < rows; r++)
            std::memcpy(strip + r * (DEPTH + 16), x + r * a_row, 4 * depth);
          x = strip, row = DEPTH + 16;
        }
        for (Index j = 0; j < cols; j += PANEL) {
          const Matrix& so_far = k0 ? out : add;
          Target to{out.at(g, i, j0 + j), so_far.data ? so_far.at(g, i, j0 + j) : nullptr,
                    bias && !k0 ? bias + g * n + j0 + j : nullptr, out.row, so_far.row,
                    std::min<Index>(PANEL, cols - j)};
          tile<ROWS>(rows, depth, x, row, col, weights + j / PANEL * step,
                     (streaming ? slice : 16) * PANEL, to);
        }
      }
    }
  }
}

void matmul(Index threads, Index batch, Index m, Index k, Index n, float* a, Index a_batch,
            Index a_row, Index a_col, float* b, Index b_batch, Index b_row, Index b_col, float* c,
            Index c_batch, Index c_row, float* add, Index add_batch, Index add_row, float* bias) {
  multiply(threads, batch, m, k, n, {a, a_batch, a_row, a_col}, {b, b_batch, b_row, b_col}, false,
           {c, c_batch, c_row, 1}, {add, add_batch, add_row, 1}, bias);
}

void matmul_packed(Index threads, Index batch, Index m, Index k, Index, Index, Index n, float* a,
                   Index a_batch, Index a_row, Index a_col, float* b, float* c, Index c_batch,
                   Index c_row, float* add, Index add_batch, Index add_row, float* bias) {
  multiply(threads, batch, m, k, n, {a, a_batch, a_row, a_col}, {b}, true, {c, c_batch, c_row, 1},
           {add, add_batch, add_row, 1}, bias);
}

}  // namespace

extern "C" int panel_width() { return PANEL; }
EXPORT(pack)
EXPORT(matmul)
EXPORT(matmul_packed)
