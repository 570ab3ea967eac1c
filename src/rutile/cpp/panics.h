/* Panics: the device leaves a site's number and its values in the mailbox. */

static inline void rutile_say_integer(rutile_status *status, const rutile_piece *piece, rutile_uint bits) {
    char digits[130] = {0}, *start = digits + 129;
    int unused = 128 - 8 * piece->size;
    if (piece->scalar == 'i' && piece->radix == 10 && (rutile_int)(bits << unused) < 0) {
        rutile_say(status, "-");
        bits = -(bits << unused) >> unused;
    }
    do *--start = "0123456789abcdef"[bits % (unsigned)piece->radix];
    while (bits /= (unsigned)piece->radix);
    rutile_say(status, "%s", start);
}

static inline double rutile_float(const rutile_piece *piece, uint64_t bits) {
    double wide;
    float narrow;
    uint32_t word = (uint32_t)(piece->scalar == 'b' ? bits << 16 : bits);
    if (piece->scalar == 'h') word = (word & 0x8000) << 16 | (word & 0x7fff) << 13 | ((~word & 0x7c00) ? 0 : 0x7f800000);
    memcpy(&wide, &bits, sizeof wide);
    memcpy(&narrow, &word, sizeof narrow);
    return piece->size == 8 ? wide : piece->scalar == 'h' ? narrow * 5192296858534827628530496329220096.0 : narrow;
}

/* With the fewest digits that read back as the same number, as in Rust. */
static inline void rutile_say_float(rutile_status *status, const rutile_piece *piece, double value) {
    char text[32];
    int digits = 0, decimals = piece->precision;
    if (value - value != 0) {
        rutile_say(status, "%s", value > 0 ? "inf" : value < 0 ? "-inf" : "NaN");
        return;
    }
    for (; decimals < 0; digits++) {
        snprintf(text, sizeof text, "%.*e", digits < 17 ? digits : 17, value);
        if (piece->size == 8 ? strtod(text, NULL) == value : strtof(text, NULL) == (float)value) {
            decimals = digits - atoi(strchr(text, 'e') + 1);
            decimals = decimals > 0 ? decimals : piece->is_debug;
        }
    }
    rutile_say(status, "%.*f", decimals, value);
}

static inline void rutile_say_value(rutile_status *status, const rutile_piece *piece, const unsigned char *start) {
    rutile_uint bits = rutile_bytes(start, piece->size);
    switch (piece->scalar) {
    case 'i': case 'u': rutile_say_integer(status, piece, bits); break;
    case 'B': rutile_say(status, "%s", bits ? "true" : "false"); break;
    case 'c': rutile_say(status, bits >= ' ' && bits < 127 ? "%c" : "\\u{%x}", (unsigned)bits); break;
    default: rutile_say_float(status, piece, rutile_float(piece, (uint64_t)bits));
    }
}

static inline void rutile_say_piece(rutile_status *status, const rutile_piece *piece, const uint64_t *words) {
    const unsigned char *start = (const unsigned char *)(words + piece->word);
    int step = piece->size > 8 ? piece->size : 8, bytes = piece->count * step;
    bool is_cut = piece->shape == RUTILE_RUN && words[piece->word] > RUTILE_RUN_BYTES;
    if (piece->shape == RUTILE_RUN) {
        bytes = is_cut ? (int)RUTILE_RUN_BYTES : (int)words[piece->word];
        start += 8;
        step = piece->size;
    }
    if (piece->shape == RUTILE_TEXT) {
        rutile_say(status, "%s", piece->text);
    } else if (piece->scalar == 's') {
        rutile_say(status, "%.*s%s", bytes, (const char *)start, is_cut ? "..." : "");
    } else if (piece->shape == RUTILE_ONE) {
        rutile_say_value(status, piece, start);
    } else {
        rutile_say(status, "[");
        for (int at = 0; at < bytes; at += step) {
            rutile_say(status, "%s", at ? ", " : "");
            rutile_say_value(status, piece, start + at);
        }
        rutile_say(status, "%s]", is_cut ? ", .." : "");
    }
}

static inline bool rutile_has_panicked(const rutile_module *module, rutile_status *status) {
    const rutile_mailbox *mailbox = module->mailbox;
    if (!mailbox || !__atomic_load_n(&mailbox->ready, __ATOMIC_ACQUIRE)) return false;
    const rutile_kernel *kernel = &module->source->kernels[mailbox->origin >> 32];
    const rutile_site *site = &kernel->sites[(uint32_t)mailbox->origin];
    unsigned thread = (unsigned)mailbox->thread, rest = (unsigned)(mailbox->block >> 32);
    status->code = RUTILE_PANIC;
    status->message[0] = 0;
    rutile_say(status, "kernel `%s` panicked at %s, in block (%u, %u, %u), thread (%u, %u, %u):\n", kernel->name,
               site->location, (unsigned)mailbox->block, rest & 0xffff, rest >> 16, thread & 0x7ff,
               thread >> 11 & 0x7ff, thread >> 22);
    for (int n = 0; n < site->piece_count; n++) rutile_say_piece(status, &site->pieces[n], mailbox->values);
    return true;
}
