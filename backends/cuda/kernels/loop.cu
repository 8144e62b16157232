// The frame of a generated kernel. A thread takes CHUNKS packs of PACK elements from one row, which LANES
// threads share. With LANES at 0, rows are never combined, and have a thread for each pack.

struct Arguments {
    char* tensors[TENSORS];
    Pack<int64, 2>* fault;
    int64 rows, width, sizes[RANK], strides[TENSORS][RANK + 1], extras[EXTRAS];
};

#define COLUMN ((lane + chunk * LANES) * PACK)
#define EACH_CHUNK UNROLLED for (int chunk = 0; chunk < CHUNKS; chunk++) if (COLUMN < width)
#define EACH_ELEMENT \
    UNROLLED for (int chunk = 0; chunk < CHUNKS; chunk++) UNROLLED for (int i = 0; i < PACK; i++)
#define OWN_ELEMENTS EACH_CHUNK UNROLLED for (int i = 0; i < PACK; i++)
#define STEP_OF(k) a.strides[k][RANK]
#define ADDRESS(T, k) ((T*)a.tensors[k] + offsets[k] + (int64)COLUMN * STEP_OF(k))

template <class T> using Row = Pack<T, PACK>[CHUNKS];

template <class T> INLINE Pack<T, PACK> load_packed(T* from, int64) { return *(Pack<T, PACK>*)from; }
template <class T> INLINE Pack<T, PACK> load_strided(T* from, int64 step) {
    Pack<T, PACK> pack;
    UNROLLED for (int i = 0; i < PACK; i++) pack.at[i] = from[i * step];
    return pack;
}
template <class T> INLINE Pack<T, PACK> load_repeated(T* from, int64) { return load_strided(from, 0); }
template <class T> INLINE void store_packed(T* to, int64, Pack<T, PACK> pack) { *(Pack<T, PACK>*)to = pack; }
template <class T> INLINE void store_strided(T* to, int64 step, Pack<T, PACK> pack) {
    UNROLLED for (int i = 0; i < PACK; i++) to[i * step] = pack.at[i];
}

// `lookup` holds the size, the stride and who to blame. A bad index is reported, and reads element 0.
INLINE int64 look_up(int64 index, const int64* lookup, Pack<int64, 2>* fault) {
    if (index >= -lookup[0] && index < lookup[0]) return (index < 0 ? index + lookup[0] : index) * lookup[1];
    *fault = {{lookup[2], index}};
    return 0;
}

template <bool LARGEST> INLINE float across_warp(float x) {
    UNROLLED for (int distance = 16; distance; distance /= 2) {
        float other = __shfl_xor_sync(~0u, x, distance);
        x = LARGEST ? fmaxf(x, other) : x + other;
    }
    return x;
}

template <bool LARGEST> INLINE float across_row(float x) {
    x = across_warp<LARGEST>(x);
    if (LANES <= 32) return x;
    __shared__ float of_warps[32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
    __syncthreads();
    int warp = threadIdx.x % 32;
    return across_warp<LARGEST>(warp < LANES / 32 ? of_warps[warp] : LARGEST ? -INFINITE : 0.f);
}

INLINE void RMSNormalization(Row<float>& x, Index lane, Index width, float epsilon) {
    float sum = 0;
    OWN_ELEMENTS sum += x[chunk].at[i] * x[chunk].at[i];
    float factor = rsqrtf(across_row<false>(sum) / width + epsilon);
    EACH_ELEMENT x[chunk].at[i] *= factor;
}

INLINE void LayerNormalization(Row<float>& x, Index lane, Index width, float epsilon) {
    float sum = 0;
    OWN_ELEMENTS sum += x[chunk].at[i];
    float mean = across_row<false>(sum) / width;
    EACH_ELEMENT x[chunk].at[i] -= mean;
    RMSNormalization(x, lane, width, epsilon);
}

INLINE void subtract_largest(Row<float>& x, Index lane, Index width) {
    float largest = -INFINITE;
    OWN_ELEMENTS largest = fmaxf(largest, x[chunk].at[i]);
    largest = across_row<true>(largest);
    EACH_ELEMENT x[chunk].at[i] -= largest;
}

INLINE void Softmax(Row<float>& x, Index lane, Index width, float) {
    subtract_largest(x, lane, width);
    float sum = 0;
    OWN_ELEMENTS sum += x[chunk].at[i] = expf(x[chunk].at[i]);
    float factor = 1 / across_row<false>(sum);
    EACH_ELEMENT x[chunk].at[i] *= factor;
}

INLINE void LogSoftmax(Row<float>& x, Index lane, Index width, float) {
    subtract_largest(x, lane, width);
    // The largest element's share of 1 is kept apart, or it would swallow the small ones.
    float peaks = 0, rest = 0;
    OWN_ELEMENTS (x[chunk].at[i] == 0 ? peaks : rest) += expf(x[chunk].at[i]);
    peaks = across_row<false>(peaks);
    float shift = log1pf(across_row<false>(rest) + (peaks - 1));
    EACH_ELEMENT x[chunk].at[i] -= shift;
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments a) {
    const Index thread = blockIdx.x * (Index)THREADS + threadIdx.x, width = a.width;
    const Index lanes = LANES ? LANES : width / PACK, lane = thread % lanes;
    Index row = thread / lanes;
    if (row >= a.rows) return;
    int64 offsets[TENSORS] = {};
    UNROLLED for (int axis = RANK - 1; axis >= 0; axis--) {
        Index size = a.sizes[axis], position = axis ? row % size : row;
        row /= size;
        UNROLLED for (int k = 0; k < TENSORS; k++) offsets[k] += position * a.strides[k][axis];
    }
    BODY
}
