// What the twins share. A twin takes the arguments of its Rust kernel, with a pointer for each slice, then any
// lengths that it needs, and then `count`: the number of threads that have work.
#define KERNEL extern "C" __global__ void
#define IN(T) const T* __restrict__
#define OUT(T) T* __restrict__
#define GLOBAL(axis) ((int)(blockIdx.axis * blockDim.axis + threadIdx.axis))
typedef unsigned char u8;
typedef unsigned u32;
typedef unsigned long long u64;

// Keeps the GPU busy while the host queues the launches that are to be timed.
KERNEL wait(int cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
