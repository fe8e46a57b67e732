// `b` is packed into panels as wide as a tile, in the order in which they are read; `a` is read where it lies.
//
//   parallel for each batch, block of rows and panel:
//     for each block of the depth:
//       for each tile of rows:
//         sums in registers += a column of `a` times a row of the panel, for each step of the block
//         after the last block, the epilogue, while the tile is still in L1

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/builder.h"
#include "ir/visit.h"
#include "kernels/contraction.h"
#include "kernels/tile.h"
#include "kernels/vectors.h"

namespace treadle {
namespace {

/// The depth loops, cut into blocks. One loop is cut into chunks; those outside it step from block to block, and those
/// inside it run whole in each.
class DepthBlocks {
 public:
  DepthBlocks(const std::vector<Loop>& depth, int64_t block_depth) {
    size_t cut = depth.size() - 1;
    int64_t inner_steps = 1;
    // A little over the limit is better than a second block.
    const auto fits = [&](const Loop& loop) {
      return as_int(loop.extent) && *as_int(loop.extent) * inner_steps <= block_depth * 5 / 4;
    };
    for (; cut > 0 && fits(depth[cut]); --cut) inner_steps *= depth[cut].extent->value.i;
    outer_.assign(depth.begin(), depth.begin() + static_cast<ptrdiff_t>(cut));
    inner_.assign(depth.begin() + static_cast<ptrdiff_t>(cut), depth.end());
    const Expr& extent = inner_[0].extent;
    const int64_t longest = std::max<int64_t>(block_depth / inner_steps, 1);
    // An empty sum still takes one block, which makes it zero.
    chunks_ = fits(inner_[0]) ? 1 : max(ceil_div(extent, longest), 1);
    chunk_ = as_int(extent) ? ceil_div(extent, chunks_) : longest;
    steps_ = chunk_->value.i * inner_steps;
  }

  Expr count() const { return product(extents_of(outer_)) * chunks_; }
  /// The most steps in a block.
  int64_t steps() const { return steps_; }

  struct Block {
    std::vector<Loop> loops;
    Expr step;  ///< Counts the iterations of `loops`.
    Substitution depth;
  };

  Block block(const Expr& index) const {
    Exprs extents = extents_of(outer_);
    extents.push_back(chunks_);
    const Exprs at = delinearize(index, extents);
    Block block{inner_, {}, Substitution(vars_of(outer_), at)};
    const Expr first = is_int(chunks_, 1) ? 0 : at.back() * chunk_;
    const Expr& whole = inner_[0].extent;
    block.loops[0] = {variable("k"), is_int(whole % chunk_, 0) ? chunk_ : min(chunk_, whole - first),
                      LoopMark::Reduction};
    block.depth.set(inner_[0].var, first + block.loops[0].var);
    block.step = linearize(vars_of(block.loops), extents_of(block.loops));
    return block;
  }

 private:
  std::vector<Loop> outer_;
  std::vector<Loop> inner_;
  Expr chunk_;
  Expr chunks_;
  int64_t steps_ = 0;
};

class Generator {
 public:
  Generator(const Contraction& contraction, const Tiling& tiling)
      : c_(contraction),
        t_(tiling),
        blocks_(c_.depth, tiling.block_depth),
        dtype_(c_.sums->dtype),
        width_(tiling.tile_columns()),
        row_{variable("row"), Facts().simplify(product(extents_of(c_.rows)))},
        row_axes_(vars_of(c_.rows), delinearize(row_.var, extents_of(c_.rows))),
        batches_(product(extents_of(c_.batch))),
        panels_(ceil_div(c_.column.extent, width_)) {}

  Implementation run(const StagedKernel& group) {
    Implementation result;
    if (c_.b_is_constant) {
      packed_ = make_buffer("packed", dtype_, {batches_, panels_, blocks_.count(), blocks_.steps() * width_});
      const Stmt packing = simplify(b_.capture([&] { pack_all(); }));
      result.preparations.push_back({make_kernel(group.name + ".pack", free_buffers(packing), packing), packed_});
    }
    result.kernel = kernel_for(group, b_.capture([&] { multiply(); }));
    return result;
  }

 private:
  /// What one pass over a block of a panel works with.
  struct Pass {
    Expr block_index;
    DepthBlocks::Block block;
    Buffer panel;
    Expr tiles;
  };

  Buffer packed_block(const Expr& batch, const Expr& panel, const Expr& block) {
    return b_.view("panel", dtype_, {blocks_.steps(), width_}, address(packed_, {batch, panel, block, 0}));
  }

  /// Columns past the end are zero.
  void pack(const Buffer& destination, const Expr& panel, const DepthBlocks::Block& block) {
    b_.add(nest(block.loops, b_.capture([&] {
      b_.loop("j", width_, LoopKind::Vectorized, [&](const Expr& j) {
        const Expr column = panel * width_ + j;
        const Expr value = Substitution(c_.column.var, column)(block.depth(c_.b));
        const Expr exists = is_int(c_.column.extent % width_, 0) ? true : column < c_.column.extent;
        b_.store(destination, {block.step, j}, if_else(exists, value, number(dtype_, 0)));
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

  /// As few blocks of rows as the cache allows, unless more are needed to give every thread an equal share.
  Expr count_row_blocks(const Expr& tiles) {
    const Expr threads = thread_count(b_);
    const Expr columns = b_.let("columns", batches_ * panels_);
    const Expr least = ceil_div(tiles, t_.block_tiles);
    const Expr is_balanced = eq(columns * least % threads, 0) | (columns * least >= threads * 8);
    const Expr wanted = select(columns < threads, ceil_div(threads * 2, max(columns, 1)), 2);
    const Expr more = select(least < threads, max(least, min(wanted, threads)), ceil_div(least, threads) * threads);
    const Expr by_rows = (tiles >= threads * 6) & t_.splits_rows;
    return b_.let("row_blocks",
                  select(by_rows, ceil_div(least, threads) * threads, min(select(is_balanced, least, more), tiles)));
  }

  void multiply() {
    const Expr tiles = b_.let("tiles", ceil_div(row_.extent, t_.tile_rows));
    const Expr row_blocks = count_row_blocks(tiles);
    const Loop task{variable("task"), batches_ * row_blocks * panels_, LoopMark::Independent, LoopKind::Parallel};
    // A multiply-add in a tile costs about a quarter of an operation in other vector code.
    const Expr work = row_.extent / max(row_blocks, 1) * (width_ / 4 + 1) * product(extents_of(c_.depth));
    b_.loop(
        task,
        [&] {
          // Between blocks of the depth, the sums of all the task's tiles wait in memory.
          const bool has_one_block = is_int(blocks_.count(), 1);
          const Buffer sums = b_.alloc("sums", dtype_, {has_one_block ? 1 : t_.block_tiles, t_.tile_rows, width_});
          const Buffer own_panel = packed_ ? nullptr : b_.alloc("panel", dtype_, {blocks_.steps(), width_});
          const Exprs at = delinearize(task.var, {batches_, row_blocks, panels_});
          const Expr batch = b_.let("batch", is_int(batches_, 1) ? 0 : at[0]);
          const Expr row_block = b_.let("row_block", at[1]);
          const Expr panel = b_.let("panel_index", at[2]);
          const Expr first_tile = b_.let("first_tile", row_block * tiles / row_blocks);
          const Expr own_tiles = b_.let("own_tiles", (row_block + 1) * tiles / row_blocks - first_tile);
          enter(b_, c_.batch, batch);
          b_.loop("block", blocks_.count(), LoopMark::Serial, [&](const Expr& index) {
            const Pass pass{index, blocks_.block(index), packed_ ? packed_block(batch, panel, index) : own_panel,
                            own_tiles};
            if (own_panel) pack(own_panel, panel, pass.block);
            b_.loop("tile", own_tiles, LoopKind::Plain, [&](const Expr& tile) {
              const Expr first_row = b_.let("first_row", (first_tile + tile) * t_.tile_rows);
              const Expr height =
                  b_.let("height", is_int(row_.extent % t_.tile_rows, 0) ? t_.tile_rows
                                                                         : min(row_.extent - first_row, t_.tile_rows));
              const Buffer tile_sums =
                  b_.view("tile_sums", dtype_, {t_.tile_rows, width_}, address(sums, {has_one_block ? 0 : tile, 0, 0}));
              b_.when(eq(index, blocks_.count() - 1),
                      [&] { prefetch_for_epilogue({tile, first_row, height, tile_sums}, panel); });
              const Tile own{tile, first_row, height, tile_sums};
              const Expr is_whole = eq(height, t_.tile_rows) & ((panel + 1) * width_ <= c_.column.extent);
              b_.when(
                  is_whole & (has_one_block && t_.finishes_in_registers),
                  [&] { finish_whole(own, multiply_tile(pass, own, t_.tile_rows, t_.tile_rows), panel); },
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
  };

  /// The heights to generate code for, tallest first. The last tile of a product uses the least that covers it.
  std::vector<int64_t> tile_heights() const {
    const int64_t full = t_.tile_rows;
    std::vector<int64_t> heights = {full};
    const auto rows = as_int(row_.extent);
    for (int64_t height : rows ? std::vector{*rows % full} : std::vector<int64_t>{full * 2 / 3, full / 3, 1}) {
      if (height > 0 && height < heights.back()) heights.push_back(height);
    }
    return heights;
  }

  void multiply_by_height(const Pass& pass, const Tile& tile, std::span<const int64_t> heights) {
    const int64_t next = heights.size() > 1 ? heights[1] : 0;
    const int64_t sure_rows = as_int(row_.extent) ? heights[0] : next + 1;
    const auto multiply_and_keep = [&] {
      const Buffer held = multiply_tile(pass, tile, heights[0], sure_rows);
      for_each_sum(heights[0], [&](int64_t i, const Expr& j) { b_.store(tile.sums, {i, j}, load(held, {i, j})); });
    };
    if (next == 0) {
      multiply_and_keep();
      return;
    }
    b_.when(tile.height > next, multiply_and_keep, [&] { multiply_by_height(pass, tile, heights.subspan(1)); });
  }

  /// `a` for one row, with the part of each address that the depth does not change worked out here.
  Expr row_of_a(const Pass& pass, const Expr& row) {
    Facts facts = Facts().inside(c_.batch).inside(c_.rows).inside(pass.block.loops);
    facts.enter(row_);
    facts.enter({pass.block_index, blocks_.count()});
    const Substitution at_row(row_.var, b_.let("row", row));
    return at_row(rewrite(pass.block.depth(row_axes_(c_.a)), [&](const Expr& e) {
      if (e->op != Op::Load) return e;
      const Polynomial offset(facts.simplify(offset_in(e->buffer, e->args)));
      Polynomial fixed;
      for (const Term& term : offset.terms()) {
        const Expr part = product(term.atoms);
        if (!part->has_load && !uses_any(part, vars_of(pass.block.loops))) fixed = fixed + Polynomial(term);
      }
      const Buffer flat =
          b_.view("a", e->dtype, {product(e->buffer->shape)}, address(e->buffer, Exprs(e->args.size(), 0)));
      return load(flat, {b_.let("start", at_row(fixed.expr())) + (offset - fixed).expr()});
    }));
  }

  /// Calls `body` with the position of each sum of a tile, unrolled into vectors.
  void for_each_sum(int64_t height, const std::function<void(int64_t, const Expr&)>& body) {
    for (int64_t i = 0; i < height; ++i) {
      b_.loop("vector", t_.tile_vectors, LoopKind::Unrolled, [&](const Expr& vector) {
        b_.loop("lane", t_.lanes, LoopKind::Vectorized, [&](const Expr& lane) { body(i, vector * t_.lanes + lane); });
      });
    }
  }

  /// Rows from `sure_rows` on may lie past the end. They repeat the last row, and are never used.
  Buffer multiply_tile(const Pass& pass, const Tile& tile, int64_t height, int64_t sure_rows) {
    Exprs rows;
    for (int64_t i = 0; i < height; ++i) {
      rows.push_back(row_of_a(pass, i < sure_rows ? tile.first_row + i : min(tile.first_row + i, row_.extent - 1)));
    }
    Buffer held = b_.alloc("held", dtype_, {height, width_});
    b_.when(
        eq(pass.block_index, 0),
        [&] { for_each_sum(height, [&](int64_t i, const Expr& j) { b_.store(held, {i, j}, 0); }); },
        [&] {
          for_each_sum(height, [&](int64_t i, const Expr& j) { b_.store(held, {i, j}, load(tile.sums, {i, j})); });
        });

    // The next block follows this one in memory. Spreading its prefetch evenly over all the tiles hides its latency;
    // a burst would stall on the few misses that a core can have in flight.
    const int64_t line = kCacheLine / size_of(dtype_);
    const Expr pace = b_.let("pace", min(ceil_div(width_, pass.tiles), line));
    const Buffer ahead = b_.view("ahead", dtype_, {blocks_.steps() * line},
                                 address(pass.panel, {blocks_.steps(), tile.index * blocks_.steps() * pace}));
    b_.add(nest(pass.block.loops, b_.capture([&] {
      const Expr& step = pass.block.step;
      if (t_.prefetch) prefetch(b_, address(ahead, {step * pace}));
      for_each_sum(height, [&](int64_t i, const Expr& j) {
        b_.store(held, {i, j}, fma(rows[i], load(pass.panel, {step, j}), load(held, {i, j})));
      });
    })));
    return held;
  }

  Stmt epilogue_at(const Expr& sum, const Expr& column) const {
    return Substitution(c_.column.var, column)(row_axes_(with_sum(c_.epilogue, c_.sums, sum)));
  }

  void finish_whole(const Tile& tile, const Buffer& held, const Expr& panel) {
    for_each_sum(t_.tile_rows, [&](int64_t i, const Expr& j) {
      b_.add(Substitution(row_.var, tile.first_row + i)(epilogue_at(load(held, {i, j}), panel * width_ + j)));
    });
  }

  /// A tile touches a line or two in each of several rows, a pattern that the hardware does not foresee.
  void prefetch_for_epilogue(const Tile& tile, const Expr& panel) {
    std::vector<Access> accesses = reads_of(c_.epilogue);
    std::ranges::copy(writes_of(c_.epilogue), std::back_inserter(accesses));
    b_.loop("i", tile.height, LoopKind::Plain, [&](const Expr& i) {
      b_.add(let(row_.var, tile.first_row + i));
      for (const auto& [buffer, indices] : accesses) {
        const Expr place = address(buffer, indices);
        if (buffer == c_.sums || place->has_load || place->has_check || !uses(place, c_.column.var) ||
            !uses_any(place, vars_of(c_.rows)) ||
            estimate(product(buffer->shape)) * size_of(buffer->dtype) < t_.cached_bytes)
          continue;
        for (int64_t j = 0; j < width_; j += kCacheLine / size_of(buffer->dtype))
          prefetch(b_, Substitution(c_.column.var, panel * width_ + j)(row_axes_(place)));
      }
    });
  }

  void finish(const Tile& tile, const Expr& panel) {
    const Expr& columns = c_.column.extent;
    const Expr width = is_int(columns % width_, 0) ? width_ : min(columns - panel * width_, width_);
    b_.loop("i", tile.height, LoopKind::Plain, [&](const Expr& i) {
      b_.add(let(row_.var, tile.first_row + i));
      b_.loop("j", width, LoopKind::Vectorized,
              [&](const Expr& j) { b_.add(epilogue_at(load(tile.sums, {i, j}), panel * width_ + j)); });
    });
  }

  const Contraction& c_;
  const Tiling& t_;
  DepthBlocks blocks_;
  DType dtype_;
  int64_t width_;
  Loop row_;  ///< All the row loops as one.
  Substitution row_axes_;
  Expr batches_;
  Expr panels_;
  Buffer packed_;
  Builder b_;
};

}  // namespace

Implementation generate_contraction(const StagedKernel& group, const Contraction& contraction, const Tiling& tiling) {
  return Generator(contraction, tiling).run(group);
}

}  // namespace treadle
