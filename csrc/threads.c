/* A parallel loop that borrows torch's threads.
 *
 * torch's OpenMP workers spin for a while after each operator, and a second pool would fight them for
 * the cores. Looking OpenMP up at run time finds the very copy that torch loaded, and the build needs
 * no OpenMP (Apple's compiler has none). Where there is none to find, threads last for one call.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>

#include "internal.h"

typedef struct {
    void (*body)(void *context, size_t i);
    void *context;
    size_t count;
    atomic_size_t next;
} loop;

/* Each thread takes the next free index, so a slow core holds nobody up. */
static void work(void *shared) {
    loop *l = shared;
    for (size_t i; (i = atomic_fetch_add(&l->next, 1)) < l->count;) l->body(l->context, i);
}

static void *work_in_pthread(void *shared) {
    work(shared);
    return NULL;
}

static void run_on_new_threads(int threads, loop *l) {
    pthread_t others[threads];
    int started = 0;
    while (started < threads - 1 && pthread_create(&others[started], NULL, work_in_pthread, l) == 0) started++;
    work(l);
    while (started > 0) pthread_join(others[--started], NULL);
}

void zl_parallel_for(int threads, size_t count, void (*body)(void *context, size_t i), void *context) {
    loop l = {body, context, count, 0};
    if (threads <= 1) {
        work(&l);
        return;
    }
    /* This is the function that GCC compiles `#pragma omp parallel` into. */
    void (*omp_parallel)(void (*)(void *), void *, unsigned threads, unsigned flags) =
        dlsym(RTLD_DEFAULT, "GOMP_parallel");
    if (omp_parallel)
        omp_parallel(work, &l, threads, 0);
    else
        run_on_new_threads(threads, &l);
}
