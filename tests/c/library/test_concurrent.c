/* Every kind of call from several threads at once, for ThreadSanitizer to watch. The threads make
 * the process's first calls, and then share all that the headers say may be shared. */
#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "core/pool.h"
#include "packed.h"
#include "random_graph.h"

/* Enough for two tasks under a hook. */
enum { CALLERS = 3, ROWS = 128, WIDTH = 256, SIZE = ROWS * WIDTH, FEW = 16, SAMPLE = 8 * 16 * 16 };

typedef struct results {
    float rounded[SIZE], decoded[SIZE], product[FEW * ROWS], sums[FEW * FEW], weight[SIZE];
    float outputs[FEW * SAMPLE];
    rdl_difference difference;
    rdl_range range;
} results;

static const int64_t shape[] = {ROWS, WIDTH};
static float input[SIZE];
static const rdl_tensor x = {input, RDL_FLOAT32, 2, shape, NULL};
static results found[CALLERS], wanted;
static pthread_barrier_t barrier;
static rdl_context *shared;
static rdl_scheme *scaled, *blocks, *state, *narrow;
static rdl_quantized weights;
static rdl_graph *converted;

/* The library's pool, which as a hook gets smaller shares. */
static void run_in_pool(void *user, int count, rdl_task task, void *argument) {
    rdl_pool_run(user, count, task, argument);
}

static rdl_context *create_threaded(int threads) {
    return create_context((rdl_context_options){0, NULL, threads, run_in_pool, NULL});
}

static rdl_tensor like_x(float *values) {
    return (rdl_tensor){values, RDL_FLOAT32, 2, shape, NULL};
}

static void transform(rdl_context *context, results *r) {
    const rdl_tensor rounded = like_x(r->rounded), decoded = like_x(r->decoded);
    EXPECT_OK(rdl_round(context, scaled, &x, &rounded, NULL));
    EXPECT_OK(rdl_dequantize(context, &weights, &decoded));
    EXPECT_OK(rdl_dequantize_add(context, &weights, -1, 1, &rounded));
    r->difference.struct_size = sizeof r->difference;
    EXPECT_OK(rdl_compare(context, &x, &decoded, &r->difference));
    rdl_observer *observer = NULL;
    EXPECT_OK(rdl_observer_create(
        &(rdl_observer_options){sizeof(rdl_observer_options), .method = RDL_OBSERVE_PERCENTILE},
        &observer));
    EXPECT_OK(rdl_observer_observe(context, observer, &x));
    EXPECT_OK(rdl_observer_range(observer, false, &r->range));
    rdl_observer_free(observer);
}

static void multiply(rdl_context *context, results *r) {
    const rdl_tensor rows = {input, RDL_FLOAT32, 2, (int64_t[]){FEW, WIDTH}, NULL};
    const rdl_tensor columns = {input, RDL_FLOAT32, 2, (int64_t[]){WIDTH, FEW}, NULL};
    const rdl_tensor product = {r->product, RDL_FLOAT32, 2, (int64_t[]){FEW, ROWS}, NULL};
    const rdl_tensor sums = {r->sums, RDL_FLOAT32, 2, (int64_t[]){FEW, FEW}, NULL};
    EXPECT_OK(rdl_matmul(context, &(rdl_product){sizeof(rdl_product), &weights, &rows,
                                                 .activations = blocks, .out = &product}));
    const rdl_accumulation accumulation = {sizeof accumulation, .accumulator = narrow};
    EXPECT_OK(rdl_rounded_matmul(context, &accumulation, &rows, &columns, &sums, NULL));
}

static void step(rdl_context *context, results *r) {
    const rdl_tensor flat = {input, RDL_FLOAT32, 1, (int64_t[]){SIZE}, NULL};
    rdl_quantized momentum = allocate_packed(state, &flat, RDL_LAYOUT_NATIVE);
    EXPECT_OK(rdl_quantize(context, &flat, &momentum, NULL));
    memcpy(r->weight, input, sizeof input);
    const rdl_optimizer lars = {sizeof lars, RDL_UPDATE_LARS, 0.1, 0.9, .trust_coefficient = 0.1};
    const rdl_parameter parameter = {sizeof parameter, like_x(r->weight), x, &momentum, .step = 2};
    EXPECT_OK(rdl_optimizer_step(context, &lars, &parameter, 1, NULL));
    free_packed(&momentum);
}

static void run_graph(rdl_context *context, results *r) {
    rdl_runner *runner = NULL;
    EXPECT_OK(rdl_runner_create(context, converted, &runner));
    const rdl_run run = {sizeof run, FEW, (const float *[]){input},
                         .outputs = (float *[]){r->outputs}};
    EXPECT_OK(rdl_runner_run(runner, &run));
    rdl_runner_free(runner);
}

static void (*const works[])(rdl_context *, results *) = {transform, multiply, step, run_graph};

static void *call_first(void *unused) {
    pthread_barrier_wait(&barrier);
    int count;
    EXPECT_OK(rdl_get_num_threads(NULL, &count));
    EXPECT(rdl_cuda_device_count() >= 0);
    rdl_scheme_free(parse_scheme("nf4:scale_format=(udynamic8)"));
    EXPECT_INVALID(rdl_scheme_parse("e4m", &(rdl_scheme *){NULL}), "e4m");
    return unused;
}

/* The last caller has a context of its own. The others change the count of the one they share. */
static void *call_beside_others(void *own) {
    const size_t index = (size_t)((results *)own - found);
    rdl_context *context = index == CALLERS - 1 ? create_threaded(2) : shared;
    pthread_barrier_wait(&barrier);
    for (size_t i = 0; i < COUNT(works); i++) {
        EXPECT_OK(rdl_set_num_threads(context, 2 + (int)((index + i) % 3)));
        works[i](context, own);
    }
    if (context != shared) rdl_context_free(context);
    return NULL;
}

static void in_threads(void *(*body)(void *)) {
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++)
        EXPECT(pthread_create(&callers[i], NULL, body, &found[i]) == 0);
    for (int i = 0; i < CALLERS; i++)
        EXPECT(pthread_join(callers[i], NULL) == 0);
}

static rdl_graph *make_graph(void) {
    builder b = start_graph(1, false);
    const int32_t in =
        add_node(&b, (rdl_node){.op = RDL_OP_INPUT, .rank = 4, .shape = {1, 8, 16, 16}}, -1, -1);
    int32_t y =
        add_node(&b, (rdl_node){.op = RDL_OP_CONVOLUTION, .window = {1, 1}, .channels = 8}, in, -1);
    y = add_node(&b, (rdl_node){.op = RDL_OP_MAX_POOL, .window = {2, 2}, .pad_after = {1, 1}}, y,
                 -1);
    y = add_node(&b, (rdl_node){.op = RDL_OP_MULTIPLY}, y, in);
    add_node(&b, (rdl_node){.op = RDL_OP_OUTPUT}, y, -1);
    return finish_graph(&b);
}

int main(void) {
    EXPECT(pthread_barrier_init(&barrier, NULL, CALLERS) == 0);
    in_threads(call_first);

    fill_values(input, SIZE, 1);
    shared = create_threaded(1);
    scaled = parse_scheme("nf4:group=axis1,scale_format=(e4m3:group=tensor)");
    blocks = parse_scheme("q8_0");
    state = parse_scheme("e4m3:group=64,rounding=stochastic");
    narrow = parse_scheme("bf16");
    weights = allocate_packed(blocks, &x, RDL_LAYOUT_NATIVE);
    EXPECT_OK(rdl_quantize(shared, &x, &weights, NULL));
    converted = make_graph();
    for (size_t i = 0; i < COUNT(works); i++)
        works[i](shared, &wanted);

    in_threads(call_beside_others);
    for (int i = 0; i < CALLERS; i++)
        EXPECT(same_bytes(&found[i], &wanted, sizeof wanted));

    rdl_graph_free(converted);
    free_packed(&weights);
    rdl_scheme_free(scaled);
    rdl_scheme_free(blocks);
    rdl_scheme_free(state);
    rdl_scheme_free(narrow);
    rdl_context_free(shared);
    return EXIT_SUCCESS;
}
