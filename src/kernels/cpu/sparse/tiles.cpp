// Vectors run across tokens, so that a stored weight, wherever its column is, scales whole vectors.
//
//   parallel for each tile of tokens:
//     pack the dense factor, with a row for each column of the matrix
//     parallel for each chunk of features:
//       for each few rows: sums in registers += weight * the packed row of its column, for each stored entry
//       the epilogue, while the chunk's sums are in cache

#include <algorithm>
#include <numeric>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/cpu/gemm/tile.h"
#include "kernels/cpu/sparse/sparse.h"
#include "kernels/cpu/vectors.h"
#include "kernels/match/strides.h"

namespace treadle {
namespace {

/// How many tokens from the last loop's variable on flat code takes as one run: it may span several loops.
Expr run_length(const std::vector<Loop>& tokens, Stmt code) {
  Loop run = tokens.back();
  for (size_t i = tokens.size() - 1; i > 0 && are_one_run(tokens[i - 1], run, code); --i) {
    code = Substitution(tokens[i - 1].var, 0)(code);
    run.extent = run.extent * tokens[i - 1].extent;
  }
  return run.extent;
}

class TileWriter {
 public:
  /// Fills the chunk's sums, for this many vectors of tokens.
  using Multiply = std::function<void(const TileWriter&, int vectors)>;

  TileWriter(Builder& b, const SparseProduct& product, const SparseTiling& tiling)
      : b_(b), p_(product), t_(tiling), dtype_(product.sums->dtype), count_(Facts().simplify(product.token_count())) {}

  Buffer packed;  ///< Flat.
  Buffer sums;
  Expr chunk;
  Expr features;  ///< In this chunk.

  void run(const Multiply& multiply) {
    const Expr columns = count_of(p_.reduced);
    const Expr tiles = b_.let("tiles", ceil_div(count_, t_.tokens()));
    b_.parallel("tile", tiles, outer_grain(tiles, columns * p_.feature.extent, is_uneven(b_, tiles)),
                [&](const Expr& tile) {
                  packed = b_.alloc("packed", dtype_, {(columns + 1) * t_.tokens()});
                  first_ = b_.let("first_token", tile * t_.tokens());
                  width_ = b_.let("width", piece_of(count_, first_, t_.tokens()));
                  const std::vector<int> widths = tile_widths();
                  Expr vectors = widths[0];
                  for (int narrower : widths) vectors = select(width_ <= narrower * t_.lanes, narrower, vectors);
                  vectors = b_.let("vectors", vectors);
                  pack(vectors);
                  b_.loop("j", t_.tokens(), LoopKind::Vectorized,
                          [&](const Expr& j) { b_.store(packed, {columns * t_.tokens() + j}, 0); });

                  const Expr needs_zeros = has_non_finite_token();
                  b_.parallel("chunk", ceil_div(p_.feature.extent, t_.chunk), grain_for(columns * t_.chunk * 4),
                              [&](const Expr& index) {
                                chunk = index;
                                sums = b_.alloc("sums", dtype_, {round_up(t_.chunk, t_.lanes) + t_.rows, t_.tokens()});
                                features = b_.let("features", piece_of(p_.feature.extent, chunk * t_.chunk, t_.chunk));
                                for (int width : widths) b_.when(eq(vectors, width), [&] { multiply(*this, width); });
                                if (p_.has_zero) b_.when(needs_zeros, [&] { add_skipped_zeros(vectors); });
                                p_.feature_is_innermost ? finish_transposed() : finish_in_runs();
                              });
                });
  }

 private:
  /// In vectors, the widest first. The last tile uses the least that covers it.
  std::vector<int> tile_widths() const {
    std::vector<int> widths = {t_.vectors};
    const auto count = as_int(count_);
    const int rest = static_cast<int>((count.value_or(0) % t_.tokens() + t_.lanes - 1) / t_.lanes);
    for (int width : count ? std::vector{rest} : std::vector{t_.vectors / 2, t_.vectors / 4}) {
      if (width > 0 && width < widths.back()) widths.push_back(width);
    }
    return widths;
  }

  /// The loop variables of a token of the tile. One past the end repeats the last.
  Exprs token_at(const Expr& token) {
    Exprs at = delinearize(b_.let("token", min(first_ + token, count_ - 1)), extents_of(p_.tokens));
    for (Expr& index : at) index = b_.let("at", index);
    return at;
  }

  /// `code` for the token that is `lane` further along the run.
  template <class Code>
  Code along_run(const Code& code, Exprs at, const Expr& lane) const {
    at.back() = at.back() + lane;
    return Substitution(vars_of(p_.tokens), at)(code);
  }

  Expr packed_row() const { return linearize(vars_of(p_.reduced), extents_of(p_.reduced)) * t_.tokens(); }

  void pack(const Expr& vectors) {
    if (p_.has_zero) {
      probes_ = b_.alloc("probes", dtype_, {t_.tokens()});
      b_.loop("j", t_.tokens(), LoopKind::Vectorized, [&](const Expr& j) { b_.store(probes_, {j}, 0); });
    }
    std::vector<Loop> loops = p_.tokens;
    loops.insert(loops.end(), p_.reduced.begin(), p_.reduced.end());
    const Stmt flat = with_flat_views(b_, invoke("", {p_.dense}), loops);
    const Expr& dense = flat->args[0];
    const Exprs offsets = offsets_in(flat, loops);
    const auto is_unit = [&](const Loop& loop) {
      return !offsets.empty() && !is_int(loop.extent, 1) && estimate_stride(offsets.back(), loop) == 1;
    };
    const auto across = std::ranges::find_if(p_.reduced, is_unit);
    const bool transposes = across != p_.reduced.end() && !is_unit(p_.tokens.back());
    const Expr run = run_length(p_.tokens, flat);
    const auto is_run = [&](const Expr& token, int64_t length) {
      return ((first_ + token) % run + length <= run) & (token + length <= width_);
    };
    const auto copy_run = [&](const Expr& token, int64_t length) {
      const Exprs at = token_at(token);
      b_.add(nest(p_.reduced, b_.capture([&] {
        b_.loop("j", length, LoopKind::Vectorized, [&](const Expr& j) {
          const Expr element = b_.let("element", along_run(dense, at, j));
          b_.store(packed, {packed_row() + token + j}, element);
          probe(token + j, element);
        });
      })));
    };

    b_.when(
        transposes ? false : is_run(0, t_.tokens()), [&] { copy_run(0, t_.tokens()); },
        [&] {
          b_.parallel("vector", vectors, grain_for(count_of(p_.reduced) * t_.lanes * 2), [&](const Expr& vector) {
            const Expr token = vector * t_.lanes;
            b_.when(
                transposes ? across->extent >= t_.lanes : is_run(token, t_.lanes),
                [&] {
                  transposes ? transpose_in(dense, token, across - p_.reduced.begin()) : copy_run(token, t_.lanes);
                },
                [&] {
                  b_.loop("lane", t_.lanes, LoopMark::Serial, [&](const Expr& lane) { copy_run(token + lane, 1); });
                });
          });
        });
  }

  /// For a factor that is contiguous along this loop of K.
  void transpose_in(const Expr& dense, const Expr& token, ptrdiff_t axis) {
    Exprs rows;
    for (int lane = 0; lane < t_.lanes; ++lane) rows.push_back(along_run(dense, token_at(token + lane), 0));
    std::vector<Loop> loops = p_.reduced;
    const Loop across = loops[axis];
    loops.erase(loops.begin() + axis);
    const auto place = [&](const Expr& k) {
      return run_at(packed, {Substitution(across.var, k)(packed_row()) + token}, t_.lanes);
    };
    const auto observe = [&](const Exprs& square) {
      probe(token, std::accumulate(square.begin() + 1, square.end(), square[0]));
    };
    b_.add(nest(loops, b_.capture([&] { transpose_rows(b_, rows, across, place, observe); })));
  }

  /// Adds to the probes of the tokens from `token` on.
  void probe(const Expr& token, const Expr& elements) {
    if (!probes_) return;
    const Expr sum = run_at(probes_, {token}, elements->lanes);
    b_.set(sum, sum + elements);
  }

  Expr has_non_finite_token() {
    Expr found = false;
    for (int v = 0; probes_ && v < t_.vectors; ++v)
      found = found | has_non_finite(run_at(probes_, {v * t_.lanes}, t_.lanes));
    return b_.let("needs_zeros", found);
  }

  void add_skipped_zeros(const Expr& vectors) {
    b_.loop("column", count_of(p_.reduced), LoopMark::Serial, [&](const Expr& column) {
      b_.loop("vector", vectors, LoopMark::Serial, [&](const Expr& vector) {
        const Expr factor = b_.let("factor", run_at(packed, {column * t_.tokens() + vector * t_.lanes}, t_.lanes));
        b_.when(has_non_finite(factor), [&] {
          b_.loop("i", features, LoopKind::Plain, [&](const Expr& i) {
            const Expr sum = run_at(sums, {i, vector * t_.lanes}, t_.lanes);
            b_.when(p_.has_zero(chunk * t_.chunk + i, column), [&] { b_.set(sum, sum + factor * 0.0); });
          });
        });
      });
    });
  }

  void finish_transposed() {
    const Buffer rows = b_.alloc("rows", dtype_, {t_.lanes, round_up(t_.chunk, t_.lanes)});
    b_.loop("vector", ceil_div(width_, t_.lanes), LoopMark::Serial, [&](const Expr& vector) {
      const Expr token = vector * t_.lanes;
      b_.loop("square", ceil_div(features, t_.lanes), LoopMark::Serial, [&](const Expr& index) {
        Exprs square;
        for (int i = 0; i < t_.lanes; ++i)
          square.push_back(b_.let("row", run_at(sums, {index * t_.lanes + i, token}, t_.lanes)));
        square = transposed(b_, square);
        for (int i = 0; i < t_.lanes; ++i) b_.set(run_at(rows, {i, index * t_.lanes}, t_.lanes), square[i]);
      });
      b_.loop("lane", min(width_ - token, t_.lanes), LoopKind::Plain, [&](const Expr& lane) {
        const Exprs at = token_at(token + lane);
        b_.loop("j", features, LoopKind::Vectorized, [&](const Expr& j) {
          b_.add(along_run(Substitution(p_.feature.var, chunk * t_.chunk + j)(p_.epilogue_with(load(rows, {lane, j}))),
                           at, 0));
        });
      });
    });
  }

  void finish_in_runs() {
    std::vector<Loop> loops = p_.tokens;
    loops.push_back(p_.feature);
    const Expr sum = variable("sum", dtype_, Sort::Data);
    const Stmt flat = with_flat_views(b_, p_.epilogue_with(sum), loops);
    const Expr run = run_length(p_.tokens, flat);
    const Expr done = b_.cell("done", 0);
    b_.repeat_while(done < width_, [&] {
      const Expr token = b_.index("token", done);
      const Expr length = b_.let("length", min(width_ - token, run - (first_ + token) % run));
      const Exprs at = token_at(token);
      b_.loop("i", features, LoopKind::Plain, [&](const Expr& i) {
        b_.loop("j", length, LoopKind::Vectorized, [&](const Expr& j) {
          const Substitution element({p_.feature.var, sum}, {chunk * t_.chunk + i, load(sums, {i, token + j})});
          b_.add(element(along_run(flat, at, j)));
        });
      });
      b_.set(done, token + length);
    });
  }

  Builder& b_;
  const SparseProduct& p_;
  const SparseTiling& t_;
  DType dtype_;
  Expr count_;
  Expr first_;
  Expr width_;
  /// If zeros are skipped, the sum of each token, which shows whether it is all finite. An overflow only costs time.
  Buffer probes_;
};

RegisterTile::Vectors places_from(const Buffer& sums, const Expr& first_row, int lanes) {
  return [=](int row, int column) { return run_at(sums, {first_row + row, column}, lanes); };
}

}  // namespace

void multiply_tiles(Builder& b, const SparseProduct& product, const SparseTiling& tiling, const BlockRows& matrix) {
  TileWriter(b, product, tiling).run([&](const TileWriter& tile, int vectors) {
    b.loop("block_row", tile.features / matrix.height, LoopKind::Plain, [&](const Expr& index) {
      const Expr row = tile.chunk * (tiling.chunk / matrix.height) + index;
      const Expr first = b.index("first", matrix.start(row));
      const Expr end = b.index("end", matrix.start(row + 1));
      b.loop("part", matrix.height / tiling.rows, LoopKind::Plain, [&](const Expr& part) {
        const RegisterTile sums(b, multiply_add(tile.sums->dtype), {tiling.rows, vectors, tiling.lanes});
        b.sum_over("entry", first, end, [&](const Expr& entry) {
          const Expr column = b.index("column", matrix.column(entry) * matrix.width);
          b.loop("j", matrix.width, LoopMark::Reduction, [&](const Expr& j) {
            sums.add([&](int i) { return matrix.weight(entry, part * tiling.rows + i, j); },
                     address(tile.packed, {(column + j) * tiling.tokens()}));
          });
        });
        sums.store(places_from(tile.sums, index * matrix.height + part * tiling.rows, tiling.lanes));
      });
    });
  });
}

void multiply_tiles(Builder& b, const SparseProduct& product, const SparseTiling& tiling,
                    const std::vector<Buffer>& tables) {
  const auto table = [&](size_t which, const Expr& i) { return cast(DType::I64, load(tables[which], {i})); };
  TileWriter(b, product, tiling).run([&](const TileWriter& tile, int vectors) {
    b.loop("i", tile.sums->shape[0], LoopKind::Plain, [&](const Expr& i) {
      b.loop("j", vectors * tiling.lanes, LoopKind::Vectorized, [&](const Expr& j) { b.store(tile.sums, {i, j}, 0); });
    });
    b.range("visit", table(0, tile.chunk), table(0, tile.chunk + 1), [&](const Expr& visit) {
      const auto field = [&](int i) { return table(1, visit * (tiling.groups + 1) + i); };
      std::vector<RegisterTile::Vectors> places;
      std::vector<RegisterTile> groups;
      for (int group = 0; group < tiling.groups; ++group) {
        places.push_back(places_from(tile.sums, b.index("row", field(group + 1)), tiling.lanes));
        groups.emplace_back(b, multiply_add(tile.sums->dtype), TileShape{tiling.rows, vectors, tiling.lanes},
                            places.back());
      }
      b.range("step", field(0), field(tiling.groups + 1), [&](const Expr& step) {
        for (int group = 0; group < tiling.groups; ++group) {
          const Expr entry = step * tiling.groups + group;
          groups[group].add([&](int row) { return load(tables[3], {entry * tiling.rows + row}); },
                            address(tile.packed, {table(2, entry)}));
        }
      });
      for (int group = 0; group < tiling.groups; ++group) groups[group].store(places[group]);
    });
  });
}

}  // namespace treadle
