/* An optimizer step. A block decodes, updates, measures, rescales and encodes a tile at a time,
 * which stays in its registers. Rules that take norms first make a pass that only sums squares. */
#ifndef RDL_CUDA_STEP_CUH
#define RDL_CUDA_STEP_CUH

#include "cuda/moments.cuh"

namespace narrow {
#include "math/update.h"
} // namespace narrow

static_assert((int)RDL_CUDA_TILE == (int)RDL_SPAN, "a tile is a span, and a row of random bits");

template <typename L> struct step_room {
    tile_scaling<L> old_scaling;
    union {
        struct {
            tile_scaling<L> scaling;
            tile_slots slots;
        } next;
        float terms[2][RDL_CUDA_TILE]; /* Of the two norms. */
    };
    tile_random places;
};

/* R for the thread's unit, as in optimizer/step_random.h. The whole block calls it. `drawn` is the
 * width of what `places` holds for this parameter, or 0. */
DEVICE void draw_for_step(const step_tile &tile, int bits, tile_random &places, int &drawn,
                          uint32_t random[RDL_CUDA_UNIT]) {
    const uint64_t seed = tile.job.seed_source ? *tile.job.seed_source : tile.job.optimizer.seed;
    const uint64_t stream = tile.parameter.stream;
    if (drawn != bits) draw_tile(places, seed, stream, 0, RDL_CUDA_TILE, bits);
    drawn = bits;
    const uint64_t index = tile.parameter.offset + (uint64_t)tile.at.index;
    const unsigned place = (unsigned)(index % RDL_CUDA_TILE);
    const uint32_t mask = UINT32_MAX >> (32 - bits);
    const uint32_t row = draw_one(seed, stream, RDL_CUDA_TILE + index / RDL_CUDA_TILE, bits);
    if (place <= RDL_CUDA_TILE - RDL_CUDA_UNIT) {
        take_draws(places.draws + place, random);
        UNROLLED for (int k = 0; k < RDL_CUDA_UNIT; k++) random[k] = (random[k] + row) & mask;
        return;
    }
    const uint32_t next_row =
        draw_one(seed, stream, RDL_CUDA_TILE + (index + RDL_CUDA_UNIT) / RDL_CUDA_TILE, bits);
    UNROLLED for (unsigned k = 0; k < RDL_CUDA_UNIT; k++) {
        const uint32_t shift = place + k < RDL_CUDA_TILE ? row : next_row;
        random[k] = (places.draws[(place + k) % RDL_CUDA_TILE] + shift) & mask;
    }
}

/* Gives `values` their new ones, and zeros past the end, and returns how many it skipped. When
 * measuring, it only replaces the gradient by the direction. */
DEVICE int update_unit(const step_tile &tile, step_values &values, narrow::unit &gradient) {
    using namespace narrow;
    const rdl_cuda_step_job &job = tile.job;
    const update_recipe recipe = update_recipe_of(&job.update);
    update_constants constants;
    update_prepare(&constants, &job.update);
    if (tile.parameter.trusted && !job.measuring) {
        constants.rate = tile.parameter.trusted->rate;
        constants.gradient_scale = tile.parameter.trusted->gradient_scale;
    }
    int skipped = 0;
    UNROLLED for (int k = 0; k < RDL_CUDA_UNIT; k++) {
        const bool inside = k < tile.at.count;
        update_values old = {values.rows[WEIGHTS][k]};
        UNROLLED for (int i = 0; i < RDL_MOMENTS; i++) old.moments[i] = values.rows[i][k];
        update_values next = update_step(&constants, recipe, &old, gradient.values[k]);
        gradient.values[k] = inside ? next.direction : 0;
        if (job.measuring) continue;
        skipped += update_skip(&old, &next) != 0 && inside;
        values.rows[WEIGHTS][k] = next.weight;
        UNROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
            values.rows[i][k] = inside ? next.moments[i] : 0;
        }
    }
    return skipped;
}

/* The first warp calls it: half of its threads for each norm, one for each partial sum. */
DEVICE void sum_squares(const float terms[2][RDL_CUDA_TILE], rdl_norms *out) {
    static_assert(2 * wide::SQUARE_SUMS == WARP);
    const int half = (int)threadIdx.x / wide::SQUARE_SUMS;
    double sum = 0, total = 0;
    for (int i = (int)threadIdx.x % wide::SQUARE_SUMS; i < RDL_CUDA_TILE; i += wide::SQUARE_SUMS)
        sum += wide::finite_square(terms[half][i]);
    for (int i = 0; i < wide::SQUARE_SUMS; i++)
        total += __shfl_sync(WHOLE_WARP, sum, half * wide::SQUARE_SUMS + i);
    if (threadIdx.x % wide::SQUARE_SUMS == 0) (half ? out->other : out->weight) = total;
}

/* The whole block calls it. */
template <typename L>
DEVICE void write_rows(const step_tile &tile, const step_values &values, step_room<L> &room,
                       int &drawn) {
    const rdl_cuda_step_job &job = tile.job;
    const rdl_cuda_parameter &parameter = tile.parameter;
    narrow::unit u = {};
    int bits = 0;
    ROLLED for (int i = 0; i <= WEIGHTS; i++) {
        const bool weights = i == WEIGHTS;
        if (!weights && !job.moments[i].kept) continue;
        const rdl_dtype dtype = weights ? parameter.weight_dtype : RDL_FLOAT32;
        char *target = weights ? parameter.weight : (char *)parameter.states[i][RDL_PART_CODES];
        get_row(values, i, u);
        if (weights ? dtype == RDL_FLOAT32 || !job.optimizer.stochastic_weights
                    : job.moments[i].in_place) {
            if (tile.at.count > 0) store_unit(target, dtype, tile.at.index, tile.at.count, u);
            continue;
        }
        const rdl_cuda_coder &coder = job.coders[i + (dtype == RDL_BFLOAT16)];
        const rdl_cast &cast = coder.level.scheme.cast;
        if (cast.random_bits != 0 && cast.random_bits != bits) {
            bits = cast.random_bits;
            draw_for_step(tile, bits, room.places, drawn, u.random);
        }
        if (!weights) write_scaling(tile, i, room.next.slots);
        if (tile.at.count == 0) continue;
        cast_row(tile, i, coder, ENCODE, room.next.scaling, u);
        write_unit({RDL_PLANE_PACKED, (uint8_t *)target, cast.element.bits}, tile.at, u.codes);
    }
}

/* The whole block calls it. */
template <typename L>
DEVICE void step_one_tile(const step_tile &tile, step_room<L> &room, int &drawn) {
    const rdl_cuda_parameter &p = tile.parameter;
    const bool of_gradient = tile.job.measuring && tile.job.update.rule == RDL_UPDATE_LARS;
    step_values values = {};
    narrow::unit weight = {}, gradient = {};
    if (tile.at.count > 0) {
        load_unit(p.weight, p.weight_dtype, tile.at.index, tile.at.count, weight);
        load_unit(p.gradient, p.gradient_dtype, tile.at.index, tile.at.count, gradient);
    }
    set_row(values, WEIGHTS, weight);
    if (!of_gradient) decode_scaling(tile, room.old_scaling);
    __syncthreads();
    if (tile.at.count > 0 && !of_gradient) {
        read_moments(tile, room.old_scaling, values);
        const unsigned long long skipped = (unsigned)update_unit(tile, values, gradient);
        if (skipped != 0 && tile.job.skipped) atomicAdd(tile.job.skipped, skipped);
    }
    if (tile.job.measuring) {
        UNROLLED for (int k = 0; k < RDL_CUDA_UNIT; k++) {
            room.terms[0][(int)threadIdx.x * RDL_CUDA_UNIT + k] = values.rows[WEIGHTS][k];
            room.terms[1][(int)threadIdx.x * RDL_CUDA_UNIT + k] = gradient.values[k];
        }
        __syncthreads();
        if (threadIdx.x < WARP) sum_squares(room.terms, p.norms + tile.first / RDL_CUDA_TILE);
        return;
    }
    measure_moments(tile, values, room.next.slots);
    __syncthreads();
    compute_scaling(tile, room.next.slots, room.next.scaling);
    __syncthreads();
    write_rows(tile, values, room, drawn);
}

template <typename L> DEVICE void step_tiles(const rdl_cuda_step_job &job) {
    __shared__ step_room<L> room;

    const int64_t end = job.parameters[job.count - 1].end_tile;
    int index = 0, drawn = 0;
    for (int64_t number = blockIdx.x; number < end; number += gridDim.x) {
        for (; number >= job.parameters[index].end_tile; index++)
            drawn = 0;
        const rdl_cuda_parameter &parameter = job.parameters[index];
        const int64_t first = (number - parameter.first_tile) * RDL_CUDA_TILE;
        const int count = (int)rdl_min(RDL_CUDA_TILE, parameter.count - first);
        const int own = (int)threadIdx.x * RDL_CUDA_UNIT;
        const unit_place at = {first + own, 0, (first + own) / RDL_CUDA_UNIT,
                               (int)rdl_max(0, rdl_min(RDL_CUDA_UNIT, count - own))};
        step_one_tile({job, parameter, first, count, at}, room, drawn);
    }
}

DEVICE void step(const rdl_cuda_step_job &job) { step_tiles<narrow_lanes>(job); }
DEVICE void step_wide(const rdl_cuda_step_job &job) { step_tiles<wide_lanes>(job); }

DEVICE void add_norms(rdl_norms &sum, rdl_norms term) {
    sum = {sum.weight + term.weight, sum.other + term.other};
}

/* A block adds up a parameter's norms: each thread a unit's, and the first thread those. */
DEVICE void trust(const rdl_cuda_step_job &job) {
    __shared__ rdl_norms units[RDL_CUDA_THREADS];
    for (int index = (int)blockIdx.x; index < job.count; index += (int)gridDim.x) {
        const rdl_cuda_parameter &parameter = job.parameters[index];
        const int64_t tiles = parameter.end_tile - parameter.first_tile;
        rdl_norms total = {0, 0};
        for (int64_t first = 0; first < tiles; first += RDL_CUDA_THREADS * RDL_NORM_SPANS) {
            const int64_t own = first + threadIdx.x * RDL_NORM_SPANS;
            rdl_norms sum = {0, 0};
            for (int64_t i = own; i < rdl_min(tiles, own + RDL_NORM_SPANS); i++)
                add_norms(sum, parameter.norms[i]);
            units[threadIdx.x] = sum;
            __syncthreads();
            for (int i = 0; threadIdx.x == 0 && i < RDL_CUDA_THREADS; i++)
                add_norms(total, units[i]);
            __syncthreads();
        }
        if (threadIdx.x != 0) continue;
        *parameter.trusted = job.update;
        rdl_update_trust(parameter.trusted, rdl_trust_of(&job.optimizer, &total));
    }
}

#endif
