#include "quantize/decoder.h"

#include "quantize/transform.h"

rdl_status rdl_decoder_open(const rdl_team *team, rdl_dtype dtype, rdl_decoder *decoder) {
    const rdl_storage *storage = &decoder->storage;
    const rdl_scheme *scheme = storage->scheme;
    rdl_setup *setup = &decoder->setup;
    decoder->outer.scales.table.memory = decoder->outer.offsets.table.memory = NULL;
    decoder->fixed = (rdl_scale_table){0};
    const rdl_status status = rdl_setup_make(team, scheme, dtype, storage->shape,
                                             storage->planes[RDL_PART_CODES].count, storage, setup);
    if (status != RDL_OK) return status;
    if (scheme->scale == RDL_SCALE_FIXED)
        rdl_scale_table_fix(setup, decoder->fixed.fixed, &decoder->fixed);
    return rdl_outer_levels_open(setup, &decoder->outer);
}

void rdl_decoder_close(rdl_decoder *decoder) { rdl_outer_levels_close(&decoder->outer); }

/* Inlined, its buffer would lie on the stack beside that of rdl_transform_range(). */
__attribute__((noinline)) void rdl_decoder_scales(const rdl_decoder *decoder, int64_t count,
                                                  rdl_scale_table *table) {
    const rdl_setup *setup = &decoder->setup;
    rdl_outer_buffer buffer;
    const rdl_scale_batch batch =
        rdl_scale_batch_of(setup, table, table->first, count, &decoder->outer, &buffer);
    table->scaling.ordinary = rdl_scales_decode(setup, batch, table->first);
}

void rdl_decoder_values(const rdl_decoder *decoder, int64_t begin, int64_t end, void *target) {
    const rdl_setup *setup = &decoder->setup;
    if (!rdl_scale_is_computed(setup->scheme)) {
        rdl_transform_range(setup, &decoder->fixed, begin, end, target);
        return;
    }
    _Alignas(64) double arrays[2][RDL_BATCH + RDL_PADDING];
    rdl_scale_table table = {
        .scaling = rdl_scaling_in(setup->scheme, false, true, arrays, sizeof *arrays)};
    for (int64_t index = begin; index < end;) {
        rdl_cursor cursor = rdl_cursor_at(&setup->grouping, index, end);
        table.first = cursor.group;
        rdl_decoder_scales(decoder, rdl_cursor_limit(&setup->grouping, index, &cursor, RDL_BATCH),
                           &table);
        rdl_transform_range(setup, &table, index, index + cursor.runs.count,
                            (char *)target + (index - begin) * rdl_dtype_size(setup->dtype));
        index += cursor.runs.count;
    }
}
