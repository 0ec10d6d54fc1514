/* Checking this machine's backends against the reference, which is the scalar one. */
#ifndef ROUNDEL_SELFTEST_H
#define ROUNDEL_SELFTEST_H

#include <roundel/status.h>
#include <stddef.h>

typedef enum rdl_verdict {
    RDL_VERDICT_END = 0, /* The index is past the last backend. */
    RDL_VERDICT_PASSED = 1,
    RDL_VERDICT_FAILED = 2,
    RDL_VERDICT_ABSENT = 3 /* There is no CUDA device to check. */
} rdl_verdict;

typedef struct rdl_selftest_outcome {
    size_t struct_size;
    rdl_verdict verdict;
    char backend[32]; /* Such as "avx2", "avx2+dot" or "cuda:0". */
    char detail[512]; /* One line: how much was compared, what went wrong, or what is missing. */
} rdl_selftest_outcome;

/* Checks one backend on rounding, packing, optimizer steps and, on a processor, integer products.
 * Indices from 0 go through each vector backend, without and with its optional instructions, then
 * each CUDA device. A backend that differs or fails is a verdict, not an error. */
RDL_API rdl_status rdl_selftest(size_t index, rdl_selftest_outcome *outcome);

#endif
