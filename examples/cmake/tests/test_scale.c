#include "vectors.h"

int main(void) {
    float x[] = {1, 2, 3};
    scale(x, 2, 3);
    return !(x[0] == 2 && x[1] == 4 && x[2] == 6);
}
