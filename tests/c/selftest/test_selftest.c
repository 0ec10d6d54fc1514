/* rdl_selftest passes, and finds one wrong bit in each kind of call. The linker sends the calls
 * through the wrappers below. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/context.h"
#include "kernels/matmul/matmul.h"
#include "support.h"

static enum { NOTHING, ROUND, QUANTIZE, STEP, DOT_PRODUCT } broken;

static rdl_status spoil(bool chosen, const rdl_context *context, void *result, rdl_status status) {
    rdl_executor executor;
    EXPECT_OK(rdl_executor_get(context, &executor));
    const bool spared =
        executor.backend == RDL_BACKEND_SCALAR || (broken == DOT_PRODUCT && !executor.features);
    if (chosen && !spared) *(uint8_t *)result ^= 1;
    return status;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names. */
__typeof__(rdl_round) __real_rdl_round;
__typeof__(rdl_quantize) __real_rdl_quantize;
__typeof__(rdl_optimizer_step) __real_rdl_optimizer_step;
__typeof__(rdl_matmul) __real_rdl_matmul;

rdl_status __wrap_rdl_round(rdl_context *context, const rdl_scheme *scheme, const rdl_tensor *x,
                            const rdl_tensor *out, const rdl_round_options *options) {
    return spoil(broken == ROUND, context, out->data,
                 __real_rdl_round(context, scheme, x, out, options));
}

rdl_status __wrap_rdl_quantize(rdl_context *context, const rdl_tensor *x, const rdl_quantized *q,
                               const rdl_round_options *options) {
    return spoil(broken == QUANTIZE, context, q->codes.data,
                 __real_rdl_quantize(context, x, q, options));
}

rdl_status __wrap_rdl_optimizer_step(rdl_context *context, const rdl_optimizer *optimizer,
                                     const rdl_parameter *parameters, size_t count,
                                     int64_t *skipped) {
    return spoil(broken == STEP && parameters->step == 3, context, parameters->weight.data,
                 __real_rdl_optimizer_step(context, optimizer, parameters, count, skipped));
}

rdl_status __wrap_rdl_matmul(rdl_context *context, const rdl_product *product) {
    return spoil(broken == DOT_PRODUCT, context, product->out->data,
                 __real_rdl_matmul(context, product));
}
/* NOLINTEND(bugprone-reserved-identifier) */

static rdl_selftest_outcome outcome_of(size_t index, rdl_verdict verdict, const char *part) {
    rdl_selftest_outcome outcome = {.struct_size = sizeof outcome};
    EXPECT_OK(rdl_selftest(index, &outcome));
    printf("%s: %s\n", outcome.backend, outcome.detail);
    EXPECT(outcome.verdict == verdict && strstr(outcome.detail, part));
    return outcome;
}

int main(void) {
    EXPECT_INVALID(rdl_selftest(0, NULL), "NULL");
    EXPECT_INVALID(rdl_selftest(SIZE_MAX, &(rdl_selftest_outcome){0}), "struct_size");
    outcome_of(SIZE_MAX, RDL_VERDICT_END, "");
    if (!rdl_backend_name(1)) {
        puts("skipped: this processor has only the reference");
        return EXIT_SKIPPED;
    }
    broken = ROUND;
    outcome_of(0, RDL_VERDICT_FAILED, "rounding float32 to e4m3: the bits differ");
    broken = QUANTIZE;
    outcome_of(0, RDL_VERDICT_FAILED, "packing float32");
    broken = STEP;
    outcome_of(0, RDL_VERDICT_FAILED, "AdamW");
    broken = DOT_PRODUCT;
    const rdl_selftest_outcome plain = outcome_of(0, RDL_VERDICT_PASSED, "equal the reference");
    EXPECT_TEXT(plain.backend, rdl_backend_name(1));
    if (rdl_kernel_set_at(2) && rdl_kernel_set_at(2)->needs) {
        const rdl_selftest_outcome dot = outcome_of(1, RDL_VERDICT_FAILED, "a product");
        EXPECT(strstr(dot.backend, "+dot"));
    }
    return EXIT_SUCCESS;
}
