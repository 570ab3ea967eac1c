// The kernels of kernels.rs as one writes them in CUDA C++: the same algorithms, 32-bit indices, and no checks.

extern "C" __global__ void vector_add(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) c[i] = a[i] + b[i];
}

extern "C" __global__ void __launch_bounds__(256) block_sums(const float* __restrict__ values, float* __restrict__ sums, int n) {
    __shared__ float parts[256];
    int t = threadIdx.x, i = blockIdx.x * 256 + t;
    parts[t] = i < n ? values[i] : 0.0f;
    __syncthreads();
    for (int half = 128; half > 0; half /= 2) {
        if (t < half) parts[t] += parts[t + half];
        __syncthreads();
    }
    if (t == 0) sums[blockIdx.x] = parts[0];
}

constexpr int TILE = 32;

extern "C" __global__ void __launch_bounds__(1024)
sgemm(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c, int n) {
    __shared__ float A[TILE][TILE], B[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, col = blockIdx.x * TILE + x;
    float total = 0.0f;
    for (int tile = 0; tile < n / TILE; tile++) {
        A[y][x] = a[row * n + tile * TILE + x];
        B[y][x] = b[(tile * TILE + y) * n + col];
        __syncthreads();
        for (int k = 0; k < TILE; k++) total += A[y][k] * B[k][x];
        __syncthreads();
    }
    if (row < n && col < n) c[row * n + col] = total;
}

extern "C" __global__ void nbody(const float4* __restrict__ bodies, float3* __restrict__ accelerations, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) {
        float4 own = bodies[i];
        float3 total = {0.0f, 0.0f, 0.0f};
        for (int j = 0; j < n; j++) {
            float4 other = bodies[j];
            float dx = other.x - own.x, dy = other.y - own.y, dz = other.z - own.z;
            float inverse = 1.0f / sqrtf(dx * dx + dy * dy + dz * dz + 1e-4f);
            float pull = other.w * inverse * inverse * inverse;
            total = {total.x + dx * pull, total.y + dy * pull, total.z + dz * pull};
        }
        accelerations[i] = total;
    }
}
