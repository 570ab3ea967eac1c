// The twins of `kernels/applications/reporting.rs`.
#include "common.cuh"

#define GRAVITY 9.81f

template <int axis> __device__ float3 flux(float3 cell, float& wave) {
    float speed = (axis == 1 ? cell.y : cell.z) / cell.x;
    float3 f = make_float3(cell.x * speed, cell.y * speed, cell.z * speed);
    (axis == 1 ? f.y : f.z) += 0.5f * GRAVITY * cell.x * cell.x;
    wave = fabsf(speed) + sqrtf(GRAVITY * cell.x);
    return f;
}

template <int axis> __device__ float3 rusanov(float3 left, float3 right) {
    float a, b;
    float3 f = flux<axis>(left, a), g = flux<axis>(right, b);
    a = fmaxf(a, b);
    return make_float3(0.5f * (f.x + g.x - a * (right.x - left.x)), 0.5f * (f.y + g.y - a * (right.y - left.y)),
                       0.5f * (f.z + g.z - a * (right.z - left.z)));
}

KERNEL shallow_water(int nx, int ny, float ratio, IN(float3) old, OUT(float3) next, int count) {
    int x = GLOBAL(x), y = GLOBAL(y);
    if (x >= nx || y >= ny) return;
    float3 here = old[y * nx + x], west = old[y * nx + max(x - 1, 0)], east = old[y * nx + min(x + 1, nx - 1)];
    float3 south = old[max(y - 1, 0) * nx + x], north = old[min(y + 1, ny - 1) * nx + x];
    float3 w = rusanov<1>(west, here), e = rusanov<1>(here, east);
    float3 s = rusanov<2>(south, here), n = rusanov<2>(here, north);
    next[y * nx + x] = make_float3(here.x - ratio * (e.x - w.x + n.x - s.x), here.y - ratio * (e.y - w.y + n.y - s.y),
                                   here.z - ratio * (e.z - w.z + n.z - s.z));
}

KERNEL sph_density(float radius, IN(float4) bodies, IN(int) counts, IN(int) neighbours, OUT(float) density, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    float4 me = bodies[i];
    float total = 0;
#pragma unroll 4
    for (int k = 0, end = counts[i]; k < end; k++) {
        float4 other = bodies[neighbours[k * count + i]];
        float x = me.x - other.x, y = me.y - other.y, z = me.z - other.z;
        float gap = radius * radius - (x * x + y * y + z * z);
        if (gap > 0) total += other.w * gap * gap * gap;
    }
    density[i] = total;
}

KERNEL cloud_in_cell(u32 n, IN(float4) bodies, OUT(float) mesh, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    float4 body = bodies[i];
    u32 x = body.x, y = body.y, z = body.z;
    u32 xs[2] = {x, (x + 1) % n}, ys[2] = {y, (y + 1) % n}, zs[2] = {z, (z + 1) % n};
    float u = body.x - x, v = body.y - y, w = body.z - z;
#pragma unroll
    for (int k = 0; k < 8; k++)
        atomicAdd(&mesh[(zs[k >> 2] * n + ys[k >> 1 & 1]) * n + xs[k & 1]],
                  body.w * (k & 4 ? w : 1 - w) * (k & 2 ? v : 1 - v) * (k & 1 ? u : 1 - u));
}

KERNEL block_product(IN(int) starts, IN(int) columns, IN(double) blocks, IN(double3) x, OUT(double3) y, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    double sum[3] = {};
#pragma unroll 2
    for (int k = starts[i], end = starts[i + 1]; k < end; k++) {
        const double* block = blocks + 9 * k;
        double3 v = x[columns[k]];
#pragma unroll
        for (int row = 0; row < 3; row++)
            sum[row] += block[3 * row] * v.x, sum[row] += block[3 * row + 1] * v.y, sum[row] += block[3 * row + 2] * v.z;
    }
    y[i] = make_double3(sum[0], sum[1], sum[2]);
}

KERNEL relax_edges(IN(int) starts, IN(int) targets, IN(u32) weights, IN(u32) old, OUT(u32) next, int count) {
    int vertex = GLOBAL(x);
    if (vertex >= count) return;
    u32 own = old[vertex];
    if (own == ~0u) return;
#pragma unroll 4
    for (int edge = starts[vertex], end = starts[vertex + 1]; edge < end; edge++) {
        int target = targets[edge];
        u32 distance = own + weights[edge];
        if (distance < old[target]) atomicMin(&next[target], distance);
    }
}

KERNEL find_parents(IN(int) starts, IN(u32) targets, IN(u32) frontier, IN(int) old, OUT(int) parents, int count) {
    int vertex = GLOBAL(x);
    if (vertex >= count) return;
    int parent = old[vertex];
    if (parent < 0) {
        parent = -1;
        for (int edge = starts[vertex], end = starts[vertex + 1]; edge < end; edge++) {
            u32 v = targets[edge];
            if (frontier[v / 32] >> v % 32 & 1) {
                parent = v;
                break;
            }
        }
    }
    parents[vertex] = parent;
}

KERNEL traverse_boxes(IN(float4) nodes, IN(float2) rays, OUT(float) distances, int count) {
    int i = GLOBAL(x), depth = 1, stack[32];
    if (i >= count) return;
    float2 p = rays[3 * i], q = rays[3 * i + 1], r = rays[3 * i + 2];
    float origin[3] = {p.x, p.y, q.x}, inverse[3] = {1 / q.y, 1 / r.x, 1 / r.y}, nearest = 100;
    stack[0] = 0;
    while (depth > 0) {
        int node = stack[--depth];
        float4 l = nodes[2 * node], h = nodes[2 * node + 1];
        float low[3] = {l.x, l.y, l.z}, high[3] = {h.x, h.y, h.z}, enter = 0, leave = nearest;
#pragma unroll
        for (int k = 0; k < 3; k++) {
            float a = (low[k] - origin[k]) * inverse[k], b = (high[k] - origin[k]) * inverse[k];
            enter = fmaxf(enter, fminf(a, b)), leave = fminf(leave, fmaxf(a, b));
        }
        if (enter > leave) continue;
        if (__float_as_int(l.w) == 0) nearest = enter;
        else stack[depth] = __float_as_int(h.w), stack[depth + 1] = __float_as_int(l.w), depth += 2;
    }
    distances[i] = nearest;
}

KERNEL __launch_bounds__(256)
bilateral_filter(int width, int height, float sharpness, IN(float) image, OUT(float) out, int count) {
    const int radius = 3, span = 16 + 2 * radius;
    __shared__ float tile[span][span];
    int tx = threadIdx.x, ty = threadIdx.y, left = blockIdx.x * 16, top = blockIdx.y * 16, x = left + tx, y = top + ty;
    for (int row = ty; row < span; row += 16)
        for (int column = tx; column < span; column += 16)
            tile[row][column] = image[min(max(top + row - radius, 0), height - 1) * width +
                                      min(max(left + column - radius, 0), width - 1)];
    __syncthreads();
    if (x >= width || y >= height) return;
    float centre = tile[ty + radius][tx + radius], sum = 0, total = 0;
#pragma unroll
    for (int dy = -radius; dy <= radius; dy++)
#pragma unroll
        for (int dx = -radius; dx <= radius; dx++) {
            float value = tile[ty + radius + dy][tx + radius + dx];
            float weight = expf(-0.1f * (dx * dx + dy * dy) - sharpness * (value - centre) * (value - centre));
            sum += weight * value, total += weight;
        }
    out[y * width + x] = sum / total;
}

__device__ float dot(float4 a, float4 b, float sum) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

KERNEL __launch_bounds__(256)
block_dct(int width, IN(float4) basis, IN(float) steps, IN(u8) image, OUT(short) out, int count) {
    __shared__ __align__(16) float pixels[8][32], rows[8][32];
    u32 tx = threadIdx.x, ty = threadIdx.y, at = GLOBAL(y) * width + GLOBAL(x);
    pixels[ty][tx] = image[at] - 128.f;
    __syncthreads();
    const float4* own = (const float4*)&pixels[ty][tx / 8 * 8];
    rows[ty][tx] = dot(basis[tx % 8 * 2 + 1], own[1], dot(basis[tx % 8 * 2], own[0], 0));
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (int k = 0; k < 8; k += 4)
        sum = dot(basis[2 * ty + k / 4], make_float4(rows[k][tx], rows[k + 1][tx], rows[k + 2][tx], rows[k + 3][tx]), sum);
    out[at] = (short)roundf(sum / steps[8 * ty + tx % 8]);
}

// The table has a slot for each query.
KERNEL hash_lookup(IN(uint4) keys, IN(u32) values, IN(uint4) queries, OUT(u32) found, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    uint4 query = queries[i];
    u32 words[4] = {query.x, query.y, query.z, query.w}, hash = 0, value = ~0u;
#pragma unroll
    for (int k = 0; k < 4; k++) hash = (__funnelshift_l(hash, hash, 5) ^ words[k]) * 0x9e3779b1;
    for (u32 slot = hash >> 4 & count - 1;; slot = slot + 1 & count - 1) {
        uint4 key = keys[slot];
        if (key.x == query.x && key.y == query.y && key.z == query.z && key.w == query.w) {
            value = values[slot];
            break;
        }
        if (!(key.x | key.y | key.z | key.w)) break;
    }
    found[i] = value;
}

__device__ float normal_cdf(float d) {
    float k = 1 / (1 + 0.2316419f * fabsf(d));
    float sum = k * (0.31938153f + k * (-0.35656378f + k * (1.7814779f + k * (-1.821256f + k * 1.3302744f))));
    float tail = 0.3989423f * expf(-0.5f * d * d) * sum;
    return d > 0 ? 1 - tail : tail;
}

KERNEL black_scholes(float rate, IN(float4) options, OUT(float2) prices, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    float4 option = options[i];
    float spread = option.w * sqrtf(option.z), discounted = option.y * expf(-rate * option.z);
    float d1 = (logf(option.x / option.y) + (rate + 0.5f * option.w * option.w) * option.z) / spread;
    float call = option.x * normal_cdf(d1) - discounted * normal_cdf(d1 - spread);
    prices[i] = make_float2(call, call - option.x + discounted);
}

__device__ float uniform(u64& state) {
    state ^= state << 13, state ^= state >> 7, state ^= state << 17;
    return ((u32)(state >> 40) + 0.5f) / 16777216.f;
}

KERNEL asian_option(int steps, float drift, float volatility, float strike, OUT(float) payoffs, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    u64 state = (i + 1) * 0x9e3779b97f4a7c15ull;
    float price = 100, sum = 0;
    for (int step = 0; step < steps; step++) {
        float length = sqrtf(-2 * logf(uniform(state))), sine, cosine;
        sincosf(6.2831853f * uniform(state), &sine, &cosine);
        sum += price *= expf(drift + volatility * (length * cosine));
        sum += price *= expf(drift + volatility * (length * sine));
    }
    payoffs[i] = fmaxf(sum / (2 * steps) - strike, 0);
}
