// What other kernels use of matmul.cpp: float32 products, on the calling thread.
#pragma once
#include "scalar.h"

constexpr int ROWS = 6, VECTORS = LANES == 16 ? 4 : 2;
constexpr int PANEL = VECTORS * LANES;  // a tile of sums fills the vector registers

struct Matrix {
  float* data;
  Index batch, row, col;  // strides
  float* at(Index b, Index i, Index j) const { return data + b * batch + i * row + j * col; }
};

void pack_alone(Index k, Index n, Matrix right, float* out);
void multiply_alone(Index batch, Index m, Index k, Index n, Matrix left, Matrix right, bool packed,
                    Matrix out, Matrix add, const float* bias = nullptr);
