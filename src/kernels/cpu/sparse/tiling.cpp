#include <algorithm>
#include <bit>
#include <numeric>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "kernels/cpu/sparse/sparse.h"

namespace treadle {
namespace {

int most_rows(const Target& target) { return target.vector_registers / 4; }
int64_t columns_of(const SparseProduct& p) { return *as_int(Facts().simplify(count_of(p.reduced))); }

/// The columns in which any of `height` rows from `first` on has an entry.
std::vector<int64_t> shared_columns(const KnownRows& rows, int64_t first, int64_t height) {
  std::vector<int64_t> columns;
  for (int64_t row = first; row < std::min(first + height, std::ssize(rows)); ++row) {
    const auto middle = std::ssize(columns);
    for (const Entry& entry : rows[row]) columns.push_back(entry.column);
    std::inplace_merge(columns.begin(), columns.begin() + middle, columns.end());
  }
  columns.erase(std::unique(columns.begin(), columns.end()), columns.end());
  return columns;
}

template <class Number>
Tensor table_of(DType dtype, const std::vector<Number>& numbers) {
  Tensor table = Tensor::allocate(dtype, {std::ssize(numbers)});
  for (int64_t i = 0; const Number number : numbers)
    table.set(i++,
              is_float(dtype) ? Scalar{.f = static_cast<double>(number)} : Scalar{.i = static_cast<int64_t>(number)});
  return table;
}

/// Writes the visits of one chunk after another.
class VisitWriter {
 public:
  VisitWriter(const KnownRows& rows, const SparseTiling& tiling, int64_t columns)
      : rows_(rows), t_(tiling), columns_(columns) {}

  void add_chunk(int64_t first, int64_t block_columns) {
    std::vector<std::vector<Piece>> blocks(ceil_divide(columns_, block_columns));
    for (int64_t row = first; row < std::min(first + t_.chunk, std::ssize(rows_)); row += t_.rows) {
      for (int64_t column : shared_columns(rows_, row, t_.rows)) {
        std::vector<Piece>& pieces = blocks[column / block_columns];
        if (pieces.empty() || pieces.back().row != row) pieces.push_back({row, {}});
        pieces.back().columns.push_back(column);
      }
    }
    for (std::vector<Piece>& pieces : blocks) {
      // Neighbours of one length need no padding, and the end of their loop is predicted.
      std::ranges::stable_sort(pieces, std::greater(), [](const Piece& piece) { return piece.columns.size(); });
      // A group with nothing to do adds zeros to the spare rows after the chunk.
      pieces.resize(round_up(std::ssize(pieces), t_.groups), {first + t_.chunk, {}});
      for (size_t i = 0; i < pieces.size(); i += t_.groups) add_visit(std::span(pieces).subspan(i, t_.groups), first);
    }
    chunks_.push_back(std::ssize(visits_) / (t_.groups + 1));
  }

  Visits finish(DType dtype) {
    visits_.push_back(std::ssize(offsets_) / t_.groups);
    return {table_of(DType::I32, chunks_), table_of(DType::I32, visits_), table_of(DType::I32, offsets_),
            table_of(dtype, weights_)};
  }

 private:
  /// What a tile of rows has in one block of columns.
  struct Piece {
    int64_t row = 0;
    std::vector<int64_t> columns;
  };

  double weight(int64_t row, int64_t column) const {
    if (row >= std::ssize(rows_)) return 0;
    const auto found = std::ranges::lower_bound(rows_[row], column, {}, &Entry::column);
    return found != rows_[row].end() && found->column == column ? found->weight : 0;
  }

  void add_visit(std::span<const Piece> pieces, int64_t first_row) {
    visits_.push_back(std::ssize(offsets_) / t_.groups);
    for (const Piece& piece : pieces) visits_.push_back(piece.row - first_row);
    for (size_t step = 0; step < pieces[0].columns.size(); ++step) {
      for (const Piece& piece : pieces) {
        // The packed tokens end in a row of zeros, so that padding never meets an infinity.
        const int64_t column = step < piece.columns.size() ? piece.columns[step] : columns_;
        offsets_.push_back(column * t_.tokens());
        for (int64_t i = 0; i < t_.rows; ++i) weights_.push_back(weight(piece.row + i, column));
      }
    }
  }

  const KnownRows& rows_;
  const SparseTiling& t_;
  int64_t columns_;
  std::vector<int64_t> chunks_ = {0};
  std::vector<int64_t> visits_;
  std::vector<int64_t> offsets_;
  std::vector<double> weights_;
};

}  // namespace

int64_t count_entries(const KnownRows& rows) {
  int64_t count = 0;
  for (const auto& row : rows) count += std::ssize(row);
  return count;
}

SparseTiling choose_sparse_tiling(const SparseProduct& p, int64_t block_height, bool is_known, const Target& target,
                                  Choices& choices) {
  SparseTiling t{.lanes = target.lanes(size_of(p.sums->dtype)), .rows = most_rows(target)};
  while (block_height % t.rows != 0) --t.rows;
  // Eight sums hide the latency of an FMA. A known matrix can get them from several rows, which keeps the tokens of
  // more columns in L1.
  t.vectors = std::clamp<int>(std::bit_floor<unsigned>(target.vector_registers / 2 / t.rows), 2, 8);
  if (is_known) t.vectors = std::min(t.vectors, 256 / target.vector_bytes);
  t.vectors = static_cast<int>(choices.pick("token_vectors", {2, 3, 4, 6, 8}, t.vectors));
  if (const auto tokens = as_int(Facts().simplify(p.token_count()))) {
    const int64_t vectors = ceil_divide(*tokens, t.lanes);
    t.vectors = static_cast<int>(ceil_divide(vectors, ceil_divide(vectors, t.vectors)));
  }
  if (is_known) t.groups = std::clamp(8 / (t.vectors * t.rows), 1, 4);
  const int64_t unit = std::lcm<int64_t>(block_height, block_height <= 16 ? t.lanes : 1);
  t.chunk = round_up(std::min<int64_t>(choices.scale("feature_block", {25, 50, 200, 400}, is_known ? 192 : 96),
                                       as_int(p.feature.extent).value_or(kMaxSize)),
                     unit);
  return t;
}

std::pair<int64_t, double> choose_block_height(const SparseProduct& p, const KnownRows& rows, bool may_fill,
                                               const Target& target) {
  const int64_t stored = count_entries(rows);
  const auto height = static_cast<double>(rows.size());
  const auto width = static_cast<double>(columns_of(p));
  // With one or two tokens, a dense product waits on memory for each weight, and a sparse one gathers.
  if (as_int(Facts().simplify(p.token_count())).value_or(kMaxSize) <= kMostVectorTokens)
    return {1, ((4.0 * static_cast<double>(stored)) + (32 * height)) / (height * width)};

  // Cycles for a vector of tokens. A step costs its FMAs, or its loads where rows share too few of them.
  std::pair<int64_t, double> best = {1, 0.75 * static_cast<double>(stored)};
  for (int64_t block = 2; block <= most_rows(target); block *= 2) {
    int64_t steps = 0;
    for (int64_t row = 0; row < std::ssize(rows); row += block) steps += std::ssize(shared_columns(rows, row, block));
    const double cycles = static_cast<double>(steps) * ((0.5 * static_cast<double>(block)) + 0.2);
    if (cycles >= best.second * 1.2) break;
    if (cycles < best.second && (may_fill || steps * block == stored)) best = {block, cycles};
  }
  const double layout = 5 * (height + width);  // Transposing in and out.
  const int64_t tokens = likely_extent(Facts().simplify(p.token_count()));
  const double unused_lanes = static_cast<double>(round_up(tokens, target.lanes())) / static_cast<double>(tokens);
  return {best.first, (best.second + layout) * unused_lanes / (0.55 * height * width)};
}

Visits plan_visits(const SparseProduct& p, const KnownRows& rows, const SparseTiling& tiling, const Target& target) {
  const int64_t stored = count_entries(rows);
  const int64_t columns = columns_of(p);
  // A block of columns keeps its tokens in L1, unless that leaves a visit too few steps to repay moving its sums.
  const int64_t fitting = target.l1_bytes * 3 / 4 / (tiling.tokens() * size_of(p.sums->dtype));
  const int64_t blocks =
      std::clamp<int64_t>(stored / std::ssize(rows) / (int64_t{8} * tiling.rows), 1, ceil_divide(columns, fitting));
  VisitWriter writer(rows, tiling, columns);
  for (int64_t first = 0; first < std::ssize(rows); first += tiling.chunk)
    writer.add_chunk(first, ceil_divide(columns, blocks));
  return writer.finish(p.sums->dtype);
}

}  // namespace treadle
