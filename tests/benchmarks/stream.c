/* The floor for an Adam step: the same reads and writes, with next to no arithmetic. */
#include <stddef.h>
#include <stdint.h>

void stream_fp32(float *restrict w, float *restrict m, float *restrict v, const float *restrict g, size_t n) {
#pragma omp parallel for simd
    for (size_t i = 0; i < n; i++) {
        w[i] += g[i];
        m[i] += g[i];
        v[i] += g[i];
    }
}

void stream_16bit(uint32_t *restrict w, uint32_t *restrict m, uint32_t *restrict v, const uint16_t *restrict g,
                  uint16_t *restrict copy, size_t n) {
#pragma omp parallel for simd
    for (size_t i = 0; i < n; i++) {
        w[i] += g[i];
        m[i] += g[i];
        v[i] += g[i];
        copy[i] = w[i];
    }
}
