/* rdl_cuda_optimizer_step. Parameters are sorted into *families* with the same schemes, whose
 * coders are sent once, and whose members share launches. */
#include "cuda/step.h"

#include <stdlib.h>
#include <string.h>

#include "core/float_env.h"
#include "core/status.h"
#include "cuda/calls.h"
#include "cuda/step_job.h"
#include "cuda/transform.h"
#include "format/codebook.h"
#include "optimizer/parameter.h"
#include "optimizer/step_random.h"
#include "optimizer/update_rule.h"

typedef struct step_family {
    const rdl_scheme *schemes[RDL_CUDA_CODERS]; /* NULL where there is no coder. */
    rdl_cuda_moment moments[RDL_MOMENTS];
    size_t first; /* The index of a parameter. */
    bool narrow;
    rdl_cuda_coder *coders;
    rdl_codebook *codebooks[RDL_CUDA_CODERS][2]; /* Of the element, and of the scales. */
} step_family;

typedef struct step_member {
    rdl_cuda_parameter parameter;
    const step_family *family;
    int64_t step;
} step_member;

/* Points into itself, so it is never copied. */
typedef struct step_plan {
    rdl_optimizer optimizer;
    rdl_team team;
    rdl_parameter_list list;
    rdl_scheme *weight_schemes[2];
    step_family *families;
    step_member *members; /* The parameters that hold values. */
    size_t family_count, member_count;
    size_t workspace_size;
} step_plan;

static rdl_status check_for_device(const rdl_open_parameter *p) {
    if (p->given.squares) return RDL_INVALID("squares is set; on a GPU, it must be NULL");
    rdl_status status = rdl_cuda_check_tensor("weight", &p->weight);
    if (status == RDL_OK) status = rdl_cuda_check_tensor("gradient", &p->gradient);
    for (rdl_moment i = 0; status == RDL_OK && i < RDL_MOMENTS; i++) {
        if (p->kept[i] && p->moments[i].in_place && p->weight.count > 0 &&
            (uintptr_t)p->moments[i].setup.codes->bytes % sizeof(float) != 0) {
            return RDL_INVALID(
                "%s is misaligned; on a GPU, float32 codes must be aligned to 4 bytes",
                rdl_moment_name(i));
        }
    }
    return status;
}

static bool belongs(const step_family *family, const rdl_open_parameter *p) {
    for (int i = 0; i < RDL_MOMENTS; i++) {
        if (!p->kept[i]) continue;
        const rdl_scheme *ours = family->schemes[i], *theirs = p->moments[i].storage.scheme;
        if (!ours ? !p->moments[i].in_place
                  : ours != theirs && strcmp(ours->text, theirs->text) != 0)
            return false;
    }
    return true;
}

static step_family *family_of(step_plan *plan, size_t index, const rdl_open_parameter *p) {
    for (size_t i = 0; i < plan->family_count; i++) {
        if (belongs(&plan->families[i], p)) return &plan->families[i];
    }
    step_family *family = &plan->families[plan->family_count++];
    *family = (step_family){.first = index, .narrow = true};
    for (int i = 0; i < RDL_MOMENTS; i++) {
        if (!p->kept[i]) continue;
        const rdl_scheme *scheme = p->moments[i].storage.scheme;
        const bool grouped = rdl_scale_is_computed(scheme);
        const int shift =
            grouped ? __builtin_ctzll((uint64_t)scheme->group.length / RDL_CUDA_UNIT) : 0;
        family->moments[i] = (rdl_cuda_moment){true, p->moments[i].in_place, grouped, shift, {{0}}};
        if (grouped) rdl_cuda_prepare_scales(scheme, RDL_FLOAT32, &family->moments[i].scale_state);
        if (p->moments[i].in_place) continue;
        family->schemes[i] = scheme;
        family->narrow &= rdl_fits_narrow_lanes(scheme, true);
    }
    return family;
}

static void add_member(step_plan *plan, size_t index, const rdl_open_parameter *p) {
    step_family *family = family_of(plan, index, p);
    if (p->weight.dtype != RDL_FLOAT32) {
        const bool bfloat16 = p->weight.dtype == RDL_BFLOAT16;
        family->schemes[RDL_CUDA_FLOAT16_CODER + bfloat16] = plan->weight_schemes[bfloat16];
    }
    step_member *member = &plan->members[plan->member_count++];
    *member = (step_member){{.weight = p->weight.data,
                             .gradient = p->gradient.data,
                             .count = p->weight.count,
                             .stream = rdl_step_stream(&p->given),
                             .offset = p->given.offset,
                             .weight_dtype = p->weight.dtype,
                             .gradient_dtype = p->gradient.dtype},
                            family,
                            p->given.step};
    for (int i = 0; i < RDL_MOMENTS; i++) {
        for (int part = 0; p->kept[i] && part < RDL_CUDA_STATE_PARTS; part++)
            member->parameter.states[i][part] = p->moments[i].storage.planes[part].bytes;
    }
}

static int by_launch(const void *a, const void *b) {
    const step_member *first = a, *second = b;
    if (first->family != second->family) return first->family < second->family ? -1 : 1;
    return (first->step > second->step) - (first->step < second->step);
}

static int64_t tiles_of(const rdl_cuda_parameter *parameter) {
    return rdl_ceil_div(parameter->count, RDL_CUDA_TILE);
}

/* Returns the size that it took. */
static size_t cut_workspace(step_plan *plan, void *workspace) {
    rdl_arena arena = {workspace, 0};
    for (step_family *f = plan->families; f < plan->families + plan->family_count; f++) {
        f->coders = rdl_arena_take(&arena, RDL_CUDA_CODERS, sizeof *f->coders);
        for (int i = 0; i < RDL_MOMENTS; i++) {
            int depth = 0;
            for (const rdl_scheme *s = f->schemes[i]; s; s = s->scale_format, depth++) {
                if (s->cast.element.codebook)
                    f->codebooks[i][depth] = rdl_arena_take(&arena, 1, sizeof(rdl_codebook));
            }
        }
    }
    for (size_t i = 0; i < plan->member_count && rdl_optimizer_needs_norms(&plan->optimizer); i++) {
        rdl_cuda_parameter *parameter = &plan->members[i].parameter;
        parameter->norms = rdl_arena_take(&arena, tiles_of(parameter), sizeof(rdl_norms));
        parameter->trusted = rdl_arena_take(&arena, 1, sizeof(rdl_update));
    }
    return (size_t)arena.used;
}

/* Whatever it returns, follow it with free_plan(). */
static rdl_status make_plan(const rdl_optimizer *optimizer, const rdl_parameter *parameters,
                            size_t count, step_plan *plan) {
    *plan = (step_plan){.list = {&plan->optimizer, parameters, .count = count}};
    rdl_status status = rdl_step_check(NULL, optimizer, &plan->optimizer, &plan->team, &plan->list);
    void *families = NULL, *members = NULL;
    if (status == RDL_OK) status = rdl_allocate((int64_t)count, sizeof(step_family), &families);
    if (status == RDL_OK) status = rdl_allocate((int64_t)count, sizeof(step_member), &members);
    plan->families = families;
    plan->members = members;
    if (status == RDL_OK) status = rdl_weight_schemes(&plan->optimizer, plan->weight_schemes);
    if (status != RDL_OK) return status;
    for (size_t index = 0; index < count; index++) {
        rdl_open_parameter p;
        (void)rdl_parameter_open(&plan->team, &plan->list, index, &p);
        status = check_for_device(&p);
        if (status != RDL_OK) return rdl_parameter_blame(index, status);
        if (p.weight.count > 0) add_member(plan, index, &p);
    }
    if (!plan->list.overlapping) qsort(members, plan->member_count, sizeof(step_member), by_launch);
    plan->workspace_size = cut_workspace(plan, NULL);
    return RDL_OK;
}

static void free_plan(step_plan *plan) {
    rdl_scheme_free(plan->weight_schemes[0]);
    rdl_scheme_free(plan->weight_schemes[1]);
    free(plan->members);
    free(plan->families);
    free(plan->list.starts);
    rdl_team_free(&plan->team);
}

static void send_coder(rdl_cuda_queue *queue, const step_family *family, int index,
                       const rdl_scheme *scheme, bool keep_positive) {
    rdl_cuda_job job = {0};
    rdl_cuda_describe(scheme, RDL_FLOAT32, family->narrow, false, &job);
    rdl_cuda_coder coder = {job.level, job.constants, job.flags, keep_positive, {0}};
    memcpy(coder.fixed, job.fixed, sizeof coder.fixed);
    rdl_scheme *const levels[] = {&coder.level.scheme, &coder.level.format};
    for (int depth = 0; depth < 2; depth++) {
        rdl_element *element = &levels[depth]->cast.element;
        rdl_codebook *target = family->codebooks[index][depth];
        if (target)
            rdl_cuda_send_codebook(queue, element->codebook, family->narrow && depth == 0, target);
        element->codebook = target;
    }
    rdl_cuda_send(queue, family->coders + index, &coder, sizeof coder);
}

static void send_coders(rdl_cuda_queue *queue, const step_plan *plan, const step_family *family) {
    rdl_open_parameter p;
    (void)rdl_parameter_open(&plan->team, &plan->list, family->first, &p);
    for (int i = 0; i < RDL_CUDA_CODERS; i++) {
        if (!family->schemes[i]) continue;
        const bool moment = i < RDL_MOMENTS;
        send_coder(queue, family, i, moment ? &p.moments[i].scheme : family->schemes[i],
                   moment && p.moments[i].keep_positive);
    }
}

/* Fills the job with members from `first`. Weights that overlap take their turns. */
static void fill_batch(const step_plan *plan, const step_member *first, rdl_cuda_step_job *job) {
    const int64_t most = rdl_min(plan->list.overlapping ? 1 : RDL_CUDA_BATCH,
                                 plan->members + plan->member_count - first);
    job->update = rdl_update_at(&plan->optimizer, first->step, NULL);
    job->coders = first->family->coders;
    memcpy(job->moments, first->family->moments, sizeof job->moments);
    int32_t tiles = 0;
    for (job->count = 0; job->count < most && by_launch(first, first + job->count) == 0;
         job->count++) {
        rdl_cuda_parameter *parameter = &job->parameters[job->count];
        *parameter = first[job->count].parameter;
        parameter->first_tile = tiles;
        parameter->end_tile = tiles += (int32_t)tiles_of(parameter);
    }
}

static void launch_pass(rdl_cuda_queue *queue, const step_plan *plan, rdl_cuda_step_job *job) {
    for (size_t done = 0; done < plan->member_count; done += (size_t)job->count) {
        const step_member *first = &plan->members[done];
        fill_batch(plan, first, job);
        rdl_cuda_launch(queue, first->family->narrow ? RDL_KERNEL_step : RDL_KERNEL_step_wide,
                        job->parameters[job->count - 1].end_tile, job);
        if (job->measuring) rdl_cuda_launch(queue, RDL_KERNEL_trust, job->count, job);
    }
}

static void run_plan(rdl_cuda_queue *queue, step_plan *plan, int64_t *skipped) {
    cut_workspace(plan, queue->call.workspace);
    for (size_t i = 0; i < plan->family_count; i++)
        send_coders(queue, plan, &plan->families[i]);
    rdl_cuda_step_job job = {.optimizer = plan->optimizer,
                             .seed_source = queue->call.seed,
                             .skipped = (unsigned long long *)skipped,
                             .measuring = rdl_optimizer_needs_norms(&plan->optimizer)};
    if (job.measuring) launch_pass(queue, plan, &job);
    job.measuring = false;
    launch_pass(queue, plan, &job);
}

void rdl_cuda_step_run(rdl_cuda_queue *queue, const rdl_optimizer *optimizer,
                       const rdl_parameter *parameters, size_t count, int64_t *skipped) {
    if (queue->status != RDL_OK) return;
    step_plan plan;
    queue->status = make_plan(optimizer, parameters, count, &plan);
    if (queue->status == RDL_OK) run_plan(queue, &plan, skipped);
    free_plan(&plan);
}

rdl_status rdl_cuda_optimizer_workspace_size(const rdl_optimizer *optimizer,
                                             const rdl_parameter *parameters, size_t count,
                                             size_t *size) {
    if (!size) return RDL_INVALID("size must not be NULL");
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    step_plan plan;
    const rdl_status status = make_plan(optimizer, parameters, count, &plan);
    if (status == RDL_OK) *size = plan.workspace_size;
    free_plan(&plan);
    rdl_float_env_leave(&saved);
    return status;
}

rdl_status rdl_cuda_optimizer_step(const rdl_cuda_call *call, const rdl_optimizer *optimizer,
                                   const rdl_parameter *parameters, size_t count,
                                   int64_t *skipped) {
    if ((uintptr_t)skipped % sizeof *skipped != 0)
        return RDL_INVALID("skipped must be aligned to 8 bytes");
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    step_plan plan;
    rdl_cuda_queue queue = {0};
    rdl_status status = make_plan(optimizer, parameters, count, &plan);
    if (status == RDL_OK) status = rdl_cuda_read_call(call, plan.workspace_size, &queue.call);
    if (status == RDL_OK) status = rdl_cuda_open(&queue);
    if (status == RDL_OK) {
        run_plan(&queue, &plan, skipped);
        status = rdl_cuda_close(&queue);
    }
    free_plan(&plan);
    rdl_float_env_leave(&saved);
    return status;
}
