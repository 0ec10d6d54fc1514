/* A device's first work: a few schemes that between them divide, keep subnormals, round twice
 * nowhere, draw random bits, and use shared memory, atomics and doubles. */
#include <stdlib.h>
#include <string.h>

#include "core/float_env.h"
#include "core/status.h"
#include "cuda/step.h"
#include "cuda/transform.h"

enum { ROWS = 24, WIDTH = 128, COUNT = ROWS * WIDTH, WORKSPACE = 1 << 17 };

typedef struct answers {
    uint32_t inputs[COUNT], expected[COUNT], found[COUNT];
} answers;

/* Rows of all magnitudes, subnormal ones included. */
static void make_inputs(uint32_t inputs[COUNT]) {
    uint32_t state = 1;
    for (uint32_t i = 0; i < COUNT; i++) {
        state = state * 1664525U + 1013904223U;
        const uint32_t row = i / WIDTH, exponent = row % 2 ? 120 : row * 11;
        inputs[i] = (state & 0x83FFFFFFU) + (exponent << 23);
    }
}

static bool agrees(rdl_cuda_queue *queue, rdl_context *context, const char *text, answers *host,
                   uint32_t *memory) {
    static const int64_t shape[] = {ROWS, WIDTH};
    const rdl_round_options options = {sizeof options, .seed = 7, .offset = 5};
    rdl_scheme *scheme = NULL;
    if (queue->status == RDL_OK) queue->status = rdl_scheme_parse(text, &scheme);
    if (queue->status == RDL_OK) {
        queue->status =
            rdl_round(context, scheme, &(rdl_tensor){host->inputs, RDL_FLOAT32, 2, shape, NULL},
                      &(rdl_tensor){host->expected, RDL_FLOAT32, 2, shape, NULL}, &options);
    }
    if (queue->status == RDL_OK) {
        rdl_cuda_transform_run(queue, &(rdl_cuda_transform){scheme,
                                                            RDL_FLOAT32,
                                                            {2, shape},
                                                            COUNT,
                                                            memory,
                                                            memory + COUNT,
                                                            .options = options});
    }
    rdl_cuda_fetch(queue, host->found, memory + COUNT, sizeof host->found);
    rdl_scheme_free(scheme);
    return queue->status != RDL_OK || memcmp(host->expected, host->found, sizeof host->found) == 0;
}

/* LAMB on the inputs, as weights, gradients and states. On a device if there is no context. */
static void take_step(rdl_cuda_queue *queue, rdl_context *context, const rdl_scheme *scheme,
                      uint32_t *words) {
    static const int64_t count = COUNT / 3;
    const rdl_optimizer lamb = {sizeof lamb,  RDL_UPDATE_LAMB, .learning_rate = 0.01,
                                .beta1 = 0.9, .beta2 = 0.99,   .epsilon = 1e-6,
                                .seed = 7};
    rdl_quantized states[2];
    for (int i = 0; i < 2 && queue->status == RDL_OK; i++) {
        states[i] = (rdl_quantized){sizeof *states, scheme, .rank = 1, .shape = &count};
        queue->status = rdl_quantized_sizes(&states[i]);
        states[i].codes.data = words + 2 * count + i * count / 2;
        states[i].scales.data = (char *)states[i].codes.data + states[i].codes.size;
    }
    const rdl_parameter parameter = {sizeof parameter,
                                     {words, RDL_FLOAT32, 1, &count, NULL},
                                     {words + count, RDL_FLOAT32, 1, &count, NULL},
                                     &states[0],
                                     &states[1],
                                     .step = 3};
    if (queue->status != RDL_OK) return;
    if (context) queue->status = rdl_optimizer_step(context, &lamb, &parameter, 1, NULL);
    if (!context) rdl_cuda_step_run(queue, &lamb, &parameter, 1, NULL);
}

/* It overwrites the inputs on the device. */
static bool step_agrees(rdl_cuda_queue *queue, rdl_context *context, answers *host,
                        uint32_t *memory) {
    rdl_scheme *scheme = NULL;
    if (queue->status == RDL_OK)
        queue->status = rdl_scheme_parse("e4m3:group=64,rounding=stochastic", &scheme);
    memcpy(host->expected, host->inputs, sizeof host->inputs);
    take_step(queue, context, scheme, host->expected);
    take_step(queue, NULL, scheme, memory);
    rdl_cuda_fetch(queue, host->found, memory, sizeof host->found);
    rdl_scheme_free(scheme);
    return queue->status != RDL_OK || memcmp(host->expected, host->found, sizeof host->found) == 0;
}

bool rdl_cuda_check_answers(rdl_cuda_queue *queue) {
    static const char *const schemes[] = {"bf16:rounding=stochastic", "int8:group=row", "nvfp4",
                                          "nf4", "uint4:group=axis1"};
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    rdl_context *context = NULL;
    void *host = NULL;
    queue->status = rdl_context_create(
        &(rdl_context_options){sizeof(rdl_context_options), "scalar", .num_threads = 1}, &context);
    if (queue->status == RDL_OK) queue->status = rdl_allocate(1, sizeof(answers), &host);
    uint32_t *memory = rdl_cuda_allocate(queue, 2 * sizeof(uint32_t[COUNT]) + WORKSPACE);
    bool right = true;
    if (host && memory) {
        make_inputs(((answers *)host)->inputs);
        queue->call.workspace = memory + 2 * (size_t)COUNT;
        rdl_cuda_send(queue, memory, host, sizeof(uint32_t[COUNT]));
        for (size_t i = 0; i < sizeof schemes / sizeof *schemes; i++)
            right &= agrees(queue, context, schemes[i], host, memory);
        right &= step_agrees(queue, context, host, memory);
    }
    rdl_cuda_release(queue, memory);
    free(host);
    rdl_context_free(context);
    rdl_float_env_leave(&saved);
    return right;
}
