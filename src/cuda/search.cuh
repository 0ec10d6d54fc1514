/* scale=mse. The host launches each trial: first its scales, then their errors, which are summed
 * piece by piece as docs/reference/schemes.md says. */
#ifndef RDL_CUDA_SEARCH_CUH
#define RDL_CUDA_SEARCH_CUH

#include "cuda/transform.cuh"

/* Judges the last trial, and gives the magnitude of the next, or after them all the best. */
DEVICE double next_magnitude(const rdl_cuda_scales &job, rdl_cuda_search &search, double measured) {
    const bool trying = job.step == RDL_CUDA_TRY;
    if (trying && job.factor == 1) {
        search.best = measured;
        search.least = -1;
    } else if (search.least == -1 || search.error < search.least) {
        search.best = search.tried;
        search.least = search.error;
    }
    if (!trying) return search.best;
    if (job.begins_stage) search.centre = search.best;
    const float product = (float)(search.centre * job.factor);
    return search.tried = product != 0 && !narrow::v_is_special(product) ? product : search.centre;
}

template <typename L>
DEVICE double piece_error(const rdl_cuda_job &job, int64_t group, int64_t begin, int64_t end) {
    typename L::template scaling<false> scaling;
    const rdl_cuda_entry entry = job.level.entries[group];
    set_scaling(scaling, 0, entry.scaling.divisor, entry.scaling.scale, 0);
    double sums[RDL_CUDA_UNIT] = {}, total = 0;
    for (int64_t index = begin; index < end; index += RDL_CUDA_UNIT) {
        const int count = (int)rdl_min(RDL_CUDA_UNIT, end - index);
        typename L::unit u = {};
        load_unit(job.source, job.dtype, index, count, u);
        const typename L::unit given = u;
        cast_unit(typename L::view{&job.level.scheme, &job.constants, job.flags},
                  (typename L::action)ROUND, scaling, u);
        narrow_unit(job.dtype, u);
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) {
            const double difference = (double)given.values[i] - (double)u.values[i];
            if (i < count) sums[i] += difference * difference;
        }
    }
    UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) total += sums[i];
    return total;
}

/* A group's rows, each with room for as many pieces as it can have. */
struct group_pieces {
    int64_t start, length, per_row, count;
};

DEVICE group_pieces pieces_of(const rdl_cuda_groups &g, int64_t group) {
    const int64_t band = group / g.runs_per_row, left = group % g.runs_per_row * g.length;
    const int64_t top = band % g.bands_per_matrix * g.band;
    const int64_t row = g.band == 1 ? band : band / g.bands_per_matrix * g.height + top;
    const int64_t length = rdl_min(g.length, g.width - left), per_row = length / RDL_SPAN + 2;
    return {row * g.width + left, length, per_row,
            per_row * (g.band == 1 ? 1 : rdl_min(g.band, g.height - top))};
}

/* A block's threads take the pieces of one group in turn, or each thread those of its own. */
template <typename L> DEVICE void measure_errors(const rdl_cuda_job &job) {
    if (is_refused(job.refused) || job.count == 0) return;
    __shared__ double errors[RDL_CUDA_THREADS];
    const rdl_cuda_groups &g = job.level.grouping;
    const bool small = g.length * g.band <= RDL_CUDA_SMALL_GROUP;
    for (int64_t group = small ? first_item() : blockIdx.x; group < g.groups;
         group += small ? item_step() : gridDim.x) {
        const group_pieces pieces = pieces_of(g, group);
        double total = 0;
        for (int64_t first = 0; first < pieces.count; first += small ? 1 : RDL_CUDA_THREADS) {
            const int64_t piece = small ? first : first + threadIdx.x;
            const int64_t start = pieces.start + piece / pieces.per_row * g.width;
            const int64_t span = (start / RDL_SPAN + piece % pieces.per_row) * RDL_SPAN;
            const int64_t end =
                piece < pieces.count ? rdl_min(start + pieces.length, span + RDL_SPAN) : 0;
            const double error = piece_error<L>(job, group, rdl_max(start, span), end);
            if (small) {
                total += error;
                continue;
            }
            errors[threadIdx.x] = error;
            __syncthreads();
            for (int i = 0; threadIdx.x == 0 && i < RDL_CUDA_THREADS; i++)
                total += errors[i];
            __syncthreads();
        }
        if (small || threadIdx.x == 0) job.level.searches[group].error = total;
    }
}

#endif
