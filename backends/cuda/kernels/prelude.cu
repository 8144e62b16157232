// What every kernel starts with. No header is included, which keeps compiling to a fraction of a second.

typedef long long int64;
struct half { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define INFINITE __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)
#define LOG2_E 1.4426950408889634f

// Arithmetic is never done in 16 bits.
template <class T> INLINE T widen(T x) { return x; }
INLINE float widen(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }
INLINE float widen(half x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}

template <class T> struct Convert {
    template <class S> static INLINE T from(S x) { return (T)x; }
};
template <> struct Convert<half> {
    static INLINE half from(float x) {
        half y;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
        return y;
    }
};
template <> struct Convert<bfloat16> {
    static INLINE bfloat16 from(float x) {
        unsigned bits = __float_as_uint(x);
        return {(unsigned short)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    }
};
template <class T, class S> INLINE T convert(S x) { return Convert<T>::from(widen(x)); }

// Neighbouring elements that move in as few instructions as may be.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };

// Unlike fmax and fmin, these keep a NaN.
template <class T> INLINE T larger(T a, T b) { return a != a || a > b ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return a != a || a < b ? a : b; }

INLINE float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// x * P(N < x) as x / (1 + 2^(x * polynomial(x * x))): the erf form, to within float32's rounding.
INLINE float gelu(float x) {
    constexpr float fit[] = {GELU_FIT};
    float square = x * x, polynomial = fit[0];
    UNROLLED for (int i = 1; i < sizeof(fit) / sizeof(float); i++) polynomial = polynomial * square + fit[i];
    float share = 1 + quick_exp2(polynomial * x);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(share));
    return x * share;
}
INLINE double gelu(double x) { return x * normcdf(x); }

// A kernel starts while the one before it still runs. Until this returns, it may only read constants.
INLINE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE float number_as_float(int64 bits) { return __int_as_float((int)bits); }
