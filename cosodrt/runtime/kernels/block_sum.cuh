// Every thread gets the sum of all threads' values, added in a fixed order.
__device__ float block_sum(float value) {
    constexpr int PARTS = 16;
    __shared__ float values[1024], parts[PARTS];
    values[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x < PARTS) {
        float part = 0;
        for (int i = threadIdx.x; i < blockDim.x; i += PARTS) part += values[i];
        parts[threadIdx.x] = part;
    }
    __syncthreads();
    float total = 0;
    for (int i = 0; i < PARTS; ++i) total += parts[i];
    return total;
}
