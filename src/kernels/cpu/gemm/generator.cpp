// `b` is packed into panels as wide as a tile, in the order in which they are read. `a` is read where it lies, unless
// the arithmetic needs it packed, which happens for a span of rows at a time.
//
//   parallel for each batch, block of rows and panel:
//     for each block of K:
//       for each tile of rows:
//         sums in registers += a column of `a` times a row of the panel, for each step of the block
//         after the last block, the epilogue, while the tile is still in L1
//
// A long sum of floats goes in runs, as arith/long_sums.h describes, and so does the sum of its blocks.

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "arith/long_sums.h"
#include "ir/builder.h"
#include "ir/visit.h"
#include "kernels/cpu/gemm/arithmetic.h"
#include "kernels/cpu/gemm/k_blocks.h"
#include "kernels/cpu/gemm/row_offsets.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"

namespace treadle {
namespace {

/// Within one block of a long K. Measured on a Zen 3: runs of 256 cost 4%, and these half of that.
constexpr SumRuns kRunsInBlock{512, 512};

class Generator {
 public:
  Generator(const Contraction& contraction, const MatrixInstruction& instruction, const Arithmetic& arithmetic,
            const Tiling& tiling)
      : c_(contraction),
        instruction_(instruction),
        m_(arithmetic),
        t_(tiling),
        blocks_(m_.steps, tiling.block_k),
        dtype_(c_.sums->dtype),
        is_long_(is_float(dtype_) && may_be_long(count_of(m_.steps), kTileRuns)),
        width_(tiling.tile.columns()),
        row_{variable("row"), Facts().simplify(count_of(c_.rows))},
        row_axes_(at_position(c_.rows, row_.var)),
        offsets_(c_, row_, tiling.block_tiles * tiling.tile.rows),
        batches_(count_of(c_.batch)),
        panels_(ceil_div(c_.column.extent, width_)) {}

  Implementation run(const StagedKernel& staged) {
    Implementation result{.tables = m_.extra_steps};
    const auto prepare = [&](const Buffer& buffer, const Stmt& code) {
      result.preparations.push_back(preparation_for(staged, buffer, code));
    };
    if (m_.of_columns && !c_.b_is_constant) {
      b_.add(alloc(m_.of_columns));
      b_.add(m_.fill_columns);
    }
    if (c_.b_is_constant) {
      if (m_.of_columns) prepare(m_.of_columns, m_.fill_columns);
      packed_ = make_buffer("packed", m_.b->dtype, {batches_, panels_, blocks_.count(), blocks_.steps() * width_});
      prepare(packed_, b_.capture([&] { pack_all(); }));
    }
    const Expr tiles = b_.let("tiles", ceil_div(row_.extent, t_.tile.rows));
    if (m_.pack_row) {
      multiply_by_spans(tiles);
    } else {
      multiply(0, tiles);
    }
    result.kernel = kernel_for(staged, b_.finish());
    result.kernel.name = m_.name + result.kernel.name;
    return result;
  }

 private:
  /// What one pass over a block of a panel works with.
  struct Pass {
    Expr block_index;
    KBlocks::Block block;
    Buffer panel;
    Expr panel_number;  ///< Among those of all batches.
    Expr tiles;
  };

  Buffer packed_block(const Expr& batch, const Expr& panel, const Expr& block) {
    return b_.view("panel", packed_->dtype, {blocks_.steps(), width_}, address(packed_, {batch, panel, block, 0}));
  }

  /// Columns past the end are zero.
  void pack(const Buffer& destination, const Expr& panel, const KBlocks::Block& block) {
    b_.add(nest(block.loops, b_.capture([&] {
      b_.loop("j", width_, LoopKind::Vectorized, [&](const Expr& j) {
        const Expr column = panel * width_ + j;
        const Expr exists = is_int(c_.column.extent % width_, 0) ? true : column < c_.column.extent;
        const Expr value = Substitution(c_.column.var, column)(block.at(m_.b));
        b_.store(destination, {block.step, j}, if_else(exists, value, number(value->dtype, 0)));
      });
    })));
  }

  void pack_all() {
    const Exprs extents = {batches_, panels_, blocks_.count()};
    b_.loop("block", product(extents), LoopKind::Parallel, [&](const Expr& index) {
      const Exprs at = delinearize(index, extents);
      enter(b_, c_.batch, at[0]);
      pack(packed_block(at[0], at[1], at[2]), at[1], blocks_.block(at[2]));
    });
  }

  /// A span gives each thread a block of rows, or as many more as stay in its cache once they are packed.
  void multiply_by_spans(const Expr& tiles) {
    const Expr tile_bytes = max(batches_, 1) * m_.of_rows[0]->shape[1] * (4 * t_.tile.rows);
    const Expr most = b_.let("most", max(t_.cached_bytes / 2 / tile_bytes, t_.block_tiles) * thread_count(b_));
    const Expr spans = b_.let("spans", ceil_div(tiles, most));
    const Expr height = b_.let("span_height", ceil_div(tiles, max(spans, 1)) * t_.tile.rows);
    b_.add(let(m_.slots, batches_ * height));
    for (const Buffer& buffer : m_.of_rows) b_.add(alloc(buffer));
    b_.loop("span", spans, LoopMark::Serial, [&](const Expr& span) {
      const Expr first = b_.let("first_tile", span * tiles / spans);
      const Expr count = b_.let("span_tiles", (span + 1) * tiles / spans - first);
      const Expr first_row = b_.let("span_start", first * t_.tile.rows);
      const Expr rows = b_.let("span_rows", min(count * t_.tile.rows, row_.extent - first_row));
      row_axes_.set(m_.slot, batch_number(c_) * height + row_.var - first_row);
      b_.parallel("slot", batches_ * rows, grain_for(m_.of_rows[0]->shape[1] * 4), [&](const Expr& index) {
        enter(b_, c_.batch, index / rows);
        b_.add(let(row_.var, first_row + (is_int(batches_, 1) ? index : index % rows)));
        b_.add(simplify(row_axes_(m_.pack_row), Facts().inside({&row_, 1})));
      });
      multiply(first, count);
    });
  }

  void multiply(const Expr& first, const Expr& tiles) {
    a_ = m_.pack_row ? row_axes_(m_.a) : offsets_.flatten(m_.a);
    epilogue_ = offsets_.flatten(m_.epilogue);
    if (m_.pack_row) epilogue_ = row_axes_(epilogue_);
    const Expr split = select(row_.extent > t_.splits_rows_above, split_code(Split::ByBlock), split_code(Split::Tasks));
    const Expr row_blocks = b_.let("row_blocks", count_blocks(split, tiles, t_.block_tiles, batches_ * panels_));
    const Loop task{variable("task"), batches_ * row_blocks * panels_, LoopMark::Independent, LoopKind::Parallel};
    // A multiply-add in a tile costs about a quarter of an operation in other vector code. Measured: reading a panel
    // takes as long as 8 rows do, however few there are.
    const Expr rows = max(min(row_.extent, tiles * t_.tile.rows) / max(row_blocks, 1), 8);
    const Expr work = rows * (width_ / 4 + 1) * count_of(m_.steps);
    b_.loop(
        task,
        [&] {
          // Between blocks of K, the sums of all the task's tiles wait in memory.
          const bool has_one_block = is_int(blocks_.count(), 1);
          const Buffer sums = b_.alloc("sums", dtype_, {has_one_block ? 1 : t_.block_tiles, t_.tile.rows, width_});
          const Buffer rests = is_long_ && !has_one_block ? b_.alloc("rests", dtype_, sums->shape) : nullptr;
          const Buffer own_panel = packed_ ? nullptr : b_.alloc("panel", m_.b->dtype, {blocks_.steps(), width_});
          Exprs extents = {batches_, row_blocks, panels_};
          if (t_.interleaves_batches) std::swap(extents[0], extents[1]);
          Exprs at = delinearize(task.var, extents);
          if (t_.interleaves_batches) std::swap(at[0], at[1]);
          const Expr batch = b_.let("batch", is_int(batches_, 1) ? 0 : at[0]);
          const Expr row_block = b_.let("row_block", at[1]);
          const Expr panel = b_.let("panel_index", at[2]);
          const Expr first_tile = b_.let("first_tile", row_block * tiles / row_blocks);
          const Expr own_tiles = b_.let("own_tiles", (row_block + 1) * tiles / row_blocks - first_tile);
          enter(b_, c_.batch, batch);
          offsets_.open(b_, (first + first_tile) * t_.tile.rows, own_tiles * t_.tile.rows);
          b_.loop("block", blocks_.count(), LoopMark::Serial, [&](const Expr& index) {
            const Pass pass{index, blocks_.block(index), packed_ ? packed_block(batch, panel, index) : own_panel,
                            batch * panels_ + panel, own_tiles};
            if (own_panel) pack(own_panel, panel, pass.block);
            b_.loop("tile", own_tiles, LoopKind::Plain, [&](const Expr& tile) {
              const Expr first_row = b_.let("first_row", (first + first_tile + tile) * t_.tile.rows);
              const Expr height = b_.let("height", piece_of(row_.extent, first_row, t_.tile.rows));
              const auto part_of = [&](const char* name, const Buffer& all) {
                return b_.view(name, dtype_, {t_.tile.rows, width_}, address(all, {has_one_block ? 0 : tile, 0, 0}));
              };
              const Tile own{tile, first_row, height, part_of("tile_sums", sums),
                             rests ? part_of("tile_rests", rests) : nullptr};
              b_.when(eq(index, blocks_.count() - 1), [&] { prefetch_for_epilogue(own, panel); });
              const Expr is_whole = eq(height, t_.tile.rows) & ((panel + 1) * width_ <= c_.column.extent);
              b_.when(
                  is_whole & (has_one_block && t_.finishes_in_registers),
                  [&] { finish_whole(own, multiply_tile(pass, own, t_.tile.rows, t_.tile.rows), panel); },
                  [&] {
                    multiply_by_height(pass, own, tile_heights());
                    b_.when(eq(index, blocks_.count() - 1), [&] { finish(own, panel); });
                  });
            });
          });
        },
        grain_for(work));
  }

  struct Tile {
    Expr index;
    Expr first_row;
    Expr height;
    Buffer sums;
    Buffer rests;  ///< Of a long sum: what `sums` has no digits for. The next block starts from it.
  };

  /// The heights to generate code for, tallest first. The last tile of a product uses the least that covers it.
  std::vector<int64_t> tile_heights() const {
    const int64_t full = t_.tile.rows;
    std::vector<int64_t> heights = {full};
    const auto rows = as_int(row_.extent);
    if (!rows && t_.has_many_rows) return heights;
    for (int64_t height : rows ? std::vector{*rows % full} : std::vector<int64_t>{full * 2 / 3, full / 3, 1}) {
      if (height > 0 && height < heights.back()) heights.push_back(height);
    }
    return heights;
  }

  /// Adds what a block ends with to a long sum.
  void keep(const Pass& pass, const Tile& tile, const Exprs& at, const Expr& sum) {
    const Carried next = carry(b_, if_else(eq(pass.block_index, 0), number(dtype_, 0), load(tile.sums, at)), sum);
    b_.store(tile.sums, at, next.total);
    b_.store(tile.rests, at, next.rest);
  }

  void multiply_by_height(const Pass& pass, const Tile& tile, std::span<const int64_t> heights) {
    const int64_t next = heights.size() > 1 ? heights[1] : 0;
    const int64_t sure_rows = as_int(row_.extent) ? heights[0] : next + 1;
    const auto multiply_and_keep = [&] {
      const RegisterTile sums = multiply_tile(pass, tile, heights[0], sure_rows);
      if (!tile.rests) return sums.store([&](int i, int j) { return run_at(tile.sums, {i, j}, t_.tile.lanes); });
      sums.for_each_sum([&](int i, const Expr& j, const Expr& sum) { keep(pass, tile, {i, j}, sum); });
    };
    if (next == 0) {
      multiply_and_keep();
      return;
    }
    b_.when(tile.height > next, multiply_and_keep, [&] { multiply_by_height(pass, tile, heights.subspan(1)); });
  }

  /// `code` for one row, whose listed offsets are loaded here.
  Stmt for_row(const Stmt& code, const Expr& row) { return offsets_.named(b_, Substitution(row_.var, row)(code)); }

  /// Adds the weights that were split off to avoid saturation. Each vector of columns has its own list of them.
  void take_extra_steps(const Pass& pass, const RegisterTile& sums, const Exprs& rows) {
    const auto table = [&](size_t number, const Expr& index) { return load(m_.extra_steps[number].first, {index}); };
    const int lanes = t_.tile.lanes;
    for (int vector = 0; vector < t_.tile.vectors; ++vector) {
      const auto start = [&](int64_t next) {
        return b_.index("start", cast(DType::I64, table(0, pass.panel_number * t_.tile.vectors + vector + next)));
      };
      const Expr first = start(0);
      b_.range("extra", first, start(1), [&](const Expr& entry) {
        const Expr step = b_.index("step", cast(DType::I64, table(1, entry)));
        const auto a = [&](int i) {
          return Substitution({row_.var, m_.steps[0].var}, {rows[i], step})(row_axes_(m_.a));
        };
        sums.add_to_vector(vector * lanes, a, run_at(m_.extra_steps[2].first, {entry * lanes}, lanes));
      });
    }
  }

  /// Rows from `sure_rows` on may lie past the end. They repeat the last row, and are never used.
  RegisterTile multiply_tile(const Pass& pass, const Tile& tile, int64_t height, int64_t sure_rows) {
    Exprs rows;
    Exprs reads;
    for (int64_t i = 0; i < height; ++i) {
      rows.push_back(i < sure_rows ? tile.first_row + i : b_.let("last", min(tile.first_row + i, row_.extent - 1)));
      reads.push_back(for_row(invoke("", {pass.block.at(a_)}), rows.back())->args[0]);
    }
    RegisterTile sums(b_, instruction_, {static_cast<int>(height), t_.tile.vectors, t_.tile.lanes});
    const Buffer& start = tile.rests ? tile.rests : tile.sums;
    b_.when(
        eq(pass.block_index, 0),
        [&] {
          if (!m_.extra_steps.empty()) take_extra_steps(pass, sums, rows);
        },
        [&] { sums.set([&](int i, int j) { return run_at(start, {i, j}, t_.tile.lanes); }); });

    // The next block follows this one in memory. Spreading its prefetch evenly over all the tiles hides its latency;
    // a burst would stall on the few misses that a core can have in flight.
    const int64_t line = kCacheLine / size_of(pass.panel->dtype);
    const Expr pace = b_.let("pace", min(ceil_div(width_, pass.tiles), line));
    const Buffer ahead = b_.view("ahead", pass.panel->dtype, {blocks_.steps() * line},
                                 address(pass.panel, {blocks_.steps(), tile.index * blocks_.steps() * pace}));
    const Expr fetched = b_.cell("fetched", 0);
    const Stmt step = b_.capture([&] {
      if (t_.prefetch) prefetch(b_, address(ahead, {fetched}));
      b_.set(fetched, fetched + pace);
      sums.add([&](int i) { return reads[i]; }, address(pass.panel, {pass.block.step, 0}), m_.widen);
    });
    const Stmt steps =
        height == t_.tile.rows ? steps_along_k(pass.block.loops, t_.tile, step) : nest(pass.block.loops, step);
    b_.add(is_long_ ? cut_long_sums(steps, kRunsInBlock) : steps);
    return sums;
  }

  Stmt at_column(const Stmt& epilogue, const Expr& sum, const Expr& column) const {
    return Substitution(c_.column.var, column)(with_sum(epilogue, c_.sums, sum));
  }

  void finish_whole(const Tile& tile, const RegisterTile& sums, const Expr& panel) {
    std::vector<Stmt> epilogues;
    for (int i = 0; i < t_.tile.rows; ++i) epilogues.push_back(for_row(epilogue_, tile.first_row + i));
    sums.for_each_sum(
        [&](int i, const Expr& j, const Expr& sum) { b_.add(at_column(epilogues[i], sum, panel * width_ + j)); });
  }

  /// A tile touches a line or two in each of several rows, a pattern that the hardware does not foresee.
  void prefetch_for_epilogue(const Tile& tile, const Expr& panel) {
    b_.loop("i", tile.height, LoopKind::Plain, [&](const Expr& i) {
      const Stmt epilogue = for_row(epilogue_, tile.first_row + i);
      std::vector<Access> accesses = reads_of(epilogue);
      std::ranges::copy(writes_of(epilogue), std::back_inserter(accesses));
      for (const auto& [buffer, indices] : accesses) {
        const Expr place = address(buffer, indices);
        if (!offsets_.moves_with_rows(buffer) || !uses(place, c_.column.var) ||
            estimate(product(buffer->shape)) * size_of(buffer->dtype) < t_.fetched_bytes)
          continue;
        for (int64_t j = 0; j < width_; j += kCacheLine / size_of(buffer->dtype))
          prefetch(b_, Substitution(c_.column.var, panel * width_ + j)(place));
      }
    });
  }

  void finish(const Tile& tile, const Expr& panel) {
    const Expr& columns = c_.column.extent;
    const Expr width = piece_of(columns, panel * width_, width_);
    b_.loop("i", tile.height, LoopKind::Plain, [&](const Expr& i) {
      const Stmt epilogue = for_row(epilogue_, b_.let("row", tile.first_row + i));
      b_.loop("j", width, LoopKind::Vectorized,
              [&](const Expr& j) { b_.add(at_column(epilogue, load(tile.sums, {i, j}), panel * width_ + j)); });
    });
  }

  const Contraction& c_;
  const MatrixInstruction& instruction_;
  const Arithmetic& m_;
  const Tiling& t_;
  KBlocks blocks_;
  DType dtype_;
  bool is_long_;
  int64_t width_;
  Loop row_;  ///< All the row loops as one.
  Substitution row_axes_;
  RowOffsets offsets_;
  // In terms of `row_`, inside a task.
  Expr a_;
  Stmt epilogue_;
  Expr batches_;
  Expr panels_;
  Buffer packed_;
  Builder b_;
};

}  // namespace

std::optional<Implementation> generate_gemm(const StagedKernel& staged, const ConstantOf& constant_of,
                                            const Target& target, Precision precision, Choices& choices) {
  const auto c = match_contraction(staged, constant_of);
  if (!c) return std::nullopt;
  const Method method = choose_method(*c, constant_of, target, precision);
  const Tiling tiling = choose_tiling(*c, method, target, choices);
  return Generator(*c, method.instruction, arithmetic_of(*c, method, tiling.tile, constant_of), tiling).run(staged);
}

}  // namespace treadle
