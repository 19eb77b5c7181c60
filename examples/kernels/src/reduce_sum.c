#include "kernels.h"

/* Summing by halves makes the rounding error grow with log(count) instead of count. */
static float pairwise_sum(const float *x, size_t count) {
    if (count > 32)
        return pairwise_sum(x, count / 2) + pairwise_sum(x + count / 2, count - count / 2);
    float total = 0;
    for (size_t j = 0; j < count; j++)
        total += x[j];
    return total;
}

void reduce_sum(const float *x, float *out, size_t rows, size_t cols) {
    for (size_t i = 0; i < rows; i++)
        out[i] = pairwise_sum(x + i * cols, cols);
}
