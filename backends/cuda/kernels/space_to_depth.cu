// Pads images of a few channels, and folds each block of BLOCK_HEIGHT x BLOCK_WIDTH pixels into one pixel of
// PACKS * 8 channels. A thread writes 8 channels.

struct Arguments {
    SOURCE* x;
    Pack<T, 8>* y;
    void* fault;
    int64 threads, height, width, folded_height, folded_width, top, left;
    int64 image_stride, channel_stride, row_stride, column_stride;
};

extern "C" __global__ void run(const __grid_constant__ Arguments a) {
    const Index thread = blockIdx.x * (Index)blockDim.x + threadIdx.x;
    if (thread >= a.threads) return;
    const Index pixel = thread / PACKS, line = pixel / (Index)a.folded_width;
    const Index image = line / (Index)a.folded_height;
    const int top = (line - image * a.folded_height) * BLOCK_HEIGHT - a.top;
    const int left = (pixel - line * a.folded_width) * BLOCK_WIDTH - a.left;
    const SOURCE* x = a.x + image * a.image_stride;
    wait_for_inputs();
    Pack<T, 8> y;
    UNROLLED for (int i = 0; i < 8; i++) {
        const unsigned folded = thread % PACKS * 8 + i, place = folded / CHANNELS;
        const unsigned row = top + place / BLOCK_WIDTH, column = left + place % BLOCK_WIDTH;
        const bool inside = place < BLOCK_HEIGHT * BLOCK_WIDTH && row < a.height && column < a.width;
        const int64 offset = folded % CHANNELS * a.channel_stride + row * a.row_stride + column * a.column_stride;
        const float value = widen(x[inside ? offset : 0]);
        y.at[i] = convert<T>(inside ? value : 0.f);
    }
    a.y[thread] = y;
}
