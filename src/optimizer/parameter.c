#include "optimizer/parameter.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/status.h"
#include "optimizer/update_rule.h"

static rdl_status open_tensors(rdl_open_parameter *p) {
    rdl_status status = rdl_view_output("weight", &p->given.weight, &p->weight);
    if (status == RDL_OK) status = rdl_view_input("gradient", &p->given.gradient, &p->gradient);
    if (status == RDL_OK) {
        status = rdl_shape_match("gradient", p->gradient.shape, "weight", p->weight.shape);
    }
    if (status != RDL_OK) return status;
    if (p->weight.dtype == RDL_FLOAT64 || p->gradient.dtype == RDL_FLOAT64) {
        return RDL_INVALID("%s is float64; it must be float32, bfloat16 or float16",
                           p->weight.dtype == RDL_FLOAT64 ? "weight" : "gradient");
    }
    if (p->given.step < 1) {
        return RDL_INVALID("step is %" PRId64 "; it must be at least 1", p->given.step);
    }
    return RDL_OK;
}

static rdl_status check_squares(const rdl_optimizer *optimizer, const double *squares) {
    if (!squares) return RDL_OK;
    if (!rdl_optimizer_needs_norms(optimizer)) {
        return RDL_INVALID("squares must be NULL: with these settings %s takes no norms",
                           rdl_update_rule_name(optimizer->rule));
    }
    for (int i = 0; i < 2; i++) {
        if (isfinite(squares[i]) && squares[i] >= 0) continue;
        return RDL_INVALID("squares[%d] is %g; it must be finite and not negative", i, squares[i]);
    }
    return RDL_OK;
}

rdl_status rdl_parameter_open(const rdl_team *team, const rdl_parameter_list *list, size_t index,
                              rdl_open_parameter *p) {
    const size_t stride = list->array->struct_size;
    const void *theirs = (const char *)list->array + index * stride;
    rdl_status status = rdl_read_struct("rdl_parameter", theirs, &p->given, sizeof p->given);
    if (status == RDL_OK && *(const size_t *)theirs != stride) {
        return RDL_INVALID("struct_size is %zu; it must be that of the first parameter, %zu",
                           *(const size_t *)theirs, stride);
    }
    if (status == RDL_OK) status = open_tensors(p);
    const rdl_quantized *const states[RDL_MOMENTS] = {p->given.momentum, p->given.second_moment,
                                                      p->given.slow_momentum};
    for (rdl_moment i = 0; status == RDL_OK && i < RDL_MOMENTS; i++) {
        p->kept[i] = rdl_optimizer_keeps(list->optimizer, i);
        if (p->kept[i]) {
            status = rdl_moment_open(team, i, states[i], p->weight.count, &p->moments[i]);
        } else if (states[i]) {
            return RDL_INVALID("%s must be NULL: with these settings %s keeps none",
                               rdl_moment_name(i), rdl_update_rule_name(list->optimizer->rule));
        }
    }
    return status;
}

static rdl_status check_apart(const rdl_open_parameter *p) {
    if (rdl_extents_overlap(p->weight.extent, p->gradient.extent)) {
        return RDL_INVALID("gradient overlaps weight; they must not share memory");
    }
    rdl_status status = RDL_OK;
    for (rdl_moment i = 0; status == RDL_OK && i < RDL_MOMENTS; i++) {
        if (!p->kept[i]) continue;
        const rdl_storage *storage = &p->moments[i].storage;
        status = rdl_storage_check_apart(storage, "weight", p->weight.extent);
        if (status == RDL_OK)
            status = rdl_storage_check_apart(storage, "gradient", p->gradient.extent);
        for (rdl_moment j = 0; j < i; j++) {
            for (int part = 0; status == RDL_OK && p->kept[j] && part < RDL_PARTS; part++) {
                status = rdl_storage_check_apart(storage, rdl_moment_name(j),
                                                 p->moments[j].storage.extents[part]);
            }
        }
    }
    return status;
}

/* Parameters mostly share their schemes, so `passed` remembers the last ones. */
static rdl_status check_schemes(const rdl_open_parameter *p,
                                const rdl_scheme *passed[RDL_MOMENTS]) {
    rdl_status status = RDL_OK;
    for (rdl_moment i = 0; status == RDL_OK && i < RDL_MOMENTS; i++) {
        if (!p->kept[i] || p->moments[i].storage.scheme == passed[i]) continue;
        passed[i] = p->moments[i].storage.scheme;
        status = rdl_moment_check_scheme(i, passed[i]);
    }
    return status;
}

rdl_status rdl_parameter_blame(size_t index, rdl_status status) {
    char reason[RDL_MESSAGE_SIZE];
    (void)snprintf(reason, sizeof reason, "%s", rdl_last_error());
    return RDL_FAIL(status, "parameter %zu: %s", index, reason);
}

static int by_address(const void *a, const void *b) {
    const uintptr_t first = ((const rdl_extent *)a)->begin, second = ((const rdl_extent *)b)->begin;
    return (first > second) - (first < second);
}

static bool any_overlap(rdl_extent *extents, size_t count) {
    qsort(extents, count, sizeof *extents, by_address);
    for (size_t i = 1; i < count; i++) {
        if (extents[i].begin < extents[i - 1].end) return true;
    }
    return false;
}

/* The memory that all parameters write, but for scales. */
typedef struct written {
    rdl_extent *weights, *states;
    size_t weight_count, state_count;
} written;

static void note_written(written *w, const rdl_open_parameter *p) {
    if (p->weight.count == 0) return;
    w->weights[w->weight_count++] = p->weight.extent;
    for (rdl_moment i = 0; i < RDL_MOMENTS; i++) {
        if (p->kept[i]) w->states[w->state_count++] = p->moments[i].storage.extents[RDL_PART_CODES];
    }
}

static rdl_status check_parameters(const rdl_team *team, rdl_parameter_list *list) {
    void *memory;
    const int64_t each = sizeof(int64_t) + (1 + RDL_MOMENTS) * sizeof(rdl_extent);
    rdl_status status = rdl_allocate((int64_t)list->count + 1, each, &memory);
    list->starts = memory;
    if (status != RDL_OK) return status;
    rdl_extent *extents = (rdl_extent *)(list->starts + list->count + 1);
    written w = {.weights = extents, .states = extents + list->count};
    const rdl_scheme *passed[RDL_MOMENTS] = {0};
    list->starts[0] = 0;
    for (size_t index = 0; index < list->count; index++) {
        rdl_open_parameter p;
        status = rdl_parameter_open(team, list, index, &p);
        if (status == RDL_OK) status = check_schemes(&p, passed);
        if (status == RDL_OK) status = check_apart(&p);
        if (status == RDL_OK) status = check_squares(list->optimizer, p.given.squares);
        if (status != RDL_OK) return rdl_parameter_blame(index, status);
        list->starts[index + 1] = list->starts[index] + p.weight.count;
        list->strided |= !p.weight.dense || !p.gradient.dense;
        note_written(&w, &p);
    }
    /* One thread then takes them in turn, so a parameter that is listed twice may keep one state.
     */
    list->overlapping = any_overlap(w.weights, w.weight_count);
    if (!list->overlapping && any_overlap(w.states, w.state_count)) {
        return RDL_INVALID("two parameters share the memory of a state; each must have its own");
    }
    return RDL_OK;
}

rdl_status rdl_step_check(const rdl_context *context, const rdl_optimizer *given,
                          rdl_optimizer *optimizer, rdl_team *team, rdl_parameter_list *list) {
    if (list->count > 0 && !list->array) return RDL_INVALID("parameters must not be NULL");
    rdl_status status = rdl_optimizer_read(given, optimizer);
    if (status == RDL_OK) status = rdl_team_make(context, 0, 0, team);
    return status == RDL_OK ? check_parameters(team, list) : status;
}
