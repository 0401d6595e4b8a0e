#ifdef __x86_64__
#include <immintrin.h>

#define LANES 16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#include "kernel.h"

INLINE floats square_root(floats x) { return _mm512_sqrt_ps(x); }
INLINE floats from_fp16(bits16 x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE bits16 to_fp16(floats x) { return (bits16)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

const zl_kernel zl_avx512 = {"avx512", adam, squared_norm};
#endif
