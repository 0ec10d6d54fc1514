/* Loops over arrays of any strides, for steps that take one value at a time. */
#ifndef RDL_GRAPH_RUN_ELEMENTWISE_H
#define RDL_GRAPH_RUN_ELEMENTWISE_H

#include "graph/run/steps.h"

/* A step's arrays are its inputs, then its output. */
enum { RDL_OUTPUT = RDL_STEP_INPUTS, RDL_STEP_ARRAYS };

/* Makes `count` values along one axis. An input's stride is 0 if it is broadcast along it. */
typedef void rdl_line_function(const rdl_step_task *task, const int64_t offsets[RDL_STEP_ARRAYS],
                               const int64_t strides[RDL_STEP_ARRAYS], int64_t count);

/* Calls `line` on the worker's share of the output, along its innermost axis. */
void rdl_for_each_line(const rdl_step_task *task, rdl_line_function *line);

/* Copies input 0 to the output. */
rdl_step_function rdl_run_copy;

/* The same for codes, which become int8 again if their grid's are. */
rdl_step_function rdl_run_copy_as_codes;

void rdl_apply_function(rdl_activation_function function, float *values, int64_t count);

#endif
