#include <utility>

#include "ir/visit.h"
#include "lower/lower.h"

namespace treadle {

namespace {

/// Keeps a vector of neighbours along the last axis recognisable as one.
Expr flat_index(Access access) {
  if (access.indices.empty() || access.indices.back()->op != Op::Ramp) return offset_in(access.buffer, access.indices);
  const Expr lanes = std::exchange(access.indices.back(), Expr(access.indices.back()[0]));
  return ramp(offset_in(access.buffer, access.indices), lanes[1] * access.buffer->strides.back(), lanes->lanes);
}

/// A view as (pointer, sizes..., strides...), without the axes that it drops.
Expr with_strides(const Expr& e) {
  if (!is_view_argument(e)) return e;
  Exprs args = {e[0]};
  Exprs strides;
  for (size_t axis = 0; axis + 1 < e->args.size(); ++axis) {
    if (is_int(e[axis + 1], -1)) continue;
    args.push_back(e[axis + 1]);
    strides.push_back(e[0]->buffer->strides[axis]);
  }
  args.insert(args.end(), strides.begin(), strides.end());
  return with_args(e, args);
}

}  // namespace

Kernel flatten_buffers(const Kernel& kernel) {
  std::unordered_map<Buffer, Buffer> flattened;
  const auto flat = [&](const Buffer& buffer) {
    Buffer& known = flattened[buffer];
    if (!known) known = make_buffer(buffer->name, buffer->dtype, {product(buffer->shape)});
    return known;
  };
  const Stmt body = rewrite_accesses(rewrite_exprs(kernel.body, with_strides), [&](const Access& access) {
    return Access{flat(access.buffer), {flat_index(access)}};
  });
  Kernel result = with_body(kernel, rewrite(body, [&](const Stmt& s) {
                              if (s->kind == StmtKind::Alloc) return alloc(flat(s->buffer));
                              return s->kind == StmtKind::View ? view(flat(s->buffer), s->args[0]) : s;
                            }));
  for (Buffer& buffer : result.buffers) buffer = flat(buffer);
  return result;
}

}  // namespace treadle
