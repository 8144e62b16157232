// y = activation(x * w + bias + residual) on Hopper, where x is a matrix or an image that the copy engine unfolds.
//
// Two warps feed a ring of stages in shared memory, and WARPGROUPS groups of four warps multiply from it.
// A tile's last stage carries its residual in and its result out, unless those are WIDE, as float32 is too
// large for a stage. A block takes every gridDim.x-th tile, or, where tiles are few, the gridDim.y blocks of
// a cluster share the depth of one.

constexpr int TILE_M = 64 * WARPGROUPS, ROW_BYTES = 128, TILE_K = ROW_BYTES / sizeof(T), CONSUMERS = 128 * WARPGROUPS;
constexpr int X_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = X_BYTES + TILE_N * ROW_BYTES;
// Results move in boxes whose rows are no longer than the swizzle.
constexpr int BOX_N = TILE_N < 64 ? TILE_N : 64, BOX_ROW_BYTES = BOX_N * 2, BOX_BYTES = TILE_M * BOX_ROW_BYTES;
static_assert(TILE_M * TILE_N * 2 <= STAGE_BYTES, "a tile's result must fit a stage");

struct alignas(64) TensorMap { int64 opaque[16]; };
struct Arguments {
    TensorMap x, w, residual, y;
    const unsigned* bias;
    const float* wide_residual;
    float* wide_y;
    void* fault;
    int64 tiles, tiles_across, rows, filters, channels, depth, stages, has_residual, unfolds;
    Axis down, across;
};

INLINE void initialize(unsigned barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
INLINE void arrive(unsigned barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
INLINE void expect(unsigned barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
INLINE void wait(unsigned barrier, int phase) {
    for (int done = 0; !done;)
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(barrier), "r"(phase) : "memory");
}
INLINE void load_box(unsigned to, const TensorMap& map, int column, int row, unsigned barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}
INLINE bool is_elected() {
    int elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}
// Tells the compiler that a whole warp agrees on a value, which the copy engine's operands must.
INLINE unsigned uniform(unsigned value) { return __shfl_sync(~0u, value, 0); }
INLINE unsigned in_first_block(unsigned address) {
    asm("mapa.shared::cluster.u32 %0, %0, 0;" : "+r"(address));
    return address;
}
// Rows of 128 swizzled bytes, in groups of eight that are 1024 bytes apart.
INLINE unsigned long long describe(unsigned address) {
    return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}
INLINE float activate(float x) { return ACTIVATION; }

struct Ring {
    unsigned memory, barriers;
    int count, stage, phase;
    INLINE unsigned data() const { return memory + stage * STAGE_BYTES; }
    INLINE unsigned full() const { return barriers + stage * 16; }
    INLINE unsigned empty() const { return full() + 8; }
    INLINE void advance() { if (++stage == count) stage = 0, phase ^= 1; }
    INLINE void pass_result() { if (!WIDE) advance(); }
};

// A place along the depth: TILE_K channels of one tap.
struct Cursor {
    int channel, tap, across, down;
    INLINE Cursor(const Arguments& a, int step) {
        const int steps_per_tap = ((int)a.channels + TILE_K - 1) / TILE_K;
        channel = step % steps_per_tap * TILE_K, tap = step / steps_per_tap;
        across = tap % (int)a.across.kernel, down = tap / (int)a.across.kernel;
    }
    INLINE void advance(const Arguments& a) {
        if ((channel += TILE_K) < (int)a.channels) return;
        channel = 0, tap++;
        if (++across == (int)a.across.kernel) across = 0, down++;
    }
};

// Weights are constants, so this warp runs ahead while the kernel before is still at work.
INLINE void feed_weights(const Arguments& a, Ring ring, int first_step, int steps) {
    for (int tile = blockIdx.x; tile < (int)a.tiles; tile += gridDim.x, ring.pass_result()) {
        const int n = tile % (int)a.tiles_across * TILE_N;
        Cursor at(a, first_step);
        for (int step = 0; step < steps; step++, at.advance(a), ring.advance()) {
            wait(ring.empty(), ring.phase ^ 1);
            if (!is_elected()) continue;
            expect(ring.full(), STAGE_BYTES - X_BYTES);
            load_box(ring.data() + X_BYTES, a.w, at.tap * (int)a.channels + at.channel, n, ring.full());
        }
        if (WIDE) continue;
        wait(ring.empty(), ring.phase ^ 1);
        if (is_elected()) arrive(ring.full());
    }
}

template <bool UNFOLDS> INLINE void feed_inputs(const Arguments& a, Ring ring, int first_step, int steps) {
    if (is_elected()) {
        asm volatile("prefetch.tensormap [%0];" ::"l"(&a.x));
        if (!WIDE) asm volatile("prefetch.tensormap [%0];" ::"l"(&a.y));
        if (!WIDE && a.has_residual) asm volatile("prefetch.tensormap [%0];" ::"l"(&a.residual));
    }
    const Cursor first(a, first_step);
    for (int tile = blockIdx.x; tile < (int)a.tiles; tile += gridDim.x, ring.pass_result()) {
        const int m = tile / (int)a.tiles_across * TILE_M, n = tile % (int)a.tiles_across * TILE_N;
        const int line = m / (int)a.across.output, image = line / (int)a.down.output;
        const int left = (m - line * (int)a.across.output) * (int)a.across.stride - (int)a.across.before;
        const int top = (line - image * (int)a.down.output) * (int)a.down.stride - (int)a.down.before;
        if (tile == blockIdx.x) wait_for_inputs();
        Cursor at = first;
        for (int step = 0; step < steps; step++, at.advance(a), ring.advance()) {
            wait(ring.empty(), ring.phase ^ 1);
            if (!is_elected()) continue;
            expect(ring.full(), X_BYTES);
            if (!UNFOLDS)
                load_box(ring.data(), a.x, at.channel, m, ring.full());
            else
                asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
                             " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
                             ::"r"(ring.data()), "l"(&a.x), "r"(at.channel), "r"(left), "r"(top), "r"(image),
                             "r"(ring.full()), "h"((unsigned short)(at.across * (int)a.across.dilation)),
                             "h"((unsigned short)(at.down * (int)a.down.dilation)) : "memory");
        }
        if (WIDE || blockIdx.y) continue;
        wait(ring.empty(), ring.phase ^ 1);
        if (!is_elected()) continue;
        expect(ring.full(), a.has_residual ? TILE_M * TILE_N * 2 : 0);
        if (a.has_residual)
            UNROLLED for (int box = 0; box < TILE_N / BOX_N; box++)
                load_box(ring.data() + box * BOX_BYTES, a.residual, n + box * BOX_N, m, ring.full());
    }
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
// Keeps the compiler from moving other uses of the sums among the tensor cores' own.
INLINE void settle(float (&sums)[TILE_N / 2]) {
    UNROLLED for (int i = 0; i < TILE_N / 2; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

// A lone warpgroup keeps one step in flight. Two cover for each other, and give their stages back sooner.
INLINE void multiply(float (&sums)[TILE_N / 2], Ring& ring, int warp, int steps) {
    constexpr int IN_FLIGHT = WARPGROUPS == 1;
    unsigned previous = 0;
    __builtin_assume(steps > 0);
    for (int step = 0; step < steps; step++, ring.advance()) {
        const auto x = describe(ring.data() + warp / 4 * 64 * ROW_BYTES), w = describe(ring.data() + X_BYTES);
        wait(ring.full(), ring.phase);
        wgmma_fence();
        UNROLLED for (int k = 0; k < ROW_BYTES / 32; k++) WGMMA(sums, x + 2 * k, w + 2 * k);
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(IN_FLIGHT) : "memory");
        if (step >= IN_FLIGHT && threadIdx.x % 32 == 0) arrive(IN_FLIGHT ? previous : ring.empty());
        previous = ring.empty();
    }
    if (IN_FLIGHT) {
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        if (threadIdx.x % 32 == 0) arrive(previous);
    }
    settle(sums);
}

// The other blocks of a cluster send their sums to the first, which adds them in a fixed order.
INLINE void combine(float (&sums)[TILE_N / 2], unsigned area, unsigned arrived) {
    auto slot = [&](int block, int j) { return area + (((block - 1) * (TILE_N / 8) + j) * CONSUMERS + threadIdx.x) * 16; };
    if (blockIdx.y) {
        UNROLLED for (int j = 0; j < TILE_N / 8; j++)
            asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                         ::"r"(in_first_block(slot(blockIdx.y, j))), "f"(sums[4 * j]), "f"(sums[4 * j + 1]),
                         "f"(sums[4 * j + 2]), "f"(sums[4 * j + 3]), "r"(in_first_block(arrived)) : "memory");
        return;
    }
    wait(arrived, 0);
    for (int block = 1; block < gridDim.y; block++)
        UNROLLED for (int j = 0; j < TILE_N / 8; j++) {
            const float4 part = *(float4*)__cvta_shared_to_generic(slot(block, j));
            sums[4 * j] += part.x, sums[4 * j + 1] += part.y, sums[4 * j + 2] += part.z, sums[4 * j + 3] += part.w;
        }
}

template <bool RESIDUAL> INLINE void finish(const float (&sums)[TILE_N / 2], const unsigned (&bias)[TILE_N / 8], unsigned stage) {
    const int lane = threadIdx.x % 32;
    UNROLLED for (int j = 0; j < TILE_N / 8; j++) UNROLLED for (int lower = 0; lower < 2; lower++) {
        unsigned offset = (threadIdx.x / 32 * 16 + lane / 4 + lower * 8) * BOX_ROW_BYTES + j * 8 % BOX_N * 2 + lane % 4 * 4;
        offset ^= (offset >> 7) % (BOX_ROW_BYTES / 16) << 4;
        unsigned& pair = *(unsigned*)__cvta_shared_to_generic(stage + j * 8 / BOX_N * BOX_BYTES + offset);
        float low = sums[4 * j + 2 * lower] + low_of(bias[j]), high = sums[4 * j + 2 * lower + 1] + high_of(bias[j]);
        if (RESIDUAL) low += low_of(pair), high += high_of(pair);
        pair = pack_pair(activate(low), activate(high));
    }
}

INLINE void make_tile(const Arguments& a, Ring& ring, unsigned arrived, int warp, int steps, int m, int n) {
    unsigned bias[TILE_N / 8];
    UNROLLED for (int j = 0; j < TILE_N / 8; j++)
        bias[j] = a.bias && n + j * 8 < (int)a.filters ? a.bias[n / 2 + j * 4 + threadIdx.x % 4] : 0;
    float sums[TILE_N / 2] = {};
    multiply(sums, ring, warp, steps);
    if (gridDim.y > 1) combine(sums, ring.memory + ring.count * STAGE_BYTES, arrived);
    if (blockIdx.y) return;

    wait(ring.full(), ring.phase);
    a.has_residual ? finish<true>(sums, bias, ring.data()) : finish<false>(sums, bias, ring.data());
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (is_elected()) {  // Each warp stores its own 16 rows, and so waits for no other.
        const int row = warp * 16;
        UNROLLED for (int box = 0; box < TILE_N / BOX_N; box++)
            asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                         ::"l"(&a.y), "r"(n + box * BOX_N), "r"(m + row),
                         "r"(ring.data() + box * BOX_BYTES + row * BOX_ROW_BYTES) : "memory");
        asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
        arrive(ring.empty());
    }
    __syncwarp();
}

// Calls `use` with each pair of this thread's sums that lies in the result, and the pair's row and column.
template <class Use> INLINE void each_pair(const Arguments& a, float (&sums)[TILE_N / 2], int m, int n, Use use) {
    UNROLLED for (int lower = 0; lower < 2; lower++) UNROLLED for (int j = 0; j < TILE_N / 8; j++) {
        const int row = m + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + lower * 8, column = n + threadIdx.x % 4 * 2 + j * 8;
        if (row < (int)a.rows && column < (int)a.filters) use(sums[4 * j + 2 * lower], sums[4 * j + 2 * lower + 1], row, column);
    }
}

// The sums start from the residual, which so arrives while the first stages do.
INLINE void make_wide_tile(const Arguments& a, Ring& ring, unsigned arrived, int warp, int steps, int m, int n) {
    float sums[TILE_N / 2] = {};
    if (a.has_residual && !blockIdx.y) {
        wait_for_inputs();
        each_pair(a, sums, m, n, [&](float& low, float& high, int row, int column) {
            const float2 pair = *(float2*)(a.wide_residual + row * a.filters + column);
            low = pair.x, high = pair.y;
        });
    }
    multiply(sums, ring, warp, steps);
    if (gridDim.y > 1) combine(sums, ring.memory + ring.count * STAGE_BYTES, arrived);
    if (blockIdx.y) return;
    if (a.bias)
        each_pair(a, sums, m, n, [&](float& low, float& high, int, int column) {
            const float2 pair = *(float2*)(a.bias + column);
            low += pair.x, high += pair.y;
        });
    each_pair(a, sums, m, n, [&](float low, float high, int row, int column) {
        *(float2*)(a.wide_y + row * a.filters + column) = {activate(low), activate(high)};
    });
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 64, 2) run(const __grid_constant__ Arguments a) {
    extern __shared__ char memory[];
    __shared__ int64 barriers[2 * MOST_STAGES + 1];
    Ring ring = {uniform(shared_address(memory) + 1023 & ~1023u), uniform(shared_address(barriers)), (int)a.stages, 0, 0};
    const unsigned arrived = ring.barriers + 16 * MOST_STAGES;
    if (threadIdx.x < 2 * MOST_STAGES + 1) {
        initialize(ring.barriers + 8 * threadIdx.x, threadIdx.x % 2 ? CONSUMERS / 32 : threadIdx.x < 2 * MOST_STAGES ? 2 : 1);
        if (threadIdx.x == 2 * MOST_STAGES) expect(arrived, (gridDim.y - 1) * TILE_M * TILE_N * 4);
        asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    if (gridDim.y > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");

    const int first_step = (int)a.depth * blockIdx.y / gridDim.y;
    const int steps = (int)a.depth * (blockIdx.y + 1) / gridDim.y - first_step;
    const int warp = uniform(threadIdx.x / 32);
    if (warp > CONSUMERS / 32) return feed_weights(a, ring, first_step, steps);
    if (warp == CONSUMERS / 32)
        return a.unfolds ? feed_inputs<true>(a, ring, first_step, steps) : feed_inputs<false>(a, ring, first_step, steps);
    for (int tile = blockIdx.x; tile < (int)a.tiles; tile += gridDim.x, ring.pass_result()) {
        const int m = tile / (int)a.tiles_across * TILE_M, n = tile % (int)a.tiles_across * TILE_N;
        if constexpr (WIDE) make_wide_tile(a, ring, arrived, warp, steps, m, n);
        else make_tile(a, ring, arrived, warp, steps, m, n);
    }
}
