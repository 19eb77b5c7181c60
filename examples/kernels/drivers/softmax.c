#include "kernels.h"
#include "tensors.h"

int main(void) {
    /* Large enough that a plain expf(x) would overflow. */
    float *x = input("x.f32", ROWS * COLS, 90, 100);
    float *out = tensor(ROWS * COLS);
    softmax(x, out, ROWS, COLS);
    save("out.f32", out, ROWS * COLS);
}
