// sm_90a: asynchronous tensor-core products by four warps, with A in registers.
#pragma once

#include "cuda/ptx/mma.cuh"

namespace jaxq::cuda::ptx {

// Before the first wgmma that reads registers which other instructions wrote.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving uses of accumulators or fragments across this point.
template <class Sum, int kTiles>
__device__ __forceinline__ void pin(Sum (&d)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    if constexpr (std::is_same_v<Sum, float>) {
      asm volatile("" : "+f"(d[i / 4][i % 4])::"memory");
    } else {
      asm volatile("" : "+r"(d[i / 4][i % 4])::"memory");
    }
  }
}

template <int kCount>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A multiple of 16 bytes.
__device__ __forceinline__ void prefetch_to_l2(const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

// Describes B: rows of 128 bytes along K, swizzled in groups of eight rows.
__device__ __forceinline__ uint64_t swizzled_rows(uint32_t address, int skipped_bytes) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kGroupStride = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kGroupStride | uint32_t((address >> 4 & 0x3fff) + skipped_bytes / 16);
}

// Describes B as [16 bytes of K][row], where the pieces of a row lie `stride` bytes apart.
__device__ __forceinline__ uint64_t plain_rows(uint32_t address, int stride) {
  constexpr uint64_t kGroupStride = uint64_t{8 * 16 / 16} << 32;
  return kGroupStride | stride / 16 << 16 | (address & 0x3ffff) >> 4;
}

// clang-format off
#define JAXQ_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define JAXQ_NAMES_32 JAXQ_NAMES_16 \
  ",%8,%9,%10,%11,%12,%13,%14,%15"
#define JAXQ_NAMES_64 JAXQ_NAMES_32 \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define JAXQ_NAMES_96 JAXQ_NAMES_64 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define JAXQ_NAMES_128 JAXQ_NAMES_96 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define JAXQ_NAMES_176 JAXQ_NAMES_128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87"
#define JAXQ_NAMES_256 JAXQ_NAMES_176 \
  ",%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103" \
  ",%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119" \
  ",%120,%121,%122,%123,%124,%125,%126,%127"
#define JAXQ_SUMS_8(c, i) c(d[i][0]), c(d[i][1]), c(d[i][2]), c(d[i][3])
#define JAXQ_SUMS_16(c, i) JAXQ_SUMS_8(c, i), JAXQ_SUMS_8(c, i + 1)
#define JAXQ_SUMS_32(c, i) JAXQ_SUMS_16(c, i), JAXQ_SUMS_16(c, i + 2)
#define JAXQ_SUMS_64(c, i) JAXQ_SUMS_32(c, i), JAXQ_SUMS_32(c, i + 4)
#define JAXQ_SUMS_96(c, i) JAXQ_SUMS_64(c, i), JAXQ_SUMS_32(c, i + 8)
#define JAXQ_SUMS_128(c, i) JAXQ_SUMS_64(c, i), JAXQ_SUMS_64(c, i + 8)
#define JAXQ_SUMS_176(c, i) JAXQ_SUMS_128(c, i), JAXQ_SUMS_32(c, i + 16), JAXQ_SUMS_16(c, i + 20)
#define JAXQ_SUMS_256(c, i) JAXQ_SUMS_128(c, i), JAXQ_SUMS_128(c, i + 16)

#define JAXQ_WGMMA(n, inputs, flag, types, options, constraint)                                \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " flag ", 0;\n"                              \
               "wgmma.mma_async.sync.aligned.m64n" #n types                                    \
               " {" JAXQ_NAMES_##n "}, " inputs ", add" options ";}"                           \
               : JAXQ_SUMS_##n(constraint, 0)                                                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)))

#define JAXQ_WGMMA_OF_ANY_TYPE(n, inputs, flag)                                                \
  if constexpr (std::is_same_v<T, bf16>) {                                                     \
    JAXQ_WGMMA(n, inputs, flag, "k16.f32.bf16.bf16", ", 1, 1, 0", "+f");                       \
  } else if constexpr (std::is_same_v<T, half>) {                                              \
    JAXQ_WGMMA(n, inputs, flag, "k16.f32.f16.f16", ", 1, 1, 0", "+f");                         \
  } else if constexpr (std::is_same_v<T, e4m3>) {                                              \
    JAXQ_WGMMA(n, inputs, flag, "k32.f32.e4m3.e4m3", ", 1, 1", "+f");                          \
  } else {                                                                                     \
    static_assert(std::is_same_v<T, int8_t>, "no wgmma takes this type");                      \
    JAXQ_WGMMA(n, inputs, flag, "k32.s32.s8.s8", "", "+r");                                    \
  }
// clang-format on

// d = a * b, plus d if `accumulate`, over 32 bytes of K. Each warp's a and d are laid out as for
// mma: 16 rows, by kTiles tiles of 8 columns.
template <class T, int kTiles, class Sum>
__device__ __forceinline__ void wgmma(Sum (*d)[4], const uint32_t (&a)[4], uint64_t b,
                                      bool accumulate) {
  if constexpr (kTiles == 2) {
    JAXQ_WGMMA_OF_ANY_TYPE(16, "{%8,%9,%10,%11}, %12", "%13")
  } else if constexpr (kTiles == 4) {
    JAXQ_WGMMA_OF_ANY_TYPE(32, "{%16,%17,%18,%19}, %20", "%21")
  } else if constexpr (kTiles == 8) {
    JAXQ_WGMMA_OF_ANY_TYPE(64, "{%32,%33,%34,%35}, %36", "%37")
  } else if constexpr (kTiles == 12) {
    JAXQ_WGMMA_OF_ANY_TYPE(96, "{%48,%49,%50,%51}, %52", "%53")
  } else if constexpr (kTiles == 16) {
    JAXQ_WGMMA_OF_ANY_TYPE(128, "{%64,%65,%66,%67}, %68", "%69")
  } else if constexpr (kTiles == 22) {
    JAXQ_WGMMA_OF_ANY_TYPE(176, "{%88,%89,%90,%91}, %92", "%93")
  } else {
    static_assert(kTiles == 32, "add a macro for this many columns");
    JAXQ_WGMMA_OF_ANY_TYPE(256, "{%128,%129,%130,%131}, %132", "%133")
  }
}

template <class T, class Sum, int kTiles>
__device__ __forceinline__ void wgmma(Sum (&d)[kTiles][4], const uint32_t (&a)[4], uint64_t b,
                                      bool accumulate) {
  wgmma<T, kTiles>(d, a, b, accumulate);
}

}  // namespace jaxq::cuda::ptx
