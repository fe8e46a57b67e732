// `b` is packed into panels as wide as a tile, in the order in which they are read. `a` is read where it lies, unless
// the arithmetic needs it packed, which happens for a span of rows at a time.
//
//   parallel for each batch, block of rows and panel:
//     for each block of K:
//       if it is stored narrow, and there are many rows, widen it
//       for each tile of rows:
//         sums in registers += a column of `a` times a row of the panel, for each step of the block
//         add those to the sums of the blocks before
//         after the last block, the epilogue, while the tile is still in L1
//
// If that gives too few tasks for the threads, the sum is split: first each block of K is a task of its own, which
// leaves its sums in memory, and then the usual tasks only add those up. The additions are the same, and so is the
// result.
//
// A long sum of floats goes in runs, as arith/long_sums.h describes, and so does the sum of its blocks.

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/builder.h"
#include "ir/visit.h"
#include "kernels/cpu/gemm/picked_rows.h"
#include "kernels/cpu/gemm/product.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"

namespace treadle {
namespace {

class Generator {
 public:
  Generator(const Contraction& contraction, const MatrixInstruction& instruction, const Arithmetic& arithmetic,
            const Tiling& tiling)
      : p_{contraction, instruction, arithmetic, tiling},
        c_(contraction),
        m_(arithmetic),
        t_(tiling),
        row_(p_.row),
        blocks_(p_.panels.blocks()),
        dtype_(c_.sums->dtype),
        width_(tiling.tile.columns()),
        batches_(count_of(c_.batch)) {}

  Implementation run(const StagedKernel& staged, std::optional<PickedRows>& picked) {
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
    if (c_.b_is_constant) prepare(p_.panels.packed(), p_.panels.pack_all());
    if (c_.b_is_constant) result.unpacking = unpacking();
    const Expr tiles = picked ? Expr() : b_.let("tiles", ceil_div(row_.extent, t_.tile.rows));
    if (picked) {
      multiply_picked(*picked);
    } else if (m_.pack_row) {
      multiply_by_spans(tiles);
    } else {
      multiply(0, tiles);
    }
    result.kernel = kernel_for(staged, b_.finish());
    result.kernel.name = (picked ? "grouped_" : "") + m_.name + result.kernel.name;
    return result;
  }

 private:
  std::optional<Unpacking> unpacking() const {
    if (!m_.recovery || !c_.batch.empty() || c_.reduced.size() != 1) return std::nullopt;
    const auto& [original, step, value] = *m_.recovery;
    const Expr read = original->op == Op::Cast ? original[0] : original;
    const Expr& column = c_.column.var;
    if (read->op != Op::Load || !same(read->args, {c_.reduced[0].var, column})) return std::nullopt;
    const Expr stored = load(p_.panels.packed(), {0, column / width_, step / blocks_.steps(),
                                                  step % blocks_.steps() * width_ + column % width_});
    return Unpacking{read, value ? Substitution(m_.stored, stored)(value) : stored};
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
      p_.row_axes.set(m_.slot, batch_number(c_) * height + row_.var - first_row);
      b_.parallel("slot", batches_ * rows, grain_for(m_.of_rows[0]->shape[1] * 4), [&](const Expr& index) {
        enter(b_, c_.batch, index / rows);
        b_.add(let(row_.var, first_row + (is_int(batches_, 1) ? index : index % rows)));
        b_.add(simplify(p_.row_axes(m_.pack_row), Facts().inside({&row_, 1})));
      });
      multiply(first, count);
    });
  }

  /// All the rows are packed first, in sorted order.
  void multiply_picked(PickedRows& picked) {
    picked.sort(b_);
    b_.add(let(m_.slots, picked.total));
    for (const Buffer& buffer : m_.of_rows) b_.add(alloc(buffer));
    p_.row_axes.set(m_.slot, picked.first + row_.var);
    b_.parallel("slot", picked.total, grain_for(m_.of_rows[0]->shape[1] * 4), [&](const Expr& slot) {
      enter(b_, c_.batch, b_.index("matrix", picked.matrix_of(slot)));
      b_.add(simplify(Substitution({picked.first, row_.var}, {0, slot})(p_.row_axes(m_.pack_row))));
    });
    address_rows();
    const Expr blocks = picked.list_blocks(b_, t_.tile.rows, t_.block_tiles);
    const Expr& panels = p_.panels.count();
    b_.parallel("task", blocks * panels, grain_for(work_of_task(picked.total / max(blocks, 1))), [&](const Expr& task) {
      const PickedRows::Block block = picked.open_block(b_, task / panels);
      run_task(block.matrix, b_.let("panel_index", task % panels), block.first_tile, block.tiles, whole_sum());
    });
  }

  /// A multiply-add in a tile costs about a quarter of an operation in other vector code. Measured: reading a panel
  /// takes as long as 8 rows do, however few there are, and a dot product takes longer than an FMA.
  Expr work_of_task(const Expr& rows) const {
    return max(rows, 8) * (width_ / 4 + 1) * count_of(m_.steps) * m_.uses * (p_.instruction.k + 1) / 2;
  }

  void address_rows() {
    p_.a = m_.pack_row ? p_.row_axes(m_.a) : p_.offsets.flatten(m_.a);
    p_.epilogue = p_.offsets.flatten(m_.epilogue);
    if (m_.pack_row) p_.epilogue = p_.row_axes(p_.epilogue);
  }

  void multiply(const Expr& first, const Expr& tiles) {
    address_rows();
    const Expr split = select(row_.extent > t_.splits_rows_above, split_code(Split::ByBlock), split_code(Split::Tasks));
    const Expr& panels = p_.panels.count();
    const Expr row_blocks = b_.let("row_blocks", count_blocks(split, tiles, t_.block_tiles, batches_ * panels));
    const Expr work = work_of_task(min(row_.extent, tiles * t_.tile.rows) / max(row_blocks, 1));
    const Expr tasks = b_.let("tasks", batches_ * row_blocks * panels);
    const auto run_numbered = [&](const Expr& task, const Share& share) {
      Exprs extents = {batches_, row_blocks, panels};
      if (t_.interleaves_batches) std::swap(extents[0], extents[1]);
      Exprs at = delinearize(task, extents);
      if (t_.interleaves_batches) std::swap(at[0], at[1]);
      const Expr batch = b_.let("batch", is_int(batches_, 1) ? 0 : at[0]);
      const Expr row_block = b_.let("row_block", at[1]);
      const Expr panel = b_.let("panel_index", at[2]);
      const Expr first_tile = b_.let("first_tile", row_block * tiles / row_blocks);
      run_task(batch, panel, first + first_tile, b_.let("own_tiles", (row_block + 1) * tiles / row_blocks - first_tile),
               share);
    };
    if (has_one_block()) {
      b_.parallel("task", tasks, grain_for(work), [&](const Expr& task) { run_numbered(task, whole_sum()); });
      return;
    }

    const Expr& blocks = blocks_.count();
    const Expr most_tiles = b_.let("most_tiles", ceil_div(tiles, max(row_blocks, 1)));
    const Expr splits = b_.let("splits", splits_sum(tasks, most_tiles, work));
    const Buffer parts = b_.alloc(
        "parts", dtype_, {b_.let("split_tasks", select(splits, tasks, 0)), blocks, most_tiles, t_.tile.rows * width_});
    b_.loop("round", select(splits, 2, 1), LoopMark::Serial, [&](const Expr& round) {
      const Expr multiplies = b_.let("multiplies", eq(round, 0));
      const Expr adds = b_.let("adds", ~(splits & multiplies));
      const Expr ways = b_.let("ways", select(adds, 1, blocks));
      const Expr own_work = select(multiplies, work / ways, blocks * most_tiles * t_.tile.rows * width_);
      b_.parallel("task", tasks * ways, grain_for(own_work), [&](const Expr& index) {
        const Expr task = b_.let("whole_task", index / ways);
        const Expr first_block = b_.let("first_block", index % ways);
        run_numbered(task, {first_block, select(adds, blocks, first_block + 1), multiplies, adds, parts, task});
      });
    });
  }

  bool has_one_block() const { return is_int(blocks_.count(), 1); }

  /// Whether a task for each block of K would end sooner, by enough to pay for the second round.
  Expr splits_sum(const Expr& tasks, const Expr& most_tiles, const Expr& work) {
    // The threads meet once more, which takes about as long as this many operations.
    constexpr int64_t kRoundCost = 20'000;
    constexpr int64_t kMostPartBytes = 16 << 20;
    const Expr threads = b_.let("threads", thread_count(b_));
    const Expr& blocks = blocks_.count();
    const Expr whole = ceil_div(tasks, threads) * work;
    const Expr split = ceil_div(tasks * blocks, threads) * (work / blocks) + kRoundCost;
    return (split < whole - whole / 8) &
           (tasks * blocks * most_tiles * (t_.tile.rows * width_ * size_of(dtype_)) <= kMostPartBytes);
  }

  /// What a task does of its sum.
  struct Share {
    Expr first_block;
    Expr end_block;
    Expr multiplies;
    Expr adds;
    /// Between the rounds of a split sum, each block's sums wait here, by the task, the block and the tile.
    Buffer parts;
    Expr task;
  };

  Share whole_sum() const { return {0, blocks_.count(), true, true}; }

  void run_task(const Expr& batch, const Expr& panel, const Expr& first_tile, const Expr& tiles, const Share& share) {
    // Between blocks of K, the sums of all the task's tiles wait in memory.
    const Exprs tile_shape = {t_.tile.rows, width_};
    const Buffer sums = b_.alloc("sums", dtype_, {has_one_block() ? 1 : t_.block_tiles, t_.tile.rows, width_});
    const Buffer rests = p_.is_long() && !has_one_block() ? b_.alloc("rests", dtype_, sums->shape) : nullptr;
    const Buffer own_part = has_one_block() ? nullptr : b_.alloc("part", dtype_, {t_.tile.rows * width_});
    const Buffer own_panel = c_.b_is_constant ? nullptr : b_.alloc("panel", m_.b->dtype, {blocks_.steps(), width_});
    const Buffer widened =
        is_int(p_.widens(), 0) ? nullptr : b_.alloc("widened", m_.operand->dtype, {blocks_.steps() * m_.uses, width_});
    enter(b_, c_.batch, batch);
    p_.offsets.open(b_, first_tile * t_.tile.rows, tiles * t_.tile.rows);
    b_.loop("block", share.end_block - share.first_block, LoopMark::Serial, [&](const Expr& number) {
      const Expr index = share.parts ? b_.let("block_index", share.first_block + number) : number;
      const Buffer stored = own_panel ? own_panel : p_.panels.packed_block(b_, batch, panel, index);
      const PanelPass pass{index, blocks_.block(index), batch,     panel, stored, widened,
                           tiles, share.multiplies,     share.adds};
      b_.when(share.multiplies, [&] {
        if (own_panel) p_.panels.pack(b_, own_panel, panel, pass.block);
        if (widened) b_.when(p_.widens(), [&] { p_.panels.widen(b_, widened, stored, panel, pass.block); });
      });
      b_.loop("tile", tiles, LoopKind::Plain, [&](const Expr& tile) {
        const Expr first_row = b_.let("first_row", (first_tile + tile) * t_.tile.rows);
        const Expr height = b_.let("height", piece_of(row_.extent, first_row, t_.tile.rows));
        const auto part_of = [&](const char* name, const Buffer& all) {
          return b_.view(name, dtype_, tile_shape, address(all, {has_one_block() ? 0 : tile, 0, 0}));
        };
        const Buffer tile_sums = part_of("tile_sums", sums);
        const auto copy_part = [&](bool is_out) {
          b_.loop("j", height * width_, LoopKind::Vectorized, [&](const Expr& j) {
            const Expr shared = load(share.parts, {share.task, index, tile, j});
            const Expr own = load(own_part, {j});
            b_.set(is_out ? shared : own, is_out ? own : shared);
          });
        };
        if (share.parts) b_.when(~share.multiplies, [&] { copy_part(false); });
        write_tile(b_, p_, pass,
                   {tile, first_row, height,
                    own_part ? b_.view("block_sums", dtype_, tile_shape, address(own_part, {0})) : tile_sums, tile_sums,
                    rests ? part_of("tile_rests", rests) : nullptr});
        if (share.parts) b_.when(~share.adds, [&] { copy_part(true); });
      });
    });
  }

  Product p_;
  const Contraction& c_;
  const Arithmetic& m_;
  const Tiling& t_;
  const Loop& row_;
  const KBlocks& blocks_;
  DType dtype_;
  int64_t width_;
  Expr batches_;
  Builder b_;
};

}  // namespace

std::optional<Implementation> generate_gemm(const StagedKernel& staged, const ConstantOf& constant_of,
                                            const Target& target, Choices& choices) {
  const auto whole = match_any_contraction(staged, constant_of);
  if (!whole) return std::nullopt;
  std::optional<PickedRows> picked;
  if (whole->pick) picked.emplace(*whole);
  const Contraction c = picked ? picked->part() : *whole;
  Method method = choose_method(c, constant_of, target);
  method.packs_rows |= picked.has_value();
  const Tiling tiling = choose_tiling(c, method, target, choices);
  return Generator(c, method.instruction, arithmetic_of(c, method, tiling.tile, constant_of), tiling)
      .run(staged, picked);
}

}  // namespace treadle
