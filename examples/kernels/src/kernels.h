/* Float32 kernels on row-major matrices. Outputs must not overlap inputs. */
#ifndef KERNELS_H
#define KERNELS_H

#include <stddef.h>

/* out[rows, cols] = a[rows, depth] b[depth, cols] */
void matmul(const float *a, const float *b, float *out, size_t rows, size_t depth, size_t cols);

/* Each of these works along the rows of x[rows, cols]. */
void softmax(const float *x, float *out, size_t rows, size_t cols);
void layer_norm(const float *x, const float *gain, const float *bias, float *out, size_t rows,
                size_t cols);
void reduce_sum(const float *x, float *out, size_t rows, size_t cols);

#endif
