/* What the CUDA calls refuse before they look for a device, and what they say if there is none. */
#include <stdlib.h>

#include "support.h"

static _Alignas(64) char memory[4][4096];
static const int64_t shape[] = {2, 32};
static const rdl_tensor x = {memory[0], RDL_FLOAT32, 2, shape, NULL},
                        out = {memory[1], RDL_FLOAT32, 2, shape, NULL};
static const rdl_cuda_call call = {sizeof call, .workspace = memory[2],
                                   .workspace_size = sizeof memory[2]};

static void test_tensors(const rdl_scheme *scheme) {
    rdl_tensor bad = x;
    bad.dtype = RDL_FLOAT64;
    EXPECT_INVALID(rdl_cuda_round(&call, scheme, &bad, &bad, NULL), "x is float64");
    bad = x;
    bad.strides = (const int64_t[]){256, 4};
    EXPECT_INVALID(rdl_cuda_round(&call, scheme, &bad, &out, NULL), "x is strided or misaligned");
    bad = out;
    bad.data = memory[1] + 2;
    EXPECT_INVALID(rdl_cuda_round(&call, scheme, &x, &bad, NULL), "out is strided or misaligned");
    bad.data = memory[0] + 16;
    EXPECT_INVALID(rdl_cuda_round(&call, scheme, &x, &bad, NULL), "overlap");
    EXPECT_INVALID(rdl_cuda_round(&call, NULL, &x, &out, NULL), "NULL");
    EXPECT_INVALID(rdl_cuda_round(&call, scheme, NULL, &out, NULL), "NULL");
}

static void test_calls(const rdl_scheme *scheme) {
    size_t needed = 0;
    EXPECT_INVALID(rdl_cuda_workspace_size(scheme, 2, shape, NULL), "NULL");
    EXPECT_OK(rdl_cuda_workspace_size(scheme, 2, shape, &needed));
    EXPECT(needed > 0 && needed <= call.workspace_size);
    rdl_cuda_call bad = call;
    bad.workspace_size = 1;
    EXPECT_INVALID(rdl_cuda_round(&bad, scheme, &x, &out, NULL), "the workspace has 1 bytes");
    bad = call;
    bad.workspace = memory[2] + 32;
    EXPECT_INVALID(rdl_cuda_round(&bad, scheme, &x, &out, NULL), "aligned to 64");
    bad.workspace = NULL;
    EXPECT_INVALID(rdl_cuda_round(&bad, scheme, &x, &out, NULL), "the workspace");
    bad = call;
    bad.struct_size = 0;
    EXPECT_INVALID(rdl_cuda_round(&bad, scheme, &x, &out, NULL), "struct_size");
}

static void test_storage(void) {
    rdl_scheme *scheme = parse_scheme("q8_0"), *plain = parse_scheme("int8:scale=1");
    rdl_quantized q = {sizeof q, scheme, RDL_LAYOUT_GGUF, 2, shape, .codes.data = memory[3]};
    EXPECT_OK(rdl_quantized_sizes(&q));
    EXPECT_INVALID(rdl_cuda_quantize(&call, &x, &q, NULL, NULL), "gguf");
    EXPECT_INVALID(rdl_cuda_dequantize(&call, &q, &out), "gguf");
    q.scheme = plain;
    q.layout = RDL_LAYOUT_NATIVE;
    EXPECT_OK(rdl_quantized_sizes(&q));
    EXPECT(rdl_scheme_can_refuse(plain));
    EXPECT_INVALID(rdl_cuda_quantize(&call, &x, &q, NULL, NULL), "refused must point");
    rdl_scheme_free(scheme);
    rdl_scheme_free(plain);
}

static void test_missing_formulas(const char *text) {
    rdl_scheme *scheme = parse_scheme(text);
    EXPECT_INVALID(rdl_cuda_round(&call, scheme, &x, &out, NULL), "not implemented on a GPU");
    rdl_scheme_free(scheme);
}

int main(void) {
    rdl_scheme *scheme = parse_scheme("int8:group=axis1");
    test_tensors(scheme);
    test_calls(scheme);
    test_storage();
    test_missing_formulas("q4_k");
    test_missing_formulas("q6_k");
    if (rdl_cuda_device_count() == 0) {
        EXPECT_FAILS(rdl_cuda_prepare(0), RDL_DEVICE_ERROR, "CUDA cannot be used: ");
        EXPECT_FAILS(rdl_cuda_round(&call, scheme, &x, &out, NULL), RDL_DEVICE_ERROR,
                     "CUDA cannot be used: ");
    } else {
        EXPECT_INVALID(rdl_cuda_prepare(-1), "device is -1");
    }
    rdl_scheme_free(scheme);
    return EXIT_SUCCESS;
}
