// Reduces the middle axis of [outer, length, packs]. A block's x runs along the packs, and its y along the length.

struct Arguments {
    Pack<T, PACK>*x, *y;
    void* fault;
    int64 length, packs, blocks_across, divisor;
};

INLINE float combine(float a, float b) { return LARGEST ? larger(a, b) : a + b; }

extern "C" __global__ void run(const __grid_constant__ Arguments a) {
    __shared__ Pack<float, PACK> partial[THREADS];
    const int64 outer = blockIdx.x / (unsigned)a.blocks_across;
    const int64 pack = (blockIdx.x - outer * a.blocks_across) * blockDim.x + threadIdx.x;
    Pack<float, PACK> result;
    UNROLLED for (int i = 0; i < PACK; i++) result.at[i] = LARGEST ? -INFINITE : 0;
    wait_for_inputs();
    if (pack < a.packs) {
#pragma unroll 4
        for (int position = threadIdx.y; position < a.length; position += blockDim.y) {
            const auto x = a.x[(outer * a.length + position) * a.packs + pack];
            UNROLLED for (int i = 0; i < PACK; i++) result.at[i] = combine(result.at[i], widen(x.at[i]));
        }
    }
    const int own = threadIdx.y * blockDim.x + threadIdx.x;
    for (int half_way = blockDim.y / 2; half_way; half_way /= 2) {
        if (threadIdx.y >= half_way && threadIdx.y < 2 * half_way) partial[own] = result;
        __syncthreads();
        if (threadIdx.y < half_way) {
            const auto other = partial[own + half_way * blockDim.x];
            UNROLLED for (int i = 0; i < PACK; i++) result.at[i] = combine(result.at[i], other.at[i]);
        }
    }
    if (threadIdx.y || pack >= a.packs) return;
    Pack<T, PACK> y;
    UNROLLED for (int i = 0; i < PACK; i++) y.at[i] = convert<T>(result.at[i] / (float)a.divisor);
    a.y[outer * a.packs + pack] = y;
}
