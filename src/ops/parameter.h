/* The caller's array of parameters, and one of them opened for a step. */
#ifndef RDL_OPS_PARAMETER_H
#define RDL_OPS_PARAMETER_H

#include "ops/moment.h"

typedef struct rdl_open_parameter {
    rdl_parameter given;
    rdl_view weight, gradient;
    bool kept[RDL_MOMENTS];
    rdl_stored_moment moments[RDL_MOMENTS];
} rdl_open_parameter;

typedef struct rdl_parameter_list {
    const rdl_optimizer *optimizer;
    const rdl_parameter *array;
    size_t count;
    /* Set by rdl_parameters_check(). */
    int64_t *starts; /* `count` + 1 places in the run of all values; for free(). */
    bool strided, overlapping;
} rdl_parameter_list;

/* Checks every parameter. Whatever it returns, follow it with free(list->starts). */
rdl_status rdl_parameters_check(const rdl_team *team, rdl_parameter_list *list);

/* Cannot fail after that check. */
rdl_status rdl_parameter_open(const rdl_team *team, const rdl_parameter_list *list, size_t index,
                              rdl_open_parameter *parameter);

#endif
