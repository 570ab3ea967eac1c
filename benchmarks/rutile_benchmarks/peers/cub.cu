// CUB's device-wide primitives, for ctypes. Each takes CUB's temporary storage, and gives its size if that is null.

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>

#include <cstdint>

#define PRIMITIVE(name, call, ...)                                                                              \
    extern "C" size_t name(void *storage, size_t bytes, cudaStream_t stream, int length, void **arrays) {       \
        return cub::call(storage, bytes, __VA_ARGS__, stream) == cudaSuccess ? bytes : 0;                       \
    }
#define ARRAY(number, type) static_cast<type *>(arrays[number])

PRIMITIVE(sum_float32, DeviceReduce::Sum, ARRAY(0, float), ARRAY(1, float), length)
PRIMITIVE(cumsum_float32, DeviceScan::InclusiveSum, ARRAY(0, float), ARRAY(1, float), length)
PRIMITIVE(cumsum_int64, DeviceScan::InclusiveSum, ARRAY(0, int64_t), ARRAY(1, int64_t), length)
PRIMITIVE(select_float32, DeviceSelect::Flagged, ARRAY(0, float), ARRAY(1, bool), ARRAY(2, float), ARRAY(3, int), length)
PRIMITIVE(sort_int32, DeviceRadixSort::SortKeys, ARRAY(0, int32_t), ARRAY(1, int32_t), length, 0, 32)
PRIMITIVE(sort_float32, DeviceRadixSort::SortKeys, ARRAY(0, float), ARRAY(1, float), length, 0, 32)
PRIMITIVE(sort_int64, DeviceRadixSort::SortKeys, ARRAY(0, int64_t), ARRAY(1, int64_t), length, 0, 64)
PRIMITIVE(pairs_int32, DeviceRadixSort::SortPairs, ARRAY(0, int32_t), ARRAY(2, int32_t), ARRAY(1, int32_t),
          ARRAY(3, int32_t), length, 0, 32)
PRIMITIVE(pairs_int64, DeviceRadixSort::SortPairs, ARRAY(0, int64_t), ARRAY(2, int64_t), ARRAY(1, int64_t),
          ARRAY(3, int64_t), length, 0, 64)
