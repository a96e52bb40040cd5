// The one product of covariances and error feedback, on matrices that lie in panels of [row][32 columns].
#include "floats.h"

struct Panels {
  Pointer<float> start;
  Offset stride;
};

struct AddProduct {
  Panels sum, left, right;  // sum += factor × leftᵀ right
  int depth, rowSquares;
  int upper;  // leaves out the squares below the diagonal
  int replace;
  float factor;
  int unused;
};

// A warp has one square of the sum. The right matrix is in the place of weights, and the left's
// columns in that of slots: slot g of tile i is column 4g + i.
template <bool Rounded> DEVICE void addProduct(const AddProduct& a) {
  const int row = blockIdx.y * (blockDim.x / Lanes) + warp(), column = blockIdx.x, g = lane() / 4, t = lane() % 4;
  if (row >= a.rowSquares || (a.upper && row > column)) return;
  Pointer<Four> left = as<Four>(a.left.start + row * a.left.stride), right = as<Four>(a.right.start + column * a.right.stride);
  float totals[4][8] = {};
  for (int first = 0; first < a.depth; first += Unit) {
    // Tensor cores round toward zero, which would build up over a long sum.
    float sums[4][8] = {};
#pragma unroll
    for (int k = 0; k < Unit; k += 16) {
      Four x[4], w[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const Offset at = (Offset)(first + k + 4 * i + t) * 8 + g;
        x[i] = left[at], w[i] = right[at];
      }
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (Rounded) {
          addRounded(sums[i], w, {{x[0].v[i], x[1].v[i], x[2].v[i], x[3].v[i]}});
          continue;
        }
        addColumns<false>(sums[i], w[0], w[1], x[0].v[i], x[1].v[i]);
        addColumns<false>(sums[i], w[2], w[3], x[2].v[i], x[3].v[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < 32; i++) totals[i / 8][i % 8] += sums[i / 8][i % 8];
  }
  Pointer<Four> square = as<Four>(a.sum.start + (column * a.sum.stride + (Offset)row * Unit * Unit));
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const int at = (4 * (2 * t + i % 2) + i / 2) * 8 + g;
    Four v = slotOf(totals[i / 2], i % 2), old = a.replace ? Four{} : square[at];
    for (int j = 0; j < 4; j++) old.v[j] = fmaf(a.factor, v.v[j], old.v[j]);
    square[at] = old;
  }
}

KERNEL(add_product, 128, AddProduct) { addProduct<false>(a); }
KERNEL(add_rounded_product, 128, AddProduct) { addProduct<true>(a); }

struct FactorSquare {
  Pointer<float> square, inverse;  // each [row][32 columns]
};

// Replaces a square with its upper Cholesky factor, and writes the inverse of that. A lane has a column.
// If the square is not positive definite, the factor's diagonal ends in NaN.
KERNEL(factor_square, 32, FactorSquare) {
  Pointer<double> u = as<double>(sharedFloats()), inverse = u + Unit * Unit;
  const int column = lane();
  for (int row = 0; row < Unit; row++) {
    double v = a.square[row * Unit + column];
    for (int k = 0; k < row; k++) v -= u[k * Unit + row] * u[k * Unit + column];
    if (column == row) u[row * Unit + row] = v > 0 ? sqrt(v) : floatOf(0x7fc00000);
    syncBlock();
    if (column != row) u[row * Unit + column] = column > row ? v / u[row * Unit + row] : 0;
    syncBlock();
    a.square[row * Unit + column] = (float)u[row * Unit + column];
  }
  // The inverse is that of the factor as it is stored.
  for (int row = Unit - 1; row >= 0; row--) {
    double v = row == column;
    for (int k = row + 1; k < Unit; k++) v -= (float)u[row * Unit + k] * inverse[k * Unit + column];
    inverse[row * Unit + column] = v / (float)u[row * Unit + row];
    a.inverse[row * Unit + column] = (float)inverse[row * Unit + column];
  }
}
