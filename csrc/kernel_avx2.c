#ifdef __x86_64__
#include <immintrin.h>

#define LANES 8
#define TARGET __attribute__((target("avx2,f16c"))) /* every CPU with AVX2 has F16C */
#include "kernel.h"

INLINE floats square_root(floats x) { return _mm256_sqrt_ps(x); }
INLINE floats from_fp16(bits16 x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE bits16 to_fp16(floats x) { return (bits16)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

const zl_kernel zl_avx2 = {"avx2", adam, squared_norm};
#endif
