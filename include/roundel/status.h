/* Version, status codes and error messages. */
#ifndef ROUNDEL_STATUS_H
#define ROUNDEL_STATUS_H

#define RDL_VERSION "0.1.0"

#if defined(__cplusplus) && defined(__GNUC__)
#define RDL_API extern "C" __attribute__((visibility("default")))
#elif defined(__cplusplus)
#define RDL_API extern "C"
#elif defined(__GNUC__)
#define RDL_API extern __attribute__((visibility("default")))
#else
#define RDL_API extern
#endif

typedef enum rdl_status {
    RDL_OK = 0,
    RDL_INVALID_ARGUMENT = 1, /* An argument breaks a rule stated in these headers. */
    RDL_UNREPRESENTABLE = 2,  /* The data holds a value that the storage has no code for. */
    RDL_OUT_OF_MEMORY = 3,
    RDL_DEVICE_ERROR = 4,       /* A GPU or its driver is missing, or failed. */
    RDL_DEVICE_UNSUPPORTED = 5, /* The kernels were not built for this GPU, or this driver. */
    RDL_INTERRUPTED = 6         /* The context's rdl_interrupt_check stopped the call. */
} rdl_status;

/* The RDL_VERSION that the library was built with. */
RDL_API const char *rdl_version(void);

/* One line on the calling thread's latest failure, naming the value and the rule it broke; "" if
 * there was none. The text is valid until the thread's next failing call. */
RDL_API const char *rdl_last_error(void);

#endif
