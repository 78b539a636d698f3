// Gaussian filtering on the permutohedral lattice (Adams, Baek and Davis, 2010), for DenseCRF.
// Compiled with DIMENSIONS: 2 for position alone, 5 for position and colour.
//
// Each image has a hash table of `capacity` slots, a power of two above its number of vertices. A vertex's
// value lies at its slot, and free slots are never read. In every grid, y counts the images. The kernels that filter
// take `one_for_all`, which is 1 if a single lattice serves all of the images.

constexpr int D = DIMENSIONS, CORNERS = D + 1;
constexpr int BITS = 60 / D;  // for each of a vertex's first D coordinates; the last follows from them
typedef unsigned long long Key;  // 0 marks a free slot

// Keys add as their coordinates do.
__device__ Key along(int axis, int distance) { return axis < D ? (Key)(long long)distance << (BITS * axis) : 0; }

__device__ int home_of(Key key, int capacity) {
    key = (key ^ (key >> 29)) * 0x9E3779B97F4A7C15ull;
    return (int)(key >> 33) & (capacity - 1);
}

__device__ float value_of(Key key, const Key* keys, const float* values, int capacity) {
    for (int slot = home_of(key, capacity);; slot = (slot + 1) & (capacity - 1)) {
        if (keys[slot] == key) return values[slot];
        if (keys[slot] == 0) return 0;
    }
}

// Finds the key's slot or takes a free one, which it then appends to `occupied`.
__device__ int claim(Key key, Key* keys, int capacity, int* occupied, int* count) {
    for (int slot = home_of(key, capacity);; slot = (slot + 1) & (capacity - 1)) {
        Key found = keys[slot];  // a slot changes only once, so only a zero can be out of date
        if (found == 0) found = atomicCAS(keys + slot, (Key)0, key);
        if (found == 0) occupied[atomicAdd(count, 1)] = slot;
        if (found == 0 || found == key) return slot;
    }
}

// For each pixel, the slots of the corners of the simplex around it, and its barycentric weights.
extern "C" __global__ void build(const unsigned char* image, int pixels, int width, float space_sigma,
                                 float colour_sigma, Key* keys, int capacity, int* occupied, int* counts,
                                 int* slots, float* weights) {
    const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= pixels) return;
    const long long frame = blockIdx.y;
    float feature[5] = {(pixel % width) / space_sigma, (pixel / width) / space_sigma};
    for (int c = 2; c < D; ++c) feature[c] = image[(frame * pixels + pixel) * 3 + c - 2] / colour_sigma;

    // Lift the point to the plane where CORNERS coordinates sum to zero.
    float point[CORNERS], tail = 0;
    for (int i = D; i > 0; --i) {
        const float scaled = feature[i - 1] * (CORNERS * sqrtf(2.0f / (3 * i * (i + 1))));
        point[i] = tail - i * scaled;
        tail += scaled;
    }
    point[0] = tail;

    // Round to multiples of CORNERS, and rank the remainders from the largest. If the rounded point has
    // left the plane, the coordinates that were rounded furthest move back.
    int origin[CORNERS], rank[CORNERS], excess = 0;
    for (int i = 0; i < CORNERS; ++i) {
        const int multiple = (int)rintf(point[i] * (1.0f / CORNERS));
        origin[i] = multiple * CORNERS;
        excess += multiple;
    }
    for (int i = 0; i < CORNERS; ++i) {
        rank[i] = excess;
        for (int j = 0; j < CORNERS; ++j) {
            const float own = point[i] - origin[i], other = point[j] - origin[j];
            rank[i] += j < i ? other >= own : j > i && other > own;
        }
    }
    for (int i = 0; i < CORNERS; ++i) {
        const int wrap = rank[i] < 0 ? CORNERS : rank[i] > D ? -CORNERS : 0;
        rank[i] += wrap;
        origin[i] += wrap;
    }

    for (int corner = 0; corner < CORNERS; ++corner) {
        Key key = 0;
        float weight = corner == 0;
        for (int i = 0; i < CORNERS; ++i) {
            key += along(i, (1 << (BITS - 1)) + origin[i] + corner - (rank[i] > D - corner ? CORNERS : 0));
            const float remainder = (point[i] - origin[i]) * (1.0f / CORNERS);
            if (rank[i] == D - corner) weight += remainder;
            if (rank[i] == (CORNERS - corner) % CORNERS) weight -= remainder;
        }
        const long long at = (frame * CORNERS + corner) * pixels + pixel;
        slots[at] = claim(key, keys + frame * capacity, capacity, occupied + frame * CORNERS * pixels, counts + frame);
        weights[at] = weight;
    }
}

// Sets the values of the occupied vertices to zero. Any number of blocks in x.
extern "C" __global__ void clear(const int* occupied, const int* counts, int pixels, int capacity, int one_for_all,
                                 float* values) {
    const long long frame = blockIdx.y, lattice = one_for_all ? 0 : frame;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < counts[lattice]; i += gridDim.x * blockDim.x)
        values[frame * capacity + occupied[lattice * CORNERS * pixels + i]] = 0;
}

// Frees the occupied slots, which leaves the table empty for the next images. Any number of blocks in x.
extern "C" __global__ void release(const int* occupied, const int* counts, int pixels, int capacity, Key* keys) {
    const long long frame = blockIdx.y;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < counts[frame]; i += gridDim.x * blockDim.x)
        keys[frame * capacity + occupied[frame * CORNERS * pixels + i]] = 0;
}

// Adds each pixel's input, times its norm, to the corners of its simplex.
extern "C" __global__ void splat(const int* slots, const float* weights, const float* norms, int pixels, int capacity,
                                 int one_for_all, const float* input, float* values) {
    const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= pixels) return;
    const long long frame = blockIdx.y, lattice = one_for_all ? 0 : frame;
    const float value = input[frame * pixels + pixel] * norms[lattice * pixels + pixel];
    for (int corner = 0; corner < CORNERS; ++corner) {
        const long long at = (lattice * CORNERS + corner) * pixels + pixel;
        atomicAdd(values + frame * capacity + slots[at], weights[at] * value);
    }
}

// A (½, 1, ½) blur along one of the lattice's CORNERS axes, over occupied vertices. Any number of blocks in x.
extern "C" __global__ void blur(const int* occupied, const int* counts, int pixels, int capacity, int one_for_all,
                                const Key* keys, int axis, const float* values, float* blurred) {
    const long long frame = blockIdx.y, lattice = one_for_all ? 0 : frame;
    keys += lattice * capacity;
    values += frame * capacity;
    Key stride = along(axis, CORNERS);
    for (int i = 0; i < D; ++i) stride -= along(i, 1);
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < counts[lattice]; i += gridDim.x * blockDim.x) {
        const int slot = occupied[lattice * CORNERS * pixels + i];
        const float around = value_of(keys[slot] + stride, keys, values, capacity) +
                             value_of(keys[slot] - stride, keys, values, capacity);
        blurred[frame * capacity + slot] = values[slot] + 0.5f * around;
    }
}

// Interpolates each pixel from the corners of its simplex, and multiplies it by its norm and by `gain`.
extern "C" __global__ void slice(const int* slots, const float* weights, const float* norms, int pixels, int capacity,
                                 int one_for_all, const float* values, float gain, float* output) {
    const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= pixels) return;
    const long long frame = blockIdx.y, lattice = one_for_all ? 0 : frame;
    float sum = 0;
    for (int corner = 0; corner < CORNERS; ++corner) {
        const long long at = (lattice * CORNERS + corner) * pixels + pixel;
        sum += weights[at] * values[frame * capacity + slots[at]];
    }
    output[frame * pixels + pixel] = gain * norms[lattice * pixels + pixel] * sum;
}
