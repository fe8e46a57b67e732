// A 3 x 3 convolution by Winograd's F(m, 3), which needs (m + 2)^2 products for a square of m^2 results, not 9 m^2.
//
//   parallel for each block of squares:
//     transform their inputs
//     parallel for each panel of output channels:
//       parallel for each of the (m + 2)^2 positions, a matrix product over the input channels
//       parallel for each square, transform the results back, and run the epilogue
//
// An inner loop gets only the threads that those around it have left idle.
//
// A 3 x 3 x n convolution of a volume is the same on each plane, with n times the input channels. With three taps along
// only one axis, as a signal has, a square is one row high. With dilation, its pixels lie that far apart. Five
// taps take F(2, 5), which has the six positions of F(4, 3) along each axis.
//
// With an integer precision, the transformed inputs and weights of each position are rounded to int16.
//
// The transforms mix all the pixels of a square. So one infinity among them makes NaN of results that it has no part
// in, and large numbers can overflow where the plain sum does not. A square with a result that is not finite is
// therefore summed again, plainly.

#include <algorithm>
#include <numeric>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/cpu/conv/winograd_method.h"
#include "kernels/cpu/gemm/rounding.h"
#include "kernels/cpu/gemm/tile.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"
#include "kernels/match/convolution.h"
#include "support/bytes.h"

namespace treadle {
namespace {

class WinogradWriter {
 public:
  WinogradWriter(const Convolution& c, int side, const MatrixInstruction& instruction, const Target& target,
                 Choices& choices)
      : c_(c),
        instruction_(instruction),
        side_(side),
        sides_{c.axes[0].taps() == 1 ? 1 : side, side},
        spans_{sides_[0] + c.axes[0].taps() - 1, side + c.taps() - 1},
        positions_(int64_t{spans_[0]} * spans_[1]),
        channels_(c.k()),
        padded_(instruction.is_dot() ? round_up(channels_, 16) : channels_),
        steps_(padded_ / instruction.k),
        target_(target),
        choices_(choices),
        tile_(tile_for(instruction, c.output.extent->value.i, target)),
        panels_(ceil_div(c.output.extent, tile_.columns())) {
    grid_ = extents_of(c.images);
    for (const WindowAxis& axis : c.axes) grid_.push_back(count_squares(axis, axis.pixel.extent, side));
  }

  Implementation run(const StagedKernel& staged) {
    weights_ = make_buffer("transformed", instruction_.sum, {panels_, positions_, steps_ + rounds(), tile_.columns()});
    plain_weights_ =
        make_buffer("plain", DType::F32, {panels_, c_.axes[0].taps(), c_.taps(), channels_, tile_.columns()});
    const auto prepare = [&](const Buffer& buffer, const Builder::Body& fill) {
      return preparation_for(staged, buffer, b_.capture(fill));
    };
    Kernel kernel = kernel_for(staged, b_.capture([&] { convolve(); }));
    kernel.name = (rounds() ? "int16_winograd_" : "winograd_") + kernel.name;
    return {kernel,
            {prepare(weights_, [&] { transform_weights(); }), prepare(plain_weights_, [&] { copy_weights(); })},
            {},
            {product(grid_) * c_.output.extent * (positions_ * channels_ * 2)}};
  }

 private:
  /// Applies a transform to the columns of a square, and then to its rows.
  void transform_square(const std::array<int, 2>& sizes, const std::function<Exprs(const Exprs&)>& transform,
                        const std::function<Expr(int, int)>& read,
                        const std::function<void(int, int, const Expr&)>& write) {
    std::vector<Exprs> rows;
    for (int j = 0; j < sizes[1]; ++j) {
      Exprs column;
      for (int i = 0; i < sizes[0]; ++i) column.push_back(b_.let("element", read(i, j)));
      column = transform(column);
      rows.resize(column.size());
      for (size_t i = 0; i < column.size(); ++i) rows[i].push_back(b_.let("half", column[i]));
    }
    for (int i = 0; i < std::ssize(rows); ++i) {
      for (int j = 0; const Expr& value : transform(rows[i])) write(i, j++, value);
    }
  }

  /// Whether the factors are codes. Their scale then follows them along K.
  int rounds() const { return instruction_.is_dot(); }

  /// Runs `body` for each input channel, and each column of a panel.
  void for_each_filter(const std::function<void(const Expr& lane)>& body) {
    const Loop along_k[] = {c_.slice, c_.channel};
    b_.add(nest(along_k, b_.capture([&] { b_.loop("j", tile_.columns(), LoopKind::Vectorized, body); })));
  }

  /// Columns past the end repeat the last.
  Expr weight_at(const Expr& panel, const Expr& lane, int i, int j) const {
    const Expr output = min(panel * tile_.columns() + lane, c_.output.extent - 1);
    return Substitution({tap(0), tap(1), c_.output.var}, {i, j, output})(c_.weight);
  }

  void transform_weights() {
    b_.loop("panel", panels_, LoopKind::Parallel, [&](const Expr& panel) {
      const Exprs shape = {positions_, channels_, tile_.columns()};
      const Buffer floats = rounds() ? b_.alloc("floats", DType::F32, shape)
                                     : b_.view("floats", DType::F32, shape, address(weights_, {panel, 0, 0, 0}));
      for_each_filter([&](const Expr& lane) {
        transform_square(
            {c_.axes[0].taps(), c_.taps()}, [&](const Exprs& g) { return transform_weight(g, side_); },
            [&](int i, int j) { return weight_at(panel, lane, i, j); },
            [&](int i, int j, const Expr& value) {
              b_.store(floats, {(i * spans_[1]) + j, c_.position_in_k(), lane}, value);
            });
      });
      if (!rounds()) return;
      b_.loop("position", positions_, LoopKind::Plain, [&](const Expr& position) {
        const Buffer words =
            b_.view("words", DType::I32, {steps_ + 1, tile_.columns()}, address(weights_, {panel, position, 0, 0}));
        round_columns(b_, format_for(instruction_, padded_), words, [&](const Expr& k, const Expr& j) {
          return if_else(k < channels_, load(floats, {position, k, j}), number(DType::F32, 0));
        });
      });
    });
  }

  void copy_weights() {
    b_.loop("panel", panels_, LoopKind::Parallel, [&](const Expr& panel) {
      for_each_filter([&](const Expr& lane) {
        for (int i = 0; i < c_.axes[0].taps(); ++i) {
          for (int j = 0; j < c_.taps(); ++j)
            b_.store(plain_weights_, {panel, i, j, c_.position_in_k(), lane}, weight_at(panel, lane, i, j));
        }
      });
    });
  }

  /// Enters a square's image, and returns its first pixel.
  Exprs open_square(const Expr& square) {
    const Exprs at = delinearize(square, grid_);
    for (size_t i = 0; i < c_.images.size(); ++i) b_.add(let(c_.images[i].var, at[i]));
    Exprs corner;
    for (const int axis : {0, 1}) {
      // As many squares as the dilation interleave.
      const Expr& number = at[c_.images.size() + axis];
      const int64_t dilation = c_.axes[axis].dilation;
      corner.push_back(b_.let("corner", number / dilation * (sides_[axis] * dilation) + number % dilation));
    }
    return corner;
  }

  const Expr& tap(int axis) const { return c_.axes[axis].tap.var; }
  const Expr& pixel(int axis) const { return c_.axes[axis].pixel.var; }
  Expr pixel_at(const Exprs& corner, int axis, const Expr& i) const {
    return corner[axis] + i * c_.axes[axis].dilation;
  }
  /// The same, but past the edge it is the last that `taps` reach.
  Expr pixel_inside(const Exprs& corner, int axis, const Expr& i, int taps) const {
    return min(pixel_at(corner, axis, i), c_.axes[axis].pixel.extent - 1 + (taps - 1) * c_.axes[axis].dilation);
  }
  /// How many of a square's results exist.
  Expr count_inside(const Exprs& corner, int axis) const {
    return min(ceil_div(c_.axes[axis].pixel.extent - corner[axis], c_.axes[axis].dilation), sides_[axis]);
  }

  /// For each position, `rows` by `columns`. The positions lie a line further apart, so they share no cache sets.
  Buffer allocate(const char* name, DType dtype, int64_t rows, int64_t columns) {
    const int64_t stride = (rows * columns) + (kCacheLine / 4);
    const Buffer memory = b_.alloc(name, dtype, {positions_ * stride});
    Buffer shaped = make_strided_buffer(name, dtype, {positions_, rows, columns}, {stride, columns, 1});
    b_.add(view(shaped, address(memory, {0})));
    return shaped;
  }

  void transform_inputs(const Expr& square, const Buffer& inputs, const Expr& row) {
    const Exprs corner = open_square(square);
    // What lies past the edge only reaches results that are dropped, so any pixel will do.
    std::array<Exprs, 2> pixels;
    for (int axis : {0, 1}) {
      for (int i = 0; i < spans_[axis]; ++i)
        pixels[axis].push_back(b_.let("pixel", pixel_inside(corner, axis, i, c_.axes[axis].taps())));
    }
    b_.loop({c_.slice.var, c_.slice.extent}, [&] {
      b_.loop("channel", c_.channel.extent, LoopKind::Vectorized, [&](const Expr& channel) {
        const auto read = [&](int i, int j) {
          return Substitution({pixel(0), pixel(1), tap(0), tap(1), c_.channel.var},
                              {pixels[0][i], pixels[1][j], 0, 0, channel})(c_.input);
        };
        transform_square(spans_, transform_input, read, [&](int i, int j, const Expr& value) {
          b_.store(inputs, {(i * spans_[1]) + j, row, c_.slice.var * c_.channel.extent + channel}, value);
        });
      });
    });
  }

  void round_inputs(const Expr& square, const Buffer& inputs, const Expr& row) {
    const Buffer floats = allocate("floats", DType::F32, 1, padded_);
    if (padded_ > channels_) {
      b_.loop("position", positions_, LoopKind::Plain, [&](const Expr& position) {
        b_.set(run_at(floats, {position, 0, padded_ - 16}, 16), broadcast(number(DType::F32, 0), 16));
      });
    }
    transform_inputs(square, floats, 0);
    const RowGroups groups{.count = positions_,
                           .length = padded_,
                           .value = [&](const Expr& position, const Expr& k) { return load(floats, {position, 0, k}); },
                           .codes = [&](const Expr& position) { return address(inputs, {position, row, 0}); },
                           .keep_scale =
                               [&](const Expr& position, const Expr& scale) {
                                 b_.store(inputs, {position, row, steps_}, bitcast(DType::I32, scale));
                               }};
    round_rows(b_, format_for(instruction_, padded_), groups, tile_.lanes);
  }

  void multiply(const Buffer& inputs, const Buffer& products, const Expr& panel, const Expr& count) {
    const Expr pace = b_.let("pace", ceil_div(tile_.columns(), ceil_div(count, tile_.rows)));
    // Far enough ahead to cover the latency of memory.
    const int64_t lead = ceil_divide(4096, steps_ * tile_.columns());
    b_.parallel("position", positions_, grain_for(count * steps_ * (tile_.columns() / 4)), [&](const Expr& position) {
      for_each_tile(b_, count, tile_.rows, [&](const Expr& tile, const Expr& first, int height) {
        const RegisterTile sums(b_, instruction_, {height, tile_.vectors, tile_.lanes});
        const Buffer rows =
            b_.view("rows", inputs->dtype, {height, inputs->shape[2]}, address(inputs, {position, first, 0}));
        const Buffer ahead =
            b_.view("ahead", DType::F32, {0}, address(weights_, {panel, position + lead, 0, tile * steps_ * pace}));
        const Expr k = variable("k");
        const Stmt step = b_.capture([&] {
          // With few tiles the pace exceeds a line. Measured: to skip lines is slower than to prefetch none.
          for (int64_t j = 0; j < tile_.columns(); j += kCacheLine / 4) prefetch(b_, address(ahead, {k * pace + j}));
          sums.add([&](int i) { return load(rows, {i, k}); }, address(weights_, {panel, position, k, 0}));
        });
        const std::vector<Loop> along_k = {{k, steps_, LoopMark::Reduction}};
        b_.add(height == tile_.rows ? steps_along_k(along_k, tile_, step) : nest(along_k, step));
        const auto place = [&](int i, int j) { return run_at(products, {position, first + i, j}, tile_.lanes); };
        if (!rounds()) return sums.store(place);
        sums.store_scaled(
            place, [&](int i) { return bitcast(DType::F32, load(rows, {i, steps_})); },
            address(weights_, {panel, position, steps_, 0}));
      });
    });
  }

  /// A row of the square at a time. Pixels past the edge repeat the last.
  void sum_plainly(const Exprs& corner, const Expr& panel, const Buffer& results) {
    b_.loop("y", count_inside(corner, 0), LoopKind::Plain, [&](const Expr& y) {
      const RegisterTile sums(b_, kFma, {side_, tile_.vectors, tile_.lanes});
      const auto input = [&](int x) {
        return Substitution({pixel(0), pixel(1)}, {pixel_at(corner, 0, y), pixel_inside(corner, 1, x, 1)})(c_.input);
      };
      const Loop terms[] = {c_.axes[0].tap, c_.axes[1].tap, c_.slice, c_.channel};
      b_.add(nest(terms, b_.capture([&] {
        sums.add(input, address(plain_weights_, {panel, tap(0), tap(1), c_.position_in_k(), 0}));
      })));
      sums.store([&](int x, int j) { return run_at(results, {y, x, j}, tile_.lanes); });
    });
  }

  void finish(const Expr& square, const Buffer& products, const Expr& row, const Expr& panel) {
    const Exprs corner = open_square(square);
    const Buffer results = b_.alloc("results", DType::F32, {sides_[0], side_, tile_.columns()});
    // The sum of the results is finite only if they all are.
    const Buffer probes = b_.alloc("probes", DType::F32, {tile_.columns()});
    b_.loop("j", tile_.columns(), LoopKind::Vectorized, [&](const Expr& lane) {
      Exprs sums(sides_[0]);
      transform_square(
          spans_, [&](const Exprs& m) { return transform_result(m, side_); },
          [&](int i, int j) { return load(products, {(i * spans_[1]) + j, row, lane}); },
          [&](int i, int j, const Expr& value) {
            const Expr result = b_.let("result", value);
            b_.store(results, {i, j, lane}, result);
            sums[i] = b_.let("probe", j == 0 ? result : sums[i] + result);
          });
      b_.store(probes, {lane}, std::accumulate(sums.begin() + 1, sums.end(), sums[0]));
    });
    Expr probe = run_at(probes, {0}, tile_.lanes);
    for (int v = 1; v < tile_.vectors; ++v) probe = probe + run_at(probes, {v * tile_.lanes}, tile_.lanes);
    b_.when(has_non_finite(probe), [&] { sum_plainly(corner, panel, results); });
    const Expr first = panel * tile_.columns();
    const Expr width = piece_of(c_.output.extent, first, tile_.columns());
    b_.loop("y", count_inside(corner, 0), LoopKind::Plain, [&](const Expr& y) {
      b_.loop("x", count_inside(corner, 1), LoopKind::Plain, [&](const Expr& x) {
        b_.loop("j", width, LoopKind::Vectorized, [&](const Expr& lane) {
          const Substitution at({pixel(0), pixel(1), c_.output.var},
                                {pixel_at(corner, 0, y), pixel_at(corner, 1, x), first + lane});
          b_.add(at(with_sum(c_.sum.epilogue, c_.sum.sums, load(results, {y, x, lane}))));
        });
      });
    });
  }

  void convolve() {
    // A block passes over all the weights, so larger ones need longer blocks. Short ones keep their inputs in L2.
    const int64_t weight_bytes = *as_int(product(weights_->shape)) * 4;
    const int64_t usual = weight_bytes <= 3 * target_.l2_bytes ? 3 : weight_bytes <= 10 * target_.l2_bytes ? 5 : 9;
    // A square of one row has few positions, so more of them fit.
    const int64_t largest =
        tile_.rows * choices_.pick("winograd_tiles", {2, 3, 5, 9, 15}, usual) * (sides_[0] == 1 ? 2 : 1);
    const Expr squares = b_.let("squares", product(grid_));
    const Expr blocks = b_.let("blocks", count_blocks(split_code(Split::Nested), squares, largest));
    b_.parallel("block", blocks, 1, [&](const Expr& block) {
      const Buffer inputs =
          allocate("inputs", instruction_.sum, largest + tile_.rows, steps_ + (rounds() * int64_t{8}));
      const Expr first = b_.let("first", block * squares / blocks);
      const Expr count = b_.let("count", (block + 1) * squares / blocks - first);
      b_.parallel("square", count, grain_for(channels_ * positions_ * 4), [&](const Expr& i) {
        rounds() ? round_inputs(first + i, inputs, i) : transform_inputs(first + i, inputs, i);
      });
      b_.parallel("panel", panels_, 1, [&](const Expr& panel) {
        const Buffer products = allocate("products", DType::F32, largest + tile_.rows, tile_.columns());
        multiply(inputs, products, panel, count);
        b_.parallel("square", count, grain_for(tile_.columns() * positions_ * 8),
                    [&](const Expr& i) { finish(first + i, products, i, panel); });
      });
    });
  }

  const Convolution& c_;
  MatrixInstruction instruction_;
  int side_;
  std::array<int, 2> sides_;
  std::array<int, 2> spans_;  ///< Of the inputs of a square.
  int64_t positions_;
  int64_t channels_;  ///< Of all slices.
  int64_t padded_;    ///< With zeros, to whole vectors of codes.
  int64_t steps_;
  const Target& target_;
  Choices& choices_;
  TileShape tile_;
  Expr panels_;
  Exprs grid_;  ///< The squares along each axis.
  Buffer weights_;
  Buffer plain_weights_;
  Builder b_;
};

}  // namespace

std::optional<Implementation> generate_winograd(const StagedKernel& staged, const ConstantOf& constant_of,
                                                const Target& target, Choices& choices) {
  const auto convolution = match_convolution(staged, constant_of);
  if (!convolution || convolution->channel.extent->value.i < target.lanes()) return std::nullopt;
  const Convolution& c = *convolution;
  const MatrixInstruction instruction = winograd_instruction(c, staged.precision, target);
  const int64_t typical = likely_extent(variable("pixels"));
  const int usual = choose_side(c, instruction, target, typical);
  // On integers, each side rounds in its own way, and the tuner keeps only what gives the same result.
  const std::vector<int64_t> sides = c.taps() == 3 ? std::vector<int64_t>{0, 2, 4} : std::vector<int64_t>{0, 2};
  const int side = is_integer(staged.precision) ? usual : static_cast<int>(choices.pick("winograd", sides, usual));
  if (side == 0) return std::nullopt;
  Implementation result = WinogradWriter(c, side, instruction, target, choices).run(staged);

  // Large weights take longer to read than a small image takes to multiply, and the smaller square has fewer of them.
  int64_t small = typical;
  while (small > 0 && choose_side(c, instruction, target, small) == usual) --small;
  if (side != 4 || usual != 4 || small < 8 || choose_side(c, instruction, target, small) != 2) return result;
  const Implementation other = WinogradWriter(c, 2, instruction, target, choices).run(staged);
  // The two round differently, which must not make an image's result depend on its batch.
  const Expr is_small =
      (instruction.is_dot() ? 1 : count_of(c.images)) * c.axes[0].pixel.extent * c.axes[1].pixel.extent <=
      small * small;
  const std::string name = result.kernel.name;
  result.kernel = kernel_for(staged, if_then(is_small, other.kernel.body, result.kernel.body));
  result.kernel.name = name;
  std::ranges::copy(other.preparations, std::back_inserter(result.preparations));
  result.work.flops = select(is_small, other.work.flops, result.work.flops);
  return result;
}

}  // namespace treadle
