/* Optimizer steps give the processor's bytes, for random rules, settings, schemes and values. */
#include <stdio.h>
#include <string.h>

#include "mirror.h"
#include "optimizer/moment.h"
#include "optimizer/update_rule.h"

enum { MOST_PARAMETERS = 30, PARTS = 3 };

static uint64_t state;
static char name[2048];

#define PICK(array) ((array)[next_random(&state) % COUNT(array)])

static bool one_in(uint32_t odds) { return next_random(&state) % odds == 0; }
static double maybe(double value) { return one_in(2) ? value : 0; }

static const char *const elements[] = {"fp32",
                                       "fp32",
                                       "bf16",
                                       "fp16",
                                       "e4m3",
                                       "e5m2",
                                       "e2m1",
                                       "e3m2",
                                       "e8m0",
                                       "int8",
                                       "int4",
                                       "int3",
                                       "uint8",
                                       "uint4",
                                       "uint5",
                                       "int32",
                                       "uint32",
                                       "nf4",
                                       "dynamic8",
                                       "udynamic8",
                                       "mxfp4",
                                       "mxint8",
                                       "q4_0",
                                       "fixed:wl=30,fl=20",
                                       "float:exp=8,man=10,bias=200"};
static const char *const groups[] = {"8",       "16",  "32",   "flat64",  "flat256",
                                     "flat256", "512", "1024", "flat2048"};
static const char *const rules[] = {"absmax", "minmax",    "minmax", "signed_max",
                                    "pow2",   "pow2_ceil", "0.37",   "0.02,zero_point=3"};
static const char *const formats[] = {"fp16", "bf16", "e4m3", "e8m0", "e3m2", "e2m1", "udynamic8"};
static const char *const modes[] = {"up",
                                    "odd",
                                    "stochastic",
                                    "stochastic",
                                    "stochastic",
                                    "stochastic,random_bits=3",
                                    "stochastic,random_bits=24",
                                    "stochastic,random_bits=32"};
static const char *const extras[] = {"overflow=inf", "quotient=reciprocal", "scale_use=exact",
                                     "scale_min=0.01"};

static void append(char *text, size_t size, const char *before, const char *value,
                   const char *after) {
    const size_t used = strlen(text);
    snprintf(text + used, size - used, "%c%s%s%s", strchr(text, ':') ? ',' : ':', before, value,
             after);
}

static rdl_scheme *draw_scheme(rdl_moment moment) {
    if (one_in(8)) return parse_scheme("fp32");
    for (;;) {
        char text[256];
        snprintf(text, sizeof text, "%s", PICK(elements));
        if (!one_in(4)) append(text, sizeof text, "group=", PICK(groups), "");
        if (one_in(2)) append(text, sizeof text, "scale=", PICK(rules), "");
        if (one_in(3)) append(text, sizeof text, "scale_format=(", PICK(formats), ")");
        if (one_in(2)) append(text, sizeof text, "rounding=", PICK(modes), "");
        if (one_in(4)) append(text, sizeof text, "", PICK(extras), "");
        rdl_scheme *scheme = NULL;
        if (rdl_scheme_parse(text, &scheme) != RDL_OK) continue;
        if (rdl_moment_check_scheme(moment, scheme) == RDL_OK) return scheme;
        rdl_scheme_free(scheme);
    }
}

static rdl_optimizer draw_optimizer(rdl_update_rule rule) {
    const bool heavy_ball = rule == RDL_UPDATE_SGD || rule == RDL_UPDATE_LARS;
    rdl_optimizer o = {sizeof o,
                       rule,
                       .learning_rate = one_in(10) ? 3e4 : 0.01,
                       .weight_decay = maybe(0.1),
                       .seed = (uint64_t)next_random(&state) << 20,
                       .maximize = one_in(4),
                       .stochastic_weights = one_in(2)};
    if (rule != RDL_UPDATE_ADAGRAD) o.beta1 = one_in(4) ? 0 : 0.9;
    if (rule != RDL_UPDATE_ADAGRAD && !heavy_ball) o.beta2 = 0.99;
    if (rule != RDL_UPDATE_SGD && rule != RDL_UPDATE_LION) o.epsilon = maybe(1e-8);
    if (rule == RDL_UPDATE_ADAGRAD) o.learning_rate_decay = maybe(0.1);
    if (rule == RDL_UPDATE_LARS) o.trust_coefficient = 0.02;
    if (heavy_ball) o.dampening = maybe(0.25);
    o.nesterov = heavy_ball && o.beta1 > 0 && o.dampening == 0 && one_in(2);
    if (rule == RDL_UPDATE_ADEMAMIX) {
        o.beta3 = 0.999;
        o.alpha = 5;
        o.alpha_warmup = maybe(10);
    }
    if (rule != RDL_UPDATE_LAMB && rule != RDL_UPDATE_LARS) {
        o.decoupled_decay = one_in(2);
        o.max_update_ratio = one_in(3) ? 0.05 : 0;
    }
    return o;
}

/* Like weights, with ties, stretches of zeros and a few that are not finite; or any bits at all. */
static rdl_tensor draw_tensor(const int64_t *count) {
    static const rdl_dtype dtypes[] = {RDL_FLOAT32, RDL_BFLOAT16, RDL_FLOAT16};
    const rdl_dtype dtype = PICK(dtypes);
    const size_t size = dtype == RDL_FLOAT32 ? 4 : 2;
    char *data = mirror_take((size_t)*count * size, one_in(5) ? size : 0);
    const bool wild = one_in(8), spoiled = one_in(3), coarse = one_in(4),
               half = dtype == RDL_FLOAT16;
    for (size_t i = 0; i < (size_t)*count; i++) {
        uint32_t bits = next_random(&state);
        if (!wild)
            bits = half ? (bits & 0x8FFFFFFF) + 0x30000000 : (bits & 0x83FFFFFF) + 0x3C000000;
        if (coarse) bits &= 0xFFE00000;
        if (i / 300 % 7 == 3) bits &= 0x80000000;
        if (spoiled && one_in(200)) bits = half ? 0xFC000000 : one_in(2) ? 0x7F800000 : 0xFFC10000;
        memcpy(data + i * size, (char *)&bits + 4 - size, size);
    }
    return (rdl_tensor){data, dtype, 1, count, NULL};
}

/* Zeros, as before a first step; or any codes at all. */
static rdl_quantized draw_state(const rdl_scheme *scheme, const int64_t *count) {
    static float zero;
    rdl_quantized q = {sizeof q, scheme, RDL_LAYOUT_NATIVE, .rank = 1, .shape = count};
    EXPECT_OK(rdl_quantized_sizes(&q));
    rdl_buffer *buffers[PARTS] = {&q.codes, &q.scales, &q.zero_points};
    for (size_t i = 0; i < PARTS; i++)
        buffers[i]->data = mirror_take(buffers[i]->size, !one_in(5) ? 0 : i == 0 ? 4 : 1);
    EXPECT_OK(
        rdl_quantize(NULL, &(rdl_tensor){&zero, RDL_FLOAT32, 1, count, (int64_t[]){0}}, &q, NULL));
    const bool wild = one_in(6);
    for (size_t i = 0; wild && i < PARTS; i++) {
        for (size_t k = 0; k < buffers[i]->size; k++)
            ((uint8_t *)buffers[i]->data)[k] = (uint8_t)next_random(&state);
    }
    return q;
}

/* The same parameters on both sides. */
static struct {
    rdl_parameter host[MOST_PARAMETERS], device[MOST_PARAMETERS];
    rdl_quantized states[MOST_PARAMETERS][RDL_MOMENTS][2];
} both;

static void draw_parameter(size_t index, const int64_t *count,
                           rdl_scheme *const schemes[RDL_MOMENTS]) {
    rdl_parameter *host = &both.host[index], *device = &both.device[index];
    *host =
        (rdl_parameter){sizeof *host, .step = one_in(8) ? 7 : 1, .key = next_random(&state) % 4};
    host->offset = one_in(2)   ? 0
                   : one_in(2) ? next_random(&state)
                               : 0 - (uint64_t)(next_random(&state) % 3000);
    host->weight = draw_tensor(count);
    host->gradient = draw_tensor(count);
    *device = *host;
    device->weight = tensor_on_device(host->weight);
    device->gradient = tensor_on_device(host->gradient);
    const rdl_quantized **places[RDL_MOMENTS][2] = {{&host->momentum, &device->momentum},
                                                    {&host->second_moment, &device->second_moment},
                                                    {&host->slow_momentum, &device->slow_momentum}};
    for (int i = 0; i < RDL_MOMENTS; i++) {
        if (!schemes[i]) continue;
        rdl_quantized *pair = both.states[index][i];
        pair[0] = draw_state(schemes[i], count);
        pair[1] = quantized_on_device(pair[0]);
        *places[i][0] = &pair[0];
        *places[i][1] = &pair[1];
    }
}

static void check_steps(const rdl_optimizer *optimizer, size_t count, int steps) {
    int64_t *total = mirror_take(sizeof *total, 0);
    uint64_t *seed = mirror_take(sizeof *seed, 0);
    *seed = optimizer->seed;
    size_t workspace = 0;
    EXPECT_OK(rdl_cuda_optimizer_workspace_size(optimizer, both.device, count, &workspace));
    rdl_cuda_call call = mirror_send(workspace);
    rdl_optimizer there = *optimizer;
    if (one_in(2)) {
        call.seed = on_device(seed);
        there.seed = 0;
    }
    for (int step = 0; step < steps; step++) {
        const bool counted = !one_in(5);
        int64_t skipped = 0;
        EXPECT_OK(rdl_optimizer_step(NULL, optimizer, both.host, count, &skipped));
        EXPECT_OK(rdl_cuda_optimizer_step(&call, &there, both.device, count,
                                          counted ? on_device(total) : NULL));
        if (counted) *total += skipped;
        mirror_expect_same();
        for (size_t i = 0; i < count; i++)
            both.device[i].step = ++both.host[i].step;
    }
}

/* The parameters take their schemes from one or two sets. */
static void check_case(const rdl_optimizer *optimizer, const int64_t *sizes, size_t count,
                       uint32_t families, int steps) {
    rdl_scheme *schemes[2][RDL_MOMENTS] = {0};
    int used = snprintf(name, sizeof name, "%s on %zu parameters from %d values:",
                        rdl_update_rule_name(optimizer->rule), count, (int)sizes[0]);
    for (uint32_t family = 0; family < families; family++) {
        for (rdl_moment i = 0; i < RDL_MOMENTS; i++) {
            if (!rdl_optimizer_keeps(optimizer, i)) continue;
            schemes[family][i] = draw_scheme(i);
            used += snprintf(name + used, sizeof name - (size_t)used, " %s",
                             rdl_scheme_text(schemes[family][i]));
        }
    }
    set_case(name);
    mirror_reset();
    EXPECT(families > 0);
    for (size_t i = 0; i < count; i++)
        draw_parameter(i, &sizes[i], schemes[families > 1 && one_in(2)]);
    if (count == 3 && one_in(3)) { /* A tied weight. */
        both.host[2] = both.host[0];
        both.device[2] = both.device[0];
    }
    check_steps(optimizer, count, steps);
    for (int i = 0; i < 2 * RDL_MOMENTS; i++)
        rdl_scheme_free(schemes[i / RDL_MOMENTS][i % RDL_MOMENTS]);
}

static void check_refusals(void) {
    static const int64_t size = 40, stride = 0;
    const rdl_optimizer lion = {sizeof lion, RDL_UPDATE_LION, .learning_rate = 0.1};
    rdl_scheme *schemes[RDL_MOMENTS] = {parse_scheme("fp32")};
    set_case("refusals");
    mirror_reset();
    draw_parameter(0, &size, schemes);
    draw_parameter(1, &size, schemes);
    size_t workspace = 0;
    EXPECT_OK(rdl_cuda_optimizer_workspace_size(&lion, both.device, 2, &workspace));
    rdl_cuda_call call = mirror_send(workspace - 1);
    EXPECT_INVALID(rdl_cuda_optimizer_step(&call, &lion, both.device, 2, NULL),
                   "the workspace has");
    call.workspace_size = workspace;
    EXPECT_OK(rdl_cuda_optimizer_step(&call, &lion, NULL, 0, NULL));
    EXPECT_INVALID(rdl_cuda_optimizer_step(&call, NULL, both.device, 2, NULL),
                   "optimizer must not be NULL");
    rdl_buffer *codes = &both.states[1][RDL_MOMENTUM][1].codes;
    codes->data = (char *)codes->data + 1;
    EXPECT_INVALID(rdl_cuda_optimizer_step(&call, &lion, both.device, 2, NULL),
                   "parameter 1: momentum is misaligned");
    both.device[1].gradient.strides = &stride;
    EXPECT_INVALID(rdl_cuda_optimizer_step(&call, &lion, both.device, 2, NULL),
                   "parameter 1: gradient is strided");
    const rdl_optimizer lars = {sizeof lars, RDL_UPDATE_LARS, .beta1 = 0.9};
    both.device[1].squares = (const double[]){1, 1};
    EXPECT_INVALID(rdl_cuda_optimizer_step(&call, &lars, both.device, 2, NULL),
                   "parameter 1: squares is set");
    both.device[1].step = 0;
    EXPECT_INVALID(rdl_cuda_optimizer_step(&call, &lion, both.device, 2, NULL),
                   "parameter 1: step is 0");
    mirror_expect_same();
    rdl_scheme_free(schemes[0]);
}

int main(int count, char **arguments) {
    static const int64_t lengths[] = {0, 1, 7, 100, 257, 1000, 2048, 2049, 3333, 4500};
    state = mirror_start(count > 1 ? arguments[1] : NULL);
    const bool emulated = mirror_is_emulated();
    int64_t sizes[MOST_PARAMETERS];
    for (int i = 0; i < (emulated ? 80 : 4000); i++) {
        const rdl_optimizer optimizer =
            draw_optimizer((rdl_update_rule)(i % (RDL_UPDATE_LARS + 1)));
        for (size_t k = 0; k < MOST_PARAMETERS; k++)
            sizes[k] = !emulated && one_in(20) ? 70001 : PICK(lengths);
        const bool many = i % 79 == 1; /* More than a launch holds. */
        check_case(&optimizer, sizes, many ? MOST_PARAMETERS : 1 + next_random(&state) % 3,
                   many || one_in(2) ? 1 : 2, 2);
    }
    /* More tiles than the emulated device runs at once, and norms of several units. */
    rdl_optimizer lamb = draw_optimizer(RDL_UPDATE_LAMB);
    lamb.stochastic_weights = true;
    check_case(&lamb, (int64_t[]){200001, 90000}, 2, 1, 1);
    /* More units than a block adds up at once, which is too slow to emulate. */
    rdl_optimizer lars = {sizeof lars, RDL_UPDATE_LARS, .learning_rate = 1, .trust_coefficient = 1};
    if (!emulated) check_case(&lars, (int64_t[]){4500001}, 1, 1, 1);
    check_refusals();
    return 0;
}
