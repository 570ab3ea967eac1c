// The twins of `kernels/applications/solvers_and_searches.rs`.
#include "common.cuh"

KERNEL red_black_sweep(int nx, int ny, int nz, int colour, float omega, IN(float) rhs, OUT(float) p, int count) {
    int x = GLOBAL(x), y = GLOBAL(y), z = GLOBAL(z);
    if (x < 1 || y < 1 || z < 1 || x >= nx - 1 || y >= ny - 1 || z >= nz - 1 || ((x + y + z) & 1) != colour) return;
    int i = (z * ny + y) * nx + x;
    float around = p[i - 1] + p[i + 1] + p[i - nx] + p[i + nx] + p[i - nx * ny] + p[i + nx * ny];
    p[i] += omega * ((around - rhs[i]) / 6.0f - p[i]);
}

KERNEL diffuse_columns(int columns, IN(float) diffusivity, IN(float) old, OUT(float) next, int count) {
    constexpr int LEVELS = 64;
    int column = GLOBAL(x);
    if (column >= columns) return;
    float upper[LEVELS], right[LEVELS], below = 0, last_upper = 0, last_right = 0;
#pragma unroll
    for (int k = 0; k < LEVELS; k++) {
        float above = k + 1 < LEVELS ? diffusivity[k * columns + column] : 0.0f;
        float scale = 1.0f / (1.0f + below + above + below * last_upper);
        upper[k] = last_upper = -above * scale;
        right[k] = last_right = (old[k * columns + column] + below * last_right) * scale;
        below = above;
    }
    float value = 0;
#pragma unroll
    for (int k = LEVELS - 1; k >= 0; k--) next[k * columns + column] = value = right[k] - upper[k] * value;
}

KERNEL lennard_jones(float side, float cutoff, IN(float4) atoms, IN(int) counts, IN(int) neighbours, OUT(float4) forces,
                     int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    float4 own = atoms[i], force = make_float4(0, 0, 0, 0);
    float inverse_side = 1.0f / side;
    auto nearest = [=](float d) { return d - side * rintf(d * inverse_side); };
#pragma unroll 4
    for (int k = 0, end = counts[i]; k < end; k++) {
        float4 other = atoms[neighbours[k * count + i]];
        float dx = nearest(own.x - other.x), dy = nearest(own.y - other.y), dz = nearest(own.z - other.z);
        float r2 = dx * dx + dy * dy + dz * dz;
        if (r2 < cutoff * cutoff) {
            float inverse2 = 1.0f / r2, inverse6 = inverse2 * inverse2 * inverse2;
            float strength = 24.0f * inverse2 * inverse6 * (2.0f * inverse6 - 1.0f);
            force.x += strength * dx;
            force.y += strength * dy;
            force.z += strength * dz;
            force.w += 2.0f * inverse6 * (inverse6 - 1.0f);
        }
    }
    forces[i] = force;
}

KERNEL equilibrate_rows(IN(int) starts, IN(int) columns, IN(float) column_scales, OUT(float) values, IN(int) offsets,
                        int count) {
    int row = GLOBAL(x);
    if (row >= count) return;
    int start = starts[row], end = starts[row + 1];
    float largest = 0;
#pragma unroll 4
    for (int k = start; k < end; k++) largest = fmaxf(largest, fabsf(values[k] *= column_scales[columns[k]]));
    float scale = 1.0f / largest;
#pragma unroll 4
    for (int k = start; k < end; k++) values[k] *= scale;
}

KERNEL __launch_bounds__(128)
sparse_times_dense(IN(int) starts, IN(int) columns, IN(float) values, IN(float) dense, OUT(float) product, int count) {
    if (GLOBAL(x) >= count) return;
    int row = GLOBAL(x) >> 5, lane = threadIdx.x & 31, end = starts[row + 1];
    float low = 0, high = 0;
    for (int first = starts[row]; first < end; first += 32) {
        int column = first + lane < end ? columns[first + lane] : 0;
        float value = first + lane < end ? values[first + lane] : 0.0f;
#pragma unroll 4
        for (int source = 0, sources = min(end - first, 32); source < sources; source++) {
            const float* features = dense + (__shfl_sync(~0u, column, source) * 64 + lane);
            float factor = __shfl_sync(~0u, value, source);
            low += factor * features[0];
            high += factor * features[32];
        }
    }
    product[row * 64 + lane] = low;
    product[row * 64 + 32 + lane] = high;
}

// nvcc turns the additions to `length` into one for each warp.
KERNEL expand_frontier(u32 depth, IN(int) starts, IN(int) targets, IN(int) frontier, OUT(u32) depths, OUT(int) next,
                       OUT(u32) length, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    int v = frontier[i];
    for (int k = starts[v], end = starts[v + 1]; k < end; k++) {
        int target = targets[k];
        if (depths[target] == ~0u && atomicCAS(&depths[target], ~0u, depth) == ~0u) next[atomicAdd(length, 1)] = target;
    }
}

struct __align__(8) Ray { float3 origin, direction; };
struct Triangle { float3 corner, edges[2]; };

__device__ float3 operator-(float3 a, float3 b) { return make_float3(a.x - b.x, a.y - b.y, a.z - b.z); }
__device__ float dot(float3 a, float3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
__device__ float3 cross(float3 a, float3 b) {
    return make_float3(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x);
}

KERNEL __launch_bounds__(128)
nearest_triangle(float far, IN(Triangle) triangles, IN(Ray) rays, OUT(float) distances, int total, int count) {
    __shared__ __align__(16) Triangle staged[128];
    int i = GLOBAL(x), t = threadIdx.x;
    Ray ray = rays[min(i, count - 1)];
    float nearest = far;
    for (int first = 0; first < total; first += 128) {
        int batch = min(total - first, 128);
        if (t < batch) staged[t] = triangles[first + t];
        __syncthreads();
#pragma unroll 4
        for (int k = 0; k < batch; k++) {
            const Triangle& triangle = staged[k];
            float3 p = cross(ray.direction, triangle.edges[1]);
            float determinant = dot(triangle.edges[0], p);
            if (fabsf(determinant) < 1e-8f) continue;
            float inverse = 1.0f / determinant;
            float3 s = ray.origin - triangle.corner;
            float u = dot(s, p) * inverse;
            if (!(u >= 0.0f && u <= 1.0f)) continue;
            float3 q = cross(s, triangle.edges[0]);
            float v = dot(ray.direction, q) * inverse, distance = dot(triangle.edges[1], q) * inverse;
            if (v >= 0.0f && u + v <= 1.0f && distance > 0.0f) nearest = fminf(nearest, distance);
        }
        __syncthreads();
    }
    if (i < count) distances[i] = nearest;
}

// One axis of a ray's walk. The three are separate variables, so that they stay in registers.
struct Axis {
    int cell, step;
    float delta, next;

    __device__ Axis(float origin, float direction)
        : cell((int)origin), step(direction < 0 ? -1 : 1), delta(1.0f / fabsf(direction)),
          next(((float)(cell + (step > 0)) - origin) / direction) {}
    __device__ void advance() { cell += step, next += delta; }
};

KERNEL walk_voxels(u32 side, IN(u8) solid, IN(float3) origins, IN(float3) directions, OUT(int) hits, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    float3 origin = origins[i], direction = directions[i];
    Axis x(origin.x, direction.x), y(origin.y, direction.y), z(origin.z, direction.z);
    int hit = -1;
    while ((u32)x.cell < side && (u32)y.cell < side && (u32)z.cell < side) {
        u32 voxel = (z.cell * side + y.cell) * side + x.cell;
        if (solid[voxel]) {
            hit = voxel;
            break;
        }
        if (x.next < y.next && x.next < z.next) x.advance();
        else if (y.next < z.next) y.advance();
        else z.advance();
    }
    hits[i] = hit;
}

KERNEL stereo_disparity(int width, int height, IN(u8) left, IN(u8) right, OUT(u8) disparities, int count) {
    constexpr int DISPARITIES = 32, RADIUS = 2;
    int x = GLOBAL(x), y = GLOBAL(y);
    if (y >= height || x >= width) return;
    u32 best = 0, least = ~0u;
    if (y >= RADIUS && y + RADIUS < height && x >= RADIUS + DISPARITIES && x + RADIUS < width) {
#pragma unroll
        for (int shift = 0; shift < DISPARITIES; shift++) {
            u32 cost = 0;
#pragma unroll
            for (int dy = -RADIUS; dy <= RADIUS; dy++) {
                const u8 *ours = left + ((y + dy) * width + x), *theirs = right + ((y + dy) * width + x);
#pragma unroll
                for (int dx = -RADIUS; dx <= RADIUS; dx++) cost = __usad(ours[dx], theirs[dx - shift], cost);
            }
            if (cost < least) best = shift, least = cost;
        }
    }
    disparities[y * width + x] = best;
}

KERNEL hash_insert(IN(u32) keys, IN(u64) values, OUT(u32) table, OUT(u64) stored, u32 slots, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    u32 key = keys[i], h = (key ^ key >> 16) * 0x85ebca6b;
    h = (h ^ h >> 13) * 0xc2b2ae35;
    u32 slot = (h ^ h >> 16) & (slots - 1);
    while (atomicCAS(&table[slot], 0, key) != 0) slot = (slot + 1) & (slots - 1);
    stored[slot] = values[i];
}

KERNEL __launch_bounds__(256) crc32_sectors(IN(uint4) words, OUT(u32) checksums, int count) {
    __shared__ u32 table[256];
    u32 entry = threadIdx.x;
#pragma unroll
    for (int bit = 0; bit < 8; bit++) entry = entry & 1 ? 0xedb88320 ^ entry >> 1 : entry >> 1;
    table[threadIdx.x] = entry;
    __syncthreads();
    int sector = GLOBAL(x);
    if (sector >= count) return;
    u32 crc = ~0u;
#pragma unroll 4
    for (int k = 0; k < 32; k++) {
        uint4 loaded = words[sector * 32 + k];
        u32 four[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int byte = 0; byte < 16; byte++) {
            if (byte % 4 == 0) crc ^= four[byte / 4];
            crc = table[crc & 0xff] ^ crc >> 8;
        }
    }
    checksums[sector] = ~crc;
}

// The inner loop is unrolled over all the rates, and skips those that are fixed, so that they stay in registers.
KERNEL libor_swaption(float period, float strike, IN(float) initial, IN(float) volatilities, IN(float) normals,
                      OUT(float) payoffs, int count) {
    constexpr int RATES = 40, EXPIRY = 20;
    int path = GLOBAL(x);
    if (path >= count) return;
    float rates[RATES], root = sqrtf(period);
#pragma unroll
    for (int i = 0; i < RATES; i++) rates[i] = initial[i];
#pragma unroll 1
    for (int n = 0; n < EXPIRY; n++) {
        float shock = root * normals[n * count + path], drift = 0;
#pragma unroll
        for (int i = 1; i < RATES; i++) {
            if (i < EXPIRY && i <= n) continue;
            float volatility = (volatilities - n)[i - 1], scaled = period * volatility;
            drift += scaled * rates[i] / (1.0f + period * rates[i]);
            rates[i] *= expf(scaled * drift + volatility * (shock - 0.5f * scaled));
        }
    }
    float bond = 1, annuity = 0, growth = 1;
#pragma unroll
    for (int i = EXPIRY; i < RATES; i++) {
        bond /= 1.0f + period * rates[i];
        annuity += period * bond;
    }
#pragma unroll
    for (int i = 0; i < EXPIRY; i++) growth *= 1.0f + period * rates[i];
    payoffs[path] = 100.0f * fmaxf(1.0f - bond - strike * annuity, 0.0f) / growth;
}
