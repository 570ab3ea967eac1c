/* The offsets of a `SegmentsMut`. */

struct rutile_offsets {
    const rutile_module *module;
    CUdeviceptr address;
    size_t count, end;
};

static inline void rutile_offsets_free(rutile_offsets *offsets) {
    rutile_status status = {RUTILE_OK, {0}};
    if (offsets && offsets->address && rutile_enter(offsets->module, &status)) {
        cuCtxSynchronize();
        cuMemFree(offsets->address);
        rutile_leave();
    }
    free(offsets);
}

static inline rutile_status rutile_offsets_create(const rutile_module *module, const size_t *offsets, size_t count,
                                                  rutile_offsets **result) {
    rutile_status status = {RUTILE_OK, {0}};
    *result = NULL;
    if (!offsets || !count)
        return (void)RUTILE_FAIL(&status, RUTILE_LAUNCH_ERROR, "segments need at least one offset"), status;
    for (size_t at = 0; at + 1 < count; at++)
        if (offsets[at] > offsets[at + 1])
            return (void)RUTILE_FAIL(&status, RUTILE_LAUNCH_ERROR, "segment %zu would start at %zu and end at %zu", at,
                                     offsets[at], offsets[at + 1]), status;
    rutile_offsets *made = (rutile_offsets *)calloc(1, sizeof *made);
    if (!made) return (void)RUTILE_FAIL(&status, RUTILE_SETUP_ERROR, "out of memory"), status;
    made->module = module, made->count = count, made->end = offsets[count - 1];
    if (rutile_enter(module, &status)) {
        if (RUTILE_CALL(&status, cuMemAlloc, &made->address, count * sizeof *offsets) &&
            rutile_write(&status, made->address, offsets, count * sizeof *offsets) &&
            RUTILE_CALL(&status, cuStreamSynchronize, NULL))
            *result = made;
        rutile_leave();
    }
    if (!*result) rutile_offsets_free(made);
    return status;
}

/* The array that they cut is the parameter before, which has been packed. */
static inline bool rutile_put_offsets(rutile_call *call, int number, const rutile_offsets *offsets) {
    const rutile_parameter *array = &call->kernel->parameters[number - 1];
    size_t length;
    memcpy(&length, call->arguments + array->offset + 8, sizeof length);
    if (!offsets || offsets->module->context != call->module->context)
        return RUTILE_REFUSE(call, ": parameter `%s` needs offsets that were made for this GPU", array->name);
    if (offsets->end > length)
        return RUTILE_REFUSE(call, ": parameter `%s` has %zu elements, but its offsets go up to %zu", array->name, length,
                             offsets->end);
    return rutile_put_slice(call, number, (const void *)offsets->address, offsets->count);
}
