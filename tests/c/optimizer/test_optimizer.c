/* rdl_optimizer_step(): its refusals, which write nothing, and the same bits however it is run. */
#include <fenv.h>
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

/* Ragged against every span, and enough work for several threads. */
enum { SIZE = 40001, PARAMETERS = 2, STATES = 2 };

static const int64_t shape[] = {SIZE};
static const float zeros[SIZE];

/* All that a step reads or writes. */
static struct memory {
    float weights[PARAMETERS][SIZE], gradients[PARAMETERS][SIZE];
    unsigned char states[PARAMETERS][STATES][2 * SIZE];
} memory, expected;

static struct call {
    rdl_optimizer optimizer;
    rdl_parameter parameters[PARAMETERS];
    rdl_quantized states[PARAMETERS][STATES];
} call, good;

/* Faults go into the last parameter, so that there is a good one to be left alone. */
static rdl_parameter *const last = &call.parameters[PARAMETERS - 1];
static rdl_quantized *const last_states = call.states[PARAMETERS - 1];

static void lay_out(rdl_quantized *state, const rdl_scheme *scheme, unsigned char *room) {
    *state =
        (rdl_quantized){.struct_size = sizeof *state, .scheme = scheme, .rank = 1, .shape = shape};
    EXPECT_OK(rdl_quantized_sizes(state));
    rdl_buffer *buffer;
    for (rdl_part part = 0; (buffer = rdl_quantized_buffer(state, part)); part++) {
        buffer->data = room;
        room += buffer->size;
    }
}

/* The first step of Adam. */
static void start(const rdl_scheme *scheme) {
    call.optimizer = (rdl_optimizer){.struct_size = sizeof(rdl_optimizer),
                                     .rule = RDL_UPDATE_ADAM,
                                     .learning_rate = 0.01,
                                     .beta1 = 0.9,
                                     .beta2 = 0.999,
                                     .epsilon = 1e-8};
    const rdl_tensor nothing = {(void *)zeros, RDL_FLOAT32, 1, shape, NULL};
    for (uint32_t i = 0; i < PARAMETERS; i++) {
        fill_values(memory.weights[i], SIZE, 1 + i);
        fill_values(memory.gradients[i], SIZE, 10 + i);
        for (int j = 0; j < STATES; j++) {
            lay_out(&call.states[i][j], scheme, memory.states[i][j]);
            EXPECT_OK(rdl_quantize(NULL, &nothing, &call.states[i][j], NULL));
        }
        call.parameters[i] =
            (rdl_parameter){.struct_size = sizeof(rdl_parameter),
                            .weight = {memory.weights[i], RDL_FLOAT32, 1, shape, NULL},
                            .gradient = {memory.gradients[i], RDL_FLOAT32, 1, shape, NULL},
                            .momentum = &call.states[i][0],
                            .second_moment = &call.states[i][1],
                            .step = 1,
                            .key = i};
    }
    good = call;
    expected = memory;
}

static rdl_status step(rdl_context *context, int64_t *skipped) {
    return rdl_optimizer_step(context, &call.optimizer, call.parameters, PARAMETERS, skipped);
}

/* Expects a refusal that names `part`, then puts the call back as it was. */
static void expect_refusal(const char *part) {
    int64_t skipped = -1;
    set_case(part);
    EXPECT_INVALID(step(NULL, &skipped), part);
    EXPECT_INVALID(rdl_optimizer_check(NULL, &call.optimizer, call.parameters, PARAMETERS), part);
    call = good;
    EXPECT_OK(rdl_optimizer_check(NULL, &call.optimizer, call.parameters, PARAMETERS));
    EXPECT(skipped == -1 && same_bytes(&memory, &expected, sizeof memory));
}

#define EXPECT_REFUSAL(change, part) ((change), expect_refusal(part))

static void refuse_bad_numbers(void) {
    const double numbers[] = {-1e-300, NAN, INFINITY, 1e39};
    for (size_t i = 1; i < COUNT(numbers); i++)
        EXPECT_REFUSAL(call.optimizer.learning_rate = -numbers[i], "between -2^127 and 2^127");
    for (size_t at = offsetof(rdl_optimizer, beta1); at < offsetof(rdl_optimizer, seed);
         at += sizeof(double)) {
        for (size_t i = 0; i < COUNT(numbers); i++) {
            memcpy((char *)&call.optimizer + at, &numbers[i], sizeof(double));
            expect_refusal("it must be between 0 and 2^127");
        }
    }
}

static void refuse_bad_settings(void) {
    rdl_optimizer *o = &call.optimizer;
    EXPECT_INVALID(rdl_optimizer_step(NULL, NULL, call.parameters, 1, NULL), "optimizer must not");
    EXPECT_REFUSAL(o->struct_size = 0, "struct_size");
    EXPECT_REFUSAL(memset(&o->rule, 0xFF, sizeof o->rule), "rule is -1");
    EXPECT_REFUSAL(o->beta1 = 1, "beta1 is 1; for Adam it must be less");
    EXPECT_REFUSAL(o->beta2 = 1, "beta2 is 1; for Adam it must be less");
    EXPECT_REFUSAL(o->beta2 = 1.5, "beta2 is 1.5; for Adam it must be at most 1");
    EXPECT_REFUSAL(o->dampening = 0.5, "dampening is 0.5, but Adam has no use");
    EXPECT_REFUSAL(o->nesterov = true, "nesterov is 1, but Adam has no use");
    EXPECT_REFUSAL(o->rule = RDL_UPDATE_LION, "epsilon is 1e-08, but Lion has no use");
    EXPECT_REFUSAL(o->rule = RDL_UPDATE_ADAGRAD, "beta1 is 0.9, but Adagrad has no use");
    o->rule = RDL_UPDATE_LAMB;
    EXPECT_REFUSAL(o->decoupled_decay = true, "decoupled_decay is 1, but LAMB has no use");
    o->rule = RDL_UPDATE_ADEMAMIX;
    EXPECT_REFUSAL(o->beta3_warmup = 10, "beta3_warmup needs beta1 and beta3");
    *o = (rdl_optimizer){.struct_size = sizeof *o, .rule = RDL_UPDATE_SGD};
    EXPECT_REFUSAL(o->nesterov = true, "nesterov needs a beta1 above 0");
}

static void refuse_bad_parameters(void) {
    static const int64_t shorter[] = {SIZE - 1}, still[] = {0};
    EXPECT_INVALID(rdl_optimizer_step(NULL, &call.optimizer, NULL, 1, NULL), "parameters must not");
    EXPECT_REFUSAL(call.parameters[0].struct_size = 0, "struct_size");
    EXPECT_REFUSAL(last->struct_size -= 8, "struct_size");
    EXPECT_REFUSAL(last->step = 0, "parameter 1: step is 0; it must be at least 1");
    EXPECT_REFUSAL(last->weight.data = NULL, "parameter 1: weight");
    EXPECT_REFUSAL(last->weight.strides = still, "parameter 1: weight");
    EXPECT_REFUSAL(last->gradient.data = NULL, "parameter 1: gradient");
    EXPECT_REFUSAL(last->gradient.shape = shorter, "[40000]");
    EXPECT_REFUSAL(last->gradient.dtype = RDL_FLOAT64, "gradient is float64");
    EXPECT_REFUSAL(last->weight.dtype = RDL_FLOAT64, "weight is float64");
    EXPECT_REFUSAL(last->second_moment = NULL, "parameter 1: second_moment");
    EXPECT_REFUSAL(last->slow_momentum = last->momentum, "slow_momentum must be NULL");
    EXPECT_REFUSAL(last_states[0].scales.size--, "scales");
    last_states[1].shape = shorter;
    EXPECT_OK(rdl_quantized_sizes(&last_states[1]));
    expect_refusal("second_moment has shape [40000]; it must be [40001]");
}

static void refuse_bad_schemes(void) {
    static const struct {
        int state;
        const char *text, *part;
    } cases[] = {
        {0, "int8", "its group must be a power of two"},
        {0, "int8:group=100", "its group must be a power of two"},
        {1, "int4:group=4", "its group must be a power of two"},
        {1, "int8:group=4096", "its group must be a power of two"},
        {0, "nvfp4", "one level of scales"},
        {0, "uint3:group=2048", "must fill whole bytes"},
        {0, "uint8:scale=absmax,group=256", "it must hold zero and negative values"},
        {1, "q4_0", "must not be signed_max"},
        {0, "q4_1", "must not have offsets"},
        {0, "int8:group=256,scale=mse", "must not be mse"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        rdl_scheme *scheme = parse_scheme(cases[i].text);
        const int state = cases[i].state;
        lay_out(&last_states[state], scheme, memory.states[PARAMETERS - 1][state]);
        expect_refusal(cases[i].part);
        rdl_scheme_free(scheme);
    }
}

static void refuse_overlaps(void) {
    EXPECT_REFUSAL(last->gradient = last->weight, "gradient overlaps weight");
    EXPECT_REFUSAL(last_states[0].codes.data = last->weight.data, "weight overlaps the codes");
    EXPECT_REFUSAL(last_states[1].scales.data = last->gradient.data,
                   "gradient overlaps the scales");
    EXPECT_REFUSAL(last->second_moment = last->momentum, "momentum overlaps the codes");
    EXPECT_REFUSAL(last->momentum = call.parameters[0].second_moment, "two parameters share");
}

static void test_small_step(void) {
    float weights[] = {1, 2, 3}, gradients[] = {4, NAN, -8};
    const int64_t three[] = {3};
    const rdl_optimizer sgd = {.struct_size = sizeof sgd, .learning_rate = 0.25};
    const rdl_parameter parameter = {.struct_size = sizeof parameter,
                                     .weight = {weights, RDL_FLOAT32, 1, three, NULL},
                                     .gradient = {gradients, RDL_FLOAT32, 1, three, NULL},
                                     .step = 1};
    int64_t skipped = -1;
    EXPECT_OK(rdl_optimizer_step(NULL, &sgd, &parameter, 1, &skipped));
    EXPECT(weights[0] == 0 && isnan(weights[1]) && weights[2] == 5 && skipped == 1);
    EXPECT_OK(rdl_optimizer_step(NULL, &sgd, NULL, 0, &skipped));
    EXPECT(skipped == 0);
}

/* A later header's parameters are longer, and their array is walked by `struct_size`. */
static void test_longer_parameters(const rdl_scheme *scheme) {
    start(scheme);
    struct {
        rdl_parameter known;
        uint64_t added;
    } longer[] = {{call.parameters[0], 0}, {call.parameters[1], 1}};
    longer[0].known.struct_size = longer[1].known.struct_size = sizeof *longer;
    EXPECT_INVALID(rdl_optimizer_step(NULL, &call.optimizer, &longer->known, 2, NULL),
                   "parameter 1");
    longer[1].added = 0;
    EXPECT_OK(rdl_optimizer_step(NULL, &call.optimizer, &longer->known, 2, NULL));
    static struct memory stepped;
    stepped = memory;
    start(scheme);
    EXPECT_OK(step(NULL, NULL));
    EXPECT(same_bytes(&memory, &stepped, sizeof memory));
}

static void test_one_weight_twice(const rdl_scheme *scheme) {
    static struct memory in_turn;
    rdl_context *context = create_context((rdl_context_options){
        .num_threads = 4, .parallel_for = run_in_reverse, .parallel_for_user = &(int){0}});
    for (size_t together = 1; together <= PARAMETERS; together++) {
        in_turn = memory;
        start(scheme);
        *last = call.parameters[0];
        last->step = 2;
        for (size_t i = 0; i < PARAMETERS; i += together)
            EXPECT_OK(
                rdl_optimizer_step(context, &call.optimizer, call.parameters + i, together, NULL));
    }
    EXPECT(same_bytes(&memory, &in_turn, sizeof memory));
    rdl_context_free(context);
}

/* Squares of small integers have an exact sum in any order. */
static void test_measured_norms(const rdl_scheme *scheme) {
    double squares[PARAMETERS][2];
    start(scheme);
    EXPECT_INVALID(rdl_optimizer_measure(NULL, &call.optimizer, last, 1, *squares), "no norms");
    EXPECT_REFUSAL(last->squares = *squares, "parameter 1: squares must be NULL");
    call.optimizer = (rdl_optimizer){sizeof(rdl_optimizer), RDL_UPDATE_LARS, .learning_rate = 1,
                                     .trust_coefficient = 1};
    for (size_t i = 0; i < PARAMETERS; i++) {
        call.parameters[i].momentum = call.parameters[i].second_moment = NULL;
        for (size_t k = 0; k < SIZE; k++) {
            memory.weights[i][k] = 3;
            memory.gradients[i][k] = (float)i + 1;
        }
    }
    good = call;
    expected = memory;
    EXPECT_INVALID(rdl_optimizer_measure(NULL, &call.optimizer, last, 1, NULL), "squares must not");
    EXPECT_OK(rdl_optimizer_measure(NULL, &call.optimizer, call.parameters, PARAMETERS, *squares));
    EXPECT(squares[0][0] == 9.0 * SIZE && squares[0][1] == 1.0 * SIZE);
    EXPECT(squares[1][0] == 9.0 * SIZE && squares[1][1] == 4.0 * SIZE);
    EXPECT_REFUSAL(last->squares = ((const double[]){1, -1}), "squares[1] is -1");
    EXPECT_REFUSAL(last->squares = ((const double[]){INFINITY, 1}), "squares[0] is inf");
    last->squares = (const double[]){1, 16};
    EXPECT_OK(step(NULL, NULL));
    EXPECT(memory.weights[0][SIZE - 1] == 0 && memory.weights[1][SIZE - 1] == 2.5F);
    last->squares = NULL;
}

/* Two steps from the start, under other float controls if `disturbed`. */
static int64_t run(const rdl_scheme *scheme, rdl_update_rule rule, rdl_context_options options,
                   bool disturbed) {
    rdl_context *context = create_context(options);
    start(scheme);
    call.optimizer.rule = rule;
    memory.gradients[0][7] = NAN;
    if (disturbed) set_float_controls(FE_UPWARD, true);
    int64_t skipped = 0;
    EXPECT_OK(step(context, NULL));
    call.parameters[0].step = last->step = 2;
    EXPECT_OK(step(context, &skipped));
    EXPECT(!disturbed || has_float_controls(FE_UPWARD, true));
    set_float_controls(FE_TONEAREST, false);
    rdl_context_free(context);
    return skipped;
}

static void test_same_bits(const char *text, rdl_update_rule rule) {
    static struct memory wanted;
    set_case(text);
    rdl_scheme *scheme = parse_scheme(text);
    const int64_t skipped =
        run(scheme, rule, (rdl_context_options){.backend = "scalar", .num_threads = 1}, false);
    wanted = memory;
    EXPECT(skipped > 0 && skipped < SIZE);
    EXPECT(!same_bytes(memory.weights, expected.weights, sizeof memory.weights));
    int tasks = 0;
    const rdl_context_options others[] = {
        {.num_threads = 2},
        {.num_threads = 3, .parallel_for = run_in_reverse, .parallel_for_user = &tasks}};
    for (size_t i = 0; i < COUNT(others); i++) {
        EXPECT(run(scheme, rule, others[i], true) == skipped);
        EXPECT(same_bytes(&memory, &wanted, sizeof memory));
    }
    EXPECT(tasks > 1);
    rdl_scheme_free(scheme);
}

int main(void) {
    rdl_scheme *scheme = parse_scheme("e4m3:group=flat256,rounding=stochastic");
    start(scheme);
    refuse_bad_numbers();
    refuse_bad_settings();
    refuse_bad_parameters();
    refuse_bad_schemes();
    refuse_overlaps();
    set_case("steps");
    test_small_step();
    test_longer_parameters(scheme);
    test_one_weight_twice(scheme);
    test_measured_norms(scheme);
    rdl_scheme_free(scheme);
    test_same_bits("e4m3:group=flat256,scale_min=2^-100,rounding=stochastic", RDL_UPDATE_ADAM);
    test_same_bits("bf16:rounding=stochastic", RDL_UPDATE_ADAM);
    test_same_bits("uint5:group=32", RDL_UPDATE_LAMB);
    return EXIT_SUCCESS;
}
