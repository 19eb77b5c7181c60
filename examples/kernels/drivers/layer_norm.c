#include "kernels.h"
#include "tensors.h"

int main(void) {
    float *x = input("x.f32", ROWS * COLS, 2, 6);
    float *gain = input("gain.f32", COLS, 0.5f, 2);
    float *bias = input("bias.f32", COLS, -1, 1);
    float *out = tensor(ROWS * COLS);
    layer_norm(x, gain, bias, out, ROWS, COLS);
    save("out.f32", out, ROWS * COLS);
}
