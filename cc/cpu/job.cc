#include "cpu/job.h"

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <vector>

#include "cpu/isa.h"
#include "cpu/ragged.h"
#include "cpu/sub1_codec.h"

namespace jaxq::cpu {
namespace {

constexpr int kMinBlockTokens = 48;

// Spare blocks let the others make up for a thread that starts late.
constexpr int kBlocksPerWorker = 8;

// Waking a thread takes about as long as this many multiply-adds.
constexpr double kWorkPerWorker = 1 << 20;
constexpr int kDecodeCost = 2;  // Of a weight, in multiply-adds.

// Every worker's Scratch. Copies share the memory.
class Workspace {
 public:
  Workspace(const Weights& w, int tokens, int channels, int sum_bytes, int workers) {
    const bool sparse = w.format == kSub1;
    const size_t rows = sparse ? kSparseTokens : tokens;
    x_bytes_ = sizeof(float) * rows * (sparse ? kSparseWindow : kRowStride);
    worker_bytes_ = x_bytes_ + sum_bytes * rows * channels;

    const size_t bytes = worker_bytes_ * workers;
    size_t space = bytes + kCacheLine;
    memory_.reset(new char[space]);
    void* start = memory_.get();
    aligned_ = static_cast<char*>(std::align(kCacheLine, bytes, start, space));
  }

  Scratch operator[](int worker) const {
    char* own = aligned_ + worker * worker_bytes_;
    return {own, own + x_bytes_};
  }

 private:
  std::shared_ptr<char[]> memory_;
  char* aligned_;
  size_t x_bytes_, worker_bytes_;
};

bool streams(int64_t m) { return m <= kMaxStreamingTokens; }

MatmulKernel choose_kernel(const Matmul& matmul, int64_t m) {
  const Kernels& kernels = *active_isa().kernels;
  if (matmul.weights.format == kSub1) return kernels.sparse;
  if (is_integer(matmul.activations)) return kernels.integer;
  return streams(m) ? kernels.streaming : kernels.panel;
}

// `tokens` counts those of all the matrices.
int count_workers(const Weights& w, double matrices, double tokens, int64_t threads) {
  const double work = double(w.n) * w.k * (tokens + matrices * kDecodeCost);
  return int(std::max(1.0, std::min(double(threads), work / kWorkPerWorker)));
}

// The grid changes no result: an output's order of summation is fixed by the kernel and K.
Grid make_grid(int64_t stack, int64_t m, int32_t n, int workers) {
  Grid grid{stack, m, n, even_part(m, kMaxBlockTokens), kMaxBlockChannels};
  const int64_t wanted = workers > 1 ? int64_t{workers} * kBlocksPerWorker : 0;
  while (grid.channels > kChannelStep && (grid.size() < wanted || grid.channels / 2 >= n)) {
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

Description describe_matmul(int64_t m, Activations activations, bool is_sub1) {
  const std::string isa = std::string(" (") + active_isa().name + ")";
  const std::string limit = std::to_string(kMaxStreamingTokens);
  if (is_sub1) {
    return {"sparse" + isa, "sub1's codes are looked up as they stream in, and zeros are skipped"};
  }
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
  matmul.group_sizes ? plan_ragged(matmul, threads) : plan_dense(matmul, threads);
}

void Job::plan_dense(const Matmul& matmul, int64_t threads) {
  const Weights& w = matmul.weights;
  const int workers = count_workers(w, w.stack, double(w.stack) * matmul.m, threads);
  grid_ = make_grid(w.stack, matmul.m, w.n, workers);
  workers_ = useful_workers(workers, grid_);

  const MatmulKernel kernel = choose_kernel(matmul, matmul.m);
  const Workspace workspace(w, grid_.tokens, grid_.channels, kernel.sum_bytes, workers_);
  run_ = [=](const Block& block, int worker) { kernel.run({matmul, block}, workspace[worker]); };
}

// The grid takes each band of rows for a matrix with one token, and so cuts only its channels.
void Job::plan_ragged(const Matmul& matmul, int64_t threads) {
  const Weights& w = matmul.weights;
  const int most_workers = count_workers(w, 1, matmul.m, threads);
  const int max_tokens = make_grid(1, matmul.m, w.n, most_workers).tokens;
  std::vector<Band> bands = cut_into_bands(matmul, max_tokens);
  const int workers = count_workers(w, bands.size(), matmul.m, threads);
  grid_ = make_grid(bands.size(), 1, w.n, workers);
  workers_ = useful_workers(workers, grid_);

  // Both kernels that a band can take have sums of this size.
  const int sum_bytes = choose_kernel(matmul, max_tokens).sum_bytes;
  const Workspace workspace(w, max_tokens, grid_.channels, sum_bytes, workers_);
  run_ = [=, bands = std::move(bands)](const Block& cell, int worker) {
    const Band& band = bands[cell.matrix];
    const Block block{band.matrix, band.first_token, cell.first_channel, band.tokens,
                      cell.channels};
    if (band.matrix == kNoMatrix) return write_zeros({matmul, block});
    choose_kernel(matmul, band.tokens).run({matmul, block}, workspace[worker]);
  };
}

Job::Job(const Dequantize& dequantize, int64_t threads) {
  if (dequantize.out_dtype != DType::kF32) {
    throw std::invalid_argument("on a CPU the result of dequantize must be float32");
  }
  constexpr int kStoreCost = 8;  // Of a weight, in multiply-adds.
  const Weights& w = dequantize.weights;
  const int workers = count_workers(w, w.stack, double(w.stack) * kStoreCost, threads);
  grid_ = make_grid(w.stack, 1, w.n, workers);
  workers_ = useful_workers(workers, grid_);
  const auto kernel = w.format == kSub1 ? dequantize_sub1 : active_isa().kernels->dequantize;
  run_ = [=](const Block& block, int) {
    kernel({dequantize.weights, block}, static_cast<float*>(dequantize.out));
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
