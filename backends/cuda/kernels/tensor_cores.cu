// Pairs of 16-bit floats, as tensor cores hold them. PTX_TYPE is the name of T in PTX.

INLINE unsigned pack_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
INLINE float low_of(unsigned pair) { return widen(*(T*)&pair); }
INLINE float high_of(unsigned pair) { return low_of(pair >> 16); }
