/* For any CPU: the compiler turns the vectors into whatever the machine has. */
#include <math.h>

#define LANES 4
#define TARGET
#include "kernel.h"

INLINE floats square_root(floats x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
}

/* fp16 has a sign, 5 exponent bits biased by 15 and 10 fraction bits; a float has 8, 127 and 23.
 * Below 2^-14, fp16 is subnormal: a plain count of units of 2^-24. */
#define DROPPED_BITS (23 - 10)
#define REBIAS ((127 - 15) << 23)

INLINE floats from_fp16(bits16 x) {
    bits32 bits = __builtin_convertvector(x, bits32), size = bits & 0x7fff;
    bits32 normal = (size << DROPPED_BITS) + REBIAS;
    bits32 subnormal = (bits32)(__builtin_convertvector(size, floats) * 0x1p-24f);
    bits32 inf_or_nan = normal | 0x7f800000;
    bits32 result = choose((bits32)(size < 0x0400), subnormal, normal);
    result = choose((bits32)(size >= 0x7c00), inf_or_nan, result);
    return (floats)(result | (bits & 0x8000) << 16);
}

INLINE bits16 to_fp16(floats x) {
    bits32 bits = (bits32)x & 0x7fffffff, zero = {0};
    floats size = (floats)bits;
    bits32 nearest_even = (bits - REBIAS + 0xfff + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS;
    /* Floats next to 0.5 lie 2^-24 apart, so adding 0.5 rounds to whole units. */
    bits32 subnormal = (bits32)(size + 0.5f) & 0x7ff;
    bits32 result = choose((bits32)(size < 0x1p-14f), subnormal, nearest_even);
    result = choose((bits32)(size >= 0x1p16f), zero + 0x7c00, result); /* infinity */
    result = choose((bits32)(x != x), zero + 0x7e00, result);          /* NaN */
    return __builtin_convertvector(result | ((bits32)x >> 16 & 0x8000), bits16);
}

const zl_kernel zl_portable = {"portable", adam, squared_norm};
