/* Options, the environment's overrides and the hook. */
#define _POSIX_C_SOURCE 200809L

#include <fenv.h>
#include <stdlib.h>

#include "core/context.h"
#include "support.h"

static int threads_of(const rdl_context *context) {
    int count = 0;
    EXPECT_OK(rdl_get_num_threads(context, &count));
    return count;
}

static const char *backend_of(const rdl_context *context) {
    const char *name = NULL;
    EXPECT_OK(rdl_get_backend(context, &name));
    return name;
}

static void test_good_environment(void) {
    setenv("ROUNDEL_BACKEND", "scalar", 1);
    setenv("ROUNDEL_NUM_THREADS", "7", 1);
    EXPECT(threads_of(NULL) == 7);
    EXPECT_TEXT(backend_of(NULL), "scalar");
    rdl_context *context = create_context((rdl_context_options){.num_threads = 3});
    EXPECT(threads_of(context) == 3);
    EXPECT_TEXT(backend_of(context), "scalar");
    rdl_context_free(context);
}

static void test_bad_environment(void) {
    static const char *const counts[] = {"0", "-1", "1025", "two", "2.5", "99999999999999999999"};
    rdl_context *context = NULL;
    for (size_t i = 0; i < COUNT(counts); i++) {
        setenv("ROUNDEL_NUM_THREADS", counts[i], 1);
        EXPECT_INVALID(rdl_context_create(NULL, &context), counts[i]);
    }
    setenv("ROUNDEL_BACKEND", "sse\n", 1);
    const char *name = NULL;
    EXPECT_INVALID(rdl_get_backend(NULL, &name), "ROUNDEL_BACKEND is 'sse\\x0a'");
    EXPECT_INVALID(rdl_set_num_threads(NULL, 0), "1..1024");
    EXPECT_INVALID(rdl_set_num_threads(NULL, 2), "ROUNDEL_BACKEND");
    EXPECT(!context && !name);
    rdl_context_free(create_context((rdl_context_options){.backend = "scalar", .num_threads = 1}));
}

static void test_backends(void) {
    EXPECT_TEXT(rdl_backend_name(0), "scalar");
    size_t count = 0;
    for (; rdl_backend_name(count); count++) {
        const char *name = rdl_backend_name(count);
        rdl_context *context = create_context((rdl_context_options){.backend = name});
        EXPECT_TEXT(backend_of(context), name);
        rdl_context_free(context);
    }
    EXPECT_TEXT(backend_of(NULL), rdl_backend_name(count - 1));

    rdl_context *context = NULL;
    rdl_context_options options = {.struct_size = sizeof options, .backend = "neon"};
#ifdef RDL_HAVE_NEON
    options.backend = "avx2";
#endif
    EXPECT_INVALID(rdl_context_create(&options, &context), "not a backend of this machine");
#ifdef RDL_HAVE_AVX2
    EXPECT(count == 1U + !!__builtin_cpu_supports("avx2") + !!__builtin_cpu_supports("avx512bw"));
#endif
}

static void test_thread_counts(void) {
    const int initial = threads_of(NULL);
    EXPECT(initial >= 1);
    rdl_context *context = create_context((rdl_context_options){0});
    EXPECT_OK(rdl_set_num_threads(context, RDL_MAX_THREADS));
    EXPECT_INVALID(rdl_set_num_threads(context, RDL_MAX_THREADS + 1), "1025");
    EXPECT(threads_of(context) == RDL_MAX_THREADS && threads_of(NULL) == initial);
    EXPECT_OK(rdl_set_num_threads(NULL, 5));
    EXPECT(threads_of(NULL) == 5);
    rdl_context_free(context);

    const rdl_context_options options = {.struct_size = sizeof options, .num_threads = -1};
    EXPECT_INVALID(rdl_context_create(&options, &context), "-1");
    EXPECT_INVALID(rdl_context_create(NULL, NULL), "NULL");
    EXPECT_INVALID(rdl_get_num_threads(NULL, NULL), "NULL");
    EXPECT_INVALID(rdl_get_backend(NULL, NULL), "NULL");
    rdl_context_free(NULL);
}

static void test_struct_growth(void) {
    rdl_context *context = NULL;
    const rdl_context_options older = {offsetof(rdl_context_options, num_threads), "scalar", -1,
                                       NULL, NULL};
    EXPECT_OK(rdl_context_create(&older, &context));
    EXPECT_TEXT(backend_of(context), "scalar");
    rdl_context_free(context);

    struct {
        rdl_context_options options;
        size_t later;
    } newer = {.options = {.struct_size = sizeof newer, .num_threads = 3}};
    EXPECT_OK(rdl_context_create(&newer.options, &context));
    EXPECT(threads_of(context) == 3);
    rdl_context_free(context);
    newer.later = 1;
    EXPECT_INVALID(rdl_context_create(&newer.options, &context), "does not know");

    const size_t impossible[] = {0, 3, SIZE_MAX - 7};
    for (size_t i = 0; i < COUNT(impossible); i++) {
        newer.options.struct_size = impossible[i];
        EXPECT_INVALID(rdl_context_create(&newer.options, &context), "struct_size");
    }
}

static void record_order(void *argument, int index) {
    int *order = argument;
    EXPECT(has_float_controls(FE_TONEAREST, false));
    *order = *order * 10 + index + 1;
}

static void test_hook(void) {
    int tasks = 0;
    rdl_context *context = create_context(
        (rdl_context_options){.parallel_for = run_in_reverse, .parallel_for_user = &tasks});
    rdl_executor executor;
    EXPECT_OK(rdl_executor_get(context, &executor));
    set_float_controls(FE_UPWARD, true);
    int order = 0;
    rdl_executor_run(&executor, 0, record_order, &order);
    rdl_executor_run(&executor, 1, record_order, &order);
    EXPECT(order == 1 && tasks == 0);
    rdl_executor_run(&executor, 3, record_order, &order);
    EXPECT(order == 1321 && tasks == 3);
    EXPECT(has_float_controls(FE_UPWARD, true));
    set_float_controls(FE_TONEAREST, false);
    rdl_context_free(context);
}

int main(void) {
    setenv("ROUNDEL_BACKEND", "", 1);
    unsetenv("ROUNDEL_NUM_THREADS");
    /* The default context reads the environment once in a process. */
    run_in_child(test_good_environment);
    run_in_child(test_bad_environment);
    EXPECT_TEXT(rdl_version(), RDL_VERSION);
    test_backends();
    test_thread_counts();
    test_struct_growth();
    test_hook();
    return EXIT_SUCCESS;
}
