/* Vectors of LANES numbers. GCC and Clang give them +, -, *, / and comparisons, lane by lane.
 *
 * The including file defines LANES, and TARGET: the attribute that lets one function use instructions
 * which the rest of the library may not assume.
 */
#include <stdint.h>
#include <string.h>

#include "internal.h"

#define INLINE static inline __attribute__((always_inline)) TARGET

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef double doubles __attribute__((vector_size(4 * LANES)));
typedef double wide_doubles __attribute__((vector_size(8 * LANES)));
typedef uint32_t bits32 __attribute__((vector_size(4 * LANES)));
typedef uint16_t bits16 __attribute__((vector_size(2 * LANES)));

/* Plain C has no vector form of these three, so each instruction set supplies its own. */
INLINE floats square_root(floats x);
INLINE floats from_fp16(bits16 x);
INLINE bits16 to_fp16(floats x);

/* A comparison gives all ones in the lanes where it holds, and zeros elsewhere. */
INLINE bits32 choose(bits32 mask, bits32 yes, bits32 no) { return (mask & yes) | (~mask & no); }

INLINE floats maximum(floats a, floats b) { return (floats)choose((bits32)(a > b), (bits32)a, (bits32)b); }

/* A bfloat16 is the top half of a float. */
INLINE floats from_bf16(bits16 x) { return (floats)(__builtin_convertvector(x, bits32) << 16); }

INLINE bits16 to_bf16(floats x) {
    bits32 bits = (bits32)x, top = bits >> 16;
    bits32 nearest_even = (bits + 0x7fff + (top & 1)) >> 16;
    bits32 quiet_nan = top | 0x40; /* rounding could carry a NaN over into infinity or zero */
    return __builtin_convertvector(choose((bits32)(x == x), nearest_even, quiet_nan), bits16);
}

/* The CPU's own prefetcher stops at each page's edge, so ask ahead. An address past the array is harmless. */
INLINE void prefetch(const void *address) { __builtin_prefetch((const void *)((uintptr_t)address + 2048)); }

/* Elements i to i + n of an array, with zeros in the lanes past n. memcpy allows any alignment, and
 * becomes one instruction where n is the constant LANES. */
INLINE floats load(const void *array, zl_dtype dtype, size_t i, size_t n) {
    if (dtype == ZL_FP32) {
        floats x = {0};
        prefetch((const float *)array + i);
        memcpy(&x, (const float *)array + i, n * sizeof(float));
        return x;
    }
    bits16 x = {0};
    prefetch((const uint16_t *)array + i);
    memcpy(&x, (const uint16_t *)array + i, n * sizeof(uint16_t));
    return dtype == ZL_BF16 ? from_bf16(x) : from_fp16(x);
}

INLINE void store(void *array, zl_dtype dtype, size_t i, size_t n, floats x) {
    if (dtype == ZL_FP32) {
        memcpy((float *)array + i, &x, n * sizeof(float));
        return;
    }
    bits16 narrow = dtype == ZL_BF16 ? to_bf16(x) : to_fp16(x);
    memcpy((uint16_t *)array + i, &narrow, n * sizeof(uint16_t));
}
