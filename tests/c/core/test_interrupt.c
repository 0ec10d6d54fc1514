/* rdl_set_interrupt_check. A long call asks before its first piece of work, so none is timed. */
#include <pthread.h>

#include "packed.h"

enum { WIDTH = 1024, ROWS = 2048, N = ROWS * WIDTH };

static float values[N], rounded[N];
static pthread_t caller;
static int asked;

static bool stop_at(void *limit) {
    EXPECT(pthread_equal(pthread_self(), caller));
    return ++asked >= *(const int *)limit;
}

static rdl_tensor matrix(float *data, const int64_t *shape) {
    return (rdl_tensor){.data = data, .dtype = RDL_FLOAT32, .rank = 2, .shape = shape};
}

/* On the calling thread, which is then sure to have a share. */
static rdl_context *stopping(int *limit) {
    static int tasks;
    rdl_context *context = create_context((rdl_context_options){
        .num_threads = 3, .parallel_for = run_in_reverse, .parallel_for_user = &tasks});
    rdl_set_interrupt_check(context, stop_at, limit);
    return context;
}

static void check_search(rdl_context *context, const char *text) {
    set_case(text);
    rdl_scheme *scheme = parse_scheme(text);
    const rdl_tensor x = matrix(values, (const int64_t[]){ROWS, WIDTH});
    asked = 0;
    EXPECT_FAILS(rdl_round(context, scheme, &x, &x, NULL), RDL_INTERRUPTED, "interrupted");
    EXPECT(asked == 1);
    asked = 0;
    rdl_quantized packed = allocate_packed(scheme, &x, RDL_LAYOUT_NATIVE);
    EXPECT_FAILS(rdl_fit(context, &x, &packed, NULL), RDL_INTERRUPTED, "interrupted");
    EXPECT(is_packed_untouched(&packed));
    free_packed(&packed);
    EXPECT(asked == 1 && same_bytes(values, rounded, sizeof values));
    const rdl_tensor few = matrix(values, (const int64_t[]){1, WIDTH});
    const rdl_tensor out = matrix((float[WIDTH]){0}, few.shape);
    EXPECT_OK(rdl_round(context, scheme, &few, &out, NULL));
    EXPECT(asked == 1);
    rdl_scheme_free(scheme);
}

static void check_sums(rdl_context *context) {
    set_case("rounded sums");
    rdl_scheme *scheme = parse_scheme("fp16");
    const int64_t shape[] = {WIDTH, WIDTH};
    const rdl_tensor x = matrix(values, shape), out = matrix(rounded, shape);
    const rdl_accumulation sums = {.struct_size = sizeof sums, .accumulator = scheme};
    EXPECT_FAILS(rdl_rounded_matmul(context, &sums, &x, &x, &out, NULL), RDL_INTERRUPTED, "");
    rdl_scheme_free(scheme);
}

int main(void) {
    caller = pthread_self();
    fill_values(values, N, 1);
    fill_values(rounded, N, 1);
    rdl_context *context = stopping(&(int){1});
    check_search(context, "int4:group=32,scale=mse");
    check_search(context, "int4:group=tensor,scale=mse");
    check_search(context, "int4:group=16x16,scale=mse");
    check_sums(context);
    rdl_context_free(context);
    return 0;
}
