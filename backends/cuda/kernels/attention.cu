// Attention on tensor cores, for 16-bit types.

#define LOAD_MATRICES(r, from, how) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(from)) : "memory")

INLINE void multiply_add(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

extern "C" __global__ void __launch_bounds__(THREADS, DEPTH > 64 ? 2 : DEPTH > 32 ? 4 : 5) run(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(16) T tiles[];  // The queries, and then two pairs of keys and values.
    const int queries = a.queries, keys = a.keys, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const Place place(a);
    const int first_query = place.first_query;
    auto keys_of = [&](int first) { return tiles + (1 + first / TILE % 2 * 2) * TILE * PITCH; };
    auto fetch_keys = [&](int first) {
        if (first < keys) {
            fetch_tile(keys_of(first), a.k + place.start(a.of_k), a.of_k.position, first, keys);
            fetch_tile(keys_of(first) + TILE * PITCH, a.v + place.start(a.of_v), a.of_v.position, first, keys);
        }
        commit_copies();
    };
    // What is added to all the scores of one key. Keys past the end get no share.
    __shared__ __align__(8) float of_keys[2][TILE];
    const MASK_TYPE* const mask = a.mask + place.start(a.of_mask);
    auto added_to = [&](int key) { return key >= keys ? -INFINITE : MASK == 1 ? widen(mask[key * a.mask_step]) : 0.f; };
    wait_for_inputs();
    fetch_tile(tiles, a.q + place.start(a.of_q), a.of_q.position, first_query, queries);
    fetch_keys(0);
    if (threadIdx.x < TILE) of_keys[0][threadIdx.x] = added_to(threadIdx.x);

    // A thread holds two columns in every eight, of rows lane / 4 and lane / 4 + 8 of its warp.
    T* const own_rows = tiles + warp * 16 * PITCH;
    const float scale = number_as_float(a.scale);
    float result[DEPTH / 8][4] = {}, largest[2] = {-INFINITE, -INFINITE}, total[2] = {};
    for (int first = 0; first < keys; first += TILE) {
        fetch_keys(first + TILE);
        const float added_next = threadIdx.x < TILE ? added_to(first + TILE + threadIdx.x) : 0;
        wait_for_copies<1>();
        __syncthreads();

        const T *k = keys_of(first), *v = k + TILE * PITCH;
        float scores[TILE / 8][4] = {};
        UNROLLED for (int d = 0; d < DEPTH; d += 16) {
            unsigned q[4], pair[4];
            LOAD_MATRICES(q, own_rows + lane % 16 * PITCH + d + lane / 16 * 8, "");
            UNROLLED for (int j = 0; j < TILE / 8; j += 2) {
                LOAD_MATRICES(pair, k + (j * 8 + lane % 8 + lane / 16 * 8) * PITCH + d + lane / 8 % 2 * 8, "");
                multiply_add(scores[j], q, pair[0], pair[1]);
                multiply_add(scores[j + 1], q, pair[2], pair[3]);
            }
        }
        UNROLLED for (int j = 0; j < TILE / 8; j++) {
            const float2 added = *(float2*)&of_keys[first / TILE % 2][j * 8 + lane % 4 * 2];
            UNROLLED for (int i = 0; i < 4; i++) {
                scores[j][i] = scores[j][i] * scale + (i % 2 ? added.y : added.x);
                const int key = min(first + j * 8 + lane % 4 * 2 + i % 2, keys - 1);
                const int query = min(first_query + warp * 16 + lane / 4 + i / 2 * 8, queries - 1);
                if (MASK == 2) scores[j][i] += widen((mask + query * a.of_mask.position)[key * (int)a.mask_step]);
            }
        }
        UNROLLED for (int row = 0; row < 2; row++) {
            float peak = largest[row];
            UNROLLED for (int j = 0; j < TILE / 8; j++) UNROLLED for (int i = 2 * row; i < 2 * row + 2; i++)
                peak = fmaxf(peak, scores[j][i]);
            peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
            peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
            const float shift = peak == -INFINITE ? 0 : peak, fade = quick_exp2((largest[row] - shift) * LOG2_E);
            largest[row] = peak;
            total[row] *= fade;
            UNROLLED for (int i = 2 * row; i < 2 * row + 2; i++) {
                UNROLLED for (int j = 0; j < DEPTH / 8; j++) result[j][i] *= fade;
                UNROLLED for (int j = 0; j < TILE / 8; j++)
                    total[row] += scores[j][i] = quick_exp2((scores[j][i] - shift) * LOG2_E);
            }
        }
        UNROLLED for (int j = 0; j < TILE / 8; j += 2) {
            unsigned weights[4], pair[4];
            UNROLLED for (int i = 0; i < 4; i++)
                weights[i] = pack_pair(scores[j + i / 2][i % 2 * 2], scores[j + i / 2][i % 2 * 2 + 1]);
            UNROLLED for (int d = 0; d < DEPTH / 8; d += 2) {
                LOAD_MATRICES(pair, v + (j * 8 + lane % 16) * PITCH + d * 8 + lane / 16 * 8, ".trans");
                multiply_add(result[d], weights, pair[0], pair[1]);
                multiply_add(result[d + 1], weights, pair[2], pair[3]);
            }
        }
        if (threadIdx.x < TILE) of_keys[(first / TILE + 1) % 2][threadIdx.x] = added_next;
        __syncthreads();
    }

    // Through the warp's own queries, so that whole rows are written together.
    UNROLLED for (int row = 0; row < 2; row++) {
        total[row] += __shfl_xor_sync(~0u, total[row], 1);
        total[row] += __shfl_xor_sync(~0u, total[row], 2);
        const bool is_empty = a.nan_to_zero && !(total[row] > 0);
        const float factor = 1 / total[row];
        UNROLLED for (int j = 0; j < DEPTH / 8; j++)
            *(unsigned*)(own_rows + (lane / 4 + row * 8) * PITCH + j * 8 + lane % 4 * 2) =
                is_empty ? 0 : pack_pair(result[j][2 * row] * factor, result[j][2 * row + 1] * factor);
    }
    __syncwarp();
    UNROLLED for (int i = 0; i < DEPTH / 16; i++) {
        const int piece = i * 32 + lane, row = piece / (DEPTH / 8), column = piece % (DEPTH / 8) * 8;
        const int query = first_query + warp * 16 + row;
        if (query < queries)
            *(uint4*)(a.y + place.start(a.of_y) + query * a.of_y.position + column) =
                *(uint4*)(own_rows + row * PITCH + column);
    }
}
