/* What Python calls. cffi reads this file too, so it holds plain declarations only.
 *
 *   cpu_adam.c   picks a kernel, cuts tensors into pieces and deals them out to threads
 *   kernel.h     the arithmetic, written once
 *   kernel_*.c   compile kernel.h for one instruction set each
 *   threads.c    runs a loop on torch's threads
 */
#ifndef ZL_CPU_ADAM_H
#define ZL_CPU_ADAM_H
#include <stddef.h>

typedef enum { ZL_FP32, ZL_BF16, ZL_FP16 } zl_dtype;

/* One step's constants. Python works them out in double precision. */
typedef struct {
    float grad_scale; /* undoes the loss scale and clips */
    float l2;         /* Adam's weight decay, added to the gradient */
    float shrink;     /* AdamW's: lr * weight decay, taken off the weight */
    float one_minus_beta1;
    float beta2;
    float one_minus_beta2;
    float step_size;  /* lr / (1 - beta1^step) */
    float rms_scale;  /* 1 / sqrt(1 - beta2^step) */
    float eps;
} zl_adam_constants;

/* One tensor's update. Every array has `count` elements and may start at any element. */
typedef struct {
    const zl_adam_constants *constants;
    size_t count;
    float *weight;
    float *exp_avg;
    float *exp_avg_sq;
    float *max_exp_avg_sq; /* NULL without AMSGrad */
    const void *grad;
    zl_dtype grad_dtype;
    void *copy; /* receives the new weight; may be NULL */
    zl_dtype copy_dtype;
} zl_adam_task;

typedef struct {
    size_t count;
    const void *data;
    zl_dtype dtype;
} zl_array;

/* The kernels that this CPU can run, fastest first, then NULL. `kernel` below indexes this list. */
const char *zl_kernel_name(int kernel);

/* Both return 0, or -1 with nothing changed when memory runs out. */
int zl_adam(int kernel, int threads, const zl_adam_task *tasks, size_t task_count);
int zl_squared_norm(int kernel, int threads, const zl_array *arrays, size_t array_count, double *result);

#endif
