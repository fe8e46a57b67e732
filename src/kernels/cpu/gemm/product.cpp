#include "kernels/cpu/gemm/product.h"

#include <algorithm>

#include "arith/estimate.h"
#include "arith/long_sums.h"
#include "kernels/cpu/vectors.h"

namespace treadle {
namespace {

/// Within one block of a long K. Measured on a Zen 3: runs of 256 cost 4%, and these half of that.
constexpr SumRuns kRunsInBlock{512, 512};

class TileWriter {
 public:
  TileWriter(Builder& b, const Product& product)
      : b_(b),
        p_(product),
        c_(product.c),
        m_(product.arithmetic),
        t_(product.tiling),
        row_(product.row),
        dtype_(c_.sums->dtype),
        width_(t_.tile.columns()) {}

  void run(const PanelPass& pass, const RowTile& tile) {
    const Expr is_last = pass.adds & eq(pass.block_index, p_.panels.blocks().count() - 1);
    b_.when(is_last, [&] { prefetch_for_epilogue(tile, pass.panel); });
    const auto through_memory = [&] {
      b_.when(pass.multiplies, [&] { multiply(pass, tile); });
      if (tile.block_sums != tile.sums) b_.when(pass.adds, [&] { add_block(pass, tile); });
      b_.when(is_last, [&] { finish(pass, tile); });
    };
    if (!is_int(p_.panels.blocks().count(), 1) || !t_.finishes_in_registers || m_.scaling) return through_memory();
    b_.when(
        eq(tile.height, t_.tile.rows) & ((pass.panel + 1) * width_ <= c_.column.extent) & (p_.widens() | !pass.widened),
        [&] { finish_whole(tile, multiply_tile(pass, tile, t_.tile.rows, t_.tile.rows), pass.panel); }, through_memory);
  }

 private:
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

  void multiply(const PanelPass& pass, const RowTile& tile) {
    if (!pass.widened || is_int(p_.widens(), 1)) return multiply_by_height(pass, tile, tile_heights());
    PanelPass direct = pass;
    direct.widened = nullptr;
    b_.when(
        p_.widens(), [&] { multiply_by_height(pass, tile, tile_heights()); },
        [&] { multiply_by_height(direct, tile, few_rows_heights()); });
  }

  /// Adds the sums of a block to those of the blocks before it.
  void add_block(const PanelPass& pass, const RowTile& tile) {
    const auto for_each_sum = [&](const std::function<void(const Exprs&)>& body) {
      b_.loop("i", tile.height, LoopKind::Plain,
              [&](const Expr& i) { b_.loop("j", width_, LoopKind::Vectorized, [&](const Expr& j) { body({i, j}); }); });
    };
    const auto start = [&](const Exprs& at) {
      b_.store(tile.sums, at, load(tile.block_sums, at));
      if (tile.rests) b_.store(tile.rests, at, number(dtype_, 0));
    };
    const auto add = [&](const Exprs& at) {
      if (!tile.rests) return b_.store(tile.sums, at, load(tile.sums, at) + load(tile.block_sums, at));
      const Carried next = carry(b_, load(tile.sums, at), load(tile.rests, at) + load(tile.block_sums, at));
      b_.store(tile.sums, at, next.total);
      b_.store(tile.rests, at, next.rest);
    };
    b_.when(eq(pass.block_index, 0), [&] { for_each_sum(start); }, [&] { for_each_sum(add); });
  }

  void multiply_by_height(const PanelPass& pass, const RowTile& tile, std::span<const int64_t> heights) {
    const int64_t next = heights.size() > 1 ? heights[1] : 0;
    const int64_t sure_rows = as_int(row_.extent) ? heights[0] : next + 1;
    const auto multiply_and_keep = [&] {
      if (m_.scaling) return multiply_groups(pass, tile, heights[0], sure_rows);
      multiply_tile(pass, tile, heights[0], sure_rows).store([&](int i, int j) {
        return run_at(tile.block_sums, {i, j}, t_.tile.lanes);
      });
    };
    if (next == 0) {
      multiply_and_keep();
      return;
    }
    b_.when(tile.height > next, multiply_and_keep, [&] { multiply_by_height(pass, tile, heights.subspan(1)); });
  }

  /// `code` for one row, whose listed offsets are loaded here.
  Stmt for_row(const Stmt& code, const Expr& row) { return p_.offsets.named(b_, Substitution(row_.var, row)(code)); }

  /// Adds the weights that were split off to avoid saturation. Each vector of columns has its own list of them.
  void take_extra_steps(const PanelPass& pass, const RegisterTile& sums, const Exprs& rows) {
    const auto table = [&](size_t number, const Expr& index) { return load(m_.extra_steps[number].first, {index}); };
    const int lanes = t_.tile.lanes;
    for (int vector = 0; vector < t_.tile.vectors; ++vector) {
      const auto start = [&](int64_t next) {
        return b_.index(
            "start", cast(DType::I64,
                          table(0, (pass.batch * p_.panels.count() + pass.panel) * t_.tile.vectors + vector + next)));
      };
      const Expr first = start(0);
      b_.range("extra", first, start(1), [&](const Expr& entry) {
        const Expr step = b_.index("step", cast(DType::I64, table(1, entry)));
        const auto a = [&](int i) {
          return Substitution({row_.var, m_.steps[0].var}, {rows[i], step})(p_.row_axes(m_.a));
        };
        sums.add_to_vector(vector * lanes, a, run_at(m_.extra_steps[2].first, {entry * lanes}, lanes));
      });
    }
  }

  /// Rows from `sure_rows` on may lie past the end. They repeat the last row, and are never used.
  Exprs rows_of(const RowTile& tile, int64_t height, int64_t sure_rows) {
    Exprs rows;
    for (int64_t i = 0; i < height; ++i)
      rows.push_back(i < sure_rows ? tile.first_row + i : b_.let("last", min(tile.first_row + i, row_.extent - 1)));
    return rows;
  }

  /// Returns a function that writes one step of these rows.
  std::function<Stmt(const RegisterTile&)> open_steps(const PanelPass& pass, const RowTile& tile, const Exprs& rows) {
    Exprs reads;
    for (const Expr& row : rows) reads.push_back(for_row(invoke("", {pass.block.at(p_.a)}), row)->args[0]);
    // The next block follows this one in memory. Spreading its prefetch evenly over all the tiles hides its latency;
    // a burst would stall on the few misses that a core can have in flight.
    const int64_t line = kCacheLine / size_of(pass.stored->dtype);
    const Expr pace = b_.let("pace", min(ceil_div(width_, pass.tiles), line));
    const Buffer ahead =
        b_.view("ahead", pass.stored->dtype, {p_.panels.blocks().steps() * line},
                address(pass.stored, {p_.panels.blocks().steps(), tile.index * p_.panels.blocks().steps() * pace}));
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
              return p_.panels.operand(pass.stored, pass.panel, pass.block, use, lane + j);
            });
          });
        }
      });
    };
  }

  Stmt repeated(const std::vector<Loop>& loops, int64_t height, const Stmt& step) const {
    return height == t_.tile.rows && m_.uses == 1 ? steps_along_k(loops, t_.tile, step) : nest(loops, step);
  }

  RegisterTile multiply_tile(const PanelPass& pass, const RowTile& tile, int64_t height, int64_t sure_rows) {
    const Exprs rows = rows_of(tile, height, sure_rows);
    const auto step = open_steps(pass, tile, rows);
    RegisterTile sums(b_, p_.instruction, {static_cast<int>(height), t_.tile.vectors, t_.tile.lanes});
    if (!m_.extra_steps.empty()) b_.when(eq(pass.block_index, 0), [&] { take_extra_steps(pass, sums, rows); });
    const Stmt steps = repeated(pass.block.loops, height, step(sums));
    b_.add(p_.is_long() ? cut_long_sums(steps, kRunsInBlock) : steps);
    return sums;
  }

  /// The registers hold the integer sums of one group, which are then scaled and added to the tile's in memory.
  void multiply_groups(const PanelPass& pass, const RowTile& tile, int64_t height, int64_t sure_rows) {
    const Scaling& scaling = *m_.scaling;
    const TileShape shape{static_cast<int>(height), t_.tile.vectors, t_.tile.lanes};
    const Exprs rows = rows_of(tile, height, sure_rows);
    const auto step = open_steps(pass, tile, rows);
    const auto of_row = [&](const Expr& e, int i) {
      return Substitution(row_.var, rows[i])(p_.row_axes(pass.block.at(e)));
    };
    const auto of_columns = [&](const Expr& e, int j) {
      return lanes_of(b_, shape.lanes, pass.block.at(e), c_.column.var, pass.panel * width_ + j);
    };
    const bool has_one_group = is_int(m_.steps[0].extent, 1);
    for (int i = 0; !has_one_group && i < height; ++i)
      b_.set(run_at(tile.block_sums, {i, 0}, width_), broadcast(number(dtype_, 0), width_));
    b_.loop({pass.block.loops[0].var, pass.block.loops[0].extent, LoopMark::Serial}, [&] {
      const RegisterTile sums(b_, p_.instruction, shape,
                              [&](int i, int) { return broadcast(of_row(scaling.start, i), shape.lanes); });
      b_.add(repeated({pass.block.loops[1]}, height, step(sums)));
      for (int j = 0; j < width_; j += shape.lanes) {
        const Expr scale = of_columns(scaling.column_scale, j);
        const Expr offset = scaling.row_sum ? of_columns(scaling.column_offset, j) : Expr();
        for (int i = 0; i < height; ++i) {
          Expr share = sums.as_floats(i, j) * scale;
          if (offset) share = fma(of_row(scaling.row_sum, i), offset, share);
          const Expr total = run_at(tile.block_sums, {i, j}, shape.lanes);
          const Expr row_scale = of_row(scaling.row_scale, i);
          b_.set(total, has_one_group ? share * row_scale : fma(share, row_scale, total));
        }
      }
    });
  }

  /// Sums again in floats what is not finite in a row of a tile.
  void redo_non_finite(const PanelPass& pass, const Buffer& sums, const Expr& i, const Expr& row, const Expr& width) {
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
        const Expr stored = p_.panels.packed_element(b_, pass.batch, pass.panel, m_.scaling->step_of_weight, j);
        weight = Substitution(m_.stored, stored)(m_.scaling->weight);
      }
      const Expr term =
          Substitution({row_.var, c_.column.var}, {row, pass.panel * width_ + j})(p_.row_axes(c_.a) * weight);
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

  void finish_whole(const RowTile& tile, const RegisterTile& sums, const Expr& panel) {
    std::vector<Stmt> epilogues;
    for (int i = 0; i < t_.tile.rows; ++i) epilogues.push_back(for_row(p_.epilogue, tile.first_row + i));
    sums.for_each_sum(
        [&](int i, const Expr& j, const Expr& sum) { b_.add(at_column(epilogues[i], sum, panel * width_ + j)); });
  }

  /// A tile touches a line or two in each of several rows, a pattern that the hardware does not foresee.
  void prefetch_for_epilogue(const RowTile& tile, const Expr& panel) {
    b_.loop("i", tile.height, LoopKind::Plain, [&](const Expr& i) {
      const Stmt epilogue = for_row(p_.epilogue, tile.first_row + i);
      std::vector<Access> accesses = reads_of(epilogue);
      std::ranges::copy(writes_of(epilogue), std::back_inserter(accesses));
      for (const auto& [buffer, indices] : accesses) {
        const Expr place = address(buffer, indices);
        if (!p_.offsets.moves_with_rows(buffer) || !uses(place, c_.column.var) ||
            estimate(product(buffer->shape)) * size_of(buffer->dtype) < t_.fetched_bytes)
          continue;
        for (int64_t j = 0; j < width_; j += kCacheLine / size_of(buffer->dtype))
          prefetch(b_, Substitution(c_.column.var, panel * width_ + j)(place));
      }
    });
  }

  void finish(const PanelPass& pass, const RowTile& tile) {
    const Expr& panel = pass.panel;
    const Expr width = piece_of(c_.column.extent, panel * width_, width_);
    b_.loop("i", tile.height, LoopKind::Plain, [&](const Expr& i) {
      const Expr row = b_.let("row", tile.first_row + i);
      if (m_.scaling) redo_non_finite(pass, tile.sums, i, row, width);
      const Stmt epilogue = for_row(p_.epilogue, row);
      b_.loop("j", width, LoopKind::Vectorized,
              [&](const Expr& j) { b_.add(at_column(epilogue, load(tile.sums, {i, j}), panel * width_ + j)); });
    });
  }

  Builder& b_;
  const Product& p_;
  const Contraction& c_;
  const Arithmetic& m_;
  const Tiling& t_;
  const Loop& row_;
  DType dtype_;
  int64_t width_;
};

}  // namespace

bool Product::is_long() const {
  return is_float(instruction.sum) && may_be_long(count_of(arithmetic.steps) * arithmetic.uses, kTileRuns);
}

Expr Product::widens() const {
  if (!arithmetic.operand) return false;
  return tiling.widens_above == 0 ? true : row.extent > tiling.widens_above;
}

void write_tile(Builder& b, const Product& product, const PanelPass& pass, const RowTile& tile) {
  TileWriter(b, product).run(pass, tile);
}

}  // namespace treadle
