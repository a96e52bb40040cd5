// The steps between a block's parts and its covariances, each a thread block for a row.
#include "common.h"

struct Move {
  Pointer<float> to, from;
  Pointer<int> toPicks, fromPicks;  // each row's place; without them the rows go in order
  Pointer<float> scales;            // for each row, or none
  // A row lies in runs of Unit columns, which in rows are neighbours and in panels are not.
  Offset toStride, toRunStride, fromStride;
  int count, width, paddedWidth;  // what lies past the first two becomes 0
  int add;
  float factor;
  int unused;
};

KERNEL(move_rows, 256, Move) {
  const int row = blockIdx.x, width = row < a.count ? a.width : 0;
  const Offset to = a.toPicks ? a.toPicks[row] : row, from = a.fromPicks && width ? a.fromPicks[row] : row;
  const float scale = a.scales && width ? a.factor * a.scales[row] : a.factor;
  for (int i = threadIdx.x; i < a.paddedWidth; i += blockDim.x) {
    const Offset at = to * a.toStride + i / Unit * a.toRunStride + i % Unit;
    const float v = i < width ? scale * a.from[from * a.fromStride + i] : 0;
    a.to[at] = a.add ? a.to[at] + v : v;
  }
}

struct RowSquares {
  Pointer<float> sums, rows;
  int width, unused;
};

KERNEL(row_squares, 256, RowSquares) {
  Pointer<float> x = a.rows + (Offset)blockIdx.x * a.width;
  float sum = 0;
  for (int i = threadIdx.x; i < a.width; i += blockDim.x) sum = fmaf(x[i], x[i], sum);
  sum = blockSum(sum);
  if (threadIdx.x == 0) a.sums[blockIdx.x] = sum;
}
