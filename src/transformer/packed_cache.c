#include "transformer/packed_cache.h"

#include "matmul/operand.h"

/* With more queries, decoding a block once is faster than once for every few. */
enum { MOST_ROWS_IN_PLACE = 16 };

static bool is_read_in_place(const rdl_setup *setup) {
    const rdl_element *element = &setup->scheme->cast.element;
    const rdl_grouping *grouping = &setup->grouping;
    return element->kind == RDL_ELEMENT_INTEGER && element->is_signed &&
           element->fraction_bits == 0 && (element->bits == 4 || element->bits == 8) &&
           setup->codes->kind == RDL_PLANE_PACKED && setup->scales &&
           rdl_plane_is_direct(setup->scales) && !setup->zero_points && !setup->offsets &&
           rdl_groups_are_runs(grouping) && grouping->width % grouping->length == 0 &&
           grouping->length % RDL_CODE_GRAIN == 0;
}

rdl_status rdl_packed_blocks_open(const rdl_team *team, rdl_packed_blocks *blocks) {
    const rdl_status status = rdl_decoder_open(team, RDL_FLOAT32, &blocks->decoder);
    if (status != RDL_OK) return status;
    const rdl_setup *setup = &blocks->decoder.setup;
    const int64_t *sizes = blocks->decoder.storage.shape.sizes;
    blocks->matmul = rdl_matmul_kernels_for(team->executor.backend, team->executor.features);
    blocks->kernels = rdl_transformer_kernels_for(team->executor.backend);
    blocks->stride = sizes[1] * sizes[2];
    blocks->scale_type = is_read_in_place(setup) && sizes[4] % setup->grouping.length == 0
                             ? rdl_widened_type(setup->scheme->scale_format)
                             : -1;
    return RDL_OK;
}

void rdl_packed_blocks_multiply(const rdl_packed_blocks *blocks, int64_t index, rdl_small_gemm gemm,
                                float *workspace) {
    const rdl_setup *setup = &blocks->decoder.setup;
    const int64_t count = gemm.depth * gemm.columns;
    if (blocks->scale_type < 0 || gemm.rows > MOST_ROWS_IN_PLACE) {
        rdl_decoder_values(&blocks->decoder, index * count, (index + 1) * count, workspace);
        gemm.b = (const char *)workspace;
        gemm.b_stride = gemm.columns * (int64_t)sizeof(float);
        blocks->kernels->gemm(&gemm);
        return;
    }
    const int bits = setup->codes->bits;
    const int64_t groups = count / setup->grouping.length, size = count * bits / 8;
    blocks->matmul->widen(rdl_plane_direct(setup->scales, index * groups), blocks->scale_type,
                          groups, 1, workspace);
    if ((index + blocks->stride) * groups < setup->scales->count) {
        const char *next = rdl_plane_direct(setup->scales, (index + blocks->stride) * groups);
        for (int64_t i = 0; i < groups * setup->scales->bits / 8; i += 64)
            __builtin_prefetch(next + i);
    }
    gemm.b = (const char *)setup->codes->bytes + index * size;
    gemm.b_stride = gemm.columns * bits / 8;
    blocks->kernels->gemm_codes(
        &gemm, &(rdl_scaled_codes){bits, workspace, setup->grouping.length, blocks->stride * size});
}
