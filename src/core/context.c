#include "core/context.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/cpu.h"
#include "core/float_env.h"
#include "core/pool.h"
#include "core/status.h"

struct rdl_context {
    rdl_backend backend;
    rdl_features features;
    atomic_int num_threads;
    rdl_parallel_for parallel_for;
    void *parallel_for_user;
    rdl_interrupt_check interrupt_check;
    void *interrupt_user;
};

/* Best last. */
static const char *const backend_names[] = {[RDL_BACKEND_SCALAR] = "scalar",
                                            [RDL_BACKEND_AVX2] = "avx2",
                                            [RDL_BACKEND_AVX512] = "avx512",
                                            [RDL_BACKEND_NEON] = "neon"};

enum { BACKEND_COUNT = sizeof backend_names / sizeof *backend_names };

const char *rdl_backend_name(size_t index) {
    for (int backend = 0; backend < BACKEND_COUNT; backend++) {
        if (!rdl_cpu_supports((rdl_backend)backend)) continue;
        if (index-- == 0) return backend_names[backend];
    }
    return NULL;
}

/* An empty variable counts as unset. */
static const char *environment(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static rdl_status choose_backend(const char *option, rdl_backend *chosen) {
    const char *name = option ? option : environment("ROUNDEL_BACKEND");
    char usable[64] = "";
    for (int backend = BACKEND_COUNT - 1; backend >= 0; backend--) {
        if (!rdl_cpu_supports((rdl_backend)backend)) continue;
        *chosen = (rdl_backend)backend;
        if (!name || strcmp(name, backend_names[backend]) == 0) return RDL_OK;
        const size_t used = strlen(usable);
        snprintf(usable + used, sizeof usable - used, "%s%s", used ? ", " : "",
                 backend_names[backend]);
    }
    if (!name) return RDL_OK;
    return RDL_INVALID("%s is %s, which is not a backend of this machine (%s)",
                       option ? "backend" : "ROUNDEL_BACKEND", rdl_quote(name, strlen(name)).text,
                       usable);
}

static rdl_status choose_features(rdl_backend backend, rdl_features *chosen) {
    const char *text = environment("ROUNDEL_DOT_PRODUCTS");
    if (text && strcmp(text, "0") != 0 && strcmp(text, "1") != 0) {
        return RDL_INVALID("ROUNDEL_DOT_PRODUCTS is %s; it must be 0 or 1",
                           rdl_quote(text, strlen(text)).text);
    }
    *chosen = !text || *text == '1' ? rdl_cpu_features(backend) : 0;
    return RDL_OK;
}

static rdl_status check_num_threads(int count) {
    if (count >= 1 && count <= RDL_MAX_THREADS) return RDL_OK;
    return RDL_INVALID("the number of threads is %d; it must be 1..%d", count, RDL_MAX_THREADS);
}

static rdl_status choose_num_threads(int option, int *count) {
    if (option != 0) {
        *count = option;
        return check_num_threads(option);
    }
    const char *text = environment("ROUNDEL_NUM_THREADS");
    if (!text) {
        *count = rdl_cpu_count();
        return RDL_OK;
    }
    char *end;
    const long value = strtol(text, &end, 10);
    if (*end != '\0' || value < 1 || value > RDL_MAX_THREADS) {
        return RDL_INVALID("ROUNDEL_NUM_THREADS is %s; it must be a whole number in 1..%d",
                           rdl_quote(text, strlen(text)).text, RDL_MAX_THREADS);
    }
    *count = (int)value;
    return RDL_OK;
}

static rdl_status initialize(rdl_context *context, const rdl_context_options *given) {
    rdl_context_options options;
    int num_threads = 0;
    rdl_status status = rdl_read_struct("rdl_context_options", given, &options, sizeof options);
    if (status == RDL_OK) status = choose_backend(options.backend, &context->backend);
    if (status == RDL_OK) status = choose_features(context->backend, &context->features);
    if (status == RDL_OK) status = choose_num_threads(options.num_threads, &num_threads);
    if (status != RDL_OK) return status;
    atomic_init(&context->num_threads, num_threads);
    context->parallel_for = options.parallel_for ? options.parallel_for : rdl_pool_run;
    context->parallel_for_user = options.parallel_for_user;
    return RDL_OK;
}

/* The environment is read once, so a bad value is remembered and reported to every user. */
static pthread_once_t default_once = PTHREAD_ONCE_INIT;
static rdl_context default_context;
static char default_error[256];

static void initialize_default(void) {
    if (initialize(&default_context, NULL) == RDL_OK) return;
    snprintf(default_error, sizeof default_error, "%s", rdl_last_error());
}

static rdl_status prepare_default(void) {
    pthread_once(&default_once, initialize_default);
    return default_error[0] ? RDL_INVALID("%s", default_error) : RDL_OK;
}

rdl_status rdl_context_create(const rdl_context_options *options, rdl_context **context) {
    if (!context) return RDL_INVALID("context must not be NULL");
    rdl_context *created = malloc(sizeof *created);
    if (!created) return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for a context");
    const rdl_status status = initialize(created, options);
    if (status != RDL_OK) {
        free(created);
        return status;
    }
    rdl_set_interrupt_check(created, NULL, NULL);
    *context = created;
    return RDL_OK;
}

void rdl_context_free(rdl_context *context) { free(context); }

rdl_status rdl_set_num_threads(rdl_context *context, int count) {
    rdl_status status = check_num_threads(count);
    if (status == RDL_OK && !context) status = prepare_default();
    if (status != RDL_OK) return status;
    atomic_store(context ? &context->num_threads : &default_context.num_threads, count);
    return RDL_OK;
}

void rdl_set_interrupt_check(rdl_context *context, rdl_interrupt_check check, void *user) {
    if (!context) context = &default_context;
    context->interrupt_check = check;
    context->interrupt_user = user;
}

void rdl_context_choose(rdl_context *context, rdl_backend backend, rdl_features features) {
    context->backend = backend;
    context->features = features & rdl_cpu_features(backend);
}

rdl_status rdl_executor_get(const rdl_context *context, rdl_executor *executor) {
    if (!context) {
        const rdl_status status = prepare_default();
        if (status != RDL_OK) return status;
        context = &default_context;
    }
    executor->backend = context->backend;
    executor->features = context->features;
    executor->num_threads = atomic_load_explicit(&context->num_threads, memory_order_relaxed);
    executor->parallel_for = context->parallel_for;
    executor->parallel_for_user = context->parallel_for_user;
    executor->interrupt_check = context->interrupt_check;
    executor->interrupt_user = context->interrupt_user;
    return RDL_OK;
}

rdl_status rdl_get_num_threads(const rdl_context *context, int *count) {
    if (!count) return RDL_INVALID("count must not be NULL");
    rdl_executor executor;
    const rdl_status status = rdl_executor_get(context, &executor);
    if (status == RDL_OK) *count = executor.num_threads;
    return status;
}

rdl_status rdl_get_backend(const rdl_context *context, const char **name) {
    if (!name) return RDL_INVALID("name must not be NULL");
    rdl_executor executor;
    const rdl_status status = rdl_executor_get(context, &executor);
    if (status == RDL_OK) *name = backend_names[executor.backend];
    return status;
}

typedef struct bound_task {
    rdl_task task;
    void *argument;
} bound_task;

/* The environment belongs to the thread, and a hook's threads may have any. */
static void run_in_default_float_env(void *argument, int index) {
    const bound_task *bound = argument;
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    bound->task(bound->argument, index);
    rdl_float_env_leave(&saved);
}

void rdl_executor_run(const rdl_executor *executor, int count, rdl_task task, void *argument) {
    bound_task bound = {task, argument};
    if (count == 1) {
        run_in_default_float_env(&bound, 0);
    } else if (count > 1) {
        executor->parallel_for(executor->parallel_for_user, count, run_in_default_float_env,
                               &bound);
    }
}
