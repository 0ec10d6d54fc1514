/* Small functions that CUDA kernels share with the processor. */
#ifndef RDL_CORE_INLINE_H
#define RDL_CORE_INLINE_H

#ifdef __CUDACC__
#define RDL_INLINE static __device__ __forceinline__
#else
#define RDL_INLINE static inline
#endif

#endif
