// y = activation(x * w + bias + residual) in float32, where x is an image that is unfolded as it is fetched.
//
// A thread sums 8 rows by 8 columns of its block's tile. With `splits` above 1, that many blocks share the
// depth of a tile, and each writes a y of its own.

constexpr int ACROSS = TILE_N / 8, DOWN = TILE_M / 8, THREADS = ACROSS * DOWN;
constexpr int PITCH = TILE_K + 4;  // The padding spreads the rows over the banks of shared memory.
constexpr int STAGE = (TILE_M + TILE_N) * PITCH;
// Threads fetch pieces of four floats, this many rows at a time.
constexpr int PIECES = TILE_K / 4, FETCHED = THREADS / PIECES;

struct Arguments {
    const float *x, *w, *bias, *residual;
    float* y;
    void* fault;
    int64 rows, filters, height, width, channels, depth, tiles_across, splits;
    Axis down, across;
};

INLINE float activate(float x) { return ACTIVATION; }

// A thread's columns are two runs of four, so that its results are stored whole. In shared memory their
// filters are ACROSS rows apart, so that neighbouring threads read neighbouring rows.
INLINE int column_of(int thread, int j) { return j / 4 * 4 * ACROSS + thread * 4 + j % 4; }

extern "C" __global__ void __launch_bounds__(THREADS, 384 / THREADS) run(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(16) float stages[];
    const int rows = a.rows, filters = a.filters, channels = a.channels, depth = a.depth, splits = a.splits;
    const int split = blockIdx.x % splits, tile = blockIdx.x / splits;
    const int m = tile / (int)a.tiles_across * TILE_M, n = tile % (int)a.tiles_across * TILE_N;
    const int all_steps = (depth + TILE_K - 1) / TILE_K;
    const int first_step = all_steps * split / splits, steps = all_steps * (split + 1) / splits - first_step;

    // Rows and filters past the end repeat the last, and their sums are never stored.
    const int own_row = threadIdx.x / PIECES, own_piece = threadIdx.x % PIECES * 4;
    int top[TILE_M / FETCHED], left[TILE_M / FETCHED], corner[TILE_M / FETCHED], filter[TILE_N / FETCHED];
    UNROLLED for (int i = 0; i < TILE_M / FETCHED; i++) {
        const int pixel = min(m + own_row + i * FETCHED, rows - 1), line = pixel / (int)a.across.output;
        const int image = line / (int)a.down.output;
        top[i] = (line - image * (int)a.down.output) * (int)a.down.stride - (int)a.down.before;
        left[i] = (pixel - line * (int)a.across.output) * (int)a.across.stride - (int)a.across.before;
        corner[i] = ((image * (int)a.height + top[i]) * (int)a.width + left[i]) * channels;
    }
    UNROLLED for (int i = 0; i < TILE_N / FETCHED; i++) {
        const int row = own_row + i * FETCHED;
        filter[i] = min(n + column_of(row % ACROSS, row / ACROSS), filters - 1) * depth;
    }
    int k = first_step * TILE_K + own_piece, channel = k % channels;
    int down = k / channels / (int)a.across.kernel, across = k / channels % (int)a.across.kernel;
    auto fetch = [&](int step, int stage) {
        if (step < steps) {
            float* const to = stages + stage * STAGE + own_row * PITCH + own_piece;
            const int lower = down * (int)a.down.dilation, further = across * (int)a.across.dilation;
            const int tap = (lower * (int)a.width + further) * channels + channel;
            UNROLLED for (int i = 0; i < TILE_M / FETCHED; i++) {
                const bool inside = k < depth && unsigned(top[i] + lower) < (unsigned)a.height
                                    && unsigned(left[i] + further) < (unsigned)a.width;
                start_copy(to + i * FETCHED * PITCH, a.x + (inside ? corner[i] + tap : 0), inside);
            }
            UNROLLED for (int i = 0; i < TILE_N / FETCHED; i++)
                start_copy(to + (TILE_M + i * FETCHED) * PITCH, a.w + (k < depth ? filter[i] + k : 0), k < depth);
            k += TILE_K;
            _Pragma("unroll 1") for (channel += TILE_K; channel >= channels; channel -= channels)
                if (++across == (int)a.across.kernel) across = 0, down++;
        }
        commit_copies();
    };
    wait_for_inputs();
    UNROLLED for (int step = 0; step < STAGES - 1; step++) fetch(step, step);

    const int row = threadIdx.x / ACROSS, thread = threadIdx.x % ACROSS;
    float sums[8][8] = {};
    for (int step = 0, stage = 0; step < steps; step++, stage = stage == STAGES - 1 ? 0 : stage + 1) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1, stage ? stage - 1 : STAGES - 1);
        const float *x = stages + stage * STAGE + row * PITCH, *w = stages + stage * STAGE + (TILE_M + thread) * PITCH;
        UNROLLED for (int piece = 0; piece < TILE_K; piece += 4) add_products<DOWN * PITCH, ACROSS * PITCH>(sums, x + piece, w + piece);
    }

    UNROLLED for (int j = 0; j < 8; j += 4) {
        const int column = n + column_of(thread, j);
        if (column >= filters) break;
        const Four bias = a.bias ? *(Four*)(a.bias + column) : Four{};
        // All loads come before the first store, so that they are in flight together.
        Four results[8] = {};
        UNROLLED for (int i = 0; i < 8; i++)
            if (a.residual) results[i] = *(Four*)(a.residual + min(m + row + i * DOWN, rows - 1) * filters + column);
        UNROLLED for (int i = 0; i < 8; i++) {
            UNROLLED for (int e = 0; e < 4; e++) results[i].at[e] = activate(sums[i][j + e] + bias.at[e] + results[i].at[e]);
            if (m + row + i * DOWN < rows) *(Four*)(a.y + (split * rows + m + row + i * DOWN) * filters + column) = results[i];
        }
    }
}
