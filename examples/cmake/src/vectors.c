#include "vectors.h"

float dot(const float *x, const float *y, int count) {
    float sum = 0;
    for (int i = 0; i < count; i++) sum += x[i] * y[i];
    return sum;
}

void scale(float *x, float factor, int count) {
    for (int i = 0; i < count; i++) x[i] *= factor;
}
