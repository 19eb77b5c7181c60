#include "kernels.h"

#include <math.h>

void softmax(const float *x, float *out, size_t rows, size_t cols) {
    for (size_t i = 0; i < rows; i++, x += cols, out += cols) {
        /* Taking off the largest value keeps expf from overflowing. */
        float largest = x[0], total = 0;
        for (size_t j = 1; j < cols; j++)
            largest = fmaxf(largest, x[j]);
        for (size_t j = 0; j < cols; j++) {
            out[j] = expf(x[j] - largest);
            total += out[j];
        }
        for (size_t j = 0; j < cols; j++)
            out[j] /= total;
    }
}
