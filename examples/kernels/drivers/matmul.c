#include "kernels.h"
#include "tensors.h"

int main(void) {
    float *a = input("a.f32", ROWS * DEPTH, -1, 1);
    float *b = input("b.f32", DEPTH * COLS, -1, 1);
    float *out = tensor(ROWS * COLS);
    matmul(a, b, out, ROWS, DEPTH, COLS);
    save("out.f32", out, ROWS * COLS);
}
