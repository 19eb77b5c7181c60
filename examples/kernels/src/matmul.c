#include "kernels.h"

#include <string.h>

enum { TILE = 64 };

static size_t tile_end(size_t start, size_t size) {
    return start + TILE < size ? start + TILE : size;
}

/* One tile of b stays in the cache while every row of a passes over it. */
void matmul(const float *a, const float *b, float *out, size_t rows, size_t depth, size_t cols) {
    memset(out, 0, rows * cols * sizeof *out);
    for (size_t k0 = 0; k0 < depth; k0 += TILE)
        for (size_t j0 = 0; j0 < cols; j0 += TILE)
            for (size_t i = 0; i < rows; i++)
                for (size_t k = k0; k < tile_end(k0, depth); k++)
                    for (size_t j = j0; j < tile_end(j0, cols); j++)
                        out[i * cols + j] += a[i * depth + k] * b[k * cols + j];
}
