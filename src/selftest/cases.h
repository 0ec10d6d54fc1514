/* The calls that rdl_selftest() makes, on the reference and on a backend alike. */
#ifndef RDL_SELFTEST_CASES_H
#define RDL_SELFTEST_CASES_H

#include <roundel/roundel.h>

enum {
    RDL_TRIAL_ROWS = 35,
    RDL_TRIAL_WIDTH = 288,
    RDL_TRIAL_COUNT = RDL_TRIAL_ROWS * RDL_TRIAL_WIDTH
};

/* A case reads `inputs`, and leaves all that it computes in `outputs`, which start as zeros. */
typedef struct rdl_trial_memory {
    struct {
        float singles[RDL_TRIAL_COUNT], moderate[RDL_TRIAL_COUNT];
        uint16_t halves[RDL_TRIAL_COUNT];
    } inputs;
    _Alignas(64) char outputs[24 * RDL_TRIAL_COUNT];
    _Alignas(64) char workspace[1 << 20];
} rdl_trial_memory;

typedef struct rdl_trial {
    rdl_context *context; /* NULL for `device`, which then holds the memory. */
    int device;
    rdl_trial_memory *memory;
} rdl_trial;

void rdl_trial_make_inputs(rdl_trial_memory *memory);

size_t rdl_trial_case_count(bool on_device);

/* Also writes what the case does into `name`. */
rdl_status rdl_trial_run(const rdl_trial *trial, size_t index, char *name, size_t size);

#endif
