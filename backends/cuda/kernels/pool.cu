// Pooling over channels-last images. A thread takes PACK channels of one output pixel.

struct Axis { int64 size, output, stride, dilation, before, counted_from, counted_to; };
struct Arguments {
    Pack<T, PACK>*x, *y;
    void* fault;
    int64 threads, packs;
    Axis down, across;
};

extern "C" __global__ void run(const __grid_constant__ Arguments a) {
    const Index thread = blockIdx.x * (Index)blockDim.x + threadIdx.x;
    if (thread >= a.threads) return;
    const Index pixel = thread / (Index)a.packs, line = pixel / (Index)a.across.output;
    const Index image = line / (Index)a.down.output;
    const int top = (line - image * a.down.output) * a.down.stride - a.down.before;
    const int left = (pixel - line * a.across.output) * a.across.stride - a.across.before;
    const auto* x = a.x + image * a.down.size * a.across.size * a.packs + (thread - pixel * a.packs);
    float result[PACK];
    UNROLLED for (int i = 0; i < PACK; i++) result[i] = LARGEST ? -INFINITE : 0;
    int count = 0;
    wait_for_inputs();
#pragma unroll 9
    for (int tap = 0; tap < KERNEL_HEIGHT * KERNEL_WIDTH; tap++) {
        const int row = top + tap / KERNEL_WIDTH * (int)a.down.dilation;
        const int column = left + tap % KERNEL_WIDTH * (int)a.across.dilation;
        count += row >= a.down.counted_from && row < a.down.counted_to && column >= a.across.counted_from &&
                 column < a.across.counted_to;
        const bool inside = (unsigned)row < (unsigned)a.down.size && (unsigned)column < (unsigned)a.across.size;
        // Loaded either way, so that the loads of all taps can be in flight together.
        const auto pack = x[inside ? (row * a.across.size + column) * a.packs : 0];
        UNROLLED for (int i = 0; i < PACK; i++) {
            const float value = inside ? widen(pack.at[i]) : LARGEST ? -INFINITE : 0;
            result[i] = LARGEST ? larger(result[i], value) : result[i] + value;
        }
    }
    Pack<T, PACK> y;
    UNROLLED for (int i = 0; i < PACK; i++) y.at[i] = convert<T>(LARGEST ? result[i] : result[i] / max(count, 1));
    a.y[thread] = y;
}
