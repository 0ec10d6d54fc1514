/* A call, with the task that it runs itself, stays within the stack that the headers promise. */
#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "packed.h"
#include "random_graph.h"

enum { PROMISED = 128 << 10, ROOM = 1 << 20 };
enum { ROWS = 70, COLUMNS = 99, SIZE = ROWS * COLUMNS };

static _Alignas(4096) unsigned char stack[ROOM];
static float values[SIZE], unpacked[SIZE];
static uintptr_t stack_top;

static void call_everything(const char *text) {
    static const int64_t shape[] = {ROWS, COLUMNS}, strides[] = {4, INT64_C(4) * ROWS};
    const rdl_tensor x = {values, RDL_FLOAT32, 2, shape, strides};
    rdl_scheme *scheme = parse_scheme(text);
    rdl_quantized packed = allocate_packed(scheme, &x, RDL_LAYOUT_NATIVE);
    EXPECT_OK(rdl_round(NULL, scheme, &x, &x, NULL));
    if (!strstr(text, "stochastic")) EXPECT_OK(rdl_fit(NULL, &x, &packed, NULL));
    EXPECT_OK(rdl_quantize(NULL, &x, &packed, NULL));
    EXPECT_OK(rdl_dequantize(NULL, &packed, &x));
    EXPECT_OK(rdl_dequantize_add(NULL, &packed, 1, 0, &x));
    EXPECT_OK(rdl_unpack(NULL, &packed, RDL_PART_SCALES, unpacked, sizeof unpacked / 3));
    EXPECT_OK(rdl_pack(NULL, &packed, RDL_PART_SCALES, unpacked, sizeof unpacked / 3));
    free_packed(&packed);
    rdl_scheme_free(scheme);
}

/* Large enough to be rounded in the order of memory. */
static void round_transposed(const char *text) {
    enum { SIDE = 512 };
    static float large[SIDE * SIDE];
    static const int64_t shape[] = {SIDE, SIDE}, strides[] = {4, INT64_C(4) * SIDE};
    const rdl_tensor x = {large, RDL_FLOAT32, 2, shape, strides};
    rdl_scheme *scheme = parse_scheme(text);
    EXPECT_OK(rdl_round(NULL, scheme, &x, &x, NULL));
    rdl_scheme_free(scheme);
}

static void step_optimizer(void) {
    static const int64_t shape[] = {ROWS, COLUMNS}, strides[] = {4, INT64_C(4) * ROWS};
    static const int64_t flat[] = {SIZE};
    static float zeros[SIZE];
    const rdl_tensor nothing = {zeros, RDL_FLOAT32, 1, flat, NULL};
    rdl_scheme *scheme = parse_scheme("uint3:group=8,rounding=stochastic");
    rdl_quantized states[2];
    for (size_t i = 0; i < COUNT(states); i++) {
        states[i] = allocate_packed(scheme, &nothing, RDL_LAYOUT_NATIVE);
        EXPECT_OK(rdl_quantize(NULL, &nothing, &states[i], NULL));
    }
    const rdl_optimizer lamb = {
        .struct_size = sizeof lamb, .rule = RDL_UPDATE_LAMB, .stochastic_weights = true};
    const rdl_parameter parameter = {.struct_size = sizeof parameter,
                                     .weight = {unpacked, RDL_BFLOAT16, 2, shape, strides},
                                     .gradient = {values, RDL_FLOAT32, 2, shape, strides},
                                     .momentum = &states[0],
                                     .second_moment = &states[1],
                                     .step = 1};
    EXPECT_OK(rdl_optimizer_step(NULL, &lamb, &parameter, 1, NULL));
    free_packed(&states[0]);
    free_packed(&states[1]);
    rdl_scheme_free(scheme);
}

static void multiply(const char *weight_text, const char *activation_text, int64_t rows) {
    static const int64_t shape[] = {ROWS, COLUMNS}, strides[] = {4, INT64_C(4) * ROWS};
    static const int64_t picked[ROWS];
    const int64_t x_shape[] = {rows, COLUMNS}, out_shape[] = {rows, ROWS};
    const rdl_tensor w = {values, RDL_FLOAT32, 2, shape, strides};
    const rdl_tensor x = {values, RDL_FLOAT32, 2, x_shape, strides};
    const rdl_tensor out = {unpacked, RDL_BFLOAT16, 2, out_shape, strides};
    rdl_scheme *scheme = parse_scheme(weight_text), *activations = parse_scheme(activation_text);
    rdl_quantized packed = allocate_packed(scheme, &w, RDL_LAYOUT_NATIVE);
    EXPECT_OK(rdl_quantize(NULL, &w, &packed, NULL));
    rdl_product product = {sizeof product, &packed, &x, .out = &out};
    EXPECT_OK(rdl_matmul(NULL, &product));
    product.activations = activations;
    EXPECT_OK(rdl_matmul(NULL, &product));
    EXPECT_OK(rdl_dequantize_rows(NULL, &packed, picked,
                                  &(rdl_tensor){unpacked, RDL_FLOAT32, 2, x_shape, strides}));
    free_packed(&packed);
    rdl_scheme_free(activations);
    rdl_scheme_free(scheme);
}

static void observe(rdl_observer_method method) {
    static const int64_t shape[] = {ROWS, COLUMNS}, strides[] = {4, INT64_C(4) * ROWS};
    const rdl_observer_options options = {sizeof options, .method = method};
    rdl_observer *observer;
    rdl_range range;
    EXPECT_OK(rdl_observer_create(&options, &observer));
    fill_values(unpacked, SIZE, 2);
    EXPECT_OK(rdl_observer_observe(NULL, observer,
                                   &(rdl_tensor){unpacked, RDL_FLOAT32, 2, shape, strides}));
    EXPECT_OK(rdl_observer_range(observer, false, &range));
    rdl_observer_free(observer);
}

static void run_graph(uint64_t seed) {
    enum { PORTS = 16, MOST_VALUES = 1 << 16 };
    static float zeros[MOST_VALUES], out[MOST_VALUES];
    builder b = start_graph(seed, true);
    const rdl_node input = {.op = RDL_OP_INPUT, .rank = 4, .shape = {1, 6, 5, 4}};
    int32_t x = add_node(&b, input, -1, -1);
    for (int i = 0; i < 6; i++)
        x = add_random(&b, x);
    const rdl_node last = node_of(b.graph, x);
    EXPECT(sample_size(&last) <= MOST_VALUES);
    add_node(&b, (rdl_node){.op = RDL_OP_OUTPUT}, x, -1);
    rdl_graph *graph = finish_graph(&b);
    rdl_runner *runner;
    EXPECT_OK(rdl_runner_create(NULL, graph, &runner));
    const float *inputs[PORTS];
    for (int i = 0; i < PORTS; i++)
        inputs[i] = zeros;
    const rdl_run run = {sizeof run, 1, inputs, .outputs = (float *[]){out}};
    EXPECT_OK(rdl_runner_run(runner, &run));
    rdl_runner_free(runner);
    rdl_graph_free(graph);
}

static void *call_on_painted_stack(void *unused) {
    stack_top = (uintptr_t)__builtin_frame_address(0);
    call_everything("uint3:group=3,rounding=stochastic");
    call_everything("uint3:group=3,rounding=stochastic,scale_format=(e3m2:group=5)");
    call_everything("int3:group=3,scale=mse,scale_format=(e3m2:group=5)");
    call_everything("uint3:group=3,scale=range,scale_format=(e3m2:group=5)");
    round_transposed("uint3:group=32,rounding=stochastic");
    step_optimizer();
    observe(RDL_OBSERVE_KL);
    for (uint64_t seed = 0; seed < 30; seed++)
        run_graph(seed);
    for (int64_t rows = 1; rows <= ROWS; rows += ROWS - 1) {
        multiply("uint3:group=3,scale_format=(e3m2:group=5)", "int3:group=48", rows);
        multiply("uint3:group=32", "uint3:group=3,scale_format=(e4m3:group=5)", rows);
        multiply("uint3:group=32", "int8:group=32", rows);
        multiply("int4:group=row", "int3:group=32,scale=mse", rows);
        multiply("uint3:group=32", "int8:scale=mse", rows);
    }
    return unused;
}

int main(void) {
#ifdef RDL_SANITIZED
    puts("skipped: a sanitizer changes the size and place of stack frames");
    return EXIT_SKIPPED;
#endif
    fill_values(values, SIZE, 1);
    memset(stack, UNTOUCHED, sizeof stack);
    pthread_attr_t attributes;
    pthread_t thread;
    EXPECT(pthread_attr_init(&attributes) == 0);
    EXPECT(pthread_attr_setstack(&attributes, stack, sizeof stack) == 0);
    EXPECT(pthread_create(&thread, &attributes, call_on_painted_stack, NULL) == 0);
    EXPECT(pthread_join(thread, NULL) == 0);
    pthread_attr_destroy(&attributes);

    size_t untouched = 0;
    while (stack[untouched] == UNTOUCHED)
        untouched++;
    const size_t used = stack_top - (uintptr_t)&stack[untouched];
    printf("%zu bytes of stack\n", used);
    EXPECT(used <= PROMISED);
    return EXIT_SUCCESS;
}
