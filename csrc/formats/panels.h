// fp16, cut into the outer kernel's panels: weight[n][k] = stored[n / 64][k][n % 64].
#pragma once

#include "formats/dense.h"

namespace fastgemm::cpu {
namespace {

struct Panels {
  static F16* at(const Weight& weight, int64_t feature, int64_t input) {
    return static_cast<F16*>(weight.stored.data) + (feature / kPiece * weight.k + input) * kPiece +
           feature % kPiece;
  }

  static StoredShape shape(int64_t n, int64_t k) {
    return {StoredShape::Element::float16, 3, {ceil_div(n, kPiece), k, kPiece}};
  }

  static void encode(const Source& source, const Weight& to, const Threads& threads) {
    share_out(threads, to.n, kPiece, to.k, [&](int64_t, Range features) {
      constexpr int64_t kRun = 512;
      alignas(64) float slab[kRun * kLanes];
      for (int64_t feature = features.begin; feature < features.end; feature += kLanes) {
        for (int64_t first = 0; first < to.k; first += kRun) {
          const Range inputs{first, std::min(first + kRun, to.k)};
          Dense::decode(source.weight, feature, inputs, slab);
          F16* const out = at(to, feature, first);
          for (int64_t i = 0; i < inputs.size(); ++i)
            store(out + i * kPiece, load(slab + i * kLanes));
        }
      }
    });
  }

  static void decode(const Weight& weight, int64_t feature, Range inputs, float* slab) {
    const F16* const from = at(weight, feature, inputs.begin);
    for (int64_t i = 0; i < inputs.size(); ++i) store(slab + i * kLanes, load(from + i * kPiece));
  }

  static Runs runs(const Weight& weight, Range features, Range inputs) {
    return {at(weight, features.begin, inputs.begin), ceil_div(features.size(), kPiece),
            inputs.size() * kPiece * 2, weight.k * kPiece * 2};
  }

  static void describe(Problem& problem) {
    const Weight& weight = problem.weight;
    const Matrix pieces{at(weight, weight.first_feature, weight.first_input), Dtype::f16,
                        weight.k * kPiece, kPiece, 1};
    problem.b = problem.backward ? pieces.transposed() : pieces;
    problem.pieces = problem.backward ? Pieces::of_rows : Pieces::of_columns;
  }
};

constexpr Format kPanelsFormat{.name = "panels",
                               .group = kPiece,
                               .shape = Panels::shape,
                               .encode = Panels::encode,
                               .decode = Panels::decode,
                               .runs = Panels::runs,
                               .describe = Panels::describe};

}  // namespace
}  // namespace fastgemm::cpu
