// What int8 and int4 share. Columns are divided by a balance, and each chunk of a row is rotated
// and then held as bytes: value = scale * byte + offset.
//
// A Codec says how the bytes are stored. It has:
//   kMagic, kInputsPerWord
//   kTerms                  floats for each row: the scale, and perhaps the offset and the sum
//   encode(slab, record)    rounds the rotated chunk of a vector of rows
//   Reader(record).next()   gives their next four bytes each
//   offset(record)
#pragma once

#include "cpu/rotation/hadamard.h"
#include "formats/dense.h"

namespace fastgemm::cpu {
namespace {

constexpr int64_t kRecordFeatures = 64;

// One chunk of up to 64 features, from one of them on. Its parts lie in the order they are read.
struct Record {
  Word* words;     // [steps][width]
  float* terms;    // [kTerms][width]
  int64_t width;   // a multiple of 16
  int64_t length;  // of the chunk, with its padding

  Record from(int64_t feature) const { return {words + feature, terms + feature, width, length}; }
  float* term(int index) const { return terms + index * width; }
};

template <class Codec>
class Rotated {
 public:
  static constexpr uint32_t kVersion = 1;

  explicit Rotated(const Weight& weight)
      : base_(reinterpret_cast<Word*>(static_cast<char*>(weight.stored.data) + sizeof(Header))),
        features_(round_up(weight.n, 16)),
        inputs_(round_up(weight.k, kChunkUnit)),
        chunk_(chunk_length(weight.k)) {}

  // `first_input` starts a chunk.
  Record record(int64_t first_input, int64_t feature) const {
    const int64_t length = std::min(chunk_, inputs_ - first_input),
                  first = feature / kRecordFeatures * kRecordFeatures,
                  width = std::min(kRecordFeatures, features_ - first);
    Word* const words = base_ + words_before(first_input) + first * words_per_row(length);
    return Record{words, words + length / Codec::kInputsPerWord * width, width, length}.from(
        feature - first);
  }
  static int64_t words_per_row(int64_t length) {
    return length / Codec::kInputsPerWord + Codec::kTerms;
  }
  // Padded like the chunks.
  Bf16* balance() const { return reinterpret_cast<Bf16*>(base_ + words_before(inputs_)); }

  static StoredShape shape(int64_t n, int64_t k) {
    alignas(Header) char header[sizeof(Header)];
    const Rotated parts({.stored = {header}, .n = n, .k = k});
    const int64_t halves =
        sizeof(Header) / 2 + 2 * parts.words_before(parts.inputs_) + parts.inputs_;
    return {StoredShape::Element::buffer, 1, {halves}};
  }

  static void check(const Weight& weight) { Header::check(weight, Codec::kMagic, kVersion); }

  static void encode(const Source& source, const Weight& to, const Threads& threads) {
    new (to.stored.data) Header{Codec::kMagic, kVersion, to.n, to.k, 1, {}};
    const Rotated parts(to);
    std::vector<float> inverse(parts.inputs_);
    for (int64_t input = 0; input < to.k; ++input) {
      store(parts.balance() + input, splat(source.balance ? source.balance[input] : 1), 1);
      const float factor = load(parts.balance() + input, 1)[0];
      inverse[input] = factor == 0 ? 0 : 1 / factor;
    }
    share_out(threads, parts.features_, kRecordFeatures, to.k, [&](int64_t, Range features) {
      float* const slab = scratch<float>(Slot::decoded, kLongestChunk * kLanes);
      for (int64_t feature = features.begin; feature < features.end; feature += kLanes) {
        for (int64_t first = 0; first < to.k; first += parts.chunk_) {
          const Record record = parts.record(first, feature);
          const int64_t count = feature < to.n ? std::min(record.length, to.k - first) : 0;
          if (count) Dense::decode(source.weight, feature, {first, first + count}, slab);
          for (int64_t i = 0; i < record.length; ++i)
            store(slab + i * kLanes,
                  i < count ? load(slab + i * kLanes) * inverse[first + i] : Vec{});
          const Rotation rotation(record.length);
          for (int64_t block = 0; block < rotation.whole(); block += rotation.block)
            rotate_slab_block(rotation, false, false, slab + block * kLanes);
          if (rotation.has_tail())
            rotate_slab_block(rotation, true, false, slab + rotation.tail_start() * kLanes);
          Codec::encode(slab, record);
        }
      }
    });
  }

  static void decode(const Weight& weight, int64_t feature, Range inputs, float* slab) {
    const Rotated parts(weight);
    for (int64_t first = inputs.begin / parts.chunk_ * parts.chunk_; first < inputs.end;
         first += parts.chunk_) {
      const int64_t begin = std::max(inputs.begin, first);
      decode_chunk(parts.record(first, feature), parts.balance() + first,
                   {begin - first, std::min(inputs.end - first, parts.chunk_)},
                   slab + (begin - inputs.begin) * kLanes);
    }
  }

  static void gather(const Weight& weight, std::span<const int64_t> rows, const Weight& to) {
    const Rotated parts(weight), few(to);
    std::copy_n(parts.balance(), parts.inputs_, few.balance());
    for (int64_t first = 0; first < weight.k; first += parts.chunk_) {
      for (int64_t i = 0; i < std::ssize(rows); ++i) {
        const Record from = parts.record(first, rows[i]), into = few.record(first, i);
        for (int64_t word = 0, count = words_per_row(from.length); word < count; ++word)
          std::memcpy(into.words + word * into.width, from.words + word * from.width, sizeof(Word));
      }
    }
  }

  static Runs runs(const Weight& weight, Range features, Range inputs) {
    const Rotated parts(weight);
    const int64_t within = inputs.begin % parts.chunk_;
    const Record record = parts.record(inputs.begin - within, features.begin & -kRecordFeatures);
    const int64_t steps = std::min(inputs.size(), record.length - within) / Codec::kInputsPerWord;
    return {record.words + within / Codec::kInputsPerWord * record.width,
            ceil_div(features.size(), kRecordFeatures), (steps + 1) * record.width * 4,
            words_per_row(record.length) * kRecordFeatures * 4};
  }

  static bool shares_input(const Weight& first, const Weight& second) {
    return std::memcmp(Rotated(first).balance(), Rotated(second).balance(), first.k * 2) == 0;
  }

  static constexpr Format format(std::string_view name, double decode_cycles) {
    return {.name = name,
            .group = kRecordFeatures,
            .input_unit = kRotationBlock,
            .bytes = 4.0 / Codec::kInputsPerWord,
            .decode_cycles = decode_cycles,
            .rounds_input = true,
            .shape = shape,
            .check = check,
            .encode = encode,
            .decode = decode,
            .gather = gather,
            .runs = runs,
            .shares_input = shares_input};
  }

 private:
  int64_t words_before(int64_t input) const {
    return features_ * (input / Codec::kInputsPerWord + ceil_div(input, chunk_) * Codec::kTerms);
  }

  // A block at a time, except that the last goes together with the tail.
  static void decode_chunk(const Record& record, const Bf16* balance, Range wanted, float* slab) {
    alignas(64) float values[2 * kRotationBlock * kLanes];
    const Rotation rotation(record.length);
    const Vec scale = load(record.term(0)), offset = Codec::offset(record);
    const int64_t last = rotation.whole() - rotation.block;
    int64_t first = std::min(wanted.begin & -rotation.block, last);
    typename Codec::Reader reader(record);
    reader.skip(first);
    for (int64_t count; first < wanted.end; first += count) {
      count = first == last ? record.length - last : rotation.block;
      for (int64_t input = 0; input < count; input += 4) {
        const Ints bytes = reader.next();
        FASTGEMM_UNROLL for (int i = 0; i < 4; ++i) {
          const Vec byte = __builtin_convertvector(bytes >> 8 * i & 255, Vec);
          store(values + (input + i) * kLanes, byte * scale + offset);
        }
      }
      if (count > rotation.block)
        rotate_slab_block(rotation, true, true, values + (count - rotation.block) * kLanes);
      rotate_slab_block(rotation, false, true, values);
      for (int64_t i = std::max(first, wanted.begin); i < std::min(first + count, wanted.end);
           ++i) {
        const Vec factor = Vec(Ints{} + (static_cast<int32_t>(balance[i]) << 16));
        store(slab + (i - wanted.begin) * kLanes, load(values + (i - first) * kLanes) * factor);
      }
    }
  }

  Word* base_;
  int64_t features_, inputs_, chunk_;
};

}  // namespace
}  // namespace fastgemm::cpu
