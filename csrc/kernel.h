/* Adam and the squared norm, written once for every instruction set.
 *
 * Both wait on memory, not on arithmetic, so what counts is to touch each byte once.
 */
#include "vector.h"

/* Updates elements i to i + n. A tensor's last few elements come through here too, as a partly filled
 * vector, so there is no second formula to get wrong. */
INLINE void adam_lanes(zl_adam_task t, zl_adam_constants c, size_t i, size_t n) {
    floats w = load(t.weight, ZL_FP32, i, n);
    floats m = load(t.exp_avg, ZL_FP32, i, n);
    floats v = load(t.exp_avg_sq, ZL_FP32, i, n);
    floats g = load(t.grad, t.grad_dtype, i, n) * c.grad_scale + c.l2 * w;

    m += c.one_minus_beta1 * (g - m);
    v = c.beta2 * v + c.one_minus_beta2 * g * g;
    store(t.exp_avg, ZL_FP32, i, n, m);
    store(t.exp_avg_sq, ZL_FP32, i, n, v);

    if (t.max_exp_avg_sq) {
        v = maximum(load(t.max_exp_avg_sq, ZL_FP32, i, n), v);
        store(t.max_exp_avg_sq, ZL_FP32, i, n, v);
    }

    w -= c.step_size * m / (square_root(v) * c.rms_scale + c.eps) + c.shrink * w;
    store(t.weight, ZL_FP32, i, n, w);
    if (t.copy) store(t.copy, t.copy_dtype, i, n, w);
}

TARGET static void adam(const zl_adam_task *task, size_t start, size_t stop) {
    /* Local copies stay in registers: the compiler can see that no store changes them. */
    const zl_adam_task t = *task;
    const zl_adam_constants c = *task->constants;
    size_t i = start;
    for (; i + LANES <= stop; i += LANES) adam_lanes(t, c, i, LANES);
    if (i < stop) adam_lanes(t, c, i, stop - i);
}

/* Doubles lose nothing over a long sum, and no float's square overflows them. The sum is therefore
 * finite exactly when every element is. A register holds half as many doubles, hence two sums. */
INLINE void add_squares(doubles *sums, floats x) {
    union {
        wide_doubles all;
        doubles half[2];
    } wide = {__builtin_convertvector(x, wide_doubles)};
    sums[0] += wide.half[0] * wide.half[0];
    sums[1] += wide.half[1] * wide.half[1];
}

TARGET static double squared_norm(const zl_array *array, size_t start, size_t stop) {
    doubles sums[2] = {{0}, {0}};
    size_t i = start;
    for (; i + LANES <= stop; i += LANES) add_squares(sums, load(array->data, array->dtype, i, LANES));
    if (i < stop) add_squares(sums, load(array->data, array->dtype, i, stop - i));

    doubles both = sums[0] + sums[1];
    double total = 0;
    for (int lane = 0; lane < LANES / 2; lane++) total += both[lane];
    return total;
}
