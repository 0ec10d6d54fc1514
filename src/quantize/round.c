/* The public calls that round, quantize and dequantize: their checks, in front of one traversal. */
#include "quantize/round.h"

#include <stdlib.h>

#include "core/float_env.h"
#include "core/status.h"
#include "quantize/extremes.h"
#include "quantize/reorder.h"
#include "quantize/search.h"
#include "quantize/transform.h"

void rdl_scheme_refusals(const rdl_scheme *scheme, bool *nan, bool *infinity) {
    const rdl_cast *cast = &scheme->cast;
    *nan = cast->element.nan_code < 0;
    *infinity = cast->overflow == RDL_OVERFLOW_SATURATE_FINITE && cast->element.inf_code < 0;
    if (rdl_scale_is_computed(scheme)) {
        *nan = *infinity = scheme->scale_format->cast.element.nan_code < 0;
    }
}

/* Looks for a value that the storage has no code for, if there can be one. */
static rdl_status check_storable(const rdl_setup *setup, const rdl_view *x) {
    const rdl_scheme *scheme = setup->scheme;
    bool nan, infinity;
    rdl_scheme_refusals(scheme, &nan, &infinity);
    /* Only a scale that is chosen can mark its group as not finite. */
    if (setup->given_scales) nan = infinity = true;
    const int64_t index = nan || infinity ? rdl_find_special(setup, x, nan, infinity) : -1;
    if (index < 0) return RDL_OK;
    char staging[sizeof(double)];
    const char *value = rdl_view_read(x, index, index + 1, staging);
    const bool is_nan = setup->values->find(value, x->dtype, 1, true, false) == 0;
    return RDL_FAIL(RDL_UNREPRESENTABLE, "the value at index %s is %s, which %s cannot store%s",
                    rdl_shape_print_index(x->shape, index).text, is_nan ? "NaN" : "infinite",
                    scheme->text, setup->given_scales ? " under given scales" : "");
}

/* The traversal would find this out only after a pass over the tensor, and never on an empty one.
 */
static rdl_status check_outer_groups(const rdl_setup *setup) {
    rdl_setup outer;
    rdl_status status = RDL_OK;
    if (rdl_scale_is_nested(setup->scheme))
        status = rdl_setup_outer(setup, RDL_PART_OUTER_SCALES, &outer);
    if (status == RDL_OK && rdl_offset_is_nested(setup->scheme))
        status = rdl_setup_outer(setup, RDL_PART_OUTER_OFFSETS, &outer);
    return status;
}

static rdl_status check_mask(const uint8_t *clipped, const rdl_view *x, const rdl_view *out,
                             const rdl_storage *storage) {
    if (!clipped) return RDL_OK;
    const rdl_extent mask = rdl_extent_of(clipped, (size_t)x->count);
    if (rdl_extents_overlap(mask, x->extent) || (out && rdl_extents_overlap(mask, out->extent))) {
        return RDL_INVALID("clipped overlaps x or out; they must not share memory");
    }
    return storage ? rdl_storage_check_apart(storage, "clipped", mask) : RDL_OK;
}

static int64_t staged_bytes(const rdl_scheme *scheme, const rdl_view *x, const rdl_view *out) {
    if (x && x->reordered) return scheme->cast.random_bits > 0 ? RDL_REORDER_BYTES : 0;
    const bool strided = (x && !x->dense) || (out && !out->dense);
    /* Twice as many 16-bit values are staged, as a cache line holds twice as many. */
    return strided ? rdl_max((x ? x : out)->size, sizeof(float)) : 0;
}

static rdl_status choose_scales(const rdl_setup *setup, const rdl_view *x) {
    rdl_scale_table table;
    const rdl_status status = rdl_scale_table_compute(setup, x, &table);
    free(table.memory);
    return status;
}

/* `x` or `out` is NULL where the other side is `storage`. Without `options`, it only chooses
 * scales. */
static rdl_status run(const rdl_context *context, const rdl_scheme *scheme, const rdl_view *x,
                      const rdl_view *out, const rdl_storage *storage,
                      const rdl_round_options *options) {
    const rdl_view *tensor = x ? x : out;
    rdl_team team;
    rdl_status status = rdl_team_make(context, tensor->count, staged_bytes(scheme, x, out), &team);
    if (status != RDL_OK) return status;

    rdl_watch watch;
    const bool given = options && options->keep_scales && rdl_scale_is_computed(scheme);
    const bool searches = x && !given && rdl_rule_has(scheme->scale, RDL_RULE_SEARCH);
    const int64_t passes = searches ? RDL_MOST_TRIALS : 1;
    const int64_t work = rdl_min(tensor->count, INT64_MAX / passes) * passes;
    team.watch = rdl_watch_start(&team.executor, work, &watch);
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    rdl_setup setup;
    status =
        rdl_setup_make(&team, scheme, tensor->dtype, tensor->shape, tensor->count, storage, &setup);
    if (status == RDL_OK) status = check_outer_groups(&setup);
    setup.given_scales = given;
    if (options && options->clipped) rdl_setup_choose_lanes(&setup, true);
    if (status == RDL_OK && !out) status = check_storable(&setup, x);
    if (status == RDL_OK)
        status = options ? rdl_transform(&setup, x, out, options) : choose_scales(&setup, x);
    rdl_float_env_leave(&saved);
    rdl_team_free(&team);
    return rdl_watch_end(team.watch, status);
}

rdl_status rdl_check_round(const rdl_scheme *scheme, const rdl_tensor *x, const rdl_tensor *out,
                           const rdl_round_options *options, rdl_round_call *call) {
    if (!scheme) return RDL_INVALID("scheme must not be NULL");
    call->scheme = scheme;
    rdl_view *source = &call->x, *target = &call->out;
    rdl_status status =
        rdl_read_struct("rdl_round_options", options, &call->options, sizeof call->options);
    if (status == RDL_OK) status = rdl_view_input("x", x, source);
    if (status == RDL_OK) status = rdl_view_output("out", out, target);
    if (status == RDL_OK) status = rdl_shape_match("out", target->shape, "x", source->shape);
    if (status != RDL_OK) return status;
    if (call->options.keep_scales) {
        return RDL_INVALID(
            "keep_scales is set, but rounding has no stored scales; use rdl_quantize");
    }
    if (source->dtype != target->dtype) {
        return RDL_INVALID("out has dtype %s; it must have the dtype of x, %s",
                           rdl_dtype_name(target->dtype), rdl_dtype_name(source->dtype));
    }
    const bool alike = rdl_view_same_strides(source, target);
    if (rdl_extents_overlap(source->extent, target->extent) && !(alike && x->data == out->data)) {
        return RDL_INVALID("out overlaps x or is interleaved with it; it must be the very same "
                           "view, or lie apart from it");
    }
    /* Transposed and channels-last tensors can then be taken in the order of memory. */
    if (alike && rdl_ignores_order(scheme) && !call->options.clipped &&
        rdl_view_is_gapless(target)) {
        source->dense = target->dense = true;
    }
    return check_mask(call->options.clipped, source, target, NULL);
}

static rdl_status open_storage_for(const char *name, const rdl_view *view,
                                   const rdl_quantized *quantized, rdl_round_call *call) {
    rdl_storage *storage = &call->storage;
    rdl_status status = rdl_storage_open("quantized", quantized, storage);
    if (status != RDL_OK) return status;
    call->scheme = storage->scheme;
    status = rdl_shape_match(name, view->shape, "the quantized tensor", storage->shape);
    return status == RDL_OK ? rdl_storage_check_apart(storage, name, view->extent) : status;
}

rdl_status rdl_check_quantize(const rdl_tensor *x, const rdl_quantized *quantized,
                              const rdl_round_options *options, rdl_round_call *call) {
    rdl_status status =
        rdl_read_struct("rdl_round_options", options, &call->options, sizeof call->options);
    if (status == RDL_OK) status = rdl_view_input("x", x, &call->x);
    if (status == RDL_OK) status = open_storage_for("x", &call->x, quantized, call);
    return status == RDL_OK ? check_mask(call->options.clipped, &call->x, NULL, &call->storage)
                            : status;
}

rdl_status rdl_check_dequantize(const rdl_quantized *quantized, const rdl_tensor *out,
                                rdl_round_call *call) {
    call->options = (rdl_round_options){0};
    const rdl_status status = rdl_view_output("out", out, &call->out);
    return status == RDL_OK ? open_storage_for("out", &call->out, quantized, call) : status;
}

rdl_status rdl_round(rdl_context *context, const rdl_scheme *scheme, const rdl_tensor *x,
                     const rdl_tensor *out, const rdl_round_options *options) {
    rdl_round_call call;
    const rdl_status status = rdl_check_round(scheme, x, out, options, &call);
    if (status != RDL_OK) return status;
    rdl_reordering reordering;
    rdl_reorder(&call, x->strides, &reordering);
    return run(context, call.scheme, &call.x, &call.out, NULL, &call.options);
}

rdl_status rdl_quantize(rdl_context *context, const rdl_tensor *x, const rdl_quantized *quantized,
                        const rdl_round_options *options) {
    rdl_round_call call;
    const rdl_status status = rdl_check_quantize(x, quantized, options, &call);
    if (status != RDL_OK) return status;
    return run(context, call.scheme, &call.x, NULL, &call.storage, &call.options);
}

rdl_status rdl_choose_scales(rdl_context *context, const rdl_tensor *x,
                             const rdl_quantized *quantized) {
    rdl_round_call call;
    const rdl_status status = rdl_check_quantize(x, quantized, NULL, &call);
    if (status != RDL_OK) return status;
    return run(context, call.scheme, &call.x, NULL, &call.storage, NULL);
}

rdl_status rdl_dequantize(rdl_context *context, const rdl_quantized *quantized,
                          const rdl_tensor *out) {
    rdl_round_call call;
    const rdl_status status = rdl_check_dequantize(quantized, out, &call);
    if (status != RDL_OK) return status;
    return run(context, call.scheme, NULL, &call.out, &call.storage, &call.options);
}
