/* An observer's state. */
#ifndef RDL_STATISTICS_OBSERVER_H
#define RDL_STATISTICS_OBSERVER_H

#include <roundel/observer.h>

#include "statistics/histogram.h"

struct rdl_observer {
    rdl_observer_options options; /* With the defaults filled in. */
    uint64_t batches;
    bool first_batch_leads;   /* A moving average of version 1, which has no plain mean at first. */
    double below, above;      /* The extremes as magnitudes, or their moving averages. */
    rdl_histogram *histogram; /* NULL if the method has no use for one. */
};

#endif
