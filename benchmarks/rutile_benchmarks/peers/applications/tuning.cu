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
