// How a call is cut changes no result: an output's order of summation is fixed by the kernel and K.
#include "cpu/job.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "cpu/bands.h"
#include "cpu/isa.h"
#include "cpu/memory.h"
#include "cpu/plan.h"
#include "cpu/sub1_codec.h"

namespace jaxq::cpu {
namespace {

// In multiply-adds.
constexpr int kDecodeCost = 4, kStoreCost = 8;  // Of a weight.
constexpr int kPrepareCost = 32;                // Of an input.

// A task is kChannelStep channels of a band, and a block is some neighbouring tasks.
// With many tokens, the sums of this many still fit the L2 cache.
constexpr int kBlockTasks = 8;

// Up to this many tokens wait for memory rather than for arithmetic, and so want wide blocks.
constexpr int kFewTokens = 4;

// Bands are prepared until they fill this, and then multiplied. So x is never copied whole.
constexpr size_t kWaveBytes = 8 << 20;

size_t whole_lines(size_t bytes) { return ceil_div(bytes, kCacheLine) * kCacheLine; }

// The block of a matrix with `n` channels that begins at one of its tasks, and has at most `most`.
Block block_at(int64_t matrix, int32_t n, int64_t task, int64_t most) {
  const auto first = int32_t(task * kChannelStep);
  return {matrix, first, int32_t(std::min<int64_t>(most * kChannelStep, n - first))};
}

class MatmulJob {
 public:
  MatmulJob(const FusedMatmul& call, const Crew& crew)
      : call_(call), crew_(crew), traits_(traits_of(call)), k_(call.parts[0].weights.k) {
    for (int part = 0; part < call.count; ++part) {
      weights_ += double(k_) * call.parts[part].weights.n;
      if (part == 0 || call.gate == Gate::kNone) band_tasks_ += tasks_of(part);
    }
  }

  void run() {
    const std::vector<Band> bands = cut_into_bands(call_.parts[0], band_tokens());
    for (size_t next = 0; next < bands.size();) {
      size_t bytes = 0;
      for (wave_.clear(); next < bands.size() && bytes < kWaveBytes; ++next) {
        const Band& band = bands[next];
        const MatmulKernel& kernel = plan_matmul(traits_, band.matrix_tokens).kernel;
        const int pitch = ceil_div(band.tokens, kernel.token_step) * kernel.token_step;
        wave_.push_back({band.matrix, &kernel, {band.first_row, band.tokens, pitch}});
        bytes += row_bytes(wave_.back()) + scale_bytes(wave_.back());
      }
      prepare(memory_.reserve(bytes));
      multiply();
    }
    clear_rows_from(bands.empty() ? 0 : bands.back().first_row + bands.back().tokens);
  }

 private:
  struct Prepared {
    int64_t matrix;
    const MatmulKernel* kernel;
    Tokens tokens;
  };

  int64_t tasks_of(int part) const { return ceil_div(call_.parts[part].weights.n, kChannelStep); }

  // Each band decodes the weights again, so bands are small only if threads would lack tasks.
  int band_tokens() const {
    constexpr int kLeast = 32, kTasksPerWorker = 2;
    const int64_t rows = call_.parts[0].m * call_.parts[0].x_stack();
    const int64_t wanted = kTasksPerWorker * crew_.workers_for(weights_ * rows);
    int tokens = kMaxBandTokens;
    while (tokens > kLeast && ceil_div(rows, tokens) * band_tasks_ < wanted) tokens /= 2;
    return tokens;
  }

  size_t row_bytes(const Prepared& band) const {
    return whole_lines(size_t(ceil_div(k_, kDepth)) * band.tokens.pitch * band.kernel->row_bytes);
  }

  size_t scale_bytes(const Prepared& band) const {
    return whole_lines(sizeof(TokenScale) * band.tokens.count);
  }

  int64_t wave_rows() const {
    return wave_.back().tokens.first_row + wave_.back().tokens.count - wave_[0].tokens.first_row;
  }

  void prepare(char* memory) {
    for (Prepared& band : wave_) {
      band.tokens.rows = memory;
      band.tokens.scales = reinterpret_cast<TokenScale*>(memory + row_bytes(band));
      memory += row_bytes(band) + scale_bytes(band);
    }
    const Tasks rows{wave_rows(), double(wave_rows()) * k_ * kPrepareCost, 32};
    crew_.run(rows, [this](int64_t begin, int64_t end) {
      const int64_t first = wave_[0].tokens.first_row;
      for (int64_t row = first + begin; row < first + end; ++row) prepare_row(row);
    });
  }

  void prepare_row(int64_t row) const {
    const Prepared& band = *std::partition_point(wave_.begin(), wave_.end(), [&](auto& other) {
      return other.tokens.first_row + other.tokens.count <= row;
    });
    const auto own = int(row - band.tokens.first_row);
    const int end = own + 1 < band.tokens.count ? own + 1 : band.tokens.pitch;  // With the padding.
    for (int token = own; token < end; ++token) band.kernel->prepare(call_, band.tokens, token);
  }

  void multiply() const {
    const double work = weights_ * (wave_rows() + kDecodeCost * wave_.size());
    Tasks tasks{int64_t(wave_.size()) * band_tasks_, work};
    if (std::all_of(wave_.begin(), wave_.end(),
                    [](auto& b) { return b.tokens.count <= kFewTokens; })) {
      tasks.most_at_once = kMaxBlockChannels / kChannelStep, tasks.least_at_once = kBlockTasks;
    } else {
      tasks.most_at_once = call_.gate == Gate::kNone ? kBlockTasks : kBlockTasks / 2;
    }
    crew_.run(tasks, [this](int64_t begin, int64_t end) {
      while (begin < end) {
        const Prepared& band = wave_[begin / band_tasks_];
        int part = 0;
        int64_t task = begin % band_tasks_;
        while (task >= tasks_of(part)) task -= tasks_of(part++);
        const Block block = block_at(band.matrix, call_.parts[part].weights.n, task, end - begin);
        multiply_block(band, part, block);
        begin += ceil_div(block.channels, kChannelStep);
      }
    });
  }

  void multiply_block(const Prepared& band, int part, const Block& block) const {
    const MatmulKernel& kernel = *band.kernel;
    const int factors = call_.gate == Gate::kNone ? 1 : 2;
    const size_t sum_bytes = size_t(kernel.sum_bytes) * band.tokens.pitch * kChannelStep *
                             ceil_div(block.channels, kChannelStep);
    char* own = thread_scratch(kernel.own_bytes + factors * sum_bytes);
    Sums sums[2];
    for (int i = 0; i < factors; ++i) {
      const Scratch scratch{own + kernel.own_bytes + i * sum_bytes, own};
      sums[i] = kernel.multiply({call_.parts[part + i].weights, block}, band.tokens, scratch);
    }
    active_isa().kernels.finish(call_, part, block, band.tokens, sums);
  }

  // Those after a ragged call's last group.
  void clear_rows_from(int64_t row) const {
    const Matmul& matmul = call_.parts[0];
    if (!matmul.group_sizes || row == matmul.m) return;
    const size_t bytes = size_t(matmul.weights.n) * size_of(matmul.out_dtype);
    std::memset(static_cast<char*>(matmul.out) + row * bytes, 0, (matmul.m - row) * bytes);
  }

  const FusedMatmul& call_;
  const Crew& crew_;
  const Traits traits_;
  const int k_;
  double weights_ = 0;      // In one matrix of each part.
  int64_t band_tasks_ = 0;  // A gate's two parts share theirs.
  std::vector<Prepared> wave_;
  SharedMemory memory_;
};

}  // namespace

void run(const FusedMatmul& call, const Crew& crew) { MatmulJob(call, crew).run(); }

void run(const Matmul& matmul, const Crew& crew) {
  FusedMatmul alone{};
  alone.count = 1, alone.parts[0] = matmul;
  run(alone, crew);
}

void run(const Dequantize& dequantize, const Crew& crew) {
  if (dequantize.out_dtype != DType::kF32) {
    throw std::invalid_argument("on a CPU the result of dequantize must be float32");
  }
  const Weights& w = dequantize.weights;
  const auto kernel = w.format == kSub1 ? dequantize_sub1 : active_isa().kernels.dequantize;
  const int64_t across = ceil_div(w.n, kChannelStep);
  const Tasks tasks{w.stack * across, double(w.stack) * w.k * w.n * kStoreCost, kBlockTasks};
  crew.run(tasks, [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const Block block = block_at(begin / across, w.n, begin % across, end - begin);
      kernel({w, block}, static_cast<float*>(dequantize.out));
      begin += ceil_div(block.channels, kChannelStep);
    }
  });
}

}  // namespace jaxq::cpu
