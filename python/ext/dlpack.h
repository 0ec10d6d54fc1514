/* The little of DLPack's ABI, major version 1, that reading a tensor's description takes. */
#ifndef RDL_PYTHON_DLPACK_H
#define RDL_PYTHON_DLPACK_H

#include <stdint.h>

enum {
    DLPACK_MAJOR = 1,
    DLPACK_CPU = 1,
    DLPACK_CUDA = 2,
    DLPACK_PINNED = 3,
    DLPACK_FLOAT = 2,
    DLPACK_BFLOAT = 4
};

/* DLTensor. It is also the first member of what a "dltensor" capsule points to. */
typedef struct dlpack_tensor {
    void *data;
    int32_t device_type;
    int32_t device_index;
    int32_t rank;
    uint8_t type_code;
    uint8_t type_bits;
    uint16_t type_lanes;
    const int64_t *shape;
    const int64_t *strides; /* In elements; NULL for dense row-major. */
    uint64_t byte_offset;
} dlpack_tensor;

/* Returns 0, or sets a Python exception. The result lasts until Python code next runs. */
typedef int (*dlpack_describe)(void *object, dlpack_tensor *tensor);

/* The start of DLPackExchangeAPI, the table in a "dlpack_exchange_api" capsule. */
typedef struct dlpack_exchange {
    uint32_t major;
    uint32_t minor;
    const struct dlpack_exchange *older;
    void (*unused[3])(void);
    dlpack_describe describe; /* May be NULL. */
} dlpack_exchange;

#endif
