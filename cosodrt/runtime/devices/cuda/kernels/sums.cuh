// Sums across threads. They add in a fixed order, so they give the same result in every run.

constexpr int WARP = 32;

// Every thread of a warp gets the sum of the warp's values.
__device__ float warp_sum(float value) {
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(0xffffffff, value, distance);
    return value;
}

// Every thread of a block gets the sum of the block's values. The block must consist of whole warps.
__device__ float block_sum(float value) {
    __shared__ float parts[WARP];
    value = warp_sum(value);
    __syncthreads();  // an earlier call may still be reading the parts
    if (threadIdx.x % WARP == 0) parts[threadIdx.x / WARP] = value;
    __syncthreads();
    float total = 0;
    for (int i = 0; i < blockDim.x / WARP; ++i) total += parts[i];
    return total;
}
