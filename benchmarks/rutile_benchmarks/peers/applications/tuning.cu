// The twins of `kernels/applications/tuning.rs`.
#include "common.cuh"

KERNEL lattice_boltzmann(int nx, int ny, float omega, IN(float) old, OUT(float) next, int count) {
    const int dx[9] = {0, 1, 0, -1, 0, 1, -1, -1, 1}, dy[9] = {0, 0, 1, 0, -1, 1, 1, -1, -1};
    int x = GLOBAL(x), y = GLOBAL(y), plane = nx * ny;
    if (x >= nx || y >= ny) return;
    int xs[3] = {x + 1 == nx ? 0 : x + 1, x, x == 0 ? nx - 1 : x - 1};
    int ys[3] = {y + 1 == ny ? 0 : y + 1, y, y == 0 ? ny - 1 : y - 1};
    float f[9], density = 0, u = 0, v = 0;
#pragma unroll
    for (int q = 0; q < 9; q++) {
        f[q] = old[q * plane + ys[dy[q] + 1] * nx + xs[dx[q] + 1]];
        density += f[q], u += dx[q] * f[q], v += dy[q] * f[q];
    }
    u /= density, v /= density;
#pragma unroll
    for (int q = 0; q < 9; q++) {
        float along = 3 * (dx[q] * u + dy[q] * v), weight = q == 0 ? 4.f / 9 : q < 5 ? 1.f / 9 : 1.f / 36;
        float equilibrium = weight * density * (1 + along + 0.5f * along * along - 1.5f * (u * u + v * v));
        next[q * plane + y * nx + x] = f[q] + omega * (equilibrium - f[q]);
    }
}

__device__ float mix(float a, float b, float t) { return a + t * (b - a); }

__device__ float trilinear(IN(float) field, int n, float x, float y, float z) {
    float most = n - 1.001f;
    x = fminf(fmaxf(x, 0), most), y = fminf(fmaxf(y, 0), most), z = fminf(fmaxf(z, 0), most);
    int i = x, j = y, k = z;
    const float *p = field + (k * n + j) * n + i, *q = p + n * n;
    x -= i, y -= j, z -= k;
    return mix(mix(mix(p[0], p[1], x), mix(p[n], p[n + 1], x), y),
               mix(mix(q[0], q[1], x), mix(q[n], q[n + 1], x), y), z);
}

KERNEL advect(u32 n, float dt, IN(float4) velocity, IN(float) smoke, OUT(float) out, int count) {
    u32 cell = GLOBAL(x);
    if (cell >= count) return;
    u32 x = cell % n, y = cell / n % n, z = cell / n / n;
    float4 v = velocity[cell];
    out[cell] = trilinear(smoke, n, x - dt * v.x, y - dt * v.y, z - dt * v.z);
}

struct __align__(16) Six { double a[3], b[3]; };

__device__ void cross(const double* a, const double* b, double* out) {
    out[0] = a[1] * b[2] - a[2] * b[1], out[1] = a[2] * b[0] - a[0] * b[2], out[2] = a[0] * b[1] - a[1] * b[0];
}

KERNEL boris_push(float step, IN(u32) cells, IN(Six) fields, OUT(Six) particles, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    Six p = particles[i], field = fields[cells[i]];
    double half = 0.5 * step, t[3], before[3], first[3], turn[3], square = 0;
#pragma unroll
    for (int k = 0; k < 3; k++) t[k] = half * field.b[k], square += t[k] * t[k], before[k] = p.b[k] + half * field.a[k];
    cross(before, t, first);
#pragma unroll
    for (int k = 0; k < 3; k++) first[k] += before[k];
    cross(first, t, turn);
    double scale = 2 / (1 + square);
#pragma unroll
    for (int k = 0; k < 3; k++) p.b[k] = before[k] + scale * turn[k] + half * field.a[k], p.a[k] += 2 * half * p.b[k];
    particles[i] = p;
}

KERNEL csr_product(IN(int) starts, IN(int) columns, IN(double) values, IN(double) x, OUT(double) y, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    double sum = 0;
#pragma unroll 4
    for (int k = starts[i], end = starts[i + 1]; k < end; k++) sum += values[k] * x[columns[k]];
    y[i] = sum;
}

KERNEL sampled_product(IN(int2) places, IN(float4) a, IN(float4) b, OUT(float) out, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    int2 place = places[i];
    float sum = 0;
#pragma unroll
    for (int k = 0; k < 8; k++) {
        float4 p = a[8 * place.x + k], q = b[8 * place.y + k];
        sum += p.x * q.x, sum += p.y * q.y, sum += p.z * q.z, sum += p.w * q.w;
    }
    out[i] = sum;
}

KERNEL count_triangles(IN(int) starts, IN(int) sources, IN(int) targets, OUT(u32) counts, int count) {
    int edge = GLOBAL(x);
    if (edge >= count) return;
    int a = sources[edge], b = targets[edge], found = 0;
    for (int i = starts[a], j = starts[b], m = starts[a + 1], n = starts[b + 1]; i < m && j < n;) {
        int x = targets[i], y = targets[j];
        found += x == y, i += x <= y, j += y <= x;
    }
    counts[edge] = found;
}

// Here `count` is the number of spheres.
KERNEL trace_spheres(int width, int height, IN(float4) spheres, OUT(float) image, int count) {
    int x = GLOBAL(x), y = GLOBAL(y), hit = -1;
    if (x >= width || y >= height) return;
    float u = (float)x / width - 0.5f, v = (float)y / height - 0.5f, w = 1 / sqrtf(u * u + v * v + 1), nearest = 1e30f;
    u *= w, v *= w;
#pragma unroll 4
    for (int k = 0; k < count; k++) {
        float4 s = spheres[k];
        float along = s.x * u + s.y * v + s.z * w;
        float square = along * along - (s.x * s.x + s.y * s.y + s.z * s.z) + s.w * s.w;
        if (square > 0) {
            float distance = along - sqrtf(square);
            if (distance > 0 && distance < nearest) nearest = distance, hit = k;
        }
    }
    image[y * width + x] = hit < 0 ? 0 : fmaxf((spheres[hit].z - nearest * w) / spheres[hit].w, 0);
}

KERNEL march_volume(int side, int n, IN(float) volume, OUT(float) image, int count) {
    int x = GLOBAL(x), y = GLOBAL(y);
    if (x >= side || y >= side) return;
    float scale = (float)n / side, light = 0, clear = 1;
    for (int step = 0; step < n; step++) {
        float depth = step, density = trilinear(volume, n, x * scale + 0.1f * depth, y * scale - 0.05f * depth, depth);
        light += clear * density * depth;
        clear *= 1 - density;
        if (clear < 0.01f) break;
    }
    image[y * side + x] = light;
}

KERNEL median_filter(int width, int height, IN(u8) image, OUT(u8) out, int count) {
    int x = GLOBAL(x), y = GLOBAL(y), window[9];
    if (x >= width || y >= height) return;
#pragma unroll
    for (int k = 0; k < 9; k++)
        window[k] = image[min(max(y + k / 3 - 1, 0), height - 1) * width + min(max(x + k % 3 - 1, 0), width - 1)];
#pragma unroll
    for (int i = 0; i < 5; i++)
#pragma unroll
        for (int j = i + 1; j < 9; j++) {
            int least = min(window[i], window[j]);
            window[j] = max(window[i], window[j]), window[i] = least;
        }
    out[y * width + x] = window[4];
}

__device__ u32 rotate(u32 x, int bits) { return __funnelshift_r(x, x, bits); }
__device__ u32 swapped(u32 x) { return __byte_perm(x, 0, 0x0123); }

KERNEL sha256(IN(uint4) first, IN(uint4) constants, IN(uint4) messages, OUT(uint4) digests, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    u32 w[64];
#pragma unroll
    for (int k = 0; k < 4; k++) {
        uint4 m = messages[4 * i + k];
        w[4 * k] = swapped(m.x), w[4 * k + 1] = swapped(m.y), w[4 * k + 2] = swapped(m.z), w[4 * k + 3] = swapped(m.w);
    }
    uint4 p = first[0], q = first[1];
    u32 a = p.x, b = p.y, c = p.z, d = p.w, e = q.x, f = q.y, g = q.z, h = q.w;
#pragma unroll
    for (int t = 0; t < 64; t++) {
        if (t >= 16)
            w[t] = w[t - 16] + (rotate(w[t - 15], 7) ^ rotate(w[t - 15], 18) ^ w[t - 15] >> 3) + w[t - 7] +
                   (rotate(w[t - 2], 17) ^ rotate(w[t - 2], 19) ^ w[t - 2] >> 10);
        uint4 four = constants[t / 4];
        u32 k = t % 4 == 0 ? four.x : t % 4 == 1 ? four.y : t % 4 == 2 ? four.z : four.w;
        u32 t1 = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + (e & f ^ ~e & g) + k + w[t];
        u32 t2 = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + (a & b ^ a & c ^ b & c);
        h = g, g = f, f = e, e = d + t1, d = c, c = b, b = a, a = t1 + t2;
    }
    digests[2 * i] = make_uint4(a + p.x, b + p.y, c + p.z, d + p.w);
    digests[2 * i + 1] = make_uint4(e + q.x, f + q.y, g + q.z, h + q.w);
}

KERNEL min_hash(IN(int) starts, IN(u8) text, OUT(uint4) signatures, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    u32 least[8] = {~0u, ~0u, ~0u, ~0u, ~0u, ~0u, ~0u, ~0u};
#pragma unroll 4
    for (int at = starts[i], end = starts[i + 1] - 3; at < end; at++) {
        u32 hash = 0x811c9dc5;
#pragma unroll
        for (int k = 0; k < 4; k++) hash = (hash ^ text[at + k]) * 16777619;
#pragma unroll
        for (int k = 0; k < 8; k++) least[k] = min(least[k], rotate(hash * (0x9e3779b1 + 2 * k), 19));
    }
    signatures[2 * i] = make_uint4(least[0], least[1], least[2], least[3]);
    signatures[2 * i + 1] = make_uint4(least[4], least[5], least[6], least[7]);
}

KERNEL __launch_bounds__(256) binomial_tree(float rate, IN(float4) options, OUT(float) prices, int count) {
    const int steps = 255;
    __shared__ float values[steps + 1];
    int node = threadIdx.x;
    float4 option = options[blockIdx.x];
    float dt = option.z / steps, jump = option.w * sqrtf(dt), up = expf(jump), discount = expf(-rate * dt);
    float chance = (1 / discount - 1 / up) / (up - 1 / up);
    float price = option.x * expf(jump * (2.f * node - steps)), value = fmaxf(option.y - price, 0);
    for (int step = steps - 1; step >= 0; step--) {
        values[node] = value;
        __syncthreads();
        if (node <= step) {
            price *= up;
            value = fmaxf(discount * (chance * values[node + 1] + (1 - chance) * value), option.y - price);
        }
        __syncthreads();
    }
    if (node == 0) prices[blockIdx.x] = value;
}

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
