/* The checks of rdl_fit() and the order of its passes. It works on a copy in the native layout, and
 * starts from the scales of the scheme's own rule. Outer scales stay as that rule has them. */
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <roundel/fit.h>
#include <stdlib.h>
#include <string.h>

#include "core/float_env.h"
#include "core/status.h"
#include "fit/passes.h"
#include "quantize/extremes.h"
#include "quantize/round.h"

enum { COST = 64 }; /* Of a value, in plain roundings. */

typedef struct fit_call {
    rdl_context *context;
    rdl_round_call checked;
    rdl_fit_options options;
    rdl_team team;
    rdl_fit_pass pass;
    float *by_column, *by_position; /* The weights of the errors. */
    rdl_quantized copy;
    rdl_fit_table table;
} fit_call;

static rdl_status check_scheme(const rdl_scheme *scheme) {
    const rdl_rounding mode = scheme->cast.rounding;
    if (mode != RDL_ROUND_NEAREST && mode != RDL_ROUND_NEAREST_AWAY &&
        mode != RDL_ROUND_OFFSET_HALF_UP) {
        return RDL_INVALID("%s does not round to nearest, which a search for the least error needs",
                           scheme->text);
    }
    if (rdl_fits_narrow_lanes(scheme, true)) return RDL_OK;
    return RDL_INVALID("%s has values beyond float32, in which the search computes", scheme->text);
}

static rdl_status check_values(const fit_call *call) {
    const rdl_view *x = &call->checked.x;
    rdl_setup setup;
    const rdl_status status = rdl_setup_make(&call->team, call->checked.scheme, RDL_FLOAT32,
                                             x->shape, x->count, NULL, &setup);
    const int64_t index = status == RDL_OK ? rdl_find_special(&setup, x, true, true) : -1;
    if (index < 0) return status;
    return RDL_FAIL(RDL_UNREPRESENTABLE,
                    "the value at index %s is not finite, so it has no error to minimise",
                    rdl_shape_print_index(x->shape, index).text);
}

static rdl_status check_factor_row(const float *row, int64_t at, int64_t width) {
    bool fine = row[at] > 0;
    for (int64_t k = at; k < width; k++)
        fine &= fabsf(row[k]) <= FLT_MAX;
    if (fine) return RDL_OK;
    return RDL_INVALID("row %" PRId64 " of factor has %g on the diagonal; that must be positive, "
                       "and the rest of the row finite",
                       at, row[at]);
}

static rdl_status read_weights(fit_call *call) {
    const rdl_fit_options *options = &call->options;
    const int64_t width = call->pass.width;
    if (options->importance && options->factor)
        return RDL_INVALID("importance and factor are both set; at most one may be");
    if (options->order && !options->factor) return RDL_INVALID("order is set, but factor is not");
    for (int64_t k = 0; k < width; k++)
        call->by_column[k] = -1;
    for (int64_t p = 0; p < width; p++) {
        const int64_t column = options->order ? options->order[p] : p;
        if (column < 0 || column >= width || call->by_column[column] >= 0) {
            return RDL_INVALID("order[%" PRId64 "] is %" PRId64
                               "; it must have each of the %" PRId64 " columns once",
                               p, column, width);
        }
        float weight = options->importance ? options->importance[p] : 1;
        if (!(weight >= 0 && weight <= FLT_MAX)) {
            return RDL_INVALID("importance[%" PRId64 "] is %g; it must be finite and not negative",
                               p, weight);
        }
        if (options->factor) {
            const float *row = options->factor + p * width;
            const rdl_status status = check_factor_row(row, p, width);
            if (status != RDL_OK) return status;
            weight = row[p] * row[p];
        }
        call->by_column[column] = call->by_position[p] = weight;
    }
    return RDL_OK;
}

static rdl_status allocate_copy(fit_call *call) {
    const rdl_shape shape = call->checked.x.shape;
    call->copy = (rdl_quantized){.struct_size = sizeof call->copy,
                                 .scheme = call->checked.scheme,
                                 .rank = shape.rank,
                                 .shape = shape.sizes};
    rdl_status status = rdl_quantized_sizes(&call->copy);
    for (int part = 0; status == RDL_OK && part < RDL_PARTS; part++) {
        rdl_buffer *buffer = rdl_quantized_buffer(&call->copy, (rdl_part)part);
        if (buffer->size > 0) status = rdl_allocate((int64_t)buffer->size, 1, &buffer->data);
        if (buffer->data) memset(buffer->data, 0, buffer->size);
    }
    return status;
}

static int64_t run_length(const rdl_grouping *grouping, int64_t width) {
    const bool within_rows = rdl_groups_are_runs(grouping) &&
                             (width % grouping->length == 0 || grouping->width == width);
    return within_rows ? grouping->length : 0;
}

static bool can_search_in_turn(const rdl_fit_pass *pass, const int64_t *order) {
    if (pass->run == 0 || pass->run > RDL_LONGEST_FED_GROUP) return false;
    int64_t groups = 1;
    for (int64_t p = 1; order && p < pass->width; p++)
        groups += order[p] / pass->run != order[p - 1] / pass->run;
    return !order || groups == rdl_ceil_div(pass->width, pass->run);
}

static rdl_status run_passes(fit_call *call, const rdl_plane *codes) {
    const rdl_fit_options *options = &call->options;
    rdl_fit_pass plain = call->pass;
    plain.run = run_length(&call->table.grouping, plain.width);
    plain.weights = call->by_column;
    rdl_fit_pass last = plain;
    last.order = options->order;
    last.factor = options->factor;
    last.weights = call->by_position;

    const bool searches = rdl_scale_is_computed(call->checked.scheme) && !options->keep_scales;
    last.searches =
        searches && (last.factor ? can_search_in_turn(&last, last.order) : last.run > 0);
    rdl_status status = RDL_OK;
    if (searches && !last.searches) {
        plain.searches = plain.run > 0;
        status = plain.searches ? rdl_fit_rows(&plain, &call->table, NULL)
                                : rdl_fit_shared_scales(&plain, &call->table);
    }
    if (status == RDL_OK) status = rdl_fit_rows(&last, &call->table, codes);
    status = rdl_watch_end(call->team.watch, status);
    if (status != RDL_OK || !searches) return status;
    return rdl_fit_table_write(call->context, &call->table, &call->copy);
}

static rdl_status run(fit_call *call, const rdl_tensor *x, const rdl_quantized *quantized) {
    rdl_context *context = call->context;
    rdl_status status = read_weights(call);
    if (status == RDL_OK) status = check_values(call);
    if (status == RDL_OK) status = allocate_copy(call);
    if (status == RDL_OK) {
        status = call->options.keep_scales ? rdl_convert_layout(context, quantized, &call->copy)
                                           : rdl_choose_scales(context, x, &call->copy);
    }
    if (status == RDL_OK) {
        status = rdl_fit_table_read(context, &call->team.kernels, &call->copy,
                                    call->checked.x.count, &call->table);
    }
    for (int64_t i = 0; status == RDL_OK && i < 3 * call->table.grouping.groups; i++) {
        if (isfinite(call->table.scales[i])) continue;
        status = RDL_INVALID("the scale or offset of group %" PRId64 " is not finite, but must be",
                             i % call->table.grouping.groups);
    }
    rdl_storage storage;
    if (status == RDL_OK) status = rdl_storage_open("quantized", &call->copy, &storage);
    if (status == RDL_OK) status = run_passes(call, &storage.planes[RDL_PART_CODES]);
    return status == RDL_OK ? rdl_convert_layout(context, &call->copy, quantized) : status;
}

static rdl_status check_call(const rdl_tensor *x, const rdl_quantized *quantized,
                             const rdl_fit_options *options, fit_call *call) {
    rdl_status status =
        rdl_read_struct("rdl_fit_options", options, &call->options, sizeof call->options);
    if (status == RDL_OK) status = rdl_check_quantize(x, quantized, NULL, &call->checked);
    if (status != RDL_OK) return status;
    if (x->dtype != RDL_FLOAT32)
        return RDL_INVALID("x has dtype %s; it must be float32", rdl_dtype_name(x->dtype));
    if (rdl_shape_width(call->checked.x.shape) > RDL_MAX_FIT_COLUMNS) {
        return RDL_INVALID("x has shape %s; its last axis may be at most %d long",
                           rdl_shape_print(call->checked.x.shape).text, RDL_MAX_FIT_COLUMNS);
    }
    return check_scheme(call->checked.scheme);
}

rdl_status rdl_fit(rdl_context *context, const rdl_tensor *x, const rdl_quantized *quantized,
                   const rdl_fit_options *options) {
    fit_call call = {.context = context};
    rdl_status status = check_call(x, quantized, options, &call);
    if (status != RDL_OK) return status;
    const rdl_view *view = &call.checked.x;
    if (view->count == 0) return rdl_quantize(context, x, quantized, NULL);
    const int64_t width = rdl_shape_width(view->shape);
    const int64_t work = rdl_min(view->count, INT64_MAX / COST) * COST;
    status = rdl_team_make(context, work, view->dense ? 0 : sizeof(float), &call.team);
    if (status != RDL_OK) return status;

    const rdl_backend backend = call.team.executor.backend;
    call.pass = (rdl_fit_pass){.team = &call.team,
                               .kernels = rdl_fit_kernels_for(backend),
                               .gemm = rdl_transformer_kernels_for(backend)->gemm,
                               .x = view,
                               .height = view->count / width,
                               .width = width};
    rdl_watch watch;
    call.team.watch = rdl_watch_start(&call.team.executor, work, &watch);
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    void *weights = NULL;
    status = rdl_allocate(2 * width, sizeof(float), &weights);
    if (status == RDL_OK) {
        call.by_column = weights;
        call.by_position = call.by_column + width;
        status = run(&call, x, quantized);
    }
    rdl_float_env_leave(&saved);
    free(weights);
    for (int part = 0; call.copy.struct_size && part < RDL_PARTS; part++)
        free(rdl_quantized_buffer(&call.copy, (rdl_part)part)->data);
    rdl_fit_table_free(&call.table);
    rdl_team_free(&call.team);
    return status;
}
