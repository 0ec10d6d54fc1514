/* Runs every kernel of every usable backend against the reference, or times it. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"
#include "kernels/fit/fit.h"
#include "kernels/transformer/transformer.h"

static const check_kernel *const families[] = {
    check_cast,    check_measure,    check_scale,  check_offsets,     check_pack, check_random,
    check_compare, check_accumulate, check_update, check_transformer, check_fit};

static const check_kernel *const matmul_families[] = {check_matmul, check_prepared, check_blocks,
                                                      check_strips, check_layers};

static const char usage[] =
    "usage: roundel_check [--seed N] [--repeat N] [--bench] [FILTER]\n"
    "  --seed N    draw other cases (default 1)\n"
    "  --repeat N  run N times as many trials\n"
    "  --bench     print nanoseconds per value, in cache, instead of checking\n"
    "  FILTER      run only the names that hold this text, such as cast.round/avx2/32\n";

enum { SMALL_COUNTS = 81, COUNT_CYCLE = 85, FAILURES_SHOWN = 3, MAX_REPEAT = 10000 };

typedef struct options {
    uint64_t seed, repeat;
    bool bench;
    const char *filter;
} options;

typedef struct totals {
    int kernels, failed;
    char sets[128]; /* The names of those whose matmul kernels ran. */
} totals;

static bool parse_number(const char *text, uint64_t *number) {
    if (!text || text[0] < '0' || text[0] > '9') return false;
    char *end = NULL;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return errno == 0 && *end == '\0';
}

static bool parse_options(char **arguments, options *chosen) {
    for (; *arguments; arguments++) {
        if (strcmp(*arguments, "--bench") == 0) {
            chosen->bench = true;
        } else if (strcmp(*arguments, "--seed") == 0) {
            if (!parse_number(*++arguments, &chosen->seed)) return false;
        } else if (strcmp(*arguments, "--repeat") == 0) {
            if (!parse_number(*++arguments, &chosen->repeat)) return false;
        } else if (**arguments == '-' || chosen->filter) {
            return false;
        } else {
            chosen->filter = *arguments;
        }
    }
    return chosen->repeat >= 1 && chosen->repeat <= MAX_REPEAT;
}

/* Every small length in turn, then a few larger ones. */
static int64_t draw_count(int trial) {
    if (trial % COUNT_CYCLE < SMALL_COUNTS) return trial % COUNT_CYCLE;
    return draw_between(SMALL_COUNTS, draw_one_in(4) ? MAX_COUNT : 300);
}

static bool run_trials(const options *chosen, const check_target *target,
                       const check_kernel *kernel) {
    const int trials = kernel->trials * (int)chosen->repeat;
    int failures = 0;
    for (int trial = 0; trial < trials && failures < FAILURES_SHOWN; trial++) {
        /* A trial depends on nothing that ran before it, so a filter leaves it the same. */
        draw_seed(chosen->seed);
        draw_seed(draw_bits(64) + (uint64_t)trial);
        const int64_t count = draw_count(trial);
        report_begin(target, kernel, trial, count);
        kernel->trial(target, count);
        buffers_release();
        failures += report_failed();
    }
    return failures == 0;
}

static void run_kernel(const options *chosen, const check_target *target,
                       const check_kernel *kernel, totals *total) {
    if (!((int)kernel->widths & target->width) || (chosen->bench && !kernel->bench)) return;
    if (chosen->filter && !strstr(report_name(target, kernel), chosen->filter)) return;
    total->kernels++;
    if (!chosen->bench) {
        total->failed += !run_trials(chosen, target, kernel);
        return;
    }
    draw_seed(chosen->seed);
    report_begin(target, kernel, 0, MAX_COUNT);
    kernel->bench(target);
    buffers_release();
    total->failed += report_failed();
}

static rdl_backend backend_named(const char *backend) {
    const rdl_context_options wanted = {
        .struct_size = sizeof wanted, .backend = backend, .num_threads = 1};
    rdl_context *context = NULL;
    rdl_executor executor;
    if (rdl_context_create(&wanted, &context) != RDL_OK ||
        rdl_executor_get(context, &executor) != RDL_OK) {
        printf("%s\n", rdl_last_error());
        exit(2);
    }
    rdl_context_free(context);
    return executor.backend;
}

static void add_name(char *list, size_t size, const char *name) {
    const size_t used = strlen(list);
    snprintf(list + used, size - used, " %s", name);
}

static void run_matmuls(const options *chosen, check_target target, const rdl_kernel_set *set,
                        totals *total) {
    const int before = total->kernels;
    const rdl_kernel_set *found = rdl_kernel_set_for(set->backend, set->needs);
    target.matmul = found->matmul;
    target.floats = found->floats;
    target.bfloat16 = found->bfloat16;
    target.features = strchr(set->name, '+');
    for (size_t i = 0; i < sizeof matmul_families / sizeof matmul_families[0]; i++) {
        for (const check_kernel *kernel = matmul_families[i]; kernel->name; kernel++)
            run_kernel(chosen, &target, kernel, total);
    }
    if (total->kernels > before) add_name(total->sets, sizeof total->sets, set->name);
}

static void run_backend(const options *chosen, const char *backend, totals *total) {
    const rdl_kernels kernels = rdl_kernels_for(backend_named(backend));
    const check_target narrow = {backend,
                                 NARROW,
                                 RDL_FLOAT32,
                                 &kernels.narrow->values,
                                 .kernels = kernels,
                                 .transformer = rdl_transformer_kernels_for(backend_named(backend)),
                                 .fit = rdl_fit_kernels_for(backend_named(backend))};
    const check_target wide = {backend, WIDE, RDL_FLOAT64, &kernels.wide->values,
                               .kernels = kernels};
    for (size_t i = 0; i < sizeof families / sizeof families[0]; i++) {
        for (const check_kernel *kernel = families[i]; kernel->name; kernel++) {
            run_kernel(chosen, &narrow, kernel, total);
            run_kernel(chosen, &wide, kernel, total);
        }
    }
    const rdl_kernel_set *set;
    for (size_t i = 0; (set = rdl_kernel_set_at(i)); i++) {
        if (set->backend == backend_named(backend)) run_matmuls(chosen, narrow, set, total);
    }
}

int main(int count, char **arguments) {
    options chosen = {.seed = 1, .repeat = 1};
    if (count < 1 || !parse_options(arguments + 1, &chosen)) {
        fputs(usage, stderr);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    report_crashes();
    if (chosen.bench) buffers_align();

    totals total = {0};
    char ran[128] = "";
    for (size_t i = 0; rdl_backend_name(i); i++) {
        const int before = total.kernels;
        run_backend(&chosen, rdl_backend_name(i), &total);
        if (total.kernels > before) add_name(ran, sizeof ran, rdl_backend_name(i));
    }
    scheme_release();
    if (total.kernels == 0) {
        fprintf(stderr, "no kernel's name holds '%s'\n", chosen.filter ? chosen.filter : "");
        return 2;
    }
    printf("backends:%s\nkernel sets:%s\n", ran, total.sets);
    printf("%d kernels, %d failed, seed %" PRIu64 "\n", total.kernels, total.failed, chosen.seed);
    return total.failed == 0 ? 0 : 1;
}
