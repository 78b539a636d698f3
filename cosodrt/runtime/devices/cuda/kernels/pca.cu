// The PCA of a small group, straight from its descriptors. It finds what runtime/pca.py does, but by Lanczos' method,
// in which the matrix of second moments is never formed.
// Compiled with STEPS and TERMS, after tiles.cuh.
//
// The arrays:
//   basis     Row 0 is a direction to stay clear of, or zero. Rows 1 to STEPS are the orthonormal Lanczos vectors.
//   products  Row 0 is where the search starts. Row k is the second moments times row k of the basis.
//   within    The second moments within the basis, STEPS × STEPS.

// A block's own copy of the basis, in shared memory. Every block extends it alike, which saves a launch in each step.
struct Basis {
    float rows[STEPS + 2][WIDTH];
    float overlaps[STEPS + 2];

    // Copies the first `count` rows, and makes the last product the next row.
    __device__ void load(const float* basis, const Sum* products, int count) {
#pragma unroll
        for (int first = 0; first < WIDTH; first += THREADS) {
            const int c = first + threadIdx.x;
            if (c >= WIDTH) continue;
            float known[STEPS + 1];  // all loads are started before the first is needed
            for (int row = 0; row <= STEPS; ++row) known[row] = row < count ? basis[row * WIDTH + c] : 0;
            const float product = value_of(products[(count - 1) * STRIDE + c]);
            for (int row = 0; row <= STEPS; ++row) rows[row][c] = known[row];
            rows[count][c] = product;
        }
        __syncthreads();
    }

    // Sets `overlaps` to the products of `vector` with the rows up to `last`.
    __device__ void measure(const float* vector, int last) {
        Vector own, other;
        own.load(vector);
        for (int first = 0; first <= last; first += WARPS) {
            const int row = first + threadIdx.x / WARP;
            other.load(rows[min(row, last)]);
            const float overlap = own.dot(other);
            if (row <= last && threadIdx.x % WARP == 0) overlaps[row] = overlap;
        }
        __syncthreads();
    }

    // Takes the overlaps with the earlier rows out of row `count`.
    __device__ void subtract_overlaps(int count) {
        for (int c = threadIdx.x; c < WIDTH; c += THREADS) {
            float total = 0;
            for (int row = 0; row < count; ++row) total += overlaps[row] * rows[row][c];
            rows[count][c] -= total;
        }
        __syncthreads();
    }

    // The overlaps of the product with row `step` are a row and a column of the moments within the basis.
    __device__ void store_moments(float* within, int step) const {
        if (const int other = threadIdx.x; other < step)
            within[(step - 1) * STEPS + other] = within[other * STEPS + step - 1] = overlaps[other + 1];
    }
};

// Weights each descriptor by its saliency and by its agreement with a guide, and sums them for each image.
// `guide_step` is WIDTH for a guide for each image, 0 for one for all, and negative for none.
// Agreement is a ramp from `low` to `high`, or the squared cosine if those are equal. The sum of an image's weights
// is inflated by their cosines to the power of -`discount`, so that the image counts less.
extern "C" __global__ void vote(const float* descriptors, int tokens, const float* saliency, const float* guides,
                                int guide_step, float low, float high, float agreement_floor, float discount,
                                float* votes, Sum* tally) {
    const Tile tile(descriptors, tokens);
    float weights[ROWS], total = 0;
    tile.read(saliency, weights);
    Vector guide;
    guide.load(guides + blockIdx.y * max(guide_step, 0), guide_step >= 0);
    for (int r = 0; r < ROWS; ++r) {
        float cost = 1;
        if (guide_step >= 0) {
            const float cosine = fmaxf(tile.rows[r].dot(guide), low);
            weights[r] *= (high > low ? fminf((cosine - low) / (high - low), 1) : cosine * cosine) + agreement_floor;
            if (high > low) cost = powf(cosine, -discount);
        }
        total += cost * weights[r];
        if (r < tile.count && threadIdx.x % WARP == 0) votes[tile.first + r] = weights[r];
    }
    Sum* own = tally + blockIdx.y * STRIDE;
    if (threadIdx.x % WARP == 0) atomicAdd(own + WIDTH, to_sum(total));
    tile.add_to(own, weights);
}

// Writes for each image the mean direction of the other images, and of a share of itself. Grid: images.
extern "C" __global__ void consensus(const Sum* tally, float own_share, float* guides) {
    __shared__ float guide[WIDTH];
    for (int c = threadIdx.x; c < WIDTH; c += THREADS)
        guide[c] = first_moment(tally, gridDim.x, c) - (1 - own_share) * mean_of(tally, blockIdx.x, c);
    rescale(guide, 1e-30f);
    for (int c = threadIdx.x; c < WIDTH; c += THREADS) guides[blockIdx.x * WIDTH + c] = guide[c];
}

// Writes where a search starts: at the first moment, but a little off it, as that can be at right angles to the axis.
// Grid: columns.
extern "C" __global__ void start(const Sum* tally, int images, const float* avoided, int avoids, float* first,
                                 float* basis, Sum* products) {
    const int c = blockIdx.x * THREADS + threadIdx.x;
    if (c >= WIDTH) return;
    basis[c] = avoids ? avoided[c] : 0;
    first[c] = first_moment(tally, images, c);
    products[c] = to_sum(first[c] / images + 2e-3f * sinf((float)(c * c % 1009 + 1)));
}

// One step: makes row `step` of the basis from the last product, and multiplies it by the second moments.
extern "C" __global__ void multiply(const float* descriptors, int tokens, const float* votes, const Sum* tally, int step,
                                    float* basis, float* within, Sum* products) {
    __shared__ Basis own;
    const Tile tile(descriptors, tokens);
    const float share = one_vote_each(tally, blockIdx.y);
    const bool keeps_results = blockIdx.x == 0 && blockIdx.y == 0;
    float weights[ROWS], *next = own.rows[step];
    tile.read(votes, weights);

    own.load(basis, products, step);
    own.measure(next, step);
    const float square = own.overlaps[step];
    if (keeps_results) own.store_moments(within, step - 1);
    own.subtract_overlaps(step);
    own.measure(next, step - 1);  // a second pass removes what rounding left of the overlaps
    own.subtract_overlaps(step);

    // If only rounding is left, the search has ended, and its remaining vectors are zero.
    Vector vector;
    vector.load(next);
    const float left = vector.dot(vector), gain = left > 1e-12f * square + 1e-30f ? 1 / sqrtf(left) : 0;
    for (int c = threadIdx.x; keeps_results && c < WIDTH; c += THREADS) basis[step * WIDTH + c] = gain * next[c];
    for (int r = 0; r < ROWS; ++r) weights[r] *= share * gain * tile.rows[r].dot(vector);
    tile.add_to(products + step * STRIDE, weights);
}

// Finds the first eigenvector within the basis by repeated squaring, with the sign of the first moment. One block.
extern "C" __global__ void conclude(const Sum* products, const float* basis, const float* within, const float* first,
                                    int squarings, float* direction) {
    __shared__ Basis own;
    __shared__ float matrices[2][STEPS * STEPS];
    const bool owns = threadIdx.x < STEPS * STEPS;
    const int row = threadIdx.x / STEPS, column = threadIdx.x % STEPS;
    if (row < STEPS - 1 && column < STEPS - 1) matrices[0][threadIdx.x] = within[threadIdx.x];
    own.load(basis, products, STEPS + 1);
    own.measure(own.rows[STEPS + 1], STEPS);
    own.store_moments(matrices[0], STEPS);
    __syncthreads();
    own.measure(first, STEPS);

    for (int round = 0; round < squarings; ++round) {
        const float* matrix = matrices[round % 2];
        float trace = 1e-15f, entry = 0;
        for (int i = 0; owns && i < STEPS; ++i) {
            trace += matrix[i * STEPS + i];
            entry += matrix[row * STEPS + i] * matrix[column * STEPS + i];
        }
        if (owns) matrices[1 - round % 2][threadIdx.x] = entry / (trace * trace);
        __syncthreads();
    }
    const float* matrix = matrices[squarings % 2];
    int best = 0;
    for (int i = 1; i < STEPS; ++i)
        if (matrix[i * STEPS + i] > matrix[best * STEPS + best]) best = i;
    float along_first = 0, *found = own.rows[STEPS + 1];
    for (int i = 0; i < STEPS; ++i) along_first += matrix[best * STEPS + i] * own.overlaps[i + 1];
    for (int c = threadIdx.x; c < WIDTH; c += THREADS) {
        float total = 0;
        for (int i = 0; i < STEPS; ++i) total += matrix[best * STEPS + i] * own.rows[i + 1][c];
        found[c] = along_first < 0 ? -total : total;
    }
    rescale(found, 1e-30f);
    for (int c = threadIdx.x; c < WIDTH; c += THREADS) direction[c] = found[c];
}

// Writes seven sums for each tile: the similarity's numerator and denominator; the energies along the axis, against it
// and across it; and the projections on the axis and on the second component. The last five are weighted by the votes.
extern "C" __global__ void judge(const float* descriptors, int tokens, const float* saliency, const float* votes,
                                 const float* direction, const float* second, float* sums) {
    __shared__ float terms[TILE][TERMS];
    const Tile tile(descriptors, tokens);
    float salient[ROWS], weights[ROWS];
    tile.read(saliency, salient);
    tile.read(votes, weights);
    Vector axis, other_axis;
    axis.load(direction);
    other_axis.load(second);
    for (int r = 0; r < ROWS; ++r) {
        const float own = tile.rows[r].dot(axis), other = tile.rows[r].dot(other_axis);
        if (threadIdx.x % WARP) continue;
        const float weight = weights[r], along = fmaxf(own, 0), emphasis = salient[r] * along * along * along * along;
        float* term = terms[threadIdx.x / WARP * ROWS + r];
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
    for (int row = 0; row < TILE; ++row) total += terms[row][threadIdx.x];
    sums[(blockIdx.y * gridDim.x + blockIdx.x) * TERMS + threadIdx.x] = total;
}

// Writes the typical similarity, then 1 if the group is ambiguous. One block, whose threads share out the images.
extern "C" __global__ void verdict(const float* sums, int images, int tiles, const Sum* tally, float ambiguous_share,
                                   int fewest, float ambiguous_energy, float ambiguous_lean, float likeness,
                                   float* result) {
    float with_itself = 0, with_all = 0, counted = 0;
    for (int c = threadIdx.x; c < WIDTH; c += THREADS) {
        float sum = 0;
        for (int image = 0; image < images; ++image) {
            const float mean = mean_of(tally, image, c);
            sum += mean, with_itself += mean * mean;
        }
        with_all += sum * sum;
    }
    float squares = 0, total = 0, lost = 0, along = 0, across = 0, left = 0, right = 0;
    for (int image = threadIdx.x; image < images; image += THREADS) {
        float own[TERMS] = {};
        for (int tile = 0; tile < tiles; ++tile)
            for (int i = 0; i < TERMS; ++i) own[i] += sums[(image * tiles + tile) * TERMS + i];
        const float similarity = own[0] / (own[1] + 1e-12f), lean = ambiguous_lean * fabsf(own[5]);
        squares += similarity * similarity;
        total += similarity;
        counted += count_of(tally, image);
        lost += own[3] > own[2];
        along += one_vote_each(tally, image) * own[2];
        across += one_vote_each(tally, image) * own[4];
        left += own[6] > lean;
        right += -own[6] > lean;
    }
    squares = block_sum(squares), total = block_sum(total), lost = block_sum(lost);
    along = block_sum(along), across = block_sum(across), left = block_sum(left), right = block_sum(right);
    with_itself = block_sum(with_itself), with_all = block_sum(with_all);
    const float others = block_sum(counted) - 1;
    if (threadIdx.x) return;
    const float split = fminf(left, right);
    const float share = fmaxf(lost >= fewest ? lost : 0.f, split > fewest ? split : 0.f) / images;
    const bool unrelated = others > 0.5f && with_all - with_itself < likeness * others * with_itself;
    result[0] = squares / (total + 1e-12f);
    result[1] = share >= ambiguous_share || across > ambiguous_energy * along || unrelated;
}
