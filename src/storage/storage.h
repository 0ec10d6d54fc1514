/* A checked rdl_quantized, as planes. */
#ifndef RDL_STORAGE_STORAGE_H
#define RDL_STORAGE_STORAGE_H

#include <roundel/quantized.h>

#include "storage/plane.h"
#include "tensor/view.h"

typedef struct rdl_storage {
    const rdl_scheme *scheme;
    rdl_shape shape;
    rdl_plane planes[RDL_PARTS]; /* By rdl_part. */
    rdl_extent extents[RDL_PARTS];
} rdl_storage;

/* "codes", "scales" and so on. */
const char *rdl_part_name(rdl_part part);

rdl_status rdl_storage_open(const char *name, const rdl_quantized *quantized, rdl_storage *storage);

/* Fails if the argument called `name` shares memory with a buffer. */
rdl_status rdl_storage_check_apart(const rdl_storage *storage, const char *name, rdl_extent extent);

#endif
