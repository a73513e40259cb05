#include "npujax/_ops/attention/cpu/scores.h"

namespace npujax::attention {
namespace {

// What is added to a column's logits for `count` keys: the bias, or -inf where the mask hides.
INLINE Vec Addend(const Problem& problem, const Column& column, int64_t first_key, int64_t count) {
  using Flags = uint8_t __attribute__((vector_size(kLanes)));
  const Broadcast &bias = problem.bias, &mask = problem.mask;
  Vec addend{};
  if (bias.array.data && bias.HasOneColumn()) {
    addend = Splat(Load(bias.array, column.bias_row, 1)[0]);
  } else if (bias.array.data) {
    addend = Load(bias.array, column.bias_row + first_key, count);
  }
  if (!mask.array.data) return addend;
  const uint8_t* flags = mask.array.As<uint8_t>();
  if (mask.HasOneColumn()) return flags[column.mask_row] ? addend : Splat(-kInfinity);
  const auto shown = ReadLanes<Flags>(flags + (column.mask_row + first_key), count);
  return __builtin_convertvector(shown, Ints) != 0 ? addend : Splat(-kInfinity);
}

bool ShowsAny(const Problem& problem, const Column& column, int64_t first_key, int64_t count) {
  const Vec is_shown = Addend(problem, column, first_key, count) == -kInfinity ? Vec{} : Splat(1);
  return Sum(FirstLanes(is_shown, count, 0)) > 0;
}

// The column's span without the hidden vectors of keys at its two ends. So a causal or padding mask
// that comes as an array saves work too.
Span ShownPart(const Problem& problem, const Column& column) {
  Span part = column.seen;
  while (part.Size() > 0 && !ShowsAny(problem, column, part.begin, std::min(kLanes, part.Size()))) {
    part.begin += kLanes;
  }
  while (part.Size() > kLanes && !ShowsAny(problem, column, part.end - kLanes, kLanes)) {
    part.end -= kLanes;
  }
  return part.Size() > 0 ? part : Span{};
}

}  // namespace

Broadcast::Broadcast(const Call& call, const std::string& name) : array(call.Optional(name)) {
  for (int axis = 0; axis < 4; ++axis) shape[axis] = call.Size(name + "_" + std::to_string(axis));
}

int64_t Broadcast::RowStart(const Column& column) const {
  const int64_t index[] = {column.batch, column.head, column.position};
  int64_t row = 0;
  for (int axis = 0; axis < 3; ++axis) {
    row = row * shape[axis] + (shape[axis] > 1 ? index[axis] : 0);
  }
  return row * shape[3];
}

Pages::Pages(const Call& call)
    : table(call.Optional("table").As<int32_t>()),
      first_keys(call.Optional("first_keys").As<int32_t>()) {
  if (!table) return;
  sequences = call["first_keys"].size;
  table_width = call["table"].size / sequences;
  page_size = call.Size("page_size");
  count = call["key"].size / (page_size * call.Size("key_heads") * call.Size("width"));
}

Span Pages::SlotsOf(Span wanted) const {
  const int32_t* next = std::upper_bound(first_keys + 1, first_keys + sequences, wanted.begin);
  if (next != first_keys + sequences) wanted = wanted.Within({0, *next});
  const int64_t sequence = next - first_keys - 1, position = wanted.begin - first_keys[sequence];
  const int64_t entry = position / page_size, row = position % page_size;
  const int64_t page = entry < table_width ? table[sequence * table_width + entry] : -1;
  const int64_t first = (page >= 0 && page < count ? page : -1) * page_size + row;
  return {first, first + std::min(wanted.Size(), page_size - row)};
}

Problem::Problem(const Call& call)
    : batch(call.Size("batch")),
      queries(call.Size("queries")),
      heads(call.Size("heads")),
      width(call.Size("width")),
      keys(call.Size("keys")),
      key_heads(call.Size("key_heads")),
      value_width(call.Size("value_width")),
      query(call["query"]),
      key(call["key"]),
      value(call["value"]),
      bias(call, "bias"),
      mask(call, "mask"),
      pages(call),
      bad_queries(call.Optional("bad_queries").As<uint8_t>()),
      begin(call["begin"].As<int32_t>()),
      end(call["end"].As<int32_t>()),
      mask_shift(call.Optional("mask_shift").As<int32_t>()),
      span_stride(call["begin"].size == queries ? 0 : queries),
      stream_key(call.Optional("stream_key").As<uint32_t>()),
      head_stride(call.Optional("head_stride").As<uint32_t>()),
      place(call.Optional("place").As<uint32_t>()),
      sink(call.Optional("sink").As<float>()),
      scale(*call["scale"].As<float>()),
      soft_cap(static_cast<float>(call.Value("soft_cap"))) {
  if (!stream_key) return;
  keep_factor = 1 / *call["keep_prob"].As<float>();
  threshold = *call["threshold"].As<int32_t>();
}

Column Problem::ColumnOf(int64_t pair, int64_t index) const {
  const int64_t group = heads / key_heads, element = pair / key_heads;
  const int64_t position = index / group, head = pair % key_heads * group + index % group;
  const int64_t shift = mask_shift && !mask.HasOneColumn() ? mask_shift[position] : 0;
  const int64_t mask_keys = mask.HasOneColumn() ? keys : mask.shape[3];
  const Span in_arrays = Span{0, keys}.Within({shift, shift + mask_keys});
  const int64_t span = element * span_stride + position;
  const Span seen = in_arrays.Within({begin[span], end[span]});
  const int64_t token = element * queries + position;
  const bool is_bad = bad_queries && bad_queries[token];
  Column column{element, head, position, token * heads + head, seen, 0, 0, is_bad};
  if (!bias.array.data && !mask.array.data) return column;

  column.bias_row = bias.RowStart(column);
  column.mask_row = mask.RowStart(column) - shift;
  column.seen = ShownPart(*this, column);
  return column;
}

Slice Problem::KeyRows(const Array& array, int64_t pair, int64_t row_width) const {
  const int64_t first_row = pair / key_heads * keys * key_heads + pair % key_heads;
  return {array, first_row * row_width, key_heads * row_width};
}

Strip::Strip(const Problem& problem) : queries_transposed(problem.width, kStripColumns) {}

void Strip::Locate(const Problem& problem, int64_t pair, int64_t index) {
  const int64_t first = index * kStripColumns;
  size = std::min(kStripColumns, problem.queries * (problem.heads / problem.key_heads) - first);
  seen_by_any = {};
  seen_by_all = {0, problem.keys};
  for (int64_t c = 0; c < Vectors() * kLanes; ++c) {  // The last column fills its vector.
    const Column& column = columns[c] = problem.ColumnOf(pair, first + std::min(c, size - 1));
    seen_by_any = seen_by_any.Joined(column.seen);
    seen_by_all = seen_by_all.Within(column.seen);
    begin[c / kLanes][c % kLanes] = static_cast<int32_t>(column.seen.begin);
    end[c / kLanes][c % kLanes] = static_cast<int32_t>(column.seen.end);
    if (!problem.stream_key) continue;
    const auto head = static_cast<uint32_t>(column.batch * problem.heads + column.head);
    place[c / kLanes][c % kLanes] =
        head * problem.head_stride[column.position] + problem.place[column.position];
  }
  FindRuns();
}

void Strip::FindRuns() {
  run_count = 0;
  for (int64_t c = 0; c < size; ++c) {
    const Span seen = columns[c].seen;
    if (seen.Size() == 0) continue;
    if (run_count == 0 || runs[run_count - 1].keys.Within(seen).Size() == 0) {
      runs[run_count++] = {{c, c}, seen};
    }
    Run& run = runs[run_count - 1];
    run.columns.end = c + 1;
    run.keys = run.keys.Joined(seen);
  }
}

void Strip::PrefetchRows(const Array& array, int64_t row_width) const {
  WithData(array, [&](auto* data) {
    constexpr int64_t kLineValues = 64 / sizeof(*data);
    for (int64_t c = 0; c < size; ++c) {
      const auto* row = data + columns[c].row * row_width;
      for (int64_t i = 0; i < row_width; i += kLineValues) Prefetch(row + i);
    }
  });
}

void Strip::ReadRows(const Array& array, int64_t row_width, Matrix to) const {
  PrefetchRows(array, row_width);
  for (int64_t c = 0; c < size; ++c) {
    if (columns[c].seen.Size() == 0) {
      Fill(to.From(c, 0), {1, row_width}, 0);
    } else {
      Read({array, columns[c].row * row_width, 0}, {1, row_width}, to.From(c, 0));
    }
  }
}

KeyBlock::KeyBlock(const Problem& problem)
    : keys(std::min(kBlockKeys, problem.keys), problem.width),
      values(std::min(kBlockKeys, problem.keys), problem.value_width) {}

void KeyBlock::Load(const Problem& problem, int64_t pair, Span wanted) {
  span = wanted;
  for (int64_t done = 0; done < span.Size();) {
    const Span rest{span.begin + done, span.end};
    const Span rows = problem.pages.table ? problem.pages.SlotsOf(rest) : rest;
    const auto read = [&](const Array& array, int64_t row_width, Matrix to, float missing) {
      const Shape shape{rows.Size(), row_width};
      if (rows.begin < 0) return Fill(to.From(done, 0), shape, missing);
      Read(problem.KeyRows(array, pair, row_width).From(rows.begin, 0), shape, to.From(done, 0));
    };
    // A NaN in a key reaches only the queries that see it, and one in a value would reach more.
    read(problem.key, problem.width, keys, kNan);
    read(problem.value, problem.value_width, values, 0);
    done += rows.Size();
  }
}

Logits::Logits(const Problem& problem)
    : problem_(problem),
      logits_(kBlockKeys, kStripColumns),
      cap_slopes_(kBlockKeys, kStripColumns),
      added_by_column_(kStripColumns, kBlockKeys + kLanes),
      added_(kBlockKeys, kStripColumns) {}

Matrix Logits::Of(const Strip& strip, const KeyBlock& block, Span keys) {
  const Shape shape{keys.Size(), strip.size};
  SetProduct(logits_, shape, block.KeysOf(keys).AsLeft(), strip.queries_transposed, problem_.width);
  const bool adds = problem_.bias.array.data || problem_.mask.array.data;
  if (adds) ReadBiasAndMask(strip, keys);
  const bool hides = strip.seen_by_all.Within(keys).Size() < keys.Size();
  const Matrix logits = logits_.From(0, 0), added = added_.From(0, 0);
  if (problem_.soft_cap != 0) Cap(strip, keys);
  const float scale = problem_.soft_cap != 0 ? problem_.soft_cap : problem_.scale;
  for (int64_t v = 0; v < strip.Vectors(); ++v) {
    const Ints begin = strip.begin[v], end = strip.end[v];
    for (int64_t j = 0; j < shape.rows; ++j) {
      Vec logit = scale * Load(logits[j] + v * kLanes, kLanes);
      if (adds) {
        const Vec addend = Load(added[j] + v * kLanes, kLanes);
        logit = addend == -kInfinity ? addend : logit + addend;
      }
      if (hides) {
        const auto key = static_cast<int32_t>(keys.begin + j);
        logit = begin <= key ? logit : Splat(-kInfinity);
        logit = key < end ? logit : Splat(-kInfinity);
      }
      Store(logits[j] + v * kLanes, kLanes, logit);
    }
  }
  return logits;
}

// Replaces each product by `tanh(scale * product / soft_cap)`, and keeps the slope there.
void Logits::Cap(const Strip& strip, Span keys) {
  const float factor = problem_.scale / problem_.soft_cap;
  const Matrix logits = logits_.From(0, 0), slopes = cap_slopes_.From(0, 0);
  for (int64_t j = 0; j < keys.Size(); ++j) {
    for (int64_t c = 0; c < strip.size; c += kLanes) {
      const Vec tanh = Store(logits[j] + c, kLanes, Tanh(factor * Load(logits[j] + c, kLanes)));
      Store(slopes[j] + c, kLanes, (1 - tanh) * (1 + tanh));
    }
  }
}

void Logits::ThroughCap(const Strip& strip, Span keys, Matrix gradients) const {
  if (problem_.soft_cap == 0) return;
  for (int64_t j = 0; j < keys.Size(); ++j) {
    for (int64_t c = 0; c < strip.size; c += kLanes) {
      const Vec slope = Load(cap_slopes_[j] + c, kLanes);
      Store(gradients[j] + c, kLanes, slope * Load(gradients[j] + c, kLanes));
    }
  }
}

// Fills `added_` with the bias, or -inf where the mask hides, for what each column has in its span.
void Logits::ReadBiasAndMask(const Strip& strip, Span keys) {
  for (int64_t c = 0; c < strip.size; ++c) {
    const Column& column = strip.columns[c];
    const Span seen = column.seen.Within(keys);
    float* row = added_by_column_[c];
    ForVectors(seen.begin, seen.end, [&](int64_t key, int64_t count) {
      Store(row + (key - keys.begin), kLanes, Addend(problem_, column, key, count));
    });
  }
  Transpose(added_by_column_, {strip.size, keys.Size()}, added_);
}

}  // namespace npujax::attention
