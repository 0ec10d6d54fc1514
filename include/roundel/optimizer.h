/* Optimizer steps on packed state. docs/reference/update-rules.md has the formulas. */
#ifndef ROUNDEL_OPTIMIZER_H
#define ROUNDEL_OPTIMIZER_H

#include <roundel/quantized.h>

/* The largest group of a state's scheme. */
#define RDL_MAX_STATE_GROUP 2048

typedef enum rdl_update_rule {
    RDL_UPDATE_SGD = 0,
    RDL_UPDATE_ADAM = 1,
    RDL_UPDATE_LION = 2,
    RDL_UPDATE_RMSPROP = 3,
    RDL_UPDATE_ADAGRAD = 4,
    RDL_UPDATE_ADEMAMIX = 5,
    RDL_UPDATE_LAMB = 6,
    RDL_UPDATE_LARS = 7
} rdl_update_rule;

/* "SGD", "Adam" and so on; NULL past the last. */
RDL_API const char *rdl_update_rule_name(rdl_update_rule rule);

/* Numbers are finite, and zero means zero. Only the learning rate can be negative, as a schedule
 * may overshoot. Setting a field that the rule does not read is an error. */
typedef struct rdl_optimizer {
    size_t struct_size;
    rdl_update_rule rule;
    double learning_rate;
    double beta1;   /* Of the momentum. Not for Adagrad. */
    double beta2;   /* Of the second moment, and of Lion's stored momentum. */
    double beta3;   /* AdEMAMix: of the slow momentum. */
    double epsilon; /* Not for SGD or Lion. */
    double weight_decay;
    double dampening;                  /* SGD and LARS */
    double learning_rate_decay;        /* Adagrad */
    double alpha;                      /* AdEMAMix: the weight of the slow momentum... */
    double alpha_warmup, beta3_warmup; /* ...and the steps over which each rises. */
    double trust_coefficient;          /* LARS */
    /* Unless 0, holds the norm of the direction to this times the weight's. Not LAMB or LARS. */
    double max_update_ratio;
    uint64_t seed;
    bool decoupled_decay; /* Decay the weight, not the gradient: AdamW. Not for LAMB or LARS. */
    bool nesterov;        /* SGD and LARS */
    bool maximize;
    bool stochastic_weights; /* Round 16-bit weights stochastically, not to nearest. */
} rdl_optimizer;

/* The weight and the gradient have one shape and any strides, and each is float32, bfloat16 or
 * float16. A state has the shape [n], for the weight's n values in row-major order, and the native
 * layout; rdl_quantize() gives it its first values, usually zeros. Its scheme, which also says how
 * it is rounded, has one level of scales at most, and groups of 8, 16, ... RDL_MAX_STATE_GROUP.
 * A state that the rule does not keep is NULL. */
typedef struct rdl_parameter {
    size_t struct_size;
    rdl_tensor weight, gradient;
    const rdl_quantized *momentum, *second_moment, *slow_momentum;
    int64_t step;    /* The number of this step, from 1. */
    uint64_t offset; /* Added to each index for random bits: a shard's place in the whole. */
    uint32_t key;    /* Gives the parameter random bits of its own. */
    /* NULL, or for a shard the two numbers of rdl_optimizer_measure(), each summed over all shards.
     * They stand in for the norms of these values. The CUDA step refuses them. */
    const double *squares;
} rdl_parameter;

/* Updates the weights and states of an array of `count` parameters, having checked them all. No
 * state may overlap any other buffer of the call, nor a gradient any weight. Parameters whose
 * weights overlap may share states, and are updated in turn, after all norms have been taken.
 *
 * A gradient that is not finite makes its own weight NaN or infinite, and no other. A value whose
 * new state or weight is not finite keeps its old state. Unless `skipped` is NULL, it gets the
 * number of such values. */
RDL_API rdl_status rdl_optimizer_step(rdl_context *context, const rdl_optimizer *optimizer,
                                      const rdl_parameter *parameters, size_t count,
                                      int64_t *skipped);

/* Refuses what rdl_optimizer_step() would refuse, and writes nothing. For a step that takes several
 * calls, such as one for each learning rate, and must happen whole or not at all. */
RDL_API rdl_status rdl_optimizer_check(rdl_context *context, const rdl_optimizer *optimizer,
                                       const rdl_parameter *parameters, size_t count);

/* Writes two sums of squares for each parameter to `squares`, and changes nothing else: that of the
 * weight, and that of the gradient for LARS or else of the direction that this step would take. The
 * settings must be ones that take norms: LAMB, LARS or a `max_update_ratio`. */
RDL_API rdl_status rdl_optimizer_measure(rdl_context *context, const rdl_optimizer *optimizer,
                                         const rdl_parameter *parameters, size_t count,
                                         double *squares);

#endif
