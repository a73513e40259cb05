// The forward pass for a few queries of each sequence. A piece is one query token and some of
// its keys, with all the heads, so it reads whole rows of the cache. The pieces follow from the
// keys' positions alone, and are merged in order. Queries and sums have the order of `LoadTwo`, up
// to their last two whole vectors.
#include <cmath>
#include <vector>

#include "npujax/_cpu/matrix.h"

namespace npujax {
namespace {

constexpr int64_t kPieceKeys = 256;
constexpr int64_t kRoundPieces = 1024;  // A round ends with the token that reaches so many.
constexpr int64_t kStepKeys = 4, kKeysAhead = 2 * kStepKeys;
constexpr int64_t kTileHeads = 4, kTileKeys = kLanes / 4;  // A tile's logits fill a vector.

struct Sizes {
  int64_t heads, key_heads, width, value_width;
};

struct Piece {
  int64_t token, sequence, begin, end;
};

// The rows of a cache that hold a piece's keys or values. A page that the cache lacks reads as NaN.
// They are dealt from `kStepKeys` parts of the piece in turn. Then each key of a step continues a
// run of memory, which the CPU's prefetcher follows, and attention does not depend on the order.
template <class T>
struct Rows {
  const T* at[kPieceKeys];
  int64_t count, size;

  const T* Nearest(int64_t row) const { return at[std::min(row, count - 1)]; }
};

// One key head's part of some rows, and the same part of later rows to fetch meanwhile.
template <class T>
struct Step {
  int64_t first, count;
  const T *parts[kStepKeys], *ahead[kStepKeys];
};

// Whether queries and keys are multiplied as the pairs of bfloat16 that they are.
template <class T>
bool MultipliesPairs() {
  return kLanes == 16 && std::is_same_v<T, BFloat16> && IsAmdWithBFloat16();
}

// The dot products of `kHeads` queries with `kTileKeys` keys of a step, from its key `first`.
template <int64_t kHeads, class T>
INLINE void Score(Matrix queries, const Step<T>& step, int64_t first, int64_t width,
                  [[maybe_unused]] bool in_pairs, Matrix logits) {
  Vec sums[kTileHeads * kTileKeys];
  UNROLL for (int64_t i = 0; i < kTileHeads * kTileKeys; ++i) sums[i] = Vec{};
  const T* const* keys = step.parts + first;
  const auto for_each_sum = [&](int64_t d, auto add) __attribute__((always_inline)) {
    UNROLL for (int64_t h = 0; h < kHeads; ++h) {
      const Vec query = Load(queries[h] + d, kLanes);
      UNROLL for (int64_t j = 0; j < kTileKeys; ++j) add(sums[h * kTileKeys + j], query, keys[j]);
    }
  };
  const auto fetch_ahead = [&](int64_t d) __attribute__((always_inline)) {
    UNROLL for (int64_t j = 0; j < kTileKeys; ++j) Prefetch(step.ahead[first + j] + d);
  };
  int64_t d = 0;
#if defined(__AVX512F__)
  for (; in_pairs && d + 2 * kLanes <= width; d += 2 * kLanes) {
    fetch_ahead(d);
    for_each_sum(d, [d](Vec& sum, Vec query, const T* key) {
      sum = AddProductsOfPairs(query, ReadLanes<Vec>(key + d, kLanes), sum);
    });
  }
#endif
  for (; d + 2 * kLanes <= width; d += 2 * kLanes) {
    fetch_ahead(d);
    for_each_sum(d,
                 [d](Vec& sum, Vec query, const T* key) { sum += query * LoadTwo(key + d).even; });
    for_each_sum(d + kLanes,
                 [d](Vec& sum, Vec query, const T* key) { sum += query * LoadTwo(key + d).odd; });
  }
  for (; d < width; d += kLanes) {
    const int64_t count = std::min(kLanes, width - d);
    for_each_sum(d,
                 [=](Vec& sum, Vec query, const T* key) { sum += query * Load(key + d, count); });
  }
  float totals[kLanes];
  Store(totals, kLanes, Sums(sums));
  UNROLL for (int64_t h = 0; h < kHeads; ++h) {
    std::memcpy(logits[h] + first, totals + h * kTileKeys, sizeof(float) * kTileKeys);
  }
}

// Adds a step's weighted values, from `d`, to `kTwos` times two vectors of `kHeads` sums. Each two
// have `count` values. If those do not fill both, they are in their plain order.
template <int64_t kHeads, int64_t kTwos, class T>
INLINE void Weigh(Matrix weights, const Step<T>& step, int64_t d, int64_t count, Matrix out) {
  Vec sums[kHeads][2 * kTwos];
  UNROLL for (int64_t h = 0; h < kHeads; ++h) {
    UNROLL for (int64_t v = 0; v < 2 * kTwos; ++v) {
      sums[h][v] = Load(out[h] + d + v * kLanes, kLanes);
    }
  }
  for (int64_t j = 0; j < step.count; ++j) {
    UNROLL for (int64_t v = 0; v < 2 * kTwos; v += 2) {
      Prefetch(step.ahead[j] + d + v * kLanes);
      const T* from = step.parts[j] + d + v * kLanes;
      Pairs values{};
      if (count == 2 * kLanes) {
        values = LoadTwo(from);
      } else {
        values.even = Load(from, std::min(count, kLanes));
        if (count > kLanes) values.odd = Load(from + kLanes, count - kLanes);
      }
      UNROLL for (int64_t h = 0; h < kHeads; ++h) {
        sums[h][v] += weights[h][j] * values.even;
        sums[h][v + 1] += weights[h][j] * values.odd;
      }
    }
  }
  UNROLL for (int64_t h = 0; h < kHeads; ++h) {
    UNROLL for (int64_t v = 0; v < 2 * kTwos; ++v) {
      Store(out[h] + d + v * kLanes, kLanes, sums[h][v]);
    }
  }
}

// Calls `f(count, head, step)` for each step of keys and each tile of query heads. The last steps
// fetch the first of the `following` rows, if they are as long.
template <class T, class F>
INLINE void ForTiles(const Sizes& sizes, const Rows<T>& rows, const Rows<T>& following, F f) {
  const int64_t group = sizes.heads / sizes.key_heads, width = rows.size / sizes.key_heads;
  for (int64_t first = 0; first < rows.count; first += kStepKeys) {
    const T *own_rows[kStepKeys], *later_rows[kStepKeys];
    UNROLL for (int64_t j = 0; j < kStepKeys; ++j) {
      const int64_t later = first + j + kKeysAhead;
      const bool goes_on = later >= rows.count && following.size == rows.size;
      own_rows[j] = rows.Nearest(first + j);
      later_rows[j] = goes_on ? following.Nearest(later - rows.count) : rows.Nearest(later);
    }
    Step<T> step;
    step.first = first, step.count = std::min(kStepKeys, rows.count - first);
    for (int64_t key_head = 0; key_head < sizes.key_heads; ++key_head) {
      UNROLL for (int64_t j = 0; j < kStepKeys; ++j) {
        step.parts[j] = own_rows[j] + key_head * width;
        step.ahead[j] = later_rows[j] + key_head * width;
      }
      const int64_t last = (key_head + 1) * group;
      for (int64_t head = key_head * group; head < last; head += kTileHeads) {
        WithCount<kTileHeads>(last - head, [&](auto count) { f(count, head, step); });
      }
    }
  }
}

// Turns a row of unscaled logits into weights. Returns the largest logit and the weights' sum.
// A `cap` of 0 is none.
std::pair<float, float> ToWeights(float* logits, int64_t keys, float scale, float cap) {
  Vec most = Splat(std::numeric_limits<float>::lowest()), totals{};
  ForVectors(0, keys, [&](int64_t j, int64_t count) {
    Vec logit = scale * Load(logits + j, count);
    if (cap != 0) logit = cap * Tanh(logit / cap);
    most = Max(FirstLanes(Store(logits + j, count, logit), count, -kInfinity), most);
  });
  float largest = most[0];
  for (int64_t lane = 1; lane < kLanes; ++lane) largest = std::max(largest, most[lane]);
  ForVectors(0, keys, [&](int64_t j, int64_t count) {
    const Vec weights = FirstLanes(Exp(Load(logits + j, count) - largest), count, 0);
    totals += Store(logits + j, count, weights);
  });
  return {largest, Sum(totals)};
}

// One round of tokens, which bounds the memory of their pieces' sums. `T` is the cache's dtype.
template <class T>
class Decoder {
  static constexpr bool kIsInt8 = std::is_same_v<T, int8_t>;
  using Query = std::conditional_t<kIsInt8, float, T>;

 public:
  Decoder(const Call& call, int64_t first_token)
      : call_(call),
        pages_(call.Size("pages")),
        page_size_(call.Size("page_size")),
        table_width_(call.Size("table_width")),
        sizes_(SizesOf(call)),
        missing_row_(sizes_.key_heads * std::max(sizes_.width, sizes_.value_width)),
        first_token_(first_token),
        end_token_(first_token),
        pieces_(TakeRound()),
        sums_(PieceCount() * sizes_.heads, sizes_.value_width + kLanes),
        statistics_(PieceCount() * sizes_.heads) {
    // With every bit set, a float of any dtype is NaN.
    std::memset(missing_row_.data(), 0xff, missing_row_.size() * sizeof(T));
  }

  // Returns the token after the round's last.
  int64_t Run() {
    struct Scratch {
      Block queries, weights;
    };
    const auto make_scratch = [&] {
      return Scratch{{sizes_.heads, sizes_.width}, {sizes_.heads, kPieceKeys}};
    };
    const int64_t in_a_task = CeilDiv(PieceCount() + 1, 16 * call_.threads.count);
    const auto attend = [&](Scratch& scratch, int64_t task) {
      const int64_t end = std::min((task + 1) * in_a_task, PieceCount());
      for (int64_t index = task * in_a_task; index < end; ++index) {
        Attend(index, index + 1 < end, scratch.queries, scratch.weights);
      }
    };
    call_.threads.ForTasks(CeilDiv(PieceCount(), in_a_task), make_scratch, attend);
    const auto first_piece_of = [&](int64_t token) {
      const auto is_earlier = [=](const Piece& piece) { return piece.token < token; };
      return std::partition_point(pieces_.begin(), pieces_.end(), is_earlier) - pieces_.begin();
    };
    const int64_t chunk = ItemsPerChunk(16 * sizes_.heads * sizes_.value_width);
    call_.threads.ForChunks(end_token_ - first_token_, chunk, [&](int64_t begin, int64_t end) {
      for (int64_t token = first_token_ + begin; token < first_token_ + end; ++token) {
        Merge(token, first_piece_of(token), first_piece_of(token + 1));
      }
    });
    return end_token_;
  }

 private:
  static Sizes SizesOf(const Call& call) {
    const int64_t rows = call["lse"].size;
    return {call.Size("heads"), call.Size("key_heads"), call["query"].size / rows,
            call["out"].size / rows};
  }

  int64_t PieceCount() const { return static_cast<int64_t>(pieces_.size()); }

  std::vector<Piece> TakeRound() {
    const Array sequences = call_["sequence"], begins = call_["begin"], ends = call_["end"];
    const int64_t last_sequence = call_["table"].size / table_width_ - 1;
    std::vector<Piece> pieces;
    while (end_token_ < sequences.size && static_cast<int64_t>(pieces.size()) < kRoundPieces) {
      const int64_t t = end_token_++;
      const int64_t sequence = std::clamp<int64_t>(sequences.As<int32_t>()[t], 0, last_sequence);
      const int64_t begin = std::max(begins.As<int32_t>()[t], 0);
      const int64_t end = std::min<int64_t>(ends.As<int32_t>()[t], table_width_ * page_size_);
      // An even number of pieces of one size keeps two threads equally busy.
      const int64_t keys = end - begin;
      const int64_t count = keys <= kPieceKeys / 2 ? 1 : 2 * CeilDiv(keys, 2 * kPieceKeys);
      for (int64_t i = 0; keys > 0 && i < count; ++i) {
        pieces.push_back({t, sequence, begin + keys * i / count, begin + keys * (i + 1) / count});
      }
    }
    return pieces;
  }

  Rows<T> RowsOf(const Piece& piece, const Array& cache, int64_t width) const {
    const int32_t* table = call_["table"].As<int32_t>() + piece.sequence * table_width_;
    Rows<T> rows{{}, piece.end - piece.begin, sizes_.key_heads * width};
    int64_t entry = piece.begin / page_size_, row = piece.begin % page_size_;
    const int64_t steps = rows.count / kStepKeys;  // Any keys after those keep their places.
    for (int64_t j = 0, part = 0, step = 0; j < rows.count; ++j, ++row, ++step) {
      if (step == steps) ++part, step = 0;
      if (row == page_size_) ++entry, row = 0;
      const int64_t page = table[entry];
      const bool is_in_cache = page >= 0 && page < pages_;
      rows.at[j < steps * kStepKeys ? step * kStepKeys + part : j] =
          is_in_cache ? cache.As<T>() + (page * page_size_ + row) * rows.size : missing_row_.data();
    }
    return rows;
  }

  // `has_next` says whether this thread goes on to the next piece.
  void Attend(int64_t index, bool has_next, Matrix queries, Matrix weights) {
    const Piece piece = pieces_[index];
    const int64_t heads = sizes_.heads, width = sizes_.width, value_width = sizes_.value_width;
    const Rows<T> keys = RowsOf(piece, call_["keys"], width);
    const Rows<T> values = RowsOf(piece, call_["values"], value_width);
    const Rows<T> next_keys = RowsOf(pieces_[has_next ? index + 1 : index], call_["keys"], width);
    const Query* query = call_["query"].As<Query>() + piece.token * heads * width;
    for (int64_t h = 0; h < heads; ++h) ReadQuery(query + h * width, queries[h]);
    ForTiles(sizes_, keys, values, [&](auto tile, int64_t head, const Step<T>& step) {
      const Matrix own = queries.From(head, 0), logits = weights.From(head, step.first);
      for (int64_t j = 0; j < step.count; j += kTileKeys) {
        Score<tile()>(own, step, j, width, in_pairs_, logits);
      }
    });

    const float scale = *call_["scale"].As<float>();
    const auto cap = static_cast<float>(call_.Value("soft_cap"));
    if constexpr (kIsInt8) ScaleBySlot(keys, call_["keys"], call_.Optional("key_scale"), weights);
    for (int64_t h = 0; h < heads; ++h) {
      statistics_[index * heads + h] = ToWeights(weights[h], keys.count, scale, cap);
    }
    if constexpr (kIsInt8) {
      ScaleBySlot(values, call_["values"], call_.Optional("value_scale"), weights);
    }
    const Matrix sums = sums_.From(index * heads, 0);
    Fill(sums, {heads, value_width + kLanes}, 0);
    ForTiles(sizes_, values, next_keys, [&](auto tile, int64_t head, const Step<T>& step) {
      const Matrix own = weights.From(head, step.first), out = sums.From(head, 0);
      int64_t d = 0;
      for (; kLanes == 16 && d + 4 * kLanes <= value_width; d += 4 * kLanes) {
        Weigh<tile(), 2>(own, step, d, 2 * kLanes, out);
      }
      for (; d + 2 * kLanes <= value_width; d += 2 * kLanes) {
        Weigh<tile(), 1>(own, step, d, 2 * kLanes, out);
      }
      if (d < value_width) Weigh<tile(), 1>(own, step, d, value_width - d, out);
    });
  }

  // Multiplies each head's number for each row by that slot's scale, if there are scales. They are
  // for each key head, or for all. No int8 is NaN, so it is here that a missing page becomes that.
  void ScaleBySlot(const Rows<T>& rows, const Array& cache, const Array& scales,
                   Matrix numbers) const {
    const int64_t in_a_slot = scales.data ? scales.size / (pages_ * page_size_) : 1;
    const int64_t sharing_heads = sizes_.heads / in_a_slot;
    for (int64_t j = 0; j < rows.count; ++j) {
      const bool is_missing = rows.at[j] == missing_row_.data();
      if (!is_missing && !scales.data) continue;
      const int64_t first = is_missing ? 0 : (rows.at[j] - cache.As<T>()) / rows.size * in_a_slot;
      for (int64_t i = 0, h = 0; i < in_a_slot; ++i) {
        const float scale = is_missing ? kNan : Load(scales, first + i, 1)[0];
        for (; h < (i + 1) * sharing_heads; ++h) numbers[h][j] *= scale;
      }
    }
  }

  // In the order in which `Score` loads a key.
  void ReadQuery(const Query* query, float* to) const {
    int64_t d = 0;
    for (; d + 2 * kLanes <= sizes_.width; d += 2 * kLanes) {
      const Pairs values = LoadTwo(query + d);
      Store(to + d, kLanes, in_pairs_ ? ReadLanes<Vec>(query + d, kLanes) : values.even);
      Store(to + d + kLanes, kLanes, values.odd);
    }
    ForVectors(d, sizes_.width,
               [&](int64_t i, int64_t count) { Store(to + i, kLanes, Load(query + i, count)); });
  }

  // Writes a token's results from its pieces, which are those from `begin` to `end`.
  void Merge(int64_t token, int64_t begin, int64_t end) const {
    const int64_t heads = sizes_.heads, width = sizes_.value_width;
    const Array sinks = call_.Optional("sink");
    const Array out = call_["out"];
    float* lse = call_["lse"].As<float>() + token * heads;
    const bool is_bad = call_["is_bad"].As<uint8_t>()[token] != 0;
    std::vector<float> shares(end - begin);
    for (int64_t h = 0; h < heads; ++h) {
      const float sink = sinks.data ? Load(sinks, h, 1)[0] : -kInfinity;
      float largest = std::max(std::numeric_limits<float>::lowest(), sink);
      for (int64_t i = begin; i < end; ++i) {
        largest = std::max(largest, statistics_[i * heads + h].first);
      }
      float total = is_bad ? kNan : std::exp(sink - largest);
      for (int64_t i = begin; i < end; ++i) {
        const auto [own_largest, own_total] = statistics_[i * heads + h];
        shares[i - begin] = std::exp(own_largest - largest);
        total += shares[i - begin] * own_total;
      }
      lse[h] = total == 0 ? -kInfinity : largest + std::log(total);
      const auto merged = [&](int64_t d) {
        Vec sum{};
        for (int64_t i = begin; i < end; ++i) {
          sum += shares[i - begin] * Load(sums_[i * heads + h] + d, kLanes);
        }
        return total == 0 ? Vec{} : sum / total;
      };
      const int64_t start = (token * heads + h) * width;
      int64_t d = 0;
      for (; std::is_same_v<T, BFloat16> && d + 2 * kLanes <= width; d += 2 * kLanes) {
        StorePairs(out, start + d, {merged(d), merged(d + kLanes)});
      }
      ForVectors(d, width,
                 [&](int64_t i, int64_t count) { Store(out, start + i, count, merged(i)); });
    }
  }

  const Call& call_;
  const int64_t pages_, page_size_, table_width_;
  const Sizes sizes_;
  const bool in_pairs_ = MultipliesPairs<T>();
  std::vector<T> missing_row_;
  int64_t first_token_, end_token_;
  const std::vector<Piece> pieces_;
  // For each piece and head: the weighted sum of the values, and the largest logit and the total.
  const Block sums_;
  std::vector<std::pair<float, float>> statistics_;
};

template <class T>
void Decode(const Call& call) {
  for (int64_t token = 0; token < call["sequence"].size;) token = Decoder<T>(call, token).Run();
}

const Kernel kDecode("paged_decode", [](const Call& call) {
  if (call["keys"].dtype == Dtype::kInt8) return Decode<int8_t>(call);
  WithData(call["query"],
           [&](auto* query) { Decode<std::remove_pointer_t<decltype(query)>>(call); });
});

}  // namespace
}  // namespace npujax
