// SLIC (Achanta et al., 2012) as scikit-image runs it, and sums over its superpixels.
// Compiled with MAX_NODES, TILE and COLOUR_UNIT.

// A superpixel's running totals: pixels, y, x, then L, a, b in steps of 1 / COLOUR_UNIT. They are whole
// numbers, so the order of the atomic additions cannot change a label.
constexpr int TOTALS = 6;

__device__ float linear_light(unsigned char value) {
    const float v = value / 255.0f;
    return v > 0.04045f ? powf((v + 0.055f) / 1.055f, 2.4f) : v / 12.92f;
}

__device__ float lightness_curve(float t) { return t > 0.008856f ? cbrtf(t) : 7.787f * t + 16.0f / 116.0f; }

// sRGB to CIELAB under D65. Grid: pixels of the whole batch.
extern "C" __global__ void to_lab(const unsigned char* image, float* lab, int pixels) {
    const long long pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= pixels) return;
    const unsigned char* rgb = image + 3 * pixel;
    const float r = linear_light(rgb[0]), g = linear_light(rgb[1]), b = linear_light(rgb[2]);
    const float x = lightness_curve((0.412453f * r + 0.357580f * g + 0.180423f * b) / 0.95047f);
    const float y = lightness_curve(0.212671f * r + 0.715160f * g + 0.072169f * b);
    const float z = lightness_curve((0.019334f * r + 0.119193f * g + 0.950227f * b) / 1.08883f);
    lab[3 * pixel] = 116 * y - 16;
    lab[3 * pixel + 1] = 500 * (x - y);
    lab[3 * pixel + 2] = 200 * (y - z);
}

struct Centre {
    float y, x, colour[3];
    int node;

    // Whether the pixels from (top, left) to (bottom, right) meet the window that this centre may claim.
    __device__ bool reaches(int top, int left, int bottom, int right, int step) const {
        return bottom >= (int)(y - 2 * step) && top <= (int)(y + 2 * step) &&
               right >= (int)(x - 2 * step) && left <= (int)(x + 2 * step);
    }
};

// One k-means iteration: labels from the centres in `before`, and their new totals added to `after`.
// Grid: tiles across, tiles down, images; TILE × TILE threads.
extern "C" __global__ void assign(const float* lab, const long long* before, long long* after, int* labels,
                                  int height, int width, int nodes, int step, float compactness) {
    __shared__ Centre nearby[MAX_NODES];
    __shared__ int totals[MAX_NODES * TOTALS];
    __shared__ int count;
    const int thread = threadIdx.x, top = blockIdx.y * TILE, left = blockIdx.x * TILE;
    before += (long long)blockIdx.z * nodes * TOTALS;
    after += (long long)blockIdx.z * nodes * TOTALS;

    if (thread == 0) count = 0;
    for (int i = thread; i < nodes * TOTALS; i += TILE * TILE) totals[i] = 0;
    __syncthreads();
    for (int node = thread; node < nodes; node += TILE * TILE) {
        const long long* own = before + node * TOTALS;
        if (own[0] == 0) continue;
        const float area = (float)own[0];
        Centre centre = {own[1] / area, own[2] / area, {}, node};
        if (!centre.reaches(top, left, top + TILE - 1, left + TILE - 1, step)) continue;
        for (int c = 0; c < 3; ++c) centre.colour[c] = own[3 + c] / (area * COLOUR_UNIT);
        nearby[atomicAdd(&count, 1)] = centre;
    }
    __syncthreads();

    const int y = top + thread / TILE, x = left + thread % TILE;
    if (y < height && x < width) {
        const long long pixel = ((long long)blockIdx.z * height + y) * width + x;
        const float colour[3] = {lab[3 * pixel], lab[3 * pixel + 1], lab[3 * pixel + 2]};
        const float space_weight = compactness * compactness / (step * step);
        float nearest = 3e38f;
        int label = labels[pixel];  // kept if no window reaches the pixel
        for (int i = 0; i < count; ++i) {
            const Centre centre = nearby[i];
            if (!centre.reaches(y, x, y, x, step)) continue;
            float distance = space_weight * ((centre.y - y) * (centre.y - y) + (centre.x - x) * (centre.x - x));
            for (int c = 0; c < 3; ++c) distance += (colour[c] - centre.colour[c]) * (colour[c] - centre.colour[c]);
            if (distance < nearest || (distance == nearest && centre.node < label)) {
                nearest = distance;
                label = centre.node;
            }
        }
        labels[pixel] = label;
        int* own = totals + label * TOTALS;
        atomicAdd(own, 1);
        atomicAdd(own + 1, y);
        atomicAdd(own + 2, x);
        for (int c = 0; c < 3; ++c) atomicAdd(own + 3 + c, (int)rintf(colour[c] * COLOUR_UNIT));
    }
    __syncthreads();
    for (int i = thread; i < nodes * TOTALS; i += TILE * TILE)
        if (totals[i] != 0) atomicAdd((unsigned long long*)after + i, (unsigned long long)(long long)totals[i]);
}

// Adds each image's values to its superpixels' sums. Grid: any number of blocks, images.
extern "C" __global__ void pool(const int* labels, const float* values, float* sums, int pixels, int nodes) {
    __shared__ float partial[MAX_NODES];
    const long long start = (long long)blockIdx.y * pixels;
    for (int node = threadIdx.x; node < nodes; node += blockDim.x) partial[node] = 0;
    __syncthreads();
    for (int pixel = blockIdx.x * blockDim.x + threadIdx.x; pixel < pixels; pixel += gridDim.x * blockDim.x)
        atomicAdd(partial + labels[start + pixel], values[start + pixel]);
    __syncthreads();
    for (int node = threadIdx.x; node < nodes; node += blockDim.x)
        if (partial[node] != 0) atomicAdd(sums + blockIdx.y * nodes + node, partial[node]);
}
