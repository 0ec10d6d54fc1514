/* rdl_matmul and rdl_grouped_matmul: their checks, and what they set up for the driver. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "core/float_env.h"
#include "core/status.h"
#include "matmul/driver.h"
#include "storage/panels.h"

typedef struct matmul_call {
    rdl_matmul_job job;
    rdl_context *context;
    rdl_shape x_shape;
    rdl_view bias;
    rdl_quantized whole_x; /* The activations, if they are quantized ahead of the matmul. */
    void *x_memory, *memory;
    rdl_extent written;
} matmul_call;

static rdl_status check_choices(const rdl_product *given) {
    if (!given->x == !given->quantized_x)
        return RDL_INVALID("exactly one of x and quantized_x must be given");
    if (given->activations && !given->x)
        return RDL_INVALID("x is quantized already, so activations must not be given");
    if (!!given->out + !!given->quantized_out + !!given->sums32 + !!given->sums64 != 1) {
        return RDL_INVALID("exactly one of out, quantized_out, sums32 and sums64 must be given");
    }
    if ((unsigned)given->function > RDL_FUNCTION_RELU6) {
        return RDL_INVALID("function is %d, which is not an rdl_activation_function",
                           (int)given->function);
    }
    if ((given->sums32 || given->sums64) && (given->bias || given->function != RDL_FUNCTION_NONE)) {
        return RDL_INVALID("integer sums take neither a bias nor a function");
    }
    if (given->activations && given->activations->cast.random_bits > 0) {
        return RDL_INVALID("activations is %.200s, but a matmul has no seed; quantize x first",
                           given->activations->text);
    }
    return RDL_OK;
}

static rdl_status open_inputs(matmul_call *call) {
    rdl_matmul_job *job = &call->job;
    const rdl_product *given = &job->given;
    const rdl_storage *weights = &job->weights.decoder.storage;
    rdl_status status = rdl_storage_open("weights", given->weights, &job->weights.decoder.storage);
    if (status != RDL_OK) return status;
    status = given->x
                 ? rdl_view_input("x", given->x, &job->x)
                 : rdl_storage_open("x", given->quantized_x, &job->quantized_x.decoder.storage);
    if (status != RDL_OK) return status;
    const rdl_shape x = call->x_shape =
        given->x ? job->x.shape : job->quantized_x.decoder.storage.shape;
    if (weights->shape.rank != 2 || x.rank == 0 || rdl_shape_width(x) != weights->shape.sizes[1]) {
        return RDL_INVALID("x has shape %s and the weights %s; they must be [..., K] and [N, K]",
                           rdl_shape_print(x).text, rdl_shape_print(weights->shape).text);
    }
    job->n = weights->shape.sizes[0];
    job->k = weights->shape.sizes[1];
    status = rdl_shape_count("x", (rdl_shape){x.rank - 1, x.sizes}, &job->m);
    if (status != RDL_OK || !given->bias) return status;
    status = rdl_view_input("bias", given->bias, &call->bias);
    if (status != RDL_OK) return status;
    return rdl_shape_match("bias", call->bias.shape, "a row of the result",
                           (rdl_shape){1, &job->n});
}

static rdl_status open_quantized_out(rdl_matmul_job *job) {
    rdl_storage *storage = &job->output.encoder.storage;
    const rdl_status status = rdl_storage_open("out", job->given.quantized_out, storage);
    if (status != RDL_OK) return status;
    const rdl_scheme *scheme = storage->scheme;
    if (scheme->cast.element.bits == 8 && !rdl_scale_is_computed(scheme) &&
        scheme->cast.random_bits == 0)
        return RDL_OK;
    return RDL_INVALID("out has the scheme %.200s; it must have 8 bits, a fixed scale or none, and "
                       "no stochastic rounding",
                       scheme->text);
}

static rdl_status open_output(matmul_call *call) {
    rdl_matmul_job *job = &call->job;
    const rdl_product *given = &job->given;
    int64_t sizes[RDL_MAX_RANK], count = 0;
    const rdl_shape shape = {call->x_shape.rank, sizes};
    memcpy(sizes, call->x_shape.sizes, (size_t)shape.rank * sizeof *sizes);
    sizes[shape.rank - 1] = job->n;
    rdl_status status = rdl_shape_count("the result", shape, &count);
    if (status == RDL_OK && given->out)
        status = rdl_view_output("out", given->out, &job->output.view);
    if (status == RDL_OK && given->quantized_out) status = open_quantized_out(job);
    if (status != RDL_OK) return status;

    rdl_extent extent = given->sums32 ? rdl_extent_of(given->sums32, (size_t)count * 4)
                                      : rdl_extent_of(given->sums64, (size_t)count * 8);
    if (given->out || given->quantized_out) {
        const rdl_storage *storage = &job->output.encoder.storage;
        extent = given->out ? job->output.view.extent : storage->extents[RDL_PART_CODES];
        status = rdl_shape_match("out", given->out ? job->output.view.shape : storage->shape,
                                 "the result", shape);
    }
    call->written = extent;
    return status;
}

static rdl_status check_apart(const matmul_call *call, rdl_extent out) {
    const rdl_matmul_job *job = &call->job;
    rdl_status status = rdl_storage_check_apart(&job->weights.decoder.storage, "out", out);
    if (status == RDL_OK)
        status = rdl_storage_check_apart(&job->quantized_x.decoder.storage, "out", out);
    if (status == RDL_OK &&
        (rdl_extents_overlap(out, job->x.extent) || rdl_extents_overlap(out, call->bias.extent)))
        return RDL_INVALID("out overlaps x or the bias; they must not share memory");
    return status;
}

static rdl_status open_call(const rdl_product *product, matmul_call *call) {
    if (!product) return RDL_INVALID("product must not be NULL");
    rdl_product *given = &call->job.given;
    rdl_status status = rdl_read_struct("rdl_product", product, given, sizeof *given);
    if (status == RDL_OK) status = check_choices(given);
    if (status == RDL_OK) status = open_inputs(call);
    return status == RDL_OK ? open_output(call) : status;
}

/* Whether rows can be quantized apart from each other, with no allocation and no refusal. */
static bool quantizes_by_panels(const rdl_scheme *scheme, const rdl_operand_form *form) {
    const rdl_group_kind group = scheme->group.kind;
    return (group == RDL_GROUP_ROW || group == RDL_GROUP_RUN) && rdl_scale_is_computed(scheme) &&
           !rdl_scheme_has_outer_level(scheme) &&
           scheme->scale_format->cast.element.nan_code >= 0 &&
           !rdl_rule_has(scheme->scale, RDL_RULE_ZERO_POINTS | RDL_RULE_SEARCH) &&
           scheme->cast.overflow != RDL_OVERFLOW_UNBOUNDED &&
           form->format.form != RDL_FORM_FLOATS && form->length <= RDL_STAGED;
}

static rdl_status quantize_whole(matmul_call *call) {
    rdl_product *given = &call->job.given;
    rdl_quantized *x = &call->whole_x;
    *x = (rdl_quantized){sizeof *x, given->activations, .rank = call->x_shape.rank,
                         .shape = call->x_shape.sizes};
    rdl_status status = rdl_quantized_sizes(x);
    if (status != RDL_OK) return status;
    rdl_arena arena = {0};
    for (int i = 0; i < RDL_PARTS; i++)
        rdl_arena_take(&arena, (int64_t)rdl_quantized_buffer(x, (rdl_part)i)->size, 1);
    status = rdl_allocate(arena.used, 1, &call->x_memory);
    arena = (rdl_arena){call->x_memory, 0};
    for (int i = 0; i < RDL_PARTS; i++) {
        rdl_buffer *buffer = rdl_quantized_buffer(x, (rdl_part)i);
        buffer->data = rdl_arena_take(&arena, (int64_t)buffer->size, 1);
    }
    if (status == RDL_OK) status = rdl_quantize(call->context, given->x, x, NULL);
    given->quantized_x = x;
    given->x = NULL;
    given->activations = NULL;
    return status == RDL_OK ? rdl_storage_open("x", x, &call->job.quantized_x.decoder.storage)
                            : status;
}

static rdl_status open_operand(rdl_matmul_job *job, rdl_operand_form *form, rdl_operand *operand) {
    const rdl_storage *storage = &operand->decoder.storage;
    rdl_operand_describe(&job->team, storage->scheme, storage->shape,
                         storage->planes[RDL_PART_CODES].count, form);
    form->format.high_first = rdl_operand_is_high_first(storage);
    operand->form = form;
    operand->kernels = job->kernels;
    return rdl_operand_open(&job->team, operand);
}

static rdl_status open_operands(matmul_call *call) {
    rdl_matmul_job *job = &call->job;
    const rdl_product *given = &job->given;
    rdl_status status = open_operand(job, &job->weight_form, &job->weights);
    if (status == RDL_OK && given->activations) {
        rdl_operand_describe(&job->team, given->activations, call->x_shape, job->x.count,
                             &job->x_form);
        if (!quantizes_by_panels(given->activations, &job->x_form)) status = quantize_whole(call);
    }
    if (status == RDL_OK && given->quantized_x)
        status = open_operand(job, &job->x_form, &job->quantized_x);
    rdl_matmul_classify(job, job->weights.decoder.storage.scheme);
    if (status != RDL_OK || (!given->sums32 && !given->sums64)) return status;

    if (job->kind != RDL_MATMUL_INTEGERS) {
        return RDL_INVALID("integer sums need x and the weights to be integers of at most 8 bits, "
                           "with one scale a row or fewer and no offsets; the weights are %.200s",
                           job->weights.decoder.storage.scheme->text);
    }
    if (given->sums32 && job->wide) {
        return RDL_INVALID("a sum of %" PRId64
                           " products of up to %d by %d could overflow int32; ask for int64",
                           job->k, job->x_form.reach, job->weight_form.reach);
    }
    return RDL_OK;
}

/* The bias as float32, and memory for quantized results. */
static rdl_status prepare_extras(matmul_call *call) {
    rdl_matmul_job *job = &call->job;
    const rdl_product *given = &job->given;
    if (!given->bias && !given->quantized_out) return RDL_OK;
    const int64_t floats = given->bias ? job->n + RDL_PADDING : 0;
    const int64_t strided = given->bias && !call->bias.dense ? job->n * call->bias.size : 0;
    const int64_t codes = given->quantized_out ? job->m * job->n : 0;
    const rdl_status status = rdl_allocate(4 * floats + rdl_max(strided, codes), 1, &call->memory);
    if (status != RDL_OK) return status;
    char *rest = (char *)call->memory + 4 * floats;
    if (given->bias) {
        job->bias = call->memory;
        memset(job->bias + job->n, 0, sizeof(float[RDL_PADDING]));
        rdl_read_floats(job->kernels, &call->bias, 0, job->n, rest, job->bias);
    }
    job->output.codes = (uint8_t *)rest;
    return given->quantized_out ? rdl_decoder_open(&job->team, RDL_FLOAT32, &job->output.encoder)
                                : RDL_OK;
}

static rdl_status store_codes(const rdl_matmul_job *job) {
    const rdl_storage *storage = &job->output.encoder.storage;
    if (job->output.unstorable) {
        return RDL_FAIL(RDL_UNREPRESENTABLE,
                        "a result is NaN or infinite, which %.200s cannot store",
                        storage->scheme->text);
    }
    memcpy(storage->planes[RDL_PART_CODES].bytes, job->output.codes, (size_t)(job->m * job->n));
    return RDL_OK;
}

/* In values that would take as long to round. */
static int64_t work_of(const matmul_call *calls, size_t count) {
    double work = 0;
    for (size_t i = 0; i < count; i++) {
        const rdl_matmul_job *job = &calls[i].job;
        work += (double)job->n * (double)job->k * (1 + (double)job->m / 8) / 6;
    }
    return work < 0x1p60 ? (int64_t)work : INT64_C(1) << 60;
}

static rdl_status set_up(matmul_call *call, const rdl_team *team) {
    rdl_matmul_job *job = &call->job;
    job->team = *team;
    job->kernels = rdl_matmul_kernels_for(job->team.executor.backend, job->team.executor.features);
    const rdl_status status = job->k > 0 ? open_operands(call) : RDL_OK;
    return status == RDL_OK ? prepare_extras(call) : status;
}

static bool is_empty(const matmul_call *call) { return call->job.m == 0 || call->job.n == 0; }

static rdl_status multiply(rdl_context *context, matmul_call *calls, size_t count) {
    rdl_team team;
    rdl_watch watch;
    rdl_status status = rdl_team_make(context, work_of(calls, count), 0, &team);
    for (size_t i = 0; status == RDL_OK && i < count; i++) {
        calls[i].context = context;
        if (!is_empty(&calls[i])) status = set_up(&calls[i], &team);
    }
    if (status != RDL_OK) return status;
    team.watch = rdl_watch_start(&team.executor, work_of(calls, count), &watch);
    rdl_matmul_job *jobs[RDL_MAX_GROUPED];
    int busy = 0;
    for (size_t i = 0; i < count; i++) {
        calls[i].job.team.watch = team.watch;
        if (!is_empty(&calls[i])) jobs[busy++] = &calls[i].job;
    }
    status = rdl_watch_end(team.watch, rdl_matmul_run(jobs, busy));
    for (size_t i = 0; status == RDL_OK && i < count; i++) {
        if (calls[i].job.given.quantized_out && !is_empty(&calls[i]))
            status = store_codes(&calls[i].job);
    }
    return status;
}

bool rdl_is_worth_preparing(const rdl_quantized *weights, const rdl_scheme *activations) {
    if (!weights || !weights->scheme) return false;
    const rdl_shape shape = {weights->rank, weights->shape};
    int64_t count;
    if (rdl_shape_count("weights", shape, &count) != RDL_OK ||
        rdl_panels_fault(weights->scheme, shape))
        return false;
    rdl_matmul_job job = {.team.kernels = rdl_kernels_for(RDL_BACKEND_SCALAR), .k = shape.sizes[1]};
    const int64_t row[] = {1, job.k};
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    rdl_operand_describe(&job.team, weights->scheme, shape, count, &job.weight_form);
    if (activations)
        rdl_operand_describe(&job.team, activations, (rdl_shape){2, row}, job.k, &job.x_form);
    rdl_float_env_leave(&saved);
    rdl_matmul_classify(&job, weights->scheme);
    if (job.has_blocks || !activations) return job.has_blocks;
    return job.kind == RDL_MATMUL_FLOATS ? job.weight_form.format.form != RDL_FORM_FLOATS
                                         : rdl_prepared_kernel_takes(&job);
}

rdl_status rdl_grouped_matmul(rdl_context *context, const rdl_product *const *products,
                              size_t count) {
    if (count == 0) return RDL_OK;
    if (!products) return RDL_INVALID("products must not be NULL");
    if (count > RDL_MAX_GROUPED)
        return RDL_INVALID("count is %zu; it must be at most %d", count, RDL_MAX_GROUPED);
    /* Too large for a stack on which the first worker also runs. */
    matmul_call *calls = calloc(count, sizeof *calls);
    if (!calls) return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for a matmul");
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    rdl_status status = RDL_OK;
    for (size_t i = 0; status == RDL_OK && i < count; i++)
        status = open_call(products[i], &calls[i]);
    for (size_t i = 0; status == RDL_OK && i < count * count; i++) {
        const matmul_call *reader = &calls[i / count], *writer = &calls[i % count];
        status = check_apart(reader, writer->written);
        if (reader != writer && rdl_extents_overlap(reader->written, writer->written))
            status = RDL_INVALID("two outputs overlap; they must not share memory");
    }
    if (status == RDL_OK) status = multiply(context, calls, count);
    rdl_float_env_leave(&saved);
    for (size_t i = 0; i < count; i++) {
        rdl_decoder_close(&calls[i].job.weights.decoder);
        rdl_decoder_close(&calls[i].job.quantized_x.decoder);
        free(calls[i].x_memory);
        free(calls[i].memory);
    }
    free(calls);
    return status;
}

rdl_status rdl_matmul(rdl_context *context, const rdl_product *product) {
    return rdl_grouped_matmul(context, &product, 1);
}
