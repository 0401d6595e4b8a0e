#ifdef __aarch64__
#include <arm_neon.h>

#define LANES 4
#define TARGET /* every 64-bit ARM CPU has NEON */
#include "kernel.h"

INLINE floats square_root(floats x) { return (floats)vsqrtq_f32((float32x4_t)x); }
INLINE floats from_fp16(bits16 x) { return (floats)vcvt_f32_f16((float16x4_t)x); }
INLINE bits16 to_fp16(floats x) { return (bits16)vcvt_f16_f32((float32x4_t)x); }

const zl_kernel zl_neon = {"neon", adam, squared_norm};
#endif
