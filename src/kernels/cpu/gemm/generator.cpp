// `b` is packed into panels as wide as a tile, in the order in which they are read. `a` is read where it lies, unless
// the arithmetic needs it packed, which happens for a span of rows at a time.
//
//   parallel for each batch, block of rows and panel:
//     for each block of K:
//       if it is stored narrow, and there are many rows, widen it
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
#include "kernels/cpu/gemm/panels.h"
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
        panels_(c_, m_, t_),
        blocks_(panels_.blocks()),
        dtype_(c_.sums->dtype),
        is_long_(is_float(instruction.sum) && may_be_long(count_of(m_.steps) * m_.uses, kTileRuns)),
        width_(tiling.tile.columns()),
        row_{variable("row"), Facts().simplify(count_of(c_.rows))},
        row_axes_(at_position(c_.rows, row_.var)),
        offsets_(c_, row_, tiling.block_tiles * tiling.tile.rows),
        batches_(count_of(c_.batch)) {}

  Implementation run(const StagedKernel& staged) {
    Implementation result{.tables = m_.extra_steps};
    const auto prepare = [&](const Buffer& buffer, const Stmt& code) {
      result.preparations.push_back(preparation_for(staged, buffer, code));
    };
    for (const auto& [table, fill] : m_.of_columns) {
      if (c_.b_is_constant) {
        prepare(table, fill);
      } else {
        b_.add(alloc(table));
        b_.add(fill);
      }
    }
    if (c_.b_is_constant) prepare(panels_.packed(), panels_.pack_all());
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
    Expr batch;
    Expr panel;
    Buffer stored;
    Buffer widened;  ///< If not null, tiles read this.
    Expr tiles;
  };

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
    const Expr& panels = panels_.count();
    const Expr row_blocks = b_.let("row_blocks", count_blocks(split, tiles, t_.block_tiles, batches_ * panels));
    // A multiply-add in a tile costs about a quarter of an operation in other vector code. Measured: reading a panel
    // takes as long as 8 rows do, however few there are, and a dot product takes longer than an FMA.
    const Expr rows = max(min(row_.extent, tiles * t_.tile.rows) / max(row_blocks, 1), 8);
    const Expr work = rows * (width_ / 4 + 1) * count_of(m_.steps) * m_.uses * (instruction_.k + 1) / 2;
    b_.parallel("task", batches_ * row_blocks * panels, grain_for(work), [&](const Expr& task) {
      Exprs extents = {batches_, row_blocks, panels};
      if (t_.interleaves_batches) std::swap(extents[0], extents[1]);
      Exprs at = delinearize(task, extents);
      if (t_.interleaves_batches) std::swap(at[0], at[1]);
      const Expr batch = b_.let("batch", is_int(batches_, 1) ? 0 : at[0]);
      const Expr row_block = b_.let("row_block", at[1]);
      const Expr panel = b_.let("panel_index", at[2]);
      const Expr first_tile = b_.let("first_tile", row_block * tiles / row_blocks);
      run_task(batch, panel, first + first_tile,
               b_.let("own_tiles", (row_block + 1) * tiles / row_blocks - first_tile));
    });
  }

  void run_task(const Expr& batch, const Expr& panel, const Expr& first_tile, const Expr& tiles) {
    // Between blocks of K, the sums of all the task's tiles wait in memory.
    const bool has_one_block = is_int(blocks_.count(), 1);
    const Buffer sums = b_.alloc("sums", dtype_, {has_one_block ? 1 : t_.block_tiles, t_.tile.rows, width_});
    const Buffer rests = is_long_ && !has_one_block ? b_.alloc("rests", dtype_, sums->shape) : nullptr;
    const Buffer own_panel = c_.b_is_constant ? nullptr : b_.alloc("panel", m_.b->dtype, {blocks_.steps(), width_});
    const Buffer widened =
        is_int(widens(), 0) ? nullptr : b_.alloc("widened", m_.operand->dtype, {blocks_.steps() * m_.uses, width_});
    enter(b_, c_.batch, batch);
    offsets_.open(b_, first_tile * t_.tile.rows, tiles * t_.tile.rows);
    b_.loop("block", blocks_.count(), LoopMark::Serial, [&](const Expr& index) {
      const Buffer stored = own_panel ? own_panel : panels_.packed_block(b_, batch, panel, index);
      const Pass pass{index, blocks_.block(index), batch, panel, stored, widened, tiles};
      if (own_panel) panels_.pack(b_, own_panel, panel, pass.block);
      if (widened) b_.when(widens(), [&] { panels_.widen(b_, widened, stored, panel, pass.block); });
      b_.loop("tile", tiles, LoopKind::Plain, [&](const Expr& tile) {
        const Expr first_row = b_.let("first_row", (first_tile + tile) * t_.tile.rows);
        const Expr height = b_.let("height", piece_of(row_.extent, first_row, t_.tile.rows));
        const auto part_of = [&](const char* name, const Buffer& all) {
          return b_.view(name, dtype_, {t_.tile.rows, width_}, address(all, {has_one_block ? 0 : tile, 0, 0}));
        };
        run_tile(pass,
                 {tile, first_row, height, part_of("tile_sums", sums), rests ? part_of("tile_rests", rests) : nullptr});
      });
    });
  }

  /// Whether a block is widened before its tiles, and not by each of them.
  Expr widens() const { return m_.operand ? t_.widens_above == 0 ? true : row_.extent > t_.widens_above : false; }

  struct Tile {
    Expr index;
    Expr first_row;
    Expr height;
    Buffer sums;
    Buffer rests;  ///< Of a long sum: what `sums` has no digits for. The next block starts from it.
  };

  void run_tile(const Pass& pass, const Tile& tile) {
    const Expr is_last = eq(pass.block_index, blocks_.count() - 1);
    b_.when(is_last, [&] { prefetch_for_epilogue(tile, pass.panel); });
    const auto through_memory = [&] {
      if (pass.widened && !is_int(widens(), 1)) {
        Pass direct = pass;
        direct.widened = nullptr;
        b_.when(
            widens(), [&] { multiply_by_height(pass, tile, tile_heights()); },
            [&] { multiply_by_height(direct, tile, few_rows_heights()); });
      } else {
        multiply_by_height(pass, tile, tile_heights());
      }
      b_.when(is_last, [&] { finish(pass, tile); });
    };
    if (!is_int(blocks_.count(), 1) || !t_.finishes_in_registers || m_.scaling) return through_memory();
    b_.when(
        eq(tile.height, t_.tile.rows) & ((pass.panel + 1) * width_ <= c_.column.extent) & (widens() | !pass.widened),
        [&] { finish_whole(tile, multiply_tile(pass, tile, t_.tile.rows, t_.tile.rows), pass.panel); }, through_memory);
  }

  /// The heights to generate code for, tallest first. The last tile of a product uses the least that covers it.
  std::vector<int64_t> tile_heights() const {
    const int64_t full = t_.tile.rows;
    if (const auto rows = as_int(row_.extent)) return falling({full, *rows % full});
    if (t_.has_many_rows) return {full};
    return m_.operand ? falling({full, full / 2}) : falling({full, full * 2 / 3, full / 3, 1});
  }

  std::vector<int64_t> few_rows_heights() const {
    return falling({std::min<int64_t>(t_.widens_above, t_.tile.rows), t_.widens_above / 2, 1});
  }

  static std::vector<int64_t> falling(const std::vector<int64_t>& wanted) {
    std::vector<int64_t> heights = {wanted[0]};
    for (const int64_t height : wanted) {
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
      if (m_.scaling) return multiply_groups(pass, tile, heights[0], sure_rows);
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
        return b_.index(
            "start",
            cast(DType::I64, table(0, (pass.batch * panels_.count() + pass.panel) * t_.tile.vectors + vector + next)));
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
  Exprs rows_of(const Tile& tile, int64_t height, int64_t sure_rows) {
    Exprs rows;
    for (int64_t i = 0; i < height; ++i)
      rows.push_back(i < sure_rows ? tile.first_row + i : b_.let("last", min(tile.first_row + i, row_.extent - 1)));
    return rows;
  }

  /// Returns a function that writes one step of these rows.
  std::function<Stmt(const RegisterTile&)> open_steps(const Pass& pass, const Tile& tile, const Exprs& rows) {
    Exprs reads;
    for (const Expr& row : rows) reads.push_back(for_row(invoke("", {pass.block.at(a_)}), row)->args[0]);
    // The next block follows this one in memory. Spreading its prefetch evenly over all the tiles hides its latency;
    // a burst would stall on the few misses that a core can have in flight.
    const int64_t line = kCacheLine / size_of(pass.stored->dtype);
    const Expr pace = b_.let("pace", min(ceil_div(width_, pass.tiles), line));
    const Buffer ahead = b_.view("ahead", pass.stored->dtype, {blocks_.steps() * line},
                                 address(pass.stored, {blocks_.steps(), tile.index * blocks_.steps() * pace}));
    const Expr fetched = b_.cell("fetched", 0);
    // A lone row is most often all that there is.
    const bool prefetches = t_.prefetch && (rows.size() > 1 || (as_int(row_.extent) && m_.uses == 1));
    return [=, this, &pass](const RegisterTile& sums) {
      return b_.capture([&] {
        if (prefetches) prefetch(b_, address(ahead, {fetched}));
        // Measured: unpacking keeps a core from running far enough ahead by itself, and this gains 8%.
        for (int64_t j = 0; rows.size() == 1 && m_.uses > 1 && j < width_; j += line)
          prefetch(b_, address(pass.stored, {pass.block.step, j + (16 * line)}));
        b_.set(fetched, fetched + pace);
        for (int use = 0; use < m_.uses; ++use) {
          const auto a = [&](int i) { return m_.uses == 1 ? reads[i] : Substitution(m_.use, use)(reads[i]); };
          if (pass.widened || !m_.operand) {
            sums.add(a, address(pass.widened ? pass.widened : pass.stored, {pass.block.step * m_.uses + use, 0}));
            continue;
          }
          sums.add_computed(a, [&](int j) {
            return lanes_of(b_, t_.tile.lanes, [&](const Expr& lane) {
              return panels_.operand(pass.stored, pass.panel, pass.block, use, lane + j);
            });
          });
        }
      });
    };
  }

  Stmt repeated(const std::vector<Loop>& loops, int64_t height, const Stmt& step) const {
    return height == t_.tile.rows && m_.uses == 1 ? steps_along_k(loops, t_.tile, step) : nest(loops, step);
  }

  RegisterTile multiply_tile(const Pass& pass, const Tile& tile, int64_t height, int64_t sure_rows) {
    const Exprs rows = rows_of(tile, height, sure_rows);
    const auto step = open_steps(pass, tile, rows);
    RegisterTile sums(b_, instruction_, {static_cast<int>(height), t_.tile.vectors, t_.tile.lanes});
    const Buffer& start = tile.rests ? tile.rests : tile.sums;
    b_.when(
        eq(pass.block_index, 0),
        [&] {
          if (!m_.extra_steps.empty()) take_extra_steps(pass, sums, rows);
        },
        [&] { sums.set([&](int i, int j) {
                return run_at(start, {i, j}, t_.tile.lanes);
              }); });
    const Stmt steps = repeated(pass.block.loops, height, step(sums));
    b_.add(is_long_ ? cut_long_sums(steps, kRunsInBlock) : steps);
    return sums;
  }

  /// The registers hold the integer sums of one group, which are then scaled and added to the tile's in memory.
  void multiply_groups(const Pass& pass, const Tile& tile, int64_t height, int64_t sure_rows) {
    const Scaling& scaling = *m_.scaling;
    const TileShape shape{static_cast<int>(height), t_.tile.vectors, t_.tile.lanes};
    const Exprs rows = rows_of(tile, height, sure_rows);
    const auto step = open_steps(pass, tile, rows);
    const auto of_row = [&](const Expr& e, int i) {
      return Substitution(row_.var, rows[i])(row_axes_(pass.block.at(e)));
    };
    const auto of_columns = [&](const Expr& e, int j) {
      return lanes_of(b_, shape.lanes, pass.block.at(e), c_.column.var, pass.panel * width_ + j);
    };
    const bool has_one_group = is_int(m_.steps[0].extent, 1);
    b_.when(eq(pass.block_index, 0) & !has_one_group, [&] {
      for (int i = 0; i < height; ++i) b_.set(run_at(tile.sums, {i, 0}, width_), broadcast(number(dtype_, 0), width_));
    });
    b_.loop({pass.block.loops[0].var, pass.block.loops[0].extent, LoopMark::Serial}, [&] {
      const RegisterTile sums(b_, instruction_, shape,
                              [&](int i, int) { return broadcast(of_row(scaling.start, i), shape.lanes); });
      b_.add(repeated({pass.block.loops[1]}, height, step(sums)));
      for (int j = 0; j < width_; j += shape.lanes) {
        const Expr scale = of_columns(scaling.column_scale, j);
        const Expr offset = scaling.row_sum ? of_columns(scaling.column_offset, j) : Expr();
        for (int i = 0; i < height; ++i) {
          Expr share = sums.as_floats(i, j) * scale;
          if (offset) share = fma(of_row(scaling.row_sum, i), offset, share);
          const Expr total = run_at(tile.sums, {i, j}, shape.lanes);
          const Expr row_scale = of_row(scaling.row_scale, i);
          b_.set(total, has_one_group ? share * row_scale : fma(share, row_scale, total));
        }
      }
    });
  }

  /// Sums again in floats what is not finite in a row of a tile.
  void redo_non_finite(const Pass& pass, const Buffer& sums, const Expr& i, const Expr& row, const Expr& width) {
    Expr probe = run_at(sums, {i, 0}, t_.tile.lanes);
    for (int j = t_.tile.lanes; j < width_; j += t_.tile.lanes) probe = probe + run_at(sums, {i, j}, t_.tile.lanes);
    b_.when(has_non_finite(probe), [&] {
      const Expr j = variable("j");
      const auto for_columns = [&](const Expr& place, const Expr& value) {
        return for_loop({j, width, LoopMark::Independent, LoopKind::Vectorized},
                        store(place->buffer, place->args, value));
      };
      Expr weight = c_.b;
      if (c_.b_is_constant) {
        const Expr stored = panels_.packed_element(b_, pass.batch, pass.panel, m_.scaling->step_of_weight, j);
        weight = Substitution(m_.stored, stored)(m_.scaling->weight);
      }
      const Expr term =
          Substitution({row_.var, c_.column.var}, {row, pass.panel * width_ + j})(row_axes_(c_.a) * weight);
      const Expr plain = load(b_.alloc("plain", dtype_, {width_}), {j});
      std::vector<Loop> along_k = c_.reduced;
      for (Loop& loop : along_k) loop.mark = LoopMark::Serial;
      b_.add(for_columns(plain, number(dtype_, 0)));
      b_.add(nest(along_k, for_columns(plain, plain + term)));
      const Expr sum = load(sums, {i, j});
      b_.add(for_columns(
          sum, select(has_non_finite(sum) & (has_non_finite(plain) | !m_.scaling->is_sign_only), plain, sum)));
    });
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

  void finish(const Pass& pass, const Tile& tile) {
    const Expr& panel = pass.panel;
    const Expr width = piece_of(c_.column.extent, panel * width_, width_);
    b_.loop("i", tile.height, LoopKind::Plain, [&](const Expr& i) {
      const Expr row = b_.let("row", tile.first_row + i);
      if (m_.scaling) redo_non_finite(pass, tile.sums, i, row, width);
      const Stmt epilogue = for_row(epilogue_, row);
      b_.loop("j", width, LoopKind::Vectorized, [&](const Expr& j) {
        b_.add(at_column(epilogue, load(tile.sums, {i, j}), panel * width_ + j));
      });
    });
  }

  const Contraction& c_;
  const MatrixInstruction& instruction_;
  const Arithmetic& m_;
  const Tiling& t_;
  Panels panels_;
  const KBlocks& blocks_;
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
  Builder b_;
};

}  // namespace

std::optional<Implementation> generate_gemm(const StagedKernel& staged, const ConstantOf& constant_of,
                                            const Target& target, Choices& choices) {
  const auto c = match_contraction(staged, constant_of);
  if (!c) return std::nullopt;
  const Method method = choose_method(*c, constant_of, target);
  const Tiling tiling = choose_tiling(*c, method, target, choices);
  return Generator(*c, method.instruction, arithmetic_of(*c, method, tiling.tile, constant_of), tiling).run(staged);
}

}  // namespace treadle
