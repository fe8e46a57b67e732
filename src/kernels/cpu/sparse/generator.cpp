// Finds the sparse matrix in a sum of products, and chooses among the ways to multiply by it.

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "arith/long_sums.h"
#include "ir/interpreter.h"
#include "ir/visit.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/sparse/sparse.h"
#include "kernels/match/constant_matrix.h"
#include "kernels/match/contraction.h"

namespace treadle {
namespace {

/// A dense product is kept unless the sparse one is expected to be this much faster.
constexpr double kWorthSkippingZeros = 0.8;
constexpr int64_t kLargestTable = int64_t{1} << 30;

/// Whether the sizes are fixed, and small enough for 32-bit tables.
bool can_specialize(const SparseProduct& p) {
  const auto columns = as_int(Facts().simplify(count_of(p.reduced)));
  return is_float(p.sums->dtype) && as_int(p.feature.extent).value_or(kMaxSize) < kLargestTable &&
         columns.value_or(kMaxSize) < kLargestTable / 256;
}

std::optional<KnownRows> read_rows(const SparseProduct& p, const BlockRows& matrix, const ConstantOf& constant_of) {
  const Exprs at = {variable("entry"), variable("row"), variable("column")};
  const Exprs parts = {matrix.start(at[1]), matrix.column(at[0]), matrix.weight(at[0], at[1], at[2])};
  Interpreter interpreter;
  for (const Buffer& buffer : free_buffers(invoke("", parts))) {
    if (!constant_of(buffer) || constant_of(buffer)->count() >= kLargestTable / 8) return std::nullopt;
    interpreter.bind(buffer, constant_of(buffer)->bytes.data());
  }
  const auto value = [&](size_t part, int64_t entry, int64_t row = 0, int64_t column = 0) {
    interpreter.bind(at[0], {.i = entry});
    interpreter.bind(at[1], {.i = row});
    interpreter.bind(at[2], {.i = column});
    return interpreter.evaluate(parts[part]);
  };
  const int64_t columns = *as_int(Facts().simplify(count_of(p.reduced)));
  KnownRows rows(*as_int(p.feature.extent));
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    std::vector<Entry> entries;
    for (int64_t entry = value(0, 0, row / matrix.height).i, end = value(0, 0, (row / matrix.height) + 1).i;
         entry < end; ++entry) {
      const int64_t first = value(1, entry).i * matrix.width;
      // What is out of range is for the check at run time to report.
      if (first < 0 || first >= columns) return std::nullopt;
      for (int64_t j = 0; j < matrix.width; ++j)
        entries.push_back({first + j, value(2, entry, row % matrix.height, j).f});
    }
    std::ranges::stable_sort(entries, {}, &Entry::column);
    for (const Entry& entry : entries) {
      if (rows[row].empty() || rows[row].back().column != entry.column) rows[row].push_back({entry.column, 0});
      rows[row].back().weight += entry.weight;
    }
  }
  return rows;
}

/// Whether a sample shows that a good part of it is zero.
bool looks_pruned(const ConstantMatrix& matrix) {
  const int64_t height = std::ssize(matrix.features);
  const int64_t width = std::ssize(matrix.along_k);
  constexpr int64_t kSamples = 512;
  int64_t zeros = 0;
  for (int64_t i = 0; i < kSamples; ++i) zeros += matrix.at(i * height / kSamples, i * 7919 % width).f == 0;
  return zeros * 3 >= kSamples && height * width < kLargestTable;
}

/// The ways to see a sum as a product with a pruned constant.
std::vector<std::pair<SparseProduct, ConstantMatrix>> pruned_factors(const FusedReduction& sum,
                                                                     const ConstantOf& constant_of) {
  std::vector<std::pair<SparseProduct, ConstantMatrix>> found;
  if (sum.term()->has_check || sum.term()->has_call || !as_ints(extents_of(sum.reduced))) return found;
  for (const auto& [factor, dense] :
       {std::pair(sum.term()[0], sum.term()[1]), std::pair(sum.term()[1], sum.term()[0])}) {
    const Expr read = factor->op == Op::Cast && is_half(factor[0]->dtype) ? factor[0] : factor;
    Exprs own = vars_of(sum.outer);
    std::erase_if(own, [&](const Expr& var) { return !uses(read, var); });
    if (read->op != Op::Load || !constant_of(read->buffer) || own.size() != 1 || uses(dense, own[0])) continue;
    const SparseProduct p = sparse_product_of(sum, own[0], sum.reduced, dense);
    const auto matrix =
        can_specialize(p) ? as_constant_matrix(read, {p.feature}, p.reduced, constant_of) : std::nullopt;
    if (matrix && looks_pruned(*matrix)) found.emplace_back(p, *matrix);
  }
  return found;
}

KnownRows nonzeros_of(const ConstantMatrix& matrix) {
  const int64_t height = std::ssize(matrix.features);
  const int64_t width = std::ssize(matrix.along_k);
  KnownRows rows(height);
  constexpr int64_t kBand = 16;  // Whichever way the matrix lies, a band of rows reads whole cache lines.
  for (int64_t band = 0; band < height; band += kBand) {
    for (int64_t column = 0; column < width; ++column) {
      for (int64_t row = band; row < std::min(band + kBand, height); ++row) {
        if (const double value = matrix.at(row, column).f; value != 0) rows[row].push_back({column, value});
      }
    }
  }
  return rows;
}

class Writer {
 public:
  Writer(SparseProduct product, const Target& target, Choices& choices)
      : p_(std::move(product)), target_(target), choices_(choices) {}

  /// At least one form of the matrix is given. With only `rows`, it is a dense one that has zeros everywhere else.
  Implementation run(const StagedKernel& staged, const BlockRows* matrix, const KnownRows* rows, int64_t height) {
    if (!matrix) list_zeros(*rows);
    const auto by_tiles = [&] {
      // Visits add up a row piece by piece, which leaves no loop to cut into runs.
      const auto is_long = [](const std::vector<Entry>& row) { return may_be_long(row.size(), kTileRuns); };
      if (!rows || std::ranges::any_of(*rows, is_long)) {
        const BlockRows stored = matrix ? *matrix : compressed(*rows);
        multiply_tiles(b_, p_, choose_sparse_tiling(p_, stored.height, false, target_, choices_), stored);
        return;
      }
      const SparseTiling tiling = choose_sparse_tiling(p_, height, true, target_, choices_);
      const Visits v = plan_visits(p_, *rows, tiling, target_);
      multiply_tiles(b_, p_, tiling,
                     {table("chunks", v.chunks), table("visits", v.visits), table("offsets", v.offsets),
                      table("weights", v.weights)});
    };
    const auto by_vectors = [&] { multiply_vectors(b_, p_, matrix ? *matrix : compressed(*rows), target_); };
    const Expr has_few = Facts().simplify(p_.token_count() <= kMostVectorTokens);
    if (is_int(has_few, 1)) {
      by_vectors();
    } else if (is_int(has_few, 0) || !matrix) {
      by_tiles();
    } else {
      b_.when(has_few, by_vectors, by_tiles);
    }

    return {
        kernel_for(staged, b_.finish()), {}, tables_, {rows ? p_.token_count() * (count_entries(*rows) * 2) : Expr()}};
  }

 private:
  /// Its length stays out of the kernel, so that layers of one shape share their code.
  Buffer table(const char* name, const Tensor& contents) {
    return tables_.emplace_back(make_buffer(name, contents.dtype, {kMaxSize}), contents).first;
  }

  /// A bit for each weight, which is set if it is zero.
  void list_zeros(const KnownRows& rows) {
    const int64_t features = std::ssize(rows);
    const Tensor bits = Tensor::allocate(DType::U8, {ceil_divide(features * *as_int(count_of(p_.reduced)), 8)});
    const std::span bytes(reinterpret_cast<uint8_t*>(bits.bytes.data()), bits.bytes.size());
    std::ranges::fill(bytes, 0xff);
    for (int64_t row = 0; row < features; ++row) {
      for (const Entry& entry : rows[row]) {
        const int64_t position = (entry.column * features) + row;
        bytes[position / 8] ^= 1U << (position % 8);
      }
    }
    p_.has_zero = [features, zeros = table("zeros", bits)](const Expr& feature, const Expr& column) {
      const Expr position = column * features + feature;
      return ne((cast(DType::I64, load(zeros, {position / 8})) >> (position % 8)) & 1, 0);
    };
  }

  BlockRows compressed(const KnownRows& rows) {
    const int64_t count = count_entries(rows);
    const Tensor starts = Tensor::allocate(DType::I32, {std::ssize(rows) + 1});
    starts.set(0, {});
    for (int64_t row = 0; row < std::ssize(rows); ++row)
      starts.set(row + 1, {.i = starts.get(row).i + std::ssize(rows[row])});
    const Tensor columns = Tensor::allocate(DType::I32, {count});
    const Tensor weights = Tensor::allocate(p_.sums->dtype, {count});
    for (int64_t next = 0; const auto& row : rows) {
      for (const Entry& entry : row) {
        columns.set(next, {.i = entry.column});
        weights.set(next++, {.f = entry.weight});
      }
    }
    const auto reader = [](const Buffer& buffer) {
      return [buffer](const Expr& i) { return cast(DType::I64, load(buffer, {i})); };
    };
    return {1, 1, reader(table("starts", starts)), reader(table("columns", columns)),
            [buffer = table("weights", weights)](const Expr& entry, const Expr&, const Expr&) {
              return load(buffer, {entry});
            }};
  }

  SparseProduct p_;
  const Target& target_;
  Choices& choices_;
  Builder b_;
  std::vector<std::pair<Buffer, Tensor>> tables_;
};

std::optional<Implementation> by_sparse_tensor(const StagedKernel& staged, const FusedReduction& sum,
                                               const ConstantOf& constant_of, const Target& target, Choices& choices) {
  const auto found = match_sparse_tensor(staged, sum);
  if (!found) return std::nullopt;
  const auto& [product, matrix] = *found;
  const auto rows = can_specialize(product) ? read_rows(product, matrix, constant_of) : std::nullopt;
  const int64_t height = rows ? choose_block_height(product, *rows, false, target).first : matrix.height;
  return Writer(product, target, choices).run(staged, &matrix, rows ? &*rows : nullptr, height);
}

std::optional<Implementation> by_pruned_constant(const StagedKernel& staged, const FusedReduction& sum,
                                                 const ConstantOf& constant_of, const Target& target,
                                                 Choices& choices) {
  for (const auto& [product, matrix] : pruned_factors(sum, constant_of)) {
    const KnownRows rows = nonzeros_of(matrix);
    const auto [height, share] = choose_block_height(product, rows, true, target);
    if (choices.flag("skips_zeros", share < kWorthSkippingZeros))
      return Writer(product, target, choices).run(staged, nullptr, &rows, height);
  }
  return std::nullopt;
}

}  // namespace

bool may_skip_zeros(const StagedKernel& staged, const FusedReduction& sum, const ConstantOf& constant_of) {
  return staged.stages[0].routine || !pruned_factors(sum, constant_of).empty();
}

std::optional<Implementation> generate_sparse_product(const StagedKernel& staged, const ConstantOf& constant_of,
                                                      const Target& target, Choices& choices) {
  const auto sum = match_sum_of_products(staged);
  if (!sum) return std::nullopt;
  auto result =
      (staged.stages[0].routine ? by_sparse_tensor : by_pruned_constant)(staged, *sum, constant_of, target, choices);
  if (result && !staged.stages[0].routine) result->kernel.name = "sparse_" + staged.name;
  return result;
}

}  // namespace treadle
