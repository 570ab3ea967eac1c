// The twins of `kernels/applications/stencils_and_walks.rs`.
#include "common.cuh"

__device__ inline float4 plus(float4 a, float scale, float4 b) {
    return make_float4(a.x + scale * b.x, a.y + scale * b.y, a.z + scale * b.z, a.w);
}

__device__ inline float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }

__device__ inline float4 unit(float4 a) {
    float scale = 1.0f / sqrtf(dot(a, a));
    return make_float4(a.x * scale, a.y * scale, a.z * scale, a.w);
}

__device__ inline float weight(float ideal, float curve, float slope) {
    float roughness = 1e-6f + 13.0f / 12.0f * curve * curve + 0.25f * slope * slope;
    return ideal / (roughness * roughness);
}

__device__ inline float weno5(float a, float b, float c, float d, float e) {
    float w0 = weight(0.1f, a - 2 * b + c, a - 4 * b + 3 * c);
    float w1 = weight(0.6f, b - 2 * c + d, b - d);
    float w2 = weight(0.3f, c - 2 * d + e, 3 * c - 4 * d + e);
    float sum = w0 * (2 * a - 7 * b + 11 * c) + w1 * (5 * c - b + 2 * d) + w2 * (2 * c + 5 * d - e);
    return sum / (6 * (w0 + w1 + w2));
}

KERNEL weno_burgers(int nx, int ny, float courant, IN(float) u, OUT(float) next, int count) {
    int x = GLOBAL(x), y = GLOBAL(y);
    if (x >= nx || y >= ny) return;
    float f[6];
#pragma unroll
    for (int k = 0; k < 6; k++) {
        float speed = u[y * nx + (u32)(x + nx + k - 3) % (u32)nx];
        f[k] = 0.5f * speed * speed;
    }
    float left = weno5(f[0], f[1], f[2], f[3], f[4]), right = weno5(f[1], f[2], f[3], f[4], f[5]);
    next[y * nx + x] = u[y * nx + x] - courant * (right - left);
}

KERNEL eddy_viscosity(int n, float factor, IN(float) u, IN(float) v, IN(float) w, OUT(float) viscosity, int count) {
    int x = GLOBAL(x), y = GLOBAL(y), z = GLOBAL(z);
    if (x < 1 || y < 1 || z < 1 || x >= n - 1 || y >= n - 1 || z >= n - 1) return;
    int at = (z * n + y) * n + x, steps[3] = {1, n, n * n};
    float g[3][3], sum = 0;
#pragma unroll
    for (int j = 0; j < 3; j++) {
        g[0][j] = 0.5f * (u[at + steps[j]] - u[at - steps[j]]);
        g[1][j] = 0.5f * (v[at + steps[j]] - v[at - steps[j]]);
        g[2][j] = 0.5f * (w[at + steps[j]] - w[at - steps[j]]);
    }
#pragma unroll
    for (int k = 0; k < 9; k++) {
        float strain = 0.5f * (g[k / 3][k % 3] + g[k % 3][k / 3]);
        sum += strain * strain;
    }
    viscosity[at] = factor * sqrtf(2 * sum);
}

KERNEL cloth_step(int n, float stiffness, float dt, IN(float4) before, IN(float4) now, OUT(float4) next, int count) {
    const int dx[12] = {1, -1, 0, 0, 1, -1, 1, -1, 2, -2, 0, 0}, dy[12] = {0, 0, 1, -1, 1, 1, -1, -1, 0, 0, 2, -2};
    int x = GLOBAL(x), y = GLOBAL(y), i = y * n + x;
    if (x >= n || y >= n) return;
    float4 p = now[i], force = make_float4(0, 0, -9.81f, 0);
#pragma unroll
    for (int k = 0; k < 12; k++) {
        int qx = x + dx[k], qy = y + dy[k];
        if (qx >= 0 && qx < n && qy >= 0 && qy < n) {
            float4 d = plus(now[qy * n + qx], -1, p);
            float rest = sqrtf(dx[k] * dx[k] + dy[k] * dy[k]);
            force = plus(force, stiffness * (1 - rest / sqrtf(dot(d, d))), d);
        }
    }
    next[i] = plus(plus(p, 0.99f, plus(p, -1, before[i])), dt * dt * p.w, force);
}

__device__ inline float nearest_image(float d) { return fminf(fabsf(d), 1 - fabsf(d)); }

KERNEL __launch_bounds__(256)
    pair_histogram(IN(float4) atoms, IN(float4) probes, OUT(u32) histogram, int probe_count, int count) {
    __shared__ float4 tile[256];
    __shared__ u32 bins[256];
    int t = threadIdx.x, i = GLOBAL(x);
    float4 p = atoms[min(i, count - 1)];
    bins[t] = 0;
    for (int start = 0; start < probe_count; start += 256) {
        if (start + t < probe_count) tile[t] = probes[start + t];
        __syncthreads();
        if (i < count) {
            int end = min(probe_count - start, 256);
#pragma unroll 4
            for (int j = 0; j < end; j++) {
                float4 d = plus(tile[j], -1, p);
                float x = nearest_image(d.x), y = nearest_image(d.y), z = nearest_image(d.z);
                u32 bin = sqrtf(x * x + y * y + z * z) * 512;
                if (bin < 256) atomicAdd(&bins[bin], 1);
            }
        }
        __syncthreads();
    }
    atomicAdd(&histogram[t], bins[t]);
}

KERNEL add_sparse(IN(u32) a_starts, IN(u32) a_columns, IN(double) a_values, IN(u32) b_starts, IN(u32) b_columns,
                  IN(double) b_values, IN(u32) starts, OUT(u32) columns, OUT(double) values, int count) {
    int row = GLOBAL(x);
    if (row >= count) return;
    int a = a_starts[row], a_end = a_starts[row + 1], b = b_starts[row], b_end = b_starts[row + 1];
    for (int out = starts[row]; a < a_end || b < b_end; out++) {
        u32 a_column = a < a_end ? a_columns[a] : ~0u, b_column = b < b_end ? b_columns[b] : ~0u;
        double sum = 0;
        if (a_column <= b_column) sum += a_values[a++];
        if (b_column <= a_column) sum += b_values[b++];
        columns[out] = min(a_column, b_column);
        values[out] = sum;
    }
}

KERNEL colour_vertices(IN(u32) starts, IN(u32) targets, IN(u32) ranks, IN(int) colours, OUT(int) next, int count) {
    int v = GLOBAL(x);
    if (v >= count) return;
    int colour = colours[v];
    if (colour < 0) {
        u32 rank = ranks[v];
        u64 used = 0;
        bool is_first = true;
        for (int edge = starts[v], end = starts[v + 1]; edge < end; edge++) {
            int u = targets[edge], other = colours[u];
            if (other >= 0) {
                used |= 1ull << other;
            } else if (ranks[u] > rank) {
                is_first = false;
                break;
            }
        }
        if (is_first) colour = __ffsll(~used) - 1;
    }
    next[v] = colour;
}

KERNEL random_walks(int steps, IN(u32) starts, IN(u32) targets, IN(float) cumulative, IN(u32) seeds, OUT(u32) paths,
                    int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    u32 v = seeds[i], state = i * 0x9e3779b9u;
    for (int step = 0; step < steps; step++) {
        state = state * 1664525u + 1013904223u;
        float draw = (state >> 8) * (1.0f / 16777216);
        u32 low = starts[v], high = starts[v + 1] - 1;
        while (low < high) {
            u32 middle = (low + high) / 2;
            if (cumulative[middle] <= draw) low = middle + 1;
            else high = middle;
        }
        paths[step * count + i] = v = targets[low];
    }
}

KERNEL shade_hits(IN(float4) points, IN(float4) normals, IN(u32) materials, IN(float4) albedos, IN(float4) lights,
                  OUT(float4) radiance, int light_count, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    float4 p = points[i], normal = unit(normals[i]), albedo = albedos[materials[i]];
    float4 view = unit(make_float4(-p.x, -p.y, -p.z, 1));
    float nv = fmaxf(dot(normal, view), 1e-4f), a2 = normal.w * normal.w, k = 0.5f * normal.w;
    float diffuse = 0, specular = 0;
#pragma unroll 2
    for (int j = 0; j < light_count; j++) {
        float4 light = lights[j], towards = plus(light, -1, p), l = unit(towards);
        float nl = dot(normal, l);
        if (nl <= 0) continue;
        float4 h = unit(plus(l, 1, view));
        float nh = dot(normal, h), d = nh * nh * (a2 - 1) + 1, m = 1 - dot(h, view), m2 = m * m;
        float fresnel = albedo.w + (1 - albedo.w) * (m2 * m2 * m), irradiance = light.w * nl / dot(towards, towards);
        diffuse += irradiance * (1 - fresnel);
        specular += irradiance * fresnel * a2 / (4 * d * d * (nl * (1 - k) + k) * (nv * (1 - k) + k));
    }
    radiance[i] = plus(make_float4(specular, specular, specular, 1), diffuse, albedo);
}

__device__ inline u8 blend(float p, float q, float r, float s, float fu, float fv) {
    float top = p + fu * (q - p), bottom = r + fu * (s - r);
    return top + fv * (bottom - top) + 0.5f;
}

KERNEL warp_perspective(int width, int height, IN(float) m, IN(uchar4) image, OUT(uchar4) warped, int count) {
    int x = GLOBAL(x), y = GLOBAL(y);
    if (x >= width || y >= height) return;
    float scale = 1.0f / (m[6] * x + m[7] * y + m[8]);
    float u = (m[0] * x + m[1] * y + m[2]) * scale, v = (m[3] * x + m[4] * y + m[5]) * scale;
    uchar4 pixel = make_uchar4(0, 0, 0, 0);
    if (u >= 0 && v >= 0 && u < width - 1 && v < height - 1) {
        int at = (int)v * width + (int)u;
        float fu = u - floorf(u), fv = v - floorf(v);
        uchar4 p = image[at], q = image[at + 1], r = image[at + width], s = image[at + width + 1];
        pixel = make_uchar4(blend(p.x, q.x, r.x, s.x, fu, fv), blend(p.y, q.y, r.y, s.y, fu, fv),
                            blend(p.z, q.z, r.z, s.z, fu, fv), blend(p.w, q.w, r.w, s.w, fu, fv));
    }
    warped[y * width + x] = pixel;
}

KERNEL __launch_bounds__(256) harris_corners(int width, int height, IN(float) image, OUT(float) response, int count) {
    __shared__ float tile[14][38];
    int tx = threadIdx.x, ty = threadIdx.y, left = blockIdx.x * 32, top = blockIdx.y * 8;
#pragma unroll
    for (int round = 0; round < 3; round++) {
        int k = round * 256 + ty * 32 + tx, row = k / 38, col = k % 38;
        int y = min(max(top + row - 3, 0), height - 1), x = min(max(left + col - 3, 0), width - 1);
        if (k < 14 * 38) tile[row][col] = image[y * width + x];
    }
    __syncthreads();
    int x = left + tx, y = top + ty;
    if (x >= width || y >= height) return;
    float xx = 0, xy = 0, yy = 0;
#pragma unroll
    for (int k = 0; k < 25; k++) {
        int row = ty + 1 + k / 5, col = tx + 1 + k % 5;
        float gx = tile[row][col + 1] - tile[row][col - 1], gy = tile[row + 1][col] - tile[row - 1][col];
        xx += gx * gx;
        xy += gx * gy;
        yy += gy * gy;
    }
    response[y * width + x] = xx * yy - xy * xy - 0.04f * (xx + yy) * (xx + yy);
}

__device__ inline u32 rotate_left(u32 word, int bits) { return __funnelshift_l(word, word, bits); }

__device__ inline u32 scramble(u32 word) { return rotate_left(word * 0xcc9e2d51u, 15) * 0x1b873593u; }

KERNEL hash_strings(int seed, IN(u32) starts, IN(u8) text, OUT(u32) hashes, int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    u32 length = starts[i + 1] - starts[i], hash = seed, tail = 0;
    const u8* at = text + starts[i];
#pragma unroll 2
    for (u32 k = 0; k < length / 4; k++, at += 4) {
        hash ^= scramble(at[0] | at[1] << 8 | at[2] << 16 | (u32)at[3] << 24);
        hash = rotate_left(hash, 13) * 5 + 0xe6546b64u;
    }
#pragma unroll
    for (u32 k = 0; k < 3; k++) {
        if (k < length % 4) tail |= at[k] << 8 * k;
    }
    hash ^= scramble(tail) ^ length;
    hash = (hash ^ hash >> 16) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    hashes[i] = hash ^ hash >> 16;
}

KERNEL mortgage_values(IN(double) rates, IN(double) balances, IN(double) coupons, IN(u32) terms, OUT(double) values,
                       int count) {
    int i = GLOBAL(x);
    if (i >= count) return;
    int term = terms[i];
    double balance = balances[i], coupon = coupons[i], discount = 1, value = 0;
    double payment = balance * coupon / (1 - pow(1 + coupon, -(double)term));
    for (int month = 0; month < term; month++) {
        double seasoning = fmin((month + 1) / 30.0, 1.0), rate = rates[month];
        double prepaid = seasoning * (0.02 + 0.01 * atan(1200 * (coupon - rate)));
        balance += balance * coupon - payment;
        discount /= 1 + rate;
        value += discount * (payment + prepaid * balance);
        balance *= 1 - prepaid;
        payment *= 1 - prepaid;
    }
    values[i] = value;
}
