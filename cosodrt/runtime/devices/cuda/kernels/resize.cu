// Resizing of frames and maps of mixed sizes: one launch for a batch, one thread for an output pixel.
// Compiled with TABLE_ROWS.

struct Frame {
    const unsigned char* pixels;
    long long height, width, row_stride, column_stride, channel_stride;
};

struct Map {
    unsigned char* pixels;
    long long height, width;
};

template <class Row>
struct Table {
    Row rows[TABLE_ROWS];
};

// On an axis where an old pixel is `new_length` long and a new one `old_length`, all overlaps are whole. The
// product of the two lengths fits in 32 bits, whose division is much faster than that of 64.
struct Span {
    unsigned begin, end, new_length;
    int first, last;

    __device__ Span(unsigned index, unsigned old_length, unsigned length)
        : begin(index * old_length), end(begin + old_length), new_length(length), first(begin / length),
          last((end - 1) / length) {}

    __device__ float overlap(unsigned old_index) const {
        return (float)(min(end, (old_index + 1) * new_length) - max(begin, old_index * new_length));
    }
};

// Each output pixel is the mean of the area that it covers. Grid: pixels, frames.
extern "C" __global__ void downscale(const Table<Frame> frames, unsigned char* batch, int height, int width) {
    const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= height * width) return;
    const Frame frame = frames.rows[blockIdx.y];
    const Span rows(pixel / width, frame.height, height), columns(pixel % width, frame.width, width);

    float total[3] = {0, 0, 0};
    for (int y = rows.first; y <= rows.last; ++y) {
        float line[3] = {0, 0, 0};
        for (int x = columns.first; x <= columns.last; ++x) {
            const unsigned char* source = frame.pixels + y * frame.row_stride + x * frame.column_stride;
            const float weight = columns.overlap(x);
            for (int c = 0; c < 3; ++c) line[c] += weight * source[c * frame.channel_stride];
        }
        const float weight = rows.overlap(y);
        for (int c = 0; c < 3; ++c) total[c] += weight * line[c];
    }
    unsigned char* target = batch + ((long long)blockIdx.y * height * width + pixel) * 3;
    const float area = (float)(frame.height * frame.width);
    for (int c = 0; c < 3; ++c) target[c] = (unsigned char)fminf(rintf(total[c] / area), 255);
}

struct Taps {
    int low, high;
    float fraction;

    __device__ Taps(int index, int new_length, int old_length) {
        const float place = fmaxf((index + 0.5f) * old_length / new_length - 0.5f, 0);
        low = min((int)place, old_length - 1);
        high = min(low + 1, old_length - 1);
        fraction = place - low;
    }

    __device__ float blend(float at_low, float at_high) const { return at_low + fraction * (at_high - at_low); }
};

// Bilinear, with pixel centres at halves. Grid: any number of blocks, maps.
extern "C" __global__ void upscale(const unsigned char* batch, int height, int width, const Table<Map> maps) {
    const Map map = maps.rows[blockIdx.y];
    const int new_height = (int)map.height, new_width = (int)map.width;
    const unsigned char* source = batch + (long long)blockIdx.y * height * width;
    for (int pixel = blockIdx.x * blockDim.x + threadIdx.x; pixel < new_height * new_width;
         pixel += gridDim.x * blockDim.x) {
        const Taps y(pixel / new_width, new_height, height), x(pixel % new_width, new_width, width);
        const unsigned char *upper = source + y.low * width, *lower = source + y.high * width;
        const float value = y.blend(x.blend(upper[x.low], upper[x.high]), x.blend(lower[x.low], lower[x.high]));
        map.pixels[pixel] = (unsigned char)rintf(value);
    }
}

// The old pixels that a new one is made of along one axis: the area that it covers, or its two neighbours.
struct Window {
    Span span;
    Taps taps;
    bool downscales;
    int first, last;

    __device__ Window(int index, int old_length, int new_length)
        : span(index, old_length, new_length), taps(index, new_length, old_length), downscales(new_length < old_length),
          first(downscales ? span.first : taps.low), last(downscales ? span.last : taps.high) {}

    __device__ float weight(int old_index) const {
        if (downscales) return span.overlap(old_index) / (span.end - span.begin);
        return taps.blend(old_index == taps.low, old_index == taps.high);
    }
};

// Float maps to another size. Grid: new pixels, maps.
extern "C" __global__ void resample(const float* maps, int height, int width, float* result, int new_height,
                                    int new_width) {
    const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= new_height * new_width) return;
    const Window rows(pixel / new_width, height, new_height), columns(pixel % new_width, width, new_width);
    const float* map = maps + (long long)blockIdx.y * height * width;
    float total = 0;
    for (int y = rows.first; y <= rows.last; ++y) {
        float line = 0;
        for (int x = columns.first; x <= columns.last; ++x) line += columns.weight(x) * map[y * width + x];
        total += rows.weight(y) * line;
    }
    result[(long long)blockIdx.y * new_height * new_width + pixel] = total;
}
