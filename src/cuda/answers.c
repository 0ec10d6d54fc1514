/* A device's first work: a few schemes that between them divide, keep subnormals, round twice
 * nowhere, draw random bits, and use shared memory, atomics and doubles. */
#include <stdlib.h>
#include <string.h>

#include "core/float_env.h"
#include "core/status.h"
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
    }
    rdl_cuda_release(queue, memory);
    free(host);
    rdl_context_free(context);
    rdl_float_env_leave(&saved);
    return right;
}
