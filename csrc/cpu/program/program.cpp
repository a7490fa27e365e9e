#include "cpu/program/program.h"

#include <algorithm>
#include <atomic>

#include "cpu/gemm.h"

namespace fastgemm::cpu {
namespace {

// Rows that a thread takes through all the steps at once: enough to pay for reading the weights,
// and few enough to stay in its cache.
constexpr int64_t kFewestRows = 64, kUsualRows = 256;

// How a batch is shared out. With one worker, every step uses all the threads.
struct Shares {
  int64_t workers, parts, rows;  // `rows` is the most in a part

  Shares(const Program& program, int threads) {
    const int64_t batch = program.batch, total = batch * program.length;
    const bool even = batch % threads == 0 || batch >= 8 * threads;
    workers = even && total >= kFewestRows * threads ? threads : 1;
    const int64_t wanted = ceil_div(total, kUsualRows * threads / workers);
    parts = std::min(batch, round_up(wanted, workers));
    rows = ceil_div(batch, parts) * program.length;
  }
};

// Runs the steps on some of the batch entries.
class Run {
 public:
  Run(const Program& program, Range entries, char* arena, const Machine& machine,
      const Threads& threads)
      : length_(program.length),
        entries_(entries),
        rows_(entries.size() * length_),
        arena_(arena),
        machine_(machine),
        threads_(threads) {}

  void all(std::span<const Step> steps) const {
    for (size_t count; !steps.empty(); steps = steps.subspan(count)) {
      const Step::Kind kind = steps[0].kind;
      if (kind == Step::Kind::product) {
        count = multiply(steps);
      } else if (kind == Step::Kind::attend) {
        count = 1;
        attend_step(steps[0]);
      } else {
        count = row_steps(steps);
      }
    }
  }

 private:
  Matrix at(const Place& place, int64_t row = 0) const {
    if (place.width == 0) return {};
    if (place.offset < 0) return place.matrix.from(0, entries_.begin * length_ + row, place.col);
    Matrix matrix = place.matrix;
    matrix.data = arena_ + place.offset * rows_;
    return matrix.from(0, row, place.col);
  }

  // The products that come next and have one input.
  size_t multiply(std::span<const Step> steps) const {
    constexpr size_t kMost = 4;
    Problem problems[kMost];
    size_t count = 0;
    for (const Step& step : steps.first(std::min(kMost, steps.size()))) {
      if (step.kind != Step::Kind::product || step.a.width != steps[0].a.width ||
          at(step.a).data != at(steps[0].a).data)
        break;
      // A thread may read what it has just written itself, which is so if the columns are the same.
      const auto feeds = [&](const Step& earlier) {
        return earlier.out.offset == step.b.offset && earlier.out.width != step.b.width;
      };
      if (step.b.width && std::ranges::any_of(steps.first(count), feeds)) break;
      Problem& problem = problems[count++] = step.product;
      problem.m = rows_;
      problem.a = at(step.a);
      problem.out = at(step.out);
      problem.epilogue.residual = at(step.b);
    }
    gemm({problems, count}, machine_, threads_);
    return count;
  }

  // The steps that come next and keep to their own rows, which each thread takes through them all.
  size_t row_steps(std::span<const Step> steps) const {
    const auto other = std::ranges::find_if(steps, [](const Step& step) {
      return step.kind == Step::Kind::product || step.kind == Step::Kind::attend;
    });
    steps = steps.first(other - steps.begin());
    share_out(threads_, rows_, 1, steps[0].a.width, [&](int64_t, Range mine) {
      for (const Step& step : steps) {
        if (step.kind == Step::Kind::norm || step.kind == Step::Kind::combine) {
          const auto kernel = step.kind == Step::Kind::norm ? machine_.kernels->normalize
                                                            : machine_.kernels->combine;
          kernel(step.rows, at(step.a, mine.begin), at(step.b, mine.begin),
                 at(step.out, mine.begin), mine.size());
          continue;
        }
        for (int64_t row = mine.begin, end; row < mine.end; row = end) {
          end = std::min(mine.end, (row / length_ + 1) * length_);
          by_position(step, {row, end});
        }
      }
    });
    return steps.size();
  }

  // Rows of one batch entry.
  void by_position(const Step& step, Range rows) const {
    const int64_t entry = entries_.begin + rows.begin / length_, position = rows.begin % length_;
    const Matrix from = at(step.a, rows.begin);
    if (step.kind == Step::Kind::rotary) {
      return machine_.kernels->rotate_pairs(step.rows, from, step.cache.of(entry, 0, position),
                                            step.sines.of(entry, 0, position),
                                            at(step.out, rows.begin), rows.size());
    }
    RowStep copy = step.rows;
    copy.width = copy.group;
    for (int64_t head = 0; head < step.rows.width / copy.group; ++head) {
      machine_.kernels->combine(copy, from.from(0, 0, head * copy.group), {},
                                step.cache.of(entry, head, position), rows.size());
    }
  }

  void attend_step(const Step& step) const {
    Attention attention = step.attention.entries(entries_);
    const auto as_heads = [&](const Place& place, int64_t features, Heads& heads) {
      if (place.width == 0) return;
      heads = {at(place), length_ * place.matrix.row_stride};
      heads.matrix.batch_stride = features;
    };
    as_heads(step.a, attention.key_features, attention.query);
    as_heads(step.b, attention.key_features, attention.key);
    as_heads(step.c, attention.value_features, attention.value);
    as_heads(step.out, attention.value_features, attention.out);
    attend(attention, machine_, threads_);
  }

  const int64_t length_;
  const Range entries_;
  const int64_t rows_;
  char* const arena_;
  const Machine& machine_;
  const Threads& threads_;
};

}  // namespace

int64_t Program::arena_bytes(int threads) const {
  const Shares shares(*this, threads);
  return shares.workers * shares.rows * row_bytes;
}

void run_program(const Program& program, char* arena, const Machine& machine,
                 const Threads& threads) {
  const Shares shares(program, threads.count);
  const Threads this_thread{1, nullptr};
  std::atomic<int64_t> next{0};
  const auto take_parts = [&](int64_t worker) {
    for (int64_t part; (part = next++) < shares.parts;) {
      Run(program, split(program.batch, shares.parts, part),
          arena + worker * shares.rows * program.row_bytes, machine,
          shares.workers > 1 ? this_thread : threads)
          .all(program.steps);
    }
  };
  shares.workers == 1 ? take_parts(0) : threads.run(shares.workers, std::cref(take_parts));
}

}  // namespace fastgemm::cpu
