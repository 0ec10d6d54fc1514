#include "tensor/view.h"

#include <stdlib.h>
#include <string.h>

#include "core/status.h"
#include "format/dtype.h"
#include "kernels/runs.h"
#include "tensor/strided_copy.h"

static void choose_rows(rdl_view *view) {
    const int last = view->rank - 1;
    int rows = last - 1;
    for (int axis = rows - 1; axis >= 0; axis--) {
        const int64_t stride = llabs(view->strides[axis]);
        if (stride < llabs(view->strides[rows]) && stride < llabs(view->strides[last])) rows = axis;
    }
    view->height = rows < 0 ? 1 : view->sizes[rows];
    view->row_stride = rows < 0 ? 0 : view->strides[rows];
    view->width = 1;
    for (int axis = rows + 1; axis <= last; axis++)
        view->width *= view->sizes[axis];
}

static rdl_status join_axes(const char *name, const rdl_tensor *tensor, rdl_view *view) {
    int64_t before = 0, after = view->size;
    for (int axis = 0; axis < tensor->rank; axis++) {
        const int64_t size = tensor->shape[axis], stride = tensor->strides[axis];
        if (size == 1) continue;
        int64_t whole;
        if (__builtin_mul_overflow(size, stride, &whole) || whole < -(INT64_C(1) << 56) ||
            whole > INT64_C(1) << 56) {
            return RDL_INVALID("%s has strides %s; an axis must span at most 2^56 bytes", name,
                               rdl_shape_print((rdl_shape){tensor->rank, tensor->strides}).text);
        }
        *(stride < 0 ? &before : &after) += llabs(whole - stride);
        if (view->rank > 0 && view->strides[view->rank - 1] == whole) {
            view->sizes[view->rank - 1] *= size;
        } else {
            view->sizes[view->rank++] = size;
        }
        view->strides[view->rank - 1] = stride;
    }
    view->extent.begin = (uintptr_t)view->data - (uintptr_t)before;
    view->extent.end = (uintptr_t)view->data + (uintptr_t)after;
    view->dense = view->rank == 0 || (view->rank == 1 && view->strides[0] == view->size);
    if (!view->dense) choose_rows(view);
    return RDL_OK;
}

rdl_status rdl_view_input(const char *name, const rdl_tensor *tensor, rdl_view *view) {
    if (!tensor) return RDL_INVALID("%s must not be NULL", name);
    if ((unsigned)tensor->dtype > RDL_BFLOAT16) {
        return RDL_INVALID("%s has dtype %d, which is not an rdl_dtype", name, (int)tensor->dtype);
    }
    view->shape = (rdl_shape){tensor->rank, tensor->shape};
    const rdl_status status = rdl_shape_count(name, view->shape, &view->count);
    if (status != RDL_OK) return status;
    if (view->count > 0 && !tensor->data) {
        return RDL_INVALID("%s has values, so its data must not be NULL", name);
    }
    view->data = tensor->data;
    view->dtype = tensor->dtype;
    view->size = rdl_dtype_size(tensor->dtype);
    view->extent = rdl_extent_of(view->data, (size_t)(view->count * view->size));
    view->dense = true;
    view->reordered = false;
    view->rank = 0;
    return tensor->strides && view->count > 0 ? join_axes(name, tensor, view) : RDL_OK;
}

/* The bytes that the axes with finer strides span. */
static int64_t covered_below(const rdl_view *view, int axis) {
    int64_t covered = view->size;
    for (int other = 0; other < view->rank; other++) {
        const int64_t finer = llabs(view->strides[other]);
        if (other != axis && finer <= llabs(view->strides[axis])) {
            covered += (view->sizes[other] - 1) * finer;
        }
    }
    return covered;
}

rdl_status rdl_view_output(const char *name, const rdl_tensor *tensor, rdl_view *view) {
    const rdl_status status = rdl_view_input(name, tensor, view);
    for (int axis = 0; status == RDL_OK && axis < view->rank; axis++) {
        if (llabs(view->strides[axis]) < covered_below(view, axis)) {
            return RDL_INVALID("%s has strides %s; an output must not overlap itself", name,
                               rdl_shape_print((rdl_shape){tensor->rank, tensor->strides}).text);
        }
    }
    return status;
}

bool rdl_view_is_gapless(const rdl_view *view) {
    for (int axis = 0; axis < view->rank; axis++) {
        if (view->strides[axis] != covered_below(view, axis)) return false;
    }
    return true;
}

bool rdl_view_same_strides(const rdl_view *a, const rdl_view *b) {
    if (a->dense || b->dense) return a->dense == b->dense;
    const size_t bytes = (size_t)a->rank * sizeof(int64_t);
    return a->rank == b->rank && memcmp(a->sizes, b->sizes, bytes) == 0 &&
           memcmp(a->strides, b->strides, bytes) == 0;
}

bool rdl_view_is_transposed(const rdl_view *view) {
    return !view->dense && view->height > 1 &&
           llabs(view->row_stride) < llabs(view->strides[view->rank - 1]);
}

static int64_t offset_of(const rdl_view *view, int64_t index) {
    int64_t offset = 0;
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        offset += index % view->sizes[axis] * view->strides[axis];
        index /= view->sizes[axis];
    }
    return offset;
}

/* The slices are the same columns of some rows of one matrix. */
static void copy_rows(const rdl_view *view, rdl_slices slices, char *staging, bool write) {
    const int64_t run = view->sizes[view->rank - 1];
    rdl_block block = {.rows = slices.rows,
                       .row_stride = view->row_stride,
                       .column_stride = view->strides[view->rank - 1],
                       .pitch = slices.length * view->size};
    for (int64_t done = 0; done < slices.length; done += block.columns) {
        const int64_t index = slices.begin + done;
        block.strided = view->data + offset_of(view, index);
        block.dense = staging + done * view->size;
        block.columns = rdl_min(slices.length - done, run - index % run);
        rdl_block_copy(&block, view->size, write);
    }
}

static int64_t rows_left(const rdl_view *view, int64_t index) {
    return view->height - index / view->width % view->height;
}

static void copy_range(const rdl_view *view, int64_t begin, int64_t end, char *staging,
                       bool write) {
    const int64_t width = view->width;
    for (int64_t index = begin; index < end;) {
        rdl_slices slices = {index, rdl_min(end - index, width - index % width), 1, width};
        if (slices.length == width) {
            slices.rows = rdl_min((end - index) / width, rows_left(view, index));
        }
        copy_rows(view, slices, staging + (index - begin) * view->size, write);
        index += slices.rows * slices.length;
    }
}

void rdl_view_copy(const rdl_view *view, rdl_slices slices, char *staging, bool write) {
    if (slices.rows > 1 && slices.step == view->width &&
        slices.rows <= rows_left(view, slices.begin)) {
        copy_rows(view, slices, staging, write);
        return;
    }
    for (int64_t row = 0; row < slices.rows; row++) {
        const int64_t begin = slices.begin + row * slices.step;
        copy_range(view, begin, begin + slices.length, staging + row * slices.length * view->size,
                   write);
    }
}

const char *rdl_view_read(const rdl_view *view, int64_t begin, int64_t end, char *staging) {
    if (!view->dense) copy_range(view, begin, end, staging, false);
    return rdl_view_target(view, begin, staging);
}

void rdl_view_write(const rdl_view *view, int64_t begin, int64_t end, char *staging) {
    if (!view->dense) copy_range(view, begin, end, staging, true);
}
