// The kernel for sub1: each code is looked up, and only its non-zeros meet x. Lanes are tokens.
//
// An output is three chains of additions for every kSparseDepth inputs, one for each non-zero of
// an entry, in an order that is the same for any number of tokens.
#pragma once

#include "cpu/sub1_codec.h"
#include "cpu/tokens.h"

namespace jaxq::cpu::JAXQ_ISA {

static_assert(kSparseWindow >= kSparseDepth + sub1::kMaxLength, "the last code must fit");

constexpr int kPlaces = 32;  // The byte of a non-zero is symbol * kPlaces + place.

// A channel's weight for each such byte.
struct Levels {
  JAXQ_INLINE void set(sub1::Symbol symbol, float level) {
    for (int i = 0; i < kPlaces; i += kLanes)
      store(by_byte + symbol * kPlaces + i, broadcast(level));
  }

  alignas(64) float by_byte[(sub1::kHigh + 1) * kPlaces];
};

struct SparseScratch {
  float x[kSparseWindow * kSparseTokens];         // [input][token]
  float sums[kMaxBlockChannels * kSparseTokens];  // [channel][token]
};

// The tokens of a band that are multiplied together.
struct SparsePass {
  const Tokens& band;
  int first, count;

  // kLanes of a token's inputs. Past K come zeros.
  JAXQ_INLINE Floats at(int token, int input, int k) const {
    if (input >= k) return Floats{};
    return load<Floats>(band.rows_at<FloatRow>(input)[first + token].values + input % kDepth);
  }
};

// From sums[channel][stride] to the block's. A token's are NaN if a lane of its spoiler is.
inline void hand_over(const SparsePass& pass, int channels, const float* sums, int stride,
                      const Floats (&spoilers)[kSparseTokens], float* to) {
  for (int token = 0; token < pass.count; ++token) {
    const float spoiled = fold(spoilers[token], [](Floats a, Floats b) { return a + b; })[0];
    for (int channel = 0; channel < ceil_div(channels, kLanes) * kLanes; ++channel) {
      const int row = channel / kChannelStep * pass.band.pitch + pass.first + token;
      to[row * kChannelStep + channel % kChannelStep] =
          sums[min(channel, channels - 1) * stride + token] + spoiled;
    }
  }
}

// Multiplies up to kTokens tokens, which fill kCount of `Lanes`: vectors, or a single float.
template <class Lanes, int kCount>
class SparseKernel {
 public:
  static constexpr int kTokens = kCount * sizeof(Lanes) / sizeof(float);
  static_assert(kTokens <= kSparseTokens, "the tokens must fit SparseScratch");

  JAXQ_NOINLINE static void run(const Operands& operands, const SparsePass& pass,
                                const Scratch& scratch) {
    const Weights& w = operands.weights;
    const Block& block = operands.block;
    float* x = static_cast<SparseScratch*>(scratch.own)->x;
    float* sums = static_cast<SparseScratch*>(scratch.own)->sums;
    std::memset(sums, 0, sizeof(float) * kTokens * block.channels);
    if (pass.count < kTokens) std::memset(x, 0, sizeof(float) * kTokens * kSparseWindow);

    Cursor cursors[kMaxBlockChannels];
    for (int i = 0; i < block.channels; ++i) {
      const auto [codes, count] = operands.stream(i);
      cursors[i] = {codes, codes + count, 0};
    }
    Floats spoilers[kSparseTokens] = {};
    Levels levels{};
    const int64_t first = operands.channel_index(0);
    for (int begin = 0; begin < w.k; begin += kSparseDepth) {
      gather(pass, begin, w.k, x, spoilers);
      for (int i = 0; i < block.channels; ++i) {
        const char* ahead =
            reinterpret_cast<const char*>(cursors[min(i + 4, block.channels - 1)].next);
        __builtin_prefetch(ahead);
        __builtin_prefetch(ahead + kCacheLine);
        levels.set(sub1::kLow, w.streams.lows[first + i]);
        levels.set(sub1::kHigh, w.channel_scales[first + i]);
        add_codes(cursors[i], levels, min(kSparseDepth, w.k - begin), x, sums + i * kTokens);
      }
    }
    hand_over(pass, block.channels, sums, kTokens, spoilers, static_cast<float*>(scratch.sums));
  }

 private:
  // How far a channel has come.
  struct Cursor {
    const uint16_t *next, *end;
    int input;  // Where `next` starts, counted from the window's first input.
  };

  // Fills x[kSparseWindow][kTokens] from input `begin` on. Past K come zeros.
  // Skipped zeros would hide a NaN or Inf, so either turns a lane of its token's spoiler into NaN.
  JAXQ_INLINE static void gather(const SparsePass& pass, int begin, int k, float* x,
                                 Floats* spoilers) {
    const int count = min(kSparseWindow, k - begin + sub1::kMaxLength);
    for (int i = 0; i < count; i += kLanes) {
      for (int token = 0; token < pass.count; ++token) {
        const Floats values = pass.at(token, begin + i, k);
        spoilers[token] += values * 0;
        JAXQ_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) x[(i + lane) * kTokens + token] = values[lane];
      }
    }
  }

  // sums[kTokens] += x @ the codes that start within `depth` inputs
  JAXQ_INLINE static void add_codes(Cursor& cursor, const Levels& levels, int depth, const float* x,
                                    float* sums) {
    if (cursor.next == cursor.end) return;
    Lanes chains[sub1::kMaxNonzeros][kCount] = {};
    const uint16_t* next = cursor.next;
    const float* at = x + cursor.input * kTokens;
    for (; at < x + depth * kTokens && next != cursor.end; ++next) {
      // Loading each byte takes fewer instructions than cutting it from the word.
      const auto* entry = reinterpret_cast<const uint8_t*>(kSub1Dictionary + *next);
      JAXQ_UNROLL
      for (int i = 0; i < sub1::kMaxNonzeros; ++i) {
        const Lanes level = levels.by_byte[entry[i]] - Lanes{};
        const float* row = at + size_t{entry[i]} % kPlaces * kTokens;
        JAXQ_UNROLL
        for (int v = 0; v < kCount; ++v) {
          chains[i][v] = multiply_add(level, load<Lanes>(row + v * kLanes), chains[i][v]);
        }
      }
      at += size_t{entry[sub1::kMaxNonzeros]} * kTokens;
    }
    cursor.next = next;
    cursor.input = int(at - x) / kTokens - depth;
    JAXQ_UNROLL
    for (int v = 0; v < kCount; ++v) {
      const Lanes total = chains[0][v] + chains[1][v] + chains[2][v];
      store(sums + v * kLanes, load<Lanes>(sums + v * kLanes) + total);
    }
  }
};

inline Sums multiply_sparse(const Operands& operands, const Tokens& tokens,
                            const Scratch& scratch) {
  constexpr int kMaxVectors = min(4, kSparseTokens / kLanes);  // Their chains fit the registers.
  for (int first = 0; first < tokens.count; first += kMaxVectors * kLanes) {
    const SparsePass pass{tokens, first, min(kMaxVectors * kLanes, tokens.count - first)};
    if (pass.count == 1) {
      SparseKernel<float, 1>::run(operands, pass, scratch);
      break;
    }
    with_constant<kMaxVectors>(ceil_div(pass.count, kLanes), [&](auto vectors) {
      SparseKernel<Floats, decltype(vectors)::value>::run(operands, pass, scratch);
    });
  }
  return {static_cast<float*>(scratch.sums), kChannelStep};
}

}  // namespace jaxq::cpu::JAXQ_ISA
