// What the kernels on tensor cores share. T is half or bfloat16, and PTX_TYPE is its name in PTX.

INLINE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE unsigned pack_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
INLINE float low_of(unsigned pair) { return widen(T{(unsigned short)pair}); }
INLINE float high_of(unsigned pair) { return widen(T{(unsigned short)(pair >> 16)}); }
