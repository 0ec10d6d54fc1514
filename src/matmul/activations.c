/* Packing the activations. Each row becomes a record, and for GEMM the records are transposed into
 * panels. A panel's rows are quantized and packed while they are in cache. */
#include <string.h>

#include "matmul/driver.h"
#include "quantize/transform.h"

void rdl_read_floats(const rdl_matmul_kernels *kernels, const rdl_view *view, int64_t begin,
                     int64_t count, char *staging, float *out) {
    const char *values = rdl_view_read(view, begin, begin + count, staging);
    if (view->dtype != RDL_FLOAT64) {
        kernels->widen(values, (int)view->dtype, count, 1, out);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        double x;
        memcpy(&x, values + 8 * i, sizeof x);
        out[i] = (float)x;
    }
}

static void clear_padding(const rdl_matmul_job *job, char *record, int64_t size) {
    memset(record + job->k * size, 0, (size_t)((job->padded_k - job->k) * size));
}

static void pack_integers(const rdl_matmul_job *job, const rdl_rows *row, int size, char *record) {
    job->kernels->pack_integers(row, 0, rdl_round_up(job->k, 64),
                                rdl_activation_offset(&job->x_form), size, record, 0);
    clear_padding(job, record, size);
}

const char *rdl_signed_bytes(const rdl_matmul_job *job, const rdl_rows *row, char *bytes) {
    if (row->format->form == RDL_FORM_BYTES && row->format->origin == 128)
        return (const char *)row->codes;
    job->kernels->pack_integers(row, 0, rdl_round_up(job->k, 64),
                                rdl_activation_offset(&job->x_form), 1, bytes, 0);
    return bytes;
}

static void record_integers(const rdl_matmul_job *job, const rdl_rows *row, char *record,
                            rdl_row_terms *terms) {
    float *sums = (float *)(record + rdl_record_sums(job));
    float *scales = (float *)(record + rdl_record_scales(job));
    const int64_t segments = rdl_ceil_div(job->k, RDL_SEGMENT);
    pack_integers(job, row, 1, record);
    job->kernels->sum_segments(record, job->padded_k, sums);
    if (job->value_size == 2) pack_integers(job, row, 2, record);
    if (job->kind == RDL_MATMUL_SEGMENTS) {
        for (int64_t i = 0; i < job->padded_k / RDL_SEGMENT; i++)
            scales[i] = i < segments ? row->scales[i * RDL_SEGMENT >> row->shift] : 0;
        return;
    }
    *terms = (rdl_row_terms){.zero = row->format->origin - rdl_activation_offset(&job->x_form),
                             .scale = row->scales[0]};
    if (row->zeros) terms->zero += (int64_t)row->zeros[0];
    for (int64_t i = 0; i < segments; i++)
        terms->sum += (int32_t)sums[i];
}

/* Quantizes `count` rows into the workspace. Their scheme was chosen so that nothing can fail. */
static void quantize_rows(const rdl_matmul_job *job, rdl_matmul_workspace *workspace,
                          const rdl_team *alone, const int64_t shape[2], int64_t first,
                          rdl_operand *operand) {
    const char *values =
        rdl_view_read(&job->x, first * job->k, (first + shape[0]) * job->k, workspace->staging);
    rdl_view view;
    (void)rdl_view_input("x", &(rdl_tensor){(void *)values, job->x.dtype, 2, shape, NULL}, &view);
    rdl_quantized quantized = workspace->quantized;
    quantized.shape = shape;
    (void)rdl_quantized_sizes(&quantized);
    (void)rdl_storage_open("x", &quantized, &operand->decoder.storage);
    rdl_setup setup;
    (void)rdl_setup_make(alone, quantized.scheme, view.dtype, view.shape, view.count,
                         &operand->decoder.storage, &setup);
    (void)rdl_transform(&setup, &view, NULL, &(rdl_round_options){0});
    operand->form = &job->x_form;
    operand->kernels = job->kernels;
    (void)rdl_operand_open(alone, operand);
    operand->rows_in_place = setup.codes->bits == 8 ? shape[0] : 0; /* The workspace is padded. */
}

void rdl_activation_workspace_take(const rdl_matmul_job *job, rdl_arena *arena, int64_t rows,
                                   rdl_matmul_workspace *workspace) {
    if (job->given.quantized_x || job->given.activations)
        workspace->x = rdl_operand_workspace_take(arena, &job->x_form, 1);
    if (job->given.x && !job->x.dense)
        workspace->staging = rdl_arena_take(arena, rows * job->k, job->x.size);
    if (job->given.activations) {
        workspace->quantized =
            (rdl_quantized){sizeof workspace->quantized, job->given.activations, .rank = 2};
        workspace->quantized.codes.data = rdl_arena_take(arena, rows * job->k + RDL_ROW_GRAIN, 1);
        workspace->quantized.scales.data =
            rdl_arena_take(arena, rows * job->x_form.per_row, sizeof(float));
    }
}

void rdl_activation_rows_open(const rdl_matmul_job *job, rdl_matmul_workspace *workspace,
                              int64_t first, int64_t count, rdl_activation_rows *rows) {
    rows->operand = job->given.quantized_x ? &job->quantized_x : NULL;
    rows->first = first;
    if (!job->given.activations) return;
    rows->alone = job->team;
    rows->alone.workers = 1;
    rows->shape[0] = count;
    rows->shape[1] = job->k;
    quantize_rows(job, workspace, &rows->alone, rows->shape, first, &rows->fresh);
    rows->operand = &rows->fresh;
    rows->first = 0;
}

static void record_rows(const rdl_matmul_job *job, rdl_matmul_workspace *workspace, int64_t first,
                        int64_t count, char *records) {
    rdl_activation_rows opened;
    rdl_activation_rows_open(job, workspace, job->first + first, count, &opened);
    const rdl_operand *operand = opened.operand;
    int64_t row = opened.first;
    for (int64_t i = 0; i < count; i++, row++) {
        char *record = records + i * job->record_size;
        if (operand) {
            const rdl_rows rows = rdl_operand_rows(operand, row, 1, &workspace->x);
            record_integers(job, &rows, record, &job->row_terms[first + i]);
        } else {
            rdl_read_floats(job->kernels, &job->x, row * job->k, job->k, workspace->staging,
                            (float *)record);
            clear_padding(job, record, sizeof(float));
        }
    }
}

static void transpose_records(const rdl_matmul_job *job, const char *records, int64_t offset,
                              int64_t size, char *panel) {
    const int64_t lanes = job->kernels->lanes;
    job->kernels->transpose(records + offset, job->record_size, lanes, rdl_ceil_div(size, 4),
                            panel + offset * lanes, 4 * lanes);
}

void rdl_pack_activations(const rdl_matmul_job *job, int worker, int64_t first, int64_t last) {
    rdl_matmul_workspace *workspace = &job->workspaces[worker];
    const rdl_row_format *format = &job->weight_form.format;
    const int64_t lanes = job->kernels->lanes;
    for (; first < last; first += lanes) {
        const int64_t count = rdl_min(lanes, last - first);
        char *packed = job->packed + first * job->record_size;
        record_rows(job, workspace, first, count, job->uses_gemv ? packed : workspace->records);
        if (job->uses_gemv) {
            for (int64_t i = 0; format->form == RDL_FORM_NIBBLES && i < count; i++) {
                job->kernels->arrange(packed + i * job->record_size, job->k, (int)job->value_size,
                                      format->high_first);
            }
            continue;
        }
        memset(workspace->records + count * job->record_size, 0,
               (size_t)((lanes - count) * job->record_size));
        transpose_records(job, workspace->records, 0,
                          rdl_round_up(job->k, RDL_SEGMENT) * job->value_size, packed);
        if (job->kind == RDL_MATMUL_SEGMENTS) {
            const int64_t size = rdl_record_scales(job) - rdl_record_sums(job);
            transpose_records(job, workspace->records, rdl_record_sums(job), 2 * size, packed);
        }
    }
}
