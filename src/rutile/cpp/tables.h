/* The rest of this part is private: the tables that describe kernels, and the code that follows them. */

__extension__ typedef __int128 rutile_int;
__extension__ typedef unsigned __int128 rutile_uint;
typedef const void *rutile_address;
typedef struct rutile_call rutile_call;

/* Gives the message of the first rule that a launch breaks, or NULL. */
typedef const char *(*rutile_test)(rutile_call *);

enum { RUTILE_VALUE, RUTILE_POINTER, RUTILE_SLICE, RUTILE_ROWS, RUTILE_VIEW, RUTILE_TENSOR };
enum { RUTILE_TEXT, RUTILE_ONE, RUTILE_ARRAY, RUTILE_RUN };
enum { RUTILE_ALIGNMENT = 16, RUTILE_DESCRIPTOR_BYTES = 128, RUTILE_RUN_BYTES = 128, RUTILE_MESSAGE_WORDS = 1024 };

typedef struct {
    const char *name;
    int kind, offset;
    int64_t size, align; /* Of the value, or of the array's element. */
    bool writes, is_output, is_optional;
    bool is_assumed; /* Whether aligned code takes it for a multiple of 16. */
    int rank;
    int64_t shape[RUTILE_MAX_RANK]; /* -1 is any extent. */
} rutile_parameter;

typedef struct {
    int parameter, rank, swizzle, axes[5];
    cuuint32_t box[5];
} rutile_descriptor;

/* One variant of a kernel, for one architecture. Lists of numbers end with -1. */
typedef struct {
    const char *code;
    int arch;
    bool is_cubin, is_specific, is_aligned, is_linked, is_persistent;
    unsigned threads, dynamic_shared_bytes, split;
    int needed_shared_bytes; /* Static and dynamic together. */
    int paired_axis, group_width;
    int64_t recursion_frames; /* The stack that recursive code needs beside its recursion, or -1. */
    const int *group_bounds, *statics, *constants;
    rutile_test conditions;
    int descriptor_count;
    const rutile_descriptor *descriptors;
} rutile_image;

typedef struct {
    int shape;
    const char *text;
    char scalar; /* One of `iufhbcBs`: signed, unsigned, float, half, bfloat, char, bool, string. */
    int size, count, word, radix, precision;
    bool is_debug;
} rutile_piece;

typedef struct {
    const char *location;
    int piece_count;
    const rutile_piece *pieces;
} rutile_site;

typedef struct {
    const char *name, *symbol, *why_not_inferred;
    bool is_tiled, is_flat, is_cooperative;
    unsigned block[3], cluster[3], max_threads, shared_bytes, own_shared_bytes;
    int limit_slot, descriptor_slot;
    const int *slots;
    void (*infer)(rutile_call *);
    rutile_test if_inferred, conditions, warnings;
    int parameter_count, image_count;
    const rutile_parameter *parameters;
    const rutile_image *images; /* The best come first. */
    const rutile_site *sites;
} rutile_kernel;

typedef struct {
    uint64_t identity;
    int kernel_count, static_count;
    const rutile_kernel *kernels;
} rutile_source;

typedef struct {
    const rutile_image *image;
    CUmodule module;
    CUfunction function;
    int most_shared_bytes;
    unsigned capacity[2]; /* The blocks that can run at once, alone and in pairs. */
    bool has_warned;
} rutile_loaded;

typedef struct {
    uint64_t ready, origin, block, thread, values[RUTILE_MESSAGE_WORDS];
} rutile_mailbox;

struct rutile_module {
    const rutile_source *source;
    CUcontext context;
    CUdevice device;
    bool holds_context;
    int arch, max_shared_bytes;
    CUdeviceptr counters, *statics;
    rutile_mailbox *mailbox;
    rutile_loaded *loaded; /* For each kernel, its general and its aligned code. */
};

struct rutile_call {
    __attribute__((aligned(RUTILE_DESCRIPTOR_BYTES))) unsigned char arguments[8192];
    const rutile_module *module;
    const rutile_kernel *kernel;
    rutile_loaded *loaded;
    rutile_launch launch;
    rutile_int extents[3];
    bool is_aligned, has_overflowed;
    int array_count;
    struct {
        const rutile_parameter *parameter;
        rutile_int start, end;
    } arrays[512];
    rutile_status status;
};

__attribute__((format(printf, 2, 3))) static inline void rutile_say(rutile_status *status, const char *format, ...) {
    size_t used = strlen(status->message);
    va_list values;
    va_start(values, format);
    vsnprintf(status->message + used, sizeof status->message - used, format, values);
    va_end(values);
}

/* Keeps the first failure, and gives false. */
#define RUTILE_FAIL(status, kind, ...) \
    ((status)->code ? false : ((status)->code = (kind), rutile_say((status), __VA_ARGS__), false))

static inline bool rutile_succeeded(rutile_status *status, CUresult result, const char *call) {
    const char *reason = NULL;
    if (result == CUDA_SUCCESS) return true;
    cuGetErrorString(result, &reason);
    return RUTILE_FAIL(status, RUTILE_SETUP_ERROR, "%s failed: %s", call, reason ? reason : "unknown error");
}

#define RUTILE_CALL(status, function, ...) rutile_succeeded((status), function(__VA_ARGS__), #function)

static inline rutile_uint rutile_bytes(const void *start, int size) {
    rutile_uint value = 0;
    memcpy(&value, start, (size_t)size);
    return value;
}
