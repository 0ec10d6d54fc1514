#include "optimizer/update_rule.h"

#include <math.h>

#include "core/status.h"
#include "math/logarithm.h"

/* What a rule reads besides the learning rate and the weight decay, and how. */
enum {
    BETA1 = 1 << 0,
    BETA2 = 1 << 1,
    EPSILON = 1 << 2,
    AVERAGED = 1 << 3,   /* beta1 is the weight of an average. */
    CORRECTED = 1 << 4,  /* Divides by 1 - beta^t. */
    HEAVY_BALL = 1 << 5, /* dampening and nesterov */
    SLOW = 1 << 6,       /* beta3, alpha and their warmups */
    RATE_DECAY = 1 << 7,
    TRUST_COEFFICIENT = 1 << 8,
    TRUST = 1 << 9, /* Takes norms, so has no max_update_ratio or decoupled_decay. */
    LIKE_ADAM = BETA1 | BETA2 | EPSILON | AVERAGED | CORRECTED,
};

static const struct {
    const char *name;
    unsigned traits;
} rules[] = {
    [RDL_UPDATE_SGD] = {"SGD", BETA1 | HEAVY_BALL},
    [RDL_UPDATE_ADAM] = {"Adam", LIKE_ADAM},
    [RDL_UPDATE_LION] = {"Lion", BETA1 | BETA2 | AVERAGED},
    [RDL_UPDATE_RMSPROP] = {"RMSprop", BETA1 | BETA2 | EPSILON},
    [RDL_UPDATE_ADAGRAD] = {"Adagrad", EPSILON | RATE_DECAY},
    [RDL_UPDATE_ADEMAMIX] = {"AdEMAMix", LIKE_ADAM | SLOW},
    [RDL_UPDATE_LAMB] = {"LAMB", LIKE_ADAM | TRUST},
    [RDL_UPDATE_LARS] = {"LARS", BETA1 | HEAVY_BALL | EPSILON | TRUST | TRUST_COEFFICIENT},
};

static bool has(const rdl_optimizer *optimizer, unsigned trait) {
    return (rules[optimizer->rule].traits & trait) != 0;
}

const char *rdl_update_rule_name(rdl_update_rule rule) {
    return (size_t)rule < sizeof rules / sizeof *rules ? rules[rule].name : NULL;
}

typedef struct setting {
    const char *name;
    double value;
    bool is_read, at_most_one;
} setting;

static rdl_status check_setting(const char *rule, setting s) {
    if (!(s.value >= 0 && s.value <= 0x1p127)) {
        return RDL_INVALID("%s is %g; it must be between 0 and 2^127", s.name, s.value);
    }
    if (s.value != 0 && !s.is_read) {
        return RDL_INVALID("%s is %g, but %s has no use for it; leave it 0", s.name, s.value, rule);
    }
    if (s.value > 1 && s.at_most_one) {
        return RDL_INVALID("%s is %g; for %s it must be at most 1", s.name, s.value, rule);
    }
    return RDL_OK;
}

static rdl_status check_together(const rdl_optimizer *o) {
    if (has(o, CORRECTED) && (o->beta1 == 1 || o->beta2 == 1)) {
        return RDL_INVALID("beta%d is 1; for %s it must be less", o->beta1 == 1 ? 1 : 2,
                           rdl_update_rule_name(o->rule));
    }
    if (o->nesterov && (o->beta1 == 0 || o->dampening != 0)) {
        return RDL_INVALID("nesterov needs a beta1 above 0 and no dampening, not %g and %g",
                           o->beta1, o->dampening);
    }
    if (o->beta3_warmup > 0 && (o->beta1 == 0 || o->beta3 == 0 || o->beta3 == 1)) {
        return RDL_INVALID("beta3_warmup needs beta1 and beta3 strictly between 0 and 1, not %g "
                           "and %g",
                           o->beta1, o->beta3);
    }
    return RDL_OK;
}

rdl_status rdl_optimizer_read(const rdl_optimizer *theirs, rdl_optimizer *o) {
    if (!theirs) return RDL_INVALID("optimizer must not be NULL");
    rdl_status status = rdl_read_struct("rdl_optimizer", theirs, o, sizeof *o);
    if (status != RDL_OK) return status;
    const char *rule = rdl_update_rule_name(o->rule);
    if (!rule) return RDL_INVALID("rule is %d, which is not an rdl_update_rule", (int)o->rule);
    if (!(fabs(o->learning_rate) <= 0x1p127)) {
        return RDL_INVALID("learning_rate is %g; it must be between -2^127 and 2^127",
                           o->learning_rate);
    }
    const setting settings[] = {
        {"beta1", o->beta1, has(o, BETA1), has(o, AVERAGED)},
        {"beta2", o->beta2, has(o, BETA2), true},
        {"beta3", o->beta3, has(o, SLOW), true},
        {"epsilon", o->epsilon, has(o, EPSILON), false},
        {"weight_decay", o->weight_decay, true, false},
        {"dampening", o->dampening, has(o, HEAVY_BALL), false},
        {"learning_rate_decay", o->learning_rate_decay, has(o, RATE_DECAY), false},
        {"alpha", o->alpha, has(o, SLOW), false},
        {"alpha_warmup", o->alpha_warmup, has(o, SLOW), false},
        {"beta3_warmup", o->beta3_warmup, has(o, SLOW), false},
        {"trust_coefficient", o->trust_coefficient, has(o, TRUST_COEFFICIENT), false},
        {"max_update_ratio", o->max_update_ratio, !has(o, TRUST), false},
        {"decoupled_decay", o->decoupled_decay, !has(o, TRUST), false},
        {"nesterov", o->nesterov, has(o, HEAVY_BALL), false},
    };
    for (size_t i = 0; status == RDL_OK && i < sizeof settings / sizeof *settings; i++) {
        status = check_setting(rule, settings[i]);
    }
    return status == RDL_OK ? check_together(o) : status;
}

bool rdl_optimizer_keeps(const rdl_optimizer *optimizer, rdl_moment moment) {
    return rdl_rule_keeps(optimizer->rule, optimizer->beta1 != 0, (int)moment);
}

bool rdl_optimizer_needs_norms(const rdl_optimizer *optimizer) {
    return has(optimizer, TRUST) || optimizer->max_update_ratio > 0;
}

rdl_status rdl_weight_schemes(const rdl_optimizer *optimizer, rdl_scheme *schemes[2]) {
    if (!optimizer->stochastic_weights) return RDL_OK;
    const rdl_status status = rdl_scheme_parse("fp16:rounding=stochastic", &schemes[0]);
    return status == RDL_OK ? rdl_scheme_parse("bf16:rounding=stochastic", &schemes[1]) : status;
}

static double power(double base, int64_t exponent) {
    double result = 1;
    for (; exponent > 0; exponent >>= 1) {
        if (exponent & 1) result *= base;
        base *= base;
    }
    return result;
}

/* For the logarithm of a number between 0 and 1. */
static double exponential(double x) {
    const int exponent = (int)(x / RDL_LN_2);
    const double rest = x - exponent * RDL_LN_2;
    double sum = 1;
    for (int k = 20; k > 0; k--)
        sum = 1 + sum * rest / k;
    return ldexp(sum, exponent);
}

/* The half-life of the slow momentum rises evenly from that of the fast one. */
static double slow_beta(const rdl_optimizer *o, double step) {
    if (step >= o->beta3_warmup) return o->beta3;
    const double r = step / o->beta3_warmup;
    const double fast = rdl_logarithm(o->beta1), slow = rdl_logarithm(o->beta3);
    return fmin(o->beta3, exponential(fast * slow / ((1 - r) * slow + r * fast)));
}

static void set_average(rdl_update *update, rdl_moment moment, double keep, double take) {
    update->keep[moment] = (float)keep;
    update->take[moment] = (float)take;
}

static void set_averages(rdl_update *update, const rdl_optimizer *o, int64_t step) {
    const double beta = o->rule == RDL_UPDATE_LION ? o->beta2 : o->beta1;
    const double slow = slow_beta(o, (double)step);
    set_average(update, RDL_MOMENTUM, beta, 1 - beta);
    set_average(update, RDL_SECOND_MOMENT, o->rule == RDL_UPDATE_ADAGRAD ? 1 : o->beta2,
                1 - o->beta2);
    set_average(update, RDL_SLOW_MOMENTUM, slow, 1 - slow);
    if (has(o, HEAVY_BALL)) {
        set_average(update, RDL_MOMENTUM, step == 1 ? 0 : beta, step == 1 ? 1 : 1 - o->dampening);
    }
}

rdl_update rdl_update_at(const rdl_optimizer *o, int64_t step, const rdl_norms *norms) {
    const double t = (double)step;
    const bool corrected = has(o, CORRECTED);
    const double correction = corrected ? 1 / (1 - power(o->beta1, step)) : 1;
    double rate = o->learning_rate / (1 + (t - 1) * o->learning_rate_decay);
    if (o->rule == RDL_UPDATE_ADAM) rate *= correction;
    rdl_update update = {
        .rule = o->rule,
        .blend_keep = (float)o->beta1,
        .blend_take = (float)(1 - o->beta1),
        .first_correction = (float)correction,
        .second_correction = corrected ? (float)(1 / sqrt(1 - power(o->beta2, step))) : 1,
        .epsilon = (float)o->epsilon,
        .alpha = (float)(t < o->alpha_warmup ? t * o->alpha / o->alpha_warmup : o->alpha),
        .weight_decay = (float)o->weight_decay,
        .look_ahead = (float)o->beta1,
        .decay = o->decoupled_decay ? (float)(1 - o->learning_rate * o->weight_decay) : 1,
        .exact_rate = rate,
        .momentum = rdl_optimizer_keeps(o, RDL_MOMENTUM),
        .coupled = o->weight_decay != 0 && !o->decoupled_decay && o->rule != RDL_UPDATE_LAMB,
        .nesterov = o->nesterov,
        .maximize = o->maximize};
    set_averages(&update, o, step);
    rdl_update_trust(&update, norms ? rdl_trust_of(o, norms) : 1);
    return update;
}
