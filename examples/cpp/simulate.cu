// A CUDA C++ kernel whose two helpers have moved to Rust, in physics.rs.
// An argument gives the particles a material that does not exist, which makes the Rust code panic.

#include <cstdio>

#include "physics.h"

constexpr int COUNT = 1000, STEPS = 64;
constexpr float SECONDS = 1.0f / 16;

__device__ const float ELASTICITY[2] = {0.5f, 0.25f};

__global__ void simulate(physics_Particle *particles, int *bounces) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    for (int step = 0; step < STEPS && i < COUNT; step++) {
        particles[i] = fall(particles[i], SECONDS);
        bounces[i] += bounce(&particles[i], ELASTICITY, 2);
    }
}

// What the helpers did when they were C++.
static int simulate_on_host(physics_Particle &particle) {
    int bounces = 0;
    for (int step = 0; step < STEPS; step++) {
        particle.speed -= 9.75f * SECONDS;
        particle.height += particle.speed * SECONDS;
        if (particle.height < 0) {
            particle.height = 0;
            particle.speed *= particle.material ? -0.25f : -0.5f;
            bounces++;
        }
    }
    return bounces;
}

int main(int arguments, char **) {
    static physics_Particle start[COUNT], end[COUNT];
    static int bounces[COUNT];
    for (int i = 0; i < COUNT; i++) start[i] = {i / 8.0f, 0, uint8_t(arguments > 1 && i == 3 ? 7 : i % 2)};

    physics_Particle *particles;
    int *counts;
    cudaMalloc(&particles, sizeof start);
    cudaMalloc(&counts, sizeof bounces);
    cudaMemcpy(particles, start, sizeof start, cudaMemcpyHostToDevice);
    cudaMemset(counts, 0, sizeof bounces);
    simulate<<<(COUNT + 255) / 256, 256>>>(particles, counts);
    cudaMemcpy(end, particles, sizeof end, cudaMemcpyDeviceToHost);
    cudaMemcpy(bounces, counts, sizeof bounces, cudaMemcpyDeviceToHost);
    if (const cudaError_t error = cudaGetLastError()) return std::puts(cudaGetErrorString(error)), 1;

    for (int i = 0; i < COUNT; i++) {
        const int expected = simulate_on_host(start[i]);
        if (bounces[i] != expected || end[i].height != start[i].height || end[i].material != start[i].material)
            return std::printf("particle %d is wrong\n", i), 1;
    }
    std::puts("all particles are right");
}
