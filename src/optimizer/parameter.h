/* The caller's array of parameters, and one of them opened for a step. */
#ifndef RDL_OPTIMIZER_PARAMETER_H
#define RDL_OPTIMIZER_PARAMETER_H

#include "optimizer/moment.h"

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
    /* Set by rdl_step_check(). */
    int64_t *starts; /* `count` + 1 places in the run of all values; for free(). */
    bool strided, overlapping;
} rdl_parameter_list;

/* Checks the settings and every parameter. Fills `optimizer`, to which the list points, and `team`.
 * Whatever it returns, follow it with free(list->starts) and rdl_team_free(). */
rdl_status rdl_step_check(const rdl_context *context, const rdl_optimizer *given,
                          rdl_optimizer *optimizer, rdl_team *team, rdl_parameter_list *list);

/* Puts the parameter's index before the last error's message. */
rdl_status rdl_parameter_blame(size_t index, rdl_status status);

/* Cannot fail after that check. */
rdl_status rdl_parameter_open(const rdl_team *team, const rdl_parameter_list *list, size_t index,
                              rdl_open_parameter *parameter);

#endif
