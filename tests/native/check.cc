// Checks the CPU kernels of one instruction set against float64. The weights are random bits, and
// the oracle reads them with the scalar decoders that the GPU uses.
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "cpu/attention/job.h"
#include "cpu/job.h"
#include "cpu/plan.h"

namespace {

using namespace jaxq;

std::mt19937 rng;
int checks = 0, failures = 0;
const cpu::Crew crew(3, [](void (*helper)()) { std::thread(helper).detach(); });

template <class T, class Draw>
std::vector<T> filled(size_t count, Draw draw) {
  std::vector<T> values(count);
  for (T& value : values) value = T(draw());
  return values;
}

std::vector<float> normal(size_t count) {
  return filled<float>(count, [] { return std::normal_distribution<float>()(rng); });
}

void expect_close(const std::vector<float>& found, const std::vector<double>& exact,
                  double tolerance, const std::string& what) {
  double error = 0, size = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(found[i] - exact[i], 2), size += exact[i] * exact[i];
  }
  ++checks;
  if (size > 0 && std::sqrt(error / size) <= tolerance) return;
  ++failures;
  std::printf("FAILED %s: relative error %g\n", what.c_str(), std::sqrt(error / size));
}

// A random matrix, packed and in float64.
struct Matrix {
  Matrix(const char* format, int group_size, bool with_zeros, int k, int n) : dense(k * n) {
    w.format = *find_format(format);
    const FormatInfo info = format_info(w.format);
    w.stack = 1, w.k = k, w.n = n, w.scale_type = info.scale_type;
    w.n_tiles = ceil_div(n, kTileN), w.k_tiles = ceil_div(k, info.tile_k);
    w.group_shift = group_size < 0 ? 31 : std::ilogb(group_size), w.groups = w.group_of(k) + 1;
    words = filled<uint32_t>(w.k_tiles * w.n_tiles * info.tile_words, std::ref(rng));
    channel_scales = normal(n);
    table = filled<float>(kTableLevels, [] { return int8_t(rng()); });
    const int per_group = w.groups * w.n_tiles * kTileN;
    // float16 from 1 to 2, and e8m0's 1 and 2.
    auto half = [] { return 0x3c00 + rng() % 1024; };
    halves = filled<uint16_t>(per_group, half), zeros = filled<uint16_t>(per_group, half);
    powers = filled<uint8_t>(per_group, [] { return 127 + rng() % 2; });
    w.codes = words.data(), w.channel_scales = channel_scales.data();
    if (info.has_table) w.levels = table.data();
    if (with_zeros && info.has_zeros) w.zeros = zeros.data();
    if (group_size > 0)
      w.group_scales = info.scale_bytes == 2 ? (void*)halves.data() : powers.data();
    visit_decoder(w.format, [&](auto tag) { decode<typename decltype(tag)::Type>(); });
  }

  template <class Decoder>
  void decode() {
    auto from_half = [](uint16_t bits) { return 1 + bits % 1024 / 1024.0; };
    for (int k = 0; k < w.k; ++k) {
      for (int n = 0; n < w.n; ++n) {
        const int in_tile = k % Decoder::kTileK, in_chunk = k % Decoder::kChunkK;
        const TileAt tile{w.codes +
                          w.tile_index(0, k / Decoder::kTileK, n / kTileN) * Decoder::kTileWords};
        uint32_t lane[Decoder::kLaneWords];
        Decoder::read_lane(lane, tile, n % kTileN / 2 * 4 + k % 8 / 2);
        const uint32_t word = lane[in_tile / Decoder::kChunkK * 2 + n % 2];
        double weight = level<Decoder>(Decoder::field(word, in_chunk / 8, k % 2), table.data());
        const int64_t at = w.group_index(0, w.group_of(k), 0) + n;
        if (w.zeros) weight -= from_half(zeros[at]);
        if (w.group_scales)
          weight *= Decoder::kScaleBytes == 2 ? from_half(halves[at]) : powers[at] - 126;
        dense[k * w.n + n] = weight * channel_scales[n];
      }
    }
  }

  Weights w{};
  std::vector<double> dense;
  std::vector<uint32_t> words;
  std::vector<uint16_t> halves, zeros;
  std::vector<uint8_t> powers;
  std::vector<float> channel_scales, table;
};

// What x stands for, once each group of `size` is quantized.
std::vector<double> quantized(const std::vector<float>& x, int k, int size, Activations type) {
  std::vector<double> values(x.begin(), x.end());
  for (size_t first = 0, count; type != Activations::kFloat && first < x.size(); first += count) {
    count = std::min<size_t>(size, k - first % k);
    float peak = 0;
    for (size_t i = first; i < first + count; ++i) peak = std::max(peak, std::abs(x[i]));
    const float largest = largest_code(type), multiplier = largest / peak;
    for (size_t i = first; i < first + count; ++i) {
      values[i] = double{std::nearbyint(x[i] * multiplier)} * (peak / largest);
    }
  }
  return values;
}

std::vector<double> product(const std::vector<double>& x, const Matrix& matrix) {
  const size_t k = matrix.w.k, n = matrix.w.n;
  std::vector<double> y(x.size() / k * n);
  for (size_t i = 0; i < x.size(); ++i) {
    for (size_t j = 0; j < n; ++j) y[i / k * n + j] += x[i] * matrix.dense[i % k * n + j];
  }
  return y;
}

Matmul call_of(const Matrix& matrix, const std::vector<float>& x, std::vector<float>& out) {
  Matmul call{matrix.w, x.data(), nullptr, out.data(), int64_t(x.size()) / matrix.w.k};
  call.x_dtype = call.out_dtype = DType::kF32;
  return call;
}

void check_matmuls(const char* format, int group_size, bool with_zeros) {
  constexpr int kK = 333, kN = 83;
  const Matrix matrix(format, group_size, with_zeros, kK, kN);
  for (int m : {1, 2, 5, 19}) {
    for (Activations type : {Activations::kFloat, Activations::kInt8, Activations::kInt16}) {
      std::vector<float> x = normal(m * kK), y(m * kN);
      Matmul call = call_of(matrix, x, y);
      call.activations = type;
      cpu::run(call, crew);
      const auto exact = product(quantized(x, kK, group_size < 0 ? kK : group_size, type), matrix);
      expect_close(y, exact, 1e-5,
                   std::string(format) + "/" + std::to_string(group_size) + " x " +
                       kActivationNames[int(type)] + " at M=" + std::to_string(m));
    }
  }
}

void check_fused_call(int m) {
  constexpr int kK = 300, kN = 700;
  const Matrix gate("int4", 32, false, kK, kN), up("int4", 32, false, kK, kN);
  std::vector<float> x = normal(m * kK), gain = normal(kK), residual = normal(m * kN), y(m * kN);
  for (float& value : gain) value /= 100;
  cpu::run(FusedMatmul{2,
                       Gate::kSilu,
                       {gain.data(), DType::kF32, 0, 0.25f},
                       residual.data(),
                       DType::kF32,
                       {call_of(gate, x, y), call_of(up, x, y)}},
           crew);
  std::vector<double> normed(x.size());
  for (int first = 0; first < m * kK; first += kK) {
    double squares = 0;
    for (int i = 0; i < kK; ++i) squares += x[first + i] * x[first + i];
    for (int i = 0; i < kK; ++i)
      normed[first + i] = x[first + i] * gain[i] / std::sqrt(squares / kK + 0.25);
  }
  std::vector<double> exact = product(normed, gate), second = product(normed, up);
  for (size_t i = 0; i < exact.size(); ++i) {
    exact[i] = exact[i] / (1 + std::exp(-exact[i])) * second[i] + residual[i];
  }
  expect_close(y, exact, 1e-5, "a fused call at M=" + std::to_string(m));
}

// Reads a prompt, and then decodes a token.
void check_attention(CacheFormat format, double tolerance) {
  constexpr int kTokens = 300, kGroup = 3, kDim = 80, kWindow = 270;
  std::vector<float> q = normal(kTokens * kGroup * kDim), y(q.size());
  std::vector<float> k = normal(kTokens * kDim), v = normal(k.size());
  std::vector<float> keys(k.size()), values(k.size()), key_scales(kTokens), value_scales(kTokens);
  int32_t length = 0;
  CachedAttention p{};
  p.keys = reinterpret_cast<char*>(keys.data()), p.values = reinterpret_cast<char*>(values.data());
  if (format == CacheFormat::kInt8 || format == CacheFormat::kFp8) {
    p.key_scales = key_scales.data(), p.value_scales = value_scales.data();
  }
  p.lengths = &length, p.batch = p.kv_heads = 1, p.group_heads = kGroup, p.head_dim = kDim;
  p.capacity = kTokens, p.window = kWindow, p.scale = 0.1f, p.dtype = DType::kF32,
  p.format = format;
  for (int tokens : {kTokens - 1, 1}) {
    p.q = &q[length * kGroup * kDim], p.out = &y[length * kGroup * kDim];
    p.k = &k[length * kDim], p.v = &v[length * kDim], p.tokens = tokens;
    cpu::run(p, crew);
  }
  std::vector<double> exact(y.size());
  for (int row = 0; row < kTokens * kGroup; ++row) {
    double total = 0;
    for (int key = std::max(0, row / kGroup - kWindow + 1); key <= row / kGroup; ++key) {
      double logit = 0;
      for (int i = 0; i < kDim; ++i) logit += q[row * kDim + i] * k[key * kDim + i];
      const double weight = std::exp(logit * p.scale);
      for (int i = 0; i < kDim; ++i) exact[row * kDim + i] += weight * v[key * kDim + i];
      total += weight;
    }
    for (int i = 0; i < kDim; ++i) exact[row * kDim + i] /= total;
  }
  const std::string what = "attention over cache format " + std::to_string(int(format));
  expect_close(y, exact, tolerance, what);
  expect_close({y.end() - kGroup * kDim, y.end()}, {exact.end() - kGroup * kDim, exact.end()},
               tolerance, what + ", decoding");
}

}  // namespace

int main() {
  for (const char* format : {"int8", "int6", "int5", "int4", "int3", "int2", "ternary", "lut4"}) {
    check_matmuls(format, 16, false), check_matmuls(format, 32, true);
    check_matmuls(format, 128, false), check_matmuls(format, -1, true);
  }
  check_matmuls("mxfp4", 32, false);
  check_fused_call(1), check_fused_call(30);
  check_attention(CacheFormat::kF32, 1e-5), check_attention(CacheFormat::kF16, 1e-3);
  check_attention(CacheFormat::kBF16, 0.01), check_attention(CacheFormat::kInt8, 0.03);
  check_attention(CacheFormat::kFp8, 0.07);
  const cpu::Traits int4{*find_format("int4"), true, false, DType::kF32, Activations::kInt8};
  std::printf("%s: %d of %d checks failed\n", describe(cpu::plan_matmul(int4, 19)).c_str(),
              failures, checks);
  return failures != 0;
}
