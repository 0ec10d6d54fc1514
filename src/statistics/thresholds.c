/* Where to clip, given a histogram. docs/reference/int8-formulas.md has the definitions. */
#include "math/logarithm.h"
#include "statistics/histogram.h"

static double count_in(const rdl_histogram *histogram, uint32_t bin) {
    return (double)histogram->counts[bin % RDL_BINS];
}

/* A bin's lower edge, and so the upper edge of the one before. The last ends at `largest`. */
static double edge(const rdl_histogram *histogram, uint32_t bin) {
    const uint32_t bits = bin << RDL_BIN_SHIFT;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value < histogram->largest ? value : histogram->largest;
}

static double total_count(const rdl_histogram *histogram) {
    const uint32_t last = rdl_bin_of(histogram->largest);
    double total = 0;
    for (uint32_t bin = rdl_first_bin(histogram->largest); bin <= last; bin++)
        total += count_in(histogram, bin);
    return total;
}

double rdl_percentile_threshold(const rdl_histogram *histogram, double percentile) {
    const double wanted = total_count(histogram) * percentile / 100;
    const uint32_t last = rdl_bin_of(histogram->largest);
    double seen = 0;
    for (uint32_t bin = rdl_first_bin(histogram->largest); bin < last; bin++) {
        seen += count_in(histogram, bin);
        if (seen > 0 && seen >= wanted) return edge(histogram, bin + 1);
    }
    return histogram->largest;
}

typedef struct squared_errors {
    double clipping, rounding;
} squared_errors;

static squared_errors errors_at(const rdl_histogram *histogram, double threshold, int top_code) {
    const double step = threshold / top_code, noise = step * step / 12;
    const uint32_t last = rdl_bin_of(histogram->largest);
    squared_errors errors = {0, 0};
    for (uint32_t bin = rdl_first_bin(histogram->largest); bin <= last; bin++) {
        const double count = count_in(histogram, bin);
        if (count == 0) continue;
        const double x = (edge(histogram, bin) + edge(histogram, bin + 1)) / 2;
        if (x > threshold) {
            errors.clipping += count * ((x - threshold) * (x - threshold));
        } else {
            errors.rounding += count * (x * x < noise ? x * x : noise);
        }
    }
    return errors;
}

double rdl_mse_threshold(const rdl_histogram *histogram, int top_code) {
    double threshold = histogram->largest, best = threshold, least = INFINITY;
    for (;;) {
        const squared_errors errors = errors_at(histogram, threshold, top_code);
        /* From here on, clipping alone is worse. */
        if (errors.clipping >= least) return best;
        if (errors.clipping + errors.rounding < least) {
            least = errors.clipping + errors.rounding;
            best = threshold;
        }
        threshold *= 127.0 / 128;
    }
}

enum { CELLS = 2048, CANDIDATE_STEP = 8 };

/* The histogram again, in cells of one width. */
typedef struct cells {
    double counts[CELLS];
    double total; /* With what lies past the last cell. */
} cells;

static void fill_cells(const rdl_histogram *histogram, double width, cells *out) {
    *out = (cells){.total = total_count(histogram)};
    const uint32_t last = rdl_bin_of(histogram->largest);
    for (uint32_t bin = rdl_first_bin(histogram->largest); bin <= last; bin++) {
        const double count = count_in(histogram, bin);
        const double low = edge(histogram, bin) / width, high = edge(histogram, bin + 1) / width;
        if (low > CELLS) break;
        if (low == high) {
            out->counts[low < CELLS ? (int)low : CELLS - 1] += count;
            continue;
        }
        for (int cell = (int)low; cell < CELLS && cell < high; cell++)
            out->counts[cell] += count * ((fmin(high, cell + 1) - fmax(low, cell)) / (high - low));
    }
}

static double x_ln_x(double x) { return x > 0 ? x * rdl_logarithm(x) : 0; }

/* KL(P, Q) with the threshold after `used` cells. `head` is the sum of x ln x over all of them but
 * the last. */
static double divergence(const cells *p, int used, int top_code, double head) {
    double inside = 0, cross = 0, tail = 0;
    for (int cell = 0, code = 0; cell < used; code++) {
        double sum = 0;
        int occupied = 0;
        /* The cells whose middles round to this code. */
        for (; cell < used && (2 * cell + 1) * top_code < (2 * code + 1) * used; cell++) {
            sum += p->counts[cell];
            occupied += p->counts[cell] > 0;
        }
        inside += sum;
        if (cell == used) {
            tail = fmax(0, p->total - inside);
            /* Less than half a value is what rounding left over. */
            if (tail < 0.5) tail = 0;
            if (tail > 0 && sum == 0) return INFINITY;
            occupied += tail > 0 && p->counts[used - 1] == 0;
        }
        if (sum > 0) cross += (sum + tail) * rdl_logarithm(sum / occupied);
    }
    return (head + x_ln_x(p->counts[used - 1] + tail) - cross) / p->total +
           rdl_logarithm(inside / p->total);
}

double rdl_kl_threshold(const rdl_histogram *histogram, int top_code) {
    /* A value that repeats, as over a plain background, draws the least divergence toward any
     * threshold, however low, that gives its cell a code of its own. */
    const double lowest = rdl_percentile_threshold(histogram, 99.99);
    if (lowest == histogram->largest) return lowest;
    const double width = fmin(histogram->largest, 8 * lowest) / CELLS;
    cells p;
    fill_cells(histogram, width, &p);
    double best = lowest, least = INFINITY, head = 0;
    for (int used = 1; used <= CELLS; used++) {
        if (used % CANDIDATE_STEP == 0 && used * width >= lowest) {
            const double candidate = divergence(&p, used, top_code, head);
            if (candidate < least) {
                least = candidate;
                best = used * width;
            }
        }
        head += x_ln_x(p.counts[used - 1]);
    }
    return best;
}
