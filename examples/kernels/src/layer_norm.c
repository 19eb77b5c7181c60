#include "kernels.h"

#include <math.h>

static const float EPSILON = 1e-5f;

void layer_norm(const float *x, const float *gain, const float *bias, float *out, size_t rows,
                size_t cols) {
    for (size_t i = 0; i < rows; i++, x += cols, out += cols) {
        /* Welford's method: one pass, and no difference of two large sums. */
        float mean = 0, squares = 0;
        for (size_t j = 0; j < cols; j++) {
            float step = x[j] - mean;
            mean += step / (float)(j + 1);
            squares += step * (x[j] - mean);
        }
        float scale = 1 / sqrtf(squares / (float)cols + EPSILON);
        for (size_t j = 0; j < cols; j++)
            out[j] = (x[j] - mean) * scale * gain[j] + bias[j];
    }
}
