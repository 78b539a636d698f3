// The linear system of manifold ranking, by conjugate gradients with the diagonal as preconditioner.
// Compiled with MAX_NODES, after sums.cuh.

constexpr int NEIGHBOURS = 8;
constexpr int MAX_STEPS = 300;  // the condition number is at most 200 by default, which takes about 100

// One block for an image and one thread for a node. Threads past the last node solve 1·f = 0.
extern "C" __global__ void solve(const float* diagonals, const float* couplings, const int* neighbours,
                                 const float* right, float* scores, int nodes) {
    __shared__ float directions[MAX_NODES];
    const int node = threadIdx.x, at = blockIdx.x * nodes + node;
    const bool real = node < nodes;
    float coupling[NEIGHBOURS];
    int neighbour[NEIGHBOURS];
    for (int j = 0; j < NEIGHBOURS; ++j) {
        coupling[j] = real ? couplings[(blockIdx.x * NEIGHBOURS + j) * nodes + node] : 0;
        neighbour[j] = real ? neighbours[j * nodes + node] : node;
    }
    const float diagonal = real ? diagonals[at] : 1;

    float score = 0, residual = real ? right[at] : 0, direction = residual / diagonal;
    float energy = block_sum(residual * direction);
    const float enough = fmaxf(1e-13f * energy, 1e-30f);
    for (int step = 0; step < MAX_STEPS && energy > enough; ++step) {
        directions[node] = direction;
        __syncthreads();
        float product = diagonal * direction;
        for (int j = 0; j < NEIGHBOURS; ++j) product -= coupling[j] * directions[neighbour[j]];
        const float length = energy / block_sum(direction * product);
        score += length * direction;
        residual -= length * product;
        const float next = block_sum(residual * residual / diagonal);
        direction = residual / diagonal + next / energy * direction;
        energy = next;
    }
    if (real) scores[at] = score;
}
