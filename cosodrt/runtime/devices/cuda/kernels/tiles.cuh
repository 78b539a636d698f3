// What the kernels of the fit share. Sums across blocks are integers, so their order is immaterial.
//
// Kernels on tiles take a grid of tiles by images. All kernels have THREADS threads in a block.
// A tally holds, for each image, the weighted sum of its descriptors and then the sum of the weights.
// Compiled with WIDTH, THREADS and TILE, after sums.cuh.

constexpr int WARPS = THREADS / WARP;
constexpr int ROWS = TILE / WARPS;                 // descriptors for each warp
constexpr int COLUMNS = (WIDTH + WARP - 1) / WARP;  // of a descriptor, for each thread of that warp
constexpr int STRIDE = WIDTH + 1;                  // between the rows of a tally, and between products
constexpr float UNIT = 70368744177664.f;           // 2^46
using Sum = unsigned long long;

__device__ Sum to_sum(float value) { return (Sum)llrintf(value * UNIT); }
__device__ float value_of(Sum sum) { return (float)(long long)sum * (1 / UNIT); }

// This thread's share of a vector that a warp holds in its registers.
struct Vector {
    float part[COLUMNS];

    __device__ void load(const float* values, bool exists = true) {
        for (int i = 0; i < COLUMNS; ++i) {
            const int c = i * WARP + threadIdx.x % WARP;
            part[i] = exists && c < WIDTH ? values[c] : 0;
        }
    }

    __device__ float dot(const Vector& other) const {
        float total = 0;
        for (int i = 0; i < COLUMNS; ++i) total += part[i] * other.part[i];
        return warp_sum(total);
    }
};

// This warp's ROWS descriptors of the block's tile. Those past the end of the image are zero.
struct Tile {
    Vector rows[ROWS];
    int first, count;  // the index of the first in the whole group, and how many exist

    __device__ Tile(const float* descriptors, int tokens) {
        const int in_image = blockIdx.x * TILE + threadIdx.x / WARP * ROWS;
        first = blockIdx.y * tokens + in_image;
        count = tokens - in_image;
        for (int r = 0; r < ROWS; ++r) rows[r].load(descriptors + (long long)(first + r) * WIDTH, r < count);
    }

    // This warp's values of an array that has one for each descriptor.
    __device__ void read(const float* values, float* own) const {
        for (int r = 0; r < ROWS; ++r) own[r] = r < count ? values[first + r] : 0;
    }

    // Adds the weighted sum of the whole tile's descriptors to `sums`.
    __device__ void add_to(Sum* sums, const float* weights) const {
        __shared__ float parts[WARPS][COLUMNS * WARP];
        for (int i = 0; i < COLUMNS; ++i) {
            float total = 0;
            for (int r = 0; r < ROWS; ++r) total += weights[r] * rows[r].part[i];
            parts[threadIdx.x / WARP][i * WARP + threadIdx.x % WARP] = total;
        }
        __syncthreads();
        for (int c = threadIdx.x; c < WIDTH; c += THREADS) {
            float total = 0;
            for (int warp = 0; warp < WARPS; ++warp) total += parts[warp][c];
            atomicAdd(sums + c, to_sum(total));
        }
    }
};

// Returns the factor that gives an image's weights a sum of 1.
__device__ float one_vote_each(const Sum* tally, int image) {
    return 1 / fmaxf(value_of(tally[image * STRIDE + WIDTH]), 1e-3f);
}

// Returns how much an image counts: 1, unless it has almost no weight.
__device__ float count_of(const Sum* tally, int image) {
    return value_of(tally[image * STRIDE + WIDTH]) * one_vote_each(tally, image);
}

__device__ float mean_of(const Sum* tally, int image, int column) {
    return value_of(tally[image * STRIDE + column]) * one_vote_each(tally, image);
}

__device__ float first_moment(const Sum* tally, int images, int column) {
    float total = 0;
#pragma unroll 10
    for (int image = 0; image < images; ++image) total += mean_of(tally, image, column);
    return total;
}

// Scales to unit length, or to zero if its squared length is `least` or under. Each thread has written its own columns.
__device__ void rescale(float* vector, float least) {
    float part = 0;
    for (int c = threadIdx.x; c < WIDTH; c += THREADS) part += vector[c] * vector[c];
    const float square = block_sum(part), gain = square > least ? 1 / sqrtf(square) : 0;
    for (int c = threadIdx.x; c < WIDTH; c += THREADS) vector[c] *= gain;
    __syncthreads();
}
