/* The gather and scatter kernel: copies or casts between two lists of strided and paged views.

   NVRTC makes gather.ptx of it (run scripts/test-kernel --update), and the stand-in driver compiles
   it as C. So it includes nothing, and no thread waits for another. ../src/kernel/table.rs writes
   what it reads.

   A segment is a stretch that lies in one tensor on each side. It moves in units: the elements of a
   cast, or else the widest words that its alignment allows. A warp takes a tile of units at a time,
   neighbours by neighbouring lanes, and each lane starts all its loads before its first store. */

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef struct __attribute__((aligned(16))) { u32 x, y, z, w; } u128;

enum { THREADS = 256, LANES = 32, DEPTH = 4, TILE = LANES * DEPTH };

/* The host defines these in its own way. */
#ifdef __CUDACC__
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS)
#define INLINE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define THREAD ((u64)blockIdx.x * THREADS + threadIdx.x)
#define ALL_THREADS ((u64)gridDim.x * THREADS)
#define HIGH_PRODUCT __umul64hi
#define AT(type, address) (*(type *)__cvta_global_to_generic(address))
#define FIELD(type, address, name) __ldg(&((const type *)(address))->name)
#endif

#define PLACE(type, address, name) ((u64)&((const type *)(address))->name)
#define EACH(k) UNROLLED for (int k = 0; k < DEPTH; k++)

/* A GPU has no instruction that divides integers, so the host supplies a reciprocal. */
typedef struct { u64 value, reciprocal, shift; } Divisor;

/* `pages` is an address, or 0. It lists only the rows in use, from position `first` on, in a circle. */
typedef struct { Divisor len; u64 stride, pages, first; } Axis;
typedef struct { u64 row; } Page;

/* Unit n is at byte `start + n * width` of a tensor. Its axes are listed from the innermost. */
typedef struct { u64 origin, start, width; Divisor run; u64 axes, axis_count; } Side;

typedef struct { u64 first_tile, units; Side src, dst; } Segment;

/* A floating-point type. The other fields matter only below 32 bits. */
typedef struct { u32 bits, mantissa, bias, largest, overflow; } Format;

/* `dividend` is below 2^63. */
INLINE u64 divide(u64 dividend, u64 divisor) {
    u64 high = HIGH_PRODUCT(dividend, FIELD(Divisor, divisor, reciprocal));
    return (high + dividend) >> (u32)FIELD(Divisor, divisor, shift);
}

/* Adds to `*address` what an axis adds for run number `*run`, and leaves the number for the next. */
INLINE void follow(u64 axis, u64 *run, u64 *address) {
    u64 len = FIELD(Axis, axis, len.value), pages = FIELD(Axis, axis, pages);
    u64 outer = divide(*run, PLACE(Axis, axis, len)), row = *run - outer * len;
    if (pages) {
        u64 first = FIELD(Axis, axis, first);
        row = FIELD(Page, pages + sizeof(Page) * (row - first + (row < first ? len : 0)), row);
    }
    *address += row * FIELD(Axis, axis, stride);
    *run = outer;
}

/* The addresses of some units of the tile that begins with unit `first`. The last of it is `last`
   units further on, and the others are `offsets` further on. */
INLINE void locate(u64 side, u64 first, u32 last, const u32 *offsets, u64 *addresses) {
    u32 width = (u32)FIELD(Side, side, width), axis_count = (u32)FIELD(Side, side, axis_count);
    u64 at = FIELD(Side, side, start) + first * width, origin = FIELD(Side, side, origin);
    u64 run_len = FIELD(Side, side, run.value), axes = FIELD(Side, side, axes);
    u64 run = axis_count ? divide(at, PLACE(Side, side, run)) : 0, within = at - run * run_len;
    if (within + last * width < run_len) {
        u64 address = origin + within;
        ROLLED for (u32 n = 0; n < axis_count; n++) follow(axes + n * sizeof(Axis), &run, &address);
        EACH(k) addresses[k] = address + offsets[k] * width;
        return;
    }
    u64 runs[DEPTH];
    EACH(k) {
        u64 byte = at + offsets[k] * width;
        runs[k] = divide(byte, PLACE(Side, side, run));
        addresses[k] = origin + byte - runs[k] * run_len;
    }
    ROLLED for (u32 n = 0; n < axis_count; n++) {
        EACH(k) follow(axes + n * sizeof(Axis), &runs[k], &addresses[k]);
    }
}

/* One lane's share of a tile. Past the tile's end, it reads the last unit again and writes nothing. */
typedef struct { u64 src[DEPTH], dst[DEPTH]; u32 width, left; } Share;
#define IS_IN(share, k) (k * LANES + THREAD % LANES < (share).left)

INLINE void find_share(u64 segments, u32 count, u64 tile, Share *share) {
    u64 segment = segments;
    ROLLED while (count > 1) {
        u64 middle = segment + count / 2 * sizeof(Segment);
        if (FIELD(Segment, middle, first_tile) <= tile) segment = middle, count -= count / 2;
        else count /= 2;
    }
    u64 first = (tile - FIELD(Segment, segment, first_tile)) * TILE;
    u64 left = FIELD(Segment, segment, units) - first;
    u32 offsets[DEPTH], lane = (u32)(THREAD % LANES);
    share->left = left < TILE ? (u32)left : (u32)TILE;
    share->width = (u32)FIELD(Segment, segment, src.width);
    EACH(k) offsets[k] = IS_IN(*share, k) ? k * LANES + lane : share->left - 1;
    locate(PLACE(Segment, segment, src), first, share->left - 1, offsets, share->src);
    locate(PLACE(Segment, segment, dst), first, share->left - 1, offsets, share->dst);
}

#define EACH_TILE ROLLED for (u64 tile = THREAD / LANES; tile < tiles; tile += ALL_THREADS / LANES)
#define LOAD(type, into) EACH(k) into[k] = AT(const type, share.src[k])
#define STORE(type, from) EACH(k) if (IS_IN(share, k)) AT(type, share.dst[k]) = from[k]
#define MOVE(type) do { type units[DEPTH]; LOAD(type, units); STORE(type, units); } while (0)

KERNEL void tensorlane_copy(u64 segments, u32 count, u64 tiles) {
    EACH_TILE {
        Share share;
        find_share(segments, count, tile, &share);
        if (share.width == 16) MOVE(u128);
        else if (share.width == 8) MOVE(u64);
        else if (share.width == 4) MOVE(u32);
        else if (share.width == 2) MOVE(u16);
        else MOVE(u8);
    }
}

/* Casts go through float32, as on the host. A GPU's own conversions make other NaNs, and would
   change the digests of weights, so all that is not an exact or a plain IEEE step is in integers. */

typedef union { u32 bits; float number; } Single;
typedef union { u64 bits; double number; } Double;
enum { INFINITE = 0x7f800000, QUIET = 0x400000, FRACTION = 0x7fffff, BFLOAT_BIAS = 127 };

/* The formats without a negative zero have their one NaN in its place. */
INLINE int has_negative_zero(Format format) { return format.overflow != 1u << (format.bits - 1); }

/* `bits` without its lowest `count`, rounded to the nearest, and on a tie to even. */
INLINE u32 round_off(u32 bits, u32 count) {
    return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

INLINE u32 to_single(u64 code, Format from) {
    Single single;
    if (from.bits == 64) {
        Double wide = {code};
        u32 nan = ((u32)(code >> 32) & 1u << 31) | INFINITE | QUIET | ((u32)(code >> 29) & FRACTION);
        single.number = (float)wide.number;
        return code << 1 > 0x7ffull << 53 ? nan : single.bits;
    }
    if (from.bias == BFLOAT_BIAS) return (u32)code << (32 - from.bits);
    u32 sign = (u32)code >> (from.bits - 1), size = (u32)code ^ sign << (from.bits - 1);
    u32 dropped = 23 - from.mantissa, fraction = size << dropped & FRACTION;
    if (sign && !size && !has_negative_zero(from)) return INFINITE | 1;
    if (size > from.largest) single.bits = INFINITE | fraction | (fraction ? QUIET : 0);
    else if (size >> from.mantissa) single.bits = (size << dropped) + ((127 - from.bias) << 23);
    else {
        Single quantum = {(128 - from.bias - from.mantissa) << 23};
        single.number = (float)size * quantum.number;
    }
    return single.bits | sign << 31;
}

INLINE u64 from_single(u32 bits, Format to, Format from) {
    u32 magnitude = bits << 1 >> 1, dropped = 23 - to.mantissa;
    int is_nan = magnitude > INFINITE;
    if (to.bits == 64) {
        Single single = {bits};
        Double wide;
        wide.number = single.number;
        return is_nan ? (u64)(bits >> 31) << 63 | 0xfffull << 51 | (u64)magnitude << 29 : wide.bits;
    }
    if (to.bits == 32) return bits;
    if (to.bias == BFLOAT_BIAS) return !is_nan ? round_off(bits, 16) : from.bits >= 32 ? 0xffff : 0x7fc0;
    u32 sign = bits >> 31 << (to.bits - 1), exponent = magnitude >> 23, lowest = 128 - to.bias, size;
    if (is_nan && to.bits == 16) return sign | 0x7e00 | (bits & FRACTION) >> dropped;
    if (is_nan && has_negative_zero(to)) return sign | 0x7f;
    if (exponent >= lowest) size = round_off(magnitude, dropped) - ((lowest - 1) << to.mantissa);
    else if (dropped + lowest - exponent > 24) size = 0;
    else size = round_off((bits & FRACTION) | 1 << 23, dropped + lowest - exponent);
    if (size > to.largest) return sign | to.overflow;
    return size || has_negative_zero(to) ? sign | size : 0;
}

KERNEL void tensorlane_cast(u64 segments, u32 count, u64 tiles, Format from, Format to) {
    EACH_TILE {
        Share share;
        u64 codes[DEPTH];
        find_share(segments, count, tile, &share);
        if (from.bits == 32) { LOAD(u32, codes); }
        else if (from.bits == 16) { LOAD(u16, codes); }
        else if (from.bits == 8) { LOAD(u8, codes); }
        else { LOAD(u64, codes); }
        /* They rotate past one copy of the conversion, which keeps the PTX short. */
        ROLLED for (int turn = 0; turn < DEPTH; turn++) {
            u64 converted = from_single(to_single(codes[0], from), to, from);
            EACH(k) codes[k] = k + 1 < DEPTH ? codes[(k + 1) % DEPTH] : converted;
        }
        if (to.bits == 16) { STORE(u16, codes); }
        else if (to.bits == 32) { STORE(u32, codes); }
        else if (to.bits == 8) { STORE(u8, codes); }
        else { STORE(u64, codes); }
    }
}
