#include "kernels/cpu/chain.h"

#include <algorithm>
#include <utility>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/builder.h"
#include "ir/visit.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/vectors.h"
#include "kernels/match/reduction.h"
#include "kernels/match/rows.h"
#include "support/error.h"

namespace treadle {
namespace {

constexpr size_t kMostLayers = 4;

/// A smaller image stays in the caches of two cores anyway.
int64_t least_link_bytes(const Target& target) { return 2 * target.l2_bytes; }

/// What one layer hands to the next.
struct Link {
  Buffer image;
  RowAxes axes;
  RowReads reads;

  /// How many of its rows that many of the next layer's need.
  Expr rows_for(const Expr& count) const { return (count - 1) * reads.stride + reads.reach.high - reads.reach.low + 1; }
};

Exprs band_shape(const Buffer& whole, const RowAxes& axes, const Expr& rows) {
  Exprs shape = whole->shape;
  shape[axes[0]] = 1;
  shape[axes.back()] = rows;
  return shape;
}

struct Chain {
  std::vector<RowWise> layers;
  std::vector<Link> links;
  int64_t room = 0;  ///< The bytes of cache that the links may take.

  /// The bytes of all the links in a band that ends in `count` rows. `size` may put a guess in place of a dimension.
  Expr band_bytes(Expr count, const std::function<Expr(const Expr&)>& size) const {
    Expr bytes = 0;
    for (auto link = links.rbegin(); link != links.rend(); ++link) {
      count = link->rows_for(count);
      Exprs shape = band_shape(link->image, link->axes, count);
      std::ranges::transform(shape, shape.begin(), size);
      bytes = bytes + product(shape) * size_of(link->image->dtype);
    }
    return bytes;
  }

  /// The most rows that a band may end in, if it is to stay in the cache.
  Expr rows_that_fit(const std::function<Expr(const Expr&)>& size) const {
    const Expr for_one = band_bytes(1, size);
    return (room - for_one) / max(band_bytes(2, size) - for_one, 1) + 1;
  }

  /// How many bands the rows of an image are cut into. It does not depend on the threads, since the results may depend
  /// on where a band starts. It is one that four threads can share, and if it can be, one that divides the rows.
  Expr bands_for(const Expr& rows, const Expr& most_rows) const {
    const Expr fewest = ceil_div(rows, max(most_rows, 1));
    Expr even = min(ceil_div(fewest, 4) * 4, rows);
    if (!as_int(even)) return even;
    for (int64_t count = *as_int(fewest); count <= *as_int(even) * 3 / 2; ++count) {
      if (count >= 4 && count % 2 == 0 && *as_int(rows) % count == 0) return count;
    }
    return even;
  }
};

Expr likely(const Expr& size) { return likely_extent(size); }

int64_t likely_count(Exprs sizes) {
  std::ranges::transform(sizes, sizes.begin(), likely);
  return *as_int(product(sizes));
}

/// The time that a layer takes for one row, in multiply-adds.
int64_t work_of_row(const StagedKernel& layer, size_t loops) {
  int64_t steps = 0;
  for (const Stage& stage : layer.stages) {
    // A tile does a multiply-add in the time of one operation of other code.
    const int64_t each = summed_product(stage) ? 1 : 2 * estimate(work_in(stage.body));
    steps += each * likely_count(extents_of(std::span(stage.loops).subspan(loops)));
  }
  return steps;
}

/// The bytes that every band reads anew, such as weights.
int64_t shared_bytes(const StagedKernel& layer, size_t loops) {
  std::unordered_map<Buffer, int64_t> sizes;
  for (const Stage& stage : layer.stages) {
    for (const auto& [buffer, indices] : reads_of(stage.body)) {
      const Stmt read = invoke("", indices);
      if (uses(read, stage.loops[loops - 1].var)) continue;
      Exprs moves;
      for (const Loop& loop : std::span(stage.loops).subspan(loops))
        moves.push_back(uses(read, loop.var) ? loop.extent : 1);
      sizes[buffer] = std::min(likely_count(buffer->shape), likely_count(moves)) * size_of(buffer->dtype);
    }
  }
  int64_t bytes = 0;
  for (const auto& [buffer, size] : sizes) bytes += size;
  return bytes;
}

Buffer only_result(const StagedKernel& layer) {
  for (const Stage& stage : layer.stages) {
    for (const Access& write : writes_of(stage.body)) {
      if (std::ranges::count(layer.temporaries, write.buffer) == 0) return write.buffer;
    }
  }
  return nullptr;
}

/// Whether the first loop goes over the images of a batch. The second is then that of the rows.
bool has_batch_loop(const StagedKernel& layer, const Buffer& result) {
  const auto row_wise = match_row_wise(layer, 1);
  return row_wise && result->shape.size() > 2 && row_wise->written.at(result)[0] == 0;
}

std::optional<Chain> match_chain(std::span<const StagedKernel> layers, const Target& target) {
  const Buffer first_image = only_result(layers[0]);
  if (!first_image) return std::nullopt;
  const size_t loops = has_batch_loop(layers[0], first_image) ? 2 : 1;
  // Measured: the first layer's input and the last one's result stream through the other half.
  Chain chain{.room = target.l2_bytes / 2};
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto layer = match_row_wise(layers[i], loops);
    if (!layer || (loops > 1 && i > 0 && !same(layer->extents[0], chain.layers[0].extents[0]))) return std::nullopt;
    if (i > 0) {
      const Buffer image = only_result(layers[i - 1]);
      if (!image) return std::nullopt;
      const RowAxes& axes = chain.layers.back().written.at(image);
      const auto reads = match_row_reads(layers[i], image, axes);
      if (!reads) return std::nullopt;
      chain.links.push_back({image, axes, *reads});
    }
    chain.layers.push_back(*layer);
    chain.room -= 2 * shared_bytes(layers[i], loops);
  }
  return chain;
}

/// The rows that one layer computes for a band.
struct Band {
  Expr image;
  Expr first;
  Expr count;
};

/// What a band holds of a buffer.
struct Part {
  Buffer buffer;
  RowAxes axes;
  Expr first_row;
};
using Parts = std::unordered_map<Buffer, Part>;

Part part_of(const Buffer& whole, const RowAxes& axes, const Band& band) {
  return {make_buffer(whole->name, whole->dtype, band_shape(whole, axes, band.count), storage_order(whole)), axes,
          band.first};
}

StagedKernel cut(StagedKernel layer, const RowWise& row_wise, const Band& band, Parts parts) {
  for (Buffer& temporary : layer.temporaries) {
    if (row_wise.written.contains(temporary))
      temporary = (parts[temporary] = part_of(temporary, row_wise.written.at(temporary), band)).buffer;
  }
  for (Buffer& buffer : layer.buffers) buffer = parts.contains(buffer) ? parts.at(buffer).buffer : buffer;
  for (Stage& stage : layer.stages) {
    Substitution moved;
    if (row_wise.extents.size() > 1) {
      moved.set(stage.loops[0].var, band.image);
      stage.loops.erase(stage.loops.begin());
    }
    const Loop row{variable(stage.loops[0].var->text), band.count};
    moved.set(std::exchange(stage.loops[0], row).var, band.first + row.var);
    stage = rewrite_accesses(moved(stage), [&](Access access) {
      if (!parts.contains(access.buffer)) return access;
      const auto& [buffer, axes, first_row] = parts.at(access.buffer);
      const Expr own_row = Facts().simplify(access.indices[axes.back()] - first_row);
      access.indices[axes[0]] = 0;
      access.indices[axes.back()] = own_row;
      return Access{buffer, access.indices};
    });
  }
  return layer;
}

/// The rows of each layer, for the band with this number.
std::vector<Band> open_band(Builder& b, const Chain& chain, const Expr& number, const Expr& per_image) {
  const auto name_size = [&](const char* name, const Expr& value) {
    if (as_int(value)) return value;
    Expr size = variable(name, DType::I64, Sort::Size);
    b.add(let(size, value));
    return size;
  };
  const Expr& rows = chain.layers.back().rows();
  const Expr image = name_size("image", number / per_image);
  const Expr own = number % per_image;
  const Expr first = name_size("first_row", own * rows / per_image);
  const bool is_even = is_int(rows % per_image, 0);
  std::vector<Band> bands = {
      {image, first, name_size("rows", is_even ? rows / per_image : (own + 1) * rows / per_image - first)}};
  for (size_t i = chain.links.size(); i-- > 0;) {
    const Link& link = chain.links[i];
    const Band next = bands.front();
    const Expr& height = chain.layers[i].rows();
    const Expr count = name_size("rows", min(link.rows_for(next.count), height));
    const Expr start = clamp(next.first * link.reads.stride + link.reads.reach.low, 0, height - count);
    bands.insert(bands.begin(), {image, name_size("first_row", start), count});
  }
  return bands;
}

}  // namespace

bool gains_as_chain(std::span<const StagedKernel> layers, const Target& target) {
  const auto chain = layers.size() <= kMostLayers ? match_chain(layers, target) : std::nullopt;
  if (!chain) return false;
  const size_t loops = chain->layers[0].extents.size();
  const int64_t fitting = *as_int(chain->rows_that_fit(likely));
  const Expr rows = likely(chain->layers.back().rows());
  // A band of one row may take more than its room, as long as it does not fill the cache.
  if (*as_int(chain->band_bytes(1, likely)) > chain->room + (target.l2_bytes / 4) || *as_int(rows) < 4 ||
      chain->room < target.l2_bytes / 4)
    return false;

  int64_t computed = *as_int(rows / chain->bands_for(rows, fitting));
  int64_t needed = computed;
  int64_t gain = 0;
  for (size_t i = chain->links.size(); i-- > 0;) {
    const Link& link = chain->links[i];
    const int64_t row = likely_count(band_shape(link.image, link.axes, 1));
    const int64_t bytes = row * likely_extent(chain->layers[i].rows()) * size_of(link.image->dtype);
    if (bytes < least_link_bytes(target)) return false;
    computed = *as_int(link.rows_for(computed));
    needed *= link.reads.stride;
    // Measured: an element that stays in L2 saves about half a cycle.
    gain += (needed * row * target.lanes()) - ((computed - needed) * work_of_row(layers[i], loops));
  }
  return gain >= 0;
}

Implementation implement_chain(std::span<const StagedKernel> layers, const ConstantOf& constant_of,
                               const Target& target, Choices& choices) {
  const auto chain = match_chain(layers, target);
  if (!chain) bug("the layers up to {} are no chain", layers.back().name);
  Builder b;
  const Expr& rows = chain->layers.back().rows();
  Expr bands = chain->bands_for(rows, chain->rows_that_fit(std::identity()));
  // Sizes that are known only now may be too small to gain. The layers then run one after another, as one band.
  if (!as_int(bands))
    bands = b.let("bands",
                  select(chain->band_bytes(rows, std::identity()) < least_link_bytes(target), min(rows, 1), bands));
  const Expr count = (chain->layers[0].extents.size() > 1 ? chain->layers[0].extents[0] : 1) * bands;

  Implementation result{.work = {0, 0}};
  std::string name;
  b.parallel("band", count, outer_grain(count, kMaxSize, is_uneven(b, count)), [&](const Expr& number) {
    const std::vector<Band> own = open_band(b, *chain, number, bands);
    Parts parts;
    for (size_t i = 0; i < layers.size(); ++i) {
      if (i < chain->links.size()) {
        const Link& link = chain->links[i];
        b.add(alloc((parts[link.image] = part_of(link.image, link.axes, own[i])).buffer));
      }
      const StagedKernel layer = cut(layers[i], chain->layers[i], own[i], parts);
      const Implementation part = implement_for_cpu(layer, constant_of, target, choices);
      std::ranges::copy(part.preparations, std::back_inserter(result.preparations));
      std::ranges::copy(part.tables, std::back_inserter(result.tables));
      b.add(part.kernel.body);
      if (i == 0) name = part.kernel.name;
      // A method that saves operations saves the same share in a band as in the whole.
      Substitution whole;
      if (!as_int(own[i].count)) whole.set(own[i].count, chain->layers[i].rows());
      const Expr times = product(chain->layers[i].extents) / max(whole(own[i].count), 1);
      StagedKernel outside = layers[i];
      std::erase_if(outside.buffers, [&](const Buffer& buffer) { return parts.contains(buffer); });
      const Work work = work_of(outside, {part.work.flops ? whole(part.work.flops) * times : Expr()});
      result.work = {result.work.flops + work.flops, result.work.bytes + work.bytes};
    }
  });
  const Stmt body = b.finish();
  result.kernel = make_kernel(fmt::format("banded_{}_{}", name, layers.back().name), free_buffers(body), body,
                              layers[0].attributes);
  result.generator = "chains of layers";
  return result;
}

}  // namespace treadle
