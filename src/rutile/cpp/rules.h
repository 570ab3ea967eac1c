/* The operators of launch rules. They stand for unbounded integers, so a launch that overflows one is refused. */

#define RUTILE_OPERATOR(name) static inline rutile_int rutile_##name(rutile_call *call, rutile_int a, rutile_int b)

static inline rutile_int rutile_overflow(rutile_call *call) {
    call->has_overflowed = true;
    return 0;
}

static inline rutile_int rutile_read(const rutile_call *call, int offset, int size) {
    return (rutile_int)rutile_bytes(call->arguments + offset, size);
}

/* For a constant that may not fit in 64 bits. */
static inline rutile_int rutile_wide(uint64_t high, uint64_t low) { return (rutile_int)((rutile_uint)high << 64 | low); }

RUTILE_OPERATOR(add) {
    rutile_int sum = (rutile_int)((rutile_uint)a + (rutile_uint)b);
    return ((a ^ sum) & (b ^ sum)) < 0 ? rutile_overflow(call) : sum;
}

RUTILE_OPERATOR(multiply) {
    rutile_uint x = a < 0 ? -(rutile_uint)a : (rutile_uint)a, y = b < 0 ? -(rutile_uint)b : (rutile_uint)b;
    return (x | y) >> 63 && x && y > (~(rutile_uint)0 >> 1) / x ? rutile_overflow(call) : a * b;
}

RUTILE_OPERATOR(subtract) { return rutile_add(call, a, rutile_multiply(call, -1, b)); }
RUTILE_OPERATOR(divide) { return b == -1 ? rutile_multiply(call, a, b) : b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
RUTILE_OPERATOR(remainder) { return b ? rutile_subtract(call, a, rutile_multiply(call, b, rutile_divide(call, a, b))) : 0; }
RUTILE_OPERATOR(left) { return (b & 127) < 127 ? rutile_multiply(call, a, (rutile_int)1 << (b & 127)) : rutile_overflow(call); }
RUTILE_OPERATOR(right) { return b < 0 ? rutile_overflow(call) : a >> (b < 127 ? b : 127); }
RUTILE_OPERATOR(min) { return (void)call, a < b ? a : b; }
RUTILE_OPERATOR(max) { return (void)call, a < b ? b : a; }

/* `b` in `a` bits. */
RUTILE_OPERATOR(wrap) {
    return a < 128 ? (rutile_int)((rutile_uint)b & (((rutile_uint)1 << a) - 1)) : b < 0 ? rutile_overflow(call) : b;
}

RUTILE_OPERATOR(signed) { return (void)call, a < 128 ? (rutile_int)((rutile_uint)b << (128 - a)) >> (128 - a) : b; }

static inline rutile_int rutile_checked(rutile_call *call, rutile_int a) {
    return (rutile_uint)a >> 64 ? rutile_overflow(call) : a;
}

static inline bool rutile_holds(const rutile_call *call, rutile_int test) { return test && !call->has_overflowed; }
