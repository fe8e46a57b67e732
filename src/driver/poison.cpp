#include "driver/poison.h"

#include <algorithm>

namespace treadle {
namespace {

constexpr int kPoison = 0xFF;

Kernel fill_kernel() {
  const Buffer memory = make_buffer("memory", DType::U8, {variable("bytes", DType::I64, Sort::Size)});
  Builder b;
  b.loop("i", memory->shape[0], LoopKind::Vectorized, [&](const Expr& i) { b.store(memory, {i}, kPoison); });
  return make_kernel("poison", {memory}, b.finish());
}

Kernel check_kernel() {
  const Expr step = variable("step");
  const Expr bytes = variable("bytes", DType::I64, Sort::Size);
  const Buffer memory = make_buffer("memory", DType::U8, {bytes + Poisoner::kGuardBytes});
  Builder b;
  b.loop("i", Poisoner::kGuardBytes, LoopMark::Serial, [&](const Expr& i) {
    b.add(assertion(eq(load(memory, {bytes + i}), kPoison),
                    "internal error: step {} wrote to byte {} of a result that has {}", {step, bytes + i, bytes}));
  });
  return make_kernel("check_guard", {memory}, b.finish());
}

}  // namespace

Poisoner::Poisoner(Builder& host, KernelSet& kernels, const Places& places)
    : host_(host),
      places_(places),
      fill_(kernels.add(fill_kernel(), false)),
      check_(kernels.add(check_kernel(), false)) {}

void Poisoner::fill(const Expr& pointer, const Expr& bytes) { host_.add(invoke(fill_, {bytes, pointer})); }

void Poisoner::after_step(const Program& program, size_t step) {
  // A loop that runs no iteration gives its initial values as its results, so those live on.
  if (program.steps[step].as<RepeatOf<Program>>()) return;
  std::vector<Buffer> written;
  for (const Buffer& result : program.steps[step].results) written.push_back(program.region_of(result).owner);
  for (const Segment& segment : program.segments) {
    for (const Segment::Slot& slot : segment.slots) {
      for (const auto& [buffer, last_use] : slot.tenants) {
        if (std::ranges::count(written, buffer) > 0)
          host_.add(invoke(check_, {step, bytes_of(buffer), places_.at(buffer)}));
        if (last_use == step) fill(places_.at(buffer), bytes_of(buffer));
      }
    }
  }
}

}  // namespace treadle
