#include "cpu/job.h"

#include <algorithm>
#include <stdexcept>

#include "cpu/isa.h"

namespace jaxq::cpu {
namespace {

// A block decodes its weights and converts its inputs for itself, so large blocks repeat less.
constexpr int kMaxBlockChannels = 512;
constexpr int kMinBlockTokens = 48;

// Spare blocks let the others make up for a thread that starts late.
constexpr int kBlocksPerWorker = 8;

// Waking a thread takes about as long as this many multiply-adds.
constexpr double kWorkPerWorker = 1 << 20;
constexpr int kDecodeCost = 2;  // Of a weight, in multiply-adds.

constexpr int kCacheLine = 64;

bool streams(int64_t m) { return m <= kMaxStreamingTokens; }

MatmulKernel choose_kernel(const Matmul& matmul) {
  const Kernels& kernels = *active_isa().kernels;
  if (is_integer(matmul.activations)) return kernels.integer;
  return streams(matmul.m) ? kernels.streaming : kernels.panel;
}

int count_workers(const Weights& w, int64_t m, int64_t threads) {
  const double work = double(w.stack) * w.n * w.k * (double(m) + kDecodeCost);
  return int(std::max(1.0, std::min(double(threads), work / kWorkPerWorker)));
}

// The size of the fewest equal parts of `total` that are at most `limit`.
int even_part(int64_t total, int limit) {
  return total == 0 ? 1 : int(ceil_div(total, ceil_div(total, limit)));
}

// The grid changes no result: an output's order of summation is fixed by the kernel and K.
Grid make_grid(const Weights& w, int64_t m, int workers) {
  Grid grid{w.stack, m, w.n, even_part(m, kMaxBlockTokens), kMaxBlockChannels};
  const int64_t wanted = workers > 1 ? int64_t{workers} * kBlocksPerWorker : 0;
  while (grid.channels > kChannelStep && (grid.size() < wanted || grid.channels / 2 >= w.n)) {
    grid.channels /= 2;
  }
  while (grid.tokens >= 2 * kMinBlockTokens && grid.size() < workers) {
    grid.tokens = ceil_div(grid.tokens, 2);
  }
  return grid;
}

int useful_workers(int workers, const Grid& grid) {
  return int(std::clamp<int64_t>(grid.size(), 1, workers));
}

}  // namespace

Description describe_matmul(int64_t m, Activations activations) {
  const std::string isa = std::string(" (") + active_isa().name + ")";
  const std::string limit = std::to_string(kMaxStreamingTokens);
  if (is_integer(activations)) {
    return {"integer GEMM" + isa, "integer activations meet the codes in exact integer sums"};
  }
  if (streams(m)) {
    return {"streaming" + isa,
            "up to M=" + limit + ", weights are decoded as they stream in from memory"};
  }
  return {"panel GEMM" + isa,
          "above M=" + limit + ", weights are decoded into the cache and shared by many tokens"};
}

Block Grid::operator[](int64_t index) const {
  const int64_t across = ceil_div(n, channels), down = ceil_div(m, tokens);
  const int64_t first_token = index / across % down * tokens;
  const int32_t first_channel = int32_t(index % across) * channels;
  return {index / across / down, first_token, first_channel,
          int32_t(std::min<int64_t>(tokens, m - first_token)),
          std::min(channels, n - first_channel)};
}

Job::Job(const Matmul& matmul, int64_t threads) {
  const int workers = count_workers(matmul.weights, matmul.m, threads);
  grid_ = make_grid(matmul.weights, matmul.m, workers);
  workers_ = useful_workers(workers, grid_);

  const MatmulKernel kernel = choose_kernel(matmul);
  const size_t x_bytes = sizeof(float) * grid_.tokens * kRowStride;
  const size_t worker_bytes = x_bytes + kernel.sum_bytes * grid_.tokens * grid_.channels;

  const size_t bytes = worker_bytes * workers_;
  size_t space = bytes + kCacheLine;
  memory_.reset(new char[space]);
  void* start = memory_.get();
  char* aligned = static_cast<char*>(std::align(kCacheLine, bytes, start, space));

  run_ = [=](const Block& block, int worker) {
    char* own = aligned + worker * worker_bytes;
    kernel.run(matmul, block, {own, own + x_bytes});
  };
}

Job::Job(const Dequantize& dequantize, int64_t threads) {
  if (dequantize.out_dtype != DType::kF32) {
    throw std::invalid_argument("on a CPU the result of dequantize must be float32");
  }
  constexpr int kStoreCost = 8;  // Of a weight, in multiply-adds.
  const int workers = count_workers(dequantize.weights, kStoreCost, threads);
  grid_ = make_grid(dequantize.weights, 1, workers);
  workers_ = useful_workers(workers, grid_);
  run_ = [dequantize, kernel = active_isa().kernels->dequantize](const Block& block, int) {
    kernel(dequantize, block);
  };
}

bool Job::work(int worker) {
  const int64_t blocks = grid_.size();
  if (blocks == 0) return true;
  for (int64_t index; (index = started_.fetch_add(1, std::memory_order_relaxed)) < blocks;) {
    run_(grid_[index], worker);
    if (finished_.fetch_add(1, std::memory_order_acq_rel) + 1 == blocks) return true;
  }
  return false;
}

}  // namespace jaxq::cpu
