/* Runs of converted graphs against the plain reference: the codes of every node, on every backend.
 * An argument gives the number of random graphs. */
#define _POSIX_C_SOURCE 200809L

#include <fenv.h>
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fenced.h"
#include "kernels/matmul/matmul.h"
#include "random_graph.h"

/* The linker sends the library's allocations through these. */
static atomic_long allocations;
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#define COUNTED(name, parameters, arguments)                                                       \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters {                                                               \
        allocations++;                                                                             \
        return __real_##name arguments;                                                            \
    }
/* clang-format off */
COUNTED(malloc, (size_t size), (size))
COUNTED(calloc, (size_t count, size_t size), (count, size))
COUNTED(realloc, (void *old, size_t size), (old, size))
COUNTED(aligned_alloc, (size_t alignment, size_t size), (alignment, size))
/* clang-format on */
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* A batch repeats a few samples, which spares the reference most of the work. */
enum { MOST_NODES = 256, DISTINCT = 7 };

static struct machine {
    rdl_context *context;
    char name[48];
} machines[16];
static size_t machine_count;
static int tasks;
static int64_t seen[UINT8_MAX + 1], residuals, all_codes, clamped_codes;

/* A graph, with what the reference makes of each distinct sample. */
typedef struct trial {
    rdl_node nodes[MOST_NODES];
    int32_t count;
    int64_t batch;
    uint8_t *wanted[MOST_NODES]; /* Codes as bytes, or an output's floats. */
    void *arrays[MOST_NODES], *codes[MOST_NODES];
    const float *inputs[MOST_NODES];
    float *outputs[MOST_NODES];
} trial;

static size_t bytes_of(const rdl_node *node) {
    const bool floats = node->op == RDL_OP_INPUT || node->op == RDL_OP_OUTPUT;
    return (size_t)sample_size(node) * (floats ? sizeof(float) : 1);
}

static void draw_input(builder *b, trial *t, int32_t index) {
    static const float special[] = {INFINITY, -INFINITY, 1e30F, -0.0F, 1e-40F, 1, -1, 0.5F};
    float *values = t->arrays[index];
    const int64_t size = sample_size(&t->nodes[index]);
    for (int64_t i = 0; i < t->batch * size; i++) {
        values[i] = i >= DISTINCT * size ? values[i - DISTINCT * size]
                    : draw(b, 0, 99)     ? draw_real(b, -2, 2)
                                         : special[draw(b, 0, COUNT(special) - 1)];
    }
}

static void work_out(trial *t, int64_t sample, int16_t *const *codes) {
    for (int32_t i = 0; i < t->count; i++) {
        const rdl_node *node = &t->nodes[i];
        if (node->op == RDL_OP_INPUT || node->op == RDL_OP_DEQUANTIZE) continue;
        const int64_t size = sample_size(node), first = sample * size;
        if (node->op == RDL_OP_OUTPUT) {
            const int32_t source = t->nodes[node->inputs[0]].inputs[0];
            const rdl_grid grid = t->nodes[source].grid;
            float *wanted = (float *)(void *)t->wanted[i] + first;
            for (int64_t k = 0; k < size; k++)
                wanted[k] = (float)(codes[source][k] - grid.zero_point) * grid.scale;
            continue;
        }
        const float *floats = t->arrays[node->inputs[0]];
        reference_codes(t->nodes, i, node->op == RDL_OP_QUANTIZE ? floats + first : NULL, codes);
        for (int64_t k = 0; k < size; k++) {
            t->wanted[i][first + k] = (uint8_t)codes[i][k];
            clamped_codes += codes[i][k] == node->low || codes[i][k] == node->high;
        }
        all_codes += size;
    }
}

static void set_up(builder *b, const rdl_graph *graph, trial *t) {
    static int16_t *codes[MOST_NODES];
    EXPECT_OK(rdl_graph_node_count(graph, &t->count));
    EXPECT(t->count <= MOST_NODES);
    for (int32_t i = 0, inputs = 0, outputs = 0; i < t->count; i++) {
        const rdl_node node = t->nodes[i] = node_of(graph, i);
        const size_t size = (size_t)t->batch * bytes_of(&node);
        const bool port = node.op == RDL_OP_INPUT || node.op == RDL_OP_OUTPUT;
        seen[node.op]++;
        residuals += node.op <= RDL_OP_LINEAR && node.input_count == 2;
        codes[i] = calloc((size_t)sample_size(&node), sizeof **codes);
        t->wanted[i] = calloc(DISTINCT, bytes_of(&node));
        t->arrays[i] = port ? allocate_fenced(size, 0) : malloc(size + 1);
        EXPECT(codes[i] && t->wanted[i] && t->arrays[i]);
        t->codes[i] = port ? NULL : t->arrays[i];
        if (node.op == RDL_OP_OUTPUT) t->outputs[outputs++] = t->arrays[i];
        if (node.op == RDL_OP_INPUT) t->inputs[inputs++] = t->arrays[i];
        if (node.op == RDL_OP_INPUT) draw_input(b, t, i);
    }
    for (int64_t sample = 0; sample < t->batch && sample < DISTINCT; sample++)
        work_out(t, sample, codes);
    for (int32_t i = 0; i < t->count; i++)
        free(codes[i]);
}

static void compare(const trial *t, bool with_codes) {
    for (int32_t i = 0; i < t->count; i++) {
        const rdl_node *node = &t->nodes[i];
        if (node->op == RDL_OP_INPUT || node->op == RDL_OP_DEQUANTIZE) continue;
        if (!with_codes && node->op != RDL_OP_OUTPUT) continue;
        const size_t size = bytes_of(node);
        for (size_t sample = 0; sample < (size_t)t->batch; sample++) {
            uint8_t *found = (uint8_t *)t->arrays[i] + sample * size;
            const uint8_t *wanted = t->wanted[i] + sample % DISTINCT * size;
            if (same_bytes(found, wanted, size)) continue;
            size_t k = 0;
            while (found[k] == wanted[k])
                k++;
            printf("node %d (%s), sample %zu: byte %zu of %zu is %d, not %d\n", i,
                   rdl_operator_name(node->op), sample, k, size, found[k], wanted[k]);
            fail_at(__FILE__, __LINE__, "the run equals the reference");
        }
        memset(t->arrays[i], UNTOUCHED, size * (size_t)t->batch);
    }
}

static void check(builder *b, int32_t last, int64_t batch, const char *kind, int number) {
    static trial t;
    static char name[128];
    snprintf(name, sizeof name, "%s %d", kind, number);
    set_case(name);
    add_node(b, (rdl_node){.op = RDL_OP_OUTPUT}, last, -1);
    rdl_graph *graph = finish_graph(b);
    t.batch = batch;
    set_up(b, graph, &t);
    for (size_t m = 0; m < machine_count; m++) {
        const int threads = (int)draw(b, 1, 5);
        snprintf(name, sizeof name, "%s %d on %.47s, %d threads", kind, number, machines[m].name,
                 threads);
        EXPECT_OK(rdl_set_num_threads(machines[m].context, threads));
        rdl_runner *runner;
        EXPECT_OK(rdl_runner_create(machines[m].context, graph, &runner));
        rdl_run run = {sizeof run, batch, t.inputs, t.outputs, .codes = t.codes};
        const long before = allocations;
        EXPECT_OK(rdl_runner_run(runner, &run));
        compare(&t, true);
        if (m + 1 == machine_count) { /* Again, on what the first run left in memory. */
            run.codes = NULL;
            set_float_controls(FE_DOWNWARD, true);
            EXPECT_OK(rdl_runner_run(runner, &run));
            EXPECT(has_float_controls(FE_DOWNWARD, true));
            set_float_controls(FE_TONEAREST, false);
            compare(&t, false);
        }
        EXPECT(before > 0 && allocations == before);
        rdl_runner_free(runner);
    }
    for (int32_t i = 0; i < t.count; i++) {
        free(t.wanted[i]);
        free(t.codes[i]);
    }
    free_fenced();
    rdl_graph_free(graph);
}

static int32_t add_input(builder *b, int64_t channels, int64_t height, int64_t width) {
    const int rank = 2 + (height > 0) + (width > 0);
    const rdl_node node = {.op = RDL_OP_INPUT, .rank = rank, .shape = {1, channels, height, width}};
    return add_node(b, node, -1, -1);
}

static void test_random_graph(int number) {
    builder b = start_graph((uint64_t)number, number % 2);
    const int64_t channels = draw(&b, 1, draw(&b, 0, 1) ? 6 : 36), height = draw(&b, 1, 9);
    int32_t x = add_input(&b, channels, height, draw(&b, 0, 3) ? draw(&b, 1, 9) : 0);
    for (int64_t left = draw(&b, 1, 8); left > 0; left--) {
        if (draw(&b, 0, 7) == 0) add_node(&b, (rdl_node){.op = RDL_OP_OUTPUT}, x, -1);
        x = add_random(&b, x);
    }
    const int64_t batch = number % 5 == 0 ? draw(&b, 55, 130) : draw(&b, 0, 4);
    check(&b, x, batch, "random graph", number);
}

/* Sizes at which blocks, panels and the shares of threads end. A window of 0 is a linear node. */
static void test_large_layers(void) {
    static const struct {
        int64_t inputs, height, width, channels, groups, window, stride, dilation, pad, batch;
    } cases[] = {
        {3, 33, 35, 17, 1, 7, 2, 1, 3, 2},
        {231, 4, 3, 67, 1, 3, 1, 1, 1, 1},
        {2051, 3, 2, 333, 1, 1, 1, 1, 0, 1},
        {470, 5, 4, 6, 2, 3, 2, 2, 2, 9},
        {37, 23, 21, 37, 37, 3, 1, 1, 1, 2},
        {64, 19, 30, 64, 64, 5, 2, 1, 2, 2},
        {19, 17, 16, 57, 19, 3, 1, 1, 1, 3},
        {40, 27, 25, 33, 1, 1, 1, 1, 0, 2},
        {40, 27, 25, 65, 1, 1, 2, 1, 1, 2},
        {5, 1500, 0, 9, 1, 9, 1, 3, 30, 5},
        {1, 2500, 0, 3, 1, 2300, 7, 1, 2, 2},
        {512, 6, 6, 520, 2, 1, 1, 1, 0, 1},
        {4099, 0, 0, 531, 0, 0, 0, 0, 0, 1},
        {130, 0, 0, 259, 0, 0, 0, 0, 0, 125},
        {9, 11, 70, 129, 0, 0, 0, 0, 0, 3},
        {7, 1, 1, 7, 7, 3, 1, 1, 9, 61},
        {48, 29, 31, 48, 48, 3, 2, 1, 1, 3},
        {600, 5, 30, 600, 600, 3, 1, 1, 0, 1},
        {9, 2, 3, 9, 9, 2, 1 << 30, 1 << 30, 1 << 30, 2},
        {9, 2, 3, 5, 1, 2, 1 << 30, 1 << 30, 1 << 30, 2},
    };
    for (int i = 0; i < (int)COUNT(cases); i++) {
        builder b = start_graph((uint64_t)i, i % 2);
        const int32_t x = add_input(&b, cases[i].inputs, cases[i].height, cases[i].width);
        rdl_node node = {.op = cases[i].window ? RDL_OP_CONVOLUTION : RDL_OP_LINEAR,
                         .channels = cases[i].channels,
                         .groups = cases[i].groups};
        for (int a = 0; a < (cases[i].width ? 2 : 1); a++) {
            node.window[a] = cases[i].window;
            node.stride[a] = cases[i].stride;
            node.dilation[a] = cases[i].dilation;
            node.pad_before[a] = node.pad_after[a] = cases[i].pad;
        }
        const int32_t y = add_node(&b, node, x, -1);
        const int32_t sum =
            add_node(&b, (rdl_node){.op = RDL_OP_ADD}, add_node(&b, node, x, -1), y);
        check(&b, add_node(&b, (rdl_node){.op = RDL_OP_RELU}, sum, -1), cases[i].batch, "layer", i);
    }
}

/* Weights of the largest size and one sign, by inputs that are mostly near the zero point. So some
 * of their products fit in 16 bits, and others do not. */
static void test_extreme_weights(int number) {
    builder b = start_graph((uint64_t)number + 2000000, false);
    const int64_t groups = draw(&b, 1, 3), inputs = draw(&b, 1, 70), window = draw(&b, 1, 3);
    const int64_t channels = groups * draw(&b, 1, 40), depth = inputs * window * window;
    float *weights = malloc((size_t)(channels * (depth + 1)) * sizeof *weights);
    EXPECT(weights != NULL);
    float *scales = weights + channels * depth;
    for (int64_t c = 0; c < channels; c++) {
        scales[c] = 1 / (127 * (float)depth);
        for (int64_t i = 0; i < depth; i++)
            weights[c * depth + i] = c % 2 ? -1e6F : 1e6F;
    }
    const int32_t zero = (int32_t[]){0, 128, 20, 200}[number % 4];
    const rdl_grid grid = {2 / draw_real(&b, 30, 200), zero, 0, 255};
    const int32_t x = add_node(&b, (rdl_node){.op = RDL_OP_FAKE_QUANTIZE, .grid = grid},
                               add_input(&b, groups * inputs, draw(&b, 3, 6), 5), -1);
    const int64_t pad = draw(&b, 0, 1);
    const rdl_node node = {.op = RDL_OP_CONVOLUTION,
                           .window = {window, window},
                           .pad_before = {pad, pad},
                           .channels = channels,
                           .groups = groups,
                           .weights = weights,
                           .weight_scales = scales};
    check(&b, add_node(&b, node, x, -1), draw(&b, 1, 3), "extreme weights", number);
    free(weights);
}

/* Tensors large enough that every step is shared between threads. */
static void test_large_tensors(int number) {
    builder b = start_graph((uint64_t)number + 1000000, number % 2);
    const int32_t x = add_input(&b, 7, 61, 59);
    check(&b, add_random(&b, add_random(&b, x)), 3, "large graph", number);
}

/* A linear node whose inputs are all `x` and weights all `w` is right to half an output step. */
static void test_known_sum(int64_t depth, float x, float w, float bias) {
    float *weights = malloc(2 * (size_t)depth * sizeof *weights), *input = weights + depth;
    uint8_t *codes = malloc((size_t)depth);
    EXPECT(weights && codes);
    for (int64_t i = 0; i < depth; i++) {
        weights[i] = w;
        input[i] = x;
    }
    builder b = start_graph(0, false);
    const rdl_node in = {.op = RDL_OP_INPUT, .rank = 2, .shape = {1, depth}, .non_negative = true};
    const rdl_node linear = {.op = RDL_OP_LINEAR, .channels = 1, .weights = weights, .bias = &bias};
    const int32_t y = add_node(&b, linear, add_node(&b, in, -1, -1), -1);
    add_node(&b, (rdl_node){.op = RDL_OP_OUTPUT}, y, -1);
    const float exact = (float)depth * x * w + bias, step = fabsf(exact) / 50;
    const rdl_range ranges[] = {{0, 127.5F}, {-127 * step, 127 * step}, {NAN, NAN}};
    rdl_graph *prepared, *graph;
    EXPECT_OK(rdl_graph_prepare(b.graph, NULL, &prepared));
    EXPECT_OK(rdl_graph_convert(prepared, ranges, &graph));
    for (size_t m = 0; m < machine_count; m++) {
        set_case(machines[m].name);
        rdl_runner *runner;
        float out;
        EXPECT_OK(rdl_runner_create(machines[m].context, graph, &runner));
        const rdl_run run = {sizeof run, 1, (const float *[]){input}, (float *[]){&out},
                             .codes = (void *[8]){[1] = codes}};
        EXPECT_OK(rdl_runner_run(runner, &run));
        EXPECT(codes[0] == 2 * x && fabsf(out - exact) <= step / 2);
        rdl_runner_free(runner);
    }
    rdl_graph_free(graph);
    rdl_graph_free(prepared);
    rdl_graph_free(b.graph);
    free(weights);
    free(codes);
}

/* A quotient is not a product with the reciprocal, and a zero point is added after the rounding. */
static void test_quantize(rdl_grid grid, float value, int code) {
    builder b = start_graph(0, false);
    const rdl_node node = {.op = RDL_OP_FAKE_QUANTIZE, .grid = grid};
    add_node(&b, (rdl_node){.op = RDL_OP_OUTPUT}, add_node(&b, node, add_input(&b, 1, 0, 0), -1),
             -1);
    rdl_graph *graph = finish_graph(&b);
    for (size_t m = 0; m < machine_count; m++) {
        rdl_runner *runner;
        float out;
        EXPECT_OK(rdl_runner_create(machines[m].context, graph, &runner));
        const rdl_run run = {sizeof run, 1, (const float *[]){&value},
                             .outputs = (float *[]){&out}};
        EXPECT_OK(rdl_runner_run(runner, &run));
        EXPECT(out == (float)(code - grid.zero_point) * grid.scale);
        rdl_runner_free(runner);
    }
    rdl_graph_free(graph);
}

static void test_refusals(void) {
    set_case("refusals");
    builder b = start_graph(0, false);
    add_node(&b, (rdl_node){.op = RDL_OP_OUTPUT}, add_input(&b, 3, 0, 0), -1);
    rdl_runner *runner;
    EXPECT_INVALID(rdl_runner_create(NULL, b.graph, &runner), "rdl_graph_convert");
    rdl_graph *graph = finish_graph(&b);
    EXPECT_OK(rdl_runner_create(NULL, graph, &runner));
    rdl_graph_free(graph);
    float in[6] = {1, 1, 1, 1, 1, NAN}, out[6] = {0};
    double seconds[4] = {-1, -1, -1, -1};
    rdl_run run = {sizeof run, 2, (const float *[]){in}, (float *[]){out}, .seconds = seconds};
    EXPECT_FAILS(rdl_runner_run(runner, &run), RDL_UNREPRESENTABLE, "1, 2");
    EXPECT(out[0] == 0);
    run.batch = 1;
    EXPECT_OK(rdl_runner_run(runner, &run));
    EXPECT(out[0] > 0 && seconds[0] == 0 && seconds[1] >= 0 && seconds[3] >= 0);
    run.batch = -1;
    EXPECT_INVALID(rdl_runner_run(runner, &run), "negative");
    run.batch = INT64_MAX;
    EXPECT_INVALID(rdl_runner_run(runner, &run), "batch");
    run = (rdl_run){sizeof run, 1, .inputs = run.inputs};
    EXPECT_INVALID(rdl_runner_run(runner, &run), "output 0");
    rdl_runner_free(runner);
}

/* Tasks run backwards, so that one which writes past its share is found out. */
static void add_machines(void) {
    for (size_t i = 0; rdl_kernel_set_at(i); i++) {
        struct machine *machine = &machines[machine_count++];
        machine->context =
            create_context_for(i, (rdl_context_options){0, NULL, 1, run_in_reverse, &tasks});
        snprintf(machine->name, sizeof machine->name, "%s", rdl_kernel_set_at(i)->name);
    }
}

int main(int argc, char **argv) {
    const int graphs = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 400;
    add_machines();
    machines[machine_count++] =
        (struct machine){create_context((rdl_context_options){0}), "a pool"};
    test_refusals();
    test_known_sum(2, 127.5F, 1, 0);         /* 2 * 255 * 127 overflows 16 bits... */
    test_known_sum(66000, 127.5F, -1, 0);    /* ...this all but fills 32... */
    test_known_sum(133145, 127.5F, 1, 0);    /* ...and this would overflow them, */
    test_known_sum(2, 0, 127 * 0x1p-30F, 5); /* as would this bias. */
    test_quantize((rdl_grid){7, 0, -127, 127}, 45.5F, 6);
    test_quantize((rdl_grid){1, 1, 0, 255}, 0.5F, 1);
    test_quantize((rdl_grid){1, 133, 0, 255}, INFINITY, 255);
    for (int i = 0; i < graphs; i++)
        test_random_graph(i);
    for (int i = 0; i < graphs / 20; i++)
        test_large_tensors(i);
    test_large_layers();
    for (int i = 0; i < graphs / 20; i++)
        test_extreme_weights(i);

    set_case("what the graphs covered");
    for (rdl_operator op = 0; rdl_operator_name(op); op++) {
        const bool folded =
            op == RDL_OP_BATCH_NORM || op == RDL_OP_BIAS || op == RDL_OP_FAKE_QUANTIZE;
        EXPECT(folded ? seen[op] == 0 : seen[op] >= 10);
    }
    EXPECT(residuals >= 30 && tasks > 0 && clamped_codes < all_codes / 4);
    for (size_t m = 0; m < machine_count; m++)
        rdl_context_free(machines[m].context);
    return EXIT_SUCCESS;
}
