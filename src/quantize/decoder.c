#include "quantize/decoder.h"

#include <stdlib.h>

#include "quantize/transform.h"

rdl_status rdl_decoder_open(const rdl_team *team, rdl_dtype dtype, rdl_decoder *decoder) {
    const rdl_storage *storage = &decoder->storage;
    const rdl_scheme *scheme = storage->scheme;
    rdl_plan *plan = &decoder->plan;
    decoder->outer.table.memory = NULL;
    decoder->fixed = (rdl_table){0};
    const rdl_status status = rdl_plan_make(team, scheme, dtype, storage->shape,
                                            storage->planes[RDL_PART_CODES].count, storage, plan);
    if (status != RDL_OK) return status;
    if (scheme->scale == RDL_SCALE_FIXED)
        rdl_table_fix(plan, decoder->fixed.fixed, &decoder->fixed);
    return rdl_scale_is_nested(scheme) ? rdl_outer_level_decode(plan, &decoder->outer) : RDL_OK;
}

void rdl_decoder_close(rdl_decoder *decoder) { free(decoder->outer.table.memory); }

/* Inlined, its buffer would lie on the stack beside that of rdl_transform_range(). */
__attribute__((noinline)) void rdl_decoder_scales(const rdl_decoder *decoder, int64_t count,
                                                  rdl_table *table) {
    const rdl_plan *plan = &decoder->plan;
    const rdl_outer_level *outer = rdl_scale_is_nested(plan->scheme) ? &decoder->outer : NULL;
    rdl_spread_buffer buffer;
    const rdl_scale_batch batch =
        rdl_scale_batch_of(plan, table, table->first, count, outer, &buffer);
    table->scaling.ordinary = rdl_scales_decode(plan, batch, table->first);
}

void rdl_decoder_values(const rdl_decoder *decoder, int64_t begin, int64_t end, void *target) {
    const rdl_plan *plan = &decoder->plan;
    if (!rdl_scale_is_computed(plan->scheme)) {
        rdl_transform_range(plan, &decoder->fixed, begin, end, target);
        return;
    }
    _Alignas(64) double arrays[2][RDL_BATCH + RDL_PADDING];
    rdl_table table = {.scaling =
                           rdl_scaling_in(plan->scheme, false, true, arrays, sizeof *arrays)};
    for (int64_t index = begin; index < end;) {
        rdl_stretch stretch = rdl_stretch_at(&plan->grouping, index, end);
        table.first = stretch.group;
        rdl_decoder_scales(decoder, rdl_stretch_limit(&plan->grouping, index, &stretch, RDL_BATCH),
                           &table);
        rdl_transform_range(plan, &table, index, index + stretch.runs.count,
                            (char *)target + (index - begin) * rdl_dtype_size(plan->dtype));
        index += stretch.runs.count;
    }
}
