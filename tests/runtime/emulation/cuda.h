// Enough of CUDA to run the kernels' own source on a CPU. A block's threads are coroutines that take
// turns at barriers. This checks arithmetic and indexing; it says nothing of speed or of races between warps.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <csetjmp>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
using std::max;
using std::min;

struct Index {
    unsigned x, y, z;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

template <class T>
T atomicAdd(T* place, T value) { return std::exchange(*place, *place + value); }

template <class T>
T atomicCAS(T* place, T expected, T value) { return std::exchange(*place, *place == expected ? value : *place); }

namespace emulation {

enum Status { OK, WRONG_ARGUMENTS, DIVERGENT_BARRIER };
constexpr size_t STACK = 1 << 15;

// A thread gets its stack from makecontext. After that it is switched by _longjmp, which needs no system call.
struct Thread {
    ucontext_t context;
    jmp_buf resume;
    std::vector<char> stack = std::vector<char>(STACK);
    bool started = false, finished;
    float offered[2];
    unsigned shuffles;
};
static Thread threads[1024];
static jmp_buf scheduler;
static std::function<void()> body;

__attribute__((noinline)) static void pause_thread() {
    if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

static void run_thread() {
    for (;;) {
        body();
        threads[threadIdx.x].finished = true;
        pause_thread();
    }
}

__attribute__((noinline)) static void resume_thread(Thread& thread) {
    if (_setjmp(scheduler)) return;
    if (std::exchange(thread.started, true)) _longjmp(thread.resume, 1);
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, STACK};
    makecontext(&thread.context, run_thread, 0);
    setcontext(&thread.context);
}

// The order of the threads alternates between barriers, so that a missing one shows as a wrong result.
static Status run_block_with_barriers() {
    for (unsigned i = 0; i < blockDim.x; ++i) threads[i].finished = false, threads[i].shuffles = 0;
    for (unsigned turn = blockIdx.x;; ++turn) {
        unsigned finished = 0;
        for (unsigned i = 0; i < blockDim.x; ++i) {
            threadIdx.x = turn % 2 ? i : blockDim.x - 1 - i;
            resume_thread(threads[threadIdx.x]);
            finished += threads[threadIdx.x].finished;
        }
        if (finished) return finished == blockDim.x ? OK : DIVERGENT_BARRIER;
    }
}

// `text` is a NumPy kind and size, after "*" for an array. A struct is passed by value, as "V" and its size.
template <class T>
bool described_by(const char* text) {
    using Element = std::remove_cv_t<std::remove_pointer_t<T>>;
    if (std::is_pointer_v<T> != (*text == '*')) return false;
    if (std::is_class_v<Element>) return *text == 'V' && atoi(text + 1) == sizeof(Element);
    const char kind = std::is_floating_point_v<Element> ? 'f' : std::is_signed_v<Element> ? 'i' : 'u';
    text += std::is_pointer_v<T>;
    return text[0] == kind && text[1] == '0' + sizeof(Element);
}

template <class... T, size_t... I>
Status launch(void (*kernel)(T...), void** values, const char** types, const Index* shape, bool barriers,
              std::index_sequence<I...>) {
    if (!(described_by<T>(types[I]) && ...)) return WRONG_ARGUMENTS;
    body = [&] { kernel(*(T*)values[I]...); };
    gridDim = shape[0];
    blockDim = shape[1];
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
                if (barriers && run_block_with_barriers() != OK) return DIVERGENT_BARRIER;
                for (threadIdx.x = 0; !barriers && threadIdx.x < blockDim.x; ++threadIdx.x) body();
            }
    return OK;
}

template <class... T>
Status launch(void (*kernel)(T...), void** values, const char** types, size_t count, const Index* shape,
              bool barriers) {
    if (count != sizeof...(T)) return WRONG_ARGUMENTS;
    return launch(kernel, values, types, shape, barriers, std::index_sequence_for<T...>());
}

}  // namespace emulation

static void __syncthreads() { emulation::pause_thread(); }

// Here this is a barrier for the whole block, so all of a block's warps must shuffle equally often.
static float __shfl_xor_sync(unsigned, float value, int distance) {
    const unsigned slot = emulation::threads[threadIdx.x].shuffles++ % 2;
    emulation::threads[threadIdx.x].offered[slot] = value;
    __syncthreads();
    return emulation::threads[threadIdx.x ^ distance].offered[slot];
}

#define EXPORT(name, barriers)                                                                             \
    extern "C" int launch_##name(void** values, const char** types, int count, const Index* shape) {       \
        return emulation::launch(name, values, types, count, shape, barriers);                             \
    }
