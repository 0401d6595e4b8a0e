/* What the C files share. */
#ifndef ZL_INTERNAL_H
#define ZL_INTERNAL_H
#include "cpu_adam.h"

/* Both functions work on the elements from `start` up to `stop`. */
typedef struct {
    const char *name;
    void (*adam)(const zl_adam_task *task, size_t start, size_t stop);
    double (*squared_norm)(const zl_array *array, size_t start, size_t stop);
} zl_kernel;

extern const zl_kernel zl_avx512, zl_avx2, zl_neon, zl_portable;

/* Calls body(context, i) once for each i below `count`, on up to `threads` threads. */
void zl_parallel_for(int threads, size_t count, void (*body)(void *context, size_t i), void *context);

#endif
