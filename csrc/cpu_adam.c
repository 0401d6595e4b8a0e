/* Picks a kernel, cuts tensors into pieces and deals them out to threads. */
#include <stdlib.h>

#include "internal.h"

/* Long enough to be worth a thread's while, short enough to share the work evenly. Pieces do not depend
 * on the number of threads, so neither does the rounding of a norm. */
#define PIECE_LENGTH 65536

static const zl_kernel *find_kernel(int index) {
    const zl_kernel *usable[4];
    int count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        usable[count++] = &zl_avx512;
    if (__builtin_cpu_supports("avx2")) usable[count++] = &zl_avx2;
#elif defined(__aarch64__)
    usable[count++] = &zl_neon;
#endif
    usable[count++] = &zl_portable;
    return 0 <= index && index < count ? usable[index] : NULL;
}

const char *zl_kernel_name(int kernel) {
    const zl_kernel *found = find_kernel(kernel);
    return found ? found->name : NULL;
}

typedef struct {
    const void *tensor; /* a zl_adam_task or a zl_array */
    size_t start, stop;
    double squared_norm;
} piece;

typedef struct {
    const zl_kernel *kernel;
    piece *pieces;
    size_t piece_count;
    size_t elements;
} job;

static int reserve(job *j, size_t tensor_count) {
    /* Only a tensor's last piece can be short. */
    j->pieces = calloc(j->elements / PIECE_LENGTH + tensor_count + 1, sizeof(piece));
    return j->pieces != NULL;
}

static void cut(job *j, const void *tensor, size_t count) {
    for (size_t start = 0; start < count; start += PIECE_LENGTH) {
        size_t stop = count - start < PIECE_LENGTH ? count : start + PIECE_LENGTH;
        j->pieces[j->piece_count++] = (piece){tensor, start, stop, 0};
    }
}

static void run(job *j, int threads, void (*body)(void *, size_t)) {
    zl_parallel_for(j->elements > PIECE_LENGTH ? threads : 1, j->piece_count, body, j);
}

static void adam_piece(void *context, size_t i) {
    job *j = context;
    piece *p = &j->pieces[i];
    j->kernel->adam(p->tensor, p->start, p->stop);
}

int zl_adam(int kernel, int threads, const zl_adam_task *tasks, size_t task_count) {
    job j = {.kernel = find_kernel(kernel)};
    for (size_t i = 0; i < task_count; i++) j.elements += tasks[i].count;
    if (!reserve(&j, task_count)) return -1;
    for (size_t i = 0; i < task_count; i++) cut(&j, &tasks[i], tasks[i].count);
    run(&j, threads, adam_piece);
    free(j.pieces);
    return 0;
}

static void norm_piece(void *context, size_t i) {
    job *j = context;
    piece *p = &j->pieces[i];
    p->squared_norm = j->kernel->squared_norm(p->tensor, p->start, p->stop);
}

int zl_squared_norm(int kernel, int threads, const zl_array *arrays, size_t array_count, double *result) {
    job j = {.kernel = find_kernel(kernel)};
    for (size_t i = 0; i < array_count; i++) j.elements += arrays[i].count;
    if (!reserve(&j, array_count)) return -1;
    for (size_t i = 0; i < array_count; i++) cut(&j, &arrays[i], arrays[i].count);
    run(&j, threads, norm_piece);
    *result = 0;
    for (size_t i = 0; i < j.piece_count; i++) *result += j.pieces[i].squared_norm;
    free(j.pieces);
    return 0;
}
