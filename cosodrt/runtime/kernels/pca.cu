// The PCA of a small group, straight from its descriptors. It finds what runtime/pca.py does, but by Lanczos' method,
// in which the matrix of second moments is never formed. Sums across blocks are integers, so their order is immaterial.
//
// Kernels on tiles take a grid of tiles by images; the others take one block for each vector. All have THREADS threads.
// Compiled with THREADS, TILE, STEPS and TERMS, after block_sum.cuh.

constexpr int LANES = THREADS / TILE;  // threads for each row of a tile
constexpr float UNIT = 70368744177664.f;  // 2^46
using Sum = unsigned long long;

__device__ void add(Sum* sum, float value) { atomicAdd(sum, (Sum)llrintf(value * UNIT)); }
__device__ float value_of(Sum sum) { return (float)(long long)sum / UNIT; }

// The products of up to TILE rows with one vector. Thread r gets that of row r, or 0 past the last.
__device__ float row_products(const float* rows, int count, int width, const float* vector) {
    __shared__ float parts[THREADS];
    const int row = threadIdx.x / LANES;
    float part = 0, total = 0;
    if (row < count)
        for (int c = threadIdx.x % LANES; c < width; c += LANES) part += rows[row * width + c] * vector[c];
    parts[threadIdx.x] = part;
    __syncthreads();
    if (threadIdx.x < TILE)
        for (int i = 0; i < LANES; ++i) total += parts[threadIdx.x * LANES + i];
    __syncthreads();
    return total;
}

// Calls `use(column, total)` for each column of the rows' sum, with row r weighted by thread r's `weight`.
template <class Use>
__device__ void combine_rows(const float* rows, int count, int width, float weight, Use use) {
    __shared__ float weights[TILE];
    if (threadIdx.x < TILE) weights[threadIdx.x] = weight;
    __syncthreads();
    for (int c = threadIdx.x; c < width; c += THREADS) {
        float total = 0;
        for (int row = 0; row < count; ++row) total += weights[row] * rows[row * width + c];
        use(c, total);
    }
    __syncthreads();
}

// This block's tokens. Thread r looks after token r, if `owns`.
struct Tile {
    const float* rows;
    int count, token;
    bool owns;

    __device__ Tile(const float* descriptors, int tokens, int width)
        : rows(descriptors + (long long)(blockIdx.y * tokens + blockIdx.x * TILE) * width),
          count(min(TILE, tokens - (int)blockIdx.x * TILE)),
          token(blockIdx.y * tokens + blockIdx.x * TILE + threadIdx.x), owns((int)threadIdx.x < count) {}
};

// An image's row of a tally is the weighted sum of its descriptors, then that of the weights.
__device__ float one_vote_each(const Sum* tally, int image, int width) {
    return 1 / fmaxf(value_of(tally[image * (width + 1) + width]), 1e-3f);
}

__device__ float mean_of(const Sum* tally, int image, int width, int column) {
    return value_of(tally[image * (width + 1) + column]) * one_vote_each(tally, image, width);
}

__device__ float first_moment(const Sum* tally, int images, int width, int column) {
    float total = 0;
    for (int image = 0; image < images; ++image) total += mean_of(tally, image, width, column);
    return total;
}

// To unit length, or to zero if its squared length is `least` or under. Each thread has written its own columns.
__device__ void rescale(float* vector, int width, float least) {
    float part = 0;
    for (int c = threadIdx.x; c < width; c += THREADS) part += vector[c] * vector[c];
    const float square = block_sum(part), gain = square > least ? 1 / sqrtf(square) : 0;
    for (int c = threadIdx.x; c < width; c += THREADS) vector[c] *= gain;
    __syncthreads();
}

// Turns `basis[count]` into a unit vector at right angles to those before it; to zero if only rounding is left.
// Thread r gets its former product with `basis[r]`.
__device__ float orthonormalise(float* basis, int count, int width) {
    float* vector = basis + count * width;
    __syncthreads();
    const float before = row_products(basis, count + 1, width, vector);
    const float square = block_sum(threadIdx.x == count ? before : 0);
    const auto subtract = [&](int c, float total) { vector[c] -= total; };
    combine_rows(basis, count, width, before, subtract);
    combine_rows(basis, count, width, row_products(basis, count, width, vector), subtract);
    rescale(vector, width, 1e-12f * square + 1e-30f);
    return before;
}

// `guide_step` is `width` for a guide for each image, 0 for one for all, and negative for none.
extern "C" __global__ void vote(const int* images, const float* descriptors, const float* saliency, int tokens,
                                int width, const float* guides, int guide_step, float agreement_floor, float* votes,
                                Sum* tally) {
    if (blockIdx.y >= *images) return;
    const Tile tile(descriptors, tokens, width);
    float weight = tile.owns ? saliency[tile.token] : 0;
    if (guide_step >= 0) {
        const float agreement = fmaxf(row_products(tile.rows, tile.count, width, guides + blockIdx.y * guide_step), 0);
        weight *= agreement * agreement + agreement_floor;
    }
    Sum* own = tally + blockIdx.y * (width + 1);
    if (tile.owns) {
        votes[tile.token] = weight;
        add(own + width, weight);
    }
    combine_rows(tile.rows, tile.count, width, weight, [&](int c, float total) { add(own + c, total); });
}

// For each image, the mean direction of the others.
extern "C" __global__ void consensus(const int* images, const Sum* tally, int width, float own_share, float* guides) {
    if (blockIdx.x >= *images) return;
    float* guide = guides + blockIdx.x * width;
    for (int c = threadIdx.x; c < width; c += THREADS)
        guide[c] = first_moment(tally, *images, width, c) - (1 - own_share) * mean_of(tally, blockIdx.x, width, c);
    rescale(guide, width, 1e-30f);
}

// `basis[0]` is a direction to stay clear of, or zero. The search starts in `basis[1]`: at the first moment, and a
// little aside, as that can be at right angles to the axis.
extern "C" __global__ void start(const int* images, const Sum* tally, int width, float* first, float* basis) {
    for (int c = threadIdx.x; c < width; c += THREADS) {
        first[c] = first_moment(tally, *images, width, c);
        basis[width + c] = first[c] / *images + 2e-3f * sinf((float)(c * c % 1009 + 1));
    }
    orthonormalise(basis, 1, width);
}

// Adds the second moments times `vector` to `product`.
extern "C" __global__ void multiply(const int* images, const float* descriptors, const float* votes, const Sum* tally,
                                    int tokens, int width, const float* vector, Sum* product) {
    if (blockIdx.y >= *images) return;
    const Tile tile(descriptors, tokens, width);
    const float cosine = row_products(tile.rows, tile.count, width, vector);
    const float weight = tile.owns ? cosine * votes[tile.token] * one_vote_each(tally, blockIdx.y, width) : 0;
    combine_rows(tile.rows, tile.count, width, weight, [&](int c, float total) { add(product + c, total); });
}

// From the product with `basis[step]`, the next vector, and a row and column of the moments within the basis.
extern "C" __global__ void extend(const Sum* product, int width, int step, float* basis, float* within) {
    for (int c = threadIdx.x; c < width; c += THREADS) basis[(step + 1) * width + c] = value_of(product[c]);
    const float moment = orthonormalise(basis, step + 1, width);
    if (const int other = threadIdx.x; other >= 1 && other <= step)
        within[(step - 1) * STEPS + other - 1] = within[(other - 1) * STEPS + step - 1] = moment;
}

// The first eigenvector within the basis, by repeated squaring. It points the way of the first moment.
extern "C" __global__ void conclude(const float* within, const float* basis, const float* first, int width,
                                    int squarings, float* direction) {
    __shared__ float matrix[STEPS * STEPS];
    const bool owns = threadIdx.x < STEPS * STEPS;
    const int row = threadIdx.x / STEPS, column = threadIdx.x % STEPS;
    float entry = owns ? within[threadIdx.x] : 0;
    for (int round = 0;; ++round) {
        if (owns) matrix[threadIdx.x] = entry;
        __syncthreads();
        if (round == squarings) break;
        float trace = 1e-15f;
        entry = 0;
        for (int i = 0; owns && i < STEPS; ++i) {
            trace += matrix[i * STEPS + i];
            entry += matrix[row * STEPS + i] * matrix[column * STEPS + i];
        }
        entry /= trace * trace;
        __syncthreads();
    }
    int best = 0;
    for (int i = 1; i < STEPS; ++i)
        if (matrix[i * STEPS + i] > matrix[best * STEPS + best]) best = i;
    const float share = threadIdx.x < STEPS ? matrix[best * STEPS + threadIdx.x] : 0;
    const float sign = block_sum(share * row_products(basis + width, STEPS, width, first)) < 0 ? -1 : 1;
    combine_rows(basis + width, STEPS, width, sign * share, [&](int c, float total) { direction[c] = total; });
    rescale(direction, width, 1e-30f);
}

// Sums for each image: the two of its similarity; the energies along the axis, against it and across it; and the
// projections on the axis and on the rival.
extern "C" __global__ void judge(const int* images, const float* descriptors, const float* saliency, int tokens,
                                 int width, const float* direction, const float* rival, float* sums) {
    if (blockIdx.y >= *images) return;
    __shared__ float terms[TILE][TERMS];
    const Tile tile(descriptors, tokens, width);
    const float own = row_products(tile.rows, tile.count, width, direction);
    const float other = row_products(tile.rows, tile.count, width, rival);
    if (tile.owns) {
        const float weight = saliency[tile.token], along = fmaxf(own, 0), emphasis = weight * powf(along, 4);
        float* term = terms[threadIdx.x];
        term[0] = emphasis * along;
        term[1] = emphasis;
        term[2] = weight * along * along;
        term[3] = weight * (fmaxf(other, 0) * other + fminf(own, 0) * own);
        term[4] = weight * other * other;
        term[5] = weight * own;
        term[6] = weight * other;
    }
    __syncthreads();
    if (threadIdx.x >= TERMS) return;
    float total = 0;
    for (int row = 0; row < tile.count; ++row) total += terms[row][threadIdx.x];
    sums[(blockIdx.y * gridDim.x + blockIdx.x) * TERMS + threadIdx.x] = total;
}

// Writes the typical similarity, then 1 if the group is ambiguous. Thread i looks after image i.
extern "C" __global__ void verdict(const int* images, const float* sums, int tiles, const Sum* tally, int width,
                                   float contested_share, float contested_energy, float contested_lean,
                                   float* result) {
    float own[TERMS] = {}, vote = 0;
    if (threadIdx.x < *images) {
        for (int tile = 0; tile < tiles; ++tile)
            for (int i = 0; i < TERMS; ++i) own[i] += sums[(threadIdx.x * tiles + tile) * TERMS + i];
        vote = one_vote_each(tally, threadIdx.x, width);
    }
    const float similarity = own[0] / (own[1] + 1e-12f);
    const float squares = block_sum(similarity * similarity), total = block_sum(similarity);
    const float lost = block_sum(own[3] > own[2]), along = block_sum(vote * own[2]), across = block_sum(vote * own[4]);
    const float lean = contested_lean * fabsf(own[5]);
    const float left = block_sum(own[6] > lean), split = fminf(left, block_sum(-own[6] > lean));
    if (threadIdx.x) return;
    result[0] = squares / (total + 1e-12f);
    result[1] = fmaxf(lost, split > 1 ? split : 0.f) / *images >= contested_share || across > contested_energy * along;
}
