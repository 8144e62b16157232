// Attention in one pass, with a running softmax. A block takes 64 queries of one head, 16 to a warp, and
// walks the keys 64 at a time. MASK is 0 for none, 1 for one that all queries share, and 2 for any.

constexpr int TILE = 64, THREADS = 128, PIECE = 16 / sizeof(T);
constexpr int PITCH = DEPTH + PIECE;  // The padding spreads the rows over the banks of shared memory.

struct Strides { int64 batch, head, position; };
struct Arguments {
    T *q, *k, *v;
    MASK_TYPE* mask;
    T* y;
    void* fault;
    int64 heads, queries, keys, scale, nan_to_zero;
    Strides of_q, of_k, of_v, of_y, of_mask;
    int64 mask_step;
};

// Where this block works.
struct Place {
    int batch, head, first_query;
    INLINE Place(const Arguments& a) {
        const unsigned blocks_per_head = ((int)a.queries + TILE - 1) / TILE, heads = a.heads;
        first_query = blockIdx.x % blocks_per_head * TILE;
        head = blockIdx.x / blocks_per_head % heads, batch = blockIdx.x / blocks_per_head / heads;
    }
    INLINE int64 start(const Strides& strides) const { return batch * strides.batch + head * strides.head; }
};

// Rows past `count` become zeros.
INLINE void fetch_tile(T* tile, const T* from, int64 stride, int first, int count) {
    UNROLLED for (int i = 0; i < TILE * DEPTH / PIECE / THREADS; i++) {
        const int piece = i * THREADS + threadIdx.x, row = piece / (DEPTH / PIECE), column = piece % (DEPTH / PIECE) * PIECE;
        const bool inside = first + row < count;
        start_copy(tile + row * PITCH + column, from + (inside ? first + row : 0) * stride + column, inside);
    }
}
