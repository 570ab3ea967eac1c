/* Launches: the shape is decided and held to the kernel's rules, and then the best code that suits it runs. */

static inline int64_t rutile_most_blocks(int axis) { return axis ? 65535 : INT32_MAX; }

static inline bool rutile_require(rutile_call *call, rutile_test test, const char *advice) {
    const char *broken = test ? test(call) : NULL;
    return !broken ||
           RUTILE_REFUSE(call, " %s%s", broken, call->has_overflowed ? ", which overflows with these arguments" : advice);
}

/* First what the grid's limits demand, a warp along x and two planes, then the rest where there are threads for it. */
static inline void rutile_choose_block(rutile_call *call) {
    const int axes[8] = {2, 1, 0, 0, 2, 1, 2, 0};
    unsigned *block = call->launch.block, most = call->kernel->max_threads, usual = most < 256 ? most : 256;
    for (int axis = 0; axis < 3; axis++) block[axis] = call->kernel->block[0] ? call->kernel->block[axis] : 1;
    for (int step = 0; step < 8 && !call->kernel->block[0]; step++) {
        int axis = axes[step];
        rutile_int goal = call->extents[axis];
        goal = step < 3 ? (goal - 1) / rutile_most_blocks(axis) + 1 : goal;
        if (step == 3 || step == 4) goal = rutile_min(call, goal, step == 3 ? 32 : 2);
        while (block[axis] < rutile_min(call, goal, axis == 2 ? 64 : 1024) &&
               2 * block[0] * block[1] * block[2] <= (step < 3 ? most : usual))
            block[axis] *= 2;
    }
}

static inline bool rutile_set_grid(rutile_call *call, int axis, rutile_int blocks) {
    call->launch.grid[axis] = (unsigned)blocks;
    return (!call->has_overflowed && blocks >= 0 && blocks <= rutile_most_blocks(axis)) ||
           RUTILE_REFUSE(call, ": the grid is past the limit of %d blocks along %c", (int)rutile_most_blocks(axis),
                         "xyz"[axis]);
}

static inline bool rutile_plan_threads(rutile_call *call) {
    const rutile_kernel *kernel = call->kernel;
    unsigned *grid = call->launch.grid, *block = call->launch.block;
    rutile_int *extents = call->extents;
    if (call->launch.is_inferred) {
        kernel->infer(call);
        if (!extents[0] || !extents[1] || !extents[2]) extents[0] = 0, extents[1] = extents[2] = 1;
        rutile_choose_block(call);
    }
    for (int axis = 0; axis < 3; axis++) {
        if (!call->launch.is_inferred) extents[axis] = (rutile_int)1 << 62;
        rutile_int blocks = call->launch.is_inferred ? rutile_add(call, extents[axis], block[axis] - 1) / block[axis] : grid[axis];
        if (!rutile_set_grid(call, axis, blocks)) return false;
        if (kernel->block[0] && block[axis] != kernel->block[axis])
            return RUTILE_REFUSE(call, " declares the block (%u, %u, %u), but the launch has (%u, %u, %u)",
                                 kernel->block[0], kernel->block[1], kernel->block[2], block[0], block[1], block[2]);
        if (grid[axis] % kernel->cluster[axis])
            return RUTILE_REFUSE(call, ": the grid is not made of whole clusters of (%u, %u, %u)", kernel->cluster[0],
                                 kernel->cluster[1], kernel->cluster[2]);
    }
    rutile_int threads = (rutile_int)block[0] * block[1] * block[2];
    if (threads < 1 || threads > kernel->max_threads || block[2] > 64)
        return RUTILE_REFUSE(call, " takes a block of 1 to %u threads, at most 64 along z, not (%u, %u, %u)",
                             kernel->max_threads, block[0], block[1], block[2]);
    if (call->launch.shared_bytes < 0) call->launch.shared_bytes = (int)kernel->shared_bytes;
    if (!call->launch.shared_bytes) call->launch.shared_bytes = (int)kernel->own_shared_bytes;
    call->is_aligned &= !kernel->is_flat || (grid[1] | grid[2] | block[1] | block[2]) == 1;
    return (!call->launch.is_inferred || rutile_require(call, kernel->if_inferred, "; give the shape with rutile_grid")) &&
           (!grid[0] || !grid[1] || !grid[2] || rutile_require(call, kernel->conditions, ""));
}

/* The blocks of a Tile kernel are launched along x, and each works out its place in the grid. */
static inline bool rutile_plan_tiles(rutile_call *call) {
    rutile_int *extents = call->extents, blocks = 1;
    if (call->kernel->infer) call->kernel->infer(call);
    for (int axis = 0; axis < 3; axis++) {
        if (!call->kernel->infer) extents[axis] = call->launch.grid[axis];
        if (!call->launch.is_inferred && extents[axis] != call->launch.grid[axis])
            return RUTILE_REFUSE(call, ": its outputs give %lld blocks along %c, but the launch has %u",
                                 (long long)extents[axis], "xyz"[axis], call->launch.grid[axis]);
        blocks = rutile_multiply(call, blocks, extents[axis]);
    }
    call->launch = rutile_grid(call->launch.stream, 1, 1);
    return rutile_set_grid(call, 0, blocks) && rutile_require(call, call->kernel->if_inferred, "");
}

/* Says whether TMA can reach the tensors. With a status, has the driver write their descriptors. */
static inline bool rutile_describe(rutile_call *call, const rutile_image *image, rutile_status *status) {
    for (int n = 0; n < image->descriptor_count; n++) {
        const rutile_descriptor *descriptor = &image->descriptors[n];
        const rutile_parameter *parameter = &call->kernel->parameters[descriptor->parameter];
        const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
        cuuint64_t extents[5], strides[6] = {0};
        for (int k = 0; k < descriptor->rank; k++) {
            int at = parameter->offset + 8 * (1 + descriptor->axes[k]);
            rutile_int extent = rutile_read(call, at, 8);
            rutile_int stride = rutile_read(call, at + 8 * descriptor->rank, 8) * parameter->size;
            if (!extent || extent > 1 << 30 || stride >> 40) return false;
            extents[k] = (cuuint64_t)extent;
            strides[k] = (cuuint64_t)stride;
        }
        int type = parameter->size == 8 ? 4 : (int)parameter->size / 2;
        int swizzle = descriptor->swizzle == 128 ? 3 : descriptor->swizzle / 32;
        void *place = call->arguments + call->kernel->descriptor_slot + n * RUTILE_DESCRIPTOR_BYTES;
        if (status && !RUTILE_CALL(status, cuTensorMapEncodeTiled, (CUtensorMap *)place, (CUtensorMapDataType)type,
                                   (cuuint32_t)descriptor->rank, (void *)(uintptr_t)rutile_read(call, parameter->offset, 8),
                                   extents, strides + 1, descriptor->box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                   (CUtensorMapSwizzle)swizzle,
                                   swizzle == 3 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
            return false;
    }
    return true;
}

static inline void rutile_put_limits(rutile_call *call) {
    for (int axis = 0; axis < 3 && call->kernel->limit_slot >= 0; axis++)
        memcpy(call->arguments + call->kernel->limit_slot + 8 * axis, &call->extents[axis], 8);
}

/* Fewer threads, if the code can give each several elements. The extent along y then counts the groups. */
static inline void rutile_group(rutile_call *call, const rutile_image *image) {
    rutile_int count = call->launch.is_inferred ? call->extents[0] : 0, block = call->launch.block[0];
    for (const int *bound = image->group_bounds; *bound >= 0; bound += 2)
        count = rutile_min(call, count, rutile_read(call, bound[0], bound[1]));
    call->extents[1] = count /= image->group_width;
    call->extents[2] = 1;
    if (count) call->launch.grid[0] = (unsigned)((call->extents[0] - count * (image->group_width - 1) + block - 1) / block);
    rutile_put_limits(call);
}

static inline bool rutile_run(rutile_call *call, const rutile_loaded *loaded) {
    const rutile_image *image = loaded->image;
    rutile_launch *launch = &call->launch;
    bool is_paired = image->paired_axis >= 0 && call->extents[image->paired_axis] % 2 == 0;
    void *pointers[1024];
    int count = 0;
    CUlaunchAttribute attribute;
    if (image->threads) launch->block[0] = image->threads, launch->shared_bytes = (int)image->dynamic_shared_bytes;
    launch->grid[0] = launch->grid[0] > ~0u / image->split ? ~0u : launch->grid[0] * image->split;
    if (image->is_persistent && launch->grid[0] > loaded->capacity[is_paired]) launch->grid[0] = loaded->capacity[is_paired];
    if (image->group_width) rutile_group(call, image);
    if (launch->shared_bytes > loaded->most_shared_bytes)
        return RUTILE_REFUSE(call, " would use %d bytes of dynamic shared memory, and this GPU leaves it %d",
                             launch->shared_bytes, loaded->most_shared_bytes);
    for (; call->kernel->slots[count] >= 0; count++) pointers[count] = call->arguments + call->kernel->slots[count];
    pointers[count] = call->arguments + call->kernel->descriptor_slot;
    if (!rutile_describe(call, image, &call->status)) return RUTILE_REFUSE(call, ": %s", "TMA cannot reach its tensors");
    CUlaunchConfig configuration = rutile_configure(launch, &attribute, is_paired, call->kernel->is_cooperative);
    CUresult result = cuLaunchKernelEx(&configuration, loaded->function, pointers, NULL);
    if (result == CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE)
        return RUTILE_REFUSE(call, " %s", "is cooperative, and this GPU cannot run all its blocks at once");
    if (result == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)
        return RUTILE_REFUSE(call, " %s", "has too many registers for this block; `#[launch_bounds]` makes it use fewer");
    return rutile_succeeded(&call->status, result, "cuLaunchKernelEx");
}

static inline bool rutile_lacks_code(rutile_call *call) {
    const rutile_kernel *kernel = call->kernel;
    const char *which = "for this GPU";
    for (const rutile_image *image = kernel->images; image < kernel->images + kernel->image_count; image++)
        if (!image->is_aligned && rutile_runs_on(image, call->module->arch)) which = "that fits in this GPU's shared memory";
    return RUTILE_FAIL(&call->status, RUTILE_SETUP_ERROR, "kernel `%s` has no code %s; build it with --arch sm_%d",
                       kernel->name, which, call->module->arch);
}

static inline bool rutile_finish(rutile_call *call) {
    const rutile_kernel *kernel = call->kernel;
    const rutile_image *aligned = call->loaded[1].image;
    if (!call->loaded->image && !aligned) return rutile_lacks_code(call);
    if (call->launch.is_inferred && !kernel->infer)
        return RUTILE_REFUSE(call, ": its launch cannot be inferred, because %s; give the shape with rutile_grid",
                             kernel->why_not_inferred);
    if (!(kernel->is_tiled ? rutile_plan_tiles(call) : rutile_plan_threads(call))) return false;
    if (!call->launch.grid[0] || !call->launch.grid[1] || !call->launch.grid[2]) return true;
    rutile_put_limits(call);
    const char *warning = kernel->warnings ? kernel->warnings(call) : NULL;
    if (warning && !__atomic_exchange_n(&call->loaded->has_warned, true, __ATOMIC_RELAXED))
        fprintf(stderr, "rutile: kernel `%s` %s\n", kernel->name, warning);
    bool suits = aligned && call->is_aligned && !(aligned->conditions && aligned->conditions(call)) &&
                 rutile_describe(call, aligned, NULL);
    if (!call->loaded[suits].image) return rutile_lacks_code(call);
    if (!rutile_enter(call->module, &call->status)) return false;
    bool has_run = rutile_run(call, &call->loaded[suits]);
    rutile_leave();
    return has_run;
}
