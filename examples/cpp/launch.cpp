// Launches the Rust kernels of kernels.rs, on memory and a stream of the CUDA runtime.

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "kernels.h"

static void require(bool holds, const char *problem) {
    if (!holds) {
        std::fprintf(stderr, "%s\n", problem);
        std::exit(1);
    }
}

static void check(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }
static void check(const rutile_status &status) { require(status.code == RUTILE_OK, status.message); }

template <class T> struct DeviceVector {
    T *data;
    size_t size;

    explicit DeviceVector(const std::vector<T> &host) : size(host.size()) {
        check(cudaMalloc(&data, size * sizeof(T)));
        check(cudaMemcpy(data, host.data(), size * sizeof(T), cudaMemcpyHostToDevice));
    }
    DeviceVector(const DeviceVector &) = delete;
    ~DeviceVector() { cudaFree(data); }

    std::vector<T> read() const {
        std::vector<T> host(size);
        check(cudaMemcpy(host.data(), data, size * sizeof(T), cudaMemcpyDeviceToHost));
        return host;
    }
};

template <class T> static std::vector<T> pattern(size_t size, int period) {
    std::vector<T> values(size);
    for (size_t i = 0; i < size; i++) values[i] = T(float(i % period));
    return values;
}

static void axpy(rutile_module *module, cudaStream_t stream) {
    const size_t n = 1000003;
    DeviceVector<float> x(pattern<float>(n, 100)), y(pattern<float>(n, 7));
    check(kernels_axpy(module, rutile_on(stream), 2.0f, x.data, n, y.data, n));
    check(rutile_wait(module));
    const std::vector<float> result = y.read();
    for (size_t i = 0; i < n; i++) require(result[i] == 2 * (i % 100) + i % 7, "axpy is wrong");
    std::puts("axpy is right");

    // What would be a data race does not run.
    const rutile_status refused = kernels_axpy(module, rutile_on(stream), 2.0f, y.data + 1, 100, y.data, 100);
    require(refused.code == RUTILE_LAUNCH_ERROR, "overlapping arrays were accepted");
    std::puts(refused.message);
}

// A panic comes back from the next wait, and the GPU stays usable.
static void gather(rutile_module *module, cudaStream_t stream) {
    DeviceVector<float> table({1, 2, 3}), out({0, 0});
    DeviceVector<uint32_t> keys({2, 5});
    check(kernels_gather(module, rutile_on(stream), table.data, 3, keys.data, 2, out.data, 2));
    const rutile_status panic = rutile_wait(module);
    require(panic.code == RUTILE_PANIC, "the kernel did not panic");
    std::puts(panic.message);
}

static void matmul(rutile_module *module, cudaStream_t stream) {
    const int m = 256, n = 384, k = 320;
    DeviceVector<__half> a(pattern<__half>(m * k, 7)), b(pattern<__half>(k * n, 5));
    DeviceVector<float> c(std::vector<float>(m * n, -1));
    check(kernels_tiles_matmul(module, rutile_on(stream), c.data, rutile_matrix(m, n), a.data, rutile_matrix(m, k),
                               b.data, rutile_matrix(k, n)));
    check(rutile_wait(module));
    const std::vector<float> result = c.read();
    for (int i = 0; i < m * n; i++) {
        int total = 0;
        for (int step = 0; step < k; step++) total += (i / n * k + step) % 7 * ((step * n + i % n) % 5);
        require(result[i] == total, "matmul is wrong");
    }
    std::puts("matmul is right");
}

int main() {
    cudaStream_t stream;
    rutile_module *module;
    check(cudaStreamCreate(&stream));
    check(kernels_load(&module));
    axpy(module, stream);
    gather(module, stream);
    matmul(module, stream);
    check(rutile_unload(module));
}
