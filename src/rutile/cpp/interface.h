/* What every Rutile header has. It needs the driver API of CUDA 12 or newer: link with -lcuda. */

#include <cuda.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RUTILE_CHECKED __attribute__((warn_unused_result))
#define RUTILE_MAX_RANK 8

typedef enum {
    RUTILE_OK,
    RUTILE_LAUNCH_ERROR, /* The arguments or the shape do not suit the kernel. Nothing ran. */
    RUTILE_PANIC,        /* A thread panicked. The kernel's outputs may be partly written. */
    RUTILE_SETUP_ERROR   /* The driver failed, or there is no code for this GPU. */
} rutile_code;

typedef struct {
    rutile_code code;
    char message[508];
} rutile_status;

/* The kernels of one header, loaded on one GPU. Any thread may launch them. */
typedef struct rutile_module rutile_module;

/* Where a kernel runs, and with what shape. */
typedef struct {
    CUstream stream;
    bool is_inferred;
    unsigned grid[3], block[3]; /* A Tile kernel chooses its own block. */
    int shared_bytes;           /* Dynamic shared memory. -1 is what the kernel declares. */
} rutile_launch;

/* The axes of a tensor, a view or a slice with rows. */
typedef struct {
    int rank;
    int64_t extents[RUTILE_MAX_RANK];
    int64_t strides[RUTILE_MAX_RANK]; /* In elements. */
    /* Each block's part of a Tile output, along its last three axes if it has more. 0 is what its type says, or else all. */
    int64_t slab[3];
} rutile_layout;

/* A launch whose shape follows from the arguments. */
static inline rutile_launch rutile_on(CUstream stream) {
    rutile_launch launch = {stream, true, {1, 1, 1}, {1, 1, 1}, -1};
    return launch;
}

/* A launch of the given shape along x. Set the other axes and the shared memory in the result. */
static inline rutile_launch rutile_grid(CUstream stream, unsigned blocks, unsigned threads) {
    rutile_launch launch = {stream, false, {blocks, 1, 1}, {threads, 1, 1}, -1};
    return launch;
}

/* A row-major array without gaps. */
static inline rutile_layout rutile_dense(int rank, const int64_t *extents) {
    rutile_layout layout = {rank, {0}, {0}, {0}};
    uint64_t stride = 1;
    for (int axis = rank <= RUTILE_MAX_RANK ? rank - 1 : -1; axis >= 0; axis--) {
        layout.extents[axis] = extents[axis];
        layout.strides[axis] = (int64_t)stride;
        stride *= (uint64_t)extents[axis];
    }
    return layout;
}

static inline rutile_layout rutile_vector(int64_t length) { return rutile_dense(1, &length); }

static inline rutile_layout rutile_matrix(int64_t rows, int64_t columns) {
    const int64_t extents[2] = {rows, columns};
    return rutile_dense(2, extents);
}

/* Waits for the GPU, and gives the first panic since the last wait. Until then, launches give it too, and do not run.
   No other thread may launch from the module meanwhile. */
RUTILE_CHECKED static inline rutile_status rutile_wait(rutile_module *module);

/* Waits likewise, and frees the module. */
RUTILE_CHECKED static inline rutile_status rutile_unload(rutile_module *module);

/* The offsets of a `SegmentsMut`, on a module's GPU. They have been checked, and cannot change. */
typedef struct rutile_offsets rutile_offsets;

/* Copies `count` offsets from the host: the start of each run, and the end of the last. They must never fall. */
RUTILE_CHECKED static inline rutile_status rutile_offsets_create(const rutile_module *module, const size_t *offsets,
                                                                 size_t count, rutile_offsets **result);

/* Waits for the GPU, and frees the offsets. Call it before their module is unloaded. */
static inline void rutile_offsets_free(rutile_offsets *offsets);
