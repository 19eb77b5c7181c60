/* What the drivers share: seeded inputs, and raw float32 files for check.py to read. */
#ifndef TENSORS_H
#define TENSORS_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static inline float *tensor(size_t count) {
    float *values = malloc(count * sizeof *values);
    if (!values) {
        perror("malloc");
        exit(1);
    }
    return values;
}

static inline void save(const char *path, const float *values, size_t count) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(values, sizeof *values, count, file) != count || fclose(file)) {
        perror(path);
        exit(1);
    }
}

/* Values spread evenly from low to high, the same on every run, and saved at path. */
static inline float *input(const char *path, size_t count, float low, float high) {
    static uint32_t state = 1;
    float *values = tensor(count);
    for (size_t i = 0; i < count; i++) {
        state = state * 1664525u + 1013904223u;
        values[i] = low + (high - low) * (float)(state >> 8) / (1 << 24);
    }
    save(path, values, count);
    return values;
}

#endif
