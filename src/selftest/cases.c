#include "selftest/cases.h"

#include <stdio.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))

enum { ROWS = RDL_TRIAL_ROWS, WIDTH = RDL_TRIAL_WIDTH, COUNT = RDL_TRIAL_COUNT };

static const int64_t matrix[] = {ROWS, WIDTH}, flat[] = {COUNT};

static const char *const schemes[] = {"e4m3",
                                      "e5m2:rounding=stochastic",
                                      "bf16:rounding=stochastic",
                                      "fp16:rounding=odd",
                                      "e3m2:rounding=toward_zero",
                                      "float:exp=8,man=10,bias=200",
                                      "fixed:wl=12,fl=5,rounding=up",
                                      "int32:scale=0.37",
                                      "int8:group=row",
                                      "uint4:group=axis1",
                                      "int3:group=7",
                                      "int4:group=32,scale=mse",
                                      "e4m3:group=4x16",
                                      "mxfp4:rounding=stochastic",
                                      "mxfp6",
                                      "mxint8",
                                      "nvfp4",
                                      "q4_0",
                                      "q5_1",
                                      "q8_0",
                                      "nf4",
                                      "dynamic8"};

static const char *const states[] = {"e4m3:group=256", "e4m3:group=256,rounding=stochastic",
                                     "dynamic8:group=256", "bf16"};

static const struct {
    const char *name;
    rdl_optimizer settings;
} optimizers[] = {
    {"AdamW",
     {sizeof(rdl_optimizer), RDL_UPDATE_ADAM, 0.01, 0.9, 0.99, .epsilon = 1e-8, .weight_decay = 0.1,
      .seed = 3, .decoupled_decay = true, .stochastic_weights = true}},
    {"SGD", {sizeof(rdl_optimizer), RDL_UPDATE_SGD, 0.01, 0.9, .nesterov = true}},
    {"Lion", {sizeof(rdl_optimizer), RDL_UPDATE_LION, 0.01, 0.9, .beta2 = 0.99}}};

/* Weights, then activations. */
static const char *const products[][2] = {{"int8:group=row", "uint8:group=row"},
                                          {"int8:group=row", "int8:group=row"},
                                          {"uint4:group=32", "int8:group=32"},
                                          {"q4_0", "q8_0"},
                                          {"q8_0", "q8_0"},
                                          {"mxfp4", "q8_0"}};

/* Few rows and many go to different kernels. */
static const int64_t product_rows[] = {1, ROWS};

static const rdl_dtype dtypes[] = {RDL_FLOAT32, RDL_BFLOAT16, RDL_FLOAT16};
static const char *const dtype_names[] = {"float32", "bfloat16", "float16"};

/* Finite in every dtype. The rows of `singles` have all magnitudes, and some have ties. */
void rdl_trial_make_inputs(rdl_trial_memory *memory) {
    uint32_t state = 1;
    for (uint32_t i = 0; i < COUNT; i++) {
        state = state * 1664525U + 1013904223U;
        const uint32_t row = i / WIDTH, digits = state & (row % 3 ? 0x83FFFFFFU : 0x83F80000U);
        const uint32_t single = digits + ((row % 2 ? 122 : row * 7) << 23),
                       moderate = digits + (119U << 23);
        memcpy(&memory->inputs.singles[i], &single, sizeof single);
        memcpy(&memory->inputs.moderate[i], &moderate, sizeof moderate);
        memory->inputs.halves[i] = (uint16_t)((state >> 16 & 0x8FFF) + (row % 2 ? 0x3400 : 0));
    }
}

/* One case. After a failure the rest of it is dropped. */
typedef struct run {
    const rdl_trial *trial;
    rdl_cuda_call call;
    size_t used;
    rdl_scheme *schemes[2];
    rdl_status status;
} run;

static const rdl_round_options random_bits = {sizeof random_bits, .seed = 7, .stream = 2,
                                              .offset = 5};

static void *take(run *r, size_t size) {
    char *start = r->trial->memory->outputs + r->used;
    r->used += (size + 63) / 64 * 64;
    return start;
}

static rdl_tensor like(const rdl_tensor *x, run *r) {
    return (rdl_tensor){take(r, sizeof(float[COUNT])), x->dtype, x->rank, x->shape, NULL};
}

static const rdl_scheme *parse(run *r, int slot, const char *text) {
    if (r->status == RDL_OK) r->status = rdl_scheme_parse(text, &r->schemes[slot]);
    return r->schemes[slot];
}

static rdl_tensor rounded(run *r, const rdl_scheme *scheme, const rdl_tensor *x) {
    const rdl_tensor out = like(x, r);
    rdl_round_options options = random_bits;
    options.clipped = take(r, COUNT);
    rdl_context *context = r->trial->context;
    if (r->status == RDL_OK)
        r->status = context ? rdl_round(context, scheme, x, &out, &options)
                            : rdl_cuda_round(&r->call, scheme, x, &out, &options);
    return out;
}

static rdl_quantized quantized(run *r, const rdl_scheme *scheme, const rdl_tensor *x) {
    rdl_quantized q = {sizeof q, scheme, .rank = x->rank, .shape = x->shape};
    if (r->status == RDL_OK) r->status = rdl_quantized_sizes(&q);
    rdl_buffer *buffer;
    for (rdl_part part = 0; (buffer = rdl_quantized_buffer(&q, part)); part++)
        buffer->data = take(r, buffer->size);
    /* Only a device reports a refusal in memory, so the report goes where nothing is compared. */
    int64_t *refused = (void *)(r->trial->memory->workspace + r->call.workspace_size);
    rdl_context *context = r->trial->context;
    if (r->status == RDL_OK)
        r->status = context ? rdl_quantize(context, x, &q, &random_bits)
                            : rdl_cuda_quantize(&r->call, x, &q, &random_bits, refused);
    return q;
}

static rdl_tensor input(const run *r, rdl_dtype dtype) {
    rdl_trial_memory *memory = r->trial->memory;
    return (rdl_tensor){dtype == RDL_FLOAT32 ? (void *)memory->inputs.singles
                                             : memory->inputs.halves,
                        dtype, 2, matrix, NULL};
}

static void rounding(run *r, size_t index, char *name, size_t size) {
    const size_t dtype = index % LENGTH(dtypes), scheme = index / LENGTH(dtypes);
    snprintf(name, size, "rounding %s to %s", dtype_names[dtype], schemes[scheme]);
    const rdl_tensor x = input(r, dtypes[dtype]);
    rounded(r, parse(r, 0, schemes[scheme]), &x);
}

static void packing(run *r, size_t index, char *name, size_t size) {
    const size_t dtype = index % LENGTH(dtypes), scheme = index / LENGTH(dtypes);
    snprintf(name, size, "packing %s as %s", dtype_names[dtype], schemes[scheme]);
    rdl_tensor x = input(r, dtypes[dtype]);
    /* A value that overflowed could be refused. */
    if (x.dtype == RDL_FLOAT32) x.data = r->trial->memory->inputs.moderate;
    const rdl_quantized q = quantized(r, parse(r, 0, schemes[scheme]), &x);
    const rdl_tensor out = like(&x, r);
    rdl_context *context = r->trial->context;
    if (r->status == RDL_OK)
        r->status =
            context ? rdl_dequantize(context, &q, &out) : rdl_cuda_dequantize(&r->call, &q, &out);
}

static void stepping(run *r, size_t index, char *name, size_t size) {
    const size_t dtype = index % 2, state = index / 2 % LENGTH(states),
                 rule = index / 2 / LENGTH(states);
    snprintf(name, size, "%s on %s with state in %s", optimizers[rule].name, dtype_names[dtype],
             states[state]);
    const rdl_optimizer *optimizer = &optimizers[rule].settings;
    const rdl_scheme *scheme = parse(r, 0, states[state]);
    const rdl_tensor gradient = {r->trial->memory->inputs.moderate, RDL_FLOAT32, 2, matrix, NULL};
    const rdl_tensor zeros = like(&(rdl_tensor){NULL, RDL_FLOAT32, 1, flat, NULL}, r),
                     x = input(r, dtypes[dtype]);
    const rdl_quantized first = quantized(r, scheme, &zeros), second = quantized(r, scheme, &zeros);
    rdl_parameter parameter = {sizeof parameter,
                               rounded(r, parse(r, 1, "bf16"), &x),
                               gradient,
                               &first,
                               optimizer->rule == RDL_UPDATE_ADAM ? &second : NULL,
                               .key = 9};
    rdl_context *context = r->trial->context;
    for (parameter.step = 1; r->status == RDL_OK && parameter.step <= 3; parameter.step++) {
        r->status = context ? rdl_optimizer_step(context, optimizer, &parameter, 1, NULL)
                            : rdl_cuda_optimizer_step(&r->call, optimizer, &parameter, 1, NULL);
    }
}

static void multiplying(run *r, size_t index, char *name, size_t size) {
    const char *const *pair = products[index / LENGTH(product_rows)];
    const int64_t rows = product_rows[index % LENGTH(product_rows)];
    snprintf(name, size, "a product of %s by %s at a batch of %d", pair[0], pair[1], (int)rows);
    const int64_t x_shape[] = {rows, WIDTH}, out_shape[] = {rows, ROWS};
    float *moderate = r->trial->memory->inputs.moderate;
    const rdl_quantized weights =
        quantized(r, parse(r, 0, pair[0]), &(rdl_tensor){moderate, RDL_FLOAT32, 2, matrix, NULL});
    const rdl_tensor x = {r->trial->memory->inputs.halves, RDL_FLOAT16, 2, x_shape, NULL};
    const rdl_tensor out = like(&(rdl_tensor){NULL, RDL_FLOAT32, 2, out_shape, NULL}, r);
    const rdl_product product = {sizeof product, &weights, &x, .activations = parse(r, 1, pair[1]),
                                 .out = &out};
    if (r->status == RDL_OK) r->status = rdl_matmul(r->trial->context, &product);
}

/* Matmuls come last, as a device has none. */
static const struct {
    void (*run)(run *r, size_t index, char *name, size_t size);
    size_t count;
} families[] = {{rounding, LENGTH(schemes) * LENGTH(dtypes)},
                {packing, LENGTH(schemes) * LENGTH(dtypes)},
                {stepping, 2 * LENGTH(states) * LENGTH(optimizers)},
                {multiplying, LENGTH(products) * LENGTH(product_rows)}};

size_t rdl_trial_case_count(bool on_device) {
    size_t count = 0;
    for (size_t i = 0; i < LENGTH(families) - on_device; i++)
        count += families[i].count;
    return count;
}

rdl_status rdl_trial_run(const rdl_trial *trial, size_t index, char *name, size_t size) {
    run r = {trial, .call = {sizeof r.call, trial->device, .workspace = trial->memory->workspace,
                             .workspace_size = sizeof trial->memory->workspace - 64}};
    size_t family = 0;
    for (; index >= families[family].count; family++)
        index -= families[family].count;
    families[family].run(&r, index, name, size);
    rdl_scheme_free(r.schemes[0]);
    rdl_scheme_free(r.schemes[1]);
    return r.status;
}
