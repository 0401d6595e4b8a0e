/* Checks the C code with no Python, so that it can run under sanitizers and emulators.
 * Prints the name of each kernel that passes. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cpu_adam.h"

#define REQUIRE(condition) \
    if (!(condition)) exit((printf("line %d: %s\n", __LINE__, #condition), 1))

static const zl_adam_constants C = {0.5f, 0.1f, 0.02f, 0.2f, 0.95f, 0.05f, 0.3f, 2.0f, 1e-3f};

static size_t width(zl_dtype dtype) { return dtype == ZL_FP32 ? 4 : 2; }

static double value_at(const void *array, zl_dtype dtype, size_t i) {
    if (dtype == ZL_FP32) return ((const float *)array)[i];
    int bits = ((const uint16_t *)array)[i], fraction_bits = dtype == ZL_BF16 ? 7 : 10;
    int exponent = (bits & 0x7fff) >> fraction_bits, fraction = bits & ((1 << fraction_bits) - 1);
    int bias = dtype == ZL_BF16 ? 127 : 15;
    if (exponent) fraction += 1 << fraction_bits;
    return (bits >> 15 ? -1 : 1) * ldexp(fraction, (exponent ? exponent : 1) - bias - fraction_bits);
}

/* Positive numbers near 1. The array ends where its allocation does, so the sanitizer sees any overrun. */
static void *random_array(zl_dtype dtype, size_t offset, size_t count) {
    char *array = (char *)malloc((offset + count) * width(dtype)) + offset * width(dtype);
    for (size_t i = 0; i < count; i++) {
        if (dtype == ZL_FP32)
            ((float *)array)[i] = 0.5f + rand() % 1000 / 999.0f;
        else
            ((uint16_t *)array)[i] = dtype == ZL_BF16 ? 0x3f00 + rand() % 256 : 0x3800 + rand() % 2048;
    }
    return array;
}

static void check(int kernel, int threads, zl_dtype dtype, size_t offset, size_t count) {
    float *state[4];
    for (int k = 0; k < 4; k++) state[k] = random_array(ZL_FP32, offset, count);
    float *w = state[0], *m = state[1], *v = state[2], *largest = offset % 2 ? state[3] : NULL;
    char *grad = random_array(dtype, offset, count), *copy = random_array(dtype, offset, count);

    double(*expected)[3] = malloc(count * sizeof *expected), expected_norm = 0, norm;
    for (size_t i = 0; i < count; i++) {
        double g = value_at(grad, dtype, i) * 0.5 + 0.1 * w[i];
        double new_m = 0.8 * m[i] + 0.2 * g, new_v = 0.95 * v[i] + 0.05 * g * g;
        expected[i][0] = 0.98 * w[i] - 0.3 * new_m / (sqrt(largest ? fmax(largest[i], new_v) : new_v) * 2 + 1e-3);
        expected[i][1] = new_m;
        expected[i][2] = new_v;
        expected_norm += pow(value_at(grad, dtype, i), 2);
    }

    zl_adam_task task = {&C, count, w, m, v, largest, grad, dtype, copy, dtype};
    REQUIRE(zl_adam(kernel, threads, &task, 1) == 0);
    double half_unit = dtype == ZL_FP32 ? 0 : dtype == ZL_BF16 ? 0x1p-8 : 0x1p-11;
    for (size_t i = 0; i < count; i++) {
        for (int k = 0; k < 3; k++) REQUIRE(fabs(state[k][i] - expected[i][k]) < 1e-6);
        REQUIRE(fabs(value_at(copy, dtype, i) - w[i]) <= half_unit * fabs(w[i]));
    }
    zl_array array = {count, grad, dtype};
    REQUIRE(zl_squared_norm(kernel, threads, &array, 1, &norm) == 0);
    REQUIRE(fabs(norm - expected_norm) <= 1e-11 * expected_norm);

    for (int k = 0; k < 4; k++) free(state[k] - offset);
    free(grad - offset * width(dtype));
    free(copy - offset * width(dtype));
    free(expected);
}

int main(void) {
    for (int kernel = 0; zl_kernel_name(kernel); kernel++) {
        for (zl_dtype dtype = ZL_FP32; dtype <= ZL_FP16; dtype++) {
            for (size_t offset = 0; offset < 16; offset++)
                for (size_t count = 0; count < 50; count++) check(kernel, 1, dtype, offset, count);
            check(kernel, 3, dtype, 1, 2 * 65536 + 5); /* no OpenMP is loaded, as on macOS */
        }
        puts(zl_kernel_name(kernel));
    }
    return 0;
}
