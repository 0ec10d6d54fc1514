/* rdl_selftest: finds a backend by its index, runs each case there and on the reference, and
 * compares the memory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/context.h"
#include "core/status.h"
#include "cuda/driver.h"
#include "kernels/matmul/matmul.h"
#include "selftest/cases.h"

typedef struct comparison {
    rdl_trial reference, subject;
    rdl_trial_memory *found; /* The subject's memory, or the host's copy of it. */
} comparison;

static rdl_status create_context(rdl_context **context) {
    return rdl_context_create(
        &(rdl_context_options){sizeof(rdl_context_options), "scalar", .num_threads = 1}, context);
}

static rdl_status run_subject(const comparison *c, size_t index, char *name, size_t size) {
    rdl_trial_memory *memory = c->subject.memory;
    if (c->subject.context) {
        memset(memory->outputs, 0, sizeof memory->outputs);
        return rdl_trial_run(&c->subject, index, name, size);
    }
    rdl_cuda_queue queue = {.call.device = c->subject.device};
    if (rdl_cuda_open(&queue) != RDL_OK) return queue.status;
    rdl_cuda_fill(&queue, memory->outputs, 0, sizeof memory->outputs);
    if (queue.status == RDL_OK) queue.status = rdl_trial_run(&c->subject, index, name, size);
    rdl_cuda_fetch(&queue, c->found->outputs, memory->outputs, sizeof memory->outputs);
    return rdl_cuda_close(&queue);
}

static void fail(rdl_selftest_outcome *outcome, const char *name, const char *fault) {
    outcome->verdict = RDL_VERDICT_FAILED;
    snprintf(outcome->detail, sizeof outcome->detail, "%s: %s", name, fault);
}

static rdl_status compare_cases(const comparison *c, rdl_selftest_outcome *outcome) {
    rdl_trial_memory *expected = c->reference.memory;
    const size_t count = rdl_trial_case_count(!c->subject.context);
    outcome->verdict = RDL_VERDICT_PASSED;
    snprintf(outcome->detail, sizeof outcome->detail, "%zu cases equal the reference", count);
    for (size_t i = 0; i < count && outcome->verdict == RDL_VERDICT_PASSED; i++) {
        char name[128];
        memset(expected->outputs, 0, sizeof expected->outputs);
        rdl_status status = rdl_trial_run(&c->reference, i, name, sizeof name);
        if (status != RDL_OK) return status;
        status = run_subject(c, i, name, sizeof name);
        /* A lack of the host's memory says nothing of the backend. */
        if (status == RDL_OUT_OF_MEMORY) return status;
        if (status != RDL_OK) {
            fail(outcome, name, rdl_last_error());
        } else if (memcmp(expected->outputs, c->found->outputs, sizeof expected->outputs) != 0) {
            fail(outcome, name, "the bits differ from the reference");
        }
    }
    return RDL_OK;
}

static rdl_status compare_on_device(comparison *c, rdl_selftest_outcome *outcome) {
    rdl_status status = RDL_OK;
    rdl_cuda_queue queue = {.call.device = c->subject.device};
    if (rdl_cuda_open(&queue) == RDL_OK) {
        c->subject.memory = rdl_cuda_allocate(&queue, sizeof(rdl_trial_memory));
        rdl_cuda_send(&queue, c->subject.memory, &c->found->inputs, sizeof c->found->inputs);
        if (queue.status == RDL_OK) status = compare_cases(c, outcome);
        rdl_cuda_release(&queue, c->subject.memory);
        rdl_cuda_close(&queue);
    }
    if (queue.status == RDL_OUT_OF_MEMORY) return queue.status;
    if (queue.status != RDL_OK && outcome->verdict != RDL_VERDICT_FAILED)
        fail(outcome, "using the device", rdl_last_error());
    return status;
}

/* A NULL `context` stands for the device. */
static rdl_status compare(rdl_context *context, int device, rdl_selftest_outcome *outcome) {
    rdl_trial_memory *memory = aligned_alloc(_Alignof(rdl_trial_memory), 2 * sizeof *memory);
    if (!memory) return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for the self-test");
    rdl_trial_make_inputs(&memory[0]);
    rdl_trial_make_inputs(&memory[1]);
    comparison c = {{.memory = &memory[0]}, {context, device, &memory[1]}, &memory[1]};
    rdl_status status = create_context(&c.reference.context);
    if (status == RDL_OK)
        status = context ? compare_cases(&c, outcome) : compare_on_device(&c, outcome);
    rdl_context_free(c.reference.context);
    free(memory);
    return status;
}

static rdl_status check_device(size_t index, rdl_selftest_outcome *outcome) {
    const size_t count = (size_t)rdl_cuda_device_count();
    if (index < count) {
        snprintf(outcome->backend, sizeof outcome->backend, "cuda:%zu", index);
        return compare(NULL, (int)index, outcome);
    }
    if (index == 0 && rdl_cuda_prepare(0) != RDL_OK) {
        *outcome = (rdl_selftest_outcome){.verdict = RDL_VERDICT_ABSENT, .backend = "cuda"};
        snprintf(outcome->detail, sizeof outcome->detail, "%s", rdl_last_error());
    }
    return RDL_OK;
}

static rdl_status check(size_t index, rdl_selftest_outcome *outcome) {
    const rdl_kernel_set *set;
    /* The first set is the reference. */
    for (size_t i = 1; (set = rdl_kernel_set_at(i)); i++, index--) {
        if (index > 0) continue;
        rdl_context *context = NULL;
        rdl_status status = create_context(&context);
        if (status != RDL_OK) return status;
        rdl_context_choose(context, set->backend, set->needs);
        snprintf(outcome->backend, sizeof outcome->backend, "%s", set->name);
        status = compare(context, 0, outcome);
        rdl_context_free(context);
        return status;
    }
    return check_device(index, outcome);
}

rdl_status rdl_selftest(size_t index, rdl_selftest_outcome *outcome) {
    if (!outcome) return RDL_INVALID("outcome must not be NULL");
    rdl_selftest_outcome own = {0};
    const rdl_status status = check(index, &own);
    return status == RDL_OK ? rdl_write_struct("rdl_selftest_outcome", outcome, &own, sizeof own)
                            : status;
}
