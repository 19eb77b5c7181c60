#include <stdio.h>

#include "vectors.h"

int main(void) {
    float x[] = {1, 2, 3}, y[] = {4, 5, 6};
    float result = dot(x, y, 3);
    printf("dot = %g\n", result);
    return result != 32;
}
