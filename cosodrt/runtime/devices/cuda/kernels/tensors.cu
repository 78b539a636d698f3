// Passes over a network's outputs, each in one launch where array code would take many.
// Compiled after sums.cuh.

// A value is `step` 16-bit words long, and `exponent` marks its exponent in the last. Grid: any, images.
extern "C" __global__ void check_finite(const unsigned short* halves, int length, int step, int exponent,
                                        unsigned char* finite) {
    const unsigned short* image = halves + (long long)blockIdx.y * length * step + step - 1;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < length; i += gridDim.x * blockDim.x)
        if ((image[i * step] & exponent) == exponent) finite[blockIdx.y] = 0;
}

// Scales rows to unit length in place. A warp takes a row.
extern "C" __global__ void normalise(float* rows, int count, int width) {
    const int index = (blockIdx.x * blockDim.x + threadIdx.x) / WARP, end = index < count ? width : 0;
    float* row = rows + (long long)index * width;
    float square = 0;
#pragma unroll 8
    for (int c = threadIdx.x % WARP; c < end; c += WARP) square += row[c] * row[c];
    const float gain = 1 / sqrtf(warp_sum(square) + 1e-12f);
#pragma unroll 8
    for (int c = threadIdx.x % WARP; c < end; c += WARP) row[c] *= gain;
}

// The product of each row with one direction. A warp takes a row.
extern "C" __global__ void project(const float* rows, int count, int width, const float* direction, float* result) {
    const int index = (blockIdx.x * blockDim.x + threadIdx.x) / WARP, end = index < count ? width : 0;
    float product = 0;
#pragma unroll 8
    for (int c = threadIdx.x % WARP; c < end; c += WARP) product += rows[(long long)index * width + c] * direction[c];
    product = warp_sum(product);
    if (end && threadIdx.x % WARP == 0) result[index] = product;
}

extern "C" __global__ void sigmoid(const float* logits, int count, float* result) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) result[i] = 0.5f + 0.5f * tanhf(0.5f * logits[i]);
}

// Probabilities to 8 bits, with NaN as 0. Adds up each map's evidence, as presence.py does. Grid: any, images.
extern "C" __global__ void quantise(const float* saliency, int pixels, int marked_above, int sure_above,
                                    int sure_weight, unsigned char* maps, int* evidence) {
    const long long start = (long long)blockIdx.y * pixels;
    int own = 0;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < pixels; i += gridDim.x * blockDim.x) {
        const unsigned char level = (unsigned char)fmaxf(rintf(255 * saliency[start + i]), 0);
        maps[start + i] = level;
        own += level > sure_above ? sure_weight : level > marked_above;
    }
    own = (int)block_sum((float)own);
    if (threadIdx.x == 0 && own) atomicAdd(evidence + blockIdx.y, own);
}
