// The twins of `kernels/applications/held_out.rs`.

#include <cstdint>

#define KERNEL extern "C" __global__ void
#define INLINE static __device__ __forceinline__

KERNEL wait(int cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}

KERNEL __launch_bounds__(512) spectral_laplacian(const double* __restrict__ derivative,
                                                 const double2* __restrict__ metrics, const double* __restrict__ u,
                                                 double* __restrict__ w, int) {
    __shared__ __align__(16) double d[8][8], nodes[8][8][8], fluxes[3][8][8][8];
    const int i = threadIdx.x, j = threadIdx.y, k = threadIdx.z;
    const int node = blockIdx.x * 512 + (k * 8 + j) * 8 + i;
    if (k == 0) d[j][i] = derivative[j * 8 + i];
    nodes[k][j][i] = u[node];
    __syncthreads();
    double r = 0, s = 0, t = 0;
#pragma unroll
    for (int l = 0; l < 8; l++) {
        r += d[i][l] * nodes[k][j][l];
        s += d[j][l] * nodes[k][l][i];
        t += d[k][l] * nodes[l][j][i];
    }
    const double2 a = metrics[3 * node], b = metrics[3 * node + 1], c = metrics[3 * node + 2];
    fluxes[0][k][j][i] = a.x * r + a.y * s + b.x * t;
    fluxes[1][k][j][i] = a.y * r + b.y * s + c.x * t;
    fluxes[2][k][j][i] = b.x * r + c.x * s + c.y * t;
    __syncthreads();
    double sum = 0;
#pragma unroll
    for (int l = 0; l < 8; l++)
        sum += d[l][i] * fluxes[0][k][j][l] + d[l][j] * fluxes[1][k][l][i] + d[l][k] * fluxes[2][l][j][i];
    w[node] = sum;
}

KERNEL separate_phases(float mobility, float tension, const float* __restrict__ old, float* __restrict__ next, int rows,
                       int cols, int) {
    const int row = blockIdx.y * blockDim.y + threadIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows || col >= cols) return;
    auto phase = [&](int dy, int dx) {
        return old[min(max(row + dy, 0), rows - 1) * cols + min(max(col + dx, 0), cols - 1)];
    };
    auto potential = [&](int dy, int dx) {
        const float c = phase(dy, dx);
        const float laplacian = phase(dy - 1, dx) + phase(dy + 1, dx) + phase(dy, dx - 1) + phase(dy, dx + 1) - 4 * c;
        return c * c * c - c - tension * laplacian;
    };
    const float around = potential(-1, 0) + potential(1, 0) + potential(0, -1) + potential(0, 1);
    next[row * cols + col] = phase(0, 0) + mobility * (around - 4 * potential(0, 0));
}

INLINE float3 operator+(float3 a, float3 b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
INLINE float3 operator-(float3 a, float3 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
INLINE float3 operator*(float3 a, float f) { return {a.x * f, a.y * f, a.z * f}; }
INLINE float dot(float3 a, float3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
INLINE float3 cross(float3 a, float3 b) {
    return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

// Corrects one bond, and says whether it needed that.
INLINE bool shake(float3& a, float3& b, float3 old_bond, float inverse_a, float inverse_b, float square,
                  float tolerance) {
    const float3 bond = a - b;
    const float error = square - dot(bond, bond);
    if (!(fabsf(error) > tolerance * square)) return false;
    const float force = error / (2 * (inverse_a + inverse_b) * dot(bond, old_bond));
    a = a + old_bond * (force * inverse_a);
    b = b - old_bond * (force * inverse_b);
    return true;
}

KERNEL shake_waters(float tolerance, const float3* __restrict__ old, const float3* __restrict__ moved,
                    float3* __restrict__ next, int molecules) {
    const int molecule = blockIdx.x * blockDim.x + threadIdx.x;
    if (molecule >= molecules) return;
    old += 3 * molecule, moved += 3 * molecule, next += 3 * molecule;
    const float3 oa = old[0] - old[1], ob = old[0] - old[2], ab = old[1] - old[2];
    float3 o = moved[0], a = moved[1], b = moved[2];
    for (int round = 0; round < 50; round++) {
        bool has_moved = shake(o, a, oa, 0.0625f, 1, 1, tolerance);
        has_moved |= shake(o, b, ob, 0.0625f, 1, 1, tolerance);
        has_moved |= shake(a, b, ab, 1, 1, 2.5f, tolerance);
        if (!has_moved) break;
    }
    next[0] = o, next[1] = a, next[2] = b;
}

KERNEL jacobi_sliced(const int* __restrict__ starts, const int* __restrict__ columns, const double* __restrict__ values,
                     const double* __restrict__ b, const double* __restrict__ x, double* __restrict__ next, int rows) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows) return;
    const int end = starts[(row >> 5) + 1];
    double diagonal = 0, sum = 0;
#pragma unroll 4
    for (int entry = starts[row >> 5] + (row & 31); entry < end; entry += 32) {
        const int column = columns[entry];
        const double value = values[entry];
        if (column == row) diagonal += value;
        else sum += value * x[column];
    }
    next[row] = (b[row] - sum) / diagonal;
}

KERNEL elastic_forces(float lambda, float mu, const int4* __restrict__ tetrahedra, const float3* __restrict__ points,
                      const float3* __restrict__ displacements, float* __restrict__ forces, int elements) {
    const int element = blockIdx.x * blockDim.x + threadIdx.x;
    if (element >= elements) return;
    const int4 four = tetrahedra[element];
    const int corners[4] = {four.x, four.y, four.z, four.w};
    const float3 origin = points[four.x];
    const float3 a = points[four.y] - origin, b = points[four.z] - origin, c = points[four.w] - origin;
    const float determinant = dot(a, cross(b, c)), inverse = 1 / determinant;
    const float3 ga = cross(b, c) * inverse, gb = cross(c, a) * inverse, gc = cross(a, b) * inverse;
    const float3 go = (ga + gb + gc) * -1;
    const float gradients[4][3] = {{go.x, go.y, go.z}, {ga.x, ga.y, ga.z}, {gb.x, gb.y, gb.z}, {gc.x, gc.y, gc.z}};
    float strain[3][3] = {};
#pragma unroll
    for (int k = 0; k < 4; k++) {
        const float3 u = displacements[corners[k]];
#pragma unroll
        for (int j = 0; j < 3; j++) {
            strain[0][j] += u.x * gradients[k][j];
            strain[1][j] += u.y * gradients[k][j];
            strain[2][j] += u.z * gradients[k][j];
        }
    }
    const float pressure = lambda * (strain[0][0] + strain[1][1] + strain[2][2]), volume = fabsf(determinant) / 6;
#pragma unroll
    for (int k = 0; k < 4; k++) {
#pragma unroll
        for (int i = 0; i < 3; i++) {
            float force = pressure * gradients[k][i];
#pragma unroll
            for (int j = 0; j < 3; j++) force += mu * (strain[i][j] + strain[j][i]) * gradients[k][j];
            atomicAdd(forces + 3 * corners[k] + i, volume * force);
        }
    }
}

KERNEL refine_cores(const int* __restrict__ starts, const int* __restrict__ targets, const unsigned* __restrict__ cores,
                    unsigned* __restrict__ refined, int vertices) {
    const int vertex = blockIdx.x * blockDim.x + threadIdx.x;
    if (vertex >= vertices) return;
    unsigned core = min(cores[vertex], 31u), counts[32] = {};
    const int end = starts[vertex + 1];
#pragma unroll 4
    for (int edge = starts[vertex]; edge < end; edge++) counts[min(cores[targets[edge]], core)]++;
    for (unsigned at_least = counts[core]; at_least < core;) at_least += counts[--core];
    refined[vertex] = core;
}

KERNEL trace_lenses(float film, const float4* __restrict__ surfaces, const float2* __restrict__ rays,
                    float2* __restrict__ spots, int surface_count, int ray_count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= ray_count) return;
    const float2 p = rays[3 * i], q = rays[3 * i + 1], r = rays[3 * i + 2];
    float3 origin = {p.x, p.y, q.x}, direction = {q.y, r.x, r.y};
    int passed = 0;
#pragma unroll 2
    for (; passed < surface_count; passed++) {
        const auto [vertex, c, aperture, ratio] = surfaces[passed];
        const float3 from = {origin.x, origin.y, origin.z - vertex};
        const float f = c * dot(from, from) - 2 * from.z, g = direction.z - c * dot(from, direction);
        const float square = g * g - c * f;
        if (square < 0) break;
        const float cosine = sqrtf(square), bent = 1 - ratio * ratio * (1 - square);
        const float3 hit = from + direction * (f / (g + cosine));
        if (hit.x * hit.x + hit.y * hit.y > aperture * aperture || bent < 0) break;
        origin = {hit.x, hit.y, hit.z + vertex};
        direction = direction * ratio + float3{-c * hit.x, -c * hit.y, 1 - c * hit.z} * (sqrtf(bent) - ratio * cosine);
    }
    float3 spot = {};
    if (passed == surface_count) spot = origin + direction * ((film - origin.z) / direction.z);
    spots[i] = {spot.x, spot.y};
}

KERNEL back_project(int n, int bins, float source, const float2* __restrict__ views, const float* __restrict__ readings,
                    float* __restrict__ image, int view_count, int) {
    const int row = blockIdx.y * blockDim.y + threadIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= n || col >= n) return;
    const float x = col - 0.5f * n, y = row - 0.5f * n, middle = 0.5f * bins, last = bins - 1;
    float sum = 0;
#pragma unroll 4
    for (int view = 0; view < view_count; view++) {
        const auto [cosine, sine] = views[view];
        const float zoom = source / (source + x * sine - y * cosine), at = (x * cosine + y * sine) * zoom + middle;
        if (at >= 0 && at < last) {
            const int bin = at;
            const float* pair = readings + (view * bins + bin);
            sum += zoom * zoom * (pair[0] + (at - bin) * (pair[1] - pair[0]));
        }
    }
    image[row * n + col] = sum;
}

KERNEL demosaic(int width, int height, const uint16_t* __restrict__ raw, ushort4* __restrict__ rgba, int) {
    const int y = blockIdx.y * blockDim.y + threadIdx.y, x = blockIdx.x * blockDim.x + threadIdx.x;
    if (x < 2 || y < 2 || x + 2 >= width || y + 2 >= height) return;
    const uint16_t* here = raw + (y * width + x);
    auto at = [&](int dy, int dx) -> int { return (here + dy * width)[dx]; };
    const int centre = at(0, 0), across = at(0, -1) + at(0, 1), down = at(-1, 0) + at(1, 0);
    const int far_across = at(0, -2) + at(0, 2), far_down = at(-2, 0) + at(2, 0);
    const int corners = at(-1, -1) + at(-1, 1) + at(1, -1) + at(1, 1);
    const int green = 8 * centre + 4 * (across + down) - 2 * (far_across + far_down);
    const int opposite = 12 * centre + 4 * corners - 3 * (far_across + far_down);
    const int of_row = 10 * centre + 8 * across - 2 * (corners + far_across) + far_down;
    const int of_column = 10 * centre + 8 * down - 2 * (corners + far_down) + far_across;
    const bool is_green = (x ^ y) & 1, is_blue_row = y & 1;
    const int same = is_green ? of_row : 16 * centre, other = is_green ? of_column : opposite;
    auto limit = [](int value) -> uint16_t { return min(max(value >> 4, 0), 4095); };
    rgba[y * width + x] = {limit(is_blue_row ? other : same), limit(is_green ? 16 * centre : green),
                           limit(is_blue_row ? same : other), 4095};
}

INLINE unsigned to_565(const int (&c)[3]) { return (c[0] >> 3) << 11 | (c[1] >> 2) << 5 | c[2] >> 3; }

KERNEL compress_texture(int across, int down, const uint4* __restrict__ rgba, uint2* __restrict__ blocks, int) {
    const int by = blockIdx.y * blockDim.y + threadIdx.y, bx = blockIdx.x * blockDim.x + threadIdx.x;
    if (by >= down || bx >= across) return;
    unsigned pixels[16];
#pragma unroll
    for (int y = 0; y < 4; y++) {
        const uint4 line = rgba[(by * 4 + y) * across + bx];
        pixels[4 * y] = line.x, pixels[4 * y + 1] = line.y, pixels[4 * y + 2] = line.z, pixels[4 * y + 3] = line.w;
    }
    auto channel = [&](int k, int c) -> int { return pixels[k] >> 8 * c & 255; };
    int low[3] = {255, 255, 255}, high[3] = {}, length = 0;
#pragma unroll
    for (int c = 0; c < 3; c++) {
#pragma unroll
        for (int k = 0; k < 16; k++) low[c] = min(low[c], channel(k, c)), high[c] = max(high[c], channel(k, c));
        length += (high[c] - low[c]) * (high[c] - low[c]);
    }
    unsigned codes = 0;
#pragma unroll
    for (int k = 0; k < 16; k++) {
        int along = 0;
#pragma unroll
        for (int c = 0; c < 3; c++) along += 6 * (channel(k, c) - low[c]) * (high[c] - low[c]);
        codes |= (along >= 5 * length ? 0u : along >= 3 * length ? 2u : along >= length ? 3u : 1u) << 2 * k;
    }
    blocks[by * across + bx] = {to_565(high) | to_565(low) << 16, codes};
}

__constant__ uint64_t ROUND_CONSTANTS[24] = {
    0x0000000000000001, 0x0000000000008082, 0x800000000000808a, 0x8000000080008000, 0x000000000000808b,
    0x0000000080000001, 0x8000000080008081, 0x8000000000008009, 0x000000000000008a, 0x0000000000000088,
    0x0000000080008009, 0x000000008000000a, 0x000000008000808b, 0x800000000000008b, 0x8000000000008089,
    0x8000000000008003, 0x8000000000008002, 0x8000000000000080, 0x000000000000800a, 0x800000008000000a,
    0x8000000080008081, 0x8000000000008080, 0x0000000080000001, 0x8000000080008008,
};

INLINE uint64_t rotate_left(uint64_t value, int by) {
    const unsigned low = by < 32 ? value : value >> 32, high = by < 32 ? value >> 32 : value;
    return (uint64_t)__funnelshift_l(low, high, by) << 32 | __funnelshift_l(high, low, by);
}

KERNEL merkle_level(const ulonglong2* __restrict__ children, ulonglong2* __restrict__ parents, int count) {
    constexpr int ROTATIONS[25] = {0,  1,  62, 28, 27, 36, 44, 6,  55, 20, 3,  10, 43,
                                   25, 39, 41, 45, 15, 21, 8,  18, 2,  61, 56, 14};
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    uint64_t a[25] = {};
#pragma unroll
    for (int k = 0; k < 4; k++) {
        const ulonglong2 two = children[4 * i + k];
        a[2 * k] = two.x, a[2 * k + 1] = two.y;
    }
    a[8] = 6, a[16] = 1ull << 63;
#pragma unroll 2
    for (int round = 0; round < 24; round++) {
        uint64_t parities[5], b[25];
#pragma unroll
        for (int x = 0; x < 5; x++) parities[x] = a[x] ^ a[x + 5] ^ a[x + 10] ^ a[x + 15] ^ a[x + 20];
#pragma unroll
        for (int x = 0; x < 5; x++) {
            const uint64_t d = parities[(x + 4) % 5] ^ rotate_left(parities[(x + 1) % 5], 1);
#pragma unroll
            for (int y = 0; y < 5; y++)
                b[y + 5 * ((2 * x + 3 * y) % 5)] = rotate_left(a[x + 5 * y] ^ d, ROTATIONS[x + 5 * y]);
        }
#pragma unroll
        for (int y = 0; y < 25; y += 5) {
#pragma unroll
            for (int x = 0; x < 5; x++) a[x + y] = b[x + y] ^ (~b[(x + 1) % 5 + y] & b[(x + 2) % 5 + y]);
        }
        a[0] ^= ROUND_CONSTANTS[round];
    }
    parents[2 * i] = {a[0], a[1]}, parents[2 * i + 1] = {a[2], a[3]};
}

// A `float2` is a complex number here.
INLINE float square_norm(float2 a) { return a.x * a.x + a.y * a.y; }
INLINE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
INLINE float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }
INLINE float2 operator*(float2 a, float f) { return {a.x * f, a.y * f}; }
INLINE float2 operator*(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }
INLINE float2 operator/(float2 a, float2 b) { return a * float2{b.x, -b.y} * (1 / square_norm(b)); }
INLINE float2 complex_log(float2 a) { return {0.5f * logf(square_norm(a)), atan2f(a.y, a.x)}; }

INLINE float2 complex_exp(float2 a) {
    float2 turn;
    sincosf(a.y, &turn.y, &turn.x);
    return turn * expf(a.x);
}

INLINE float2 complex_sqrt(float2 a) {
    const float real = sqrtf(0.5f * (sqrtf(square_norm(a)) + a.x));
    return {real, 0.5f * a.y / real};
}

KERNEL heston_calls(float variance, float reversion, float mean, float volatility, float correlation,
                    const float2* __restrict__ nodes, const float* __restrict__ strikes,
                    const float* __restrict__ expiries, float* __restrict__ prices, int node_count, int count) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    const float strike = strikes[i], expiry = expiries[i], square = volatility * volatility, moneyness = -logf(strike);
    const float drift_weight = reversion * mean / square, spread_weight = variance / square;
    const float2 one = {1, 0};
    float integral = 0;
    for (int node = 0; node < node_count; node++) {
        const auto [u, weight] = nodes[node];
        const float damping = u * u + 0.25f;
        const float2 b = {reversion - 0.5f * correlation * volatility, -correlation * volatility * u};
        const float2 d = complex_sqrt(b * b + float2{square * damping, 0});
        const float2 g = (b - d) / (b + d), decay = complex_exp(d * -expiry);
        const float2 drift = (b - d) * expiry - complex_log((one - g * decay) / (one - g)) * 2;
        const float2 spread = (b - d) * (one - decay) / (one - g * decay);
        const float2 exponent = drift * drift_weight + spread * spread_weight;
        integral += weight * (cosf(exponent.y + u * moneyness) * expf(exponent.x)) / damping;
    }
    prices[i] = 1 - sqrtf(strike) * integral * 0.318309886f;
}
