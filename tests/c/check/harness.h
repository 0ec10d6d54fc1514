/* What a family's check file builds on. A trial draws arguments for one kernel, calls it once and
 * compares with the reference. Arrays are prepared as one uint64_t an entry, holding its bits. */
#ifndef CHECK_HARNESS_H
#define CHECK_HARNESS_H

#include "reference_matmul.h"

enum { MAX_COUNT = 2048 };

/* One lane width of one backend. */
typedef struct check_target {
    const char *backend;
    int width;
    rdl_dtype real;
    const rdl_value_kernels *values;
    rdl_kernels kernels;
    const rdl_matmul_kernels *matmul;
    const rdl_strip_kernels *floats, *bfloat16; /* The second may be NULL. */
    const struct rdl_transformer_kernels *transformer;
    const struct rdl_fit_kernels *fit;
    const char *features; /* That `matmul` needs, such as "+dot". May be NULL. */
} check_target;

typedef enum check_widths { NARROW = 32, WIDE = 64, BOTH_WIDTHS = NARROW | WIDE } check_widths;

/* A family is an array of these that ends with a NULL name. */
typedef struct check_kernel {
    const char *name;
    check_widths widths;
    int trials;
    void (*trial)(const check_target *target, int64_t count);
    void (*bench)(const check_target *target); /* NULL where bench/ times whole calls. */
} check_kernel;

extern const check_kernel check_cast[], check_measure[], check_scale[], check_offsets[],
    check_pack[], check_random[], check_compare[], check_accumulate[], check_update[],
    check_transformer[], check_fit[];
/* These run for each kernel set of a backend. */
extern const check_kernel check_matmul[], check_prepared[], check_blocks[], check_strips[],
    check_layers[];

/* report.c */

#define PRINTF_LIKE __attribute__((format(printf, 1, 2)))

/* Such as matmul.gemm/avx2/32+dot. It lasts until the next call. */
const char *report_name(const check_target *target, const check_kernel *kernel);
/* Names the trial that is running, even if it crashes. */
void report_crashes(void);
void report_begin(const check_target *target, const check_kernel *kernel, int trial, int64_t count);
/* Adds to what is printed if the trial fails. */
void report_describe(const char *format, ...) PRINTF_LIKE;
void report_failure(const char *format, ...) PRINTF_LIKE;
bool report_failed(void);
const char *dtype_name(rdl_dtype dtype);

/* These fail the trial and return false on a difference. Any NaN matches any other as a real. */
bool expect_bits(const char *what, int64_t index, uint64_t actual, uint64_t expected);
bool expect_real(const char *what, int64_t index, double actual, double expected);

/* `for (timer t = timer_start(label); timer_continues(&t);) call();` prints the time that the call
 * takes for each of MAX_COUNT values. */
typedef struct timer {
    const char *label;
    int64_t calls;
    double start, best;
} timer;

timer timer_start(const char *label);
bool timer_continues(timer *timing);

/* buffers.c. A buffer lasts until the end of the trial. It lies, at random, right after a page that
 * cannot be accessed, right before one, or between guard bytes at an arbitrary alignment. */

typedef enum buffer_kind {
    BUFFER_UNALIGNED,
    BUFFER_ALIGNED,  /* To its entries. */
    BUFFER_PADDED,   /* Aligned, with RDL_PADDING more entries of garbage. */
    BUFFER_STREAMED, /* Aligned to 16 bytes. */
} buffer_kind;

/* Holds `entries`, or garbage if that is NULL. */
void *buffer_new(const char *name, buffer_kind kind, const uint64_t *entries, int64_t count,
                 int64_t entry_size);
/* Garbage, aligned to its entries, in `rows` rows that are `stride` entries apart. A change to the
 * gaps between them fails the trial. */
void *buffer_of_rows(const char *name, int64_t rows, int64_t width, int64_t stride,
                     int64_t entry_size);
/* From here on, a change to the buffer fails the trial. Returns it. */
void *buffer_freeze(void *buffer);
void *buffer_of_reals(const char *name, buffer_kind kind, const double *reals, int64_t count,
                      rdl_dtype real);
/* `below` is NULL under a rule that does not use it. */
rdl_extremes buffer_of_extremes(buffer_kind kind, rdl_scale_rule rule,
                                const reference_extremes *extremes, int64_t count, rdl_dtype real);
uint64_t buffer_entry(const void *buffer, int64_t index, int64_t entry_size);
double buffer_real(const void *buffer, int64_t index, rdl_dtype real);
/* Checks the guard bytes and the frozen buffers. */
void buffers_release(void);
/* Puts all later buffers at the start of a page, so that timings repeat. */
void buffers_align(void);

/* draw.c */

void draw_seed(uint64_t seed);
uint64_t draw_bits(int bits);
/* Both ends are included. */
int draw_between(int low, int high);
bool draw_one_in(int odds);
/* In [0, 1). */
double draw_fraction(void);
rdl_dtype draw_dtype(const check_target *target);
/* Any that rdl_scaling allows. */
int draw_shift(int lanes);
/* `value` rounded to the dtype, or a close neighbour of that. */
uint64_t draw_near(rdl_dtype dtype, double value);
/* Zeros, subnormals, the largest values, infinities, NaNs with payloads, and arbitrary bits. */
uint64_t draw_hostile(rdl_dtype dtype);
/* A point of the element's grid, a tie, or something else between two points. */
double draw_around_grid(const rdl_cast *cast);

typedef enum draw_mood {
    DRAW_TAME,   /* Around 1, like real weights. */
    DRAW_FINITE, /* Of any size, with zeros and equal magnitudes. */
    DRAW_WILD,   /* With NaNs and infinities too. */
} draw_mood;

draw_mood draw_any_mood(void);
/* Values that might form one group. */
void draw_values(draw_mood mood, rdl_dtype dtype, uint64_t *values, int64_t count);
reference_extremes draw_extremes(draw_mood mood, rdl_scale_rule rule, rdl_dtype dtype);

/* schemes.c. The scheme lasts until the next of these calls. */

const rdl_scheme *scheme_named(const char *name);
const rdl_scheme *draw_scheme(void);
/* `fits` sees a scheme without its texts and its codebooks' tables. */
const rdl_scheme *draw_scheme_that(bool (*fits)(const rdl_scheme *scheme));
/* One of the short floats that optimizers keep their state in. */
const rdl_scheme *draw_state_scheme(void);
void scheme_release(void);

#endif
