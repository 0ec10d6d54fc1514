/* Where work runs: the backend and the threads. Neither changes a result, but see rdl_matmul(). */
#ifndef ROUNDEL_CONTEXT_H
#define ROUNDEL_CONTEXT_H

#include <roundel/status.h>
#include <stdbool.h>
#include <stddef.h>

#define RDL_MAX_THREADS 1024

/* Wherever a context is taken, NULL means the process's default one, which has all defaults. */
typedef struct rdl_context rdl_context;

typedef void (*rdl_task)(void *argument, int index);

/* Runs task(argument, i) once for each i in [0, count), in any order and on any threads, and
 * returns when all have finished. Tasks never wait for each other, and need 128 KiB of stack. */
typedef void (*rdl_parallel_for)(void *user, int count, rdl_task task, void *argument);

typedef struct rdl_context_options {
    size_t struct_size;
    /* A name from rdl_backend_name(). Default: $ROUNDEL_BACKEND, else the best one. */
    const char *backend;
    /* The most tasks a call is split into. Default: $ROUNDEL_NUM_THREADS, else the number of
     * processors that the process may use. */
    int num_threads;
    /* Runs the tasks on your threads. Default: the library's pool, which sleeps when idle. */
    rdl_parallel_for parallel_for;
    void *parallel_for_user;
} rdl_context_options;

/* `options` may be NULL. An environment variable with a bad value is an error, here and in every
 * call that uses the default context. Free the result with rdl_context_free(). */
RDL_API rdl_status rdl_context_create(const rdl_context_options *options, rdl_context **context);

/* No call may be using `context`. NULL is ignored. */
RDL_API void rdl_context_free(rdl_context *context);

/* Takes effect for calls that start later. `count` is 1..RDL_MAX_THREADS. */
RDL_API rdl_status rdl_set_num_threads(rdl_context *context, int count);
RDL_API rdl_status rdl_get_num_threads(const rdl_context *context, int *count);

/* Returns whether to stop. */
typedef bool (*rdl_interrupt_check)(void *user);

/* Long calls that round, quantize, dequantize, multiply or run a graph then call `check` about ten
 * times a second, on their calling thread. If it returns true they fail with RDL_INTERRUPTED, and
 * their output holds anything; but a tensor that is rounded in place is rounded whole or not at
 * all. NULL removes the check. No call may be using `context`. */
RDL_API void rdl_set_interrupt_check(rdl_context *context, rdl_interrupt_check check, void *user);

/* The name of the backend that `context` runs on, a static string. */
RDL_API rdl_status rdl_get_backend(const rdl_context *context, const char **name);

/* The backends usable on this machine, best last; NULL past the end. */
RDL_API const char *rdl_backend_name(size_t index);

#endif
