#include "graph/ops/shared/formula.h"

#include <math.h>
#include <string.h>

#include "core/status.h"
#include "graph/ops/shared/elementary.h"

static const struct {
    const char *name;
    int operands;
    double (*function)(double);
} primitives[] = {
    [RDL_PRIMITIVE_ARGUMENT] = {"argument", 0, NULL},
    [RDL_PRIMITIVE_CONSTANT] = {"constant", 0, NULL},
    [RDL_PRIMITIVE_ADD] = {"add", 2, NULL},
    [RDL_PRIMITIVE_SUBTRACT] = {"subtract", 2, NULL},
    [RDL_PRIMITIVE_MULTIPLY] = {"multiply", 2, NULL},
    [RDL_PRIMITIVE_DIVIDE] = {"divide", 2, NULL},
    [RDL_PRIMITIVE_POWER] = {"power", 2, NULL},
    [RDL_PRIMITIVE_MIN] = {"min", 2, NULL},
    [RDL_PRIMITIVE_MAX] = {"max", 2, NULL},
    [RDL_PRIMITIVE_GREATER] = {"greater", 2, NULL},
    [RDL_PRIMITIVE_FLOOR] = {"floor", 1, floor},
    [RDL_PRIMITIVE_ROUND] = {"round", 1, rint},
    [RDL_PRIMITIVE_SQRT] = {"sqrt", 1, sqrt},
    [RDL_PRIMITIVE_EXP] = {"exp", 1, rdl_exp},
    [RDL_PRIMITIVE_LOG] = {"log", 1, rdl_log},
    [RDL_PRIMITIVE_TANH] = {"tanh", 1, rdl_tanh},
    [RDL_PRIMITIVE_ERF] = {"erf", 1, rdl_erf},
    [RDL_PRIMITIVE_SOFTPLUS] = {"softplus", 1, rdl_softplus},
    [RDL_PRIMITIVE_SIN] = {"sin", 1, rdl_sin},
    [RDL_PRIMITIVE_COS] = {"cos", 1, rdl_cos},
    [RDL_PRIMITIVE_ATAN] = {"atan", 1, rdl_atan},
};

const char *rdl_primitive_name(rdl_primitive primitive) {
    return (unsigned)primitive < sizeof primitives / sizeof *primitives ? primitives[primitive].name
                                                                        : NULL;
}

rdl_status rdl_formula_check(const rdl_instruction *instructions, int32_t count) {
    if (count < 1 || count > RDL_GRAPH_MAX_INSTRUCTIONS)
        return RDL_INVALID("instruction_count is %d, but must be from 1 to %d", count,
                           RDL_GRAPH_MAX_INSTRUCTIONS);
    if (!instructions) return RDL_INVALID("instructions must not be NULL");
    for (int32_t at = 0; at < count; at++) {
        const rdl_instruction *own = &instructions[at];
        if (!rdl_primitive_name(own->primitive))
            return RDL_INVALID("instruction %d: %d is no primitive", at, (int)own->primitive);
        for (int i = 0; i < 2; i++) {
            const int32_t operand = own->operands[i];
            const bool read = i < primitives[own->primitive].operands;
            if (operand < 0 || operand >= (read ? at : 1))
                return RDL_INVALID("instruction %d: operand %d is %d, but must be %s", at, i,
                                   operand, read ? "an earlier instruction" : "0");
        }
    }
    return RDL_OK;
}

#define EACH(value)                                                                                \
    for (int64_t i = 0; i < length; i++)                                                           \
        y[i] = (value);                                                                            \
    return

static void apply(const rdl_instruction *own, const float *x, const float *a, const float *b,
                  int64_t length, float *restrict y) {
    switch ((int)own->primitive) {
    case RDL_PRIMITIVE_ARGUMENT: EACH(x[i]);
    case RDL_PRIMITIVE_CONSTANT: EACH(own->constant);
    case RDL_PRIMITIVE_ADD: EACH(a[i] + b[i]);
    case RDL_PRIMITIVE_SUBTRACT: EACH(a[i] - b[i]);
    case RDL_PRIMITIVE_MULTIPLY: EACH(a[i] * b[i]);
    case RDL_PRIMITIVE_DIVIDE: EACH(a[i] / b[i]);
    case RDL_PRIMITIVE_POWER: EACH((float)rdl_power(a[i], b[i]));
    case RDL_PRIMITIVE_MIN: EACH(b[i] < a[i] || isnan(b[i]) ? b[i] : a[i]);
    case RDL_PRIMITIVE_MAX: EACH(b[i] > a[i] || isnan(b[i]) ? b[i] : a[i]);
    case RDL_PRIMITIVE_GREATER: EACH(a[i] > b[i] ? 1.0F : 0.0F);
    default: EACH((float)primitives[own->primitive].function(a[i]));
    }
}

void rdl_formula_evaluate(const rdl_instruction *instructions, int32_t count,
                          const float *arguments, int64_t length, float *workspace,
                          float *results) {
    float(*values)[RDL_FORMULA_LANES] = (float(*)[RDL_FORMULA_LANES])workspace;
    for (int64_t done = 0; done < length; done += RDL_FORMULA_LANES) {
        const int64_t part = length - done < RDL_FORMULA_LANES ? length - done : RDL_FORMULA_LANES;
        for (int32_t at = 0; at < count; at++) {
            const rdl_instruction *own = &instructions[at];
            apply(own, arguments + done, values[own->operands[0]], values[own->operands[1]], part,
                  values[at]);
        }
        memcpy(results + done, values[count - 1], (size_t)part * sizeof *results);
    }
}
