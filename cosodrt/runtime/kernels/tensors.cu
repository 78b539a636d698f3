// Passes over a network's outputs, each in one launch where array code would take many.

// A value is `step` 16-bit words long, and `exponent` marks its exponent in the last. Grid: any, images.
extern "C" __global__ void check_finite(const unsigned short* halves, int length, int step, int exponent,
                                        unsigned char* finite) {
    const unsigned short* image = halves + (long long)blockIdx.y * length * step + step - 1;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < length; i += gridDim.x * blockDim.x)
        if ((image[i * step] & exponent) == exponent) finite[blockIdx.y] = 0;
}

// A block takes ROWS rows.
extern "C" __global__ void unit_length(const float* rows, int count, int width, float* result) {
    constexpr int LANES = THREADS / ROWS;
    __shared__ float parts[ROWS][LANES];
    const int own = threadIdx.x / LANES, lane = threadIdx.x % LANES, row = blockIdx.x * ROWS + own;
    const long long start = (long long)row * width;
    float square = 0;
    for (int c = lane; row < count && c < width; c += LANES) square += rows[start + c] * rows[start + c];
    parts[own][lane] = square;
    __syncthreads();
    square = 1e-12f;
    for (int i = 0; i < LANES; ++i) square += parts[own][i];
    for (int c = lane; row < count && c < width; c += LANES) result[start + c] = rows[start + c] / sqrtf(square);
}

extern "C" __global__ void sigmoid(const float* logits, int count, float* result) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) result[i] = 0.5f + 0.5f * tanhf(0.5f * logits[i]);
}

// Probabilities to 8 bits, with NaN as 0. Adds each image's pixels above 127 to `marked`. Grid: any, images.
extern "C" __global__ void quantise(const float* saliency, int pixels, unsigned char* maps, int* marked) {
    __shared__ int in_block;
    if (threadIdx.x == 0) in_block = 0;
    __syncthreads();
    const long long start = (long long)blockIdx.y * pixels;
    int own = 0;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < pixels; i += gridDim.x * blockDim.x) {
        const unsigned char level = (unsigned char)fmaxf(rintf(255 * saliency[start + i]), 0);
        maps[start + i] = level;
        own += level > 127;
    }
    if (own) atomicAdd(&in_block, own);
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(marked + blockIdx.y, in_block);
}
