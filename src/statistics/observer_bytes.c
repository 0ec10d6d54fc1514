/* An observer as little-endian 64-bit words: the fields below, then any counts, from the first bin
 * that the extremes allow. */
#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "core/float_env.h"
#include "core/status.h"
#include "statistics/observer.h"

enum { MAGIC, VERSION, METHOD, MOMENTUM, PERCENTILE, BATCHES, BELOW, ABOVE, FIELDS };
enum { WORD = 8, THIS_VERSION = 2 };

static const char magic[WORD] = {'R', 'D', 'L', 'O', 'B', 'S', 'R', 'V'};

static void put(uint8_t *bytes, size_t index, uint64_t word) {
    for (size_t i = 0; i < WORD; i++)
        bytes[index * WORD + i] = (uint8_t)(word >> 8 * i);
}

static uint64_t get(const uint8_t *bytes, size_t index) {
    uint64_t word = 0;
    for (size_t i = 0; i < WORD; i++)
        word |= (uint64_t)bytes[index * WORD + i] << 8 * i;
    return word;
}

static void put_real(uint8_t *bytes, size_t index, double value) {
    uint64_t word;
    memcpy(&word, &value, sizeof word);
    put(bytes, index, word);
}

static double get_real(const uint8_t *bytes, size_t index) {
    const uint64_t word = get(bytes, index);
    double value;
    memcpy(&value, &word, sizeof value);
    return value;
}

static size_t size_of(const rdl_observer *observer) {
    return WORD * (size_t)(observer->histogram ? FIELDS + RDL_BINS : FIELDS);
}

rdl_status rdl_observer_save(const rdl_observer *observer, void *bytes, size_t capacity,
                             size_t *size) {
    if (!observer || !size) return RDL_INVALID("observer and size must not be NULL");
    *size = size_of(observer);
    if (!bytes) return RDL_OK;
    if (capacity < *size) {
        return RDL_INVALID("capacity is %zu, but the observer takes %zu bytes", capacity, *size);
    }
    memcpy(bytes, magic, WORD);
    put(bytes, VERSION, observer->first_batch_leads ? 1 : THIS_VERSION);
    put(bytes, METHOD, observer->options.method);
    put_real(bytes, MOMENTUM, observer->options.momentum);
    put_real(bytes, PERCENTILE, observer->options.percentile);
    put(bytes, BATCHES, observer->batches);
    put_real(bytes, BELOW, observer->below);
    put_real(bytes, ABOVE, observer->above);
    const rdl_histogram *histogram = observer->histogram;
    for (uint32_t i = 0; histogram && i < RDL_BINS; i++) {
        const uint32_t bin = rdl_first_bin(histogram->largest) + i;
        put(bytes, FIELDS + i, histogram->counts[bin % RDL_BINS]);
    }
    return RDL_OK;
}

static bool is_magnitude(double value) { return !signbit(value) && value <= FLT_MAX; }

static rdl_status read_state(const uint8_t *bytes, size_t size, rdl_observer *observer) {
    if (size != size_of(observer)) {
        return RDL_INVALID("a saved %s observer has %zu bytes, not %zu",
                           rdl_observer_method_name(observer->options.method), size_of(observer),
                           size);
    }
    observer->first_batch_leads = get(bytes, VERSION) == 1;
    observer->batches = get(bytes, BATCHES);
    const double below = observer->below = get_real(bytes, BELOW);
    const double above = observer->above = get_real(bytes, ABOVE);
    if (!is_magnitude(below) || !is_magnitude(above) || (!observer->batches && below + above > 0)) {
        return RDL_INVALID("the saved observer is damaged: %" PRIu64
                           " batches cannot have the extremes %g and %g",
                           observer->batches, -below, above);
    }
    rdl_histogram *histogram = observer->histogram;
    if (!histogram) return RDL_OK;
    histogram->largest = (float)fmax(below, above);
    for (uint32_t i = 0; i < RDL_BINS; i++) {
        const uint32_t bin = rdl_first_bin(histogram->largest) + i;
        const uint64_t count = histogram->counts[bin % RDL_BINS] = get(bytes, FIELDS + i);
        if (count > 0 && bin > rdl_bin_of(histogram->largest)) {
            return RDL_INVALID("the saved observer is damaged: it counts values past its extremes");
        }
    }
    return RDL_OK;
}

rdl_status rdl_observer_load(const void *bytes, size_t size, rdl_observer **observer) {
    if (!bytes || !observer) return RDL_INVALID("bytes and observer must not be NULL");
    if (size < (size_t)WORD * FIELDS || memcmp(bytes, magic, WORD) != 0) {
        return RDL_INVALID("these %zu bytes are not a saved observer", size);
    }
    if (get(bytes, VERSION) < 1 || get(bytes, VERSION) > THIS_VERSION) {
        return RDL_INVALID("the saved observer has version %" PRIu64 "; this library reads %d",
                           get(bytes, VERSION), THIS_VERSION);
    }
    if (get(bytes, METHOD) > RDL_OBSERVE_KL) {
        return RDL_INVALID("the saved observer has the unknown method %" PRIu64,
                           get(bytes, METHOD));
    }
    const rdl_observer_options options = {.struct_size = sizeof options,
                                          .method = (rdl_observer_method)get(bytes, METHOD),
                                          .momentum = get_real(bytes, MOMENTUM),
                                          .percentile = get_real(bytes, PERCENTILE)};
    rdl_observer *made;
    rdl_status status = rdl_observer_create(&options, &made);
    if (status != RDL_OK) return status;
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    status = read_state(bytes, size, made);
    rdl_float_env_leave(&saved);
    if (status == RDL_OK) {
        *observer = made;
    } else {
        rdl_observer_free(made);
    }
    return status;
}
