// The part that all images of a small group show, as runtime/parts.py finds it. `tally` is that of the saliency.
// Compiled with PARTS, after tiles.cuh.

// Writes the cosines of the tile's descriptors with every part, multiplied by their `scales`.
__device__ void compare(const Tile& tile, const float* parts, const float* scales, float (*cosines)[PARTS]) {
#pragma unroll 4
    for (int k = 0; k < PARTS; ++k) {
        Vector part;
        part.load(parts + k * WIDTH);
        for (int r = 0; r < ROWS; ++r) {
            const float cosine = tile.rows[r].dot(part);
            if (threadIdx.x % WARP == 0) cosines[threadIdx.x / WARP * ROWS + r][k] = scales[r] * cosine;
        }
    }
    __syncthreads();
}

__device__ float count_images(const Sum* tally, int images) {
    float count = 0;
    for (int image = threadIdx.x; image < images; image += THREADS) count += count_of(tally, image);
    return block_sum(count) + 1e-6f;
}

// Shares each salient descriptor out among the parts, and adds what each part receives to `sums`.
extern "C" __global__ void gather(const float* descriptors, int tokens, const float* saliency, const Sum* tally,
                                  const float* parts, float sharpness, Sum* sums) {
    __shared__ float shares[TILE][PARTS];
    const int first = blockIdx.y * tokens + blockIdx.x * TILE, count = min(TILE, tokens - (int)blockIdx.x * TILE);
    float scales[ROWS];
    for (int r = 0; r < ROWS; ++r) scales[r] = sharpness;
    compare(Tile(descriptors, tokens), parts, scales, shares);
    if (const int row = threadIdx.x; row < count) {
        float total = 0;
        for (int k = 0; k < PARTS; ++k) total += shares[row][k] = expf(shares[row][k]);
        const float gain = saliency[first + row] * one_vote_each(tally, blockIdx.y) / total;
        for (int k = 0; k < PARTS; ++k) shares[row][k] *= gain;
    }
    __syncthreads();
    for (int c = threadIdx.x; c < WIDTH; c += THREADS) {
        float totals[PARTS] = {};
#pragma unroll 8
        for (int row = 0; row < count; ++row) {
            const float value = descriptors[(long long)(first + row) * WIDTH + c];
            for (int k = 0; k < PARTS; ++k) totals[k] += shares[row][k] * value;
        }
        for (int k = 0; k < PARTS; ++k) atomicAdd(sums + k * WIDTH + c, to_sum(totals[k]));
    }
}

// Writes each part's direction, and the squared length of its mean as its size. Grid: parts.
extern "C" __global__ void settle(const Sum* sums, const Sum* tally, int images, float* parts, float* sizes) {
    __shared__ float mean[WIDTH];
    const float count = count_images(tally, images);
    float square = 0;
    for (int c = threadIdx.x; c < WIDTH; c += THREADS) {
        mean[c] = value_of(sums[blockIdx.x * WIDTH + c]) / count;
        square += mean[c] * mean[c];
    }
    square = block_sum(square);
    for (int c = threadIdx.x; c < WIDTH; c += THREADS) parts[blockIdx.x * WIDTH + c] = mean[c] / sqrtf(square + 1e-12f);
    if (threadIdx.x == 0) sizes[blockIdx.x] = square;
}

// Writes each part's best match in each tile.
extern "C" __global__ void match(const float* descriptors, int tokens, const float* saliency, const float* parts,
                                 float* matches) {
    __shared__ float cosines[TILE][PARTS];
    const Tile tile(descriptors, tokens);
    float weights[ROWS], best = 0;
    tile.read(saliency, weights);
    compare(tile, parts, weights, cosines);
    if (threadIdx.x >= PARTS) return;
    for (int row = 0; row < TILE; ++row) best = fmaxf(best, cosines[row][threadIdx.x]);
    matches[(blockIdx.y * gridDim.x + blockIdx.x) * PARTS + threadIdx.x] = best;
}

// Scores the parts, and writes their weighted mean direction. One block, whose warps share out the parts.
extern "C" __global__ void choose(const float* matches, int images, int tiles, const Sum* tally, const float* parts,
                                  const float* sizes, float chance_match, float evenness_power, float evenness_floor,
                                  float strength_power, float* direction) {
    __shared__ float scores[PARTS], mean[WIDTH];
    const float count = count_images(tally, images);
    for (int first = 0; first < PARTS; first += WARPS) {
        const int own = first + threadIdx.x / WARP, k = min(own, PARTS - 1);
        float total = 0, logarithms = 0;
        for (int image = threadIdx.x % WARP; image < images; image += WARP) {
            float best = 0;
#pragma unroll 8
            for (int tile = 0; tile < tiles; ++tile) best = fmaxf(best, matches[(image * tiles + tile) * PARTS + k]);
            total += best / chance_match, logarithms += logf(1 + best / chance_match);
        }
        const float strength = 1 + warp_sum(total) / count, evenness = expf(warp_sum(logarithms) / count) / strength;
        if (own < PARTS && threadIdx.x % WARP == 0)
            scores[k] = (powf(evenness, evenness_power) + evenness_floor) * powf(strength, strength_power) * sizes[k];
    }
    __syncthreads();
    for (int c = threadIdx.x; c < WIDTH; c += THREADS) {
        mean[c] = 0;
        for (int k = 0; k < PARTS; ++k) mean[c] += scores[k] * parts[k * WIDTH + c];
    }
    rescale(mean, 1e-30f);
    for (int c = threadIdx.x; c < WIDTH; c += THREADS) direction[c] = mean[c];
}
