#include "ir/visit.h"
#include "lower/lower.h"

namespace treadle {

Kernel flatten_buffers(const Kernel& kernel) {
  std::unordered_map<Buffer, Buffer> flattened;
  const auto flat = [&](const Buffer& buffer) {
    Buffer& known = flattened[buffer];
    if (!known) known = make_buffer(buffer->name, buffer->dtype, {product(buffer->shape)});
    return known;
  };
  const Stmt body = rewrite_accesses(kernel.body, [&](const Access& access) {
    return Access{flat(access.buffer), {offset_in(access.buffer, access.indices)}};
  });
  Kernel result = with_body(kernel, rewrite(body, [&](const Stmt& s) {
                              if (s->kind == StmtKind::Alloc) return alloc(flat(s->buffer));
                              return s->kind == StmtKind::View ? view(flat(s->buffer), s->args[0]) : s;
                            }));
  for (Buffer& buffer : result.buffers) buffer = flat(buffer);
  return result;
}

}  // namespace treadle
