/* Results, while they are in cache, go to whichever output the caller gave. */
#include <string.h>

#include "matmul/driver.h"
#include "quantize/round.h"

static void write_codes(rdl_matmul_output *output, int64_t index, int64_t count,
                        const float *results) {
    const rdl_setup *setup = &output->encoder.setup;
    bool nan, infinity;
    rdl_scheme_refusals(setup->scheme, &nan, &infinity);
    if ((nan || infinity) && setup->values->find(results, RDL_FLOAT32, count, nan, infinity) >= 0) {
        output->unstorable = true;
        return;
    }
    rdl_span span = {.scheme = setup->scheme,
                     .source = results,
                     .target = output->codes + index,
                     .count = count,
                     .scaling = output->encoder.fixed.scaling};
    span.scaling.shift = RDL_ONE_SCALE;
    setup->values->encode(&span);
}

static void write_values(const rdl_matmul_job *job, int64_t index, int64_t count,
                         const float *results) {
    const rdl_view *view = &job->output.view;
    double converted[RDL_BLOCK_ROWS + RDL_PADDING];
    char *values = view->dtype == RDL_FLOAT32 ? (char *)results : (char *)converted;
    if (view->size == 2) job->kernels->narrow(results, count, view->dtype, converted);
    for (int64_t i = 0; view->size == 8 && i < count; i++)
        converted[i] = results[i];
    if (view->dense) memcpy(view->data + index * view->size, values, (size_t)(count * view->size));
    rdl_view_write(view, index, index + count, values);
}

void rdl_matmul_expect(const rdl_matmul_job *job, int64_t row, int64_t column, int64_t count) {
    const rdl_view *view = &job->output.view;
    if (!job->given.out || !view->dense) return;
    const char *first = view->data + (row * job->n + column) * view->size;
    for (int64_t i = 0; i < count * view->size; i += 64)
        __builtin_prefetch(first + i, 1);
}

void rdl_matmul_write(rdl_matmul_job *job, int64_t row, int64_t column, int64_t count,
                      const uint32_t *results) {
    const rdl_product *given = &job->given;
    const int64_t index = row * job->n + column;
    if (given->out) write_values(job, index, count, (const float *)results);
    if (given->quantized_out) write_codes(&job->output, index, count, (const float *)results);
    if (given->sums32) memcpy(given->sums32 + index, results, (size_t)count * sizeof *results);
    for (int64_t i = 0; given->sums64 && i < count; i++)
        given->sums64[index + i] = (int32_t)results[i];
}
