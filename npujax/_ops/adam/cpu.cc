// `formula.py`'s passes, each in one crossing of memory.
#include <vector>

#include "npujax/_cpu/vector.h"

namespace npujax {
namespace {

// The layout of `Coefficients` in `rule.py`.
struct Coefficients {
  float step_size, beta1, one_minus_beta1, beta2, one_minus_beta2;
  float epsilon, epsilon_root, decay, grad_scale;
};

enum class Decay : uint8_t { kNone, kDecoupled, kL2 };  // As in `rule.py`.

struct Advanced {
  Vec update, m, v, v_max;
};

// `formula.py`'s `adam_update`, before any rounding.
struct Rule {
  Coefficients c;
  bool nesterov;
  Decay decay_mode;

  INLINE Advanced Apply(Vec var, Vec m, Vec v, Vec grad, const Vec* v_max = nullptr) const {
    Vec g = c.grad_scale * grad;
    if (decay_mode == Decay::kL2) g += c.decay * var;
    const Vec new_m = c.beta1 * m + c.one_minus_beta1 * g;
    const Vec new_v = c.beta2 * v + c.one_minus_beta2 * g * g;
    const Vec numerator = nesterov ? c.beta1 * new_m + c.one_minus_beta1 * g : new_m;
    Vec square = new_v;
    if (v_max) square = *v_max == *v_max ? Max(*v_max, new_v) : *v_max;  // Either one's NaN stays.
    Vec update = -c.step_size * numerator / (Sqrt(square + c.epsilon_root) + c.epsilon);
    if (decay_mode == Decay::kDecoupled) update -= c.decay * var;
    return {update, new_m, new_v, square};
  }
};

// Each of the two types is `ArrayOf` some element, or `Array` for any.
template <class Parameters, class Moments>
void Step(const Call& call) {
  const Parameters var{call["var"]}, new_var{call["new_var"]}, grad{call["grad"]};
  const Moments m{call["m"]}, new_m{call["new_m"]}, v{call["v"]}, new_v{call["new_v"]};
  const Array v_max = call.Optional("v_max"), new_v_max = call.Optional("new_v_max");
  const Array compensation = call.Optional("compensation");
  const Array new_compensation = call.Optional("new_compensation");
  const auto* coefficients = reinterpret_cast<Coefficients*>(call["coefficients"].As<float>());
  const Rule rule{*coefficients, call.Size("nesterov") != 0,
                  static_cast<Decay>(call.Size("decay_mode"))};

  const auto step_vector = [=](int64_t i, int64_t count) {
    const Vec start = Load(var, i, count);
    const Vec largest = v_max.data ? Load(v_max, i, count) : Vec{};
    const Advanced next = rule.Apply(start, Load(m, i, count), Load(v, i, count),
                                     Load(grad, i, count), v_max.data ? &largest : nullptr);
    Store(new_m, i, count, next.m);
    Store(new_v, i, count, next.v);
    if (v_max.data) Store(new_v_max, i, count, next.v_max);
    if (compensation.data) {
      const Vec wanted = next.update + Load(compensation, i, count);
      const Vec reached = Store(new_var, i, count, start + wanted);
      const Vec lost = wanted - (reached - start);
      const auto is_finite = 0 * lost == 0;
      Store(new_compensation, i, count, is_finite ? lost : Vec{});
    } else {
      Store(new_var, i, count, start + next.update);
    }
  };

  // With nothing but bfloat16, the conversions and not the memory would set the pace.
  const bool in_pairs = std::is_same_v<Parameters, ArrayOf<BFloat16>> &&
                        std::is_same_v<Moments, ArrayOf<BFloat16>> && !v_max.data &&
                        !compensation.data;
  const auto step_pairs = [=](int64_t i) {
    const Pairs start = LoadPairs(var, i), g = LoadPairs(grad, i);
    const Pairs old_m = LoadPairs(m, i), old_v = LoadPairs(v, i);
    const Advanced even = rule.Apply(start.even, old_m.even, old_v.even, g.even);
    const Advanced odd = rule.Apply(start.odd, old_m.odd, old_v.odd, g.odd);
    StorePairs(new_m, i, {even.m, odd.m});
    StorePairs(new_v, i, {even.v, odd.v});
    StorePairs(new_var, i, {start.even + even.update, start.odd + odd.update});
  };

  call.threads.ForChunks(var.size, ItemsPerChunk(1), [&](int64_t begin, int64_t end) {
    const auto pairs = step_pairs;  // A local copy, which no store can be thought to change.
    for (; in_pairs && begin + 2 * kLanes <= end; begin += 2 * kLanes) pairs(begin);
    ForVectors(begin, end, step_vector);
  });
}

// The usual mixes of dtypes have loops of their own, which do not branch on them.
void StepInAnyDtypes(const Call& call) {
  const Dtype var = call["var"].dtype, m = call["m"].dtype;
  const bool in_two_dtypes = call["grad"].dtype == var && call["v"].dtype == m;
  WithData(call["var"], [&](auto* data) {
    using Parameters = ArrayOf<std::remove_pointer_t<decltype(data)>>;
    if (in_two_dtypes && m == var) return Step<Parameters, Parameters>(call);
    if (in_two_dtypes && m == Dtype::kFloat32) return Step<Parameters, ArrayOf<float>>(call);
    return Step<Array, Array>(call);
  });
}

// Steps many parameters of one `dtype` where they lie, for one crossing from Python.
void StepEach(const Call& call) {
  struct Row {  // The layout of `step_each_kernel`'s table in `passes.py`.
    int64_t size;
    void *grad, *var, *m, *v, *v_max;
  };
  const Array table = call["table"];
  const auto dtype = static_cast<Dtype>(call.Size("dtype"));
  const size_t row_count = table.size * sizeof(int64_t) / sizeof(Row);
  Call step = call;
  for (size_t i = 0; i < row_count; ++i) {
    const Row row = reinterpret_cast<Row*>(table.As<int64_t>())[i];
    const auto array = [&](const char* name, void* data) {
      return Array{name, data, row.size, dtype};
    };
    step.arrays = {call["coefficients"],
                   array("grad", row.grad),
                   array("var", row.var),
                   array("new_var", row.var),
                   array("m", row.m),
                   array("new_m", row.m),
                   array("v", row.v),
                   array("new_v", row.v),
                   array("v_max", row.v_max),
                   array("new_v_max", row.v_max),
                   array("compensation", nullptr),
                   array("new_compensation", nullptr)};
    StepInAnyDtypes(step);
  }
}

// The inputs are `scale` and then any number of gradients.
void SumOfAllSquares(const Call& call) {
  struct Piece {
    const Array* grad;
    int64_t begin, size;
  };
  constexpr int64_t kPiece = ItemsPerChunk(1);
  constexpr int64_t kRun = 4096;  // So few values that a float32 sum of them stays accurate.
  std::vector<Piece> pieces;
  for (size_t i = 1; i + 1 < call.arrays.size(); ++i) {
    const Array& grad = call.arrays[i];
    for (int64_t begin = 0; begin < grad.size; begin += kPiece) {
      pieces.push_back({&grad, begin, std::min(kPiece, grad.size - begin)});
    }
  }
  const float scale = *call["scale"].As<float>();
  std::vector<double> sums(pieces.size());
  call.threads.ForChunks(static_cast<int64_t>(pieces.size()), 1, [&](int64_t i, int64_t) {
    const Piece piece = pieces[i];
    WithData(*piece.grad, [&](auto* grad) {
      for (int64_t done = 0; done < piece.size; done += kRun) {
        const int64_t size = std::min(kRun, piece.size - done);
        sums[i] += SumOfSquares(grad + piece.begin + done, size, scale);
      }
    });
  });
  double total = 0;
  for (const double sum : sums) total += sum;
  *call["total"].As<float>() = static_cast<float>(total);
}

const Kernel kStep("adam_step", StepInAnyDtypes);
const Kernel kStepEach("adam_step_each", StepEach);
const Kernel kSumOfSquares("sum_of_squares", SumOfAllSquares);

}  // namespace
}  // namespace npujax
