#include "kernels.h"
#include "tensors.h"

#include <math.h>

int main(void) {
    float *queries = input("queries.f32", ROWS * DEPTH, -2, 2);
    float *keys = input("keys.f32", DEPTH * COLS, -2, 2);
    float *values = input("values.f32", COLS * DEPTH, -1, 1);
    float *scores = tensor(ROWS * COLS), *weights = tensor(ROWS * COLS);
    float *out = tensor(ROWS * DEPTH);
    matmul(queries, keys, scores, ROWS, DEPTH, COLS);
    for (size_t i = 0; i < ROWS * COLS; i++)
        scores[i] /= sqrtf(DEPTH);
    softmax(scores, weights, ROWS, COLS);
    matmul(weights, values, out, ROWS, COLS, DEPTH);
    save("out.f32", out, ROWS * DEPTH);
}
