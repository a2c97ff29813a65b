// A product of float32 matrices of any strides, whose right side can be packed once and reused.
// PER_WORD is 1, or 2 to compute in bfloat16. A `depth` counts words, and `k` counts values.
#include "matmul.h"
#include "pairs.h"

namespace {

// A block of the right side fits in the L2 cache, beside the next one and HEIGHT rows of sums.
constexpr Index DEPTH = 256, WIDTH = 16 * LANES, BLOCK = DEPTH * WIDTH, HEIGHT = 264;

// Where a tile's sums go, and what is added to them.
struct Target {
  float* out;
  const float *add, *bias;
  Index stride, add_stride, cols;
};

INLINE void fetch(const float* x) { __builtin_prefetch(x, 0, 2); }

// The columns from `first` on, which fill less than a vector. As one loop, this would compile to
// masked loads from null, which are very slow.
__attribute__((noinline)) void finish_edge(float* sums, int rows, Index first, Target to) {
  for (int r = 0; r < rows; r++, sums += LANES) {
    for (const float* extra : {to.add ? to.add + r * to.add_stride : nullptr, to.bias})
      for (Index j = first; extra && j < to.cols; j++) sums[j - first] += extra[j];
    std::copy_n(sums, to.cols - first, to.out + r * to.stride + first);
  }
}

// `to` is a copy, which the stores cannot alias.
template <int R, int V>
INLINE void finish(const Vec (&sum)[R][V], const Target to) {
#pragma GCC unroll 8
  for (int v = 0; v < V; v++) {
    Index first = v * LANES;
    if (first + LANES > to.cols) {  // the matrix ends within this vector
      float edge[R][LANES];
      each<R, 1>([&](int r, int) INLINED { *(Vec*)edge[r] = sum[r][v]; });
      return finish_edge(edge[0], R, first, to);
    }
    each<R, 1>([&](int r, int) INLINED {
      Vec total = sum[r][v];
      if (to.add) total += ((const Vec*)(to.add + r * to.add_stride))[v];
      if (to.bias) total += ((const Vec*)to.bias)[v];
      ((Vec*)(to.out + r * to.stride))[v] = total;
    });
  }
}

// What a tile fetches as it goes: `lines` of the next block and one of each row `below` its own,
// for every LINE steps.
struct Ahead {
  const float *block, *below;
  Index lines, row;
};

// Not inlined: inside the caller's loops, its pointers would no longer fit in registers.
template <int PER_WORD, int R, int V>
__attribute__((noinline)) void tile(Index rows, Index depth, const float* a, Index a_row,
                                    Index a_col, const float* b, Ahead ahead, const Target& target) {
  if constexpr (R > 1)
    if (rows < R) return tile<PER_WORD, R - 1, V>(rows, depth, a, a_row, a_col, b, ahead, target);
  if constexpr (V > 1)
    if (target.cols <= (V - 1) * LANES)
      return tile<PER_WORD, R, V - 1>(rows, depth, a, a_row, a_col, b, ahead, target);
  Vec sum[R][V] = {};
  each<R, V>([&](int r, int v) INLINED {
    __builtin_prefetch(target.out + r * target.stride + v * LANES, 1);
  });
  for (; depth > 0; depth -= LINE, ahead.below += PER_WORD * LINE) {
    each<R, PER_WORD>([&](int r, int i) INLINED { fetch(ahead.below + r * ahead.row + i * LINE); });
    for (Index i = 0; i < ahead.lines; i++, ahead.block += LINE) fetch(ahead.block);
#pragma GCC unroll 2
    for (Index k = std::min(depth, LINE); k; k--, a += a_col, b += PANEL)
      each<R, V>([&](int r, int v) INLINED {
        sum[r][v] = add_product<PER_WORD>(sum[r][v], a[r * a_row], ((const Vec*)b)[v]);
      });
  }
  finish(sum, target);
}

// The places of a row's values that are not 0, if they are as few as in a one-hot code.
template <int PER_WORD>
struct Nonzeros {
  int count = 0, at[BLOCK / PANEL];

  static bool are_few(const float* x, Index depth) {
    int count = 0;
#pragma omp simd reduction(+ : count)
    for (Index k = 0; k < depth; k++) count += same_bits<uint32_t>(x[k]) != 0;
    return 8 * count <= depth;
  }

  // 0 times an infinite or NaN weight is NaN, so a block that holds one must be read whole.
  static bool may_skip(const float* panels, Index count, Index step, Index depth) {
    Vec sum[1][VECTORS] = {};
    for (; count; count--, panels += step)
      for (Index k = 0; k < depth; k++) add(sum, 0, panels + k * PANEL);
    bool spoilt = false;
    for (int j = 0; j < PANEL; j++) spoilt |= sum[0][j / LANES][j % LANES] != 0;
    return !spoilt;
  }

  static INLINE void add(Vec (&sum)[1][VECTORS], float x, const float* b) {
    each<1, VECTORS>([&](int, int v) INLINED {
      sum[0][v] = add_product<PER_WORD>(sum[0][v], x, ((const Vec*)b)[v]);
    });
  }

  Nonzeros(const float* x, Index depth) {
    int found = 0;
#pragma GCC unroll 8
    for (int k = 0; k < depth; k++) at[found] = k, found += same_bits<uint32_t>(x[k]) != 0;
    count = found;
  }

  void tile(const float* x, const float* b, const Target& target) const {
    Vec sum[1][VECTORS] = {};
    for (int i = 0; i < count; i++) add(sum, x[at[i]], b + at[i] * PANEL);
    finish(sum, target);
  }
};

// A square of LINE x LINE values. Four perfect shuffles transpose it, and those vectorise.
INLINE void transpose(const float* in, Index in_row, float* out, Index out_row) {
  constexpr Index HALF = LINE * LINE / 2;
  alignas(64) float square[2][2 * HALF];
  for (Index i = 0; i < LINE; i++) std::memcpy(square[0] + i * LINE, in + i * in_row, 4 * LINE);
#pragma GCC unroll 4
  for (int round = 0; round < 4; round++) {
    const float* from = square[round % 2];
    float* to = square[1 - round % 2];
#pragma omp simd
    for (Index i = 0; i < HALF; i++) to[2 * i] = from[i], to[2 * i + 1] = from[HALF + i];
  }
  for (Index i = 0; i < LINE; i++) std::memcpy(out + i * out_row, square[0] + i * LINE, 4 * LINE);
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
    for (Index k0 = 0; k0 < depth; k0 += LINE)  // a cache line of each column at a time
      for (Index c = 0; c < count; c++)
        if (row == 1 && k0 + LINE <= depth && c + LINE <= count) {
          transpose(b + k0 + (j + c) * col, col, panel + k0 * PANEL + c, PANEL);
          c += LINE - 1;
        } else {
          for (Index k = k0; k < std::min(depth, k0 + LINE); k++)
            panel[k * PANEL + c] = b[k * row + (j + c) * col];
        }
  }
}

// `to_panels` for `k` rows, each two of which become one of pairs.
void to_paired_panels(const float* b, Index row, Index col, Index k, Index cols, float* out,
                      Index step) {
  alignas(64) float plain[LINE * WIDTH];
  for (; k > 0; k -= LINE, b += LINE * row, out += LINE / 2 * PANEL) {
    Index count = std::min(k, LINE);
    to_panels(b, row, col, count, cols, plain, LINE * PANEL);
    for (Index p = 0; p * PANEL < cols; p++)
      for (Index d = 0; d < count; d += 2)
        each<1, VECTORS>([&](int, int v) INLINED {
          const Vec* even = (const Vec*)(plain + (p * LINE + d) * PANEL) + v;
          Vec odd = d + 1 < count ? even[VECTORS] : Vec{};
          ((Vec*)(out + p * step + d / 2 * PANEL))[v] = pair_lanes(*even, odd);
        });
  }
}

// Copy a strip of a transposed left side, as depth x ROWS.
template <int PER_WORD>
INLINE void gather(const float* x, Index rows, Index k, Index row, Index col, float* strip) {
  for (; k > 0; k -= PER_WORD, x += PER_WORD * col, strip += ROWS) {
    each<1, PER_WORD>([&](int, int i) INLINED { fetch(x + i * col + LINE * row); });
    if (PER_WORD == 2)
      *(Vec*)strip = pair_lanes(load(x, row, rows), load(x + col, row, k > 1 ? rows : 0));
    else if (row == 1 && rows == ROWS)
      std::memcpy(strip, x, 4 * ROWS);
    else
      for (Index r = 0; r < rows; r++) strip[r] = x[r * row];
  }
}

// Copy `k` neighbouring values. Pairs may spill into the LANES words that follow.
template <int PER_WORD>
INLINE void copy_row(const float* x, Index k, float* out) {
  if (PER_WORD == 1) std::memcpy(out, x, 4 * k);
  for (; PER_WORD == 2 && k > 0; k -= 2 * LANES, x += 2 * LANES, out += LANES)
    *(Vec*)out = k >= 2 * LANES ? pair_neighbours(*(const Vec*)x, ((const Vec*)x)[1])
                                : pair_neighbours(load(x, 1, k), load(x + LANES, 1, k - LANES));
}

// (batch, k, n) to (batch, panels, depth, PANEL). Pairs leave the second half of `out` unused.
void pack(Index threads, Index batch, Index k, Index n, Index panels, Index, double paired,
          float* b, Index b_batch, Index b_row, Index b_col, float* out) {
  Matrix right{b, b_batch, b_row, b_col};
  Index span = b_col == 1 ? WIDTH / 2 : PANEL, spans = blocks(n, span);
  paired = paired && HAS_PAIRS;
  Index step = blocks(k, paired ? 2 : 1) * PANEL;
#pragma omp parallel for num_threads(useful(threads, batch * k * n / 4))
  for (Index task = 0; task < batch * spans; task++) {
    Index g = task / spans, j = task % spans * span;
    (paired ? to_paired_panels : to_panels)(right.at(g, 0, j), b_row, b_col, k, std::min(span, n - j),
                                            out + (g * panels + j / PANEL) * step, step);
  }
}

// out = left right + add + bias, for left (batch, m, k) and right (batch, k, n), or from `pack`.
// Then `right.batch` is the gap between its matrices. `add` and `bias` may be null.
template <int PER_WORD>
void multiply(Index threads, Index batch, Index m, Index k, Index n, Matrix left, Matrix right,
              bool packed, Matrix out, Matrix add, const float* bias) {
  using Sparse = Nonzeros<PER_WORD>;
  constexpr bool PAIRED = PER_WORD == 2;
  Index a_row = left.row, a_col = left.col, words = blocks(k, PER_WORD);
  if (batch * m * k * n < 1 << 18) threads = 1;
  // With few rows the weights stream from memory: walk them in order, one panel at a time.
  bool streaming = packed && m <= 32;
  // With many, each thread keeps to its own rows, as in the kernels before and after this one.
  bool by_rows = packed && m >= 16 * ROWS * threads;
  // A transposed left side would overflow the L1 cache, so its strips are copied.
  bool strided = PAIRED ? a_col != 1 : a_col * std::min(k, 2 * DEPTH) > 8192;
  // So are rows that lie 4 KiB apart: they share cache sets, from which a panel would evict them.
  bool aliased = LANES <= 8 && a_col == 1 && a_row % 1024 == 0 && n >= 4 * PANEL && !streaming;
  Index width = streaming ? PANEL : std::min(WIDTH, blocks(n, PANEL) * PANEL);
  Index slice = blocks(words, blocks(words, streaming ? DEPTH / 2 : strided ? DEPTH : BLOCK / width));
  Index height = by_rows ? blocks(m, blocks(m, HEIGHT * threads) * threads) : m;
  auto tasks = [&] { return batch * blocks(n, width) * blocks(m, height); };
  while (!by_rows && threads > 1 && tasks() < 4 * threads && height > 16 * ROWS)
    height = blocks(height, 2 * ROWS) * ROWS;
  while (tasks() < threads && width > PANEL) width = blocks(width, 2 * PANEL) * PANEL;
  Index across = blocks(n, width), down = blocks(m, height), panels = blocks(n, PANEL);
  Index total = tasks(), chunk = blocks(total, (packed ? 1 : 8) * threads);
  // Each strip fetches its part of the next block: `lines` if it is packed, or else `share` rows.
  Index strips = blocks(height, ROWS), lines = packed ? blocks(PANEL, strips) : 0;
  Index share = !packed && right.col == 1 ? blocks(slice * PER_WORD, strips) : 0;

#pragma omp parallel for num_threads(threads) schedule(static, chunk)
  for (Index task = 0; task < total; task++) {
    Index i0 = task / (across * batch) * height, g = task / across % batch;
    Index j0 = task % across * width;
    Index cols = std::min(width, n - j0), i1 = std::min(m, i0 + height);
    float *block = scratch(BLOCK + (BLOCK / PANEL + LINE) * ROWS), *strip = block + BLOCK;
    for (Index d0 = 0; d0 < words; d0 += slice) {
      Index depth = std::min(slice, words - d0), step = (packed ? words : depth) * PANEL;
      Index k0 = d0 * PER_WORD, values = std::min(depth * PER_WORD, k - k0);
      const float* weights = block;
      if (packed)
        weights = right.data + g * right.batch + (g * panels + j0 / PANEL) * step + d0 * PANEL;
      else
        (PAIRED ? to_paired_panels : to_panels)(right.at(g, k0, j0), right.row, right.col, values,
                                                cols, block, step);
      auto target = [&](Index i, Index j) {
        const Matrix& so_far = k0 ? out : add;
        return Target{out.at(g, i, j0 + j), so_far.data ? so_far.at(g, i, j0 + j) : nullptr,
                      bias && !k0 ? bias + g * n + j0 + j : nullptr, out.row, so_far.row,
                      std::min<Index>(PANEL, cols - j)};
      };
      // The packed block that follows: deeper in these panels, or else atop the next ones.
      const float* next = weights + (k0 + values < k ? depth * PANEL : width * words - d0 * PANEL);
      int may_skip = -1;  // found out when a row first has few nonzeros
      for (Index i = i0; i < i1; i += ROWS, next += lines * depth) {
        Index rows = std::min<Index>(ROWS, i1 - i), row = a_row, col = a_col;
        const float *x = left.at(g, i, k0), *below = x + ROWS * a_row;
        if (strided) {
          gather<PER_WORD>(x, rows, values, row, col, strip);
          x = strip, row = 1, col = ROWS;
        } else if (aliased || PAIRED) {
          row = depth + LINE;
          for (Index r = 0; r < rows; r++) copy_row<PER_WORD>(x + r * a_row, values, strip + r * row);
          x = strip;
        }
        bool few = by_rows && col == 1 && Sparse::are_few(x, depth);
        if (few && may_skip < 0)
          may_skip = Sparse::may_skip(weights, blocks(cols, PANEL), step, depth);
        if (few && may_skip) {
          for (Index r = 0; r < rows; r++, x += row) {
            for (Index d = 0; d < values; d += LINE) fetch(below + r * a_row + d);
            Sparse nonzeros(x, depth);
            for (Index j = 0; j < cols; j += PANEL)
              nonzeros.tile(x, weights + j / PANEL * step, target(i + r, j));
          }
          continue;
        }
        Index coming = k0 + values + (i - i0) / ROWS * share;
        for (Index j = 0, panel = 0; j < cols; j += PANEL, panel += step) {
          for (Index d = coming; d < std::min(coming + share, k); d++)
            for (Index c = 0; c < PANEL; c += LINE) fetch(right.at(g, d, j0 + j + c));
          tile<PER_WORD, ROWS, VECTORS>(rows, depth, x, row, col, weights + panel,
                                        {next + panel, below, lines, a_row}, target(i, j));
        }
      }
    }
  }
}

auto in_words(double paired) { return paired ? multiply<HAS_PAIRS ? 2 : 1> : multiply<1>; }

void matmul(Index threads, Index batch, Index m, Index k, Index n, double paired, float* a,
            Index a_batch, Index a_row, Index a_col, float* b, Index b_batch, Index b_row,
            Index b_col, float* c, Index c_batch, Index c_row, float* add, Index add_batch,
            Index add_row, float* bias) {
  in_words(paired)(threads, batch, m, k, n, {a, a_batch, a_row, a_col}, {b, b_batch, b_row, b_col},
                   false, {c, c_batch, c_row, 1}, {add, add_batch, add_row, 1}, bias);
}

void matmul_packed(Index threads, Index batch, Index m, Index k, Index, Index, Index n,
                   double paired, float* a, Index a_batch, Index a_row, Index a_col, float* b,
                   float* c, Index c_batch, Index c_row, float* add, Index add_batch,
                   Index add_row, float* bias) {
  in_words(paired)(threads, batch, m, k, n, {a, a_batch, a_row, a_col}, {b}, true,
                   {c, c_batch, c_row, 1}, {add, add_batch, add_row, 1}, bias);
}

}  // namespace

void pack_alone(Index k, Index n, Matrix right, float* out) {
  to_panels(right.data, right.row, right.col, k, n, out, k * PANEL);
}

void multiply_alone(Index batch, Index m, Index k, Index n, Matrix left, Matrix right, bool packed,
                    Matrix out, Matrix add, const float* bias) {
  multiply<1>(1, batch, m, k, n, left, right, packed, out, add, bias);
}

extern "C" int panel_width() { return PANEL; }
extern "C" int lanes() { return LANES; }
extern "C" int has_pairs() { return HAS_PAIRS; }
EXPORT(pack)
EXPORT(matmul)
EXPORT(matmul_packed)
