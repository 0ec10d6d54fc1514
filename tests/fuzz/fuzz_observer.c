/* The reader of observers, on damaged bytes. What it accepts must work like any other. */
#include <math.h>

#include "fuzz.h"

static void observe(rdl_observer *observer) {
    const int64_t count = take(0, 40);
    float *values = block((size_t)count * sizeof *values);
    fill_values(values, (size_t)count, take_bits(1));
    if (count > 0) values[0] = rarely_wild_float(values[0]);
    const rdl_tensor x = {values, RDL_FLOAT32, 1, &count, NULL};
    EXPECT(ACCEPTED(rdl_observer_observe(NULL, observer, &x)) || !isfinite(values[0]));
}

static uint8_t *save(const rdl_observer *observer, size_t *size) {
    EXPECT_OK(rdl_observer_save(observer, NULL, 0, size));
    uint8_t *bytes = block(*size);
    EXPECT_OK(rdl_observer_save(observer, bytes, *size, size));
    return bytes;
}

static void check(const rdl_observer *observer) {
    rdl_range range;
    if (ACCEPTED(rdl_observer_range(observer, one_in(2), &range)))
        EXPECT(isfinite(range.min) && isfinite(range.max) && range.min <= 0 && range.max >= 0);
    size_t size;
    const uint8_t *bytes = save(observer, &size);
    rdl_observer *again = NULL;
    EXPECT_OK(rdl_observer_load(bytes, size, &again));
    EXPECT(same_bytes(save(again, &size), bytes, size));
    rdl_observer_free(again);
}

bool try_input(void) {
    const rdl_observer_options options = {sizeof options,
                                          .method = (rdl_observer_method)take(0, RDL_OBSERVE_KL)};
    rdl_observer *source = NULL, *loaded = NULL;
    EXPECT_OK(rdl_observer_create(&options, &source));
    for (int64_t batches = take(0, 3); batches > 0; batches--)
        observe(source);
    size_t size;
    const uint8_t *bytes = save(source, &size);
    bytes = damage(bytes, &size);
    const bool accepted = ACCEPTED(rdl_observer_load(bytes, size, &loaded));
    EXPECT(accepted == (loaded != NULL));
    if (accepted) {
        if (one_in(2)) observe(loaded);
        if (one_in(2)) (void)ACCEPTED(rdl_observer_merge(loaded, one_in(2) ? loaded : source));
        check(loaded);
    }
    rdl_observer_free(loaded);
    rdl_observer_free(source);
    return accepted;
}
