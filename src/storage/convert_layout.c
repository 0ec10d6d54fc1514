/* rdl_convert_layout: the same codes, copied from plane to plane. */
#include <string.h>

#include "core/status.h"
#include "storage/storage.h"

static rdl_status check_pair(const rdl_storage *from, const rdl_storage *to) {
    if (strcmp(from->scheme->text, to->scheme->text) != 0) {
        return RDL_INVALID("to has scheme %s; it must have the scheme of from, %s",
                           to->scheme->text, from->scheme->text);
    }
    rdl_status status = rdl_shape_match("to", to->shape, "from", from->shape);
    for (int part = 0; status == RDL_OK && part < RDL_PARTS; part++) {
        status = rdl_storage_check_apart(from, "to", to->extents[part]);
    }
    return status;
}

rdl_status rdl_convert_layout(rdl_context *context, const rdl_quantized *from,
                              const rdl_quantized *to) {
    rdl_storage source, target;
    rdl_executor executor;
    rdl_status status = rdl_storage_open("from", from, &source);
    if (status == RDL_OK) status = rdl_storage_open("to", to, &target);
    if (status == RDL_OK) status = check_pair(&source, &target);
    if (status == RDL_OK) status = rdl_executor_get(context, &executor);
    if (status != RDL_OK) return status;

    const rdl_wide_kernels *kernels = &rdl_kernels_for(executor.backend).wide->only;
    for (int part = 0; part < RDL_PARTS; part++)
        rdl_plane_copy(kernels, &source.planes[part], 0, &target.planes[part]);
    return RDL_OK;
}
