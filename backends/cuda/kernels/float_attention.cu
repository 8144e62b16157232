// Attention in float32. Eight neighbouring threads share four queries. Each has every eighth key's score, and
// every eighth run of the result's columns.

constexpr int QUERIES = 4, SHARERS = 8, KEYS = TILE / SHARERS, SHARES_PITCH = TILE + 8;
constexpr int RUN = DEPTH % 32 ? 2 : 4, RUNS = DEPTH / SHARERS / RUN, QUERY_STEP = TILE / QUERIES;
using Run = Pack<float, RUN>;

extern "C" __global__ void __launch_bounds__(THREADS, DEPTH > 64 ? 2 : 3) run(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(16) float tiles[];
    float *const q = tiles, *const k = q + TILE * PITCH, *const v = k + TILE * PITCH;
    const int queries = a.queries, keys = a.keys, row = threadIdx.x / SHARERS, sharer = threadIdx.x % SHARERS;
    float* const shares = v + TILE * PITCH + row * SHARES_PITCH;
    const Place place(a);
    const MASK_TYPE* const mask = a.mask + place.start(a.of_mask);
    wait_for_inputs();
    fetch_tile(q, a.q + place.start(a.of_q), a.of_q.position, place.first_query, queries);
    fetch_tile(k, a.k + place.start(a.of_k), a.of_k.position, 0, keys);
    commit_copies();

    const float scale = number_as_float(a.scale);
    Run result[QUERIES][RUNS] = {};
    float largest[QUERIES] = {-INFINITE, -INFINITE, -INFINITE, -INFINITE}, total[QUERIES] = {};
    // The values arrive while the keys are in use, and the next keys while the values are.
    for (int first = 0; first < keys; first += TILE) {
        wait_for_copies<0>();
        __syncthreads();
        fetch_tile(v, a.v + place.start(a.of_v), a.of_v.position, first, keys);
        commit_copies();
        float scores[QUERIES][KEYS] = {};
        _Pragma("unroll 4") for (int d = 0; d < DEPTH; d += 4)
            add_products<QUERY_STEP * PITCH, SHARERS * PITCH>(scores, q + row * PITCH + d, k + sharer * PITCH + d);

        UNROLLED for (int i = 0; i < QUERIES; i++) {
            const int query = MASK == 2 ? min(place.first_query + row + i * QUERY_STEP, queries - 1) : 0;
            float peak = largest[i];
            UNROLLED for (int j = 0; j < KEYS; j++) {
                const int key = first + sharer + j * SHARERS;
                const float added = MASK ? widen(mask[query * a.of_mask.position + min(key, keys - 1) * a.mask_step]) : 0.f;
                scores[i][j] = key < keys ? scores[i][j] * scale + added : -INFINITE;
                peak = fmaxf(peak, scores[i][j]);
            }
            UNROLLED for (int distance = 1; distance < SHARERS; distance *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, distance));
            const float shift = peak == -INFINITE ? 0 : peak, fade = expf(largest[i] - shift);
            largest[i] = peak;
            total[i] *= fade;
            UNROLLED for (int j = 0; j < RUNS; j++) UNROLLED for (int e = 0; e < RUN; e++) result[i][j].at[e] *= fade;
            UNROLLED for (int j = 0; j < KEYS; j++)
                total[i] += shares[i * QUERY_STEP * SHARES_PITCH + sharer + j * SHARERS] = expf(scores[i][j] - shift);
        }

        wait_for_copies<0>();
        __syncthreads();
        if (first + TILE < keys) fetch_tile(k, a.k + place.start(a.of_k), a.of_k.position, first + TILE, keys);
        commit_copies();
        _Pragma("unroll 2") for (int key = 0; key < min(TILE, keys - first); key += 4) {
            Four weights[QUERIES];
            UNROLLED for (int i = 0; i < QUERIES; i++) weights[i] = *(Four*)(shares + i * QUERY_STEP * SHARES_PITCH + key);
            UNROLLED for (int next = 0; next < 4; next++) UNROLLED for (int j = 0; j < RUNS; j++) {
                const Run values = *(Run*)(v + (key + next) * PITCH + (j * SHARERS + sharer) * RUN);
                UNROLLED for (int i = 0; i < QUERIES; i++) UNROLLED for (int e = 0; e < RUN; e++)
                    result[i][j].at[e] += weights[i].at[next] * values.at[e];
            }
        }
    }

    UNROLLED for (int i = 0; i < QUERIES; i++) {
        UNROLLED for (int distance = 1; distance < SHARERS; distance *= 2) total[i] += __shfl_xor_sync(~0u, total[i], distance);
        const bool is_empty = a.nan_to_zero && !(total[i] > 0);
        const float factor = 1 / total[i];
        const int query = place.first_query + row + i * QUERY_STEP;
        UNROLLED for (int j = 0; j < RUNS; j++) {
            UNROLLED for (int e = 0; e < RUN; e++) result[i][j].at[e] = is_empty ? 0 : result[i][j].at[e] * factor;
            if (query < queries)
                *(Run*)(a.y + place.start(a.of_y) + query * a.of_y.position + (j * SHARERS + sharer) * RUN) = result[i][j];
        }
    }
}
