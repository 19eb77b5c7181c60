#include "kernels.h"
#include "tensors.h"

int main(void) {
    float *x = input("x.f32", ROWS * COLS, 0, 1);
    float *out = tensor(ROWS);
    reduce_sum(x, out, ROWS, COLS);
    save("out.f32", out, ROWS);
}
