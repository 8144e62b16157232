// What the kernels that work on tiles in shared memory have in common.

struct Axis { int64 output, kernel, stride, dilation, before; };
using Four = Pack<float, 4>;

INLINE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Sixteen bytes to shared memory, or zeros unless `inside`.
INLINE void start_copy(void* to, const void* from, bool inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(inside ? 16 : 0) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Adds four more terms to the dot product of each row of x with each row of w.
template <int X_STEP, int W_STEP, int ROWS, int COLUMNS>
INLINE void add_products(float (&sums)[ROWS][COLUMNS], const float* x, const float* w) {
    Four left[ROWS];
    UNROLLED for (int i = 0; i < ROWS; i++) left[i] = *(Four*)(x + i * X_STEP);
    UNROLLED for (int j = 0; j < COLUMNS; j++) {
        const Four right = *(Four*)(w + j * W_STEP);
        UNROLLED for (int e = 0; e < 4; e++) UNROLLED for (int i = 0; i < ROWS; i++) sums[i][j] += left[i].at[e] * right.at[e];
    }
}
